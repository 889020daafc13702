/*
 * A seeded random test. Several processes do every kind of operation to each other, from several threads, while the
 * lead kills, stops and resumes them. The seed fixes each thread's choices, though not how the threads interleave.
 *
 * The model: each thread has its own lane of every region and its own word, so it knows what they must hold; each
 * message carries its number in its pattern; and the first two processes never die or part, so between them only a
 * revocation may fail anything.
 */
#include "verify/harness.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROCESSES = 4, STEADY = 2, THREADS = 2, LANES = 2 * PROCESSES * THREADS, MAX_SPANS = 64, KNOWN_PEERS = 256 };
enum { LANE = 300 << 10, LONGEST = 2200 << 10 };

struct configuration configurations[] = {
    {.name = "smcuda", .settings = {"btl=smcuda"}, .memory = &heap_memory, .transport = "smcuda"},
#ifdef WITH_UCX
    {.name = "ucx", .settings = {"btl=ucx"}, .memory = &heap_memory, .transport = "ucx"},
#endif
#ifdef WITH_GPU
    {.name = "gpu", .settings = {"btl=smcuda"}, .memory = &gpu_memory, .transport = "smcuda"},
#endif
    {0},
};

/* A key that its one writer may die while changing: a torn one is only invalid. */
struct notice {
    _Atomic uint64_t version; /* even from before the region is revoked until it is replaced */
    _Atomic char key[256];
};

/* In memory that all of them share. */
static struct board {
    uint64_t seed;
    _Atomic enum { RUNNING, FINISHING, OVER } phase;
    _Atomic uint64_t operations, revocations;
    struct {
        struct notice pool, words;
        _Atomic int64_t active_at[THREADS];
    } processes[PROCESSES];
} * board;

/* ---- One thread's view ---- */

struct actor {
    struct side side;
    unsigned self, lane;
    uint64_t random;
    struct buffer *source, *target;
    struct view {
        mcax_remote_t *pool, *words;
        uint64_t pool_version, word, sent;
        bool knows_word;
        mcax_peer_t sent_to;
    } views[PROCESSES];
};

static struct actor actors[THREADS];
static struct offer pool;

static uint64_t draw(uint64_t *state, uint64_t below)
{
    uint64_t mixed = *state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (mixed ^ mixed >> 31) % below;
}

/* From 8 to `most`, evenly over the powers of two. */
static size_t draw_size(struct actor *actor, size_t most)
{
    return 8 + draw(&actor->random, (uint64_t)2 << draw(&actor->random, 22)) % (most - 7);
}

static void post(struct notice *notice, const mcax_region_t *region)
{
    const char *key = mcax_region_key(region);
    for (size_t i = 0; i <= strlen(key); i++)
        notice->key[i] = key[i];
    notice->version++;
}

/* Returns whether it succeeded, and fails the test where the model has no excuse. */
static bool judge(const struct actor *actor, unsigned other, mcax_status_t status, bool may_be_revoked)
{
    bool may_be_lost = actor->self >= STEADY || other >= STEADY;
    if (status != MCAX_OK && !(status == MCAX_REVOKED && may_be_revoked) &&
        !((status == MCAX_PEER_LOST || status == MCAX_UNREACHABLE) && may_be_lost))
        fail_at(PLACE_AT(__LINE__), "an operation on process %u gave %s", other, mcax_status_name(status));
    return status == MCAX_OK;
}

/* NULL if it is not to be had just now. */
static mcax_remote_t *attach(struct actor *actor, unsigned other, const struct notice *notice, uint64_t *version)
{
    char key[sizeof notice->key];
    mcax_remote_t *remote = NULL;
    *version = notice->version;
    for (size_t i = 0; i < sizeof key; i++)
        key[i] = notice->key[i];
    mcax_status_t status = outcome(mcax_attach(actor->side.mcax, key, &remote, actor->side.done), actor->side.done);
    return status != MCAX_INVALID && judge(actor, other, status, true) ? remote : NULL;
}

