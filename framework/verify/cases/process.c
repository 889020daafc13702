/* The library as a guest in an application's process: forks, signals, stdout and stderr, and seccomp filters. */
#include "../closed_stdio.h"
#include "../harness.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TAG = 1 };
enum { FORKED, SPAWNED }; /* variants: how the peer starts a child */

/* Both sides call this. Messages go each way, and each side reads and writes a region of the other's. */
static void use_everything(struct side *side)
{
    exchange_messages(side, SMALL);
    exchange_messages(side, LARGE);
    struct published_region published = publish_new_region(side, MIB + 1, READ_WRITE);
    mcax_remote_t *remote = attach_published(side);
    read_and_write(side, remote);
    read_and_write_batches(side, remote);
    EXPECT_STATUS(side->memory == &gpu_memory ? MCAX_UNSUPPORTED : MCAX_OK,
                  mcax_atomic(remote, 0, 8, MCAX_OR, 0, NULL, NULL));
    channel_barrier(side);
    OK(mcax_deregister(published.region, patience_ms()));
    mcax_detach(remote);
    buffer_free(published.buffer);
}

/* ---- Forks ---- */

static pid_t fork_child(void)
{
    pid_t child = fork();
    EXPECT(child >= 0);
    return child;
}

static void expect_clean_exit(pid_t child)
{
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child);
    EXPECT_EQUAL(0, status);
}

/* A system call fails with EFAULT where the process itself would fault. */
static void fork_amid_work(struct side *side)
{
    void *memory = NULL;
    OK(mcax_alloc(side->mcax, MIB, &memory));
    int ends[2];
    EXPECT(pipe(ends) == 0);
    struct buffer *received = start_recv(side, TAG, LARGE);
    start_send(side, TAG, LARGE, 1);

    pid_t child = fork_child();
    if (child == 0) {
        EXPECT(write(ends[1], memory, 1) < 0 && errno == EFAULT);
        _exit(EXIT_SUCCESS);
    }
    expect_clean_exit(child);
    EXPECT(write(ends[1], memory, 1) == 1 && close(ends[0]) == 0 && close(ends[1]) == 0);
    channel_barrier(side);
    OK(await(side->done));
    EXPECT(has_pattern(received, 2));
    use_everything(side);
}

static void answer_after_fork(struct side *side)
{
    channel_barrier(side);
    recv_pattern(side, TAG, LARGE, 1);
    send_pattern(side, TAG, LARGE, 2);
    use_everything(side);
}

/* Whether the component that this configuration needs has declined to run, giving the fork as its reason. */
static bool declines_after_fork(mcax_t *mcax)
{
    const char *needed = this_configuration->memory == &gpu_memory ? "cuda" : this_configuration->transport;
    const mcax_component_info_t *info;
    for (size_t i = 0; (info = mcax_component_info(mcax, i)); i++)
        if (strcmp(info->name, needed) == 0 && info->unused_because)
            return strstr(info->unused_because, "fork") != NULL;
    return false;
}

/* A peer that forks. The child uses the inherited channel in its parent's place, until it exits. */
static void open_in_child(struct side *side)
{
    pid_t child = fork_child();
    if (child == 0) {
        OK(mcax_open((const char *[]){"link_interfaces=lo", "btl=", NULL}, &side->mcax));
        bool can_run = !declines_after_fork(side->mcax);
        close_context(side);
        channel_send(side, can_run);
        if (can_run) {
            open_context(side, NULL);
            connect_sides(side);
            use_everything(side);
            close_context(side);
        }
        _exit(EXIT_SUCCESS);
    }
    expect_clean_exit(child);
    exchange_messages(side, LARGE);
}

static void serve_child_then_parent(struct side *side)
{
    if (channel_recv(side)) {
        struct side child = *side;
        connect_sides(&child);
        EXPECT(child.peer != side->peer);
        use_everything(&child);
        await_loss(&child);
    }
    exchange_messages(side, LARGE);
}

/*
 * The child sleeps for longer than any timeout of the lead's. If it kept its parent's sockets or life token open, the
 * lead would not notice the parent's death.
 */
