/*
 * Runs one case in new processes, and decides whether it passed. The processes are executed afresh instead of forked,
 * since UCX and CUDA do not survive a fork. They share one process group and one captured stderr, and each is killed
 * when its parent dies.
 */
#include "role.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    GRACE_MS = 3000,        /* how long the other processes get to report, once one has failed */
    LOOK_INTERVAL_MS = 250, /* how often the supervisor looks for such a failure */
};

const struct configuration *this_configuration;
const struct test_case *this_case;

pid_t spawn_role(const char *role, const posix_spawn_file_actions_t *files, const posix_spawnattr_t *attributes)
{
    return spawn_role_of(this_configuration->name, this_case->name, role, files, attributes);
}

pid_t spawn_role_of(const char *configuration, const char *case_name, const char *role,
                    const posix_spawn_file_actions_t *files, const posix_spawnattr_t *attributes)
{
    char program[PATH_MAX];
    EXPECT(realpath("/proc/self/exe", program));
    const char *arguments[] = {program, "--role", configuration, case_name, role, NULL};
    pid_t pid = 0;
    EXPECT_EQUAL(0, posix_spawn(&pid, program, files, attributes, (char **)arguments, environ));
    return pid;
}

void play_role_if_asked(int argc, char **argv, const struct test_case *extra)
{
    if (argc != 5 || strcmp(argv[1], "--role") != 0)
        return;
    const char *role = argv[4];
    report_as(role);
    EXPECT(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    prctl(PR_SET_PTRACER, getpgrp()); /* under Yama, lets the case's processes use process_vm_readv on each other */

    for (size_t i = 0; (this_configuration = configuration_at(i)); i++)
        if (strcmp(this_configuration->name, argv[2]) == 0)
            break;
    for (size_t i = 0; (this_case = case_at(i)); i++)
        if (strcmp(this_case->name, argv[3]) == 0)
            break;
    if (extra && strcmp(extra->name, argv[3]) == 0)
        this_case = extra;
    if (!this_configuration || !this_case)
        fail_at(PLACE_AT(__LINE__), "there is no case %s in a configuration %s", argv[3], argv[2]);

    if (this_configuration->variable)
        putenv((char *)this_configuration->variable);
    const char *remote_command = getenv(REMOTE_VARIABLE);
    if (strcmp(role, "lead") == 0)
        play_lead();
    else if (remote_command && *remote_command)
        stand_in_for_peer(remote_command, role);
    else
        play_peer((unsigned)strtoul(role, NULL, 10));
    exit(EXIT_SUCCESS);
}

/* Returns a file in memory that collects the stdout or stderr of all of a case's processes. */
static int new_capture(void)
{
    int fd = memfd_create("transcript", MFD_CLOEXEC);
    EXPECT(fd >= 0 && fcntl(fd, F_SETFL, O_APPEND) == 0);
    return fd;
}

static char *read_capture(int fd)
{
    struct stat file;
    EXPECT(fstat(fd, &file) == 0);
    char *text = calloc(1, (size_t)file.st_size + 1);
    EXPECT(text && pread(fd, text, (size_t)file.st_size, 0) == file.st_size);
    return text;
}

static pid_t spawn_lead(int output, int errors)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    pid_t lead = spawn_role("lead", &files, &attributes);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return lead;
}

/*
 * Looks for a failed expectation, a sanitizer's report, or a misuse that the mock driver caught. Exit statuses are not
 * enough: a peer that the case kills has none, and UBSan's reports do not change it.
 */
static bool has_failure_report(const char *transcript)
{
    return strstr(transcript, FAILURE_MARK) || strstr(transcript, "Sanitizer") ||
           strstr(transcript, "runtime error:") || strstr(transcript, "mock violation:");
}

static bool capture_has_failure(int errors)
{
    char *transcript = read_capture(errors);
    bool is_found = has_failure_report(transcript);
    free(transcript);
    return is_found;
}

/*
 * Waits for the lead to exit, and returns false at the deadline. Does not reap it, so its pid still names the process
 * group. A lead may wait for ever for a peer that has failed, so a reported failure brings the deadline forward.
 */
static bool ends_in_time(pid_t lead, int errors, const sigset_t *child_signal)
{
    const char *seconds = getenv("MCAX_TEST_SECONDS"); /* the soak test's duration, which extends the deadline */
    int64_t asked_ms = seconds ? 1000 * strtoll(seconds, NULL, 10) : 0;
    int64_t allowed_ms = (is_full_run() ? 9 : 3) * (int64_t)patience_ms() + asked_ms;
    for (int64_t deadline = now_ms() + allowed_ms; now_ms() < deadline;) {
        if (deadline > now_ms() + GRACE_MS && capture_has_failure(errors))
            deadline = now_ms() + GRACE_MS;
        siginfo_t ended = {0};
        EXPECT(waitid(P_PID, (id_t)lead, &ended, WEXITED | WNOHANG | WNOWAIT) == 0);
        if (ended.si_pid == lead)
            return true;
        sigtimedwait(child_signal, NULL, &(struct timespec){.tv_nsec = LOOK_INTERVAL_MS * 1000000L});
    }
    return false;
}

/* Waits for the case to end, kills whatever is left of its process group, and returns the lead's wait status. */
static int supervise(pid_t lead, int errors)
{
    /* SIGCHLD is blocked only now, so that the lead does not inherit that. */
    sigset_t child_signal, previous;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    pthread_sigmask(SIG_BLOCK, &child_signal, &previous);
    bool is_late = !ends_in_time(lead, errors, &child_signal);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (is_late) {
        dprintf(errors, "the case ran past its deadline\n");
        kill(-lead, REPORT_PLACE_SIGNAL);
        sleep_ms(200);
    }
    kill(-lead, SIGKILL);
    int status = 0;
    EXPECT(waitpid(lead, &status, 0) == lead);
    if (!is_late && WIFSIGNALED(status))
        dprintf(errors, "the lead died: %s\n", strsignal(WTERMSIG(status)));
    return status;
}

enum case_result case_run(const struct test_case *test_case, const struct configuration *configuration,
                          char **transcript)
{
    this_case = test_case;
    this_configuration = configuration;
    int output = new_capture(), errors = new_capture();
    int status = supervise(spawn_lead(output, errors), errors);

    char *printed = read_capture(output);
    bool has_printed = *printed != '\0';
    if (has_printed)
        dprintf(errors, "the library must not print to stdout, but this appeared there: %s\n", printed);
    free(printed);

    *transcript = read_capture(errors);
    close(output);
    close(errors);
    if (has_printed || has_failure_report(*transcript) || !WIFEXITED(status))
        return FAILED;
    if (WEXITSTATUS(status) == EXIT_SKIPPED)
        return SKIPPED;
    return WEXITSTATUS(status) == EXIT_SUCCESS ? PASSED : FAILED;
}
