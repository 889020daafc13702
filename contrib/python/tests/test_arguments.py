"""Integers of any library are taken by their value, and a wrong argument's error has its name and the remedy."""

import numpy as np
import pytest
import torch

import mcax
from mcax import _core


@pytest.mark.parametrize("number", [np.uint8, np.int32, np.int64, np.uint64, np.array, torch.tensor])
def test_any_integer_is_taken_by_its_value(ctx, me, number):
    theirs = np.arange(4096, dtype=np.int64).reshape(4, 16, 8, 8)
    region, ours = ctx.register(theirs, writable=True), np.zeros((1, 16, 2, 8), np.int64)
    remote, fields = ctx.attach(region.key), {"count": 2, "local_heads": 2, "remote_heads": 8, "rows": 16}
    heads = mcax.HeadSlice(remote_start=number(4), **{name: number(value) for name, value in fields.items()})
    remote.get_pages(ours, [number(0)], [number(3)], ours.nbytes, heads=heads)
    assert np.array_equal(ours[0], theirs[3, :, 4:6])
    remote.get_spans(ours, [0], [8], number(8), strides=[(number(2), number(8), number(248))])
    assert list(ours.flat[:2]) == [1, 32]
    remote.get([ours], number(248))
    assert ours.flat[0] == 31
    assert remote.atomic(number(8), "add", number(2), width=number(8)) == 1
    assert region.wait_signal(number(8), number(1)) == 3

    seen = []
    ctx.on_message(number(7), seen.append)
    ctx.send(me, b"", number(7))
    assert ctx.progress(60, limit=number(1)) and seen[0].tag == 7


@pytest.mark.parametrize("number", [np.int32, np.uint64])
def test_a_shard_beyond_4_gib_does_not_wrap(ctx, number):
    """Of the published array, only two pages are ever touched."""
    theirs, ours = np.zeros((4098, 1 << 20), np.uint8)[:, :1], np.zeros((1, 1), np.uint8)
    theirs[1], theirs[4097] = 1, 7
    shard = mcax.Shard(*map(number, (0, 4097, 4098)))
    ctx.attach(ctx.publish({"a": theirs}).key).get_state_dict({"a": ours}, {"a": shard})
    assert ours == 7


def test_the_extension_checks_its_columns_itself():
    one, side = memoryview(np.zeros(1, int)), (1, 8, 8, 0)
    assert _core.build_spans(one, one, np.int64(8), side, side) == (np.array([0, 0, 8]).tobytes(), None)
    for bad in np.int64(0), np.zeros(2, int), np.zeros((1, 1), int), np.zeros(1, complex):
        for columns in (memoryview(bad), one, 8), (one, memoryview(bad), 8), (one, one, memoryview(bad)):
            with pytest.raises(mcax.InvalidError, match="flat arrays"):
                _core.build_spans(*columns, side, side)


def test_a_mask_may_be_a_complement(ctx, me):
    ctx.send(me, b"", 0xAB << 56 | 5)
    assert ctx.probe(5, mask=~(0xFF << 56), timeout=60) and not ctx.probe(4, mask=~(0xFF << 56))
    assert ctx.discard(5, mask=~(0xFF << 56)) == 1


def test_errors_give_the_cause_and_the_remedy(ctx, me):
    out, tensors = np.zeros(8, np.uint8), {"w": np.zeros(8, np.uint8)}
    region = ctx.register(out)
    remote, published = ctx.attach(region.key), ctx.attach(ctx.publish(tensors).key)
    invalid, denied = mcax.InvalidError, mcax.DeniedError
    for call, error, words in [
        (lambda: remote.get_pages(out, [0], [0], 8, heads=(4, 6)), TypeError, "`heads` must be a HeadSlice, not tuple"),
        (lambda: mcax.HeadSlice(count=1, local_heads=1, remote_heads=1), TypeError, "rows"),
        (lambda: mcax.HeadSlice(count=1.0, local_heads=1, remote_heads=1, rows=1), TypeError, "`count`"),
        (lambda: published.get_state_dict(tensors, mcax.Shard(0, 0, 8)), TypeError, "must map names to shards"),
        (lambda: published.get_state_dict(tensors, {"w": slice(8)}), TypeError, "pass mcax.Shard"),
        (lambda: published.get_state_dict(tensors, {"w": mcax.Shard(0, 0, None)}), TypeError, "stop`.*catalog"),
        (lambda: remote.get([out], -8), invalid, "`offset` must be from 0"),
        (lambda: remote.get([out], 1), denied, "`out` has 8 bytes, which at `offset` 1"),
        (lambda: ctx.send(ctx.address, b""), TypeError, "`peer` must be an integer, not str.*ctx.connect"),
        (lambda: ctx.transfer().notify(remote), TypeError, "not Remote.*remote.owner"),
        (lambda: ctx.recv("req-1"), TypeError, "`tag` must be an integer, not str"),
        (lambda: ctx.probe(mask=1 << 64), invalid, "`mask`"),
        (lambda: remote.get_pages(out, [0], [0], 8.0), TypeError, "`page_bytes` must be an integer, not float"),
        (lambda: ctx.send(me, region.key), TypeError, r"pass its encode\(\)"),
        (lambda: ctx.register(tensors.values()), TypeError, r"pass list\(\) of it"),
        (lambda: ctx.register([(out, out)]), TypeError, "one flat list"),
        (lambda: ctx.publish({"model": tensors, "step": 3}), TypeError, "flat dict of tensors.*send_object"),
        (lambda: ctx.send_object(me, [region]), TypeError, "send region.key"),
        (lambda: remote.get_pages(out, [0, 1.0], [0, 1], 4), TypeError, r"`local_ids\[1\]` .* not float"),
        (lambda: remote.get_pages(out, [True], [0], 4), TypeError, "not bool"),
        (lambda: remote.get_pages(out, np.zeros(1), [0], 4), invalid, "has the type float64"),
        (lambda: remote.get_pages(out, torch.ones(1) > 0, [0], 4), invalid, "has the type bool.*flatnonzero"),
        (lambda: remote.get_pages(out, np.zeros((1, 2), int), [0], 4), invalid, r"has the shape \(1, 2\)"),
        (lambda: remote.get_pages(out, [0, 0], [0, 1], 8), denied, r"`remote_ids\[1\]`.* 1 page of"),
    ]:
        with pytest.raises(error, match=words):
            call()
