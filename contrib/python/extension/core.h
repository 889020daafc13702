/*
 * mcax._core: the C API as private functions, which take buffers as addresses. Each object is a capsule that holds its
 * context's, so reference counts alone order their ends, and the cycle collector cannot take a buffer that is in use.
 * The GIL guards all that is declared here.
 */
#ifndef MCAX_PYTHON_CORE_H
#define MCAX_PYTHON_CORE_H

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <mcax.h>
#include <stdbool.h>

/* What every capsule points to begins with this. */
struct object {
    struct context *context;
};

struct context {
    struct object object;
    PyObject *capsule;
    mcax_t *mcax;
    unsigned generation; /* of the process that opened it */
    bool is_closed, is_quiet;
    PyObject *lent;             /* a dict: what holds each region's memory */
    PyObject *add_event;        /* takes what the callbacks were given */
    struct completion *orphans; /* a ring of those that were dropped unfinished, by its last */
};

struct completion {
    struct object object;
    mcax_completion_t *done;
    PyObject *held; /* a list: what its operations use */
    bool is_in_use; /* by a thread that has let go of the GIL */
    struct completion *next;
};

struct remote {
    struct object object;
    mcax_remote_t *remote;
};

/* Evaluates the call without the GIL. */
#define UNLOCKED(call)                               \
    __extension__({                                  \
        PyThreadState *state_ = PyEval_SaveThread(); \
        mcax_status_t status_ = (call);              \
        PyEval_RestoreThread(state_);                \
        status_;                                     \
    })

#define FUNCTION(name) static PyObject *py_##name(PyObject *module __attribute__((unused)), PyObject *args)
#define EXPORT(name)                         \
    {                                        \
#name, py_##name, METH_VARARGS, NULL \
    }

/* ---- module.c ---- */

/* Both give NULL. */
PyObject *raise_text(mcax_status_t status, const char *text);
PyObject *raise_status(mcax_status_t status);
/* None, or raises. */
PyObject *result_of(mcax_status_t status);
/* For a call that waits: True, False for MCAX_TIMEOUT, or raises. */
PyObject *is_over(mcax_status_t status);

/* Converters for PyArg_ParseTuple's "O&". */
int as_number(PyObject *object, uint64_t *number);
int as_address(PyObject *object, void **address);
int as_object(PyObject *capsule, void **object);
/* Also refuses one whose context is closed. */
int as_open(PyObject *capsule, void **object);

/* Makes a zeroed object that holds `context`, unless that is NULL. The destructor ends with object_free. */
PyObject *capsule_new(struct context *context, size_t size, PyCapsule_Destructor destructor);
void *object_of(PyObject *capsule);
void object_free(struct object *object);

/* ---- context.c ---- */

extern PyMethodDef context_functions[];
void count_fork(void);
/* In a forked child nothing of it may be touched, not even to free it. */
bool is_inherited(const struct context *context);

/* ---- completion.c ---- */

extern PyMethodDef completion_functions[];
/* Frees those among the first `count` that have finished. */
void orphans_reap(struct context *context, size_t count);
/* Makes `completion` this thread's until completion_started, and keeps `keeper` until it has finished. */
bool completion_start(struct completion *completion, PyObject *keeper);
PyObject *completion_started(struct completion *completion, mcax_status_t status);

/* ---- The others ---- */

extern PyMethodDef message_functions[], region_functions[], remote_functions[], buffer_functions[];
extern PyType_Spec memory_spec;
extern PyTypeObject *memory_type;

#endif
