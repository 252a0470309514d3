"""`vllm serve` for the openai client, with a real sidecar beside it."""

import contextlib
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtide
from engines import HANDBOOK, MODEL, Serve
from kvtide.vllm._parking import key_for
from manual import blocks
from sidecar import expendable_server, until

CONNECTOR = json.dumps({"kv_connector": "kvtide", "kv_role": "kv_both"})


@pytest.fixture
def sidecar(tmp_path):
    with expendable_server("--store", tmp_path / "store") as server:
        yield server


def user(text):
    return {"role": "user", "content": text}


def chat(serve, messages, conversation=None, **options):
    body = {"kv_transfer_params": {"kvtide_conversation": conversation}} if conversation else {}
    options = {"temperature": 0, "max_tokens": 8, "extra_body": body} | options
    return serve.client.chat.completions.create(model=MODEL, messages=messages, **options)


def turn(serve, messages, question, conversation="../talk é"):
    """Adds a question and its answer, and gives the tokens that were resumed and those in all."""
    messages.append(user(question))
    reply = chat(serve, messages, conversation)
    messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    details = reply.usage.prompt_tokens_details
    return details.cached_tokens if details else 0, reply.usage.total_tokens


def assert_all_is_free(serve):
    until(lambda: serve.metric("num_requests_running") == serve.metric("kv_cache_usage_perc") == 0)
    until(lambda: serve.metric("kvtide_caches") == serve.metric("kvtide_hot_bytes") == 0)
    until(lambda: serve.log.rpartition("kvtide: caches ")[2].startswith("0, hot_bytes 0 B"))


@contextlib.contextmanager
def parking(serve):
    """Waits for the sidecar to have what is asked meanwhile."""
    before = serve.metric("kvtide_parks_total")
    yield
    until(lambda: serve.metric("kvtide_parks_total") > before)


def check_clients(serve):
    questions = [[user(f"What is the capital of {land}?")] for land in ("France", "Italy", "Japan")]
    with ThreadPoolExecutor(3) as threads:
        replies = list(threads.map(lambda messages: chat(serve, messages), questions))
    texts = [reply.choices[0].message.content for reply in replies]
    assert all(city in text for city, text in zip(("Paris", "Rome", "Tokyo"), texts, strict=True))
    pieces = [piece.choices[0].delta.content for piece in chat(serve, questions[0], stream=True)]
    assert "".join(filter(None, pieces)) == texts[0]

    before = serve.metric("generation_tokens_total")
    with chat(
        serve, questions[0], stream=True, max_tokens=1500, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
    assert_all_is_free(serve)
    assert serve.metric("generation_tokens_total") - before < 1000


def check_a_snapshot_of_other_weights_is_not_used(serve, sidecar):
    messages = []
    with parking(serve):
        turn(serve, messages, "Hello.", "forged")
    with sidecar.connect() as client:
        name = f"{key_for('forged', None, None)}-0"
        note = kvtide.Cache.from_bytes(client.export_snapshot(name)).note
        foreign = kvtide.Cache(1, query_heads=1, kv_heads=1, head_dim=8, budget="1MiB")
        client.import_snapshot(name, foreign.to_bytes(note=note))
    with parking(serve):
        assert turn(serve, messages, "What is the capital of France?", "forged")[0] == 0
    assert "Paris" in messages[-1]["content"]
    assert "prompt again: the snapshot is of the model" in serve.log


def check_the_manuals_example(serve, sidecar):
    names = {"client": serve.client, "model": MODEL, "messages": [user("Say OK.")]}
    with parking(serve):
        exec(blocks("vllm.md", "python")[0], names)
    assert sidecar.connect().export_snapshot(f"{key_for('a name', None, None)}-0")


def test_with_the_first_releases_flags_named_conversations_outlive_the_engine(sidecar, tmp_path):
    def start():
        flags = ["--worker-cls", "kvtide.vllm.Worker", "--enforce-eager"]
        flags += ["--no-enable-prefix-caching", "--kv-transfer-config", CONNECTOR]
        return Serve(tmp_path, *flags, KVTIDE_BUDGET="4MiB", KVTIDE_SERVER=sidecar.address)

    messages, other = [], []
    with start() as serve:
        check_the_manuals_example(serve, sidecar)
        check_a_snapshot_of_other_weights_is_not_used(serve, sidecar)
        resumed, first = turn(serve, messages, f"{HANDBOOK[:1500]}\nMy name is Zorblat. Say OK.")
        assert resumed == 0
        resumed, second = turn(serve, messages, "Say OK again.")
        assert resumed == first - 1  # A last token is sampled, and never read.
        turn(serve, other, "Hello.", "other")
        assert turn(serve, [], "A different and much longer beginning. " * 9, "other")[0] == 0
        assert_all_is_free(serve)

    with start() as serve:
        assert turn(serve, messages, "What is my name?")[0] == second - 1
        assert "Zorb" in messages[-1]["content"]
        assert_all_is_free(serve)
        sidecar.kill()
        assert turn(serve, messages, "Say OK once more.")[0] == 0
        assert messages[-1]["content"]
        assert_all_is_free(serve)


def test_with_no_flags_a_chat_moves_between_replicas_and_is_not_read_again(sidecar, tmp_path):
    def start():
        return Serve(tmp_path, KVTIDE_BUDGET="25%", KVTIDE_SERVER=sidecar.address)

    def move_to(serve, question):
        with parking(serve):
            reused, total = turn(serve, messages, question, None)
        time.sleep(1)  # For its signs.
        return reused, total

    messages, more = [], HANDBOOK[4400:5000]
    with start() as one, start() as two:
        reused, first = move_to(one, f"{HANDBOOK[:4000]}\nMy name is Zorblat. Say OK.")
        assert reused == 0 < one.metric("kvtide_demotions_total")
        reused, second = move_to(two, f"{HANDBOOK[4000:4400]}\nSay OK again.")
        assert reused == first - 1
        assert move_to(one, f"{more}\nTell me about the sea.")[0] == second - 1
        del messages[-2:]
        reused, third = move_to(two, f"{more}\nWhat is my name?")
        assert second + 100 < reused > third - 24  # All but the new question and its answer.
        assert (one.metric("kvtide_resumes_total"), two.metric("kvtide_resumes_total")) == (1, 2)
        assert two.metric("prefix_cache_hits_total") > 0 == two.metric("kvtide_restarts_total")

        check_clients(one)
        sidecar.process.send_signal(signal.SIGSTOP)
        assert turn(one, messages, "Say OK once more.", None)[0] > second
        sidecar.kill()
        assert turn(two, messages, "And once more.", None)[0] >= third - 1
        assert_all_is_free(one)
        assert_all_is_free(two)
