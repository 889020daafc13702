/* mcax.Memory: a block from mcax_alloc, with the buffer protocol. */
#include "core.h"

struct memory {
    PyObject head;
    struct context *context;
    void *address;
    Py_ssize_t size;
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

static PyObject *memory_repr(PyObject *self)
{
    const struct memory *memory = (struct memory *)self;
    return PyUnicode_FromFormat("<mcax.Memory %p: %s%zd byte%s>", self,
                                is_inherited(memory->context) ? "inherited, " : "", memory->size,
                                memory->size == 1 ? "" : "s");
}

static void memory_destroy(PyObject *self)
{
    const struct memory *memory = (struct memory *)self;
    if (!is_inherited(memory->context))
        (void)WITHOUT_GIL(mcax_free(memory->context->mcax, memory->address));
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
        {Py_tp_repr, (void *)memory_repr},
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

PyMethodDef memory_functions[] = {EXPORT(alloc), {0}};
