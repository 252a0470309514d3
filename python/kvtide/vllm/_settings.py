"""The plugin's options, which come from the environment."""

import dataclasses
import os
from typing import cast

from kvtide._core import policy_names, traits_of
from kvtide._options import WHOLE_NUMBER_OPTIONS, Options
from kvtide._precheck import check_early

WORKER = "kvtide.vllm.Worker"


@dataclasses.dataclass(frozen=True)
class Settings:
    budget: str
    options: Options


def _option(name: str) -> str | int | None:
    variable = f"KVTIDE_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    if not text or name not in WHOLE_NUMBER_OPTIONS:
        return text or None
    if not text.isdecimal():
        raise ValueError(f"{variable} is {text!r}, but must be a whole number")
    return int(text)


def read_settings() -> Settings:
    budget = _option("budget")
    if budget is None:
        raise ValueError(f"{WORKER} needs a budget for each request; set KVTIDE_BUDGET")
    given = {name: _option(name) for name in Options.__annotations__ if name != "device"}
    options = cast(Options, {name: value for name, value in given.items() if value is not None})
    check_early(str(budget), options | Options(kernels=None))
    if (policy := options.get("policy")) and not traits_of(policy).hard_budget:
        others = ", ".join(name for name in policy_names() if traits_of(name).hard_budget)
        raise ValueError(
            f"KVTIDE_POLICY is {policy}, which can pass its budget and so its blocks; "
            f"use one of {others}"
        )
    return Settings(str(budget), options)


def sidecar_address() -> str | None:
    return os.environ.get("KVTIDE_SERVER") or None
