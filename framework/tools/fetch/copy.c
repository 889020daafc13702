/*
 * Copies a region to the output. On one machine a get is a copy made by the calling thread, so it takes several threads
 * to overlap gets with writes. Each thread gets a chunk, waits until all earlier chunks are written (its turn), and
 * writes the chunk while it is still in that core's cache.
 */
#include "fetch.h"

#include <errno.h>
#include <mcax/accelerator.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

enum { COPIERS = 2, CHUNK_SIZE = COPY_WINDOW / COPIERS };

struct copy {
    mcax_t *mcax;
    mcax_remote_t *remote;
    uint64_t size;
    char *gpu_buffer;
    const struct output *output;
    atomic_uint_least64_t claimed; /* the offset of the next chunk that no thread has taken */
    struct progress progress;      /* belongs to the thread whose turn it is */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t turn_changed;
    uint64_t written;
    bool has_failed;
    struct copy_failure *failure;
};

/*
 * Records the first failure and stops the other threads. The cause is `write_errno` or, if that is 0, this thread's
 * mcax_last_error. Always returns false.
 */
static bool record_failure(struct copy *copy, int write_errno)
{
    pthread_mutex_lock(&copy->lock);
    if (!copy->has_failed && write_errno != 0)
        copy->failure->write_errno = write_errno;
    else if (!copy->has_failed)
        snprintf(copy->failure->transfer_error, sizeof copy->failure->transfer_error, "%s", mcax_last_error());
    copy->has_failed = true;
    pthread_cond_broadcast(&copy->turn_changed);
    pthread_mutex_unlock(&copy->lock);
    return false;
}

static bool await_turn(struct copy *copy, uint64_t offset)
{
    pthread_mutex_lock(&copy->lock);
    while (!copy->has_failed && copy->written != offset)
        pthread_cond_wait(&copy->turn_changed, &copy->lock);
    bool has_turn = !copy->has_failed;
    pthread_mutex_unlock(&copy->lock);
    return has_turn;
}

static void pass_turn(struct copy *copy, uint64_t written)
{
    pthread_mutex_lock(&copy->lock);
    copy->written = written;
    pthread_cond_broadcast(&copy->turn_changed);
    pthread_mutex_unlock(&copy->lock);
}

static bool copy_chunk(struct copy *copy, uint64_t offset, char *chunk)
{
    size_t size = MIN(CHUNK_SIZE, copy->size - offset);
    uint64_t end = offset + size;

    /* Chunks are written in order, so those in flight are less than COPY_WINDOW apart and never overlap here. */
    char *destination = copy->gpu_buffer ? copy->gpu_buffer + offset % COPY_WINDOW : chunk;
    if (mcax_get(copy->remote, offset, destination, size, NULL) != MCAX_OK ||
        (copy->gpu_buffer && mcax_gpu_copy(copy->mcax, chunk, destination, &(mcax_span_t){.size = size}, 1) != MCAX_OK))
        return record_failure(copy, 0);
    if (!await_turn(copy, offset))
        return false;
    int write_errno = output_append(copy->output, chunk, size);
    if (write_errno != 0)
        return record_failure(copy, write_errno);
    progress_update(&copy->progress, end);
    pass_turn(copy, end);

    if (end % RELEASE_SIZE == 0) {
        struct file_range range = {.offset = end - RELEASE_SIZE, .size = RELEASE_SIZE};
        mcax_peer_t server = mcax_remote_owner(copy->remote);
        if (mcax_send(copy->mcax, server, TAG_RANGE_READ, &range, sizeof range, NULL) != MCAX_OK)
            return record_failure(copy, 0);
    }
    return true;
}

static void *copy_chunks(void *arg)
{
    struct copy *copy = arg;
    char *chunk = valloc(CHUNK_SIZE);

    for (bool has_more = chunk || record_failure(copy, ENOMEM); has_more;) {
        uint64_t offset = atomic_fetch_add(&copy->claimed, CHUNK_SIZE);
        has_more = offset < copy->size && copy_chunk(copy, offset, chunk);
    }
    free(chunk);
    return NULL;
}

bool copy_region(mcax_t *mcax, mcax_remote_t *remote, uint64_t size, char *gpu_buffer, const struct output *output,
                 struct copy_failure *failure)
{
    struct copy copy = {.mcax = mcax,
                        .remote = remote,
                        .size = size,
                        .gpu_buffer = gpu_buffer,
                        .output = output,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .turn_changed = PTHREAD_COND_INITIALIZER,
                        .failure = failure};
    *failure = (struct copy_failure){0};
    progress_begin(&copy.progress, size);

    /* Each thread takes the next free chunk, so the copy still finishes if a thread cannot be started. */
    pthread_t others[COPIERS - 1];
    size_t started = 0;
    while (started < COPIERS - 1 && pthread_create(&others[started], NULL, copy_chunks, &copy) == 0)
        started++;
    copy_chunks(&copy);
    while (started > 0)
        pthread_join(others[--started], NULL);

    progress_end(&copy.progress);
    return !copy.has_failed;
}
