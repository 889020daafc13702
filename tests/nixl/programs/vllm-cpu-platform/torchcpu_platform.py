"""Lets vLLM 0.36's ordinary (CUDA) wheel run on a CPU, for tests: greedy, causal, no drafts.

The wheel has all the Python of the CPU platform but not its compiled kernels. These stand in for
the few that a plain decoder needs. The scheduler, KV cache and connectors are vLLM's own.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def batch(slots, starts):
    """For each request: its row in the batch, its slot in the runner, its range of tokens."""
    starts = starts.tolist()
    return [(row, slot, starts[row], starts[row + 1]) for row, slot in enumerate(slots.tolist())]


@kernel
def init_cpu_memory_env(nodes):
    pass


@kernel
def get_scheduler_metadata(*args):
    return None


@kernel
def gather_block_table_cpu(table, out, slots, counts, rows):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, enabled, pad):
    out.fill_(pad)
    for _, slot, a, b in batch(slots, starts):
        out[a:b] = table[slot, positions[a:b] // block] * block + positions[a:b] % block


@kernel
def prepare_prefill_inputs_cpu(ids, lookahead, slots, starts, tokens, prompt_len, computed):
    for _, slot, a, b in batch(slots, starts):
        if computed[slot] < prompt_len[slot]:
            ids[a:b] = tokens[slot, computed[slot] :][: b - a]


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, slot, a, b in batch(slots, starts):
        positions[a:b] = computed[slot] + torch.arange(b - a)
        lengths[row] = computed[slot] + b - a


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_len, *drafts):
    for row, slot, _, b in batch(slots, starts):
        if lengths[row] > prompt_len[slot]:
            ids[b - 1] = last[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(slots, computed, last, bins, sampled, count, rejected, starts, tokens, total):
    for row, slot, a, b in batch(slots, starts):
        computed[slot] += b - a
        if count[row]:
            last[slot] = tokens[slot, total[slot]] = sampled[row, 0]
            total[slot] += 1


@kernel
def gelu_new(out, x):
    out.copy_(torch.nn.functional.gelu(x, approximate="tanh"))


@kernel
def gumbel_sample_cpu(logits, *args):
    return logits.argmax(-1)


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, where, *args):
    block, used = keys.shape[2], where >= 0
    for new, cache in (key, keys), (value, values):
        cache[where[used] // block, :, where[used] % block] = new[: len(where)][used]


@kernel
def cpu_attention_with_kv_cache(query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, *args):
    for row, _, a, b in batch(torch.arange(len(starts) - 1), starts):
        n = int(lengths[row])
        blocks = table[row, : -(-n // keys.shape[2])].long()
        k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n] for cache in (keys, values))
        mask = torch.arange(n) <= torch.arange(n - (b - a), n)[:, None]
        out[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86 vLLM insists on triton-cpu, which is not on PyPI.

    @classmethod
    def import_kernels(cls):
        for function in KERNELS:
            setattr(torch.ops._C, function.__name__, function)
