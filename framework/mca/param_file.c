/*
 * Parses parameter files. A line holds "name = value", optionally after "export", or any number of "--mca name value",
 * "-x NAME=value" and "-x NAME" options, as in a tune file of Open MPI's. A value may be quoted, and '#' begins a
 * comment.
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
    const struct param_file_reader *reader; /* NULL to check the syntax only */
};

/* What a value stands in, which decides where it ends if it has no quotes. */
enum form { ASSIGNMENT, MCA_OPTION, X_OPTION };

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

static bool take_x_option(struct slice *text)
{
    return take_keyword(text, "-x") || take_keyword(text, "--x");
}

static bool is_at_option(struct slice text)
{
    return take_mca_option(&text) || take_x_option(&text);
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

/*
 * An unquoted value ends at a comment, at the end of the line or, in an option, at the next option. The value of an
 * --mca option runs on past any -x; see split_off_options.
 */
static struct slice take_bare_value(struct slice *text, enum form form)
{
    struct slice value = {text->start, text->start};
    bool follows_space = true;
    while (!slice_is_empty(*text)) {
        struct slice ahead = *text;
        if (follows_space && (is_at_line_end(ahead) || (form == X_OPTION && is_at_option(ahead)) ||
                              (form == MCA_OPTION && take_mca_option(&ahead))))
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

static mcax_status_t take_value(const struct parser *parser, struct slice *text, enum form form, struct slice *value)
{
    const char *closing_quote = take_opening_quote(text);
    if (!closing_quote) {
        *value = take_bare_value(text, form);
        return MCAX_OK;
    }

    *value =
        (struct slice){text->start, memmem(text->start, slice_length(*text), closing_quote, strlen(closing_quote))};
    if (!value->end)
        return fail_on_line(parser, "a quote is not closed");
    text->start = value->end + strlen(closing_quote);
    slice_take_spaces(text);

    if (!is_at_line_end(*text) && (form == ASSIGNMENT || !is_at_option(*text)))
        return fail_on_line(parser, "only a # comment may follow a quoted value");
    return MCAX_OK;
}

static mcax_status_t deliver(const struct parser *parser, struct param_file_entry entry)
{
    entry.line = parser->line_number;
    return parser->reader ? parser->reader->receive(parser->reader->arg, &entry) : MCAX_OK;
}

static mcax_status_t take_variable(const struct parser *parser, struct slice *text, bool follows_bare_value)
{
    struct param_file_entry entry = {.is_variable = true, .follows_bare_value = follows_bare_value};
    entry.name = take_x_option(text) ? take_name(text) : (struct slice){0};
    const bool has_space = slice_take_spaces(text), has_equals = slice_take(text, "=");
    slice_take_spaces(text);
    if (slice_is_empty(entry.name) ||
        !(has_equals || slice_is_empty(*text) || (has_space && (is_at_line_end(*text) || is_at_option(*text)))))
        return fail_on_line(parser, "expected \"-x NAME=value\" or \"-x NAME\"");

    mcax_status_t status = has_equals ? take_value(parser, text, X_OPTION, &entry.value) : MCAX_OK;
    return status == MCAX_OK ? deliver(parser, entry) : status;
}

static mcax_status_t parse_variables(const struct parser *parser, struct slice text)
{
    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && !slice_is_empty(text))
        status = take_variable(parser, &text, true);
    return status;
}

/* Cuts the unquoted value of an --mca option at its first -x, but only if nothing but well-formed -x options follow. */
static void split_off_options(const struct parser *parser, struct param_file_entry *entry)
{
    struct slice options = entry->value;
    const struct slice value = take_bare_value(&options, X_OPTION);
    struct parser checker = *parser;
    checker.reader = NULL;
    if (!slice_is_empty(options) && parse_variables(&checker, options) == MCAX_OK) {
        entry->value = value;
        entry->options = options;
    }
}

static mcax_status_t take_setting(const struct parser *parser, struct slice *text)
{
    if (take_x_option(&(struct slice){text->start, text->end}))
        return take_variable(parser, text, false);
    bool is_option = take_mca_option(text);
    if (!is_option)
        take_keyword(text, "export");

    struct slice name = take_name(text);
    bool has_space = slice_take_spaces(text);
    bool has_equals = slice_take(text, "=");
    slice_take_spaces(text);
    if (slice_is_empty(name) || !(has_equals || (is_option && has_space && !is_at_line_end(*text))))
        return fail_on_line(parser,
                            "expected \"name = value\", \"--mca name value\", \"-x NAME=value\" or a # comment");

    const char *start = text->start;
    struct param_file_entry entry = {.name = name};
    mcax_status_t status = take_value(parser, text, is_option ? MCA_OPTION : ASSIGNMENT, &entry.value);
    if (status == MCAX_OK && is_option && entry.value.start == start)
        split_off_options(parser, &entry);
    if (status == MCAX_OK)
        status = deliver(parser, entry);
    return status == MCAX_OK ? parse_variables(parser, entry.options) : status;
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

mcax_status_t param_file_parse(const char *path, const char *data, size_t size, const struct param_file_reader *reader)
{
    if (size > PARAM_FILE_MAX_SIZE)
        return mcax_fail(MCAX_NO_RESOURCE, "the parameter file %s is larger than the limit of %d bytes", path,
                         PARAM_FILE_MAX_SIZE);

    struct parser parser = {.path = path, .reader = reader};
    struct slice rest = {data, data + size};
    mcax_status_t status = MCAX_OK;
    while (status == MCAX_OK && !slice_is_empty(rest)) {
        const char *start = rest.start;
        while (!slice_is_empty(rest) && *rest.start != '\n' && *rest.start != '\r')
            rest.start++;
        parser.line_number++;
        const struct slice line = {start, rest.start};
        status = parse_line(&parser, line);
        /* After a NUL byte, the other lines are no text either. */
        if (status == MCAX_INVALID && reader->on_bad_line && !memchr(start, '\0', slice_length(line)))
            status = reader->on_bad_line(reader->arg);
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

mcax_status_t param_file_read(const char *path, const struct param_file_reader *reader)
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

    mcax_status_t status = got < 0 ? fail_to_read(path) : param_file_parse(path, data, size, reader);
    free(data);
    close(fd);
    return status;
}
