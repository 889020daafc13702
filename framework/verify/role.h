/* Between the supervisor and the processes of a case. */
#ifndef BEHAVIOUR_ROLE_H
#define BEHAVIOUR_ROLE_H

#include "harness.h"

#include <signal.h>
#include <spawn.h>

enum { CHANNEL_FD = 3, EXIT_SKIPPED = 77, WHERE_ARE_YOU = SIGQUIT };

/* Part of what every failed expectation writes. */
#define FAILURE_MARK "\n    mcax_last_error: "

/* Runs this program as `PROGRAM --role CONFIGURATION CASE ROLE`, where ROLE is "lead" or a peer's number. */
pid_t spawn_role(const char *role, const posix_spawn_file_actions_t *files, const posix_spawnattr_t *attributes);

void play_lead(void);
void play_peer(unsigned number);

/* The latest expectation that this thread came to. */
const char *marked_place(void);
/* Names this process in its failures, and makes it answer WHERE_ARE_YOU. */
void report_as(const char *role);

#endif
