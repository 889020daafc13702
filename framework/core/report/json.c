/* A snapshot as one line of JSON. */
#include "core/report/format.h"

#include "core/report/report.h"

#include <errno.h>
#include <inttypes.h>

/* ---- Syntax. A value's `key` is NULL in an array ---- */

struct json {
    FILE *out;
    bool needs_comma;
};

static void begin_value(struct json *json, const char *key)
{
    fputs(json->needs_comma ? "," : "", json->out);
    json->needs_comma = true;
    if (!key)
        return;
    write_quoted(json->out, QUOTE_FOR_JSON, key);
    fputc(':', json->out);
}

static void open_value(struct json *json, const char *key, char bracket)
{
    begin_value(json, key);
    fputc(bracket, json->out);
    json->needs_comma = false;
}

static void close_value(struct json *json, char bracket)
{
    fputc(bracket, json->out);
    json->needs_comma = true;
}

static void put_literal(struct json *json, const char *key, const char *literal)
{
    begin_value(json, key);
    fputs(literal, json->out);
}

/* No text, or an empty one, is null. */
static void put_text(struct json *json, const char *key, const char *text)
{
    begin_value(json, key);
    if (text && *text)
        write_quoted(json->out, QUOTE_FOR_JSON, text);
    else
        fputs("null", json->out);
}

static void put_number(struct json *json, const char *key, uint64_t number)
{
    begin_value(json, key);
    fprintf(json->out, "%" PRIu64, number);
}

static void put_number_if(struct json *json, const char *key, bool is_known, uint64_t number)
{
    if (is_known)
        put_number(json, key, number);
    else
        put_literal(json, key, "null");
}

static void put_seconds(struct json *json, const char *key, int64_t nanoseconds)
{
    put_literal(json, key, seconds_text(nanoseconds).text);
}

/* ---- Parts ---- */

static void put_backlog_fields(struct json *json, const struct backlog *backlog)
{
    put_number(json, "count", backlog->count);
    put_number(json, "bytes", backlog->bytes);
    put_seconds(json, "oldest_seconds", backlog->greatest_age);
}

static void put_backlog(struct json *json, const char *key, const struct backlog *backlog)
{
    open_value(json, key, '{');
    put_backlog_fields(json, backlog);
    close_value(json, '}');
}

static void put_paths(struct json *json, const struct path_entry *path)
{
    open_value(json, "paths", '{');
    for (; path; path = path->next) {
        open_value(json, path->name, '{');
        for (enum activity activity = 0; activity < ACTIVITIES; activity++) {
            if (tally_is_empty(path->tallies[activity]))
                continue;
            open_value(json, activity_names[activity], '{');
            put_number(json, "operations", path->tallies[activity].operations);
            put_number(json, "bytes", path->tallies[activity].bytes);
            close_value(json, '}');
        }
        close_value(json, '}');
    }
    close_value(json, '}');
}

static void put_peer_identity(struct json *json, const struct peer_entry *peer)
{
    put_number(json, "id", peer->id);
    put_text(json, "host", peer->host);
    put_number_if(json, "pid", peer->pid > 0, (uint64_t)peer->pid);
}

/* `peer` may be NULL. */
static void put_peer_reference(struct json *json, const char *key, const struct peer_entry *peer)
{
    if (!peer) {
        put_literal(json, key, "null");
        return;
    }
    open_value(json, key, '{');
    put_peer_identity(json, peer);
    close_value(json, '}');
}

static void put_peer(struct json *json, const struct peer_entry *peer)
{
    open_value(json, NULL, '{');
    put_peer_identity(json, peer);
    put_number_if(json, "rank", peer->rank >= 0, (uint64_t)peer->rank);
    put_text(json, "ip_address", peer->ip_address);
    put_text(json, "transport", peer->transport);
    put_text(json, "state", peer->state);
    put_literal(json, "stopped",
                peer->process == PROCESS_UNKNOWN   ? "null"
                : peer->process == PROCESS_STOPPED ? "true"
                                                   : "false");
    put_text(json, "lost_because", peer->reason);
    put_paths(json, peer->paths);
    put_number(json, "failures", peer->failures);
    put_backlog(json, "unfinished", &peer->unfinished);
    put_backlog(json, "queued", &peer->queued);
    open_value(json, "remotes", '[');
    for (const struct remote_group *group = peer->remotes; group; group = group->next) {
        open_value(json, NULL, '{');
        put_text(json, "path", group->path);
        put_text(json, "reason", group->reason);
        put_number(json, "count", group->count);
        close_value(json, '}');
    }
    close_value(json, ']');
    close_value(json, '}');
}

