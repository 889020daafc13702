/*
 * Copies the contents of a folder's files. The listing is cut into jobs, each of which is one large file or one run of
 * small ones. A few threads, the copiers, each fetch a chunk of a job and write it while it is still in their core's
 * cache. So one copier's wait for the server overlaps the others' writes.
 *
 * The kernel serializes the writes to one file, and the creation of files in one folder. So the copiers begin far apart
 * in the list of jobs, and join a job that another has begun only when no other is left.
 */
#include "fetch.h"

#include <errno.h>
#include <mcax/accelerator.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

enum { COPIERS = 3, MAX_RUN_FILES = 128 };
_Static_assert((int)COPIERS <= (int)MAX_COPIERS, "the server would refuse the last copier");

struct job {
    uint32_t first, end;              /* its entries; a run may have others between its small files */
    uint64_t size, region_offset;     /* the offset is that of a mapped file */
    atomic_uint_least64_t next_chunk; /* the first that no copier has taken; a run is one chunk */
};

struct copier {
    struct folder_copy *copy;
    pthread_t thread;
    mcax_completion_t *done; /* freed with the context */
    /* The library uses these while an operation is unfinished. */
    struct run_request request;
    struct file_range release;
    mcax_message_t answer;
    char *chunk;
};

struct folder_copy {
    mcax_t *mcax;
    mcax_remote_t *remote;
    mcax_peer_t server;
    char *gpu_buffer, *chunks; /* each has MAX_RUN_SIZE bytes for each copier */
    const struct tree *tree;
    struct job *jobs;
    size_t job_count;

    atomic_bool has_failed;
    struct copy_failure *failure; /* written by the thread that sets `has_failed` */

    pthread_mutex_t progress_lock; /* guards the next two */
    struct progress progress;
    uint64_t written;

    struct copier copiers[COPIERS];
};

/* These two record the first failure, which stops every copier. They always return false. */
static bool fail_transfer(struct folder_copy *copy, const char *cause)
{
    if (!atomic_exchange(&copy->has_failed, true))
        snprintf(copy->failure->transfer_error, sizeof copy->failure->transfer_error, "%s", cause);
    return false;
}

static bool fail_write(struct folder_copy *copy, uint32_t entry, int error)
{
    if (!atomic_exchange(&copy->has_failed, true))
        *copy->failure = (struct copy_failure){.write_errno = error, .entry = entry};
    return false;
}

static bool must_stop(const struct folder_copy *copy)
{
    return copy->has_failed || tree_is_interrupted();
}

/* An operation that could not start fails the wait too, so the callers do not check each. */
static bool await_operations(struct copier *copier)
{
    mcax_status_t status;
    while ((status = mcax_wait(copier->done, INTERRUPT_CHECK_MS)) == MCAX_TIMEOUT)
        if (must_stop(copier->copy))
            return false;
    return status == MCAX_OK || fail_transfer(copier->copy, mcax_last_error());
}

static bool receive_run(struct copier *copier, const struct job *job, uint64_t offset, size_t size, char *destination)
{
    struct folder_copy *copy = copier->copy;
    const uint32_t number = (uint32_t)(copier - copy->copiers);

    copier->request = (struct run_request){.offset = offset, .size = size, .entry = job->first, .copier = number};
    if (mcax_recv(copy->mcax, copy->server, TAG_RUN + number, destination, size, &copier->answer, copier->done) !=
            MCAX_OK ||
        mcax_send(copy->mcax, copy->server, TAG_ASK_RUN, &copier->request, sizeof copier->request, copier->done) !=
            MCAX_OK)
        return fail_transfer(copy, mcax_last_error());
    return await_operations(copier) &&
           (copier->answer.size == size || fail_transfer(copy, "it sent less than its listing promised"));
}

/*
 * After the last chunk of a window, this lets the server drop the window from its resident set. Another copier may
 * still be reading an earlier chunk of it, whose pages the server then faults in again.
 */
static bool get_mapped(struct copier *copier, const struct job *job, uint64_t offset, size_t size, char *destination)
{
    struct folder_copy *copy = copier->copy;
    const uint64_t end = offset + size, window = offset - offset % RELEASE_SIZE;

    mcax_get(copy->remote, job->region_offset + offset, destination, size, copier->done);
    if (!await_operations(copier))
        return false;
    if (end % RELEASE_SIZE != 0 && end != job->size)
        return true;
    copier->release = (struct file_range){job->region_offset + window, end - window};
    mcax_send(copy->mcax, copy->server, TAG_RANGE_READ, &copier->release, sizeof copier->release, copier->done);
    return await_operations(copier);
}

static bool fetch_chunk(struct copier *copier, const struct job *job, uint64_t offset, size_t size)
{
    struct folder_copy *copy = copier->copy;
    char *destination = copy->gpu_buffer ? copy->gpu_buffer + (copier - copy->copiers) * MAX_RUN_SIZE : copier->chunk;
    const bool is_mapped = copy->tree->listing->entries[job->first].kind == ENTRY_MAPPED_FILE;

    if (!(is_mapped ? get_mapped : receive_run)(copier, job, offset, size, destination))
        return false;
    return !copy->gpu_buffer ||
           mcax_gpu_copy(copy->mcax, copier->chunk, destination, &(mcax_span_t){.size = size}, 1) == MCAX_OK ||
           fail_transfer(copy, mcax_last_error());
}

static void count_progress(struct folder_copy *copy, size_t size)
{
    pthread_mutex_lock(&copy->progress_lock);
    copy->written += size;
    progress_update(&copy->progress, copy->written);
    pthread_mutex_unlock(&copy->progress_lock);
}

