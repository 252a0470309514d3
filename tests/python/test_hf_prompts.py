"""`generate` reads a long prompt in chunks, and notices one that has been edited."""

import pytest
import torch

from helpers import (
    FAMILIES,
    JAMBA,
    ample,
    assert_near,
    forward,
    generate,
    left_pad,
    tiny_model,
    tiny_qwen_vl,
    tokens,
)
from kvtide._eval.quiz import Item, follow
from kvtide.hf import TideCache
from kvtide.hf._onednn import use_onednn
from kvtide.hf._runner import Runner

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.fixture
def model():
    return tiny_model()


def watch(model):
    """Gives a list that gains the length of each pass."""
    passes = []
    layer = getattr(model.model, "language_model", model.model).layers[0]
    layer.register_forward_pre_hook(lambda _, args: passes.append(args[0].shape[1]))
    return passes


def passes_of(model, cache, ids, count=2, **options):
    """Also checks that the logits are the stock cache's."""
    expected = generate(model, None, ids, count, **LOGITS, **options)
    passes = watch(model)
    assert_near(generate(model, cache, ids, count, **LOGITS, **options).logits, expected.logits)
    return passes


def test_the_readmes_call_reads_in_chunks(model):
    cache, passes = TideCache(model, "10%", probe=False), watch(model)
    model.generate(input_ids=tokens(1000), max_new_tokens=2, cache=cache)
    assert passes == [104, *[128] * 7, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_chunks_give_the_stock_logits(family):
    model = tiny_model(family)
    cache = ample(model)
    expected = generate(model, None, ids := left_pad([tokens(260), tokens(400, 1)]), 2, **LOGITS)
    assert_near(generate(model, cache, ids, 2, **LOGITS).logits, expected.logits)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 4}], ids=str
)
def test_a_later_turn_is_read_in_chunks(model, options):
    cache, ids = ample(model), tokens(100).repeat(1, 4)
    forward(model, cache, ids[:, :50])
    passes = passes_of(model, cache, ids, 6, **options)
    assert (max(passes), passes[0] < 128) == (128, True)


def test_embeddings_are_read_in_chunks(model):
    embeddings = model.get_input_embeddings()(tokens(200)).detach()
    options = {"inputs_embeds": embeddings, "attention_mask": torch.ones(1, 200)}
    cache = ample(model)
    expected = model.generate(**options, max_new_tokens=3)
    passes = watch(model)
    assert model.generate(**options, max_new_tokens=3, cache=cache).equal(expected)
    assert passes == [72, 128, 1, 1]


def test_a_given_chunk_size_is_honoured(model):
    assert passes_of(model, ample(model), tokens(500), prefill_chunk_size=300) == [300, 200, 1]


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("phi3", {"original_max_position_embeddings": 200, "rope_parameters": LONG_ROPE}, 272),
        (
            "llama",
            {
                "max_position_embeddings": 200,
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0},
            },
            400,
        ),
        (
            "jamba",
            {
                "attn_layer_period": 2,
                "attn_layer_offset": 1,
                "num_experts": 2,
                "use_mamba_kernels": False,
            },
            400,
        ),
    ],
    ids=["long RoPE", "dynamic RoPE", "recurrent layers that start again"],
)
def test_no_cut_is_made_that_would_change_the_logits(family, settings, expected):
    model = tiny_model(family, **settings)
    cache = ample(model)
    if family == "phi3":  # With a cache, the stock model's later steps lose the text.
        passes = watch(model)
        logits = generate(model, cache, tokens(400), 1, **LOGITS).logits[0]
        assert_near(logits, forward(model, None, tokens(400))[:, -1])
    else:
        passes = passes_of(model, cache, tokens(400), 1)
    assert passes[0] == expected


def test_hidden_states_cover_the_whole_prompt(model):
    output = generate(model, ample(model), tokens(300), 1, output_hidden_states=True, **LOGITS)
    assert output.hidden_states[0][-1].shape[1] == 300


