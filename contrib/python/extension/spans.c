/*
 * Lists of spans: building them from arrays of page ids or offsets, and moving them as a vector or as batches. A list
 * of spans or strides is a bytes object that holds an array of mcax_span_t or mcax_stride_t.
 */
#include "core.h"

#include <string.h>

enum { LOCAL, REMOTE, SIZE, COLUMNS };

/* How one side's numbers become offsets. Number n names `extent` bytes from n * `unit`, which must end by `limit`. */
struct side {
    uint64_t unit, extent, limit;
    uint64_t start; /* where the span starts within those bytes */
};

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
    for (Py_ssize_t left = array->shape[0]; left > 0; left--, item += stride, field += COLUMNS) {
        uint64_t value = 0;
        memcpy(&value, item, width);
        *field = (value & sign) || __builtin_mul_overflow(value, unit, &value) ? UINT64_MAX : value;
    }
}

static void fill_columns(mcax_span_t *spans, const Py_buffer arrays[COLUMNS], const struct side sides[2])
{
    for (int i = 0; i < COLUMNS && arrays[i].obj && arrays[i].shape[0] > 0; i++) {
        const uint64_t unit = i == SIZE ? 1 : sides[i].unit;
        if (arrays[i].itemsize == sizeof(uint64_t))
            fill_column((uint64_t *)spans + i, &arrays[i], sizeof(uint64_t), unit);
        else if (arrays[i].itemsize == sizeof(uint32_t))
            fill_column((uint64_t *)spans + i, &arrays[i], sizeof(uint32_t), unit);
        else
            fill_column((uint64_t *)spans + i, &arrays[i], (size_t)arrays[i].itemsize, unit);
    }
}

static bool is_outside(uint64_t offset, uint64_t extent, uint64_t limit)
{
    return offset > limit || extent > limit - offset;
}

/* Completes the spans. Returns (index, side) for the first one that lies outside a side, or else None. */
static PyObject *check_spans(mcax_span_t *spans, Py_ssize_t count, const struct side sides[2], const uint64_t *size)
{
    const struct side local = sides[LOCAL], remote = sides[REMOTE];
    for (Py_ssize_t i = 0; i < count; i++) {
        mcax_span_t *span = &spans[i];
        if (is_outside(span->local, size ? local.extent : span->size, local.limit))
            return Py_BuildValue("ni", i, LOCAL);
        if (is_outside(span->remote, size ? remote.extent : span->size, remote.limit))
            return Py_BuildValue("ni", i, REMOTE);
        *span = (mcax_span_t){span->local + local.start, span->remote + remote.start, size ? *size : span->size};
    }
    Py_RETURN_NONE;
}

static int as_side(PyObject *tuple, struct side *side)
{
    return PyArg_ParseTuple(tuple, "O&O&O&O&", as_number, &side->unit, as_number, &side->extent, as_number,
                            &side->limit, as_number, &side->start);
}

/* Raises and returns false unless fill_column can read as many entries from `array` as `first` has. */
static bool check_column(const Py_buffer *array, const Py_buffer *first)
{
    if (array->ndim == 1 && array->shape && array->strides && array->format && array->shape[0] == first->shape[0] &&
        (array->shape[0] == 0 || (array->itemsize >= 1 && array->itemsize <= (Py_ssize_t)sizeof(uint64_t))))
        return true;
    raise_text(MCAX_INVALID, "ids, offsets and sizes must be flat arrays of integers, all of one length");
    return false;
}

/*
 * Takes the local numbers, the remote numbers and the sizes, which are memoryviews of flat integer arrays of equal
 * length, and the two sides. The sizes may be one number instead; otherwise they replace the sides' extents. Returns
 * the spans and the result of check_spans.
 */
