#!/usr/bin/env bats
# The man pages of the tree in MCAX_TEST_PREFIX, compared with its library, its headers and its command.

bats_require_minimum_version 1.5.0

# render COLUMNS FILE...: formats pages as man does for a terminal of that width, with every warning on.
render() {
    groff -k -t -man -Tutf8 -ww -P-cbou -rLL=$(($1 - 2))n -rLT=$(($1 - 2))n "${@:2}"
}

setup_file() {
    cd "$MCAX_TEST_PREFIX/share/man" || return
    local pages
    mapfile -t pages < <(grep -L '^\.so ' man3/mcax_*)
    render 80 "${pages[@]}" >"$BATS_FILE_TMPDIR/functions" 2>"$BATS_FILE_TMPDIR/warnings"
    for page in man1/mcax.1 man3/libmcax.3 man5/mcax-params.conf.5; do
        render 80 "$page" >"$BATS_FILE_TMPDIR/${page#*/}" 2>>"$BATS_FILE_TMPDIR/warnings"
    done
    render 110 "${pages[@]}" man1/* man3/libmcax.3 man5/* >/dev/null 2>>"$BATS_FILE_TMPDIR/warnings"
}

setup() {
    cd "$BATS_FILE_TMPDIR" || return
    set -o pipefail
    man=$MCAX_TEST_PREFIX/share/man
}

# Prints the exported functions, and the inline ones of the headers.
functions() {
    {
        nm --dynamic --defined-only "$MCAX_TEST_PREFIX/lib/libmcax.so" | awk '$2 == "T" { sub(/@.*/, ""); print $3 }'
        grep -rhoP '^static inline .*?\K\w+(?=\()' "$MCAX_TEST_PREFIX/include"
    } | sort
}

# section NAME FILE: prints that section of a formatted page, without its heading.
section() {
    awk -v name="$1" '/^[^ ]/ { inside = $0 == name; next } inside' "$2"
}

@test "each function has a page that man finds, and whatis parses its NAME" {
    diff <(functions) <(basename --suffix=.3 "$man"/man3/mcax_* | sort)
    (cd "$man" && lexgrog man?/*) >summaries
    diff <({ functions && printf '%s\n' libmcax mcax mcax-params.conf; } | sort) \
        <(sed -nE 's|^man./(.*)\.[135]: "\1 - \w+ .+"$|\1|p' summaries | sort)
    [[ $(MANPATH=$man man mcax_getv) == *"mcax_status_t mcax_getv("* ]]
}

@test "each SYNOPSIS compiles, and declares its functions as the header does" {
    section SYNOPSIS functions | grep -v '^ *Link with -lmcax' |
        awk '/#include/ { file = "synopsis-" $2; gsub(/[<>\/]/, "", file); print "#include <stdbool.h>" >(file ".c") }
             file { print >(file ".c") }'
    gcc -std=c11 -Wall -Werror -fsyntax-only -I"$MCAX_TEST_PREFIX/include" synopsis-*.c
    diff <(functions) <(grep -ohP '\bmcax_\w+(?=\()' synopsis-*.c | sort)
    # Each prototype is declared by the header that its page names, and not just compatible with it.
    for file in synopsis-*.c; do
        header=$MCAX_TEST_PREFIX/include/$(sed -n '2s/.*<\(.*\)>/\1/p' "$file")
        run -1 grep -vxFf <(grep -oP '^\w.*?\K\bmcax_\w+(?=\()' "$header") <(grep -oP '\bmcax_\w+(?=\()' "$file")
    done
}

@test "each function's page has every section, with text in it" {
    awk 'function check(name) { if (!(name in text)) print page, "lacks", name }
         function finish() {
             check("NAME"); check("SYNOPSIS"); check("DESCRIPTION"); check("SEE ALSO")
             if (text["SYNOPSIS"] !~ /-lmcax/) print page, "lacks the link flags"
             if (text["SYNOPSIS"] !~ /void mcax_/) check("RETURN VALUE")
             split("", text)
         }
         /^mcax_.*\(3\)/ { if (page) finish(); page = $1; next }
         /^[^ ]|^   [^ ]/ { name = $0; next }
         NF { text[name] = text[name] $0 }
         END { finish() }' functions >faults
    run -1 grep . faults
    [[ $(section 'RETURN VALUE' functions | tr -s ' \n' ' ') == *"Returns the duplicate, or -1 with errno set."* ]]
}

@test "libmcax(3) lists every function, and no page refers to a missing one" {
    diff <(functions) <(section FUNCTIONS libmcax.3 | grep -oP '\w+(?=\(3\))' | sort)
    grep -ohP '\b(lib)?mcax[\w.-]*\([135]\)' functions libmcax.3 mcax.1 mcax-params.conf.5 | sort -u |
        sed -E 's|(.*)\((.)\)|man\2/\1.\2|' | (cd "$man" && xargs ls) >/dev/null
    run -1 grep -E '(SOURCE|components|contrib|framework|tests)/[a-z]' functions libmcax.3 mcax.1 mcax-params.conf.5
}

@test "groff warns of nothing at 80 or 110 columns, and at 80 every line fits and no word is broken" {
    run -1 grep . warnings
    LC_ALL=C.UTF-8 run -1 grep -E '.{81}|[a-z]‐$' functions libmcax.3 mcax.1 mcax-params.conf.5
}

@test "the pages from the manual have a SYNOPSIS and a SEE ALSO, and lose no name" {
    for pair in mcax.1:command libmcax.3:api mcax-params.conf.5:parameters; do
        page=${pair%:*}
        [[ $(section SYNOPSIS "$page") == *mcax* && $(section 'SEE ALSO' "$page") == *mcax*\(?\)* ]]
        run -0 comm -23 <(grep -oE '\w+_\w+|--[a-z][a-z-]+' "$MCAX_TEST_SRCDIR/docs/${pair#*:}.md" | sort -u) \
            <(grep -oE '\w+_\w+|--[a-z][a-z-]+' "$page" | sort -u)
        [[ -z $output ]]
    done
}

@test "mcax(1) has each command in its SYNOPSIS, and mcax-params.conf(5) an entry for each parameter and counter" {
    diff <("$MCAX_TEST_PREFIX/bin/mcax" --help | sed -nE '/^Commands/,/^$/s/^  (\w+).*/\1/p' | sort) \
        <(section SYNOPSIS mcax.1 | awk '$1 == "mcax" { print $2 }' | sort -u)
    "$MCAX_TEST_PREFIX/bin/mcax" info --all --parsable | awk -F: '$6 == "help" { print "       " $5 }' >names
    grep -q eager_limit names
    run -1 grep -vxFf mcax-params.conf.5 names
}
