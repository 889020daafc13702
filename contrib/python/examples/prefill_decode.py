"""A decode process reads each request's KV pages from a prefill process.

Each side has a separate tensor for each of 80 layers, as inference engines do. One key covers all of them, and one
get_pages call moves a request's pages in every layer. NumPy stands in for PyTorch, whose CPU and CUDA tensors are
passed in the same way.

The prefill process aborts the second request before it is read. It is killed during the third, and restarted.
"""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

import mcax

LAYERS, PAGES, PAGE_BYTES = 80, 64, 4096
TAG_READY, TAG_REQUEST, TAG_READ_DONE, TAG_ABORT = range(4)


def make_cache(ctx: mcax.Context) -> list[Any]:
    """Any memory would do, but a peer on this machine reads memory from `alloc` fastest."""
    return [np.frombuffer(ctx.alloc(PAGES * PAGE_BYTES), np.uint32).reshape(PAGES, -1) for _ in range(LAYERS)]


def keys_and_values(request: int, layer: int, count: int) -> Any:
    """Stands in for the model: returns the contents of a request's pages in one layer."""
    return request * 100_000 + layer * PAGES + np.arange(count)[:, None]


def prefill(decoder_address: str) -> None:
    with mcax.Context() as ctx:
        layers, requests, random = make_cache(ctx), {}, np.random.default_rng()
        cache, decoder = ctx.register(layers), ctx.connect(decoder_address)

        def compute(message: mcax.Message) -> None:
            request, count = np.frombuffer(message.data, np.int64)
            pages = random.choice(PAGES, count, replace=False)
            for index, layer in enumerate(layers):
                layer[pages] = keys_and_values(request, index, count)
            region = ctx.register(cache)  # a key for each request, so that each can be revoked alone
            requests[request] = region, pages
            ctx.send_object(decoder, (region.key, pages), TAG_READY)

        def release(message: mcax.Message) -> None:
            region, pages = requests.pop(np.frombuffer(message.data, np.int64)[0])
            region.close()
            for layer in layers:
                layer[pages] = 0  # safe once the region is closed, even if the decoder was in the middle of a read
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


class Decoder:
    def __init__(self, ctx: mcax.Context) -> None:
        self.ctx, self.layers = ctx, make_cache(ctx)
        self.cache = ctx.register(self.layers, readable=False)  # so that its tensors are not inspected for each read

    def request_prefill(self, peer: mcax.Peer, request: int, count: int) -> tuple[mcax.Remote, Any]:
        self.ctx.send(peer, np.array([request, count]), TAG_REQUEST)
        key, pages = self.ctx.recv_object(TAG_READY, peer).value
        return self.ctx.attach(key), pages

    def read_cache(self, request: int, remote: mcax.Remote, their_pages: Any) -> None:
        our_pages = np.arange(len(their_pages))
        try:
            with self.ctx.transfer() as transfer:
                transfer.get_pages(remote, self.cache, our_pages, their_pages, PAGE_BYTES)
                transfer.notify(remote.owner, np.array([request]), TAG_READ_DONE)
        except (mcax.RevokedError, mcax.PeerLostError) as error:
            print(f"request {request}: {type(error).__name__}")
            return
        for index, layer in enumerate(self.layers):
            if not (layer[our_pages] == keys_and_values(request, index, len(our_pages))).all():
                raise SystemExit(f"request {request}: wrong bytes in layer {index}")
        print(f"request {request}: {LAYERS * len(our_pages)} pages by {remote.path}")


def decode() -> None:
    with mcax.Context() as ctx:
        decoder = Decoder(ctx)
        with prefill_process(ctx) as (process, peer):
            decoder.read_cache(1, *decoder.request_prefill(peer, 1, 16))

            reply = decoder.request_prefill(peer, 2, 8)
            ctx.send(peer, np.array([2]), TAG_ABORT)
            ctx.recv(TAG_ABORT, peer)
            decoder.read_cache(2, *reply)

            reply = decoder.request_prefill(peer, 3, 32)
            ctx.on_peer_lost(lambda _: print("the prefill process is lost"))
            process.kill()
            ctx.progress(timeout=None)
            decoder.read_cache(3, *reply)

        with prefill_process(ctx) as (process, peer):
            decoder.read_cache(3, *decoder.request_prefill(peer, 3, 32))


if __name__ == "__main__":
    decode()
