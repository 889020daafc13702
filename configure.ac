# Finds mcax's dependencies and decides which optional parts to build. The MCAX_* macros are in m4/.
AC_INIT([mcax], [0.1.0])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-ustar -Wall])
AM_SILENT_RULES([yes])

m4_pattern_forbid([^MCAX_(COMPONENT|OPTIONAL|LOADED_LIBRARY|REQUIRE|RELATIVE_PATH)$])
m4_ifndef([LT_INIT], [m4_fatal([libtool is missing; install the Debian package libtool])])
m4_ifndef([PKG_PROG_PKG_CONFIG], [m4_fatal([pkg-config is missing; install the Debian package pkgconf])])

AC_PROG_CC
AC_PROG_CXX

# ---- The NIXL plugin, which is the only part in C++ ----

MCAX_OPTIONAL([nixl], [the backend for NIXL, and `mcax nixl`],
    [AC_CACHE_CHECK([whether $CXX has C++17 and the libstdc++ that NIXL uses], [mcax_cv_cxx_suits_nixl],
        [AC_LANG_PUSH([C++])
         plain_CXXFLAGS=$CXXFLAGS
         CXXFLAGS="$CXXFLAGS -std=c++17"
         AC_LINK_IFELSE([AC_LANG_PROGRAM([@%:@include <filesystem>],
                            [static_assert(_GLIBCXX_USE_CXX11_ABI); std::filesystem::canonical(".");])],
             [mcax_cv_cxx_suits_nixl=yes], [mcax_cv_cxx_suits_nixl=no])
         CXXFLAGS=$plain_CXXFLAGS
         AC_LANG_POP([C++])])
     AS_IF([test "$mcax_cv_cxx_suits_nixl" = no],
         [missing="it needs a C++17 compiler with GCC's libstdc++; install the Debian package g++"])])
nixl_plugin=$outcome
# Without the plugin no C++ is needed. CXX=no stops libtool from insisting on a working C++ compiler.
AS_IF([test "$outcome" != yes], [CXX=no])

AM_PROG_AR
LT_INIT([disable-static])
PKG_PROG_PKG_CONFIG

# ---- Dependencies ----

MCAX_REQUIRE([libltdl-dev], [ltdl.h], [ltdl], [lt_dlinit])
MCAX_REQUIRE([libsodium-dev], [sodium.h], [sodium], [crypto_auth_hmacsha256])
MCAX_REQUIRE([libxxhash-dev], [xxhash.h], [xxhash], [XXH3_64bits])
MCAX_REQUIRE([uthash-dev], [uthash.h])

# Without Check, CHECK_CFLAGS expands to an error in make. Only the tests use it, so a plain `make` still works.
PKG_CHECK_MODULES([CHECK], [check], [tests=yes],
    [missing="the tests need Check; install the Debian package check, and configure again"
     tests="no ($missing)"
     CHECK_CFLAGS="\$(error $missing)"])

# ---- Components ----

MCAX_COMPONENT([smcuda], [shared memory between processes on one machine],
    [AC_CHECK_FUNC([memfd_create], [], [missing="it needs Linux's memfd_create"])
     AC_CHECK_FUNC([process_vm_readv], [], [missing="it needs Linux's process_vm_readv"])])

MCAX_COMPONENT([tcp], [any network between machines], [:])
MCAX_COMPONENT([ucx], [RDMA networks], [MCAX_LOADED_LIBRARY([UCX], [ucx], [1.13], [libucx-dev])])
MCAX_COMPONENT([pmix], [peers by rank under mpirun and srun], [MCAX_LOADED_LIBRARY([PMIX], [pmix], [3.1], [libpmix-dev])])

