#!/bin/sh
# Checks that the reference in docs/parameters.md matches the tables of parameters and counters in the code.
set -eu
page=$MCAX_TEST_SRCDIR/docs/parameters.md

regenerate() {
    "$MCAX_TEST_SRCDIR/contrib/parameter-reference" "$MCAX_TEST_BUILDDIR/framework/tools/mcax" "$1"
}

if ! regenerate "$page" | diff -u "$page" -; then
    echo "docs/parameters.md is stale; run 'make parameter-reference'" >&2
    exit 1
fi

# A row that is deleted from the page must come back, which shows that the rows are generated from the tables.
grep -q '^| .verbose. |' "$page"
grep -v '^| .verbose. |' "$page" | regenerate - | cmp "$page" -
