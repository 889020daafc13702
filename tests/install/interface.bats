#!/usr/bin/env bats
# The headers, exported symbols and dynamic sections of the tree that is installed in MCAX_TEST_PREFIX.

bats_require_minimum_version 1.5.0

setup() {
    cd "$MCAX_TEST_PREFIX" || return
    set -o pipefail
}

exports() {
    nm --dynamic --defined-only "$1" | awk '$2 != "A" { print $3 }' | sort
}

# Prints the extern functions that the installed headers declare. The list comes from gcc's -aux-info, so typedefs and
# inline functions are not mistaken for them.
declared_functions() {
    (cd include && find . -name '*.h' -printf '#include <%P>\n') |
        gcc -Iinclude -x c -fsyntax-only -aux-info "$BATS_TEST_TMPDIR/declared" -
    sed -nE 's|^/\* include/.* \*/ extern [^(]*\<(\w+) \(.*|\1|p' "$BATS_TEST_TMPDIR/declared" | sort
}

@test "every public header is installed" {
    diff -r "$MCAX_TEST_SRCDIR/framework/include" include
}

@test "each header compiles alone as C and as C++" {
    for header in include/*.h include/mcax/*.h; do
        for compiler in {gcc,clang}" -x "{"c -std=c11","c++ -std=c++11"}; do
            echo "#include <${header#include/}>" | $compiler -Iinclude -Wall -Wextra -Wpedantic -Werror -fsyntax-only -
        done
    done
}

@test "the library exports the functions of the headers, each with a version, and nothing else" {
    diff <(declared_functions | sed 's/$/@@MCAX/' | sort) \
        <(exports lib/libmcax.so | sed -E 's/@@MCAX_[0-9.]+$/@@MCAX/' | sort)
    exports lib/libmcax.so | grep -x 'mcax_open@@MCAX_0.1'
}

@test "each plugin exports its descriptor and nothing else" {
    for plugin in lib/mcax/*; do
        diff <(basename "${plugin%.so}_component") <(exports "$plugin")
    done
}

@test "the NIXL plugin exports its two entry points, and only it needs C++" {
    diff <(printf 'nixl_plugin_%s\n' fini init) <(exports lib/mcax-nixl/libplugin_MCAX.so)
    run -0 readelf --dynamic lib/mcax-nixl/libplugin_MCAX.so
    [[ $output == *"[libstdc++.so.6]"* && $output != *libnixl* ]]
    run -0 readelf --dynamic lib/libmcax.so lib/mcax/* bin/mcax
    [[ $output != *libstdc++* ]]
}

@test "the library has a soname, is bound at load and stays loaded" {
    run readelf --dynamic lib/libmcax.so
    [[ $output == *"soname: [libmcax.so.0]"* ]]
    [[ $output == *"Flags: NOW NODELETE"* ]]
}

@test "the library reaches its own functions and thread-local variables without dynamic relocations" {
    run readelf --relocs --wide lib/libmcax.so
    [[ $output == *GLOB_DAT* ]]
    [[ $output != *" mcax_"* && $output != *__tls_get_addr* && $output != *TLSDESC* ]]
}

@test "no installed file contains the prefix, and none is a libtool archive" {
    run -1 grep -rlF "$MCAX_TEST_PREFIX" .
    [[ -z $(find . -name '*.la') ]]
}
