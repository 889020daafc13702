"""Regions of many buffers: pages in every layer, slices of heads, and strides."""

import gc
import weakref

import numpy as np
import pytest
from peers import attach_to_child, on_every_btl, wait_for_disconnect

import mcax

LAYERS, PAGES, TOKENS, HEADS, HEAD_SIZE = 6, 10, 4, 8, 16
PAGE_BYTES = TOKENS * HEADS * HEAD_SIZE * 4


def numbered():
    return np.arange(LAYERS * PAGES * PAGE_BYTES // 4, dtype=np.int32).reshape(LAYERS, PAGES, TOKENS, HEADS, HEAD_SIZE)


def separate(cache):
    return [layer.copy() for layer in cache]


def serve_layers(ctx, parent):
    layers = {f"layer {i}": layer for i, layer in enumerate(separate(numbered()))}
    ctx.send(parent, ctx.register(layers, writable=True).key.encode())
    wait_for_disconnect(ctx, parent)


@on_every_btl
def test_pages_and_heads_move_in_every_layer(ctx, start):
    remote, theirs = attach_to_child(ctx, start(serve_layers)), numbered()
    assert (remote.buffer_count, remote.size) == (LAYERS, theirs.nbytes)

    expected = np.zeros_like(theirs[:, :4])
    ours = separate(expected)
    remote.get_pages(ours, [3, 0], [9, 2], PAGE_BYTES)
    expected[:, [3, 0]] = theirs[:, [9, 2]]
    assert np.array_equal(ours, expected)

    expected = np.zeros_like(theirs[:, :3, :, :4])
    ours = separate(expected)
    heads = mcax.HeadSlice(count=2, local_heads=4, remote_heads=HEADS, local_start=1, remote_start=5, rows=TOKENS)
    with ctx.register(ours, readable=False) as pool:
        remote.get_pages(pool, [2, 1], [0, 9], PAGE_BYTES // 2, heads=heads)
        expected[:, [2, 1], :, 1:3] = theirs[:, [0, 9], :, 5:7]
        assert np.array_equal(ours, expected)
        remote.put_pages(pool, [2], [4], PAGE_BYTES // 2, heads=heads)
        theirs[:, 4, :, 5:7] = theirs[:, 0, :, 5:7]

    everything = separate(np.zeros_like(theirs))
    remote.get(everything)
    assert np.array_equal(everything, theirs)


@pytest.fixture
def remote(ctx):
    return ctx.attach(ctx.register(separate(numbered())).key)


def test_some_layers_are_chosen(remote):
    one, four = np.zeros_like(numbered()[0]), separate(np.zeros_like(numbered()[:4]))
    remote.get_pages(one, [1], [2], PAGE_BYTES, remote_layers=range(5, 6))
    assert np.array_equal(one[1], numbered()[5, 2])
    remote.get_pages(four, [0], [3], PAGE_BYTES, local_layers=range(0), remote_layers=range(0))
    assert not np.any(four)
    remote.get_pages(four, [0], [3], PAGE_BYTES, local_layers=range(1, 4), remote_layers=range(0, 6, 2))
    assert np.array_equal(np.array(four)[1:, 0], numbered()[::2, 3]) and not four[0].any()


def test_heads_of_one_buffer_whose_heads_come_before_its_tokens(ctx):
    theirs = numbered()[0].transpose(0, 2, 1, 3).copy()
    ours = np.zeros_like(theirs[:, :2])
    heads = mcax.HeadSlice(count=2, local_heads=2, remote_heads=HEADS, remote_start=6, rows=1)
    ctx.attach(ctx.register(theirs).key).get_pages(ours, range(PAGES), range(PAGES), ours[0].nbytes, heads=heads)
    assert np.array_equal(ours, theirs[:, 6:])


def heads(**fields):
    return {"heads": mcax.HeadSlice(**{"count": 1, "rows": 1, "local_heads": HEADS, "remote_heads": HEADS} | fields)}


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "error", "words"),
    [
        ([0, PAGES], [0, 1], {}, mcax.DeniedError, "local buffer: its page id is 10, and a layer there has 10 pages"),
        ([0, 1], [0, PAGES], {}, mcax.DeniedError, r"`remote_ids\[1\]` lies outside the region"),
        ([0], [5], heads(remote_heads=2 * HEADS), mcax.DeniedError, "has 5 pages"),
        ([0], [0], {"local_layers": range(2)}, mcax.InvalidError, "has 2 layers and the remote 6"),
        ([0], [0], {"remote_layers": range(1, 7)}, mcax.DeniedError, "the region has 6 layers"),
        ([0], [0], {"local_layers": range(-1, 5)}, mcax.DeniedError, "`local_layers`"),
        ([0], [0], {"local_layers": [0]}, mcax.InvalidError, "ascending range"),
        (
            [0],
            [0],
            heads(remote_heads=6),
            mcax.InvalidError,
            "region .* 1536 bytes that `heads` and `page_bytes` imply",
        ),
        ([0], [0], {"local_layers": range(1)}, mcax.InvalidError, "has 1 layer and"),
        ([0], [0], heads(rows=3), mcax.InvalidError, "does not divide into 3 rows"),
    ],
)
def test_pages_outside_their_layer_move_nothing(remote, ours, theirs, options, error, words):
    pool = separate(np.zeros_like(numbered()))
    with pytest.raises(error, match=words):
        remote.get_pages(pool, ours, theirs, PAGE_BYTES, **options)
    assert not np.any(pool)


@pytest.mark.parametrize("fields", [{"remote_start": HEADS}, {"local_start": -1}, {"rows": 0}])
def test_a_head_slice_is_checked_when_it_is_built(fields):
    with pytest.raises(mcax.InvalidError, match="within both sides"):
        heads(**fields)


def test_only_one_flat_buffer_may_end_in_a_part_of_a_page(ctx):
    flat, layers = (ctx.attach(ctx.register(each).key) for each in (b"abcdefghij", [b"abcdefghij"] * 2))
    out = bytearray(b".....")
    with pytest.raises(mcax.InvalidError, match="local buffer has 5 bytes, which is not a whole number"):
        flat.get_pages(out, [0], [1], 4, heads=mcax.HeadSlice(count=1, local_heads=2, remote_heads=1, rows=1))
    with pytest.raises(mcax.InvalidError, match="local buffer has 5 bytes"):
        layers.get_pages([out, out], [0], [1], 2)
    with pytest.raises(mcax.InvalidError, match="region has 10 bytes"):
        layers.get_pages(out, [0], [1], 4, remote_layers=range(1))
    assert out == b"....."
    flat.get_pages(out, [0], [1], 4)
    assert out == b"efgh."


def test_unfit_layers_are_refused_by_name(ctx, remote):
    with pytest.raises(mcax.InvalidError, match="local buffer consists of buffers of different sizes"):
        remote.get_pages([bytearray(8 + i) for i in range(LAYERS)], [0], [0], 1)
    with pytest.raises(mcax.InvalidError, match="region consists of buffers of different sizes"):
        ctx.attach(ctx.register([bytes(4), bytes(8)]).key).get_pages([bytearray(4), bytearray(4)], [0], [0], 1)
    with pytest.raises(mcax.InvalidError, match=r"`buffer\['b'\]` \(ndarray\) is not contiguous"):
        ctx.register({"a": bytes(4), "b": np.zeros(8)[::2]})
    read_only = ctx.register([bytearray(4), bytes(4)])
    for write in remote.get, lambda region: ctx.register(region, writable=True):
        with pytest.raises(mcax.InvalidError, match=r"buffer\[1\] is read-only"):
            write(read_only)
    read_only.close()
    with pytest.raises(mcax.InvalidError, match="region that is closed"):
        remote.put(read_only)
    with pytest.raises(mcax.DeniedError):
        ctx.attach(ctx.register(bytes(4), readable=False).key)
    with mcax.Context() as other, pytest.raises(mcax.InvalidError, match="context"):
        remote.get(other.register(bytearray(4)))


def test_spans_with_strides_cross_buffers(ctx):
    remote, out = ctx.attach(ctx.register([b"abcde", b"", b"fghijkl"]).key), bytearray(b"." * 8)
    remote.get_spans(out, [0], [1], 1, strides=[(2, 1, 1), (3, 2, 4)])
    assert out == b"bcfgjk.."
    with pytest.raises(mcax.DeniedError):
        remote.get_spans(out, [0], [0], 1, strides=[(4, 1, 4)])
    with pytest.raises(mcax.InvalidError):
        remote.get_spans(out, [0], [0], 1, strides=[(9, 1, 1)])
    with pytest.raises(mcax.InvalidError, match="`strides` must be three integers"):
        remote.get_spans(out, [0], [0], 1, strides=[(2, -1, 1)])
    with pytest.raises(mcax.DeniedError, match="the region of 12 bytes: it has the offset -3 and the size 2"):
        remote.get_spans(out, [0], [-3], [2])
    assert out == b"bcfgjk.."


class CountedExports:
    count = 0

    def __init__(self, array):
        self.array = array

    def __dlpack__(self):
        CountedExports.count += 1
        return self.array.__dlpack__()


def test_a_region_is_not_exported_again(ctx):
    ours = separate(np.zeros_like(numbered()))
    pool, source = (ctx.register([CountedExports(layer) for layer in side]) for side in (ours, separate(numbered())))
    exports = CountedExports.count
    for page in range(PAGES):
        with ctx.register(source) as request:
            remote = ctx.attach(request.key)
            remote.get_pages(pool, [page], [page], PAGE_BYTES)
        with pytest.raises(mcax.RevokedError):
            remote.get_pages(pool, [0], [1], PAGE_BYTES)
    assert np.array_equal(ours, numbered()) and CountedExports.count == exports


@pytest.mark.parametrize("settings", [{"max_regions": 4}], indirect=True)
def test_buffers_that_are_not_registered_are_released_with_their_operation(ctx, remote):
    for _ in range(10):
        pool = separate(numbered())
        alive = weakref.ref(pool[0])
        remote.get_pages(pool, [0], [0], PAGE_BYTES)
        del pool
        assert alive() is None


def test_buffers_last_until_their_last_region_or_the_context_closes():
    with mcax.Context() as ctx:
        layers = separate(numbered())
        alive, first = weakref.ref(layers[0]), ctx.register(layers)
        second = ctx.register(first)
        del layers
        first.close()
        gc.collect()
        assert alive() is not None
    assert alive() is None and second.size == numbered().nbytes
