"""How far the README's call raises the peak memory of its process, beside the stock cache's call.

Each call has a process of its own. The growth is from the resident memory once the model has been
loaded and has run a few tokens, to the peak since then. It includes the making of the cache, and
with it the probe, since each run has an empty cache folder.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(arguments: argparse.Namespace) -> None:
    import torch

    from kvtide.hf import TideCache
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model)
    model, text = runner.model, runner.encode((ROOT / "examples" / "handbook.txt").read_text())
    ids = torch.tensor([(text * arguments.tokens)[: arguments.tokens]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
    model.generate(ids[:, :8], max_new_tokens=2)  # Brings the weights in from their file.
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to what is resident now.
    before, start = status_mib("VmRSS"), time.perf_counter()
    if arguments.only == "stock":
        model.generate(**inputs)
    else:
        model.generate(**inputs, cache=TideCache(model, arguments.budget))
    print(status_mib("VmHWM") - before, time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--budget", default="10%")
    parser.add_argument("--only", choices=["stock", "kvtide"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        measure(arguments)
        return
    growth = {}
    for name in ("kvtide", "stock"):
        with tempfile.TemporaryDirectory() as folder:
            line = [sys.executable, *sys.argv, "--only", name]
            output = subprocess.check_output(line, env=os.environ | {"KVTIDE_CACHE_DIR": folder})
        growth[name], seconds = map(float, output.split())
        print(f"{name}: the peak grew by {growth[name]:.0f} MiB, in {seconds:.0f} s", flush=True)
    print(f"kvtide's growth is {growth['kvtide'] / growth['stock']:.3f} of the stock cache's")


if __name__ == "__main__":
    main()
