/* Completion queues. A cookie is a number that the Python code chooses, and is never used as a pointer. */
#include "core.h"

enum { COOKIES_PER_TAKE = 256 };

struct queue {
    struct object object;
    mcax_queue_t *queue;
};

static void queue_destroy(PyObject *capsule)
{
    struct queue *queue = object_of(capsule);
    if (!is_inherited(queue->object.context))
        mcax_queue_destroy(queue->queue);
    object_free(&queue->object);
}

FUNCTION(queue)
{
    struct context *context;
    if (!PyArg_ParseTuple(args, "O&", as_object, &context))
        return NULL;
    PyObject *capsule = capsule_new(context, sizeof(struct queue), queue_destroy);
    if (!capsule)
        return NULL;
    mcax_status_t status = mcax_queue_create(context->mcax, &((struct queue *)object_of(capsule))->queue);
    if (status == MCAX_OK)
        return capsule;
    Py_DECREF(capsule);
    return raise_status(status);
}

/* Returns False if the completion is watched already. */
FUNCTION(watch)
{
    struct queue *queue;
    struct completion *completion;
    void *cookie;
    if (!PyArg_ParseTuple(args, "O&O&O&", as_object, &queue, as_object, &completion, as_address, &cookie))
        return NULL;
    mcax_status_t status = mcax_queue_watch(queue->queue, completion->done, cookie);
    return status == MCAX_OK || status == MCAX_BUSY ? PyBool_FromLong(status == MCAX_OK) : raise_status(status);
}

/* Returns a list of cookies, which is empty at the timeout. */
FUNCTION(take)
{
    struct queue *queue;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&i", as_object, &queue, &timeout_ms))
        return NULL;
    void *cookies[COOKIES_PER_TAKE];
    size_t count = 0;
    mcax_status_t status = WITHOUT_GIL(mcax_queue_take(queue->queue, cookies, COOKIES_PER_TAKE, &count, timeout_ms));
    if (status != MCAX_OK && status != MCAX_TIMEOUT)
        return raise_status(status);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *cookie = PyLong_FromVoidPtr(cookies[i]);
        if (!cookie || PyList_SetItem(list, (Py_ssize_t)i, cookie) < 0)
            Py_CLEAR(list);
    }
    return list;
}

/* Returns the context's file descriptor, and False instead of True if an event has come already. */
FUNCTION(arm)
{
    struct context *context;
    int fd;
    if (!PyArg_ParseTuple(args, "O&", as_object, &context))
        return NULL;
    bool is_armed = WITHOUT_GIL(mcax_arm(context->mcax, &fd)) == MCAX_OK;
    return Py_BuildValue("iO", fd, is_armed ? Py_True : Py_False);
}

PyMethodDef queue_functions[] = {EXPORT(queue), EXPORT(watch), EXPORT(take), EXPORT(arm), {0}};
