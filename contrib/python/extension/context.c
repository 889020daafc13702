/* Opening, closing and inspecting a context; its peers. */
#include "core.h"

#include <stdlib.h>

static unsigned generation;
static struct context *open_contexts;

void count_fork(void)
{
    generation++;
    open_contexts = NULL;
}

bool is_inherited(const struct context *context)
{
    return context->generation != generation;
}

/*
 * Runs once the interpreter has ended. So every atexit handler still finds its contexts open, and a daemon thread that
 * waits in the library never returns to Python to raise. The buffers are still valid: a context that has not quiesced
 * never releases them.
 */
void shut_down_at_exit(void)
{
    log_end();
    for (const struct context *context = open_contexts; context; context = context->next_open)
        mcax_shutdown(context->mcax, EXIT_TIMEOUT_MS);
    open_contexts = NULL;
}

static void mark_quiesced(struct context *context)
{
    context->is_quiesced = true;
    struct context **link = &open_contexts;
    while (*link && *link != context)
        link = &(*link)->next_open;
    if (*link)
        *link = context->next_open;
}

/* A context that has not quiesced is leaked, since a peer may still write to its registered buffers. */
static void context_destroy(PyObject *capsule)
{
    struct context *context = object_of(capsule);
    if (is_inherited(context) || (context->mcax && !context->is_quiesced))
        return;
    mcax_close(context->mcax, 0);
    Py_XDECREF(context->region_buffers);
    Py_DECREF(context->add_event);
    free(context);
}

static bool open_with(struct context *context, PyObject *list)
{
    Py_ssize_t count = PyList_Size(list), i = 0;
    const char **settings = PyMem_Calloc((size_t)count + 1, sizeof *settings);
    if (!settings)
        return PyErr_NoMemory();
    while (i < count && PyArg_Parse(PyList_GetItem(list, i), "y", &settings[i]))
        i++;
    mcax_status_t status =
        i == count ? WITHOUT_GIL(mcax_open_with_log(settings, log_queue_line, NULL, &context->mcax)) : MCAX_OK;
    PyMem_Free((void *)settings);
    return status == MCAX_OK ? i == count : raise_status(status) != NULL;
}

FUNCTION(open)
{
    PyObject *settings, *add_event;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &settings, &add_event))
        return NULL;
    PyObject *capsule = capsule_new(NULL, sizeof(struct context), context_destroy);
    if (!capsule)
        return NULL;
    struct context *context = object_of(capsule);
    *context = (struct context){{context},
                                capsule,
                                .generation = generation,
                                .region_buffers = PyDict_New(),
                                .add_event = Py_NewRef(add_event)};
    PyObject *result = context->region_buffers && open_with(context, settings)
                           ? Py_BuildValue("Osis", capsule, mcax_address(context->mcax), mcax_port(context->mcax),
                                           mcax_host_port(context->mcax))
                           : NULL;
    if (context->mcax) {
        context->next_open = open_contexts;
        open_contexts = context;
    }
    Py_DECREF(capsule);
    return result;
}

FUNCTION(shutdown)
{
    PyObject *capsule;
    int timeout_ms;
    struct context *context = PyArg_ParseTuple(args, "Oi", &capsule, &timeout_ms) ? object_of(capsule) : NULL;
    if (!context)
        return NULL;
    if (is_inherited(context))
        Py_RETURN_TRUE;
    context->is_closed = true;
    mcax_status_t status = WITHOUT_GIL(mcax_shutdown(context->mcax, timeout_ms));
    if (status == MCAX_OK) {
        mark_quiesced(context);
        reap_dropped_completions(context, SIZE_MAX);
        PyDict_Clear(context->region_buffers);
    }
    return wait_result(status);
}

/* ---- Inspection ---- */

/* Takes the capsule of any object, and tells the state of its context without calling the library. */
FUNCTION(context_state)
{
    PyObject *capsule;
    const struct object *object = PyArg_ParseTuple(args, "O", &capsule) ? object_of(capsule) : NULL;
    if (!object)
        return NULL;
    const struct context *context = object->context;
    return PyUnicode_FromString(is_inherited(context)  ? "inherited"
                                : context->is_quiesced ? "closed"
                                : context->is_closed   ? "closing"
                                                       : "open");
}

/* Each of these returns the entry at an index, or None past the end of its list. */
FUNCTION(component)
{
    struct context *context;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "O&n", as_open, &context, &index))
        return NULL;
    const mcax_component_info_t *info = mcax_component_info(context->mcax, (size_t)index);
    return info ? Py_BuildValue("yyyyiy", info->framework, info->name, info->version, info->file, info->priority,
                                info->unused_because)
                : Py_NewRef(Py_None);
}

FUNCTION(parameter)
{
    struct context *context;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "O&n", as_open, &context, &index))
        return NULL;
    const mcax_param_info_t *info = mcax_param_info(context->mcax, (size_t)index);
    return info ? Py_BuildValue("yyyyyyyi", info->name, info->value, info->source, info->type, info->allowed,
                                info->default_text, info->help, info->level)
                : Py_NewRef(Py_None);
}

