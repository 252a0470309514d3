"""Puts the same questions about a long document to adaptive, qevict and the full cache.

Each cache reads the document once, before it has seen any question. Every question then goes to a
copy of that cache.
"""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

from kvtide.hf import TideCache

DOCUMENT = Path(__file__).with_name("handbook.txt")
# Each question, the words that its answer is made to begin with, and what must follow.
QUESTIONS = [
    ("How wide is the channel?", "At its narrowest the channel is", "640"),
    ("When was the station opened?", "The station was opened in the year", "1987"),
    ("What colour are the blades?", "The blades are painted", "yellow"),
    ("Where does the cable come ashore?", "The cable comes ashore at", "Gannet"),
    ("Which radio channel do the boats use?", "The work boats listen on radio channel", "72"),
    ("What is the barge called?", "The barge is named", "Heron"),
    ("How many seals were counted?", "In the last count the colony had", "312"),
    ("Where do people go in a fire?", "The assembly point in a fire is", "lighthouse"),
]
ANSWER_TOKENS = 6
CHUNK_TOKENS = 128


def encode(tokenizer: Any, *texts: str) -> list[int]:
    return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]


def chat_frame(tokenizer: Any) -> list[str]:
    """The text that goes before a user's message, and the text that goes after it."""
    if not tokenizer.chat_template:
        return [tokenizer.bos_token or "", ""]
    chat = [{"role": "user", "content": "<message>"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return text.split("<message>")


@torch.no_grad()
def read(model: Any, cache: Any, tokens: list[int], label: str) -> None:
    chunks = torch.tensor([tokens]).split(CHUNK_TOKENS, dim=1)
    for chunk in track(chunks, label, console=Console(stderr=True)):
        model(input_ids=chunk, cache=cache, use_cache=True, logits_to_keep=1)


def answer(model: Any, tokenizer: Any, cache: Any, tokens: list[int]) -> str:
    """Continues `tokens`, whose start the cache has read. The cache itself stays as it is."""
    ids = torch.tensor([tokens])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        cache=copy.deepcopy(cache),
        max_new_tokens=ANSWER_TOKENS,
        do_sample=False,
    )
    text = tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)
    return " ".join(text.partition(".")[0].split())


def kv_bytes(cache: Any) -> int:
    """A TideCache's peak, or what the full cache's keys and values would take at 16 bits."""
    if isinstance(cache, TideCache):
        return cache.stats().peak_bytes
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return sum(2 * tensor.numel() for tensor in tensors if tensor is not None)


def print_table(caches: dict[str, Any], answers: dict[str, list[str]]) -> None:
    table = Table("", *caches, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    right = dict.fromkeys(caches, 0)
    for row, (question, _, expected) in enumerate(QUESTIONS):
        cells = []
        for name in caches:
            found = expected in answers[name][row]
            right[name] += found
            cells.append(Text(f"{'+' if found else '-'} {answers[name][row]}"))
        table.add_row(question, *cells)
    table.add_row()
    table.add_row("right (+)", *(f"{count} of {len(QUESTIONS)}" for count in right.values()))
    table.add_row("KV memory", *(f"{kv_bytes(cache) / 2**20:.2f} MiB" for cache in caches.values()))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="10%")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    before, after = chat_frame(tokenizer)
    context = encode(tokenizer, before, DOCUMENT.read_text() + "\n")
    caches = {
        policy: TideCache(model, arguments.budget, max_tokens=len(context), policy=policy)
        for policy in ("adaptive", "qevict")
    } | {"full cache": transformers.DynamicCache(config=model.config)}
    print(
        f"{arguments.model} reads {DOCUMENT.name} ({len(context):,} tokens), with a budget of "
        f"{arguments.budget}, on the {caches['adaptive'].sequences[0].kernels} kernels.\n",
        flush=True,
    )

    prompts = [context + encode(tokenizer, asked, after, start) for asked, start, _ in QUESTIONS]
    answers: dict[str, list[str]] = {name: [] for name in caches}
    for name, cache in caches.items():
        read(model, cache, context, f"{name} reads")
        for (asked, *_), prompt in zip(QUESTIONS, prompts, strict=True):
            answers[name].append(answer(model, tokenizer, cache, prompt))
            print(f"  {asked} {answers[name][-1]}", flush=True)
    print()
    print_table(caches, answers)


if __name__ == "__main__":
    main()
