/* warn_after. A later operation that is logged proves that an earlier one has had its chance to be logged again. */
#include "verify/harness.h"

#include <stdio.h>

enum { MAX_LINES = 64, MANY = 3000 };

static struct {
    char text[MAX_LINES][512];
    _Atomic size_t count;
} lines;

/* Such lines come only from the progress thread. */
static void keep_line(void *arg, int level, const char *line)
{
    (void)arg, (void)level;
    if (strstr(line, "unfinished") && lines.count < MAX_LINES) {
        snprintf(lines.text[lines.count], sizeof *lines.text, "%s", line);
        lines.count++;
    }
}

static size_t count_lines(const char *part)
{
    size_t count = 0;
    for (size_t i = 0; i < lines.count; i++)
        count += strstr(lines.text[i], part) != NULL;
    return count;
}

static void await_next_scan(struct side *side, uint64_t tag)
{
    char part[32];
    snprintf(part, sizeof part, "tag %d,", (int)tag);
    start_recv(side, tag, SMALL);
    EXPECT_SOON(count_lines(part) == 1);
}

static void log_each_once(struct side *side)
{
    char send[128];
    OK(mcax_on_log(side->mcax, keep_line, NULL));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, 1, NULL, 0, NULL, side->done));
    start_send(side, 2, LARGE, 0);
    snprintf(send, sizeof send, "send of %zu bytes, tag 2, with pid %d on ", LARGE, side->pid);
    await_next_scan(side, 3);
    await_next_scan(side, 4);
    EXPECT_EQUAL(1, count_lines(send));
    EXPECT_EQUAL(3, lines.count); /* a receive from any peer is not among them */
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    EXPECT_EQUAL(0, metric_of(side, "mcax_failures_total", "{"));
}

static size_t count_reported(void)
{
    size_t count = 0;
    for (size_t i = 0; i < lines.count; i++) {
        const char *more = strstr(lines.text[i], " more have been");
        while (more && more > lines.text[i] && more[-1] != ' ')
            more--;
        count += more ? strtoul(more, NULL, 10) : 1;
    }
    return count;
}

static void count_a_flood(struct side *side)
{
    OK(mcax_on_log(side->mcax, keep_line, NULL));
    for (unsigned i = 0; i < MANY; i++)
        OK(mcax_recv(side->mcax, side->peer, 1, NULL, 0, NULL, side->done));
    EXPECT_SOON(count_reported() == MANY);
    await_next_scan(side, 2);
    EXPECT_EQUAL(MANY + 1, count_reported());
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
}

static void log_revocation_once(struct side *side)
{
    char line[128];
    const struct published_region published = publish_new_region(side, SMALL, READ_WRITE);
    channel_recv(side);
    stop_peer(side);
    OK(mcax_on_log(side->mcax, keep_line, NULL));
    OK(mcax_revoke(published.region, side->done));
    snprintf(line, sizeof line, "revocation of %zu bytes, awaits pid %d on ", SMALL, side->pid);
    EXPECT_SOON(count_lines(line) == 1);
    await_next_scan(side, 1);
    EXPECT_EQUAL(2, lines.count);
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

static void put_for_ever(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    channel_send(side, 0);
    while (mcax_put(remote, 0, "", 1, NULL) == MCAX_OK)
        continue;
}

static atomic_bool is_progress_held = true;

/* The first line holds the progress thread, so that nothing is received meanwhile. */
static void keep_line_and_hold(void *arg, int level, const char *line)
{
    keep_line(arg, level, line);
    while (lines.count > 0 && is_progress_held)
        sleep_ms(1);
}

/* The receive idles past warn_after. Then it matches a message whose sender stops before it can send the bytes. */
static void log_matched_wildcard(struct side *side)
{
    char line[128];
    OK(mcax_on_log(side->mcax, keep_line_and_hold, NULL));
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, 1, buffer_new(side, LARGE, BLANK)->data, LARGE, NULL, side->done));
    await_next_scan(side, 2);
    channel_send(side, 0);
    channel_recv(side);
    stop_peer(side);
    is_progress_held = false;
    snprintf(line, sizeof line, "receive of %zu bytes, tag 1, with pid %d on ", LARGE, side->pid);
    EXPECT_SOON(count_lines(line) == 1);
    kill_peer(side);
    EXPECT_STATUS(MCAX_PEER_LOST, await(side->done));
}

static void offer_message(struct side *side)
{
    static char bytes[LARGE];
    channel_recv(side);
    OK(mcax_send(side->mcax, side->peer, 1, bytes, sizeof bytes, side->done));
    channel_send(side, 0);
    channel_recv(side);
}

/* ---- Blocking calls that are no operations ---- */

enum { MASKED_TAG = 0x20, WHOLE_TAG = 0x30, WILDCARD_TAG = 0x40 };

static struct {
    mcax_region_t *region;
    _Atomic uint64_t word;
} signal_target;

