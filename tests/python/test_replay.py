"""kvtide replay, kvtide record and kvtide adjudicate, as a user runs them."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from helpers import TESTDATA
from kvtide._cli.native import REPLAY

FIXTURES = sorted((TESTDATA / "contract").glob("*.json"))
EVALUATED = TESTDATA / "contract" / "evaluated.json"
PUBLISHED = sorted((TESTDATA.parents[1] / "shared" / "data" / "qevicteval").glob("*.json"))


def write_trace(path, tokens=600, dtype=torch.float16, metadata=None, **replaced):
    torch.manual_seed(0)
    parts = {p: torch.randn(tokens, 4 if p == "q" else 2, 32) for p in "qkv"} | replaced
    tensors = {f"layers.3.{p}": x.to(dtype) for p, x in parts.items() if x is not None}
    safetensors.torch.save_file(tensors, path, metadata)
    return path


def test_the_verdict_pins_the_trace_and_two_runs_agree(replay, real_trace):
    options = [real_trace, "--budget", "20%", "--max-error", "0.9", "--seed", "010"]
    (first,), (second,) = replay(*options), replay(*options, "--threads", 1)
    verdict = first["verdict"]
    assert (verdict["contract_version"], verdict["outcome"]) == ("kvtide.verdict/v1", "supported")
    assert (verdict["decision"], verdict["reason"]) == ("integrate", "KVTIDE_EVALUATED")
    pins = verdict["provenance"]
    assert pins["trace_sha256"] == hashlib.sha256(real_trace.read_bytes()).hexdigest()
    assert (pins["budget"], pins["max_error"], pins["seed"]) == ("20%", 0.9, 10)
    assert first["policies"]["adaptive"]["peak_bytes"] <= pins["budget_bytes"]
    assert first["latency"].keys() == {"adaptive", "qevict", "evict", "recent"}
    assert second["policies"] == first["policies"]
    assert second["verdict"]["metrics"] == verdict["metrics"]


def test_a_budget_can_beat_eviction_and_be_far_from_the_full_cache(native, replay, real_trace):
    ample, tight = replay(real_trace, "--budget", "80%,15%", "--compare", "adaptive")
    assert (ample["closeness"]["close"], tight["closeness"]["close"]) == (True, False)
    assert tight["verdict"]["decision"] == "integrate"
    assert tight["closeness"]["output_error"] == tight["policies"]["adaptive"]["output_error"]
    assert "Not close to the full cache" in native("replay", real_trace, "--budget", "15%").stdout
    assert replay(real_trace, "--budget", "20%", "--prompt-tokens", 1000)[0]["closeness"] is None


def test_there_is_a_line_for_each_trace_and_budget(replay, real_trace, tmp_path):
    other = write_trace(tmp_path / "naïve trace.safetensors")
    reports = replay("--budget", "40%, 100 kb", real_trace, other, "--compare", "qevict")
    pins = [report["verdict"]["provenance"] for report in reports]
    assert [(p["trace"], p["budget"]) for p in pins] == [
        (str(path), budget) for path in (real_trace, other) for budget in ("40%", "100 kb")
    ]
    assert reports[0]["policies"].keys() == {"adaptive", "qevict", "evict"}
    assert reports[0]["notes"] == []
    assert "qevict codes those keys as they are" in reports[2]["notes"][0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_trace_needs_no_metadata(replay, tmp_path, dtype):
    (report,) = replay(write_trace(tmp_path / "t", dtype=dtype), "--budget", "200%")
    assert report["verdict"]["provenance"]["prompt_tokens"] == 600 - 256
    assert report["policies"]["adaptive"]["output_error"] < 1e-3


@pytest.mark.parametrize(
    ("options", "status", "verdict"),
    [
        ([], 0, "integrate (KVTIDE_EVALUATED)"),
        (["--max-error", "0.001"], 1, "abstain (KVTIDE_MAX_ERROR_EXCEEDED)"),
        (["--prompt-tokens", "1000"], 1, "abstain (KVTIDE_TRACE_TOO_SHORT)"),
        (["--policy", "evict"], 1, "abstain (KVTIDE_NO_MISSED_MASS_BENEFIT)"),
        (["--device", "cuda:99"], 1, "delegate (KVTIDE_RUNTIME_EVIDENCE_REQUIRED)"),
    ],
)
def test_only_require_makes_a_verdict_fail(native, real_trace, options, status, verdict):
    arguments = ["replay", real_trace, "--budget", "20%", *options]
    result = native(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Verdict: {verdict}" in result.stdout
    assert native(*arguments, "--require", "integrate").returncode == status


@pytest.mark.parametrize(
    ("changes", "reason", "cause"),
    [
        ({"metadata": {"format_version": "9"}}, "UNKNOWN_TRACE_VERSION", 'format_version is "9"'),
        ({"v": None}, "INVALID_TRACE", "layers.3.v is missing"),
        ({"k": torch.zeros(1, 600, 2, 32)}, "INVALID_TRACE", "layers.3.k has shape [1, 600,"),
        ({"k": torch.full((600, 2, 32), torch.nan)}, "INVALID_TRACE", "layers.3.k holds NaN"),
        ({"dtype": torch.float64}, "INVALID_TRACE", 'layers.3.q has dtype "F64"'),
    ],
)
def test_invalid_contents_are_unsupported(native, tmp_path, changes, reason, cause):
    result = native("replay", write_trace(tmp_path / "t", **changes), "--json")
    verdict = json.loads(result.stdout)["verdict"]
    assert result.returncode == 0
    assert (verdict["outcome"], verdict["reason"]) == ("unsupported", f"KVTIDE_{reason}")
    assert cause in verdict["explanation"]
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing: cannot read it: No such file"),
        (["."], "it is a folder"),
        (["pipe"], "it is a pipe"),
        (["cut"], 'cut: tensor "layers.3.v": data_offsets'),
        (["--budget", "lots"], 'budget is "lots"'),
        (["--budget", "1KiB"], "need a minimum"),
        (["--policy", "best"], 'unknown policy "best"'),
        (["--max-error", "nan"], "--max-error: nan is not a number"),
        (["--chunk", "0"], "--chunk: 0 is not a whole number of 1 or more"),
        (["--device", "cdua"], "cdua"),
        (["--hot-dtype", "f8"], "must be f16, bf16 or f32"),
        (["--prompt-tokens", "601"], "the trace has only 600 tokens"),
        (["--html", "nowhere/page.html"], "nowhere/page.html: cannot write it"),
        (["--html", "good"], "it is a trace"),
        (["--emit-contract", "c.json", "--budget", "30%,40%"], "one trace and one budget"),
        (["--emit-contract", "c.json", "--budget", "1%"], "too short for a contract"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(native, tmp_path, arguments, cause):
    (tmp_path / "cut").write_bytes(write_trace(tmp_path / "good").read_bytes()[:-10])
    os.mkfifo(tmp_path / "pipe")
    result = native("replay", "good", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"cut", "good", "pipe"}


def test_a_trace_is_mapped_and_not_loaded(tmp_path):
    path = write_trace(tmp_path / "t", unused=torch.zeros(128 << 20, dtype=torch.float16))
    # A small process runs it, because a child's peak starts at its parent's.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, REPLAY, path])
    assert int(output.split()[-1]) < 48 << 10


def test_an_emitted_contract_is_valid_and_observed(native, real_trace):
    request = native("replay", real_trace, "--budget", "20%", "--emit-contract", "-").stdout
    result = json.loads(native("adjudicate", "-", input=request).stdout)
    assert (result["outcome"], result["evidence"]["latency"]) == ("supported", "observed")
    assert result["metrics"]["recovery_latency_ns"] > 0
    digest = hashlib.sha256(REPLAY.read_bytes()).hexdigest()
    assert json.loads(request)["runtime"]["runtime_artifact_sha256"] == digest


@pytest.mark.parametrize("fixtures", [FIXTURES, PUBLISHED], ids=["own", "published"])
def test_fixtures_give_their_stored_results(native, fixtures):
    if not fixtures:
        pytest.skip("the published fixtures are not beside this checkout")
    assert native("adjudicate", "--check", *fixtures).returncode == 0
    lines = native("adjudicate", *fixtures).stdout.splitlines()
    assert list(map(json.loads, lines)) == [json.loads(f.read_text())["result"] for f in fixtures]


def test_a_check_fails_on_a_wrong_result(native):
    wrong = EVALUATED.read_text().replace('"integrate"', '"abstain"')
    result = native("adjudicate", "--check", EVALUATED, "-", input=wrong)
    assert result.returncode == 1
    assert 'result.decision is "integrate", but the fixture has "abstain"' in result.stdout


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_request_reads_alike_however_it_was_saved(native, tmp_path, mark, encoding):
    fixture = json.loads((TESTDATA / "contract" / "digest-edges.json").read_text())
    text = mark + json.dumps(fixture["request"], ensure_ascii=False, indent=1)
    (tmp_path / "r").write_text(text, encoding, newline="\r\n")
    assert json.loads(native("adjudicate", tmp_path / "r").stdout) == fixture["result"]


def test_an_endless_request_is_refused(native):
    result = native("adjudicate", "/dev/zero")
    assert (result.returncode, "over the limit of 64 MiB" in result.stderr) == (2, True)


@pytest.mark.parametrize("command", [["kvtide", "adjudicate"], ["kvtide-replay", "adjudicate"]])
def test_the_installed_commands_hand_over(command):
    program = Path(sys.executable).with_name(command[0])
    output = subprocess.check_output([program, *command[1:], EVALUATED])
    assert json.loads(output)["decision"] == "integrate"
