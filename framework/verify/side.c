/*
 * The life of the lead and its peers: the channel between them, their contexts, starting and ending peer processes, and
 * worker threads.
 */
#include "closed_stdio.h"
#include "role.h"

#include <dirent.h>
#include <errno.h>
#include <mcax/component.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* The tag of the lead's first message, from which the peer learns the lead's id. */
#define HELLO_TAG (UINT64_MAX / 3)
/* Values that both sides send on the channel: at a barrier, and when the case's functions have returned. */
#define BARRIER_WORD (UINT64_MAX - 1)
#define FINISHED_WORD (UINT64_MAX - 2)

/* ---- The channel ---- */

static void channel_write(struct side *side, const void *data, size_t size)
{
    if (TEMP_FAILURE_RETRY(send(side->channel, data, size, MSG_NOSIGNAL)) != (ssize_t)size)
        fail_after_last_step("the other side ended too early");
}

static size_t channel_read(struct side *side, void *data, size_t capacity)
{
    ssize_t size = TEMP_FAILURE_RETRY(recv(side->channel, data, capacity, MSG_TRUNC));
    if (size <= 0)
        fail_after_last_step("the other side ended too early");
    return (size_t)size;
}

void channel_send(struct side *side, uint64_t value)
{
    channel_write(side, &value, sizeof value);
}

uint64_t channel_recv(struct side *side)
{
    uint64_t value = 0;
    if (channel_read(side, &value, sizeof value) != sizeof value)
        fail_after_last_step("the two sides got out of step on the channel");
    return value;
}

void channel_send_text(struct side *side, const char *text)
{
    EXPECT(text && strlen(text) < MAX_TEXT);
    channel_write(side, text, strlen(text) + 1);
}

void channel_recv_text(struct side *side, char text[MAX_TEXT])
{
    EXPECT(text[channel_read(side, text, MAX_TEXT) - 1] == '\0');
}

bool channel_is_readable(struct side *side)
{
    return poll(&(struct pollfd){.fd = side->channel, .events = POLLIN}, 1, 0) > 0;
}

static void exchange_word(struct side *side, uint64_t word)
{
    channel_send(side, word);
    if (channel_recv(side) != word)
        fail_after_last_step("the two sides got out of step on the channel");
}

void channel_barrier(struct side *side)
{
    exchange_word(side, BARRIER_WORD);
}

/* Stores one end of a new channel in `side`, and returns the other. */
static int open_channel(struct side *side)
{
    int ends[2];
    mcax_guard_stdio();
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    mcax_unguard_stdio(-1);
    side->channel = ends[0];
    return ends[1];
}

/* ---- Contexts ---- */

/* Removes the folder that holds a context's Unix socket. Peers can then reach the context only by TCP. */
static void remove_socket_folder(const char *folder)
{
    DIR *listing = opendir(folder);
    EXPECT(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        EXPECT(*entry->d_name == '.' || unlinkat(dirfd(listing), entry->d_name, 0) == 0);
    closedir(listing);
    EXPECT(rmdir(folder) == 0);
}

void open_context(struct side *side, const char *extra_setting)
{
    const char *settings[2 * MAX_SETTINGS + 4] = {"link_interfaces=lo"};
    size_t count = is_remote_run() ? 0 : 1;
    char socket_setting[] = "link_socket_dir=/tmp/mcax-far-XXXXXX", *socket_folder = strchr(socket_setting, '=') + 1;
    if (this_case->flags & FAR_PEERS) {
        EXPECT(mkdtemp(socket_folder));
        settings[count++] = socket_setting;
    }
    for (size_t i = 0; i < MAX_SETTINGS && this_configuration->settings[i]; i++)
        settings[count++] = this_configuration->settings[i];
    for (size_t i = 0; i < MAX_SETTINGS && this_case->settings[i]; i++)
        settings[count++] = this_case->settings[i];
    settings[count] = extra_setting;
    OK(mcax_open(settings, &side->mcax));
    close_stdio_if_asked(STDIO_CLOSED_AFTER_OPEN);
    if (this_case->flags & FAR_PEERS)
        remove_socket_folder(socket_folder);
    side->done = new_completion(side);
}

void close_context(struct side *side)
{
    expect_stdio_still_closed();
    OK(mcax_close(side->mcax, patience_ms()));
    expect_stdio_still_closed();
    side->mcax = NULL;
    side->done = NULL;
}

void exchange_addresses(struct side *side)
{
    channel_send_text(side, mcax_address(side->mcax));
    channel_recv_text(side, side->address);
}

void connect_sides(struct side *side)
{
    exchange_addresses(side);
    if (side->pid) {
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
        OK(mcax_send(side->mcax, side->peer, HELLO_TAG, NULL, 0, NULL));
    } else {
        mcax_message_t hello;
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, HELLO_TAG, NULL, 0, &hello, NULL));
        side->peer = hello.from;
    }
    if (this_configuration->transport)
        EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, side->peer));
    expect_stdio_still_closed();
    channel_barrier(side);
}

