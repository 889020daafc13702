/* Expanding a run's pieces, a few at a time, into the lists of spans that packets are gathered from and scattered to.
 */
#include "core/rma/pieces.h"

#include <stdlib.h>

enum { SENT_AT_ONCE = 512, STORED_AT_ONCE = 128 };

struct pieces *pieces_create(const struct pattern *pattern, const void *spans, bool is_sender)
{
    const size_t size = pattern->span_count * sizeof(mcax_span_t);
    struct pieces *pieces = malloc(sizeof *pieces + size + (is_sender ? SENT_AT_ONCE * sizeof(mcax_span_t) : 0));
    if (!pieces)
        return NULL;
    pieces->walker.pattern = *pattern;
    pieces->walker.pattern.spans = memcpy(pieces->spans, spans, size);
    return pieces;
}

void pieces_select(struct pieces *pieces, const struct layout *layout, bool is_remote, uint64_t start, uint64_t length)
{
    const struct pattern pattern = pieces->walker.pattern;
    walker_init(&pieces->walker, &pattern, start);
    pieces->length = pieces->left = length;
    pieces->is_remote = is_remote;
    pieces->guards_all = false;
    pieces->layout = *layout;
    payload_init(&pieces->payload, NULL, 0, is_remote);
}

/* What a list of pieces lies in. */
struct place {
    mcax_gpu_queue_t *queue;
    bool starts_extent, is_guarded;
};

/*
 * Lists the next pieces, with at most `most` bytes, for as long as they are in one kind of memory. On a GPU the list
 * also ends where one extent runs on into the next, since those may be two allocations, which staging must not join.
 * Both offsets of each span count from the layout's lowest address. Returns how many there are. The loop works on
 * copies, which the compiler can keep in registers.
 */
static size_t expand(struct pieces *pieces, mcax_span_t *spans, size_t capacity, uint64_t most, struct place *place)
{
    const struct layout *layout = &pieces->layout;
    struct extent extent = *layout_extents(layout);
    const bool is_remote = pieces->is_remote;
    const uintptr_t lowest = (uintptr_t)layout->lowest;
    struct walker walker = pieces->walker;
    const uint64_t end = walker.passed + smaller(most, pieces->left);
    size_t count = 0;
    while (count < capacity && walker.passed < end) {
        const mcax_span_t piece = walker_piece(&walker);
        const uint64_t offset = is_remote ? piece.remote : piece.local;
        if (unlikely(!extent_has(&extent, offset))) {
            const struct extent *next = layout_find(layout, offset);
            if (count > 0 &&
                (next->queue != extent.queue || (is_remote && next->is_guarded != extent.is_guarded) ||
                 (next->queue && (uintptr_t)next->base - lowest == spans[count - 1].local + spans[count - 1].size)))
                break;
            extent = *next;
        }
        const uint64_t at = (uintptr_t)extent_address(&extent, offset) - lowest;
        const uint64_t size = smaller(smaller(piece.size, extent.end - offset), end - walker.passed);
        if (count == 0)
            place->starts_extent = offset == extent.start;
        spans[count++] = (mcax_span_t){at, at, size};
        walker_step(&walker, size);
    }
    place->queue = extent.queue;
    place->is_guarded = pieces->guards_all || (is_remote && extent.is_guarded);
    pieces->left -= walker.passed - pieces->walker.passed;
    pieces->walker = walker;
    return count;
}

/* The operation's GPU buffer describes the payload, so it changes with that. */
static mcax_status_t refill_payload(struct op *op, struct pieces *pieces)
{
    mcax_span_t *spans = pieces->spans + pieces->walker.pattern.span_count;
    struct place place;
    const size_t count = expand(pieces, spans, SENT_AT_ONCE, UINT64_MAX, &place);
    const mcax_gpu_memory_t memory = {.queue = place.queue};
    payload_init(&pieces->payload, spans, count, pieces->is_remote);
    op->data = pieces->layout.lowest;
    op->is_guarded = place.is_guarded;
    if (op->gpu)
        gpu_buffer_release(op);
    op->gpu = memory.queue ? gpu_buffer_create(&memory) : NULL;
    return op->gpu || !memory.queue ? MCAX_OK : mcax_fail(MCAX_NO_RESOURCE, "no memory is left to stage a GPU buffer");
}

mcax_status_t pieces_send(struct op *op, const void *owner, enum packet_type type, uint32_t id, bool *is_last)
{
    struct pieces *pieces = op->owned;
    struct payload *payload = &pieces->payload;
    struct fragment fragment;
    mcax_status_t status = cursor_is_at_end(&payload->next) ? refill_payload(op, pieces) : MCAX_OK;
    if (status == MCAX_OK)
        status = payload_peek(op, payload, PACK_BYTES, &fragment);
    if (status != MCAX_OK)
        return status;
    fragment.gathered.owner = owner;
    *is_last = pieces->left == 0 && cursor_is_at_end(&fragment.after);
    if (!payload_send(op, payload, (struct packet){type, *is_last, .op = id}, &fragment))
        return MCAX_BUSY;
    if (cursor_is_at_end(&payload->next)) /* its list of pieces is used up, so others may have their turn */
        op->keeps_turn = false;
    return MCAX_OK;
}

bool pieces_store(struct op *op, struct staging_writer *writer, const char *data, size_t size)
{
    struct pieces *pieces = op->owned;
    if (size > pieces->left)
        return false;
    const bool bypasses_cache = !pieces->is_remote && payload_exceeds_cache(pieces->length);
    struct sink sink = {{pieces->layout.lowest, pieces->is_remote, bypasses_cache}, .writer = writer};
    for (const uint64_t left_after = pieces->left - size; pieces->left > left_after;) {
        mcax_span_t spans[STORED_AT_ONCE];
        const uint64_t left_before = pieces->left;
        struct place place = {0};
        const size_t count = expand(pieces, spans, STORED_AT_ONCE, left_before - left_after, &place);
        if (!data)
            continue;
        sink.queue = place.queue;
        sink.fault = place.is_guarded ? &op->fault : NULL;
        if (place.queue)
            writer->starts_range = place.starts_extent;
        payload_store(sink, (struct cursor){spans, spans + count, 0}, data, left_before - pieces->left);
        data += left_before - pieces->left;
    }
    return true;
}

bool pieces_place(const struct pieces *pieces, struct placement *placement)
{
    if (placement->data->size > pieces->left)
        return false;
    struct pieces ahead = *pieces;
    for (const uint64_t left_after = ahead.left - placement->data->size; ahead.left > left_after;) {
        mcax_span_t spans[STORED_AT_ONCE];
        struct place place;
        const size_t count = expand(&ahead, spans, STORED_AT_ONCE, ahead.left - left_after, &place);
        for (size_t i = 0; i < count; i++)
            if (place.queue || !placement_add(placement, ahead.layout.lowest + spans[i].local, spans[i].size))
                return false;
    }
    return true;
}
