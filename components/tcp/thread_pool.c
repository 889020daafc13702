/*
 * The threads that make a round's socket calls side by side, since one core cannot fill a fast link. The caller makes
 * calls too, and waits only for those that another thread has begun. So a thread that is slow to wake delays nothing,
 * and no thread of the pool touches an endpoint once the caller has returned.
 */
#include "tcp.h"

#include <signal.h>
#include <string.h>

enum { MOST_THREADS_BY_DEFAULT = 4 };

/* One caller's calls. It is on that caller's stack. */
struct call_list {
    struct socket_call *next_call, *end;
    size_t running;
    struct call_list *prev, *next;
};

/* Takes the list's next call, and makes it without the pool's mutex. */
static void make_next_call(struct thread_pool *pool, struct call_list *list)
{
    struct socket_call *call = list->next_call++;
    if (list->next_call == list->end)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE(pool->lists, list);
    list->running++;
    pthread_mutex_unlock(&pool->mutex);
    socket_call_make(call);
    pthread_mutex_lock(&pool->mutex);
    list->running--;
}

static void *thread_main(void *arg)
{
    struct thread_pool *pool = arg;
    pthread_setname_np(pthread_self(), "mcax-tcp");
    sched_setaffinity(0, sizeof pool->cores, &pool->cores);
    pthread_mutex_lock(&pool->mutex);
    while (!pool->must_stop) {
        if (!pool->lists) {
            pthread_cond_wait(&pool->has_calls, &pool->mutex);
            continue;
        }
        make_next_call(pool, pool->lists);
        mcax_count(pool->counter, 1);
        pthread_cond_broadcast(&pool->has_finished);
    }
    pthread_mutex_unlock(&pool->mutex);
    return NULL;
}

/* The threads take no signal. If one cannot be started, the pool makes do with those that it has. */
static void start_threads(struct thread_pool *pool, size_t wanted)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->count < wanted && !pool->is_exhausted) {
        pool->is_exhausted = pthread_create(&pool->threads[pool->count], NULL, thread_main, pool) != 0;
        pool->count += !pool->is_exhausted;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void thread_pool_run(struct thread_pool *pool, struct socket_call *calls, size_t call_count)
{
    const size_t helpers = smaller(call_count - 1, pool->limit);
    if (helpers == 0) {
        for (size_t i = 0; i < call_count; i++)
            socket_call_make(&calls[i]);
        return;
    }

    struct call_list list = {calls, .end = calls + call_count};
    int cancel_state; /* pthread_cond_wait is a cancellation point */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&pool->mutex);
    if (pool->count < helpers && !pool->is_exhausted)
        start_threads(pool, helpers);
    DL_APPEND(pool->lists, &list);
    for (size_t i = 0; i < helpers; i++)
        pthread_cond_signal(&pool->has_calls);
    while (list.next_call < list.end)
        make_next_call(pool, &list);
    while (list.running > 0)
        pthread_cond_wait(&pool->has_finished, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    pthread_setcancelstate(cancel_state, NULL);
}

/* The kernel needs cores for the packets too, and the application for its own work. */
static size_t default_threads(const cpu_set_t *cores)
{
    const int half = CPU_COUNT(cores) / 2;
    return half < 1 ? 1 : smaller((size_t)half, MOST_THREADS_BY_DEFAULT);
}

void thread_pool_init(struct thread_pool *pool, int threads, uint64_t *counter)
{
    *pool = (struct thread_pool){.counter = counter};
    if (sched_getaffinity(0, sizeof pool->cores, &pool->cores) < 0) /* the machine has more than a cpu_set_t holds */
        memset(&pool->cores, 0xff, sizeof pool->cores);
    pool->limit = (threads > 0 ? (size_t)threads : default_threads(&pool->cores)) - 1;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->has_calls, NULL);
    pthread_cond_init(&pool->has_finished, NULL);
}

void thread_pool_destroy(struct thread_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    pool->must_stop = true;
    pthread_cond_broadcast(&pool->has_calls);
    pthread_mutex_unlock(&pool->mutex);
    for (size_t i = 0; i < pool->count; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->has_finished);
    pthread_cond_destroy(&pool->has_calls);
    pthread_mutex_destroy(&pool->mutex);
}
