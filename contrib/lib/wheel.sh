# shellcheck shell=bash
# Builds the Python package's sdist, and from that the manylinux wheel, for contrib/python/release and contrib/check.
# shellcheck disable=SC2154 # prepare_work in setup.sh sets $src, $work and $scratch

# install_manylinux_tools: installs a compiler for glibc 2.28, the libraries that the wheel carries, and Python's build
# tools, and sets $tools to their folder. GCC 10 is the newest whose C++ needs no later libstdc++ than RHEL 8's.
install_manylinux_tools() {
    local platform=linux-64 packages
    [[ $HOSTTYPE == x86_64 ]] || platform=linux-$HOSTTYPE
    packages=({gcc,gxx}"_impl_$platform=10.4" "sysroot_$platform=2.28" libtool=2.5.4 libsodium=1.0 xxhash=0.8
        python=3.11 python-build setuptools wheel auditwheel=6 patchelf)
    tools=$work/manylinux
    [[ $(cat "$tools/packages" 2>/dev/null) != "$tools ${packages[*]}" ]] || return 0
    command -v micromamba >/dev/null || die "the release wheel is built with tools from conda-forge; install micromamba"
    rm -rf "$tools"
    from_conda_forge "$tools" "${packages[@]}"
    bundled_licences >"$tools/NOTICE" # now, since they are in micromamba's cache, which may be cleaned
    echo "$tools ${packages[*]}" >"$tools/packages"
}

# bundled_licences: prints the source and the licence of each library that the wheel carries.
bundled_licences() {
    local name source record
    echo "This wheel carries the following libraries. The first three are shared libraries in mcax/_native/lib, as"
    echo "conda-forge built them except for their names and run paths. Each may be replaced by a compatible build."
    while read -r name source; do
        record=$(echo "$tools/conda-meta/$name"-[0-9]*.json)
        printf '\n==== %s, built from %s ====\n\n' "$(basename "$record" .json)" "$source"
        grep -rh '' "$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$record")/info/licenses"
    done <<TEXT
libltdl https://ftp.gnu.org/gnu/libtool/libtool-2.5.4.tar.gz
libsodium https://github.com/jedisct1/libsodium
xxhash https://github.com/Cyan4973/xxHash
TEXT
    printf '\n==== uthash, whose macros are compiled into libmcax, from https://github.com/troydhanson/uthash ====\n\n'
    sed -n '/^\*\//q; 2,$p' /usr/include/uthash.h
}

# lend_headers FOLDER: offers the build those of the machine's headers that it needs, and no others, which would be of
# the wrong glibc. mcax loads UCX and PMIx with dlopen. Their pkg-config files here name no library folder, so that no
# path of this machine's gets into the wheel.
lend_headers() {
    local module
    mkdir -p "$1"
    ln -s /usr/include/ut{hash,list}.h "$(pkg-config --variable=includedir ucx)"/uc{m,p,s,t} "$1"
    for module in ucx pmix; do
        printf 'Name: %s\nDescription: headers\nVersion: %s\nCflags: %s\n' "$module" \
            "$(pkg-config --modversion "$module")" "$(pkg-config --cflags-only-I "$module")" >"$1/$module.pc"
    done
}

# build_release FOLDER: leaves the sdist and the repaired wheel in FOLDER.
build_release() {
    local tools draft=$scratch/release target platform=manylinux_2_28_$HOSTTYPE
    install_manylinux_tools
    target=$tools/bin/$HOSTTYPE-conda-linux-gnu
    lend_headers "$draft/include"
    # Asking for the optional parts turns the lack of one into an error.
    echo with_{smcuda,tcp,ucx,pmix,cuda,nixl}=yes >"$draft/config.site"

    # setuptools writes beside the sources, so it gets a copy of the package, with a link to the rest.
    mkdir "$draft"/{package,unpacked}
    cp -r "$src"/contrib/python/{MANIFEST.in,extension,pyproject.toml,setup.py,src} "$draft/package"
    ln -s "$src" "$draft/package/library"
    quietly "$tools/bin/python" -I -m build --no-isolation --sdist --outdir "$draft" "$draft/package"
    tar --extract --file "$draft"/*.tar.gz --directory "$draft/unpacked" --strip-components=1
    cp "$tools/NOTICE" "$draft/unpacked" # setuptools puts a file of this name among the wheel's licences
    quietly env CC="$target-gcc" CXX="$target-g++" LDSHARED="$target-gcc -shared -s" CFLAGS=-O2 CXXFLAGS=-O2 \
        CPPFLAGS="-isystem $tools/include -isystem $draft/include -include $src/contrib/lib/glibc-2.28.h" \
        LDFLAGS="-L$tools/lib -Wl,-rpath-link,$tools/lib" LIBS="-ldl -lrt -lpthread" CUDA_HOME=/nonexistent \
        PKG_CONFIG_PATH= PKG_CONFIG_LIBDIR="$draft/include" CONFIG_SITE="$draft/config.site" \
        "$tools/bin/python" -I -m build --no-isolation --wheel --outdir "$draft" "$draft/unpacked"

    # The libraries go beside libmcax, not in auditwheel's usual folder. NIXL loads its plugin through a symbolic link,
    # and from there the plugin's run path leads only to that folder.
    PATH=$tools/bin:$PATH LD_LIBRARY_PATH=$tools/lib quietly \
        auditwheel repair --plat "$platform" --only-plat --lib-sdir /_native/lib --wheel-dir "$1" "$draft"/*.whl
    cp "$draft"/*.tar.gz "$1"
}
