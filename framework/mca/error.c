/* Statuses, and each thread's latest error. */
#include "mca/error.h"
#include "mca/text.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/*
 * A thread's buffer is on the heap, since a library loaded with dlopen gets little static thread-local storage. Only
 * the key points to it, so a failure inside another key's destructor gets a new buffer and never a freed one.
 */
static pthread_key_t buffer_key;
static bool has_buffer_key;
static _Thread_local bool lacks_buffer;
static _Thread_local mcax_status_t latest_status;

__attribute__((constructor)) static void create_buffer_key(void)
{
    has_buffer_key = pthread_key_create(&buffer_key, free) == 0;
}

static char *existing_buffer(void)
{
    return has_buffer_key ? pthread_getspecific(buffer_key) : NULL;
}

static char *new_buffer(void)
{
    char *buffer = has_buffer_key ? calloc(1, TEXT_MAX_SENTENCE) : NULL;
    if (buffer && pthread_setspecific(buffer_key, buffer) != 0) {
        free(buffer);
        return NULL;
    }
    return buffer;
}

void mca_error_set(const char *sentence)
{
    char *buffer = existing_buffer();
    if (!buffer && *sentence)
        buffer = new_buffer();
    if (buffer)
        memmove(buffer, sentence, strnlen(sentence, TEXT_MAX_SENTENCE - 1) + 1);
    lacks_buffer = !buffer && *sentence;
}

const char *mcax_last_error(void)
{
    if (lacks_buffer)
        return "out of memory, even for the reason of this failure";
    const char *buffer = existing_buffer();
    return buffer ? buffer : "";
}

char *mca_error_keep(void)
{
    return strdup(mcax_last_error());
}

void mca_error_restore(char *kept)
{
    if (!kept)
        return;
    mca_error_set(kept);
    free(kept);
}

mcax_status_t mca_error_status(void)
{
    return latest_status;
}

mcax_status_t mcax_fail(mcax_status_t status, const char *format, ...)
{
    int error = errno;
    char sentence[TEXT_MAX_SENTENCE];
    va_list arguments;
    va_start(arguments, format);
    text_format_line(sentence, format, arguments);
    va_end(arguments);

    mca_error_set(sentence);
    latest_status = status;
    errno = error;
    return status;
}

mcax_status_t mcax_fail_errno(const char *format, ...)
{
    int error = errno;
    char action[TEXT_MAX_SENTENCE];
    va_list arguments;
    va_start(arguments, format);
    text_format_line(action, format, arguments);
    va_end(arguments);

    char cause[128];
    const char *cause_text = strerror_r(error, cause, sizeof(cause));
    bool lacks_descriptors = error == EMFILE || error == ENFILE || error == ETOOMANYREFS;
    bool lacks_memory = error == ENOMEM || error == ENOBUFS || error == ENOSPC;
    errno = error;
    return mcax_fail(lacks_descriptors || lacks_memory ? MCAX_NO_RESOURCE : MCAX_SYSTEM, "%s: %s%s", action, cause_text,
                     error == EMFILE ? "; raise the limit with ulimit -n" : "");
}

const char *mcax_status_name(mcax_status_t status)
{
#define NAME(status) [-(status)] = #status
    static const char *const names[] = {
        NAME(MCAX_OK),          NAME(MCAX_TIMEOUT),   NAME(MCAX_INVALID), NAME(MCAX_NO_RESOURCE),
        NAME(MCAX_UNREACHABLE), NAME(MCAX_PEER_LOST), NAME(MCAX_REVOKED), NAME(MCAX_DENIED),
        NAME(MCAX_TRUNCATED),   NAME(MCAX_CANCELLED), NAME(MCAX_BUSY),    NAME(MCAX_SYSTEM),
        NAME(MCAX_UNSUPPORTED),
    };
#undef NAME
    unsigned index = -(unsigned)status;
    return index < sizeof(names) / sizeof(names[0]) ? names[index] : "an unknown status";
}

const char *mcax_version(void)
{
    return PACKAGE_VERSION;
}
