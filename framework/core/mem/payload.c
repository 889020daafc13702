/* Cutting an operation's spans into packets, and storing the packets that arrive. */
#include "core/mem/payload.h"

#include "core/peer/btl_glue.h"
#include "core/peer/send_queue.h"
#include "core/progress/task.h"

#include <stdlib.h>

static struct side side_of(const struct op *op, const struct payload *payload)
{
    return (struct side){.base = op->data, .is_remote = payload->is_region};
}

static size_t limit_to_window(const struct op *op, size_t most)
{
    return unlikely(op->is_windowed) ? smaller(most, MAX_WINDOWED_BYTES) : most;
}

/*
 * Writes a struct putv_entry for each of the next `count` spans, which hold `bytes` in all. Returns the position after.
 */
static struct cursor list_putv_entries(struct cursor cursor, size_t count, size_t bytes, char *list)
{
    for (size_t i = 0; i < count; i++) {
        const struct putv_entry entry = {cursor.span->remote + cursor.offset,
                                         smaller(cursor_left_in_span(&cursor), bytes)};
        memcpy(list + i * sizeof entry, &entry, sizeof entry);
        cursor_step(&cursor, entry.size);
        bytes -= entry.size;
    }
    return cursor;
}

/* Assembles at most `most` bytes of several spans in the btl's buffer. `staged` is NULL, or has those bytes. */
static mcax_status_t pack_spans(struct op *op, const struct payload *payload, enum packing packing, const char *staged,
                                size_t most, struct fragment *fragment)
{
    size_t span_cost = packing == PACK_WITH_OFFSETS ? sizeof(struct putv_entry) : 0, count;
    size_t room = smaller(btl_max_reserve(op->peer), most + span_cost);
    size_t bytes = cursor_measure(payload->next, room, span_cost, &count), list_size = count * span_cost;
    char *packed = btl_reserve(op->peer, op->lane, list_size + bytes);
    if (!packed)
        return MCAX_BUSY;

    if (staged)
        memcpy(packed + list_size, staged, bytes);
    else if (likely(!op->is_guarded))
        cursor_gather(&fragment->after, side_of(op, payload), packed + list_size, bytes);
    else if ((op->fault = guard_gather(&fragment->after, side_of(op, payload), packed + list_size, bytes)))
        return mcax_fail(MCAX_SYSTEM, "%s", fault_error(op->fault, true));
    if (packing == PACK_WITH_OFFSETS) {
        fragment->entries = count;
        fragment->after = list_putv_entries(payload->next, count, bytes, packed);
    }
    fragment->data = packed;
    fragment->size = list_size + bytes;
    return MCAX_OK;
}

/* Adds the next blocks to the fragment's pieces, up to `most` bytes in all, and stops before one that is too small. */
static void add_pieces(const struct op *op, const struct payload *payload, size_t most, struct fragment *fragment)
{
    const size_t smallest = larger(op->peer->transport.connection.min_piece_size, sizeof(uint64_t) + 1);
    mcax_btl_pieces_t *gathered = &fragment->gathered;
    struct cursor *at = &fragment->after;
    while (gathered->size < most && gathered->count < MCAX_BTL_MAX_PIECES && !cursor_is_at_end(at) &&
           at->span->size >= smallest) {
        const size_t size = smaller(cursor_left_in_span(at), most - gathered->size);
        gathered->pieces[gathered->count++] = (struct iovec){cursor_address(at, side_of(op, payload)), size};
        gathered->size += size;
        cursor_step(at, size);
    }
}

/* A task that faults in the pieces of one packet. It pins the operation, which in turn holds the region. */
struct population {
    mcax_task_t task;
    struct op *op;
    struct payload *payload;
    bool is_whole;
    size_t size, count;
    struct iovec pieces[];
};

static bool run_population(mcax_task_t *task)
{
    struct population *population = container_of(task, struct population, task);
    population->is_whole = guard_populate(population->pieces, population->count);
    return false;
}

static void finish_population(mcax_task_t *task)
{
    struct population *population = container_of(task, struct population, task);
    struct op *op = population->op;
    population->payload->has_missing_page = !population->is_whole;
    population->payload->populated = (uint32_t)population->size;
    free(population);
    if (!op->is_finished)
        sendq_push_interleaved(op, op->emit);
    op_unpin(op);
}