static void attach_and_start_child(struct side *side)
{
    attach_published(side);
    pid_t child = 0;
    if (this_case->variant == SPAWNED) {
        const char *arguments[] = {"sleep", "1000", NULL};
        EXPECT_EQUAL(0, posix_spawn(&child, "/bin/sleep", NULL, NULL, (char **)arguments, environ));
    } else if ((child = fork_child()) == 0) {
        sleep(1000);
        _exit(EXIT_SUCCESS);
    }
    channel_send(side, (uint64_t)child);
}

static void kill_parent_of_living_child(struct side *side)
{
    struct published_region published = publish_new_region(side, SMALL, READ_WRITE);
    pid_t child = (pid_t)channel_recv(side);
    start_recv(side, TAG, SMALL);
    start_send(side, TAG, LARGE, 1);
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    OK(mcax_deregister(published.region, patience_ms()));
    EXPECT_STATUS(MCAX_UNREACHABLE,
                  final_status(mcax_connect(side->mcax, side->address, &side->peer, side->done), side->done));
    EXPECT(child > 0 && kill(child, SIGKILL) == 0);
}

/* ---- Signals ---- */

static atomic_uint signals_caught;

static void count_signal(int number)
{
    (void)number;
    signals_caught++;
}

/* Installs the handler without SA_RESTART, so that the signal interrupts system calls. */
static void catch_signal(int number)
{
    EXPECT(sigaction(number, &(struct sigaction){.sa_handler = count_signal}, NULL) == 0);
}

struct disposition {
    void (*handler)(int);
    int flags, is_blocked;
};

static struct disposition disposition_of(int number)
{
    struct sigaction action = {0}; /* stays zero for the signals that the C library reserves */
    sigset_t blocked;
    sigaction(number, NULL, &action);
    EXPECT_EQUAL(0, pthread_sigmask(SIG_BLOCK, NULL, &blocked));
    return (struct disposition){action.sa_handler, action.sa_flags & (SA_RESTART | SA_SIGINFO | SA_ONSTACK),
                                sigismember(&blocked, number)};
}

static void expect_dispositions(const struct disposition before[NSIG])
{
    for (int number = 1; number < NSIG; number++) {
        set_failure_note("signal %d", number);
        struct disposition now = disposition_of(number);
        EXPECT(now.handler == before[number].handler);
        EXPECT(now.flags == before[number].flags && now.is_blocked == before[number].is_blocked);
    }
}

static void watch_dispositions(struct side *side)
{
    struct disposition before[NSIG];
    catch_signal(SIGHUP);
    catch_signal(SIGINT);
    for (int number = 1; number < NSIG; number++)
        before[number] = disposition_of(number);

    open_and_connect(side, NULL);
    use_everything(side);
    expect_dispositions(before);
    close_context(side);
    expect_dispositions(before);
}

/* If a thread of the library had SIGTERM unblocked, the signal would go to it and kill the process. */
static void collect_blocked_signal(struct side *side)
{
    use_everything(side);
    sigset_t terminate;
    sigemptyset(&terminate);
    sigaddset(&terminate, SIGTERM);
    EXPECT_EQUAL(0, pthread_sigmask(SIG_BLOCK, &terminate, NULL));
    EXPECT(kill(getpid(), SIGTERM) == 0);
    sleep_ms(MOMENT_MS);
    EXPECT_EQUAL(SIGTERM, sigtimedwait(&terminate, NULL, &(struct timespec){0}));
}

static void set_alarm_interval(int microseconds)
{
    const struct timeval interval = {.tv_usec = microseconds};
    EXPECT(setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL) == 0);
}

