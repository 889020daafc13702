/*
 * Peers on another machine, for `mcax verify --remote COMMAND`.
 *
 * The lead starts a local process as for any peer, and that process is only a stand-in. It runs COMMAND, which starts
 * an agent on the other machine, and the agent starts the real peer. Over COMMAND's standard input and output, the two
 * relay the channel's messages, the lead's signals and the peer's wait statuses. The stand-in stops, dies or exits when
 * the peer has, so the lead can wait for it as for a local peer. The agent kills the peer if its input ends.
 */
#include "role.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* The agent's first line, followed by its release. The remote shell's start-up files may print other lines before it.
 */
#define GREETING "mcax verify agent "

enum frame_kind {
    FRAME_VARIABLE, /* to the agent: a "NAME=value" for the peer's environment */
    FRAME_START,    /* to the agent: "CONFIGURATION CASE ROLE" */
    FRAME_SIGNAL,   /* to the agent: an int, the signal to send to the peer */
    FRAME_STATUS,   /* to the stand-in: an int, the peer's wait status */
    FRAME_MESSAGE,  /* one message of the channel */
    FRAME_CLOSED,   /* the channel's other end has been closed */
};

struct frame {
    uint32_t kind, size;
    char data[MAX_TEXT + 1];
};

/* The descriptors of a stand-in or an agent. `channel` is -1 once it has ended. */
struct relay {
    int input, output, channel, signals;
};

bool is_remote_run(void)
{
    return getenv(REMOTE_VARIABLE) != NULL;
}

/* ---- What both ends do ---- */

static bool read_exactly(int fd, void *data, size_t size)
{
    for (ssize_t got; size > 0; data = (char *)data + got, size -= (size_t)got)
        if ((got = TEMP_FAILURE_RETRY(read(fd, data, size))) <= 0)
            return false;
    return true;
}

/* Returns false at the end of the input. */
static bool frame_read(const struct relay *relay, struct frame *frame)
{
    *frame = (struct frame){0};
    return read_exactly(relay->input, frame, offsetof(struct frame, data)) && frame->size <= MAX_TEXT &&
           read_exactly(relay->input, frame->data, frame->size);
}

/* A frame is smaller than PIPE_BUF, so it is written whole. If the other end is gone, the next read says so. */
static void frame_write(const struct relay *relay, enum frame_kind kind, const void *data, size_t size)
{
    struct frame frame = {kind, (uint32_t)size};
    EXPECT(size <= MAX_TEXT);
    memcpy(frame.data, data, size);
    EXPECT(TEMP_FAILURE_RETRY(write(relay->output, &frame, offsetof(struct frame, data) + size)) > 0 ||
           errno == EPIPE || errno == ECONNRESET);
}

static int frame_number(const struct frame *frame)
{
    int number;
    memcpy(&number, frame->data, sizeof number);
    return number;
}

static void forward_channel(struct relay *relay)
{
    char message[MAX_TEXT];
    while (relay->channel >= 0) {
        ssize_t size = TEMP_FAILURE_RETRY(recv(relay->channel, message, sizeof message, MSG_DONTWAIT));
        if (size < 0 && errno == EAGAIN)
            return;
        frame_write(relay, size > 0 ? FRAME_MESSAGE : FRAME_CLOSED, message, size > 0 ? (size_t)size : 0);
        if (size <= 0)
            relay->channel = -1;
    }
}

/* Blocks this signal and SIGPIPE, and returns a descriptor from which the former can be read. */
static int open_signal(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    int fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    sigaddset(&set, SIGPIPE);
    EXPECT(fd >= 0 && sigprocmask(SIG_BLOCK, &set, NULL) == 0);
    return fd;
}

static void init_unblocking_attributes(posix_spawnattr_t *attributes)
{
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(attributes);
    posix_spawnattr_setsigmask(attributes, &none);
    posix_spawnattr_setflags(attributes, POSIX_SPAWN_SETSIGMASK);
}

/*
 * Relays the channel until there is something else to do. Returns SIGCHLD or a signal to relay, or 0 after
 * reading a frame that is not the channel's, or -1 at the end of the input. Earlier messages go before a signal does.
 */
static int relay_until_event(struct relay *relay, struct frame *frame)
{
    for (;;) {
        struct pollfd fds[] = {{relay->input, POLLIN}, {relay->channel, POLLIN}, {relay->signals, POLLIN}};
        struct signalfd_siginfo signal;
        EXPECT(TEMP_FAILURE_RETRY(poll(fds, COUNT_OF(fds), -1)) > 0);
        forward_channel(relay);
        if (fds[2].revents && read(relay->signals, &signal, sizeof signal) == sizeof signal)
            return signal.ssi_signo == SIGCHLD ? SIGCHLD : signal.ssi_int;
        if (!fds[0].revents)
            continue;
        if (!frame_read(relay, frame))
            return -1;
        if (frame->kind == FRAME_MESSAGE)
            TEMP_FAILURE_RETRY(send(relay->channel, frame->data, frame->size, MSG_NOSIGNAL));
        else if (frame->kind == FRAME_CLOSED)
            shutdown(relay->channel, SHUT_WR);
        else
            return 0;
    }
}

/* ---- The stand-in ---- */

