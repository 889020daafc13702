/*
 * Revocation: once mcax_deregister has returned MCAX_OK, no peer reads or writes another byte of the region.
 *
 * The target is the process that registered the region, and an initiator is a peer that has attached it. The names of
 * the cases call an initiator a "holder". On a direct path, the initiator accesses the target's memory itself, so the
 * target must wait until it confirms the revocation or dies.
 */
#include "../harness.h"

enum { REGION_SIZE = 2 * MIB + 8, PEERS = 3 };

/* Deregisters, then overwrites the memory with BLANK as its next user might. A late put would change that pattern. */
static void revoke_and_reuse(struct published_region published)
{
    OK(mcax_deregister(published.region, patience_ms()));
    fill(published.buffer, BLANK);
}

/* ---- An idle initiator ---- */

static void use_after_revocation(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL, *refused = NULL;
    struct buffer *local = buffer_new(side, REGION_SIZE, INITIATOR_SEED);
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    read_and_write(side, remote);
    channel_barrier(side);
    channel_barrier(side);

    for (size_t size = 8; size <= REGION_SIZE; size *= 8) {
        set_failure_note("%zu bytes", size);
        const mcax_span_t spans[] = {{0, 8, size}, {size, 0, 8}};
        EXPECT_ERROR(side, MCAX_REVOKED, mcax_put(remote, 0, local->data, size, NULL));
        EXPECT_ERROR(side, MCAX_REVOKED, mcax_get(remote, 0, local->data, size, NULL));
        EXPECT_ERROR(side, MCAX_REVOKED, mcax_putv(remote, local->data, spans, COUNT_OF(spans), NULL));
        EXPECT_ERROR(side, MCAX_REVOKED, mcax_getv(remote, local->data, spans, COUNT_OF(spans), NULL));
        EXPECT_STATUS(MCAX_REVOKED, final_status(mcax_put(remote, 0, local->data, size, side->done), side->done));
    }
    uint64_t old = 7;
    EXPECT_ERROR(side, MCAX_REVOKED, mcax_atomic(remote, 0, 8, MCAX_ADD, 1, &old, NULL));
    EXPECT_ERROR(side, MCAX_REVOKED, mcax_compare_swap(remote, 0, 4, 0, 1, &old, NULL));
    EXPECT_ERROR(side, MCAX_REVOKED, mcax_attach(side->mcax, key, &refused, NULL));
    EXPECT(old == 7 && !refused && has_pattern(local, INITIATOR_SEED));

    EXPECT_EQUAL(REGION_SIZE, mcax_remote_size(remote));
    EXPECT_EQUAL(side->peer, mcax_remote_owner(remote));
    mcax_detach(remote);
    exchange_messages(side, SMALL);
}

static void revoke_from_idle_initiator(struct side *side)
{
    struct published_region published = publish_new_region(side, REGION_SIZE, READ_WRITE);
    channel_barrier(side);
    revoke_and_reuse(published);
    channel_barrier(side);
    exchange_messages(side, SMALL);
    EXPECT(has_pattern(published.buffer, BLANK));
}

static void revoke_from_each_other(struct side *side)
{
    for (unsigned round = 0; round < rounds(20); round++) {
        struct published_region published = publish_new_region(side, SMALL, READ_WRITE);
        mcax_remote_t *remote = attach_published(side);
        channel_barrier(side);
        revoke_and_reuse(published);
        channel_barrier(side);
        EXPECT_STATUS(MCAX_REVOKED, mcax_get(remote, 0, published.buffer->data, SMALL, NULL));
        mcax_detach(remote);
    }
}

static void attach_during_revocation(struct side *side)
{
    struct buffer *local = buffer_new(side, SMALL, INITIATOR_SEED);
    for (unsigned round = 0; round < rounds(100); round++) {
        char key[MAX_TEXT];
        mcax_remote_t *remote = NULL;
        channel_recv_text(side, key);
        mcax_status_t started = mcax_attach(side->mcax, key, &remote, side->done);
        channel_send(side, round);
        mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, final_status(started, side->done));
        channel_barrier(side);
        if (status == MCAX_OK)
            EXPECT_STATUS(MCAX_REVOKED, mcax_put(remote, 0, local->data, SMALL, NULL));
        mcax_detach(remote);
    }
}

