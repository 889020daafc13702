/* UCX as a table of functions. Loading it changes the whole process, so that waits until a peer needs it. */
#ifndef UCX_LIBRARY_H
#define UCX_LIBRARY_H

#include <mcax/component.h>
#include <ucp/api/ucp.h>

/* clang-format off */
#define UCP_CALLS(X) \
    X(am_send_nbx) X(cleanup) X(config_modify) X(config_read) X(config_release) X(context_query) X(ep_close_nbx) \
    X(ep_create) X(ep_flush_nbx) X(ep_print_info) X(ep_rkey_unpack) X(get_nbx) X(get_version) X(init_version) \
    X(mem_map) X(mem_unmap) X(put_nbx) X(request_check_status) X(request_free) X(rkey_buffer_release) \
    X(rkey_destroy) X(rkey_pack) X(worker_arm) X(worker_create) X(worker_destroy) X(worker_get_address) \
    X(worker_get_efd) X(worker_progress) X(worker_release_address) X(worker_set_am_recv_handler)
/* clang-format on */

/* Constant once library_load has succeeded. */
extern struct ucp {
#define FIELD(name) __typeof__(ucp_##name) *(name);
    UCP_CALLS(FIELD)
#undef FIELD
    __typeof__(ucs_status_string) *status_string;
} ucp;

/* Who gets UCX's log, which is one for the process. */
struct log_reader {
    const mcax_instance_t *instance;
    struct log_reader *prev, *next;
};

/* Whether it is there, and can work in this process. Loads nothing. */
mcax_status_t library_probe(void);
mcax_status_t library_load(void);
/*
 * Between these two a context uses UCX. Unless the first in the process `uses_gpu`, UCX's CUDA modules stay out, since
 * they would start CUDA.
 */
void library_enter(struct log_reader *reader, bool uses_gpu);
void library_leave(struct log_reader *reader);

/* MCAX_OK, or a failure that names `what` and UCX's error. */
mcax_status_t ucx_check(ucs_status_t result, const char *what);

#endif
