/*
 * Seeing what goes on. snapshot.c copies the context's state, and json.c, prometheus.c and text.c write a snapshot out.
 * report.c hands that to the application, and status_server.c to `mcax status`. overdue.c logs what stays unfinished.
 *
 * This header has the folder's part of the context.
 */
#ifndef CORE_REPORT_REPORT_H
#define CORE_REPORT_REPORT_H

#include "core/progress/progress.h"
#include "link/fork.h"

struct report {
    unsigned context_number; /* among those that this process has opened, from 1. It is constant */
    int64_t opened_at;       /* likewise */
    pthread_mutex_t mutex;   /* one snapshot is taken at a time. Take it before the context's lock */
    char *folder;            /* report_dir as an absolute path, or NULL. It is constant */
    atomic_bool has_written_file;

    /* status_server.c */
    struct status_server {
        struct private_fd listener, client; /* while `client` is open, the thread serves it */
        pthread_t thread;
        bool must_join;
        struct timer pause;
    } server;

    /* overdue.c */
    struct overdue_scan {
        struct timer timer;
        size_t next_op, next_region; /* where a scan that is under way goes on */
        size_t found;                /* by that scan */
        int64_t oldest_left;         /* the earliest start that it has seen among the rest, or NEVER */
    } scan;
};
DEFINE_PART(report_of, struct report, mcax_t, report);

void report_init(mcax_t *mcax);
void report_destroy(mcax_t *mcax);

/* Checks the parameter report_dir. */
mcax_status_t report_open_folder(mcax_t *mcax);
/* Writes the report into report_dir, if that is set, at the first call only. Call without the lock. */
void report_write_file(mcax_t *mcax);

/* The loop must be open, and the progress thread not yet running. A failure is only logged. */
void status_server_start(mcax_t *mcax);
/* Call without the lock, before the loop is closed. */
void status_server_stop(mcax_t *mcax);

/* The coarse clock was stopped, and something starts now. */
void overdue_on_clock_started(mcax_t *mcax, int64_t now);

#endif
