"""Records one layer of a model reading these pages, for the attention benchmark."""

import argparse
from pathlib import Path

import safetensors.torch
import torch
import transformers

from kvtide.hf._recorder import record
from kvtide.hf._runner import Runner

ROOT = Path(__file__).parent.parent
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 6  # The layers above it are not run, which saves most of the time.
TOKENS = 32768 + 1024
CHUNK = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, num_hidden_layers=LAYER + 1, dtype=torch.float32
    )
    runner = Runner(model, transformers.AutoTokenizer.from_pretrained(MODEL))
    pages = [ROOT / "examples" / "handbook.txt", *sorted((ROOT / "docs").glob("*.md"))]
    tokens = runner.encode("\n".join(page.read_text() for page in pages))[:TOKENS]
    tensors, metadata = record(runner, tokens, [LAYER], torch.float16, CHUNK, lambda _: None)
    safetensors.torch.save_file(tensors, output, metadata | {"model": MODEL})


if __name__ == "__main__":
    main()
