/* Where the bytes of a buffer or a DLPack capsule lie. */
#include "core.h"

/* How a "dltensor" capsule's struct begins. */
struct tensor {
    char *data;
    int32_t device_type, device_id, dimensions;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* in elements; strides may be NULL */
    uint64_t byte_offset;
};

/* The names of fields stand between colons. */
static bool holds_objects(const char *format)
{
    for (bool is_name = false; *format; format++) {
        is_name ^= *format == ':';
        if (*format == 'O' && !is_name)
            return true;
    }
    return false;
}

/* Gives what lend does for the usual buffer, or None. */
FUNCTION(lend_plain)
{
    PyObject *object;
    int must_be_writable;
    if (!PyArg_ParseTuple(args, "Op", &object, &must_be_writable))
        return NULL;
    PyObject *keeper = PyObject_CheckBuffer(object) ? PyMemoryView_FromObject(object) : NULL;
    Py_buffer view;
    if (!keeper ||
        PyObject_GetBuffer(keeper, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (must_be_writable ? PyBUF_WRITABLE : 0)) <
            0) {
        Py_XDECREF(keeper);
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *loan =
        holds_objects(view.format) ? Py_NewRef(Py_None) : Py_BuildValue("OKn", keeper, (uintptr_t)view.buf, view.len);
    PyBuffer_Release(&view);
    Py_DECREF(keeper);
    return loan;
}

/*
 * Gives the device's type, the address, the bits of an element, and the bytes of the shape and the strides. The capsule
 * stays unconsumed.
 */
FUNCTION(tensor)
{
    PyObject *capsule;
    const struct tensor *tensor =
        PyArg_ParseTuple(args, "O", &capsule) ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    if (!tensor)
        return NULL;
    Py_ssize_t size = tensor->dimensions * (Py_ssize_t)sizeof(int64_t);
    return Py_BuildValue("iKiy#y#", tensor->device_type, (uintptr_t)tensor->data + tensor->byte_offset,
                         tensor->bits * tensor->lanes, size ? (char *)tensor->shape : "", size, (char *)tensor->strides,
                         size);
}

PyMethodDef buffer_functions[] = {EXPORT(lend_plain), EXPORT(tensor), {0}};
