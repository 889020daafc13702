#!/bin/sh
# The reference in docs/parameters.md says what the tables say.
set -eu
page=$MCAX_TEST_SRCDIR/docs/parameters.md

regenerate() {
    "$MCAX_TEST_SRCDIR/contrib/parameter-reference" "$MCAX_TEST_BUILDDIR/framework/tools/mcax" "$1"
}

if ! regenerate "$page" | diff -u "$page" -; then
    echo "docs/parameters.md is stale; run 'make parameter-reference'" >&2
    exit 1
fi

# The rows come from the tables, and not from the page itself.
grep -q '^| .verbose. |' "$page"
grep -v '^| .verbose. |' "$page" | regenerate - | cmp "$page" -
