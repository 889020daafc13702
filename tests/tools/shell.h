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
    /* Set by finish_job. As in the shell, death by a signal gives 128 plus its number. */
    int status;
    char out[16384], err[16384];
};

/* Starts a script in the background. The Check framework kills whatever a test leaves running. */
void start_job(struct job *job, const char *script);
int finish_job(struct job *job);
bool is_running(const struct job *job);
/* Waits for the job, which must exit with `status` and have `error_text` somewhere in its stderr. */
void expect_end(struct job *job, int status, const char *error_text);

/* Each runs a script to its end. The job that they return lasts until the next such call. */
const struct job *expect(const char *script, int status, const char *error_text);
const struct job *expect_success(const char *script);
const struct job *expect_output(const char *script, const char *output, const char *error_text);
/* Repeats a script until it succeeds; the test's timeout is the deadline. */
void retry_until_success(const char *script);

void expect_text(const char *text, const char *part);
void set_number(const char *variable, long value);

/* Starts a script that sends a key to the file "key", and waits for it. */
void start_server(struct job *server, const char *script);
/* A fetch with that key, which blocks in the middle of its copy because its output is a FIFO that nobody reads. */
struct blocked_fetch {
    struct job job;
    int fifo;
};
void start_blocked_fetch(struct blocked_fetch *fetch);
/* Reads from the FIFO until the fetch ends or has written `size` more bytes. */
void drain_fetch(const struct blocked_fetch *fetch, size_t size);

/* Makes file permissions apply to the programs that this test starts from here on, even as root. */
void drop_permission_override(void);

/* ---- For main.c and the lists of tests ---- */

#ifdef WITH_TCP
enum { PATH_DEFAULT, PATH_COPY, PATH_TCP, PATHS };
#else
enum { PATH_DEFAULT, PATH_COPY, PATHS, PATH_TCP };
#endif
/*
 * Sets $MCA, and returns a prefix of the expected path string. For the default that is "smcuda:c", since the kernel
 * decides between cma (cross-memory attach) and copy.
 */
const char *use_path(int path);

TCase *add_case(Suite *suite, const char *name);
void add_command_tests(Suite *suite);
void add_transfer_tests(Suite *suite);
void add_serve_tests(Suite *suite);
void add_fetch_failure_tests(Suite *suite);
void add_folder_tests(Suite *suite);
void add_lying_server_tests(Suite *suite);
void add_name_tests(Suite *suite);
void add_open_mpi_file_tests(Suite *suite);
void add_bench_tests(Suite *suite);
void add_example_tests(Suite *suite);

#endif
