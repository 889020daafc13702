"""Prefill and decode with unequal tensor parallelism: tensor_parallel.py [PREFILL-RANKS DECODE-RANKS]

The ranks of each side divide the attention heads among them. A decode rank reads its own heads from every prefill rank
that has some, straight into its pages. That is one call for each such rank, whatever the number of layers and tokens.
"""

import multiprocessing
import sys
from typing import Any

import numpy as np

import mcax

LAYERS, PAGES, TOKENS, HEADS, HEAD_SIZE = 32, 8, 16, 8, 64
PREFILL_PAGES, DECODE_PAGES = [5, 2, 7], [0, 1, 4]  # where each side keeps the request
TAG_KEY, TAG_RESULT = range(2)


def heads_of(rank: int, ranks: int) -> range:
    return range(rank * HEADS // ranks, (rank + 1) * HEADS // ranks)


def make_cache(heads: range) -> list[Any]:
    return [np.zeros((PAGES, TOKENS, len(heads), HEAD_SIZE), np.float16) for _ in range(LAYERS)]


def keys_and_values(layer: int, heads: range) -> Any:
    """Stands in for the model: returns the request's pages in one layer, for these heads."""
    return np.random.default_rng(layer).random((len(PREFILL_PAGES), TOKENS, HEADS, HEAD_SIZE)).astype("f2")[:, :, heads]


def prefill(router_address: str, heads: range) -> None:
    layers = make_cache(heads)
    for index, layer in enumerate(layers):
        layer[PREFILL_PAGES] = keys_and_values(index, heads)
    with mcax.Context() as ctx, ctx.register(layers) as cache:
        router = ctx.connect(router_address)
        ctx.send_object(router, (cache.key, heads), TAG_KEY)
        ctx.recv(TAG_RESULT, router)  # the decode ranks read meanwhile


def decode(router_address: str, ours: range, prefill_caches: list[tuple[str, range]]) -> None:
    layers, sources = make_cache(ours), 0
    with mcax.Context() as ctx, ctx.register(layers, readable=False) as cache:
        with ctx.transfer() as transfer:
            for key, theirs in prefill_caches:
                if common := range(max(ours.start, theirs.start), min(ours.stop, theirs.stop)):
                    heads = mcax.HeadSlice(
                        count=len(common),
                        local_heads=len(ours),
                        local_start=common.start - ours.start,
                        remote_heads=len(theirs),
                        remote_start=common.start - theirs.start,
                        rows=TOKENS,
                    )
                    remote, page_bytes = ctx.attach_later(key), layers[0][0].nbytes
                    transfer.get_pages(remote, cache, DECODE_PAGES, PREFILL_PAGES, page_bytes, heads=heads)
                    sources += 1
        is_right = all((layer[DECODE_PAGES] == keys_and_values(i, ours)).all() for i, layer in enumerate(layers))
        result = f"heads {ours[0]} to {ours[-1]}: {'right' if is_right else 'WRONG'}, from {sources} of the ranks"
        ctx.send_object(ctx.connect(router_address), result, TAG_RESULT)


def route(prefill_ranks: int, decode_ranks: int) -> None:
    spawn, processes = multiprocessing.get_context("spawn"), []
    with mcax.Context() as ctx:
        for rank in range(prefill_ranks):
            processes.append(spawn.Process(target=prefill, args=(ctx.address, heads_of(rank, prefill_ranks))))
            processes[-1].start()
        caches = dict(ctx.recv_object(TAG_KEY, timeout=60) for _ in range(prefill_ranks))

        for rank in range(decode_ranks):
            arguments = ctx.address, heads_of(rank, decode_ranks), list(caches.values())
            processes.append(spawn.Process(target=decode, args=arguments))
            processes[-1].start()
        print(*sorted(ctx.recv_object(TAG_RESULT, timeout=60).value for _ in range(decode_ranks)), sep="\n")

        for peer in caches:
            ctx.send(peer, b"", TAG_RESULT)
        for process in processes:
            process.join()


if __name__ == "__main__":
    counts = sys.argv[1:] or ["4", "2"]
    if len(counts) != 2 or not all(count.isdecimal() and 1 <= int(count) <= HEADS for count in counts):
        sys.exit(f"usage: tensor_parallel.py [PREFILL-RANKS DECODE-RANKS], each from 1 to {HEADS}")
    route(int(counts[0]), int(counts[1]))
