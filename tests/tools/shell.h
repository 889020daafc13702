/*
 * The command is tested as it is used: from bash, with pipefail set, in an empty folder of the test's own.
 * The build's programs are on PATH, and $MCA holds the options that choose the path under test.
 */
#ifndef MCAX_TEST_SHELL_H
#define MCAX_TEST_SHELL_H

#include <check.h>
#include <stdbool.h>
#include <sys/types.h>

/* Added to a script that ends in a pipeline, this prints each part's exit status, as in "1 1". */
#define STATUSES "; echo \"${PIPESTATUS[*]}\""

struct job {
    const char *script;
    pid_t pid; /* the program's own, if the script starts with exec */
    int out_fd, err_fd;
    /* Set by finish. As in the shell, death by a signal is 128 plus its number. */
    int status;
    char out[16384], err[16384];
};

/* Check kills whatever a test leaves running. */
void start(struct job *job, const char *script);
int finish(struct job *job);
bool is_running(const struct job *job);
/* Finishes the job, which must have this status, and `complaint` somewhere in its stderr. */
void expect_end(struct job *job, int status, const char *complaint);

/* Each runs a script to its end. The job that they return lasts until the next such call. */
const struct job *expect(const char *script, int status, const char *complaint);
const struct job *expect_success(const char *script);
const struct job *expect_output(const char *script, const char *output, const char *complaint);
/* Repeats a script until it succeeds; the test's timeout is the deadline. */
void await(const char *script);

void expect_text(const char *text, const char *part);
void set_number(const char *variable, long value);

/* Starts a script that sends a key to the file "key", and waits for it. */
void start_server(struct job *server, const char *script);
/* A fetch from that key that has begun and then waits, for its output is a FIFO that is not being read. */
struct held_fetch {
    struct job job;
    int fifo;
};
void hold_fetch(struct held_fetch *fetch);
/* Lets it go on, until it ends or has written this many bytes more. */
void drain_fetch(const struct held_fetch *fetch, size_t size);

/* From here on, file permissions bind this test's programs even if they run as root. */
void obey_permissions(void);

/* ---- For main.c and the lists of tests ---- */

enum { PATH_DEFAULT, PATH_COPY, PATHS };
/* Sets $MCA. Returns how the name of the path starts: by default it is the kernel that allows or refuses cma. */
const char *use_path(int path);

TCase *add_case(Suite *suite, const char *name);
void add_command_tests(Suite *suite);
void add_transfer_tests(Suite *suite);
void add_serve_tests(Suite *suite);
void add_fetch_failure_tests(Suite *suite);
void add_bench_tests(Suite *suite);
void add_example_tests(Suite *suite);

#endif
