"""The vLLM plugin behind `vllm serve`: a shared document, and `vllm bench serve` at equal pools.

Run it in the environment that `make test-vllm` makes. The platform there has no attention but
kvtide's, so the baseline is kvtide with a budget that keeps every page at 16 bits.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / "tests" / name) for name in ("vllm", "python")]

from transformers import AutoTokenizer

from engines import BLOCK_BYTES, HANDBOOK, MODEL, Serve, use_plain_cpu
from kvtide._cli.display import print_table

BUDGETS = ("110%", "10%")
DOCUMENT, QUESTIONS = 4096, 16
REQUESTS, PROMPT, NEW = 12, 1920, 128
POOL_BLOCKS = 140  # Two such requests at 16 bits, with their bookkeeping.
COLUMNS = {
    "new tokens a second": "output_throughput",
    "median first token, ms": "median_ttft_ms",
    "median later token, ms": "median_tpot_ms",
    "median request, ms": "median_e2el_ms",
}


def shared_document(budget: str, folder: str) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer.encode(HANDBOOK)
    document, seconds = [*text, *reversed(text)][:DOCUMENT], []
    flags = ["--max-model-len", DOCUMENT + 256]
    with Serve(folder, *flags, pool_bytes=512 * BLOCK_BYTES, KVTIDE_BUDGET=budget) as serve:
        serve.client.completions.create(model=MODEL, prompt="To warm up.", max_tokens=4)
        for i in range(QUESTIONS):
            prompt = document + tokenizer.encode(f"{chr(65 + i)}) What does part {i} say?")
            start = time.perf_counter()
            serve.client.completions.create(model=MODEL, prompt=prompt, max_tokens=1)
            seconds.append(time.perf_counter() - start)
    first, later = seconds[0], seconds[1:]
    times = (first, statistics.median(later), max(later))
    return [budget, *(f"{1000 * one:.0f}" for one in times), f"{first / max(later):.0f}"]


def load(budget: str, folder: str) -> list[str]:
    result = Path(folder) / "result.json"
    with Serve(folder, pool_bytes=POOL_BLOCKS * BLOCK_BYTES, KVTIDE_BUDGET=budget) as serve:
        line = [Path(sys.executable).with_name("vllm"), "bench", "serve", "--model", MODEL]
        line += ["--base-url", serve.url, "--dataset-name", "random", "--num-prompts", REQUESTS]
        line += ["--random-input-len", PROMPT, "--random-output-len", NEW - 1, "--ignore-eos"]
        line += ["--temperature", 0, "--percentile-metrics", "ttft,tpot,e2el"]
        line += ["--save-result", "--result-filename", result]
        subprocess.run(list(map(str, line)), check=True, stdout=subprocess.DEVNULL)
    figures = json.loads(result.read_text())
    if figures["completed"] != REQUESTS:
        sys.exit(f"only {figures['completed']} of {REQUESTS} requests were answered")
    return [budget, *(f"{figures[name]:.1f}" for name in COLUMNS.values())]


if __name__ == "__main__":
    use_plain_cpu()
    with tempfile.TemporaryDirectory() as folder:
        heads = ["budget", "first token, ms", "later: median", "slowest", "times as fast, at least"]
        print_table(heads, [shared_document(budget, folder) for budget in BUDGETS])
        print_table(["budget", *COLUMNS], [load(budget, folder) for budget in BUDGETS])
