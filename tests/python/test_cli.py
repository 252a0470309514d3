"""The commands' plumbing and errors, on a tiny model with random weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_generate_streams_then_shows_the_tiers(command, folder, handbook):
    arguments = ["generate", folder, "-p", "Why?", "-d", handbook, "--max-new-tokens", 5]
    status, table, _ = command(*arguments)
    report = json.loads(command(*arguments, "--json")[1])
    assert status == 0
    assert table.startswith(report["answer"])
    assert all(word in table for word in ("hot", "warm", "cold", report["kernels"]))
    assert report["stats"]["tokens_seen"] > 2000
    assert report["stats"]["peak_bytes"] <= report["stats"]["budget_bytes"]


def test_generate_needs_no_document(command, folder):
    assert command("generate", folder, "-p", "Hello", "--max-new-tokens", 2)[0] == 0


def test_eval_gives_a_table_json_and_a_plot(command, folder, handbook, tmp_path):
    arguments = ["eval", folder, handbook, "--tokens", 600, "--scored", 40, "--facts", 2]
    arguments += ["--policy", "adaptive, fixed", "--kv-types", "tide4", "--budget", "60%,90KiB"]
    status, table, log = command(*arguments, "--plot", tmp_path / "a plot.png")
    assert status == 0
    assert folder.name in table
    assert "evaluating: 100%" in log
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"]

    results = json.loads(command(*arguments, "--json")[1])["results"]
    assert [r["policy"] for r in results] == [
        "stock",
        "lossless",
        *["adaptive"] * 2,
        *["fixed"] * 2,
    ]
    assert results[0]["peak_bytes"] == 600 * 256
    for result in results[2:]:
        assert results[1]["kl"] < result["kl_low"] <= result["kl"] <= result["kl_high"]
        assert result["peak_bytes"] <= result["budget_bytes"]
        assert result["facts_asked"] == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\x89PNG\r\n\x1a\n", "is binary"),
        (b"text, then \x00\x01", "is binary"),
        ("café au lait".encode("latin-1"), "saved as UTF-8"),
    ],
)
def test_bad_text_files_are_named(command, tmp_path, content, cause):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    for arguments in (["generate", "m", "-p", "Why?", "-d", path], ["eval", "m", path]):
        status, output, error = command(*arguments)
        assert (status, output) == (2, "")
        assert cause in error
        assert str(path) in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--budget", "lots"], "like 64MiB"),
        (["--budget", "1KiB"], "raise budget"),
        (["--policy", "lru"], "adaptive, qevict"),
        (["--tokens", 3000], "give a longer text"),
        (["--tokens", 9000], "the model has 4096"),
        (["--tokens", 300], "facts do not fit"),
        (["--tokens", 200], "--scored is 256"),
        (["--passages", 0], "1 or more"),
        (["--plot", "quality.doc"], ".png"),
        (["--plot", "no/such/folder.png"], "folder is missing"),
        (["--frobnicate"], "unrecognized"),
    ],
)
def test_bad_options_are_named(command, folder, handbook, arguments, cause):
    status, output, error = command("eval", folder, handbook, *arguments)
    assert (status, output) == (2, "")
    assert cause in error


def test_the_installed_command_names_an_unknown_model_without_a_traceback(tmp_path):
    arguments = [
        Path(sys.executable).with_name("kvtide"),
        "generate",
        tmp_path / "none",
        "-p",
        "Hi",
    ]
    run = subprocess.run(arguments, capture_output=True, text=True)
    assert run.returncode == 2
    assert run.stderr.startswith("kvtide: cannot load the model")
    assert run.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_torchs_threads_spin_briefly_unless_the_user_has_chosen(command, monkeypatch, given, spins):
    monkeypatch.setattr(os, "environ", dict(given))
    command("generate", "no model", "-p", " ")
    assert os.environ.get("GOMP_SPINCOUNT") == spins
