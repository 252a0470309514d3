"""How long `kvtide tune` takes, and whether its advice holds on a document that it has not seen.

Both documents are runs of paragraphs from a file in SQuAD's format. `tune` sees the first, once
with no questions and once with its own. Each cache that it advises then reads the second, whose own
questions are compared with transformers' cache.
"""

import argparse
import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvtide._eval.answers import encode_question
from kvtide._eval.questions import Question
from kvtide._eval.quiz import Item, follow, score
from kvtide._eval.tally import bootstrap
from kvtide.hf import TideCache
from kvtide.hf._onednn import use_onednn
from kvtide.hf._runner import Runner

CHUNK, QUESTIONS = 128, 48


@dataclasses.dataclass
class Document:
    tokens: list[int]
    asked: list[tuple[str, str]]


def documents(runner: Runner, articles: list[Any], size: int) -> Iterator[Document]:
    """Each has `size` tokens, and the questions of those of its paragraphs that are whole."""
    document = Document([], [])
    for paragraph in (one for article in articles for one in article["paragraphs"]):
        document.tokens += runner.encode(paragraph["context"] + "\n\n")
        if len(document.tokens) <= size:
            document.asked += [(x["question"], x["answers"][0]["text"]) for x in paragraph["qas"]]
        else:
            yield Document(document.tokens[:size], document.asked)
            document = Document([], [])


def tune(*arguments: object) -> Any:
    line = [sys.executable, "-m", "kvtide", "tune", "--json", *map(str, arguments)]
    start = time.perf_counter()
    result = json.loads(subprocess.check_output(line))
    print(f"{result['conclusion']}\nIt took {time.perf_counter() - start:.0f} s.\n", flush=True)
    return result


def stock_answers(runner: Runner, context: list[int], items: list[Item]) -> Iterator[torch.Tensor]:
    cache = runner.stock_cache()
    runner.read(cache, context, CHUNK, lambda _: None)
    for item in items:
        yield runner.step(cache, item.prompt + item.answer[:-1], len(item.answer)).log_softmax(-1)
        cache.crop(1 - len(item))


def check(runner: Runner, document: Document, calls: set[str]) -> None:
    context = runner.chat_frame()[0] + document.tokens
    items = [
        Item(*encode_question(runner, Question("own", text, [[answer]])))
        for text, answer in random.Random(0).sample(document.asked, QUESTIONS)
    ]
    reference = list(stock_answers(runner, context, items))
    for call in sorted(calls):
        pasted: dict[str, Any] = {"TideCache": TideCache, "model": runner.model}
        exec(call, pasted)
        runner.read(pasted["cache"], context, CHUNK, lambda _: None)
        ours = follow(runner, pasted["cache"], items, lambda _: None, decode=True)
        kl = [one.kl for one in map(score, ours, reference)]
        low, high = bootstrap(kl)
        print(f"{call}\n  KL {np.concatenate(kl).mean():.2g} ({low:.2g} to {high:.2g})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, help="such as XQuAD's xquad.en.json")
    parser.add_argument("--skip", type=int, default=12, help="articles to pass over")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    runner = Runner.load(arguments.model)
    use_onednn(runner.model)
    articles = json.loads(arguments.squad.read_bytes())["data"][arguments.skip :]
    first, second, *_ = documents(runner, articles, arguments.tokens - len(runner.chat_frame()[0]))
    with tempfile.TemporaryDirectory() as folder:
        text, questions = Path(folder, "first.txt"), Path(folder, "first.json")
        text.write_text(runner.decode(first.tokens))
        questions.write_text(json.dumps([{"question": q, "answer": a} for q, a in first.asked]))
        results = [
            tune(arguments.model, text, *flags) for flags in ([], ["--questions", questions])
        ]
    print("On the second document:")
    check(runner, second, {call for result in results for call in result["code"].values()})


if __name__ == "__main__":
    main()
