/* Completions, and the buffers that they hold until their operations have finished. */
#include "core.h"

/* More than one for each new completion, so that the ring shrinks. */
enum { ORPHANS_PER_LOOK = 2 };

static bool try_destroy(struct completion *completion)
{
    if (mcax_completion_destroy(completion->done) != MCAX_OK)
        return false;
    Py_XDECREF(completion->held);
    object_free(&completion->object);
    return true;
}

static void adopt(struct context *context, struct completion *orphan)
{
    struct completion *last = context->orphans ? context->orphans : orphan;
    orphan->next = last == orphan ? orphan : last->next;
    last->next = orphan;
    context->orphans = orphan;
}

/* Freeing a buffer can run any code, so each leaves the ring first. */
void orphans_reap(struct context *context, size_t count)
{
    for (bool was_last = false; count > 0 && context->orphans && !was_last; count--) {
        struct completion *first = context->orphans->next;
        was_last = first == context->orphans;
        context->orphans->next = first->next;
        context->orphans = was_last ? NULL : context->orphans;
        if (try_destroy(first))
            continue;
        adopt(context, first);
        was_last |= context->is_quiet;
    }
}

static void destroy(PyObject *capsule)
{
    struct completion *completion = object_of(capsule);
    if (!is_inherited(completion->object.context) && !try_destroy(completion))
        adopt(completion->object.context, completion);
}

FUNCTION(completion)
{
    struct context *context;
    if (!PyArg_ParseTuple(args, "O&", as_open, &context))
        return NULL;
    orphans_reap(context, ORPHANS_PER_LOOK);
    PyObject *capsule = capsule_new(context, sizeof(struct completion), destroy);
    if (!capsule)
        return NULL;
    mcax_status_t status = mcax_completion_create(context->mcax, &((struct completion *)object_of(capsule))->done);
    if (status == MCAX_OK)
        return capsule;
    Py_DECREF(capsule);
    return raise_status(status);
}

static bool take(struct completion *completion)
{
    if (completion->is_in_use)
        return raise_text(MCAX_BUSY, "another thread is using this transfer; give each thread its own");
    return completion->is_in_use = true;
}

bool completion_start(struct completion *completion, PyObject *keeper)
{
    if (!take(completion))
        return false;
    if (!completion->held)
        completion->held = PyList_New(0);
    return completion->is_in_use = completion->held && PyList_Append(completion->held, keeper) == 0;
}

PyObject *completion_started(struct completion *completion, mcax_status_t status)
{
    completion->is_in_use = false;
    return result_of(status);
}

FUNCTION(wait)
{
    struct completion *completion;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&i", as_object, &completion, &timeout_ms) || !take(completion))
        return NULL;
    mcax_status_t status = UNLOCKED(mcax_wait(completion->done, timeout_ms));
    completion->is_in_use = false;
    PyObject *result = is_over(status);
    if (status != MCAX_TIMEOUT)
        Py_CLEAR(completion->held);
    return result;
}

FUNCTION(cancel)
{
    struct completion *completion;
    return PyArg_ParseTuple(args, "O&", as_object, &completion) ? result_of(mcax_cancel(completion->done)) : NULL;
}

FUNCTION(after_stream)
{
    struct completion *completion;
    void *stream;
    if (!PyArg_ParseTuple(args, "O&O&", as_open, &completion, as_address, &stream) || !take(completion))
        return NULL;
    return completion_started(completion, UNLOCKED(mcax_after_stream(completion->done, stream)));
}

PyMethodDef completion_functions[] = {EXPORT(completion), EXPORT(wait), EXPORT(cancel), EXPORT(after_stream), {0}};
