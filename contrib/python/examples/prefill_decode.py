"""A decode process reads each request's KV pages from a prefill process.

Each side keeps all its pages in one flat pool, a single allocation that is indexed by layer and block. So one region,
and one get_pages call, cover every layer. An engine with a separate tensor for each layer would need a region for each.

The second request is aborted before it is read. The prefill process is killed during the third, and restarted.
"""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

import mcax

LAYERS, BLOCKS, PAGE_BYTES = 80, 64, 4096
TAG_READY, TAG_REQUEST, TAG_READ_DONE, TAG_ABORT = range(4)


def make_pool(ctx: mcax.Context) -> Any:
    return np.frombuffer(ctx.alloc(LAYERS * BLOCKS * PAGE_BYTES), np.uint32).reshape(LAYERS, BLOCKS, -1)


def pages_of(blocks: Any) -> Any:
    """Returns the pool's page ids for these blocks. A block has one page in every layer."""
    return (np.arange(LAYERS)[:, None] * BLOCKS + blocks).ravel()


def keys_and_values(request: int, count: int) -> Any:
    """Stands in for the model: returns the contents of a request's pages."""
    return request * 100_000 + np.arange(LAYERS * count).reshape(LAYERS, count, 1)


def prefill(decoder_address: str) -> None:
    with mcax.Context() as ctx:
        pool, regions, random = make_pool(ctx), {}, np.random.default_rng()
        decoder = ctx.connect(decoder_address)

        def compute(message: mcax.Message) -> None:
            request, count = np.frombuffer(message.data, np.int64)
            blocks = random.choice(BLOCKS, count, replace=False)
            pool[:, blocks] = keys_and_values(request, count)
            regions[request] = ctx.register(pool)  # a region for each request, so that each can be revoked alone
            ctx.send(decoder, regions[request].key.encode(), TAG_READY)
            ctx.send(decoder, blocks, TAG_READY)

        def release(message: mcax.Message) -> None:
            regions.pop(np.frombuffer(message.data, np.int64)[0]).close()
            pool[:] = 0  # safe once the region is closed, even if the decoder was in the middle of a read
            if message.tag == TAG_ABORT:
                ctx.send(decoder, b"", TAG_ABORT)

        ctx.on_message(TAG_REQUEST, compute)
        ctx.on_message(TAG_READ_DONE, release)
        ctx.on_message(TAG_ABORT, release)
        ctx.send(decoder, b"", TAG_READY)
        while ctx.transport(decoder):
            ctx.progress(timeout=1)


@contextmanager
def prefill_process(ctx: mcax.Context) -> Iterator[tuple[BaseProcess, mcax.Peer]]:
    process = multiprocessing.get_context("spawn").Process(target=prefill, args=(ctx.address,))
    process.start()
    try:
        yield process, ctx.recv(TAG_READY, timeout=60).source
    finally:
        process.kill()
        process.join()


def request_prefill(ctx: mcax.Context, peer: mcax.Peer, request: int, count: int) -> tuple[mcax.Remote, Any]:
    ctx.send(peer, np.array([request, count]), TAG_REQUEST)
    key, blocks = ctx.recv(TAG_READY, peer).data or b"", ctx.recv(TAG_READY, peer).data
    return ctx.attach(key.decode()), np.frombuffer(blocks, np.int64)


def read_cache(ctx: mcax.Context, pool: Any, request: int, remote: mcax.Remote, blocks: Any) -> None:
    ours = np.arange(len(blocks))
    try:
        with ctx.transfer() as transfer:
            transfer.get_pages(remote, pool, pages_of(ours), pages_of(blocks), PAGE_BYTES)
            transfer.notify(remote.owner, np.array([request]), TAG_READ_DONE)
    except (mcax.RevokedError, mcax.PeerLostError) as error:
        print(f"request {request}: {type(error).__name__}")
        return
    if not (pool[:, ours] == keys_and_values(request, len(blocks))).all():
        raise SystemExit(f"request {request}: wrong bytes")
    print(f"request {request}: {LAYERS * len(blocks)} pages by {remote.path}")


def decode() -> None:
    with mcax.Context() as ctx:
        pool = make_pool(ctx)
        with prefill_process(ctx) as (process, peer):
            read_cache(ctx, pool, 1, *request_prefill(ctx, peer, 1, 16))

            reply = request_prefill(ctx, peer, 2, 8)
            ctx.send(peer, np.array([2]), TAG_ABORT)
            ctx.recv(TAG_ABORT, peer)
            read_cache(ctx, pool, 2, *reply)

            reply = request_prefill(ctx, peer, 3, 32)
            ctx.on_peer_lost(lambda _: print("the prefill process is lost"))
            process.kill()
            ctx.progress(timeout=None)
            read_cache(ctx, pool, 3, *reply)

        with prefill_process(ctx) as (process, peer):
            read_cache(ctx, pool, 3, *request_prefill(ctx, peer, 3, 32))


if __name__ == "__main__":
    decode()
