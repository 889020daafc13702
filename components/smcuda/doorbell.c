/*
 * Finding packets, and sleeping. A few busy rings are hot: the receiver polls them, and their senders do nothing but
 * write. The sender on any other rings the doorbell, and makes a system call if that is armed.
 *
 * No wake-up is lost, by two rules. Arming cools every ring, and a barrier in all processes then shows any packet whose
 * sender still saw it hot. And a ring is heated only after the eventfd has been written, so someone will arm again.
 */
#include "smcuda.h"

#include <linux/membarrier.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Cooling interrupts every processor that runs an mcax process, so a ring has to earn its heat. */
enum { RINGS_BEFORE_HEAT = 16, POLLS_PER_SWEEP = 1 << 16 };

bool barrier_enable(void)
{
    return syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED, 0, 0) == 0;
}

static void barrier(void)
{
    /* A filter installed since may forbid the call. No store stays in a processor's buffer for this long. */
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL_EXPEDITED, 0, 0) < 0)
        for (struct timespec left = {.tv_nsec = 1000000}; nanosleep(&left, &left) < 0;)
            continue;
}

static void mark(struct doorbell *doorbell, uint32_t index)
{
    atomic_fetch_or(&doorbell->words[index / 64], UINT64_C(1) << index % 64);
    atomic_fetch_or(&doorbell->groups, UINT64_C(1) << index / 64 / GROUP_WORDS);
}

/* Disarms only afterwards, so that a waker that dies or is stopped in between silences nobody else. */
static bool wake(struct doorbell *doorbell, int waker, mcax_btl_wake_t needed)
{
    uint64_t armed = atomic_load(&doorbell->armed);
    if ((armed & WAKE_LEVEL_MASK) < needed)
        return false;
    eventfd_write(waker, 1);
    atomic_compare_exchange_strong(&doorbell->armed, &armed, 0);
    return true;
}

void doorbell_ring(struct endpoint *endpoint, bool is_urgent)
{
    mark(endpoint->their_doorbell, endpoint->their_index);
    if (wake(endpoint->their_doorbell, endpoint->their_waker, is_urgent ? MCAX_WAKE_FOR_URGENT : MCAX_WAKE_FOR_ALL))
        mcax_count(&endpoint->module->counters[COUNT_WAKEUPS], 1);
}

static void set_hot(struct endpoint *endpoint, bool is_hot)
{
    endpoint->is_hot = is_hot;
    endpoint->rings_while_cold = 0;
    atomic_store(&endpoint->in->is_hot, is_hot);
}

void doorbell_forget(struct endpoint *endpoint)
{
    struct module *module = endpoint->module;
    for (size_t i = 0; i < module->hot_count; i++)
        if (module->hot[i] == endpoint)
            module->hot[i] = module->hot[--module->hot_count];
}

/* Cools all hot rings but the first `kept`, and rings for whatever their senders did not. */
static void cool(struct module *module, size_t kept)
{
    for (size_t i = kept; i < module->hot_count; i++)
        set_hot(module->hot[i], false);
    barrier();
    while (module->hot_count > kept) {
        const struct endpoint *endpoint = module->hot[--module->hot_count];
        if (ring_has_packet(endpoint))
            mark(module->doorbell, endpoint->index);
    }
}

static void sweep(struct module *module)
{
    size_t kept = 0;
    for (size_t i = 0; i < module->hot_count; i++) {
        struct endpoint *endpoint = module->hot[i];
        if (endpoint->received != endpoint->received_at_sweep) {
            module->hot[i] = module->hot[kept];
            module->hot[kept++] = endpoint;
        }
        endpoint->received_at_sweep = endpoint->received;
    }
    if (kept < module->hot_count)
        cool(module, kept);
}

static void visit(struct module *module, struct endpoint *endpoint)
{
    transfer_check_helper(endpoint);
    help_if_asked(endpoint);
    if (endpoint->is_hot)
        return;

    uint32_t before = endpoint->received;
    ring_drain(endpoint);
    endpoint->rings_while_cold += endpoint->received - before;
    if (endpoint->rings_while_cold >= RINGS_BEFORE_HEAT && endpoint->has_barrier && module->hot_count < MAX_HOT) {
        wake(module->doorbell, module->waker, MCAX_WAKE_FOR_URGENT);
        set_hot(endpoint, true);
        module->hot[module->hot_count++] = endpoint;
    } else if (ring_has_packet(endpoint)) {
        mark(module->doorbell, endpoint->index);
    }
}

static __attribute__((noinline)) void answer_doorbell(struct module *module)
{
    struct doorbell *doorbell = module->doorbell;
    for (uint64_t groups = atomic_exchange(&doorbell->groups, 0); groups != 0; groups &= groups - 1) {
        size_t first = (size_t)__builtin_ctzll(groups) * GROUP_WORDS;
        for (size_t word = first; word < first + GROUP_WORDS; word++) {
            uint64_t bits = atomic_load(&doorbell->words[word]) ? atomic_exchange(&doorbell->words[word], 0) : 0;
            for (; bits != 0; bits &= bits - 1) {
                size_t index = word * 64 + (size_t)__builtin_ctzll(bits);
                /* The bit may come from the index's last holder. */
                if (index < module->capacity && module->endpoints[index] && module->endpoints[index]->out)
                    visit(module, module->endpoints[index]);
            }
        }
    }
}

bool smcuda_progress(void *opaque)
{
    struct module *module = opaque;
    bool has_moved = false;
    for (size_t i = 0; i < module->hot_count; i++) {
        if (ring_has_packet(module->hot[i])) {
            ring_drain(module->hot[i]);
            has_moved = true;
        }
    }
    if (atomic_load_explicit(&module->doorbell->groups, memory_order_relaxed) != 0) {
        answer_doorbell(module);
        has_moved = true;
    }
    if (module->hot_count > 1 && ++module->polls % POLLS_PER_SWEEP == 0)
        sweep(module);
    return has_moved;
}

mcax_status_t smcuda_arm(void *opaque, mcax_btl_wake_t wake, int *fd)
{
    struct module *module = opaque;
    eventfd_t count;
    eventfd_read(module->waker, &count);
    *fd = module->waker;
    atomic_store(&module->doorbell->armed, ++module->armings << WAKE_LEVEL_BITS | wake);

    bool needs_barrier = module->hot_count > 0;
    struct endpoint *endpoint, *next;
    DL_FOREACH(module->refused, endpoint)
        needs_barrier |= !atomic_exchange(&endpoint->out->wants_room, true) && endpoint->has_barrier;
    if (needs_barrier)
        cool(module, 0);

    bool is_busy = atomic_load(&module->doorbell->groups) != 0;
    DL_FOREACH_SAFE(module->refused, endpoint, next) {
        if (atomic_load(&endpoint->out->consumed) != endpoint->known_consumed) {
            ring_forget_refusal(endpoint);
            is_busy = true;
        }
    }
    return is_busy ? MCAX_BUSY : MCAX_OK;
}

void smcuda_attend(void *module, bool is_polling)
{
    atomic_store_explicit(&((struct module *)module)->doorbell->is_polling, is_polling, memory_order_relaxed);
}
