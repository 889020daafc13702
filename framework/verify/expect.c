/* The functions behind the EXPECT macros, their failure messages, and the clock. */
#include "role.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define STALE_NAME "a_name_that_only_the_stale_error_has"

static char role_name[32] = "supervisor";
static _Thread_local const char *volatile last_place = "", *volatile last_step = "the start";
static _Thread_local char latest_note[128];

void mark_step(const char *place, const char *text)
{
    last_place = place;
    last_step = text;
}

/* The folders are those of the machine that built the suite, and mean nothing to the user of an installation. */
static const char *without_folders(const char *place)
{
    const char *slash = strrchr(place, '/');
    return slash ? slash + 1 : place;
}

void set_failure_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(latest_note, sizeof latest_note, format, arguments);
    va_end(arguments);
}

/* The handler for REPORT_PLACE_SIGNAL. It uses writev because stdio is not async-signal-safe. */
static void print_last_place(int number)
{
    (void)number;
    const char *words[] = {
        role_name, ": is still in, or has just passed, ", last_step, *latest_note ? "; at " : "", latest_note,
        " [",      without_folders(last_place),           "]\n"};
    struct iovec parts[COUNT_OF(words)];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        parts[i] = (struct iovec){(void *)words[i], strlen(words[i])};
    if (writev(fileno(stderr), parts, COUNT_OF(parts)) < 0)
        _exit(EXIT_FAILURE);
}

void report_as(const char *role)
{
    snprintf(role_name, sizeof role_name, "%s%s", strcmp(role, "lead") == 0 ? "" : "peer ", role);
    EXPECT(sigaction(REPORT_PLACE_SIGNAL, &(struct sigaction){.sa_handler = print_last_place, .sa_flags = SA_RESTART},
                     NULL) == 0);
}

void fail_at(const char *place, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s%s%s [%s]" FAILURE_MARK "%s\n", role_name, text, *latest_note ? "; at " : "", latest_note,
            without_folders(place), mcax_last_error());
    _exit(EXIT_FAILURE);
}

void fail_after_last_step(const char *problem)
{
    fail_at(last_place, "%s, some time after %s", problem, last_step);
}

void skip_case(const char *reason)
{
    fprintf(stderr, "%s\n", reason);
    _exit(EXIT_SKIPPED);
}

void expect_equal(const char *place, const char *what, uint64_t expected, uint64_t actual)
{
    if (actual != expected)
        fail_at(place, "%s is %" PRIu64 ", not %" PRIu64, what, actual, expected);
}

void expect_below(const char *place, const char *what, int64_t limit, int64_t actual)
{
    if (actual >= limit)
        fail_at(place, "%s is %" PRId64 ", not below %" PRId64, what, actual, limit);
}

void expect_text(const char *place, const char *what, const char *expected, const char *actual)
{
    if (!actual || strcmp(actual, expected) != 0)
        fail_at(place, "%s is \"%s\", not \"%s\"", what, actual ? actual : "(NULL)", expected);
}

mcax_status_t expect_status(const char *place, const char *call, mcax_status_t one, mcax_status_t other,
                            mcax_status_t actual)
{
    if (actual != one && actual != other)
        fail_at(place, "%s returned %s, not %s%s%s", call, mcax_status_name(actual), mcax_status_name(one),
                one == other ? "" : " or ", one == other ? "" : mcax_status_name(other));
    return actual;
}

/* Sets this thread's error message to a known text, so that expect_new_error can see whether a call replaced it. */
void plant_stale_error(mcax_t *mcax)
{
    const char *value;
    EXPECT_STATUS(MCAX_INVALID, mcax_get_param(mcax, STALE_NAME, &value));
    EXPECT(strstr(mcax_last_error(), STALE_NAME));
}

void expect_new_error(const char *place, const char *call)
{
    if (strstr(mcax_last_error(), STALE_NAME) || !strchr(mcax_last_error(), ' '))
        fail_at(place, "%s failed without setting an error message", call);
}

int patience_ms(void)
{
    const char *given = getenv("MCAX_TEST_PATIENCE_MS");
    return given ? (int)strtol(given, NULL, 10) : is_full_run() ? 200000 : 20000;
}

int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void sleep_ms(int duration)
{
    int64_t end = now_ms() + duration + 1;
    struct timespec until = {.tv_sec = end / 1000, .tv_nsec = end % 1000 * 1000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
        continue;
}
