# MCAX_REQUIRE(DEBIAN-PACKAGE, HEADER, [LIBRARY, FUNCTION])
# --------------------------------------------------------
# Fails, naming the package, unless the header compiles and the library links. Does not add to LIBS.
AC_DEFUN([MCAX_REQUIRE], [
    AC_CHECK_HEADER([$2], [], [AC_MSG_ERROR([$2 is missing; install the Debian package $1])])
    m4_ifval([$3], [AC_CHECK_LIB([$3], [$4], [:], [AC_MSG_ERROR([lib$3 is missing; install the Debian package $1])])])
])
