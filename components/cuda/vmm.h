/* The accelerator's operations on VMM memory, which is memory from cuMemCreate and cuMemMap. */
#ifndef CUDA_VMM_H
#define CUDA_VMM_H

#include <mcax/accelerator.h>

mcax_status_t cuda_find_mapping(void *module, mcax_gpu_queue_t *queue, const void *pointer, mcax_gpu_memory_t *mapping);
mcax_status_t cuda_identify_mapping(void *module, const void *base, uint64_t *id);
mcax_status_t cuda_export_mapping(void *module, mcax_gpu_queue_t *queue, const void *base, mcax_gpu_export_t *exported);
mcax_status_t cuda_map_export(void *module, mcax_gpu_queue_t *queue, char **base, size_t size, size_t offset,
                              const mcax_gpu_export_t *exported);
mcax_status_t cuda_allow_access(void *module, mcax_gpu_queue_t *queue, char *base, size_t size);
void cuda_unmap(void *module, mcax_gpu_queue_t *queue, char *base, size_t size, size_t mapped);

/* Gives MCAX_INVALID, for an address at which nothing is mapped. */
mcax_status_t vmm_fail_unmapped(const void *pointer);

#endif
