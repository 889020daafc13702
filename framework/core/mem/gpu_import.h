/*
 * Importing a peer's GPU memory. A copy runs on the local buffer's GPU, so the memory has to be mapped for that GPU:
 * by the btl if it is another process's, and by enabling peer access if it is this process's own. Either can wait for
 * the device, so an import ends later, through a callback. It fails if the two GPUs cannot reach each other, since the
 * driver would then copy through the host unseen.
 */
#ifndef CORE_MEM_GPU_IMPORT_H
#define CORE_MEM_GPU_IMPORT_H

#include "core/mem/mem.h"

struct gpu_import;

/* `attachment` is NULL after a failure, and `error` says why. After a success, btl_detach must follow. */
typedef void gpu_import_fn(void *arg, const mcax_btl_attachment_t *attachment, const char *error);

struct gpu_import_request {
    const void *rkey; /* it is copied */
    size_t rkey_size, size;
    /* Of the local buffer. NULL if that is on the host or not known; the GPU of the latest GPU buffer is then tried. */
    mcax_gpu_queue_t *queue;
    gpu_import_fn *on_end; /* called once, from the ready queue, even if the peer is lost */
    void *arg;
};

/*
 * Whether the peer's GPU memory is imported for each GPU. If not, as between machines, btl_unpack_rkey will do. If that
 * maps the memory, it serves only the GPU that the btl has chosen, and an import for any other fails for this reason.
 */
#define OTHER_GPU_REASON "the btl has mapped it for another GPU than the local buffer's, and has no `import_gpu`"
bool gpu_import_is_needed(const struct peer *peer);
/* Whether an attachment that was imported can serve a local buffer of this queue too. */
bool gpu_import_serves(const mcax_t *mcax, const mcax_btl_attachment_t *attachment, const mcax_gpu_queue_t *queue);

/* NULL when out of memory. The result is valid until the callback or gpu_import_cancel. Not inside a btl's call. */
struct gpu_import *gpu_import_start(struct peer *peer, const struct gpu_import_request *request);
/* The callback will not come, and whatever the import opens is released again. Not inside a btl's call. */
void gpu_import_cancel(struct gpu_import *import);

/*
 * Sends the peer a frame with this word, once the btl has closed what the earlier btl_detach and btl_evict calls told
 * it to. Such frames leave in the order of these calls.
 */
void gpu_import_confirm_closes(struct peer *peer, enum frame_type type, uint64_t word);

#endif
