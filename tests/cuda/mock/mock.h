/*
 * Internal declarations of the mock driver; control.h says what the mock is. One mutex protects all of its state. Each
 * Driver API function takes it with CALL, and holds it until it returns, except inside sleep_unlocked.
 */
#ifndef MOCK_H
#define MOCK_H

#pragma GCC visibility push(default)
#include "control.h"

#include <cuda.h>
#pragma GCC visibility pop

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <utlist.h>

#define EXPORT __attribute__((visibility("default")))

/* BLOCK is the granularity of device memory. HEADER_SIZE is the room for a struct header before each allocation. */
enum { BLOCK = 2 << 20, HEADER_SIZE = 64 << 10, MAX_DEVICES = 4, MAX_PEERS = 8 };

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

static inline bool overlaps(CUdeviceptr a, size_t a_size, CUdeviceptr b, size_t b_size)
{
    return a < b + b_size && b < a + a_size;
}

/* ---- driver.c ---- */

/* What a Driver API function requires of its caller, and how an injected fault affects it. */
enum call_flags {
    ANY_TIME = 0,
    NEEDS_INIT = 1,                 /* cuInit has succeeded in this process */
    NEEDS_CONTEXT = 2 | NEEDS_INIT, /* the thread also has a live current context that has not faulted */
    RELEASES = 4,                   /* the call does its work despite an injected fault; see release_result */
    WAITS = 8,                      /* it may wait for the whole device, so it blocks while anything is held */
    UNSAFE_IN_CAPTURE = 16,         /* a graph capture can forbid it, as it can any call that WAITS */
};

/*
 * Driver API functions begin with CALL. It takes the mutex until the function returns, and counts the call. It returns
 * an error from the function if the requirements in `call_flags` are not met, or if an injected fault is due.
 */
CUresult call_enter(const char *name, unsigned call_flags);
void call_leave(const CUresult *unused);
#define CALL(call_flags)                                                                      \
    __attribute__((cleanup(call_leave))) CUresult entered = call_enter(__func__, call_flags); \
    if (entered != CUDA_SUCCESS)                                                              \
    return entered
/* The functions of control.h begin with this, which only takes the mutex until the function returns. */
CUresult control_enter(void);
#define CONTROL_CALL __attribute__((cleanup(call_leave), unused)) CUresult entered = control_enter()
/* Returns CUDA_ERROR_<error> from the enclosing function unless the condition holds. */
#define REQUIRE(condition, error)      \
    do {                               \
        if (!(condition))              \
            return CUDA_ERROR_##error; \
    } while (0)
/* What a RELEASES call returns after doing its work: the error that was injected into it, or CUDA_SUCCESS. */
CUresult release_result(void);
/* Drops the mutex for a short sleep, so that other threads can finish what the caller waits for. */
void sleep_unlocked(void);
/* Set in the mock's own threads, which do not count as blocked when they sleep. */
extern _Thread_local bool is_driver_thread;
/* Reports a misuse of the API on stderr, counts it, and returns `error`. The message fails the running test case. */
CUresult report_violation(CUresult error, const char *what);
/* Allocates zeroed memory, and aborts if there is none. */
void *new_object(size_t size);
uint64_t env_number(const char *variable, uint64_t fallback);
int driver_version(void);
/* Is above 0, and is never reused for another thread. */
uint64_t thread_number(void);

/* ---- context.c ---- */

/* A context is never freed, so that the use of a destroyed one can be detected. */
struct CUctx_st {
    unsigned long long id; /* 0 while the context is inactive or destroyed; new at each activation */
    CUdevice device;
    unsigned retains;  /* references to a primary context */
    uint64_t objects;  /* live streams, events and modules */
    bool has_faulted;  /* queued work met an invalid address; later calls return CUDA_ERROR_ILLEGAL_ADDRESS */
    bool is_destroyed; /* by cuCtxDestroy; a real driver has then freed it */
    CUstream legacy;
    unsigned long long peer_ids[MAX_PEERS]; /* of the contexts whose memory this one has enabled access to */
    struct CUctx_st *next;
};

extern CUcontext contexts;
/* Reads CUDA_VISIBLE_DEVICES, and returns whether any device is visible. */
bool devices_init(void);
/* Translates this process's device ordinal into a physical number, which is the same in every process. */
int physical_device(CUdevice device);
int visible_devices(void);
CUcontext current_context(void);
/* Checks a context that the caller has passed. It is a violation to pass one that cuCtxDestroy has destroyed. */
CUresult context_check(CUcontext context);

/* ---- peer.c ---- */

enum { ON_HOST = -1 };

/* Takes physical numbers. */
bool has_peer_access(int one, int other);
/* Ends all peer access from and to a context that is being destroyed. */
void peers_forget(CUcontext context);
/* Returns the physical number of the GPU that stores the byte at `address`, or ON_HOST. */
int physical_device_at(CUdeviceptr address);
/* Returns whether a kernel of `context` may touch the byte at `address`. */
bool context_may_access(CUcontext context, CUdeviceptr address);

/* ---- traffic.c ---- */

