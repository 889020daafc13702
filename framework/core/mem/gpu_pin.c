/* The tree of mappings that can be pinned, pinning them, and a btl's mappings of peers' blocks. */
#include "core/mem/gpu_pin.h"

#include "core/mem/gpu.h"
#include "core/progress/job.h"
#include "link/mapping.h"

#include <stdlib.h>

static size_t size_of(const struct pinnable *mapping)
{
    return mapping->node.end - mapping->node.start;
}

void pinnable_add(mcax_t *mcax, struct pinnable *mapping, void *base, size_t size)
{
    struct gpu_pins *pins = &mem_of(mcax)->pins;
    if (!gpu_ops(mcax) || !mcax->config.alloc_pin)
        return;
    mapping->node = (struct range_node){.start = (uintptr_t)base, .end = (uintptr_t)base + size};
    pthread_mutex_lock(&pins->tree_mutex);
    range_tree_insert(&pins->mappings, &mapping->node);
    pthread_mutex_unlock(&pins->tree_mutex);
}

static void unpin(mcax_t *mcax, struct pinnable *mapping)
{
    mcax_gpu_queue_t *queue = atomic_exchange(&mapping->pinned_by, NULL);
    if (!queue)
        return;
    mca_error_divert();
    gpu_ops(mcax)->unpin(gpu_module(mcax), queue, (void *)mapping->node.start);
    mca_error_undivert();
    mcax_count(&mcax->counters[COUNT_GPU_PINNED_BYTES], -(int64_t)size_of(mapping));
}

void pinnable_remove(mcax_t *mcax, struct pinnable *mapping)
{
    struct gpu_pins *pins = &mem_of(mcax)->pins;
    if (mapping->node.end == 0)
        return;
    pthread_mutex_lock(&pins->tree_mutex);
    range_tree_remove(&pins->mappings, &mapping->node);
    pthread_mutex_unlock(&pins->tree_mutex);
    unpin(mcax, mapping);
    mapping->node.end = 0;
}

struct pinnable *pinnable_find(mcax_t *mcax, const char *address)
{
    struct gpu_pins *pins = &mem_of(mcax)->pins;
    pthread_mutex_lock(&pins->tree_mutex);
    struct range_node *node = range_tree_find(pins->mappings, (uintptr_t)address, (uintptr_t)address + 1);
    pthread_mutex_unlock(&pins->tree_mutex);
    struct pinnable *mapping = node ? container_of(node, struct pinnable, node) : NULL;
    return mapping && !mapping->has_failed ? mapping : NULL;
}

/* A pin serves every queue, but ends with the one that made it. A copy on that same queue would fail anyway. */
bool pinnable_is_pinned(const mcax_t *mcax, const struct pinnable *mapping, const mcax_gpu_queue_t *queue)
{
    mcax_gpu_queue_t *pinned_by = mapping->pinned_by;
    return pinned_by && (pinned_by == queue || gpu_queue_is_alive(mcax, pinned_by));
}

/*
 * This also fails where the application has pinned the block, or part of it. That pin is the application's to end at
 * any time, so the block then counts as pageable, and mcax never unpins it.
 */
static void pin(mcax_t *mcax, struct pinnable *mapping, mcax_gpu_queue_t *queue)
{
    unpin(mcax, mapping); /* a pin whose queue has been reset */
    if (gpu_ops(mcax)->pin(gpu_module(mcax), queue, (void *)mapping->node.start, size_of(mapping)) == MCAX_OK) {
        mcax_count(&mcax->counters[COUNT_GPU_PINNED_BYTES], (int64_t)size_of(mapping));
        mapping->pinned_by = queue;
        return;
    }
    struct gpu_pins *pins = &mem_of(mcax)->pins;
    mcax_log(mcax->instance, pins->has_warned ? MCAX_LOG_INFO : MCAX_LOG_WARNING,
             "an mcax_alloc block of %zu bytes is copied to and from GPUs as pageable memory, which is slower: %s",
             size_of(mapping), mcax_last_error());
    pins->has_warned = true;
    mapping->has_failed = true;
}

