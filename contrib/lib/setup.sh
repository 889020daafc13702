# shellcheck shell=bash
# Functions for contrib/check, quickstart and soak: installing packages, choosing a build folder, and running configure.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
build_packages=(gcc g++ libc6-dev make autoconf automake libtool pkg-config libltdl-dev libsodium-dev libxxhash-dev
    uthash-dev libucx-dev libpmix-dev lowdown)

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

# quietly COMMAND...: runs COMMAND, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) && return
    printf '%s\n' "$output" >&2
    return 1
}

# install_packages [PACKAGE...]: installs whichever of these and of $build_packages are missing.
install_packages() {
    local package missing=() as_root=()
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian, so nothing is installed. The build needs the equivalents of: ${build_packages[*]} $*"
        return
    fi
    for package in "${build_packages[@]}" "$@"; do
        [[ $(dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null) == *" installed"* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    echo "Installing ${missing[*]}"
    if [[ $(id -u) != 0 ]]; then
        command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    # One unreachable repository makes the update fail, but the packages are usually in the others.
    "${as_root[@]}" apt-get -qq update || true
    quietly "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --no-install-recommends "${missing[@]}"
}

# from_conda_forge FOLDER ARGUMENT...: installs packages that Debian lacks into FOLDER. The lock keeps parallel stages
# of contrib/check from using micromamba's download cache at the same time.
from_conda_forge() {
    quietly flock "$scratch/conda.lock" micromamba create --yes --override-channels --channel conda-forge --prefix "$@"
}

# find_cuda_headers FOLDER: sets $cuda_include to the toolkit's headers. Without a toolkit of CUDA 13 or later, which
# Debian 12 does not package, it installs conda-forge's headers in FOLDER.
find_cuda_headers() {
    local toolkit=${CUDA_HOME:-/usr/local/cuda}
    cuda_include=$toolkit/include
    grep -qsE '^#define CUDA_VERSION (1[3-9]|[2-9][0-9])[0-9]{3}$' "$cuda_include/cuda.h" && return

    cuda_include=$1/targets/x86_64-linux/include
    [[ -e $cuda_include/cuda.h ]] && return
    command -v micromamba >/dev/null ||
        die "$toolkit has no CUDA 13 headers; name a toolkit in CUDA_HOME, or install micromamba, which can fetch them"
    echo "Installing the CUDA 13 headers from conda-forge in $1"
    # The x86-64 package serves every processor: nothing in it is run, and the Driver API's headers are the same.
    from_conda_forge "$1" --no-deps cuda-cudart-dev_linux-64=13.0
}

# prepare_work NAME: sets $work to a folder to build in, $src to the sources and $scratch to a folder that is removed
# at exit. Autotools refuse paths with spaces or the shell's special characters, so a checkout at such a path is
# reached through a symbolic link and built in $scratch.
prepare_work() {
    local plain='^/[A-Za-z0-9/._+-]*$' temporary=${TMPDIR:-/tmp}
    [[ $temporary =~ $plain ]] || temporary=/tmp
    scratch=$(mktemp -d "$temporary/mcax.XXXXXX") || return
    trap 'rm -rf "$scratch"' EXIT
    if [[ $root =~ $plain ]]; then
        src=$root work=$root/build/$1
    else
        src=$scratch/src work=$scratch/$1
        ln -s "$root" "$src"
    fi
    mkdir -p "$work"
}

# configure_in FOLDER [ARGUMENT...]: changes to FOLDER and runs configure there. An earlier build in FOLDER is kept if
# it had the same sources and arguments, and is removed otherwise.
configure_in() {
    local folder=$1
    shift
    [[ $(cat "$folder/arguments" 2>/dev/null) == "$src $*" ]] || rm -rf "$folder"
    mkdir -p "$folder" && cd "$folder" && echo "$src $*" >arguments && "$src/configure" --quiet "$@"
}
