/*
 * Staging through the host while the GPU is stuck. The lead has the GPU buffer, and its mock driver holds the copies.
 * Its peer has a host buffer.
 */
#include "gpu.h"

#include <dlfcn.h>
#include <mcax/btl.h>
#include <unistd.h>

/* The core's constants. */
#define CHUNK (512 * KIB)
#define WINDOW (8 * MIB)
#define SLACK (5 * CHUNK) /* one packet may overrun the window by 1 MiB, and three chunks may be partly filled */
#define BUDGET (1 * MIB)  /* the eager_budget of these cases */
enum { READERS = 4, FEW_CHUNKS = 8 };

#define SEVERAL_CHUNKS (2 * CHUNK + 12345)
enum { OTHER_TAG = TAG + 1 };

/* ---- Every way in which bytes can move, from either side ---- */

enum verb { SEND, PUT, GET, WRITE, READ, SIGNAL, VERBS };

struct move {
    enum verb verb;
    bool is_by_lead;
    size_t size;
};

/* Each side registers its buffer twice: alone, and followed by a word of host memory for signals. */
struct ends {
    struct buffer *buffer;
    uint64_t word;
    mcax_region_t *flat, *listed;
    mcax_remote_t *their_flat, *their_listed;
};

static void open_ends(struct side *side, struct ends *ends, size_t size)
{
    *ends = (struct ends){.buffer = buffer_of(side, is_lead(side) ? &gpu_memory : &malloc_memory, size, BLANK)};
    ends->flat = publish_region(side, ends->buffer->data, size, READ_WRITE);
    const mcax_range_t ranges[] = {{ends->buffer->data, size}, {&ends->word, sizeof ends->word}};
    OK(mcax_register_ranges(side->mcax, ranges, COUNT_OF(ranges), READ_WRITE, &ends->listed));
    channel_send_text(side, mcax_region_key(ends->listed));
    ends->their_flat = attach_on_any_path(side);
    ends->their_listed = attach_on_any_path(side);
    channel_barrier(side);
}

static void close_ends(struct side *side, struct ends *ends)
{
    channel_barrier(side);
    if (ends->flat)
        OK(mcax_deregister(ends->flat, patience_ms()));
    if (ends->listed)
        OK(mcax_deregister(ends->listed, patience_ms()));
    channel_barrier(side);
    buffer_free(ends->buffer);
}

static bool is_caller(const struct side *side, struct move move)
{
    return move.is_by_lead == is_lead(side);
}

static bool is_source(const struct side *side, struct move move)
{
    return is_caller(side, move) == (move.verb != GET && move.verb != READ);
}

static void start_move(struct side *side, struct ends *ends, struct move move)
{
    char *data = ends->buffer->data;
    const mcax_batch_t batch = {ends->listed, ends->their_listed, &(mcax_span_t){.size = move.size}, 1, NULL, 0};
    if (!is_caller(side, move)) {
        if (move.verb == SEND)
            OK(mcax_recv(side->mcax, side->peer, TAG, data, move.size, NULL, side->done));
    } else if (move.verb == SEND) {
        OK(mcax_send(side->mcax, side->peer, TAG, data, move.size, side->done));
    } else if (move.verb == PUT) {
        OK(mcax_put(ends->their_flat, 0, data, move.size, side->done));
    } else if (move.verb == GET) {
        OK(mcax_get(ends->their_flat, 0, data, move.size, side->done));
    } else if (move.verb == SIGNAL) {
        OK(mcax_put_signal(ends->their_listed, 0, data, move.size, ends->buffer->size, MCAX_SWAP, 1, side->done));
    } else {
        OK((move.verb == WRITE ? mcax_write : mcax_read)(&batch, 1, side->done));
    }
}

/*
 * The progress thread uses a region's bytes when the other process asks, and ThreadSanitizer cannot see the order that
 * the channel gives. It does see the context's lock, which this takes.
 */
static void order_with_progress_thread(const struct side *side)
{
    OK(mcax_completion_destroy(new_completion(side)));
}

