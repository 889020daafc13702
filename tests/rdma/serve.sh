#!/usr/bin/env bash
# `mcax serve` maps its file read-only, which UCX cannot register. Both tools must say so, and the copy must be right.
set -euxo pipefail
cd "$(mktemp -d)"
head -c 1500000 /dev/urandom >file
mcax serve file 2>served | mcax fetch copy 2>fetched
cat served fetched
cmp file copy
grep -F 'by ucx:messages' fetched
grep -F 'why not a direct path: the memory is read-only' fetched
[[ $(grep -c 'warning: .* the memory is read-only' served) == 1 ]]
