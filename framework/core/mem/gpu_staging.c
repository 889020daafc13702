/* The chunks of pinned host memory through which GPU memory is staged, and the accelerator's copies of them. */
#include "core/mem/gpu_staging.h"

#include "core/mem/gpu.h"

#include <stdlib.h>
#include <unistd.h>

enum { CHUNK_SPANS = 2048, MAX_WRITES_UNDER_WAY = 3, SPARE_CHUNKS = 8 };

static const char no_chunk[] = "no memory is left for a host buffer to stage GPU memory through";

/* One copy of the accelerator's. Each span's `local` counts from `bytes`, and its `remote` from `base` on the GPU. */
struct chunk {
    char *bytes, *base;
    mcax_gpu_queue_t *queue, *pinned_by;
    mcax_gpu_event_t *event; /* not NULL while its copy is under way */
    size_t count;            /* of spans */
    size_t filled, consumed; /* bytes. A read that has failed leaves `filled` at 0 */
    bool is_write;
    char *error; /* why a read failed */
    struct chunk *prev, *next;
    mcax_span_t spans[CHUNK_SPANS];
    bool *failure_flags[CHUNK_SPANS]; /* in a write, the flag to set for each span if the copy fails */
};

/* ---- Chunks ---- */

/* NULL when out of memory. */
static struct chunk *take_chunk(mcax_t *mcax, mcax_gpu_queue_t *queue, bool is_write)
{
    struct staging *staging = &mem_of(mcax)->staging;
    struct chunk *chunk = staging->spare;
    if (chunk) {
        LL_DELETE(staging->spare, chunk);
        staging->spare_count--;
    } else {
        chunk = malloc(sizeof *chunk);
        char *bytes = chunk ? aligned_alloc((size_t)getpagesize(), STAGING_CHUNK_SIZE) : NULL;
        if (!bytes) {
            free(chunk);
            return NULL;
        }
        chunk->bytes = bytes;
        chunk->pinned_by =
            gpu_ops(mcax)->pin(gpu_module(mcax), queue, bytes, STAGING_CHUNK_SIZE) == MCAX_OK ? queue : NULL;
        if (!chunk->pinned_by)
            mcax_log(mcax->instance, MCAX_LOG_INFO, "a staging buffer stays unpinned, so its copies are slower: %s",
                     mcax_last_error());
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
        gpu_ops(mcax)->unpin(gpu_module(mcax), chunk->pinned_by, chunk->bytes);
    free(chunk->bytes);
    free(chunk);
}

static void return_chunk(mcax_t *mcax, struct chunk *chunk)
{
    struct staging *staging = &mem_of(mcax)->staging;
    free(chunk->error);
    if (staging->spare_count == SPARE_CHUNKS) {
        free_chunk(mcax, chunk);
        return;
    }
    LL_PREPEND(staging->spare, chunk);
    staging->spare_count++;
}

static void record_failed_write(mcax_t *mcax, bool *has_failed, const char *error)
{
    *has_failed = true;
    free(mem_of(mcax)->staging.write_error);
    mem_of(mcax)->staging.write_error = strdup(error);
}

/* `error` is NULL after a success. A write's chunk is free again, and a read's stays with its reader. */
static void on_copy_ended(mcax_t *mcax, struct chunk *chunk, const char *error)
{
    chunk->event = NULL;
    if (!chunk->is_write) {
        chunk->filled = error ? 0 : chunk->filled;
        chunk->error = error ? strdup(error) : NULL;
        return;
    }
    for (size_t i = 0; error && i < chunk->count; i++)
        if (!*chunk->failure_flags[i])
            record_failed_write(mcax, chunk->failure_flags[i], error);
    return_chunk(mcax, chunk);
}

static void start_copy(mcax_t *mcax, struct chunk *chunk)
{
    struct staging *staging = &mem_of(mcax)->staging;
    const mcax_gpu_copy_t copy = {
        chunk->bytes, chunk->base, NULL, chunk->queue, chunk->spans, chunk->count, .is_put = chunk->is_write};
    if (gpu_ops(mcax)->copy(gpu_module(mcax), &copy, &chunk->event) != MCAX_OK) {
        on_copy_ended(mcax, chunk, mcax_last_error());
        return;
    }
    context_count(mcax, COUNT_STAGED_BYTES, (int64_t)chunk->filled);
    DL_APPEND(*(chunk->is_write ? &staging->writes : &staging->reads), chunk);
}

static void await_copy(mcax_t *mcax, struct chunk *chunk)
{
    struct staging *staging = &mem_of(mcax)->staging;
    if (!chunk->event)
        return;
    mcax_status_t status = gpu_ops(mcax)->wait(gpu_module(mcax), chunk->event);
    DL_DELETE(*(chunk->is_write ? &staging->writes : &staging->reads), chunk);
    on_copy_ended(mcax, chunk, status == MCAX_OK ? NULL : mcax_last_error());
}

/* Adds GPU memory to the chunk's copy, and returns how many of its bytes fit. */
static size_t add_span(struct chunk *chunk, const char *address, size_t size, bool may_merge)
{
    if (chunk->count == 0)
        chunk->base = (char *)address;
    const mcax_span_t span = {chunk->filled, (uintptr_t)address - (uintptr_t)chunk->base,
                              smaller(size, STAGING_CHUNK_SIZE - chunk->filled)};
    mcax_span_t *last = chunk->count > 0 ? &chunk->spans[chunk->count - 1] : NULL;
    if (may_merge && last && last->remote + last->size == span.remote)
        last->size += span.size;
    else
        chunk->spans[chunk->count++] = span;
    chunk->filled += span.size;
    return span.size;
}

static bool is_chunk_full(const struct chunk *chunk)
{
    return chunk->count == CHUNK_SPANS || chunk->filled == STAGING_CHUNK_SIZE;
}

/* ---- Reading ---- */

/* Starts to copy the reader's next bytes, if any are left, into the chunk. */
static void read_ahead(mcax_t *mcax, struct staging_reader *reader, struct chunk *chunk)
{
    chunk->count = chunk->filled = chunk->consumed = 0;
    for (struct cursor *unread = &reader->unread; !cursor_is_at_end(unread) && !is_chunk_full(chunk);)
        cursor_step(unread, add_span(chunk, cursor_address(unread, reader->side), cursor_left_in_span(unread), true));
    if (chunk->count > 0)
        start_copy(mcax, chunk);
}

mcax_status_t staging_open_reader(mcax_t *mcax, struct staging_reader *reader, mcax_gpu_queue_t *queue,
                                  struct cursor start, struct side side)
{
    reader->side = side;
    reader->unread = start;
    for (size_t i = 0; i < 2 && !cursor_is_at_end(&reader->unread); i++) {
        reader->chunks[i] = take_chunk(mcax, queue, false);
        if (!reader->chunks[i])
            return mcax_fail(MCAX_SYSTEM, "%s", no_chunk);
        read_ahead(mcax, reader, reader->chunks[i]);
    }
    return MCAX_OK;
}

mcax_status_t staging_peek(mcax_t *mcax, struct staging_reader *reader, const char **data, size_t *size)
{
    struct chunk *chunk = reader->chunks[0];
    if (reader->chunks[1] && chunk->filled > 0 && chunk->consumed == chunk->filled) {
        read_ahead(mcax, reader, chunk);
        reader->chunks[0] = reader->chunks[1];
        reader->chunks[1] = chunk;
        chunk = reader->chunks[0];
    }
    await_copy(mcax, chunk);
    if (chunk->filled == 0)
        return mcax_fail(MCAX_SYSTEM, "%s", chunk->error ? chunk->error : "cannot read GPU memory");
    *data = chunk->bytes + chunk->consumed;
    *size = smaller(*size, chunk->filled - chunk->consumed);
    return MCAX_OK;
}

void staging_consume(struct staging_reader *reader, size_t size)
{
    reader->chunks[0]->consumed += size;
}

void staging_close_reader(mcax_t *mcax, struct staging_reader *reader)
{
    for (size_t i = 0; i < 2 && reader->chunks[i]; i++) {
        await_copy(mcax, reader->chunks[i]);
        return_chunk(mcax, reader->chunks[i]);
        reader->chunks[i] = NULL;
    }
}

/* ---- Writing ---- */

/* Starts the copy of the chunk that is being filled. If too many copies are under way, waits for the oldest. */
static void flush_write_chunk(mcax_t *mcax)
{
    struct staging *staging = &mem_of(mcax)->staging;
    if (!staging->filling)
        return;
    start_copy(mcax, staging->filling);
    staging->filling = NULL;

    size_t count;
    const struct chunk *chunk;
    DL_COUNT(staging->writes, chunk, count);
    if (count > MAX_WRITES_UNDER_WAY)
        await_copy(mcax, staging->writes);
}

void staging_write(mcax_t *mcax, mcax_gpu_queue_t *queue, bool *has_failed, char *to, const void *from, size_t size)
{
    struct staging *staging = &mem_of(mcax)->staging;
    for (size_t at = 0, part; at < size && !*has_failed; at += part) {
        if (staging->filling && (staging->filling->queue != queue || is_chunk_full(staging->filling)))
            flush_write_chunk(mcax);
        if (!staging->filling)
            staging->filling = take_chunk(mcax, queue, true);
        struct chunk *chunk = staging->filling;
        if (!chunk) {
            record_failed_write(mcax, has_failed, no_chunk);
            return;
        }
        char *place = chunk->bytes + chunk->filled;
        part = add_span(chunk, to + at, size - at,
                        chunk->count > 0 && chunk->failure_flags[chunk->count - 1] == has_failed);
        chunk->failure_flags[chunk->count - 1] = has_failed;
        memcpy(place, (const char *)from + at, part);
    }
}

static bool has_failure_flag(const struct chunk *chunk, const bool *has_failed)
{
    for (size_t i = 0; i < chunk->count; i++)
        if (chunk->failure_flags[i] == has_failed)
            return true;
    return false;
}

bool staging_is_writing(const mcax_t *mcax, const bool *has_failed)
{
    const struct staging *staging = &mem_of(mcax)->staging;
    const struct chunk *chunk;
    DL_FOREACH(staging->writes, chunk)
        if (has_failure_flag(chunk, has_failed))
            return true;
    return staging->filling && has_failure_flag(staging->filling, has_failed);
}

void staging_finish_writes(mcax_t *mcax)
{
    flush_write_chunk(mcax);
    while (mem_of(mcax)->staging.writes)
        await_copy(mcax, mem_of(mcax)->staging.writes);
}

void staging_drain(mcax_t *mcax)
{
    staging_finish_writes(mcax);
    while (mem_of(mcax)->staging.reads)
        await_copy(mcax, mem_of(mcax)->staging.reads);
}

const char *staging_write_error(const mcax_t *mcax)
{
    return mem_of(mcax)->staging.write_error ? mem_of(mcax)->staging.write_error : "cannot write GPU memory";
}

void staging_destroy(mcax_t *mcax)
{
    struct chunk *chunk, *next;
    LL_FOREACH_SAFE(mem_of(mcax)->staging.spare, chunk, next)
        free_chunk(mcax, chunk);
    free(mem_of(mcax)->staging.write_error);
}
