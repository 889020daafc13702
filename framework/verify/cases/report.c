/* mcax_report: its counts on every path, and what it says of work that waits. */
#include "../harness.h"

#include <stdio.h>
#include <unistd.h>

enum { TAG = 7, OTHER_TAG = 8 };

#define ALL "{"

static uint64_t bytes_of(const struct side *side, const char *kind)
{
    return metric_of(side, "mcax_bytes_total", "kind=\"%s\"", kind);
}

static uint64_t bytes_by_path(const struct side *side, const char *path, const char *kind)
{
    return metric_of(side, "mcax_peer_bytes_total", "path=\"%s\",kind=\"%s\"", path, kind);
}

static uint64_t operations_of(const struct side *side, const char *kind)
{
    return metric_of(side, "mcax_operations_total", "kind=\"%s\"", kind);
}

/* ---- Puts and gets. Small ones may take another path than the remote's ---- */

static const size_t sizes[] = {1, 8, 3000, 64 * KIB, 64 * KIB + 1, 500 * KIB};

static void move_in_every_way(struct side *side, mcax_remote_t *remote, size_t size)
{
    static const size_t range_sizes[] = {MIB, MIB};
    struct range_set local = range_set_new(side, range_sizes, COUNT_OF(range_sizes), ONE_KIND, BLANK, 0);
    char *data = local.buffers[0]->data;
    const mcax_span_t spans[] = {{0, 0, size / 2}, {size, size, size - size / 2}}, whole = {0, 0, size};
    const mcax_stride_t stride = {.count = 2, .local = MIB, .remote = MIB};
    const mcax_batch_t batch = {local.region, remote, &whole, 1, &stride, 1};
    OK(mcax_put(remote, 0, data, size, NULL));
    OK(mcax_putv(remote, local.buffers[1]->data, spans, 2, NULL));
    OK(mcax_write(&batch, 1, NULL));
    OK(mcax_get(remote, 0, data, size, NULL));
    OK(mcax_getv(remote, local.buffers[1]->data, spans, 2, NULL));
    OK(mcax_read(&batch, 1, NULL));
    range_set_free(&local);
}

static void count_one_sided(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    const struct buffer *buffer = buffer_new(side, LARGE, INITIATOR_SEED);
    OK(mcax_put(remote, 0, buffer->data, LARGE, NULL));
    OK(mcax_get(remote, 1, buffer->data, LARGE - 1, NULL));
    EXPECT_EQUAL(LARGE, bytes_by_path(side, mcax_remote_path(remote), "put"));
    EXPECT_EQUAL(LARGE - 1, bytes_by_path(side, mcax_remote_path(remote), "get"));

    uint64_t bytes = LARGE, operations = 1;
    for (const size_t *size = sizes; size < sizes + COUNT_OF(sizes); size++) {
        set_failure_note("at %zu bytes", *size);
        move_in_every_way(side, remote, *size);
        bytes += 4 * *size;
        operations += 3;
        EXPECT_EQUAL(bytes, bytes_of(side, "put"));
        EXPECT_EQUAL(bytes - 1, bytes_of(side, "get"));
        EXPECT_EQUAL(operations, operations_of(side, "put"));
        EXPECT_EQUAL(operations, operations_of(side, "get"));
    }
    EXPECT_EQUAL(0, metric_of(side, "mcax_failures_total", ALL));
    channel_send(side, is_direct(side) ? 0 : bytes);
}

/* The owner sees only what it serves in packets. */
static void count_served(struct side *side)
{
    publish_new_region(side, LARGE, READ_WRITE);
    const uint64_t served = channel_recv(side);
    if (served == 0 || has_method(side, "gpu_staged"))
        return;
    EXPECT_EQUAL(served, bytes_of(side, "served_put"));
    EXPECT_EQUAL(served - 1, bytes_of(side, "served_get"));
}

