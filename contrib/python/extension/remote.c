/* Remotes and their operations on one block or word. A remote is detached when its capsule is collected. */
#include "core.h"

static void remote_destroy(PyObject *capsule)
{
    struct remote *remote = object_of(capsule);
    if (!is_inherited(remote->object.context))
        mcax_detach(remote->remote);
    object_free(&remote->object);
}

/* Returns the remote's capsule, which may be used only once the completion has succeeded. */
FUNCTION(attach)
{
    struct completion *completion;
    const char *key;
    if (!PyArg_ParseTuple(args, "O&s", as_open, &completion, &key))
        return NULL;
    struct context *context = completion->object.context;
    PyObject *capsule = capsule_new(context, sizeof(struct remote), remote_destroy), *started = NULL;
    if (capsule && completion_begin_call(completion, capsule)) {
        struct remote *remote = object_of(capsule);
        started = completion_end_call(completion,
                                      WITHOUT_GIL(mcax_attach(context->mcax, key, &remote->remote, completion->done)));
    }
    if (!started)
        Py_CLEAR(capsule);
    Py_XDECREF(started);
    return capsule;
}

FUNCTION(attach_later)
{
    struct context *context;
    const char *key;
    if (!PyArg_ParseTuple(args, "O&s", as_open, &context, &key))
        return NULL;
    PyObject *capsule = capsule_new(context, sizeof(struct remote), remote_destroy);
    if (!capsule)
        return NULL;
    mcax_status_t status = mcax_attach_later(context->mcax, key, &((struct remote *)object_of(capsule))->remote);
    if (status == MCAX_OK)
        return capsule;
    Py_DECREF(capsule);
    return raise_status(status);
}

/* Returns what the key tells: the region's size, the number of its ranges, and their common size or 0. */
FUNCTION(remote_layout)
{
    struct remote *remote;
    if (!PyArg_ParseTuple(args, "O&", as_object, &remote))
        return NULL;
    return Py_BuildValue("KKK", mcax_remote_size(remote->remote), mcax_remote_range_count(remote->remote),
                         mcax_remote_range_size(remote->remote));
}

FUNCTION(remote_owner)
{
    struct remote *remote;
    return PyArg_ParseTuple(args, "O&", as_object, &remote)
               ? PyLong_FromUnsignedLongLong(mcax_remote_owner(remote->remote))
               : NULL;
}

FUNCTION(remote_path)
{
    struct remote *remote;
    return PyArg_ParseTuple(args, "O&", as_object, &remote) ? PyUnicode_FromString(mcax_remote_path(remote->remote))
                                                            : NULL;
}

FUNCTION(remote_path_reason)
{
    struct remote *remote;
    return PyArg_ParseTuple(args, "O&", as_object, &remote)
               ? PyUnicode_FromString(mcax_remote_path_reason(remote->remote))
               : NULL;
}

FUNCTION(put_or_get)
{
    struct completion *completion;
    struct remote *remote;
    PyObject *keepalive;
    void *data;
    uint64_t size, offset;
    int is_put;
    if (!PyArg_ParseTuple(args, "O&O&(OO&O&)O&p", as_open, &completion, as_open, &remote, &keepalive, as_address, &data,
                          as_number, &size, as_number, &offset, &is_put) ||
        !completion_begin_call(completion, keepalive))
        return NULL;
    return completion_end_call(completion,
                               WITHOUT_GIL(is_put ? mcax_put(remote->remote, offset, data, size, completion->done)
                                                  : mcax_get(remote->remote, offset, data, size, completion->done)));
}

/* An `op` of -1 compares and swaps. */
FUNCTION(atomic)
{
    struct completion *completion;
    struct remote *remote;
    PyObject *result;
    uint64_t offset, width, expected, value;
    int op;
    if (!PyArg_ParseTuple(args, "O&O&O&O&iO&O&Y", as_open, &completion, as_open, &remote, as_number, &offset, as_number,
                          &width, &op, as_number, &expected, as_number, &value, &result) ||
        !completion_begin_call(completion, result))
        return NULL;
    uint64_t *old = (void *)PyByteArray_AsString(result);
    return completion_end_call(
        completion,
        WITHOUT_GIL(
            op < 0 ? mcax_compare_swap(remote->remote, offset, width, expected, value, old, completion->done)
                   : mcax_atomic(remote->remote, offset, width, (mcax_atomic_op_t)op, value, old, completion->done)));
}

FUNCTION(put_signal)
{
    struct completion *completion;
    struct remote *remote;
    PyObject *keepalive;
    void *data;
    uint64_t size, offset, signal_offset, value;
    int op;
    if (!PyArg_ParseTuple(args, "O&O&(OO&O&)O&O&iO&", as_open, &completion, as_open, &remote, &keepalive, as_address,
                          &data, as_number, &size, as_number, &offset, as_number, &signal_offset, &op, as_number,
                          &value) ||
        !completion_begin_call(completion, keepalive))
        return NULL;
    return completion_end_call(completion,
                               WITHOUT_GIL(mcax_put_signal(remote->remote, offset, data, size, signal_offset,
                                                           (mcax_atomic_op_t)op, value, completion->done)));
}

PyMethodDef remote_functions[] = {
    EXPORT(attach),        EXPORT(attach_later),
    EXPORT(remote_layout), EXPORT(remote_owner),
    EXPORT(remote_path),   EXPORT(remote_path_reason),
    EXPORT(put_or_get),    EXPORT(atomic),
    EXPORT(put_signal),    {0},
};
