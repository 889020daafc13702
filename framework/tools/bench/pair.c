/* Starts, pins, connects and ends the benchmark's two processes. */
#include "../tool.h"
#include "bench.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* Precedes the follower's address, since a remote shell's start-up files may print too. */
#define ADDRESS_MARK "mcax bench address "

static bool is_follower;

void bench_abort(const char *format, ...)
{
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);

    /* Not exit, since other threads may be running. Each row was flushed as it was printed. */
    _exit(tool_fail("%s%s", is_follower ? "in the second process: " : "", cause));
}

void bench_check(mcax_status_t status)
{
    if (status == MCAX_OK)
        return;
    /* The follower exits silently when it loses the leader, which reports its own failure. */
    if (status == MCAX_PEER_LOST && is_follower)
        _exit(TOOL_FAILED);
    bench_abort("%s%s", status == MCAX_PEER_LOST ? "lost the connection to the second process: " : "",
                mcax_last_error());
}

void *bench_calloc(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        bench_abort("out of memory");
    return memory;
}

void bench_sleep_until(double time)
{
    const struct timespec until = {(time_t)time, (long)((time - (double)(time_t)time) * 1e9)};
    while (tool_now() < time && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
        continue;
}

/* The lowest number among the hardware threads that share this one's core. */
static long first_sibling(int core)
{
    char path[80], list[32];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", core);
    FILE *file = fopen(path, "re");
    if (!file)
        return core;
    long first = fgets(list, sizeof list, file) ? strtol(list, NULL, 10) : core;
    fclose(file);
    return first;
}

/*
 * Lists the allowed cores, and moves the follower's to the end. That is the first one that is not a hardware thread of
 * the leader's core, since those two would share every cache.
 */
static void choose_cores(struct bench *bench)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0)
        bench_abort("cannot list the allowed cores: %m");
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed))
            bench->cores[bench->core_count++] = core;

    int *last = &bench->cores[bench->core_count - 1];
    for (int *core = &bench->cores[1]; core < last; core++) {
        if (first_sibling(*core) != first_sibling(bench->cores[0])) {
            int follower_core = *core;
            *core = *last;
            *last = follower_core;
            break;
        }
    }
}

unsigned pair_own_core(const struct bench *bench)
{
    return bench->is_leader ? 0 : bench->core_count - 1;
}

cpu_set_t pair_core(const struct bench *bench, unsigned index)
{
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(bench->cores[index % bench->core_count], &only);
    return only;
}

cpu_set_t pair_all_cores(const struct bench *bench)
{
    cpu_set_t all;
    CPU_ZERO(&all);
    for (unsigned i = 0; i < bench->core_count; i++)
        CPU_SET(bench->cores[i], &all);
    return all;
}

void pair_pin(const struct bench *bench, unsigned index)
{
    cpu_set_t only = pair_core(bench, index);
    if (sched_setaffinity(0, sizeof only, &only) < 0)
        bench_abort("cannot move to core %d: %m", bench->cores[index % bench->core_count]);
}

static void move_every_thread(cpu_set_t cores)
{
    DIR *threads = opendir("/proc/self/task");
    if (!threads)
        bench_abort("cannot list this process's threads: %m");
    for (const struct dirent *entry; (entry = readdir(threads));) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        if (thread > 0 && sched_setaffinity(thread, sizeof cores, &cores) < 0 && errno != ESRCH)
            bench_abort("cannot move a thread to other cores: %m");
    }
    closedir(threads);
}

void pair_pin_process(const struct bench *bench, unsigned index)
{
    move_every_thread(pair_core(bench, index));
}

void pair_unpin_process(const struct bench *bench)
{
    move_every_thread(pair_all_cores(bench));
}

static char *copy_text(const char *text, size_t length)
{
    return memcpy(bench_calloc(length + 1, 1), text, length);
}

