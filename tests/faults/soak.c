/*
 * The soak test: a seeded random test. Several processes run every kind of operation against each other, from
 * several threads, while the lead kills, stops and resumes them. The seed fixes each thread's choices, though not how
 * the threads interleave.
 *
 * Results are checked against a model. Each thread has its own slice of every process's data region and its own word
 * for atomics, so it knows what they must contain. It also has an inbox there, whose signal says what the owner must
 * find in it. Each message's pattern encodes its sequence number, or its size if it may be aborted. The first STEADY
 * processes are never killed or disconnected from each other, so between them only a revocation may cause an error.
 */
#include "soak.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_RANGES = 24 };

struct configuration configurations[] = {
    {.name = "smcuda", .settings = {"btl=smcuda"}, .memory = &malloc_memory, .transport = "smcuda"},
#ifdef WITH_TCP
    {.name = "tcp", .settings = {"btl=tcp"}, .memory = &malloc_memory, .transport = "tcp"},
#endif
#ifdef WITH_UCX
    {.name = "ucx", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx"},
    /* For the guest of tests/rdma. */
    {.name = "verbs", .settings = {"btl=ucx"}, .memory = &malloc_memory, .transport = "ucx", .path = "ucx:rma"},
#endif
#ifdef WITH_GPU
    {.name = "gpu", .settings = {"btl=smcuda"}, .memory = &gpu_memory, .transport = "smcuda"},
#endif
    {0},
};

struct shared_state *shared;
struct range_set pool;
struct words *words;
mcax_region_t *words_region;

/* ---- The peers ---- */

void post_key(struct key_slot *slot, const mcax_region_t *region)
{
    const char *key = mcax_region_key(region);
    EXPECT(strlen(key) < sizeof slot->key);
    for (size_t i = 0; i <= strlen(key); i++)
        slot->key[i] = key[i];
    slot->version++;
}

static void map_shared_state(int fd)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    EXPECT(shared != MAP_FAILED);
}

/* The pool is one range in every third process, and otherwise several, which in odd processes are of mixed kinds. */
static void register_regions(struct side *side)
{
    uint64_t random = shared->seed + side->number;
    size_t sizes[MAX_RANGES], count = side->number % 3 ? MAX_RANGES : 1, left = 2 * SLICES * SLICE_SIZE;
    for (size_t i = 0; i < count; left -= sizes[i++])
        sizes[i] = i + 1 < count ? random_below(&random, 2 * left / (count - i)) : left;
    pool = range_set_new(side, sizes, count, side->number % 2 ? MIXED_KINDS : ONE_KIND, BLANK, READ_WRITE);

    words = memset(buffer_of(side, host_kind(side), sizeof *words, BLANK)->data, 0, sizeof *words);
    OK(mcax_register(side->mcax, words, sizeof *words, READ_WRITE, &words_region));
}

/* The processes' settings differ, so that every path is in use, and also between peers that disagree. */
static const char *setting_of(unsigned process, bool is_gpu)
{
    if (strcmp(this_configuration->transport, "tcp") == 0)
        return process % 2 ? "btl_tcp_threads=4" : process == 2 ? "btl_tcp_links=1" : NULL;
    if (process + 1 < PROCESSES)
        return NULL;
    return is_gpu ? "btl_smcuda_use_cuda_ipc=false" : "btl_smcuda_use_cma=false";
}

/* Processes 1 and 2 use mcax_alloc memory. */
static void run_peer(struct side *side)
{
    char path[MAX_TEXT];
    unsigned self = side->number % PROCESSES;
    channel_recv_text(side, path);
    map_shared_state(open(path, O_RDWR | O_CLOEXEC));
    bool is_gpu = side->memory == &gpu_memory;
    open_context(side, setting_of(self, is_gpu));
    side->memory = self % 2 != self / 2 && !is_gpu ? &library_memory : side->memory;

    register_regions(side);
    post_key(&shared->processes[self].pool, pool.region);
    post_key(&shared->processes[self].words, words_region);

    struct threads receivers;
    start_threads(&receivers, side, RECEIVERS, run_receiver);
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
    static const char *const names[TALLIES] = {"operations", "revocations", "batches", "aborts", "cookies", "signals"};
    for (enum tally tally = 0; tally < TALLIES; tally++)
        fprintf(stderr, "%llu %s, ", (unsigned long long)shared->tallies[tally], names[tally]);
    fprintf(stderr, "%llu kills\n", (unsigned long long)kills);
    for (enum tally tally = 0; tally < TALLIES; tally++)
        EXPECT(shared->tallies[tally] > 0);
}

static const struct test_case soak_cases[] = {
    {"random_work_survives_random_faults", "Every byte, the order of messages and every status agree with the model.",
     inject_process_faults, run_peer, BARE | THREADED, .settings = {"verbose=-1", "max_callback_size=4m"}},
    {0},
};
const struct test_case *const case_tables[] = {soak_cases, NULL};
