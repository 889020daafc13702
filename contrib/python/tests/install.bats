#!/usr/bin/env bats
# Both ways to install the package. MCAX_TEST_WHEEL is the wheel that was built from MCAX_TEST_SRCDIR.

bats_require_minimum_version 1.5.0

setup() {
    cd "$BATS_TEST_TMPDIR" || return
    set -o pipefail
    cat >owner.py <<TEXT
import sys, time, numpy, mcax
with mcax.Context() as ctx, ctx.register(numpy.arange(1000)) as region:
    print(region.key, flush=True)
    while not ctx.counters()["peers_lost"]:
        time.sleep(0.01)
TEXT
    cat >reader.py <<TEXT
import numpy, mcax
key, out = input(), numpy.zeros(1000, int)
with mcax.Context() as ctx:
    ctx.attach(key).get(out)
print(out.sum())
TEXT
}

five_lines_work() {
    [[ $(timeout 60 venv/bin/python owner.py | timeout 60 venv/bin/python reader.py) == 499500 ]]
}

@test "the wheel carries the library, the plugins and the command, and needs no other package" {
    /usr/bin/python3 -m venv --without-pip bare
    /usr/bin/python3 -m pip --python bare/bin/python install --quiet --no-index "$MCAX_TEST_WHEEL"
    bare/bin/python -c 'import mcax; mcax.Context().close()'
    seq 100000 >file
    bare/bin/mcax serve file | bare/bin/mcax fetch copy
    cmp file copy
    bare/bin/mcax verify probe_leaves_message_queued
    for file in bare/lib/*/site-packages/mcax/{*.so,_native/bin/mcax{,-verify},_native/lib/mcax/*,_native/lib/mcax-nixl/*.so}; do
        ldd "$file" | awk -v inside="$PWD" '/lib(mcax|ltdl|sodium|xxhash|ucp|pmix|cuda)/ && !index($3, inside) { exit 1 }'
    done
    [[ $(bare/bin/mcax info) == *cuda*"no CUDA driver"* || -e /dev/nvidiactl ]]
}

@test "five lines work from the wheel" {
    /usr/bin/python3 -m venv --without-pip --system-site-packages venv
    venv/bin/python -m pip install --quiet --no-index "$MCAX_TEST_WHEEL"
    five_lines_work
}

# The overlay's whiteouts hide UCX's libraries, for the commands in this mount namespace only.
@test "the wheel reaches a peer by tcp on a machine without UCX" {
    /usr/bin/python3 -m venv --without-pip bare
    /usr/bin/python3 -m pip --python bare/bin/python install --quiet --no-index "$MCAX_TEST_WHEEL"
    seq 100000 >file
    mkdir layers
    libraries=$(pkg-config --variable=libdir ucx) unshare --mount --map-root-user bash -euo pipefail <<'TEXT'
mount -t tmpfs none layers
mkdir layers/{upper,work}
for library in "$libraries"/libuc[mpst].so*; do mknod "layers/upper/${library##*/}" c 0 0; done
mount -t overlay -o "lowerdir=$libraries,upperdir=layers/upper,workdir=layers/work" none "$libraries"
bare/bin/mcax info >listed
bare/bin/mcax serve file | MCAX_BTL=^smcuda bare/bin/mcax fetch copy 2>said
TEXT
    cmp file copy
    grep -E 'btl ucx.*not used: cannot load UCX: .*No such file' listed
    [[ $(<said) == *"by tcp:messages"* && $(<said) != *warning* ]]
}

# pkg-config is given a folder with no packages, so the build finds no UCX.
@test "five lines work from a git URL, on one machine or by tcp, where there is no UCX to build with" {
    git init --quiet origin
    git -C origin --work-tree="$MCAX_TEST_SRCDIR" add .
    git -C origin -c user.name=test -c user.email=test@localhost commit --quiet --message sources
    /usr/bin/python3 -m venv --without-pip --system-site-packages venv
    ((${MCAX_TEST_FULL:-0})) || echo with_nixl=no enable_lto=no >config.site # the other tests' wheel has both
    PKG_CONFIG_LIBDIR=$PWD/origin CFLAGS=-O0 CXXFLAGS=-O0 CONFIG_SITE=$PWD/config.site \
        venv/bin/python -m pip install --quiet --no-index --no-build-isolation \
        "git+file://$PWD/origin#subdirectory=contrib/python"
    [[ $(venv/bin/mcax info) != *"btl ucx"* ]]
    five_lines_work
    MCAX_BTL=tcp five_lines_work
}
