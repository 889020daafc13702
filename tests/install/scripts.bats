#!/usr/bin/env bats
# How the scripts in contrib install packages and count tests.

bats_require_minimum_version 1.5.0

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    # shellcheck source=contrib/lib/tally.sh
    . "$MCAX_TEST_SRCDIR/contrib/lib/tally.sh"
    # shellcheck source=contrib/lib/setup.sh
    . "$MCAX_TEST_SRCDIR/contrib/lib/setup.sh"
}

# fake_machine UID: puts mocks on PATH. `id` prints UID, and apt-get and sudo only append their arguments to `calls`.
fake_machine() {
    mkdir bin
    printf '#!/bin/sh\necho %s\n' "$1" >bin/id
    printf '#!/bin/sh\necho "%s $*" >>calls\n' apt-get >bin/apt-get
    printf '#!/bin/sh\necho "%s $*" >>calls\n' sudo >bin/sudo
    chmod +x bin/*
    PATH=$PWD/bin:$PATH
}

# tally_of RESULT LOG: runs tally_program on a test with that Automake result and that log.
tally_of() {
    echo ":global-test-result: $1" >program.trs
    printf '%b\n' "$2" >program.log
    tally_program program
}

@test "nothing is installed or printed when no package is missing" {
    fake_machine 0
    run -0 install_packages bats
    [[ -z $output && ! -e calls ]]
}

@test "only the missing packages are installed, and they are named" {
    fake_machine 0
    run -0 install_packages bats mcax-absent
    [[ $output == "Installing mcax-absent" ]]
    [[ $(tail -n 1 calls) == "apt-get install "*"recommends mcax-absent" ]]
}

@test "a user who is not root installs through sudo" {
    fake_machine 1000
    run -0 install_packages mcax-absent
    [[ $(tail -n 1 calls) == "sudo "*"apt-get install "*" mcax-absent" ]]
}

@test "a Check program counts as its cases" {
    [[ $(tally_of PASS '100%: Checks: 7, Failures: 0, Errors: 0') == "7 0 0" ]]
    [[ $(tally_of FAIL '57%: Checks: 7, Failures: 1, Errors: 2\n100%: Checks: 2, Failures: 0, Errors: 0') == "6 3 0" ]]
    [[ $(tally_of PASS '--- gpu case is skipped\n100%: Checks: 7, Failures: 0, Errors: 0') == "6 0 1" ]]
    [[ $(tally_of PASS '100%: Checks: 0, Failures: 0, Errors: 0') == "0 0 0" ]]
}

@test "any other program counts as one test" {
    [[ $(tally_of PASS '') == "1 0 0" ]]
    [[ $(tally_of SKIP '') == "0 0 1" ]]
}

@test "a program that crashed or never ran counts as a failure" {
    [[ $(tally_of FAIL 'Running suite(s): messages') == "0 1 0" ]]
    [[ $(tally_of FAIL '100%: Checks: 7, Failures: 0, Errors: 0') == "7 1 0" ]]
    [[ $(tally_program absent) == "0 1 0" ]]
}

@test "TAP tests that were planned but not reported count as failures" {
    [[ $(printf '1..5\nok 1 a\nnot ok 2 b\nok 3 c # skip why\n' | tally_tap) == "1 3 1" ]]
    [[ $(tally_tap </dev/null) == "0 1 0" ]]
}

@test "a guest's output counts as its cases and scripts, and a skip or silence as a failure" {
    [[ $(printf '%s\n' '4 kept, 1 broken, 2 skipped' 'ok      gpu.sh' 'BROKEN  serve.sh' | tally_guest) == "5 4 0" ]]
    [[ $(printf '%s\n' '--- verbs case is skipped' '66%: Checks: 3, Failures: 1, Errors: 0' | tally_guest) == "1 2 0" ]]
    [[ $(tally_guest </dev/null) == "0 1 0" ]]
}

@test "contrib/check goes on after a failed stage, shows why it failed, and fails" {
    mkdir -p sources/contrib
    cp -r "$MCAX_TEST_SRCDIR"/contrib/{check,lib} sources/contrib
    mkdir -p toolkit/include && echo '#define CUDA_VERSION 13000' >toolkit/include/cuda.h && export CUDA_HOME=$PWD/toolkit
    printf 'AC_INIT([broken], [1])\nAC_MSG_ERROR([cannot be configured])\n' >sources/configure.ac
    run -1 sources/contrib/check test asan
    [[ $output == *"test    FAILED"*"cannot be configured"* && $output == *"asan    FAILED"* ]]
    [[ ${lines[-1]} == "0 passed, 2 failed, 0 skipped" ]]
}
