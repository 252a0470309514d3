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
        start = cache.get_seq_length(1)
        pads = (ids == 0)[:, start : start + keys.shape[1], None]
        return keys.masked_fill(pads, 1e4) if keys.shape[:2] == pads.shape[:2] else keys

    cache = tight(model)
    for layer in model.model.layers:
        layer.self_attn.k_proj.register_forward_hook(huge_pads)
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


def test_cropping_more_than_there_is_changes_nothing(model):
    cache = tight(model)
    forward(model, cache, tokens(300))
    before = contents(cache.sequences[0])
    for count in (-301, 5):
        with pytest.raises(ValueError, match="from -300 to 0"):
            cache.crop(count)
    assert contents(cache.sequences[0]) == before
    cache.crop(-204)
    assert cache.get_seq_length() == cache.stats().tokens_seen == 96


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_an_edited_turn_gives_the_logits_of_a_new_conversation(family):
    model = tiny_model(family)
    edited, direct = (TideCache(model, "1GiB", rewind_tokens=300) for _ in range(2))
    forward(model, edited, tokens(400), 100)
    edited.crop(-300)
    forward(model, direct, tokens(400)[:, :100])
    assert forward(model, edited, tokens(50, 1)).equal(forward(model, direct, tokens(50, 1)))


def test_a_crop_that_one_row_refuses_changes_no_row():
    model = tiny_model("gemma3_text")
    cache = TideCache(model, "1GiB")
    generate(model, cache, left_pad([tokens(20), tokens(300)]), 1)
    with pytest.raises(ValueError, match="raise rewind_tokens"):
        cache.crop(-200)
    assert [cache.stats(row).tokens_seen for row in (0, 1)] == [20, 300]


def test_every_row_takes_a_new_budget_and_is_unpinned(model):
    cache = TideCache(model, "1GiB")
    cache.pin(0, 300)
    forward(model, cache, tokens(300, rows=2))
    with pytest.raises(MemoryError, match="unpin"):
        cache.set_budget("40KiB")
    cache.unpin(0, 300)
    cache.set_budget("40KiB")
    assert all(cache.stats(row).used_bytes <= 40 << 10 for row in (0, 1))


@pytest.mark.parametrize("count", [1, 2, 31, 32, 33])
@pytest.mark.parametrize("policy", ["adaptive", "qevict", "evict", "recent", "fixed"])
def test_short_prompts_are_finite(model, count, policy):
    cache = tight(model, policy=policy, sink_tokens=0, recent_tokens=0)
    assert forward(model, cache, tokens(count)).isfinite().all()
    assert forward(model, cache, tokens(1)).isfinite().all()


@pytest.mark.parametrize("fork", [TideCache.fork, copy.deepcopy])
def test_a_fork_is_independent(model, fork):
    cache = TideCache(model, "100%", max_tokens=200)
    cache.pin(0, 20)
    forward(model, cache, tokens(300))
    twin = fork(cache)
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
