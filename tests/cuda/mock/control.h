/*
 * The mock driver's interface for tests: counters, fault injection and holds. Tests look them up with dlsym.
 *
 * The mock driver is a libcuda.so.1 that needs no GPU, shares memory between processes, and is stricter than a real
 * driver. These environment variables configure it. In their names, DOUBLE means "test double", that is, this mock.
 *   CUDA_DOUBLE_VERSION    the driver version that it reports and imitates; by default 13000
 *   CUDA_DOUBLE_MEMORY     the bytes of device memory that one process may allocate; by default 80 GiB
 *   CUDA_DOUBLE_PEERS      the pairs of GPUs in which the first can access the second; by default "01,10,23,32"
 *   CUDA_DOUBLE_STRICT=1   cuMemFree fails while another process imports the memory or a queued copy uses it
 *   CUDA_DOUBLE_LEAKS=1    each cuMemAlloc holds a descriptor, and a process that exits without freeing it fails
 *   CUDA_DOUBLE_NO_STALLS=1  a call that can wait aborts the process unless mcax_thread_may_block allows it
 *   CUDA_DOUBLE_STUB=1     every call fails, as in the toolkit's stub library
 *   CUDA_DOUBLE_IMEX=0     the process has no IMEX channel, and so can neither make nor import fabric handles
 *   CUDA_DOUBLE_RESERVATION_IDS=1   all the mappings of a reservation have its buffer id, and not each its own
 *   CUDA_DOUBLE_BLOCK_IDS=0         the attribute MEMORY_BLOCK_ID is refused
 *   CUDA_DOUBLE_UNMAPPED=1 or 2     an unmapped address in a reservation has the type DEVICE, or is refused
 *   CUDA_DOUBLE_INTERPRET=1         every launch of the gather kernel is interpreted, and not only the small ones
 *   CUDA_DOUBLE_PTX_EDIT=old|new    replaces the first "old" in the text of each module that is loaded
 *   CUDA_DOUBLE_HOST_ALIAS=1        a kernel can use registered host memory only by its device pointer, which differs
 * With CUDA_DOUBLE_NO_DESCRIPTORS=1, devices say that they cannot export memory as a descriptor.
 * With CUDA_DOUBLE_POOLED=1, cuMemAlloc gives pool memory, so that any test can run on memory that cannot be exported.
 * It also obeys CUDA_DISABLE_PTX_JIT and CUDA_VISIBLE_DEVICES. There are four GPUs, and by default 0 and 1 are visible.
 *
 * Device memory takes no RAM until it is touched. In an allocation of 1 GiB or more, a copy skips what is untouched at
 * both ends, so a test can afford to copy tens of gigabytes.
 */
#ifndef MOCK_CONTROL_H
#define MOCK_CONTROL_H

#include <stdint.h>

/*
 * Returns how often this process has called the symbol `name`, such as "cuIpcOpenMemHandle_v2", or one of the counters
 * below. Aborts on an unknown name.
 *   calls                  calls of all symbols
 *   faults                 errors that cuMockFail has injected
 *   violations             misuses of the API, such as closing memory that a queued copy needs
 *   objects                live streams, events, modules, pinned ranges, imports, reservations, handles of
 *                          cuMemCreate and references to primary contexts
 *   imports                allocations and handles of other processes that this process has open or mapped
 *   freed_imported_bytes   bytes that this process has freed, but that another process still has open
 *   late_unpins            ranges that were unregistered only after they had been unmapped or punched out
 *   held                   streams and copies that have been held since the latest cuMockRelease
 *   blocked                threads that are now waiting inside a call
 *   interpreted            launches of the gather kernel that the PTX interpreter has run
 * These describe the latest launch of the gather kernel that has run:
 *   kernel_entries         the rows and bases in its tables
 *   kernel_blocks          the size of its grid
 *   kernel_longest_piece   the most bytes that one warp had to copy at a stretch
 * These count the bytes of the copies that have run in this process:
 *   bytes_within_gpu       both ends were on one GPU
 *   bytes_between_gpus     they were on two GPUs, and the stream's context could address both
 *   bytes_through_host     they were on two GPUs and it could not, so a real driver would stage through the host
 *   bytes_pinned           one end was pinned host memory
 *   bytes_pageable         one end was other host memory
 *   bytes_by_device_N      the stream's context was on the device with ordinal N, whatever the ends
 */
typedef uint64_t mock_count_fn(const char *name);
mock_count_fn cuMockCount;

/*
 * Makes the `nth` next call of the symbol `name` return `error`. A NULL name counts calls of any symbol, and an `nth`
 * of 0 cancels the injection. A call that releases a resource still releases it, and then returns the error.
 */
typedef void mock_fail_fn(const char *name, uint64_t nth, int error);
mock_fail_fn cuMockFail;

/*
 * cuMockHoldStream queues work that does not end, like an application's long kernel. cuMockHoldCopies does so ahead of
 * each asynchronous copy or batch of at least `least_bytes` that is queued from now on; 0 stops that. cuMockRelease
 * ends every hold, and holds no more copies.
 *
 * Work that is queued behind a hold, or that waits for such work, does not run. While anything in the process is held,
 * the calls that may wait for the whole device on real hardware block: opening and closing IPC handles; allocating,
 * freeing, registering and unregistering memory, except in pools; loading and unloading modules; changing peer access;
 * mapping, unmapping and cuMemSetAccess; and asynchronous copies with pageable memory. The synchronous copies wait only
 * for the legacy stream, so that a test can still fill and check its buffers.
 */
typedef void mock_hold_stream_fn(void *stream);
typedef void mock_hold_copies_fn(uint64_t least_bytes);
typedef void mock_release_fn(void);
mock_hold_stream_fn cuMockHoldStream;
mock_hold_copies_fn cuMockHoldCopies;
mock_release_fn cuMockRelease;

/* Returns the CPU's mapping of a device address, or NULL, for a mock of what the kernel does for an RDMA adapter. */
typedef void *mock_pages_fn(uint64_t address);
mock_pages_fn cuMockPages;

#endif
