/*
 * Loads UCX with dlopen, and calls it through a table of function pointers. Loading UCX affects the whole process
 * (signal handlers, memory hooks, fork), so the plugin is not linked to it and loads it only when a peer needs it. Any
 * thread may call these functions.
 */
#ifndef UCX_LIBRARY_H
#define UCX_LIBRARY_H

#include <mcax/component.h>
#include <ucp/api/ucp.h>

/* clang-format off */
#define UCP_CALLS(X) \
    X(dt_create_generic) X(dt_destroy) \
    X(am_send_nbx) X(cleanup) X(config_modify) X(config_print) X(config_read) X(config_release) X(context_query) \
    X(ep_close_nbx) X(ep_create) X(ep_flush_nbx) X(ep_print_info) X(ep_rkey_unpack) X(get_nbx) X(get_version) \
    X(init_version) X(mem_map) X(mem_unmap) X(put_nbx) X(request_check_status) X(request_free) X(rkey_buffer_release) \
    X(rkey_destroy) X(rkey_pack) X(worker_arm) X(worker_create) X(worker_destroy) X(worker_get_address) \
    X(context_print_info) \
    X(worker_get_efd) X(worker_progress) X(worker_release_address) X(worker_set_am_recv_handler)
/* clang-format on */

/* ucp.NAME points to ucp_NAME. Constant once library_load has succeeded. */
extern struct ucp {
#define FIELD(name) __typeof__(ucp_##name) *(name);
    UCP_CALLS(FIELD)
#undef FIELD
    __typeof__(ucs_status_string) *status_string;
} ucp;

/* A context that uses UCX. UCX has one log for the whole process, which goes to the oldest such context's log. */
struct log_sink {
    const mcax_instance_t *instance;
    struct log_sink *prev, *next;
};

/* Checks that libucp is installed and that this process can use it, without loading it. */
mcax_status_t library_probe(void);
mcax_status_t library_load(void);
/* A context calls these before it starts UCX and after it has stopped it. */
void library_enter(struct log_sink *sink);
void library_leave(struct log_sink *sink);

/* For library_load, when it has just loaded UCX; in cloexec.c. `libucp` is the handle from dlopen. */
void make_descriptors_cloexec(void *libucp);

/* Converts a UCX status. On failure, sets mcax_last_error to `what` followed by UCX's description. */
mcax_status_t ucx_check(ucs_status_t result, const char *what);

#endif
