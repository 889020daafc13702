/*
 * Private to the harness: how the supervisor starts the processes of a case, and how they report back. A process's role
 * is "lead" or a peer's number.
 */
#ifndef VERIFY_ROLE_H
#define VERIFY_ROLE_H

#include "harness.h"

#include <signal.h>
#include <spawn.h>

/*
 * A peer inherits its end of the channel as CHANNEL_FD. A lead that skips its case exits with EXIT_SKIPPED. When a case
 * times out, the supervisor sends REPORT_PLACE_SIGNAL to make each process print its latest step.
 */
enum { CHANNEL_FD = 3, EXIT_SKIPPED = 77, REPORT_PLACE_SIGNAL = SIGQUIT };

/* Every failed expectation writes this text to stderr, where the supervisor looks for it. */
#define FAILURE_MARK "\n    mcax_last_error: "

/* Starts this program as `PROGRAM --role CONFIGURATION CASE ROLE`, for the current configuration and case. */
pid_t spawn_role(const char *role, const posix_spawn_file_actions_t *files, const posix_spawnattr_t *attributes);
/* The same for a configuration and a case that are given by name. */
pid_t spawn_role_of(const char *configuration, const char *case_name, const char *role,
                    const posix_spawn_file_actions_t *files, const posix_spawnattr_t *attributes);

/*
 * In a remote run, this variable holds the command that runs `mcax` on the other machine; on that machine it is empty.
 * RELAY_SIGNAL asks a stand-in to send its peer the signal that is its value; real-time signals keep their order.
 */
#define REMOTE_VARIABLE "MCAX_TEST_REMOTE"
#define RELAY_SIGNAL SIGRTMIN
_Noreturn void stand_in_for_peer(const char *command, const char *role);
/* What `mcax verify --agent` runs. Returns an exit status. */
int run_agent(void);

/* Each sets up a side, calls the case's function for that role, and closes the context. */
void play_lead(void);
void play_peer(unsigned number);

/* Like fail_at, for a problem that belongs to no expectation. It names the one that this thread reached last. */
_Noreturn void fail_after_last_step(const char *problem);
/* Sets the role that this process's failure messages show, and installs the handler for REPORT_PLACE_SIGNAL. */
void report_as(const char *role);

#endif
