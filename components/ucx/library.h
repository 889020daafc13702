/*
 * Loads UCX with dlopen, and calls it through a table of function pointers. Loading UCX affects the whole process
 * (signal handlers, memory hooks, fork), so the plugin is not linked to it and loads it only when a peer needs it. Any
 * thread may call these functions.
 */
#ifndef UCX_LIBRARY_H
#define UCX_LIBRARY_H

#include "log.h"

#include <mcax/component.h>
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

/* clang-format off */
#define UCP_CALLS(X) \
    X(dt_create_generic) X(dt_destroy) \
    X(am_send_nbx) X(cleanup) X(config_modify) X(config_print) X(config_read) X(config_release) X(context_query) \
    X(ep_close_nbx) X(ep_create) X(ep_flush_nbx) X(ep_print_info) X(ep_rkey_unpack) X(get_nbx) X(get_version) \
    X(init_version) X(mem_map) X(mem_unmap) X(put_nbx) X(request_check_status) X(request_free) X(rkey_buffer_release) \
    X(rkey_destroy) X(rkey_pack) X(worker_arm) X(worker_create) X(worker_destroy) X(worker_get_address) \
    X(context_print_info) \
    X(worker_get_efd) X(worker_progress) X(worker_release_address) X(worker_set_am_recv_handler)
#define UCT_CALLS(X) \
    X(component_query) X(config_modify) X(config_release) X(md_config_read) X(query_components) \
    X(release_component_list)
/* clang-format on */

/* ucp.NAME points to ucp_NAME. Constant once library_load has succeeded. */
extern struct ucp {
#define FIELD(name) __typeof__(ucp_##name) *(name);
    UCP_CALLS(FIELD)
#undef FIELD
    __typeof__(ucs_status_string) *status_string;
    unsigned major, minor; /* of the release that is loaded */
} ucp;

/* The same for UCX's lower layers, which settings.c needs. */
extern struct uct {
#define FIELD(name) __typeof__(uct_##name) *(name);
    UCT_CALLS(FIELD)
#undef FIELD
} uct;

extern struct ucs {
    /* ucs_config_parser_print_all_opts. Older releases have no `filter`, and ignore it. */
    void (*print_all_opts)(FILE *stream, const char *prefix, unsigned flags, void *tables, const char *filter);
    void *config_global_list;
} ucs;

/* Checks that libucp is installed and that this process can use it, without loading it. */
mcax_status_t library_probe(void);
mcax_status_t library_load(void);
/* A context calls this before it starts UCX. A child that is forked afterwards cannot use this btl. */
void library_note_start(void);
/* Call it with 1 before loading UCX or its modules, and with -1 after. Nor can a child that is forked in between. */
void library_count_loading(int change);

/* For library_load; in descriptors.c. `libucp` is dlopen's handle, and `is_ours` says that mcax loaded it first. */
void redirect_descriptor_calls(void *libucp, bool is_ours);

/* Converts a UCX status. On failure, sets mcax_last_error to `what` followed by UCX's description. */
mcax_status_t ucx_check(ucs_status_t result, const char *what);

/* Registers existing memory with every device of the context. */
ucs_status_t ucx_map_memory(ucp_context_h context, void *base, size_t size, ucs_memory_type_t type, ucp_mem_h *memh);

/* Creates an ep to the worker at `address`. Every ep handles its peer's failure, which a forced close needs too. */
ucs_status_t ucx_create_ep(ucp_worker_h worker, const void *address, ucp_err_handler_t on_error, ucp_ep_h *ep);
/* Closes it by force, which does not wait for the peer. Returns NULL, or a request that the caller must free. */
void *ucx_close_ep(ucp_ep_h ep);

#endif
