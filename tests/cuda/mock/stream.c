/*
 * The mock driver's streams. Queued work runs as late as CUDA allows: only when a thread waits for it, or polls it a
 * second time. A caller that omits a synchronisation therefore sees stale bytes.
 */
#include "mock.h"

#include <pthread.h>
#include <sys/param.h>
#include <time.h>

/* A lower number is a higher priority. The mock only remembers it. */
enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };

CUstream streams;
static unsigned long long newest_id;
static uint64_t spinning_until; /* the latest end of any AWAIT_TIME command */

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
    stream->id = ++newest_id;
    LL_PREPEND(streams, stream);
    return stream;
}

static CUstream per_thread_stream(CUcontext context)
{
    CUstream stream = streams;
    while (stream && (stream->context_id != context->id || stream->default_of != thread_number()))
        stream = stream->next;
    if (!stream) {
        stream = stream_create(context, true);
        stream->default_of = thread_number();
    }
    return stream;
}

CUresult stream_find(CUstream *stream)
{
    if (!*stream || *stream == CU_STREAM_LEGACY || *stream == CU_STREAM_PER_THREAD) {
        CUcontext context = current_context();
        REQUIRE(context && context->id != 0, INVALID_CONTEXT);
        *stream = *stream == CU_STREAM_PER_THREAD ? per_thread_stream(context) : context->legacy;
    }
    if ((*stream)->is_destroyed || (*stream)->context_id != (*stream)->context->id)
        return report_violation(CUDA_ERROR_INVALID_HANDLE, "a stream was used after it or its context was destroyed");
    REQUIRE(!(*stream)->context->has_faulted, ILLEGAL_ADDRESS);
    return CUDA_SUCCESS;
}

CUresult stream_resolve(CUstream *stream)
{
    CUresult result = stream_find(stream);
    return result == CUDA_SUCCESS ? capture_check_stream(*stream) : result;
}

static struct command *append_command(CUstream stream, struct command description)
{
    struct command *command = memcpy(new_object(sizeof description), &description, sizeof description);
    if (!command->spans)
        command->spans = &command->single_span;
    struct command **list = stream_is_captured(stream) ? &stream->captured : &stream->commands;
    DL_APPEND(*list, command);
    stream->queued += !stream_is_captured(stream);
    if (command->type == AWAIT_TIME && !stream_is_captured(stream))
        spinning_until = MAX(spinning_until, command->value);
    return command;
}

void command_free(struct command *command)
{
    free(command->owned);
    free(command);
}

/*
 * Queues a command, after CUDA's implicit waits: the legacy stream waits for the context's blocking streams, and each
 * blocking stream for the legacy stream.
 */
struct command *stream_add(CUstream stream, struct command command)
{
    CUstream legacy = stream->context->legacy;
    for (CUstream other = streams; other; other = other->next)
        if (other->commands && other->context == stream->context &&
            (stream == legacy ? other->is_blocking : stream->is_blocking && other == legacy))
            append_command(stream, (struct command){AWAIT_STREAM, .other = other, .value = other->queued});
    return append_command(stream, command);
}

static bool run_until(CUstream stream, uint64_t count);

/* Returns whether the command has finished. False means that it is still waiting, and must be tried again. */
static bool run_command(CUstream stream, struct command *command)
{
    switch (command->type) {
    case AWAIT_STREAM:
        return run_until(command->other, command->value);
    case AWAIT_WORD:
        return (int32_t)(*command->word - (uint32_t)command->value) >= 0;
    case AWAIT_TIME:
        return now_ns() >= command->value;
    case HOLD:
        return hold_has_ended(command);
    case HOST_FUNCTION:
        return command->is_done;
    default:
        if (!stream->context->has_faulted &&
            !(command->type == GATHER ? kernel_run(command) : copy_run(stream->context, command)))
            stream->context->has_faulted = true;
        return true;
    }
}

static bool run_until(CUstream stream, uint64_t count)
{
    while (stream->finished < count && stream->commands && run_command(stream, stream->commands)) {
        struct command *command = stream->commands;
        DL_DELETE(stream->commands, command);
        stream->finished++;
        command_free(command);
    }
    return stream->finished >= count;
}

