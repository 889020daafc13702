/*
 * The staged path: GPU memory travels in packets, by way of pinned chunks. Reading runs one chunk ahead of the packets
 * and writing a few behind, so that the accelerator's copies overlap with the btl's.
 */
#include "core/gpu.h"

#include <stdlib.h>
#include <unistd.h>

enum { CHUNK_SPANS = 2048, WRITES_UNDER_WAY = 3, SPARE_CHUNKS = 8 };

/* A span's `local` counts from `bytes`, and its `remote` from `base`. */
struct chunk {
    char *bytes, *base;
    mcax_gpu_queue_t *queue, *pinned_by;
    mcax_gpu_event_t *event;
    size_t count, filled, consumed;
    bool is_write;
    char *error; /* of a read */
    struct chunk *prev, *next;
    mcax_span_t spans[CHUNK_SPANS];
    bool *verdicts[CHUNK_SPANS]; /* of a write */
};

/* ---- Chunks ---- */

static struct chunk *take_chunk(mcax_t *mcax, mcax_gpu_queue_t *queue, bool is_write)
{
    struct stage *stage = &mcax->gpu.stage;
    struct chunk *chunk = stage->spare;
    if (chunk) {
        LL_DELETE(stage->spare, chunk);
        stage->spare_count--;
    } else {
        chunk = malloc(sizeof *chunk);
        char *bytes = chunk ? aligned_alloc((size_t)getpagesize(), STAGE_CHUNK_SIZE) : NULL;
        if (!bytes) {
            free(chunk);
            mcax_fail(MCAX_NO_RESOURCE, "no memory is left to stage GPU memory through");
            return NULL;
        }
        chunk->bytes = bytes;
        chunk->pinned_by =
            mcax->accelerator->pin(mcax->gpu.module, queue, bytes, STAGE_CHUNK_SIZE) == MCAX_OK ? queue : NULL;
        if (!chunk->pinned_by)
            mcax_log(mcax->instance, MCAX_LOG_INFO, "staging goes on unpinned: %s", mcax_last_error());
    }
    chunk->queue = queue;
    chunk->is_write = is_write;
    chunk->event = NULL;
    chunk->error = NULL;
    chunk->count = chunk->filled = chunk->consumed = 0;
    return chunk;
}

static void free_chunk(mcax_t *mcax, struct chunk *chunk)
{
    if (chunk->pinned_by)
        mcax->accelerator->unpin(mcax->gpu.module, chunk->pinned_by, chunk->bytes);
    free(chunk->bytes);
    free(chunk);
}

static void return_chunk(mcax_t *mcax, struct chunk *chunk)
{
    struct stage *stage = &mcax->gpu.stage;
    free(chunk->error);
    if (stage->spare_count == SPARE_CHUNKS) {
        free_chunk(mcax, chunk);
        return;
    }
    LL_PREPEND(stage->spare, chunk);
    stage->spare_count++;
}

static void note_failed_write(mcax_t *mcax, bool *has_failed)
{
    *has_failed = true;
    free(mcax->gpu.stage.failure);
    mcax->gpu.stage.failure = strdup(mcax_last_error());
}

/* A write's chunk is free again; a read's stays with its window. */
static void conclude(mcax_t *mcax, struct chunk *chunk, mcax_status_t status)
{
    if (!chunk->is_write) {
        chunk->filled = status == MCAX_OK ? chunk->filled : 0;
        chunk->error = status == MCAX_OK ? NULL : strdup(mcax_last_error());
        return;
    }
    for (size_t i = 0; status != MCAX_OK && i < chunk->count; i++)
        if (!*chunk->verdicts[i])
            note_failed_write(mcax, chunk->verdicts[i]);
    return_chunk(mcax, chunk);
}

