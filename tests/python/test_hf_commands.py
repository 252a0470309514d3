"""The commands, on models with latent attention and with layers that share keys."""

import json

import pytest
import transformers

from helpers import TRAINED_MODEL, tiny_model
from kvtide._profile import read_profile
from kvtide.hf._runner import Runner

FEATURES = {"deepseek_v3": "latent attention", "gemma4_text": "layers that share keys"}


@pytest.fixture(scope="module", params=FEATURES)
def checkpoint(request, tmp_path_factory):
    """Its config says not to use a cache, as many that have been fine-tuned do."""
    path = tmp_path_factory.mktemp("models") / request.param
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED_MODEL)
    tokenizer.save_pretrained(path)
    sizes = {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer)}
    tiny_model(request.param, use_cache=False, **sizes).save_pretrained(path)
    return path


def test_generate_gives_the_stock_answer_and_feeds_each_token_once(command, checkpoint):
    line = ["generate", checkpoint, "-p", "Hello", "--max-new-tokens", 6, "--json"]
    report = json.loads(command(*line, "--budget", "1GiB", "--hot-dtype", "f32")[1])
    runner = Runner.load(checkpoint)
    before, after = runner.chat_frame()
    prompt = before + runner.encode("Hello") + after
    assert report["answer"] == runner.decode(runner.answer(None, prompt, 6))
    assert report["stats"]["tokens_seen"] == len(prompt) + 5


def test_eval_runs_with_a_probes_profile(command, checkpoint, handbook, tmp_path):
    assert command("probe", checkpoint, "-o", tmp_path / "profile")[0] == 0
    assert [layer.number for layer in read_profile(tmp_path / "profile").layers] == [0, 1]
    line = ["eval", checkpoint, handbook, "--tokens", 400, "--scored", 16, "--passages", 1]
    line += ["--facts", 1, "--free-tokens", 2, "--budget", "60%", "--policy", "adaptive"]
    status, output, errors = command(*line, "--profile", tmp_path / "profile", "--json")
    assert status == 0, errors
    kl = {result["policy"]: result["kl"] for result in json.loads(output)["results"]}
    assert kl["lossless"] < min(1e-3, kl["adaptive"])


def test_calibrate_names_what_it_cannot_measure(command, checkpoint, handbook, tmp_path):
    status, _, errors = command("calibrate", checkpoint, handbook, "-o", tmp_path / "profile")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert FEATURES[checkpoint.name] in errors
