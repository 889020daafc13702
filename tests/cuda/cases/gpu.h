/*
 * Helpers for the test cases about GPU memory, on top of the harness in framework/verify. The cases run on a real
 * driver or on the mock driver. Those that need the mock's counters or settings are skipped on a real one.
 */
#ifndef CASES_GPU_H
#define CASES_GPU_H

#include "verify/harness.h"

#include <cuda.h>
#include <mcax/accelerator.h>

/*
 * DRIVER looks a Driver API function up in libcuda.so.1. The macros of cuda.h expand `name` first, so the lookup finds
 * the versioned symbol. CU calls the function and expects CUDA_SUCCESS.
 */
#define DRIVER(name) ((__typeof__(name) *)driver_symbol(TEXT_OF(name)))
#define CU(name, ...) EXPECT_EQUAL(CUDA_SUCCESS, DRIVER(name)(__VA_ARGS__))

enum { TAG = 1 };
#define MEDIUM (100 * KIB + 1) /* above every eager limit, yet small enough to share a 2 MiB block */

void *driver_symbol(const char *name);
bool is_mock(void);
/* Skips the case on a real driver. The lead process must call it before anything else. */
void require_mock(void);
/* The functions of mock/control.h. */
uint64_t mock_count(const char *name);
void mock_fail(const char *name, uint64_t nth, CUresult error);
void mock_hold_stream(CUstream stream);
void mock_hold_copies(uint64_t least_bytes);
void mock_release(void);

/* Initialises CUDA, and makes the first device's primary context current in this thread. */
CUcontext use_primary_context(void);
/* The same for any device. */
CUcontext use_device(CUdevice device);

/*
 * Memory from cuMemAlloc, cuMemAllocManaged, cuMemAllocAsync, cuMemMap and cuMemHostAlloc. Allocating or copying it
 * needs a current context.
 */
extern const struct memory_kind device_memory, managed_memory, pooled_memory, vmm_memory, pinned_memory;

static inline CUdeviceptr address_of(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

/* Receives a region's key over the test channel and attaches. Unless `path` is NULL, the remote must use that path. */
mcax_remote_t *attach_expecting_path(struct side *side, const char *path);

/* A stream whose work is stalled until the case stores 1 in *word. */
struct stall {
    CUstream stream;
    _Atomic uint32_t *word;
};

/* Creates a stalled stream that, once released, overwrites `buffer` with the pattern of `seed`. */
struct stall stall_before_filling(struct side *side, struct buffer *buffer, uint64_t seed);

/* capture_log redirects this process's stderr. captured_log_contains restores it, and searches what was written. */
void capture_log(void);
bool captured_log_contains(const char *text);

#endif
