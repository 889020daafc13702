/* Runs getaddrinfo in threads of its own, a few at a time. Requests for one name share one call. */
#include "link/resolver.h"

#include "link/fork.h"

#include <errno.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <utlist.h>

enum { MAX_THREADS = 16 };

/* One call of getaddrinfo. */
struct query {
    atomic_int references;  /* one for the resolver and one for the thread. Whichever lets go last frees the query */
    struct private_fd done; /* an eventfd, which is open from the thread's start */

    /* The thread writes `resolution`, and then sets `is_done` with release order. */
    struct resolution resolution;
    atomic_bool is_done;

    /* The thread never touches these. */
    struct resolver *resolver;
    struct loop *loop;
    struct resolver_request *requests;
    struct query *prev, *next;

    char name[];
};

static bool has_thread(const struct query *query)
{
    return query->done.fd >= 0;
}

static void release_query(struct query *query)
{
    if (atomic_fetch_sub_explicit(&query->references, 1, memory_order_acq_rel) != 1)
        return;
    private_fd_close(&query->done);
    free(query);
}

/* ---- The thread ---- */

static void add_host(struct resolution *resolution, const struct addrinfo *info)
{
    struct host host = {.size = info->ai_family == AF_INET ? sizeof(struct in_addr) : sizeof(struct in6_addr)};
    if (info->ai_family == AF_INET)
        memcpy(host.bytes, &((const struct sockaddr_in *)info->ai_addr)->sin_addr, host.size);
    else if (info->ai_family == AF_INET6)
        memcpy(host.bytes, &((const struct sockaddr_in6 *)info->ai_addr)->sin6_addr, host.size);
    else
        return;
    for (size_t i = 0; i < resolution->host_count; i++)
        if (memcmp(&resolution->hosts[i], &host, sizeof host) == 0)
            return;
    resolution->hosts[resolution->host_count++] = host;
}

static void resolve(const char *name, struct resolution *resolution)
{
    struct addrinfo *list = NULL;
    errno = 0;
    const int result = getaddrinfo(name, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    const int error = errno;
    for (const struct addrinfo *info = list; info && resolution->host_count < MAX_HOSTS; info = info->ai_next)
        add_host(resolution, info);
    if (list)
        freeaddrinfo(list);
    if (resolution->host_count > 0)
        return;

    /* Without a descriptor for /etc/hosts or the name server, glibc says that the name is unknown. */
    const bool lacks_resource = result == EAI_MEMORY || error == EMFILE || error == ENFILE || error == ENOMEM;
    resolution->status = lacks_resource ? MCAX_NO_RESOURCE : MCAX_UNREACHABLE;
    (void)snprintf(resolution->error, sizeof resolution->error, "%s",
                   error != 0 && (lacks_resource || result == EAI_SYSTEM) ? strerrordesc_np(error)
                                                                          : gai_strerror(result ? result : EAI_NONAME));
}

static void *run_query(void *arg)
{
    struct query *query = arg;
    pthread_setname_np(pthread_self(), "mcax-resolve");
    mcax_guard_stdio();
    resolve(query->name, &query->resolution);
    mcax_unguard_stdio(-1);
    atomic_store_explicit(&query->is_done, true, memory_order_release);
    eventfd_write(query->done.fd, 1);
    release_query(query);
    return NULL;
}

/* ---- Under the context's lock ---- */

static void unlist_query(struct query *query)
{
    DL_DELETE(query->resolver->queries, query);
    if (has_thread(query)) {
        loop_unwatch(query->loop, query->done.fd);
        query->resolver->thread_count--;
    }
}

static void unlist_request(struct query *query, struct resolver_request *request)
{
    DL_DELETE(query->requests, request);
    request->query = NULL;
}

/* A callback may start and cancel requests. Clearing `resolver` keeps resolver_cancel from freeing this query. */
static void finish_query(struct query *query)
{
    unlist_query(query);
    query->resolver = NULL;
    while (query->requests) {
        struct resolver_request *request = query->requests;
        unlist_request(query, request);
        request->on_resolved(request->arg, &query->resolution);
    }
    release_query(query);
}

static loop_fn on_query_done;

/* Returns 0 or an errno. The thread blocks every signal, so that the application's handlers run in its own threads. */
static int create_thread(struct query *query)
{
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    query->references = 2;
    const int error = pthread_create(&thread, NULL, run_query, query);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error == 0)
        pthread_detach(thread);
    else
        query->references = 1;
    return error;
}