static void revoke_during_attach(struct side *side)
{
    struct buffer *buffer = buffer_new(side, SMALL, TARGET_SEED);
    for (unsigned round = 0; round < rounds(100); round++) {
        mcax_region_t *region = publish_region(side, buffer->data, SMALL, READ_WRITE);
        EXPECT_EQUAL(round, channel_recv(side));
        OK(mcax_deregister(region, patience_ms()));
        channel_barrier(side);
    }
    EXPECT(has_pattern(buffer, TARGET_SEED));
}

/* ---- An initiator in the middle of transfers ---- */

enum traffic { SMALL_PUTS, MEDIUM_PUTS, LARGE_PUTS, SCATTERED_PUTS, SMALL_GETS, LARGE_GETS, TRAFFIC_KINDS };

/* Variants: what the target does to the initiator around the revocation. */
enum { REVOKE, DISCONNECT, STOP_AND_RESUME, STOP_AND_KILL, STOP_AND_DISCONNECT };

/* Each of THREADS threads keeps BURST transfers in flight. Each transfer has its own slice of the region. */
enum {
    THREADS = 3,
    BURST = 2,
    SPANS = 600,
    STRIDE = 1000,
    SLICE_SIZE = SPANS * STRIDE,
    BUSY_REGION_SIZE = THREADS * BURST * SLICE_SIZE
};

/* What the threads of one initiator share. */
static struct {
    mcax_remote_t *remote;
    struct buffer *local; /* the same size and pattern as the region */
    enum traffic traffic;
    mcax_span_t spans[THREADS * BURST * SPANS];
    atomic_uint active_threads; /* how many threads have completed a first burst */
} workload;

static mcax_status_t start_in_slice(size_t slice, mcax_completion_t *done)
{
    static const size_t sizes[] = {[SMALL_PUTS] = 8,
                                   [MEDIUM_PUTS] = 30000,
                                   [LARGE_PUTS] = SLICE_SIZE,
                                   [SMALL_GETS] = 1000,
                                   [LARGE_GETS] = SLICE_SIZE};
    const size_t offset = slice * SLICE_SIZE, size = sizes[workload.traffic];
    char *base = workload.local->data;
    if (workload.traffic == SCATTERED_PUTS)
        return mcax_putv(workload.remote, base, &workload.spans[slice * SPANS], SPANS, done);
    if (workload.traffic == SMALL_GETS || workload.traffic == LARGE_GETS)
        return mcax_get(workload.remote, offset, base + offset, size, done);
    return mcax_put(workload.remote, offset, base + offset, size, done);
}

static mcax_status_t move_burst(struct side *side)
{
    for (size_t i = 0; i < BURST; i++)
        if (start_in_slice((size_t)side->thread * BURST + i, side->done) != MCAX_OK)
            break;
    return await(side->done);
}

/* Transfers until an operation fails. The last thread to finish its first burst tells the target to go ahead. */
static void transfer_until_refused(struct side *side)
{
    OK(move_burst(side));
    if (++workload.active_threads == THREADS)
        channel_send(side, workload.traffic);

    mcax_status_t status;
    while ((status = move_burst(side)) == MCAX_OK)
        continue;
    bool is_disconnected = this_case->variant == DISCONNECT || this_case->variant == STOP_AND_DISCONNECT;
    EXPECT_EITHER(MCAX_REVOKED, is_disconnected ? MCAX_PEER_LOST : MCAX_REVOKED, status);
}

/*
 * The initiator. In each round it reads a kind of traffic and a key from the channel, and transfers until it is
 * refused. TRAFFIC_KINDS ends it. Puts write the pattern that the region already has, so they can run beside gets.
 */
