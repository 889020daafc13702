/*
 * A client for rpc_server.c. It reads the server's address and then any number of keys, one to a line. It makes a call
 * for each key, with several unanswered at a time, and prints the replies in the order in which they arrive.
 */
#include "rpc.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/*
 * A client that only sent would let its replies pile up, until flow control held them back and the server dropped them
 * at their deadline. So it keeps a window of calls. A reply can still be lost that way, so no wait is for ever.
 */
enum { MAX_UNANSWERED = 128, PATIENCE_MS = 60 * 1000 };

static void print_reply(mcax_t *mcax, mcax_peer_t server)
{
    char text[MAX_TEXT];
    mcax_message_t reply;
    check(mcax_probe_masked(mcax, server, REPLY, KIND_MASK, &reply, PATIENCE_MS));
    check(mcax_recv(mcax, server, reply.tag, text, sizeof text, &reply, NULL));
    printf("call %" PRIu64 ": %.*s\n", reply.tag & ~KIND_MASK, (int)reply.size, text);
    fflush(stdout);
}

int main(void)
{
    char line[MAX_TEXT];
    mcax_t *mcax;
    mcax_peer_t server;
    check(mcax_open(NULL, &mcax));
    check(mcax_connect(mcax, fgets(line, sizeof line, stdin) ? line : "", &server, NULL));

    uint64_t calls = 0, replies = 0;
    while (fgets(line, sizeof line, stdin)) {
        check(mcax_send(mcax, server, CALL | ++calls, line, strlen(line), NULL));
        for (; calls - replies == MAX_UNANSWERED; replies++)
            print_reply(mcax, server);
    }
    for (; replies < calls; replies++)
        print_reply(mcax, server);
    check(mcax_close(mcax, PATIENCE_MS));
}
