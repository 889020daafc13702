/*
 * UCX has one log for the whole process. The lines that mcax's use of UCX causes go to mcax's log, and so never to
 * stdout. Those of any other user of the same libucp go where they would without mcax.
 */
#ifndef UCX_LOG_H
#define UCX_LOG_H

#include <mcax/component.h>

/* A context that uses UCX. The lines go to the log of the oldest such context. */
struct log_sink {
    const mcax_instance_t *instance;
    struct log_sink *prev, *next;
};

/* Any thread may call these. Adding a sink twice, or removing one that was never added, does nothing. */
void log_sink_add(struct log_sink *sink);
void log_sink_remove(struct log_sink *sink);
/* The end of an error message about UCX: how to see its log, or nothing if that is shown already. */
const char *log_hint(void);
/* For library_load. `libucp` is the handle from dlopen, and `is_ours` says that mcax was the first to load it. */
void log_hook(void *libucp, bool is_ours);

#endif
