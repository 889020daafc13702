# awk -v up=UP -v headers=HEADERS [-v top=TOP] -f text.awk -f installed-page.awk PAGE
# Prints a page of the manual as it is installed. UP leads from the page to the manual's top folder, and HEADERS from
# there to the installed headers. TOP names that folder, for a page that is read elsewhere, as a man page is.
#
# The paths of examples and headers become the installed ones. Any other path of the source tree is marked with SOURCE/
# and is no longer a link. A note at the end of the page explains both kinds. The page on testing is wholly about a
# checkout, so it says that under its title and keeps its paths.

BEGIN {
    installed["contrib/examples"] = "examples"
    installed["contrib/btl-sockets"] = "examples/btl-sockets"
    installed["contrib/cluster-check"] = "examples/cluster-check"
    installed["contrib/mcax-params.conf"] = "examples/mcax-params.conf"
    installed["contrib/nixl/examples"] = "examples/nixl"
    installed["contrib/plot-bandwidth"] = "examples/plot-bandwidth"
    installed["contrib/python/examples"] = "examples/python"
    SOURCE_PATH = "(components|contrib|framework|tests)/[A-Za-z]"
}

FNR == 2 && FILENAME ~ /(^|\/)testing\.md$/ {
    keeps_paths = 1
    print "\nThe paths on this page are those of a checkout of mcax, which an installation does not include."
}

{
    line = $0
    done = ""
    while (match(line, "\\[[^]]*\\]\\((\\.\\./)?" SOURCE_PATH "[^)]*\\)")) {
        link = substr(line, RSTART, RLENGTH)
        before = substr(line, 1, RSTART - 1)
        line = substr(line, RSTART + RLENGTH)
        done = done with_installed_paths(before) installed_link(link)
    }
    print done with_installed_paths(line)
}

END {
    if (names_example || names_source)
        print "\n## Paths on this page\n"
    if (names_example)
        print "`examples` is in the folder of this manual's README."
    if (names_source)
        print "`SOURCE` stands for a checkout or an unpacked tarball of mcax. An installation does not include it."
}

# Gives the installed form of a text that begins with an example's path, or else "".
function as_example(text,    path) {
    for (path in installed)
        if (index(text, path) == 1)
            return top installed[path] substr(text, length(path) + 1)
    return ""
}

function installed_link(link,    text, target) {
    text = substr(link, 2, index(link, "](") - 2)
    target = substr(link, length(text) + 4, length(link) - length(text) - 4)
    sub(/^\.\.\//, "", target)
    if (sub(/^framework\/include/, "", target))
        return "[" text "](" up headers target ")"
    if (as_example(target) != "")
        return "[" with_installed_paths(text) "](" up as_example(target) ")"
    return index(text, target) ? with_installed_paths(text) : text " (" with_installed_paths("`" target "`") ")"
}

function with_installed_paths(text,    done, path) {
    while (!keeps_paths && match(text, "(^|[ `\"'(=[])(\\./)?" SOURCE_PATH)) {
        path = substr(text, RSTART)
        done = done substr(text, 1, RSTART - 1)
        if (path !~ /^[.a-z]/) {
            done = done substr(path, 1, 1)
            path = substr(path, 2)
        }
        sub(/^\.\//, "", path)
        if (as_example(path) != "") {
            names_example = top == ""
            text = as_example(path)
        } else {
            names_source = 1
            done = done "SOURCE/" substr(path, 1, 1)
            text = substr(path, 2)
        }
    }
    return done text
}
