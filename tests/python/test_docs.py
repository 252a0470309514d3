"""Runs the manual's examples as they are written, with small stand-ins for models and texts."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import kvtide
from helpers import TRAINED_MODEL, tiny_model, tokens
from kvtide.hf import TideCache
from manual import PAGES, ROOT, commands, examples

# tests/package, tests/llama and tests/vllm run these, and test_surface.py reads the last.
ELSEWHERE = {"install.md", "c.md", "cpp.md", "extending.md", "llama.md", "vllm.md", "surface.md"}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
# The commands of those pages have tests of their own, and each takes seconds to load torch.
MARKS = {"gpu.md": NEEDS_GPU} | dict.fromkeys(
    ["results.md", "commands.md", "calibration.md", "budget.md", "replay.md", "sidecar.md"],
    pytest.mark.long,
)


@pytest.fixture(scope="module")
def model():
    return tiny_model(
        vocab_size=49152, max_position_embeddings=8192, num_hidden_layers=4, head_dim=64
    )


@pytest.fixture(scope="module")
def workplace(model, handbook):
    """A folder with every file that an example names. A folder there hides a hub's model."""
    # pytest's own folders can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="kvtide") as name:
        folder = Path(name)
        model.save_pretrained(folder / TRAINED_MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED_MODEL)
        tokenizer.save_pretrained(folder / TRAINED_MODEL)
        (folder / TRAINED_MODEL.replace("135M", "360M")).symlink_to(folder / TRAINED_MODEL)
        for shared in ("examples", "testdata"):
            (folder / shared).symlink_to(ROOT / shared)
        for text in ("book.txt", "report.txt", "wikitext2-raw-test.txt"):
            (folder / text).write_text(2 * handbook.read_text())
        shutil.copy(handbook, folder / "moby-dick.md")
        yield folder


def run_shell(line, stack):
    line = line.removeprefix("sudo ")
    if line.startswith("make "):  # These would run this very test; make test-fresh runs them.
        line = line.replace("make", f"make --dry-run -C '{ROOT}'", 1)
    if not line.endswith("&"):
        result = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
        assert result.returncode == 0, f"{line}\n{result.stderr}"
        return
    line = ["bash", "-c", f"exec {line[:-1]}"]
    server = stack.enter_context(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    assert any(" ready" in said for said in server.stderr)


def assumed(model):
    """The names that the Python examples leave to the reader."""
    q, k, v = (torch.randn(40, heads, 64) for heads in (9, 3, 3))
    shape = {"layers": 1, "query_heads": 9, "kv_heads": 3, "head_dim": 64}
    return {
        "kvtide": kvtide,
        "TideCache": TideCache,
        "model": model,
        "document_ids": tokens(500),
        "questions": [tokens(20), tokens(30)],
        "inputs": {"input_ids": tokens(40), "max_new_tokens": 2},
        "cache": kvtide.Cache(**shape, budget="1MiB", model_id="my-model"),
        "tide_cache": TideCache(model, "1MiB"),
        **{"layer": 0, "q": q, "k": k, "v": v},
    }


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, []))
        for page in PAGES
        if page.name not in ELSEWHERE and examples(page)
    ],
)
def test_the_examples_run(page, workplace, model, real_trace, monkeypatch):
    monkeypatch.chdir(workplace)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    shutil.copy(real_trace, "trace.safetensors")
    names = assumed(model)
    with contextlib.ExitStack() as stack:
        for language, text in examples(page):
            assert language in ("sh", "python")
            if language == "python":
                exec(text, names)
                continue
            for line in commands(text):
                run_shell(line, stack)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text().split("```")[::2])
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []
