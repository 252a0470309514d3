"""Measure which layers and heads need the bits, on your own model and text, and write a profile."""

import argparse
import dataclasses
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table, progress
from kvtide._cli.results import print_results
from kvtide._coding import token_bytes
from kvtide._eval.passages import NAMES, QUESTION_TOKENS, Passage, cut, plant
from kvtide._files import check_writable
from kvtide._options import AMPLE, Options
from kvtide._precheck import check_early
from kvtide._profile import LayerProfile, Profile
from kvtide._text import read_text

if TYPE_CHECKING:
    from kvtide._calibrate.measurements import Doubles
    from kvtide._eval.tally import Result
    from kvtide.hf._runner import Runner

NAME = "calibrate"
EXAMPLE = "kvtide calibrate HuggingFaceTB/SmolLM2-135M-Instruct book.txt -o profile.json --bits 4.5"

_TYPES = "tide2,tide4/tide2,tide4,tide8/tide4,tide8"
_TOKENS, _LEAST_TOKENS = 2048, 512
_TOKENS_FOR_FACT = 128
_SCORED = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("texts", metavar="text", type=Path, nargs="+", help="text files")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("profile.json"), help="(default: profile.json)"
    )
    parser.add_argument(
        "--bits",
        type=float,
        default=4.5,
        help="a value, on average, scales included (default: 4.5)",
    )
    parser.add_argument(
        "--types",
        type=shared.comma_list,
        default=_TYPES,
        help=f"a layer's choices (default: {_TYPES})",
    )
    parser.add_argument("--budget", default="10%", help="to check adaptive at (default: 10%%)")
    parser.add_argument(
        "--tokens",
        type=shared.at_least(_LEAST_TOKENS),
        help=f"in a passage (default: {_TOKENS}, or what the model and texts allow)",
    )
    parser.add_argument(
        "--passages",
        type=shared.at_least(3),
        default=8,
        help="a quarter of them are held out (default: 8)",
    )
    parser.add_argument("--seed", type=shared.at_least(0), default=0, help="(default: 0)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def _passages(
    runner: "Runner", texts: Sequence[str], arguments: argparse.Namespace
) -> tuple[list[Passage], list[Passage]]:
    """Those to calibrate on, and those held out."""
    start = runner.start_tokens()
    encoded = [runner.encode(text) for text in texts]
    room = (
        (runner.context_tokens or 2**30) * _TOKENS_FOR_FACT // (_TOKENS_FOR_FACT + QUESTION_TOKENS)
    )
    lengths = range(min(_TOKENS, max(room, _LEAST_TOKENS)), _LEAST_TOKENS - 1, -32)
    for tokens in [arguments.tokens] if arguments.tokens else lengths:
        if len(runs := cut(encoded, arguments.passages, tokens - len(start))) >= 3:
            break
    else:
        raise ValueError(
            f"calibration needs 3 passages of {arguments.tokens or _LEAST_TOKENS} tokens, but the "
            f"text has {sum(map(len, encoded))} tokens in all; give a longer text"
        )
    facts = min(len(NAMES), tokens // _TOKENS_FOR_FACT)
    runner.check_length(tokens + facts * QUESTION_TOKENS, "lower --tokens")
    generator = random.Random(arguments.seed)
    passages = [plant(start + run, facts, _SCORED, runner.encode, generator) for run in runs]
    held_out = passages[2::4]
    return [passage for passage in passages if passage not in held_out], held_out


def _check(
    runner: "Runner",
    profile: Profile,
    reverse: str,
    passages: Sequence[Passage],
    arguments: argparse.Namespace,
) -> list["Result"]:
    from kvtide._eval.study import Arm, compare
    from kvtide._eval.trial import Schedule
    from kvtide.hf import TideCache

    tokens = len(passages[0].context)
    # A share of a shorter passage would barely hold its recent tokens.
    sized = Options(max_tokens=max(tokens, _TOKENS))
    settings = [
        ("lossless", "", Options()),
        ("kv_types", "", Options(policy="fixed", profile=profile)),
        ("kv_types reversed", "", Options(policy="fixed", profile=profile, kv_types=reverse)),
        ("adaptive", arguments.budget, sized),
        ("adaptive+profile", arguments.budget, sized | Options(profile=profile)),
    ]
    arms = [
        Arm(name, size, TideCache(runner.model, size or AMPLE, **options))
        for name, size, options in settings
    ]
    with progress("checking", (len(arms) + 1) * len(passages) * tokens) as advance:
        return compare(runner, arms, passages, Schedule(arguments.chunk, _SCORED, 32, 0), advance)


def _layer_rows(kl: "Doubles", profile: Profile) -> list[dict[str, Any]]:
    """`kl` is [passages, layers, 2]. The noise floor is two standard errors over the passages."""
    noise = 2 * kl.sum(2).std(0, ddof=1) / math.sqrt(len(kl))
    return [
        {
            "layer": layer.number,
            "key_kl": keys,
            "value_kl": values,
            "noise_floor": floor,
            "kv_type": kv_type,
        }
        for layer, (keys, values), floor, kv_type in zip(
            profile.layers,
            kl.mean(0).tolist(),
            noise.tolist(),
            profile.kv_types.split(","),
            strict=True,
        )
    ]


def _print_report(report: dict[str, Any], results: Sequence["Result"]) -> None:
    print(f"The modeled KL of coding one layer alone as {report['measured_type']}:\n")
    names = ("key_kl", "value_kl", "noise_floor")
    print_table(
        ["layer", "chosen", "keys", "values", "noise floor"],
        [
            [str(row["layer"]), row["kv_type"], *(f"{row[n]:.1e}" for n in names)]
            for row in report["layers"]
        ],
        2,
    )
    print(f"\nOn {report['held_out_passages']} held-out passages of {report['tokens']:,} tokens:\n")
    print_results(results, 0)
    print(
        "'reversed' gives the same types to the layers in the opposite order of sensitivity."
        f"\n\nWrote {report['profile']}, with kv_types at {report['bits']:.2f} bits a value."
    )


def run(arguments: argparse.Namespace) -> None:
    texts = [read_text(path) for path in arguments.texts]
    check_writable(arguments.output)
    if any(path.resolve() == arguments.output.resolve() for path in arguments.texts):
        raise ValueError(f"{arguments.output} is one of the texts; give another name")
    types = [kv_type.lower().replace(" ", "") for kv_type in arguments.types]
    for kv_type in types:
        check_early(AMPLE, Options(policy="fixed", kv_types=kv_type or "?"))
    check_early(arguments.budget, Options())

    from kvtide.hf import TideCache  # isort: skip  # First, as it says what to install.
    from kvtide._calibrate.measurements import choose_types, head_weights, measure, reversed_types
    from kvtide.hf._probed import probed
    from kvtide.hf._runner import Runner
    from kvtide.hf._shapes import identity, survey

    runner = Runner.load(arguments.model, arguments.dtype)
    layout = survey(runner.model)[1]
    shapes, numbers = layout.shapes, layout.numbers
    for feature, is_used in (
        ("latent attention", any(shape.latent for shape in shapes)),
        ("layers that share keys", len(layout.owners()) < len(shapes)),
    ):
        if is_used:
            raise ValueError(f"calibrate cannot measure {feature}; kvtide probe can make a profile")
    dims = [(s.kv_heads, s.head_dim, s.value_dim or s.head_dim) for s in shapes]
    sizes = np.array([[n * token_bytes(t, k, v) for t in types] for n, k, v in dims])
    bytes_for_bit = sum(n * (k + v) for n, k, v in dims) / 8
    if not arguments.bits >= (least := sizes.min(1).sum() / bytes_for_bit):
        raise ValueError(
            f"--bits is {arguments.bits:g}, but the narrowest of --types takes {least:.3g}"
        )
    # This refuses a budget that is too small before the long work.
    TideCache(runner.model, arguments.budget, max_tokens=max(arguments.tokens or 0, _TOKENS))
    passages, held_out = _passages(runner, texts, arguments)
    with progress("calibrating", len(passages)) as advance:
        found = measure(runner.model, passages, types, arguments.seed, advance)

    kl = found.kl.sum(3).mean(0)
    chosen = choose_types(kl, sizes, arguments.bits * bytes_for_bit)
    layers = zip(numbers, shapes, head_weights(found.sums), strict=True)
    profile = Profile(
        identity(runner.model),
        ",".join(types[index] for index in chosen),
        found.nvm4_levels,
        [LayerProfile(number, shape.head_dim, heads) for number, shape, heads in layers],
    )
    if (looked_up := probed(runner.model, layout)) is not None:
        profile = profile.with_lookups(looked_up)
    reverse = ",".join(types[index] for index in reversed_types(kl, sizes, chosen))
    results = _check(runner, profile, reverse, held_out, arguments)
    profile.write(arguments.output)
    narrowest = int(sizes[0].argmin())
    report = {
        "model": arguments.model,
        "profile": str(arguments.output),
        "tokens": len(passages[0].context),
        "passages": len(passages),
        "held_out_passages": len(held_out),
        "kv_types": profile.kv_types,
        "reversed_kv_types": reverse,
        "bits": float(sizes[range(len(chosen)), chosen].sum() / bytes_for_bit),
        "measured_type": types[narrowest],
        "layers": _layer_rows(found.kl[:, :, narrowest], profile),
    }
    if arguments.json:
        print_json(report | {"results": [dataclasses.asdict(result) for result in results]})
    else:
        _print_report(report, results)
