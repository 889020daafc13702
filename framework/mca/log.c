/* The log, which writes whole lines to stderr or passes them to the application's callback. */
#include "mca/internal.h"
#include "mca/text.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { MAX_HEADING = 320 };

/*
 * Uses one writev, so that lines from different threads and processes do not interleave. If stderr is a pipe with no
 * reader, the SIGPIPE that this raises is blocked and discarded.
 */
static void write_line(const struct iovec *parts, int count)
{
    sigset_t sigpipe, old_mask, pending;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &old_mask);
    sigpending(&pending);

    if (TEMP_FAILURE_RETRY(writev(STDERR_FILENO, parts, count)) < 0 && errno == EPIPE &&
        !sigismember(&pending, SIGPIPE))
        TEMP_FAILURE_RETRY(sigtimedwait(&sigpipe, NULL, &(struct timespec){0}));

    pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
}

bool mcax_log_enabled(const mcax_instance_t *instance, mcax_log_level_t level)
{
    return (int)level <= instance->mca->config.verbose;
}

/* Such as "2027-01-04T17:00:22.123456Z". */
static size_t format_time(char *text, size_t size)
{
    struct timespec now;
    struct tm date;
    clock_gettime(CLOCK_REALTIME, &now);
    mcax_guard_stdio(); /* glibc's first conversion reads the time zone's file, even for UTC */
    const bool has_date = gmtime_r(&now.tv_sec, &date) != NULL;
    mcax_unguard_stdio(-1);
    const size_t length = has_date ? strftime(text, size, "%Y-%m-%dT%H:%M:%S", &date) : 0;
    return length + (size_t)snprintf(text + length, size - length, ".%06dZ", (int)(now.tv_nsec / 1000));
}

/* All that precedes the message. docs/monitoring.md describes it. */
static size_t format_heading(char heading[MAX_HEADING], const mcax_instance_t *instance, mcax_log_level_t level)
{
    const struct identity *identity = &instance->mca->log.identity;
    char rank[24] = "", component[100] = "";
    if (identity->rank != NO_RANK)
        snprintf(rank, sizeof rank, " rank %d", identity->rank);
    if (instance->info.name)
        snprintf(component, sizeof component, " %.32s %.64s", instance->info.framework, instance->info.name);
    const size_t length = format_time(heading, MAX_HEADING);
    return length + (size_t)snprintf(heading + length, MAX_HEADING - length, " %s%s mcax[%d]%s:%s ",
                                     identity_printable_host(identity->host_name).text, rank, getpid(), component,
                                     level == MCAX_LOG_WARNING ? " warning:" : "");
}

/*
 * Returns false if the line is for stderr. That includes a line of the parent's context in a forked child, where the
 * mutex may be held by a thread that no longer exists, and a line that the callback itself has caused.
 */
static bool pass_to_callback(struct log *log, mcax_log_level_t level, const char *line)
{
    if (log->identity.pid != getpid() || pthread_mutex_lock(&log->mutex) != 0)
        return false;
    const struct log_target target = log->target;
    if (target.callback)
        target.callback(target.arg, (int)level, line);
    pthread_mutex_unlock(&log->mutex);
    return target.callback != NULL;
}

void mcax_log(const mcax_instance_t *instance, mcax_log_level_t level, const char *format, ...)
{
    if (level == MCAX_LOG_WARNING && !instance->info.name && instance->mca->log.is_opening)
        level = log_level_for_settings(&instance->mca->log);
    if (!mcax_log_enabled(instance, level))
        return;

    int error = errno;
    char line[MAX_HEADING + TEXT_MAX_LINE];
    size_t length = format_heading(line, instance, level);
    errno = error; /* for %m */
    va_list arguments;
    va_start(arguments, format);
    length += text_format_line(line + length, format, arguments);
    va_end(arguments);

    /* A write is a cancellation point, as is much of what a callback does, and the caller may hold locks. */
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    if (!pass_to_callback(&instance->mca->log, level, line))
        write_line((struct iovec[]){{line, length}, {"\n", 1}}, 2);
    pthread_setcancelstate(cancel_state, NULL);
    errno = error;
}

void log_open(struct log *log, struct log_target target)
{
    *log = (struct log){identity_of_process(), true, PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP, target};
}

void log_close(struct log *log)
{
    pthread_mutex_destroy(&log->mutex);
}

mcax_status_t log_redirect(struct log *log, struct log_target target)
{
    if (log->identity.pid != getpid())
        return mcax_fail(MCAX_INVALID, "the context belongs to the parent of this process; after a fork, the child "
                                       "must open one of its own");
    if (pthread_mutex_lock(&log->mutex) != 0)
        return mcax_fail(MCAX_INVALID, "the log's callback cannot replace itself; call mcax_on_log from outside it");
    log->target = target;
    pthread_mutex_unlock(&log->mutex);
    return MCAX_OK;
}