# The cuda plugins declare the driver's functions themselves. Only their tests need the toolkit's headers.
MCAX_COMPONENT([cuda], [GPU memory; =FOLDER names the CUDA toolkit, for the tests],
    [AS_IF([test -n "$folder"], [places="$folder/include $folder/targets/*/include"],
        [places="${CUDA_HOME:-/usr/local/cuda}/include /opt/cuda/include /usr/include"])
     for place in $places; do
         cuda_version=$(sed -n 's/^#define CUDA_VERSION //p' "$place/cuda.h" 2>/dev/null)
         AS_IF([test "${cuda_version:-0}" -ge 12000 && test -e "$place/cudaTypedefs.h"], [cuda_headers=$place; break])
     done
     AS_IF([test -n "$folder" && test -z "$cuda_headers"],
         [missing="the headers of CUDA 12 or later are not in $places; only the tests need them, so leave out =FOLDER"])
     AS_IF([test -n "$cuda_headers" && test "$cuda_headers" != /usr/include], [CUDA_CPPFLAGS="-isystem$cuda_headers"])
     AC_PATH_PROG([PTXAS], [ptxas], [], [$place/../bin:$PATH])],
    [takes a folder])
AC_SUBST([CUDA_CPPFLAGS])
AM_CONDITIONAL([HAVE_PTXAS], [test -n "$PTXAS"])
# The mock driver and the driver probe, both in tests/cuda, use functions that only the headers of CUDA 13 declare.
AM_CONDITIONAL([WITH_CUDA_TESTS], [test -n "$cuda_headers" && test "$cuda_version" -ge 13000])

AC_CHECK_PROGS([LOWDOWN], [lowdown])
AS_IF([test -n "$LOWDOWN" || test -e "$srcdir/mcax.1"], [man_pages=yes],
    [man_pages="only those of the functions (the others need lowdown)"])
AM_CONDITIONAL([WITH_MAN_PAGES], [test "$man_pages" = yes])

# ---- Compiler ----

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "$enable_werror" = yes], [AC_SUBST([WERROR_CFLAGS], [-Werror])])

AC_ARG_ENABLE([lto], [AS_HELP_STRING([--disable-lto], [do not optimise across source files])])
AS_IF([test "$enable_lto" != no],
    [AC_MSG_CHECKING([whether $CC links with -flto=auto])
     plain_CFLAGS=$CFLAGS
     CFLAGS="$CFLAGS -flto=auto"
     AC_LINK_IFELSE([AC_LANG_PROGRAM()], [enable_lto=yes LTO_CFLAGS=-flto=auto], [enable_lto=no])
     CFLAGS=$plain_CFLAGS
     AC_MSG_RESULT([$enable_lto])])
AC_SUBST([LTO_CFLAGS])

# ---- An installed tree that can be moved ----

MCAX_RELATIVE_PATH([BIN_TO_LIB], [$bindir], [$libdir])
MCAX_RELATIVE_PATH([DOC_TO_INCLUDE], [$docdir], [$includedir])
MCAX_RELATIVE_PATH([LIB_TO_ETC], [$libdir], [$sysconfdir])
MCAX_RELATIVE_PATH([LIB_TO_PREFIX], [$libdir], [$prefix])
MCAX_RELATIVE_PATH([PREFIX_TO_LIB], [$prefix], [$libdir])
MCAX_RELATIVE_PATH([PREFIX_TO_INCLUDE], [$prefix], [$includedir])

# An absolute run path would break when the tree is moved. libtool writes libdir into every binary's run path unless it
# believes that the loader searches there already, so tell it that the loader does.
LIBTOOL="LT_SYS_LIBRARY_PATH=':\$(libdir)' $LIBTOOL"

AC_CONFIG_FILES([Makefile mcax.pc])
AC_OUTPUT

AS_ECHO(["
mcax $PACKAGE_VERSION
  prefix: $prefix
  compiler: $CC $CFLAGS
  link-time optimisation: $enable_lto
  tests: $tests
  man pages: $man_pages
  NIXL plugin: $nixl_plugin
  components:$mcax_component_summary
"])