static void block_in_call(struct side *side)
{
    if (side->thread == 0)
        OK(mcax_probe(side->mcax, side->peer, WHOLE_TAG, NULL, MCAX_FOREVER));
    else if (side->thread == 1)
        OK(mcax_probe_masked(side->mcax, side->peer, MASKED_TAG, ~(uint64_t)1, NULL, MCAX_FOREVER));
    else if (side->thread == 2)
        OK(mcax_probe(side->mcax, MCAX_ANY_PEER, WILDCARD_TAG, NULL, MCAX_FOREVER));
    else
        OK(mcax_wait_signal(signal_target.region, 0, &(uint64_t){0}, MCAX_FOREVER));
}

static uint64_t count_unfinished(const struct side *side)
{
    return metric_of(side, "mcax_unfinished_operations", "{");
}

static void list_and_log_blocking_calls(struct side *side)
{
    char whole[128];
    struct threads threads;
    OK(mcax_on_log(side->mcax, keep_line, NULL));
    OK(mcax_register(side->mcax, (void *)&signal_target.word, sizeof signal_target.word, READ_WRITE,
                     &signal_target.region));
    start_threads(&threads, side, 4, block_in_call);
    EXPECT_SOON(lines.count == 2 && count_unfinished(side) == 4);
    EXPECT_EQUAL(2, metric_of(side, "mcax_peer_unfinished_operations", "{"));
    char *report = take_report(side, "text");
    EXPECT(strstr(report, "probe, tag 64, awaits") && strstr(report, "signal wait, awaits"));
    free(report);

    await_next_scan(side, 1);
    await_next_scan(side, 2);
    snprintf(whole, sizeof whole, "probe, tag %d, with pid %d on ", WHOLE_TAG, side->pid);
    EXPECT_EQUAL(1, count_lines(whole));
    EXPECT_EQUAL(1, count_lines("awaits a send that its mask matches"));
    EXPECT_EQUAL(4, lines.count);

    channel_send(side, 0);
    signal_target.word = 1;
    join_threads(&threads);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    EXPECT_EQUAL(0, count_unfinished(side));
    OK(mcax_deregister(signal_target.region, patience_ms()));
    channel_send(side, 0);
}

static void end_blocking_calls(struct side *side)
{
    channel_recv(side);
    send_pattern(side, WHOLE_TAG, SMALL, 0);
    send_pattern(side, MASKED_TAG + 1, SMALL, 0);
    send_pattern(side, WILDCARD_TAG, SMALL, 0);
    channel_recv(side);
}

static bool probe_for_a_slice(struct side *side, uint64_t tag)
{
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, tag, NULL, 5));
    return true;
}

static void join_slices(struct side *side)
{
    enum { WAITED_MS = 100 * 1000 };
    mcax_sliced_wait_t *wait = NULL;
    EXPECT_STATUS(MCAX_INVALID, mcax_sliced_wait_begin(NULL, 0, &wait));
    EXPECT_STATUS(MCAX_INVALID, mcax_sliced_wait_begin(side->mcax, 0, NULL));
    EXPECT_STATUS(MCAX_INVALID, mcax_sliced_wait_begin(side->mcax, -1, &wait));
    mcax_sliced_wait_end(wait);

    OK(mcax_on_log(side->mcax, keep_line, NULL));
    OK(mcax_sliced_wait_begin(side->mcax, WAITED_MS, &wait));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_probe(side->mcax, side->peer, MASKED_TAG, NULL, 0));
    EXPECT_EQUAL(0, count_unfinished(side));
    EXPECT_SOON(probe_for_a_slice(side, WHOLE_TAG) && count_lines("probe, tag 48,") == 1);
    EXPECT_EQUAL(1, count_unfinished(side));
    EXPECT(metric_of(side, "mcax_oldest_operation_seconds", "{") >= WAITED_MS);
    start_recv(side, 1, SMALL);
    EXPECT_SOON(probe_for_a_slice(side, WHOLE_TAG) && count_lines("tag 1,") == 1);
    EXPECT_EQUAL(2, lines.count);
    mcax_sliced_wait_end(wait);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    EXPECT_EQUAL(0, count_unfinished(side));
    OK(mcax_sliced_wait_begin(side->mcax, 0, &wait)); /* the close frees it */
}

const struct test_case overdue_cases[] = {
    {"overdue_is_logged_once", "An operation that stays unfinished for warn_after is logged once, with its peer.",
     log_each_once, stand_by, THREADED, .settings = {"warn_after=20ms"}},
    {"overdue_flood_is_counted", "Thousands of such operations give a few lines, which count each once.", count_a_flood,
     stand_by, .settings = {"warn_after=400ms"}},
    {"overdue_wildcard_is_logged_once_matched", "A receive from any peer is logged if it stalls after it has matched.",
     log_matched_wildcard, offer_message, .settings = {"warn_after=20ms", "btl_smcuda_use_cma=false"}},
    {"overdue_revocation_is_logged_once", "So is a revocation, with the holder that has not confirmed it.",
     log_revocation_once, put_for_ever, .settings = {"warn_after=20ms"}},
    {"overdue_blocking_calls", "Blocking probes and signal waits are listed, and a probe of one peer is logged once.",
     list_and_log_blocking_calls, end_blocking_calls, THREADED, .settings = {"warn_after=20ms"}},
    {"overdue_sliced_wait", "The slices of a sliced wait are listed and logged as one, with its whole age.",
     join_slices, stand_by, .settings = {"warn_after=20ms"}},
    {0},
};
