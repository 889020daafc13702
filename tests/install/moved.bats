#!/usr/bin/env bats
# The tree in MCAX_TEST_PREFIX works from outside the checkout with an empty environment, in place and after a move.

bats_require_minimum_version 1.5.0

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    set -o pipefail
    tree=$MCAX_TEST_PREFIX
}

teardown() {
    [[ $tree == "$MCAX_TEST_PREFIX" ]] || mv "$tree" "$MCAX_TEST_PREFIX"
    rm -f "$MCAX_TEST_PREFIX/etc/mcax-params-override.conf"
}

move_tree() {
    tree="$(pwd -P)/moved here"
    mv "$MCAX_TEST_PREFIX" "$tree"
}

in_clean_env() {
    timeout 60 env -i MCAX_LINK_INTERFACES=lo UCX_NET_DEVICES=lo "$@"
}

application_builds_and_runs() {
    # pkg-config escapes spaces for a shell, as in a makefile's recipe.
    eval "gcc -o application '$MCAX_TEST_SRCDIR/tests/install/application.c'" \
        "$(PKG_CONFIG_PATH=$tree/lib/pkgconfig pkg-config --cflags --libs mcax)"
    [[ $(in_clean_env LD_LIBRARY_PATH="$tree/lib" ./application) == "hello by smcuda" ]]
}

tool_moves_a_file() {
    head -c 3000000 /dev/urandom >original
    in_clean_env "$1" serve original | in_clean_env "$1" fetch copy
    cmp original copy
}

@test "in place, an application builds with pkg-config and runs" {
    application_builds_and_runs
}

@test "in place, the tool moves a file" {
    tool_moves_a_file "$tree/bin/mcax"
}

@test "after a move, an application builds with pkg-config and runs" {
    move_tree
    application_builds_and_runs
}

@test "after a move, the tool moves a file, even through a symbolic link" {
    move_tree
    ln -s "$tree/bin/mcax" link
    tool_moves_a_file ./link
}

@test "after a move, the tool and the plugins find the library beside them" {
    move_tree
    for binary in "$tree"/bin/mcax{,-verify} "$tree"/lib/mcax/* "$tree"/lib/mcax-nixl/*.so; do
        [[ $(in_clean_env ldd "$binary" | sed -nE 's/.*libmcax.* => (.*) \(0x.*/\1/p') -ef $tree/lib/libmcax.so ]]
    done
}

@test "after a move, the tree's own parameter file is read" {
    move_tree
    mkdir -p "$tree/etc"
    echo 'btl_smcuda_eager_limit = 2k' >"$tree/etc/mcax-params-override.conf"
    in_clean_env "$tree/bin/mcax" info --all --parsable | grep ':btl_smcuda_eager_limit:value:2048$'
}

@test "after a move, the library can be loaded with RTLD_LOCAL and finds its plugins" {
    move_tree
    gcc -o binding -I"$tree/include" "$MCAX_TEST_SRCDIR/tests/install/binding.c"
    [[ $(in_clean_env ./binding "$tree/lib/libmcax.so.0" | grep smcuda) -ef $tree/lib/mcax/mcax_btl_smcuda.so ]]
}

@test "the tool runs with no environment at all" {
    cd "$BATS_TEST_TMPDIR" && seq 1000 >file
    env -i "$MCAX_TEST_PREFIX/bin/mcax" --mca link_interfaces lo serve file |
        env -i "$MCAX_TEST_PREFIX/bin/mcax" --mca link_interfaces lo fetch copy
    cmp file copy
}

@test "the plot has a curve for each operation and kind of memory" {
    plot=(/usr/bin/python3 "$MCAX_TEST_SRCDIR/contrib/plot-bandwidth")
    "$MCAX_TEST_PREFIX/bin/mcax" bench --quick --tsv bandwidth | "${plot[@]}" >"$BATS_TEST_TMPDIR/plot.svg"
    (($(grep -cE '>(send|put|get), (malloc|mcax_alloc)<' "$BATS_TEST_TMPDIR/plot.svg") == 6))
    run -1 "${plot[@]}" </dev/null
}
