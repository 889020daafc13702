/* Where the bytes of a memoryview or a DLPack capsule lie. */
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

FUNCTION(address)
{
    PyObject *object;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "O", &object) || PyObject_GetBuffer(object, &view, PyBUF_FULL_RO) < 0)
        return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(address);
}

/* Gives the address, the bits of an element, and the bytes of the shape and the strides. The capsule stays unconsumed.
 */
FUNCTION(tensor)
{
    PyObject *capsule;
    const struct tensor *tensor =
        PyArg_ParseTuple(args, "O", &capsule) ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    if (!tensor)
        return NULL;
    Py_ssize_t size = tensor->dimensions * (Py_ssize_t)sizeof(int64_t);
    return Py_BuildValue("Kiy#y#", (uintptr_t)tensor->data + tensor->byte_offset, tensor->bits * tensor->lanes,
                         size ? (char *)tensor->shape : "", size, (char *)tensor->strides, size);
}

PyMethodDef buffer_functions[] = {EXPORT(address), EXPORT(tensor), {0}};
