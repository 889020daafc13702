/*
 * An abort or a deregistration takes memory back from the btl while the peer is stopped in the middle of a packet. The
 * lead then overwrites it, and lets the peer go on. Nothing more may be written there, nothing of the new contents may
 * reach the peer, and the connection must still be in step.
 */
#include "stripes.h"

#include <signal.h>
#include <sys/wait.h>

#define SIZE (48 * MIB) /* far more than the sockets hold */
enum { SENT_SEED = 7, REUSED_SEED };

/* What the lead's memory is used for. In the last two it is a region, and the peer is the initiator. */
enum use { SEND, RECV, PUT, GET, PEERS_GET, PEERS_PUT };

static bool does_lead_send(void)
{
    return this_case->variant == SEND || this_case->variant == PUT || this_case->variant == PEERS_GET;
}

static void start_transfer(struct side *side, mcax_remote_t *remote, struct buffer *buffer, bool is_sender)
{
    if (remote && is_sender)
        OK(mcax_put(remote, 0, buffer->data, SIZE, side->done));
    else if (remote)
        OK(mcax_get(remote, 0, buffer->data, SIZE, side->done));
    else if (is_sender)
        OK(mcax_send(side->mcax, side->peer, TAG, buffer->data, SIZE, side->done));
    else
        OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data, SIZE, NULL, side->done));
}

/* Returns whether the btl had the memory. It has none if the peer was stopped between two packets, or too late. */
static bool take_back_once(struct side *side, struct buffer *buffer)
{
    const enum use use = this_case->variant;
    const char *uncopied = does_lead_send() ? "btl_tcp_gathered_bytes" : "btl_tcp_placed_bytes";
    const uint64_t moved = counter_of(side, uncopied), recalled = counter_of(side, "btl_tcp_recalled_bytes");
    fill(buffer, does_lead_send() ? SENT_SEED : BLANK);
    mcax_remote_t *remote = use == PUT || use == GET ? attach_published(side) : NULL;
    mcax_region_t *region = use >= PEERS_GET ? publish_region(side, buffer->data, SIZE, READ_WRITE) : NULL;
    channel_barrier(side);
    if (!region)
        start_transfer(side, remote, buffer, does_lead_send());
    EXPECT_SOON(counter_of(side, uncopied) > moved);
    stop_peer(side);

    if (region)
        OK(mcax_deregister(region, patience_ms()));
    else
        EXPECT_EITHER(MCAX_CANCELLED, MCAX_OK, abort_and_wait(side->done));
    fill(buffer, REUSED_SEED);
    resume_peer(side);
    exchange_messages(side, LARGE);
    channel_barrier(side);
    EXPECT(has_pattern(buffer, REUSED_SEED));
    if (remote)
        mcax_detach(remote);
    return counter_of(side, "btl_tcp_recalled_bytes") > recalled;
}

static void take_back(struct side *side)
{
    open_stripes(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    const int64_t give_up = now_ms() + patience_ms();
    for (unsigned left = rounds(1); left > 0; channel_send(side, left)) {
        EXPECT(now_ms() < give_up || is_full_run());
        left -= take_back_once(side, buffer);
    }
}

static void be_stopped(struct side *side)
{
    const enum use use = this_case->variant;
    open_stripes(side);
    struct buffer *buffer = buffer_new(side, SIZE, BLANK);
    do {
        fill(buffer, does_lead_send() ? BLANK : SENT_SEED);
        mcax_region_t *region = use == PUT || use == GET ? publish_region(side, buffer->data, SIZE, READ_WRITE) : NULL;
        mcax_remote_t *remote = use >= PEERS_GET ? attach_published(side) : NULL;
        channel_barrier(side);
        if (!region)
            start_transfer(side, remote, buffer, !does_lead_send());
        const mcax_status_t status = EXPECT_EITHER(remote ? MCAX_REVOKED : MCAX_CANCELLED, MCAX_OK, await(side->done));
        exchange_messages(side, LARGE);
        channel_barrier(side);
        if (region)
            OK(mcax_deregister(region, patience_ms()));
        if (remote)
            mcax_detach(remote);
        EXPECT(status == MCAX_OK && !region ? has_pattern(buffer, SENT_SEED)
                                            : has_either_pattern(buffer, SENT_SEED, BLANK));
    } while (channel_recv(side));
}

/* ---- Many readers ---- */

enum { READERS = 20 };

static void deregister_under_stopped_readers(struct side *side)
{
    open_context(side, NULL);
    struct buffer *buffer = buffer_new(side, SIZE, SENT_SEED);
    mcax_region_t *region;
    OK(mcax_register(side->mcax, buffer->data, SIZE, MCAX_READ, &region));
    static struct side readers[READERS];
    for (unsigned i = 0; i < READERS; i++) {
        readers[i] = start_peer(side, i);
        channel_send_text(&readers[i], mcax_region_key(region));
        EXPECT(waitid(P_PID, (id_t)readers[i].pid, &(siginfo_t){0}, WSTOPPED) == 0);
    }
    EXPECT_SOON(counter_of(side, "queued_gets") == READERS);
    sleep_ms(MOMENT_MS);
    OK(mcax_deregister(region, 0));
    const uint64_t recalled = counter_of(side, "btl_tcp_recalled_bytes");
    EXPECT(recalled > 0);
    EXPECT_BELOW(36 * MIB + READERS * (256 * KIB), recalled);
    for (unsigned i = 0; i < READERS; i++) {
        resume_peer(&readers[i]);
        dismiss_peer(&readers[i]);
    }
}

/* Every block goes to the same place, since only the owner's side matters. */
static void post_get_and_stop(struct side *side)
{
    enum { BLOCKS = 256 };
    open_context(side, NULL);
    mcax_remote_t *remote = attach_on_any_path(side);
    struct buffer *buffer = buffer_new(side, 2 * MIB, BLANK);
    while (counter_of(side, "btl_tcp_placed_bytes") == 0)
        OK(mcax_get(remote, 0, buffer->data, buffer->size, NULL));
    mcax_span_t spans[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++)
        spans[i] = (mcax_span_t){.size = buffer->size};
    OK(mcax_getv(remote, buffer->data, spans, BLOCKS, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    raise(SIGSTOP);
    EXPECT_STATUS(MCAX_REVOKED, await(side->done));
}

const struct test_case recall_cases[] = {
    {"aborted_send_is_recalled", "An aborted send gives its buffer back at once, and none of its later bytes leave.",
     take_back, be_stopped, .variant = SEND},
    {"aborted_receive_is_recalled", "An aborted receive gives its buffer back at once, and no byte lands there later.",
     take_back, be_stopped, .variant = RECV},
    {"aborted_put_is_recalled", "An aborted put gives its buffer back at once, and none of its later bytes leave.",
     take_back, be_stopped, .variant = PUT},
    {"aborted_get_is_recalled", "An aborted get gives its buffer back at once, and no byte lands there later.",
     take_back, be_stopped, .variant = GET},
    {"region_being_read_is_recalled", "Deregistration waits for no stopped reader, who sees nothing written after it.",
     take_back, be_stopped, THREADED, .variant = PEERS_GET},
    {"region_being_written_is_recalled", "Deregistration waits for no stopped writer, and no byte lands after it.",
     take_back, be_stopped, THREADED, .variant = PEERS_PUT},
    {"recall_is_bounded_for_many_readers", "What a deregistration has to copy grows little with the stopped readers.",
     deregister_under_stopped_readers, post_get_and_stop, BARE | FIRST_ONLY},
    {0},
};
