/*
 * A snapshot in Prometheus's text format. Every report has the same families in the same order, even those with no
 * sample, and `mcax status` relies on that to merge the reports of several contexts.
 */
#include "core/report/format.h"

#include "core/report/report.h"

#include <errno.h>
#include <inttypes.h>

struct metrics {
    FILE *out;
    const struct snapshot *snapshot;
    const char *family; /* the one being written */
};

/* ---- Syntax ---- */

static void begin_family(struct metrics *metrics, const char *name, const char *type, const char *help)
{
    metrics->family = name;
    fprintf(metrics->out, "# HELP mcax_%s %s\n# TYPE mcax_%s %s\n", name, help, name, type);
}

static void put_label(const struct metrics *metrics, const char *name, const char *value)
{
    fprintf(metrics->out, ",%s=", name);
    write_quoted(metrics->out, QUOTE_FOR_PROMETHEUS, value);
}

/* Leaves the list of labels open. `peer` is NULL for a sample of the whole context. */
static void begin_sample(const struct metrics *metrics, const struct peer_entry *peer)
{
    const mcax_t *mcax = metrics->snapshot->mcax;
    fprintf(metrics->out, "mcax_%s{pid=\"%d\",context=\"%u\"", metrics->family, mcax->pid,
            report_of(mcax)->context_number);
    if (!peer)
        return;
    fprintf(metrics->out, ",peer=\"%" PRIu64 "\",peer_pid=\"%d\"", peer->id, peer->pid);
    put_label(metrics, "peer_host", peer->host);
}

static void end_sample(const struct metrics *metrics, uint64_t value)
{
    fprintf(metrics->out, "} %" PRIu64 "\n", value);
}

static void end_sample_in_seconds(const struct metrics *metrics, int64_t nanoseconds)
{
    fprintf(metrics->out, "} %s\n", seconds_text(nanoseconds).text);
}

/* ---- What the context and each peer both have ---- */

enum figure { OPERATIONS, BYTES, FAILURES, UNFINISHED, UNFINISHED_AGE, QUEUED, QUEUED_BYTES, QUEUED_AGE, FIGURES };

#define FAMILY(name, type, help)       \
    {                                  \
        name, "peer_" name, type, help \
    }
static const struct family {
    const char *name, *name_for_peers, *type, *help;
} families[FIGURES] = {
    [OPERATIONS] = FAMILY("operations_total", "counter", "Operations, by the path that they took."),
    [BYTES] = FAMILY("bytes_total", "counter", "Bytes, by the path that they took."),
    [FAILURES] = FAMILY("failures_total", "counter", "Operations that failed after they had started."),
    [UNFINISHED] = FAMILY("unfinished_operations", "gauge", "Operations that are unfinished now."),
    [UNFINISHED_AGE] = FAMILY("oldest_operation_seconds", "gauge", "The age of the oldest unfinished operation."),
    [QUEUED] = FAMILY("queued_messages", "gauge", "Messages that wait for a receive or a callback."),
    [QUEUED_BYTES] = FAMILY("queued_bytes", "gauge", "The size of the queued messages."),
    [QUEUED_AGE] = FAMILY("oldest_queued_message_seconds", "gauge", "The age of the oldest queued message."),
};

static void put_traffic(const struct metrics *metrics, enum figure figure, const struct peer_entry *peer)
{
    for (const struct path_entry *path = peer ? peer->paths : metrics->snapshot->paths; path; path = path->next) {
        for (enum activity activity = 0; activity < ACTIVITIES; activity++) {
            const struct tally tally = path->tallies[activity];
            if (tally_is_empty(tally))
                continue;
            begin_sample(metrics, peer);
            put_label(metrics, "path", path->name);
            put_label(metrics, "kind", activity_names[activity]);
            end_sample(metrics, figure == BYTES ? tally.bytes : tally.operations);
        }
    }
}

