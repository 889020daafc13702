"""PyTorch's GPU tensors between two processes, for contrib/gpu-check. It skips where PyTorch has no GPU."""

import importlib.util
import multiprocessing
import os
import sys

PAGES, PAGE_BYTES = 4096, 4096


def make_pool(torch):
    return torch.arange(PAGES * PAGE_BYTES // 4, dtype=torch.int32, device="cuda").view(PAGES, -1)


def run_owner(address):
    import torch

    import mcax

    pool = make_pool(torch)
    with mcax.Context() as ctx, ctx.register(pool, writable=True) as region:
        parent = ctx.connect(address)
        ctx.send(parent, region.key.encode())
        ctx.recv(1)
        ctx.send(parent, pool)
        torch.cuda._sleep(100_000_000)
        ctx.send_object(parent, {"transposed": (pool * 2).t()})
        with ctx.publish({"pool": pool}) as published:
            ctx.send(parent, published.key.encode())
            ctx.recv(1)


def run_initiator(torch):
    import mcax

    with mcax.Context() as ctx:
        owner = multiprocessing.get_context("spawn").Process(target=run_owner, args=(ctx.address,), daemon=True)
        owner.start()
        pool, ids, stream = torch.zeros_like(make_pool(torch)), torch.randperm(PAGES), torch.cuda.Stream()
        remote = ctx.attach(ctx.recv(timeout=60).data.decode())
        remote.get_pages(pool, range(PAGES), ids, PAGE_BYTES)
        assert torch.equal(pool, make_pool(torch)[ids])

        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            pool.neg_()
            transfer = ctx.transfer().put_pages(remote, pool, range(PAGES), ids, PAGE_BYTES)
        transfer.notify(remote.owner, tag=1).wait()
        ctx.recv_into(pool)
        assert torch.equal(pool, -make_pool(torch))

        assert torch.equal(ctx.recv_object(timeout=60).value["transposed"], 2 * pool.t())
        columns = torch.zeros_like(pool[:, 8:24].t(), memory_format=torch.contiguous_format).t()
        ctx.attach(ctx.recv(timeout=60).data).get_state_dict({"pool": columns}, {"pool": mcax.Shard(1, 8, 24)})
        assert torch.equal(columns, pool[:, 8:24])
        ctx.send(remote.owner, b"", 1)

        is_expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        assert remote.path == ("smcuda:staged" if is_expandable else "smcuda:cuda_ipc"), remote.path
        owner.join()


def main():
    if sys.version_info < (3, 11) or not importlib.util.find_spec("torch"):  # noqa: UP036
        return print("skipped: there is no PyTorch in Python 3.11 or later")
    import torch

    return run_initiator(torch) if torch.cuda.is_available() else print("skipped: PyTorch has no GPU")


if __name__ == "__main__":
    main()
