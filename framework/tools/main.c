/* The mcax command: extracts the --mca settings, which every subcommand accepts, and runs the named subcommand. */
#include "tool.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct command {
    const char *name;
    int (*run_command)(int argc, char **argv, const char *const *settings);
    const char *summary;
} commands[] = {
    {"info", info_main, "List the components, parameters and counters"},
    {"status", status_main, "Show what a running program's contexts are doing, or list them"},
    {"serve", serve_main, "Print a key to a file or folder, or give it a name, and serve it"},
    {"fetch", fetch_main, "Copy that file or folder, by its name or with its key from standard input"},
    {"bench", bench_main, "Measure latency, message rate and bandwidth between two processes"},
    {"verify", verify_main, "Check each promise of the library on the selected transport"},
    {"nixl", nixl_main, "Run a program that uses NIXL, such as vLLM, SGLang or Ray, on mcax"},
    {0},
};

static int print_help(void)
{
    puts("Usage: mcax [--mca NAME VALUE]... COMMAND [ARGUMENT]...\n"
         "Move memory between processes.\n\n"
         "Commands:");
    for (const struct command *command = commands; command->name; command++)
        printf("  %-8s%s\n", command->name, command->summary);
    puts("\nOptions:\n"
         "  --mca NAME VALUE  Set a parameter, before or after the command; 'mcax info --all' lists them\n"
         "  -h, --help        Show this help or, after a command, its own\n"
         "  --version         Show the version\n\n"
         "Example:\n"
         "  mcax serve FILE | mcax fetch COPY");
    return TOOL_OK;
}

/*
 * If a standard descriptor is closed, the next file opened would get its number, and with it our output. So open
 * /dev/null in its place, in the opposite direction, so that using the descriptor still fails.
 */
static bool reserve_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY) != fd)
            return false;
    return true;
}

/*
 * Moves each `--mca NAME VALUE` that comes before any `--` from argv to `settings`, as "NAME=VALUE". What follows the
 * command `nixl` is left to the launcher, which knows where another program's arguments begin.
 */
static int extract_settings(int *argc, char **argv, char **settings)
{
    int kept = 1;
    bool in_options = true;

    for (int i = 1; i < *argc; i++) {
        in_options = in_options && strcmp(argv[i], "--") != 0 && !(kept == 1 && strcmp(argv[i], "nixl") == 0);
        if (!in_options || (strcmp(argv[i], "--mca") != 0 && strcmp(argv[i], "-mca") != 0)) {
            argv[kept++] = argv[i];
            continue;
        }
        if (i + 2 >= *argc || strchr(argv[i + 1], '='))
            return tool_bad_usage("--mca takes a name and a value as two words, as in '--mca btl smcuda'");

        char *setting;
        if (asprintf(&setting, "%s=%s", argv[i + 1], argv[i + 2]) < 0)
            return tool_fail("out of memory");
        *settings++ = setting;
        i += 2;
    }
    argv[kept] = NULL;
    *argc = kept;
    return TOOL_OK;
}

static int run_command(int argc, char **argv, const char *const *settings)
{
    if (argc < 1)
        return tool_bad_usage("name a command: info, status, serve, fetch, bench, verify or nixl");
    if (strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0 || strcmp(argv[0], "help") == 0)
        return print_help();
    if (strcmp(argv[0], "--version") == 0) {
        printf("mcax %s\n", mcax_version());
        return TOOL_OK;
    }
    for (const struct command *command = commands; command->name; command++) {
        if (strcmp(argv[0], command->name) == 0) {
            tool_set_command(command->name);
            return command->run_command(argc, argv, settings);
        }
    }
    return tool_bad_usage("unknown %s '%s'", argv[0][0] == '-' ? "option" : "command", argv[0]);
}

int main(int argc, char **argv)
{
    /* Line buffering keeps the messages of both ends of a pipeline from mixing on one terminal. */
    setvbuf(stderr, NULL, _IOLBF, 0);
    if (!reserve_standard_streams())
        return tool_fail("cannot open /dev/null: %m");

    char **settings = calloc((size_t)argc + 1, sizeof *settings);
    if (!settings)
        return tool_fail("out of memory");

    int result = extract_settings(&argc, argv, settings);
    if (result == TOOL_OK)
        result = run_command(argc - 1, argv + 1, (const char *const *)settings);
    if (result == TOOL_OK && (fflush(stdout) != 0 || ferror(stdout)))
        result = tool_fail("cannot write to standard output: %m");

    for (char **setting = settings; *setting; setting++)
        free(*setting);
    free(settings);
    return result;
}