static void prepare_move(struct side *side, struct ends *ends, struct move move)
{
    set_failure_note("verb %d by the %s, %zu bytes", move.verb, move.is_by_lead ? "lead" : "peer", move.size);
    fill_part(ends->buffer, 0, move.size, is_source(side, move) ? INITIATOR_SEED : BLANK);
    __atomic_store_n(&ends->word, 0, __ATOMIC_RELAXED);
    order_with_progress_thread(side);
}

/* Returns on both sides once one of the move's copies is queued, and will stay so until mock_release. */
static void start_stuck_move(struct side *side, struct ends *ends, struct move move)
{
    prepare_move(side, ends, move);
    if (is_lead(side))
        mock_hold_copies(1);
    channel_barrier(side);
    start_move(side, ends, move);
    if (is_lead(side))
        EXPECT_SOON(mock_count("held") > 0);
    channel_barrier(side);
}

static void release_together(struct side *side)
{
    channel_barrier(side);
    if (is_lead(side))
        mock_release();
}

static void finish_move(struct side *side, struct ends *ends, struct move move)
{
    release_together(side);
    OK(await(side->done));
    channel_barrier(side);
    order_with_progress_thread(side);
    EXPECT(part_has_pattern(ends->buffer, 0, move.size, INITIATOR_SEED, 0));
    EXPECT_EQUAL(move.verb == SIGNAL && !is_caller(side, move), __atomic_load_n(&ends->word, __ATOMIC_RELAXED));
}

/* Both sides call this. An eager and a rendezvous message of host memory go each way. */
static void pass_host_messages(const struct side *side)
{
    struct side host = *side;
    host.memory = &malloc_memory;
    host.done = new_completion(side);
    exchange_messages(&host, SMALL);
    exchange_messages(&host, 3 * MEDIUM);
    OK(mcax_completion_destroy(host.done));
}

/* A send from host memory needs no GPU to complete, and the target of a one-sided move has no operation. */
static void expect_unfinished(struct side *side, const struct ends *ends, struct move move)
{
    if (move.verb == SEND ? is_lead(side) || move.is_by_lead : is_caller(side, move))
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    EXPECT_EQUAL(0, __atomic_load_n(&ends->word, __ATOMIC_RELAXED));
}

static void begin(struct side *side)
{
    if (is_lead(side))
        require_mock();
    open_and_connect(side, NULL);
}

/* ---- Host messages pass ---- */

static void pass_every_stuck_move(struct side *side)
{
    begin(side);
    struct ends ends;
    open_ends(side, &ends, SEVERAL_CHUNKS + 7); /* a multiple of 8, for the word behind it */
    for (unsigned i = 0; i < 4 * VERBS; i++) {
        const struct move move = {i / 4, i & 1, i & 2 ? SEVERAL_CHUNKS : SMALL};
        start_stuck_move(side, &ends, move);
        pass_host_messages(side);
        expect_unfinished(side, &ends, move);
        finish_move(side, &ends, move);
    }
    if (is_lead(side))
        EXPECT_EQUAL(2 * VERBS * (SEVERAL_CHUNKS + SMALL), counter_of(side, "staged_bytes"));
    EXPECT_EQUAL(0, mock_count("violations"));
}

static void pass_blocked_move(struct side *side, struct ends *ends, CUstream kernels, struct move move)
{
    prepare_move(side, ends, move);
    if (is_lead(side))
        mock_hold_stream(kernels);
    channel_barrier(side);
    start_move(side, ends, move);
    if (is_lead(side))
        EXPECT_SOON(mock_count("blocked") > 0);
    channel_barrier(side);
    pass_host_messages(side);
    expect_unfinished(side, ends, move);
    finish_move(side, ends, move);
}

/* The first chunk cannot be pinned. It serves the small messages, and each longer one needs a chunk more. */
static void pass_blocked_calls(struct side *side)
{
    begin(side);
    struct ends ends;
    open_ends(side, &ends, 2 * CHUNK);
    CUstream kernels = NULL;
    if (is_lead(side)) {
        use_primary_context();
        CU(cuStreamCreate, &kernels, CU_STREAM_NON_BLOCKING);
        mock_fail("cuMemHostRegister_v2", 1, CUDA_ERROR_OUT_OF_MEMORY);
    }
    pass_blocked_move(side, &ends, kernels, (struct move){SEND, false, SMALL});
    pass_blocked_move(side, &ends, kernels, (struct move){SEND, false, SMALL});
    pass_blocked_move(side, &ends, kernels, (struct move){SEND, true, SMALL});
    if (is_lead(side))
        EXPECT_EQUAL(1, mock_count("cuMemHostRegister_v2"));
    pass_blocked_move(side, &ends, kernels, (struct move){GET, false, 2 * CHUNK});
    if (is_lead(side))
        EXPECT_EQUAL(2, mock_count("cuMemHostRegister_v2"));
}