static void copy_run(struct copier *copier, const struct job *job)
{
    struct folder_copy *copy = copier->copy;
    if (job->size > 0 && !fetch_chunk(copier, job, 0, job->size))
        return;

    const char *data = copier->chunk;
    for (uint32_t i = job->first; i < job->end; i++) {
        const struct listing_entry *entry = &copy->tree->listing->entries[i];
        const int error = entry->kind == ENTRY_FILE ? tree_create_file(copy->tree, i, data) : 0;
        if (error != 0) {
            fail_write(copy, i, error);
            return;
        }
        data += entry->size;
    }
    count_progress(copy, job->size);
}

static void copy_large_file(struct copier *copier, struct job *job, uint64_t chunk)
{
    struct folder_copy *copy = copier->copy;
    for (; chunk * MAX_RUN_SIZE < job->size && !must_stop(copy); chunk = job->next_chunk++) {
        const uint64_t offset = chunk * MAX_RUN_SIZE;
        const size_t size = MIN(MAX_RUN_SIZE, job->size - offset);
        if (!fetch_chunk(copier, job, offset, size))
            return;
        const int error = tree_write_chunk(copy->tree, job->first, offset, copier->chunk, size);
        if (error != 0)
            fail_write(copy, job->first, error);
        else
            count_progress(copy, size);
    }
}

/* On its first lap of the jobs a copier takes those that nobody has begun. On its second it helps with the rest. */
static void *run_copier(void *arg)
{
    struct copier *copier = arg;
    struct folder_copy *copy = copier->copy;
    const size_t count = copy->job_count, start = (size_t)(copier - copy->copiers) * count / COPIERS;
    if (count == 0)
        return NULL;

    for (size_t step = 0; step < 2 * count && !must_stop(copy); step++) {
        struct job *job = &copy->jobs[(start + step) % count];
        if (step < count && job->next_chunk > 0)
            continue;
        const uint64_t chunk = job->next_chunk++;
        if (entry_is_large(&copy->tree->listing->entries[job->first]))
            copy_large_file(copier, job, chunk);
        else if (chunk == 0)
            copy_run(copier, job);
    }
    return NULL;
}

/* Counts the jobs, and describes them in `jobs` unless that is NULL. */
static size_t plan_jobs(const struct listing *listing, struct job *jobs)
{
    uint64_t region_offset = listing->entry_count * sizeof *listing->entries + listing->text_size;
    size_t count = 0;

    for (uint32_t first = 0, end; first < listing->entry_count; first = end) {
        const struct listing_entry *entry = &listing->entries[first];
        end = first + 1;
        if (!entry_is_file(entry))
            continue;

        uint64_t size = entry->size;
        while (end < listing->entry_count && end - first < MAX_RUN_FILES &&
               size + listing->entries[end].size <= MAX_RUN_SIZE)
            size += listing->entries[end++].size;
        if (jobs)
            jobs[count] = (struct job){.first = first, .end = end, .size = size, .region_offset = region_offset};
        count++;
        if (entry->kind == ENTRY_MAPPED_FILE)
            region_offset += size;
    }
    return count;
}

static void run_copiers(struct folder_copy *copy)
{
    uint64_t total = 0;
    for (size_t i = 0; i < copy->job_count; i++)
        total += copy->jobs[i].size;
    for (size_t i = 0; i < COPIERS; i++) {
        copy->copiers[i] = (struct copier){.copy = copy, .chunk = copy->chunks + i * MAX_RUN_SIZE};
        if (mcax_completion_create(copy->mcax, &copy->copiers[i].done) != MCAX_OK)
            fail_transfer(copy, mcax_last_error());
    }
    progress_begin(&copy->progress, total);

    /* Every copier visits every job, so the copy still finishes if a thread cannot be started. */
    struct copier *other = &copy->copiers[1];
    while (other < copy->copiers + COPIERS && pthread_create(&other->thread, NULL, run_copier, other) == 0)
        other++;
    run_copier(&copy->copiers[0]);
    while (--other > copy->copiers)
        pthread_join(other->thread, NULL);
    progress_end(&copy->progress);
}

bool copy_folder(mcax_t *mcax, mcax_remote_t *remote, char *gpu_buffer, const struct tree *tree,
                 struct folder_copy **result, struct copy_failure *failure)
{
    struct folder_copy *copy = *result = malloc(sizeof *copy);
    *failure = (struct copy_failure){.write_errno = copy ? 0 : ENOMEM};
    if (!copy)
        return false;

    const size_t job_count = plan_jobs(tree->listing, NULL);
    *copy = (struct folder_copy){.mcax = mcax,
                                 .remote = remote,
                                 .server = mcax_remote_owner(remote),
                                 .gpu_buffer = gpu_buffer,
                                 .chunks = valloc(COPIERS * MAX_RUN_SIZE),
                                 .tree = tree,
                                 .jobs = calloc(job_count + 1, sizeof *copy->jobs),
                                 .failure = failure,
                                 .progress_lock = PTHREAD_MUTEX_INITIALIZER};
    if (!copy->chunks || !copy->jobs)
        return fail_write(copy, 0, ENOMEM);
    copy->job_count = plan_jobs(tree->listing, copy->jobs);
    run_copiers(copy);
    return !must_stop(copy);
}

void folder_copy_free(struct folder_copy *copy)
{
    if (!copy)
        return;
    free(copy->chunks);
    free(copy->jobs);
    free(copy);
}