static mcax_status_t start_query(struct query *query)
{
    private_fd_prepare();
    if (!private_fd_adopt(&query->done, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)))
        return mcax_fail_errno("cannot look up a host name");
    mcax_status_t status = loop_watch(query->loop, query->done.fd, EPOLLIN, (struct watch){on_query_done, query});
    if (status != MCAX_OK)
        goto close_eventfd;
    if (create_thread(query) == 0) {
        query->resolver->thread_count++;
        return MCAX_OK;
    }
    status = mcax_fail(
        MCAX_NO_RESOURCE,
        "cannot start a thread to look up a host name; see ulimit -u and ulimit -v, and after mlockall ulimit -l");
    loop_unwatch(query->loop, query->done.fd);
close_eventfd:
    private_fd_close(&query->done);
    return status;
}

static struct query *first_waiting(const struct resolver *resolver)
{
    struct query *query = resolver->queries;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot see that a finished query has left the list */
    while (query && has_thread(query))
        query = query->next;
    return query;
}

static void on_query_done(void *arg)
{
    struct query *query = arg;
    struct resolver *resolver = query->resolver;
    if (!atomic_load_explicit(&query->is_done, memory_order_acquire))
        return;
    finish_query(query);
    while (resolver->thread_count < MAX_THREADS && (query = first_waiting(resolver)) != NULL) {
        const mcax_status_t status = start_query(query);
        if (status == MCAX_OK)
            continue;
        query->resolution.status = status;
        (void)snprintf(query->resolution.error, sizeof query->resolution.error, "%s", mcax_last_error());
        finish_query(query);
    }
}

static mcax_status_t add_query(struct resolver *resolver, struct loop *loop, const char *name, struct query **result)
{
    struct query *query = malloc(sizeof *query + strlen(name) + 1);
    if (!query)
        return mcax_fail_errno("cannot look up a host name");
    *query = (struct query){.references = 1, .done.fd = -1, .resolver = resolver, .loop = loop};
    memcpy(query->name, name, strlen(name) + 1);
    const mcax_status_t status = resolver->thread_count < MAX_THREADS ? start_query(query) : MCAX_OK;
    if (status != MCAX_OK) {
        free(query);
        return status;
    }
    DL_APPEND(resolver->queries, query);
    *result = query;
    return MCAX_OK;
}

mcax_status_t resolver_start(struct resolver *resolver, struct loop *loop, const char *name,
                             struct resolver_request *request)
{
    struct query *query = resolver->queries;
    while (query && strcmp(query->name, name) != 0)
        query = query->next;
    const mcax_status_t status = query ? MCAX_OK : add_query(resolver, loop, name, &query);
    if (query) {
        request->query = query;
        DL_APPEND(query->requests, request);
    }
    return status;
}

/* A query that has a thread stays listed without requests, so that the thread still counts against MAX_THREADS. */
void resolver_cancel(struct resolver_request *request)
{
    struct query *query = request->query;
    if (!query)
        return;
    unlist_request(query, request);
    if (query->resolver && !query->requests && !has_thread(query)) {
        unlist_query(query);
        release_query(query);
    }
}

void resolver_close(struct resolver *resolver)
{
    struct query *query, *next;
    DL_FOREACH_SAFE(resolver->queries, query, next) {
        while (query->requests)
            unlist_request(query, query->requests);
        unlist_query(query);
        release_query(query);
    }
}
