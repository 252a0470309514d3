"""Writes docs/families.md, and reads its rows back."""

import re
import textwrap
from collections import defaultdict
from typing import NamedTuple

import transformers

from architectures import CAUSAL
from manual import ROOT
from planned import ALWAYS, NEVER, WITH_TRANSFORMERS

PAGE = ROOT / "docs" / "families.md"
SERVED = "equals the stock cache"

_PLANS = {WITH_TRANSFORMERS: "Needs torch and transformers", NEVER: "Refused"}


class Outcome(NamedTuple):
    cache: str  # SERVED, or the reason for the refusal.
    plan: str


def _names(architectures):
    return ", ".join(f"`{name}`" for name in architectures)


def _paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _table(heading, reasons):
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    ordered = sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
    rows = [f"| {reason} | {_names(names)} |" for reason, names in ordered]
    return "\n".join([f"| {heading} | Architectures |", "|---|---|", *rows])


def write(outcomes, untested):
    served = [name for name, (cache, _) in outcomes.items() if cache == SERVED]
    refused = {name: cache for name, (cache, _) in outcomes.items() if cache != SERVED}
    plans = [plan for _, plan in outcomes.values()]
    unplanned = {name: _PLANS[plan] for name, (_, plan) in outcomes.items() if plan != ALWAYS}
    parts = [
        "# Model families",
        _paragraph(
            f"Of the {len(outcomes) + len(untested)} architectures that generate text in "
            f"transformers {transformers.__version__}, `TideCache` serves {len(served)} and "
            f"refuses {len(refused)}; {len(untested)} are untested. They are those of the auto "
            "classes for causal, image-text-to-text, multimodal, sequence-to-sequence and speech "
            f"models. Of the {len(CAUSAL)} causal ones alone, it serves "
            f"{len(set(served) & set(CAUSAL))}. `make test-families` writes this page."
        ),
        _paragraph(
            "Look for the `model_type` of your model's `config.json`. Where a type has a second "
            "class, such as a multimodal model beside its text model, that class is listed by name."
        ),
        "## Served",
        _paragraph(
            "With an ample budget, a tiny random model of each gives the stock cache's logits, to "
            "a thousandth of their standard deviation: for a prompt in chunks, for single tokens "
            "and in padded generation. That shows that attention is right, and says nothing of "
            "quality under a tight budget. Multimodal models are given only text."
        ),
        _paragraph(_names(served)),
        "## Refused",
        "`TideCache` raises a `ValueError` with the reason.",
        _table("Reason", refused),
        "## Untested",
        "`TideCache` refuses these too.",
        _table("Why it does not run on text with the stock cache either", untested),
        "## Planned",
        _paragraph(
            f"`kvtide plan` accepts {len(plans) - plans.count(NEVER)} of the tiny models' configs, "
            f"and {plans.count(ALWAYS)} of those with no transformers installed. Its KV bytes then "
            "equal those of the stock cache's tensors after a real pass, but for one row in each "
            "full window or chunk: a step attends over that row, and the stock cache then drops "
            "it. These are the others."
        ),
        _table("Plan", unplanned),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")


def _by_name(rows):
    return {name: said for said, names in rows for name in re.findall("`(.*?)`", names)}


def read():
    """What `write` was given as `outcomes`."""
    text, row = PAGE.read_text(), re.compile(r"\| (.*) \| (.*) \|")
    sections = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", text, re.M | re.S))
    caches = _by_name([(SERVED, sections["Served"]), *row.findall(sections["Refused"])])
    plans, meaning = _by_name(row.findall(sections["Planned"])), {v: k for k, v in _PLANS.items()}
    return {
        name: Outcome(cache, meaning.get(plans.get(name), ALWAYS)) for name, cache in caches.items()
    }
