/*
 * Zero-copy transfers: bytes that move straight between a local buffer and a peer's memory, with no packets. They need
 * an attachment, which the btl unpacks from the peer's rkey. The protocol chooses the path, and this file runs it.
 */
#ifndef CORE_MEM_ZCOPY_H
#define CORE_MEM_ZCOPY_H

#include "core/mem/mem.h"
#include "core/peer/btl_glue.h"

/*
 * The best zero-copy path that the btl's stated facts allow, leaving out the set `excluded`. PATH_PACKETS if there is
 * none. The functions that choose a rendezvous's path and a put's or get's path both start from this.
 */
static inline enum path zcopy_best_path(const struct peer *peer, const mcax_btl_attachment_t *attachment,
                                        bool is_local_gpu, unsigned excluded)
{
    if (is_local_gpu && attachment->mapped && !(excluded & PATH_GPU_COPY)) /* only this path can wait on the GPU */
        return PATH_GPU_COPY;
    if (!(excluded & PATH_BTL_TRANSFER) && !attachment->gpu && btl_can_transfer(peer, is_local_gpu))
        return PATH_BTL_TRANSFER;
    enum path copy = is_local_gpu || attachment->gpu ? PATH_GPU_COPY : PATH_CPU_COPY;
    return attachment->mapped && !(excluded & copy) ? copy : PATH_PACKETS;
}

struct zcopy_decline {
    enum path path;
    bool is_for_good; /* the btl will decline every later transfer on this attachment too */
    bool has_begun;   /* some bytes may have moved already */
};

/* One of the two is called, once, outside any btl's call. By then nothing touches the local buffer. */
struct zcopy_callbacks {
    /* `error` is NULL after MCAX_OK, and when the status comes from one of the three functions below. */
    void (*on_end)(struct op *op, mcax_status_t status, const char *error);
    /* Choose another path, and start over. A transfer that was cancelled or halted never counts as declined. */
    void (*on_decline)(struct op *op, struct zcopy_decline decline);
};

/*
 * Starts to move the spans in `request` on one of PATHS_ZCOPY. The spans and the attachment must last until the
 * callback, which may come before this returns. The request's `gpu` is the operation's, if that has one.
 */
void zcopy_start(struct op *op, enum path path, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                 const struct zcopy_callbacks *callbacks);
/* The same with an attachment for each span: on PATH_GPU_RELAY, or on PATH_BTL_TRANSFER if btl_can_transfer_ranges. */
void zcopy_start_ranges(struct op *op, enum path path, const mcax_btl_attachment_t *const *attachments,
                        const mcax_transfer_t *request, const struct zcopy_callbacks *callbacks);
/*
 * The same on PATH_GPU_COPY, for spans that the accelerator is to repeat. The first base is zero, and `request->bytes`
 * counts every repeat. It is declined, with no byte moved, if the accelerator cannot do that.
 */
void zcopy_start_repeats(struct op *op, const mcax_btl_attachment_t *attachment, const mcax_transfer_t *request,
                         const mcax_gpu_repeats_t *repeats, const struct zcopy_callbacks *callbacks);

/* After these three a transfer starts no further slice. It still ends through on_end, once its last slice has. */

/* Cancels `op->transfer`, unless that has begun to move bytes. */
void zcopy_cancel(struct op *op);
/* Halts it even then, with the failure `status`. */
void zcopy_stop(struct op *op, mcax_status_t status);
/* Halts those of the peer's transfers for whose operations `is_affected` holds, or all of them if that is NULL. */
void zcopy_halt(struct peer *peer, mcax_status_t status, bool (*is_affected)(const struct op *op, const void *arg),
                const void *arg);

#endif