char **pair_command_line(const char *const *settings, const char *option, int argc, char **argv)
{
    size_t setting_count = 0;
    while (settings[setting_count])
        setting_count++;

    char **arguments = bench_calloc((size_t)argc + 3 * setting_count + 3, sizeof *arguments);
    char **next = arguments;
    *next++ = copy_text("mcax", strlen("mcax"));
    for (size_t i = 0; i < setting_count; i++) {
        size_t name_length = strcspn(settings[i], "=");
        const char *value = settings[i] + name_length + 1;
        *next++ = copy_text("--mca", strlen("--mca"));
        *next++ = copy_text(settings[i], name_length);
        *next++ = copy_text(value, strlen(value));
    }
    *next++ = copy_text(argv[0], strlen(argv[0]));
    *next++ = copy_text(option, strlen(option));
    for (int i = 1; i < argc; i++)
        *next++ = copy_text(argv[i], strlen(argv[i]));
    return arguments;
}

void pair_free_command_line(char **arguments)
{
    for (char **argument = arguments; *argument; argument++)
        free(*argument);
    free((void *)arguments);
}

/*
 * In the forked child. The follower gets a pipe as its input, whose other end the leader holds for as long as it lives.
 * The names of the groups have been checked, so they need no quoting.
 */
static void exec_remote_command(const struct bench *bench, int input)
{
    char *line;
    FILE *text = open_memstream(&line, &(size_t){0});
    if (!text || dup2(input, STDIN_FILENO) < 0)
        return;
    fprintf(text, "%s bench --remote-follower%s%s", bench->remote_command, bench->is_quick ? " --quick" : "",
            bench->is_gpu ? " --gpu" : "");
    for (char **name = bench->group_names; *name; name++)
        fprintf(text, " %s", *name);
    if (fclose(text) == 0)
        execl("/bin/sh", "sh", "-c", line, (char *)NULL);
}

/* A follower on another machine gets no signal when the leader dies, perhaps before the two have connected. */
static void *exit_with_leader(void *unused)
{
    while (TEMP_FAILURE_RETRY(read(STDIN_FILENO, &(char){0}, 1)) > 0)
        continue;
    _exit(TOOL_FAILED);
    return unused;
}

/*
 * Returns the follower's standard output. The leader still has only one thread, so the forked child is not limited to
 * async-signal-safe calls.
 */
static FILE *start_follower(struct bench *bench, int argc, char **argv, const char *const *settings)
{
    int output[2], input[2] = {-1, -1};
    pid_t leader = getpid();

    /* An ignored SIGCHLD is inherited, and would make the kernel discard the follower's exit status. */
    signal(SIGCHLD, SIG_DFL);
    if (pipe2(output, O_CLOEXEC) < 0 || (bench->remote_command && pipe2(input, O_CLOEXEC) < 0))
        bench_abort("cannot make a pipe: %m");
    bench->follower = fork();
    if (bench->follower < 0)
        bench_abort("cannot start the second process: %m");
    if (bench->follower == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != leader || dup2(output[1], STDOUT_FILENO) < 0)
            _exit(TOOL_FAILED);
        if (bench->remote_command)
            exec_remote_command(bench, input[0]);
        else
            execv("/proc/self/exe", pair_command_line(settings, "--follower", argc, argv));
        bench_abort("cannot start the second process: %m");
    }
    close(output[1]);
    if (bench->remote_command)
        close(input[0]);
    FILE *pipe_file = fdopen(output[0], "r");
    if (!pipe_file)
        bench_abort("out of memory");
    return pipe_file;
}

static int await_follower(const struct bench *bench)
{
    int status;
    if (waitpid(bench->follower, &status, 0) < 0)
        return tool_fail("cannot wait for the second process: %m");
    if (WIFSIGNALED(status))
        return tool_fail("the second process was killed by a signal: %s", strsignal(WTERMSIG(status)));
    return WEXITSTATUS(status) == 0 ? TOOL_OK : TOOL_FAILED;
}