FUNCTION(build_spans)
{
    PyObject *columns[COLUMNS], *spans = NULL, *result = NULL;
    struct side sides[2];
    if (!PyArg_ParseTuple(args, "OOOO&O&", &columns[LOCAL], &columns[REMOTE], &columns[SIZE], as_side, &sides[LOCAL],
                          as_side, &sides[REMOTE]))
        return NULL;
    uint64_t size;
    const bool is_one_size = !PyMemoryView_Check(columns[SIZE]);
    Py_buffer arrays[COLUMNS] = {0};
    bool has_arrays = !is_one_size || as_number(columns[SIZE], &size);
    for (int i = 0; has_arrays && i < (is_one_size ? SIZE : COLUMNS); i++)
        has_arrays = PyObject_GetBuffer(columns[i], &arrays[i], PyBUF_RECORDS_RO) == 0 &&
                     check_column(&arrays[i], &arrays[LOCAL]);

    Py_ssize_t bytes;
    if (has_arrays)
        spans = __builtin_mul_overflow(arrays[LOCAL].shape[0], sizeof(mcax_span_t), &bytes)
                    ? PyErr_NoMemory()
                    : PyBytes_FromStringAndSize(NULL, bytes);
    if (spans) {
        mcax_span_t *list = (mcax_span_t *)PyBytes_AsString(spans);
        fill_columns(list, arrays, sides);
        result =
            Py_BuildValue("NN", spans, check_spans(list, arrays[LOCAL].shape[0], sides, is_one_size ? &size : NULL));
    }
    for (int i = 0; i < COLUMNS; i++)
        PyBuffer_Release(&arrays[i]);
    return result;
}

/* The library does not know the local buffer's size, so the spans must come from build_spans, which checks it. */
FUNCTION(move_spans)
{
    struct completion *completion;
    struct remote *remote;
    PyObject *keepalive, *size;
    void *base;
    const char *bytes;
    Py_ssize_t length;
    int is_put;
    if (!PyArg_ParseTuple(args, "O&O&(OO&O)y#p", as_open, &completion, as_open, &remote, &keepalive, as_address, &base,
                          &size, &bytes, &length, &is_put) ||
        !completion_begin_call(completion, keepalive))
        return NULL;
    const mcax_span_t *spans = (const mcax_span_t *)bytes;
    const size_t count = (size_t)length / sizeof *spans;
    return completion_end_call(completion,
                               WITHOUT_GIL(is_put ? mcax_putv(remote->remote, base, spans, count, completion->done)
                                                  : mcax_getv(remote->remote, base, spans, count, completion->done)));
}

/* The batch points into the pair's two bytes objects. */
static bool parse_batch(PyObject *pair, mcax_batch_t *batch)
{
    const char *spans, *strides;
    Py_ssize_t span_bytes, stride_bytes;
    if (!PyArg_ParseTuple(pair, "y#y#", &spans, &span_bytes, &strides, &stride_bytes))
        return false;
    batch->spans = (const mcax_span_t *)spans;
    batch->span_count = (size_t)span_bytes / sizeof(mcax_span_t);
    batch->strides = stride_bytes ? (const mcax_stride_t *)strides : NULL;
    batch->stride_count = (size_t)stride_bytes / sizeof(mcax_stride_t);
    return true;
}

/* Takes a tuple of (spans, strides) pairs, all between one local region and one remote. */
FUNCTION(move_batches)
{
    struct completion *completion;
    struct remote *remote;
    struct region *region;
    PyObject *capsule, *pairs, *result = NULL;
    int is_put;
    if (!PyArg_ParseTuple(args, "O&O&OO!p", as_open, &completion, as_open, &remote, &capsule, &PyTuple_Type, &pairs,
                          &is_put) ||
        !as_region(capsule, &region))
        return NULL;
    const size_t count = (size_t)PyTuple_Size(pairs);
    mcax_batch_t *batches = PyMem_Calloc(count, sizeof *batches);
    if (!batches)
        return PyErr_NoMemory();

    region->callers++;
    bool is_parsed = true;
    for (size_t i = 0; is_parsed && i < count; i++) {
        batches[i] = (mcax_batch_t){.local = region->region, .remote = remote->remote};
        is_parsed = parse_batch(PyTuple_GetItem(pairs, (Py_ssize_t)i), &batches[i]);
    }
    if (is_parsed && completion_begin_call(completion, capsule))
        result = completion_end_call(completion,
                                     WITHOUT_GIL((is_put ? mcax_write : mcax_read)(batches, count, completion->done)));
    region->callers--;
    PyMem_Free(batches);
    return result;
}

PyMethodDef span_functions[] = {EXPORT(build_spans), EXPORT(move_spans), EXPORT(move_batches), {0}};
