/* Writes the key to standard output, and detects when the pipeline that read it has ended. */
#include "../tool.h"
#include "serve.h"

#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

/*
 * A reader such as `head -1` closes the pipe before the fetch behind it connects, so the server waits this long after
 * the close. It is also the interval between calls of probe_pipe.
 */
enum { GRACE_SECONDS = 5 };

static int stdout_events(void)
{
    struct pollfd output = {.fd = STDOUT_FILENO, .events = POLLOUT};
    return poll(&output, 1, 0) > 0 ? output.revents : 0;
}

static bool has_closed_pipe(const struct reader *reader)
{
    return reader->is_piped && (stdout_events() & (POLLERR | POLLHUP));
}

int reader_write_key(struct reader *reader, const char *key)
{
    int length = dprintf(STDOUT_FILENO, "%s\n", key);
    if (length < 0)
        return tool_fail("cannot write the key to standard output: %m");

    struct stat output;
    *reader = (struct reader){
        .is_piped = fstat(STDOUT_FILENO, &output) == 0 && (S_ISFIFO(output.st_mode) || S_ISSOCK(output.st_mode)),
        .bytes_sent = (size_t)length,
        .idle_since = tool_now(),
        .last_probe = tool_now(),
    };
    return TOOL_OK;
}

bool reader_left_key_unread(const struct reader *reader)
{
    int unread;
    return has_closed_pipe(reader) && ioctl(STDOUT_FILENO, FIONREAD, &unread) == 0 &&
           (size_t)unread >= reader->bytes_sent;
}

void reader_on_fetch_begin(struct reader *reader)
{
    reader->may_be_a_fetch = reader->may_be_a_fetch || !has_closed_pipe(reader);
}

void reader_on_fetch_end(struct reader *reader)
{
    reader->idle_since = tool_now();
}

/*
 * A relay such as ssh or tee finds that the program behind it has exited only when it next writes, so send it a space
 * to pass on. `mcax fetch` ignores white space around the key.
 */
static void probe_pipe(struct reader *reader)
{
    reader->last_probe = tool_now();
    if (reader->is_piped && stdout_events() == POLLOUT && write(STDOUT_FILENO, " ", 1) == 1)
        reader->bytes_sent++;
}

bool reader_has_given_up(struct reader *reader)
{
    if (has_closed_pipe(reader))
        return reader->may_be_a_fetch || tool_now() - reader->idle_since > GRACE_SECONDS;

    reader->idle_since = tool_now();
    if (tool_now() - reader->last_probe > GRACE_SECONDS)
        probe_pipe(reader);
    return false;
}