static void transfer_on_request(struct side *side)
{
    for (uint64_t i = 0; i < COUNT_OF(workload.spans); i++)
        workload.spans[i] = (mcax_span_t){i * STRIDE, i * STRIDE, STRIDE - 100};
    workload.local = buffer_new(side, BUSY_REGION_SIZE, TARGET_SEED);
    while ((workload.traffic = channel_recv(side)) != TRAFFIC_KINDS) {
        set_failure_note("traffic %d", (int)workload.traffic);
        workload.remote = attach_published(side);
        workload.active_threads = 0;
        in_threads(side, THREADS, transfer_until_refused);
        EXPECT(has_pattern(workload.local, TARGET_SEED)); /* no get has seen what the target wrote after revoking */
        mcax_detach(workload.remote);
        channel_barrier(side);
    }
}

/* Sends the initiator a kind of traffic and the key, and waits until all of its threads are transferring. */
static void start_traffic(struct side *initiator, struct published_region published, enum traffic traffic)
{
    set_failure_note("traffic %d", (int)traffic);
    channel_send(initiator, traffic);
    channel_send_text(initiator, mcax_region_key(published.region));
    EXPECT_EQUAL(traffic, channel_recv(initiator));
}

static struct published_region register_new_buffer(struct side *side)
{
    struct published_region published = {buffer_new(side, BUSY_REGION_SIZE, TARGET_SEED), NULL};
    OK(mcax_register(side->mcax, published.buffer->data, BUSY_REGION_SIZE, READ_WRITE, &published.region));
    return published;
}

static void expect_no_late_byte(struct published_region published)
{
    EXPECT(has_pattern(published.buffer, BLANK));
    buffer_free(published.buffer);
}

static void revoke_amid_transfers(struct side *side)
{
    for (unsigned round = 0; round < rounds(2 * TRAFFIC_KINDS); round++) {
        struct published_region published = register_new_buffer(side);
        start_traffic(side, published, round % TRAFFIC_KINDS);
        revoke_and_reuse(published);
        channel_barrier(side);
        expect_no_late_byte(published);
    }
    channel_send(side, TRAFFIC_KINDS);
}

static void revoke_from_several(struct side *side)
{
    static const enum traffic traffic[PEERS] = {LARGE_PUTS, SMALL_PUTS, LARGE_GETS};
    struct side initiators[PEERS] = {*side};
    struct published_region published = register_new_buffer(side);
    for (unsigned i = 1; i < PEERS; i++)
        initiators[i] = start_peer(side, i);
    for (unsigned i = 0; i < PEERS; i++)
        start_traffic(&initiators[i], published, traffic[i]);
    revoke_and_reuse(published);
    for (unsigned i = 0; i < PEERS; i++) {
        channel_barrier(&initiators[i]);
        channel_send(&initiators[i], TRAFFIC_KINDS);
        if (i > 0)
            dismiss_peer(&initiators[i]);
    }
    expect_no_late_byte(published);
}

/*
 * Tries to revoke while the initiator is stopped, and returns whether the region is deregistered. On a direct path that
 * must time out, though the key must already be refused.
 */
static bool revoke_from_stopped(struct side *side, struct published_region published)
{
    if (!is_direct(side)) {
        revoke_and_reuse(published);
        return true;
    }
    char key[MAX_TEXT];
    mcax_remote_t *refused = NULL;
    memcpy(key, mcax_region_key(published.region), strlen(mcax_region_key(published.region)) + 1);
    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_deregister(published.region, 0));
    EXPECT_ERROR(side, MCAX_TIMEOUT, mcax_deregister(published.region, MOMENT_MS));
    EXPECT_STATUS(MCAX_REVOKED, mcax_attach(side->mcax, key, &refused, NULL));
    return false;
}

/* Stops, disconnects or kills a busy initiator as the variant says, revokes, and checks that no put arrives later. */
static void disrupt_one_initiator(struct side *side, enum traffic traffic)
{
    const unsigned disruption = this_case->variant;
    struct published_region published = register_new_buffer(side);
    start_traffic(side, published, traffic);
    if (disruption != DISCONNECT)
        stop_peer(side);
    if (disruption == DISCONNECT || disruption == STOP_AND_DISCONNECT)
        OK(mcax_disconnect(side->mcax, side->peer));
    bool is_gone = disruption != DISCONNECT && revoke_from_stopped(side, published);

    if (disruption == STOP_AND_KILL)
        kill_peer(side);
    else
        resume_peer(side);
    if (!is_gone)
        revoke_and_reuse(published);
    if (side->pid) {
        channel_barrier(side);
        channel_send(side, TRAFFIC_KINDS);
        dismiss_peer(side);
    }
    expect_no_late_byte(published);
}

