/* The module's initialisation, its exceptions, the argument converters, and the capsules of its objects. */
#include "core.h"

#include <pthread.h>
#include <stdlib.h>

static PyObject *errors; /* a dict of exception classes, by status */

static PyObject *error_class(mcax_status_t status)
{
    PyObject *key = PyLong_FromLong(status);
    PyObject *type = key ? PyDict_GetItem(errors, key) : NULL;
    Py_XDECREF(key);
    return type ? type : PyExc_RuntimeError;
}

PyObject *raise_text(mcax_status_t status, const char *text)
{
    return PyErr_Format(error_class(status), "%s", text);
}

/* The text and the peer are read before any Python code runs, since that could call the library again. */
static PyObject *last_error(mcax_status_t status)
{
    const mcax_peer_t peer = mcax_last_error_peer();
    PyObject *text = PyUnicode_FromFormat("%s", mcax_last_error());
    PyObject *error = text ? PyObject_CallFunctionObjArgs(error_class(status), text, NULL) : NULL;
    Py_XDECREF(text);
    if (!error || peer == MCAX_ANY_PEER)
        return error;
    PyObject *id = PyLong_FromUnsignedLongLong(peer);
    if (!id || PyObject_SetAttrString(error, "peer", id) < 0)
        Py_CLEAR(error);
    Py_XDECREF(id);
    return error;
}

PyObject *raise_status(mcax_status_t status)
{
    PyObject *error = last_error(status);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

/* Returns the exception for the wait that has just returned False in this thread. */
FUNCTION(last_timeout)
{
    return PyArg_ParseTuple(args, "") ? last_error(MCAX_TIMEOUT) : NULL;
}

PyObject *none_or_raise(mcax_status_t status)
{
    return status == MCAX_OK ? Py_NewRef(Py_None) : raise_status(status);
}

PyObject *wait_result(mcax_status_t status)
{
    return status == MCAX_OK || status == MCAX_TIMEOUT ? PyBool_FromLong(status == MCAX_OK) : raise_status(status);
}

int as_number(PyObject *object, uint64_t *number)
{
    PyObject *integer = PyLong_CheckExact(object) ? Py_NewRef(object) : PyNumber_Index(object);
    if (!integer)
        return 0;
    *number = PyLong_AsUnsignedLongLong(integer);
    Py_DECREF(integer);
    if (*number != UINT64_MAX || !PyErr_Occurred())
        return 1;
    PyErr_Clear();
    PyErr_Format(error_class(MCAX_INVALID), "offsets, sizes, tags and peers must be from 0 to 2**64 - 1, not %S",
                 object);
    return 0;
}

int as_address(PyObject *object, void **address)
{
    *address = PyLong_AsVoidPtr(object);
    return *address || !PyErr_Occurred();
}

void *object_of(PyObject *capsule)
{
    return PyCapsule_GetPointer(capsule, NULL);
}

int as_object(PyObject *capsule, void **object)
{
    const struct object *found = *object = object_of(capsule);
    if (found && is_inherited(found->context))
        return raise_text(MCAX_INVALID, "the context belongs to the parent of this process; open one here") != NULL;
    return found != NULL;
}

int as_open(PyObject *capsule, void **object)
{
    if (!as_object(capsule, object))
        return 0;
    return !((struct object *)*object)->context->is_closed || raise_text(MCAX_INVALID, "the context is closed");
}

/* Objects do not come from Python's allocator, since shut_down_at_exit reads contexts after Python has ended. */
PyObject *capsule_new(struct context *context, size_t size, PyCapsule_Destructor destructor)
{
    struct object *object = calloc(1, size);
    if (!object)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(object, NULL, destructor);
    if (!capsule) {
        free(object);
    } else if (context) {
        object->context = context;
        Py_INCREF(context->capsule);
    }
    return capsule;
}

void object_free(struct object *object)
{
    PyObject *context = object->context->capsule;
    free(object);
    Py_DECREF(context);
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mcax._core", .m_size = -1};
    static PyMethodDef error_functions[] = {EXPORT(last_timeout), {0}};
    PyMethodDef *tables[] = {buffer_functions, callback_functions, completion_functions, context_functions,
                             error_functions,  log_functions,      memory_functions,     message_functions,
                             queue_functions,  region_functions,   remote_functions,     span_functions};
    pthread_atfork(NULL, NULL, count_fork);
    pthread_atfork(NULL, NULL, log_reset_after_fork);
    if (Py_AtExit(shut_down_at_exit) < 0)
        return PyErr_Format(PyExc_ImportError, "Python has no room for another exit function; import mcax earlier");
    PyObject *module = PyModule_Create(&definition);
    bool is_ready =
        module && (errors = PyDict_New()) && (memory_type = (PyTypeObject *)PyType_FromSpec(&memory_spec)) &&
        PyModule_AddObjectRef(module, "errors", errors) == 0 && PyModule_AddType(module, memory_type) == 0 &&
        PyModule_AddIntMacro(module, EXIT_TIMEOUT_MS) == 0 && PyModule_AddIntMacro(module, MCAX_MAX_STRIDES) == 0 &&
        PyModule_AddStringConstant(module, "version", mcax_version()) == 0;
    for (size_t i = 0; is_ready && i < sizeof tables / sizeof tables[0]; i++)
        is_ready = PyModule_AddFunctions(module, tables[i]) == 0;
    if (!is_ready)
        Py_CLEAR(module);
    return module;
}