static void forget(mcax_remote_t **remote)
{
    mcax_detach(*remote);
    *remote = NULL;
}

/* ---- What a thread does ---- */

static void write_and_read_back(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    const struct notice *notice = &board->processes[other].pool;
    if (!view->pool && !(view->pool = attach(actor, other, notice, &view->pool_version)))
        return;
    mcax_span_t spans[MAX_SPANS] = {0};
    size_t count = draw(&actor->random, 2) ? 1 : 1 + draw(&actor->random, MAX_SPANS), stride = LANE / count;
    uint64_t seed = draw(&actor->random, BLANK);
    for (size_t i = 0; i < count; i++) {
        size_t size = draw_size(actor, stride), start = i * stride + draw(&actor->random, stride - size + 1);
        spans[i] = (mcax_span_t){start, (uint64_t)actor->lane * LANE + start, size};
        fill_part(actor->source, start, size, seed);
    }
    mcax_completion_t *done = actor->side.done;
    const mcax_span_t only = spans[0];
    mcax_status_t status =
        outcome(count > 1 ? mcax_putv(view->pool, actor->source->data, spans, count, done)
                          : mcax_put(view->pool, only.remote, actor->source->data + only.local, only.size, done),
                done);
    if (status == MCAX_OK)
        status =
            outcome(count > 1 ? mcax_getv(view->pool, actor->target->data, spans, count, done)
                              : mcax_get(view->pool, only.remote, actor->target->data + only.local, only.size, done),
                    done);
    for (size_t i = 0; status == MCAX_OK && i < count; i++)
        EXPECT(part_holds(actor->target, spans[i].local, spans[i].size, seed, spans[i].local));
    bool may_be_revoked = notice->version != view->pool_version || view->pool_version % 2 == 0 || other >= STEADY;
    if (!judge(actor, other, status, may_be_revoked) || draw(&actor->random, 50) == 0)
        forget(&view->pool);
}

static bool reach_words(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    if (!view->words) {
        view->knows_word = false;
        view->words = attach(actor, other, &board->processes[other].words, &(uint64_t){0});
    }
    return view->words != NULL;
}

