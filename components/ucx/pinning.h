/*
 * What the kernel would do, or has done, when asked to pin host memory for writing. UCX reports every refusal as an
 * input/output error, so the cause is looked up in /proc. These functions are slow, and any thread may call them.
 */
#ifndef UCX_PINNING_H
#define UCX_PINNING_H

#include <mcax/component.h>

/* Whether the memory is a writable private mapping of a file, whose pages have not been copied yet. */
bool pinning_would_copy_file(const void *base, size_t size);

/*
 * Sets the error message to the cause and the remedy. Returns MCAX_UNSUPPORTED if the memory is of the wrong kind, and
 * otherwise MCAX_NO_RESOURCE. `ucx_error` is what UCX has said.
 */
mcax_status_t pinning_explain_failure(const void *base, size_t size, const char *ucx_error);

#endif
