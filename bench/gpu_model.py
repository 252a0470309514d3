"""Models one layer's attention on an H100 from the kernels' SASS and bytes, beside SDPA's.

The layer has 32 query heads and 8 KV heads of 128, at 32,768 tokens. A kernel takes as long as its
busiest unit would at its peak rate. Latency, launches and the host are left out for both.
"""

import argparse
import dataclasses
from pathlib import Path

import sass

from kvtide._cli.display import print_table

# An H100 SXM, by its data sheet and the CUDA programming guide. It has four schedulers in each of
# 132 multiprocessors, and the rest is for one scheduler.
BYTES_A_SECOND = 3.35e12
CYCLES_A_SECOND = 4 * 132 * 1.83e9
SHARED_BYTES_A_CYCLE = 32
UNIT_CYCLES = {
    "tensor": (4, {"HMMA"}),
    "logic": (2, {"LOP3", "PRMT", "SHF", "FMNMX", "SEL", "FSEL", "ISETP", "FSETP", "IADD3", "LEA"}),
    "special": (8, {"MUFU", "I2F", "F2I"}),
}

KV_HEADS, GROUP, DIM, WINDOWS = 8, 4, 128, 1024
DENSE_BYTES = 2 * 32 * DIM * 2
RUNGS = [(16, 16), (8, 8), (8, 4), (4, 4), (4, 2), (2, 2)]
# As kernels/cuda/attention_wave.cc cuts the work up, with chunks of 512 tokens.
DECODE_SPAN_WINDOWS, PROMPT_SPANS = 24, 6
ENTRY_BYTES, LOG_BYTES = 64, 8

# For 32 rows and 32 tokens. FlashAttention-2's four warps take 128 rows and 64 tokens at a time:
# each reads the keys, the values and its own queries, and copies in a quarter of the first two.
TENSOR_CYCLES = 128 * UNIT_CYCLES["tensor"][0]
FLASH_CYCLES = (DENSE_BYTES * 1.25 + 32 * DIM * 2 / 2) / SHARED_BYTES_A_CYCLE


def shared_bytes(opcode: str) -> int:
    """A narrow access takes the banks' whole cycle, as a shuffle does."""
    if opcode.split(".")[0] not in ("LDS", "STS", "LDSM", "SHFL"):
        return 0
    return 512 if opcode.endswith((".128", ".4")) else 256 if opcode.endswith(".64") else 128


@dataclasses.dataclass(frozen=True)
class Loop:
    """For one warp and one window."""

    instructions: float
    cycles: float
    busiest: str

    @classmethod
    def of(cls, counts: sass.Counts, warps: int = 1) -> "Loop":
        units = {
            unit: cycles * sum(n for opcode, n in counts.items() if opcode.split(".")[0] in opcodes)
            for unit, (cycles, opcodes) in UNIT_CYCLES.items()
        }
        units["issue"] = counts.total()
        shared = sum(shared_bytes(opcode) * n for opcode, n in counts.items())
        units["shared memory"] = shared // SHARED_BYTES_A_CYCLE
        busiest = max(units, key=units.__getitem__)
        return cls(counts.total() / warps, units[busiest] / warps, busiest)

    def cells(self) -> list[str]:
        return [f"{self.instructions:.0f}", f"{self.cycles:.0f}, {self.busiest}"]


def page_bytes(key_bits: int, value_bits: int) -> int:
    scales = 0 if key_bits == 16 else 2 * 64 + 4 + DIM
    return 32 * DIM * (key_bits + value_bits) // 8 + scales


def decode_seconds(loop: Loop, windows: float, size: int) -> float:
    scratch = GROUP * (LOG_BYTES + DIM * 4 / DECODE_SPAN_WINDOWS) + ENTRY_BYTES
    attend = max(loop.cycles / CYCLES_A_SECOND, (size + scratch) / BYTES_A_SECOND)
    return KV_HEADS * windows * (attend + scratch / BYTES_A_SECOND)


def prompt_seconds(cycles: float, windows: float, *, tallies: bool) -> float:
    """No window is deleted until there are `windows`."""
    rows = KV_HEADS * GROUP * 32 * WINDOWS
    mean_windows = windows - windows**2 / WINDOWS / 2
    merged = tallies * (mean_windows * LOG_BYTES + PROMPT_SPANS * DIM * 4)
    return rows * (mean_windows * cycles / 32 / CYCLES_A_SECOND + merged / BYTES_A_SECOND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvdisasm", type=Path)
    listing = sass.disassemble(parser.parse_args().nvdisasm)
    decode, prompt = (sass.parse(listing, name) for name in ("DecodeKernel", "PromptKernel"))
    stock_decode = KV_HEADS * WINDOWS * DENSE_BYTES / BYTES_A_SECOND
    stock_prompt = prompt_seconds(FLASH_CYCLES, WINDOWS, tallies=False)
    loops, times = [], []
    for rung in RUNGS:
        one = Loop.of(sass.decode_round(decode, *rung))
        many = Loop.of(sass.prompt_rounds(prompt, *rung), warps=2)
        size = page_bytes(*rung)
        loops.append([str(rung), f"{size:,}", *one.cells(), *many.cells()])
        windows = WINDOWS * (1 if size == DENSE_BYTES else 0.1 * DENSE_BYTES / size)
        token = decode_seconds(one, windows, size)
        whole = prompt_seconds(many.cycles, windows, tallies=True)
        times.append(
            [
                *(str(rung), f"{windows:.0f}"),
                *(f"{token * 1e6:.1f}", f"{stock_decode / token:.2f}"),
                *(f"{whole * 1e3:.1f}", f"{stock_prompt / whole:.2f}"),
            ]
        )
    for name, cycles in (("SDPA", FLASH_CYCLES), ("SDPA at the tensor cores' peak", TENSOR_CYCLES)):
        whole = prompt_seconds(cycles, WINDOWS, tallies=False)
        cells = [f"{stock_decode * 1e6:.1f}", "1", f"{whole * 1e3:.1f}"]
        times.append([name, str(WINDOWS), *cells, f"{stock_prompt / whole:.2f}"])
    print_table(["rung", "bytes", "decode", "cycles", "prompt", "cycles"], loops)
    print("\nModeled, for a layer:")
    print_table(["rung", "windows", "token, us", "speed-up", "prompt, ms", "speed-up"], times)


if __name__ == "__main__":
    main()
