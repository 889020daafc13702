/* The threads that wait for a word of their own region to change. */
#include "core/rma/signal_wait.h"

#include "core/progress/wait.h"
#include "core/rma/region.h"

#include <inttypes.h>

/* A plain put, an atomic through a mapping or the owner's own store wakes nobody. This timer finds those. */
#define POLL_INTERVAL MILLISECOND

/* On the waiting thread's stack. */
struct signal_waiter {
    const mcax_region_t *region;
    const _Atomic uint64_t *word;
    uint64_t old, seen; /* the first value that differs is kept, even if the word changes back */
    struct signal_waiter *prev, *next;
};

/* Returns whether it has only now seen the change. */
static bool look_at_word(struct signal_waiter *waiter)
{
    if (waiter->seen != waiter->old)
        return false;
    waiter->seen = atomic_load(waiter->word);
    return waiter->seen != waiter->old;
}

static bool is_wait_over(void *arg)
{
    struct signal_waiter *waiter = arg;
    look_at_word(waiter);
    return waiter->seen != waiter->old || waiter->region->is_revoked || waiter->region->mcax->is_closing;
}

/* Any peer may signal, so warn_after passes it over. */
static struct wait_subject describe_wait(const void *arg)
{
    const struct signal_waiter *waiter = arg;
    return (struct wait_subject){{.name = "signal wait", .awaits = "a change of its word", .may_wait_long = true},
                                 MCAX_ANY_PEER,
                                 (uintptr_t)waiter->word};
}

/* ---- The poller ---- */

static bool poll_words(void *arg)
{
    mcax_t *mcax = arg;
    bool has_changed = false;
    struct signal_waiter *waiter;
    DL_FOREACH(rma_of(mcax)->signals.waiters, waiter)
        has_changed |= look_at_word(waiter);
    if (has_changed)
        progress_wake_waiters(mcax);
    return has_changed;
}

/* The progress thread polls after every timer, so this only has to repeat. */
static void keep_timer_running(void *arg)
{
    mcax_t *mcax = arg;
    struct signals *signals = &rma_of(mcax)->signals;
    if (signals->waiters && signals->timer.when == 0)
        timer_set(progress_loop(mcax), &signals->timer, POLL_INTERVAL);
}

static bool arm_words(struct poller *poller, mcax_btl_wake_t wake)
{
    (void)wake;
    keep_timer_running(poller->arg);
    atomic_thread_fence(memory_order_seq_cst); /* between the btls' arming and the look at the words */
    return !poll_words(poller->arg);
}

void signals_open(mcax_t *mcax)
{
    struct signals *signals = &rma_of(mcax)->signals;
    signals->poller = (struct poller){.poll = poll_words, .arg = mcax, .arm = arm_words};
    signals->timer = (struct timer){.fire = keep_timer_running, .arg = mcax};
    progress_add_poller(mcax, &signals->poller);
}

/* ---- The call ---- */

static mcax_status_t find_word(const mcax_region_t *region, uint64_t offset, const _Atomic uint64_t **word)
{
    if (!fits(offset, sizeof **word, region->layout.size))
        return mcax_fail(MCAX_DENIED,
                         "the word at offset %" PRIu64 " is outside the region, which has %" PRIu64 " bytes", offset,
                         region->layout.size);
    const struct extent *extent = layout_find(&region->layout, offset);
    if (extent->queue && !(region->shape.flags & SHAPE_IS_LIST))
        return mcax_fail(MCAX_UNSUPPORTED, "the region is GPU memory; signals need a region of host memory");
    if (extent->queue || offset + sizeof **word > extent->end || (uintptr_t)extent_address(extent, offset) % 8 != 0)
        return mcax_fail(MCAX_INVALID,
                         "the word at offset %" PRIu64 " must lie in one range of host memory, aligned to 8 bytes",
                         offset);
    *word = (const _Atomic uint64_t *)extent_address(extent, offset);
    return MCAX_OK;
}

static mcax_status_t wait_for_change(mcax_region_t *region, struct signal_waiter *waiter, struct thread *thread,
                                     int timeout_ms)
{
    mcax_t *mcax = region->mcax;
    struct signals *signals = &rma_of(mcax)->signals;
    region_hold(region);
    DL_APPEND(signals->waiters, waiter);
    signals->poller.is_active = true;
    const struct wait wait = {is_wait_over, waiter, .deadline = deadline_after(thread, timeout_ms),
                              .describe = describe_wait};
    const bool is_over = progress_wait(mcax, thread, &wait);
    DL_DELETE(signals->waiters, waiter);
    signals->poller.is_active = signals->waiters != NULL;
    region_release(region);

    if (waiter->seen != waiter->old)
        return MCAX_OK;
    if (!is_over)
        return mcax_fail(MCAX_TIMEOUT, "the word has not changed yet; wait again");
    return mcax->is_closing ? fail_closing()
                            : mcax_fail(MCAX_REVOKED, "the region is being deregistered, so no signal will come");
}

mcax_status_t mcax_wait_signal(mcax_region_t *region, uint64_t offset, uint64_t *value, int timeout_ms)
{
    if (!region || !value)
        return fail_null(region ? "value" : "region");
    struct signal_waiter waiter = {region, .old = *value, .seen = *value};
    mcax_status_t status = find_word(region, offset, &waiter.word);
    if (waiter.word && !look_at_word(&waiter)) {
        mcax_t *mcax = region->mcax;
        struct thread *thread = progress_enter(mcax);
        status = progress_leave(mcax, thread, wait_for_change(region, &waiter, thread, timeout_ms));
    }
    if (status == MCAX_OK)
        *value = waiter.seen;
    return status;
}
