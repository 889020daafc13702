"""PyTorch's CPU tensors. contrib/check runs these with Debian's PyTorch and with a recent one."""

import asyncio
import os
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

import mcax

with_lasting_storage_objects = pytest.mark.skipif(
    torch.__version__ < "2.1", reason="before 2.1, mcax cannot intercept the calls that move a storage"
)


def test_parameters_and_every_type_are_buffers(ctx):
    for dtype in torch.bool, torch.bfloat16, torch.complex64, torch.float32:
        ours, theirs = (
            torch.nn.Parameter(make(5, dtype=dtype), dtype.is_floating_point) for make in (torch.zeros, torch.ones)
        )
        ctx.attach(ctx.register(theirs).key).get(ours)
        assert torch.equal(ours, theirs)


def test_tensors_without_plain_bytes_are_refused(ctx):
    freed = torch.ones(1000)
    (freed.untyped_storage() if hasattr(freed, "untyped_storage") else freed.storage()).resize_(0)
    for tensor, words in (
        (freed, "storage was freed"),
        (torch.eye(3).to_sparse(), "sparse"),
        (torch.tensor([1j]).conj(), "resolve_conj"),
        (torch.tensor([1j]).conj().imag, "resolve_neg"),
        (torch.ones(2, 3).t(), "use send_object or publish"),
    ):
        for buffers in tensor, [tensor], {"plain": torch.ones(1), "odd": tensor}:
            with pytest.raises(mcax.InvalidError) as caught:
                ctx.register(buffers)
            caught.match(words)
    with pytest.raises(mcax.UnsupportedError, match="on the device meta"):
        ctx.register(torch.empty(3, device="meta"))


def test_a_list_of_plain_tensors_is_not_inspected_one_by_one(ctx, monkeypatch):
    monkeypatch.delattr("mcax._torch.view_of")
    words, out = torch.arange(12), [torch.zeros(size, dtype=torch.int64) for size in (1, 5)]
    remote = ctx.attach(ctx.register({"a": words[8:], "b": torch.nn.Parameter(words[1:3], False)}).key)
    remote.get(out)
    assert remote.buffer_count == 2 and torch.cat(out).tolist() == [8, 9, 10, 11, 1, 2]


def test_a_region_keeps_the_bytes_of_a_parameter_that_gets_new_ones(ctx):
    parameter, out = torch.nn.Parameter(torch.ones(20_000)), torch.zeros(20_000)
    remote = ctx.attach(ctx.register(parameter).key)
    parameter.data = torch.zeros(1)
    others = [torch.full((20_000,), 7.0) for _ in range(20)]
    remote.get(out)
    assert (out == 1).all() and len(others) == 20


@with_lasting_storage_objects
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_a_tensor_in_use_is_not_moved_to_shared_memory(ctx, strategy, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    model, out = torch.nn.Linear(20_000, 1, bias=False), torch.zeros(20_000)
    region = ctx.register(model.state_dict())
    transfer = ctx.transfer().recv_into(model.weight[0, :4])

    def assert_refused():
        for move in (
            model.share_memory,
            lambda: ForkingPickler.dumps(model.weight),
            lambda: model.weight.untyped_storage().resize_(0),
        ):
            with pytest.raises(mcax.BusyError, match="close the region"):
                move()

    assert_refused()
    if (pid := os.fork()) == 0:
        os._exit(len(vars(model.weight.untyped_storage())))
    assert os.waitpid(pid, 0)[1] == 0
    model.weight.data.fill_(2)
    ctx.attach(region.key).get(out)
    assert (out == 2).all()
    region.close()
    assert_refused()

    ctx.send(ctx.connect(ctx.address), b"")
    transfer.wait()
    assert vars(model.weight.untyped_storage()) == {}
    if strategy == "file_descriptor":  # the other strategy starts a daemon
        assert model.share_memory().weight.is_shared()


def test_a_tensor_that_was_shared_first_can_still_be_passed_on(ctx):
    tensor, out = torch.ones(20_000).share_memory_(), torch.zeros(20_000)
    remote = ctx.attach(ctx.register(tensor).key)
    ForkingPickler.loads(ForkingPickler.dumps(tensor.share_memory_())).fill_(2)
    remote.get(out)
    assert (out == 2).all()


@pytest.mark.parametrize("length", [4, 600])
def test_tensors_in_objects_keep_their_type_layout_and_attributes(ctx, me, length):
    matrix = torch.randn(length, length)
    parameter = torch.nn.Parameter(matrix.clone())
    parameter.note = {"self": parameter}
    tensors = [
        parameter,
        parameter,
        parameter * 2,
        matrix.t(),
        matrix.bfloat16(),
        matrix > 0,
        torch.randn(2, 3, length, length).to(memory_format=torch.channels_last),
        torch.empty(0, length),
        torch.tensor(5),
        torch.complex(matrix, matrix).conj(),
    ]
    odd_ones = [torch.arange(1 << 22).view(1024, -1)[:length, : length // 2], torch.eye(3).to_sparse()]

    async def main():
        sending = asyncio.create_task(ctx.send_object_async(me, (tensors, odd_ones)))
        assert (await ctx.probe_async()).size < 20_000
        return (await asyncio.gather(ctx.recv_object_async(), sending))[0].value

    copies, (columns, sparse) = asyncio.run(main())
    for ours, theirs in zip(copies, tensors, strict=True):
        assert (type(ours), ours.dtype, ours.requires_grad) == (type(theirs), theirs.dtype, theirs.requires_grad)
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
    assert copies[0] is copies[1] is copies[0].note["self"]
    assert torch.equal(columns, odd_ones[0]) and torch.equal(sparse.to_dense(), torch.eye(3))