static void connect_as_leader(struct bench *bench, int argc, char **argv, const char *const *settings)
{
    FILE *from_follower = start_follower(bench, argc, argv, settings);
    char *address = NULL;

    /* The follower opens its context first, so that only one process reports a bad setting. */
    for (size_t size = 0; !address || !strstr(address, ADDRESS_MARK);) {
        if (getline(&address, &size, from_follower) >= 0)
            continue;
        await_follower(bench);
        if (bench->remote_command)
            bench_abort("`%s bench` has not started the second process", bench->remote_command);
        _exit(TOOL_FAILED);
    }
    fclose(from_follower);
    bench_check(mcax_open(settings, &bench->mcax));
    bench_check(mcax_connect(bench->mcax, strstr(address, ADDRESS_MARK) + strlen(ADDRESS_MARK), &bench->peer, NULL));
    bench_check(mcax_send(bench->mcax, bench->peer, TAG_CONTROL, "", 0, NULL));
    free(address);
}

static void connect_as_follower(struct bench *bench, const char *const *settings)
{
    mcax_message_t hello;

    if (mcax_open(settings, &bench->mcax) != MCAX_OK)
        bench_abort("%s", mcax_last_error());
    is_follower = true;
    if (bench->is_launched && pthread_create(&(pthread_t){0}, NULL, exit_with_leader, NULL) != 0)
        bench_abort("cannot start a thread");
    /* The address holds a secret, so it goes through a pipe. Other users could read it on a command line. */
    dprintf(STDOUT_FILENO, ADDRESS_MARK "%s\n", mcax_address(bench->mcax));
    bench_check(mcax_recv(bench->mcax, MCAX_ANY_PEER, TAG_CONTROL, &(char){0}, 0, &hello, NULL));
    bench->peer = hello.from;
}

/* Under a launcher, connects ranks 0 and 1. Returns false if there is no launcher, or if it started only one rank. */
static bool pair_as_ranks(struct bench *bench, const char *const *settings)
{
    uint32_t rank = 0, size = 1;
    if (!getenv("PMIX_RANK") || !bench->is_leader || bench->remote_command)
        return false;
    bench_check(mcax_open(settings, &bench->mcax));
    bench_check(mcax_join(bench->mcax, &rank, &size, MCAX_FOREVER));
    if (size > 2)
        bench_abort("the benchmark needs two ranks, and the launcher has started %u", size);
    if (size == 1) {
        bench_check(mcax_close(bench->mcax, MCAX_FOREVER));
        return false;
    }
    bench->is_launched = true;
    bench->is_leader = rank == 0;
    is_follower = rank == 1;
    bench_check(mcax_connect_rank(bench->mcax, 1 - rank, &bench->peer, NULL));
    return true;
}

void pair_start(struct bench *bench, int argc, char **argv, const char *const *settings)
{
    choose_cores(bench);
    bool is_paired = pair_as_ranks(bench, settings);
    if (!is_paired && bench->is_leader)
        connect_as_leader(bench, argc, argv, settings);
    else if (!is_paired)
        connect_as_follower(bench, settings);
    bench_check(mcax_completion_create(bench->mcax, &bench->done));
    /* Pin last, so that the follower and both progress threads inherit every allowed core. */
    pair_pin(bench, pair_own_core(bench));
}

void pair_barrier(const struct bench *bench)
{
    bench_check(mcax_send(bench->mcax, bench->peer, TAG_CONTROL, "", 0, bench->done));
    bench_check(mcax_recv(bench->mcax, bench->peer, TAG_CONTROL, &(char){0}, 0, NULL, NULL));
    bench_check(mcax_wait(bench->done, MCAX_FOREVER));
}

const char *pair_transport(const struct bench *bench)
{
    const char *transport = mcax_peer_transport(bench->mcax, bench->peer);
    if (!transport)
        bench_abort("lost the connection to the second process");
    return transport;
}

int pair_stop(struct bench *bench)
{
    pair_barrier(bench);
    tool_close(bench->mcax, TOOL_OK);
    return bench->follower ? await_follower(bench) : TOOL_OK;
}