static void work_under_signal_storm(struct side *side)
{
    catch_signal(SIGALRM);
    set_alarm_interval(250);
    open_and_connect(side, NULL);
    for (unsigned round = 0; round < rounds(2); round++)
        use_everything(side);

    mcax_message_t message;
    start_recv(side, TAG, SMALL);
    int64_t start = now_ms();
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, MOMENT_MS));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, TAG, &message, MOMENT_MS));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_progress(side->mcax, MOMENT_MS));
    EXPECT(now_ms() - start >= 3 * (int64_t)MOMENT_MS);
    channel_barrier(side);
    close_context(side);
    set_alarm_interval(0);
    EXPECT(signals_caught > 0);
}

static char dying_key[MAX_TEXT];

/* Every attach writes to the control link, so one is likely to write to a socket whose peer has just died. */
static void attach_until_loss(struct side *side)
{
    for (mcax_status_t status = MCAX_OK; status == MCAX_OK;) {
        mcax_remote_t *remote = NULL;
        status = mcax_attach(side->mcax, dying_key, &remote, NULL);
        EXPECT(status == MCAX_OK || status == MCAX_PEER_LOST || status == MCAX_UNREACHABLE);
        mcax_detach(remote);
    }
}

static void write_to_dying_peers(struct side *side)
{
    catch_signal(SIGPIPE);
    open_context(side, NULL);
    for (unsigned round = 0; round < rounds(8); round++) {
        struct side victim = start_peer(side, round);
        struct threads attachers;
        channel_recv_text(&victim, dying_key);
        start_threads(&attachers, side, 3, attach_until_loss);
        sleep_ms(3);
        kill_peer(&victim);
        join_threads(&attachers);
    }
    close_context(side);
    EXPECT_EQUAL(0, signals_caught);
}

static void open_and_register(struct side *side)
{
    open_context(side, NULL);
    publish_new_region(side, SMALL, READ_WRITE);
}

/* ---- stdout and stderr ---- */

/* Redirects `fd` to a file in memory, and returns a duplicate of the original descriptor for end_capture. */
static int begin_capture(int fd)
{
    keep_stdio_open();
    int original = dup(fd), file = memfd_create("diverted", 0);
    EXPECT(original >= 0 && file >= 0 && dup2(file, fd) == fd && close(file) == 0);
    return original;
}

/* Undoes begin_capture, and returns the number of bytes that were captured. */
static off_t end_capture(int fd, int original)
{
    off_t written = lseek(fd, 0, SEEK_END);
    EXPECT(dup2(original, fd) == fd && close(original) == 0);
    return written;
}

/* The supervisor fails any case that writes to stdout. This case tries the most verbose log level. */
static void log_everything(struct side *side)
{
    int errors = begin_capture(STDERR_FILENO);
    open_and_connect(side, "verbose=3");
    use_everything(side);
    close_context(side);
    EXPECT(end_capture(STDERR_FILENO, errors) > 0);
}

/* ---- Seccomp ---- */

/* Variants: which sides forbid cma. Cross-memory attach (cma) is process_vm_readv and process_vm_writev. */
enum { BY_BOTH, BY_LEAD_ALONE };

/* Makes both system calls fail with EPERM in every thread, as a container runtime's seccomp profile would. */
static void forbid_cma(void)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {COUNT_OF(code), code};
    EXPECT(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    EXPECT(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) == 0);
    EXPECT(process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) < 0 && errno == EPERM);
}

/* From here on, the harness expects the configuration's fallback path. */
static void expect_path_without_cma(void)
{
    static struct configuration confined;
    confined = *this_configuration;
    if (confined.path_without_cma)
        confined.path = confined.path_without_cma;
    this_configuration = &confined;
}

static size_t count_in_capture(int fd, const char *text)
{
    static char log[1 << 20];
    size_t count = 0;
    ssize_t length = pread(fd, log, sizeof log - 1, 0);
    log[MAX(length, 0)] = '\0';
    for (const char *at = log; (at = strstr(at, text)) != NULL; at++)
        count++;
    return count;
}

static void work_without_cma_from_start(struct side *side)
{
    forbid_cma();
    expect_path_without_cma();
    int errors = begin_capture(STDERR_FILENO);
    open_and_connect(side, "verbose=1");
    use_everything(side);
    close_context(side);
    size_t mentions = count_in_capture(STDERR_FILENO, "the path is copy, not cma: ");
    end_capture(STDERR_FILENO, errors);
    EXPECT_BELOW(2, mentions);
    EXPECT(mentions == 1 || !this_configuration->path_without_cma);
}

