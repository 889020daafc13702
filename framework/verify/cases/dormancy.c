/*
 * Dormant remotes. On a direct path, a revocation waits for each initiator. But an initiator on the owner's machine
 * that has not used a remote of host memory for two ticks of a one-second timer lets it go dormant, which the counter
 * `dormant_remotes` shows. The owner then needs no answer, and the initiator must check for a revocation before its
 * next access.
 *
 * Going dormant takes seconds, so one case tests it all, with a remote for each kind of memory and each first use.
 */
#include "../harness.h"

enum { THREADS = 4, SHARE = 80000, SIZE = THREADS * SHARE, TICK_MS = 1000 };
enum use { SMALL_PUT, LARGE_PUT, GET, ATOMIC, WRITE, SIGNAL, USES };
/* The owner revokes a region while the initiator is stopped, revokes it as the initiator wakes it, or keeps it. */
enum fate { REVOKED_WHILE_STOPPED, REVOKED_AS_IT_WAKES, KEPT, FATES };

/* Memory from malloc, from mcax_alloc, and both in one region. */
static const struct memory_kind *const kinds[][2] = {
    {&malloc_memory, &malloc_memory}, {&library_memory, &library_memory}, {&malloc_memory, &library_memory}};
enum { KINDS = COUNT_OF(kinds), PER_FATE = KINDS * USES };

/* ---- The owner, which is the lead ---- */

struct owned {
    struct buffer *halves[2];
    mcax_region_t *region;
};

/* Where both halves are of one kind, only the first is registered. */
static struct owned publish_owned(struct side *side, size_t kind)
{
    struct owned owned;
    mcax_range_t ranges[2];
    for (size_t i = 0; i < 2; i++) {
        owned.halves[i] = buffer_of(side, kinds[kind][i], i == 0 ? SIZE : 8, TARGET_SEED);
        ranges[i] = (mcax_range_t){owned.halves[i]->data, owned.halves[i]->size};
    }
    OK(mcax_register_ranges(side->mcax, ranges, kinds[kind][0] == kinds[kind][1] ? 1 : 2, READ_WRITE, &owned.region));
    channel_send_text(side, mcax_region_key(owned.region));
    return owned;
}

static void revoke_and_reuse(struct owned *owned)
{
    OK(mcax_deregister(owned->region, patience_ms()));
    fill(owned->halves[0], BLANK);
}

static void revoke_from_dormant(struct side *side)
{
    struct owned owned[FATES][PER_FATE];
    for (enum fate fate = 0; fate < FATES; fate++)
        for (size_t i = 0; i < PER_FATE; i++)
            owned[fate][i] = publish_owned(side, i % KINDS);

    channel_barrier(side);
    stop_peer(side);
    for (size_t i = 0; i < PER_FATE; i++)
        revoke_and_reuse(&owned[REVOKED_WHILE_STOPPED][i]);
    resume_peer(side);
    for (size_t i = 0; i < PER_FATE; i++) {
        channel_barrier(side);
        revoke_and_reuse(&owned[REVOKED_AS_IT_WAKES][i]);
    }

    /* A remote that has woken must confirm again, unless it has had time to go dormant once more. */
    for (size_t i = 0; i < PER_FATE; i++) {
        set_failure_note("kept region %zu", i);
        bool is_attached_directly = channel_recv(side);
        int64_t used_at = (int64_t)channel_recv(side);
        stop_peer(side);
        bool is_awake = is_attached_directly && now_ms() - used_at < TICK_MS / 2;
        mcax_status_t status = mcax_deregister(owned[KEPT][i].region, 0);
        EXPECT_EITHER(is_awake ? MCAX_TIMEOUT : MCAX_OK, is_attached_directly ? MCAX_TIMEOUT : MCAX_OK, status);
        resume_peer(side);
        if (status != MCAX_OK)
            OK(mcax_deregister(owned[KEPT][i].region, patience_ms()));
        channel_send(side, 0);
    }

    for (enum fate fate = 0; fate < FATES; fate++) {
        for (size_t i = 0; i < PER_FATE; i++) {
            set_failure_note("fate %d, region %zu", (int)fate, i);
            EXPECT(has_pattern(owned[fate][i].halves[0], fate == KEPT ? TARGET_SEED : BLANK));
        }
    }
}

/* ---- The initiator ---- */

static struct {
    mcax_remote_t *remote;
    enum use use;
    mcax_status_t expected;
    struct range_set local;
} trial;

