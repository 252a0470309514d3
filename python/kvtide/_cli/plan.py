"""Model what compressing a model's KV cache can save, from its config alone."""

import argparse
import dataclasses
from typing import Any

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table
from kvtide._core import CacheOptions, format_bytes, parse_bytes
from kvtide._plan.compression import Kept, check_compression, kept_by
from kvtide._plan.config import Config, load_config
from kvtide._plan.energy import read_energy
from kvtide._plan.model import shape_of
from kvtide._plan.shape import Holding, Shape, reach
from kvtide._plan.traffic import Traffic, recommend
from kvtide._plan.weights import Weights, weights_of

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


def _checked_dtype(hot_dtype: str) -> str:
    options = CacheOptions()
    options.hot_dtype = hot_dtype
    return options.hot_dtype


def _context_tokens(config: Config, shape: Shape) -> int:
    if config.get("max_position_embeddings", shape.default_context) is None:
        raise ValueError("the config lacks max_position_embeddings; give --tokens")
    return config.count("max_position_embeddings", shape.default_context)


def _beside_weights(
    stock: Holding, weights: Weights | None, kept: Kept, tokens: int, batch: int, memory: int
) -> dict[str, Any]:
    """The figures that depend on the weights. If those are unknown, each is None or empty."""
    if weights is None:
        sizes = ("weight_bytes", "weight_read_bytes", "sequences", "compressed_sequences")
        return dict.fromkeys([*sizes, "kv_share", "speedup_ceiling"]) | {
            "traffic": [],
            "recommendation": "Give the weights' size with --weights, to see what this would gain.",
        }
    dense, room = Traffic(stock, weights.read), max(0, memory - weights.stored)
    return {
        "weight_bytes": weights.stored,
        "weight_read_bytes": weights.read,
        "sequences": room // (stock.kv_bytes(tokens) + stock.state_bytes),
        "compressed_sequences": room // max(1, kept.bytes + stock.state_bytes),
        "kv_share": dense.share(tokens),
        "speedup_ceiling": dense.speedup(tokens, 1),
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
        "recommendation": recommend(dense, tokens, batch, kept.bytes),
    }


def _plan(arguments: argparse.Namespace) -> dict[str, Any]:
    memory = parse_bytes("--memory", arguments.memory)
    given = None if arguments.weights is None else parse_bytes("--weights", arguments.weights)
    hot_dtype = _checked_dtype(arguments.hot_dtype)
    check_compression(arguments.budget, arguments.kv_types)
    config = load_config(arguments.model)
    shape = shape_of(config, hot_dtype)
    weights = weights_of(config, shape, given)
    tokens = arguments.tokens or _context_tokens(config, shape)
    batch, stock = arguments.batch, shape.stock
    kept = kept_by(shape, tokens, hot_dtype, arguments.budget, arguments.kv_types)
    refusal = kept.refusal or shape.refusal
    beside = _beside_weights(stock, weights, kept, tokens, batch, memory)
    uncounted = [] if weights else [f"the weights ({shape.uncounted})"]
    return {
        "model": arguments.model,
        "modeled": True,
        "source": shape.source,
        "source_reason": shape.unwatched,
        "layers": shape.all_layers,
        "kv_layers": len(stock.layers),
        "sliding_layers": sum(reach(layer) is not None for layer in stock.layers),
        "latent_layers": sum(layer.latent for layer in stock.layers),
        "kv_heads": stock.layers[0].kv_heads,
        "head_dim": stock.layers[0].head_dim,
        "tokens": tokens,
        "batch": batch,
        "float32_weight_bytes": 4 * sum(part.stored for part in shape.matrices) or None,
        "weights_estimated": given is None,
        "kv_bytes_per_token": stock.bytes_per_token(),
        "kv_bytes": stock.kv_bytes(tokens),
        "state_bytes": stock.state_bytes,
        "compression": arguments.kv_types or arguments.budget,
        "compressed_bytes": kept.bytes,
        "memory_bytes": memory,
        **beside,
        "read_energy": [dataclasses.asdict(energy) for energy in read_energy()],
        "not_modeled": [*uncounted, *shape.not_modeled],
        "refusal": refusal,
        "recommendation": f"{refusal}." if refusal else beside["recommendation"],
    }


def _print_model(plan: dict[str, Any]) -> None:
    print(
        f"{plan['model']}: every figure is modeled, not measured.\n\n"
        f"{plan['kv_layers']} of {plan['layers']} layers have KV of their own "
        f"({plan['sliding_layers']} sliding or chunked, {plan['latent_layers']} latent): "
        f"{plan['kv_bytes_per_token']:,} B a token."
    )
    if plan["state_bytes"]:
        print(f"Each sequence also has {format_bytes(plan['state_bytes'])} of constant state.")
    if plan["source_reason"]:
        print(f"That is only as the config states it: {plan['source_reason']}.")


def _print_weights(plan: dict[str, Any]) -> None:
    print(
        f"The weights take {format_bytes(plan['weight_bytes'])}"
        + (", going by the config" if plan["weights_estimated"] else "")
        + f", and a step reads {format_bytes(plan['weight_read_bytes'])} of them."
    )
    if (wide := plan["float32_weight_bytes"] or 0) > plan["weight_bytes"]:
        print(
            f"Unless given --dtype, kvtide generate loads them as float32: {format_bytes(wide)}"
            + (", which is more than --memory." if wide > plan["memory_bytes"] else ".")
        )
    print()


def _print_energy(plan: dict[str, Any]) -> None:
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


def _print_gains(plan: dict[str, Any]) -> None:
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


def _print_plan(plan: dict[str, Any]) -> None:
    _print_model(plan)
    if plan["weight_bytes"] is None:
        print()
        print_table(
            ["cache", f"at {plan['tokens']:,} tokens"],
            [
                ["uncompressed", format_bytes(plan["kv_bytes"])],
                [plan["compression"], format_bytes(plan["compressed_bytes"])],
            ],
        )
    else:
        _print_weights(plan)
        _print_gains(plan)
    if "nvm" in plan["compression"]:
        _print_energy(plan)
    if plan["not_modeled"]:
        print(f"\nNot modeled: {'; '.join(plan['not_modeled'])}.")
    print(f"\n{plan['recommendation']}")


def run(arguments: argparse.Namespace) -> None:
    (print_json if arguments.json else _print_plan)(_plan(arguments))
