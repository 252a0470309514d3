"""Model what compressing a model's KV cache can save, from its config alone."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from kvtide._cache import Cache
from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table
from kvtide._coding import token_bytes
from kvtide._core import CacheOptions, format_bytes, parse_bytes
from kvtide._options import AMPLE, Layer, Options
from kvtide._plan.config import Config, load_config
from kvtide._plan.energy import read_energy
from kvtide._plan.shape import Shape, Weights, estimate_weights, shape_of
from kvtide._plan.traffic import Traffic, recommend
from kvtide._precheck import check_early

NAME = "plan"
EXAMPLE = "kvtide plan HuggingFaceTB/SmolLM2-135M-Instruct --tokens 8192 --memory 4GiB"

_LENGTHS = (1024, 8192, 32768, 131072)
_BATCHES = (1, 8, 64)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on huggingface.co, a folder or a config.json")
    parser.add_argument(
        "--tokens", type=shared.at_least(1), help="in a sequence (default: the model's context)"
    )
    parser.add_argument(
        "--batch", type=shared.at_least(1), default=1, help="for the recommendation (default: 1)"
    )
    parser.add_argument("--weights", help="their size, such as 1.6GB (default: from the config)")
    parser.add_argument(
        "--memory", default="24GiB", help="for the weights and the caches (default: 24GiB)"
    )
    parser.add_argument(
        "--hot-dtype",
        default="f16",
        help="f16, bf16 or f32, for the uncompressed cache (default: f16)",
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--budget", default="10%", help="a size or a share (default: 10%%)")
    choice.add_argument("--kv-types", help="fixed formats instead, such as q8_0/q5_1")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _elements(layer: Layer) -> int:
    return layer.kv_heads * (layer.head_dim + (layer.value_dim or layer.head_dim))


def _element_bytes(hot_dtype: str) -> int:
    options = CacheOptions()
    options.hot_dtype = hot_dtype  # It checks the name.
    return 4 if options.hot_dtype == "f32" else 2


def _weights(config: Config, shape: Shape, given: str | None) -> Weights:
    size = None if given is None else parse_bytes("--weights", given)
    if size is not None and not config.get("num_experts"):
        return Weights(size, size)
    try:
        estimate = estimate_weights(config, shape)
    except ValueError as error:
        if size is None:
            raise ValueError(f"{error}; give the weights' size with --weights") from None
        return Weights(size, size)
    if size is None:
        return estimate
    return Weights(size, max(1, size * estimate.read // estimate.stored))


def _coded_bytes(layers: Sequence[Layer], kv_types: str) -> list[float]:
    Cache(layers, budget=AMPLE, policy="fixed", kv_types=kv_types)  # It checks the list.
    entries = kv_types.split(",")
    entries += entries[-1:] * (len(layers) - len(entries))
    return [
        layer.kv_heads * token_bytes(entry, layer.head_dim, layer.value_dim or layer.head_dim)
        for layer, entry in zip(layers, entries, strict=True)
    ]


def _kept_bytes(dense: Traffic, tokens: int, arguments: argparse.Namespace) -> int:
    if arguments.kv_types is not None:
        coded = _coded_bytes(dense.layers, arguments.kv_types)
        return dataclasses.replace(dense, token_bytes=coded).kv_bytes(tokens)
    check_early(arguments.budget, Options())
    budget = arguments.budget.strip()
    if budget.endswith("%"):
        size = int(
            tokens * sum(_elements(layer) for layer in dense.layers) * 2 * float(budget[:-1]) / 100
        )
    else:
        size = parse_bytes("--budget", budget)
    return min(dense.kv_bytes(tokens), size)


def _plan(arguments: argparse.Namespace) -> dict[str, Any]:
    memory = parse_bytes("--memory", arguments.memory)
    config = load_config(arguments.model)
    shape = shape_of(config)
    weights = _weights(config, shape, arguments.weights)
    if arguments.tokens is None and config.get("max_position_embeddings") is None:
        raise ValueError("the config lacks max_position_embeddings; give --tokens")
    tokens, batch = arguments.tokens or config.count("max_position_embeddings"), arguments.batch
    size = _element_bytes(arguments.hot_dtype)
    sizes = [size * _elements(layer) for layer in shape.layers]
    dense = Traffic(shape.layers, sizes, weights.read)
    kept = _kept_bytes(dense, tokens, arguments)
    room = max(0, memory - weights.stored)
    return {
        "model": arguments.model,
        "modeled": True,
        "layers": shape.all_layers,
        "kv_layers": len(shape.layers),
        "sliding_layers": sum(layer.sliding_window is not None for layer in shape.layers),
        "kv_heads": shape.layers[0].kv_heads,
        "head_dim": shape.layers[0].head_dim,
        "tokens": tokens,
        "batch": batch,
        "weight_bytes": weights.stored,
        "weight_read_bytes": weights.read,
        "weights_estimated": arguments.weights is None,
        "kv_bytes_per_token": sum(sizes),
        "kv_bytes": dense.kv_bytes(tokens),
        "kv_share": dense.share(tokens),
        "speedup_ceiling": dense.speedup(tokens, 1),
        "compression": arguments.kv_types or arguments.budget,
        "compressed_bytes": kept,
        "memory_bytes": memory,
        "sequences": room // dense.kv_bytes(tokens),
        "compressed_sequences": room // max(1, kept),
        "traffic": [
            {
                "tokens": n,
                "batch": b,
                "kv_share": dense.share(n, b),
                "speedup_ceiling": dense.speedup(n, b),
            }
            for n in sorted({*_LENGTHS, tokens})
            for b in sorted({*_BATCHES, batch})
        ],
        "read_energy": [dataclasses.asdict(energy) for energy in read_energy()],
        "not_modeled": shape.not_modeled,
        "recommendation": recommend(dense, tokens, batch, kept),
    }


def _print_plan(plan: dict[str, Any]) -> None:
    print(
        f"{plan['model']}: every figure is modeled, not measured.\n\n"
        f"{plan['kv_layers']} of {plan['layers']} layers have KV "
        f"({plan['sliding_layers']} sliding), with {plan['kv_heads']} heads of size "
        f"{plan['head_dim']}: {plan['kv_bytes_per_token']:,} B a token.\nThe weights take "
        f"{format_bytes(plan['weight_bytes'])}"
        + (", estimated from the config.\n" if plan["weights_estimated"] else ".\n")
    )
    memory = format_bytes(plan["memory_bytes"])
    print_table(
        ["cache", f"at {plan['tokens']:,} tokens", f"sequences in {memory}, beside the weights"],
        [
            ["uncompressed", format_bytes(plan["kv_bytes"]), f"{plan['sequences']:,}"],
            [
                plan["compression"],
                format_bytes(plan["compressed_bytes"]),
                f"{plan['compressed_sequences']:,}",
            ],
        ],
    )
    print("\nKV's share of decode traffic, and the ceiling on any speed-up:\n")
    rows: dict[int, list[str]] = {}
    for cell in plan["traffic"]:
        row = rows.setdefault(cell["tokens"], [f"{cell['tokens']:,}"])
        row.append(f"{cell['kv_share']:.1%}, {cell['speedup_ceiling']:.2f}x")
    batches = dict.fromkeys(f"batch {cell['batch']}" for cell in plan["traffic"])
    print_table(["tokens", *batches], rows.values(), 0)
    print("\nReading a coordinate from non-volatile memory, at head size 128:\n")
    print_table(
        ["format", "pJ", "ratio", "without the multiply-add", "metadata"],
        [
            [
                e["format"],
                f"{e['picojoules']:.3f}",
                f"{e['ratio']:.1f}",
                f"{e['ratio_without_multiply_add']:.1f}",
                f"{e['metadata_share']:.1%}",
            ]
            for e in plan["read_energy"]
        ],
    )
    if plan["not_modeled"]:
        print(f"\nNot modeled: {'; '.join(plan['not_modeled'])}.")
    print(f"\n{plan['recommendation']}")


def run(arguments: argparse.Namespace) -> None:
    (print_json if arguments.json else _print_plan)(_plan(arguments))
