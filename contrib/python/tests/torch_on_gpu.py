"""PyTorch's GPU tensors between two processes, for contrib/gpu-check. It skips where PyTorch has no GPU.

PYTORCH_CUDA_ALLOC_CONF chooses the allocator, and so the path. Nothing here synchronises before it gives mcax a tensor.
"""

import importlib.util
import multiprocessing
import os
import sys

PAGES, PAGE_BYTES = 12288, 4096  # 48 MiB, so that a pool spans several handles of an expandable segment
SLEEP_CYCLES = 100_000_000  # about 50 ms, in which a copy that did not wait would take the old bytes


def make_pool(torch, device="cuda"):
    return torch.arange(PAGES * PAGE_BYTES // 4, dtype=torch.int32, device=device).view(PAGES, -1)


def expected_path(torch):
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "expandable_segments:True" in allocator:
        return "smcuda:cuda_vmm" if torch.__version__ >= "2.5" else "smcuda:gpu_staged"
    return "smcuda:gpu_staged" if "cudaMallocAsync" in allocator else "smcuda:cuda_ipc"


def run_owner(address):
    import torch

    import mcax

    pool = make_pool(torch)
    with mcax.Context() as ctx, ctx.register(pool, writable=True) as region:
        parent = ctx.connect(address)
        ctx.send(parent, region.key.encode())
        ctx.recv(1)
        ctx.send(parent, pool)
        torch.cuda._sleep(SLEEP_CYCLES)
        ctx.send_object(parent, {"transposed": (pool * 2).t()})
        with ctx.publish({"pool": pool}) as published:
            ctx.send(parent, published.key.encode())
            ctx.recv(1)

        # The memory is given back after each send, so the next one finds new memory at the same address.
        for addend in range(3):
            torch.cuda._sleep(SLEEP_CYCLES)
            ctx.send(parent, make_pool(torch) + addend)
            ctx.evict_gpu_imports()
            torch.cuda.empty_cache()
        ctx.recv(1)


def move_pages(torch, ctx, remote, pool):
    ids, stream = torch.randperm(PAGES), torch.cuda.Stream()
    remote.get_pages(pool, range(PAGES), ids, PAGE_BYTES)
    assert torch.equal(pool, make_pool(torch)[ids])
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLEEP_CYCLES)
        pool.neg_()
        transfer = ctx.transfer().put_pages(remote, pool, range(PAGES), ids, PAGE_BYTES)
    transfer.notify(remote.owner, tag=1).wait()
    ctx.recv_into(pool)
    assert torch.equal(pool, -make_pool(torch))


def move_objects_and_weights(torch, ctx, owner, pool):
    import mcax

    assert torch.equal(ctx.recv_object(timeout=60).value["transposed"], 2 * pool.t())
    columns = torch.zeros_like(pool[:, 8:24].t(), memory_format=torch.contiguous_format).t()
    ctx.attach(ctx.recv(timeout=60).data).get_state_dict({"pool": columns}, {"pool": mcax.Shard(1, 8, 24)})
    assert torch.equal(columns, pool[:, 8:24])
    ctx.send(owner, b"", 1)


def receive_while_both_compute(torch, ctx):
    """The sender's kernels are still queued, and so is one here that zeroes the destination."""
    for addend in range(3):
        torch.cuda._sleep(2 * SLEEP_CYCLES)
        out = torch.zeros(PAGES, PAGE_BYTES // 4, dtype=torch.int32, device="cuda")
        ctx.recv_into(out, timeout=60)
        assert torch.equal(out, make_pool(torch) + addend)


def refuse_during_capture(torch, remote, pool):
    import mcax

    graph, was_refused = torch.cuda.CUDAGraph(), False
    pool.zero_()
    with torch.cuda.graph(graph):
        pool.add_(1)
        try:
            remote.get(pool)
        except mcax.InvalidError:
            was_refused = True
    graph.replay()
    assert was_refused and bool((pool == 1).all())


def read_into_second_gpu(torch, remote):
    out = torch.zeros_like(make_pool(torch, "cuda:1"))
    remote.get(out)
    assert torch.equal(out, -make_pool(torch, "cuda:1"))


def run_initiator(torch):
    import mcax

    with mcax.Context() as ctx:
        owner = multiprocessing.get_context("spawn").Process(target=run_owner, args=(ctx.address,), daemon=True)
        owner.start()
        pool = torch.zeros_like(make_pool(torch))
        remote = ctx.attach(ctx.recv(timeout=60).data.decode())
        move_pages(torch, ctx, remote, pool)
        move_objects_and_weights(torch, ctx, remote.owner, pool)
        receive_while_both_compute(torch, ctx)
        path, counters = remote.path, ctx.counters()
        assert path == expected_path(torch), (path, remote.path_reason)
        assert counters["staged_bytes"] == 0 and (counters["relayed_bytes"] > 0) == (path == "smcuda:gpu_staged")
        refuse_during_capture(torch, remote, pool)

        title = f"PyTorch {torch.__version__}, {os.environ.get('PYTORCH_CUDA_ALLOC_CONF')}"
        second = "there is no second GPU"
        if torch.cuda.device_count() > 1:
            read_into_second_gpu(torch, remote)
            second = f"a second GPU read by {remote.path}"
        ctx.send(remote.owner, b"", 1)
        owner.join()
        assert owner.exitcode == 0
        print(f"result: {title}: every byte is right, by {path}; {second}")


def main():
    if sys.version_info < (3, 11) or not importlib.util.find_spec("torch"):  # noqa: UP036
        return print("skipped: there is no PyTorch in Python 3.11 or later; '--carry all' puts it in the bundle")
    import torch

    return run_initiator(torch) if torch.cuda.is_available() else print("skipped: PyTorch has no GPU")


if __name__ == "__main__":
    main()
