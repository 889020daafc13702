/*
 * Runs a case's processes with descriptors 0 to 2 closed, as a daemon has them, and checks that they stay closed.
 *
 * The harness's own messages still reach the supervisor, because the streams stdout and stderr are first moved to other
 * descriptors. What is written straight to descriptor 2 is lost, and that includes the library's log.
 */
#ifndef VERIFY_CLOSED_STDIO_H
#define VERIFY_CLOSED_STDIO_H

#include <spawn.h>

/* This variable says when each process closes them. With any other value, such as "open", they stay open. */
#define STDIO_VARIABLE "MCAX_TEST_STDIO"
#define STDIO_CLOSED_AT_START "closed"
#define STDIO_CLOSED_AFTER_OPEN "closed-late" /* after the first open_context */

void close_stdio(void);
/* Calls close_stdio if STDIO_VARIABLE has this value, and they have never been closed. */
void close_stdio_if_asked(const char *when);
/* For a case that uses descriptor 1 or 2 itself: opens them again, if need be, for the rest of this process. */
void keep_stdio_open(void);
/* Adds what makes a spawned process start with all three open. Call it before adding any other action. */
void pass_on_stdio(posix_spawn_file_actions_t *files);

/* If close_stdio has closed them, checks that none has become a file since. */
void expect_stdio_still_closed(void);

#endif
