/*
 * A client for rpc_server.c. It reads the server's address and then any number of keys, one to a line. It makes a call
 * for each key without waiting, and prints the replies in the order in which they arrive.
 */
#include "rpc.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
    char line[MAX_TEXT];
    mcax_t *mcax;
    mcax_peer_t server;
    check(mcax_open(NULL, &mcax));
    check(mcax_connect(mcax, fgets(line, sizeof line, stdin) ? line : "", &server, NULL));

    uint64_t calls = 0;
    while (fgets(line, sizeof line, stdin))
        check(mcax_send(mcax, server, CALL | ++calls, line, strlen(line), NULL));

    for (; calls > 0; calls--) {
        mcax_message_t reply;
        check(mcax_probe_masked(mcax, server, REPLY, KIND_MASK, &reply, MCAX_FOREVER));
        check(mcax_recv(mcax, server, reply.tag, line, sizeof line, &reply, NULL));
        printf("call %" PRIu64 ": %.*s\n", reply.tag & ~KIND_MASK, (int)reply.size, line);
        fflush(stdout);
    }
    check(mcax_close(mcax, MCAX_FOREVER));
}
