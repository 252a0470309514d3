"""The questions of kvtide eval: their files, their making, and their marking."""

import json
import random
import re

import pytest
import torch

from kvtide._eval.answers import ask, ask_stock
from kvtide._eval.passages import Passage, pack
from kvtide._eval.question_files import is_squad, read_questions
from kvtide._eval.questions import Question
from kvtide._eval.tally import share_interval
from kvtide._eval.tasks import KINDS, hide
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

SMALL = ["--scored", 16, "--free-tokens", 0, "--policy", "adaptive", "--budget", "40%"]


@pytest.mark.parametrize(
    ("answers", "reply", "right"),
    [
        ([["the Heron"]], "It is called HERON.", True),
        ([["1,200"]], "About 1200 tonnes", True),
        ([["72"]], "Channel 721", False),
        ([["北京"]], "他住在北京市", True),
        ([["A"]], "a", True),
        ([["x1", "y2"]], "y2 and x1", True),
        ([["x1", "y2"]], "x1", False),
        ([["four"], ["4"]], "4", True),
    ],
)
def test_a_reply_is_right_if_it_holds_every_part_of_an_answer(answers, reply, right):
    assert Question("file", "?", answers).is_answered_by(reply) == right


@pytest.mark.parametrize(
    "text",
    [
        'question,answer\n"Who, then?",Ann\nWhy?,\n',
        "My questions\n\nId;Answer;QUESTION \n1;Ann;Who, then?\n;;\n2;;Why?\n",
        "```\n| question | answer |\n|---|---|\n| Who, then? | Ann |\n| Why? | |\n```\n",
        "Questions\nQuestions\tAnswers\r\nWho, then?\tAnn\t\r\nWhy?\r\n",
        '{"question": "Who, then?", "answer": "Ann"}\r\n\r\n{"question": "Why?", "answer": null}',
        '[{"Id": 1, "Question ": "Who, then?", "ANSWERS": ["Ann"]},\n {"question": "Why?"}]\n',
    ],
)
def test_questions_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "q.csv").write_text(text, encoding="utf-16", newline="")
    assert read_questions(tmp_path / "q.csv") == [
        Question("file", "Who, then?", [["Ann"]]),
        Question("file", "Why?", []),
    ]


def test_a_number_is_an_answer_as_it_was_spelled(tmp_path):
    (tmp_path / "q.json").write_text('{"question": "How much?", "answer": [1.50, 0]}')
    assert not is_squad(tmp_path / "q.json")
    assert read_questions(tmp_path / "q.json")[0].answers == [["1.50"], ["0"]]


@pytest.mark.parametrize(
    ("name", "text", "flags", "cause"),
    [
        ("q.csv", "Who?,Ann\n", [], "no column named question"),
        ("q.csv", "question,answer\n", [], "no questions"),
        ("q.csv", "question,answer\nWho, then?,Ann\n", [], "line 2: it has 3 cells"),
        ("q.csv", 'question,answer\nWho?,"Ann\nWhere?,Here\n', [], "line 2: unexpected end"),
        ("q.csv", "question,answer\n,Ann\n", [], "line 2: its question is empty"),
        ("q.csv", "question\nWho?\n", ["--tokens", 99], "leave out --tokens"),
        ("q.csv", "question\nWho?\n", ["--facts", 2], "leave out --facts"),
        ("q.csv", "question\nWho?\n", ["--ask", "all"], "leave out --ask"),
        ("q.jsonl", '{"question": "A?"}\n\n{"question": "B?"\n', [], "line 3: it is not JSON"),
        ("q.jsonl", '{"question": "A?"}\n{"prompt": "B?"}\n', [], "line 2: it has no question"),
        ("q.jsonl", '{"question": "A?", "answer": {}}', [], "line 1: its answer must be"),
        ("q.json", "[]", [], "no questions"),
        ("q.json", "{}", [], "leave out the texts"),
    ],
)
def test_bad_questions_are_named_before_a_model_is_loaded(
    command, handbook, tmp_path, name, text, flags, cause
):
    (tmp_path / name).write_text(text)
    status, output, error = command("eval", "m", handbook, "--questions", tmp_path / name, *flags)
    assert (status, output, cause in error) == (2, "", True)


