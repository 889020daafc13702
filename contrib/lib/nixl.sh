# shellcheck shell=bash
# What the stage `nixl` of contrib/check installs. Downloads are kept in the working folder; environments are made anew.
# shellcheck disable=SC2154 # contrib/check sets $scratch, $wheel and $full

# uv installs PyTorch's gigabytes in a fraction of pip's time.
[[ -e uv/bin/uv ]] || from_conda_forge "$PWD/uv" uv
export UV_CACHE_DIR=$PWD/downloads HF_HOME=$PWD/models MCAX_TEST_NIXL_RELEASES=$scratch/nixl-releases

# make_environment NAME: sets $python to a fresh one that has the wheel of mcax.
make_environment() {
    python=$scratch/nixl-$1/bin/python
    /usr/bin/python3 -m venv --without-pip "$scratch/nixl-$1"
    uv_install "$wheel" numpy pytest
}

uv_install() {
    quietly uv/bin/uv pip install --python "$python" "$@"
}

# install_nixl RELEASE: a number, or "newest". Without PyTorch, whose import would slow down every process of the tests.
install_nixl() {
    local pin=
    [[ $1 == newest ]] || pin="==$1"
    make_environment "$1"
    uv_install --no-deps --upgrade "nixl$pin" "nixl-cu13$pin"
}

# For the launcher's tests: 1.4.0 is a build that mcax-builds does not list, and 0.10.1 has another layout.
install_other_releases() {
    local python=/usr/bin/python3 release
    for release in 1.4.0 0.10.1; do
        uv_install --no-deps --target "$MCAX_TEST_NIXL_RELEASES/$release" "nixl==$release" "nixl-cu13==$release"
    done
}

# The tests drive these programs through their inner interfaces, so their releases are fixed. PyTorch is the newest,
# unless vLLM needs an earlier one.
install_programs() {
    local programs=(nixl ray==2.61.0 torch transformers==5.27.1)
    ((!full)) || programs+=(vllm==0.36.0 torch==2.14.0)
    make_environment programs
    uv_install "${programs[@]}"
    # Their own lists of requirements conflict with vLLM's.
    ((!full)) || uv_install --no-deps lmcache==0.5.7.post1 sortedcontainers aiofile caio sglang==1.0.1 gguf
    # The one model that the tests use. They run without a network, so it must be here first.
    quietly "${python%/*}/hf" download distilbert/distilgpt2 \
        --include '*.json' --include '*.safetensors' --include merges.txt
}

# install_newest_torch: leaves $python with PyPI's newest PyTorch. Without --full, the programs' environment has it.
install_newest_torch() {
    ((!full)) || make_environment torch
    uv_install --upgrade-package torch torch
    "$python" -c 'from importlib.metadata import version; print("PyTorch", version("torch"))'
}
