#!/usr/bin/env bats
# contrib/quickstart, in a copy of the sources that has never been built.

bats_require_minimum_version 1.5.0

# These builds leave out what quickstart does not use and other tests build. configure reads the file in CONFIG_SITE.
setup() {
    export CFLAGS=-O0 CONFIG_SITE=$BATS_TEST_TMPDIR/config.site
    ((${MCAX_TEST_FULL:-0})) || echo with_nixl=no with_ucx=no with_pmix=no with_cuda=no enable_lto=no >"$CONFIG_SITE"
    cd "$BATS_TEST_TMPDIR" || return
}

copy_sources() {
    mkdir "$1"
    sed 's|^/|./|; s|/$||' "$MCAX_TEST_SRCDIR/.gitignore" >ignored
    tar -C "$MCAX_TEST_SRCDIR" --exclude-from=ignored --exclude=./.git -c . | tar -C "$1" -x
    [[ ! -e $1/configure ]]
}

@test "in a clone of a git URL, quickstart builds, moves a large file, runs the benchmark and leaves a tool that works" {
    copy_sources origin
    git -C origin init --quiet && git -C origin add . &&
        git -C origin -c user.name=test -c user.email=test@localhost commit --quiet --message sources
    git clone --quiet "file://$PWD/origin" mcax
    run -0 mcax/contrib/quickstart
    [[ $output == *"The copy is identical."*"mcax bench --quick"*smcuda:* ]]
    mcax/build/mcax/bin/mcax info
}

@test "quickstart works with spaces in the checkout's path and in the file's, and keeps the user's parameters" {
    copy_sources "my sources"
    seq 100000 >"my file"
    mkdir -p "my sources/build/mcax/etc" && echo 'spin_time = 1us' >"my sources/build/mcax/etc/mcax-params.conf"
    run -0 "my sources/contrib/quickstart" "my file"
    [[ $(<"my sources/build/mcax/etc/mcax-params.conf") == 'spin_time = 1us' ]]
    [[ $output == *'my\ file | mcax fetch'*"The copy is identical."* ]]
    "my sources/build/mcax/bin/mcax" info
}

@test "quickstart refuses what is not a file before it builds" {
    for file in absent .; do
        run -1 "$MCAX_TEST_SRCDIR/contrib/quickstart" "$file"
        [[ $output == "quickstart: '$file' is not a file that can be read" ]]
    done
}
