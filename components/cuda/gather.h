/* The gather kernel's state in each queue, and its launch. Call these with the queue's context current. */
#ifndef CUDA_GATHER_H
#define CUDA_GATHER_H

#include "driver.h"

#include <mcax/accelerator.h>
#include <pthread.h>
#include <stdatomic.h>

struct module;

/* Pinned memory for the tables of the launches that are under way. */
struct gather_arena {
    char *base;
    size_t size;
    struct gather_table *tables; /* by ascending offset */
};

/* The part of an arena that one launch reads. Its event holds it. All zeros means none. */
struct gather_table {
    struct gather_arena *arena;
    size_t offset, size;
    struct gather_table *next;
};

/* All zeros is the initial state, as it is for glibc's mutexes and condition variables. */
struct gather {
    pthread_mutex_t loading; /* held while the driver compiles, so that a second caller waits for the result */
    bool has_tried;
    CUmodule kernels;
    void *memory;                 /* of all the arenas */
    _Atomic(CUfunction) function; /* stored last. NULL until the kernel is ready */
    atomic_bool has_warned;       /* of a launch that failed */

    pthread_mutex_t mutex; /* of the arenas' lists. No driver call is made under it */
    pthread_cond_t has_room;
    /* Several, so that staging never waits for a long direct copy, and no copy for another's stream. */
    struct gather_arena direct, staging, waiting[MCAX_GPU_WAITING_CHANNELS];
};

/*
 * Launches the kernel for this work on `stream`. Returns false, with nothing queued, if another method should copy it.
 * It may block, to load the kernel or to wait for room for its table, but not for up to FEW_SPANS plain spans.
 */
bool gather_launch(struct module *module, mcax_gpu_queue_t *queue, const mcax_gpu_work_t *work, CUstream stream,
                   struct gather_table *table);
/* Frees the table, if there is one, once its launch has ended. It calls no driver function, and needs no context. */
void gather_release(mcax_gpu_queue_t *queue, struct gather_table *table);
/* Leave it out if the context is gone. The driver has then freed the module and the memory. */
void gather_unload(const struct module *module, mcax_gpu_queue_t *queue);

#endif
