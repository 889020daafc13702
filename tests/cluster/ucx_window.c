/* Tests of how ucx:rma turns a transfer into UCX's operations: the window, packing, bounce buffers and failures. */
#include "ucx_shim.h"
#include "verify/harness.h"

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#define UCX(side, name) counter_of(side, "btl_ucx_" name)
#define NATIVE "btl_ucx_rma=native"

static __typeof__(ucp_get_nbx) *real_get;

static mcax_remote_t *attach_by_rma(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT("ucx:rma", mcax_remote_path(remote));
    return remote;
}

/* ---- Pages ---- */

enum { PAGES = 600 };

/* A step of 1 makes the pages adjacent on that side, and one of 2 leaves a gap after each. */
struct pages {
    size_t size, local_step, remote_step;
    mcax_span_t spans[PAGES];
    struct buffer *buffer;
};

static void start_get_of_pages(struct side *side, mcax_remote_t *remote, struct pages *pages)
{
    for (size_t i = 0; i < PAGES; i++)
        pages->spans[i] =
            (mcax_span_t){i * pages->local_step * pages->size, i * pages->remote_step * pages->size, pages->size};
    pages->buffer = buffer_new(side, PAGES * pages->local_step * pages->size, BLANK);
    OK(mcax_getv(remote, pages->buffer->data, pages->spans, PAGES, side->done));
}

static void expect_pages(const struct pages *pages)
{
    for (const mcax_span_t *span = pages->spans; span < pages->spans + PAGES; span++) {
        EXPECT(part_has_pattern(pages->buffer, span->local, span->size, TARGET_SEED, span->remote));
        if (pages->local_step > 1)
            EXPECT(
                part_has_pattern(pages->buffer, span->local + span->size, span->size, BLANK, span->local + span->size));
    }
}

/* Gets the pages and puts them back, which must change nothing. Returns the number of UCX's operations for each. */
static uint64_t move_pages(struct side *side, mcax_remote_t *remote, struct pages *pages)
{
    const uint64_t before = UCX(side, "rma_operations");
    start_get_of_pages(side, remote, pages);
    OK(await(side->done));
    expect_pages(pages);
    const uint64_t operations = UCX(side, "rma_operations") - before;
    OK(mcax_putv(remote, pages->buffer->data, pages->spans, PAGES, NULL));
    EXPECT_EQUAL(2 * operations, UCX(side, "rma_operations") - before);
    return operations;
}

static void move_pages_of_each_kind(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    EXPECT_EQUAL(3, move_pages(side, remote, &(struct pages){.size = 150, .local_step = 2, .remote_step = 1}));
    EXPECT_EQUAL(PAGES, move_pages(side, remote, &(struct pages){.size = 1000, .local_step = 1, .remote_step = 2}));
    EXPECT_EQUAL(0, counter_of(side, "packet_bytes"));
    EXPECT_EQUAL(0, move_pages(side, remote, &(struct pages){.size = 150, .local_step = 1, .remote_step = 2}));
    EXPECT_EQUAL(2 * PAGES * 150, counter_of(side, "packet_bytes"));
    channel_barrier(side);
}

static void share_and_expect_no_change(struct side *side)
{
    struct published_region published = publish_new_region(side, 2 * MIB, READ_WRITE);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
}

/* ---- The window ---- */

static struct {
    ucp_send_nbx_callback_t callback;
    void *request, *user_data;
    bool is_chosen;
    atomic_bool is_due;
    atomic_uint later_gets;
} withheld;

static void withhold_completion(void *request, ucs_status_t result, void *user_data)
{
    EXPECT(result == UCS_OK);
    withheld.request = request;
    withheld.user_data = user_data;
    withheld.is_due = true;
}

/* The btl does not hear that its first get has completed until it posts its last. All this is under a worker's mutex.
 */
static ucs_status_ptr_t get_but_withhold_first(ucp_ep_h ep, void *buffer, size_t count, uint64_t address,
                                               ucp_rkey_h rkey, const ucp_request_param_t *params)
{
    ucp_request_param_t changed = *params;
    if (!withheld.is_chosen) {
        withheld.is_chosen = true;
        withheld.callback = params->cb.send;
        changed.cb.send = withhold_completion;
    } else if (++withheld.later_gets == PAGES - 1) {
        EXPECT(withheld.is_due);
        withheld.callback(withheld.request, UCS_OK, withheld.user_data);
    }
    return real_get(ep, buffer, count, address, rkey, &changed);
}

static void get_past_a_slow_operation(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    real_get = shim_ucx_call("ucp_get_nbx", get_but_withhold_first);
    struct pages pages = {.size = 1000, .local_step = 1, .remote_step = 2};
    start_get_of_pages(side, remote, &pages);
    OK(await(side->done));
    expect_pages(&pages);
    EXPECT_EQUAL(PAGES - 1, withheld.later_gets);
}

static __typeof__(ucp_worker_progress) *_Atomic real_progress;
static __typeof__(ucp_worker_create) *real_worker_create;
static ucp_worker_h _Atomic newest_worker;
static atomic_bool may_give_up;