static void start_copy(mcax_t *mcax, struct chunk *chunk)
{
    const mcax_gpu_copy_t copy = {
        chunk->bytes, chunk->base, NULL, chunk->queue, chunk->spans, chunk->count, .is_put = chunk->is_write};
    mcax_status_t status = mcax->accelerator->copy(mcax->gpu.module, &copy, &chunk->event);
    if (status != MCAX_OK) {
        chunk->event = NULL;
        conclude(mcax, chunk, status);
        return;
    }
    context_count(mcax, COUNT_STAGED_BYTES, (int64_t)chunk->filled);
    DL_APPEND(*(chunk->is_write ? &mcax->gpu.stage.writes : &mcax->gpu.stage.reads), chunk);
}

static void await_copy(mcax_t *mcax, struct chunk *chunk)
{
    if (!chunk->event)
        return;
    mcax_status_t status = mcax->accelerator->wait(mcax->gpu.module, chunk->event);
    chunk->event = NULL;
    DL_DELETE(*(chunk->is_write ? &mcax->gpu.stage.writes : &mcax->gpu.stage.reads), chunk);
    conclude(mcax, chunk, status);
}

/* Returns how many of the bytes fit. */
static size_t add_span(struct chunk *chunk, const char *address, size_t size, bool may_merge)
{
    if (chunk->count == 0)
        chunk->base = (char *)address;
    const mcax_span_t span = {chunk->filled, (uintptr_t)address - (uintptr_t)chunk->base,
                              smaller(size, STAGE_CHUNK_SIZE - chunk->filled)};
    mcax_span_t *last = chunk->count > 0 ? &chunk->spans[chunk->count - 1] : NULL;
    if (may_merge && last && last->remote + last->size == span.remote)
        last->size += span.size;
    else
        chunk->spans[chunk->count++] = span;
    chunk->filled += span.size;
    return span.size;
}

static bool is_full(const struct chunk *chunk)
{
    return chunk->count == CHUNK_SPANS || chunk->filled == STAGE_CHUNK_SIZE;
}

/* ---- Reading ---- */

static void read_ahead(mcax_t *mcax, struct window *window, struct chunk *chunk)
{
    chunk->count = chunk->filled = chunk->consumed = 0;
    for (struct cursor *unread = &window->unread; !cursor_is_at_end(unread) && !is_full(chunk);)
        cursor_step(unread, add_span(chunk, cursor_address(unread, window->side), cursor_left_in_span(unread), true));
    if (chunk->count > 0)
        start_copy(mcax, chunk);
}

static bool open_window(mcax_t *mcax, struct gpu_buffer *buffer, struct cursor start, struct side side)
{
    struct window *window = &buffer->window;
    window->side = side;
    window->unread = start;
    if (start.span + 1 == start.end) { /* a message's span is on its caller's stack */
        window->only_span = *start.span;
        window->unread = (struct cursor){&window->only_span, &window->only_span + 1, start.offset};
    }
    for (size_t i = 0; i == 0 || (i == 1 && !cursor_is_at_end(&window->unread)); i++) {
        window->chunks[i] = take_chunk(mcax, buffer->memory.queue, false);
        if (!window->chunks[i])
            return false;
        read_ahead(mcax, window, window->chunks[i]);
    }
    return true;
}

const char *stage_peek(mcax_t *mcax, struct gpu_buffer *buffer, struct cursor start, struct side side, size_t *size)
{
    struct window *window = &buffer->window;
    if (!window->chunks[0] && !open_window(mcax, buffer, start, side))
        return NULL;
    struct chunk *chunk = window->chunks[0];
    if (window->chunks[1] && chunk->filled > 0 && chunk->consumed == chunk->filled) {
        read_ahead(mcax, window, chunk);
        window->chunks[0] = window->chunks[1];
        window->chunks[1] = chunk;
        chunk = window->chunks[0];
    }
    await_copy(mcax, chunk);
    if (chunk->filled == 0) {
        mcax_fail(MCAX_SYSTEM, "%s", chunk->error ? chunk->error : "cannot read GPU memory");
        return NULL;
    }
    *size = smaller(*size, chunk->filled - chunk->consumed);
    return chunk->bytes + chunk->consumed;
}