/* ---- Order ---- */

enum { MESSAGES = 60, LONGEST_EAGER = 8 << 10 };

static size_t size_of_message(unsigned i)
{
    return i % 5 == 4 ? MEDIUM : LONGEST_EAGER - i;
}

static void send_other_threads_message(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, NULL, 0, NULL));
}

static void send_mixed_messages(struct side *side)
{
    begin(side);
    struct buffer *buffers[MESSAGES], *withdrawn = buffer_new(side, SMALL, BLANK);
    for (unsigned i = 0; i < MESSAGES; i++)
        buffers[i] = buffer_of(side, i % 3 == 1 ? &gpu_memory : &malloc_memory, size_of_message(i), i);
    mcax_completion_t *first = new_completion(side);
    mock_hold_copies(1);
    OK(mcax_send(side->mcax, side->peer, TAG, withdrawn->data, SMALL, first));
    EXPECT_SOON(mock_count("held") > 0);
    for (unsigned i = 0; i < MESSAGES; i++)
        OK(mcax_send(side->mcax, side->peer, TAG, buffers[i]->data, buffers[i]->size, side->done));
    in_threads(side, 1, send_other_threads_message);
    channel_barrier(side);
    pass_host_messages(side);
    channel_barrier(side);

    OK(mcax_cancel(first));
    channel_barrier(side);
    pass_host_messages(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(first, 0));
    release_together(side);
    EXPECT_STATUS(MCAX_CANCELLED, await(first));
    OK(await(side->done));
}

static void expect_no_message(struct side *side)
{
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, TAG, &(mcax_message_t){0}, 0));
}

static void receive_mixed_messages(struct side *side)
{
    begin(side);
    side->memory = &malloc_memory;
    channel_barrier(side);
    recv_pattern(side, TAG, 0, 0);
    pass_host_messages(side);
    expect_no_message(side);
    channel_barrier(side);

    channel_barrier(side);
    recv_pattern(side, TAG, size_of_message(0), 0); /* it is from host memory, and the next is from the GPU */
    pass_host_messages(side);
    expect_no_message(side);
    release_together(side);
    for (unsigned i = 1; i < MESSAGES; i++)
        recv_pattern(side, TAG, size_of_message(i), i);
}

/* Both messages have arrived, and their sender has closed. Only the first is for the GPU. */
static void complete_receives_in_order(struct side *side)
{
    begin(side);
    struct buffer *first = buffer_new(side, SMALL, BLANK), *second = buffer_of(side, &malloc_memory, SMALL, BLANK);
    mcax_completion_t *later = new_completion(side);
    mock_hold_copies(1);
    OK(mcax_recv(side->mcax, side->peer, TAG, first->data, SMALL, NULL, side->done));
    OK(mcax_recv(side->mcax, side->peer, TAG, second->data, SMALL, NULL, later));
    channel_barrier(side);
    pass_host_messages(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(later, 0));
    dismiss_peer(side);
    await_loss(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(later, 0));
    mock_release();
    OK(await(later));
    OK(mcax_wait(side->done, 0));
    EXPECT(has_pattern(first, 1) && has_pattern(second, 2));
}

static void send_two_messages(struct side *side)
{
    begin(side);
    side->memory = &malloc_memory;
    channel_barrier(side);
    send_pattern(side, TAG, SMALL, 1);
    send_pattern(side, TAG, SMALL, 2);
    pass_host_messages(side);
}

/* ---- Memory ---- */