/* Counts a copy that has run in a stream of `context`. It is a violation if an end is an import that has been freed. */
void count_copy(CUcontext context, CUdeviceptr from, CUdeviceptr to, uint64_t size);
/* Returns one of control.h's counters of bytes, or NULL if there is none of that name. */
const uint64_t *traffic_counter(const char *name);

/* ---- leaks.c ---- */

void leaks_note_allocation(void);
void leaks_note_free(void);

/* ---- memory.c ---- */

/*
 * In order, from cuMemAlloc, cuMemAllocAsync, cuMemAllocManaged, cuMemHostAlloc, cuMemHostRegister, cuIpcOpenMemHandle
 * and cuMemAddressReserve.
 */
enum kind { DEVICE, POOLED, MANAGED, PINNED, REGISTERED, IMPORTED, RESERVED };

/*
 * The contents of an IPC handle: the exporter's pid and descriptor, and the allocation's range in that file. `key` is a
 * random number that is also in the allocation's header. An importer compares the two to reject a stale handle.
 */
struct handle {
    uint64_t key, offset, size, address;
    int32_t pid, fd, physical;
    uint32_t pid_namespace; /* the inode number of the exporter's */
};

/* Precedes an allocation's bytes in the exporter's file, so the exporter and all importers share it. */
struct header {
    _Atomic uint64_t key;
    _Atomic uint32_t is_freed;
    _Atomic uint32_t recorded, completed; /* for an IPC event: how many records were queued, and have run */
    struct handle handle;                 /* for memory from cuMemCreate, whose descriptor tells only its offset */
};

struct allocation {
    CUdeviceptr address;
    size_t size;
    enum kind kind;
    CUcontext context; /* NULL for pool memory and reservations, which outlive any context */
    CUdevice device;
    unsigned long long id;
    char *bytes; /* the CPU's mapping of the contents */
    struct handle handle;
    unsigned opens;      /* reference count of an import */
    unsigned host_flags; /* as given to cuMemHostRegister */
    struct allocation *prev, *next;
};

extern struct allocation *allocations;
unsigned long long new_memory_id(void);
struct allocation *allocation_at(CUdeviceptr address);
/*
 * Adds a copy of `description`. If its address is 0, it gets the lowest free device address. Returns NULL if the range
 * overlaps another allocation, or if no address is free.
 */
struct allocation *allocation_add(struct allocation description);
void allocation_remove(struct allocation *allocation);
bool is_device_address(CUdeviceptr address);
/*
 * Returns a CPU pointer to the *size bytes at a host or device address. Within a reservation, it reduces *size to what
 * one mapping covers. Returns NULL if the address is unmapped, or if the range overruns its allocation.
 */
char *resolve_address(CUdeviceptr address, size_t *size);
/* How many ranges were unregistered only after their pages had been unmapped or discarded. */
extern uint64_t late_unpins;
void free_context_memory(CUcontext context);

/* ---- backing.c ---- */

/* Allocates `size` bytes, fills in *handle, and returns the CPU's mapping. Returns NULL when the device is full. */
char *backing_create(size_t size, struct handle *handle);
bool backing_is_ours(const struct handle *handle);
/*
 * Maps another process's allocation. Returns NULL if it has been freed, or if the exporter has exited or is in another
 * PID namespace.
 */
char *backing_open(const struct handle *handle);
/*
 * The first returns a new descriptor that keeps an allocation's storage and stands for it in any process, or -1. The
 * second maps the allocation of such a descriptor and fills in *handle, or returns NULL.
 */
int backing_descriptor(const struct handle *handle);
char *backing_open_descriptor(int fd, struct handle *handle);
void backing_close(char *bytes, size_t size);
bool backing_is_imported(const struct handle *handle);
void backing_free(char *bytes, const struct handle *handle);
/* Releases the freed ranges that no importer has open any more. Returns the total size of those that remain. */
uint64_t backing_reclaim(void);
uint64_t backing_free_bytes(void);
uint64_t device_capacity(void);

static inline struct header *header_of(char *bytes)
{
    return (struct header *)(bytes - HEADER_SIZE);
}

/* ---- vmm.c ---- */

struct mapping_facts {
    CUdeviceptr base;
    size_t size;
    unsigned long long id, chunk_id;
    CUdevice device; /* this field and the next say which GPU holds its memory */
    int physical;
    CUmemAllocationHandleType handle_types;
};

/* Does the work of resolve_address for an address within a reservation. */
char *vmm_resolve(CUdeviceptr address, size_t *size);
/* Describes the mapping that contains `address`. Returns false if there is none. */
bool vmm_describe(CUdeviceptr address, struct mapping_facts *facts);
/* Returns whether cuMemSetAccess has opened the mapping at `address` to the device. */
bool vmm_allows(CUdeviceptr address, CUdevice device);
/* Counts the physical allocations that this process has a handle for or a mapping of. */
uint64_t vmm_count(bool imports_only);

/* ---- stream.c ---- */

/* One contiguous copy. */
struct span {
    CUdeviceptr from, to;
    uint64_t size;
};

