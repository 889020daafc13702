/*
 * The soak test: a seeded random test. Several processes run every kind of operation against each other, from
 * several threads, while the lead kills, stops and resumes them. The seed fixes each thread's choices, though not how
 * the threads interleave.
 *
 * Results are checked against a model. Each thread has its own slice of every process's data region and its own word
 * for atomics, so it knows what they must contain. Each message's pattern encodes its sequence number. The first STEADY
 * processes are never killed or disconnected from each other, so between them only a revocation may cause an error.
 */
#include "verify/harness.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/*
 * A replacement process uses other slices than the process that it replaces, whose last puts may still be in flight.
 * That is why there are twice as many slices as threads.
 */
enum { PROCESSES = 4, STEADY = 2, THREADS = 2, SLICES = 2 * PROCESSES * THREADS, MAX_SPANS = 64, KNOWN_PEERS = 256 };
enum { SLICE_SIZE = 300 << 10, LONGEST = 2200 << 10 };

struct configuration configurations[] = {
    {.name = "smcuda", .settings = {"btl=smcuda"}, .memory = &malloc_memory, .transport = "smcuda"},
#ifdef WITH_UCX
    {.name = "ucx", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx"},
#endif
#ifdef WITH_GPU
    {.name = "gpu", .settings = {"btl=smcuda"}, .memory = &gpu_memory, .transport = "smcuda"},
#endif
    {0},
};

/* Where a process publishes a region's key. It may be killed while writing, but a torn key only gives MCAX_INVALID. */
struct key_slot {
    _Atomic uint64_t version; /* even from just before a revocation until the new key is posted */
    _Atomic char key[256];
};

/* Mapped by the lead and every peer. `pool` is a process's data region, and `words` its region for atomics. */
static struct shared_state {
    uint64_t seed;
    _Atomic enum { RUNNING, FINISHING, OVER } phase;
    _Atomic uint64_t operations, revocations;
    struct {
        struct key_slot pool, words;
        _Atomic int64_t active_at[THREADS];
    } processes[PROCESSES];
} * shared;

/* ---- The state of one thread ---- */

/*
 * A thread that starts operations. `self` is its process's index. For each process, `views` has the remotes that it has
 * attached, the value that its word there should have, and how many messages it has sent on the current connection.
 */
struct actor {
    struct side side;
    unsigned self, slice;
    uint64_t random;
    struct buffer *source, *destination;
    struct view {
        mcax_remote_t *pool, *words;
        uint64_t pool_version, word, sent;
        bool knows_word;
        mcax_peer_t sent_to;
    } views[PROCESSES];
};

static struct actor actors[THREADS];
static struct published_region pool;

/* The SplitMix64 generator. */
static uint64_t random_below(uint64_t *state, uint64_t below)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (mixed ^ mixed >> 31) % below;
}

/* A size from 8 to `most`, spread about evenly over the powers of two. */
static size_t random_size(struct actor *actor, size_t most)
{
    return 8 + random_below(&actor->random, (uint64_t)2 << random_below(&actor->random, 22)) % (most - 7);
}

static void post_key(struct key_slot *slot, const mcax_region_t *region)
{
    const char *key = mcax_region_key(region);
    for (size_t i = 0; i <= strlen(key); i++)
        slot->key[i] = key[i];
    slot->version++;
}

/* Returns whether `status` is MCAX_OK. Fails the test on an error that the model does not allow. */
static bool check_status(const struct actor *actor, unsigned other, mcax_status_t status, bool may_be_revoked)
{
    bool may_be_lost = actor->self >= STEADY || other >= STEADY;
    if (status != MCAX_OK && !(status == MCAX_REVOKED && may_be_revoked) &&
        !((status == MCAX_PEER_LOST || status == MCAX_UNREACHABLE) && may_be_lost))
        fail_at(PLACE_AT(__LINE__), "an operation on process %u gave %s", other, mcax_status_name(status));
    return status == MCAX_OK;
}

/* Returns NULL if the key is torn or revoked, or its process is lost. Sets *version to the version that it read. */
static mcax_remote_t *attach_posted_key(struct actor *actor, unsigned other, const struct key_slot *slot,
                                        uint64_t *version)
{
    char key[sizeof slot->key];
    mcax_remote_t *remote = NULL;
    *version = slot->version;
    for (size_t i = 0; i < sizeof key; i++)
        key[i] = slot->key[i];
    mcax_status_t status =
        final_status(mcax_attach(actor->side.mcax, key, &remote, actor->side.done), actor->side.done);
    return status != MCAX_INVALID && check_status(actor, other, status, true) ? remote : NULL;
}

