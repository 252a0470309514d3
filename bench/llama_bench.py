"""kvtide in native builds of llama.cpp, by that project's own programs, beside its peers."""

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from kvtide._cli.display import print_table

QUALITY_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SPEED_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
Q4_0_SHARE = "28.125%"  # 4.5 bits of 16.
# Each peer's KV type is chosen at this depth, since filling the full one takes many minutes.
CHOICE_DEPTH = 2048
PROMPT_TOKENS, NEW_TOKENS = 512, 32
KVTIDE = [sys.executable, "-m", "kvtide"]

Line = Sequence[object]


def run(line: Line) -> tuple[str, float]:
    """Gives its standard output, and its peak resident memory in MiB."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([*map(str, line)], stdout=subprocess.PIPE, stderr=log, text=True)
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{line[0]} failed:\n{log.read()[-2000:]}")
    return output, usage.ru_maxrss / 1024


@dataclasses.dataclass(frozen=True)
class Peers:
    folder: Path

    def program(self, name: str, peer: str = "llama.cpp") -> Path:
        return self.folder / peer / "build" / "bin" / name

    def kept(self, model: str, suffix: str) -> Path:
        (self.folder / "models").mkdir(exist_ok=True)
        return self.folder / "models" / f"{Path(model).name}-{suffix}"

    def gguf(self, model: str, kind: str = "f16") -> Path:
        path = self.kept(model, f"{kind}.gguf")
        partial = path.with_suffix(".partial")
        if path.exists():
            return path
        if kind == "f16":
            files = ["*.json", "model*.safetensors"]
            source = huggingface_hub.snapshot_download(model, allow_patterns=files)
            converter = self.folder / "llama.cpp" / "source" / "convert_hf_to_gguf.py"
            run([sys.executable, converter, source, "--outtype", kind, "--outfile", partial])
        else:
            run([self.program("llama-quantize"), self.gguf(model), partial, kind])
        return partial.rename(path)

    def launcher(self, model: str, *options: str) -> Line:
        profile = self.kept(model, "profile.json")
        if not profile.exists():
            run([*KVTIDE, "probe", model, "-o", profile])
        return [*KVTIDE, "llama", "--profile", profile, *options, "--"]


def quality(peers: Peers, text: Path, tokens: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        line = [peers.program("llama-perplexity"), "-m", peers.gguf(QUALITY_MODEL), "-fa", "on"]
        line += ["-c", tokens, "-t", 2, "--kl-divergence-base", f"{folder}/logits"]
        run([*line, "-f", text, "--chunks", 1])
        arms = {"q4_0": [*line, "-ctk", "q4_0", "-ctv", "q4_0"]} | {
            f"kvtide {share}": [*peers.launcher(QUALITY_MODEL, "--budget", share), *line]
            for share in (Q4_0_SHARE, "20%", "10%")
        }
        for name, arm in arms.items():
            output, _ = run([*arm, "--kl-divergence"])
            found = re.findall(r"^(?:Mean +KLD|Same top p): *(.*)", output, re.MULTILINE)
            rows.append([name, *(" ".join(figure.split()) for figure in found)])
            print(*rows[-1], file=sys.stderr)
    print_table(["cache", "KL", "same top token"], rows)


@dataclasses.dataclass(frozen=True)
class Speed:
    """In tokens a second. ik_llama.cpp's program cannot time a prompt at a depth."""

    prompt: float | None
    generation: float
    resident_mib: float


def time_llama(line: Line, depth: int) -> Speed:
    output, resident = run([*line, "-d", depth, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-r", 3])
    prompt, generation = (test["avg_ts"] for test in json.loads(output))
    return Speed(prompt, generation, resident)


def time_ik(line: Line, depth: int) -> Speed:
    output, resident = run([*line, "-p", 0, "-n", 0, "-gp", f"{depth},{3 * NEW_TOKENS}", "-r", 1])
    return Speed(None, json.loads(output[output.index("[") :])[0]["avg_ts"], resident)


def best_of(speeds: dict[str, Speed]) -> str:
    """The fastest to generate; of those within noise of that, the fastest to read a prompt."""
    most = max(speed.generation for speed in speeds.values())
    close = [name for name, speed in speeds.items() if speed.generation >= 0.95 * most]
    return max(close, key=lambda name: speeds[name].prompt or speeds[name].generation)


def speed(peers: Peers, depth: int) -> None:
    flags = ["-m", peers.gguf(SPEED_MODEL, "Q4_0"), "-t", 2, "-fa", 1, "-o", "json"]
    # With its rotation of a quantized cache, llama.cpp aborts on this model. It is faster without.
    os.environ["LLAMA_ATTN_ROT_DISABLE"] = "1"
    stock = [peers.program("llama-bench"), *flags]
    fork = [peers.program("llama-bench", "ik_llama.cpp"), *flags, "-rtr", 1]
    ours = [*peers.launcher(SPEED_MODEL, "--budget=10%", f"--max-tokens={depth}"), *stock]
    rows = []

    def measure(name: str, line: Line, depth: int) -> Speed:
        own = (time_ik if name.startswith("ik") else time_llama)(line, depth)
        prompt = "" if own.prompt is None else f"{own.prompt:.1f}"
        rows.append(
            [name, f"{depth:,}", prompt, f"{own.generation:.2f}", f"{own.resident_mib:,.0f}"]
        )
        print(*rows[-1], file=sys.stderr)
        return own

    measure("llama.cpp f16", stock, 0)
    measure("kvtide 10%", ours, 0)
    for peer, line, types in (("llama.cpp", stock, "f16 q8_0"), ("ik", fork, "f16 q8_0 q6_0")):
        lines = {f"{peer} {kind}": [*line, "-ctk", kind, "-ctv", kind] for kind in types.split()}
        best = best_of({name: measure(name, own, CHOICE_DEPTH) for name, own in lines.items()})
        if depth != CHOICE_DEPTH:
            measure(best, lines[best], depth)
    measure("kvtide 10%", ours, depth)
    print_table(["cache", "depth", "prompt, t/s", "generation, t/s", "peak MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="where scripts/peer has built both")
    parser.add_argument("--text", type=Path, help="to measure quality on: twice --tokens or more")
    parser.add_argument("--tokens", type=int, default=8192, help="the context, for quality")
    parser.add_argument("--depth", type=int, default=16384, help="the context, for speed")
    parser.add_argument("--no-speed", dest="speed", action="store_false")
    arguments = parser.parse_args()
    if arguments.text:
        quality(Peers(arguments.peers), arguments.text, arguments.tokens)
    if arguments.speed:
        speed(Peers(arguments.peers), arguments.depth)


if __name__ == "__main__":
    main()
