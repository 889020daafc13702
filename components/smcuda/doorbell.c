/*
 * How a receiver finds new packets, and how it sleeps.
 *
 * A few busy rings are in the polled set: the receiver checks them on every call of `progress`, and their senders only
 * write the packet. The sender on any other ring also sets its bit in the receiver's doorbell, a bitmap in shared
 * memory, and writes the receiver's eventfd if the doorbell is armed. A ring is promoted to the polled set once enough
 * packets have come by way of the doorbell, and demoted when it is idle or the receiver arms.
 *
 * Two rules ensure that no wake-up is lost; tests/models/wake.pml checks them:
 *   1.  Arming demotes every ring, and then issues a membarrier. That makes visible any packet whose sender still saw
 *       its ring as polled, and so did not use the doorbell.
 *   2.  If the doorbell is armed, promoting a ring first writes the eventfd. The thread that sleeps on it then wakes,
 *       and has to arm again before it sleeps, which demotes the ring.
 */
#include "smcuda.h"

#include <linux/membarrier.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * A demotion's membarrier interrupts every processor that is running an mcax process. So a ring is promoted only once
 * the doorbell has led to it several times with no sleep in between, and not soon after a membarrier. A process that
 * sleeps for each message thus issues none.
 */
enum { VISITS_BEFORE_PROMOTION = 16, REST_AFTER_BARRIER = MILLISECOND, POLLS_PER_IDLE_CHECK = 1 << 16 };
/* A peer that takes longer than this to wake is stopped, or waits for a core, and is not worth spinning for. */
enum { LONGEST_WAKEUP = 2 * MILLISECOND };

bool barrier_enable(void)
{
    return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED, 0, 0) == 0;
}

static void global_barrier(struct module *module)
{
    module->barrier_at = now_ns();
    mcax_count_locked(&module->counters[COUNT_BARRIERS], 1);
    /*
     * A seccomp filter that was installed after the registration may forbid the call. Sleep for a millisecond instead:
     * no store stays in a processor's store buffer for that long.
     */
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL_EXPEDITED, 0, 0) < 0)
        for (struct timespec left = {.tv_nsec = 1000000}; nanosleep(&left, &left) < 0;)
            continue;
}

static void doorbell_set_bit(struct doorbell *doorbell, uint32_t index)
{
    atomic_fetch_or(&doorbell->words[index / 64], UINT64_C(1) << index % 64);
    atomic_fetch_or(&doorbell->groups, UINT64_C(1) << index / 64 / GROUP_WORDS);
}

/*
 * Writes the eventfd if the doorbell is armed at level `needed` or above, and returns whether it did. It disarms only
 * after the write. In the other order, a process that died or was stopped between the two steps would leave the
 * receiver asleep and disarmed, and no other sender would wake it.
 */
static bool wake_if_armed(struct doorbell *doorbell, int wake_fd, mcax_btl_wake_t needed)
{
    uint64_t armed = atomic_load(&doorbell->armed);
    if ((armed & WAKE_LEVEL_MASK) < needed)
        return false;
    eventfd_write(wake_fd, 1);
    atomic_compare_exchange_strong(&doorbell->armed, &armed, 0);
    return true;
}

bool doorbell_notify(struct endpoint *endpoint, bool is_urgent)
{
    doorbell_set_bit(endpoint->peer_doorbell, endpoint->peer_index);
    if (!wake_if_armed(endpoint->peer_doorbell, endpoint->peer_wake_fd,
                       is_urgent ? MCAX_WAKE_FOR_URGENT : MCAX_WAKE_FOR_ALL))
        return false;
    mcax_count(&endpoint->module->counters[COUNT_WAKEUPS], 1);
    return true;
}

static void note_woken(struct endpoint *endpoint, bool is_without_packet)
{
    endpoint->module->woken = endpoint;
    endpoint->module->woken_at = now_ns();
    endpoint->module->has_woken_without_packet = is_without_packet;
}

void doorbell_announce_packets(struct endpoint *endpoint, bool is_urgent)
{
    if (doorbell_notify(endpoint, is_urgent))
        note_woken(endpoint, false);
}

/*
 * A peer that is not armed will see its word unaided, and is spared the doorbell's cache line. For one that is, the bit
 * is set as well as the eventfd, since another of its threads may arm, and so read the eventfd, before the sleeper
 * runs.
 */
void smcuda_wake_peer(void *opaque)
{
    struct endpoint *endpoint = opaque;
    if ((atomic_load(&endpoint->peer_doorbell->armed) & WAKE_LEVEL_MASK) == MCAX_WAKE_FOR_ALL &&
        doorbell_notify(endpoint, false))
        note_woken(endpoint, true);
}

/* A peer that has woken first clears its doorbell and drains its ring. */
static bool has_peer_woken(const struct endpoint *endpoint)
{
    if (endpoint->module->has_woken_without_packet)
        return !(atomic_load(&endpoint->peer_doorbell->words[endpoint->peer_index / 64]) >> endpoint->peer_index % 64 &
                 1);
    return atomic_load(&endpoint->out->consumed) == endpoint->sent;
}

bool smcuda_is_waking_peer(void *opaque)
{
    struct module *module = opaque;
    if (module->woken && (has_peer_woken(module->woken) || now_ns() - module->woken_at > LONGEST_WAKEUP))
        module->woken = NULL;
    return module->woken != NULL;
}

static void set_polled(struct endpoint *endpoint, bool is_polled)
{
    endpoint->is_polled = is_polled;
    endpoint->doorbell_visits = 0;
    atomic_store(&endpoint->in->is_polled, is_polled);
}

void doorbell_remove_endpoint(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    if (module->woken == endpoint)
        module->woken = NULL;
    for (size_t i = 0; i < module->polled_count; i++)
        if (module->polled[i] == endpoint)
            module->polled[i] = module->polled[--module->polled_count];
}

