"""The plugin's options, which come from the environment, and what it asks of vLLM's own."""

import dataclasses
import os
from typing import Any, cast

from kvtide._core import policy_names, traits_of
from kvtide._options import WHOLE_NUMBER_OPTIONS, Options
from kvtide._precheck import check_early

WORKER = "kvtide.vllm.Worker"


@dataclasses.dataclass(frozen=True)
class Settings:
    budget: str
    options: Options
    server: str | None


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
    return Settings(str(budget), options, os.environ.get("KVTIDE_SERVER") or None)


def check_config(config: Any, settings: Settings) -> None:
    """Refuses a VllmConfig with anything that would give wrong answers."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    connector = None if transfer is None else transfer.kv_connector
    splits = ("pipeline", "decode_context", "prefill_context")
    problems = {
        f"add --worker-cls {WORKER}": parallel.worker_cls != WORKER,
        "add --enforce-eager, as a step cannot be captured": not config.model_config.enforce_eager,
        "add --no-enable-prefix-caching": config.cache_config.enable_prefix_caching,
        "turn speculation off": config.speculative_config is not None,
        "use KVTIDE_KV_TYPES and not --kv-cache-dtype": config.cache_config.cache_dtype != "auto",
        "use no pipeline or context parallelism": any(
            getattr(parallel, f"{split}_parallel_size") > 1 for split in splits
        ),
        "turn micro-batches off": parallel.use_ubatching,
        "turn sleep mode off": config.model_config.enable_sleep_mode,
        "use no other KV connector, as the blocks hold no plain keys": connector
        not in (None, "kvtide"),
        "give KVTIDE_SERVER and the kvtide connector together": (connector == "kvtide")
        != (settings.server is not None),
        "serve a model that attends only causally": config.model_config.is_mm_prefix_lm,
    }
    if found := [remedy for remedy, holds in problems.items() if holds]:
        raise ValueError(f"kvtide cannot run with these settings: {'; '.join(found)}")
