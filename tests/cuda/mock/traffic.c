/* Counts the bytes that copies have moved, by the route that they would take on real hardware. */
#include "mock.h"

enum route { WITHIN_GPU, BETWEEN_GPUS, THROUGH_HOST, WITH_PINNED, WITH_PAGEABLE, BY_DEVICE };

static struct {
    const char *name;
    uint64_t bytes;
} counters[BY_DEVICE + MAX_DEVICES] = {
    {"bytes_within_gpu", 0},  {"bytes_between_gpus", 0}, {"bytes_through_host", 0},
    {"bytes_pinned", 0},      {"bytes_pageable", 0},     {"bytes_by_device_0", 0},
    {"bytes_by_device_1", 0}, {"bytes_by_device_2", 0},  {"bytes_by_device_3", 0},
};

static enum route route_of(CUcontext context, CUdeviceptr from, CUdeviceptr to)
{
    if (!allocation_at(from) || !allocation_at(to))
        return WITH_PAGEABLE;
    int source = physical_device_at(from), target = physical_device_at(to);
    if (source == ON_HOST || target == ON_HOST)
        return WITH_PINNED;
    if (source == target)
        return WITHIN_GPU;
    return context_may_access(context, from) && context_may_access(context, to) ? BETWEEN_GPUS : THROUGH_HOST;
}

static bool is_freed_import(CUdeviceptr address)
{
    const struct allocation *memory = allocation_at(address);
    return memory && memory->kind == IMPORTED && header_of(memory->bytes)->is_freed;
}

void count_copy(CUcontext context, CUdeviceptr from, CUdeviceptr to, uint64_t size)
{
    if (is_freed_import(from) || is_freed_import(to))
        report_violation(CUDA_SUCCESS, "imported memory was read or written after its owner had freed it");
    counters[route_of(context, from, to)].bytes += size;
    counters[BY_DEVICE + context->device].bytes += size;
}

const uint64_t *traffic_counter(const char *name)
{
    for (size_t i = 0; i < sizeof counters / sizeof *counters; i++)
        if (strcmp(counters[i].name, name) == 0)
            return &counters[i].bytes;
    return NULL;
}
