"""Requests to a tiny model, whose answers must be transformers'."""

from engines import assert_all_is_free, greedy, prompts, settle
from tiny_models import NGRAM, text

DOCUMENT = text(300, 0)
EVERYTHING = {
    "async_scheduling": True,
    "speculative_config": NGRAM,
    "enforce_eager": False,
    "tensor_parallel_size": 2,
    "KVTIDE_BACKING": "memory",
}


def ask(llm, tiny, *token_lists, **fields):
    """Checks the answers, and gives them, with the tokens that were reused for each."""
    requests = [prompt | fields for prompt in prompts(*token_lists)]
    outputs = llm.generate(requests, greedy(20), use_tqdm=False)
    answers = [list(output.outputs[0].token_ids) for output in outputs]
    assert answers == [tiny.greedy(tokens, 20) for tokens in token_lists]
    return answers, [output.num_cached_tokens for output in outputs]


def converse(llm, tiny):
    """Gives the tokens reused by three requests at once, a second turn, and that turn edited."""
    first = [[*DOCUMENT, i, *text(9, i)] for i in range(3)]
    answers, at_once = ask(llm, tiny, *first, text(9, 7))
    second = first[0] + answers[0] + text(30, 8)
    _, (next_turn,) = ask(llm, tiny, second)
    _, (edited,) = ask(llm, tiny, [*second[:-10], second[-10] ^ 1, *text(12, 9)])
    assert all(stats["restarts"] == 0 for stats in settle(llm))
    assert_all_is_free(llm)
    return at_once[:3], next_turn, edited
