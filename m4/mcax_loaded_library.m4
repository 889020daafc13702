# MCAX_LOADED_LIBRARY(PREFIX, MODULE, OLDEST-VERSION, DEBIAN-PACKAGE)
# -------------------------------------------------------------------
# For the CHECKS of a component that loads its library with dlopen. Substitutes PREFIX_CPPFLAGS for the headers of
# pkg-config's MODULE, and PREFIX_RUNPATH, which is empty where the loader looks anyway.
AC_DEFUN([MCAX_LOADED_LIBRARY], [
    PKG_CHECK_EXISTS([$2 >= $3],
        [$1_CPPFLAGS=$($PKG_CONFIG --cflags-only-I $2 | sed -E 's/(^| )-I/\1-isystem/g')
         $1_RUNPATH=$($PKG_CONFIG --libs-only-L $2 | sed -E 's/(^| )-L/\1-Wl,-rpath,/g')],
        [missing="pkg-config finds no $2 $3 or later; install the Debian package $4, or set PKG_CONFIG_PATH"])
    AC_SUBST([$1_CPPFLAGS])
    AC_SUBST([$1_RUNPATH])
])
