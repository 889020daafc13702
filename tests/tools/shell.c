/* Runs the tests' bash scripts and captures their output. shell.h describes each function. */
#include "shell.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int open_capture(void)
{
    int fd = memfd_create("capture", MFD_CLOEXEC);
    ck_assert_int_ge(fd, 0);
    ck_assert_int_eq(fcntl(fd, F_SETFL, O_APPEND), 0);
    return fd;
}

static void read_capture(int fd, char *text, size_t capacity)
{
    ssize_t length = pread(fd, text, capacity - 1, 0);
    text[MAX(length, 0)] = '\0';
    close(fd);
}

void start_job(struct job *job, const char *script)
{
    *job = (struct job){.script = script, .out_fd = open_capture(), .err_fd = open_capture()};
    job->pid = fork();
    if (job->pid == 0) {
        /* A test run that was started in the background inherits some signals as ignored. */
        for (int number = 1; number < SIGSYS; number++)
            signal(number, SIG_DFL);
        if (dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO) >= 0 && dup2(job->out_fd, STDOUT_FILENO) >= 0 &&
            dup2(job->err_fd, STDERR_FILENO) >= 0)
            execlp("bash", "bash", "-o", "pipefail", "-c", script, NULL);
        _exit(127);
    }
    ck_assert_int_gt(job->pid, 0);
}

int finish_job(struct job *job)
{
    int status;
    ck_assert_int_eq(waitpid(job->pid, &status, 0), job->pid);
    job->status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    read_capture(job->out_fd, job->out, sizeof job->out);
    read_capture(job->err_fd, job->err, sizeof job->err);
    /* A sanitizer's exit status could pass for an expected failure. */
    ck_assert_msg(!strstr(job->err, "Sanitizer") && !strstr(job->err, "runtime error"), "%s: %.1500s", job->script,
                  job->err);
    return job->status;
}

bool is_running(const struct job *job)
{
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)job->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == 0;
}

void expect_end(struct job *job, int status, const char *error_text)
{
    finish_job(job);
    ck_assert_msg(job->status == status && strstr(job->err, error_text),
                  "%s: expected %d and '%s', got %d and: %.1500s", job->script, status, error_text, job->status,
                  job->err);
}

const struct job *expect(const char *script, int status, const char *error_text)
{
    static struct job job;
    start_job(&job, script);
    expect_end(&job, status, error_text);
    return &job;
}

const struct job *expect_success(const char *script)
{
    return expect(script, 0, "");
}

const struct job *expect_output(const char *script, const char *output, const char *error_text)
{
    const struct job *job = expect(script, 0, error_text);
    ck_assert_msg(strcmp(job->out, output) == 0, "%s: expected '%s', got '%.700s' and: %.700s", script, output,
                  job->out, job->err);
    return job;
}

void retry_until_success(const char *script)
{
    struct job job;
    for (start_job(&job, script); finish_job(&job) != 0; start_job(&job, script))
        usleep(10 * 1000);
}

void expect_text(const char *text, const char *part)
{
    ck_assert_msg(strstr(text, part), "expected '%s' in: %.1500s", part, text);
}

void set_number(const char *variable, long value)
{
    char text[32];
    snprintf(text, sizeof text, "%ld", value);
    setenv(variable, text, 1);
}

void start_server(struct job *server, const char *script)
{
    start_job(server, script);
    retry_until_success("read -r < key");
}

void start_blocked_fetch(struct blocked_fetch *fetch)
{
    ck_assert_int_eq(mkfifo("fifo", S_IRUSR | S_IWUSR), 0);
    start_job(&fetch->job, "exec mcax $MCA fetch fifo < key");
    fetch->fifo = open("fifo", O_RDONLY | O_CLOEXEC);
    ck_assert_int_eq(read(fetch->fifo, &(char){0}, 1), 1);
    unlink("fifo");
}

void drain_fetch(const struct blocked_fetch *fetch, size_t size)
{
    char bytes[65536];
    for (ssize_t length; size > 0 && (length = read(fetch->fifo, bytes, MIN(size, sizeof bytes))) > 0;)
        size -= (size_t)length;
}

void drop_permission_override(void)
{
    if (geteuid() != 0)
        return;
    ck_assert_int_eq(prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE), 0);
    ck_assert_int_eq(prctl(PR_CAPBSET_DROP, CAP_DAC_READ_SEARCH), 0);
}

const char *use_path(int path)
{
    setenv("MCA", path == PATH_TCP ? "--mca btl tcp" : path == PATH_COPY ? "--mca btl_smcuda_use_cma false" : "", 1);
    return path == PATH_TCP ? "tcp:messages" : path == PATH_COPY ? "smcuda:copy" : "smcuda:c";
}
