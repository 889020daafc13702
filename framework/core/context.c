/* Opening and closing a context: this file assembles the folders' parts, and takes them apart in reverse. */
#include "core/config.h"
#include "core/mem/gpu_chunk.h"
#include "core/mem/gpu_stream_wait.h"
#include "core/mem/registration_cache.h"
#include "core/msg/active_message.h"
#include "core/msg/match.h"
#include "core/peer/btl_glue.h"
#include "core/peer/listen.h"
#include "core/peer/lookup.h"
#include "core/peer/teardown.h"
#include "core/progress/job.h"
#include "core/progress/progress_thread.h"
#include "core/progress/wait.h"
#include "core/report/report.h"
#include "core/rma/rma.h"

#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

/* NULL when out of memory. */
static mcax_t *allocate_context(void)
{
    mcax_t *mcax = aligned_alloc(CACHE_LINE, sizeof *mcax);
    if (!mcax)
        return NULL;
    memset(mcax, 0, sizeof *mcax);
    mcax->pid = getpid();
    lock_init(&mcax->lock);
    mem_init(mcax);
    report_init(mcax);
    return mcax;
}

/* No other thread is left, and every peer is gone. The components close last, since memory may be pinned by them. */
static void destroy_context(mcax_t *mcax)
{
    match_queues_destroy(mcax);
    rma_destroy(mcax);
    mem_destroy(mcax);
    peers_destroy(mcax);
    progress_destroy(mcax);
    report_destroy(mcax);
    mcax_guard_stdio();
    mca_close(mcax->mca);
    mcax_unguard_stdio(-1);
    free(mcax->address_text);
    lock_destroy(&mcax->lock);
    free(mcax);
}

/* Peers have other working folders, so the address holds the absolute path. */
static mcax_status_t resolve_socket_dir(const char *given, struct address *address)
{
    if (!*given)
        return MCAX_OK;
    char *path = realpath(given, NULL);
    if (!path) {
        mcax_fail_errno("link_socket_dir must name a folder that exists, but is %s", given);
        return MCAX_INVALID;
    }
    mcax_status_t status = MCAX_OK;
    if (!memccpy(address->socket_dir, path, '\0', sizeof address->socket_dir))
        status = mcax_fail(MCAX_INVALID, "link_socket_dir is %s, but a socket's folder can have %d bytes at most", path,
                           MAX_SOCKET_DIR);
    free(path);
    return status;
}

static mcax_status_t make_address(mcax_t *mcax)
{
    uint64_t random[4];
    if (getentropy(random, sizeof random) < 0)
        return mcax_fail_errno("cannot make the context's secret");
    mcax->address = (struct address){.context = random[0], .secret = {random[1], random[2]}};
    rma_init(mcax, random[3]);
    return resolve_socket_dir(mcax->config.link_socket_dir, &mcax->address);
}

static mcax_status_t start_serving(mcax_t *mcax)
{
    mcax_status_t status = loop_open(progress_loop(mcax));
    if (status != MCAX_OK)
        return status;
    coarse_clock_init(mcax);
    status = listen_begin(mcax);
    if (status != MCAX_OK)
        goto close_loop;
    if (mcax->port != 0)
        mcax->host_port = locator_text_of_address(&mcax->address);
    status_server_start(mcax);
    mcax->address_text = address_format(&mcax->address);
    status = mcax->address_text ? progress_thread_start(mcax) : mcax_fail_errno("cannot make the context's address");
    if (status != MCAX_OK)
        goto stop_listening;
    return MCAX_OK;

stop_listening:
    status_server_stop(mcax);
    listen_end(mcax);
close_loop:
    loop_close(progress_loop(mcax));
    return status;
}

static mcax_status_t set_up_context(mcax_t *mcax, const char *const *settings, struct log_target log_target,
                                    struct rejections *rejections)
{
    mcax_status_t status = progress_open(mcax);
    if (status == MCAX_OK)
        status = config_open(mcax, settings, log_target, rejections);
    if (status != MCAX_OK)
        return status;
    const struct identity *identity = &mca_log(mcax->mca)->identity;
    memcpy(mcax->host_name, identity->host_name, sizeof mcax->host_name);
    mcax->rank = identity->rank;
    mcax->instance = mca_core(mcax->mca);
    mcax->counters = mcax_counters(mcax->instance);
    status = btls_open(mcax);
    gpu_open(mcax);
    if (status == MCAX_OK)
        status = lookups_open(mcax);
    if (status == MCAX_OK)
        status = report_open_folder(mcax);
    if (status == MCAX_OK)
        status = make_address(mcax);
    return status == MCAX_OK ? start_serving(mcax) : status;
}

