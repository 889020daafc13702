/*
 * Messages and callbacks. The C callbacks only queue an event. Context.progress calls the Python callbacks after
 * mcax_progress has returned, which is why those may wait.
 */
#include "core.h"

FUNCTION(send)
{
    struct completion *completion;
    PyObject *keepalive;
    void *data;
    uint64_t size, to, tag;
    int is_notification;
    if (!PyArg_ParseTuple(args, "O&(OO&O&)O&O&p", as_open, &completion, &keepalive, as_address, &data, as_number, &size,
                          as_number, &to, as_number, &tag, &is_notification) ||
        !completion_begin_call(completion, keepalive))
        return NULL;
    return completion_end_call(
        completion, WITHOUT_GIL((is_notification ? mcax_notify : mcax_send)(completion->object.context->mcax, to, tag,
                                                                            data, size, completion->done)));
}

/*
 * The GIL is kept during mcax_recv. Otherwise a receive from any peer could start after another thread's shutdown,
 * which would then never cancel it.
 */
FUNCTION(recv)
{
    struct completion *completion;
    PyObject *keepalive, *envelope;
    void *data;
    uint64_t size, from, tag;
    if (!PyArg_ParseTuple(args, "O&(OO&O&)O&O&Y", as_open, &completion, &keepalive, as_address, &data, as_number, &size,
                          as_number, &from, as_number, &tag, &envelope) ||
        !completion_begin_call(completion, keepalive))
        return NULL;
    if (PyList_Append(completion->keepalives, envelope) < 0) {
        completion->is_in_use = false;
        return NULL;
    }
    return completion_end_call(completion, mcax_recv(completion->object.context->mcax, from, tag, data, size,
                                                     (void *)PyByteArray_AsString(envelope), completion->done));
}

/* Returns a bytes object, whose contents are valid only once the completion has finished. */
FUNCTION(recv_probed)
{
    struct completion *completion;
    uint64_t size;
    mcax_message_t probed;
    if (!PyArg_ParseTuple(args, "O&(O&O&O&)", as_open, &completion, as_number, &probed.from, as_number, &size,
                          as_number, &probed.tag))
        return NULL;
    probed.size = size;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!bytes || !completion_begin_call(completion, bytes)) {
        Py_XDECREF(bytes);
        return NULL;
    }
    mcax_status_t status =
        mcax_recv_probed(completion->object.context->mcax, &probed, PyBytes_AsString(bytes), completion->done);
    completion->is_in_use = false;
    if (status == MCAX_OK)
        return bytes;
    Py_DECREF(bytes);
    return raise_status(status);
}

FUNCTION(probe)
{
    struct context *context;
    uint64_t from, tag;
    int timeout_ms;
    mcax_message_t message;
    if (!PyArg_ParseTuple(args, "O&O&O&i", as_open, &context, as_number, &from, as_number, &tag, &timeout_ms))
        return NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_probe(context->mcax, from, tag, &message, timeout_ms));
    return status == MCAX_OK ? Py_BuildValue("KnK", message.from, message.size, message.tag) : wait_result(status);
}

/* ---- Callbacks ---- */

static void add_event(const struct context *context, PyObject *event)
{
    PyObject *result = event ? PyObject_CallFunctionObjArgs(context->add_event, event, NULL) : NULL;
    if (!result)
        PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
    Py_XDECREF(event);
}

static void queue_message_event(void *context, const mcax_message_t *message, const void *data)
{
    PyGILState_STATE state = PyGILState_Ensure();
    add_event(context, Py_BuildValue("KnKy#", message->from, message->size, message->tag, message->size ? data : "",
                                     message->size));
    PyGILState_Release(state);
}

static void queue_peer_lost_event(void *context, mcax_peer_t peer)
{
    PyGILState_STATE state = PyGILState_Ensure();
    add_event(context, PyLong_FromUnsignedLongLong(peer));
    PyGILState_Release(state);
}

FUNCTION(on_message)
{
    struct context *context;
    uint64_t tag;
    int is_wanted;
    if (!PyArg_ParseTuple(args, "O&O&p", as_open, &context, as_number, &tag, &is_wanted))
        return NULL;
    return none_or_raise(mcax_on_message(context->mcax, tag, is_wanted ? queue_message_event : NULL, context));
}

FUNCTION(on_peer_lost)
{
    struct context *context;
    int is_wanted;
    if (!PyArg_ParseTuple(args, "O&p", as_open, &context, &is_wanted))
        return NULL;
    return none_or_raise(mcax_on_peer_lost(context->mcax, is_wanted ? queue_peer_lost_event : NULL, context));
}

FUNCTION(progress)
{
    struct context *context;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&i", as_open, &context, &timeout_ms))
        return NULL;
    return wait_result(WITHOUT_GIL(mcax_progress(context->mcax, timeout_ms)));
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

PyMethodDef message_functions[] = {
    EXPORT(send),         EXPORT(recv),     EXPORT(recv_probed), EXPORT(probe), EXPORT(on_message),
    EXPORT(on_peer_lost), EXPORT(progress), EXPORT(arm),         {0},
};