bool pinnable_pin(mcax_t *mcax, struct pinnable *mapping, mcax_gpu_queue_t *queue)
{
    if (pinnable_is_pinned(mcax, mapping, queue))
        return true;
    struct gpu_pins *pins = &mem_of(mcax)->pins;
    pthread_mutex_lock(&pins->pin_mutex);
    if (!mapping->has_failed && !pinnable_is_pinned(mcax, mapping, queue))
        pin(mcax, mapping, queue);
    pthread_mutex_unlock(&pins->pin_mutex);
    return !mapping->has_failed;
}

/* ---- A btl's mappings ---- */

struct mcax_btl_mapping {
    struct pinnable pinnable;
    mcax_t *mcax;
    void *base;
    size_t size;
    struct mcax_btl_mapping *next; /* among those that wait to be unmapped */
};

mcax_btl_mapping_t *mcax_btl_adopt_mapping(mcax_btl_peer_t *peer, void *base, size_t size)
{
    if (mapping_check_share(SHARE_FOR_PEER_BLOCKS) != MCAX_OK)
        return NULL;
    mcax_btl_mapping_t *mapping = malloc(sizeof *mapping);
    if (!mapping) {
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record the mapping");
        return NULL;
    }
    *mapping = (mcax_btl_mapping_t){.mcax = peer_of_handle(peer)->mcax, .base = base, .size = size};
    pinnable_add(mapping->mcax, &mapping->pinnable, base, size);
    return mapping;
}

static void unmap_all(mcax_btl_mapping_t *mappings)
{
    mcax_btl_mapping_t *mapping, *next;
    LL_FOREACH_SAFE(mappings, mapping, next) {
        pinnable_remove(mapping->mcax, &mapping->pinnable);
        mcax_btl_unmap_file(mapping->base, mapping->size);
        free(mapping);
    }
}

static void run_unmapping(mcax_job_t *job)
{
    unmap_all(container_of(job, struct gpu_pins, unmap_job)->unmapping);
}

/* One job at a time, since unpinning can wait for the GPU, and must leave the other helper threads free. */
static void start_unmapping(struct gpu_pins *pins)
{
    if (pins->unmapping || !pins->to_unmap)
        return;
    mcax_t *mcax = pins->to_unmap->mcax;
    if (job_submit_for_gpu(mcax, &pins->unmap_job) != MCAX_OK) {
        mcax_log(mcax->instance, MCAX_LOG_WARNING, "a peer's freed block stays pinned for now: %s", mcax_last_error());
        return;
    }
    pins->unmapping = pins->to_unmap;
    pins->to_unmap = NULL;
}

static void finish_unmapping(mcax_job_t *job)
{
    struct gpu_pins *pins = container_of(job, struct gpu_pins, unmap_job);
    pins->unmapping = NULL;
    start_unmapping(pins);
}

void mcax_btl_unmap(mcax_btl_mapping_t *mapping)
{
    struct gpu_pins *pins = &mem_of(mapping->mcax)->pins;
    if (!mapping->pinnable.pinned_by) {
        unmap_all(mapping);
        return;
    }
    LL_PREPEND(pins->to_unmap, mapping);
    start_unmapping(pins);
}

/* ---- The context ---- */

void gpu_pins_init(mcax_t *mcax)
{
    pthread_mutex_init(&mem_of(mcax)->pins.tree_mutex, NULL);
    pthread_mutex_init(&mem_of(mcax)->pins.pin_mutex, NULL);
    mem_of(mcax)->pins.unmap_job = (mcax_job_t){.run = run_unmapping, .finish = finish_unmapping};
}

void gpu_pins_destroy(mcax_t *mcax)
{
    struct gpu_pins *pins = &mem_of(mcax)->pins;
    unmap_all(pins->to_unmap);
    pthread_mutex_destroy(&pins->tree_mutex);
    pthread_mutex_destroy(&pins->pin_mutex);
}
