/*
 * Preloaded into every process of the guest, to remove a quirk of soft-RoCE. An adapter reports once that a failed
 * queue pair has drained (IBV_EVENT_QP_LAST_WQE_REACHED), and UCX destroys a closed queue pair at that event. Soft-RoCE
 * may report it several times, and UCX up to 1.22 then crashes. This drops the repeats.
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>

enum { REMEMBERED = 4096 };

/* Soft-RoCE hands out the numbers of queue pairs in turn, so an entry is replaced long before its number returns. */
static bool has_drained_before(const struct ibv_qp *qp)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static struct drained {
        const struct ibv_device *device;
        uint32_t number;
    } drained[REMEMBERED];
    static size_t count;

    pthread_mutex_lock(&mutex);
    bool is_known = false;
    for (size_t i = 0; i < count && i < REMEMBERED && !is_known; i++)
        is_known = drained[i].device == qp->context->device && drained[i].number == qp->qp_num;
    if (!is_known)
        drained[count++ % REMEMBERED] = (struct drained){qp->context->device, qp->qp_num};
    pthread_mutex_unlock(&mutex);
    return is_known;
}

static __typeof__(ibv_get_async_event) *real_get;
static __typeof__(ibv_ack_async_event) *real_acknowledge;

/* RTLD_NEXT would not find libibverbs, which UCX's module has loaded with local scope. */
static void find_real_functions(void)
{
    void *verbs = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    real_get = (__typeof__(real_get))dlsym(verbs, "ibv_get_async_event");
    real_acknowledge = (__typeof__(real_acknowledge))dlsym(verbs, "ibv_ack_async_event");
}

/* UCX reads the events without blocking, and takes EAGAIN to mean that there was none. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_real_functions);
    int result = real_get(context, event);
    if (result != 0 || event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED || !has_drained_before(event->element.qp))
        return result;
    real_acknowledge(event);
    errno = EAGAIN;
    return -1;
}
