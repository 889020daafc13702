"""ray_objects.py COUNT ENVIRONMENT: two actors pass that many tensors, on a Ray that was started without mcax.

ENVIRONMENT is what `mcax nixl --env ray` printed. It prints the bytes that it has moved, and exits with 0 only if every
tensor arrives equal, and if neither actor's memory or descriptors grow.
"""

import json
import os
import sys
import time
from pathlib import Path

import ray
import torch

WORDS = 16 << 10  # a leak of the tensors themselves would show

# glibc's heap reuses PyTorch's aligned blocks poorly, so freed tensors can keep tens of megabytes resident, with or
# without mcax. With this threshold the actors' malloc maps each tensor by itself, and unmaps it when it is freed.
os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="nixl")
    def make(self, number):
        return torch.arange(WORDS) + number

    def is_right(self, tensor, number):
        return torch.equal(tensor, torch.arange(WORDS) + number)

    def resource_usage(self):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))


def pass_objects(numbers):
    for number in numbers:
        assert ray.get(reader.is_right.remote(maker.make.remote(number), number), timeout=300)
    return ray.get([maker.resource_usage.remote(), reader.resource_usage.remote()])


count, warm_up = int(sys.argv[1]), 200
ray.init(runtime_env=json.loads(sys.argv[2]), include_dashboard=False, object_store_memory=100 << 20, num_cpus=1)
maker, reader = Actor.remote(), Actor.remote()
before, after = pass_objects(range(warm_up)), pass_objects(range(count))
print("memory and descriptors:", before, after)
for (memory, descriptors), now in zip(before, after, strict=True):
    assert now[0] - memory < 8 << 20 and now[1] <= descriptors + 2
time.sleep(3)  # Ray kills its actors, so their counters are those of the latest second
print("moved", (warm_up + count) * WORDS * 8)
