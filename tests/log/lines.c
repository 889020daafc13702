/* Implements lines.h. */
#include "lines.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char collected[16 << 10];

static void collect(void *arg, int level, const char *line)
{
    EXPECT(arg == collected);
    pthread_mutex_lock(&mutex);
    const size_t used = strlen(collected);
    snprintf(collected + used, sizeof collected - used, "%d %s\n", level, line);
    pthread_mutex_unlock(&mutex);
}

void open_collecting(struct side *side, const char *setting)
{
    const char *settings[MAX_SETTINGS + 2] = {0};
    size_t count = 0;
    for (; count < MAX_SETTINGS && this_case->settings[count]; count++)
        settings[count] = this_case->settings[count];
    settings[count] = setting;
    OK(mcax_open_with_log(settings, collect, collected, &side->mcax));
    side->done = new_completion(side);
}

const char *take_lines(void)
{
    static char taken[sizeof collected];
    pthread_mutex_lock(&mutex);
    memcpy(taken, collected, sizeof taken);
    *collected = '\0';
    pthread_mutex_unlock(&mutex);
    return taken;
}

void expect_one_warning(const char *part, const char *other_part)
{
    const char *lines = take_lines();
    EXPECT_PART(part, lines);
    EXPECT_PART(other_part, lines);
    EXPECT(*lines == '0');
    EXPECT_TEXT("\n", strchr(lines, '\n'));
}

const char *text_of(const char *format, ...)
{
    static char texts[8][MAX_TEXT];
    static size_t count;
    char *text = texts[count++ % COUNT_OF(texts)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, MAX_TEXT, format, arguments);
    va_end(arguments);
    return text;
}

const char *own_host_name(void)
{
    static char name[MAX_TEXT];
    EXPECT(gethostname(name, sizeof name) == 0);
    return name;
}

void rename_host(const char *name)
{
    EXPECT(unshare(CLONE_NEWUTS | (geteuid() == 0 ? 0 : CLONE_NEWUSER)) == 0 && sethostname(name, strlen(name)) == 0);
}

void expect_part(const char *place, const char *part, const char *text)
{
    if (!strstr(text, part))
        fail_at(place, "expected \"%s\" in: %s", part, text);
}
