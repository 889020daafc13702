/* Collecting received bytes in chunks, and writing those to the GPU. */
#include "core/mem/gpu_chunk.h"

#include <stdlib.h>

/*
 * A chunk that is not full is written only while its queue has fewer writes under way than this. So a lone message
 * leaves at once, and the slower the GPU is, the fuller the chunks get.
 */
enum { FEW_WRITES = 2 };

/* The accelerator takes no more in one copy. */
enum { MAX_WRITE_SPANS = 1 << 16 };

/* One chunk on its way to the GPU, and whose bytes it holds. */
struct staged_write {
    struct chunk *chunk;
    struct share {
        struct staging_writer *writer;
        size_t size;
    } * shares;
    size_t count, capacity;
    struct staged_write *prev, *next;
};

void staging_set_error(mcax_t *mcax, const char *error)
{
    char *copy = strdup(error);
    free(mem_of(mcax)->staging.error);
    mem_of(mcax)->staging.error = copy;
}

static void fail_writer(struct staging_writer *writer, const char *error)
{
    if (writer->has_failed)
        return;
    writer->has_failed = true;
    if (writer->op)
        op_record_failure(writer->op, MCAX_SYSTEM, error);
    else
        staging_set_error(writer->peer->mcax, error);
}

/* ---- Starting and ending ---- */

static void end_share(struct share share, const char *error)
{
    struct staging_writer *writer = share.writer;
    struct peer *peer = writer->peer;
    if (error)
        fail_writer(writer, error);
    window_count_staged(peer, -(int64_t)share.size);
    if (--writer->shares > 0)
        return;
    if (writer->resume)
        op_defer(writer->op, writer->resume);
    writer->resume = NULL;
    if (writer->op)
        staging_unpin_op(writer->op);
    else
        writer->on_idle(writer);
    peer_release(peer);
}

static void free_write(struct staged_write *write)
{
    chunk_return(write->chunk);
    free(write->shares);
    free(write);
}

static bool start_collected(struct deferred *deferred);

static void start_collected_soon(mcax_t *mcax)
{
    struct deferred *start = &mem_of(mcax)->staging.start;
    start->run = start_collected;
    progress_schedule(mcax, start);
}

static void on_chunk_written(struct chunk *chunk, const char *error)
{
    struct staged_write *write = chunk->user;
    struct staging *staging = &mem_of(chunk->mcax)->staging;
    DL_DELETE(staging->writes, write);
    for (size_t i = 0; i < write->count; i++)
        end_share(write->shares[i], error);
    if (staging->collecting)
        start_collected_soon(chunk->mcax);
    free_write(write);
}

static void start_write(struct staging *staging, struct staged_write *write)
{
    DL_DELETE(staging->collecting, write);
    if (write->count == 0) { /* memory ran out before its first byte */
        free_write(write);
        return;
    }
    DL_APPEND(staging->writes, write);
    chunk_start_copy(write->chunk);
}

static bool has_few_writes(const struct staging *staging, const mcax_gpu_queue_t *queue)
{
    size_t count = 0;
    for (const struct staged_write *write = staging->writes; write && count < FEW_WRITES; write = write->next)
        count += write->chunk->queue == queue;
    return count < FEW_WRITES;
}

static bool start_collected(struct deferred *deferred)
{
    struct staging *staging = container_of(deferred, struct staging, start);
    struct staged_write *write, *next;
    DL_FOREACH_SAFE(staging->collecting, write, next)
        if (write->count == 0 || has_few_writes(staging, write->chunk->queue))
            start_write(staging, write);
    return false;
}

/* ---- Collecting ---- */

/* NULL when out of memory. */
static struct staged_write *collecting_write(mcax_t *mcax, mcax_gpu_queue_t *queue)
{
    struct staging *staging = &mem_of(mcax)->staging;
    struct staged_write *write;
    DL_SEARCH_SCALAR(staging->collecting, write, chunk->queue, queue);
    if (write)
        return write;
    write = malloc(sizeof *write);
    struct chunk *chunk = write ? chunk_take(mcax, queue) : NULL;
    if (!chunk) {
        free(write);
        return NULL;
    }
    *write = (struct staged_write){.chunk = chunk};
    chunk->is_write = true;
    chunk->on_end = on_chunk_written;
    chunk->user = write;
    DL_APPEND(staging->collecting, write);
    start_collected_soon(mcax);
    return write;
}

static bool make_room_for_share(struct staged_write *write)
{
    if (write->count < write->capacity)
        return true;
    const size_t capacity = 2 * write->capacity + 2;
    struct share *shares = reallocarray(write->shares, capacity, sizeof *shares);
    if (shares) {
        write->shares = shares;
        write->capacity = capacity;
    }
    return shares != NULL;
}

static void add_share(struct staged_write *write, struct staging_writer *writer, size_t size)
{
    window_count_staged(writer->peer, (int64_t)size);
    if (write->count > 0 && write->shares[write->count - 1].writer == writer) {
        write->shares[write->count - 1].size += size;
        return;
    }
    write->shares[write->count++] = (struct share){writer, size};
    if (writer->shares++ > 0)
        return;
    peer_retain(writer->peer);
    if (writer->op)
        staging_pin_op(writer->op);
}

static size_t add_bytes(struct staged_write *write, struct staging_writer *writer, char *to, const char *from,
                        size_t size)
{
    struct chunk *chunk = write->chunk;
    char *place = chunk->bytes + chunk->filled;
    const bool may_merge =
        !writer->starts_range && write->count > 0 && write->shares[write->count - 1].writer == writer;
    writer->starts_range = false;
    size = make_room_for_share(write) ? chunk_add_span(chunk, to, size, may_merge) : 0;
    if (size > 0) {
        memcpy(place, from, size);
        add_share(write, writer, size);
    }
    return size;
}

void staging_write(struct staging_writer *writer, mcax_gpu_queue_t *queue, char *to, const void *from, size_t size)
{
    mcax_t *mcax = writer->peer->mcax;
    for (size_t at = 0, part; at < size && !writer->has_failed; at += part) {
        struct staged_write *write = collecting_write(mcax, queue);
        part = write ? add_bytes(write, writer, to + at, (const char *)from + at, size - at) : 0;
        if (part == 0)
            fail_writer(writer, NO_CHUNK_ERROR);
        else if (write->chunk->filled == CHUNK_SIZE || write->chunk->count == MAX_WRITE_SPANS)
            start_write(&mem_of(mcax)->staging, write);
    }
}
