/* Hands out the key, and notices when the pipeline that took it has ended. */
#include "../tool.h"
#include "serve.h"

#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* How long a reader that has left, such as `head -1`, gets to pass the key on; also the time between nudges. */
enum { PATIENCE_SECONDS = 5 };

static int stdout_events(void)
{
    struct pollfd output = {.fd = STDOUT_FILENO, .events = POLLOUT};
    return poll(&output, 1, 0) > 0 ? output.revents : 0;
}

static bool has_left(const struct reader *reader)
{
    return reader->is_piped && (stdout_events() & (POLLERR | POLLHUP));
}

int reader_give_key(struct reader *reader, const char *key)
{
    int length = dprintf(STDOUT_FILENO, "%s\n", key);
    if (length < 0)
        return tool_fail("cannot write the key to standard output: %m");

    struct stat output;
    *reader = (struct reader){
        .is_piped = fstat(STDOUT_FILENO, &output) == 0 && (S_ISFIFO(output.st_mode) || S_ISSOCK(output.st_mode)),
        .bytes_sent = (size_t)length,
        .idle_since = tool_now(),
        .last_nudge = tool_now(),
    };
    return TOOL_OK;
}

bool reader_left_key_unread(const struct reader *reader)
{
    int unread;
    return has_left(reader) && ioctl(STDOUT_FILENO, FIONREAD, &unread) == 0 && (size_t)unread >= reader->bytes_sent;
}

void reader_note_fetch_began(struct reader *reader)
{
    reader->may_be_a_fetch = reader->may_be_a_fetch || !has_left(reader);
}

void reader_note_fetch_ended(struct reader *reader)
{
    reader->idle_since = tool_now();
}

/*
 * A relay such as ssh or tee learns that its own reader has gone only when it next writes, so give it something
 * to write. White space round a key means nothing.
 */
static void nudge(struct reader *reader)
{
    reader->last_nudge = tool_now();
    if (reader->is_piped && stdout_events() == POLLOUT && write(STDOUT_FILENO, " ", 1) == 1)
        reader->bytes_sent++;
}

bool reader_has_given_up(struct reader *reader)
{
    if (has_left(reader))
        return reader->may_be_a_fetch || tool_now() - reader->idle_since > PATIENCE_SECONDS;

    reader->idle_since = tool_now();
    if (tool_now() - reader->last_nudge > PATIENCE_SECONDS)
        nudge(reader);
    return false;
}