CUresult stream_await(CUstream stream, uint64_t count)
{
    while (!run_until(stream, count))
        sleep_unlocked();
    return stream->context->has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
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

void streams_await_spinning(void)
{
    if (now_ns() >= spinning_until)
        return;
    while (now_ns() < spinning_until)
        sleep_unlocked();
    for (CUstream stream = streams; stream; stream = stream->next)
        run_until(stream, stream->queued);
}

static bool command_accesses(const struct command *command, CUdeviceptr address, size_t size)
{
    if (command->type == GATHER)
        return kernel_accesses(command, address, size);
    if (command->type == FILL)
        return overlaps(command->spans->to, command->spans->size, address, size);
    for (size_t i = 0; command->type == COPY && i < command->count; i++) {
        const struct span *span = &command->spans[i];
        if (overlaps(span->from, span->size, address, size) || overlaps(span->to, span->size, address, size) ||
            overlaps((uintptr_t)span, sizeof *span, address, size))
            return true;
    }
    return false;
}

bool streams_access(CUdeviceptr address, size_t size)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        for (const struct command *command = stream->commands; command; command = command->next)
            if (command_accesses(command, address, size))
                return true;
    return false;
}

/* ---- Host functions ---- */

/* A host function must run even if nobody waits for its stream, so each gets a thread that runs the stream up to it. */
struct host_call {
    CUstream stream;
    uint64_t after;
    struct command *command;
    CUhostFn function;
    void *argument;
};

static CUresult await_earlier_commands(const struct host_call *call)
{
    CALL(ANY_TIME | RELEASES);
    return stream_await(call->stream, call->after);
}

static void *host_function_thread(void *argument)
{
    const struct host_call *call = argument;
    is_driver_thread = true;
    await_earlier_commands(call);
    call->function(call->argument);
    call->command->is_done = true;
    return NULL;
}

CUresult stream_add_host_function(CUstream stream, CUhostFn function, void *argument)
{
    if (stream_is_captured(stream))
        return CUDA_SUCCESS;
    struct host_call *call = new_object(sizeof *call);
    struct command *command = stream_add(stream, (struct command){HOST_FUNCTION, .owned = call});
    *call = (struct host_call){stream, stream->queued - 1, command, function, argument};
    pthread_t thread;
    if (pthread_create(&thread, NULL, host_function_thread, call) != 0)
        abort();
    pthread_detach(thread);
    return CUDA_SUCCESS;
}

/* ---- Driver API ---- */

static CUresult add_stream(CUstream *stream, unsigned flags, int priority)
{
    REQUIRE(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    *stream = stream_create(current_context(), flags == CU_STREAM_DEFAULT);
    (*stream)->priority = MAX(GREATEST_PRIORITY, MIN(priority, LEAST_PRIORITY));
    current_context()->objects++;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    CALL(NEEDS_CONTEXT);
    return add_stream(stream, flags, LEAST_PRIORITY);
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    CALL(NEEDS_CONTEXT);
    return add_stream(stream, flags, priority);
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    CALL(NEEDS_CONTEXT);
    if (least)
        *least = LEAST_PRIORITY;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority)
{
    CALL_ABOUT(stream);
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
    CALL(NEEDS_INIT | RELEASES);
    REQUIRE(stream > CU_STREAM_PER_THREAD, INVALID_HANDLE);
    if (stream->is_destroyed || stream->context_id != stream->context->id)
        return report_violation(CUDA_ERROR_INVALID_HANDLE, "a stream was destroyed twice, or after its context");
    capture_end(stream);
    stream->is_destroyed = true;
    stream->context->objects--;
    return release_result();
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
    CALL_ABOUT(stream);
    *context = stream->context;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id)
{
    CALL_ABOUT(stream);
    *id = stream->id;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream)
{
    CALL_WITH_STREAM(stream, stream_resolve, UNSAFE_IN_CAPTURE);
    if (stream_is_captured(stream))
        return capture_break(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream was queried during its capture");
    return stream_poll(stream, stream->queued);
}

CUresult cuStreamSynchronize(CUstream stream)
{
    CALL_WITH_STREAM(stream, stream_resolve, UNSAFE_IN_CAPTURE);
    check_may_block();
    if (stream_is_captured(stream))
        return capture_break(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                             "a stream was synchronised during its capture");
    return stream_await(stream, stream->queued);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument)
{
    CALL_ON(stream);
    return stream_add_host_function(stream, function, argument);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    CALL_ON(stream);
    REQUIRE(allocation_at(address) && flags == CU_STREAM_WAIT_VALUE_GEQ, INVALID_VALUE);
    stream_add(stream,
               (struct command){AWAIT_WORD, .word = (void *)resolve_address(address, &(size_t){4}), .value = value});
    return CUDA_SUCCESS;
}
