"""With an ample budget each program gives the stock cache's results, and kvtide does the work."""

import json
import os
import re
import subprocess
import sys

import pytest

from kvtide._cli.llama import PLUGIN
from kvtide._profile import HeadWeights, LayerProfile, Profile
from manual import ROOT, blocks
from programs import AMPLE, TIGHT, attended, run
from tiny_gguf import FAMILIES, HEAD_DIM, KV_HEADS, text, write


def complete(completion, model, *flags, **options):
    flags = ["-m", model, "-p", text(900), "-n", 40, "--temp", 0, "-no-cnv", *flags]
    return run(completion, *flags, **options)


def test_a_trained_model_gives_the_stock_text_only_while_the_budget_is_ample(completion, trained):
    # What follows these has no near tie, which rounding could break either way.
    prompt = (ROOT / "examples" / "handbook.txt").read_text()[:450]
    flags = ["-m", trained, "-p", prompt, "-n", 24, "-c", 512, "--temp", 0, "-no-cnv"]
    stock, ours = run(completion, *flags, "-fa", "on"), run(completion, *flags, kvtide=[AMPLE])
    assert ours.stdout == stock.stdout
    assert len(stock.stdout) > len(prompt) + 50
    assert attended(ours.stderr) > 100
    assert attended(stock.stderr) == 0
    # Were llama.cpp's own cache in use, forgetting the prompt would change nothing.
    forgetful = ["--budget=1200KiB", "--policy=recent", "--recent-tokens=0"]
    assert run(completion, *flags, kvtide=forgetful).stdout != stock.stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_full_layers_of_sliding_and_hybrid_models_are_served(completion, tiny, family):
    ours = complete(completion, tiny(family), kvtide=[AMPLE])
    assert ours.stdout == complete(completion, tiny(family)).stdout
    full = FAMILIES[family][1]
    assert f"serving {len(full)} layers ({' '.join(map(str, full))})" in ours.stderr
    assert "slot 0 holds 941 tokens" in ours.stderr


@pytest.mark.parametrize("family", ["deepseek2", "gemma4"])
def test_latents_and_wide_heads_hold_a_tight_budget(completion, tiny, family):
    said = complete(completion, tiny(family), "-c", 1024, kvtide=["--budget=40%"]).stderr
    held, dense = map(float, re.search(r"tokens in (\S+) MiB, .* take (\S+) MiB", said).groups())
    numbers = {"deepseek2": 3 * (128 + 32), "gemma4": 2 * KV_HEADS * 1024}[family]
    assert dense == pytest.approx(941 * 2 * numbers / 2**20, abs=0.01)
    assert held <= 0.4 * 1024 * 2 * numbers / 2**20 + 0.005


def test_layers_that_share_keys_stop_the_program(completion, tmp_path):
    model = write(tmp_path / "model", "gemma4", shared_layers=2)
    assert "share their keys" in complete(completion, model, kvtide=[AMPLE], status=2).stderr


def test_llama_cli_chats(build, tiny):
    def reply(kvtide):
        flags = ["-m", tiny(), "-p", text(100), "-n", 40, "--temp", 0, "--single-turn"]
        result = run(build / "llama-cli", *flags, "--no-show-timings", kvtide=kvtide)
        return re.findall(r"[A-Za-z ]{30,}", result.stdout), attended(result.stderr)

    (stock, _), (ours, tokens) = reply(None), reply([AMPLE])
    assert len(stock) >= 2
    assert ours == stock
    assert tokens > 140


def test_llama_perplexity_finds_no_divergence_until_the_budget_binds(build, tiny, tmp_path):
    (tmp_path / "text").write_text(text(4200))
    flags = ["-m", tiny(), "-c", 1024, "--kl-divergence-base", tmp_path / "logits"]
    run(build / "llama-perplexity", *flags, "-f", tmp_path / "text")

    def divergence(*options):
        result = run(build / "llama-perplexity", *flags, "--kl-divergence", kvtide=options)
        assert attended(result.stderr) >= 4096
        return float(re.search(r"Mean +KLD: *(\S+)", result.stdout)[1])

    assert divergence(AMPLE) < 1e-4
    assert 1e-4 < divergence("--budget=50%") < divergence("--budget=20%")


def test_llama_bench_restores_its_depth_and_holds_the_budget(build, tiny):
    flags = ["-m", tiny(), "-d", 1000, "-p", 64, "-n", 8, "-r", 2, "-o", "json"]
    result = run(build / "llama-bench", *flags, kvtide=["--budget=20%"])
    assert [test["devices"] for test in json.loads(result.stdout)] == ["KVTIDE"] * 2
    assert 1000 < attended(result.stderr) < 2000
    held = re.findall(r"holds (\d+) tokens in (\S+) MiB", result.stderr)
    budgets = re.findall(r"within (\S+) MiB", result.stderr)
    assert [tokens for tokens, _ in held] == ["1064", "1008"]
    assert all(float(own) <= float(most) for (_, own), most in zip(held, budgets, strict=True))


def test_threads_change_no_token(completion, tiny):
    one, three = (complete(completion, tiny(), "-t", count, kvtide=[TIGHT]) for count in (1, 3))
    assert one.stdout == three.stdout


