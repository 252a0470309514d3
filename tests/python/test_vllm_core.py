"""All of the vLLM plugin that needs no vLLM. `make test-vllm` runs it inside the real one."""

import dataclasses
import random
import types

import pytest

from kvtide._options import Layer, translate
from kvtide.vllm._parking import sign_depths
from kvtide.vllm._settings import read_settings
from kvtide.vllm._translation import budget_for_rank
from sidecar import expendable_server
from vllm_stand_in import LAYERS, NAN_TOKEN, Engine


def text(length, seed):
    return random.Random(seed).choices(range(NAN_TOKEN), k=length)


DOCUMENT = text(1000, 0)


def reused(requests, layers=LAYERS):
    assert all(request.is_right(layers) for request in requests)
    return [request.reused for request in requests]


@pytest.fixture
def sidecar(tmp_path):
    with expendable_server("--store", tmp_path / "store") as server:
        yield server


def on_a_new_replica(sidecar, tokens, settings=None, **fields):
    engine = Engine(server=sidecar.address, **settings or {})
    (count,) = reused(engine.run(tokens, **fields))
    engine.parking.close()  # It waits for the signs.
    return count


def test_requests_that_come_together_read_their_document_once_and_share_its_room():
    engine = Engine(blocks=128)  # Three copies.
    requests = engine.run(*([*DOCUMENT, i, *text(9, i)] for i in range(16)))
    assert reused(requests) == [0] + [1000] * 15
    assert engine.tokens_read == 1000 + 16 * 10
    assert engine.most_running == 15
    assert engine.caches.stats()["restarts"] == 0


def test_a_short_shared_opening_is_waited_for_and_the_rest_of_a_long_prompt_is_not():
    engine = Engine()
    requests = engine.run(*([*DOCUMENT[:200], i, *text(1500, i)] for i in range(3)))
    assert reused(requests) == [0, 192, 192]
    assert engine.most_running == 3


def test_an_edited_turn_resumes_at_the_edit():
    engine = Engine()
    engine.run(DOCUMENT)
    assert reused(engine.run([*DOCUMENT[:777], DOCUMENT[777] ^ 1, 5])) == [777]


def test_a_prefix_that_later_tokens_have_displaced_is_read_again_and_then_kept():
    engine = Engine("128KiB")
    starts = [engine.run([*DOCUMENT[:100], i, *text(900, i)])[0].reused for i in range(3)]
    assert starts == [0, 0, 96]


@pytest.mark.parametrize(
    ("length", "edit", "start"), [(1000, 810, 810), (1000, 790, 0), (810, 610, 610), (810, 590, 0)]
)
def test_a_chunked_layer_resumes_only_in_the_chunks_that_it_still_holds(length, edit, start):
    layers = [dataclasses.replace(LAYERS[0], attention_chunk=200)] * 2
    engine = Engine(layers=layers)
    engine.run(DOCUMENT[:length])
    assert reused(engine.run([*DOCUMENT[:edit], DOCUMENT[edit] ^ 1, 5]), layers) == [start]
    assert engine.caches.stats()["restarts"] == 0


def test_layers_that_share_keys_take_no_blocks_and_get_the_rows_that_a_graph_has_overwritten():
    layers = [*LAYERS, *(dataclasses.replace(LAYERS[0], shares_layer=i) for i in (0, 1, 0))]
    engine = Engine(layers=layers, blocks=128)
    assert engine.shape.blocks(2048) == Engine().shape.blocks(2048)
    assert engine.shape.block_tokens == Engine().shape.block_tokens
    bad, *good = engine.run([*text(50, 1), NAN_TOKEN], [*DOCUMENT, 1], [*DOCUMENT, 2])
    assert "finite" in bad.error
    assert reused(good) == [0, 1000]


