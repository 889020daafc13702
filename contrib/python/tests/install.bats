#!/usr/bin/env bats
# The ways to install the package. MCAX_TEST_WHEEL is the release wheel, which the tools in MCAX_TEST_MANYLINUX built
# from the sdist of MCAX_TEST_SRCDIR.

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

@test "the wheel is for glibc 2.28, has the licences of what it carries, and names no folder of this machine" {
    [[ $MCAX_TEST_WHEEL == *-cp311-abi3-manylinux_2_28_$HOSTTYPE.whl ]]
    /usr/bin/python3 -m zipfile --extract "$MCAX_TEST_WHEEL" .
    [[ $(find . -name 'lib*.so*' -printf '%f\n' | sed 's/[-.].*//' | sort | xargs) == \
        "libltdl libmcax libplugin_MCAX libsodium libxxhash" ]]
    [[ $(grep -cE '^==== (libltdl|libsodium|xxhash|uthash)' mcax-*.dist-info/licenses/NOTICE) == 4 ]]
    grep -q 'GNU LESSER GENERAL PUBLIC LICENSE' mcax-*.dist-info/licenses/NOTICE
    find mcax \( -name '*.so*' -o -path '*/bin/mcax' -o -name mcax-verify \) -exec patchelf --print-rpath {} \; >run-paths
    grep -q ORIGIN run-paths
    run ! grep -E '(^|:)[^$]' run-paths
}

@test "the wheel uses the machine's UCX, and loads it once" {
    /usr/bin/python3 -m venv --without-pip bare
    /usr/bin/python3 -m pip --python bare/bin/python install --quiet --no-index "$MCAX_TEST_WHEEL"
    bare/bin/python - >mapped <<TEXT
import ctypes, mcax
with mcax.Context({"btl": "ucx"}) as one, mcax.Context({"btl": "ucx"}) as other:
    assert one.transport(one.connect(other.address)) == "ucx"
    ctypes.CDLL("libucp.so.0")  # as another library in the process would
    print(open("/proc/self/maps").read())
TEXT
    [[ $(awk '/libucp/ { print $6 }' mapped | sort -u) == "$(realpath "$(pkg-config --variable=libdir ucx)/libucp.so")" ]]
}

# make_old_root: makes the folder `root`, which holds only glibc 2.28, Python, and the libraries that Python needs.
make_old_root() {
    local tools=$MCAX_TEST_MANYLINUX
    mkdir -p root/{dev,proc,tmp,usr/bin,usr/lib/python3.11}
    cp --archive "$tools/$HOSTTYPE-conda-linux-gnu/sysroot/lib64" root
    ln -s lib64 root/lib
    cp "$tools/bin/python3.11" root/usr/bin
    ldd "$tools"/{bin/python3.11,lib/python3.11/lib-dynload/*.so} | awk -v tools="$tools" 'index($3, tools) { print $3 }' |
        sed 's|.*/||' | sort -u | xargs -I{} cp "$tools/lib/{}" root/usr/lib
}

@test "the wheel installs and moves data on glibc 2.28, with no compiler, libltdl, UCX or PMIx" {
    make_old_root
    [[ -z $(find root -regextype egrep -regex '.*/(lib(ltdl|sodium|xxhash|uc[mpst]\.|pmix)[^/]*|[^/]*cc|ld)') ]]
    cp "$MCAX_TEST_WHEEL" root/tmp
    mkdir root/tmp/folder
    seq 100000 >root/tmp/folder/file
    cat >root/tmp/both.py <<TEXT
import multiprocessing, os, mcax
def read(key):
    with mcax.Context() as ctx, ctx.attach(key) as remote:
        remote.get(out := bytearray(remote.size))
        print(os.confstr("CS_GNU_LIBC_VERSION"), remote.path.partition(":")[0], out == data)
data = os.urandom(8 << 20)
with mcax.Context() as ctx, ctx.register(data) as region:
    (reader := multiprocessing.get_context("fork").Process(target=read, args=(region.key,))).start()
    reader.join()
TEXT
    unshare --mount --net --map-root-user bash -euo pipefail <<'TEXT'
ip link set lo up
mount --rbind /dev root/dev
mount --rbind /proc root/proc
mount --bind "$MCAX_TEST_MANYLINUX/lib/python3.11" root/usr/lib/python3.11
inside() { timeout 120 chroot root "$@"; }
export TMPDIR=/tmp HOME=/tmp
inside /usr/bin/python3.11 -m venv --without-pip /venv
inside /usr/bin/python3.11 -m pip --python /venv/bin/python install --quiet --no-index "/tmp/${MCAX_TEST_WHEEL##*/}"
inside /venv/bin/mcax info >listed
inside /venv/bin/mcax verify probe_leaves_message_queued
inside /venv/bin/python /tmp/both.py >moved 2>said
MCAX_BTL=^smcuda inside /venv/bin/python /tmp/both.py >>moved 2>>said
inside /venv/bin/mcax serve /tmp/folder | MCAX_BTL=^smcuda inside /venv/bin/mcax fetch /tmp/copy 2>>said
TEXT
    [[ $(<moved) == $'glibc 2.28 smcuda True\nglibc 2.28 tcp True' ]]
    cmp root/tmp/{folder,copy}/file
    grep -E 'btl ucx.*not used: cannot load UCX: .*No such file' listed
    grep 'launch pmix' listed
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
