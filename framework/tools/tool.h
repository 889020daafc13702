/* What the subcommands of the mcax command share. They use the public API alone. */
#ifndef MCAX_TOOL_H
#define MCAX_TOOL_H

#include <getopt.h>
#include <mcax.h>

/* The exit statuses. */
enum { TOOL_OK = 0, TOOL_FAILED = 1, TOOL_BAD_USAGE = 2 };

/* argv[0] is the subcommand. Each `--mca NAME VALUE` has been moved into `settings`, ready for mcax_open. */
int info_main(int argc, char **argv, const char *const *settings);
int serve_main(int argc, char **argv, const char *const *settings);
int fetch_main(int argc, char **argv, const char *const *settings);
int bench_main(int argc, char **argv, const char *const *settings);
int verify_main(int argc, char **argv, const char *const *settings);
int nixl_main(int argc, char **argv, const char *const *settings);

/* Names the subcommand that later messages speak for. */
void tool_set_command(const char *command);

/*
 * Each writes one line to stderr, with all that is unprintable escaped, so a file's name cannot drive the
 * terminal. tool_fail returns TOOL_FAILED; tool_bad_usage points to --help and returns TOOL_BAD_USAGE.
 */
__attribute__((format(printf, 1, 2))) void tool_say(const char *format, ...);
__attribute__((format(printf, 1, 2))) int tool_fail(const char *format, ...);
__attribute__((format(printf, 1, 2))) int tool_bad_usage(const char *format, ...);

/* getopt_long for long options and -h. It returns '?' once it has reported a bad one. */
int tool_next_option(int argc, char **argv, const struct option *options);
/* The exit status for an option that is 'h', which prints `help`, or '?'. */
int tool_help_or_bad_option(int option, const char *help);

/* Closes a context. If a stopped peer holds that up, the process exits with `result` instead. */
void tool_close(mcax_t *mcax, int result);

/* Seconds on a clock that only goes forward. */
double tool_now(void);

/* Such as "512 B", "4 KiB" or "1.5 GiB". Returned by value, so that it can be used within an argument list. */
struct size_text {
    char text[16];
};
struct size_text tool_size_text(double bytes);

#endif
