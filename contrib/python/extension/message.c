/* Sends, receives and probes. */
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
    uint64_t from, tag, mask;
    int timeout_ms;
    mcax_message_t message;
    if (!PyArg_ParseTuple(args, "O&O&O&O&i", as_open, &context, as_number, &from, as_number, &tag, as_number, &mask,
                          &timeout_ms))
        return NULL;
    mcax_status_t status =
        WITHOUT_GIL(mask == UINT64_MAX ? mcax_probe(context->mcax, from, tag, &message, timeout_ms)
                                       : mcax_probe_masked(context->mcax, from, tag, mask, &message, timeout_ms));
    return status == MCAX_OK ? Py_BuildValue("KnK", message.from, message.size, message.tag) : wait_result(status);
}

/* It keeps the GIL for the same reason as recv. */
FUNCTION(probe_later)
{
    struct completion *completion;
    uint64_t from, tag;
    PyObject *envelope;
    if (!PyArg_ParseTuple(args, "O&O&O&Y", as_open, &completion, as_number, &from, as_number, &tag, &envelope) ||
        !completion_begin_call(completion, envelope))
        return NULL;
    return completion_end_call(completion, mcax_probe_later(completion->object.context->mcax, from, tag,
                                                            (void *)PyByteArray_AsString(envelope), completion->done));
}

FUNCTION(discard)
{
    struct context *context;
    uint64_t from, tag, mask;
    size_t count;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_open, &context, as_number, &from, as_number, &tag, as_number, &mask))
        return NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_discard(context->mcax, from, tag, mask, &count));
    return status == MCAX_OK ? PyLong_FromSize_t(count) : raise_status(status);
}

PyMethodDef message_functions[] = {
    EXPORT(send), EXPORT(recv), EXPORT(recv_probed), EXPORT(probe), EXPORT(probe_later), EXPORT(discard), {0},
};
