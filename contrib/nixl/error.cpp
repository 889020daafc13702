/* Translates mcax's statuses into NIXL's, and writes the plugin's log lines. */
#include "error.h"

#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <mcax/component.h>
#include <string_view>
#include <unistd.h>

namespace mcax_nixl
{

static Status translate(mcax_status_t failure)
{
    switch (failure) {
    case MCAX_PEER_LOST:
    case MCAX_UNREACHABLE:
        return Status::remote_disconnect;
    case MCAX_REVOKED: /* not a disconnect, or NIXL would drop the whole peer for one stale key */
        return Status::not_found;
    case MCAX_INVALID:
    case MCAX_DENIED:
        return Status::invalid;
    case MCAX_CANCELLED:
        return Status::cancelled;
    case MCAX_UNSUPPORTED:
        return Status::unsupported;
    default:
        return Status::backend;
    }
}

Error::Error(mcax_status_t failure) : Error(translate(failure), mcax_last_error())
{
}

constexpr int longest_name = 200, longest_line = 2048;

std::string quoted(const std::string &name)
{
    return "'" + name.substr(0, longest_name) + "'";
}

/* One write, so that the lines of threads and processes do not mix. SIGPIPE from a closed stderr is suppressed. */
static void write_line(const char *line, size_t size)
{
    sigset_t sigpipe, old_mask, pending;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &old_mask);
    sigpending(&pending);
    const timespec no_wait = {};
    if (TEMP_FAILURE_RETRY(write(STDERR_FILENO, line, size)) < 0 && errno == EPIPE && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&sigpipe, nullptr, &no_wait);
    pthread_sigmask(SIG_SETMASK, &old_mask, nullptr);
}

/* Returns the line's new size, and leaves room for a newline. */
static size_t append_escaped(char (&line)[longest_line], size_t size, std::string_view text) noexcept
{
    for (unsigned char byte : text) {
        if (size + sizeof "\\xff\n" > sizeof line)
            break;
        size += snprintf(line + size, sizeof line - size, byte < ' ' || byte == 0x7f ? "\\x%02x" : "%c", byte);
    }
    return size;
}

/* The heading has the time and the host, as that of libmcax's lines does. */
static void log(const char *level, std::string_view text) noexcept
{
    timespec now;
    tm date = {};
    char host[HOST_NAME_MAX + 1] = "?", line[longest_line];
    clock_gettime(CLOCK_REALTIME, &now);
    mcax_guard_stdio(); /* glibc's first conversion reads the time zone's file, even for UTC */
    gmtime_r(&now.tv_sec, &date);
    mcax_unguard_stdio(-1);
    gethostname(host, sizeof host);
    size_t size = strftime(line, sizeof line, "%Y-%m-%dT%H:%M:%S", &date);
    size += snprintf(line + size, sizeof line - size, ".%06ldZ ", now.tv_nsec / 1000);
    size = append_escaped(line, size, host);
    size += snprintf(line + size, sizeof line - size, " mcax[%d] nixl:%s ", getpid(), level);
    size = append_escaped(line, size, text);
    line[size++] = '\n';
    write_line(line, size);
}

void log_info(const std::string &text) noexcept
{
    log("", text);
}

void log_warning(const std::string &text) noexcept
{
    log(" warning:", text);
}

void log_failure(const char *action, const std::string *peer, const char *cause) noexcept
{
    char text[longest_line];
    if (peer)
        snprintf(text, sizeof text, "%s agent '%.*s': %s", action, longest_name, peer->c_str(), cause);
    else
        snprintf(text, sizeof text, "%s: %s", action, cause);
    log(" warning:", text);
}

} // namespace mcax_nixl
