/*
 * Isolates the MCA tests. Each test runs in its own process, with a new folder, the sandbox, as its current folder.
 * HOME is the sandbox's `home`, plugins are searched for in its `plugins`, no other parameter is set, and stderr goes
 * to a file. The strings that these functions return are valid until the test ends.
 */
#ifndef SANDBOX_H
#define SANDBOX_H

#include <check.h>
#include <mcax/component.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
/* A NULL-terminated list of strings. */
#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

#define assert_has(text, ...) assert_has_at(__FILE__, __LINE__, text, LIST(__VA_ARGS__))
#define assert_lacks(text, part) ck_assert_msg(!strstr(text, part), "\"%s\" is in: %.1500s", part, text)
/* Fails unless `text` contains each of `parts`, in that order. */
void assert_has_at(const char *file, int line, const char *text, const char *const *parts);
int occurrences(const char *text, const char *part);

TCase *sandbox_case(Suite *suite, const char *name);
/* Runs the suite, frees it, and returns the exit status. */
int sandbox_run_suite(Suite *suite);

const char *format(const char *format, ...) MCAX_PRINTF(1, 2);
const char *repeat(const char *text, size_t times);
/* The absolute path of something in the sandbox, the build folder or the source tree. */
const char *in_sandbox(const char *path);
const char *in_build(const char *path);
const char *in_source(const char *path);

/* The three that write create any folders that the path needs. */
void write_bytes(const char *path, const void *data, size_t size);
void write_file(const char *path, const char *text);
void copy_file(const char *from, const char *to);
const char *read_file(const char *path);
/* What was written to stderr since the last call, by this process or its children. */
const char *take_log(void);

/* Runs a program with the test's environment, checks that it exits with `status`, and returns its stdout. */
const char *run(int status, const char *const *arguments);

#endif
