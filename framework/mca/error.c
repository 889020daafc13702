/* The names of the statuses, and each thread's latest error message. */
#include "mca/error.h"
#include "mca/text.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum audience { FOR_APPLICATION, INTERNAL, AUDIENCES };

/*
 * A thread's messages are on the heap, because a library that is loaded with dlopen gets little static thread-local
 * storage. Only the key points to them, so a failure inside another key's destructor allocates anew and never writes
 * to freed memory.
 */
struct messages {
    char text[AUDIENCES][TEXT_MAX_LINE];
};

static pthread_key_t messages_key;
static bool has_messages_key;
static _Thread_local bool was_lost[AUDIENCES]; /* there was no memory to store the latest message */
static _Thread_local mcax_peer_t concerned[AUDIENCES];
static _Thread_local mcax_status_t latest_status;
_Thread_local unsigned mca_error_depth;

__attribute__((constructor)) static void create_messages_key(void)
{
    has_messages_key = pthread_key_create(&messages_key, free) == 0;
}

static struct messages *existing_messages(void)
{
    return has_messages_key ? pthread_getspecific(messages_key) : NULL;
}

static struct messages *new_messages(void)
{
    struct messages *messages = has_messages_key ? calloc(1, sizeof *messages) : NULL;
    if (messages && pthread_setspecific(messages_key, messages) != 0) {
        free(messages);
        return NULL;
    }
    return messages;
}

static enum audience current_audience(void)
{
    return mca_error_depth > 0 ? INTERNAL : FOR_APPLICATION;
}

static void store_message(enum audience audience, const char *message)
{
    struct messages *messages = existing_messages();
    if (!messages && *message)
        messages = new_messages();
    if (messages)
        memmove(messages->text[audience], message, strnlen(message, TEXT_MAX_LINE - 1) + 1);
    was_lost[audience] = !messages && *message;
}

void mca_error_set(const char *message)
{
    store_message(current_audience(), message);
}

const char *mcax_last_error(void)
{
    if (was_lost[current_audience()])
        return "out of memory, even for the reason of this failure";
    const struct messages *messages = existing_messages();
    return messages ? messages->text[current_audience()] : "";
}

void mca_error_publish(void)
{
    if (mca_error_depth != 1)
        return;
    store_message(FOR_APPLICATION, mcax_last_error());
    concerned[FOR_APPLICATION] = concerned[INTERNAL];
}

mcax_peer_t mcax_last_error_peer(void)
{
    return concerned[current_audience()];
}

mcax_status_t mca_error_concerns(mcax_peer_t peer, mcax_status_t status)
{
    concerned[current_audience()] = peer;
    return status;
}

mcax_status_t mca_fail_joined(mcax_status_t status, mcax_peer_t peer, const char *const *parts)
{
    char message[TEXT_MAX_LINE];
    size_t length = 0;
    for (; *parts; parts++) {
        const size_t size = strnlen(*parts, sizeof message - 1 - length);
        memcpy(message + length, *parts, size);
        length += size;
    }
    message[length] = '\0';
    mca_error_set(message);
    latest_status = status;
    return mca_error_concerns(peer, status);
}

mcax_status_t mca_error_status(void)
{
    return latest_status;
}

mcax_status_t mcax_fail(mcax_status_t status, const char *format, ...)
{
    int error = errno;
    char message[TEXT_MAX_LINE];
    va_list arguments;
    va_start(arguments, format);
    text_format_line(message, format, arguments);
    va_end(arguments);

    mca_error_set(message);
    latest_status = status;
    errno = error;
    return mca_error_concerns(MCAX_ANY_PEER, status);
}

mcax_status_t mcax_fail_errno(const char *format, ...)
{
    int error = errno;
    char action[TEXT_MAX_LINE];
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
