/* Remotes and one-sided operations. A remote is detached when its capsule is collected. */
#include "core.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

FUNCTION(describe)
{
    struct remote *remote;
    if (!PyArg_ParseTuple(args, "O&", as_object, &remote))
        return NULL;
    return Py_BuildValue("Kns", mcax_remote_owner(remote->remote), mcax_remote_size(remote->remote),
                         mcax_remote_path(remote->remote));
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

/* ---- Vectors ---- */

/*
 * Writes one field of every span: each of the array's integers, times `unit`. A value that is negative or overflows
 * becomes UINT64_MAX, which fails the bounds check of any buffer or region.
 */
static inline __attribute__((always_inline)) void fill_column(uint64_t *field, const Py_buffer *array, size_t width,
                                                              uint64_t unit)
{
    const uint64_t sign = (uint64_t)(strpbrk(array->format, "bhilqn") != NULL) << (8 * width - 1);
    const Py_ssize_t stride = array->strides[0];
    const char *item = array->buf;
    for (Py_ssize_t left = array->shape[0]; left > 0; left--, item += stride, field += 3) {
        uint64_t value = 0;
        memcpy(&value, item, width);
        *field = (value & sign) || __builtin_mul_overflow(value, unit, &value) ? UINT64_MAX : value;
    }
}

/*
 * Builds the spans, and checks them against the local buffer, whose size the library does not know. Returns the index
 * of the first span outside it, or the number of spans if all are inside.
 */
static Py_ssize_t fill_spans(mcax_span_t *spans, const Py_buffer arrays[3], uint64_t unit, uint64_t local_size)
{
    for (int i = 0; i < 3 && arrays[i].obj; i++) {
        if (arrays[i].itemsize == sizeof(uint64_t))
            fill_column((uint64_t *)spans + i, &arrays[i], sizeof(uint64_t), unit);
        else if (arrays[i].itemsize == sizeof(uint32_t))
            fill_column((uint64_t *)spans + i, &arrays[i], sizeof(uint32_t), unit);
        else
            fill_column((uint64_t *)spans + i, &arrays[i], (size_t)arrays[i].itemsize, unit);
    }
    const bool has_sizes = arrays[2].obj != NULL;
    const Py_ssize_t count = arrays[0].shape[0];
    for (Py_ssize_t i = 0; i < count; i++) {
        const uint64_t size = spans[i].size = has_sizes ? spans[i].size : unit;
        if (spans[i].local > local_size || size > local_size - spans[i].local)
            return i;
    }
    return count;
}

static mcax_status_t put_or_get_spans(mcax_remote_t *remote, char *base, uint64_t size, const Py_buffer arrays[3],
                                      uint64_t unit, bool is_put, mcax_completion_t *done, Py_ssize_t *first_outside)
{
    size_t count = (size_t)arrays[0].shape[0];
    mcax_span_t *spans = reallocarray(NULL, count + 1, sizeof *spans);
    *first_outside = spans ? fill_spans(spans, arrays, unit, size) : -1;
    mcax_status_t status = *first_outside != arrays[0].shape[0] ? MCAX_DENIED
                           : is_put                             ? mcax_putv(remote, base, spans, count, done)
                                                                : mcax_getv(remote, base, spans, count, done);
    free(spans);
    return status;
}

/*
 * Takes three columns: local offsets, remote offsets and sizes, all counted in `unit` bytes. They are one-dimensional
 * integer arrays of equal length. If the sizes are None, every span is one unit long.
 */
FUNCTION(put_or_get_spans)
{
    struct completion *completion;
    struct remote *remote;
    PyObject *keepalive, *columns[3], *result = NULL;
    void *base;
    uint64_t size, unit;
    int is_put;
    if (!PyArg_ParseTuple(args, "O&O&(OO&O&)(OOO)O&p", as_open, &completion, as_open, &remote, &keepalive, as_address,
                          &base, as_number, &size, &columns[0], &columns[1], &columns[2], as_number, &unit, &is_put))
        return NULL;
    Py_buffer arrays[3] = {0};
    bool has_arrays = true;
    for (int i = 0; has_arrays && i < 3; i++)
        has_arrays =
            (i == 2 && columns[i] == Py_None) || PyObject_GetBuffer(columns[i], &arrays[i], PyBUF_RECORDS_RO) == 0;
    if (has_arrays && completion_begin_call(completion, keepalive)) {
        Py_ssize_t outside;
        mcax_status_t status =
            WITHOUT_GIL(put_or_get_spans(remote->remote, base, size, arrays, unit, is_put, completion->done, &outside));
        completion->is_in_use = false;
        char text[128];
        snprintf(text, sizeof text, "entry %zd lies outside the local buffer of %llu bytes", outside,
                 (unsigned long long)size);
        result = outside < 0                    ? PyErr_NoMemory()
                 : outside < arrays[0].shape[0] ? raise_text(MCAX_DENIED, text)
                                                : none_or_raise(status);
    }
    for (int i = 0; i < 3; i++)
        PyBuffer_Release(&arrays[i]);
    return result;
}

PyMethodDef remote_functions[] = {EXPORT(attach), EXPORT(describe),         EXPORT(put_or_get),
                                  EXPORT(atomic), EXPORT(put_or_get_spans), {0}};
