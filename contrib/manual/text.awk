# Text functions that the other programs in this folder share. All of them are POSIX awk.

BEGIN { CODE_WIDTH = 71 } # what an 80-column man page leaves for a line that is not filled

function trim(text) {
    sub(/^[ \n]+/, "", text)
    sub(/[ \n]+$/, "", text)
    return text
}

# Fills `text` into lines of CODE_WIDTH, each with its newline. `first` begins the first line, and `rest` the others.
function fill(text, first, rest,    word, count, i, line, lines) {
    count = split(text, word, " ")
    line = first word[1]
    for (i = 2; i <= count; i++) {
        if (length(line " " word[i]) <= CODE_WIDTH) {
            line = line " " word[i]
        } else {
            lines = lines line "\n"
            line = rest word[i]
        }
    }
    return lines line "\n"
}

function c_comment(text, indent) {
    gsub(/`/, "", text)
    text = fill(text "\001*/", indent "/* ", indent " * ")
    sub(/\001/, " ", text)
    return text
}

# Fits a line of C into CODE_WIDTH, as one or more lines with their newlines. A comment at its end moves above it.
function fold_c(line,    indent, comment) {
    if (length(line) <= CODE_WIDTH)
        return line "\n"
    match(line, /^ */)
    indent = substr(line, 1, RLENGTH)
    if (match(line, /\/\* .* \*\/$/)) {
        comment = substr(line, RSTART + 3, RLENGTH - 6)
        line = substr(line, 1, RSTART - 1)
        comment = c_comment(comment, indent)
    }
    if (trim(line) == "")
        return comment
    # A string must stay on one line, so its spaces are hidden from fill.
    line = fill(hide_quoted_spaces(line), indent, indent "        ")
    gsub(/\001/, " ", line)
    return comment line
}

# The same for a line of a shell script. A comment at its end moves above it, and backslashes continue it.
function fold_shell(line,    comment) {
    if (length(line) <= CODE_WIDTH)
        return line "\n"
    if (match(line, /(^| )# /)) {
        comment = substr(line, RSTART + RLENGTH)
        line = substr(line, 1, RSTART - 1)
        comment = fill(comment, "# ", "# ")
    }
    if (trim(line) == "")
        return comment
    CODE_WIDTH -= 2
    line = trim(fill(hide_quoted_spaces(line), "", "    "))
    CODE_WIDTH += 2
    gsub(/\001/, " ", line)
    return comment replace(line, "\n", " \\\n") "\n"
}

function hide_quoted_spaces(line,    done, quoted) {
    while (match(line, /"[^"]*"|'[^']*'/)) {
        done = done substr(line, 1, RSTART - 1)
        quoted = substr(line, RSTART, RLENGTH)
        line = substr(line, RSTART + RLENGTH)
        gsub(/ /, "\001", quoted)
        done = done quoted
    }
    return done line
}

# gsub for plain strings. Each awk has its own rules for backslashes in the replacement of gsub.
function replace(text, old, new,    done, at) {
    while ((at = index(text, old))) {
        done = done substr(text, 1, at - 1) new
        text = substr(text, at + length(old))
    }
    return done text
}
