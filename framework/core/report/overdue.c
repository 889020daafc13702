/*
 * warn_after: logs each operation, blocking probe and revocation that has stayed unfinished for that long, once.
 *
 * Starting an operation costs nothing here. One timer is set when the coarse clock starts. When that fires, a scan goes
 * over all operations and regions, a slice for each firing, and sets the timer again unless the context is idle.
 */
#include "core/progress/listed_wait.h"
#include "core/report/format.h"
#include "core/report/report.h"
#include "core/rma/grant.h"

#include <inttypes.h>

/* One stopped peer can hold up a million operations. Past the first few of a scan, they are only counted. */
enum { MAX_LINES_PER_SCAN = 8, SLICE = 1024, SCANS_PER_PERIOD = 4 };

#define ADVICE "`mcax status %d` shows more, and warn_after sets this limit"

/* A start is read from the coarse clock, so the true one may be a tick later. */
static int64_t due_at(const mcax_t *mcax, int64_t started_at)
{
    return started_at + coarse_clock_tick(mcax) + mcax->config.warn_after;
}

/* What has started at this time needs another scan. */
static void leave_for_later(struct overdue_scan *scan, int64_t started_at)
{
    if (started_at < scan->oldest_left)
        scan->oldest_left = started_at;
}

static bool is_overdue(mcax_t *mcax, int64_t started_at, int64_t now)
{
    if (due_at(mcax, started_at) <= now)
        return true;
    leave_for_later(&report_of(mcax)->scan, started_at);
    return false;
}

static bool has_line_left(mcax_t *mcax)
{
    return ++report_of(mcax)->scan.found <= MAX_LINES_PER_SCAN;
}

static void log_overdue(mcax_t *mcax, const struct op_description *description, struct peer_label peer, int64_t age)
{
    if (has_line_left(mcax))
        mcax_log(mcax->instance, MCAX_LOG_WARNING, "unfinished after %s s: %s; " ADVICE, seconds_text(age).text,
                 op_sentence(description, peer.id != MCAX_ANY_PEER ? peer.name : NULL).text, mcax->pid);
}

static void check_op(struct op *op, int64_t now)
{
    mcax_t *mcax = op->mcax;
    if (!op->type || !op->done || op->overdue_serial == op->serial || !is_overdue(mcax, op->started_at, now))
        return;
    for (struct op *part = op_first_sibling(op); part && part->serial == op->serial; part = part->done_next)
        part->overdue_serial = op->serial;
    const struct op_description description = op_describe(op);
    if (!description.may_wait_long)
        log_overdue(mcax, &description, op_awaited_peer(op, &description), now - op->started_at);
}

/* There is about one for each thread, so they need no slices. */
static void check_waits(mcax_t *mcax, int64_t now)
{
    for (struct listed_wait *wait = progress_of(mcax)->listed_waits; wait; wait = wait->next) {
        const struct op_description *description = &wait->subject.description;
        if (!description->name || description->may_wait_long || wait->is_overdue ||
            !is_overdue(mcax, wait->started_at, now))
            continue;
        wait->is_overdue = true;
        log_overdue(mcax, description, dispatch_peer_label(peer_find_any(mcax, wait->subject.peer)),
                    now - wait->started_at);
    }
}

static void check_region(mcax_region_t *region, int64_t now)
{
    const char *awaited = region && !region->is_overdue ? region_revocation_awaits(region) : NULL;
    if (!awaited || !is_overdue(region->mcax, region->revoked_at, now))
        return;
    region->is_overdue = true;
    const struct grant *grant = region->grants;
    if (has_line_left(region->mcax))
        mcax_log(region->mcax->instance, MCAX_LOG_WARNING,
                 "unfinished after %s s: revocation of %" PRIu64 " bytes, awaits %s%s%s; " ADVICE,
                 seconds_text(now - region->revoked_at).text, region->shape.size,
                 grant ? grant->peer->name.text : awaited, grant && grant->next ? " and other holders" : "",
                 grant ? " to confirm" : "", region->mcax->pid);
}

static void end_scan(mcax_t *mcax, int64_t now)
{
    struct overdue_scan *scan = &report_of(mcax)->scan;
    check_waits(mcax, now);
    if (scan->found > MAX_LINES_PER_SCAN)
        mcax_log(mcax->instance, MCAX_LOG_WARNING, "%zu more have been unfinished for as long",
                 scan->found - MAX_LINES_PER_SCAN);
    const int64_t oldest_left = scan->oldest_left, shortest = mcax->config.warn_after / SCANS_PER_PERIOD;
    *scan = (struct overdue_scan){.timer = scan->timer, .oldest_left = NEVER};
    if (oldest_left == NEVER)
        return;
    const int64_t delay = due_at(mcax, oldest_left) - now;
    timer_set(progress_loop(mcax), &scan->timer, delay > shortest ? delay : shortest);
}

static void scan_slice(void *arg)
{
    mcax_t *mcax = arg;
    struct overdue_scan *scan = &report_of(mcax)->scan;
    const struct table *regions = &rma_of(mcax)->regions;
    const int64_t now = clock_now();
    const int64_t next_start = coarse_clock_peek(mcax);
    if (next_start != 0) /* while it runs, operations start without notice, perhaps behind the scan */
        leave_for_later(scan, next_start);
    size_t left = SLICE;
    for (; left > 0 && scan->next_op < op_pool_size(mcax); left--)
        check_op(op_pool_at(mcax, scan->next_op++), now);
    for (; left > 0 && rma_of(mcax)->revoked_regions > 0 && scan->next_region < regions->used; left--)
        check_region(table_at(regions, scan->next_region++), now);
    if (left == 0)
        timer_set(progress_loop(mcax), &scan->timer, MILLISECOND);
    else
        end_scan(mcax, now);
}

void overdue_on_clock_started(mcax_t *mcax, int64_t now)
{
    struct overdue_scan *scan = &report_of(mcax)->scan;
    if (mcax->config.warn_after == 0)
        return;
    if (scan->timer.when == 0) {
        *scan = (struct overdue_scan){.timer = {.fire = scan_slice, .arg = mcax}, .oldest_left = NEVER};
        timer_set(progress_loop(mcax), &scan->timer, due_at(mcax, now) - now);
    } else if (scan->next_op + scan->next_region > 0) {
        leave_for_later(scan, now);
    }
}
