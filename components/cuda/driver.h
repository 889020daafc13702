/*
 * The CUDA Driver API as a table of function pointers. Each is loaded by its exact versioned symbol, such as
 * cuMemAlloc_v2, because the symbol without a suffix often has an older ABI.
 */
#ifndef CUDA_DRIVER_H
#define CUDA_DRIVER_H

#include "api.h"

#include <mcax/component.h>

/* cuMemcpyBatchAsync, which drivers before CUDA 12.8 lack. CUDA 13 dropped one of its arguments. */
struct batch_attributes {
    int source_access_order;
    struct {
        int type, id;
    } source_hint, destination_hint;
    unsigned flags;
};
enum { ACCESS_IN_STREAM_ORDER = 1 };
typedef CUresult batch_12_fn(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                             struct batch_attributes *attributes, size_t *firsts, size_t attribute_count,
                             size_t *failed, CUstream stream);
typedef CUresult batch_13_fn(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
                             struct batch_attributes *attributes, size_t *firsts, size_t attribute_count,
                             CUstream stream);

struct driver {
#define FIELD(name, suffix, ...) CUresult (*(name))(__VA_ARGS__);
    DRIVER_CALLS(FIELD)
#undef FIELD
    batch_12_fn *batch_12; /* at most one of the two is set */
    batch_13_fn *batch_13;
};

/*
 * Loads libcuda and fills the table, without initialising CUDA. The library is never unloaded, since the application
 * may be using it too.
 */
mcax_status_t driver_load(struct driver *driver);
/* Records that CUDA is initialised in this process. driver_load then fails in any child that is forked later. */
void driver_record_initialised(void);
/* Turns a CUresult into a status. For an error, the message is `what` followed by the driver's name for the error. */
mcax_status_t driver_check(const struct driver *driver, CUresult result, const char *what);

static inline CUresult driver_end_guard(CUresult result)
{
    mcax_unguard_stdio(-1);
    return result;
}

/*
 * For each call that creates, maps, exports or imports something. The driver may open device files in any of those,
 * and they must not get the numbers 0 to 2.
 */
#define MAY_OPEN_FILES(call) (mcax_guard_stdio(), driver_end_guard(call))

static inline CUdeviceptr device_pointer(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

#endif
