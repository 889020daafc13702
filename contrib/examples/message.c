/* A message between two processes: ./message | ./message "some text" */
#include <err.h>
#include <mcax.h>
#include <stdio.h>
#include <string.h>

static void check(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

int main(int argc, char **argv)
{
    char line[4096] = "";
    mcax_t *mcax;
    mcax_peer_t receiver;
    check(mcax_open(NULL, &mcax));
    if (argc < 2) { /* the receiver prints its address, and waits */
        if (puts(mcax_address(mcax)) < 0 || fflush(stdout) != 0)
            err(1, "cannot print the address");
        check(mcax_recv(mcax, MCAX_ANY_PEER, 0, line, sizeof line - 1, NULL, NULL));
        fprintf(stderr, "received: %s\n", line);
    } else { /* the sender reads that address */
        check(mcax_connect(mcax, fgets(line, sizeof line, stdin) ? line : "", &receiver, NULL));
        check(mcax_send(mcax, receiver, 0, argv[1], strlen(argv[1]), NULL));
    }
    check(mcax_close(mcax, MCAX_FOREVER));
}