/* A sender with no limit would get at least one packet into each of these round trips. */
static void give_sender_time(struct side *side)
{
    for (int i = 0; i < 100; i++) {
        OK(mcax_send(side->mcax, side->peer, OTHER_TAG, NULL, 0, NULL));
        OK(mcax_recv(side->mcax, side->peer, OTHER_TAG, NULL, 0, NULL, NULL));
    }
}

static void expect_memory_between(struct side *side, size_t least, size_t most)
{
    if (is_lead(side))
        EXPECT_SOON(counter_of(side, "staging_memory") >= least);
    channel_barrier(side);
    give_sender_time(side);
    pass_host_messages(side);
    if (is_lead(side))
        EXPECT_BELOW(most + 1, counter_of(side, "staging_memory"));
}

static void flood_gpu(struct side *side)
{
    const size_t size = WINDOW + 8 * CHUNK;
    const struct move moves[] = {{SEND, false, size},  {GET, true, size},  {PUT, false, size},
                                 {WRITE, false, size}, {READ, true, size}, {SIGNAL, false, size}};
    begin(side);
    struct ends ends;
    open_ends(side, &ends, size);
    for (size_t i = 0; i < COUNT_OF(moves); i++) {
        const uint64_t staged = counter_of(side, "staged_bytes");
        /* A held copy would also hold up the unpinning of the previous move's spare chunks, which count until then. */
        if (is_lead(side))
            EXPECT_SOON(counter_of(side, "staging_memory") <= FEW_CHUNKS * CHUNK);
        start_stuck_move(side, &ends, moves[i]);
        /* The previous move may have left a quarter of the window unreturned. */
        expect_memory_between(side, WINDOW - WINDOW / 4, WINDOW + SLACK);
        finish_move(side, &ends, moves[i]);
        if (is_lead(side))
            EXPECT_EQUAL(size, counter_of(side, "staged_bytes") - staged);
    }
    if (!is_lead(side))
        return;
    EXPECT_SOON(counter_of(side, "staging_memory") <= (is_full_run() ? 0 : FEW_CHUNKS * CHUNK));
    EXPECT_EQUAL(counter_of(side, "staging_memory") / CHUNK,
                 mock_count("cuMemHostRegister_v2") - mock_count("cuMemHostUnregister"));
}

/* Each is small enough to be eager, and the lead has posted every receive. Then the lead sends them all back. */
static void flood_with_messages(struct side *side)
{
    const size_t size = WINDOW + 2 * BUDGET + 8 * CHUNK, each = 32 * KIB;
    begin(side);
    struct buffer *buffer = buffer_of(side, is_lead(side) ? &gpu_memory : &malloc_memory, size, BLANK);
    for (int is_back = 0; is_back < 2; is_back++) {
        const bool is_sender = is_lead(side) == is_back;
        fill(buffer, is_sender ? is_back : BLANK);
        if (is_lead(side))
            mock_hold_copies(1);
        for (size_t at = 0; !is_sender && at < size; at += each)
            OK(mcax_recv(side->mcax, side->peer, TAG, buffer->data + at, each, NULL, side->done));
        channel_barrier(side);
        for (size_t at = 0; is_sender && at < size; at += each)
            OK(mcax_send(side->mcax, side->peer, TAG, buffer->data + at, each, side->done));
        if (is_lead(side) && is_back)
            EXPECT_SOON(mock_count("held") >= READERS);
        expect_memory_between(side, is_back ? 0 : WINDOW, WINDOW + BUDGET + SLACK);
        if (is_lead(side) && is_back)
            EXPECT_EQUAL(READERS, mock_count("held"));
        release_together(side);
        OK(await(side->done));
        EXPECT(has_pattern(buffer, is_back));
    }
}

/* ---- Ending while stuck ---- */

/* Whatever a copy did after the operation's end would overwrite this, or show as a violation. */
static void expect_buffer_left_alone(struct side *side, struct ends *ends)
{
    order_with_progress_thread(side);
    fill(ends->buffer, GUARD);
    pass_host_messages(side);
    if (is_lead(side))
        CU(cuCtxSynchronize);
    EXPECT(has_pattern(ends->buffer, GUARD));
    EXPECT_EQUAL(0, mock_count("violations"));
}

