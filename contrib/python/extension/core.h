/*
 * mcax._core, the private extension module: thin wrappers of the C API, which _core.pyi lists.
 *
 * A buffer is passed as a tuple (keepalive, address, size), where `keepalive` is a Python object that keeps the memory
 * valid. Each C object is a capsule that holds a reference to its context's capsule. So reference counts alone decide
 * the order of destruction, and the cycle collector, which cannot see into a capsule, cannot free a buffer that is in
 * use.
 *
 * The GIL guards everything that is declared here, except a context's events and the log's queue.
 */
#ifndef MCAX_PYTHON_CORE_H
#define MCAX_PYTHON_CORE_H

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <mcax.h>
#include <stdbool.h>

/* How long a context waits for its peers to confirm the close, when it is collected or the program is exiting. */
enum { EXIT_TIMEOUT_MS = 2000 };

/* The first member of every struct that a capsule points to. */
struct object {
    struct context *context;
};

struct context {
    struct object object;
    PyObject *capsule;
    mcax_t *mcax;
    unsigned generation;                       /* the fork count at open; see is_inherited */
    bool is_closed;                            /* mcax_shutdown has been called, so nothing new may start */
    bool is_quiesced;                          /* mcax_shutdown has succeeded, so the library uses no buffer any more */
    PyObject *region_buffers;                  /* a dict of the keepalive of each registered region */
    PyObject *add_event;                       /* a callable that queues an event for Python's callbacks */
    struct event *oldest_event, *newest_event; /* those that have yet to go to add_event; see callback.c */
    bool has_lost_event;                       /* there was no memory for one */
    struct completion *dropped; /* the tail of a circular list of completions that were collected unfinished */
    struct context *next_open;  /* in the list of contexts that have not quiesced; see shut_down_at_exit */
};

struct completion {
    struct object object;
    mcax_completion_t *done;
    PyObject *keepalives;    /* a list of the objects that its operations use */
    size_t started;          /* how many operations have been started since a wait last found none unfinished */
    bool is_in_use;          /* a thread is calling the library with it, perhaps without the GIL */
    struct completion *next; /* in the context's `dropped` list */
};

struct region {
    struct object object;
    mcax_region_t *region; /* NULL while a thread deregisters it, and afterwards */
    PyObject *name;        /* its key in the context's `region_buffers`; NULL once deregistered */
    unsigned callers;      /* how many threads are calling the library with it, without the GIL */
    bool is_closing;       /* no new call may use it */
    bool is_temporary;     /* it is deregistered when its capsule is collected */
};

struct remote {
    struct object object;
    mcax_remote_t *remote;
};

/* Evaluates the call without the GIL. */
#define WITHOUT_GIL(call)                            \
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

/* Raise the exception class of `status`, with `text`, or with mcax_last_error and its peer. Both return NULL. */
PyObject *raise_text(mcax_status_t status, const char *text);
PyObject *raise_status(mcax_status_t status);
/* Returns None for MCAX_OK, and otherwise raises. */
PyObject *none_or_raise(mcax_status_t status);
/* For a call that waits: returns True for MCAX_OK and False for MCAX_TIMEOUT, and otherwise raises. */
PyObject *wait_result(mcax_status_t status);

/* Converters for PyArg_ParseTuple's "O&". */
int as_number(PyObject *object, uint64_t *number);
int as_address(PyObject *object, void **address);
int as_object(PyObject *capsule, void **object);
/* Like as_object, but also raises if the object's context is closed. */
int as_open(PyObject *capsule, void **object);

/*
 * Returns a capsule around a zeroed object, which holds a reference to `context` unless that is NULL. To drop that
 * reference, `destructor` must end with object_free.
 */
PyObject *capsule_new(struct context *context, size_t size, PyCapsule_Destructor destructor);
void *object_of(PyObject *capsule);
void object_free(struct object *object);

/* ---- context.c ---- */

extern PyMethodDef context_functions[];
void count_fork(void);
/* Whether the context was opened by a parent process. A forked child must not use it, not even to free it. */
bool is_inherited(const struct context *context);
void shut_down_at_exit(void);

/* ---- completion.c ---- */

extern PyMethodDef completion_functions[];
/* Visits up to `count` dropped completions, and frees those whose operations have finished. */
void reap_dropped_completions(struct context *context, size_t count);
/*
 * These two surround a call that starts an operation. The first reserves `completion` for this thread, and holds a
 * reference to `keepalive` until the operations have finished; on failure it raises and returns false. The second ends
 * the reservation, and returns none_or_raise(status).
 */
bool completion_begin_call(struct completion *completion, PyObject *keepalive);
PyObject *completion_end_call(struct completion *completion, mcax_status_t status);

/* ---- log.c ---- */

extern PyMethodDef log_functions[];
/* The log's callback of every context. It needs no GIL. */
mcax_log_fn log_queue_line;
void log_reset_after_fork(void);
/* Writes the queued lines, and all later ones, to stderr. It needs no GIL. */
void log_end(void);

/* ---- region.c ---- */

/* Like as_open, but also raises if the region is closed, or is being closed. */
int as_region(PyObject *capsule, struct region **region);

/* ---- The others ---- */

extern PyMethodDef buffer_functions[], callback_functions[], memory_functions[], message_functions[], queue_functions[],
    region_functions[], remote_functions[], span_functions[];
extern PyType_Spec memory_spec;
extern PyTypeObject *memory_type;

#endif
