/* The log's lines, and its callback. */
#include "lines.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* At verbose=1, each attach logs its path. */
static void cause_line(const struct side *side)
{
    char word[8];
    mcax_region_t *region;
    mcax_remote_t *remote;
    OK(mcax_register(side->mcax, word, sizeof word, MCAX_READ, &region));
    OK(mcax_attach(side->mcax, mcax_region_key(region), &remote, NULL));
    mcax_detach(remote);
    OK(mcax_deregister(region, patience_ms()));
}

static void forget_launcher(void)
{
    static const char *const names[] = {
        "RANK",       "OMPI_COMM_WORLD_RANK",       "PMIX_RANK",       "PMI_RANK",     "SLURM_PROCID",
        "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        unsetenv(names[i]);
}

static void head_lines(struct side *side)
{
    forget_launcher();
    rename_host("a b\n\033%s\xff");
    setenv("RANK", "12", 1);
    setenv("LOCAL_RANK", "0", 1);
    setenv("TZ", "EAST-9", 1);
    setenv("MCAX_VERBOS", "1", 1);
    const time_t before = time(NULL);
    open_collecting(side, NULL);
    const char *line = take_lines();

    struct tm date = {0};
    const char *rest = strptime(line, "0 %Y-%m-%dT%H:%M:%S.", &date);
    EXPECT(rest && strspn(rest, "0123456789") == 6);
    EXPECT(timegm(&date) >= before && timegm(&date) <= time(NULL) + 1);
    const char *heading = text_of("Z a\\x20b\\x0a\\x1b\\x25s\\xff rank 12 mcax[%d]: warning: verbos,", getpid());
    EXPECT_PART(heading, line);
    EXPECT(strstr(line, heading) == rest + 6);
}

/* The first line's heading makes glibc look for the time zone's file, which sets errno if there is none. */
static void keep_errno(struct side *side)
{
    char folder[] = "/tmp/mcax-log-XXXXXX";
    setenv("TZ", ":/absent", 1);
    EXPECT(mkdtemp(folder));
    open_collecting(side, text_of("report_dir=%s", folder));
    EXPECT(rmdir(folder) == 0 && close(creat(folder, 0600)) == 0);
    close_context(side);
    EXPECT(unlink(folder) == 0);
    expect_one_warning("cannot write the report", "Not a directory");
}

static void warn_once_for_each_machine(struct side *side)
{
    static const struct {
        const char *variables[4][2], *heading;
        bool warns;
    } jobs[] = {
        {{{0}}, "", true},
        {{{"RANK", "first"}}, "", true},
        {{{"RANK", "99999999999"}}, "", true},
        {{{"PMIX_RANK", "0"}}, " rank 0", true},
        {{{"PMIX_RANK", "3"}}, " rank 3", false},
        {{{"PMI_RANK", "4"}, {"MPI_LOCALRANKID", "0"}}, " rank 4", true},
        {{{"OMPI_COMM_WORLD_RANK", "5"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "1"}, {"SLURM_PROCID", "0"}}, " rank 5", false},
        {{{"PMIX_RANK", "8"}, {"SLURM_PROCID", "8"}, {"SLURM_LOCALID", "0"}}, " rank 8", true},
        {{{"RANK", "9"}, {"SLURM_PROCID", "1"}, {"SLURM_LOCALID", "0"}}, " rank 9", false},
    };
    setenv("MCAX_VERBOS", "1", 1);
    setenv("MCAX_LAUNCH", "^pmix", 1);
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        set_failure_note("job %zu", i);
        forget_launcher();
        for (size_t j = 0; jobs[i].variables[j][0]; j++)
            setenv(jobs[i].variables[j][0], jobs[i].variables[j][1], 1);
        open_collecting(side, "verbose=1");
        EXPECT_PART(text_of("%s%s mcax[%d]:%s verbos,", own_host_name(), jobs[i].heading, getpid(),
                            jobs[i].warns ? " warning:" : ""),
                    take_lines());
        close_context(side);
    }
    open_collecting(side, NULL);
    EXPECT_TEXT("", take_lines());
}

static void replace_itself(void *mcax, int level, const char *line)
{
    (void)level, (void)line;
    EXPECT_STATUS(MCAX_INVALID, mcax_on_log(mcax, NULL, NULL));
}

static void redirect_and_restore(struct side *side)
{
    const int log = memfd_create("log", MFD_CLOEXEC), saved = dup(STDERR_FILENO);
    EXPECT(dup2(log, STDERR_FILENO) == STDERR_FILENO);
    open_collecting(side, "verbose=1");
    cause_line(side);
    OK(mcax_on_log(side->mcax, replace_itself, side->mcax));
    cause_line(side);
    const off_t size_with_callbacks = lseek(log, 0, SEEK_CUR);
    OK(mcax_on_log(side->mcax, NULL, NULL));
    cause_line(side);
    EXPECT(dup2(saved, STDERR_FILENO) == STDERR_FILENO);

    char text[MAX_TEXT] = "";
    EXPECT_EQUAL(0, size_with_callbacks);
    EXPECT(pread(log, text, sizeof text - 1, 0) > 0);
    const char *line =
        text_of("]: attached 8 bytes of a peer (pid %d on %s) by the path self:", getpid(), own_host_name());
    EXPECT_PART(line, text);
    EXPECT_TEXT("\n", strchr(text, '\n'));
    EXPECT_PART(line, take_lines());
    EXPECT_STATUS(MCAX_INVALID, mcax_on_log(NULL, NULL, NULL));

    const pid_t child = fork();
    if (child == 0)
        _exit(mcax_on_log(side->mcax, NULL, NULL) != MCAX_INVALID);
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    close(log);
    close(saved);
}

struct receiver {
    atomic_bool has_line, is_replaced;
};
static atomic_bool is_over;

/* It lingers, so that a replacement that did not wait for it would be seen. */
static void linger(void *arg, int level, const char *line)
{
    (void)level, (void)line;
    struct receiver *receiver = arg;
    receiver->has_line = true;
    sleep_ms(2);
    EXPECT(!receiver->is_replaced);
}

static void keep_logging(struct side *side)
{
    while (!is_over)
        cause_line(side);
}

static void replace_while_logging(struct side *side)
{
    static struct receiver receivers[20];
    struct threads threads;
    open_collecting(side, "verbose=1");
    OK(mcax_on_log(side->mcax, linger, receivers));
    start_threads(&threads, side, 2, keep_logging);
    for (size_t i = 0; i + 1 < COUNT_OF(receivers); i++) {
        EXPECT_SOON(receivers[i].has_line);
        OK(mcax_on_log(side->mcax, linger, &receivers[i + 1]));
        receivers[i].is_replaced = true;
    }
    is_over = true;
    join_threads(&threads);
}

const struct test_case callback_cases[] = {
    {"line_has_time_host_and_rank", "A line begins with the time in UTC, the escaped host name, the rank and the pid.",
     head_lines, NULL, BARE},
    {"line_has_the_callers_errno",
     "A line gives the system's error of the call that failed, whatever its heading took.", keep_errno, NULL, BARE},
    {"settings_warn_once_for_each_machine",
     "The innermost launcher gives the rank, and only a machine's first rank warns of a setting.",
     warn_once_for_each_machine, NULL, BARE},
    {"callback_replaces_stderr",
     "The callback gets the lines until NULL restores stderr; neither it nor a forked child can replace it.",
     redirect_and_restore, NULL, BARE},
    {"replaced_callback_is_not_running", "Once mcax_on_log returns, the previous callback has ended for good.",
     replace_while_logging, NULL, BARE | THREADED},
    {0},
};
