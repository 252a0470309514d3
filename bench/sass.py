"""The instructions that the CUDA attention kernels run for one window, from their SASS."""

import collections
import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# As in kernels/cuda/device/slices.cuh.
WALK, WEIGH, KEYS, VALUES, EXPAND = 1, 2, 0x100, 0x200, 0x1000

Counts = collections.Counter[str]


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    mark: int  # 0 for none.
    successors: tuple[int, ...]


def disassemble(nvdisasm: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "probe.cubin")
        flags = ["-std=c++20", "--expt-relaxed-constexpr", "-arch=compute_80", "-code=sm_90"]
        source = ROOT / "bench" / "sass_probe.cu"
        subprocess.run(["nvcc", *flags, f"-I{ROOT}", "-cubin", source, "-o", cubin], check=True)
        return subprocess.check_output([nvdisasm, "-c", cubin], text=True)


def parse(listing: str, kernel: str) -> list[Instruction]:
    text = next(part for part in listing.split("\n.text.")[1:] if kernel in part.split("\n")[0])
    labels: dict[str, int] = {}
    lines: list[tuple[str, str, str]] = []
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(lines)
        elif found := re.match(r"\s*/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)([^;]*)", line):
            lines.append((found[1], found[2], found[3]))
    code = []
    for at, (guard, opcode, operands) in enumerate(lines):
        target = re.search(r"\.L\w+", operands) if opcode.startswith("BRA") else None
        ends = opcode.split(".")[0] in ("BRA", "EXIT", "RET") and not (guard or "," in operands)
        successors = (*([labels[target[0]]] if target else []), *([] if ends else [at + 1]))
        mark = int(operands, 16) if opcode == "PMTRIG" else 0
        code.append(Instruction(opcode, mark, tuple(s for s in successors if s < len(lines))))
    return code


def shortest_round(code: list[Instruction], marks: set[int]) -> Counts:
    """The shortest way round a loop that passes all these marks and no others.

    It so leaves out what is rare: masks, rescaling, and the search of each 32 slots.
    """
    rounds = []
    for start in (at for at, instruction in enumerate(code) if instruction.mark == WALK):
        came_from: dict[tuple[int, frozenset[int]], tuple[int, frozenset[int]] | None] = {}
        queue = collections.deque([(start + 1, frozenset[int]())])
        came_from[queue[0]] = None
        while queue:
            at, seen = state = queue.popleft()
            if at == start and seen == marks:
                opcodes = Counts()
                while (before := came_from[state]) is not None:
                    opcodes[code[before[0]].opcode] += 1
                    state = before
                del opcodes["PMTRIG"]
                rounds.append(opcodes)
                break
            if mark := code[at].mark:
                if mark not in marks:
                    continue
                seen |= {mark}
            for following in ((successor, seen) for successor in code[at].successors):
                if following not in came_from:
                    came_from[following] = state
                    queue.append(following)
    return min(rounds, key=Counts.total)


def _reading(role: int, bits: int) -> set[int]:
    return {role + bits, role + bits + EXPAND}


def decode_round(code: list[Instruction], key_bits: int, value_bits: int) -> Counts:
    return shortest_round(code, {WEIGH} | _reading(KEYS, key_bits) | _reading(VALUES, value_bits))


def prompt_rounds(code: list[Instruction], key_bits: int, value_bits: int) -> Counts:
    """Of two warps, of which one expands keys and one values."""
    keys, values = _reading(KEYS, key_bits), _reading(VALUES, value_bits)
    return shortest_round(code, {WEIGH} | keys) + shortest_round(code, {WEIGH} | values)