FUNCTION(parameter_file)
{
    struct context *context;
    Py_ssize_t index;
    if (!PyArg_ParseTuple(args, "O&n", as_open, &context, &index))
        return NULL;
    const char *path = mcax_param_file(context->mcax, (size_t)index);
    return path ? Py_BuildValue("(y)", path) : Py_NewRef(Py_None);
}

FUNCTION(counter)
{
    struct context *context;
    Py_ssize_t index;
    uint64_t value;
    if (!PyArg_ParseTuple(args, "O&n", as_open, &context, &index))
        return NULL;
    const mcax_counter_info_t *info = mcax_counter_info(context->mcax, (size_t)index);
    if (!info)
        Py_RETURN_NONE;
    mcax_status_t status = mcax_get_counter(context->mcax, info->name, &value);
    return status == MCAX_OK ? Py_BuildValue("yK", info->name, value) : raise_status(status);
}

struct sliced_wait {
    struct object object;
    mcax_sliced_wait_t *wait;
};

static void sliced_wait_destroy(PyObject *capsule)
{
    struct sliced_wait *sliced = object_of(capsule);
    if (!is_inherited(sliced->object.context))
        mcax_sliced_wait_end(sliced->wait);
    object_free(&sliced->object);
}

/* Takes the capsule of any object of the context. The wait ends when the capsule that this returns is dropped. */
FUNCTION(sliced_wait)
{
    struct object *object;
    int waited_ms;
    if (!PyArg_ParseTuple(args, "O&i", as_object, &object, &waited_ms))
        return NULL;
    PyObject *capsule = capsule_new(object->context, sizeof(struct sliced_wait), sliced_wait_destroy);
    if (!capsule)
        return NULL;
    struct sliced_wait *sliced = object_of(capsule);
    mcax_status_t status = mcax_sliced_wait_begin(object->context->mcax, waited_ms, &sliced->wait);
    if (status == MCAX_OK)
        return capsule;
    Py_DECREF(capsule);
    return raise_status(status);
}

/* It works on a context that is closing too, whose report says what holds that up. */
FUNCTION(report)
{
    struct context *context;
    const char *format;
    char *text;
    if (!PyArg_ParseTuple(args, "O&s", as_object, &context, &format))
        return NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_report(context->mcax, format, &text));
    if (status != MCAX_OK)
        return raise_status(status);
    PyObject *result = PyUnicode_FromString(text);
    free(text);
    return result;
}

/* ---- Peers ---- */

FUNCTION(connect)
{
    struct completion *completion;
    const char *address;
    PyObject *result;
    if (!PyArg_ParseTuple(args, "O&sY", as_open, &completion, &address, &result) ||
        !completion_begin_call(completion, result))
        return NULL;
    mcax_peer_t *peer = (void *)PyByteArray_AsString(result);
    return completion_end_call(
        completion, WITHOUT_GIL(mcax_connect(completion->object.context->mcax, address, peer, completion->done)));
}

FUNCTION(connect_rank)
{
    struct completion *completion;
    uint64_t wanted;
    PyObject *result;
    if (!PyArg_ParseTuple(args, "O&O&Y", as_open, &completion, as_number, &wanted, &result) ||
        !completion_begin_call(completion, result))
        return NULL;
    uint32_t rank = wanted > UINT32_MAX ? UINT32_MAX : (uint32_t)wanted;
    mcax_peer_t *peer = (void *)PyByteArray_AsString(result);
    return completion_end_call(
        completion, WITHOUT_GIL(mcax_connect_rank(completion->object.context->mcax, rank, peer, completion->done)));
}

FUNCTION(join)
{
    struct context *context;
    int timeout_ms;
    uint32_t rank, size;
    if (!PyArg_ParseTuple(args, "O&i", as_open, &context, &timeout_ms))
        return NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_join(context->mcax, &rank, &size, timeout_ms));
    return status == MCAX_OK ? Py_BuildValue("II", rank, size) : wait_result(status);
}

FUNCTION(disconnect)
{
    struct context *context;
    uint64_t peer;
    if (!PyArg_ParseTuple(args, "O&O&", as_open, &context, as_number, &peer))
        return NULL;
    return none_or_raise(WITHOUT_GIL(mcax_disconnect(context->mcax, peer)));
}

FUNCTION(transport)
{
    struct context *context;
    uint64_t peer;
    if (!PyArg_ParseTuple(args, "O&O&", as_open, &context, as_number, &peer))
        return NULL;
    return Py_BuildValue("s", mcax_peer_transport(context->mcax, peer));
}

PyMethodDef context_functions[] = {
    EXPORT(open),      EXPORT(shutdown),      EXPORT(component),    EXPORT(parameter),   EXPORT(parameter_file),
    EXPORT(counter),   EXPORT(connect),       EXPORT(connect_rank), EXPORT(join),        EXPORT(disconnect),
    EXPORT(transport), EXPORT(context_state), EXPORT(report),       EXPORT(sliced_wait), {0},
};
