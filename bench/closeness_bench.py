"""A replay's errors beside live answers at the same budgets, which sets replay's limit."""

import argparse
import json
import subprocess
import sys
import tempfile
from typing import Any

from kvtide._cli.display import print_table

BUDGETS = "40%,25%,20%,15%,10%,6%"


def kvtide(*arguments: str) -> list[Any]:
    line = [sys.executable, "-m", "kvtide", *arguments, "--json"]
    output = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
    return list(map(json.loads, output.splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to kvtide eval, such as --questions FILE."
    )
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--budget", default=BUDGETS)
    known, asking = parser.parse_known_args()
    sources, budgets = (known.model, known.text), ("--budget", known.budget)
    quick = ("--free-tokens", "0", "--step", "64", "--policy", "adaptive")
    (live,) = kvtide("eval", *sources, *budgets, *quick, *asking)
    with tempfile.NamedTemporaryFile() as trace:
        kvtide("record", *sources, "--tokens", str(live["tokens"] - 64), "-o", trace.name)
        reports = kvtide("replay", trace.name, *budgets, "--compare", "adaptive")
    names = ("output_error", "lookup_error", "future_missed_mass")
    print_table(
        ["budget", *names, "live KL on answers", "kept"],
        [
            [
                result["budget"],
                *(f"{report['policies']['adaptive'][name] or 0:.3f}" for name in names),
                f"{result['questions']['kl']:.4f}",
                f"{result['questions']['kept']} of {result['questions']['stock_right']}",
            ]
            for result, report in zip(live["results"][2:], reports, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
