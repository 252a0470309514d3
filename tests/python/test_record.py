import json

import pytest
import safetensors.torch
import torch

from helpers import forward, tiny_model, tokens
from kvtide.hf._recorder import record
from kvtide.hf._runner import Runner


def recorded(family, wanted=None):
    runner = Runner(tiny_model(family), None)
    ids = tokens(150)[0].tolist()
    return runner, *record(runner, ids, wanted, torch.float32, 64, lambda _: None)


def test_keys_and_values_are_those_of_the_stock_cache():
    runner, tensors, _ = recorded("llama", [1])
    stock = runner.stock_cache()
    forward(runner.model, stock, tokens(150))
    assert tensors.keys() == {"layers.1.q", "layers.1.k", "layers.1.v"}
    for part, expected in (("k", stock.layers[1].keys), ("v", stock.layers[1].values)):
        actual = tensors[f"layers.1.{part}"].transpose(0, 1)
        torch.testing.assert_close(actual, expected[0], atol=1e-4, rtol=0)


def test_settings_are_given_for_each_layer_only_where_they_differ():
    metadata = recorded("gemma2")[2]
    assert (metadata["soft_cap"], metadata["layers.0.sliding_window"]) == ("2.0", "24")
    assert float(metadata["scale"]) == pytest.approx(1 / 3)
    assert not {"sliding_window", "layers.1.sliding_window", "latent"} & metadata.keys()
    assert metadata["format_version"] == "1"


@pytest.mark.parametrize(
    ("family", "wanted", "setting", "widths"),
    [
        ("deepseek_v3", 1, ("latent", "true"), {"1.q": 40, "1.k": 8, "1.v": 32}),
        ("llama4_text", 0, ("attention_chunk", "40"), {"0.q": 32, "0.k": 32, "0.v": 32}),
        (
            "gemma4_text",
            3,
            ("layers.3.shares_layer", "1"),
            {"1.q": 32, "1.k": 32, "1.v": 32, "3.q": 32},
        ),
    ],
)
def test_latent_chunked_and_sharing_layers_make_a_trace_of_version_2(
    family, wanted, setting, widths
):
    _, tensors, metadata = recorded(family, [wanted])
    assert {name.removeprefix("layers."): x.shape[2] for name, x in tensors.items()} == widths
    assert {setting, ("format_version", "2")} <= set(metadata.items())


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "gpt2", "lfm2", "deepseek_v3", "llama4_text", "gemma4_text"]
)
def test_every_family_replays_without_loss(replay, tmp_path, family):
    _, tensors, metadata = recorded(family)
    safetensors.torch.save_file(tensors, tmp_path / "t", metadata)
    (report,) = replay(tmp_path / "t", "--budget", "1GiB", "--hot-dtype", "f32")
    assert report["policies"]["adaptive"]["output_error"] < 1e-5


def test_the_command_writes_a_trace_that_replays(command, replay, folder, handbook, tmp_path):
    options = ["--tokens", 300, "--prompt-tokens", 100, "--layers", "1-1", "--json"]
    status, output, _ = command("record", folder, handbook, "-o", tmp_path / "t", *options)
    assert (status, json.loads(output)["bytes"]) == (0, (tmp_path / "t").stat().st_size)
    (tmp_path / "other").touch()
    assert (tmp_path / "t").stat().st_mode == (tmp_path / "other").stat().st_mode
    pins = replay(tmp_path / "t")[0]["verdict"]["provenance"]
    assert [pins[key] for key in ("layers", "tokens", "prompt_tokens")] == [1, 300, 100]
    assert pins["model"] == str(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--layers", "2"], "layers with a KV cache are 0, 1"),
        (["--layers", "3-1"], "not a list of layers"),
        (["--tokens", 9000], "lower --tokens"),
        (["--tokens", 10, "--prompt-tokens", 11], "of only 10 tokens"),
        (["-o", "nowhere/t"], "cannot write"),
    ],
)
def test_bad_options_are_named(command, folder, handbook, tmp_path, options, cause):
    status, _, errors = command("record", folder, handbook, "-o", tmp_path / "t", *options)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert cause in errors
