/* A context's log: what heads each line, and where the lines go. */
#ifndef MCA_LOG_H
#define MCA_LOG_H

#include "mca/identity.h"

#include <mcax/component.h>
#include <pthread.h>

struct log_target {
    mcax_log_fn *callback; /* NULL for stderr */
    void *arg;
};

struct log {
    struct identity identity; /* constant */
    bool is_opening;          /* within mca_open. Only that writes it, and only the core's own instance reads it */

    /* The mutex guards `target`, and is held while the callback runs. mcax takes no other lock while it holds this. */
    pthread_mutex_t mutex;
    struct log_target target;
};

void log_open(struct log *log, struct log_target target);
void log_close(struct log *log);

/*
 * The level for a complaint about the settings. Every rank of a job would make the same, so only the first on each
 * machine warns. The MCA's own warnings within mca_open are all of that kind, and get this level by themselves.
 */
static inline mcax_log_level_t log_level_for_settings(const struct log *log)
{
    return log->identity.is_first_on_machine ? MCAX_LOG_WARNING : MCAX_LOG_INFO;
}

/* Implements mcax_on_log. */
mcax_status_t log_redirect(struct log *log, struct log_target target);

#endif
