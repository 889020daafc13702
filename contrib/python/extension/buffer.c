/* Finds the address and layout of an object with the buffer protocol, or of a DLPack capsule, and checks GPU memory. */
#include "core.h"

/* DLPack's DLTensor, with which the struct in a "dltensor" capsule begins. */
struct dl_tensor {
    char *data;
    int32_t device_type, device_id, dimensions;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* in elements; strides may be NULL */
    uint64_t byte_offset;
};

/* Whether a struct-module format string has an 'O' item. Field names stand between colons, and are skipped. */
static bool holds_objects(const char *format)
{
    for (bool is_name = false; *format; format++) {
        is_name ^= *format == ':';
        if (*format == 'O' && !is_name)
            return true;
    }
    return false;
}

/*
 * The fast path of _buffers.buffer_ref. Returns (keepalive, address, size) for a C-contiguous buffer of plain data that
 * is writable if it has to be. For anything else it returns None, and the Python code finds out why.
 */
FUNCTION(plain_buffer_ref)
{
    PyObject *object;
    int must_be_writable;
    if (!PyArg_ParseTuple(args, "Op", &object, &must_be_writable))
        return NULL;
    PyObject *keepalive = PyObject_CheckBuffer(object) ? PyMemoryView_FromObject(object) : NULL;
    Py_buffer view;
    if (!keepalive ||
        PyObject_GetBuffer(keepalive, &view,
                           PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (must_be_writable ? PyBUF_WRITABLE : 0)) < 0) {
        Py_XDECREF(keepalive);
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *buffer_ref = holds_objects(view.format) ? Py_NewRef(Py_None)
                                                      : Py_BuildValue("OKn", keepalive, (uintptr_t)view.buf, view.len);
    PyBuffer_Release(&view);
    Py_DECREF(keepalive);
    return buffer_ref;
}

/* Returns the address of a memoryview's first element, whatever its layout, or None if it holds Python objects. */
FUNCTION(view_address)
{
    PyObject *object;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "O", &object) || PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0)
        return NULL;
    PyObject *address = holds_objects(view.format) ? Py_NewRef(Py_None) : PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

/*
 * Returns (device type, device id, address, type code, bits of one element, shape, strides), the last two as raw int64
 * bytes. The capsule is not consumed, so it keeps the tensor alive.
 */
FUNCTION(describe_tensor)
{
    PyObject *capsule;
    const struct dl_tensor *tensor =
        PyArg_ParseTuple(args, "O", &capsule) ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    if (!tensor)
        return NULL;
    Py_ssize_t size = tensor->dimensions * (Py_ssize_t)sizeof(int64_t);
    return Py_BuildValue("iiKiiy#y#", tensor->device_type, tensor->device_id,
                         (uintptr_t)tensor->data + tensor->byte_offset, tensor->type_code, tensor->bits * tensor->lanes,
                         size ? (char *)tensor->shape : "", size, (char *)tensor->strides, size);
}

FUNCTION(check_gpu_memory)
{
    struct context *context;
    void *memory;
    if (!PyArg_ParseTuple(args, "O&O&", as_open, &context, as_address, &memory))
        return NULL;
    return none_or_raise(WITHOUT_GIL(mcax_check_gpu_memory(context->mcax, memory)));
}

/* Returns a bytearray that is not zeroed, for a get to fill. */
FUNCTION(unfilled_bytearray)
{
    Py_ssize_t size;
    return PyArg_ParseTuple(args, "n", &size) ? PyByteArray_FromStringAndSize(NULL, size) : NULL;
}

/* The same for bytes, which must be filled before anyone reads or hashes them. */
FUNCTION(unfilled_bytes)
{
    Py_ssize_t size;
    return PyArg_ParseTuple(args, "n", &size) ? PyBytes_FromStringAndSize(NULL, size) : NULL;
}

PyMethodDef buffer_functions[] = {
    EXPORT(unfilled_bytearray),
    EXPORT(unfilled_bytes),
    EXPORT(plain_buffer_ref),
    EXPORT(view_address),
    EXPORT(describe_tensor),
    EXPORT(check_gpu_memory),
    {0},
};