@pytest.mark.parametrize(
    ("layers", "holders", "share"),
    [
        ([Layer(8, 2, 64)], [1], 1200 // 4),
        ([Layer(8, 1, 64)], [2], 1200 // 2),
        ([Layer(32, 1, 64, 512, latent=True)], [4], 1200),
        # A quarter of one layer and all of the other, which is half as large.
        ([Layer(8, 2, 64), Layer(8, 1, 512, sliding_window=500)], [1, 4], 1200 // 2),
        ([Layer(8, 2, 64), Layer(8, 1, 256), Layer(8, 1, 256, shares_layer=1)], [1, 4, 4], 600),
    ],
)
def test_each_of_four_ranks_gets_its_share_of_a_size(layers, holders, share):
    assert budget_for_rank("1200", layers, holders, 4, 1000) == str(share)


@pytest.mark.parametrize("budget", ["10%", "lossless", " LOSSLESS "])
def test_every_rank_gets_a_relative_budget_whole(budget, monkeypatch):
    monkeypatch.setenv("KVTIDE_BUDGET", budget)
    assert budget_for_rank(read_settings().budget, LAYERS, [1, 1], 4, 1000) == budget.strip()


@pytest.mark.parametrize("field", ["cache_salt", "mm_features"])
def test_equal_tokens_with_another_salt_or_image_share_nothing(field):
    engine = Engine()
    starts = [reused(engine.run(DOCUMENT, **{field: value})) for value in "aba"]
    assert starts == [[0], [0], [999 if field == "cache_salt" else 992]]


def test_nothing_that_old_weights_touched_is_reused():
    engine = Engine()
    engine.run(DOCUMENT)
    engine.caches.change_weights(translate(LAYERS, "4MiB", {"model_id": "new"})[0])
    assert reused(engine.run(DOCUMENT)) + reused(engine.run(DOCUMENT)) == [0, 999]


def test_the_least_recently_used_checkpoints_give_way():
    engine = Engine(blocks=80)
    for seed in (1, 2, 1, 3):
        engine.run(text(1000, seed))
    assert reused(engine.run(text(1000, 1))) + reused(engine.run(text(1000, 2))) == [999, 0]
    assert engine.caches.stats()["restarts"] == 0 < engine.caches.stats()["evictions"]


def test_a_request_takes_a_checkpoint_that_there_is_no_room_to_fork():
    engine = Engine(blocks=Engine().shape.blocks(1001))
    engine.run(DOCUMENT)
    assert reused(engine.run([*DOCUMENT, 1])) == [1000]
    assert engine.caches.stats()["restarts"] == 0


def test_a_nan_fails_its_request_alone():
    bad, *good = Engine().run([*DOCUMENT, NAN_TOKEN], [*DOCUMENT, 1], text(50, 1))
    assert "finite" in bad.error
    assert all(request.error is None and request.is_right() for request in good)


def test_random_traffic_in_a_small_pool_is_right_and_leaves_nothing_behind():
    engine, dice, histories = Engine(blocks=70), random.Random(0), [DOCUMENT]
    for round_ in range(12):
        starts = [dice.choice(histories)[: dice.randrange(1500)] for _ in range(6)]
        asked = [start + text(dice.choice([1, 40, 400]), dice.random()) for start in starts]
        assert sum(reused(engine.run(*asked))) > 0 or round_ == 0
        histories = asked
    engine.planner.reset()
    engine.run()
    assert engine.ledger.usage == engine.caches.stats()["held_bytes"] == 0


def test_a_binary_search_of_the_signs_finds_any_long_shared_prefix():
    for blocks in range(1, 300):
        depths = sign_depths(blocks)
        assert depths[0] > 0 and depths[-1] == blocks
        assert len(depths) <= 2 * blocks.bit_length()
        for shared in range(blocks // 2 + 1, blocks + 1):
            found = 0
            for bit in reversed(range(10)):
                if found + (1 << bit) <= shared and found + (1 << bit) in depths:
                    found += 1 << bit
            assert shared - found <= blocks - shared


def test_any_replica_resumes_at_the_longest_common_prefix(sidecar):
    second = DOCUMENT + text(100, 1)
    assert on_a_new_replica(sidecar, DOCUMENT) == 0
    assert on_a_new_replica(sidecar, second) == 1000
    assert on_a_new_replica(sidecar, [*second[:1070], second[1070] ^ 1, 0]) == 1070
    assert on_a_new_replica(sidecar, second, cache_salt="other") == 0
    assert on_a_new_replica(sidecar, second, {"model_id": "other weights"}) == 0


def test_a_named_conversation_resumes_and_its_name_can_be_used_again(sidecar):
    named = {"kv_transfer_params": {"kvtide_conversation": "../talk é"}}
    assert on_a_new_replica(sidecar, DOCUMENT[:20], **named) == 0
    assert on_a_new_replica(sidecar, DOCUMENT, **named) == 20
    assert on_a_new_replica(sidecar, DOCUMENT[:10] + text(100, 1), **named) == 0


def test_a_named_conversation_does_not_outlast_its_adapter(sidecar):
    def turn(path):
        adapter = types.SimpleNamespace(name="adapter", path=path)
        named = {"kv_transfer_params": {"kvtide_conversation": "talk"}, "lora_request": adapter}
        return on_a_new_replica(sidecar, DOCUMENT, **named)

    assert [turn("one"), turn("two"), turn("two")] == [0, 0, 999]


def test_after_a_reset_the_sidecar_is_not_believed(sidecar):
    on_a_new_replica(sidecar, DOCUMENT)
    engine = Engine(server=sidecar.address)
    engine.planner.reset()
    assert reused(engine.run(DOCUMENT)) == [0]


def test_a_dead_sidecar_costs_only_its_hits(sidecar, caplog):
    on_a_new_replica(sidecar, DOCUMENT)
    sidecar.kill()
    assert on_a_new_replica(sidecar, DOCUMENT) == 0
    assert "kvtide could not search the sidecar" in caplog.text
