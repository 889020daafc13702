# MCAX_RELATIVE_PATH(VARIABLE, FROM, TO)
# -------------------------------------
# Substitutes VARIABLE with the relative path from one installation folder to another, such as ../etc.
AC_DEFUN([MCAX_RELATIVE_PATH], [
    $1=$(
        test "$prefix" != NONE || prefix=$ac_default_prefix
        test "$exec_prefix" != NONE || exec_prefix=$prefix
        from="$2" to="$3"
        # A folder is defined by way of others, as docdir is by datarootdir, and that by prefix.
        for level in 1 2 3 4; do
            eval "from=\"$from\" to=\"$to\""
        done
        realpath --canonicalize-missing --no-symlinks --relative-to="$from/" "$to/"
    ) || AC_MSG_ERROR([cannot compute the relative path from $2 to $3])
    AC_SUBST([$1])
])
