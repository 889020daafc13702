"""One process computes a prompt's KV cache; another reads it through NIXL, and writes the answer.

    pip install nixl torch 'transformers>=5.27'
    mcax nixl python kv_cache.py

Nothing here names mcax: the agents ask for NIXL's default backend, UCX, and the launcher has mcax stand in for it.
"""

import argparse
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from nixl._api import nixl_agent
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

NEW_TOKENS = 12


def generate(model: Any, tokens: torch.Tensor, cache: DynamicCache | None = None) -> list[int]:
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    written = model.generate(tokens, attention_mask=torch.ones_like(tokens), cache=cache, **options)
    return list(written[0, tokens.shape[1] :].tolist())


def prefill(pipe: Connection, model: Any, tokens: torch.Tensor) -> None:
    """Registers a K and a V tensor for each layer, and keeps them until the decoder's notification comes."""
    with torch.no_grad():
        cache = model(tokens[:, :-1]).cache  # the decoder feeds the last token itself
    tensors = [tensor.contiguous() for layer in cache.layers for tensor in (layer.keys, layer.values)]

    agent = nixl_agent("prefill")
    registered = agent.register_memory(tensors)
    descriptors = agent.get_serialized_descs(agent.get_xfer_descs(tensors))
    pipe.send((agent.get_agent_metadata(), descriptors, [(tensor.shape, tensor.dtype) for tensor in tensors]))
    while not agent.get_new_notifs():
        time.sleep(0.001)
    agent.deregister_memory(registered)
    pipe.send(generate(model, tokens))  # what one process alone writes


def read_cache(pipe: Connection) -> DynamicCache:
    metadata, descriptors, forms = pipe.recv()
    tensors = [torch.zeros(shape, dtype=dtype) for shape, dtype in forms]

    agent = nixl_agent("decode")
    registered = agent.register_memory(tensors)
    peer = agent.add_remote_agent(metadata)
    request = agent.initialize_xfer(
        "READ", agent.get_xfer_descs(tensors), agent.deserialize_descs(descriptors), peer, b"read"
    )
    state = agent.transfer(request)
    while state == "PROC":
        state = agent.check_xfer_state(request)
    agent.release_xfer_handle(request)
    agent.deregister_memory(registered)
    print(f"Read {sum(tensor.nbytes for tensor in tensors)} bytes of KV cache, in {len(tensors)} tensors.")

    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on Hugging Face, or a folder"
    )
    parser.add_argument("--prompt", default="The lighthouse keeper's cat is called Marlowe. The cat is called")
    options = parser.parse_args()

    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = tokenizer(options.prompt, return_tensors="pt").input_ids
    if tokens.shape[1] < 2:
        parser.error("the prompt needs two tokens or more")

    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=prefill, args=(theirs, model, tokens), daemon=True).start()
    theirs.close()
    answer = generate(model, tokens, read_cache(pipe))
    print(f"{options.prompt}{tokenizer.decode(answer)}")
    if answer != pipe.recv():
        sys.exit("One process alone writes other tokens.")
    print("One process alone writes the same tokens.")


if __name__ == "__main__":
    main()
