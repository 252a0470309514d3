"""What Python and transformers do to a cache object is done whole, or refused."""

import copy
import pickle

import pytest
import torch
import transformers

from helpers import ample, assert_near, forward, generate, stock, tiny_model, tokens
from kvtide.hf._hooks import cache_keyword

HYBRIDS = ["lfm2", "qwen3_5_text", "falcon_h1"]
ROWS = torch.zeros(1, 2, 1, 16)


def used(family, rows=1):
    model = tiny_model(family)
    caches = ample(model), stock(model)
    for cache in caches:
        forward(model, cache, tokens(40, rows=rows))
    return model, *caches


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text", "lfm2", "falcon_h1"])
def test_it_describes_itself_as_the_stock_cache_does(family):
    def described(cache):
        lengths = [int(cache.get_seq_length(layer)) for layer in (0, 5)]
        flags = cache.is_sliding, cache.is_compileable, cache.is_croppable
        return len(cache), bool(cache), lengths, cache.get_max_length(), cache.batch_size, flags

    _, ours, theirs = used(family)
    assert described(ours) == described(theirs)
    assert (ours.is_initialized, ours.get_query_offset()) == (True, 40)
    ours.reset()
    ours.early_initialization(1, 2, 16, torch.float32, "cpu")
    assert not ours.is_initialized


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (list, "no tensors"),
        (lambda cache: cache[0], "no tensors"),
        (lambda cache: cache.layers[0].keys, "no tensors"),
        (lambda cache: setattr(cache.layers[0], "values", ROWS), "no tensors"),
        (transformers.DynamicCache, "no tensors"),
        (pickle.dumps, "use save"),
        (lambda cache: cache.offload(0), "offload"),
        (lambda cache: cache.prefetch(0), "prefetch"),
        (lambda cache: cache.layers[0].offload(), "offload"),
        (lambda cache: cache.layers[0].reset(), "call cache.reset"),
        (lambda cache: cache.layers[0].crop(-1), "call cache.crop"),
        (lambda cache: cache.layers[0].reorder_cache(torch.tensor([0])), "cache.reorder_cache"),
        (lambda cache: cache.layers[0].batch_repeat_interleave(2), "batch_repeat_interleave"),
        (lambda cache: cache.layers[0].batch_select_indices([0]), "batch_select_indices"),
        (lambda cache: cache.update(ROWS, ROWS, 0), "never update it by hand"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(action, cause):
    model, ours, theirs = used("llama")
    with pytest.raises((TypeError, RuntimeError), match=cause):
        action(ours)
    assert_near(forward(model, ours, tokens(2)), forward(model, theirs, tokens(2)))


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_a_shallow_copy_is_a_fork(family):
    model, ours, theirs = used(family)
    forward(model, copy.copy(ours), tokens(9))
    assert_near(forward(model, ours, tokens(2)), forward(model, theirs, tokens(2)))


@pytest.mark.parametrize("family", HYBRIDS)
def test_rows_of_a_hybrid_are_selected_repeated_and_reset(family):
    model, ours, theirs = used(family, rows=3)
    ours.batch_select_indices(torch.tensor([True, False, True]))
    ours.batch_repeat_interleave(2)
    theirs.reorder_cache(torch.tensor([0, 0, 2, 2]))
    assert_near(*(forward(model, cache, tokens(1, rows=4)) for cache in (ours, theirs)))
    ours.reset()
    theirs = stock(model)
    assert_near(*(forward(model, cache, tokens(9)) for cache in (ours, theirs)))
    theirs.reorder_cache(torch.tensor([0, 0]))  # A single row of ours forks by itself.
    assert_near(*(forward(model, cache, tokens(1, rows=2)) for cache in (ours, theirs)))


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_crop_that_recurrent_state_cannot_follow_changes_nothing(family):
    model, ours, theirs = used(family)
    ours.crop(0)
    with pytest.raises(ValueError, match="recurrent state of layer 0 can go back 0"):
        ours.crop(-5)
    assert_near(*(forward(model, cache, tokens(1)) for cache in (ours, theirs)))
    ours.crop(-41)
    assert_near(forward(model, ours, tokens(9)), forward(model, None, tokens(9)))


def test_a_hybrid_crops_as_far_as_it_has_recorded():
    model, ours, theirs = used("lfm2")
    ours.activate_past_recording()
    forward(model, ours, tokens(5))
    with pytest.raises(ValueError, match="can go back 5"):
        ours.crop(-6)
    ours.crop(-5)
    assert_near(*(forward(model, cache, tokens(1)) for cache in (ours, theirs)))


@pytest.mark.parametrize("family", HYBRIDS)
def test_drafts_of_a_hybrid_are_taken_back(family):
    model, ids = tiny_model(family), tokens(10).repeat(1, 3)
    if cache_keyword(model) != "cache" and family != "lfm2":
        pytest.skip("this transformers has no assisted decoding with recurrent state")
    output = generate(model, ample(model), ids, 15, assistant_model=tiny_model(seed=1))
    assert output.equal(generate(model, None, ids, 15))


def interrupt(*_):
    raise KeyboardInterrupt


def stop_at(module, model, cache, ids):
    with module.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        forward(model, cache, ids)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", *HYBRIDS])
def test_a_pass_that_stops_is_undone(family):
    model, ours, theirs = used(family)
    stop_at(model.model.layers[-1], model, ours, tokens(200))
    stop_at(model.model.layers[-1], model, ours, tokens(1, rows=2))
    stop_at(model.lm_head, model, ours, tokens(3))
    assert (ours.get_seq_length(), ours.stats().tokens_seen, len(ours.sequences)) == (40, 40, 1)
    assert_near(*(forward(model, cache, tokens(1)) for cache in (ours, theirs)))
    assert model.config._attn_implementation == "sdpa"


def test_a_long_pass_that_every_sliding_layer_has_stored_stays_whole():
    model, ours, theirs = used("gemma3_text")
    for cache in (ours, theirs):
        stop_at(model.lm_head, model, cache, tokens(200))
    assert ours.get_seq_length() == 240
    assert_near(*(forward(model, cache, tokens(1)) for cache in (ours, theirs)))


def test_a_pass_that_skips_a_layer_is_refused():
    model, ours, _ = used("llama")
    del model.model.layers[1]
    with pytest.raises(ValueError, match="layer 1 did not attend"):
        forward(model, ours, tokens(3))
    assert ours.get_seq_length() == ours.stats().tokens_seen == 40
