"""A trainer publishes each version of a PyTorch state_dict, and two workers read it straight into their models.

The workers are tensor-parallel. Each has half of the hidden units, so it reads half of the rows of the first layer, and
half of the columns of the second.
"""

import multiprocessing
from typing import Any

import torch

import mcax

WORKERS, VERSIONS, HIDDEN = 2, 3, 1024
TAG_HELLO, TAG_WEIGHTS, TAG_LOADED = range(3)
# The dimension in which each tensor is split.
SPLIT = {"0.weight": 0, "0.bias": 0, "2.weight": 1}


def make_model(hidden: int) -> Any:
    return torch.nn.Sequential(torch.nn.Linear(256, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 8, bias=False))


def evaluate(model: Any) -> Any:
    with torch.no_grad():
        return model.eval()(torch.ones(1, 256))


def run_worker(trainer_address: str, rank: int) -> None:
    hidden = HIDDEN // WORKERS
    model = make_model(hidden)
    shards = {name: mcax.Shard(dim, rank * hidden, (rank + 1) * hidden) for name, dim in SPLIT.items()}
    with mcax.Context() as ctx:
        trainer = ctx.connect(trainer_address)
        ctx.send(trainer, b"", TAG_HELLO)
        while key := ctx.recv(TAG_WEIGHTS, trainer).data:
            ctx.attach(key).get_state_dict(model.state_dict(), shards)
            ctx.send_object(trainer, evaluate(model), TAG_LOADED)


def publish(ctx: mcax.Context, model: Any, workers: list[mcax.Peer]) -> Any:
    """Lets each worker read the weights, and returns the sum of the outputs that they then compute.

    The region is closed on return. No worker can read the tensors after that, so training may change them.
    """
    with ctx.publish(model.state_dict()) as region:
        for worker in workers:
            ctx.send(worker, region.key.encode(), TAG_WEIGHTS)
        return sum(ctx.recv_object(TAG_LOADED, worker).value for worker in workers)


def train() -> None:
    model = make_model(HIDDEN)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with mcax.Context() as ctx:
        spawn = multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=run_worker, args=(ctx.address, rank), daemon=True) for rank in range(WORKERS)]
        for process in processes:
            process.start()
        workers = [ctx.recv(TAG_HELLO, timeout=120).source for _ in processes]

        for version in range(1, VERSIONS + 1):
            optimizer.zero_grad()
            model.train()(torch.randn(32, 256)).square().mean().backward()
            optimizer.step()
            agree = torch.allclose(publish(ctx, model, workers), evaluate(model), atol=1e-4)
            print(f"version {version}: the workers' answer {'matches' if agree else 'DIFFERS FROM'} the trainer's")

        for worker in workers:
            ctx.send(worker, b"", TAG_WEIGHTS)
        for process in processes:
            process.join()


if __name__ == "__main__":
    train()