static ucs_status_t create_and_note_worker(ucp_context_h context, const ucp_worker_params_t *params,
                                           ucp_worker_h *worker)
{
    const ucs_status_t result = real_worker_create(context, params, worker);
    newest_worker = *worker;
    return result;
}

static unsigned poll_and_give_up_late(ucp_worker_h worker)
{
    if (worker != newest_worker || !atomic_exchange(&may_give_up, false))
        return real_progress(worker);
    withheld.callback(withheld.request, UCS_ERR_CANCELED, withheld.user_data);
    return 1;
}

/* UCX seems to hold the get's buffer for longer than the three seconds for which the btl waits for a close. */
static void disconnect_while_ucx_holds_a_get(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    real_get = shim_ucx_call("ucp_get_nbx", get_but_withhold_first);
    real_worker_create = shim_ucx_call("ucp_worker_create", create_and_note_worker);
    /* The progress thread may call this shim before shim_ucx_call has returned. */
    real_progress = dlsym(dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD), "ucp_worker_progress");
    shim_ucx_call("ucp_worker_progress", poll_and_give_up_late);
    OK(mcax_get(remote, 0, buffer_new(side, SMALL, BLANK)->data, SMALL, side->done));
    EXPECT_SOON(withheld.is_due);
    OK(mcax_disconnect(side->mcax, side->peer));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 4500));
    may_give_up = true;
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT_SOON(UCX(side, "endpoints") == 0);
}

/* The pages come from a plain buffer, so each takes a bounce buffer. There are fewer of those than pages. */
static void get_beside_a_stopped_peer(struct side *side)
{
    struct side other = start_peer(side, 1);
    mcax_remote_t *stalled = attach_by_rma(side), *healthy = attach_by_rma(&other);
    struct pages stalled_pages = {.size = 600, .local_step = 1, .remote_step = 2}, healthy_pages = stalled_pages;
    stop_peer(side);
    start_get_of_pages(side, stalled, &stalled_pages);
    other.done = new_completion(side);
    start_get_of_pages(&other, healthy, &healthy_pages);
    OK(await(other.done));
    expect_pages(&healthy_pages);
    resume_peer(side);
    OK(await(side->done));
    expect_pages(&stalled_pages);
    EXPECT_EQUAL(2 * PAGES * 600, UCX(side, "bounced_bytes"));
    EXPECT_EQUAL(0, counter_of(side, "packet_bytes"));
    dismiss_peer(&other);
}

/*
 * Each peer takes half of the bounce buffers that are left, so there are none for the last. Here and in the next case
 * the peers stop before the worker has an ep to them, since after its wire-up an adapter would answer for them.
 */
enum { BOUNCE_BUFFERS = 64, CROWD = 8 };
enum { CROWD_RUNS, CROWD_STAYS_STOPPED };

static void get_from_a_crowd(struct side *side)
{
    static struct pages pages[CROWD];
    struct side sides[CROWD];
    mcax_remote_t *remotes[CROWD];
    for (unsigned i = 0; i < CROWD; i++) {
        sides[i] = i > 0 ? start_peer(side, i) : *side;
        sides[i].done = new_completion(side);
        remotes[i] = attach_by_rma(&sides[i]);
        pages[i] = (struct pages){.size = 600, .local_step = 1, .remote_step = 2};
    }
    for (unsigned i = 0; i < CROWD - 1; i++)
        stop_peer(&sides[i]);
    const int64_t began = now_ms();
    for (unsigned i = 0; i < CROWD; i++)
        start_get_of_pages(&sides[i], remotes[i], &pages[i]);
    if (this_case->variant == CROWD_STAYS_STOPPED)
        OK(await(sides[CROWD - 1].done));
    EXPECT_SOON(UCX(side, "rma_operations") >= BOUNCE_BUFFERS);
    for (unsigned i = 0; i < CROWD - 1; i++)
        resume_peer(&sides[i]);
    for (unsigned i = 0; i < CROWD; i++) {
        OK(await(sides[i].done));
        expect_pages(&pages[i]);
    }
    if (this_case->variant == CROWD_STAYS_STOPPED)
        EXPECT_EQUAL(PAGES * 600, counter_of(side, "packet_bytes"));
    else if (now_ms() - began < 1000) /* or else the machine is so slow that the peers may have seemed stopped */
        EXPECT_EQUAL(0, counter_of(side, "packet_bytes"));
    for (unsigned i = 1; i < CROWD; i++)
        dismiss_peer(&sides[i]);
}

/* The first get takes all the room that its ep has. So UCX never sees the second, which needs nothing of the peer. */
static void take_back_behind_a_stopped_peer(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    struct pages pages = {.size = 600, .local_step = 1, .remote_step = 2};
    stop_peer(side);
    start_get_of_pages(side, remote, &pages);
    EXPECT_SOON(UCX(side, "rma_operations") > 0);
    mcax_completion_t *done = new_completion(side);
    const struct buffer *untouched = buffer_new(side, SMALL, BLANK);
    for (int aborts = 0; aborts < 2; aborts++) {
        OK(mcax_get(remote, 0, untouched->data, SMALL, done));
        OK(mcax_put(remote, 0, untouched->data, SMALL, done));
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(done, MOMENT_MS));
        OK(aborts ? mcax_abort(done) : mcax_cancel(done));
        EXPECT_STATUS(MCAX_CANCELLED, await(done));
    }
    resume_peer(side);
    OK(await(side->done));
    expect_pages(&pages);
    EXPECT(has_pattern(untouched, BLANK));
    channel_barrier(side);
}

