# MCAX_OPTIONAL(NAME, DESCRIPTION, CHECKS, [TAKES-FOLDER])
# -------------------------------------------------------
# Declares an optional part of the build. CHECKS is shell code that looks for its dependencies, and sets $missing to the
# reason if one is absent. The part is then left out or, under --with-NAME, configure fails. --without-NAME skips
# CHECKS. If TAKES-FOLDER is not empty, --with-NAME=FOLDER is allowed too, and CHECKS can read FOLDER from $folder.
#
# Defines the Automake conditional WITH_<NAME>, and sets $outcome to "yes" or to "no (REASON)".
AC_DEFUN([MCAX_OPTIONAL], [
    AC_ARG_WITH([$1], [AS_HELP_STRING([--with-$1], [$2 @<:@default: where it can be built@:>@])])
    missing= folder=
    m4_ifval([$4], [AS_CASE([$with_$1], [yes | no | ""], [], [folder=$with_$1 with_$1=yes])])
    AS_CASE([$with_$1],
        [no], [missing="--without-$1 was given"],
        [yes | ""], [$3],
        [AC_MSG_ERROR([--with-$1 takes no value; name unusual folders in PKG_CONFIG_PATH, CPPFLAGS or LDFLAGS])])

    AS_IF([test -z "$missing"], [outcome=yes],
        [test "$with_$1" = yes], [AC_MSG_ERROR([--with-$1 was given, but $missing])],
        [outcome="no ($missing)"])
    AM_CONDITIONAL(m4_toupper([WITH_$1]), [test "$outcome" = yes])
])

# MCAX_COMPONENT(NAME, DESCRIPTION, CHECKS, [TAKES-FOLDER])
# --------------------------------------------------------
# MCAX_OPTIONAL for components/NAME. It also adds a line to $mcax_component_summary, and the folder of the
# uninstalled plugin to BUILT_COMPONENT_PATH.
AC_DEFUN([MCAX_COMPONENT], [
    MCAX_OPTIONAL($@)
    AS_IF([test "$outcome" = yes],
        [BUILT_COMPONENT_PATH="${BUILT_COMPONENT_PATH:+$BUILT_COMPONENT_PATH:}\$(abs_builddir)/components/$1/.libs"])
    mcax_component_summary="$mcax_component_summary
    $1: $outcome"
    AC_SUBST([BUILT_COMPONENT_PATH])
])