static void detach_and_clear(mcax_remote_t **remote)
{
    mcax_detach(*remote);
    *remote = NULL;
}

/* ---- What a thread does ---- */

static void write_and_read_back(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    const struct key_slot *slot = &shared->processes[other].pool;
    if (!view->pool && !(view->pool = attach_posted_key(actor, other, slot, &view->pool_version)))
        return;
    mcax_span_t spans[MAX_SPANS] = {0};
    size_t count = random_below(&actor->random, 2) ? 1 : 1 + random_below(&actor->random, MAX_SPANS),
           stride = SLICE_SIZE / count;
    uint64_t seed = random_below(&actor->random, BLANK);
    for (size_t i = 0; i < count; i++) {
        size_t size = random_size(actor, stride), start = i * stride + random_below(&actor->random, stride - size + 1);
        spans[i] = (mcax_span_t){start, (uint64_t)actor->slice * SLICE_SIZE + start, size};
        fill_part(actor->source, start, size, seed);
    }
    mcax_completion_t *done = actor->side.done;
    const mcax_span_t only = spans[0];
    mcax_status_t status =
        final_status(count > 1 ? mcax_putv(view->pool, actor->source->data, spans, count, done)
                               : mcax_put(view->pool, only.remote, actor->source->data + only.local, only.size, done),
                     done);
    if (status == MCAX_OK)
        status = final_status(
            count > 1 ? mcax_getv(view->pool, actor->destination->data, spans, count, done)
                      : mcax_get(view->pool, only.remote, actor->destination->data + only.local, only.size, done),
            done);
    for (size_t i = 0; status == MCAX_OK && i < count; i++)
        EXPECT(part_has_pattern(actor->destination, spans[i].local, spans[i].size, seed, spans[i].local));
    bool may_be_revoked = slot->version != view->pool_version || view->pool_version % 2 == 0 || other >= STEADY;
    if (!check_status(actor, other, status, may_be_revoked) || random_below(&actor->random, 50) == 0)
        detach_and_clear(&view->pool);
}

static bool attach_words(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    if (!view->words) {
        view->knows_word = false;
        view->words = attach_posted_key(actor, other, &shared->processes[other].words, &(uint64_t){0});
    }
    return view->words != NULL;
}

static void change_word(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    uint64_t old = 0, value = random_below(&actor->random, UINT64_MAX), offset = 8 * (uint64_t)actor->slice;
    mcax_completion_t *done = actor->side.done;
    bool swaps = value % 2;
    mcax_status_t started = swaps ? mcax_compare_swap(view->words, offset, 8, view->word, value, &old, done)
                                  : mcax_atomic(view->words, offset, 8, MCAX_ADD, value, &old, done);
    if (!check_status(actor, other, final_status(started, done), false)) {
        detach_and_clear(&view->words);
        return;
    }
    EXPECT(!view->knows_word || old == view->word);
    view->word = !swaps ? old + value : old == view->word ? value : old;
    view->knows_word = true;
}

static void send_next(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    mcax_peer_t peer = mcax_remote_owner(view->words);
    view->sent = peer == view->sent_to ? view->sent : 0;
    view->sent_to = peer;
    size_t size = random_size(actor, LONGEST);
    uint64_t send_kind = random_below(&actor->random, 8);
    fill_part(actor->source, 0, size, view->sent);
    mcax_status_t started = (send_kind == 0 ? mcax_notify : mcax_send)(actor->side.mcax, peer, actor->side.thread,
                                                                       actor->source->data, size, actor->side.done);
    if (send_kind == 1)
        OK(mcax_cancel(actor->side.done));
    mcax_status_t status = final_status(started, actor->side.done);
    view->sent += status == MCAX_OK;
    if (!(send_kind == 1 && status == MCAX_CANCELLED) && !check_status(actor, other, status, false))
        detach_and_clear(&view->words);
}

static void revoke_and_reuse(struct actor *actor)
{
    struct key_slot *slot = &shared->processes[actor->self].pool;
    slot->version++;
    OK(mcax_deregister(pool.region, patience_ms()));
    fill(pool.buffer, BLANK);
    usleep((useconds_t)random_below(&actor->random, 300));
    EXPECT(has_pattern(pool.buffer, BLANK));
    OK(mcax_register(actor->side.mcax, pool.buffer->data, pool.buffer->size, READ_WRITE, &pool.region));
    post_key(slot, pool.region);
    shared->revocations++;
}

