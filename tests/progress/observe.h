/* What the kernel can tell about threads and processes. Cases are judged by these counts, and not by elapsed time. */
#ifndef TESTS_PROGRESS_OBSERVE_H
#define TESTS_PROGRESS_OBSERVE_H

#include "verify/harness.h"

/* How often this process's only progress thread has gone to sleep. */
int64_t progress_thread_sleeps(void);
/* Waits until the other side's main thread is blocked in the kernel. */
void await_other_side_asleep(const struct side *side);
/* The process's CPU time in microseconds. 0 is this process. */
int64_t cpu_time_of(pid_t pid);
/* The calling thread's page faults, and its calls of sched_yield. */
int64_t own_page_faults(void);
int64_t own_yields(void);

#endif
