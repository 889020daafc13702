/* What the cases about GPU memory share. They run on any driver; those that need the double's counters skip on others.
 */
#ifndef CASES_GPU_H
#define CASES_GPU_H

#include "verify/harness.h"

#include <cuda.h>
#include <mcax/accelerator.h>

/* cuda.h has turned `name` into its versioned symbol before that becomes text. */
#define DRIVER(name) ((__typeof__(name) *)driver_symbol(TEXT_OF(name)))
#define CU(name, ...) EXPECT_EQUAL(CUDA_SUCCESS, DRIVER(name)(__VA_ARGS__))

enum { TAG = 1 };
#define MEDIUM (100 * KIB + 1) /* past every eager limit, and small enough to share a block */

void *driver_symbol(const char *name);
bool is_double(void);
/* In the lead, before it does anything else. */
void need_double(void);
uint64_t double_count(const char *name);
void double_fail(const char *name, uint64_t nth, CUresult error);

/* Makes the first device's primary context this thread's current one. */
CUcontext enter_primary(void);

/* They need a current context. */
extern const struct memory_kind plain_memory, managed_memory, pooled_memory, mapped_memory, pinned_memory;
struct buffer *buffer_of(const struct side *side, const struct memory_kind *kind, size_t size, uint64_t seed);

static inline CUdeviceptr address_of(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

/* Hears a key, and attaches by that path. */
mcax_remote_t *attach_by(struct side *side, const char *path);

/* Takes this process's stderr until the second, which says whether it held `text`. */
void capture_log(void);
bool log_held(const char *text);

#endif