static mcax_status_t open_context(const char *const *settings, struct log_target log_target,
                                  struct rejections *rejections, mcax_t **mcax)
{
    if (!mcax)
        return fail_null("mcax");
    *mcax = NULL;
    mcax_t *fresh = allocate_context();
    if (!fresh)
        return mcax_fail_errno("cannot create a context");

    mca_error_divert();
    mcax_guard_stdio();
    mcax_status_t status = mca_error_return(set_up_context(fresh, settings, log_target, rejections));
    mcax_unguard_stdio(-1);
    if (status == MCAX_OK) {
        *mcax = fresh;
        return MCAX_OK;
    }
    mca_error_divert();
    destroy_context(fresh);
    mca_error_undivert();
    return status;
}

mcax_status_t mcax_open_with_log(const char *const *settings, mcax_log_fn *callback, void *arg, mcax_t **mcax)
{
    return open_context(settings, (struct log_target){callback, arg}, NULL, mcax);
}

mcax_status_t mcax_open_lenient(const char *const *settings, mcax_bad_setting_fn *callback, void *arg, mcax_t **mcax)
{
    if (!callback)
        return fail_null("callback");
    struct rejections rejections = {0};
    mcax_status_t status;
    mca_error_divert();
    do
        status = open_context(settings, (struct log_target){0}, &rejections, mcax);
    while (status != MCAX_OK && rejections_blame(&rejections));
    mca_error_return(status);
    rejections_report(&rejections, callback, arg);
    return status;
}

mcax_status_t mcax_open(const char *const *settings, mcax_t **mcax)
{
    return mcax_open_with_log(settings, NULL, NULL, mcax);
}

mcax_status_t mcax_on_log(mcax_t *mcax, mcax_log_fn *callback, void *arg)
{
    return mcax ? log_redirect(mca_log(mcax->mca), (struct log_target){callback, arg}) : fail_null("mcax");
}

static mcax_status_t shut_down(mcax_t *mcax, struct thread *thread, int timeout_ms)
{
    if (callbacks_are_run_by(mcax, thread))
        return mcax_fail(MCAX_INVALID, "a callback cannot close its own context; close it after mcax_progress returns");
    mcax->is_closing = true;
    stream_waits_cancel_all(mcax);
    lookups_cancel_all(mcax);
    teardown_begin_all(mcax);
    match_cancel_wildcards(mcax);
    progress_wake_waiters(mcax);
    progress_signal_eventfd(mcax);
    const int64_t deadline = deadline_after(thread, timeout_ms);
    mcax_status_t status = teardown_await_all(mcax, thread, deadline);
    if (status == MCAX_OK)
        status = chunks_await_idle(mcax, thread, deadline);
    if (status != MCAX_OK)
        return status;
    const int64_t grace_end = registrations_evict_all(mcax) ? clock_now() + DEREGISTRATION_GRACE : 0;
    return jobs_await_all(mcax, thread, deadline > grace_end ? deadline : grace_end);
}

mcax_status_t mcax_shutdown(mcax_t *mcax, int timeout_ms)
{
    if (!mcax)
        return fail_null("mcax");
    if (mcax->pid != getpid())
        return mcax_fail(MCAX_INVALID, "the context belongs to the parent of this process; after a fork, the child "
                                       "must not use or close it");
    report_write_file(mcax);
    struct thread *thread = progress_enter(mcax);
    return progress_leave(mcax, thread, shut_down(mcax, thread, timeout_ms));
}

mcax_status_t mcax_close(mcax_t *mcax, int timeout_ms)
{
    mcax_status_t status = mcax ? mcax_shutdown(mcax, timeout_ms) : MCAX_OK;
    if (!mcax || status != MCAX_OK)
        return status;
    status_server_stop(mcax);
    jobs_stop_threads(mcax);
    progress_thread_stop(mcax);
    resolver_close(&peers_of(mcax)->resolver);
    loop_close(progress_loop(mcax));
    mca_error_divert();
    destroy_context(mcax);
    return mca_error_return(MCAX_OK);
}

const char *mcax_address(mcax_t *mcax)
{
    return mcax ? mcax->address_text : NULL;
}

int mcax_port(mcax_t *mcax)
{
    return mcax ? mcax->port : 0;
}

const char *mcax_host_port(mcax_t *mcax)
{
    return mcax ? mcax->host_port.text : NULL;
}
