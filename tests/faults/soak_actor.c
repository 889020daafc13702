/* The threads of the soak test that start random operations, and check their results against the model. */
#include "soak.h"

#include <sys/wait.h>
#include <unistd.h>

enum { MAX_SPANS = 64 };

/* ---- The state of one thread ---- */

/*
 * A thread that starts operations. `self` is its process's index. For each process, `views` has the remotes that it has
 * attached, the value that its word there should have, and how many messages it has sent on the current connection.
 */
struct actor {
    struct side side;
    unsigned self, slice;
    uint64_t random;
    struct local {
        struct buffer *buffer;
        mcax_region_t *region;
    } source, destination, abandoned; /* the last is for aborted gets, and BLANK between them */
    mcax_queue_t *queue;
    struct view {
        mcax_remote_t *pool, *words;
        uint64_t pool_version, word, sent;
        bool knows_word;
        mcax_peer_t sent_to;
    } views[PROCESSES];
};

static struct actor actors[THREADS];

/* A size from 8 to `most`, spread about evenly over the powers of two. */
static size_t random_size(struct actor *actor, size_t most)
{
    return 8 + random_below(&actor->random, (uint64_t)2 << random_below(&actor->random, 22)) % (most - 7);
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

/* final_status(), which half of the time learns from the actor's queue that the work has finished. */
static mcax_status_t finish(struct actor *actor, mcax_status_t started)
{
    if (random_below(&actor->random, 2))
        return final_status(started, actor->side.done);
    void *cookies[2];
    size_t count = 0;
    OK(mcax_queue_watch(actor->queue, actor->side.done, actor));
    OK(mcax_queue_take(actor->queue, cookies, COUNT_OF(cookies), &count, patience_ms()));
    EXPECT(count == 1 && cookies[0] == actor);
    shared->tallies[COOKIES]++;
    mcax_status_t status = mcax_wait(actor->side.done, 0);
    EXPECT(started == MCAX_OK || status == started);
    return status;
}

/* Lets the work run for a random while, and aborts it. Returns MCAX_OK in place of MCAX_CANCELLED. */
static mcax_status_t abort_soon(struct actor *actor, mcax_status_t started)
{
    if (random_below(&actor->random, 2))
        usleep((useconds_t)random_below(&actor->random, 200));
    OK(mcax_abort(actor->side.done));
    mcax_status_t status = finish(actor, started);
    shared->tallies[ABORTS] += status == MCAX_CANCELLED;
    return status == MCAX_CANCELLED ? MCAX_OK : status;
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
    mcax_status_t status = random_below(&actor->random, 2)
                               ? mcax_attach_later(actor->side.mcax, key, &remote)
                               : finish(actor, mcax_attach(actor->side.mcax, key, &remote, actor->side.done));
    return status != MCAX_INVALID && check_status(actor, other, status, true) ? remote : NULL;
}

static void detach_and_clear(mcax_remote_t **remote)
{
    mcax_detach(*remote);
    *remote = NULL;
}

/* ---- What a thread does ---- */

/* Blocks at the same offsets in a local buffer and in a slice. Only a batch has repeats. */
struct blocks {
    enum { SINGLE, VECTOR, BATCH } form;
    mcax_span_t spans[MAX_SPANS];
    size_t count;
    mcax_stride_t strides[2];
};

static struct blocks random_blocks(struct actor *actor, unsigned slice)
{
    struct blocks blocks = {.form = random_below(&actor->random, BATCH + 1), .count = 1};
    size_t room = SLICE_SIZE;
    for (size_t i = 0; i < COUNT_OF(blocks.strides); i++) {
        size_t repeats = blocks.form == BATCH ? 1 + random_below(&actor->random, 6) : 1;
        room /= repeats;
        blocks.strides[i] = (mcax_stride_t){repeats, room, room};
    }
    if (blocks.form != SINGLE)
        blocks.count += random_below(&actor->random, blocks.form == VECTOR ? MAX_SPANS : 8);
    room /= blocks.count;
    for (size_t i = 0; i < blocks.count; i++) {
        size_t size = random_size(actor, room), start = i * room + random_below(&actor->random, room - size + 1);
        blocks.spans[i] = (mcax_span_t){start, (uint64_t)slice * SLICE_SIZE + start, size};
    }
    return blocks;
}

static size_t piece_count(const struct blocks *blocks)
{
    return blocks->count * blocks->strides[0].count * blocks->strides[1].count;
}

static mcax_span_t piece_at(const struct blocks *blocks, size_t index)
{
    mcax_span_t piece = blocks->spans[index % blocks->count];
    size_t repeat = index / blocks->count;
    const mcax_stride_t *outer = &blocks->strides[0], *inner = &blocks->strides[1];
    piece.local += repeat % outer->count * outer->local + repeat / outer->count * inner->local;
    return piece;
}

static mcax_status_t start_blocks(struct actor *actor, bool is_put, const struct blocks *blocks, mcax_remote_t *remote,
                                  const struct local *local)
{
    mcax_completion_t *done = actor->side.done;
    char *base = local->buffer->data;
    const mcax_span_t *first = blocks->spans;
    if (blocks->form == SINGLE)
        return is_put ? mcax_put(remote, first->remote, base + first->local, first->size, done)
                      : mcax_get(remote, first->remote, base + first->local, first->size, done);
    if (blocks->form == VECTOR)
        return is_put ? mcax_putv(remote, base, first, blocks->count, done)
                      : mcax_getv(remote, base, first, blocks->count, done);
    shared->tallies[BATCHES]++;
    const mcax_batch_t batch = {local->region, remote,          first,
                                blocks->count, blocks->strides, COUNT_OF(blocks->strides)};
    return (is_put ? mcax_write : mcax_read)(&batch, 1, done);
}

static mcax_status_t write_and_read_back(struct actor *actor, mcax_remote_t *remote)
{
    struct blocks blocks = random_blocks(actor, actor->slice);
    uint64_t seed = random_below(&actor->random, BLANK);
    for (size_t i = 0; i < piece_count(&blocks); i++)
        fill_part(actor->source.buffer, piece_at(&blocks, i).local, piece_at(&blocks, i).size, seed);
    mcax_status_t status = finish(actor, start_blocks(actor, true, &blocks, remote, &actor->source));
    if (status == MCAX_OK)
        status = finish(actor, start_blocks(actor, false, &blocks, remote, &actor->destination));
    for (size_t i = 0; status == MCAX_OK && i < piece_count(&blocks); i++) {
        mcax_span_t piece = piece_at(&blocks, i);
        EXPECT(part_has_pattern(actor->destination.buffer, piece.local, piece.size, seed, piece.local));
    }
    return status;
}

/* Each aborted get first checks that no byte of the previous one has landed late. */
static mcax_status_t abort_transfer(struct actor *actor, mcax_remote_t *remote)
{
    bool is_put = random_below(&actor->random, 2);
    struct blocks blocks = random_blocks(actor, is_put ? SLICES + actor->slice : actor->slice);
    if (is_put)
        return abort_soon(actor, start_blocks(actor, true, &blocks, remote, &actor->source));
    EXPECT(has_pattern(actor->abandoned.buffer, BLANK));
    mcax_status_t status = abort_soon(actor, start_blocks(actor, false, &blocks, remote, &actor->abandoned));
    fill(actor->abandoned.buffer, BLANK);
    return status;
}

static void use_pool(struct actor *actor, unsigned other, mcax_status_t (*use)(struct actor *, mcax_remote_t *))
{
    struct view *view = &actor->views[other];
    const struct key_slot *slot = &shared->processes[other].pool;
    if (!view->pool && !(view->pool = attach_posted_key(actor, other, slot, &view->pool_version)))
        return;
    mcax_status_t status = use(actor, view->pool);
    /* A remote from mcax_attach_later has no path if its first operation was aborted. */
    if (status == MCAX_OK && this_configuration->path && other != actor->self && *mcax_remote_path(view->pool))
        EXPECT_TEXT(this_configuration->path, mcax_remote_path(view->pool));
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
    if (!check_status(actor, other, finish(actor, started), false)) {
        detach_and_clear(&view->words);
        return;
    }
    EXPECT(!view->knows_word || old == view->word);
    view->word = !swaps ? old + value : old == view->word ? value : old;
    view->knows_word = true;
}

/* Fills this actor's inbox in the other process, if that has emptied it. */
static void signal_inbox(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    uint64_t signal_offset = offsetof(struct words, signals) + 8 * (uint64_t)actor->slice, signal = 0;
    uint64_t offset = offsetof(struct words, inboxes) + (uint64_t)actor->slice * INBOX_SIZE;
    uint64_t size = random_size(actor, INBOX_SIZE), seed = random_below(&actor->random, BLANK);
    mcax_completion_t *done = actor->side.done;
    mcax_status_t status = finish(actor, mcax_atomic(view->words, signal_offset, 8, MCAX_OR, 0, &signal, done));
    if (status == MCAX_OK && signal == 0) {
        fill_part(actor->source.buffer, 0, size, seed);
        status = finish(actor, mcax_put_signal(view->words, offset, actor->source.buffer->data, size, signal_offset,
                                               MCAX_ADD, seed << 32 | size, done));
    }
    if (!check_status(actor, other, status, false))
        detach_and_clear(&view->words);
}

/* The receiver may abort or discard this message too. */
static void send_expendable(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    size_t size = random_size(actor, LONGEST);
    fill_part(actor->source.buffer, 0, size, size);
    mcax_status_t status = mcax_send(actor->side.mcax, mcax_remote_owner(view->words), EXPENDABLE | size % 4,
                                     actor->source.buffer->data, size, actor->side.done);
    status = random_below(&actor->random, 2) ? abort_soon(actor, status) : finish(actor, status);
    if (status != MCAX_CANCELLED && !check_status(actor, other, status, false))
        detach_and_clear(&view->words);
}

static void send_next(struct actor *actor, unsigned other)
{
    struct view *view = &actor->views[other];
    mcax_peer_t peer = mcax_remote_owner(view->words);
    view->sent = peer == view->sent_to ? view->sent : 0;
    view->sent_to = peer;
    size_t size = random_size(actor, LONGEST);
    uint64_t send_kind = random_below(&actor->random, 8);
    fill_part(actor->source.buffer, 0, size, view->sent);
    mcax_status_t started = (send_kind == 0 ? mcax_notify : mcax_send)(
        actor->side.mcax, peer, actor->side.thread, actor->source.buffer->data, size, actor->side.done);
    if (send_kind == 1)
        OK(mcax_cancel(actor->side.done));
    mcax_status_t status = finish(actor, started);
    view->sent += status == MCAX_OK;
    if (!(send_kind == 1 && status == MCAX_CANCELLED) && !check_status(actor, other, status, false))
        detach_and_clear(&view->words);
}

static void revoke_and_reuse(struct actor *actor)
{
    struct key_slot *slot = &shared->processes[actor->self].pool;
    slot->version++;
    bool is_confirmed = random_below(&actor->random, 2);
    if (is_confirmed)
        OK(finish(actor, mcax_revoke(pool.region, actor->side.done)));
    OK(mcax_deregister(pool.region, is_confirmed ? 0 : patience_ms()));
    range_set_fill(&pool, BLANK);
    usleep((useconds_t)random_below(&actor->random, 300));
    EXPECT(range_set_has_pattern(&pool, BLANK));
    range_set_register(&actor->side, &pool, READ_WRITE);
    post_key(slot, pool.region);
    shared->tallies[REVOCATIONS]++;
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
         shared->tallies[OPERATIONS]++) {
        unsigned other = (unsigned)random_below(&actor->random, PROCESSES);
        shared->processes[actor->self].active_at[actor->side.thread] = now_ms();
        if (choice < 7)
            fork_briefly();
        else if (choice < 60 && actor->side.thread == 0)
            revoke_and_reuse(actor);
        else if (choice < 500)
            use_pool(actor, other, choice < 400 ? write_and_read_back : abort_transfer);
        else if (!attach_words(actor, other))
            continue;
        else if (choice < 504 && (actor->self >= STEADY || other >= STEADY))
            OK(mcax_disconnect(actor->side.mcax, mcax_remote_owner(actor->views[other].words)));
        else if (choice < 700)
            (choice < 620 ? change_word : signal_inbox)(actor, other);
        else
            (choice < 900 ? send_next : send_expendable)(actor, other);
    }
    return NULL;
}

/* The region is the buffer in two ranges, so that the spans of batches cross from one to the other. */
static struct local new_local(const struct side *side, size_t size)
{
    struct local local = {buffer_new(side, size, BLANK), NULL};
    const size_t cut = SLICE_SIZE / 3 + 1;
    const mcax_range_t ranges[] = {{local.buffer->data, cut}, {local.buffer->data + cut, size - cut}};
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), 0, &local.region));
    return local;
}

/* Starts a new thread for this actor each time that the previous one exits. */
void run_actor(struct side *side)
{
    struct actor *actor = &actors[side->thread];
    *actor = (struct actor){*side,
                            side->number % PROCESSES,
                            side->number % (2 * PROCESSES) * THREADS + side->thread,
                            shared->seed * 1000003 + side->number * THREADS + side->thread,
                            new_local(side, LONGEST),
                            new_local(side, SLICE_SIZE),
                            new_local(side, SLICE_SIZE)};
    OK(mcax_queue_create(side->mcax, &actor->queue));
    for (pthread_t thread; shared->phase == RUNNING;)
        EXPECT(pthread_create(&thread, NULL, run_random_operations, actor) == 0 && pthread_join(thread, NULL) == 0);
}
