# Reads the public headers, for function-pages.awk and function-index.awk. It relies on the layout of clang-format.
#
# A comment belongs to the declaration below it. A function that directly follows another, with no comment between,
# shares that one's comment and page. The comment's first clause is the page's summary. The results are:
#   pages; for p in 1..pages      page_names (separated by spaces), page_comment, page_header, page_part
#   for each function's name      prototype, page_of
#   for each type's name          type_code, type_comment
#   rules[header]; for [header, r]  rule_name, rule_text: the labelled rules in the header's first comment
# In a comment, newlines separate paragraphs. A part is the title in the latest "/* ---- Title ---- */".

FNR == 1 {
    header = FILENAME
    sub(/.*include\//, "", header)
    part = comment = ""
    in_preamble = 1
    in_rules = 0
}

in_preamble { read_preamble(); next }
in_body { in_body = $0 != "}"; next }
in_comment || /^ *\/\*$/ { read_comment(); next }
in_type { read_type(); next }
declaration != "" { read_function(); next }

/^\/\* ---- .* ---- \*\/$/ { part = substr($0, 9, length($0) - 16); shares = 0; next }
/^\/\* .* \*\/$/ { comment = substr($0, 4, length($0) - 6); shares = 0; next }
/^typedef / { in_type = 1; type_text = ""; type_heading = comment; read_type(); next }
/^[a-z][a-z0-9_ ]*[ *]mcax_[a-z0-9_]+\(/ { read_function(); next }
{ comment = ""; shares = 0 }

# Only the first list of labelled paragraphs holds rules.
function read_preamble() {
    if ($0 == " */") {
        in_preamble = 0
    } else if (match($0, /^ \*   [A-Z][a-z-]+  +/) && (in_rules || !rules[header])) {
        in_rules = 1
        rule_name[header, ++rules[header]] = $2
        rule_text[header, rules[header]] = substr($0, RLENGTH + 1)
    } else if (in_rules && /^ \*     /) {
        rule_text[header, rules[header]] = rule_text[header, rules[header]] " " trim(substr($0, 3))
    } else {
        in_rules = 0
    }
}

function read_comment(    text) {
    text = trim($0)
    in_comment = text != "*/"
    shares = 0
    if (text == "/*")
        comment = ""
    else if (text == "*")
        comment = comment "\n"
    else if (in_comment)
        comment = comment (comment ~ /[^\n]$/ ? " " : "") trim(substr(text, 2))
    else if (in_type)
        type_text = type_text c_comment(comment, "    ")
}

function read_type(    name) {
    type_text = type_text fold_c($0)
    if (type_text ~ /^[^\n]*[{]\n/ ? $0 !~ /^[}]/ : $0 !~ /;/)
        return
    if (!match($0, /mcax[a-z0-9_]*_t;/))
        match(type_text, /mcax[a-z0-9_]*\(/)
    name = substr($0 ~ /_t;/ ? $0 : type_text, RSTART, RLENGTH - 1)
    type_code[name] = type_text
    type_comment[name] = type_heading
    in_type = shares = 0
    comment = ""
}

function read_function(    name) {
    if ($0 == "{")
        in_body = 1
    else
        declaration = trim(declaration " " trim($0))
    if (!in_body && $0 !~ /;$/)
        return

    sub(/ MCAX_PRINTF\(.*|;$/, "", declaration)
    match(declaration, /mcax_[a-z0-9_]+\(/)
    name = substr(declaration, RSTART, RLENGTH - 1)
    if (!shares) {
        page_comment[++pages] = comment
        page_header[pages] = header
        page_part[pages] = part
    }
    page_names[pages] = trim(page_names[pages] " " name)
    page_of[name] = pages
    prototype[name] = declaration
    declaration = comment = ""
    shares = !in_body
}

# The first clause of a page's comment, with a small first letter.
function summary(p,    text) {
    text = page_comment[p]
    sub(/[.:;]( |\n|$).*/, "", text)
    if (length(text) > 78 && match(substr(text, 25), /, /))
        text = substr(text, 1, RSTART + 23)
    gsub(/`/, "", text)
    return text ~ /^[A-Z][a-z ]/ ? tolower(substr(text, 1, 1)) substr(text, 2) : text
}