static void lose_cma_midway(struct side *side)
{
    bool is_confined = is_lead(side) || this_case->variant != BY_LEAD_ALONE;
    own_region(side);
    struct range_set set =
        range_set_new(side, (size_t[]){300000, 100000, 100000}, 3, ONE_KIND, TARGET_SEED, READ_WRITE);
    channel_send_text(side, mcax_region_key(set.region));
    channel_send_text(side, mcax_region_key(set.region));
    mcax_remote_t *remote = attach_published(side), *ranges = attach_published(side),
                  *signalled = attach_published(side);
    read_and_write(side, remote);
    read_and_write_batches(side, ranges);
    channel_barrier(side);
    if (is_confined) {
        forbid_cma();
        expect_path_without_cma();
    }
    channel_barrier(side);

    if (side->memory != &gpu_memory) /* it puts the bytes that are there already, and leaves the word as it is */
        OK(mcax_put_signal(signalled, 0, buffer_new(side, set.size - 8, TARGET_SEED)->data, set.size - 8, set.size - 8,
                           MCAX_OR, 0, NULL));
    for (unsigned round = 0; round < 2; round++) {
        read_and_write_batches(side, ranges);
        read_and_write(side, remote);
        exchange_messages(side, LARGE);
    }
    EXPECT_TEXT(this_configuration->path, mcax_remote_path(remote));
    EXPECT_TEXT(this_configuration->path, mcax_remote_path(ranges));
    channel_barrier(side);
    range_set_free(&set);
}

const struct test_case process_cases[] = {
    {"fork_leaves_parent_working",
     "A forked child inherits no mcax_alloc memory, and its exit does not disturb its parent.", fork_amid_work,
     answer_after_fork},
    {"forked_child_opens_own_context",
     "A forked child may open a context, whose components work or decline because of the fork.",
     serve_child_then_parent, open_in_child},
    {"forked_child_hides_no_death", "A forked child does not keep its dead parent looking alive.",
     kill_parent_of_living_child, attach_and_start_child, ONE_MACHINE, FORKED},
    {"spawned_child_hides_no_death",
     "A child from posix_spawn, which runs no fork handlers, does not hide its parent's death.",
     kill_parent_of_living_child, attach_and_start_child, ONCE_PER_BTL | ONE_MACHINE, SPAWNED},
    {"signal_handlers_are_untouched", "Every signal's handler, and the caller's mask, stay as they were.",
     watch_dispositions, watch_dispositions, ONCE_PER_BTL | BARE},
    {"library_threads_take_no_signal", "A signal that the application blocks stays pending for it.",
     collect_blocked_signal, use_everything, ONCE_PER_BTL},
    {"signals_interrupt_nothing", "Under a storm of signals every call works, and no timeout ends early.",
     work_under_signal_storm, work_under_signal_storm, BARE},
    {"lost_peer_raises_no_sigpipe", "Writing to a peer as it dies raises no SIGPIPE.", write_to_dying_peers,
     open_and_register, ONCE_PER_BTL | BARE},
    {"log_goes_to_stderr", "Even the most verbose log goes to stderr, and nothing to stdout.", log_everything,
     log_everything, ONCE_PER_BTL | BARE},
    {"cma_is_forbidden_from_start",
     "Where process_vm_readv is forbidden, the same bytes move by copy, and the log says why once.",
     work_without_cma_from_start, work_without_cma_from_start, BARE},
    {"cma_is_forbidden_midway", "When process_vm_readv becomes forbidden, the same bytes move by copy.",
     lose_cma_midway, lose_cma_midway},
    {"cma_is_forbidden_on_one_side", "A side that loses process_vm_readv moves to copy, and the other keeps its path.",
     lose_cma_midway, lose_cma_midway, .variant = BY_LEAD_ALONE},
    {0},
};
