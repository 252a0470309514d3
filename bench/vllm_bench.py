"""Requests of 2,048 tokens through vLLM from one pool, with and without compression.

Run it in the environment that `make test-vllm` makes. The platform there has no attention but
kvtide's, so the peer is kvtide with a budget that keeps every page at 16 bits.
"""

import os
import sys
import time
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / "tests" / name) for name in ("vllm", "python")]

from engines import HANDBOOK, engine, use_plain_cpu
from kvtide._cli.display import print_table

REQUESTS, PROMPT, NEW = 6, 1920, 128
POOL_BLOCKS = 68  # One such request at 16 bits, with its bookkeeping.


def measure(budget: str) -> list[str]:
    from vllm import SamplingParams

    with engine(budget, POOL_BLOCKS, max_model_len=PROMPT + NEW) as llm:
        inner, text = llm.llm_engine, llm.get_tokenizer().encode(HANDBOOK)
        settings = SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True)
        for i in range(REQUESTS):
            inner.add_request(str(i), {"prompt_token_ids": text[i : i + PROMPT]}, settings)
        most, start = 0, time.perf_counter()
        while inner.has_unfinished_requests():
            inner.step()
            most = max(most, len(inner.engine_core.engine_core.scheduler.running))
        seconds = time.perf_counter() - start
    return [budget, str(most), f"{seconds:.0f}", f"{REQUESTS * NEW / seconds:.1f}"]


if __name__ == "__main__":
    use_plain_cpu()
    os.environ["KVTIDE_BUDGET"] = "10%"
    rows = [measure(budget) for budget in ("110%", "10%")]
    print_table(["budget", "requests at once", "seconds", "new tokens a second"], rows)
