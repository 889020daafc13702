# awk -f text.awk -f headers.awk -f function-index.awk HEADER...
# Prints, as Markdown for libmcax(3), the rules that hold for every function and a list of the functions.

END {
    print "# RULES FOR EVERY FUNCTION"
    for (r = 1; r <= rules["mcax.h"]; r++)
        print "\n**" rule_name["mcax.h", r] "**\n: " rule_text["mcax.h", r]

    print "\n# FUNCTIONS"
    for (p = 1; p <= pages; p++) {
        title = page_part[p]
        sub(/[,.:;].*/, "", title)
        title = "<" page_header[p] ">" (title == "" ? "" : ": " title)
        if (title != previous)
            print "\n## " replace(title, "<", "\\<")
        previous = title
        print "\n**" replace(page_names[p], " ", "**(3), **") "**(3)\n: " replace(summary(p), "*", "\\*")
    }
}