static void fork_briefly(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(EXIT_SUCCESS);
    EXPECT(waitpid(child, NULL, 0) == child);
}

/* The thread exits at random, about once in 200 operations, so that the cleanup of a thread's state is tested too. */
static void *run_random_operations(void *argument)
{
    struct actor *actor = argument;
    set_failure_note("seed %llu, process %u", (unsigned long long)shared->seed, actor->self);
    for (uint64_t choice; shared->phase == RUNNING && (choice = random_below(&actor->random, 1000)) >= 5;
         shared->operations++) {
        unsigned other = (unsigned)random_below(&actor->random, PROCESSES);
        shared->processes[actor->self].active_at[actor->side.thread] = now_ms();
        if (choice < 7)
            fork_briefly();
        else if (choice < 60 && actor->side.thread == 0)
            revoke_and_reuse(actor);
        else if (choice < 500)
            write_and_read_back(actor, other);
        else if (!attach_words(actor, other))
            continue;
        else if (choice < 504 && (actor->self >= STEADY || other >= STEADY))
            OK(mcax_disconnect(actor->side.mcax, mcax_remote_owner(actor->views[other].words)));
        else
            (choice < 700 ? change_word : send_next)(actor, other);
    }
    return NULL;
}

/* Starts a new thread for this actor each time that the previous one exits. */
static void run_actor(struct side *side)
{
    struct actor *actor = &actors[side->thread];
    *actor = (struct actor){*side,
                            side->number % PROCESSES,
                            side->number % (2 * PROCESSES) * THREADS + side->thread,
                            shared->seed * 1000003 + side->number * THREADS + side->thread,
                            buffer_new(side, LONGEST, BLANK),
                            buffer_new(side, SLICE_SIZE, BLANK)};
    for (pthread_t thread; shared->phase == RUNNING;)
        EXPECT(pthread_create(&thread, NULL, run_random_operations, actor) == 0 && pthread_join(thread, NULL) == 0);
}

/* ---- Receiving: a sending thread's index is its tag, and each tag has a receiving thread ---- */

/* The number that the next message on this connection must have. A new connection replaces the least recently used. */
static uint64_t next_sequence_number(const mcax_message_t *message)
{
    static _Thread_local struct sequence {
        mcax_peer_t from;
        uint64_t received;
        int64_t used;
    } sequences[KNOWN_PEERS];
    struct sequence *sequence = sequences, *oldest = NULL;
    for (; sequence < sequences + KNOWN_PEERS && sequence->from != message->from; sequence++)
        if (!oldest || sequence->used < oldest->used)
            oldest = sequence;
    if (sequence == sequences + KNOWN_PEERS)
        *(sequence = oldest) = (struct sequence){.from = message->from};
    sequence->used = now_ms();
    return sequence->received++;
}

static void check_message(void *arg, const mcax_message_t *message, const void *data)
{
    (void)arg;
    EXPECT(data && host_has_pattern(data, message->size, next_sequence_number(message)));
}

/*
 * Thread 0 gets its messages through a callback. The other thread uses mcax_recv, after a probe about half of the time.
 */
static void receive_messages(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LONGEST, BLANK);
    set_failure_note("seed %llu, process %u", (unsigned long long)shared->seed, side->number % PROCESSES);
    if (side->thread == 0)
        OK(mcax_on_message(side->mcax, 0, check_message, NULL));
    while (side->thread == 0 && shared->phase != OVER)
        EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress(side->mcax, 20));
    for (mcax_message_t message; shared->phase != OVER;) {
        if (shared->operations % 2 &&
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, side->thread, NULL, 20)) !=
                MCAX_OK)
            continue;
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, side->thread, buffer->data, LONGEST, &message, side->done));
        mcax_status_t status = mcax_wait(side->done, 20);
        if (status == MCAX_TIMEOUT && OK(mcax_cancel(side->done)) == MCAX_OK)
            status = await(side->done);
        if (status != MCAX_CANCELLED && EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, status) == MCAX_OK)
            EXPECT(part_has_pattern(buffer, 0, message.size, next_sequence_number(&message), 0));
    }
}

static void map_shared_state(int fd)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    EXPECT(shared != MAP_FAILED);
}