/* Whatever writes the region writes what it held at first. Each thread keeps to its own share. */
static mcax_status_t use_remote(struct side *side)
{
    const uint64_t at = side->thread * SHARE;
    const char *data = trial.local.buffers[0]->data + at;
    char got[SMALL];
    uint64_t first_word;
    memcpy(&first_word, data, sizeof first_word);
    const mcax_batch_t batch = {
        trial.local.region, trial.remote, &(mcax_span_t){at, at, 100}, 1, &(mcax_stride_t){50, 200, 200}, 1};
    switch (trial.use) {
    case SMALL_PUT:
        return mcax_put(trial.remote, at, data, SMALL, NULL);
    case LARGE_PUT:
        return final_status(mcax_put(trial.remote, at, data, SHARE, side->done), side->done);
    case ATOMIC:
        return mcax_atomic(trial.remote, at, 8, MCAX_SWAP, first_word, NULL, NULL);
    case WRITE:
        return mcax_write(&batch, 1, NULL);
    case SIGNAL:
        return mcax_put_signal(trial.remote, at + 8, data + 8, SMALL, at, MCAX_SWAP, first_word, NULL);
    default: {
        mcax_status_t status = mcax_get(trial.remote, 0, got, SMALL, NULL);
        EXPECT(status != MCAX_OK || host_has_pattern(got, SMALL, TARGET_SEED));
        return status;
    }
    }
}

static void use_once(struct side *side)
{
    EXPECT_STATUS(trial.expected, use_remote(side));
}

static void use_until_revoked(struct side *side)
{
    while (EXPECT_EITHER(MCAX_OK, MCAX_REVOKED, use_remote(side)) == MCAX_OK)
        continue;
}

static void choose_trial(mcax_remote_t *const *remotes, size_t index, mcax_status_t expected)
{
    set_failure_note("region %zu, expecting %s", index, mcax_status_name(expected));
    trial.remote = remotes[index];
    trial.use = index / KINDS;
    trial.expected = expected;
}

/* Whether any of the region is on a direct path. Where the path is "copy", memory from mcax_alloc is still mapped. */
static bool has_direct_range(mcax_remote_t *const *remotes, size_t index)
{
    for (size_t half = 0; half < 2; half++) {
        const char *method = strchr(mcax_remote_path(remotes[kinds[index % KINDS][half] == &library_memory]), ':');
        if (strcmp(method, ":copy") != 0 && strcmp(method, ":messages") != 0)
            return true;
    }
    return false;
}

static void fall_dormant_and_wake(struct side *side)
{
    mcax_remote_t *remotes[FATES][PER_FATE];
    bool can_go_dormant[PER_FATE];
    uint64_t direct_count = 0;
    side->memory = &malloc_memory;
    trial.local = range_set_new(side, &(size_t){SIZE}, 1, ONE_KIND, TARGET_SEED, 0);
    for (enum fate fate = 0; fate < FATES; fate++) {
        for (size_t i = 0; i < PER_FATE; i++) {
            remotes[fate][i] = attach_on_any_path(side);
            choose_trial(remotes[fate], i, MCAX_OK);
            use_once(side);
        }
    }
    for (size_t i = 0; i < PER_FATE; i++)
        direct_count += can_go_dormant[i] = has_direct_range(remotes[KEPT], i);
    EXPECT_SOON(counter_of(side, "dormant_remotes") == FATES * direct_count);
    channel_barrier(side);

    for (size_t i = 0; i < PER_FATE; i++) {
        choose_trial(remotes[REVOKED_AS_IT_WAKES], i, MCAX_OK);
        channel_barrier(side);
        in_threads(side, 2, use_until_revoked);
        choose_trial(remotes[REVOKED_WHILE_STOPPED], i, MCAX_REVOKED);
        in_threads(side, 2, use_once);
    }
    for (size_t i = 0; i < PER_FATE; i++) {
        choose_trial(remotes[KEPT], i, MCAX_OK);
        int64_t used_at = now_ms();
        in_threads(side, THREADS, use_once);
        channel_send(side, can_go_dormant[i]);
        channel_send(side, (uint64_t)used_at);
        channel_recv(side);
    }

    for (enum fate fate = 0; fate < FATES; fate++)
        for (size_t i = 0; i < PER_FATE; i++)
            mcax_detach(remotes[fate][i]);
    EXPECT_SOON(counter_of(side, "dormant_remotes") == 0);
    range_set_free(&trial.local);
}

const struct test_case dormancy_cases[] = {
    {"idle_holder_delays_no_revocation",
     "An initiator that has been idle for two seconds need not confirm. Its remotes then wake, or give MCAX_REVOKED.",
     revoke_from_dormant, fall_dormant_and_wake, ONCE_PER_BTL | THREADED | ONE_MACHINE},
    {"idle_holder_delays_no_revocation_on_any_path", "The same holds with the settings of every other path.",
     revoke_from_dormant, fall_dormant_and_wake, FULL_ONLY | THREADED | ONE_MACHINE},
    {0},
};
