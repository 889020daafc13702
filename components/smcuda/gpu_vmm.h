/*
 * Sharing VMM memory, which CUDA IPC cannot open. An rkey names a run of mappings; see MCAX_GPU_ID_VMM. A holder that
 * lacks the run asks the owner for its mappings, a window at a time, and maps them into one reservation. Each travels
 * in a blob of its own, with a descriptor or a fabric handle. Neither kind depends on the owner's pid.
 *
 * An endpoint has at most one request unanswered, which bounds the descriptors that are open or in flight. Every call
 * of the accelerator is made in an ordered job.
 */
#ifndef SMCUDA_GPU_VMM_H
#define SMCUDA_GPU_VMM_H

#include "smcuda.h"

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/* The result of a job's `run`, for its `finish`. */
struct vmm_result {
    mcax_status_t status;
    char error[VMM_MAX_ERROR];
};

/* Takes the message of a failure from mcax_last_error. */
void vmm_set_result(struct vmm_result *result, mcax_status_t status);
void vmm_close_exports(const mcax_gpu_export_t *exports, size_t count);

/* ---- gpu_vmm_export.c: the owner ---- */

/* The peer may ask for the run's mappings until *exposure is passed to smcuda_unexpose. */
mcax_status_t vmm_pack_rkey(struct endpoint *endpoint, const mcax_btl_memory_t *memory, void *rkey, size_t *rkey_size,
                            void **exposure);
void smcuda_unexpose(void *endpoint, void *exposure);
/* This and the other two handlers of blobs return false if the blob breaks the protocol. */
bool vmm_on_request(struct endpoint *endpoint, const void *data, size_t size);

/* ---- gpu_vmm_import.c: the holder ---- */

/* The `import_gpu` operation for a struct vmm_rkey. */
mcax_status_t vmm_import(struct endpoint *endpoint, mcax_btl_import_t *request);
void smcuda_cancel_import(void *endpoint, mcax_btl_import_t *request);
void vmm_release_import(struct vmm_import *import);
bool vmm_on_mapping(struct endpoint *endpoint, const void *data, size_t size, int fd);
bool vmm_on_window_end(struct endpoint *endpoint, const void *data, size_t size);
/* These two do for runs what gpu_trim_idle and smcuda_evict do for allocations. */
bool vmm_trim_idle(struct endpoint *endpoint);
void vmm_evict(struct endpoint *endpoint, uint64_t address, uint64_t size);
/* Every import has been evicted, and no job is left. */
void vmm_destroy_holder(struct endpoint *endpoint);

#endif
