/* Steps that the cases of the `log` program share. Most of them are BARE, and collect the log through its callback. */
#ifndef LINES_H
#define LINES_H

#include "../cluster/cluster.h"

/* Opens the side's context with the case's settings and `setting`, which may be NULL, and collects its log. */
void open_collecting(struct side *side, const char *setting);
/* Returns the lines since the previous call, each after its level, as in "0 LINE\n". It lasts until the next call. */
const char *take_lines(void);
/* Takes the lines, which must be one warning that has both parts. */
void expect_one_warning(const char *part, const char *other_part);

/* Like sprintf, into one of a few buffers that are reused in turn. */
const char *text_of(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *own_host_name(void);
/* Gives this process a host name of its own. It must have no other thread. */
void rename_host(const char *name);

#define EXPECT_PART(part, text) expect_part(PLACE_AT(__LINE__), part, text)
void expect_part(const char *place, const char *part, const char *text);

#endif