/* One item of work in a stream. */
struct command {
    enum { COPY, FILL, GATHER, AWAIT_STREAM, AWAIT_WORD, AWAIT_TIME, HOLD, HOST_FUNCTION } type;
    struct span *spans, single_span; /* for a FILL, `from` holds the pattern */
    size_t count;                    /* the number of spans; for a FILL, the bytes in the pattern */
    void *owned;                     /* freed with the command */
    CUstream other;                  /* AWAIT_STREAM waits until this stream has finished `value` commands */
    const _Atomic uint32_t *word;    /* AWAIT_WORD waits until this word reaches `value` */
    uint64_t value;                  /* AWAIT_TIME waits until now_ns() reaches it */
    _Atomic uint32_t is_done;        /* HOST_FUNCTION: set by its thread when the function has returned */
    struct command *prev, *next;
};

/* A stream is never freed, so that the use of a destroyed one can be detected. */
struct CUstream_st {
    CUcontext context;
    unsigned long long context_id;
    bool is_blocking, is_destroyed;
    int priority;
    unsigned long long id;
    uint64_t default_of; /* for a per-thread default stream, its thread's number; otherwise 0 */
    CUstreamCaptureStatus capture;
    CUstreamCaptureMode capture_mode;
    uint64_t capturing_thread;
    struct command *commands;
    struct command *captured;  /* those that were added during the capture, and never run */
    uint64_t queued, finished; /* commands since the stream was created */
    uint64_t polled;           /* the highest count that stream_poll has been asked about */
    struct CUstream_st *next;
};

extern CUstream streams;
CUstream stream_create(CUcontext context, bool is_blocking);
/* Checks that *stream exists, after replacing a default stream's handle by that stream of the current context. */
CUresult stream_find(CUstream *stream);
/* The same, and also checks that no capture forbids using the stream. */
CUresult stream_resolve(CUstream *stream);
/* CALL for functions that take a stream. CALL_ON is for those that use it, and CALL_ABOUT for those that describe it.
 */
#define CALL_WITH_STREAM(stream, lookup, call_flags) \
    CALL(NEEDS_INIT | (call_flags));                 \
    CUresult found = lookup(&(stream));              \
    if (found != CUDA_SUCCESS)                       \
    return found
#define CALL_ON(stream) CALL_WITH_STREAM(stream, stream_resolve, 0)
#define CALL_ABOUT(stream) CALL_WITH_STREAM(stream, stream_find, 0)
void command_free(struct command *command);
struct command *stream_add(CUstream stream, struct command command);
/* Runs the stream until its first `count` commands have finished. Drops the mutex while a command has to wait. */
CUresult stream_await(CUstream stream, uint64_t count);
/*
 * A non-blocking stream_await. The first poll for unfinished work always returns CUDA_ERROR_NOT_READY, and only a later
 * one runs the work. So a caller that assumes instant completion fails.
 */
CUresult stream_poll(CUstream stream, uint64_t count);
CUresult stream_add_host_function(CUstream stream, CUhostFn function, void *argument);
/* Runs all queued work of one context's streams, or of every stream if `context` is NULL. */
CUresult streams_await(CUcontext context);
/* If a kernel is spinning for a set time, drops the mutex until that is over, and then runs the work behind it. */
void streams_await_spinning(void);
/* Returns whether any queued command will read or write this range. */
bool streams_access(CUdeviceptr address, size_t size);
uint64_t now_ns(void);

/* ---- capture.c ---- */

bool stream_is_captured(CUstream stream);
/* Invalidates the stream's capture, if it still has one, and reports the forbidden call as a violation. */
CUresult capture_break(CUstream stream, CUresult error, const char *what);
/* These fail if a capture forbids using a stream, synchronising a context, or an unsafe call in this thread. */
CUresult capture_check_stream(CUstream stream);
CUresult capture_check_context(CUcontext context);
CUresult capture_check_unsafe_call(const char *name);
/* Ends the stream's capture, if it has one. */
void capture_end(CUstream stream);

/* ---- hold.c ---- */

/* Holds the stream, if the test has asked for that ahead of a copy of this many bytes. */
void hold_before_copy(CUstream stream, uint64_t bytes);
bool hold_has_ended(const struct command *command);
uint64_t hold_count(void);
/* Drops the mutex until nothing is held, and no kernel spins. */
void holds_await(void);
/* The current call can wait on real hardware. With CUDA_DOUBLE_NO_STALLS, aborts if mcax must not block here. */
void check_may_block(void);

/* ---- copy.c ---- */

/* Executes a COPY or FILL command. Returns false if it meets an unmapped address. */
bool copy_run(CUcontext context, const struct command *command);

/* ---- kernel.c ---- */

/* Returns one of control.h's counters of kernels, or NULL if there is none of that name. */
const uint64_t *kernel_counter(const char *name);
/* Executes a GATHER command. Returns false if the kernel faults. */
bool kernel_run(const struct command *command);
bool kernel_accesses(const struct command *command, CUdeviceptr address, size_t size);
/* The address by which a kernel must use this memory. It differs only under CUDA_DOUBLE_HOST_ALIAS. */
CUdeviceptr kernel_address_of(CUdeviceptr address);

#endif
