# awk -v folder=FOLDER -v source=RELEASE -f text.awk -f headers.awk -f function-pages.awk HEADER...
# Writes FOLDER/NAME.3 for each function. Where functions share a page, the files of all but the first hold a `.so`.

END {
    for (p = 1; p <= pages; p++) {
        count = split(page_names[p], names, " ")
        write_page(p, names, count)
        for (n = 2; n <= count; n++) {
            file = folder "/" names[n] ".3"
            put(".so man3/" names[1] ".3")
            close(file)
        }
    }
}

function put(line) {
    print line >file
}

function escape(text) {
    return replace(replace(replace(replace(text, "\\", "\\e"), "-", "\\-"), "'", "\\(aq"), "~", "\\(ti")
}

# Turns a comment's text into roff: the page's arguments in italics, and other names from the code in bold.
function marked_up(text,    done, word) {
    text = escape(text)
    while (match(text, /`[^`]*`|(mcax|MCAX)_[A-Za-z0-9_]+(\(\))?/)) {
        done = done substr(text, 1, RSTART - 1)
        word = substr(text, RSTART, RLENGTH)
        text = substr(text, RSTART + RLENGTH)
        gsub(/`|\(\)$/, "", word)
        done = done (word in is_argument ? "\\fI" : "\\fB") word "\\fR"
        if (word in page_of && text !~ /^\(/)
            done = done (page_of[word] == p ? "()" : "(3)")
    }
    return "\\&" done text
}

function put_paragraphs(text,    paragraph, count, i) {
    count = split(text, paragraph, "\n")
    for (i = 1; i <= count; i++)
        if (trim(paragraph[i]) != "")
            put(".PP\n" marked_up(trim(paragraph[i])))
}

# Continuation lines begin under the first argument, if that leaves room for the longest one.
function put_prototype(text,    head, argument, count, i, indent, line, width, name) {
    head = substr(text, 1, index(text, "("))
    count = split(substr(text, length(head) + 1, length(text) - length(head) - 1), argument, /, /)
    indent = length(head)
    for (i = 1; i <= count; i++)
        if (length(head argument[i]) + 2 > CODE_WIDTH)
            indent = 8
    line = "\\fB" head
    width = length(head)
    for (i = 1; i <= count; i++) {
        if (width + length(argument[i]) + (i > 1) + (i == count) + 1 > CODE_WIDTH) {
            put(line "\\fR")
            line = sprintf("\\fB%" indent "s", "")
            width = indent
        } else if (i > 1) {
            line = line " "
            width++
        }
        width += length(argument[i]) + 1
        if (match(argument[i], /[ *][a-z_0-9]+$/)) {
            name = substr(argument[i], RSTART + 1)
            is_argument[name] = 1
            argument[i] = substr(argument[i], 1, RSTART) "\\fI" name "\\fB"
        }
        line = line argument[i] (i < count ? "," : ");")
    }
    put(line "\\fR")
}

# Shows each type that `code` names, and in turn those that it names. `shown` holds those that need no more showing.
function put_types(code, shown,    name) {
    gsub(/\/\*([^*]|\*[^\/])*\*\//, "", code)
    while (match(code, /mcax[a-z0-9_]*/)) {
        name = substr(code, RSTART, RLENGTH)
        code = substr(code, RSTART + RLENGTH)
        if (!(name in type_code) || name in shown || name ~ /_ops_t$/)
            continue
        shown[name] = 1
        if (!has_types++)
            put(".SS Types")
        put(".PP\n.nf\n" escape(trim(type_code[name])) "\n.fi")
        if (type_comment[name] != "") {
            put(".RS 4")
            put_paragraphs(type_comment[name])
            put(".RE")
        }
        put_types(type_code[name], shown)
    }
}

# Sets `returns` to the sentences that begin with "Returns", and gives the comment without those that end a paragraph.
function split_returns(text,    kept, sentence) {
    returns = ""
    while (match(text, /(^|\n|\. )Returns /)) {
        kept = kept substr(text, 1, RSTART + RLENGTH - 9)
        text = substr(text, RSTART + RLENGTH - 8)
        sentence = match(text, /\.( |\n|$)/) ? substr(text, 1, RSTART) : text
        text = substr(text, length(sentence) + 1)
        returns = returns " " sentence
        if (text ~ /^ / || kept == "")
            kept = kept sentence
    }
    return kept text
}

# Whether the header's rule of this name concerns the page. libmcax(3) has all of those of mcax.h.
function rule_applies(name, header, first) {
    if (header != "mcax.h")
        return first ~ /^mcax_btl_/ && name != "Errors"
    return name == "Completion" && "done" in is_argument || name == "Timeouts" && "timeout_ms" in is_argument ||
           name == "Buffers" && ("data" in is_argument || "base" in is_argument || "batches" in is_argument)
}

function put_notes(p, first,    header, r, has_notes) {
    header = page_header[p]
    if (page_part[p] ~ /[.:;] / && !has_notes++)
        put(".SH NOTES\n.TP\n.B Subject\n" marked_up(page_part[p] "."))
    for (r = 1; r <= rules[header]; r++)
        if (rule_applies(rule_name[header, r], header, first))
            put((has_notes++ ? "" : ".SH NOTES\n") ".TP\n.B " rule_name[header, r] "\n" marked_up(rule_text[header, r]))
}

function mentions(p, name) {
    return (page_comment[p] " ") ~ (name "[^a-z0-9_]")
}

# Lists the functions that the comment names, those whose comments name this page's, and its neighbours in the header.
function put_see_also(p, first,    q, name, count, i, is_near) {
    put(".SH \"SEE ALSO\"")
    for (q = 1; q <= pages; q++) {
        is_near = page_header[q] == page_header[p] && page_part[q] == page_part[p] && (q - p) * (q - p) <= 9
        count = q == p ? 0 : split(page_names[q], name, " ")
        for (i = 1; i <= count; i++)
            if (is_near || index(page_comment[p], name[i]) && mentions(p, name[i]) || mentions(q, first))
                put(".BR " name[i] " (3),")
    }
    put(".BR libmcax (3)")
}

function write_page(p, names, count,    i, code, shown, first) {
    first = names[1]
    file = folder "/" first ".3"
    split("", is_argument)
    put(".\\\" Made from the comments of " page_header[p] ".")
    put(".TH " first " 3 \"\" \"" source "\" \"mcax\"\n.nr HY 0\n.nh\n.ad l")
    put(".SH NAME\n" replace(page_names[p], " ", ", ") " \\- " summary(p))

    put(".SH SYNOPSIS\n.nf\n.B #include <" page_header[p] ">\n.PP")
    for (i = 1; i <= count; i++) {
        put_prototype(prototype[names[i]])
        code = code " " replace(prototype[names[i]], "mcax_status_t " names[i], "")
    }
    put(".fi\n.PP\nLink with \\fB\\-lmcax\\fR, or use \\fBpkg\\-config \\-\\-cflags \\-\\-libs mcax\\fR.")

    put(".SH DESCRIPTION")
    put_paragraphs(split_returns(page_comment[p]))
    has_types = 0
    put_types(code, shown)

    if (prototype[first] !~ /^(static inline )?void [a-z]/) {
        put(".SH \"RETURN VALUE\"")
        if (prototype[first] ~ /^mcax_status_t / && first !~ /^mcax_fail/)
            put_paragraphs("MCAX_OK, or a negative status, whose cause mcax_last_error gives. " \
                           "The page of mcax_status_name lists the statuses.")
        put_paragraphs(returns)
    }
    put_notes(p, first)
    put_see_also(p, first)
    close(file)
}
