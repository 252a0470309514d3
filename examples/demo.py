"""Puts the same questions about a long document to the full cache, qevict and adaptive.

Each cache reads the document once, before it has seen any question. Every question then goes to a
copy of that cache.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

from kvtide._cli.display import print_table, progress
from kvtide._core import format_bytes
from kvtide._text import read_text
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner, stock_bytes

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


def ask(runner: Runner, cache: Any, context: list[int], question: str, opening: str) -> str:
    tokens = context + runner.encode(question) + runner.chat_frame()[1] + runner.encode(opening)
    answer = runner.decode(runner.answer(copy.deepcopy(cache), tokens, ANSWER_TOKENS))
    return " ".join(answer.partition(".")[0].split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="10%")
    arguments = parser.parse_args()
    runner = Runner.load(arguments.model)
    context = runner.chat_frame()[0] + runner.encode(read_text(DOCUMENT) + "\n")
    caches = {"full cache": runner.stock_cache()} | {
        policy: TideCache(runner.model, arguments.budget, max_tokens=len(context), policy=policy)
        for policy in ("qevict", "adaptive")
    }
    print(
        f"{arguments.model} reads {DOCUMENT.name} ({len(context):,} tokens), with a budget of "
        f"{arguments.budget}, on the {caches['adaptive'].sequences[0].kernels} kernels.\n",
        flush=True,
    )

    columns = []
    for name, cache in caches.items():
        with progress(name, len(context) + 100 * len(QUESTIONS)) as advance:
            runner.read(cache, context, 128, advance)
            cells, right = [], 0
            for question, opening, expected in QUESTIONS:
                answer = ask(runner, cache, context, question, opening)
                right += expected in answer
                cells.append(f"{'+' if expected in answer else '-'} {answer}")
                advance(100)
        size = cache.stats().peak_bytes if isinstance(cache, TideCache) else stock_bytes(cache)
        columns.append([*cells, "", f"{right} of {len(QUESTIONS)}", format_bytes(size)])
    labels = [question for question, _, _ in QUESTIONS] + ["", "right (+)", "KV memory"]
    print_table(["", *caches], zip(labels, *columns, strict=True), left=4)


if __name__ == "__main__":
    main()
