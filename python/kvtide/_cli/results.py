"""The tables of `kvtide eval`."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvtide._cli.display import print_table
from kvtide._core import format_bytes

if TYPE_CHECKING:
    from kvtide._eval.tally import Result
    from kvtide._eval.turns import Conversation


def interim_row(result: "Result") -> str:
    """A result so far, in a line."""
    name = f"{result.policy} at {result.budget}" if result.budget else result.policy
    if asked := result.questions:
        return f"{name}: KL on answers {asked.kl:.3g}, kept {asked.kept}/{asked.stock_right}"
    facts = f", facts {result.facts_recalled}/{result.facts_asked}" * bool(result.facts_asked)
    return f"{name}: KL {result.kl:.3g}{facts}"


def _print_questions(results: Sequence["Result"]) -> None:
    rows = [(r, r.questions) for r in results if r.questions]
    if not rows:
        return
    stock, kinds = rows[0][1], list(results[0].questions_by_kind)
    kinds = kinds if len(kinds) > 1 else []
    print(f"Of {stock.asked} questions, the stock cache gets {stock.stock_right} right.\n")
    print_table(
        ["cache", "budget", "KL on answers", "95% interval", "kept", "95% interval", *kinds],
        [
            [
                r.policy,
                r.budget,
                f"{q.kl:.3g}",
                f"{q.kl_low:.3g} to {q.kl_high:.3g}",
                f"{q.kept}/{q.stock_right}",
                f"{q.kept_low:.0%} to {q.kept_high:.0%}",
                *(
                    f"{one.kept}/{one.stock_right}"
                    for one in map(r.questions_by_kind.__getitem__, kinds)
                ),
            ]
            for r, q in rows
        ],
    )
    print("\nOn the end of the text itself:\n")


def print_results(results: Sequence["Result"], free_tokens: int) -> None:
    _print_questions(results)
    header = ["cache", "budget", "peak", "share", "KL", "95% interval", "p99", "top-1"]
    has_facts = results[0].questions is None
    print_table(
        header + ["facts"] * has_facts + ["same"] * bool(free_tokens),
        [
            [
                r.policy,
                r.budget,
                format_bytes(r.peak_bytes),
                f"{r.peak_bytes / results[0].peak_bytes:.1%}",
                f"{r.kl:.3g}",
                f"{r.kl_low:.3g} to {r.kl_high:.3g}",
                f"{r.kl_p99:.3g}",
                f"{r.top1_agreement:.1%}",
                *[f"{r.facts_recalled}/{r.facts_asked}"] * has_facts,
                *[f"{statistics.median(r.first_divergence):g}/{free_tokens}"] * bool(free_tokens),
            ]
            for r in results
        ],
    )
    print(
        "\nKL and top-1 agreement are against the stock cache, whose bytes are counted at 16 bits."
        "\n'lossless' is kvtide with room for everything: the noise floor."
    )
    if free_tokens:
        print("'same' is the median number of greedy tokens before the first that differs.")
    for r in results:
        if r.backing_bytes:
            print(
                f"{r.policy} at {r.budget} also stores {format_bytes(r.backing_bytes)}, with an "
                f"index of {format_bytes(r.index_bytes)} in memory; a scored "
                f"token makes {r.recalls_per_token:.1f} recalls, and reads "
                f"{format_bytes(round(r.read_bytes_per_token))}."
            )
    print("To have a budget chosen for you, run: kvtide tune MODEL TEXT")


def print_conversation(names: Sequence[str], conversation: "Conversation") -> None:
    print(f"a is {names[0]}\nb is {names[1]}\n")
    labelled = [*enumerate(conversation.turns, 1), ("all", conversation.overall)]
    print_table(
        [
            "turn",
            "tokens",
            "a bytes",
            "b bytes",
            "a KL",
            "b KL",
            "better",
            "a ms",
            "b ms",
            "faster",
        ],
        [
            [
                str(label),
                f"{turn.tokens:,}",
                *map(format_bytes, turn.used_bytes),
                *(f"{kl:.2g}" for kl in turn.kl),
                turn.better,
                *(f"{ms:.1f}" for ms in turn.decode_ms),
                turn.faster,
            ]
            for label, turn in labelled
        ],
    )
    a, b = conversation.facts_recalled
    print(
        f"\nOf {conversation.facts_asked} planted facts, a recalls {a} and b recalls {b}."
        "\nKL is against the stock cache, and times are for one decoded token."
        "\nA difference inside the noise is a tie."
    )