static void change_word(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    uint64_t old = 0, value = draw(&actor->random, UINT64_MAX), offset = 8 * (uint64_t)actor->lane;
    mcax_completion_t *done = actor->side.done;
    bool swaps = value % 2;
    mcax_status_t started = swaps ? mcax_compare_swap(view->words, offset, 8, view->word, value, &old, done)
                                  : mcax_atomic(view->words, offset, 8, MCAX_ADD, value, &old, done);
    if (!judge(actor, other, outcome(started, done), false)) {
        forget(&view->words);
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
    size_t size = draw_size(actor, LONGEST);
    uint64_t manner = draw(&actor->random, 8);
    fill_part(actor->source, 0, size, view->sent);
    mcax_status_t started = (manner == 0 ? mcax_notify : mcax_send)(actor->side.mcax, peer, actor->side.thread,
                                                                    actor->source->data, size, actor->side.done);
    if (manner == 1)
        OK(mcax_cancel(actor->side.done));
    mcax_status_t status = outcome(started, actor->side.done);
    view->sent += status == MCAX_OK;
    if (!(manner == 1 && status == MCAX_CANCELLED) && !judge(actor, other, status, false))
        forget(&view->words);
}

static void revoke_and_reuse(struct actor *actor)
{
    struct notice *notice = &board->processes[actor->self].pool;
    notice->version++;
    OK(mcax_deregister(pool.region, patience_ms()));
    fill(pool.buffer, BLANK);
    usleep((useconds_t)draw(&actor->random, 300));
    EXPECT(holds(pool.buffer, BLANK));
    OK(mcax_register(actor->side.mcax, pool.buffer->data, pool.buffer->size, READ_WRITE, &pool.region));
    post(notice, pool.region);
    board->revocations++;
}

static void fork_briefly(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(EXIT_SUCCESS);
    EXPECT(waitpid(child, NULL, 0) == child);
}

/* It exits now and then, and a new thread takes over. */
static void *act_for_a_while(void *argument)
{
    struct actor *actor = argument;
    note("seed %llu, process %u", (unsigned long long)board->seed, actor->self);
    for (uint64_t choice; board->phase == RUNNING && (choice = draw(&actor->random, 1000)) >= 5; board->operations++) {
        unsigned other = (unsigned)draw(&actor->random, PROCESSES);
        board->processes[actor->self].active_at[actor->side.thread] = now_ms();
        if (choice < 7)
            fork_briefly();
        else if (choice < 60 && actor->side.thread == 0)
            revoke_and_reuse(actor);
        else if (choice < 500)
            write_and_read_back(actor, other);
        else if (!reach_words(actor, other))
            continue;
        else if (choice < 504 && (actor->self >= STEADY || other >= STEADY))
            OK(mcax_disconnect(actor->side.mcax, mcax_remote_owner(actor->views[other].words)));
        else
            (choice < 700 ? change_word : send_next)(actor, other);
    }
    return NULL;
}

static void act(struct side *side)
{
    struct actor *actor = &actors[side->thread];
    *actor = (struct actor){*side,
                            side->number % PROCESSES,
                            side->number % (2 * PROCESSES) * THREADS + side->thread,
                            board->seed * 1000003 + side->number * THREADS + side->thread,
                            buffer_new(side, LONGEST, BLANK),
                            buffer_new(side, LANE, BLANK)};
    for (pthread_t thread; board->phase == RUNNING;)
        EXPECT(pthread_create(&thread, NULL, act_for_a_while, actor) == 0 && pthread_join(thread, NULL) == 0);
}

/* ---- Receiving: each thread's messages have a tag, and here a thread ---- */

/* Old connections give way to new ones. */
static uint64_t next_number(const mcax_message_t *message)
{
    static _Thread_local struct stream {
        mcax_peer_t from;
        uint64_t received;
        int64_t used;
    } streams[KNOWN_PEERS];
    struct stream *stream = streams, *oldest = NULL;
    for (; stream < streams + KNOWN_PEERS && stream->from != message->from; stream++)
        if (!oldest || stream->used < oldest->used)
            oldest = stream;
    if (stream == streams + KNOWN_PEERS)
        *(stream = oldest) = (struct stream){.from = message->from};
    stream->used = now_ms();
    return stream->received++;
}

static void check_message(void *arg, const mcax_message_t *message, const void *data)
{
    (void)arg;
    EXPECT(data && host_holds(data, message->size, next_number(message)));
}

/* The first tag goes to a callback, and half of the other's messages are probed. */
static void receive(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LONGEST, BLANK);
    note("seed %llu, process %u", (unsigned long long)board->seed, side->number % PROCESSES);
    if (side->thread == 0)
        OK(mcax_on_message(side->mcax, 0, check_message, NULL));
    while (side->thread == 0 && board->phase != OVER)
        EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_progress(side->mcax, 20));
    for (mcax_message_t message; board->phase != OVER;) {
        if (board->operations % 2 &&
            EXPECT_EITHER(MCAX_OK, MCAX_TIMEOUT, mcax_probe(side->mcax, MCAX_ANY_PEER, side->thread, NULL, 20)) !=
                MCAX_OK)
            continue;
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, side->thread, buffer->data, LONGEST, &message, side->done));
        mcax_status_t status = mcax_wait(side->done, 20);
        if (status == MCAX_TIMEOUT && OK(mcax_cancel(side->done)) == MCAX_OK)
            status = await(side->done);
        if (status != MCAX_CANCELLED && EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, status) == MCAX_OK)
            EXPECT(part_holds(buffer, 0, message.size, next_number(&message), 0));
    }
}

static void map_board(int fd)
{
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    EXPECT(board != MAP_FAILED);
}

