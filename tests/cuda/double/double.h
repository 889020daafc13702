/* What the double's files share. One mutex covers all of it, from CALL to the function's end. */
#ifndef DOUBLE_H
#define DOUBLE_H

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

enum { BLOCK = 2 << 20, HEADER = 64 << 10, MAX_DEVICES = 4 };

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit * unit;
}

/* ---- driver.c ---- */

enum needs {
    ANY_TIME = 0,
    STARTED = 1,
    CONTEXT = 2 | STARTED,
    ENDS = 4, /* it ends something, and does so even when it is to fail */
};

CUresult enter(const char *name, unsigned needs);
void leave(const CUresult *unused);
#define CALL(needs)                                                            \
    __attribute__((cleanup(leave))) CUresult entered = enter(__func__, needs); \
    if (entered != CUDA_SUCCESS)                                               \
    return entered
#define REQUIRE(condition, error)      \
    do {                               \
        if (!(condition))              \
            return CUDA_ERROR_##error; \
    } while (0)
/* What a call that ENDS returns. */
CUresult ended(void);
/* Lets other threads in for a moment. */
void pause_unlocked(void);
/* Says so on stderr, counts it, and returns `error`. */
CUresult violation(CUresult error, const char *what);
/* Zeroed. The double has no use for surviving a lack of memory. */
void *new_object(size_t size);
uint64_t setting(const char *variable, uint64_t fallback);
int driver_version(void);

/* ---- context.c ---- */

/* Never freed, so that a stale one can be told. */
struct CUctx_st {
    unsigned long long id; /* 0 while it is not running */
    CUdevice device;
    unsigned retains;
    uint64_t objects;
    bool is_poisoned; /* by a kernel's fault */
    CUstream legacy;
    struct CUctx_st *next;
};

extern CUcontext contexts;
/* Returns whether there is a device. */
bool devices_start(void);
/* Ordinals differ from process to process; these numbers do not. */
int physical_device(CUdevice device);
bool can_reach(int physical, int other);
CUcontext current_context(void);

/* ---- memory.c ---- */

enum kind { DEVICE, POOLED, MANAGED, PINNED, REGISTERED, IMPORTED, RESERVED };

/* What an importer needs. `key` is also in the header, which lies before the bytes in the exporter's file. */
struct handle {
    uint64_t key, offset, size, address;
    int32_t pid, fd, physical;
};

struct header {
    _Atomic uint64_t key;
    _Atomic uint32_t is_freed, recorded, completed; /* the last two are an event's */
};

struct allocation {
    CUdeviceptr address;
    size_t size;
    enum kind kind;
    CUcontext context; /* NULL where it belongs to none */
    CUdevice device;
    unsigned long long id;
    char *bytes; /* where the CPU finds them */
    struct handle handle;
    unsigned opens;
    struct mapping *mappings; /* of a reservation */
    struct allocation *prev, *next;
};

extern struct allocation *allocations;
struct allocation *allocation_at(CUdeviceptr address);
/* Gives it the lowest free device address unless it has an address; NULL if that overlaps or there is none. */
struct allocation *allocation_add(struct allocation description);
void allocation_remove(struct allocation *allocation);
bool is_device_address(CUdeviceptr address);
/* Where the CPU finds these bytes, and in *size how many of them; NULL if nothing is there. */
char *resolve(CUdeviceptr address, size_t *size);
void memory_end_context(CUcontext context);

/* ---- backing.c: device memory is ranges of one file, and an importer locks the range that it maps ---- */

/* NULL when the device is full. */
char *backing_create(size_t size, struct handle *handle);
char *backing_open(const struct handle *handle);
void backing_close(char *bytes, size_t size);
bool backing_is_imported(const struct handle *handle);
void backing_free(char *bytes, const struct handle *handle);
uint64_t backing_held_bytes(void);
uint64_t backing_free_bytes(void);
uint64_t device_capacity(void);

static inline struct header *header_of(char *bytes)
{
    return (struct header *)(bytes - HEADER);
}

/* ---- vmm.c ---- */

char *vmm_resolve(const struct allocation *reservation, CUdeviceptr address, size_t *size);
/* The mapping there; false if there is none. */
bool vmm_range(const struct allocation *reservation, CUdeviceptr address, CUdeviceptr *base, size_t *size);

/* ---- stream.c ---- */

struct row {
    CUdeviceptr from, to;
    uint64_t size;
};

struct command {
    enum { COPY, FILL, AWAIT_STREAM, AWAIT_WORD, AWAIT_TIME, HOST_FUNCTION } type;
    struct row *rows, only_row; /* a fill's `from` is its pattern */
    size_t count;               /* of rows; for a fill, the pattern's width */
    void *owned;
    CUstream other;
    const _Atomic uint32_t *word;
    uint64_t value;
    _Atomic uint32_t is_done; /* a host function's */
    struct command *prev, *next;
};

/* Never freed. */
struct CUstream_st {
    CUcontext context;
    unsigned long long context_id;
    bool is_blocking, is_destroyed;
    struct command *commands;
    uint64_t queued, finished, polled;
    struct CUstream_st *next;
};

CUstream stream_create(CUcontext context, bool is_blocking);
/* Takes the special ones for the current context's. */
CUresult stream_find(CUstream *stream);
#define CALL_ON(stream)                      \
    CALL(STARTED);                           \
    CUresult found = stream_find(&(stream)); \
    if (found != CUDA_SUCCESS)               \
    return found
struct command *stream_add(CUstream stream, struct command command);
CUresult stream_await(CUstream stream, uint64_t count);
/* Says "not ready" the first time that it is asked about some work, and runs that only the second time. */
CUresult stream_poll(CUstream stream, uint64_t count);
CUresult stream_call(CUstream stream, CUhostFn function, void *argument);
/* Of one context, or with NULL of all. */
CUresult streams_await(CUcontext context);
bool streams_touch(CUdeviceptr address, size_t size);
uint64_t now_ns(void);

/* ---- copy.c ---- */

/* Returns false if it met an address with nothing behind it. */
bool copy_run(const struct command *command);

#endif
