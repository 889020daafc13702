# MCAX_LOADED_LIBRARY(PREFIX, MODULE, OLDEST-VERSION, DEBIAN-PACKAGE)
# -------------------------------------------------------------------
# Use this as the CHECKS of a component that loads its library with dlopen instead of linking it. Looks for pkg-config's
# MODULE, and sets $missing if it is absent or too old. Substitutes PREFIX_CPPFLAGS, for its headers, and
# PREFIX_RUNPATH, the linker flags that let dlopen find it. Those are empty if the library is in a system folder.
AC_DEFUN([MCAX_LOADED_LIBRARY], [
    PKG_CHECK_EXISTS([$2 >= $3],
        [$1_CPPFLAGS=$($PKG_CONFIG --cflags-only-I $2 | sed -E 's/(^| )-I/\1-isystem/g')
         $1_RUNPATH=$($PKG_CONFIG --libs-only-L $2 | sed -E 's/(^| )-L/\1-Wl,-rpath,/g')],
        [missing="pkg-config finds no $2 $3 or later; install the Debian package $4, or set PKG_CONFIG_PATH"])
    AC_SUBST([$1_CPPFLAGS])
    AC_SUBST([$1_RUNPATH])
])
