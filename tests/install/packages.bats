#!/usr/bin/env bats
# How mcax is distributed and used by other builds: the tarball, the Debian packages and CMake.

bats_require_minimum_version 1.5.0

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    set -o pipefail
}

@test "a CMake project finds the library through pkg-config" {
    cat >CMakeLists.txt <<TEXT
cmake_minimum_required(VERSION 3.10)
project(user C)
find_package(PkgConfig REQUIRED)
pkg_check_modules(MCAX REQUIRED IMPORTED_TARGET mcax)
add_executable(message $MCAX_TEST_SRCDIR/contrib/examples/message.c)
target_link_libraries(message PkgConfig::MCAX)
TEXT
    cmake -DCMAKE_PREFIX_PATH="$MCAX_TEST_PREFIX" . && make
    [[ $({ ./message | ./message hello; } 2>&1) == "received: hello" ]]
}

@test "the tarball builds into Debian packages without Autotools, and only mcax-ucx depends on UCX" {
    mkdir absent
    for tool in aclocal aclocal-1.16 autoconf autoreconf automake automake-1.16 libtoolize lowdown; do
        ln -s /bin/false "absent/$tool"
    done
    make --silent -C "$MCAX_TEST_BUILDDIR" dist
    tar -xf "$MCAX_TEST_BUILDDIR"/mcax-*.tar.gz
    (cd mcax-*/ && cp -r contrib/debian . &&
        PATH=$PWD/../absent:$PATH DEB_BUILD_OPTIONS="noopt noautodbgsym" dpkg-buildpackage --build=binary --no-sign)
    for package in libmcax0 libmcax-dev mcax mcax-{smcuda,tcp,cuda,pmix,nixl}; do
        run -0 dpkg-deb --field "$package"_*.deb Depends Recommends
        [[ $output != *ucx* ]]
    done
    [[ $(dpkg-deb --field mcax-ucx_*.deb Depends) == *libucx0* ]]
    [[ $(dpkg-deb --field libmcax0_*.deb Depends Recommends) == *libsodium*mcax-tcp* ]]

    for package in libmcax0 libmcax-{common,dev} mcax mcax-{doc,smcuda,tcp}; do
        dpkg-deb --extract "$package"_*.deb root
    done
    [[ $(dpkg-deb --info libmcax-common_*.deb conffiles) == /etc/mcax-params.conf ]]
    [[ $(root/usr/bin/mcax info) == *"$PWD/root/"*etc/mcax-params.conf* ]]
    diff -r -x changelog.gz {"$MCAX_TEST_PREFIX",root/usr}/share/doc/mcax
    diff <(cd "$MCAX_TEST_PREFIX/share/man" && printf '%s.gz\n' ./*/*) <(cd root/usr/share/man && printf '%s\n' ./*/*)
    ls root/usr/share/{bash-completion/completions/mcax,zsh/vendor-completions/_mcax}
    PATH=$PWD/root/usr/bin:$PATH
    seq 100000 >file
    mcax serve file | mcax fetch copy
    cmp file copy
    [[ $(mcax info) != *"btl ucx"* && -e root/usr/include/mcax/btl.h ]]
    mcax serve file | MCAX_BTL=^smcuda mcax fetch copy 2>said
    cmp file copy
    grep -F 'by tcp:messages' said
    dpkg-deb --extract mcax-ucx_*.deb root
    MCAX_BTL=ucx mcax serve file | MCAX_BTL=ucx mcax fetch copy

    run -1 mcax nixl --help
    [[ $output == *"install the package mcax-nixl"* ]]
    dpkg-deb --extract mcax-nixl_*.deb root
    dpkg-deb --extract mcax-cuda_*.deb root
    [[ $(mcax nixl --help) == *--no-alias* && $(mcax info) == *cuda* ]]
    [[ -e root/usr/bin/$(sed -n 's/^BIN_TO_LIB = "\(.*\)"/\1/p' root/usr/bin/mcax-nixl)/mcax-nixl/libplugin_MCAX.so ]]
}
