#!/usr/bin/env bats
# The manual, the examples and the parameter file of the tree in MCAX_TEST_PREFIX, and removing that tree.

bats_require_minimum_version 1.5.0

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    set -o pipefail
    manual=$MCAX_TEST_PREFIX/share/doc/mcax
    site_file=$PWD/stage$MCAX_TEST_PREFIX/etc/mcax-params.conf
}

# in_stage TARGET: runs make with the folder `stage` as the root.
in_stage() {
    make --silent -C "$MCAX_TEST_BUILDDIR" "$1" DESTDIR="$PWD/stage"
}

# Prints each link of the pages in folder $1 that leads to no file or to no heading. Fails if there are few links.
broken_links() {
    /usr/bin/python3 - "$1" <<'PYTHON'
import functools, pathlib, re, sys

@functools.cache
def prose(page: pathlib.Path) -> str:
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())

def anchors(page: pathlib.Path) -> list[str]:
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))]

links = [(page, link) for page in pathlib.Path(sys.argv[1]).rglob("*.md")
         for link in re.findall(r"\]\((?!https?:)([^) ]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))]
for page, link in links:
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not target.exists() or (anchor and anchor not in anchors(target)):
        print(f"{page.name}: {link}")
sys.exit(len(links) < 100)
PYTHON
}

@test "every page of the manual is installed, and its links work in a moved tree" {
    diff <(cd "$MCAX_TEST_SRCDIR" && ls ./*.md docs/*.md docs/*.svg) <(cd "$manual" && ls ./*.md docs/*)
    mkdir "moved here" && cp -r "$MCAX_TEST_PREFIX"/{include,share} "moved here"
    run -0 broken_links "moved here/share/doc/mcax"
    [[ -z $output ]]
    rm "moved here/share/doc/mcax/examples/halo.c"
    [[ $(broken_links "moved here/share/doc/mcax") == *"api.md: ../examples/halo.c"* ]]
}

@test "a page names only examples that are installed, and marks what needs the sources" {
    cd "$manual"
    run -1 grep -rE --include='*.md' --exclude=testing.md '(^|[^/a-z]|\./)(components|contrib|framework|tests)/[a-zA-Z]' .
    grep -rohE --include='*.md' '\<examples/[A-Za-z0-9_/.-]*[a-z]' . | xargs ls -d
    grep -rl --include='*.md' SOURCE/ . | while read -r page; do grep -q '^.SOURCE. stands for' "$page"; done
    grep -F 'are those of a checkout' docs/testing.md
    examples/cluster-check --help
}

@test "the examples build from where they are installed, and run" {
    export PKG_CONFIG_PATH=$MCAX_TEST_PREFIX/lib/pkgconfig CFLAGS="-Wall -Wextra -Werror"
    make -f "$manual/examples/Makefile"
    diff <(basename --suffix=.c "$MCAX_TEST_SRCDIR"/contrib/examples/*.c) <(ls)
    [[ $({ ./message | ./message hello; } 2>&1) == "received: hello" ]]
    cp -r "$manual/examples/btl-sockets" mine
    make -C mine
    diff -r -x __pycache__ "$MCAX_TEST_SRCDIR/contrib/python/examples" "$manual/examples/python"
    diff -r -x __pycache__ "$MCAX_TEST_SRCDIR/contrib/nixl/examples" "$manual/examples/nixl"
}

@test "the installed parameter file is read, and sets nothing" {
    "$MCAX_TEST_PREFIX/bin/mcax" info --all >facts
    grep -E "$MCAX_TEST_PREFIX/.*etc/mcax-params.conf" facts
    run -1 grep -E 'mcax-params.conf:[0-9]' facts
    cmp "$MCAX_TEST_PREFIX/etc/mcax-params.conf" "$manual/examples/mcax-params.conf"
}

@test "a site's own parameter file, or a link in its place, survives install and uninstall" {
    in_stage install-data-local
    echo 'verbose = 1' >>"$site_file" && cp "$site_file" own
    in_stage install-data-local
    in_stage uninstall-local
    cmp own "$site_file"
    ln -sf "$PWD/not-mounted" "$site_file"
    in_stage install-site-parameters
    in_stage uninstall-site-parameters
    [[ -L $site_file && ! -e not-mounted ]]
}

@test "make uninstall leaves no file" {
    mkdir -p "stage$MCAX_TEST_PREFIX"
    cp -a "$MCAX_TEST_PREFIX/." "stage$MCAX_TEST_PREFIX"
    in_stage uninstall
    run -0 find stage -not -type d
    [[ -z $output ]]
}
