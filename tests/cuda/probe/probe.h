/* What the questions share. Each question has its processes to itself, so it frees only what its answer needs freed. */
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

struct question {
    const char *name;
    void (*ask)(void);
    const void *variant; /* for questions that share a function */
};

extern const struct question *question; /* the one being asked */

/* Each ends with an empty row. */
extern const struct question machine_questions[], context_questions[], pointer_questions[], ipc_questions[],
    lifetime_questions[], container_questions[], host_questions[], ordering_questions[], batch_questions[],
    timing_questions[];

/* Prints "question.topic.name<TAB>answer". The topic lasts until the next one. */
__attribute__((format(printf, 2, 3))) void answer(const char *name, const char *format, ...);
__attribute__((format(printf, 1, 2))) void topic(const char *format, ...);
void no_topic(void);
CUresult answer_result(const char *name, CUresult result);
void answer_whether(const char *name, bool yes);

/* For steps that only set a question up: their failure ends the process, and is printed as the answer. */
__attribute__((format(printf, 1, 2), noreturn)) void give_up(const char *format, ...);
void must(CUresult result, const char *call);
void must_hold(bool holds, const char *condition);
#define MUST(call) must(call, #call)
#define MUST_HOLD(condition) must_hold(condition, #condition)

double now_us(void);

/* gpu.c: the first device's primary context, and one non-blocking stream in it */

extern CUdevice device;
extern CUcontext context;
extern CUstream stream;

void gpu_start(void);
void finish(void);
CUstream new_stream(void);
CUevent new_event(unsigned flags);
CUdeviceptr new_device_memory(size_t size, int byte);
void *new_pinned_memory(size_t size, int byte);
void *new_pageable_memory(size_t size, int byte);
void fill(CUdeviceptr pointer, size_t size, int byte);
CUresult copy_now(CUdeviceptr to, CUdeviceptr from, size_t size);
CUresult try_open(CUdeviceptr *pointer, CUipcMemHandle handle);
CUdeviceptr open_handle(CUipcMemHandle handle);

/* The byte at a pointer, or -1; and the same as "old", "new" and so on, or the copy's error. */
int byte_at(CUdeviceptr pointer);
const char *text_at(CUdeviceptr pointer);

/* Holds a stream up for STALL_US. answer_waited says whether the stall ended during the call, then sees it out. */
enum { STALL_US = 100000 };
void stall(CUstream held);
void stall_in_kernel(CUstream held);
bool stall_over(void);
void answer_waited(const char *name, CUresult result);

static inline CUdeviceptr address(const void *pointer)
{
    return (CUdeviceptr)(uintptr_t)pointer;
}

/* peer.c: other processes, which run the question's functions on request */

struct note {
    CUdeviceptr pointer;
    size_t size;
    int value;
    CUresult result;
    CUipcMemHandle handle;
    CUipcEventHandle event;
};

struct peer {
    pid_t pid;
    int socket;
};

typedef void errand_t(struct note *note);

/* Both must come before this process's cuInit. start_with_peer also starts the GPU in the two processes. */
struct peer peer_fork(void);
struct peer start_with_peer(void);
void peer_begin(struct peer peer, errand_t *errand, struct note note);
struct note peer_end(struct peer peer);
struct note peer_run(struct peer peer, errand_t *errand, struct note note);
void peer_kill(struct peer peer);
errand_t errand_start, errand_export, errand_free, errand_read;

/* The peer allocates, fills and exports. */
struct note peer_export(struct peer peer, size_t size, int byte);

/* spans.c: three ways to copy a list of spans, and the kernels */

struct span {
    CUdeviceptr src, dst;
    uint64_t size;
};

/* One list in two layouts: pinned rows for the kernel, and columns for cuMemcpyBatchAsync. */
struct spans {
    size_t count, largest;
    struct span *rows;
    CUdeviceptr *srcs, *dsts;
    size_t *sizes;
};

struct spans new_spans(size_t capacity);
void spans_add(struct spans *spans, CUdeviceptr dst, CUdeviceptr src, size_t size);
void spans_clear(struct spans *spans);

typedef CUresult mover_t(const struct spans *spans, CUstream on);
mover_t move_by_loop, move_by_batch_v1, move_by_batch_v2, move_by_kernel;
extern size_t batch_failed_index; /* as the last move_by_batch_v1 left it */

CUresult load_kernels(void);
CUresult launch_spin(uint64_t microseconds, CUstream on);

#endif
