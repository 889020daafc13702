"""A decode process pulls the KV cache of each request from a prefill process, which aborts one and is restarted."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

import mcax

LAYERS, BLOCKS, PAGE_BYTES = 80, 64, 4096
TAG_OFFER, TAG_REQUEST, TAG_PULLED, TAG_ABORT = range(4)


def make_cache(ctx: mcax.Context) -> Any:
    return np.frombuffer(ctx.alloc(LAYERS * BLOCKS * PAGE_BYTES), np.uint32).reshape(LAYERS, BLOCKS, -1)


def pages_of(blocks: Any) -> Any:
    """A block has one page in every layer."""
    return (np.arange(LAYERS)[:, None] * BLOCKS + blocks).ravel()


def keys_and_values(request: int, count: int) -> Any:
    """Stands for the model."""
    return request * 100_000 + np.arange(LAYERS * count).reshape(LAYERS, count, 1)


def prefill(decoder_address: str) -> None:
    with mcax.Context() as ctx:
        cache, regions, random = make_cache(ctx), {}, np.random.default_rng()
        decoder = ctx.connect(decoder_address)

        def compute(message: mcax.Message) -> None:
            request, count = np.frombuffer(message.data, np.int64)
            blocks = random.choice(BLOCKS, count, replace=False)
            cache[:, blocks] = keys_and_values(request, count)
            regions[request] = ctx.register(cache)  # one for each request, so that each can be revoked alone
            ctx.send(decoder, regions[request].key.encode(), TAG_OFFER)
            ctx.send(decoder, blocks, TAG_OFFER)

        def release(message: mcax.Message) -> None:
            regions.pop(np.frombuffer(message.data, np.int64)[0]).close()
            cache[:] = 0  # safe at once, even if the decoder was in the middle of a pull
            if message.tag == TAG_ABORT:
                ctx.send(decoder, b"", TAG_ABORT)

        ctx.on_message(TAG_REQUEST, compute)
        ctx.on_message(TAG_PULLED, release)
        ctx.on_message(TAG_ABORT, release)
        ctx.send(decoder, b"", TAG_OFFER)
        while ctx.transport(decoder):
            ctx.progress(timeout=1)


@contextmanager
def prefill_process(ctx: mcax.Context) -> Iterator[tuple[BaseProcess, mcax.Peer]]:
    process = multiprocessing.get_context("spawn").Process(target=prefill, args=(ctx.address,))
    process.start()
    try:
        yield process, ctx.recv(TAG_OFFER, timeout=60).source
    finally:
        process.kill()
        process.join()


def ask(ctx: mcax.Context, peer: mcax.Peer, request: int, count: int) -> tuple[mcax.Remote, Any]:
    ctx.send(peer, np.array([request, count]), TAG_REQUEST)
    key, blocks = ctx.recv(TAG_OFFER, peer).data or b"", ctx.recv(TAG_OFFER, peer).data
    return ctx.attach(key.decode()), np.frombuffer(blocks, np.int64)


def pull(ctx: mcax.Context, cache: Any, request: int, remote: mcax.Remote, blocks: Any) -> None:
    ours = np.arange(len(blocks))
    try:
        with ctx.transfer() as transfer:
            transfer.get_pages(remote, cache, pages_of(ours), pages_of(blocks), PAGE_BYTES)
            transfer.notify(remote.owner, np.array([request]), TAG_PULLED)
    except (mcax.RevokedError, mcax.PeerLostError) as error:
        print(f"request {request}: {type(error).__name__}")
        return
    if not (cache[:, ours] == keys_and_values(request, len(blocks))).all():
        raise SystemExit(f"request {request}: wrong bytes")
    print(f"request {request}: {LAYERS * len(blocks)} pages by {remote.path}")


def decode() -> None:
    with mcax.Context() as ctx:
        cache = make_cache(ctx)
        with prefill_process(ctx) as (process, peer):
            pull(ctx, cache, 1, *ask(ctx, peer, 1, 16))

            offer = ask(ctx, peer, 2, 8)
            ctx.send(peer, np.array([2]), TAG_ABORT)
            ctx.recv(TAG_ABORT, peer)
            pull(ctx, cache, 2, *offer)

            offer = ask(ctx, peer, 3, 32)
            ctx.on_peer_lost(lambda _: print("the prefill process is lost"))
            process.kill()
            ctx.progress(timeout=None)
            pull(ctx, cache, 3, *offer)

        with prefill_process(ctx) as (process, peer):
            pull(ctx, cache, 3, *ask(ctx, peer, 3, 32))


if __name__ == "__main__":
    decode()