def test_a_prompt_with_an_image_is_read_whole():
    model, inputs = tiny_qwen_vl()
    ids = torch.cat([inputs.pop("input_ids"), tokens(200).clamp(min=4)], 1)
    inputs["mm_token_type_ids"] = (ids == 1).int()
    assert passes_of(model, ample(model), ids, **inputs) == [222, 1]


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_an_interrupted_prompt_is_undone_whole(family):
    model = tiny_model(family)
    cache, ids = ample(model), tokens(400)
    forward(model, cache, ids[:, :20])

    def interrupt(*_):
        if cache.get_seq_length() > 300:
            raise KeyboardInterrupt

    hook = model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        generate(model, cache, ids, 2, num_beams=2)
    hook.remove()
    assert cache.get_seq_length() == 20
    passes_of(model, cache, ids)


@pytest.mark.parametrize(
    "options", [{}, {"prefill_chunk_size": 8}, {"prompt_lookup_num_tokens": 4}], ids=str
)
def test_an_edited_prompt_is_refused_with_a_remedy(model, options, tmp_path):
    first, cache = ample(model), ample(model)
    ids = torch.cat([generate(model, first, tokens(30), 4), tokens(5, 1)], 1)
    first.save(tmp_path / "talk")
    cache.load(tmp_path / "talk")
    ids[0, 10] += 1
    for used in (first, cache.fork(), cache):
        with pytest.raises(ValueError, match=r"differs at token 10 .* cache.crop\(-23\)"):
            generate(model, used, ids, 2, **options)
    cache.crop(-23)
    assert passes_of(model, cache, ids) == [29, 1]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("beams", [1, 3])
def test_an_answer_that_comes_back_in_other_tokens_is_read_again(family, beams):
    model = tiny_model(family)
    cache = ample(model)
    ids = torch.cat([generate(model, cache, tokens(30), 8, num_beams=beams), tokens(5, 1)], 1)
    if beams == 1:
        ids[0, 33] += 1
    passes_of(model, cache, ids, num_beams=beams)


def test_new_tokens_alone_are_not_taken_for_an_edit(model):
    cache, ids = ample(model), tokens(50)
    forward(model, cache, ids[:, :20])
    output = generate(model, cache, ids[:, 20:], 3, attention_mask=torch.ones_like(ids))
    assert output[:, -3:].equal(generate(model, None, ids, 3)[:, -3:])


def test_a_prefix_whose_last_token_merges_with_the_question_is_read_again_from_there(model):
    cache, ids = ample(model), tokens(30)
    forward(model, cache, ids[:, :20])
    ids[0, 19] += 1
    assert generate(model, cache, ids, 4).equal(generate(model, None, ids, 4))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("jamba", JAMBA),
        ("phi3", {"original_max_position_embeddings": 40, "rope_parameters": LONG_ROPE}),
    ],
    ids=["jamba", "phi3"],
)
def test_the_commands_read_in_chunks_only_where_that_changes_no_logit(family, overrides):
    model, ids = tiny_model(family, **overrides), tokens(70)
    runner, cache, text = Runner(model, None), ample(model), ids[0].tolist()
    expected = forward(model, None, ids)[0, -6:]
    runner.read(cache, text[:60], 16, lambda _: None)
    (asked,) = follow(
        runner, cache, [Item(text[60:65], [*text[65:], 0])], lambda _: None, decode=False
    )
    torch.testing.assert_close(asked, expected.log_softmax(-1), atol=1e-4, rtol=0)
    torch.testing.assert_close(runner.logits(cache, text[60:], 4, 6), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3", "falcon_h1", "gemma4_text"])
def test_onednn_changes_the_logits_only_by_rounding(family):
    model, ids = tiny_model(family), tokens(41, rows=2)
    expected = forward(model, None, ids)
    use_onednn(model)
    torch.testing.assert_close(forward(model, ample(model), ids, 20), expected, atol=1e-4, rtol=0)
