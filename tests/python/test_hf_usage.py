"""TideCache through batches, turns, beams, drafts and mistakes."""

import copy

import pytest
import torch
import transformers

from helpers import contents, forward, generate, left_pad, tiny_model, tokens
from kvtide.hf import TideCache


@pytest.fixture
def model():
    return tiny_model()


def tight(model, **options):
    return TideCache(model, "100%", max_tokens=128, **options)


def record_positions(model):
    seen = []
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: seen.extend(kwargs.get("position_ids", args[-1])[0].tolist()),
        with_kwargs=True,
    )
    return seen


def test_three_turns_feed_each_position_once(model):
    cache = tight(model)
    seen = record_positions(model)
    ids = tokens(0)
    for turn in range(3):
        ids = generate(model, cache, torch.cat([ids, tokens(300, turn)], 1), 10)
    assert seen == list(range(929))
    assert cache.get_seq_length() == 929
    assert cache.stats().cold_windows > 0


def test_each_padded_row_equals_its_solo_run(model):
    rows = [tokens(count, count) for count in (5, 37, 200)]
    ids = left_pad(rows)

    def huge_pads(_module, _inputs, keys):
        return keys.masked_fill((ids == 0)[..., None], 1e4) if keys.shape[:2] == ids.shape else keys

    for layer in model.model.layers:
        layer.self_attn.k_proj.register_forward_hook(huge_pads)
    cache = tight(model)
    together = generate(model, cache, ids, 8)
    for index, row in enumerate(rows):
        solo = tight(model)
        assert generate(model, solo, row, 8)[0, -8:].equal(together[index, -8:])
        assert solo.stats().used_bytes == cache.stats(index).used_bytes
        assert solo.stats().tokens_seen == cache.stats(index).tokens_seen
    assert cache.stats(2).warm_windows > 0


def test_a_later_turn_may_be_padded_in_the_middle(model):
    outputs = []
    for cache in (transformers.DynamicCache(), TideCache(model, "1GiB", hot_dtype="f32")):
        ids = generate(model, cache, left_pad([tokens(9), tokens(30, 1)]), 4)
        ids = torch.cat([ids, left_pad([tokens(12, 2), tokens(3, 3)])], 1)
        outputs.append(generate(model, cache, ids, 6))
    assert outputs[0].equal(outputs[1])
    cache.crop(-10)  # Row 1 loses 8 tokens and 2 pads.
    assert [cache.stats(row).tokens_seen for row in (0, 1)] == [9 + 4 + 12 + 5 - 10, 30 + 4]


def test_reset_leaves_no_trace(model):
    cache = tight(model)
    runs = []
    for seed, rows in ((1, 1), (2, 3), (1, 1)):
        runs.append(forward(model, cache, tokens(400, seed, rows), 50))
        assert cache.stats().warm_windows > 0
        cache.reset()
    assert runs[0].equal(runs[2])


def test_beams_follow_their_reordering(model):
    cache = tight(model)
    forward(model, cache, tokens(600, rows=3), 100)
    stats = cache.stats(2)
    assert min(stats.hot_windows, stats.warm_windows, stats.cold_windows) > 0
    before = [contents(sequence) for sequence in cache.sequences]
    cache.reorder_cache(torch.tensor([2, 2, 0]))
    for _ in range(100):
        cache.reorder_cache(torch.tensor([1, 1, 2]))
    assert [contents(sequence) for sequence in cache.sequences] == [before[2], before[2], before[0]]
    cache.sequences[0].reset()
    assert contents(cache.sequences[1]) == before[2]


@pytest.mark.parametrize("draft", ["assistant", "lookup"])
def test_assisted_decoding_gives_the_greedy_text(model, draft):
    ids = tokens(20).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 5}
    if draft == "assistant":
        options = {"assistant_model": tiny_model(seed=1)}
    expected = generate(model, None, ids, 50)
    assert generate(model, TideCache(model, "1GiB", hot_dtype="f32"), ids, 50, **options).equal(
        expected
    )
    cache = tight(model)
    output = generate(model, cache, tokens(100).repeat(1, 3), 50, **options)
    assert cache.stats().tokens_seen == output.shape[1] - 1


def test_cropping_too_far_changes_nothing(model):
    cache = tight(model)
    forward(model, cache, tokens(300))
    before = contents(cache.sequences[0])
    for count, message in ((-33, "reaches back"), (5, "from -300 to 0")):
        with pytest.raises(ValueError, match=message):
            cache.crop(count)
    assert contents(cache.sequences[0]) == before
    cache.crop(-4)
    assert cache.get_seq_length() == cache.stats().tokens_seen == 296


@pytest.mark.parametrize("count", [1, 2, 31, 32, 33])
@pytest.mark.parametrize("policy", ["adaptive", "qevict", "evict", "recent", "fixed"])
def test_short_prompts_are_finite(model, count, policy):
    cache = tight(model, policy=policy, sink_tokens=0, recent_tokens=0)
    assert forward(model, cache, tokens(count)).isfinite().all()
    assert forward(model, cache, tokens(1)).isfinite().all()


def test_a_deep_copy_is_independent(model):
    cache = TideCache(model, "100%", max_tokens=200)
    cache.pin(0, 20)
    forward(model, cache, tokens(300))
    twin = copy.deepcopy(cache)
    first = forward(model, twin, tokens(40, 1))
    assert cache.get_seq_length() == 300
    assert forward(model, cache, tokens(40, 1)).equal(first)
    assert twin.sequences[0].tiers(1)[0][1].tier == "hot"


def test_no_queries_by_keys_mask_is_built(model):
    masks = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    generate(model, tight(model), left_pad([tokens(5), tokens(300)]), 2, prefill_chunk_size=100)
    assert masks
    assert not any(isinstance(mask, torch.Tensor) for mask in masks)


def test_nan_in_a_later_layer_undoes_the_step(model):
    cache = TideCache(model, "1GiB")
    forward(model, cache, tokens(50))
    expected = forward(model, copy.deepcopy(cache), tokens(3))
    hook = model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *a: a[2] * torch.nan)
    with pytest.raises(ValueError, match="values of layer 1 hold NaN"):
        forward(model, cache, tokens(3))
    hook.remove()
    assert forward(model, cache, tokens(3)).equal(expected)


def test_a_step_that_cannot_be_undone_asks_for_a_reset(model):
    cache = tight(model)
    hook = model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *a: a[2] * torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        forward(model, cache, tokens(200))
    hook.remove()
    with pytest.raises(RuntimeError, match="call reset"):
        forward(model, cache, tokens(1))
    cache.reset()
    assert forward(model, cache, tokens(1)).isfinite().all()


def test_mistakes_are_named(model):
    with pytest.raises(TypeError, match="unknown option 'head_dim'"):
        TideCache(model, "1MiB", head_dim=3)
    with pytest.raises(TypeError, match="must be a transformers model"):
        TideCache("gpt2", "1MiB")
    with pytest.raises(ValueError, match="minimum"):
        TideCache(model, "1KiB")
    cache = tight(model)
    with pytest.raises(ValueError, match="no prepared 4D mask"):
        forward(model, cache, tokens(3), attention_mask=torch.zeros(1, 1, 3, 3))
    forward(model, cache, tokens(3, rows=2))
    with pytest.raises(ValueError, match="has 3 rows, but the cache holds 2"):
        forward(model, cache, tokens(3, rows=3))
    with pytest.raises(RuntimeError, match="did not attend through kvtide"):
        forward(tiny_model(), tight(model), tokens(1))