/*
 * Processes 1 and 2 use mcax_alloc memory, and the last has cma or CUDA IPC turned off, so that every path is in use.
 */
static void run_peer(struct side *side)
{
    static uint64_t words[SLICES];
    char path[MAX_TEXT];
    unsigned self = side->number % PROCESSES;
    channel_recv_text(side, path);
    map_shared_state(open(path, O_RDWR | O_CLOEXEC));
    bool is_gpu = side->memory == &gpu_memory;
    open_context(side, self + 1 < PROCESSES ? NULL
                       : is_gpu             ? "btl_smcuda_use_cuda_ipc=false"
                                            : "btl_smcuda_use_cma=false");
    side->memory = self % 2 != self / 2 && !is_gpu ? &library_memory : side->memory;

    mcax_region_t *region = NULL;
    pool.buffer = buffer_new(side, SLICES * SLICE_SIZE, BLANK);
    OK(mcax_register(side->mcax, pool.buffer->data, pool.buffer->size, READ_WRITE, &pool.region));
    OK(mcax_register(side->mcax, words, sizeof words, READ_WRITE, &region));
    post_key(&shared->processes[self].pool, pool.region);
    post_key(&shared->processes[self].words, region);

    struct threads receivers;
    start_threads(&receivers, side, THREADS, receive_messages);
    in_threads(side, THREADS, run_actor);
    channel_send(side, 0);
    join_threads(&receivers);
}

/* ---- The lead ---- */

/* Starts a peer, and sends it a path through which it can open the shared state. */
static struct side start_process(const struct side *lead, unsigned number, int shared_fd)
{
    char path[64];
    struct side process = start_peer(lead, number);
    for (unsigned thread = 0; thread < THREADS; thread++)
        shared->processes[number % PROCESSES].active_at[thread] = now_ms();
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), shared_fd);
    channel_send_text(&process, path);
    return process;
}

static uint64_t number_from_environment(const char *variable, uint64_t fallback)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : fallback;
}

/* Stops or kills a random process at random intervals, and fails if any thread makes no progress for too long. */
static void inject_process_faults(struct side *side)
{
    struct side processes[PROCESSES];
    int fd = memfd_create("soak-state", MFD_CLOEXEC);
    EXPECT(ftruncate(fd, sizeof *shared) == 0);
    map_shared_state(fd);
    uint64_t random = shared->seed = number_from_environment("MCAX_TEST_SEED", (uint64_t)now_ms() % 1000000), kills = 0;
    fprintf(stderr, "seed %llu\n", (unsigned long long)shared->seed);
    for (unsigned i = 0; i < PROCESSES; i++)
        processes[i] = start_process(side, i, fd);

    for (int64_t end = now_ms() + 1000 * (int64_t)number_from_environment("MCAX_TEST_SECONDS", 5); now_ms() < end;) {
        sleep_ms((int)random_below(&random, number_from_environment("MCAX_TEST_CALM_MS", 400)));
        struct side *victim = &processes[random_below(&random, PROCESSES)];
        bool is_killed = victim >= processes + STEADY && random_below(&random, 4) != 0;
        if (!is_killed || random_below(&random, 4) == 0) {
            stop_peer(victim);
            sleep_ms((int)random_below(&random, 30));
        }
        if (is_killed) {
            kill_peer(victim);
            *victim = start_process(side, victim->number + PROCESSES, fd);
            kills++;
        } else {
            resume_peer(victim);
        }
        for (unsigned i = 0; i < PROCESSES * THREADS; i++)
            EXPECT_BELOW(2 * patience_ms(), now_ms() - shared->processes[i / THREADS].active_at[i % THREADS]);
    }

    shared->phase = FINISHING;
    for (unsigned i = 0; i < PROCESSES; i++)
        channel_recv(&processes[i]);
    shared->phase = OVER;
    for (unsigned i = 0; i < PROCESSES; i++)
        dismiss_peer(&processes[i]);
    fprintf(stderr, "%llu operations, %llu revocations, %llu kills\n", (unsigned long long)shared->operations,
            (unsigned long long)shared->revocations, (unsigned long long)kills);
    EXPECT(shared->operations > 0);
}

static const struct test_case soak_cases[] = {
    {"random_work_survives_random_faults", "Every byte, the order of messages and every status agree with the model.",
     inject_process_faults, run_peer, BARE | THREADED, .settings = {"verbose=-1", "max_callback_size=4m"}},
    {0},
};
const struct test_case *const case_tables[] = {soak_cases, NULL};
