#!/usr/bin/env bats
# How configure handles present and missing dependencies. The tests simulate a missing one by setting Autoconf's cache
# variable for it.

bats_require_minimum_version 1.5.0

setup_file() {
    cd "$BATS_FILE_TMPDIR" && "$MCAX_TEST_SRCDIR/configure" --config-cache >output
}

setup() {
    cd "$BATS_TEST_TMPDIR" && cp "$BATS_FILE_TMPDIR/config.cache" .
}

configure() {
    "$MCAX_TEST_SRCDIR/configure" --quiet --config-cache "$@"
}

# value EXPRESSION: prints what a make expression expands to in the generated Makefile.
value() {
    make --silent --eval "value: ; @echo $1" value
}

builds_smcuda() {
    [[ $(value "\$(plugin_LTLIBRARIES)") == *smcuda* ]]
}

@test "a component whose dependency is there is built" {
    run -0 configure --with-smcuda
    [[ $output == *"smcuda: yes"* ]]
    builds_smcuda
}

@test "a component whose dependency is missing is left out, and the summary says why" {
    run -0 configure ac_cv_func_memfd_create=no
    [[ $output == *"smcuda: no (it needs Linux's memfd_create)"* ]]
    run ! builds_smcuda
}

@test "--with-NAME makes a missing dependency an error" {
    run ! configure --with-smcuda ac_cv_func_process_vm_readv=no
    [[ $output == *"error: --with-smcuda was given, but it needs Linux's process_vm_readv"* ]]
}

@test "--without-NAME leaves a component out" {
    run -0 configure --without-smcuda
    [[ $output == *"smcuda: no (--without-smcuda was given)"* ]]
    run ! builds_smcuda
}

@test "--without-ucx keeps tcp, and needs nothing of UCX" {
    run -0 configure --without-ucx
    [[ $output == *"tcp: yes"* && $output == *"ucx: no"* ]]
    run -0 make --dry-run all check-programs
    [[ $output == *mcax_btl_tcp.la* && $output != *components/ucx* && $output != *-luc[pst]* ]]
}

@test "--with-NAME=FOLDER is refused, not ignored" {
    run ! configure --with-smcuda=/opt
    [[ $output == *"error: --with-smcuda takes no value"* ]]
}

@test "a missing header or library is an error that names its package" {
    run ! configure ac_cv_header_uthash_h=no
    [[ $output == *"install the Debian package uthash-dev"* ]]
    run ! configure ac_cv_lib_ltdl_lt_dlinit=no
    [[ $output == *"install the Debian package libltdl-dev"* ]]
}

@test "only make check needs Check" {
    rm config.cache
    run -0 configure PKG_CONFIG_LIBDIR="$PWD"
    run -0 make --dry-run all
    run ! make --dry-run check-programs
    [[ $output == *"install the Debian package check"* ]]
}

@test "warnings are not errors unless asked" {
    run -0 configure
    [[ $(value "\$(AM_CFLAGS) \$(CFLAGS)") != *-Werror* ]]
    run -0 configure --enable-werror
    [[ $(value "\$(AM_CFLAGS)") == *-Werror* ]]
}

@test "relative paths follow a distribution's layout" {
    run -0 configure --prefix=/usr --sysconfdir=/etc --libdir="\${exec_prefix}/lib/triplet"
    [[ $(value "\$(LIB_TO_ETC) \$(BIN_TO_LIB)") == "../../../etc ../lib/triplet" ]]
    mkdir -p usr/lib/triplet/pkgconfig
    cp mcax.pc usr/lib/triplet/pkgconfig
    [[ $(realpath -m "$(PKG_CONFIG_PATH=$PWD/usr/lib/triplet/pkgconfig pkg-config --variable=includedir mcax)") == \
        "$(pwd -P)/usr/include" ]]
}

@test "--with-cuda=FOLDER names the toolkit, and one without headers is an error" {
    run ! configure --with-cuda="$PWD"
    [[ $output == *"error: --with-cuda was given, but the headers of CUDA 12 or later are not in $PWD/include"* ]]
    mkdir include
    echo '#define CUDA_VERSION 12040' | tee include/cuda.h >include/cudaTypedefs.h
    run -0 configure --with-cuda="$PWD"
    [[ $(value "\$(CUDA_CPPFLAGS)") == "-isystem$PWD/include" ]]
}

@test "the cuda plugins are built with no toolkit" {
    run -0 configure CUDA_HOME="$PWD"
    [[ $output == *"cuda: yes"* && -z $(value "\$(CUDA_CPPFLAGS)") ]]
    make --silent components/cuda/mcax_accelerator_cuda_la-{copy,driver,memory}.lo
    run -1 grep -E '/cuda(Typedefs)?\.h' components/cuda/.deps/*
}

@test "with no C++ compiler the NIXL plugin is left out, and the summary says why" {
    rm config.cache
    run -0 configure CXX=absent
    [[ $output == *"NIXL plugin: no (it needs a C++17 compiler"* ]]
    run -0 make --dry-run all
    [[ $output != *contrib/nixl/* ]]
}
