/* Checks of what mcax says, in its log and in its errors. */
#ifndef MESSAGES_H
#define MESSAGES_H

#include "verify/harness.h"

/* Sends the log to memory. The harness's own messages still go where they went. */
void begin_log_capture(void);
/* Ends that, and passes on what it took. Returns that text, which lasts until the next call. */
const char *end_log_capture(void);
/* Ends that, and checks that it took just one line, which contains `warning`, or none if that is NULL. */
void expect_log(const char *warning);
/* Checks that mcax_last_error contains `part`, or lacks the rest of it if it begins with '!'. */
void expect_in_error(const char *part);

#endif
