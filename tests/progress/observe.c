/* Reads the kernel's counters, and counts calls of sched_yield by replacing that function. */
#include "observe.h"

#include <glob.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_LINE = 256 };

/* Finds the line that starts with `prefix`, and returns the rest of it. Returns NULL if the thread has ended. */
static const char *read_status(const char *path, const char *prefix, char line[MAX_LINE])
{
    FILE *file = fopen(path, "re");
    if (!file)
        return NULL;
    bool is_found = false;
    while (!is_found && fgets(line, MAX_LINE, file))
        is_found = strncmp(line, prefix, strlen(prefix)) == 0;
    fclose(file);
    return is_found ? line + strlen(prefix) : NULL;
}

/* Returns -1 until the thread has started and named itself. */
static int64_t read_progress_thread_sleeps(void)
{
    glob_t threads;
    char line[MAX_LINE];
    const char *count = NULL;
    EXPECT_EQUAL(0, glob("/proc/self/task/*/status", 0, NULL, &threads));
    for (size_t i = 0; i < threads.gl_pathc && !count; i++)
        if (read_status(threads.gl_pathv[i], "Name:\tmcax-service", line))
            count = read_status(threads.gl_pathv[i], "voluntary_ctxt_switches:", line);
    globfree(&threads);
    return count ? strtoll(count, NULL, 10) : -1;
}

int64_t progress_thread_sleeps(void)
{
    int64_t sleeps;
    EXPECT_SOON((sleeps = read_progress_thread_sleeps()) >= 0);
    return sleeps;
}

void await_other_side_asleep(const struct side *side)
{
    char path[MAX_LINE], line[MAX_LINE];
    snprintf(path, sizeof path, "/proc/%d/status", side->pid ? side->pid : getppid());
    EXPECT_SOON(read_status(path, "State:\tS", line));
}

int64_t cpu_time_of(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    EXPECT(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &used) == 0);
    return (int64_t)used.tv_sec * 1000000 + used.tv_nsec / 1000;
}

int64_t own_page_faults(void)
{
    struct rusage usage;
    EXPECT(getrusage(RUSAGE_THREAD, &usage) == 0);
    return usage.ru_minflt;
}

static _Thread_local int64_t yields;

/* A sanitizer's own threads call this too, so it must not be instrumented. */
__attribute__((no_sanitize("thread", "address"))) int sched_yield(void)
{
    yields++;
    return (int)syscall(SYS_sched_yield);
}

int64_t own_yields(void)
{
    return yields;
}
