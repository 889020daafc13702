/*
 * The program exports three functions of libibverbs, so that UCX calls these. The structs are the starts of ibv_context
 * and ibv_qp_attr, whose layouts are part of that library's ABI.
 */
#include "broken_verbs.h"

#include "verify/harness.h"

#include <dlfcn.h>

struct verbs_context {
    void *device, *earlier_operations[12];
    int (*req_notify_cq)(void *queue, int solicited_only);
};

struct queue_pair_attributes {
    int state, current_state, path_mtu, path_migration_state;
    uint32_t qkey;
};

enum { HAS_QKEY = 1 << 6 }; /* IBV_QP_QKEY */

__attribute__((visibility("default"))) struct verbs_context *ibv_open_device(void *device);
__attribute__((visibility("default"))) int ibv_modify_qp(void *pair, struct queue_pair_attributes *attributes,
                                                         int mask);
__attribute__((visibility("default"))) int ibv_get_async_event(struct verbs_context *context, void *event);

static bool is_silent, drops_datagrams;
static _Atomic bool delays_async_events;

void silence_completion_events(void)
{
    is_silent = true;
}

void drop_datagrams(void)
{
    drops_datagrams = true;
}

void delay_async_events(void)
{
    delays_async_events = true;
}

static void *find_real(const char *name)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    EXPECT(library != NULL);
    return dlsym(library, name);
}

static int ignore_request(void *queue, int solicited_only)
{
    (void)queue, (void)solicited_only;
    return 0;
}

struct verbs_context *ibv_open_device(void *device)
{
    struct verbs_context *context = ((__typeof__(ibv_open_device) *)find_real("ibv_open_device"))(device);
    if (context && is_silent)
        context->req_notify_cq = ignore_request;
    return context;
}

/* A queue pair drops each datagram that does not carry its key. */
int ibv_modify_qp(void *pair, struct queue_pair_attributes *attributes, int mask)
{
    if (drops_datagrams && (mask & HAS_QKEY))
        attributes->qkey ^= 1;
    return ((__typeof__(ibv_modify_qp) *)find_real("ibv_modify_qp"))(pair, attributes, mask);
}

/* UCX's own thread calls this. The next definition is that of drain_once.c. */
int ibv_get_async_event(struct verbs_context *context, void *event)
{
    if (delays_async_events)
        sleep_ms(MOMENT_MS);
    return ((__typeof__(ibv_get_async_event) *)dlsym(RTLD_NEXT, "ibv_get_async_event"))(context, event);
}
