/* `mcax status`: ask.c gets the reports of live contexts, and main.c shows them. */
#ifndef MCAX_STATUS_H
#define MCAX_STATUS_H

#include "../tool.h"

#include <stdbool.h>
#include <sys/types.h>

struct answer {
    pid_t pid;           /* 0 if the process is outside this PID namespace */
    char *text;          /* from malloc; or NULL, and then `silence` says why */
    const char *silence; /* such as "is stopped" */
    bool is_stopped;
    char program[16]; /* as /proc has it, in printable ASCII; or "" */
    int fd;
};

struct answers {
    struct answer *list; /* by rising pid */
    size_t count;
};

/*
 * Sends the request to each of this user's contexts in the process `pid`, or in every process if that is 0. Reports a
 * failure. Free the answers either way.
 */
int ask_contexts(pid_t pid, const char *request, struct answers *answers);
void free_answers(struct answers *answers);

#endif
