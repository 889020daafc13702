/*
 * Regions. A region stays registered until it is deregistered or its context shuts down, even if its capsule is
 * collected. The exception is a temporary region, which the package makes for one operation. The completion that last
 * uses it, for a batch or for its revocation, keeps its capsule until deregistering it needs no wait.
 */
#include "core.h"

static const char closed_text[] = "the region is closed; register the buffers again";
static const char revoked_text[] = "the region was closed during the wait for its signal";

int as_region(PyObject *capsule, struct region **region)
{
    return as_open(capsule, (void **)region) && (!(*region)->is_closing || raise_text(MCAX_INVALID, closed_text));
}

/* The entry is missing if a shutdown has cleared the dict. An exception may be on its way out, and must survive. */
static void release_buffers(struct region *region)
{
    PyObject *name = region->name, *type, *value, *traceback;
    region->name = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyDict_DelItem(region->object.context->region_buffers, name);
    PyErr_Restore(type, value, traceback);
    Py_DECREF(name);
}

static void region_destroy(PyObject *capsule)
{
    struct region *region = object_of(capsule);
    if (region->is_temporary && region->name && !is_inherited(region->object.context) &&
        mcax_deregister(region->region, 0) == MCAX_OK)
        release_buffers(region);
    Py_XDECREF(region->name);
    object_free(&region->object);
}

/*
 * `ranges` holds an array of mcax_range_t. The keepalive is stored first, so that the memory is never registered
 * without a reference to it.
 */
FUNCTION(register)
{
    struct context *context;
    PyObject *keepalive, *name;
    const char *ranges;
    Py_ssize_t size;
    unsigned access;
    int is_temporary;
    if (!PyArg_ParseTuple(args, "O&Oy#IpO", as_open, &context, &keepalive, &ranges, &size, &access, &is_temporary,
                          &name))
        return NULL;
    PyObject *capsule = capsule_new(context, sizeof(struct region), region_destroy);
    if (!capsule || PyDict_SetItem(context->region_buffers, name, keepalive) < 0) {
        Py_XDECREF(capsule);
        return NULL;
    }
    struct region *region = object_of(capsule);
    region->name = Py_NewRef(name);
    mcax_status_t status = mcax_register_ranges(context->mcax, (const mcax_range_t *)ranges,
                                                (size_t)size / sizeof(mcax_range_t), access, &region->region);
    if (status == MCAX_OK) {
        region->is_temporary = is_temporary;
        return capsule;
    }
    raise_status(status);
    release_buffers(region);
    Py_DECREF(capsule);
    return NULL;
}

FUNCTION(region_key)
{
    struct region *region;
    return PyArg_ParseTuple(args, "O&", as_region, &region) ? PyUnicode_FromString(mcax_region_key(region->region))
                                                            : NULL;
}

FUNCTION(region_state)
{
    PyObject *capsule;
    const struct region *region = PyArg_ParseTuple(args, "O", &capsule) ? object_of(capsule) : NULL;
    return region ? PyUnicode_FromString(!region->name ? "closed" : region->is_closing ? "closing" : "open") : NULL;
}

/* The name may be None. */
FUNCTION(region_name)
{
    struct region *region;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&z", as_region, &region, &name))
        return NULL;
    mcax_status_t status = mcax_region_name(region->region, name);
    return status == MCAX_OK ? Py_NewRef(Py_None) : raise_status(status);
}

/* mcax_deregister frees the region, so it raises BusyError while another thread is in a call with it. */
FUNCTION(deregister)
{
    PyObject *capsule;
    int timeout_ms;
    struct region *region = PyArg_ParseTuple(args, "Oi", &capsule, &timeout_ms) ? object_of(capsule) : NULL;
    if (!region)
        return NULL;
    if (!region->name || is_inherited(region->object.context))
        Py_RETURN_TRUE;
    region->is_closing = true;
    mcax_region_t *taken = region->region;
    if (!taken || region->callers > 0)
        return raise_text(MCAX_BUSY, "another thread is using this region");
    region->region = NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_deregister(taken, timeout_ms));
    if (status != MCAX_OK) {
        region->region = taken;
        return wait_result(status);
    }
    release_buffers(region);
    Py_RETURN_TRUE;
}

/*
 * Revokes the key, which also ends other threads' wait_signal, and starts to wait until deregister would not wait.
 * Raises BusyError while another thread is calling that.
 */
FUNCTION(revoke)
{
    struct completion *completion;
    struct region *region;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "O&O", as_open, &completion, &capsule) || !as_open(capsule, (void **)&region))
        return NULL;
    if (!region->region)
        return raise_text(MCAX_BUSY, "another thread is closing this region");
    if (!completion_begin_call(completion, capsule))
        return NULL;
    region->is_closing = true;
    return completion_end_call(completion, mcax_revoke(region->region, completion->done));
}

/* Returns a tuple of the word's new value, or False. */
FUNCTION(wait_signal)
{
    struct region *region;
    uint64_t offset, value;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&O&O&i", as_object, &region, as_number, &offset, as_number, &value, &timeout_ms))
        return NULL;
    if (region->is_closing || region->object.context->is_closed) /* between two calls of one long wait */
        return raise_text(MCAX_REVOKED, revoked_text);
    region->callers++;
    mcax_status_t status = WITHOUT_GIL(mcax_wait_signal(region->region, offset, &value, timeout_ms));
    region->callers--;
    if (status == MCAX_REVOKED)
        return raise_text(MCAX_REVOKED, revoked_text);
    return status == MCAX_OK ? Py_BuildValue("(K)", value) : wait_result(status);
}

PyMethodDef region_functions[] = {
    EXPORT(register),   EXPORT(region_key), EXPORT(region_state), EXPORT(region_name),
    EXPORT(deregister), EXPORT(revoke),     EXPORT(wait_signal),  {0},
};
