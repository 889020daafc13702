/*
 * Three ways to copy a list of spans: a loop of copies, cuMemcpyBatchAsync, and mcax's gather kernel. This file also
 * embeds and loads the PTX of the gather and spin kernels.
 */
#include "probe.h"

#include "../../../components/cuda/gather_abi.h"

#include <sys/param.h>

__asm__(".pushsection .rodata\n"
        "kernels_ptx: .incbin \"" SOURCE_DIR "/components/cuda/gather.ptx\"\n"
        ".incbin \"" SOURCE_DIR "/tests/cuda/probe/spin.ptx\"\n"
        ".byte 0\n"
        ".popsection");
extern const char kernels_ptx[];

enum { GATHER_BLOCKS = 128 }; /* the default of accelerator_cuda_kernel_blocks */

size_t batch_failed_index;

static CUfunction gather, spin;
static CUmemcpyAttributes in_stream_order = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};

struct spans new_spans(size_t capacity)
{
    struct span *zeros = new_pinned_memory((1 + capacity) * sizeof(struct span), 0);
    return (struct spans){
        .rows = zeros + 1, /* the zeros before them are the kernel's only base */
        .srcs = new_pageable_memory(capacity * sizeof(CUdeviceptr), 0),
        .dsts = new_pageable_memory(capacity * sizeof(CUdeviceptr), 0),
        .sizes = new_pageable_memory(capacity * sizeof(size_t), 0),
    };
}

void spans_add(struct spans *spans, CUdeviceptr dst, CUdeviceptr src, size_t size)
{
    size_t i = spans->count++;
    spans->rows[i] = (struct span){src, dst, size};
    spans->srcs[i] = src;
    spans->dsts[i] = dst;
    spans->sizes[i] = size;
}

void spans_clear(struct spans *spans)
{
    spans->count = 0;
}

CUresult copy_by_loop(const struct spans *spans, CUstream on)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < spans->count && result == CUDA_SUCCESS; i++)
        result = cu.MemcpyAsync(spans->dsts[i], spans->srcs[i], spans->sizes[i], on);
    return result;
}

CUresult copy_by_batch_v1(const struct spans *spans, CUstream on)
{
    if (!cu.MemcpyBatchAsync_v1)
        return CUDA_ERROR_NOT_FOUND;
    return cu.MemcpyBatchAsync_v1(spans->dsts, spans->srcs, spans->sizes, spans->count, &in_stream_order, &(size_t){0},
                                  1, &batch_failed_index, on);
}

CUresult copy_by_batch_v2(const struct spans *spans, CUstream on)
{
    if (!cu.MemcpyBatchAsync_v2)
        return CUDA_ERROR_NOT_FOUND;
    return cu.MemcpyBatchAsync_v2(spans->dsts, spans->srcs, spans->sizes, spans->count, &in_stream_order, &(size_t){0},
                                  1, on);
}

CUresult copy_by_kernel(const struct spans *spans, CUstream on)
{
    struct gather_launch launch = {address(spans->rows), address(spans->rows - 1), (uint32_t)spans->count,
                                   .base_count = 1};
    size_t blocks = MIN(howmany(spans->count, GATHER_THREADS / GATHER_WARP), GATHER_BLOCKS);
    return cu.LaunchKernel(gather, (unsigned)blocks, 1, 1, GATHER_THREADS, 1, 1, 0, on, (void *[]){&launch}, NULL);
}

CUresult load_kernels(void)
{
    CUmodule module;
    CUresult result = cu.ModuleLoadData(&module, kernels_ptx);
    if (result != CUDA_SUCCESS)
        return result;
    MUST(cu.ModuleGetFunction(&gather, module, "gather"));
    return cu.ModuleGetFunction(&spin, module, "spin");
}

CUresult launch_spin(uint64_t microseconds, CUstream on)
{
    uint64_t nanoseconds = microseconds * 1000;
    return cu.LaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, on, (void *[]){&nanoseconds}, NULL);
}