/* The middle two lend mcax_alloc memory, and the last does without cma and CUDA IPC, so that every path is in use. */
static void take_part(struct side *side)
{
    static uint64_t words[LANES];
    char path[MAX_TEXT];
    unsigned self = side->number % PROCESSES;
    hear_text(side, path);
    map_board(open(path, O_RDWR | O_CLOEXEC));
    bool is_gpu = side->memory == &gpu_memory;
    open_context(side, self + 1 < PROCESSES ? NULL
                       : is_gpu             ? "btl_smcuda_use_cuda_ipc=false"
                                            : "btl_smcuda_use_cma=false");
    side->memory = self % 2 != self / 2 && !is_gpu ? &library_memory : side->memory;

    mcax_region_t *region = NULL;
    pool.buffer = buffer_new(side, LANES * LANE, BLANK);
    OK(mcax_register(side->mcax, pool.buffer->data, pool.buffer->size, READ_WRITE, &pool.region));
    OK(mcax_register(side->mcax, words, sizeof words, READ_WRITE, &region));
    post(&board->processes[self].pool, pool.region);
    post(&board->processes[self].words, region);

    struct threads receivers;
    start_threads(&receivers, side, THREADS, receive);
    in_threads(side, THREADS, act);
    tell(side, 0);
    join_threads(&receivers);
}

/* ---- The lead ---- */

static struct side recruit(const struct side *lead, unsigned number, int board_fd)
{
    char path[64];
    struct side process = start_peer(lead, number);
    for (unsigned thread = 0; thread < THREADS; thread++)
        board->processes[number % PROCESSES].active_at[thread] = now_ms();
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), board_fd);
    tell_text(&process, path);
    return process;
}

static uint64_t setting(const char *variable, uint64_t fallback)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : fallback;
}

static void make_trouble(struct side *side)
{
    struct side processes[PROCESSES];
    int fd = memfd_create("board", MFD_CLOEXEC);
    EXPECT(ftruncate(fd, sizeof *board) == 0);
    map_board(fd);
    uint64_t random = board->seed = setting("MCAX_TEST_SEED", (uint64_t)now_ms() % 1000000), kills = 0;
    fprintf(stderr, "seed %llu\n", (unsigned long long)board->seed);
    for (unsigned i = 0; i < PROCESSES; i++)
        processes[i] = recruit(side, i, fd);

    for (int64_t end = now_ms() + 1000 * (int64_t)setting("MCAX_TEST_SECONDS", 5); now_ms() < end;) {
        sleep_ms((int)draw(&random, setting("MCAX_TEST_CALM_MS", 400)));
        struct side *victim = &processes[draw(&random, PROCESSES)];
        bool is_killed = victim >= processes + STEADY && draw(&random, 4) != 0;
        if (!is_killed || draw(&random, 4) == 0) {
            stop_peer(victim);
            sleep_ms((int)draw(&random, 30));
        }
        if (is_killed) {
            kill_peer(victim);
            *victim = recruit(side, victim->number + PROCESSES, fd);
            kills++;
        } else {
            resume_peer(victim);
        }
        for (unsigned i = 0; i < PROCESSES * THREADS; i++)
            EXPECT_BELOW(2 * patience_ms(), now_ms() - board->processes[i / THREADS].active_at[i % THREADS]);
    }

    board->phase = FINISHING;
    for (unsigned i = 0; i < PROCESSES; i++)
        hear(&processes[i]);
    board->phase = OVER;
    for (unsigned i = 0; i < PROCESSES; i++)
        dismiss_peer(&processes[i]);
    fprintf(stderr, "%llu operations, %llu revocations, %llu kills\n", (unsigned long long)board->operations,
            (unsigned long long)board->revocations, (unsigned long long)kills);
    EXPECT(board->operations > 0);
}

static const struct behaviour soak_cases[] = {
    {"random_work_survives_random_faults", "Every byte, every message's order and every status is the model's.",
     make_trouble, take_part, BARE | THREADED, .settings = {"verbose=-1", "max_callback_size=4m"}},
    {0},
};
const struct behaviour *const case_tables[] = {soak_cases, NULL};
