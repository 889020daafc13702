/* An application of the installed library. It sends a message between two contexts and prints the transport. */
#include <err.h>
#include <mcax.h>
#include <stdio.h>

static void require(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

int main(void)
{
    mcax_t *sender, *receiver;
    mcax_peer_t peer;
    mcax_completion_t *sent;
    char text[sizeof "hello"];

    require(mcax_open(NULL, &sender));
    require(mcax_open(NULL, &receiver));
    require(mcax_connect(sender, mcax_address(receiver), &peer, NULL));
    require(mcax_completion_create(sender, &sent));
    require(mcax_send(sender, peer, 1, "hello", sizeof text, sent));
    require(mcax_recv(receiver, MCAX_ANY_PEER, 1, text, sizeof text, NULL, NULL));
    require(mcax_wait(sent, MCAX_FOREVER));
    printf("%s by %s\n", text, mcax_peer_transport(sender, peer));
    require(mcax_close(sender, MCAX_FOREVER));
    require(mcax_close(receiver, MCAX_FOREVER));
    return 0;
}
