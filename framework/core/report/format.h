/* The formats in which a snapshot is written, and what they share. docs/monitoring.md describes them. */
#ifndef CORE_REPORT_FORMAT_H
#define CORE_REPORT_FORMAT_H

#include "core/report/snapshot.h"

#include <stdio.h>

/* `earlier` is NULL, or a snapshot of the same context from which rates can be worked out. */
typedef void format_fn(FILE *out, const struct snapshot *snapshot, const struct snapshot *earlier);

format_fn format_json, format_prometheus, format_text;
/* One line, for the list of `mcax status`. */
format_fn format_summary;
/* One of the first three, or NULL. */
format_fn *format_by_name(const char *name);

/* Takes a snapshot and writes it into *text, which is from malloc. Call without the lock. */
mcax_status_t format_report(mcax_t *mcax, format_fn *format, const struct snapshot *earlier, char **text);

/* Such as "put" or "served_get". */
extern const char *const activity_names[ACTIVITIES];

/* Such as "1.250". Unlike "%f", it does not depend on the application's locale. */
struct seconds_text {
    char text[32];
};
struct seconds_text seconds_text(int64_t nanoseconds);

/* Such as "send of 8 bytes, tag 5, with pid 42 on node7, awaits the peer to receive it". `peer` may be NULL. */
struct op_sentence {
    char text[sizeof(struct peer_name) + 192];
};
struct op_sentence op_sentence(const struct op_description *op, const char *peer);

/*
 * Writes text of any origin so that it stays text, as valid UTF-8 with no control character. A string for JSON or for
 * Prometheus gets its quotes, and U+FFFD for what the format cannot carry. A terminal gets \xNN for that.
 */
enum quoting { QUOTE_FOR_JSON, QUOTE_FOR_PROMETHEUS, QUOTE_FOR_TERMINAL };
void write_quoted(FILE *out, enum quoting quoting, const char *text);

#endif
