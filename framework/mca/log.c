/* The log, which writes whole lines to stderr. */
#include "mca/internal.h"
#include "mca/text.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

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

void mcax_log(const mcax_instance_t *instance, mcax_log_level_t level, const char *format, ...)
{
    if (!mcax_log_enabled(instance, level))
        return;

    int error = errno;
    char message[TEXT_MAX_LINE];
    va_list arguments;
    va_start(arguments, format);
    size_t message_length = text_format_line(message, format, arguments);
    va_end(arguments);

    char heading[160];
    const mcax_component_info_t *info = &instance->info;
    const char *kind = level == MCAX_LOG_WARNING ? " warning:" : "";
    int heading_length = info->name ? snprintf(heading, sizeof(heading), "mcax[%d] %.32s %.64s:%s ", getpid(),
                                               info->framework, info->name, kind)
                                    : snprintf(heading, sizeof(heading), "mcax[%d]:%s ", getpid(), kind);

    write_line((struct iovec[]){{heading, (size_t)heading_length}, {message, message_length}, {"\n", 1}}, 3);
    errno = error;
}