static void put_figure(const struct metrics *metrics, enum figure figure, const struct peer_entry *peer)
{
    if (figure == OPERATIONS || figure == BYTES) {
        put_traffic(metrics, figure, peer);
        return;
    }
    const struct snapshot *snapshot = metrics->snapshot;
    const struct backlog *unfinished = peer ? &peer->unfinished : &snapshot->unfinished;
    const struct backlog *queued = peer ? &peer->queued : &snapshot->queued;
    const struct backlog *backlog = figure == UNFINISHED || figure == UNFINISHED_AGE ? unfinished : queued;
    begin_sample(metrics, peer);
    if (figure == FAILURES)
        end_sample(metrics, peer ? peer->failures : snapshot->failures);
    else if (figure == UNFINISHED_AGE || figure == QUEUED_AGE)
        end_sample_in_seconds(metrics, backlog->greatest_age);
    else
        end_sample(metrics, figure == QUEUED_BYTES ? backlog->bytes : backlog->count);
}

/* ---- The rest ---- */

static void put_rank(const struct metrics *metrics, const char *label, int rank)
{
    if (rank != NO_RANK)
        fprintf(metrics->out, ",%s=\"%d\"", label, rank);
}

static void put_identities(struct metrics *metrics)
{
    const mcax_t *mcax = metrics->snapshot->mcax;
    begin_family(metrics, "context_info", "gauge", "Always 1. Its labels describe the context.");
    begin_sample(metrics, NULL);
    put_label(metrics, "host", mcax->host_name);
    put_rank(metrics, "rank", mcax->rank);
    put_label(metrics, "program", program_invocation_short_name);
    put_label(metrics, "version", PACKAGE_VERSION);
    end_sample(metrics, 1);

    begin_family(metrics, "peer_info", "gauge", "Always 1. Its labels describe a peer.");
    for (const struct peer_entry *peer = metrics->snapshot->peers; peer; peer = peer->next) {
        begin_sample(metrics, peer);
        put_rank(metrics, "peer_rank", peer->rank);
        put_label(metrics, "transport", peer->transport);
        put_label(metrics, "state", peer->state);
        end_sample(metrics, 1);
    }
}

static void begin_region_sample(const struct metrics *metrics, const struct region_entry *region,
                                const struct peer_entry *peer)
{
    begin_sample(metrics, peer);
    fprintf(metrics->out, ",region=\"%" PRIu64 "\"", region->id);
    put_label(metrics, "name", region->name);
}

/* Programs make a region for each request, so a series for every region would swamp the database. */
static void put_named_regions(const struct metrics *metrics, bool is_size)
{
    for (const struct region_entry *region = metrics->snapshot->regions; region; region = region->next) {
        if (!*region->name)
            continue;
        begin_region_sample(metrics, region, NULL);
        end_sample(metrics, is_size ? region->size : region->attaches);
    }
}

/* A revocation that waits for no peer has one sample with no peer's labels. */
static void put_revocations(const struct metrics *metrics)
{
    for (const struct region_entry *region = metrics->snapshot->regions; region; region = region->next) {
        const struct holder_entry *holder = region->holders ? region->holders : &(struct holder_entry){0};
        for (; region->awaits && holder; holder = holder->next) {
            begin_region_sample(metrics, region, holder->peer);
            end_sample_in_seconds(metrics, region->age);
        }
    }
}

void format_prometheus(FILE *out, const struct snapshot *snapshot, const struct snapshot *earlier)
{
    (void)earlier;
    struct metrics metrics = {.out = out, .snapshot = snapshot};
    put_identities(&metrics);
    for (enum figure figure = 0; figure < FIGURES; figure++) {
        const struct family *family = &families[figure];
        begin_family(&metrics, family->name, family->type, family->help);
        put_figure(&metrics, figure, NULL);
        begin_family(&metrics, family->name_for_peers, family->type, family->help);
        for (const struct peer_entry *peer = snapshot->peers; peer; peer = peer->next)
            put_figure(&metrics, figure, peer);
    }
    begin_family(&metrics, "region_bytes", "gauge", "The size of a region that has a name.");
    put_named_regions(&metrics, true);
    begin_family(&metrics, "region_attaches", "gauge", "The remotes that peers have of a region that has a name.");
    put_named_regions(&metrics, false);
    begin_family(&metrics, "unconfirmed_revocation_seconds", "gauge", "How long a revocation has waited for a holder.");
    put_revocations(&metrics);
    begin_family(&metrics, "counter", "untyped", "One of the counters that `mcax info --all` explains.");
    for (const struct counter_entry *counter = snapshot->counters; counter; counter = counter->next) {
        begin_sample(&metrics, NULL);
        put_label(&metrics, "name", counter->name);
        end_sample(&metrics, counter->value);
    }
}
