/* The lead and its peers: how they start, talk around the library, and end. */
#include "role.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define GREETING_TAG (UINT64_MAX / 3)
#define MEETING (UINT64_MAX - 1)
#define FAREWELL (UINT64_MAX - 2)

/* ---- The channel ---- */

static void transmit(struct side *side, const void *data, size_t size)
{
    if (TEMP_FAILURE_RETRY(send(side->channel, data, size, MSG_NOSIGNAL)) != (ssize_t)size)
        fail_at(marked_place(), "after this, the other side had ended too early");
}

static size_t collect(struct side *side, void *data, size_t capacity)
{
    ssize_t size = TEMP_FAILURE_RETRY(recv(side->channel, data, capacity, MSG_TRUNC));
    if (size <= 0)
        fail_at(marked_place(), "after this, the other side had ended too early");
    return (size_t)size;
}

void tell(struct side *side, uint64_t value)
{
    transmit(side, &value, sizeof value);
}

uint64_t hear(struct side *side)
{
    uint64_t value = 0;
    if (collect(side, &value, sizeof value) != sizeof value)
        fail_at(marked_place(), "after this, the two sides were out of step");
    return value;
}

void tell_text(struct side *side, const char *text)
{
    EXPECT(text && strlen(text) < MAX_TEXT);
    transmit(side, text, strlen(text) + 1);
}

void hear_text(struct side *side, char text[MAX_TEXT])
{
    EXPECT(text[collect(side, text, MAX_TEXT) - 1] == '\0');
}

bool has_news(struct side *side)
{
    return poll(&(struct pollfd){.fd = side->channel, .events = POLLIN}, 1, 0) > 0;
}

static void exchange_word(struct side *side, uint64_t word)
{
    tell(side, word);
    if (hear(side) != word)
        fail_at(marked_place(), "after this, the two sides were out of step");
}

void meet(struct side *side)
{
    exchange_word(side, MEETING);
}

/* Gives the far end. */
static int open_channel(struct side *side)
{
    int ends[2];
    EXPECT(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    side->channel = ends[0];
    return ends[1];
}

/* ---- Contexts ---- */

void open_context(struct side *side, const char *extra_setting)
{
    const char *settings[2 * MAX_SETTINGS + 3] = {"link_interfaces=lo"};
    size_t count = 1;
    for (size_t i = 0; i < MAX_SETTINGS && this_configuration->settings[i]; i++)
        settings[count++] = this_configuration->settings[i];
    for (size_t i = 0; i < MAX_SETTINGS && this_case->settings[i]; i++)
        settings[count++] = this_case->settings[i];
    settings[count] = extra_setting;
    OK(mcax_open(settings, &side->mcax));
    side->done = new_completion(side);
}

void close_context(struct side *side)
{
    OK(mcax_close(side->mcax, patience_ms()));
    side->mcax = NULL;
    side->done = NULL;
}

void exchange_addresses(struct side *side)
{
    tell_text(side, mcax_address(side->mcax));
    hear_text(side, side->address);
}

void connect_sides(struct side *side)
{
    exchange_addresses(side);
    if (side->pid) {
        OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
        OK(mcax_send(side->mcax, side->peer, GREETING_TAG, NULL, 0, NULL));
    } else {
        mcax_message_t greeting;
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, GREETING_TAG, NULL, 0, &greeting, NULL));
        side->peer = greeting.from;
    }
    if (this_configuration->transport)
        EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, side->peer));
    meet(side);
}

static void introduce(struct side *side)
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
    int far_end = open_channel(&side);
    char role[16];
    snprintf(role, sizeof role, "%u", number);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, far_end, CHANNEL_FD);
    side.pid = spawn_role(role, &files, NULL);
    posix_spawn_file_actions_destroy(&files);
    close(far_end);

    introduce(&side);
    return side;
}

static int await_change(const struct side *side, int options)
{
    int status = 0;
    EXPECT(TEMP_FAILURE_RETRY(waitpid(side->pid, &status, options)) == side->pid);
    return status;
}

static int reap(struct side *side)
{
    int status = await_change(side, 0);
    close(side->channel);
    side->pid = 0;
    return status;
}

void dismiss_peer(struct side *side)
{
    exchange_word(side, FAREWELL);
    EXPECT_EQUAL(0, reap(side));
}

static void signal_peer(const struct side *side, int number)
{
    EXPECT(side->pid > 0 && kill(side->pid, number) == 0);
}

void kill_peer(struct side *side)
{
    signal_peer(side, SIGKILL);
    int status = reap(side);
    EXPECT(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

void stop_peer(struct side *side)
{
    signal_peer(side, SIGSTOP);
    int status = await_change(side, WUNTRACED);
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

static void *work(void *argument)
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
        EXPECT_EQUAL(0, pthread_create(&worker->id, NULL, work, worker));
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

static struct side first_side(void)
{
    struct side side = {.memory = this_configuration->memory, .channel = -1};
    if (side.memory == &gpu_memory && !(this_case->flags & COLD))
        start_gpu();
    if (!(this_case->flags & BARE))
        open_context(&side, NULL);
    return side;
}

static void lead_with_thread(struct side *side)
{
    snprintf(side->address, sizeof side->address, "%s", mcax_address(side->mcax));
    OK(mcax_connect(side->mcax, side->address, &side->peer, NULL));
    EXPECT_TEXT(this_configuration->transport, mcax_peer_transport(side->mcax, side->peer));

    struct side far_side = *side;
    struct threads peer;
    far_side.channel = open_channel(side);
    start_threads(&peer, &far_side, this_case->peer ? 1 : 0, this_case->peer);
    this_case->lead(side);
    join_threads(&peer);
}

void play_lead(void)
{
    struct side side = first_side();
    if (this_configuration->is_self) {
        lead_with_thread(&side);
    } else {
        if (this_case->peer && !(this_case->flags & BARE))
            side = start_peer(&side, 0);
        this_case->lead(&side);
    }
    if (side.pid)
        dismiss_peer(&side);
    close_context(&side);
}

void play_peer(unsigned number)
{
    struct side side = first_side();
    side.number = number;
    side.channel = CHANNEL_FD;
    introduce(&side);
    this_case->peer(&side);
    exchange_word(&side, FAREWELL);
    close_context(&side);
}
