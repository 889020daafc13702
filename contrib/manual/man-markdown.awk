# awk -f text.awk -f man-markdown.awk PAGE
# Prints a page of the manual as the Markdown of a man page's body. Tables become lists, since their columns would be
# too narrow on a terminal. Code is folded, the title goes, and a link to another page names that page.

NR == 1 { next }

/^```/ { language = in_code ? "" : substr($0, 4); in_code = !in_code; print; next }
in_code { printf "%s", (language == "c" ? fold_c($0) : language == "sh" ? fold_shell($0) : $0 "\n"); next }

/^## / { print "# " toupper(substr($0, 4)); next }
/^###/ { print substr($0, 2); next }

/^\|[-:|]*\|$/ { next }
/^\|/ && !columns { columns = split_row($0, heading); print "*" heading[1] ":*"; next }
/^\|/ { print_row(); next }
{ columns = 0; print with_page_names($0) }

function split_row(line, cell,    count, i) {
    line = replace(line, "\\|", "\001")
    count = split(substr(line, 2, length(line) - 2), cell, "|")
    for (i = 1; i <= count; i++)
        cell[i] = with_page_names(replace(trim(cell[i]), "\001", "|"))
    return count
}

# The first cell is the term. A cell that explains it comes next, and then each of the others after its heading.
function print_row(    cell, i, explanation, facts) {
    split_row($0, cell)
    for (i = 2; i <= columns; i++) {
        if (cell[i] == "")
            continue
        if (heading[i] ~ /^(Meaning|Notes|Does|Effect|Source)$/)
            explanation = explanation cell[i] "  \n  "
        else
            facts = facts heading[i] ": " cell[i] (cell[i] ~ /\.$/ || columns == 2 ? " " : ". ")
    }
    print "\n" cell[1] "\n: " trim(explanation facts)
}

function with_page_names(line,    done, target) {
    while (match(line, /\]\([a-z-]+\.md[^)]*\)/)) {
        done = done substr(line, 1, RSTART + RLENGTH - 1)
        target = substr(line, RSTART + 2, RLENGTH - 3)
        line = substr(line, RSTART + RLENGTH)
        sub(/#.*/, "", target)
        if (target == "command.md")
            target = "**mcax**(1)"
        else if (target == "api.md")
            target = "**libmcax**(3)"
        else if (target == "parameters.md")
            target = "**mcax-params.conf**(5)"
        done = done " (see " target ")"
    }
    return done line
}
