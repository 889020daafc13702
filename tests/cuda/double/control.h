/*
 * A stand-in for libcuda.so.1 that works across processes and is stricter than any GPU; docs/gpu.md lists what it
 * models and the variables that set it up. Tests find these two with dlsym.
 */
#ifndef DOUBLE_CONTROL_H
#define DOUBLE_CONTROL_H

#include <stdint.h>

/*
 * How often this process has called a symbol, such as "cuIpcOpenMemHandle_v2"; or one of:
 *   calls        of all symbols
 *   faults       that cuDoubleFail has caused
 *   violations   such as closing memory that a queued copy needs
 *   objects      streams, events, modules, pinned ranges, imports and retained primaries that exist now
 *   imports      allocations of other processes that are open now
 *   held_bytes   of allocations that are freed, but that another process still has open
 */
typedef uint64_t double_count_fn(const char *name);
double_count_fn cuDoubleCount;

/* The `nth` call from now of that symbol, or with NULL of any, gives `error`; 0 calls it off. One that ends something
 * still does. */
typedef void double_fail_fn(const char *name, uint64_t nth, int error);
double_fail_fn cuDoubleFail;

#endif
