/* Reading GPU memory into chunks, ahead of the packets that carry it. */
#include "core/mem/gpu_chunk.h"
#include "core/peer/send_queue.h"

/* The first is for each kind of reader of one peer. The second bounds the time for which one read holds the lock. */
enum { MAX_READERS = 4, MAX_READ_SPANS = 2048 };

/* ---- Slots. Each kind has its own, so that a short message waits neither for long ones nor for a shut window ---- */

static enum read_kind kind_of_read(const struct op *op)
{
    return op->queue == &op->peer->sendq.ordered ? READ_EAGER : op->is_windowed ? READ_FOR_GPU : READ_FOR_HOST;
}

static void return_to_send_queue(struct op *op, const struct read_slots *slots)
{
    if (slots == &peer_mem(op->peer)->slots[READ_EAGER])
        sendq_push_ordered(op, op->emit);
    else
        sendq_push_interleaved(op, op->emit);
}

static void take_slot(struct op *op, struct read_slots *slots)
{
    op->gpu->reader = (struct staging_reader){.op = op, .slots = slots};
    slots->taken++;
    peer_retain(op->peer);
}

void staging_close_reader(struct staging_reader *reader)
{
    struct read_slots *slots = reader->slots;
    if (!slots)
        return;
    struct peer *peer = reader->op->peer;
    for (size_t i = 0; i < 2; i++)
        if (reader->reads[i].chunk)
            chunk_return(reader->reads[i].chunk);
    *reader = (struct staging_reader){0};

    slots->taken--;
    struct op *next = slots->waiting;
    if (next) {
        take_slot(next, slots);
        return_to_send_queue(next, slots);
    }
    peer_release(peer);
}

void staging_resume(struct op *op)
{
    struct peer_mem *mem = peer_mem(op->peer);
    if (op->queue == &mem->awaiting_window)
        sendq_push_interleaved(op, op->emit);
    for (const struct read_slots *slots = mem->slots; slots < mem->slots + READ_KINDS; slots++)
        if (op->queue == &slots->waiting || op->queue == &slots->awaiting_chunk)
            return_to_send_queue(op, slots);
}

/* ---- Chunks ---- */

static void on_chunk_read(struct chunk *chunk, const char *error)
{
    struct staging_reader *reader = chunk->user;
    struct op *op = reader->op;
    reader->reads[reader->reads[1].chunk == chunk].is_copying = false;
    if (error) {
        reader->has_failed = true;
        staging_set_error(op->mcax, error);
    }
    if (op->queue == &reader->slots->awaiting_chunk)
        return_to_send_queue(op, reader->slots);
    staging_unpin_op(op);
}

/* Returns false when out of memory. */
static bool list_next_spans(struct cursor *unread, struct side side, struct chunk *chunk)
{
    for (size_t i = 0; i < MAX_READ_SPANS && !cursor_is_at_end(unread) && chunk->filled < CHUNK_SIZE; i++) {
        const size_t size = chunk_add_span(chunk, cursor_address(unread, side), cursor_left_in_span(unread), true);
        if (size == 0)
            return false;
        cursor_step(unread, size);
    }
    return true;
}

/*
 * Only an `emit` starts reads, and never the end of another read. So none starts once the protocol has found that the
 * memory may no longer be used.
 */
static void read_ahead(struct op *op, struct side side)
{
    struct staging_reader *reader = &op->gpu->reader;
    for (struct read *read = reader->reads; read < reader->reads + 2; read++) {
        if (read->chunk || reader->has_failed || cursor_is_at_end(&reader->unread))
            continue;
        struct chunk *chunk = read->chunk = chunk_take(op->mcax, op->gpu->memory.queue);
        if (!chunk || !list_next_spans(&reader->unread, side, chunk)) {
            reader->has_failed = true;
            staging_set_error(op->mcax, NO_CHUNK_ERROR);
            return;
        }
        chunk->is_write = false;
        chunk->on_end = on_chunk_read;
        chunk->user = reader;
        read->is_copying = true;
        staging_pin_op(op);
        chunk_start_copy(chunk);
    }
}

mcax_status_t staging_peek(struct op *op, struct cursor at, struct side side, const char **data, size_t *size)
{
    struct staging_reader *reader = &op->gpu->reader;
    if (!reader->slots) {
        struct read_slots *slots = &peer_mem(op->peer)->slots[kind_of_read(op)];
        if (slots->taken == MAX_READERS) {
            op_enqueue(&slots->waiting, op);
            return MCAX_BUSY;
        }
        take_slot(op, slots);
    }
    if (!reader->is_open)
        reader->unread = at;
    reader->is_open = true;
    read_ahead(op, side);

    const struct read *read = &reader->reads[0];
    if (reader->has_failed)
        return mcax_fail(MCAX_SYSTEM, "%s", staging_error(op->mcax));
    if (read->is_copying) {
        op_enqueue(&reader->slots->awaiting_chunk, op);
        return MCAX_BUSY;
    }
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): bytes are left, so read_ahead has taken a chunk */
    *data = read->chunk->bytes + read->consumed;
    *size = smaller(*size, read->chunk->filled - read->consumed);
    return MCAX_OK;
}

void staging_consume(struct op *op, size_t size)
{
    struct staging_reader *reader = &op->gpu->reader;
    struct read *read = &reader->reads[0];
    read->consumed += size;
    if (read->consumed < read->chunk->filled)
        return;
    chunk_return(read->chunk);
    reader->reads[0] = reader->reads[1];
    reader->reads[1] = (struct read){0};
    if (!read->chunk && cursor_is_at_end(&reader->unread))
        staging_close_reader(reader);
}
