"""kvpress's presses, for quality_bench.py. They need an older transformers, and so a process.

Requests come on the connection whose descriptor is the first argument, and hold token ids, since
the tokenizers of the two releases differ.
"""

import copy
import logging
import sys
from multiprocessing.connection import Connection
from typing import Any

# That transformers fails on a newer `kernels` package, and needs none.
sys.modules["kernels"] = None  # type: ignore[assignment]

import kvpress  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402


def make_press(name: str, ratio: float) -> Any:
    if name == "KVzip":
        return kvpress.KVzipPress(ratio)
    if name == "SnapKV":
        return kvpress.SnapKVPress(ratio)
    return kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(ratio))


@torch.no_grad()
def serve(connection: Connection, model: Any) -> None:
    cache, length = None, 0
    while (request := connection.recv()) is not None:
        verb, tokens, *more = request
        ids = torch.tensor([tokens])
        if verb == "read":
            cache, length = transformers.DynamicCache(), len(tokens)
            with make_press(*more)(model):
                model.model(input_ids=ids, past_key_values=cache)
            continue
        fork = copy.copy(cache)  # An update replaces a layer's tensors, and changes none.
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        positions = length + torch.arange(len(tokens))[None]
        output = model(ids, past_key_values=fork, position_ids=positions, logits_to_keep=more[0])
        connection.send(output.logits[0].numpy())


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype=torch.float32)
    serve(Connection(int(sys.argv[1])), loaded)
