/* Each allocation and system call fails in turn, in a client or in its server. AddressSanitizer finds leaked memory. */
#include "inject.h"
#include "verify/harness.h"

#include <mcax/component.h>

enum { TAG = 1, SIZE = 2 << 20, SPANS = 100, IN_CLIENT = 0, IN_SERVER = 1 };

static struct buffer *pool, *scratch;

/* Returns whether it succeeded. A failure must have a cause of its own. */
#define WENT_WELL(call) has_gone_well((mcax_fail(MCAX_INVALID, "stale"), (call)))

static bool has_gone_well(mcax_status_t status)
{
    EXPECT(status == MCAX_OK || (status != MCAX_TIMEOUT && strchr(mcax_last_error(), ' ')));
    return status == MCAX_OK;
}

static bool open_by_hand(struct side *side)
{
    const char *settings[] = {this_configuration->settings[0], "link_interfaces=lo", "verbose=-1", "connect_timeout=1s",
                              NULL};
    return WENT_WELL(mcax_open(settings, &side->mcax));
}

static bool offer(struct side *side, void *memory)
{
    mcax_region_t *region = NULL;
    bool is_well = memory && WENT_WELL(mcax_register(side->mcax, memory, SIZE, READ_WRITE, &region));
    tell_text(side, is_well ? mcax_region_key(region) : "");
    return is_well;
}

/* It echoes until the client has finished. On any failure it closes, so that the client is not left waiting. */
static void serve(struct side *side)
{
    void *allocated = NULL;
    bool is_well = open_by_hand(side) && WENT_WELL(mcax_alloc(side->mcax, SIZE, &allocated));
    if (is_well)
        memcpy(allocated, pool->data, SIZE);
    is_well = offer(side, is_well ? pool->data : NULL);
    is_well = offer(side, is_well ? allocated : NULL);
    for (mcax_message_t message; is_well && !has_news(side);) {
        if (mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, &message, 1) == MCAX_OK)
            is_well = WENT_WELL(mcax_recv(side->mcax, message.from, TAG, scratch->data, SIZE, NULL, NULL)) &&
                      WENT_WELL(mcax_send(side->mcax, message.from, TAG, scratch->data, message.size, NULL));
    }
    close_context(side);
    hear(side);
}

static bool use_region(struct side *side, const char *key)
{
    mcax_span_t spans[SPANS];
    for (uint64_t i = 0; i < SPANS; i++)
        spans[i] = (mcax_span_t){i * 1000, i * 1000, 500};
    mcax_remote_t *remote = NULL;
    fill(scratch, BLANK);
    if (!WENT_WELL(mcax_attach(side->mcax, key, &remote, NULL)) ||
        !WENT_WELL(mcax_get(remote, 0, scratch->data, SIZE, NULL)))
        return false;
    EXPECT(holds(scratch, OWNERS));
    side->peer = mcax_remote_owner(remote);
    mcax_putv(remote, scratch->data, spans, SPANS, side->done);
    mcax_getv(remote, pool->data, spans, SPANS, side->done);
    mcax_atomic(remote, SIZE - 8, 8, MCAX_OR, 0, NULL, side->done);
    mcax_notify(side->mcax, side->peer, TAG + 1, "", 1, side->done);
    mcax_detach(remote);
    return WENT_WELL(await(side->done));
}

static bool hear_echo(struct side *side, size_t size)
{
    fill(scratch, BLANK);
    if (!WENT_WELL(mcax_send(side->mcax, side->peer, TAG, pool->data, size, NULL)) ||
        !WENT_WELL(mcax_recv(side->mcax, side->peer, TAG, scratch->data, SIZE, NULL, NULL)))
        return false;
    EXPECT(part_holds(scratch, 0, size, OWNERS, 0));
    return true;
}

static bool visit(struct side *side)
{
    char keys[2][MAX_TEXT];
    hear_text(side, keys[0]);
    hear_text(side, keys[1]);
    bool is_well = *keys[1] && open_by_hand(side) && WENT_WELL(mcax_completion_create(side->mcax, &side->done)) &&
                   use_region(side, keys[0]) && use_region(side, keys[1]) && hear_echo(side, SMALL) &&
                   hear_echo(side, 50 * KIB) && hear_echo(side, SIZE);
    close_context(side);
    tell(side, 0);
    return is_well;
}

/* The count of calls varies a little from round to round, so it ends only after several that the fault missed. */
static void fail_each_in_turn(struct side *side)
{
    if (is_lead(side))
        *side = start_peer(side, 0);
    bool is_client = is_lead(side), is_faulty = is_client == (this_case->variant == IN_CLIENT);
    pool = buffer_new(side, SIZE, OWNERS);
    scratch = buffer_new(side, SIZE, BLANK);
    struct holdings first = {0};
    int64_t nth = 0;
    for (unsigned misses = 0; misses < 4; nth++) {
        note("call %d", (int)nth);
        inject_at(is_faulty ? nth : 0);
        bool is_well = is_client ? visit(side) : (serve(side), true);
        inject_at(0);
        note("call %d, %s", (int)nth, injected() ? injected() : "which is the other side's");
        tell(side, injected() != NULL);
        bool has_struck = hear(side) || injected();
        EXPECT(is_well || has_struck);
        misses = has_struck ? 0 : misses + 1;
        if (nth == 0)
            first = holdings();
        expect_no_more_than(first);
    }
    EXPECT(nth > 40);
}

const struct behaviour injection_cases[] = {
    {"every_call_fails_in_client", "There is an error with a cause, nothing leaks, and the context closes.",
     fail_each_in_turn, fail_each_in_turn, BARE, IN_CLIENT},
    {"every_call_fails_in_server", "The same on the side that is called.", fail_each_in_turn, fail_each_in_turn, BARE,
     IN_SERVER},
    {0},
};