static void abort_every_stuck_move(struct side *side)
{
    begin(side);
    use_primary_context();
    struct ends ends;
    open_ends(side, &ends, 8 * CHUNK);
    for (unsigned i = 0; i <= VERBS; i++) {
        const struct move move = {i % VERBS, i < VERBS, 8 * CHUNK};
        start_stuck_move(side, &ends, move);
        if (is_lead(side))
            OK(mcax_abort(side->done));
        pass_host_messages(side);
        if (is_lead(side))
            EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
        else /* the peer's end does not wait for the lead's GPU */
            EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, await(side->done));
        release_together(side);
        const mcax_status_t status = await(side->done);
        if (is_lead(side) && move.is_by_lead && is_source(side, move))
            EXPECT_EQUAL(MCAX_CANCELLED, status);
        EXPECT_EITHER(MCAX_OK, MCAX_CANCELLED, status); /* all of the bytes may have arrived before the abort */
        channel_barrier(side);
        expect_buffer_left_alone(side, &ends);
    }
}

/* The peer aborts a put that has filled the window, and later sends more than a window again. */
static void abort_put_at_shut_window(struct side *side)
{
    const struct move move = {PUT, false, WINDOW + 4 * CHUNK};
    begin(side);
    struct ends ends;
    open_ends(side, &ends, move.size);
    start_stuck_move(side, &ends, move);
    expect_memory_between(side, WINDOW, WINDOW + SLACK);
    if (!is_lead(side))
        EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(side->done));
    release_together(side);
    prepare_move(side, &ends, move);
    channel_barrier(side);
    start_move(side, &ends, move);
    finish_move(side, &ends, move);
}

static void deregister_under_stuck_moves(struct side *side)
{
    begin(side);
    use_primary_context();
    for (enum verb verb = PUT; verb < VERBS; verb++) {
        const struct move move = {verb, false, 4 * CHUNK};
        struct ends ends;
        open_ends(side, &ends, move.size);
        start_stuck_move(side, &ends, move);
        const bool is_flat = verb == PUT || verb == GET;
        mcax_region_t **used = is_flat ? &ends.flat : &ends.listed, **unused = is_flat ? &ends.listed : &ends.flat;
        if (is_lead(side)) {
            OK(mcax_deregister(*unused, patience_ms()));
            OK(mcax_revoke(*used, side->done));
            *unused = NULL;
        }
        pass_host_messages(side);
        if (is_lead(side)) {
            /* Until the peer has confirmed the revocation, the error may name that instead. */
            EXPECT_SOON(EXPECT_STATUS(MCAX_TIMEOUT, mcax_deregister(*used, 0)) &&
                        strstr(mcax_last_error(), "staged copy"));
            EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
        }
        release_together(side);
        EXPECT_STATUS(is_lead(side) ? MCAX_OK : MCAX_REVOKED, await(side->done));
        EXPECT_EQUAL(0, ends.word);
        expect_buffer_left_alone(side, &ends);
        close_ends(side, &ends);
    }
}

/* The lead's operations, and the peer's on the lead's region. All of them need more than the GPU has done. */
static void start_stuck_traffic(struct side *side, struct ends *ends)
{
    begin(side);
    open_ends(side, ends, 2 * WINDOW);
    start_stuck_move(side, ends, (struct move){PUT, true, 4 * CHUNK});
    start_move(side, ends, (struct move){SEND, true, SMALL});
    start_move(side, ends, (struct move){SEND, true, SMALL});
    start_move(side, ends, (struct move){GET, false, 4 * CHUNK});
    start_move(side, ends, (struct move){SEND, false, 2 * WINDOW});
    start_move(side, ends, (struct move){PUT, false, SMALL});
    start_move(side, ends, (struct move){GET, true, SMALL});
    if (is_lead(side))
        EXPECT_SOON(counter_of(side, "staging_memory") >= WINDOW && counter_of(side, "queued_gets") == 1);
}

static void lose_peer_while_stuck(struct side *side)
{
    struct ends ends;
    start_stuck_traffic(side, &ends);
    if (!is_lead(side))
        pause();
    kill_peer(side);
    await_loss(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_deregister(ends.flat, 0));
    OK(mcax_abort(side->done));
    mock_release();
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    OK(mcax_deregister(ends.flat, patience_ms()));
    EXPECT_EQUAL(0, mock_count("violations"));
}

