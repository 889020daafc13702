"""Publishing named tensors, and reading them, or shards of them, into any layout."""

import asyncio
import struct
import threading

import numpy as np
import pytest
import torch
from peers import on_paths_that_need_the_owner, publish_arrays

import mcax


def make_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Module()
    model.embedding, model.head = torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50, bias=False)
    model.head.weight = model.embedding.weight
    model.convolution, model.norm = torch.nn.Conv2d(3, 5, 4), torch.nn.BatchNorm1d(4)
    model.norm.num_batches_tracked.fill_(seed)
    model.wide = torch.nn.Parameter(torch.randn(6, 9).bfloat16())
    model.register_buffer("mask", torch.rand(7) > 0.5)
    model.register_buffer("empty", torch.empty(0, 3))
    return model


def with_other_layouts(model):
    model.wide.data = model.wide.data.t().contiguous().t()
    model.convolution.to(memory_format=torch.channels_last)
    return model


@pytest.mark.parametrize("change_theirs", [False, True])
@pytest.mark.parametrize("change_ours", [False, True])
def test_a_model_is_filled_in_place_whatever_the_layouts(ctx, change_theirs, change_ours):
    theirs = with_other_layouts(make_model(1)) if change_theirs else make_model(1)
    ours = with_other_layouts(make_model(2)) if change_ours else make_model(2)
    strides = [tensor.stride() for tensor in ours.state_dict().values()]
    with ctx.publish(theirs.state_dict(keep_vars=True)) as region:
        ctx.attach(region.key).get_state_dict(ours.state_dict(keep_vars=True))
    for name, tensor in ours.state_dict().items():
        assert torch.equal(tensor, theirs.state_dict()[name]), name
    assert [tensor.stride() for tensor in ours.state_dict().values()] == strides


def test_tied_tensors_are_published_once_and_may_be_read_apart(ctx):
    weight = np.arange(100_000)
    ours = {"a": np.zeros_like(weight), "b": torch.zeros(100_000, dtype=torch.int64)}
    region = ctx.publish({"a": weight, "b": weight[:], "unread": np.zeros(1, bool)})
    remote = ctx.attach(region.key)
    remote.get_state_dict(ours)
    assert region.size < weight.nbytes + 1000 and (ours["a"] == weight).all() and (ours["b"].numpy() == weight).all()
    assert remote.catalog() == {"a": ((100_000,), "int64"), "b": ((100_000,), "int64"), "unread": ((1,), "bool")}


