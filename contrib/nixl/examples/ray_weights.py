"""A Ray trainer takes a few steps, and after each hands its model's weights to two workers through NIXL.

    pip install nixl ray torch transformers
    mcax nixl python ray_weights.py

Nothing here names mcax: Ray asks NIXL for the backend UCX, and the launcher has mcax stand in for it.
"""

import argparse
import hashlib
import sys
from typing import TypeAlias

import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Weights: TypeAlias = dict[str, torch.Tensor]


class Replica:
    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().numpy())
        return digest.hexdigest()[:16]


class Trainer(Replica):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tokens = AutoTokenizer.from_pretrained(name)("Weights move between steps.", return_tensors="pt").input_ids
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def step(self) -> Weights:
        self.model(self.tokens, labels=self.tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}


class Worker(Replica):
    def load(self, weights: Weights) -> int:
        for name, parameter in self.model.named_parameters():
            parameter.detach().copy_(weights[name])
        return sum(tensor.nbytes for tensor in weights.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()

    ray.init(include_dashboard=False)
    as_actor = ray.remote(enable_tensor_transport=True)
    trainer = as_actor(Trainer).remote(options.model)
    workers = [as_actor(Worker).remote(options.model) for _ in range(2)]
    for step in range(1, options.steps + 1):
        # Only a reference passes through Ray. Each worker reads the tensors from the trainer's own memory.
        weights = trainer.step.options(tensor_transport="nixl").remote()
        sizes = ray.get([worker.load.remote(weights) for worker in workers])
        digests = ray.get([actor.digest.remote() for actor in (trainer, *workers)])
        if len(set(digests)) > 1:
            sys.exit(f"Step {step}: the weights differ: {digests}")
        print(f"Step {step}: each worker read {sizes[0]} bytes, and all three have the weights {digests[0]}.")


if __name__ == "__main__":
    main()