static mcax_completion_t *stuck_done;

static void release_once_peer_has_closed(struct side *side)
{
    channel_recv(side);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(stuck_done, 0));
    mock_release();
}

static void close_while_stuck(struct side *side)
{
    struct ends ends;
    start_stuck_traffic(side, &ends);
    if (!is_lead(side)) {
        EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
        OK(mcax_shutdown(side->mcax, patience_ms()));
        channel_send(side, 0);
        return;
    }
    struct threads threads;
    stuck_done = side->done;
    start_threads(&threads, side, 1, release_once_peer_has_closed);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    EXPECT_EQUAL(0, mock_count("held"));
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_wait(side->done, 0));
    join_threads(&threads);
    EXPECT_EQUAL(0, mock_count("violations"));
}

/* ---- Failures and neighbours ---- */

static void fail_truncated_receive(struct side *side)
{
    begin(side);
    if (!is_lead(side)) {
        side->memory = &malloc_memory;
        send_pattern(side, TAG, 2 * SMALL, 1);
        return;
    }
    struct buffer *buffer = buffer_new(side, SMALL, BLANK);
    await_arrival(side, TAG);
    mock_fail("cuMemcpyAsync", 1, CUDA_ERROR_UNKNOWN);
    EXPECT_STATUS(MCAX_SYSTEM, mcax_recv(side->mcax, side->peer, TAG, buffer->data, SMALL, NULL, NULL));
}

/* The mock driver places small allocations side by side, and refuses a copy that crosses from one into the next. */
static void move_neighbouring_allocations(struct side *side)
{
    enum { RANGES = 3, SIZE = RANGES * KIB };
    begin(side);
    if (is_lead(side)) {
        use_primary_context();
        mcax_range_t ranges[RANGES];
        for (size_t i = 0; i < RANGES; i++)
            ranges[i] = (mcax_range_t){device_memory.allocate(side->mcax, KIB), KIB};
        EXPECT((char *)ranges[0].memory + KIB == ranges[1].memory);
        mcax_region_t *region;
        OK(mcax_register_ranges(side->mcax, ranges, RANGES, READ_WRITE, &region));
        channel_send_text(side, mcax_region_key(region));
        channel_barrier(side);
        return;
    }
    mcax_remote_t *remote = attach_on_any_path(side);
    struct buffer *buffer = buffer_of(side, &malloc_memory, SIZE, INITIATOR_SEED);
    OK(mcax_put(remote, 0, buffer->data, SIZE, NULL));
    fill(buffer, BLANK);
    OK(mcax_get(remote, 0, buffer->data, SIZE, NULL));
    EXPECT(has_pattern(buffer, INITIATOR_SEED));
    channel_barrier(side);
}

/* ---- What plugins and drivers may do, although ours and the mock do not ---- */

/* The plugin stays loaded. A copy that is then passed to mcax_add_component replaces it in later contexts. */
static mcax_component_t load_component(struct side *side, const char *name, const char *symbol)
{
    open_context(side, NULL);
    const mcax_component_info_t *info;
    for (size_t i = 0; (info = mcax_component_info(side->mcax, i)) && strcmp(info->name, name) != 0;)
        i++;
    void *plugin = info ? dlopen(info->file, RTLD_NOW) : NULL;
    const mcax_component_t *component = plugin ? dlsym(plugin, symbol) : NULL;
    EXPECT(component);
    close_context(side);
    return *component;
}

static const mcax_btl_ops_t *real_btl;
static _Atomic enum { LATE_NONE, LATE_WANTED, LATE_KEPT, LATE_DUE } late_state;
static mcax_remote_t *late_remote;