def random_layout(random, shape):
    """Returns zeros with the dimensions in a random order in memory, some with gaps, and the memory around them."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 2], len(shape))
    whole = np.zeros([shape[dim] * steps[dim] for dim in order], np.int16)
    return whole.transpose(np.argsort(order))[(..., *(slice(None, None, step) for step in steps))], whole


def test_random_shards_and_layouts_agree_with_numpy(ctx):
    random = np.random.default_rng(15)
    for round_number in range(300):
        shape = random.integers(1, 5, random.integers(1, 8))
        theirs, _ = random_layout(random, shape)
        theirs[...] = random.integers(1, 1000, shape)
        dim = int(random.integers(-len(shape), len(shape)))
        start, stop = sorted(random.integers(0, shape[dim] + 1, 2))
        expected = theirs.take(range(start, stop), dim)
        ours, whole = random_layout(random, expected.shape)
        with ctx.publish({"w": theirs}) as region:
            # A memoryview cannot be staged, so it takes the strides as they are.
            out = memoryview(ours) if round_number % 2 else ours
            ctx.attach(region.key).get_state_dict({"w": out}, {"w": mcax.Shard(dim, start, stop)})
        assert np.array_equal(ours, expected) and np.count_nonzero(whole) == expected.size


@pytest.mark.parametrize(
    ("tensor", "shards", "words"),
    [
        (torch.zeros(3, 2), {}, r"'w' has the shape \(3, 2\) here, but is published with the shape \(2, 3\)"),
        (torch.zeros(2, 3, dtype=torch.int32), {}, "'w' is int32 here, but is published as float32"),
        (np.zeros((2, 3), ">f4"), {}, "'w' is >f here"),
        (torch.zeros(2, 1), {"w": mcax.Shard(1, 0, 2)}, r"Shard\(dim=1, start=0, stop=2\) has the shape \(2, 2\)"),
        (torch.zeros(2, 2), {"w": mcax.Shard(1, 2, 4)}, "which has no Shard"),
        (torch.zeros(2, 3), {"w": mcax.Shard(2, 0, 1)}, "which has no Shard"),
        (torch.zeros(2, 3), {"typo": mcax.Shard(0, 0, 1)}, "`shards` names 'typo'"),
        (torch.zeros(1, 3).expand(2, 3), {}, "elements overlap"),
        (np.zeros((2, 3), "f4")[::-1], {}, "negative stride"),
        (np.frombuffer(bytes(24), "f4").reshape(2, 3), {}, "read-only"),
    ],
)
def test_a_misfit_is_refused_before_any_tensor_changes(ctx, tensor, shards, words):
    remote, first = ctx.attach(ctx.publish({"first": torch.ones(4), "w": torch.ones(2, 3)}).key), torch.zeros(4)
    with pytest.raises(mcax.InvalidError, match=words):
        remote.get_state_dict({"first": first, "w": tensor}, shards)
    assert not first.any()


def test_other_refusals(ctx):
    with pytest.raises(mcax.InvalidError, match="'0' is not published; .*'4' is not published; and 3 more"):
        ctx.attach(ctx.publish({}).key).get_state_dict({str(i): np.zeros(1) for i in range(8)})
    for unpublished in bytes(3), {"w": np.zeros(100)}, b"mcax-sd1" + bytes([255]) * 9:
        with pytest.raises(mcax.InvalidError, match="with publish, not register"):
            ctx.attach(ctx.register(unpublished).key).catalog()
    for text in b"[", b"[]", b'{"w":[0,[1],["1"],1,"int8"]}':
        with pytest.raises(mcax.InvalidError, match="damaged"):
            ctx.attach(ctx.register([b"mcax-sd1", np.array([len(text)]), text]).key).catalog()
    with pytest.raises(TypeError, match=r"`state_dict\['step'\]` \(int\)"):
        ctx.publish({"step": 5})
    with pytest.raises(TypeError, match=r"\(Linear\) must map names"):
        ctx.publish(torch.nn.Linear(1, 1))


@on_paths_that_need_the_owner
def test_a_read_from_another_process_ends_at_its_deadline(ctx, start):
    child, ours = start(publish_arrays), {"columns": np.zeros((1024, 256), int)}
    remote, shards = ctx.attach(ctx.recv().data), {"columns": mcax.Shard(1, 512, 768)}
    assert asyncio.run(remote.catalog_async()) == {"columns": mcax.TensorInfo((1024, 1024), "int64")}
    child.stop()
    with pytest.raises(mcax.TimedOutError, match="aborted"):
        remote.get_state_dict(ours, shards, timeout=0.01)
    child.resume()
    assert not ours["columns"].any()
    asyncio.run(remote.get_state_dict_async(ours, shards))
    assert np.array_equal(ours["columns"], np.arange(1 << 20).reshape(1024, 1024)[:, 512:768])


@pytest.mark.parametrize(
    "text", [b"[" * 200_000, b'{"x":[-16,[2],[4],4,"int32"]}', b'{"x":[8,[2],[-4],4,"int32"]}'], ids=range(3)
)
def test_a_catalog_that_is_too_deep_or_points_backwards_is_refused(ctx, text):
    remote = ctx.attach(ctx.register(b"mcax-sd1" + struct.pack("<Q", len(text)) + text + bytes(64)).key)
    with pytest.raises(mcax.InvalidError, match="catalog is damaged"):
        remote.get_state_dict({"x": np.zeros(2, np.int32)})


def test_a_transposed_tensor_is_rearranged_off_the_event_loop(ctx):
    class Noting(np.ndarray):
        def __setitem__(self, index, value):
            threads.append(threading.current_thread())
            super().__setitem__(index, value)

    threads, theirs, ours = [], np.arange(12).reshape(3, 4), np.zeros((4, 3), int).T.view(Noting)
    asyncio.run(ctx.attach(ctx.publish({"x": theirs}).key).get_state_dict_async({"x": ours}))
    assert np.array_equal(ours, theirs) and len(threads) == 1 and threads[0] is not threading.current_thread()
