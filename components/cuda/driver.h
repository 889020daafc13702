/* The Driver API as a table of exactly versioned symbols: the plain names are often older ABIs. */
#ifndef CUDA_DRIVER_H
#define CUDA_DRIVER_H

#include "api.h"

#include <mcax/component.h>

/* cuMemcpyBatchAsync, which older drivers lack. CUDA 13 dropped an argument. */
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

/* Does not start it. The library stays for good, since the application may share it. */
mcax_status_t driver_load(struct driver *driver);
/* From now on, driver_load declines in a forked child. */
void driver_note_running(void);
/* MCAX_OK, or a failure that names `what` and the driver's error. */
mcax_status_t driver_check(const struct driver *driver, CUresult result, const char *what);

static inline CUdeviceptr device_pointer(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

#endif
