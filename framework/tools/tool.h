/*
 * What the subcommands of the mcax command share. They use only the public API. A subcommand with several files has a
 * folder of its own.
 */
#ifndef MCAX_TOOL_H
#define MCAX_TOOL_H

#include <getopt.h>
#include <mcax.h>

/* The exit statuses. */
enum { TOOL_OK = 0, TOOL_FAILED = 1, TOOL_BAD_USAGE = 2 };

/* argv[0] is the subcommand. Each `--mca NAME VALUE` has been moved into `settings`, ready for mcax_open. */
int info_main(int argc, char **argv, const char *const *settings);
int status_main(int argc, char **argv, const char *const *settings);
int serve_main(int argc, char **argv, const char *const *settings);
int fetch_main(int argc, char **argv, const char *const *settings);
int bench_main(int argc, char **argv, const char *const *settings);
int verify_main(int argc, char **argv, const char *const *settings);
int nixl_main(int argc, char **argv, const char *const *settings);

/* Sets the subcommand's name for the prefix of later messages, as in "mcax serve: ". */
void tool_set_command(const char *command);

/*
 * Each writes one line to stderr. Unprintable characters are escaped, so that a file name cannot inject terminal escape
 * sequences. tool_fail returns TOOL_FAILED; tool_bad_usage points to --help and returns TOOL_BAD_USAGE.
 */
__attribute__((format(printf, 1, 2))) void tool_say(const char *format, ...);
__attribute__((format(printf, 1, 2))) int tool_fail(const char *format, ...);
__attribute__((format(printf, 1, 2))) int tool_bad_usage(const char *format, ...);

/* getopt_long for long options and -h. It returns '?' once it has reported a bad one. */
int tool_next_option(int argc, char **argv, const struct option *options);
/*
 * Handles the two options that end a subcommand, and returns the exit status: 'h' prints `help`, and '?' is bad usage.
 */
int tool_help_or_bad_option(int option, const char *help);

/* Opens a context with `settings` and then `overrides`, which both end with NULL. Reports a failure. */
int tool_open(const char *const *settings, const char *const *overrides, mcax_t **mcax);
/*
 * Closes a context. If that fails or times out, as with a stopped peer, the process exits with `result` instead of
 * returning.
 */
void tool_close(mcax_t *mcax, int result);

/* Seconds on the monotonic clock. */
double tool_now(void);

/* Such as "512 B", "4 KiB" or "1.5 GiB". Returned by value, so that it can be used within an argument list. */
struct size_text {
    char text[16];
};
struct size_text tool_size_text(double bytes);

#endif