/* Keeps one packet back, and sends it ahead of the first that comes once it is due. */
static mcax_status_t send_one_late(void *endpoint, unsigned lane, const mcax_btl_header_t *header, const void *data,
                                   size_t size)
{
    static struct {
        unsigned lane;
        mcax_btl_header_t header;
        char data[SMALL];
    } late;
    if (late_state == LATE_WANTED && size == SMALL) {
        late.lane = lane;
        late.header = *header;
        memcpy(late.data, data, SMALL);
        late_state = LATE_KEPT;
        return MCAX_OK;
    }
    if (late_state == LATE_DUE) {
        const mcax_status_t status = real_btl->send(endpoint, late.lane, &late.header, late.data, SMALL);
        if (status != MCAX_OK)
            return status;
        late_state = LATE_NONE;
    }
    EXPECT(late_state != LATE_KEPT || lane != late.lane);
    return real_btl->send(endpoint, lane, header, data, size);
}

static void add_late_btl(struct side *side)
{
    static mcax_component_t component;
    static mcax_btl_ops_t ops;
    component = load_component(side, "smcuda", "mcax_btl_smcuda_component");
    real_btl = component.ops;
    ops = *real_btl;
    ops.send = send_one_late;
    ops.reserve = NULL;
    component.ops = &ops;
    OK(mcax_add_component(&component));
}

static void put_behind_buffer(struct side *side)
{
    OK(mcax_put(late_remote, mcax_remote_size(late_remote) - SMALL, (char[SMALL]){0}, SMALL, side->done));
    OK(await(side->done));
}

/* A btl keeps order only within a lane. So one thread's put can arrive after another's later one has shut the window.
 */
static void overtake_at_shut_window(struct side *side)
{
    const struct move move = {PUT, false, WINDOW + CHUNK};
    if (!is_lead(side))
        add_late_btl(side);
    begin(side);
    struct ends ends;
    open_ends(side, &ends, move.size + SMALL);
    struct threads other = {0};
    if (!is_lead(side)) {
        late_remote = ends.their_flat;
        late_state = LATE_WANTED;
        start_threads(&other, side, 1, put_behind_buffer);
        EXPECT_SOON(late_state == LATE_KEPT);
    }
    start_stuck_move(side, &ends, move);
    expect_memory_between(side, WINDOW, WINDOW + SLACK);
    if (!is_lead(side))
        late_state = LATE_DUE;
    pass_host_messages(side);
    finish_move(side, &ends, move);
    join_threads(&other);
    channel_barrier(side);
}

/* A real stream holds about this many commands, and a call that adds another then waits. */
enum { STREAM_DEPTH = 1000 };
static const mcax_accelerator_ops_t *real_accelerator;
static _Atomic size_t submitted_spans;

static mcax_status_t submit_to_short_stream(void *module, const mcax_gpu_work_t *work, mcax_gpu_event_t **event)
{
    EXPECT(submitted_spans < STREAM_DEPTH || mcax_thread_may_block());
    const mcax_status_t status = real_accelerator->submit(module, work, event);
    submitted_spans += work->copy.count;
    return status;
}

static void add_short_streams(struct side *side)
{
    static mcax_component_t component;
    static mcax_accelerator_ops_t ops;
    component = load_component(side, "cuda", "mcax_accelerator_cuda_component");
    real_accelerator = component.ops;
    ops = *real_accelerator;
    ops.submit = submit_to_short_stream;
    component.ops = &ops;
    OK(mcax_add_component(&component));
}

/* The first move leaves two chunks pinned, so that nothing but the full stream needs a job for the message. */
static void send_behind_full_stream(struct side *side)
{
    const struct move first = {PUT, true, 2 * CHUNK}, message = {SEND, true, SMALL};
    if (is_lead(side)) {
        require_mock();
        add_short_streams(side);
    }
    begin(side);
    struct ends ends;
    open_ends(side, &ends, first.size);
    start_stuck_move(side, &ends, first);
    finish_move(side, &ends, first);

    prepare_move(side, &ends, message);
    if (is_lead(side)) {
        static mcax_span_t spans[STREAM_DEPTH];
        for (size_t i = 0; i < STREAM_DEPTH; i++)
            spans[i] = (mcax_span_t){KIB + 16 * i, KIB + 16 * i, 8};
        submitted_spans = 0;
        mock_hold_copies(1);
        OK(mcax_putv(ends.their_flat, ends.buffer->data, spans, STREAM_DEPTH, side->done));
        EXPECT_SOON(submitted_spans == STREAM_DEPTH);
    }
    start_move(side, &ends, message);
    if (is_lead(side))
        EXPECT_SOON(submitted_spans == STREAM_DEPTH + 1);
    finish_move(side, &ends, message);
}

