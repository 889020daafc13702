/* Streams. Work lands as late as it may: only when someone waits for it, or asks about it twice. */
#include "double.h"

#include <pthread.h>
#include <time.h>

static CUstream streams;

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

CUstream stream_create(CUcontext context, bool is_blocking)
{
    CUstream stream = new_object(sizeof *stream);
    *stream = (struct CUstream_st){.context = context, .context_id = context->id, .is_blocking = is_blocking};
    LL_PREPEND(streams, stream);
    return stream;
}

CUresult stream_find(CUstream *stream)
{
    if (!*stream || *stream == CU_STREAM_LEGACY || *stream == CU_STREAM_PER_THREAD) {
        REQUIRE(current_context() && current_context()->id != 0, INVALID_CONTEXT);
        *stream = current_context()->legacy;
    }
    if ((*stream)->is_destroyed || (*stream)->context_id != (*stream)->context->id)
        return violation(CUDA_ERROR_INVALID_HANDLE, "a stream was used after its end");
    REQUIRE(!(*stream)->context->is_poisoned, ILLEGAL_ADDRESS);
    return CUDA_SUCCESS;
}

static struct command *append(CUstream stream, struct command description)
{
    struct command *command = memcpy(new_object(sizeof description), &description, sizeof description);
    if (!command->rows)
        command->rows = &command->only_row;
    DL_APPEND(stream->commands, command);
    stream->queued++;
    return command;
}

/* The legacy stream and the blocking ones wait for each other. */
struct command *stream_add(CUstream stream, struct command command)
{
    CUstream legacy = stream->context->legacy;
    for (CUstream other = streams; other; other = other->next)
        if (other->commands && other->context == stream->context &&
            (stream == legacy ? other->is_blocking : stream->is_blocking && other == legacy))
            append(stream, (struct command){AWAIT_STREAM, .other = other, .value = other->queued});
    return append(stream, command);
}

static bool run_until(CUstream stream, uint64_t count);

/* Returns false while it has to wait. */
static bool run(CUstream stream, struct command *command)
{
    switch (command->type) {
    case AWAIT_STREAM:
        return run_until(command->other, command->value);
    case AWAIT_WORD:
        return (int32_t)(*command->word - (uint32_t)command->value) >= 0;
    case AWAIT_TIME:
        return now_ns() >= command->value;
    case HOST_FUNCTION:
        return command->is_done;
    default:
        if (!stream->context->is_poisoned && !copy_run(command))
            stream->context->is_poisoned = true;
        return true;
    }
}

static bool run_until(CUstream stream, uint64_t count)
{
    while (stream->finished < count && stream->commands && run(stream, stream->commands)) {
        struct command *command = stream->commands;
        DL_DELETE(stream->commands, command);
        stream->finished++;
        free(command->owned);
        free(command);
    }
    return stream->finished >= count;
}

CUresult stream_await(CUstream stream, uint64_t count)
{
    while (!run_until(stream, count))
        pause_unlocked();
    return stream->context->is_poisoned ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult stream_poll(CUstream stream, uint64_t count)
{
    bool is_first_time = stream->finished < count && stream->polled < count;
    if (is_first_time)
        stream->polled = count;
    return !is_first_time && run_until(stream, count) ? stream_await(stream, count) : CUDA_ERROR_NOT_READY;
}

CUresult streams_await(CUcontext context)
{
    CUresult result = CUDA_SUCCESS;
    for (CUstream stream = streams; stream; stream = stream->next)
        if ((!context || stream->context == context) && stream_await(stream, stream->queued) != CUDA_SUCCESS)
            result = CUDA_ERROR_ILLEGAL_ADDRESS;
    return result;
}

static bool overlaps(CUdeviceptr a, size_t a_size, CUdeviceptr b, size_t b_size)
{
    return a < b + b_size && b < a + a_size;
}

static bool touches(const struct command *command, CUdeviceptr address, size_t size)
{
    if (command->type == FILL)
        return overlaps(command->rows->to, command->rows->size, address, size);
    for (size_t i = 0; command->type == COPY && i < command->count; i++) {
        const struct row *row = &command->rows[i];
        if (overlaps(row->from, row->size, address, size) || overlaps(row->to, row->size, address, size) ||
            overlaps((uintptr_t)row, sizeof *row, address, size))
            return true;
    }
    return false;
}

bool streams_touch(CUdeviceptr address, size_t size)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        for (const struct command *command = stream->commands; command; command = command->next)
            if (touches(command, address, size))
                return true;
    return false;
}

/* ---- Host functions, each on a thread of its own, since nobody may ever ask about one ---- */

struct host_call {
    CUstream stream;
    uint64_t after;
    struct command *command;
    CUhostFn function;
    void *argument;
};

static CUresult await_turn(const struct host_call *call)
{
    CALL(ANY_TIME | ENDS);
    return stream_await(call->stream, call->after);
}

static void *call_on_host(void *argument)
{
    const struct host_call *call = argument;
    await_turn(call);
    call->function(call->argument);
    call->command->is_done = true;
    return NULL;
}

CUresult stream_call(CUstream stream, CUhostFn function, void *argument)
{
    struct host_call *call = new_object(sizeof *call);
    struct command *command = stream_add(stream, (struct command){HOST_FUNCTION, .owned = call});
    *call = (struct host_call){stream, stream->queued - 1, command, function, argument};
    pthread_t thread;
    if (pthread_create(&thread, NULL, call_on_host, call) != 0)
        abort();
    pthread_detach(thread);
    return CUDA_SUCCESS;
}

/* ---- The calls ---- */

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    CALL(CONTEXT);
    *stream = stream_create(current_context(), !(flags & CU_STREAM_NON_BLOCKING));
    current_context()->objects++;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
    CALL(STARTED | ENDS);
    REQUIRE(stream > CU_STREAM_PER_THREAD, INVALID_HANDLE);
    if (stream->is_destroyed || stream->context_id != stream->context->id)
        return violation(CUDA_ERROR_INVALID_HANDLE, "a stream was destroyed after its end");
    stream->is_destroyed = true;
    stream->context->objects--;
    return ended();
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
    CALL_ON(stream);
    *context = stream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    CALL_ON(stream);
    return stream_poll(stream, stream->queued);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    CALL_ON(stream);
    return stream_await(stream, stream->queued);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    CALL_ON(stream);
    return stream_call(stream, function, argument);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    CALL_ON(stream);
    REQUIRE(allocation_at(address) && flags == CU_STREAM_WAIT_VALUE_GEQ, INVALID_VALUE);
    stream_add(stream, (struct command){AWAIT_WORD, .word = (void *)resolve(address, &(size_t){4}), .value = value});
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    static _Thread_local CUstreamCaptureMode current;
    CALL(STARTED | ENDS);
    CUstreamCaptureMode previous = current;
    current = *mode;
    *mode = previous;
    return ended();
}
