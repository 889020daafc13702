/*
 * Pinning mcax_alloc memory for GPU copies. Each mapping of a block is pinned whole, by the first job that copies
 * between it and a GPU, and stays pinned until it is unmapped. That covers this context's own blocks, and its mappings
 * of peers' blocks. A second context in the process has mappings of its own, at other addresses.
 *
 * Jobs look mappings up without the context's lock, so the tree has a mutex of its own. A mapping needs no reference
 * count, since it cannot go away while a transfer uses it. A context with no accelerator records nothing.
 */
#ifndef CORE_MEM_GPU_PIN_H
#define CORE_MEM_GPU_PIN_H

#include "core/mem/mem.h"

/* One mapping of a block. */
struct pinnable {
    struct range_node node;                /* `end` is 0 while it is not in the tree */
    _Atomic(mcax_gpu_queue_t *) pinned_by; /* NULL unless mcax has pinned it */
    atomic_bool has_failed;                /* it could not be pinned, and that is not tried again */
};

/* `mapping` starts as zeroes. */
void pinnable_add(mcax_t *mcax, struct pinnable *mapping, void *base, size_t size);
/* Unpins it too. That can wait for the GPU, so call this without the lock if it is pinned. */
void pinnable_remove(mcax_t *mcax, struct pinnable *mapping);

/* The mapping that holds this byte, or NULL if there is none that could be pinned. */
struct pinnable *pinnable_find(mcax_t *mcax, const char *address);
/* Whether it is pinned now, for a copy on `queue`. */
bool pinnable_is_pinned(const mcax_t *mcax, const struct pinnable *mapping, const mcax_gpu_queue_t *queue);
/* Pins it unless it is pinned, and returns whether it is. That can take seconds, so only a job may call this. */
bool pinnable_pin(mcax_t *mcax, struct pinnable *mapping, mcax_gpu_queue_t *queue);

static inline bool pinnable_contains(const struct pinnable *mapping, const char *address)
{
    return (uintptr_t)address - mapping->node.start < mapping->node.end - mapping->node.start;
}

void gpu_pins_init(mcax_t *mcax);
/* Call it after the last pinnable_remove, and before the accelerator closes. */
void gpu_pins_destroy(mcax_t *mcax);

#endif
