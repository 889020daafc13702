/* A snapshot for a person at a terminal. What is stuck comes first, and a section with nothing in it is left out. */
#include "core/report/format.h"

#include "core/report/report.h"

#include <errno.h>
#include <inttypes.h>

/* ---- Figures. They are returned by value, so that they can be used inside an argument list ---- */

struct figure {
    char text[32];
};

/* Such as "512 B" or "1.5 GiB". */
static struct figure size_of(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    const unsigned unit = (63U - (unsigned)__builtin_clzll(bytes | 1)) / 10;
    const uint64_t whole = bytes >> (10 * unit), tenths = unit > 0 ? (bytes >> (10 * unit - 10)) % 1024 * 10 / 1024 : 0;
    struct figure size;
    if (tenths > 0)
        (void)snprintf(size.text, sizeof size.text, "%" PRIu64 ".%" PRIu64 " %s", whole, tenths, units[unit]);
    else
        (void)snprintf(size.text, sizeof size.text, "%" PRIu64 " %s", whole, units[unit]);
    return size;
}

/* Such as "2.5 s", "12 min" or "30 h". */
static struct figure age_of(int64_t nanoseconds)
{
    const int64_t tenths = nanoseconds / (SECOND / 10), minutes = tenths / 600;
    struct figure age;
    if (minutes < 2)
        (void)snprintf(age.text, sizeof age.text, "%" PRId64 ".%" PRId64 " s", tenths / 10, tenths % 10);
    else
        (void)snprintf(age.text, sizeof age.text, "%" PRId64 " %s", minutes < 120 ? minutes : minutes / 60,
                       minutes < 120 ? "min" : "h");
    return age;
}

static uint64_t per_second(uint64_t now, uint64_t before, int64_t interval)
{
    return now > before ? (uint64_t)((double)(now - before) * SECOND / (double)interval) : 0;
}

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static void put_text(FILE *out, const char *before, const char *text, const char *after)
{
    fputs(before, out);
    write_quoted(out, QUOTE_FOR_TERMINAL, text);
    fputs(after, out);
}

/* ---- What waits ---- */

static void put_revocations(FILE *out, const struct snapshot *snapshot)
{
    if (snapshot->unconfirmed_count > 0)
        fprintf(out, "\nUnconfirmed revocations (%zu):\n", snapshot->unconfirmed_count);
    for (const struct region_entry *region = snapshot->regions; region; region = region->next) {
        if (!region->awaits)
            continue;
        fprintf(out, "  %8s  region %" PRIu64 " of %s awaits %s\n", age_of(region->age).text, region->id,
                size_of(region->size).text, region->awaits);
        for (const struct holder_entry *holder = region->holders; holder; holder = holder->next)
            fprintf(out, "%14s%s\n", "", holder->peer->name);
    }
}

static void put_ops(FILE *out, const struct snapshot *snapshot)
{
    if (snapshot->op_count > 0)
        fprintf(out, "\nOldest operations (%zu of %" PRIu64 "):\n", snapshot->op_count, snapshot->unfinished.count);
    for (const struct op_entry *op = snapshot->ops; op < snapshot->ops + snapshot->op_count; op++)
        fprintf(out, "  %8s  %s\n", age_of(op->age).text,
                op_sentence(&op->description, op->peer ? op->peer->name : NULL).text);
}

static void put_tags(FILE *out, const struct snapshot *snapshot)
{
    if (snapshot->tag_count > 0)
        fprintf(out, "\nQueued tags (%" PRIu64 " message%s, %s):\n", snapshot->queued.count,
                plural(snapshot->queued.count), size_of(snapshot->queued.bytes).text);
    for (const struct tag_entry *tag = snapshot->tags; tag < snapshot->tags + snapshot->tag_count; tag++)
        fprintf(out, "  %8s  tag %" PRIu64 " from %s: %" PRIu64 " message%s, %s\n",
                age_of(tag->queued.greatest_age).text, tag->tag, tag->peer->name, tag->queued.count,
                plural(tag->queued.count), size_of(tag->queued.bytes).text);
}

/* ---- What moves. `interval` is the time since the `earlier` counts, or 0 if no rates are wanted ---- */

static void put_paths(FILE *out, const struct path_entry *path, struct path_entry *earlier, int64_t interval)
{
    for (; path; path = path->next) {
        const struct path_entry *before = snapshot_find_path(earlier, path->name);
        for (enum activity activity = 0; activity < ACTIVITIES; activity++) {
            const struct tally now = path->tallies[activity];
            const struct tally then = before ? before->tallies[activity] : (struct tally){0};
            if (tally_is_empty(now))
                continue;
            put_text(out, "    ", path->name, "");
            fprintf(out, "%*s %-10s %12" PRIu64 " ops %10s", 18 - (int)smaller(strlen(path->name), 18), "",
                    activity_names[activity], now.operations, size_of(now.bytes).text);
            if (interval > 0)
                fprintf(out, " %9" PRIu64 "/s %10s/s", per_second(now.operations, then.operations, interval),
                        size_of(per_second(now.bytes, then.bytes, interval)).text);
            fputc('\n', out);
        }
    }
}

