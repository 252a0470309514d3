"""Each argument of `generate` and `forward` is honoured, or refused with nothing changed."""

import copy
import pickle

import pytest
import torch
import transformers

from helpers import (
    ample,
    assert_near,
    contents,
    forward,
    generate,
    left_pad,
    stock,
    tiny_gemma3,
    tiny_model,
    tokens,
)
from kvtide.hf import TideCache
from kvtide.hf._hooks import cache_keyword


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"use_cache": False}, "use_cache=False"),
        ({"encoder_hidden_states": torch.ones(1, 3, 64)}, "cross-attention"),
        ({"is_causal": False}, "is_causal"),
        ({"position_ids": torch.tensor([[10, 11, 0, 1]])}, "packed sequences"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "seq_idx"),
        ({"position_bias": torch.ones(1, 4, 4, 14)}, "position_bias"),
        ({"softcap": 2.0}, "softcap"),
        ({"s_aux": torch.ones(4)}, "s_aux"),
        ({"sliding_window": 3}, "sliding_window"),
        ({"temperature_of_heads": 2}, "temperature_of_heads"),
        ({"attention_mask": torch.arange(14)[None] != 3}, "cannot hide a token later"),
        ({"attention_mask": torch.ones(1, 4)}, "cover the 10 tokens in the cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_forward_refuses_by_name(model, arguments, cause):
    cache = ample(model)
    forward(model, cache, tokens(10))
    before = contents(cache.sequences[0])
    with pytest.raises(ValueError, match=cause):
        forward(model, cache, tokens(4), **arguments)
    assert (contents(cache.sequences[0]), cache.get_seq_length()) == (before, 10)


def test_padding_cannot_be_shown_later(model):
    cache, ids = ample(model), left_pad([tokens(3), tokens(9)])
    forward(model, cache, ids, attention_mask=ids != 0)
    with pytest.raises(ValueError, match="hide just the padding that row 0"):
        forward(model, cache, tokens(1, rows=2))


def test_forward_honours_positions_embeddings_labels_and_hidden_states(model):
    ids = tokens(30)
    arguments = {
        "inputs_embeds": model.get_input_embeddings()(ids),
        "position_ids": 3 * torch.arange(30)[None] + 7,
        "labels": ids,
        "output_hidden_states": True,
    }
    ours = model(**arguments, **{cache_keyword(model): ample(model)})
    theirs = model(**arguments, **{cache_keyword(model): stock(model)})
    assert_near((ours.loss, ours.hidden_states), (theirs.loss, theirs.hidden_states))
    with pytest.raises(RuntimeError, match="no gradient flows through a TideCache"):
        ours.loss.backward()


@pytest.mark.parametrize(
    "options",
    [
        {"output_attentions": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"cache_implementation": "paged"},
    ],
    ids=str,
)
def test_generate_refuses_by_name(model, options):
    cache = ample(model)
    with pytest.raises(ValueError, match=next(iter(options))):
        generate(model, cache, tokens(10), 3, **options)
    assert cache.stats().tokens_seen == 0


@pytest.mark.parametrize(
    "options",
    [
        {"guidance_scale": 2.0},
        {"num_beams": 2, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": tiny_model(seed=1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_later_turn_gives_the_text_of_a_new_stock_cache(model, options):
    cache, ids = ample(model), tokens(15).repeat(1, 3)
    forward(model, cache, ids[:, :20])
    expected = generate(model, None, ids, 12, **options)
    assert generate(model, cache, ids, 12, **options).equal(expected)


def test_a_later_turn_in_chunks_is_fed_once_or_refused(model):
    cache, ids = ample(model), tokens(50)
    forward(model, cache, ids[:, :20])
    if cache_keyword(model) == "cache":
        output = generate(model, cache, ids, 5, prefill_chunk_size=8)
        assert output.equal(generate(model, None, ids, 5))
    else:  # That release would feed the first turn again.
        with pytest.raises(ValueError, match="prefill_chunk_size"):
            generate(model, cache, ids, 5, prefill_chunk_size=8)


@pytest.mark.parametrize("count", [12, 20])
def test_a_text_that_the_cache_already_covers_is_refused(model, count):
    cache = ample(model)
    forward(model, cache, tokens(20))
    with pytest.raises(ValueError, match=f"has {count} tokens, and the cache already holds 20"):
        generate(model, cache, tokens(count), 3)
    with pytest.raises(ValueError, match=r"already holds 20|prefill_chunk_size"):
        generate(model, cache, tokens(count), 3, prefill_chunk_size=8)


def test_a_cache_overrules_what_the_checkpoint_says_of_caches():
    model = tiny_model(use_cache=False)
    expected = generate(model, None, tokens(20), 10)
    model.generation_config.cache_implementation = "static"
    cache = ample(model)
    assert generate(model, cache, tokens(20), 10).equal(expected)
    assert (cache.stats().tokens_seen, model.generation_config.use_cache) == (29, False)


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_either_keyword_takes_a_cache_that_is_made_in_the_call(keyword):
    model, ids = tiny_model(), tokens(20)
    expected = generate(model, None, ids, 5)
    options = {"max_new_tokens": 5, "suppress_tokens": [0]}
    output = model.generate(ids, **options, **{keyword: (cache := ample(model))})
    assert output.equal(expected)
    model(tokens(1), **{keyword: cache})
    assert cache.stats().tokens_seen == 25


@pytest.mark.parametrize("prompt", [60, 70])
def test_a_model_that_outgrows_its_short_rope_keeps_the_cache(prompt):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_model("phi3", original_max_position_embeddings=64, rope_parameters=rope)
    expected = generate(model, None, tokens(prompt), 20, use_cache=False)
    cache = ample(model)
    assert generate(model, cache, tokens(prompt), 20).equal(expected)
    assert cache.stats().tokens_seen == prompt + 19
    cache = TideCache(model, "48KiB", probe=False)
    generate(model, cache, tokens(prompt), 20)
    assert cache.stats().tokens_seen == prompt + 19


def test_a_model_cannot_read_again_a_text_that_it_was_not_given():
    model = tiny_model("phi3", original_max_position_embeddings=64)
    cache = ample(model)
    forward(model, cache, tokens(30))
    with pytest.raises(ValueError, match="original_max_position_embeddings"):
        generate(model, cache, tokens(70), 2, attention_mask=torch.ones(1, 100))
    assert cache.stats().tokens_seen == 30


def test_token_types_are_served_unless_they_make_tokens_see_ahead():
    model, ids = tiny_gemma3(), left_pad([tokens(60), tokens(35)])
    types = torch.zeros_like(ids)
    expected = generate(model, None, ids, 6, token_type_ids=types)
    assert generate(model, ample(model), ids, 6, token_type_ids=types).equal(expected)
    types[:, 40:44] = 1
    with pytest.raises(ValueError, match="tokens of an image"):
        forward(model, ample(model), ids, token_type_ids=types)


@pytest.mark.parametrize("own", ["eager", "sdpa", "flex_attention", "flash_attention_2"])
def test_the_model_keeps_its_own_attention(own):
    model, ids = tiny_model(), tokens(20)
    expected = forward(model, None, ids)
    model.config._attn_implementation = own
    cache = ample(model)
    assert_near(forward(model, cache, ids), expected)
    with pytest.raises(ValueError, match="softcap"):
        forward(model, cache, ids, softcap=1.0)
    assert model.config._attn_implementation == own


def test_another_cache_works_in_the_middle_of_a_pass():
    model, found = tiny_model(), []
    expected, cache = forward(model, None, tokens(9)), ample(model)

    def meanwhile(*_):
        hook.remove()
        found.extend(forward(model, other, tokens(9)) for other in (None, ample(model)))
        with pytest.raises(RuntimeError, match="a forward pass is using this cache"):
            cache.fork()

    hook = model.model.layers[1].register_forward_pre_hook(meanwhile)
    found.append(forward(model, cache, tokens(9)))
    assert_near(found, [expected] * 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_served_model_runs_on_its_own_weights(duplicate):
    model = tiny_model("deepseek_v3")
    expected = forward(model, ample(model), tokens(9))
    twin = duplicate(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_near(forward(twin, ample(twin), tokens(9)), expected)


def test_a_compiled_model_breaks_its_graph_at_attention():
    model, ids, graphs = tiny_model("deepseek_v3", num_hidden_layers=1), tokens(10), []
    expected = forward(model, None, ids)

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=count)
    assert_near(forward(model, ample(model), ids, 5), expected)
    assert any("linear" in graph.code for graph in graphs)


def test_a_pipeline_takes_a_cache(folder):
    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    options = {"max_new_tokens": 4, "do_sample": False}
    cache = ample(pipeline.model)
    assert pipeline("Hello there", cache=cache, **options) == pipeline("Hello there", **options)
    assert cache.stats().tokens_seen == 5
