/*
 * Callbacks. The C callbacks only record an event, and touch nothing of Python's: they run without the GIL, and in a
 * daemon thread perhaps after the interpreter has ended. The Python callbacks run after mcax_progress has returned,
 * which is why those may wait.
 *
 * The Python code lets one thread at a time call `progress` for a context. That guards the context's list of events.
 */
#include "core.h"

#include <stdlib.h>
#include <string.h>

struct event {
    struct event *next;
    enum { MESSAGE, MESSAGE_WITHOUT_DATA, PEER_LOST } kind;
    mcax_message_t message;
    char data[];
};

static void record_event(struct context *context, struct event description, const void *data, size_t size)
{
    struct event *event = malloc(sizeof *event + size);
    if (!event) {
        context->has_lost_event = true;
        return;
    }
    *event = description;
    if (size > 0)
        memcpy(event->data, data, size);
    *(context->oldest_event ? &context->newest_event->next : &context->oldest_event) = event;
    context->newest_event = event;
}

static void record_message(void *context, const mcax_message_t *message, const void *data)
{
    const struct event event = {.kind = data || !message->size ? MESSAGE : MESSAGE_WITHOUT_DATA, .message = *message};
    record_event(context, event, data, data ? message->size : 0);
}

static void record_peer_lost(void *context, mcax_peer_t peer)
{
    record_event(context, (struct event){.kind = PEER_LOST, .message.from = peer}, NULL, 0);
}

/* Passes every recorded event to the context's add_event, and frees it. Returns false, having raised, if any is lost.
 */
static bool hand_over_events(struct context *context)
{
    struct event *event = context->oldest_event;
    bool is_complete = !context->has_lost_event;
    context->oldest_event = NULL;
    context->has_lost_event = false;
    while (event) {
        const mcax_message_t *message = &event->message;
        PyObject *value = event->kind == PEER_LOST
                              ? PyLong_FromUnsignedLongLong(message->from)
                              : Py_BuildValue("KnKy#", message->from, message->size, message->tag,
                                              event->kind == MESSAGE ? event->data : NULL, message->size);
        PyObject *result = value ? PyObject_CallFunctionObjArgs(context->add_event, value, NULL) : NULL;
        is_complete &= result != NULL;
        PyErr_Clear();
        Py_XDECREF(result);
        Py_XDECREF(value);
        struct event *next = event->next;
        free(event);
        event = next;
    }
    return is_complete ||
           raise_text(MCAX_NO_RESOURCE, "out of memory, so a callback's message or lost peer was dropped");
}

FUNCTION(on_message)
{
    struct context *context;
    uint64_t tag;
    int is_wanted;
    if (!PyArg_ParseTuple(args, "O&O&p", as_open, &context, as_number, &tag, &is_wanted))
        return NULL;
    return none_or_raise(mcax_on_message(context->mcax, tag, is_wanted ? record_message : NULL, context));
}

FUNCTION(on_peer_lost)
{
    struct context *context;
    int is_wanted;
    if (!PyArg_ParseTuple(args, "O&p", as_open, &context, &is_wanted))
        return NULL;
    return none_or_raise(mcax_on_peer_lost(context->mcax, is_wanted ? record_peer_lost : NULL, context));
}

/* A `limit` of 0 means none. */
FUNCTION(progress)
{
    struct context *context;
    uint64_t limit;
    int timeout_ms;
    if (!PyArg_ParseTuple(args, "O&O&i", as_open, &context, as_number, &limit, &timeout_ms))
        return NULL;
    mcax_status_t status = WITHOUT_GIL(limit ? mcax_progress_some(context->mcax, limit, timeout_ms)
                                             : mcax_progress(context->mcax, timeout_ms));
    return hand_over_events(context) ? wait_result(status) : NULL;
}

PyMethodDef callback_functions[] = {EXPORT(on_message), EXPORT(on_peer_lost), EXPORT(progress), {0}};