/*
 * A btl cannot take back a packet that it has begun, so a missing page among its pieces would cost the connection.
 * Guarded pieces are therefore faulted in first. That may need the disk, so a task does it, and the operation leaves
 * its send queue meanwhile. Returns MCAX_BUSY, or MCAX_UNSUPPORTED if memory is short.
 */
static mcax_status_t start_populating(struct op *op, struct payload *payload, const mcax_btl_pieces_t *gathered)
{
    const size_t list_size = gathered->count * sizeof *gathered->pieces;
    struct population *population = malloc(sizeof *population + list_size);
    if (!population)
        return MCAX_UNSUPPORTED;
    *population = (struct population){{.run = run_population, .finish = finish_population},
                                      op,
                                      payload,
                                      .size = gathered->size,
                                      .count = gathered->count};
    memcpy(population->pieces, gathered->pieces, list_size);
    op->pins++;
    op_dequeue(op);
    task_submit(op->mcax, &op->peer->handle, &population->task);
    return MCAX_BUSY;
}

static bool may_gather(const struct op *op, const struct payload *payload)
{
    return btl_has_gather(op->peer) && !op->gpu &&
           (likely(!op->is_guarded) || (payload->is_region && op->has_hold && !payload->has_missing_page));
}

/*
 * Lists the next large blocks, for a btl that sends them from where they lie. Returns MCAX_UNSUPPORTED if they are too
 * few, or the btl cannot do that now. Both lists are made in the context's scratch space.
 */
static mcax_status_t gather_spans(struct op *op, struct payload *payload, enum packing packing,
                                  struct fragment *fragment)
{
    enum { PIECES_SIZE = MCAX_BTL_MAX_PIECES * sizeof(struct iovec) };
    _Static_assert(MCAX_BTL_MAX_PIECES * sizeof(struct putv_entry) <= MCAX_BTL_MAX_LEAD &&
                       PIECES_SIZE + MCAX_BTL_MAX_LEAD <= sizeof peers_of(op->mcax)->scratch,
                   "the lists must fit");
    char *scratch = peers_of(op->mcax)->scratch;
    mcax_btl_pieces_t *gathered = &fragment->gathered;
    *gathered = (mcax_btl_pieces_t){.pieces = (struct iovec *)scratch, .owner = op};
    const size_t least = op->peer->transport.connection.min_gather_size;
    add_pieces(op, payload, least, fragment);
    size_t most;
    const mcax_status_t status = gathered->size < least ? MCAX_UNSUPPORTED : btl_can_gather(op->peer, &most);
    fragment->after = payload->next;
    gathered->count = gathered->size = 0;
    if (status != MCAX_OK)
        return status;

    if (unlikely(op->is_guarded))
        most = smaller(most, payload->populated > 0 ? payload->populated : UINT32_MAX);
    add_pieces(op, payload, limit_to_window(op, most), fragment);
    if (unlikely(op->is_guarded) && payload->populated == 0) {
        const mcax_status_t outcome = start_populating(op, payload, gathered);
        *fragment = (struct fragment){.after = payload->next};
        return outcome;
    }
    if (packing == PACK_WITH_OFFSETS && gathered->count > 1) {
        fragment->entries = gathered->count;
        gathered->lead = scratch + PIECES_SIZE;
        gathered->lead_size = gathered->count * sizeof(struct putv_entry);
        list_putv_entries(payload->next, gathered->count, gathered->size, scratch + PIECES_SIZE);
    }
    fragment->size = gathered->lead_size + gathered->size;
    return MCAX_OK;
}

