"""Puts a question to a fork of a cache that has read its passage."""

import copy
import dataclasses
from typing import Any

import torch

from kvtide._eval.questions import Question
from kvtide._tokens import common_length
from kvtide.hf._runner import Runner

_SPARE_TOKENS = 16  # A reply may be this much longer than the right answer.
_BRIEF = " Answer in as few words as possible."


@dataclasses.dataclass(frozen=True)
class Answer:
    """What one cache made of one question.

    Attributes:
        question: With the stock cache's reply for an answer, if it had none.
        tokens: Those of the right answer.
        log_probs: [tokens, vocabulary], each given the right tokens before it.
        reply: The greedy tokens, until they were right, ended or ran out. A question that the
            stock cache gets wrong is not pursued in other caches.
    """

    question: Question
    tokens: list[int]
    log_probs: torch.Tensor
    reply: list[int]
    right: bool


def encode_question(runner: Runner, question: Question) -> tuple[list[int], list[int]]:
    """The tokens that follow the passage, and those of the right answer."""
    asked = f"\n\nQuestion: {question.text}{'' if question.stem else _BRIEF}"
    after = runner.chat_frame()[1]
    stem = question.stem if after else f"\nAnswer: {question.stem}".rstrip()
    answer = ", ".join(question.answers[0]) if question.answers else ""
    whole = runner.encode(" ".join(filter(None, [stem, answer])))
    given = common_length(runner.encode(stem), whole)  # The stem's last token may join the answer.
    return runner.encode(asked) + after + whole[:given], whole[given:]


def positions_for(runner: Runner, question: Question) -> int:
    """The most tokens that asking it adds to a passage."""
    return sum(map(len, encode_question(runner, question))) + _SPARE_TOKENS


@dataclasses.dataclass(frozen=True)
class _Asking:
    runner: Runner
    cache: Any
    step: int
    question: Question
    prompt: list[int]
    most_tokens: int

    def follow(self, draft: list[int]) -> tuple[torch.Tensor, list[int]]:
        """The logits around each token of a draft, and as much of a reply as they show."""
        fork, tokens = copy.deepcopy(self.cache), self.prompt + draft
        logits = self.runner.logits(fork, tokens, self.step, len(draft) + 1)
        chosen = logits.argmax(-1).tolist()
        return logits, chosen[: common_length(chosen, draft) + 1]

    def is_right(self, reply: list[int]) -> bool:
        return self.question.is_answered_by(self.runner.decode(reply))

    def is_over(self, reply: list[int]) -> bool:
        # One more token shows whether the last word was whole.
        return (
            len(reply) >= self.most_tokens
            or reply[-1] in self.runner.end_tokens()
            or (self.is_right(reply[:-1]) and self.is_right(reply))
        )

    def finish(self, start: list[int]) -> list[int]:
        if start and self.is_over(start):
            return start
        fork = copy.deepcopy(self.cache)
        reply = [*start, int(self.runner.logits(fork, self.prompt + start, self.step, 1).argmax())]
        while not self.is_over(reply):
            reply.append(int(self.runner.step(fork, reply[-1:]).argmax()))
        return reply


def greedy_reply(runner: Runner, cache: Any, question: Question, step: int) -> list[int]:
    prompt, tokens = encode_question(runner, question)
    return _Asking(runner, cache, step, question, prompt, len(tokens) + _SPARE_TOKENS).finish([])


def ask_stock(runner: Runner, cache: Any, question: Question, step: int) -> Answer:
    prompt, tokens = encode_question(runner, question)
    asking = _Asking(runner, cache, step, question, prompt, len(tokens) + _SPARE_TOKENS)
    if question.answers:
        logits, start = asking.follow(tokens)
        reply = asking.finish(start)
        return Answer(question, tokens, logits[:-1].log_softmax(-1), reply, asking.is_right(reply))
    reply = asking.finish([])
    said = runner.decode(reply).strip()
    question = dataclasses.replace(question, answers=[[said]] if said else [])
    return Answer(question, reply, asking.follow(reply)[0][:-1].log_softmax(-1), reply, bool(said))


def ask(runner: Runner, cache: Any, stock: Answer, step: int) -> Answer:
    """The stock cache's reply serves as a draft, so an equal one costs no decoding."""
    prompt, tokens = encode_question(runner, stock.question)[0], stock.tokens
    asking = _Asking(runner, cache, step, stock.question, prompt, len(tokens) + _SPARE_TOKENS)
    logits, reply = asking.follow(tokens)
    if stock.right:
        if not asking.is_over(reply) and stock.reply[: len(reply)] == reply:
            reply = asking.follow(stock.reply[:-1])[1]
        reply = asking.finish(reply)
    right = stock.right and asking.is_right(reply)
    return Answer(stock.question, tokens, logits[:-1].log_softmax(-1), reply, right)