static pid_t start_agent(struct relay *relay, const char *command)
{
    int to_agent[2], from_agent[2];
    char *line;
    EXPECT(pipe2(to_agent, O_CLOEXEC) == 0 && pipe2(from_agent, O_CLOEXEC) == 0);
    EXPECT(fcntl(relay->channel, F_SETFD, FD_CLOEXEC) == 0 && asprintf(&line, "%s verify --agent", command) > 0);
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, to_agent[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, from_agent[1], STDOUT_FILENO);
    init_unblocking_attributes(&attributes);
    pid_t pid = 0;
    EXPECT_EQUAL(0, posix_spawn(&pid, "/bin/sh", &files, &attributes, (char *[]){"sh", "-c", line, NULL}, environ));
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    free(line);
    close(to_agent[0]);
    close(from_agent[1]);
    relay->input = from_agent[0];
    relay->output = to_agent[1];
    return pid;
}

static void await_greeting(const struct relay *relay, const char *command)
{
    char line[MAX_TEXT];
    const char *greeting = NULL;
    while (!greeting) {
        size_t length = 0;
        for (; length < sizeof line - 1; length++) {
            if (!read_exactly(relay->input, &line[length], 1))
                fail_at(PLACE_AT(__LINE__), "`%s verify --agent` has not started mcax on the other machine", command);
            if (line[length] == '\n')
                break;
        }
        line[length] = '\0';
        greeting = strstr(line, GREETING);
    }
    if (strcmp(greeting + strlen(GREETING), mcax_version()) != 0)
        fail_at(PLACE_AT(__LINE__),
                "the other machine has mcax '%s', and this one '%s'; install the same release, and "
                "give the command no terminal",
                greeting + strlen(GREETING), mcax_version());
}

static void send_role(const struct relay *relay, const char *role)
{
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, "MCAX_TEST_", strlen("MCAX_TEST_")) == 0 && strlen(*variable) <= MAX_TEXT)
            frame_write(relay, FRAME_VARIABLE, *variable, strlen(*variable));
    char start[MAX_TEXT];
    snprintf(start, sizeof start, "%s %s %s", this_configuration->name, this_case->name, role);
    frame_write(relay, FRAME_START, start, strlen(start));
}

void stand_in_for_peer(const char *command, const char *role)
{
    struct relay relay = {.channel = CHANNEL_FD, .signals = open_signal(RELAY_SIGNAL)};
    const pid_t launcher = start_agent(&relay, command);
    await_greeting(&relay, command);
    send_role(&relay, role);

    struct frame frame;
    for (int event; (event = relay_until_event(&relay, &frame)) >= 0;) {
        const int status = event == 0 ? frame_number(&frame) : 0;
        if (event > 0) {
            frame_write(&relay, FRAME_SIGNAL, &event, sizeof event);
        } else if (WIFSTOPPED(status)) {
            raise(SIGSTOP);
        } else {
            close(relay.output);
            TEMP_FAILURE_RETRY(waitpid(launcher, NULL, 0)); /* so that all of the peer's stderr has arrived */
            if (WIFSIGNALED(status) && WTERMSIG(status) != SIGKILL)
                fail_at(PLACE_AT(__LINE__), "the peer died: %s", strsignal(WTERMSIG(status)));
            if (WIFSIGNALED(status))
                raise(SIGKILL);
            exit(WEXITSTATUS(status));
        }
    }
    fail_at(PLACE_AT(__LINE__), "`%s verify --agent` ended before the peer did", command);
}

/* ---- The agent ---- */

/* Reads what the stand-in has sent with send_role, and starts that peer. Returns 0 if the input has ended. */
static pid_t start_real_peer(struct relay *relay)
{
    struct frame frame;
    while (frame_read(relay, &frame) && frame.kind == FRAME_VARIABLE) {
        char *value = strchrnul(frame.data, '=');
        EXPECT(*value == '=');
        *value++ = '\0';
        EXPECT(setenv(frame.data, value, 1) == 0);
    }
    char configuration[128], name[128], role[16];
    if (frame.kind != FRAME_START || sscanf(frame.data, "%127s %127s %15s", configuration, name, role) != 3)
        return 0;
    EXPECT(setenv(REMOTE_VARIABLE, "", 1) == 0);

    int ends[2];
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, ends[1], CHANNEL_FD);
    init_unblocking_attributes(&attributes);
    const pid_t pid = spawn_role_of(configuration, name, role, &files, &attributes);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    relay->channel = ends[0];
    return pid;
}

int run_agent(void)
{
    report_as("agent");
    signal(SIGCHLD, SIG_DFL);
    struct relay relay = {STDIN_FILENO, STDOUT_FILENO, .signals = open_signal(SIGCHLD)};
    dprintf(relay.output, GREETING "%s\n", mcax_version());
    const pid_t peer = start_real_peer(&relay);
    if (!peer)
        return EXIT_FAILURE;

    struct frame frame;
    for (int event, status; (event = relay_until_event(&relay, &frame)) >= 0;) {
        if (event == 0) {
            kill(peer, frame_number(&frame));
        } else if (waitpid(peer, &status, WNOHANG | WUNTRACED) == peer) {
            forward_channel(&relay);
            frame_write(&relay, FRAME_STATUS, &status, sizeof status);
            if (!WIFSTOPPED(status))
                return EXIT_SUCCESS;
        }
    }
    kill(peer, SIGKILL);
    return EXIT_FAILURE;
}
