/*
 * Parses parameter files. A line holds "name = value", optionally after "export", or any number of "--mca name value"
 * options as on a command line. A value may be quoted, and '#' begins a comment.
 */
#include "mca/param_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct parser {
    const char *path;
    unsigned line_number;
    struct slice line;
    param_file_setting_fn *receive;
    void *arg;
};

static mcax_status_t fail_on_line(const struct parser *parser, const char *problem)
{
    enum { MAX_SHOWN = 120 };
    size_t length = slice_length(parser->line);
    return mcax_fail(MCAX_INVALID, "%s:%u: %s: %.*s%s", parser->path, parser->line_number, problem,
                     (int)MIN(length, MAX_SHOWN), parser->line.start, length > MAX_SHOWN ? "..." : "");
}

/* Consumes `word` and the spaces after it, but only if there is at least one. */
static bool take_keyword(struct slice *text, const char *word)
{
    struct slice rest = *text;
    if (!slice_take(&rest, word) || !slice_take_spaces(&rest))
        return false;
    *text = rest;
    return true;
}

static bool take_mca_option(struct slice *text)
{
    return take_keyword(text, "--mca") || take_keyword(text, "-mca");
}

static bool is_at_line_end(struct slice text)
{
    return slice_is_empty(text) || *text.start == '#';
}

/* No parameter has '-' or '.' in its name. They are accepted here so that spelling.c can suggest the right name. */
static struct slice take_name(struct slice *text)
{
    const char *start = text->start;
    for (; !slice_is_empty(*text); text->start++) {
        char letter = text_lower(*text->start);
        bool is_separator = text->start > start && (letter == '-' || letter == '.');
        if (!(letter >= 'a' && letter <= 'z') && !(letter >= '0' && letter <= '9') && letter != '_' && !is_separator)
            break;
    }
    return (struct slice){start, text->start};
}

/* An unquoted value ends at a comment, at the end of the line or, in an --mca option, at the next option. */
static struct slice take_bare_value(struct slice *text, bool is_option)
{
    struct slice value = {text->start, text->start};
    bool follows_space = true;
    while (!slice_is_empty(*text)) {
        struct slice ahead = *text;
        if (follows_space && (is_at_line_end(ahead) || (is_option && take_mca_option(&ahead))))
            break;
        value.end = ++text->start;
        follows_space = slice_take_spaces(text);
    }
    return value;
}

/* Returns the closing quote to look for, or NULL. Curved quotes count, since text pasted from web pages has them. */
static const char *take_opening_quote(struct slice *text)
{
    static const char *const pairs[][2] = {{"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};
    for (size_t i = 0; i < sizeof(pairs) / sizeof(pairs[0]); i++)
        if (slice_take(text, pairs[i][0]))
            return pairs[i][1];
    return NULL;
}

static mcax_status_t take_value(const struct parser *parser, struct slice *text, bool is_option, struct slice *value)
{
    const char *closing_quote = take_opening_quote(text);
    if (!closing_quote) {
        *value = take_bare_value(text, is_option);
        return MCAX_OK;
    }

    *value =
        (struct slice){text->start, memmem(text->start, slice_length(*text), closing_quote, strlen(closing_quote))};
    if (!value->end)
        return fail_on_line(parser, "a quote is not closed");
    text->start = value->end + strlen(closing_quote);
    slice_take_spaces(text);

    struct slice ahead = *text;
    if (!is_at_line_end(ahead) && !(is_option && take_mca_option(&ahead)))
        return fail_on_line(parser, "only a # comment may follow a quoted value");
    return MCAX_OK;
}

static mcax_status_t take_setting(const struct parser *parser, struct slice *text)
{
    bool is_option = take_mca_option(text);
    if (!is_option)
        take_keyword(text, "export");

    struct slice name = take_name(text), value;
    bool has_space = slice_take_spaces(text);
    bool has_equals = slice_take(text, "=");
    slice_take_spaces(text);
    if (slice_is_empty(name) || !(has_equals || (is_option && has_space && !is_at_line_end(*text))))
        return fail_on_line(parser, "expected \"name = value\", \"--mca name value\" or a # comment");

    mcax_status_t status = take_value(parser, text, is_option, &value);
    return status == MCAX_OK ? parser->receive(parser->arg, name, value, parser->line_number) : status;
}

static mcax_status_t parse_line(struct parser *parser, struct slice text)
{
    if (slice_length(text) > PARAM_FILE_MAX_LINE)
        return mcax_fail(MCAX_NO_RESOURCE, "%s:%u: the line is longer than the limit of %d bytes", parser->path,
                         parser->line_number, PARAM_FILE_MAX_LINE);
    if (memchr(text.start, '\0', slice_length(text)))
        return mcax_fail(MCAX_INVALID, "%s:%u: a NUL byte, as in a binary or UTF-16 file; save it as UTF-8 text",
                         parser->path, parser->line_number);

    /* A byte order mark can begin any line, since files get concatenated. */
    slice_take(&text, BYTE_ORDER_MARK);
    parser->line = text = slice_trim(text);

    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && !is_at_line_end(text))
        status = take_setting(parser, &text);
    return status;
}

mcax_status_t param_file_parse(const char *path, const char *data, size_t size, param_file_setting_fn *receive,
                               void *arg)
{
    if (size > PARAM_FILE_MAX_SIZE)
        return mcax_fail(MCAX_NO_RESOURCE, "the parameter file %s is larger than the limit of %d bytes", path,
                         PARAM_FILE_MAX_SIZE);

    struct parser parser = {.path = path, .receive = receive, .arg = arg};
    struct slice rest = {data, data + size};
    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && !slice_is_empty(rest)) {
        const char *start = rest.start;
        while (!slice_is_empty(rest) && *rest.start != '\n' && *rest.start != '\r')
            rest.start++;
        parser.line_number++;
        status = parse_line(&parser, (struct slice){start, rest.start});
        slice_take(&rest, "\r");
        slice_take(&rest, "\n");
    }
    return status;
}

/* An unreadable file is a bad setting (MCAX_INVALID), unless the process is out of memory or descriptors. */
static mcax_status_t fail_to_read(const char *path)
{
    mcax_status_t status = mcax_fail_errno("cannot read the parameter file %s", path);
    return status == MCAX_SYSTEM ? MCAX_INVALID : status;
}

mcax_status_t param_file_read(const char *path, param_file_setting_fn *receive, void *arg)
{
    int fd = TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY));
    if (fd < 0)
        return fail_to_read(path);

    /* Reading one byte past the limit is enough to detect a file that is too large, even an endless one. */
    const size_t capacity = PARAM_FILE_MAX_SIZE + 1;
    char *data = malloc(capacity);
    size_t size = 0;
    ssize_t got = data ? 1 : -1;
    while (got > 0 && size < capacity) {
        got = TEMP_FAILURE_RETRY(read(fd, data + size, capacity - size));
        size += (size_t)MAX(got, 0);
    }

    mcax_status_t status = got < 0 ? fail_to_read(path) : param_file_parse(path, data, size, receive, arg);
    free(data);
    close(fd);
    return status;
}