def test_a_backing_store_is_used_and_cleared(completion, tiny, tmp_path):
    said = complete(completion, tiny(), kvtide=[TIGHT, "--backing", tmp_path]).stderr
    assert " 0 deleted" in said
    assert int(re.search(r"gave (\d+) recalls", said)[1]) > 0
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize(("family", "status"), [("gemma3", 0), ("llama", 2)])
def test_a_profile_gives_the_served_layers_their_part(completion, tiny, tmp_path, family, status):
    heads = [HeadWeights(1, 1, 1, 0.5)] * KV_HEADS
    layers = [LayerProfile(number, HEAD_DIM, heads) for number in range(12)]
    Profile("some model", "", [], layers).write(tmp_path / "profile")
    options = [TIGHT, "--profile", tmp_path / "profile"]
    said = complete(completion, tiny(family), kvtide=options, status=status).stderr
    assert ("the profile is for another model" in said) == bool(status)


@pytest.mark.parametrize(
    ("flags", "options", "cure"),
    [
        (["-ctk", "q8_0"], [AMPLE], "remove -ctk"),
        (["-ctv", "bf16"], [AMPLE], "remove -ctk and -ctv"),
        (["-fa", "off"], [AMPLE], "pass -fa on"),
        (["-nkvo"], [AMPLE], "remove -nkvo"),
        (["-ngl", "0"], [AMPLE], "remove -nkvo and -ngl"),
        (["-dev", "none"], [AMPLE], "would leave kvtide out"),
        (["-sm", "none", "-mg", "-1"], [AMPLE], "would leave kvtide out"),
        (["-kvu"], [AMPLE], "pass -np N"),
        (["-c", 1024, "-n", 200, "--context-shift"], [AMPLE], "--no-context-shift"),
        ([], ["--budget=10KiB"], "--budget"),
        ([], [AMPLE, "--policy=newest"], "newest"),
        (["--no-such-flag"], [AMPLE], "--no-such-flag"),
    ],
)
def test_what_cannot_be_served_stops_with_its_cure(completion, tiny, flags, options, cure):
    result = complete(completion, tiny(), *flags, kvtide=options, status=2)
    assert re.search(f"kvtide: .*{cure}", result.stderr)


def test_a_later_context_with_no_layer_to_serve_stops_too(build, tiny):
    flags = ["-m", tiny(), "-p", 8, "-n", 0, "-nkvo", "0,1"]
    said = run(build / "llama-bench", *flags, kvtide=[AMPLE], status=2).stderr
    assert attended(said) > 0
    assert "no layer to serve" in said


def test_attention_that_is_not_causal_stops(build, tiny):
    flags = ["-m", tiny(), "-p", text(20), "--attention", "non-causal", "--pooling", "mean"]
    result = run(build / "llama-embedding", *flags, "-np", 2, kvtide=[AMPLE], status=2)
    assert "--attention causal" in result.stderr


def test_a_program_that_does_not_load_the_plugin_is_not_started(tmp_path):
    script = tmp_path / "program"
    script.write_text(f'#!/bin/sh\n[ "$1" = --list-devices ] || touch "{tmp_path}/started"\n')
    script.chmod(0o755)
    assert "shared libraries" in run(script, kvtide=[AMPLE], status=2).stderr
    assert not (tmp_path / "started").exists()
    assert "cannot run" in run(tmp_path / "missing", kvtide=[AMPLE], status=2).stderr


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"KVTIDE_BUDGET": ""}, "set KVTIDE_BUDGET"),
        ({"KVTIDE_SINK_TOKENS": "-1"}, "must be a whole number"),
        ({"KVTIDE_DEVICE": "cuda"}, "only on the CPU"),
        ({"KVTIDE_KERNELS": "sse"}, "this processor runs only"),
    ],
)
def test_a_bad_variable_stops_the_program(completion, tiny, variables, cause):
    plain = {"GGML_BACKEND_PATH": PLUGIN, "KVTIDE_BUDGET": "1GiB"}
    result = subprocess.run(
        [completion, "-m", tiny(), "-dev", "KVTIDE"],
        env=plain | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert cause in result.stderr


LOAD_AS_VERSION = """
import ctypes, sys
ggml = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
ggml.ggml_backend_reg_get.restype = ctypes.POINTER(ctypes.c_int)
version = ggml.ggml_backend_reg_get(0)
version[0] += int(sys.argv[2])
ggml.ggml_backend_load(sys.argv[3].encode())
"""


@pytest.mark.parametrize("change", [-1, 0, 1])
def test_an_unknown_api_version_or_layout_stops_the_program(completion, change):
    ggml = next(completion.parents[1].glob("*/libggml.so"))
    line = [sys.executable, "-c", LOAD_AS_VERSION, ggml, str(change), PLUGIN]
    result = subprocess.run(line, env={"KVTIDE_BUDGET": "1GiB"}, capture_output=True, text=True)
    assert result.returncode == (2 if change else 0)
    assert ("kvtide: this llama.cpp has a back-end API" in result.stderr) == bool(change)


def test_the_manuals_commands_run(build, tiny, tmp_path):
    served, plain = blocks("llama.md", "sh")
    (tmp_path / "model.gguf").symlink_to(tiny())
    variables = {"PATH": f"{os.environ['PATH']}:{build}", "LLAMA_ARG_HOST": "llama.sock"}
    options = {"cwd": tmp_path, "env": os.environ | variables, "text": True}
    result = subprocess.run(["bash", "-ec", plain], capture_output=True, check=True, **options)
    assert "within 1.20 MiB" in result.stderr
    line = ["bash", "-c", f"exec {served}"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, **options) as server:
        first = next(
            (said for said in server.stderr if "kvtide:" in said or "listening" in said), ""
        )
        server.kill()
    assert "within 1024.00 MiB for each of 2 slots" in first
