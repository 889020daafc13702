/* Helpers for every subcommand: error messages, option parsing, sizes as text, and the clock. */
#include "tool.h"

#include <locale.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

enum { CLOSE_TIMEOUT_MS = 2000 };

static char command_name[32] = "mcax";

void tool_set_command(const char *command)
{
    snprintf(command_name, sizeof command_name, "mcax %s", command);
}

/*
 * Writes `text` with unprintable characters escaped. The user's locale decides what is printable. It is in effect only
 * within this function, so that it cannot change how settings are parsed.
 */
static void put_escaped(const char *text, FILE *file)
{
    locale_t user_locale = newlocale(LC_CTYPE_MASK, "", (locale_t)0);
    locale_t previous = uselocale(user_locale);

    for (size_t left = strlen(text); left > 0;) {
        wchar_t character;
        size_t length = mbrtowc(&character, text, left, &(mbstate_t){0});
        if (length <= left && iswprint((wint_t)character)) {
            fwrite(text, 1, length, file);
        } else {
            length = 1;
            fprintf(file, "\\x%02x", (unsigned char)*text);
        }
        text += length;
        left -= length;
    }
    uselocale(previous);
    if (user_locale)
        freelocale(user_locale);
}

__attribute__((format(printf, 2, 0))) static void print_message(bool point_to_help, const char *format,
                                                                va_list arguments)
{
    char *text;
    if (vasprintf(&text, format, arguments) < 0)
        text = NULL;

    flockfile(stderr);
    fprintf(stderr, "%s: ", command_name);
    put_escaped(text ? text : "out of memory", stderr);
    if (point_to_help)
        fprintf(stderr, "; see '%s --help'", command_name);
    fputc('\n', stderr);
    funlockfile(stderr);
    free(text);
}

void tool_say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_message(false, format, arguments);
    va_end(arguments);
}

int tool_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_message(false, format, arguments);
    va_end(arguments);
    return TOOL_FAILED;
}

int tool_bad_usage(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_message(true, format, arguments);
    va_end(arguments);
    return TOOL_BAD_USAGE;
}

int tool_next_option(int argc, char **argv, const struct option *options)
{
    int first_unread = optind;
    int option = getopt_long(argc, argv, ":h", options, NULL);
    if (option != '?' && option != ':')
        return option;

    if (option == ':')
        tool_bad_usage("option '%s' needs a value", argv[optind - 1]);
    else if (optind > first_unread && strncmp(argv[optind - 1], "--", 2) == 0)
        tool_bad_usage("unknown option '%s'", argv[optind - 1]);
    else
        tool_bad_usage("unknown option '-%c'", optopt);
    return '?';
}

int tool_help_or_bad_option(int option, const char *help)
{
    if (option != 'h')
        return TOOL_BAD_USAGE;
    puts(help);
    return TOOL_OK;
}

int tool_open(const char *const *settings, const char *const *overrides, mcax_t **mcax)
{
    size_t count = 0, override_count = 0;
    while (settings[count])
        count++;
    while (overrides[override_count])
        override_count++;
    const char **all = calloc(count + override_count + 1, sizeof *all);
    if (!all)
        return tool_fail("out of memory");
    memcpy(all, settings, count * sizeof *all);
    memcpy(all + count, overrides, override_count * sizeof *all);
    const int result = mcax_open(all, mcax) == MCAX_OK ? TOOL_OK : tool_fail("%s", mcax_last_error());
    free(all);
    return result;
}

void tool_close(mcax_t *mcax, int result)
{
    /* After a timeout the library may still use our buffers, so the caller must not go on to free them. */
    if (mcax_close(mcax, CLOSE_TIMEOUT_MS) != MCAX_OK) {
        fflush(stdout);
        _exit(result);
    }
}

double tool_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

struct size_text tool_size_text(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;

    struct size_text size;
    int decimals = unit > 0 && bytes != (double)(int)bytes;
    snprintf(size.text, sizeof size.text, "%.*f %s", decimals, bytes, units[unit]);
    return size;
}
