/*
 * The protocol of rpc_server.c and rpc_client.c. A call's message is the key of a region, and the reply is a line of
 * text. A tag is the kind of message in its top byte, and below that a number that the client gives each call.
 */
#ifndef RPC_H
#define RPC_H

#include <err.h>
#include <mcax.h>

#define KIND_MASK (UINT64_C(0xff) << 56)
#define CALL (UINT64_C(1) << 56)
#define REPLY (UINT64_C(2) << 56)

enum { MAX_TEXT = 4096 };

static inline void check(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

#endif