mcax_status_t payload_peek(struct op *op, struct payload *payload, enum packing packing, struct fragment *fragment)
{
    const struct cursor *next = &payload->next;
    *fragment = (struct fragment){.after = *next};
    if (cursor_is_at_end(next))
        return MCAX_OK;
    if (unlikely(op->is_windowed) && !window_admits(op))
        return MCAX_BUSY;
    if (may_gather(op, payload)) {
        const mcax_status_t status = gather_spans(op, payload, packing, fragment);
        if (status != MCAX_UNSUPPORTED)
            return status;
    }

    size_t most = limit_to_window(op, op->peer->transport.connection.max_send_size);
    const char *staged = NULL;
    if (unlikely(op->gpu)) {
        const mcax_status_t status = staging_peek(op, *next, side_of(op, payload), &staged, &most);
        if (status != MCAX_OK)
            return status;
    }
    if (staged && packing == PACK_BYTES) { /* staging has packed them already */
        fragment->data = staged;
        fragment->size = most;
        cursor_skip(&fragment->after, most);
        return MCAX_OK;
    }
    if (cursor_is_worth_packing(next, btl_max_reserve(op->peer)) || (unlikely(op->is_guarded) && !staged))
        return pack_spans(op, payload, packing, staged, most, fragment);

    fragment->data = staged ? staged : cursor_address(next, side_of(op, payload));
    fragment->size = smaller(cursor_left_in_span(next), most);
    cursor_step(&fragment->after, fragment->size);

    /* A region is never lent: that cannot be recalled, and it may be deregistered as soon as the lock is released. */
    fragment->is_in_place = !staged && !payload->is_region;
    if (payload->is_region && fragment->size <= sizeof fragment->word) {
        region_load(&fragment->word, fragment->data, fragment->size);
        fragment->data = (const char *)&fragment->word;
    }
    return MCAX_OK;
}

static bool send_fragment(struct op *op, struct packet header, const struct fragment *fragment)
{
    if (fragment->gathered.count > 0)
        return btl_gather(op, header, &fragment->gathered);
    return fragment->is_in_place ? btl_send_zcopy(op, header, fragment->data, fragment->size)
                                 : btl_send(op->peer, op->lane, header, fragment->data, fragment->size);
}

bool payload_send(struct op *op, struct payload *payload, struct packet header, const struct fragment *fragment)
{
    header.type |= op->is_windowed ? IN_WINDOW : 0;
    if (!send_fragment(op, header, fragment))
        return false;
    payload->next = fragment->after;
    payload->populated = 0;
    if (unlikely(op->is_windowed))
        window_on_sent(op->peer, fragment->size);
    if (unlikely(op->gpu))
        staging_consume(op, fragment->size - fragment->entries * sizeof(struct putv_entry));
    return true;
}

mcax_status_t payload_move_to_host(struct op *op, const struct payload *payload)
{
    const char *staged;
    size_t size = op->size;
    const mcax_status_t status = staging_peek(op, payload->next, side_of(op, payload), &staged, &size);
    if (status != MCAX_OK)
        return status;
    op->owned = malloc(size);
    if (!op->owned)
        return mcax_fail(MCAX_NO_RESOURCE, NO_CHUNK_ERROR);
    op->data = memcpy(op->owned, staged, size);
    gpu_buffer_release(op);
    return MCAX_OK;
}

static bool store_guarded(struct sink sink, struct cursor at, const char *data, size_t size)
{
    uint64_t room = 0;
    for (struct cursor ahead = at; room < size; cursor_step(&ahead, cursor_left_in_span(&ahead))) {
        if (cursor_is_at_end(&ahead))
            return false;
        room += cursor_left_in_span(&ahead);
    }
    if (*sink.fault == FAULT_NONE)
        *sink.fault = guard_scatter(&at, sink.side, data, size);
    return true;
}

bool payload_store(struct sink sink, struct cursor at, const char *data, size_t size)
{
    if (likely(!sink.queue))
        return likely(!sink.fault) ? cursor_scatter(&at, sink.side, data, size) : store_guarded(sink, at, data, size);
    for (size_t stored = 0, part; stored < size; stored += part) {
        if (cursor_is_at_end(&at))
            return false;
        part = smaller(cursor_left_in_span(&at), size - stored);
        staging_write(sink.writer, sink.queue, cursor_address(&at, sink.side), data + stored, part);
        cursor_step(&at, part);
    }
    return true;
}

bool payload_place(struct placement *placement, struct side side, struct cursor at)
{
    for (size_t left = placement->data->size, part; left > 0; left -= part) {
        if (cursor_is_at_end(&at))
            return false;
        part = smaller(cursor_left_in_span(&at), left);
        if (!placement_add(placement, cursor_address(&at, side), part))
            return false;
        cursor_step(&at, part);
    }
    return true;
}
