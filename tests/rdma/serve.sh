#!/usr/bin/env bash
# `mcax serve` maps its file read-only, which UCX cannot register. That is normal, so only `mcax fetch` mentions it.
set -euxo pipefail
cd "$(mktemp -d)"
head -c 1500000 /dev/urandom >file
mcax serve file 2>served | mcax fetch copy 2>fetched
cat served fetched
cmp file copy
grep -F 'by ucx:messages' fetched
grep -E 'through the RDMA adapter in messages.* normal for a served file' fetched
[[ $(cat served fetched | grep -cE 'warning|writable') == 0 ]]