def test_packed_passages_are_full_and_are_asked_only_what_they_hold_whole():
    parts = [Passage([i] * size, asked=[i]) for i, size in enumerate([3, 4, 5, 9, 20, 2])]
    assert pack(parts, [-1], 10) == [
        Passage([-1, 2, 2, 0, 0, 0, 1, 1, 1, 1], asked=[0, 1]),
        Passage([-1, *[3] * 9], asked=[3]),
    ]


def test_the_text_bears_out_every_made_up_answer():
    passage = hide([32] * 4000, list(KINDS), 100, lambda t: list(t.encode()), random.Random(1))
    text = bytes(passage.context).decode()
    assert text[-100:].isspace()
    assert [q.kind for q in passage.asked] == [
        *["keys"] * 8,
        *["values"] * 2,
        *["variables"] * 2,
        "words",
    ]
    values = {}
    for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text):
        values[name] = values.get(source, source)
    words = re.findall(r"[a-z]+", " ".join(re.findall(r"Word list \d:(.*)", text)))
    for question in passage.asked:
        subject = re.search(r"(?:for|team|the value) (\w+)|$", question.text)[1]
        found = {
            "keys": re.findall(rf"number for {subject} is (\d+)", text),
            "values": re.findall(rf"team {subject} is (\d+)", text),
            "variables": [name for name, value in values.items() if value == subject],
            "words": {word for word in words if words.count(word) > 1},
        }
        assert sorted(found[question.kind]) == sorted(question.answers[0])


def test_the_share_kept_has_wilsons_interval():
    assert share_interval(19, 20) == pytest.approx((0.764, 0.991), abs=1e-3)
    assert share_interval(0, 0) == (0, 1)


def test_replies_are_the_greedy_ones_and_the_cache_is_left_as_it_was(folder, handbook):
    runner = Runner.load(str(folder))
    context = runner.encode(handbook.read_text())[:600]
    stock, tight = runner.stock_cache(), TideCache(runner.model, "40KiB", probe=False)
    for cache in (stock, tight):
        runner.read(cache, context, 128, lambda _: None)
    reference = ask_stock(runner, stock, Question("file", "Why?", []), 1)
    answer = ask(runner, tight, reference, 1)
    assert (reference.right, answer.right) == (True, False)
    assert stock.get_seq_length() == tight.get_seq_length() == 600
    assert reference.log_probs.argmax(-1).tolist() == reference.reply == answer.tokens

    asked = runner.encode("\n\nQuestion: Why? Answer in as few words as possible.")
    prompt = asked + runner.chat_frame()[1]
    runner.read(tight, prompt[:-1], 1, lambda _: None)
    with torch.no_grad():
        assert runner.answer(tight, context + prompt, len(answer.reply)) == answer.reply


def test_eval_asks_made_up_questions_a_table_and_a_data_set(command, folder, handbook, tmp_path):
    def results(*arguments):
        status, output, error = command("eval", folder, *SMALL, "--json", *arguments)
        assert status == 0, error
        return json.loads(output)["results"]

    made_up = [handbook, "--ask", "Words, values", "--tokens", 900, "--passages", 1]
    _, lossless, tight = results(*made_up)
    assert {kind: r["asked"] for kind, r in tight["questions_by_kind"].items()} == {
        "values": 2,
        "words": 1,
    }
    asked = tight["questions"]
    assert lossless["questions"]["kl"] < 1e-4 < asked["kl_low"] <= asked["kl"] <= asked["kl_high"]
    _, table, log = command("eval", folder, *SMALL, *made_up, "--plot", tmp_path / "plot.svg")
    assert "KL on answers" in table
    assert "kvtide tune" in table
    assert log.index("passage 1 of 1, lossless: KL on answers") < log.index("evaluating: 100%")

    (tmp_path / "q.csv").write_text("question\nWhat colour are the blades?\n")
    stock, lossless, _ = results("--questions", tmp_path / "q.csv", handbook)
    assert stock["questions"]["stock_right"] == lossless["questions"]["kept"] == 1

    qas = [{"question": "What?", "answers": [{"text": "This"}]}, {"question": "?", "answers": []}]
    paragraphs = [{"context": text, "qas": qas} for text in handbook.read_text().split("\n\n")]
    (tmp_path / "set.JSON").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    flags = ["--tokens", 700, "--skip", 1, "--passages", 2, "--most-questions", 2]
    assert results("--questions", tmp_path / "set.JSON", *flags)[2]["questions"]["asked"] == 4
