/*
 * Answers `mcax status`; see status_protocol.h. The progress thread accepts a caller, and starts a thread for it, which
 * ends with the answer. So neither traffic nor the application waits for a slow caller, an application that is blocked
 * still answers, and a context that nobody asks has no further thread. Callers are served one at a time.
 */
#include "core/report/format.h"
#include "core/report/report.h"
#include "core/report/status_protocol.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* A caller that is silent, or reads nothing, for this long is dropped. */
enum { CALLER_PATIENCE_SECONDS = 15 };
#define PAUSE_WHEN_EXHAUSTED (100 * MILLISECOND)

static struct status_server *server_of(const mcax_t *mcax)
{
    return &report_of(mcax)->server;
}

/* ---- The caller's thread ---- */

/* NULL for a request that this release does not know. */
static format_fn *receive_request(int fd)
{
    char line[16] = "";
    if (recv(fd, line, sizeof line - 1, 0) < 0)
        return NULL;
    line[strcspn(line, "\n")] = '\0';
    return strcmp(line, "summary") == 0 ? format_summary : format_by_name(line);
}

static void send_all(int fd, const char *bytes, size_t size)
{
    for (ssize_t sent = 0; size > 0 && sent >= 0; bytes += sent, size -= (size_t)sent)
        sent = send(fd, bytes, size, MSG_NOSIGNAL);
}

static void answer(mcax_t *mcax, int fd)
{
    const struct timeval patience = {.tv_sec = CALLER_PATIENCE_SECONDS};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    format_fn *format = receive_request(fd);
    struct snapshot *earlier = format == format_text ? snapshot_take(mcax) : NULL;
    const bool has_hung_up = poll(&(struct pollfd){.fd = fd}, 1, earlier ? STATUS_RATE_MS : 0) > 0;
    char *text = NULL;
    if (format && !has_hung_up && format_report(mcax, format, earlier, &text) == MCAX_OK)
        send_all(fd, text, strlen(text) + 1);
    free(text);
    snapshot_free(earlier);
}

static void resume_accepting(void *mcax)
{
    if (server_of(mcax)->listener.fd >= 0)
        loop_change(progress_loop(mcax), server_of(mcax)->listener.fd, EPOLLIN);
}

static void *serve_caller(void *arg)
{
    mcax_t *mcax = arg;
    struct thread *thread = thread_register(THREAD_OF_LIBRARY);
    pthread_setname_np(pthread_self(), "mcax-status");
    answer(mcax, server_of(mcax)->client.fd);
    lock_take(&mcax->lock, thread);
    private_fd_close(&server_of(mcax)->client);
    resume_accepting(mcax);
    lock_release_and_unbias(&mcax->lock, thread);
    return NULL;
}

/* ---- Accepting ---- */

static bool is_own_user(int fd)
{
    struct ucred caller;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &caller, &(socklen_t){sizeof caller}) == 0 &&
           caller.uid == geteuid();
}

/* The previous caller's thread has released the lock for the last time, so joining it takes no time to speak of. */
static bool start_thread(mcax_t *mcax)
{
    struct status_server *server = server_of(mcax);
    if (server->must_join)
        pthread_join(server->thread, NULL);
    server->must_join = thread_spawn(&server->thread, serve_caller, mcax);
    return server->must_join;
}

static void accept_caller(void *mcax)
{
    struct status_server *server = server_of(mcax);
    if (server->client.fd >= 0)
        return;
    private_fd_prepare();
    if (private_fd_adopt(&server->client, accept4(server->listener.fd, NULL, NULL, SOCK_CLOEXEC))) {
        if (is_own_user(server->client.fd) && start_thread(mcax))
            loop_change(progress_loop(mcax), server->listener.fd, 0);
        else
            private_fd_close(&server->client);
    } else if (errno != EAGAIN) { /* such as EMFILE. The socket stays readable, and the loop would spin */
        loop_change(progress_loop(mcax), server->listener.fd, 0);
        timer_set(progress_loop(mcax), &server->pause, PAUSE_WHEN_EXHAUSTED);
    }
}

static bool listen_for_callers(mcax_t *mcax, struct private_fd *listener)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    const int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, STATUS_SOCKET_PREFIX "%016" PRIx64,
                                mcax->address.context);
    private_fd_prepare();
    return private_fd_adopt(listener, socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) &&
           bind(listener->fd, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 &&
           listen(listener->fd, SOMAXCONN) == 0 &&
           loop_watch(progress_loop(mcax), listener->fd, EPOLLIN, (struct watch){accept_caller, mcax}) == MCAX_OK;
}

void status_server_start(mcax_t *mcax)
{
    struct status_server *server = server_of(mcax);
    *server = (struct status_server){.client.fd = -1, .pause = {.fire = resume_accepting, .arg = mcax}};
    if (listen_for_callers(mcax, &server->listener))
        return;
    mcax_log(mcax->instance, MCAX_LOG_INFO, "`mcax status` cannot reach this context, which cannot listen for it: %m");
    private_fd_close(&server->listener);
}

/* Shutting the caller's socket down ends whichever wait its thread is in. */
void status_server_stop(mcax_t *mcax)
{
    struct status_server *server = server_of(mcax);
    struct thread *thread = thread_self();
    lock_take(&mcax->lock, thread);
    if (server->listener.fd >= 0)
        loop_unwatch(progress_loop(mcax), server->listener.fd);
    private_fd_close(&server->listener);
    if (server->client.fd >= 0)
        shutdown(server->client.fd, SHUT_RDWR);
    lock_release_and_unbias(&mcax->lock, thread);
    if (server->must_join)
        pthread_join(server->thread, NULL);
}
