/*
 * The mock driver's interface for tests: counters and fault injection. Tests look these functions up with dlsym.
 *
 * The mock driver is a libcuda.so.1 that needs no GPU, shares memory between processes, and is stricter than a real
 * driver. These environment variables configure it. In their names, DOUBLE means "test double", that is, this mock.
 *   CUDA_DOUBLE_VERSION    the driver version that it reports and imitates; by default 13000
 *   CUDA_DOUBLE_MEMORY     the bytes of device memory that one process may allocate; by default 16 GiB
 *   CUDA_DOUBLE_STRICT=1   cuMemFree fails while another process imports the memory or a queued copy uses it
 *   CUDA_DOUBLE_STUB=1     every call fails, as in the toolkit's stub library
 * It also obeys CUDA_VISIBLE_DEVICES and CUDA_DISABLE_PTX_JIT.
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
 *   objects                live streams, events, modules, pinned ranges, imports and references to primary contexts
 *   imports                allocations of other processes that this process has open
 *   freed_imported_bytes   bytes that this process has freed, but that another process still has open
 */
typedef uint64_t mock_count_fn(const char *name);
mock_count_fn cuMockCount;

/*
 * Makes the `nth` next call of the symbol `name` return `error`. A NULL name counts calls of any symbol, and an `nth`
 * of 0 cancels the injection. A call that releases a resource still releases it, and then returns the error.
 */
typedef void mock_fail_fn(const char *name, uint64_t nth, int error);
mock_fail_fn cuMockFail;

/* Returns the CPU's mapping of a device address, or NULL, for a mock of what the kernel does for an RDMA adapter. */
typedef void *mock_pages_fn(uint64_t address);
mock_pages_fn cuMockPages;

#endif
