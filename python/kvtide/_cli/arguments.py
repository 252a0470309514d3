"""Arguments that several commands share."""

import argparse
from collections.abc import Callable

from kvtide._options import Options

DTYPES = ["float32", "bfloat16", "float16"]


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return whole_number


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def add_model(parser: argparse.ArgumentParser, *, chunk: bool = True) -> None:
    parser.add_argument("model", help="a name on huggingface.co, or a folder")
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=DTYPES,
        help="the type to run the model in (default: float32, the fastest on most CPUs)",
    )
    if chunk:
        parser.add_argument(
            "--chunk", type=at_least(1), default=128, help="prompt tokens a pass (default: 128)"
        )


def add_cache(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("cache options")
    group.add_argument(
        "--device",
        type=str.lower,
        default="cpu",
        help="for the model too: cpu (the default), cuda or cuda:N",
    )
    group.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="do not probe the model for the heads that look things up, but learn them as it reads",
    )
    add_core_options(group, "torch's")


def add_core_options(group: argparse._ArgumentGroup, threads: str) -> None:
    """Those that need no torch."""
    group.add_argument("--hot-dtype", help="f16, bf16 or f32 (default: f16; bf16 for a bf16 model)")
    group.add_argument(
        "--sink-tokens", type=at_least(0), help="first tokens kept hot (default: 4; qevict: 5)"
    )
    group.add_argument(
        "--recent-tokens", type=at_least(0), help="newest tokens kept hot (default: 32)"
    )
    group.add_argument("--kv-types", help="formats for the fixed policy, such as tide8/tide4")
    group.add_argument(
        "--backing",
        help="memory or a folder: where warm windows keep their exact pages, to recall them",
    )
    group.add_argument("--backing-limit", help="a size or a share (default: 16 times the budget)")
    group.add_argument(
        "--profile", help="a file from kvtide probe or calibrate, for adaptive and fixed"
    )
    group.add_argument("--nvm-noise", help="for nvm4, such as storage=3%%,seed=1")
    group.add_argument(
        "--threads", type=at_least(1), help=f"the cache's threads (default: {threads})"
    )
    group.add_argument(
        "--kernels", help="such as avx2, neon or reference (default: the fastest available)"
    )


def cache_options(arguments: argparse.Namespace, policy: str) -> Options:
    return core_options(arguments, policy) | Options(device=arguments.device)


def core_options(arguments: argparse.Namespace, policy: str | None) -> Options:
    return Options(
        policy=policy,
        hot_dtype=arguments.hot_dtype,
        sink_tokens=arguments.sink_tokens,
        recent_tokens=arguments.recent_tokens,
        kv_types=arguments.kv_types,
        backing=arguments.backing,
        backing_limit=arguments.backing_limit,
        profile=arguments.profile,
        nvm_noise=arguments.nvm_noise,
        threads=arguments.threads,
        kernels=arguments.kernels,
    )
