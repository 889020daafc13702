/*
 * The C variants of the cases in compare.py, which loads this file with ctypes. They use a second context in the same
 * processes.
 */
#include <err.h>
#include <mcax.h>

static mcax_t *context;
static mcax_remote_t *pool;
static mcax_peer_t peer;

static void check(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

const char *start(void)
{
    check(mcax_open(NULL, &context));
    return mcax_address(context);
}

void connect_to(const char *address)
{
    check(mcax_connect(context, address, &peer, NULL));
}

void attach(const char *key)
{
    check(mcax_attach(context, key, &pool, NULL));
}

void get_pages(void *base, const mcax_span_t *spans, size_t count)
{
    check(mcax_getv(pool, base, spans, count, NULL));
}

void ping_pong(int begins, int count)
{
    uint64_t word = 0;
    for (int turn = !begins; turn < 2 * count + !begins; turn++)
        check(turn % 2 == 0 ? mcax_send(context, peer, 0, &word, sizeof word, NULL)
                            : mcax_recv(context, peer, 0, &word, sizeof word, NULL, NULL));
}