/*
 * Demotes all rings of the polled set but the first `kept`. A sender may have written a packet without using the
 * doorbell just before it saw the demotion, so this sets the bit of each ring that has a packet.
 */
static void demote_rings(struct module *module, size_t kept)
{
    for (size_t i = kept; i < module->polled_count; i++)
        set_polled(module->polled[i], false);
    global_barrier(module);
    while (module->polled_count > kept) {
        const struct endpoint *endpoint = module->polled[--module->polled_count];
        if (ring_has_packet(endpoint))
            doorbell_set_bit(module->doorbell, endpoint->index);
    }
}

/* Demotes the rings that have received nothing since the previous call. */
static void demote_idle_rings(struct module *module)
{
    size_t kept = 0;
    for (size_t i = 0; i < module->polled_count; i++) {
        struct endpoint *endpoint = module->polled[i];
        if (endpoint->received != endpoint->received_at_idle_check) {
            module->polled[i] = module->polled[kept];
            module->polled[kept++] = endpoint;
        }
        endpoint->received_at_idle_check = endpoint->received;
    }
    if (kept < module->polled_count)
        demote_rings(module, kept);
}

/* Counts a visit that has found packets, and returns whether the ring should now be promoted. */
static bool earns_promotion(struct module *module, struct endpoint *endpoint)
{
    if (endpoint->visits_arming != module->armings)
        endpoint->doorbell_visits = 0;
    endpoint->visits_arming = module->armings;
    return ++endpoint->doorbell_visits % VISITS_BEFORE_PROMOTION == 0 && endpoint->has_barrier &&
           module->polled_count < MAX_POLLED && now_ns() - module->barrier_at > REST_AFTER_BARRIER;
}

/* Handles an endpoint whose doorbell bit was set: looks at the jobs, drains the ring, and promotes it if it is busy. */
static void serve_endpoint(struct module *module, struct endpoint *endpoint)
{
    transfer_check_helper(endpoint);
    helper_start_if_needed(endpoint);
    if (endpoint->is_polled)
        return;

    uint32_t before = endpoint->received;
    ring_drain(endpoint);
    if (endpoint->received != before && earns_promotion(module, endpoint)) {
        wake_if_armed(module->doorbell, module->wake_fd, MCAX_WAKE_FOR_URGENT);
        set_polled(endpoint, true);
        module->polled[module->polled_count++] = endpoint;
    } else if (ring_has_packet(endpoint)) {
        doorbell_set_bit(module->doorbell, endpoint->index);
    }
}

static __attribute__((noinline)) void scan_doorbell(struct module *module)
{
    struct doorbell *doorbell = module->doorbell;
    for (uint64_t groups = atomic_exchange(&doorbell->groups, 0); groups != 0; groups &= groups - 1) {
        size_t first = (size_t)__builtin_ctzll(groups) * GROUP_WORDS;
        for (size_t word = first; word < first + GROUP_WORDS; word++) {
            uint64_t bits = atomic_load(&doorbell->words[word]) ? atomic_exchange(&doorbell->words[word], 0) : 0;
            for (; bits != 0; bits &= bits - 1) {
                size_t index = word * 64 + (size_t)__builtin_ctzll(bits);
                /* The bit may be stale: set by a former peer that had this index, which is now free or connecting. */
                if (index < module->capacity && module->endpoints[index] && module->endpoints[index]->out)
                    serve_endpoint(module, module->endpoints[index]);
            }
        }
    }
}

bool smcuda_progress(void *opaque)
{
    struct module *module = opaque;
    bool did_work = false;
    for (size_t i = 0; i < module->polled_count; i++) {
        if (ring_has_packet(module->polled[i])) {
            ring_drain(module->polled[i]);
            did_work = true;
        }
    }
    if (atomic_load_explicit(&module->doorbell->groups, memory_order_relaxed) != 0) {
        scan_doorbell(module);
        did_work = true;
    }
    if (module->polled_count > 1 && ++module->polls % POLLS_PER_IDLE_CHECK == 0)
        demote_idle_rings(module);
    return did_work;
}

mcax_status_t smcuda_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    struct module *module = opaque;
    eventfd_t count;
    eventfd_read(module->wake_fd, &count);
    *fd = module->wake_fd;
    atomic_store(&module->doorbell->armed, ++module->armings << WAKE_LEVEL_BITS | wake);

    /*
     * Ask the receiver of each blocked send for a wake-up. One that has the ring in its polled set stores `consumed`
     * with no fence, so a new request to it needs the membarrier in demote_rings too, even with no ring to demote here.
     */
    bool needs_barrier = module->polled_count > 0;
    struct endpoint *endpoint, *next;
    DL_FOREACH(module->blocked, endpoint)
        needs_barrier |= !atomic_exchange(&endpoint->out->wants_room, true) && atomic_load(&endpoint->out->is_polled);
    if (needs_barrier)
        demote_rings(module, 0);

    bool is_busy = atomic_load(&module->doorbell->groups) != 0;
    DL_FOREACH_SAFE(module->blocked, endpoint, next) {
        if (atomic_load(&endpoint->out->consumed) != endpoint->known_consumed) {
            ring_clear_blocked(endpoint);
            is_busy = true;
        }
    }
    return is_busy ? MCAX_BUSY : MCAX_OK;
}

void smcuda_set_polling(void *module, bool is_polling)
{
    atomic_store_explicit(&((struct module *)module)->doorbell->is_polling, is_polling, memory_order_relaxed);
}

void smcuda_set_waiting(void *module, bool is_waiting)
{
    atomic_store_explicit(&((struct module *)module)->doorbell->is_waiting, is_waiting, memory_order_relaxed);
}