void stage_consume(struct gpu_buffer *buffer, size_t size)
{
    buffer->window.chunks[0]->consumed += size;
}

void stage_close_window(mcax_t *mcax, struct gpu_buffer *buffer)
{
    for (size_t i = 0; i < 2 && buffer->window.chunks[i]; i++) {
        await_copy(mcax, buffer->window.chunks[i]);
        return_chunk(mcax, buffer->window.chunks[i]);
        buffer->window.chunks[i] = NULL;
    }
}

/* ---- Writing ---- */

static void flush(mcax_t *mcax)
{
    struct stage *stage = &mcax->gpu.stage;
    if (!stage->filling)
        return;
    start_copy(mcax, stage->filling);
    stage->filling = NULL;

    size_t count;
    const struct chunk *chunk;
    DL_COUNT(stage->writes, chunk, count);
    if (count > WRITES_UNDER_WAY)
        await_copy(mcax, stage->writes);
}

void stage_write(mcax_t *mcax, mcax_gpu_queue_t *queue, bool *has_failed, char *to, const void *from, size_t size)
{
    struct stage *stage = &mcax->gpu.stage;
    for (size_t at = 0, part; at < size && !*has_failed; at += part) {
        if (stage->filling && (stage->filling->queue != queue || is_full(stage->filling)))
            flush(mcax);
        if (!stage->filling)
            stage->filling = take_chunk(mcax, queue, true);
        struct chunk *chunk = stage->filling;
        if (!chunk) {
            note_failed_write(mcax, has_failed);
            return;
        }
        char *place = chunk->bytes + chunk->filled;
        part = add_span(chunk, to + at, size - at, chunk->count > 0 && chunk->verdicts[chunk->count - 1] == has_failed);
        chunk->verdicts[chunk->count - 1] = has_failed;
        memcpy(place, (const char *)from + at, part);
    }
}

bool stage_scatter(mcax_t *mcax, mcax_gpu_queue_t *queue, bool *has_failed, struct cursor cursor, struct side to,
                   const char *from, size_t size)
{
    for (size_t at = 0, part; at < size; at += part) {
        if (cursor_is_at_end(&cursor))
            return false;
        part = smaller(cursor_left_in_span(&cursor), size - at);
        stage_write(mcax, queue, has_failed, cursor_address(&cursor, to), from + at, part);
        cursor_step(&cursor, part);
    }
    return true;
}

static bool reports_to(const struct chunk *chunk, const bool *has_failed)
{
    for (size_t i = 0; i < chunk->count; i++)
        if (chunk->verdicts[i] == has_failed)
            return true;
    return false;
}

bool stage_is_writing(const mcax_t *mcax, const bool *has_failed)
{
    const struct stage *stage = &mcax->gpu.stage;
    const struct chunk *chunk;
    DL_FOREACH(stage->writes, chunk)
        if (reports_to(chunk, has_failed))
            return true;
    return stage->filling && reports_to(stage->filling, has_failed);
}

void stage_finish_writes(mcax_t *mcax)
{
    flush(mcax);
    while (mcax->gpu.stage.writes)
        await_copy(mcax, mcax->gpu.stage.writes);
}

void stage_drain(mcax_t *mcax)
{
    stage_finish_writes(mcax);
    while (mcax->gpu.stage.reads)
        await_copy(mcax, mcax->gpu.stage.reads);
}

const char *stage_failure(const mcax_t *mcax)
{
    return mcax->gpu.stage.failure ? mcax->gpu.stage.failure : "cannot write GPU memory";
}

void stage_destroy(mcax_t *mcax)
{
    struct chunk *chunk, *next;
    LL_FOREACH_SAFE(mcax->gpu.stage.spare, chunk, next)
        free_chunk(mcax, chunk);
    free(mcax->gpu.stage.failure);
}