static void disrupt_initiators(struct side *side)
{
    static const enum traffic traffic[] = {SMALL_PUTS, LARGE_PUTS, LARGE_GETS};
    for (unsigned round = 0; round < rounds(COUNT_OF(traffic)); round++) {
        if (round > 0)
            *side = start_peer(side, round);
        disrupt_one_initiator(side, traffic[round % COUNT_OF(traffic)]);
    }
}

/* ---- A peer that has detached ---- */

/* The stopped peer has detached one region, never attached another, and is still attached only to a third. */
static void revoke_past_bystander(struct side *side)
{
    struct published_region detached = publish_new_region(side, SMALL, READ_WRITE), unknown = register_new_buffer(side);
    publish_region(side, detached.buffer->data, SMALL, READ_WRITE);
    channel_barrier(side);
    stop_peer(side);
    revoke_and_reuse(detached);
    revoke_and_reuse(unknown);
    resume_peer(side);
}

/* The second attach is a round trip behind the detach, so the target has handled the detach before the barrier. */
static void detach_then_attach_another(struct side *side)
{
    mcax_detach(attach_published(side));
    attach_published(side);
    channel_barrier(side);
}

const struct test_case revocation_cases[] = {
    {"revoked_region_refuses_everything",
     "An idle initiator is revoked; then its operations and the key give MCAX_REVOKED, and move no byte.",
     use_after_revocation, revoke_from_idle_initiator, SELF},
    {"revocations_cross", "Two processes may at the same time revoke regions that the other has attached.",
     revoke_from_each_other, revoke_from_each_other, SELF},
    {"revocation_catches_unfinished_attach", "An attach that races with a revocation fails, or is revoked too.",
     attach_during_revocation, revoke_during_attach, SELF},
    {"no_byte_moves_after_revocation",
     "After MCAX_OK, an initiator that was in mid-transfer reads and writes no other byte.", revoke_amid_transfers,
     transfer_on_request, SELF | THREADED, REVOKE},
    /* Three initiators transfer at once, and the revocation must cover all of them. */
    {"revocation_reaches_every_holder", "After MCAX_OK, none of several initiators moves another byte.",
     revoke_from_several, transfer_on_request, THREADED, REVOKE},
    /* A disconnected initiator may still have transfers in flight, and the revocation must wait for them. */
    {"revocation_covers_disconnected_holder",
     "After MCAX_OK, an initiator that was just disconnected moves no other byte.", disrupt_initiators,
     transfer_on_request, 0, DISCONNECT},
    /* An initiator may be stopped in the middle of a direct write, which would go on when it resumes. */
    {"stopped_holder_delays_revocation",
     "A stopped initiator causes MCAX_TIMEOUT until it resumes if its path is direct, and no delay otherwise.",
     disrupt_initiators, transfer_on_request, 0, STOP_AND_RESUME},
    {"death_confirms_revocation", "A revocation that waits for a stopped initiator completes when that initiator dies.",
     disrupt_initiators, transfer_on_request, KILLS_MID_TRANSFER, STOP_AND_KILL},
    /* A closed control link does not prove that the initiator has stopped writing, so its grant stays. */
    {"hang_up_confirms_nothing", "Disconnecting a stopped initiator on a direct path does not complete a revocation.",
     disrupt_initiators, transfer_on_request, KILLS_MID_TRANSFER, STOP_AND_DISCONNECT},
    /* The target waits only for peers that have a grant on the region, that is, those attached to it. */
    {"only_holders_delay_revocation",
     "A stopped peer delays no revocation of a region that it has detached, or never attached.", revoke_past_bystander,
     detach_then_attach_another},
    {0},
};
