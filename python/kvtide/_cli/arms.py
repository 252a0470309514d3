"""The configurations that `kvtide eval` is asked to compare."""

import argparse
import re
from typing import Any, NamedTuple, cast

from kvtide._cli import arguments as shared
from kvtide._core import policy_names, traits_of
from kvtide._options import Options

_CODERS = {name for name in policy_names() if traits_of(name).takes_kv_types}
_BACKED = {name for name in policy_names() if traits_of(name).takes_backing_and_profile}
# An option goes only to the policies that take it, if any of them is compared.
_TAKERS = {
    **dict.fromkeys(["kv_types", "nvm_noise"], _CODERS),
    **dict.fromkeys(["profile", "backing", "backing_limit"], _BACKED),
}
_NUMBERS = ("sink_tokens", "recent_tokens", "threads")
_NAMES = ("policy", "budget", "hot_dtype", "kernels", *_TAKERS, *_NUMBERS)
_SETTING = re.compile(rf"(?:^|[\s,;:]+)({'|'.join(n.replace('_', '[_-]') for n in _NAMES)})\s*=")
_CROSSBAR_NOISES = ("conductance=2%", "dac_bits=6", "accumulation=2%")


class Setting(NamedTuple):
    """An empty `budget` is room for everything."""

    name: str
    budget: str
    options: Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to compare")
    for flag, help_text in (
        ("--policy", "policies, with commas (default: adaptive,qevict)"),
        ("--budget", "sizes, or shares of the 16-bit cache of a passage (default: 20%%,10%%)"),
        ("--storage-noise", "nvm4 at each of these levels, such as 0,1%%,3%%,5%%"),
    ):
        group.add_argument(
            flag, type=shared.comma_list, action="extend", default=[], help=help_text
        )
    group.add_argument(
        "--crossbar-noise", action="store_true", help="nvm4 with each kind of crossbar noise alone"
    )
    group.add_argument(
        "--arm",
        action="append",
        default=[],
        help="one configuration: kv_types such as q8_0/q5_1, a policy and budget such as "
        "adaptive:10%%, or options such as 'budget=10%% profile=p.json'; may be repeated",
    )


def _only_taken(options: Options, policies: set[str]) -> Options:
    policy = options["policy"]
    dropped = {name: None for name, who in _TAKERS.items() if policy not in who and who & policies}
    return cast(Options, options | dropped)


def lossless(arguments: argparse.Namespace) -> Setting:
    options = shared.cache_options(arguments, "adaptive") | dict.fromkeys(_TAKERS)
    return Setting("lossless", "", cast(Options, options))


def _parse_arm(text: str) -> dict[str, Any]:
    bare, *pairs = _SETTING.split(text.strip())
    if "=" in bare or not text.strip():
        raise ValueError(f"cannot read --arm {text!r}; its options are {', '.join(_NAMES)}")
    given: dict[str, Any] = {}
    first, *rest = re.split(r"[\s:@,]+", bare, maxsplit=1)
    if first.lower() in policy_names():
        given["policy"], bare = first.lower(), "".join(rest)
    if bare:
        given["budget" if bare[0].isdigit() else "kv_types"] = bare
    for name, value in zip(pairs[::2], pairs[1::2], strict=True):
        given[name.replace("-", "_")] = value.strip()
    for name in given.keys() & _NUMBERS:
        if not given[name].isdecimal():
            raise ValueError(f"--arm has {name}={given[name]}, but that must be a whole number")
        given[name] = int(given[name])
    return {"policy": "fixed" if "kv_types" in given else "adaptive"} | given


def _arms(arguments: argparse.Namespace) -> list[tuple[str, dict[str, Any]]]:
    arms = [(text, _parse_arm(text)) for text in arguments.arm]
    noises = [f"storage={level}" for level in arguments.storage_noise]
    for noise in [*noises, *(_CROSSBAR_NOISES if arguments.crossbar_noise else ())]:
        types = arguments.kv_types or "nvm4"
        seeded = f"seed={arguments.seed},{arguments.nvm_noise or ''},{noise}"
        arms.append(
            (f"{types} {noise}", {"policy": "fixed", "kv_types": types, "nvm_noise": seeded})
        )
    return arms


def settings(arguments: argparse.Namespace) -> list[Setting]:
    arms = _arms(arguments)
    listed = arguments.policy or ([] if arms else ["adaptive", "qevict"])
    policies = {*listed, *(given["policy"] for _, given in arms)}

    def base(policy: str) -> Options:
        return _only_taken(shared.cache_options(arguments, policy), policies)

    result = []
    for policy in listed:
        variants = {policy: base(policy)}
        if variants[policy]["backing"] is not None:
            unbacked = base(policy) | Options(backing=None, backing_limit=None)
            variants = {policy: unbacked, f"{policy}+backing": base(policy)}
        budgets = arguments.budget or ([""] if policy in _CODERS else ["20%", "10%"])
        result += [Setting(name, b, options) for name, options in variants.items() for b in budgets]
    for name, given in arms:
        default = "" if given["policy"] in _CODERS else [*arguments.budget, "10%"][0]
        budget = given.pop("budget", default)
        result.append(Setting(name, budget, cast(Options, base(given["policy"]) | given)))
    return result