static void put_op(struct json *json, const struct op_entry *op)
{
    open_value(json, NULL, '{');
    put_text(json, "kind", op->description.name);
    put_peer_reference(json, "peer", op->peer);
    put_number(json, "bytes", op->description.bytes);
    put_number_if(json, "tag", op->description.has_tag, op->description.tag);
    put_text(json, "awaits", op->description.awaits);
    put_seconds(json, "seconds", op->age);
    close_value(json, '}');
}

static void put_tag(struct json *json, const struct tag_entry *tag)
{
    open_value(json, NULL, '{');
    put_peer_reference(json, "peer", tag->peer);
    put_number(json, "tag", tag->tag);
    put_backlog_fields(json, &tag->queued);
    close_value(json, '}');
}

static void put_region(struct json *json, const struct region_entry *region)
{
    open_value(json, NULL, '{');
    put_number(json, "id", region->id);
    put_text(json, "name", region->name);
    put_number(json, "bytes", region->size);
    put_literal(json, "readable", region->access & MCAX_READ ? "true" : "false");
    put_literal(json, "writable", region->access & MCAX_WRITE ? "true" : "false");
    put_literal(json, "gpu", region->has_gpu ? "true" : "false");
    put_text(json, "state", region->awaits ? "revoking" : region->is_revoked ? "revoked" : "registered");
    put_text(json, "awaits", region->awaits);
    put_literal(json, "revoking_seconds", region->awaits ? seconds_text(region->age).text : "null");
    put_number(json, "attaches", region->attaches);
    open_value(json, "holders", '[');
    for (const struct holder_entry *holder = region->holders; holder; holder = holder->next)
        put_peer_reference(json, NULL, holder->peer);
    close_value(json, ']');
    close_value(json, '}');
}

static void put_context(struct json *json, const struct snapshot *snapshot)
{
    const mcax_t *mcax = snapshot->mcax;
    put_text(json, "version", PACKAGE_VERSION);
    put_text(json, "program", program_invocation_short_name);
    put_text(json, "host", mcax->host_name);
    put_number(json, "pid", (uint64_t)mcax->pid);
    put_number_if(json, "rank", mcax->rank >= 0, (uint64_t)mcax->rank);
    put_number(json, "context", report_of(mcax)->context_number);
    put_seconds(json, "open_seconds", snapshot->taken_at - report_of(mcax)->opened_at);
    put_paths(json, snapshot->paths);
    put_number(json, "failures", snapshot->failures);
    put_backlog(json, "unfinished", &snapshot->unfinished);
    put_backlog(json, "queued", &snapshot->queued);
}

static void put_lists(struct json *json, const struct snapshot *snapshot)
{
    open_value(json, "peers", '[');
    for (const struct peer_entry *peer = snapshot->peers; peer; peer = peer->next)
        put_peer(json, peer);
    close_value(json, ']');
    open_value(json, "recent_losses", '[');
    for (size_t i = 0; i < snapshot->loss_count; i++)
        put_text(json, NULL, snapshot->losses[i]);
    close_value(json, ']');
    open_value(json, "operations", '[');
    for (size_t i = 0; i < snapshot->op_count; i++)
        put_op(json, &snapshot->ops[i]);
    close_value(json, ']');
    open_value(json, "queued_tags", '[');
    for (size_t i = 0; i < snapshot->tag_count; i++)
        put_tag(json, &snapshot->tags[i]);
    close_value(json, ']');
    open_value(json, "regions", '[');
    for (const struct region_entry *region = snapshot->regions; region; region = region->next)
        put_region(json, region);
    close_value(json, ']');
}

void format_json(FILE *out, const struct snapshot *snapshot, const struct snapshot *earlier)
{
    (void)earlier;
    struct json json = {.out = out};
    open_value(&json, NULL, '{');
    put_context(&json, snapshot);
    put_lists(&json, snapshot);
    open_value(&json, "counters", '{');
    for (const struct counter_entry *counter = snapshot->counters; counter; counter = counter->next)
        put_number(&json, counter->name, counter->value);
    close_value(&json, '}');
    open_value(&json, "collection", '{');
    put_number(&json, "slices", snapshot->slices);
    put_number(&json, "longest_slice_microseconds", (uint64_t)(snapshot->longest_slice / MICROSECOND));
    close_value(&json, '}');
    close_value(&json, '}');
    fputc('\n', out);
}