#ifdef WITH_UCX
/* The configuration keeps its name, by which the peer process finds the case. */
static void flood_over_ucx(struct side *side)
{
    static const struct configuration ucx = {"gpu", {"btl=ucx", "verbose=-1"}, .transport = "ucx"};
    this_configuration = &ucx;
    flood_gpu(side);
}
#endif

#define STAGED(name, description, lead, peer, flags, ...)                       \
    {                                                                           \
        "staging_" name, description, lead, peer, BARE | (flags), .settings = { \
            "btl_smcuda_use_cuda_ipc=false",                                    \
            __VA_ARGS__                                                         \
        }                                                                       \
    }

const struct test_case staging_cases[] = {
    STAGED("lets_host_messages_pass", "Host messages pass while any staged operation is stuck, and that ends rightly.",
           pass_every_stuck_move, pass_every_stuck_move, 0, NULL),
    STAGED("blocks_only_a_job", "Host messages pass while pinning a chunk, or a pageable copy, blocks in the driver.",
           pass_blocked_calls, pass_blocked_calls, FIRST_ONLY | THREADED, NULL),
    STAGED("keeps_messages_in_order", "A message that waits for the GPU holds up only those of its thread and tag.",
           send_mixed_messages, receive_mixed_messages, THREADED, "btl_smcuda_piece_size=2k",
           "btl_tcp_max_send_size=2k"),
    STAGED("keeps_receives_in_order", "A receive does not complete before an earlier one that waits for the GPU.",
           complete_receives_in_order, send_two_messages, FIRST_ONLY, NULL),
    STAGED("bounds_memory", "A stuck GPU takes only a window of a peer's bytes, and idle chunks are given back.",
           flood_gpu, flood_gpu, 0, NULL),
#ifdef WITH_UCX
    STAGED("bounds_memory_over_ucx", "The same over UCX.", flood_over_ucx, flood_over_ucx, FIRST_ONLY | FULL_ONLY,
           NULL),
#endif
    STAGED("bounds_memory_for_messages", "Many small messages take bounded memory too, to a stuck GPU and from one.",
           flood_with_messages, flood_with_messages, FIRST_ONLY, "eager_budget=1m"),
    STAGED("abort_waits_for_copies", "An aborted operation ends only with its staged copies, and blocks nothing else.",
           abort_every_stuck_move, abort_every_stuck_move, 0, NULL),
    STAGED("abort_at_shut_window", "A put that waits for the target's GPU can be aborted, and the window recovers.",
           abort_put_at_shut_window, abort_put_at_shut_window, FIRST_ONLY, NULL),
    STAGED("revocation_waits_for_copies", "A revocation waits for the staged copies of its own region, and no others.",
           deregister_under_stuck_moves, deregister_under_stuck_moves, 0, NULL),
    STAGED("outlasts_lost_peer", "When the peer dies, operations and regions still wait for their staged copies.",
           lose_peer_while_stuck, lose_peer_while_stuck, 0, NULL),
    STAGED("close_waits_for_copies", "mcax_shutdown waits for staged copies, but the peer's does not.",
           close_while_stuck, close_while_stuck, FIRST_ONLY, NULL),
    STAGED("failure_beats_truncation", "A receive whose bytes did not reach the GPU fails, even if it was truncated.",
           fail_truncated_receive, fail_truncated_receive, FIRST_ONLY, NULL),
    STAGED("keeps_allocations_apart", "Ranges that are neighbours on the GPU are not joined into one copy.",
           move_neighbouring_allocations, move_neighbouring_allocations, FIRST_ONLY, NULL),
    STAGED("window_allows_overtaking", "A packet that another lane's have overtaken may arrive at a shut window.",
           overtake_at_shut_window, overtake_at_shut_window, FIRST_ONLY | THREADED, NULL),
    STAGED("full_stream_blocks_only_a_job", "No copy is queued under the lock on a stream that may be full.",
           send_behind_full_stream, send_behind_full_stream, FIRST_ONLY, "accelerator_cuda_batch=loop"),
    {0},
};
