/* A context's log: what heads each line, and where the lines go. */
#ifndef MCA_LOG_H
#define MCA_LOG_H

#include "mca/identity.h"

#include <mcax.h>
#include <pthread.h>

struct log_target {
    mcax_log_fn *callback; /* NULL for stderr */
    void *arg;
};

struct log {
    struct identity identity; /* constant */

    /* The mutex guards `target`, and is held while the callback runs. mcax takes no other lock while it holds this. */
    pthread_mutex_t mutex;
    struct log_target target;
};

void log_open(struct log *log, struct log_target target);
void log_close(struct log *log);
/* Implements mcax_on_log. */
mcax_status_t log_redirect(struct log *log, struct log_target target);

#endif
