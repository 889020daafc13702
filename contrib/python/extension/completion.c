/*
 * Completions, and the references with which they keep buffers alive until their operations have finished.
 *
 * A completion whose capsule is collected while operations are unfinished cannot be freed yet. It moves to the
 * context's `dropped` list, which is reaped when a new completion is made and at shutdown.
 */
#include "core.h"

/* How many dropped completions each new one tries to free. It is more than one, so that the list shrinks. */
enum { DROPPED_PER_CREATE = 2 };

static bool try_destroy(struct completion *completion)
{
    if (mcax_completion_destroy(completion->done) != MCAX_OK)
        return false;
    Py_XDECREF(completion->keepalives);
    object_free(&completion->object);
    return true;
}

static void add_dropped(struct context *context, struct completion *completion)
{
    struct completion *last = context->dropped ? context->dropped : completion;
    completion->next = last == completion ? completion : last->next;
    last->next = completion;
    context->dropped = completion;
}

/* Releasing a buffer can run arbitrary Python code, which may re-enter here, so each completion is unlinked first. */
void reap_dropped_completions(struct context *context, size_t count)
{
    for (bool was_last = false; count > 0 && context->dropped && !was_last; count--) {
        struct completion *first = context->dropped->next;
        was_last = first == context->dropped;
        context->dropped->next = first->next;
        context->dropped = was_last ? NULL : context->dropped;
        if (try_destroy(first))
            continue;
        add_dropped(context, first);
        was_last |= context->is_quiesced;
    }
}

static void completion_destroy(PyObject *capsule)
{
    struct completion *completion = object_of(capsule);
    if (!is_inherited(completion->object.context) && !try_destroy(completion))
        add_dropped(completion->object.context, completion);
}

FUNCTION(completion)
{
    struct context *context;
    if (!PyArg_ParseTuple(args, "O&", as_open, &context))
        return NULL;
    reap_dropped_completions(context, DROPPED_PER_CREATE);
    PyObject *capsule = capsule_new(context, sizeof(struct completion), completion_destroy);
    if (!capsule)
        return NULL;
    mcax_status_t status = mcax_completion_create(context->mcax, &((struct completion *)object_of(capsule))->done);
    if (status == MCAX_OK)
        return capsule;
    Py_DECREF(capsule);
    return raise_status(status);
}

static bool mark_in_use(struct completion *completion)
{
    if (completion->is_in_use)
        return raise_text(MCAX_BUSY, "another thread is using this transfer; give each thread its own");
    return completion->is_in_use = true;
}

bool completion_begin_call(struct completion *completion, PyObject *keepalive)
{
    if (!mark_in_use(completion))
        return false;
    completion->started++;
    if (!completion->keepalives)
        completion->keepalives = PyList_New(0);
    return completion->is_in_use = completion->keepalives && PyList_Append(completion->keepalives, keepalive) == 0;
}

PyObject *completion_end_call(struct completion *completion, mcax_status_t status)
{
    completion->is_in_use = false;
    return none_or_raise(status);
}

FUNCTION(wait)
{
    struct completion *completion;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&i", as_object, &completion, &timeout_ms) || !mark_in_use(completion))
        return NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_wait(completion->done, timeout_ms));
    completion->is_in_use = false;
    PyObject *result = wait_result(status);
    if (status != MCAX_TIMEOUT) {
        completion->started = 0;
        Py_CLEAR(completion->keepalives);
    }
    return result;
}

/* It needs no reservation, and works in a forked child. */
FUNCTION(started_count)
{
    PyObject *capsule;
    const struct completion *completion = PyArg_ParseTuple(args, "O", &capsule) ? object_of(capsule) : NULL;
    return completion ? PyLong_FromSize_t(completion->started) : NULL;
}

/* These three need no reservation, so one thread can end another's wait. */
static PyObject *take_back(PyObject *args, mcax_status_t (*how)(mcax_completion_t *))
{
    struct completion *completion;
    return PyArg_ParseTuple(args, "O&", as_object, &completion) ? none_or_raise(how(completion->done)) : NULL;
}

FUNCTION(cancel)
{
    return take_back(args, mcax_cancel);
}

FUNCTION(abort)
{
    return take_back(args, mcax_abort);
}

FUNCTION(abort_one_sided)
{
    return take_back(args, mcax_abort_one_sided);
}

/* The stream belongs to the GPU that holds `memory`, or if that is 0, to the calling thread's CUDA context. */
FUNCTION(after_stream)
{
    struct completion *completion;
    void *stream, *memory;
    if (!PyArg_ParseTuple(args, "O&O&O&", as_open, &completion, as_address, &stream, as_address, &memory) ||
        !mark_in_use(completion))
        return NULL;
    return completion_end_call(completion, WITHOUT_GIL(memory ? mcax_after_stream_of(completion->done, stream, memory)
                                                              : mcax_after_stream(completion->done, stream)));
}

FUNCTION(evict_gpu_imports)
{
    struct completion *completion;
    if (!PyArg_ParseTuple(args, "O&", as_open, &completion) || !mark_in_use(completion))
        return NULL;
    return completion_end_call(completion,
                               WITHOUT_GIL(mcax_evict_gpu_imports(completion->object.context->mcax, completion->done)));
}

PyMethodDef completion_functions[] = {
    EXPORT(completion),
    EXPORT(wait),
    EXPORT(started_count),
    EXPORT(cancel),
    EXPORT(abort),
    EXPORT(abort_one_sided),
    EXPORT(after_stream),
    EXPORT(evict_gpu_imports),
    {0},
};