static atomic_bool may_create_worker;

static ucs_status_t create_worker_later(ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker)
{
    EXPECT_SOON(may_create_worker);
    return real_worker_create(context, params, worker);
}

static void cancel_before_worker_exists(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    real_worker_create = shim_ucx_call("ucp_worker_create", create_worker_later);
    OK(mcax_put(remote, 0, "", 1, side->done));
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    may_create_worker = true;
    OK(mcax_get(remote, 0, &(char){0}, 1, NULL));
    EXPECT_EQUAL(1, UCX(side, "rma_operations"));
}

/* ---- Failures in this process ---- */

static ucs_status_ptr_t fail_hundredth_get(ucp_ep_h ep, void *buffer, size_t count, uint64_t address, ucp_rkey_h rkey,
                                           const ucp_request_param_t *params)
{
    static atomic_uint calls;
    return ++calls == 100 ? UCS_STATUS_PTR(UCS_ERR_NO_MEMORY) : real_get(ep, buffer, count, address, rkey, params);
}

static ucs_status_t fail_for_lack_of_memory(void)
{
    return UCS_ERR_NO_MEMORY;
}

static const char *const failing_calls[] = {"ucp_get_nbx", "ucp_worker_create", "ucp_ep_create", "ucp_ep_rkey_unpack"};

static void get_despite_local_failure(struct side *side)
{
    mcax_remote_t *remote = attach_by_rma(side);
    real_get = shim_ucx_call(failing_calls[this_case->variant],
                             this_case->variant == 0 ? (void *)fail_hundredth_get : (void *)fail_for_lack_of_memory);
    struct pages pages = {.size = 1000, .local_step = 1, .remote_step = 2};
    start_get_of_pages(side, remote, &pages);
    OK(await(side->done));
    expect_pages(&pages);
    EXPECT_EQUAL(PAGES * 1000, counter_of(side, "packet_bytes"));
    EXPECT_EQUAL(0, counter_of(side, "peers_lost"));
}

#define LOCAL_FAILURE(name, call, variant)                                                               \
    {                                                                                                    \
        name, "If " call " fails for lack of memory, the get goes in packets and the peer is not lost.", \
            get_despite_local_failure, own_region, 0, variant,                                           \
        {                                                                                                \
            NATIVE, "verbose=-1"                                                                         \
        }                                                                                                \
    }

const struct test_case ucx_window_cases[] = {
    {"small_pages_are_packed",
     "Small pages take one operation for each run in the target, or packets if they form none. Larger ones take one "
     "each.",
     move_pages_of_each_kind, share_and_expect_no_change, .settings = {NATIVE}},
    {"window_slides", "One slow operation does not keep the rest of its transfer from being posted.",
     get_past_a_slow_operation, own_region, .settings = {NATIVE}},
    {"get_outlasts_a_slow_close",
     "After a disconnect, a get fails only once UCX has given up its buffer, however late.",
     disconnect_while_ucx_holds_a_get, own_region, .settings = {NATIVE}},
    {"stopped_peer_leaves_bounce_buffers", "A get from a stopped peer leaves bounce buffers for the gets from another.",
     get_beside_a_stopped_peer, own_region, .settings = {NATIVE}},
    {"many_peers_share_bounce_buffers",
     "Gets from many peers wait for bounce buffers, and do not go in packets.",
     get_from_a_crowd,
     own_region,
     0,
     CROWD_RUNS,
     {NATIVE}},
    {"stopped_peers_hold_all_bounce_buffers",
     "Then a get from a peer that runs goes in packets after a while.",
     get_from_a_crowd,
     own_region,
     FULL_ONLY,
     CROWD_STAYS_STOPPED,
     {NATIVE, "verbose=-1"}},
    {"queued_transfers_are_taken_back", "Cancel and abort end a put or get that is queued behind a stopped peer's.",
     take_back_behind_a_stopped_peer, share_and_expect_no_change, .settings = {NATIVE}},
    {"early_transfers_are_taken_back", "Cancel ends a put whose worker is still being created.",
     cancel_before_worker_exists, own_region, .settings = {NATIVE}},
    LOCAL_FAILURE("failed_post_spares_the_peer", "ucp_get_nbx", 0),
    LOCAL_FAILURE("failed_worker_spares_the_peer", "ucp_worker_create", 1),
    LOCAL_FAILURE("failed_ep_spares_the_peer", "ucp_ep_create", 2),
    LOCAL_FAILURE("failed_rkey_spares_the_peer", "ucp_ep_rkey_unpack", 3),
    {0},
};
