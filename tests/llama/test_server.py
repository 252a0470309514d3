"""llama-server's slots: reused, edited, copied, saved and restored."""

import concurrent.futures
import functools
import lzma

import pytest

from manual import ROOT
from programs import AMPLE, TIGHT, Server, attended
from tiny_gguf import letters

PROMPT = letters(1000)
# Of log-probabilities, from rounding to 16 bits in other places than llama.cpp does.
NOISE = 0.03


def converse(server):
    ask = functools.partial(server.complete, n_probs=2)
    replies = [
        ask(PROMPT[:400], id_slot=0),
        ask(PROMPT[:430], id_slot=0),
        ask(PROMPT[:400], id_slot=0),  # Regenerated.
        ask(PROMPT[:70] + letters(90, 2), id_slot=0),  # Edited.
        ask(letters(50, 3), id_slot=0),
        *ask(PROMPT[:150], n_cmpl=2),  # The second slot is a copy of the first.
    ]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return [*replies, *threads.map(lambda s: ask(letters(99, 4 + s), id_slot=s), [0, 1])]


def agreeing_tokens(ours, stock):
    """Two replies may part only at a tie."""
    assert ours["timings"]["prompt_n"] == stock["timings"]["prompt_n"]
    steps = zip(ours["completion_probabilities"], stock["completion_probabilities"], strict=True)
    for count, (own, expected) in enumerate(steps):
        assert own["logprob"] == pytest.approx(expected["logprob"], abs=NOISE)
        if own["id"] != expected["id"]:
            second = expected["top_logprobs"][1]
            assert own["id"] == second["id"]
            assert expected["logprob"] - second["logprob"] < NOISE
            return count
    return len(ours["tokens"])


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2"])
def test_turns_edits_copies_and_parallel_slots_give_the_stock_tokens(build, tiny, family):
    with Server(build, tiny(family), "-np", 2) as stock:
        expected = converse(stock)
    with Server(build, tiny(family), "-np", 2, kvtide=[AMPLE]) as ours:
        assert sum(map(agreeing_tokens, converse(ours), expected)) > 150
    assert attended(ours.said) > 1000
    assert "for each of 2 slots" in ours.said


def test_an_edit_deep_in_a_compressed_slot_reads_only_what_is_new(build, tiny):
    with Server(build, tiny(), kvtide=[TIGHT]) as server:
        server.complete(PROMPT)
        assert server.complete(PROMPT[:300] + letters(10, 1))["timings"]["prompt_n"] == 10
    assert "holds 333 tokens" in server.said


def test_rejected_drafts_leave_no_trace(build, tiny):
    with Server(build, tiny()) as stock:
        expected = stock.complete(PROMPT[:200], 40)["tokens"]
    flags = ["-md", tiny("gemma3"), "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    with Server(build, tiny(), *flags, kvtide=[AMPLE]) as ours:
        reply = ours.complete(PROMPT[:200], 40)
    assert reply["timings"]["draft_n"] > reply["timings"]["draft_n_accepted"] + 20
    assert reply["tokens"] == expected


def slots_in(folder):
    return "--slot-save-path", folder, "-np", 1, "-fa", "on"


def save(build, model, folder, kvtide):
    """Saves a slot, and gives how it goes on."""
    with Server(build, model, *slots_in(folder), kvtide=kvtide) as server:
        server.complete(PROMPT[:990], 1)
        assert server.slot("save", 0, "slot")["n_saved"] == 990
        return server.complete(PROMPT)["tokens"]


def resume(server, number=0):
    assert server.slot("restore", number, "slot")["n_restored"] == 990
    reply = server.complete(PROMPT, id_slot=number)
    assert "error" in reply or reply["timings"]["prompt_n"] == 10
    return reply.get("tokens")


@pytest.mark.parametrize(
    ("family", "saver", "restorer"),
    [
        ("llama", [TIGHT], [TIGHT]),
        ("llama", [AMPLE], [AMPLE]),
        ("llama", None, [AMPLE]),
        ("llama", [AMPLE], None),
        ("deepseek2", [TIGHT], [TIGHT]),
        ("deepseek2", None, [AMPLE]),
        ("deepseek2", [AMPLE], None),
    ],
)
def test_a_saved_slot_goes_on_alike_in_another_process(
    build, tiny, tmp_path, family, saver, restorer
):
    expected = save(build, tiny(family), tmp_path, saver)
    with Server(build, tiny(family), *slots_in(tmp_path), kvtide=restorer) as server:
        assert resume(server) == expected


def test_a_slot_with_a_backing_store_is_saved_with_its_exact_rows(build, tiny, tmp_path):
    def first_keys(kvtide):
        """Those of the first layer, which no attention has touched."""
        save(build, tiny(), tmp_path, kvtide)
        return (tmp_path / "slot").read_bytes()[:250_000]

    assert first_keys([TIGHT, "--backing=memory"]) == first_keys([AMPLE])


def test_a_restored_slot_takes_the_new_budget(build, tiny, tmp_path):
    save(build, tiny(), tmp_path, ["--budget=1MiB"])
    with Server(build, tiny(), *slots_in(tmp_path), kvtide=[TIGHT]) as server:
        assert resume(server)
    assert "holds 1023 tokens in 0.3" in server.said


@pytest.mark.parametrize("damaged", [True, False])
def test_a_slot_that_cannot_be_restored_fails_only_its_next_request(build, tiny, tmp_path, damaged):
    save(build, tiny(), tmp_path, [TIGHT] if damaged else [TIGHT, "--policy=recent"])
    if damaged:
        saved = bytearray((tmp_path / "slot").read_bytes())
        saved[100_000] ^= 1
        (tmp_path / "slot").write_bytes(saved)
    with Server(build, tiny(), *slots_in(tmp_path), kvtide=[TIGHT]) as server:
        assert resume(server) is None
        assert len(server.complete(PROMPT)["tokens"]) == 24
    assert "kvtide: a saved slot did not restore" in server.said


def test_the_frozen_slot_restores(build, tiny, tmp_path):
    if build.parent.name != "conda-forge":
        pytest.skip("each build of llama.cpp has its own framing for a slot's file")
    frozen = ROOT / "testdata" / "llama-slot-v1.xz"
    (tmp_path / "slot").write_bytes(lzma.decompress(frozen.read_bytes()))
    with Server(build, tiny(), *slots_in(tmp_path), kvtide=[TIGHT]) as server:
        assert resume(server)[:4] == [301, 292, 283, 293]


def test_unified_slots_stop_the_server_before_a_wrong_token(build, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_KV_UNIFIED", "1")
    server = Server(build, tiny(), "-np", 2, kvtide=[AMPLE])
    with pytest.raises((AssertionError, ConnectionError)), server:
        server.complete(PROMPT[:50], id_slot=0)
        server.complete(PROMPT[50:99], id_slot=1)
    assert server.process.returncode == 2
    assert "--no-kv-unified" in server.said
