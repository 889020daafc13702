/* What the formats share: running one, names, numbers, and quoting. */
#include "core/report/format.h"

#include <inttypes.h>
#include <stdlib.h>

#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

const char *const activity_names[ACTIVITIES] = {[ACTIVITY_GET] = "get",
                                                [ACTIVITY_PUT] = "put",
                                                [ACTIVITY_ATOMIC] = "atomic",
                                                [ACTIVITY_SEND] = "send",
                                                [ACTIVITY_RECEIVE] = "receive",
                                                [ACTIVITY_SERVED_GET] = "served_get",
                                                [ACTIVITY_SERVED_PUT] = "served_put"};

format_fn *format_by_name(const char *name)
{
    return strcmp(name, "json") == 0         ? format_json
           : strcmp(name, "prometheus") == 0 ? format_prometheus
           : strcmp(name, "text") == 0       ? format_text
                                             : NULL;
}

mcax_status_t format_report(mcax_t *mcax, format_fn *format, const struct snapshot *earlier, char **text)
{
    size_t size;
    *text = NULL;
    struct snapshot *snapshot = snapshot_take(mcax);
    if (snapshot && (format == format_json || format == format_text)) /* the others do not show it */
        snapshot_find_stopped_peers(snapshot);
    FILE *out = snapshot ? open_memstream(text, &size) : NULL;
    if (out)
        format(out, snapshot, earlier);
    snapshot_free(snapshot);
    const bool is_whole = out && !ferror(out);
    if (out && fclose(out) == 0 && is_whole && *text)
        return MCAX_OK;
    free(*text);
    *text = NULL;
    return mcax_fail(MCAX_NO_RESOURCE, NO_REPORT_ERROR);
}

struct seconds_text seconds_text(int64_t nanoseconds)
{
    struct seconds_text seconds;
    (void)snprintf(seconds.text, sizeof seconds.text, "%" PRId64 ".%03" PRId64, nanoseconds / SECOND,
                   nanoseconds % SECOND / MILLISECOND);
    return seconds;
}

struct op_sentence op_sentence(const struct op_description *op, const char *peer)
{
    char size[40] = "", tag[32] = "";
    if (op->bytes > 0)
        (void)snprintf(size, sizeof size, " of %" PRIu64 " byte%s", op->bytes, op->bytes == 1 ? "" : "s");
    if (op->has_tag)
        (void)snprintf(tag, sizeof tag, ", tag %" PRIu64, op->tag);
    struct op_sentence sentence;
    (void)snprintf(sentence.text, sizeof sentence.text, "%s%s%s%s%s%s%s", op->name, size, tag, peer ? ", with " : "",
                   peer ? peer : "", op->awaits ? ", awaits " : "", op->awaits ? op->awaits : "");
    return sentence;
}

/* Decodes one character of UTF-8, and returns its length. That is 0 if the bytes are not the shortest form of one. */
static size_t decode_utf8(const unsigned char *bytes, uint32_t *character)
{
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    const size_t length = bytes[0] < 0x80 ? 1 : bytes[0] < 0xc0 ? 0 : bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    *character = length > 1 ? bytes[0] & (0xffU >> length) : bytes[0];
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *character = *character << 6 | (bytes[i] & 0x3fU);
    }
    const bool is_surrogate = *character >= 0xd800 && *character <= 0xdfff;
    return *character >= lowest[length] && *character <= 0x10ffff && !is_surrogate ? length : 0;
}

/* The last two are Unicode's line and paragraph separators, at which some readers split lines. */
static bool is_control(uint32_t character)
{
    return character < ' ' || (character >= 0x7f && character < 0xa0) || character == 0x2028 || character == 0x2029;
}

void write_quoted(FILE *out, enum quoting quoting, const char *text)
{
    const bool has_quotes = quoting != QUOTE_FOR_TERMINAL;
    fputs(has_quotes ? "\"" : "", out);
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        uint32_t character;
        const size_t length = decode_utf8(at, &character);
        if (has_quotes && (*at == '"' || *at == '\\'))
            fprintf(out, "\\%c", *at);
        else if (length > 0 && !is_control(character))
            fwrite(at, 1, length, out);
        else if (!has_quotes)
            for (size_t i = 0; i < larger(length, 1); i++)
                fprintf(out, "\\x%02x", at[i]);
        else if (length > 0 && quoting == QUOTE_FOR_JSON)
            fprintf(out, "\\u%04" PRIx32, character);
        else
            fputs(*at == '\n' ? "\\n" : REPLACEMENT_CHARACTER, out);
        at += larger(length, 1);
    }
    fputs(has_quotes ? "\"" : "", out);
}
