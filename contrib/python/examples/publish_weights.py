"""A trainer publishes each version of a PyTorch state_dict, and two workers read it straight into their models."""

import json
import multiprocessing
from contextlib import ExitStack
from typing import Any

import torch

import mcax

WORKERS, VERSIONS = 2, 3
TAG_HELLO, TAG_WEIGHTS, TAG_LOADED = range(3)


def make_model() -> Any:
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.BatchNorm1d(1024), torch.nn.Linear(1024, 8))


def evaluate(model: Any) -> Any:
    with torch.no_grad():
        return model.eval()(torch.ones(1, 256))


def run_worker(trainer_address: str) -> None:
    model = make_model()
    with mcax.Context() as ctx:
        trainer = ctx.connect(trainer_address)
        ctx.send(trainer, b"", TAG_HELLO)
        while keys := json.loads(ctx.recv(TAG_WEIGHTS, trainer).data or "{}"):
            with ctx.transfer() as transfer:
                for name, tensor in model.state_dict().items():
                    transfer.get(ctx.attach(keys[name]), tensor)
            ctx.send(trainer, evaluate(model), TAG_LOADED)


def publish(ctx: mcax.Context, model: Any, workers: list[mcax.Peer]) -> list[Any]:
    """Lets each worker read the weights, and returns the output that each then computes.

    The regions are closed on return. No worker can read the tensors after that, so training may change them.
    """
    answers = [torch.empty(1, 8) for _ in workers]
    with ExitStack() as regions, ctx.transfer() as transfer:
        keys = {name: regions.enter_context(ctx.register(tensor)).key for name, tensor in model.state_dict().items()}
        for worker, out in zip(workers, answers, strict=True):
            transfer.send(worker, json.dumps(keys).encode(), TAG_WEIGHTS).recv_into(out, TAG_LOADED, worker)
    return answers


def train() -> None:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with mcax.Context() as ctx:
        spawn = multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=run_worker, args=(ctx.address,), daemon=True) for _ in range(WORKERS)]
        for process in processes:
            process.start()
        workers = [ctx.recv(TAG_HELLO, timeout=120).source for _ in processes]

        for version in range(1, VERSIONS + 1):
            optimizer.zero_grad()
            model.train()(torch.randn(32, 256)).square().mean().backward()
            optimizer.step()
            agreeing = sum(torch.allclose(theirs, evaluate(model)) for theirs in publish(ctx, model, workers))
            print(f"version {version}: {agreeing} of {WORKERS} workers answer as the trainer does")

        for worker in workers:
            ctx.send(worker, b"", TAG_WEIGHTS)
        for process in processes:
            process.join()


if __name__ == "__main__":
    train()