static void count_atomics(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    const struct buffer *buffer = buffer_of(side, host_kind(side), MIB, INITIATOR_SEED);
    OK(mcax_atomic(remote, 0, 8, MCAX_ADD, 1, NULL, NULL));
    OK(mcax_atomic(remote, 0, 4, MCAX_ADD, 1, NULL, NULL));
    OK(mcax_compare_swap(remote, 0, 8, 1, 2, NULL, NULL));
    OK(mcax_put_signal(remote, 8, buffer->data, SMALL, 0, MCAX_ADD, 1, NULL));
    OK(mcax_put_signal(remote, 8, buffer->data, MIB, 0, MCAX_ADD, 1, NULL));
    EXPECT_EQUAL(5, operations_of(side, "atomic"));
    EXPECT_EQUAL(2, operations_of(side, "put"));
    EXPECT_EQUAL(SMALL + MIB, bytes_of(side, "put"));
}

static void own_host_region(struct side *side)
{
    publish_region(side, buffer_of(side, host_kind(side), 2 * MIB, TARGET_SEED)->data, 2 * MIB, READ_WRITE);
}

/* ---- Messages. The two sides must agree on each path's share ---- */

static const char *const methods[] = {"mapped", "cma", "copy", "messages", "rma", "staged", "gpu_staged", "cuda_ipc"};

static uint64_t bytes_by_method(const struct side *side, const char *method, const char *kind)
{
    return metric_of(side, "mcax_bytes_total", ":%s\",kind=\"%s\"", method, kind);
}

/* The sender stays outside the library, since smcuda prefers its ring to CMA for the message of one that waits. */
static void move_large_unattended(struct side *side)
{
    if (is_lead(side))
        start_send(side, TAG, LARGE, 0);
    else
        recv_pattern(side, TAG, LARGE, 0);
    channel_barrier(side);
    OK(await(side->done));
}

static void count_messages(struct side *side)
{
    void (*const move)(struct side *, uint64_t, size_t, uint64_t) = is_lead(side) ? send_pattern : recv_pattern;
    const char *kind = is_lead(side) ? "send" : "receive";
    channel_barrier(side);
    uint64_t bytes = bytes_of(side, kind) + LARGE;
    const uint64_t operations = operations_of(side, kind) + COUNT_OF(sizes) + 2;
    channel_barrier(side);
    move(side, TAG, 0, 0);
    move_large_unattended(side);
    for (const size_t *size = sizes; size < sizes + COUNT_OF(sizes); bytes += *size++)
        move(side, TAG, *size, 0);
    EXPECT_EQUAL(bytes, bytes_of(side, kind));
    EXPECT_EQUAL(operations, operations_of(side, kind));
    if (expected_path(side))
        EXPECT(bytes_by_path(side, expected_path(side), kind) >= LARGE);

    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        set_failure_note("by %s", methods[i]);
        channel_send(side, bytes_by_method(side, methods[i], kind));
        EXPECT_EQUAL(channel_recv(side), bytes_by_method(side, methods[i], kind));
    }
}

/* ---- Reports beside traffic ---- */

enum { PUTS = 300, PUT_SIZE = 24, PUTTERS = 3 };
static mcax_remote_t *shared_remote;
static _Atomic unsigned finished_putters;

static void put_or_report(struct side *side)
{
    const struct buffer *buffer = buffer_of(side, host_kind(side), PUT_SIZE, INITIATOR_SEED);
    if (side->thread < PUTTERS) {
        for (unsigned i = 0; i < rounds(PUTS); i++)
            OK(mcax_put(shared_remote, (uint64_t)side->thread * PUT_SIZE, buffer->data, i % 2 ? 8 : PUT_SIZE, NULL));
        finished_putters++;
        return;
    }
    for (uint64_t before = 0, now; finished_putters < PUTTERS; before = now) {
        now = bytes_of(side, "put");
        EXPECT(now >= before);
    }
}