static void put_peer(FILE *out, const struct peer_entry *peer, const struct peer_entry *earlier, int64_t interval)
{
    fprintf(out, "  peer %" PRIu64 ", %s: %s%s%s%s", peer->id, peer->name, peer->state,
            peer->process == PROCESS_STOPPED ? " but stopped" : "", *peer->transport ? ", by " : "", peer->transport);
    if (peer->unfinished.count > 0)
        fprintf(out, ", %" PRIu64 " unfinished for up to %s", peer->unfinished.count,
                age_of(peer->unfinished.greatest_age).text);
    if (peer->queued.count > 0)
        fprintf(out, ", %" PRIu64 " queued for up to %s", peer->queued.count, age_of(peer->queued.greatest_age).text);
    if (peer->failures > 0)
        fprintf(out, ", %" PRIu64 " failed", peer->failures);
    fputc('\n', out);
    if (*peer->reason)
        put_text(out, "    ", peer->reason, "\n");
    put_paths(out, peer->paths, earlier ? earlier->paths : NULL, interval);
    for (const struct remote_group *group = peer->remotes; group; group = group->next) {
        fprintf(out, "    %zu remote%s by ", group->count, plural(group->count));
        put_text(out, "", group->path, *group->reason ? ": " : "");
        put_text(out, "", group->reason, "\n");
    }
}

static void put_named_regions(FILE *out, const struct snapshot *snapshot)
{
    if (snapshot->region_count > 0)
        fprintf(out, "\nRegions: %zu\n", snapshot->region_count);
    for (const struct region_entry *region = snapshot->regions; region; region = region->next) {
        if (!*region->name)
            continue;
        put_text(out, "  ", region->name, ": ");
        fprintf(out, "%s, attached %zu time%s\n", size_of(region->size).text, region->attaches,
                plural(region->attaches));
    }
}

/* ---- The whole ---- */

void format_text(FILE *out, const struct snapshot *snapshot, const struct snapshot *earlier)
{
    const mcax_t *mcax = snapshot->mcax;
    const int64_t interval = earlier ? snapshot->taken_at - earlier->taken_at : 0;
    put_text(out, "", program_invocation_short_name, ": ");
    fprintf(out, "pid %d on %s", mcax->pid, identity_printable_host(mcax->host_name).text);
    if (mcax->rank != NO_RANK)
        fprintf(out, ", rank %d", mcax->rank);
    fprintf(out, ", context %u, open for %s, mcax %s\n", report_of(mcax)->context_number,
            age_of(snapshot->taken_at - report_of(mcax)->opened_at).text, PACKAGE_VERSION);

    put_revocations(out, snapshot);
    put_ops(out, snapshot);
    put_tags(out, snapshot);
    if (snapshot->peer_count > 1 || snapshot->loss_count > 0) { /* else it would only repeat the one peer's */
        fprintf(out, "\nTraffic in all (%" PRIu64 " failed):\n", snapshot->failures);
        put_paths(out, snapshot->paths, earlier ? earlier->paths : NULL, interval);
    }
    fprintf(out, "\nPeers: %zu\n", snapshot->peer_count);
    for (const struct peer_entry *peer = snapshot->peers; peer; peer = peer->next)
        put_peer(out, peer, earlier ? snapshot_find_peer(earlier, peer->id) : NULL, interval);
    if (snapshot->loss_count > 0)
        fputs("\nLatest losses:\n", out);
    for (size_t i = 0; i < snapshot->loss_count; i++)
        put_text(out, "  ", snapshot->losses[i], "\n");
    put_named_regions(out, snapshot);
}

/* The columns are those of STATUS_COLUMNS, after the pid. */
void format_summary(FILE *out, const struct snapshot *snapshot, const struct snapshot *earlier)
{
    (void)earlier;
    uint64_t bytes = 0;
    for (const struct path_entry *path = snapshot->paths; path; path = path->next)
        for (enum activity activity = 0; activity < ACTIVITIES; activity++)
            bytes += path->tallies[activity].bytes;
    fprintf(out, "%6zu %10s %10" PRIu64 " %8s %7" PRIu64 " %8zu  ", snapshot->peer_count, size_of(bytes).text,
            snapshot->unfinished.count,
            snapshot->unfinished.count > 0 ? age_of(snapshot->unfinished.greatest_age).text : "-",
            snapshot->queued.count, snapshot->unconfirmed_count);
    put_text(out, "", program_invocation_short_name, "");
    if (snapshot->mcax->rank != NO_RANK)
        fprintf(out, ", rank %d", snapshot->mcax->rank);
    fputc('\n', out);
}
