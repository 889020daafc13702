/*
 * Memory from mcax_alloc, and regions. A region stays registered until it is deregistered or its context shuts down,
 * even if its capsule is collected.
 */
#include "core.h"

struct memory {
    PyObject head;
    struct context *context;
    void *address;
    Py_ssize_t size;
};

struct region {
    struct object object;
    mcax_region_t *region; /* NULL while a thread deregisters it, and afterwards */
    PyObject *name;        /* its key in the context's `region_buffers`; NULL once deregistered */
};

PyTypeObject *memory_type;

static int memory_export(PyObject *self, Py_buffer *view, int flags)
{
    const struct memory *memory = (struct memory *)self;
    view->obj = NULL;
    return as_object(memory->context->capsule, &(void *){0})
               ? PyBuffer_FillInfo(view, self, memory->address, memory->size, 0, flags)
               : -1;
}

static Py_ssize_t memory_length(PyObject *self)
{
    return ((struct memory *)self)->size;
}

static void memory_destroy(PyObject *self)
{
    const struct memory *memory = (struct memory *)self;
    if (!is_inherited(memory->context))
        mcax_free(memory->context->mcax, memory->address);
    Py_DECREF(memory->context->capsule);
    PyObject_Free(self);
    Py_DECREF(memory_type);
}

PyType_Spec memory_spec = {
    "mcax.Memory", sizeof(struct memory), .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){
        {Py_tp_doc,
         "Host memory from Context.alloc, with the buffer protocol. It is freed when nothing refers to it any more, "
         "and stays valid after its context is closed."},
        {Py_bf_getbuffer, (void *)memory_export},
        {Py_sq_length, (void *)memory_length},
        {Py_tp_dealloc, (void *)memory_destroy},
        {0},
    }};

FUNCTION(alloc)
{
    struct context *context;
    uint64_t size;
    if (!PyArg_ParseTuple(args, "O&O&", as_open, &context, as_number, &size))
        return NULL;
    struct memory *memory = (struct memory *)PyType_GenericAlloc(memory_type, 0);
    if (!memory)
        return NULL;
    memory->context = context;
    memory->size = (Py_ssize_t)size;
    Py_INCREF(context->capsule);
    mcax_status_t status = WITHOUT_GIL(mcax_alloc(context->mcax, size, &memory->address));
    if (status == MCAX_OK)
        return &memory->head;
    raise_status(status);
    Py_DECREF(memory);
    return NULL;
}

static void region_destroy(PyObject *capsule)
{
    struct region *region = object_of(capsule);
    Py_XDECREF(region->name);
    object_free(&region->object);
}

/* The keepalive is stored before mcax_register, so that the memory is never registered without a reference to it. */
FUNCTION(register)
{
    struct context *context;
    PyObject *keepalive, *name;
    void *address;
    uint64_t size;
    int is_writable;
    if (!PyArg_ParseTuple(args, "O&(OO&O&)pO", as_open, &context, &keepalive, as_address, &address, as_number, &size,
                          &is_writable, &name))
        return NULL;
    PyObject *capsule = capsule_new(context, sizeof(struct region), region_destroy), *result = NULL;
    if (capsule && PyDict_SetItem(context->region_buffers, name, keepalive) == 0) {
        struct region *region = object_of(capsule);
        region->name = Py_NewRef(name);
        mcax_status_t status =
            mcax_register(context->mcax, address, size, MCAX_READ | (is_writable ? MCAX_WRITE : 0), &region->region);
        if (status != MCAX_OK)
            PyDict_DelItem(context->region_buffers, name);
        result =
            status == MCAX_OK ? Py_BuildValue("Os", capsule, mcax_region_key(region->region)) : raise_status(status);
    }
    Py_XDECREF(capsule);
    return result;
}

FUNCTION(deregister)
{
    PyObject *capsule;
    int timeout_ms;
    struct region *region = PyArg_ParseTuple(args, "Oi", &capsule, &timeout_ms) ? object_of(capsule) : NULL;
    if (!region)
        return NULL;
    if (!region->name || is_inherited(region->object.context))
        Py_RETURN_TRUE;
    mcax_region_t *taken = region->region;
    if (!taken)
        return raise_text(MCAX_BUSY, "another thread is closing this region");
    region->region = NULL;
    mcax_status_t status = WITHOUT_GIL(mcax_deregister(taken, timeout_ms));
    if (status != MCAX_OK) {
        region->region = taken;
        return wait_result(status);
    }
    PyObject *name = region->name;
    region->name = NULL;
    if (PyDict_DelItem(region->object.context->region_buffers, name) < 0) /* a shutdown has cleared the dict */
        PyErr_Clear();
    Py_DECREF(name);
    Py_RETURN_TRUE;
}

PyMethodDef region_functions[] = {EXPORT(alloc), EXPORT(register), EXPORT(deregister), {0}};
