/*
 * An RPC server with one thread, which sleeps only in epoll_wait. A call names a region by its key. The server reads
 * that region, and replies with its number of lines. It runs until SIGINT or SIGTERM.
 *
 *     ./rpc_server >address &
 *     mcax serve --keep FILE >key &
 *     sleep 1; cat address key | ./rpc_client
 *
 * A call has three stages. Each is an operation on the call's completion, and a completion queue tells which call can
 * go on. Each also has a deadline, at which it is aborted, so a peer that hangs cannot keep the call or its buffer.
 */
#include "rpc.h"

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <time.h>

enum { MAX_CALLS = 64, MAX_REGION = 64 << 20 };
#define NO_DEADLINE INT64_MAX

struct call {
    enum { IDLE, RECEIVING, READING, REPLYING } stage;
    int64_t deadline; /* in milliseconds */
    mcax_completion_t *done;
    mcax_message_t message;
    char key[MAX_TEXT];
    char *contents;
    size_t size;
};

static mcax_t *mcax;
static mcax_queue_t *finished;
static struct call calls[MAX_CALLS];
static int patience_ms = 2000;

static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* ---- One call. An operation that is refused fails the completion too, so `advance` sees every error ---- */

static void await_stage(struct call *call, int stage)
{
    call->stage = stage;
    call->deadline = now_ms() + patience_ms;
    check(mcax_queue_watch(finished, call->done, call));
}

static void start_receiving(struct call *call)
{
    memset(call->key, 0, sizeof call->key);
    mcax_recv(mcax, call->message.from, call->message.tag, call->key, sizeof call->key - 1, NULL, call->done);
    await_stage(call, RECEIVING);
}

/* Unlike mcax_send, mcax_notify copies the text. */
static void start_replying(struct call *call, const char *text)
{
    mcax_notify(mcax, call->message.from, REPLY | (call->message.tag & ~KIND_MASK), text, strlen(text), call->done);
    await_stage(call, REPLYING);
}

static void start_reading(struct call *call)
{
    mcax_remote_t *remote;
    if (mcax_attach_later(mcax, call->key, &remote) != MCAX_OK) {
        start_replying(call, mcax_last_error());
        return;
    }
    call->size = mcax_remote_size(remote);
    call->contents = call->size <= MAX_REGION ? malloc(call->size + 1) : NULL;
    if (call->contents) {
        mcax_get(remote, 0, call->contents, call->size, call->done);
        await_stage(call, READING);
    } else {
        start_replying(call, "the region is too large");
    }
    mcax_detach(remote); /* the get goes on */
}

static void reply_with_count(struct call *call)
{
    char text[32];
    size_t lines = 0;
    for (size_t i = 0; i < call->size; i++)
        lines += call->contents[i] == '\n';
    snprintf(text, sizeof text, "%zu lines", lines);
    start_replying(call, text);
}

/* The call's operation has finished, whether it succeeded, failed or was aborted. So its buffers are free. */
static void advance(struct call *call)
{
    const mcax_status_t status = mcax_wait(call->done, 0);
    if (call->stage == REPLYING)
        call->stage = IDLE;
    else if (status != MCAX_OK)
        start_replying(call, status == MCAX_CANCELLED ? "the deadline has passed" : mcax_last_error());
    else if (call->stage == RECEIVING)
        start_reading(call);
    else
        reply_with_count(call);

    if (call->stage != READING) {
        free(call->contents);
        call->contents = NULL;
    }
}

/* ---- The event loop. No step of it waits, and each has a bound, so none can starve the others ---- */

static void advance_finished_calls(void)
{
    void *cookies[MAX_CALLS];
    size_t count;
    if (mcax_queue_take(finished, cookies, MAX_CALLS, &count, 0) == MCAX_OK)
        for (size_t i = 0; i < count; i++)
            advance(cookies[i]);
}

/* While every slot is busy, new calls stay in mcax, whose flow control holds their senders back. */
static void accept_calls(void)
{
    for (struct call *call = calls; call < calls + MAX_CALLS; call++) {
        if (call->stage != IDLE)
            continue;
        if (mcax_probe_masked(mcax, MCAX_ANY_PEER, CALL, KIND_MASK, &call->message, 0) != MCAX_OK)
            return;
        start_receiving(call);
    }
}

/* Returns the time until the next deadline, as a timeout for epoll_wait. An aborted call comes out of the queue too. */
static int abort_late_calls(void)
{
    const int64_t now = now_ms();
    int64_t next = NO_DEADLINE;
    for (struct call *call = calls; call < calls + MAX_CALLS; call++) {
        if (call->stage == IDLE)
            continue;
        if (call->deadline <= now) {
            check(mcax_abort(call->done));
            call->deadline = NO_DEADLINE;
        }
        next = call->deadline < next ? call->deadline : next;
    }
    return next == NO_DEADLINE ? -1 : (int)(next - now);
}

/* Nobody is left to read the replies to this client's queued calls. */
static void on_peer_lost(void *unused, mcax_peer_t peer)
{
    (void)unused;
    mcax_discard(mcax, peer, CALL, KIND_MASK, NULL);
}

static void serve(int signal_fd)
{
    int epoll = epoll_create1(0), mcax_fd;
    mcax_arm(mcax, &mcax_fd); /* for the descriptor, which never changes */
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, mcax_fd, &(struct epoll_event){EPOLLIN, {.fd = mcax_fd}}) < 0 ||
        epoll_ctl(epoll, EPOLL_CTL_ADD, signal_fd, &(struct epoll_event){EPOLLIN, {.fd = signal_fd}}) < 0)
        err(1, "cannot set up epoll");

    for (struct epoll_event event = {.data.fd = mcax_fd}; event.data.fd != signal_fd;) {
        mcax_progress_some(mcax, 16, 0);
        advance_finished_calls();
        accept_calls();
        const int timeout_ms = abort_late_calls();
        const bool may_sleep = mcax_arm(mcax, &mcax_fd) == MCAX_OK; /* MCAX_BUSY: there is more to do already */
        epoll_wait(epoll, &event, 1, may_sleep ? timeout_ms : 0);
    }
}

int main(int argc, char **argv)
{
    if (argc > 2 || (argc == 2 && (patience_ms = (int)strtol(argv[1], NULL, 10)) <= 0))
        errx(2, "usage: rpc_server [DEADLINE-IN-MILLISECONDS]");
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    check(mcax_open(NULL, &mcax));
    check(mcax_queue_create(mcax, &finished));
    check(mcax_on_peer_lost(mcax, on_peer_lost, NULL));
    for (struct call *call = calls; call < calls + MAX_CALLS; call++)
        check(mcax_completion_create(mcax, &call->done));
    if (puts(mcax_address(mcax)) < 0 || fflush(stdout) != 0)
        err(1, "cannot print the address");

    serve(signalfd(-1, &signals, 0));
    check(mcax_close(mcax, patience_ms));
}
