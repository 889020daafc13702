/*
 * Declarations that the files of the probe share; main.c says what the probe is. Each question runs in fresh processes,
 * so it frees a resource only where the freeing is part of the experiment.
 */
#ifndef PROBE_H
#define PROBE_H

#include "driver.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define BLOCK (2 * MIB) /* the driver's unit of device memory */

/* Distinct bytes to fill memory with. */
enum { BLANK = 0x00, OLD = 0x11, NEW = 0x22, OTHER = 0x33 };

/* main.c: questions and answers */

/* One experiment on the driver. It prints any number of answers. */
struct question {
    const char *name;
    void (*ask)(void);
    const void *variant; /* a parameter, for questions that share an `ask` function */
};

extern const struct question *question; /* the question that is running */

/* One table for each ask_*.c file. Each ends with a zeroed entry. */
extern const struct question machine_questions[], context_questions[], pointer_questions[], ipc_questions[],
    lifetime_questions[], container_questions[], host_questions[], ordering_questions[], batch_questions[],
    capture_questions[], peer_questions[], vmm_questions[], timing_questions[];

/*
 * Prints the line "question.topic.name<TAB>answer". The topic is optional, and stays until it is set again or cleared.
 */
__attribute__((format(printf, 2, 3))) void answer(const char *name, const char *format, ...);
__attribute__((format(printf, 1, 2))) void set_topic(const char *format, ...);
void clear_topic(void);
CUresult answer_result(const char *name, CUresult result);
void answer_whether(const char *name, bool yes);

/* For the steps that set an experiment up. A failure is printed as the answer "gave_up", and ends the process. */
__attribute__((format(printf, 1, 2), noreturn)) void give_up(const char *format, ...);
void require_success(CUresult result, const char *call);
void require_true(bool holds, const char *condition);
#define MUST(call) require_success(call, #call)
#define MUST_BE_TRUE(condition) require_true(condition, #condition)

double now_us(void);

/* gpu.c: the first device's primary context, and one non-blocking stream in it */

extern CUdevice device;
extern CUcontext context;
extern CUstream stream;

void gpu_start(void);
/* Moves the three variables above to another device. */
void gpu_start_on(int ordinal);
void sync_stream(void);
CUstream new_stream(void);
CUevent new_event(unsigned flags);
CUdeviceptr new_device_memory(size_t size, int byte);
void *new_pinned_memory(size_t size, int byte);
void *new_pageable_memory(size_t size, int byte);
/* cuMemCreate and cuMemSetAccess for `device`. */
CUresult create_chunk(CUmemGenericAllocationHandle *chunk, size_t size, CUmemAllocationHandleType handle_types);
CUresult allow_access(CUdeviceptr pointer, size_t size);
void fill(CUdeviceptr pointer, size_t size, int byte);
CUresult copy_and_wait(CUdeviceptr to, CUdeviceptr from, size_t size);
CUresult try_open(CUdeviceptr *pointer, CUipcMemHandle handle);
CUdeviceptr open_handle(CUipcMemHandle handle);

/*
 * byte_at returns the byte at a device or host pointer, or -1 if it cannot be read. byte_name_at returns the name of
 * that fill byte ("old", "new" and so on), or the reason why it cannot be read.
 */
int byte_at(CUdeviceptr pointer);
const char *byte_name_at(CUdeviceptr pointer);

/*
 * To find out whether a call waits for pending work, stall a stream and pass the result of the call to answer_waited.
 * stall occupies the stream for STALL_US with a host function, and stall_in_kernel with a kernel. answer_waited prints
 * "waits" if the stall is already over and "returns early" if not, and then synchronises the context.
 */
enum { STALL_US = 100000 };
void stall(CUstream stalled);
void stall_in_kernel(CUstream stalled);
bool is_stall_over(void);
void answer_waited(const char *name, CUresult result);

static inline CUdeviceptr address(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

/* peer.c: forked peer processes, which run functions on request (remote procedure calls) */

/* The arguments and results of a call. The struct is copied to the peer, and back when the function returns. */
struct rpc_args {
    CUdeviceptr pointer;
    size_t size;
    int value;
    double us;
    CUresult result;
    CUipcMemHandle handle;
    CUipcEventHandle event;
};

struct peer {
    pid_t pid;
    int socket;
};

typedef void rpc_fn(struct rpc_args *args);

/*
 * Call these two before this process calls cuInit, or the child cannot use CUDA. start_with_peer forks a peer, and then
 * runs gpu_start in both processes.
 */
struct peer peer_fork(void);
struct peer start_with_peer(void);
/* peer_call runs a function in the peer and returns its results. It is peer_call_async followed by peer_wait. */
void peer_call_async(struct peer peer, rpc_fn *function, struct rpc_args args);
struct rpc_args peer_wait(struct peer peer);
struct rpc_args peer_call(struct peer peer, rpc_fn *function, struct rpc_args args);
void peer_kill(struct peer peer);
rpc_fn rpc_start_gpu, rpc_export, rpc_free, rpc_read;

/*
 * Makes the peer allocate device memory, fill it with `byte` and export it. Returns the peer's pointer and the handle.
 */
struct rpc_args peer_export(struct peer peer, size_t size, int byte);

/* spans.c: three ways to copy a list of spans, and the kernels */

struct span {
    CUdeviceptr src, dst;
    uint64_t size;
};

/*
 * A list of spans, kept in two layouts: `rows` in pinned memory for the gather kernel, and three arrays for
 * cuMemcpyBatchAsync.
 */
struct spans {
    size_t count;
    struct span *rows;
    CUdeviceptr *srcs, *dsts;
    size_t *sizes;
};

struct spans new_spans(size_t capacity);
void spans_add(struct spans *spans, CUdeviceptr dst, CUdeviceptr src, size_t size);
void spans_clear(struct spans *spans);

typedef CUresult copy_method_fn(const struct spans *spans, CUstream on);
copy_method_fn copy_by_loop, copy_by_batch_v1, copy_by_batch_v2, copy_by_kernel;
extern size_t batch_failed_index; /* the failIdx output of the latest copy_by_batch_v1 */

CUresult load_kernels(void);
CUresult launch_spin(uint64_t microseconds, CUstream on);

#endif