/* Connects a new pair, only exchanges addresses (UNCONNECTED), or does nothing (BARE). */
static void set_up_pair(struct side *side)
{
    if (this_case->flags & UNCONNECTED)
        exchange_addresses(side);
    else if (!(this_case->flags & BARE))
        connect_sides(side);
}

/* ---- Peers ---- */

struct side start_peer(const struct side *lead, unsigned number)
{
    struct side side = {.mcax = lead->mcax, .done = lead->done, .memory = lead->memory, .number = number};
    int peer_end = open_channel(&side);
    char role[16];
    snprintf(role, sizeof role, "%u", number);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    pass_on_stdio(&files);
    posix_spawn_file_actions_adddup2(&files, peer_end, CHANNEL_FD);
    side.pid = spawn_role(role, &files, NULL);
    posix_spawn_file_actions_destroy(&files);
    close(peer_end);

    set_up_pair(&side);
    return side;
}

static int wait_for_peer_process(const struct side *side, int options)
{
    int status = 0;
    EXPECT(TEMP_FAILURE_RETRY(waitpid(side->pid, &status, options)) == side->pid);
    return status;
}

static int reap_peer(struct side *side)
{
    int status = wait_for_peer_process(side, 0);
    close(side->channel);
    side->pid = 0;
    return status;
}

void dismiss_peer(struct side *side)
{
    expect_stdio_still_closed();
    exchange_word(side, FINISHED_WORD);
    EXPECT_EQUAL(0, reap_peer(side));
}

static void signal_peer(const struct side *side, int number)
{
    EXPECT(side->pid > 0);
    if (is_remote_run()) {
        EXPECT(sigqueue(side->pid, RELAY_SIGNAL, (union sigval){.sival_int = number}) == 0);
        EXPECT(number == SIGSTOP || kill(side->pid, SIGCONT) == 0); /* the stand-in may be stopped */
    } else {
        EXPECT(kill(side->pid, number) == 0);
    }
}

void kill_peer(struct side *side)
{
    signal_peer(side, SIGKILL);
    int status = reap_peer(side);
    EXPECT(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

void stop_peer(struct side *side)
{
    signal_peer(side, SIGSTOP);
    int status = wait_for_peer_process(side, WUNTRACED);
    EXPECT(WIFSTOPPED(status));
}

void resume_peer(struct side *side)
{
    signal_peer(side, SIGCONT);
}

void stand_by(struct side *side)
{
    (void)side;
}

/* ---- Threads ---- */

static void *worker_main(void *argument)
{
    struct worker *worker = argument;
    worker->function(&worker->side);
    return NULL;
}

void start_threads(struct threads *threads, const struct side *side, unsigned count, void (*function)(struct side *))
{
    EXPECT(count <= MAX_THREADS);
    threads->count = count;
    for (unsigned i = 0; i < count; i++) {
        struct worker *worker = &threads->workers[i];
        *worker = (struct worker){.function = function, .side = *side};
        worker->side.thread = i;
        worker->side.done = side->mcax ? new_completion(side) : NULL;
        EXPECT_EQUAL(0, pthread_create(&worker->id, NULL, worker_main, worker));
    }
}

void join_threads(struct threads *threads)
{
    for (unsigned i = 0; i < threads->count; i++)
        EXPECT_EQUAL(0, pthread_join(threads->workers[i].id, NULL));
}

void in_threads(const struct side *side, unsigned count, void (*function)(struct side *))
{
    struct threads threads;
    start_threads(&threads, side, count, function);
    join_threads(&threads);
}

/* ---- Roles ---- */

/* The side that a process starts with, before it has a channel or a peer. */
static struct side first_side(void)
{
    struct side side = {.memory = this_configuration->memory, .channel = -1};
    close_stdio_if_asked(STDIO_CLOSED_AT_START);
    if (side.memory == &gpu_memory && !(this_case->flags & NO_GPU_INIT))
        start_gpu();
    if (!(this_case->flags & BARE))
        open_context(&side, NULL);
    return side;
}

/* For an is_self configuration: connects the context to itself, and runs the peer function in a thread. */
static void play_both_roles(struct side *side)
{
    snprintf(side->address, sizeof side->address, "%s", mcax_address(side->mcax));
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, side->peer));

    struct side peer_side = *side;
    struct threads peer;
    peer_side.channel = open_channel(side);
    start_threads(&peer, &peer_side, this_case->peer ? 1 : 0, this_case->peer);
    this_case->lead(side);
    join_threads(&peer);
}

void play_lead(void)
{
    struct side side = first_side();
    if (this_configuration->is_self) {
        play_both_roles(&side);
    } else {
        if (this_case->peer && !(this_case->flags & BARE))
            side = start_peer(&side, 0);
        this_case->lead(&side);
    }
    if (side.pid)
        dismiss_peer(&side);
    close_context(&side);
    stop_gpu();
}

void play_peer(unsigned number)
{
    struct side side = first_side();
    side.number = number;
    side.channel = CHANNEL_FD;
    set_up_pair(&side);
    this_case->peer(&side);
    expect_stdio_still_closed();
    exchange_word(&side, FINISHED_WORD);
    close_context(&side);
    stop_gpu();
}
