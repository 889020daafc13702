/*
 * Keeps UCX's CUDA modules from changing the application's use of CUDA. Any thread may call these functions.
 *
 * Loading the modules initialises CUDA, after which a forked child cannot use it. UCX loads all its modules once for
 * the process, in the first ucp_init, so leaving them out there would also take them from later users of the same
 * libucp, such as MPI. Instead their loading is put off until a ucp_init that is not mcax's, or that wants them.
 *
 * The modules also set CU_CTX_SYNC_MEMOPS on the CUDA context of any memory that they look at. That flag changes all
 * the application's copies, and setting it from another thread has been reported to deadlock. mcax does not need it,
 * since no GPU work may be pending on a buffer that it is given. So the call is dropped while mcax is UCX's only user.
 */
#ifndef UCX_GPU_MODULES_H
#define UCX_GPU_MODULES_H

#include "library.h"

/*
 * Any call that can make UCX load its modules goes between these two, as ucp_config_read does in later releases. Unless
 * `wants_cuda`, or the user has set UCX_MODULES, it then loads no CUDA module. One thread at a time is between them.
 */
void modules_enter(bool wants_cuda);
void modules_leave(void);

/* ucp_init, between those two. */
ucs_status_t init_context_with_modules(bool wants_cuda, const ucp_params_t *params, const ucp_config_t *config,
                                       ucp_context_h *context);

#endif
