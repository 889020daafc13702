/* The sandbox in which each MCA test runs, and helpers for strings, files and child processes. */
#include "sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DEADLINE_SECONDS = 120 };

static char root[PATH_MAX];
static int real_stderr;
static size_t log_taken;

/* The helpers' allocations stay reachable until exit, so that a leak checker reports only the library's leaks. */
static void **kept;
static size_t kept_count;

static void *keep(void *memory)
{
    kept = reallocarray(kept, kept_count + 1, sizeof(*kept)); // NOLINT(bugprone-suspicious-realloc-usage)
    ck_assert(kept && memory);
    return kept[kept_count++] = memory;
}

const char *format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return keep(length < 0 ? NULL : text);
}

const char *repeat(const char *text, size_t times)
{
    char *whole = keep(calloc(1, strlen(text) * times + 1));
    for (char *end = whole; times > 0; times--)
        end = stpcpy(end, text);
    return whole;
}

void assert_has_at(const char *file, int line, const char *text, const char *const *parts)
{
    for (const char *rest = text; *parts; rest += strlen(*parts++)) {
        rest = strstr(rest, *parts);
        ck_assert_msg(rest, "%s:%d: \"%.300s\" is missing or out of order in: %.1500s", file, line, *parts, text);
    }
}

int occurrences(const char *text, const char *part)
{
    int count = 0;
    for (; (text = strstr(text, part)); text += strlen(part))
        count++;
    return count;
}

const char *in_sandbox(const char *path)
{
    return format("%s/%d/%s", root, getpgrp(), path);
}

static const char *in_tree(const char *variable, const char *path)
{
    ck_assert_msg(getenv(variable), "%s is not set; use make check", variable);
    return format("%s/%s", getenv(variable), path);
}

const char *in_build(const char *path)
{
    return in_tree("MCAX_TEST_BUILDDIR", path);
}

const char *in_source(const char *path)
{
    return in_tree("MCAX_TEST_SRCDIR", path);
}

void write_bytes(const char *path, const void *data, size_t size)
{
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));)
        ck_assert(mkdir(format("%.*s", (int)(slash - path), path), 0755) == 0 || errno == EEXIST);
    FILE *file = fopen(path, "w");
    ck_assert_msg(file && fwrite(data, 1, size, file) == size && fclose(file) == 0, "cannot write %s", path);
}

void write_file(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

static const char *read_bytes(const char *path, size_t *size)
{
    struct stat status;
    FILE *file = fopen(path, "r");
    ck_assert_msg(file && fstat(fileno(file), &status) == 0, "cannot read %s", path);
    char *data = keep(calloc(1, (size_t)status.st_size + 1));
    *size = fread(data, 1, (size_t)status.st_size, file);
    fclose(file);
    return data;
}

const char *read_file(const char *path)
{
    return read_bytes(path, &(size_t){0});
}

void copy_file(const char *from, const char *to)
{
    size_t size;
    const char *data = read_bytes(from, &size);
    write_bytes(to, data, size);
}

const char *take_log(void)
{
    const char *fresh = read_file(in_sandbox("stderr")) + log_taken;
    log_taken += strlen(fresh);
    return fresh;
}

const char *run(int status, const char *const *arguments)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    pid_t child;
    ck_assert_int_eq(posix_spawnp(&child, arguments[0], &actions, NULL, (char *const *)arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);

    int outcome;
    ck_assert_int_eq(waitpid(child, &outcome, 0), child);
    ck_assert_msg(WIFEXITED(outcome) && WEXITSTATUS(outcome) == status, "%s ended with %#x: %.700s%.700s", arguments[0],
                  outcome, take_log(), read_file("stdout"));
    return read_file("stdout");
}

static void unset_parameters(void)
{
    for (char **variable = environ; *variable;) {
        if ((strncasecmp(*variable, "MCAX_", 5) == 0 && strncmp(*variable, "MCAX_TEST_", 10) != 0) ||
            strncmp(*variable, "OMPI_", 5) == 0)
            unsetenv(format("%.*s", (int)strcspn(*variable, "="), *variable));
        else
            variable++;
    }
}

static void enter_sandbox(void)
{
    write_file(in_sandbox("events"), "");
    ck_assert(chdir(in_sandbox("")) == 0 && mkdir("home", 0755) == 0 && mkdir("plugins", 0755) == 0);
    unset_parameters();
    setenv("HOME", in_sandbox("home"), 1);
    setenv("MCAX_COMPONENT_PATH", in_sandbox("plugins"), 1);

    real_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    int log = open("stderr", O_WRONLY | O_CREAT | O_APPEND, 0644);
    ck_assert(log >= 0 && dup2(log, STDERR_FILENO) >= 0 && close(log) == 0);
}

/* Restores stderr, so that a leak checker's report at exit is visible. */
static void leave_sandbox(void)
{
    dup2(real_stderr, STDERR_FILENO);
}

TCase *sandbox_case(Suite *suite, const char *name)
{
    TCase *tests = tcase_create(name);
    tcase_add_checked_fixture(tests, enter_sandbox, leave_sandbox);
    tcase_set_timeout(tests, DEADLINE_SECONDS);
    suite_add_tcase(suite, tests);
    return tests;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void)status, (void)kind, (void)position;
    return remove(path);
}

int sandbox_run_suite(Suite *suite)
{
    /* Under the current folder, since /tmp may forbid running the plugins that are copied there. */
    char folder[] = "mca-sandbox.XXXXXX";
    if (!mkdtemp(folder) || !realpath(folder, root)) {
        perror("cannot make a folder for the tests");
        return EXIT_FAILURE;
    }

    SRunner *runner = srunner_create(suite);
    srunner_set_fork_status(runner, CK_FORK);
    srunner_run_all(runner, CK_ENV);
    int failures = srunner_ntests_failed(runner);
    srunner_free(runner);

    if (failures > 0) {
        fprintf(stderr, "each test's files and stderr are kept in %s\n", root);
        return EXIT_FAILURE;
    }
    return nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
