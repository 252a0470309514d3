"""The quick part of `make test-families`."""

import pytest

import page
import trial
from planned import plan_of
from sweep import outcome_of
from tiny import tiny, tiny_config
from untested import check_untestable

QUICK = {
    "llama": "grouped queries",
    "gpt_oss": "sliding windows and sinks",
    "mimo_v2_flash": "heads that differ between layers",
    "llama4_text": "chunks",
    "deepseek_v3": "latent attention",
    "gemma4_text": "heads of 512 and shared keys",
    "qwen3_5": "linear layers, in a model that holds the text model",
    "falcon_h1": "recurrence and attention in one layer",
    "deepseek_v4": "compressed layers",
    "deepseek_v32": "indexed layers",
    "bloom": "an attention function of its own",
    "doge": "a mask of its own",
    "minimax": "a cache of its own",
    "mllama": "cross-attention",
    "mamba": "no KV",
}


@pytest.mark.parametrize("architecture", QUICK)
def test_an_architecture_fares_as_the_page_says(architecture):
    assert outcome_of(architecture) == page.read()[architecture], "run make test-families"


@pytest.mark.parametrize("architecture", ["gemma4_assistant", "gemma4_unified_assistant"])
def test_what_is_untested_does_not_run_by_itself(architecture):
    check_untestable(architecture)


def test_wrong_attention_fails_the_trial(monkeypatch):
    def with_a_wider_window(model, make=trial.tide_cache):
        model.config.sliding_window += 1
        return make(model)

    monkeypatch.setattr(trial, "tide_cache", with_a_wider_window)
    with pytest.raises(AssertionError, match="differ by"):
        trial.refusal_of(tiny("mistral"))


def test_a_stray_exception_is_no_refusal():
    with pytest.raises(IndexError) as stray:
        [][0]
    refusal = ValueError("kvtide cannot serve Model: list index out of range")
    with pytest.raises(ValueError, match="cannot serve") as caught:
        raise refusal from stray.value
    with pytest.raises(AssertionError, match="stray exception"):
        trial.feature_named(caught.value)


def test_wrong_bytes_fail_the_plan():
    with pytest.raises(AssertionError, match="tokens take"):
        plan_of(tiny_config("llama", num_key_value_heads=4), tiny("llama"), None)