static void count_from_threads(struct side *side)
{
    const uint64_t expected = (uint64_t)PUTTERS * rounds(PUTS) / 2 * (8 + PUT_SIZE);
    shared_remote = attach_on_any_path(side);
    in_threads(side, PUTTERS + 2, put_or_report);
    EXPECT_EQUAL(expected, bytes_of(side, "put"));

    mcax_detach(shared_remote);
    dismiss_peer(side);
    while (metric_of(side, "mcax_peer_info", ALL) > 0)
        EXPECT_EQUAL(expected, bytes_of(side, "put"));
    EXPECT_EQUAL(expected, bytes_of(side, "put"));
}

/* ---- What waits ---- */

static void expect_in_report(const struct side *side, const char *format, const char *part)
{
    char *report = take_report(side, format);
    set_failure_note("seeking %s in %.1500s", part, report);
    EXPECT(strstr(report, part));
    free(report);
}

static void show_what_waits(struct side *side)
{
    const int64_t start = now_ms();
    start_send(side, TAG, LARGE, 0);
    channel_barrier(side);
    EXPECT_SOON(metric_of(side, "mcax_peer_queued_messages", ALL) == 2);
    sleep_ms(MOMENT_MS);
    EXPECT_EQUAL(2 * SMALL, metric_of(side, "mcax_peer_queued_bytes", ALL));
    EXPECT_EQUAL(1, metric_of(side, "mcax_peer_unfinished_operations", ALL));
    EXPECT(metric_of(side, "mcax_peer_oldest_queued_message_seconds", ALL) >= MOMENT_MS - 1);
    const uint64_t age = metric_of(side, "mcax_peer_oldest_operation_seconds", ALL);
    EXPECT(age >= MOMENT_MS - 1 && age <= (uint64_t)(now_ms() - start + patience_ms()));
    expect_in_report(side, "json", "\"bytes\":5242883,\"tag\":7,\"awaits\":\"the peer to receive it\"");
    expect_in_report(side, "json", "\"tag\":8,\"count\":2,\"bytes\":48");

    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
    EXPECT_EQUAL(1, metric_of(side, "mcax_peer_failures_total", ALL));
    EXPECT_EQUAL(1, metric_of(side, "mcax_failures_total", ALL));
    EXPECT_EQUAL(0, metric_of(side, "mcax_unfinished_operations", ALL));
}

static void send_unwanted(struct side *side)
{
    side->memory = host_kind(side);
    send_pattern(side, OTHER_TAG, SMALL, 0);
    send_pattern(side, OTHER_TAG, SMALL, 0);
    channel_barrier(side);
}

static void refuse_bad_arguments(struct side *side)
{
    char *text = &(char){0};
    EXPECT_ERROR(side, MCAX_INVALID, mcax_report(side->mcax, "xml", &text));
    EXPECT(!text && strstr(mcax_last_error(), "prometheus"));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_report(side->mcax, NULL, &text));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_report(side->mcax, "json", NULL));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_report(NULL, "json", &text));
}

const struct test_case report_cases[] = {
    {"report_counts_puts_and_gets", "The report's bytes and operations equal what puts, gets and batches moved.",
     count_one_sided, count_served, SELF},
    {"report_counts_atomics", "The report counts each atomic, and a put with a signal as a put and an atomic.",
     count_atomics, own_host_region, SELF},
    {"report_counts_messages", "The sender's and the receiver's reports both count each message, on the same path.",
     count_messages, count_messages},
    {"report_counts_threads", "Counts are exact with several threads, and never fall, even when a peer goes.",
     count_from_threads, own_host_region, THREADED | ONCE_PER_BTL},
    {"report_shows_what_waits", "The report shows unfinished operations and queued messages, and counts failures.",
     show_what_waits, send_unwanted, ONCE_PER_BTL},
    {"report_refuses_bad_arguments", "mcax_report refuses an unknown format, and names those that it knows.",
     refuse_bad_arguments, NULL, FIRST_ONLY},
    {0},
};
