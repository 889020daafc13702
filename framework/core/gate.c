/*
 * mcax_after_stream. A gate is an operation that ends with the stream's work. Later operations on its completion are
 * held until then, and so are the messages that must not overtake a held one.
 */
#include "core/gpu.h"

#include "core/peer.h"

static bool is_behind_gate(const struct op *op)
{
    const struct op *gate;
    if (!gate_is_shut(op->done))
        return false;
    if (op->done->broken_gate != 0 && op->done->broken_gate < op->serial)
        return true;
    DL_FOREACH(op->mcax->gpu.gates, gate)
        if (gate->done == op->done && gate->serial < op->serial)
            return true;
    return false;
}

static bool is_behind_message(const struct op *op)
{
    for (const struct op *held = op->mcax->held; held && held != op && op->type->follows; held = held->next)
        if (held->type == op->type && op->type->follows(op, held))
            return true;
    return false;
}

bool gate_holds(const struct op *op)
{
    return is_behind_gate(op) || is_behind_message(op);
}

void gate_hold(struct op *op, op_fn *resume)
{
    op->resume = resume;
    op_enqueue(&op->mcax->held, op);
    if (op->done->broken_gate != 0)
        op->type->cancel(op);
}

/* Each is resumed at once, so that no later call can come between it and its place in the order. */
static void release_held(mcax_t *mcax)
{
    struct op *op, *next;
    DL_FOREACH_SAFE(mcax->held, op, next) {
        if (!gate_holds(op)) {
            op_dequeue(op);
            op->resume(op);
        }
    }
}

static void end_gate(struct op *gate)
{
    mcax_t *mcax = gate->mcax;
    atomic_fetch_sub_explicit(&gate->done->gates, 1, memory_order_release);
    if (gate->gate.is_cancelled)
        op_fail_cancelled(gate);
    else
        op_succeed(gate);
    release_held(mcax);
}

/* The completion stays shut until its result is taken. */
static void break_gate(struct op *gate)
{
    if (gate->done->broken_gate != 0)
        return;
    gate->done->broken_gate = gate->serial;
    atomic_fetch_add_explicit(&gate->done->gates, 1, memory_order_relaxed);
}

/* What waits for a stream that has failed must never begin. */
static void stream_ended(struct gpu_watch *watch, mcax_status_t status)
{
    struct op *gate = container_of(watch, struct op, gate.watch);
    if (status != MCAX_OK) {
        completion_record(gate->done, gate->serial, status, strdup(mcax_last_error()));
        struct op *op, *next;
        DL_FOREACH_SAFE(gate->mcax->held, op, next)
            if (op->done == gate->done && op->serial > gate->serial)
                op->type->cancel(op);
        break_gate(gate);
    }
    op_soon(gate, end_gate);
}

static void cancel_gate(struct op *gate)
{
    mcax_t *mcax = gate->mcax;
    if (!gate->gate.watch.event)
        return;
    gpu_unwatch(mcax, &gate->gate.watch);
    mcax->accelerator->discard(mcax->gpu.module, gate->gate.watch.event);
    gate->gate.watch.event = NULL;
    gate->gate.is_cancelled = true;
    break_gate(gate);
    op_soon(gate, end_gate);
}

void gates_abandon(mcax_t *mcax)
{
    while (mcax->held)
        mcax->held->type->cancel(mcax->held);
    while (mcax->gpu.gates)
        cancel_gate(mcax->gpu.gates);
}

mcax_status_t mcax_after_stream(mcax_completion_t *done, void *cuda_stream)
{
    static const struct op_type gate_type = {.cancel = cancel_gate};
    if (!done)
        return fail_null("done");
    mcax_t *mcax = done->mcax;
    mcax_gpu_event_t *event = NULL;
    mcax_status_t status = gpu_require(mcax);
    if (status == MCAX_OK)
        status = mcax->accelerator->mark(mcax->gpu.module, cuda_stream, &event);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    struct call call;
    call_begin(&call, mcax, engine_enter(mcax), done);
    struct op *gate = call_start(&call, &gate_type, NULL);
    if (!gate) {
        mcax->accelerator->discard(mcax->gpu.module, event);
        return call_end(&call, MCAX_NO_RESOURCE);
    }
    gate->gate = (struct gate_state){.watch = {.event = event, .end = stream_ended}};
    atomic_fetch_add_explicit(&done->gates, 1, memory_order_relaxed);
    op_enqueue(&mcax->gpu.gates, gate);
    gpu_watch(mcax, &gate->gate.watch);
    return call_end(&call, MCAX_OK);
}
