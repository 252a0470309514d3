"""Writes docs/families.md, and reads its rows back."""

import re
import textwrap
from collections import defaultdict

import transformers

from manual import ROOT

PAGE = ROOT / "docs" / "families.md"
SERVED = "equals the stock cache"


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
    """`outcomes` has SERVED, or the reason for the refusal, by architecture."""
    served = [name for name, outcome in outcomes.items() if outcome == SERVED]
    refused = {name: outcome for name, outcome in outcomes.items() if outcome != SERVED}
    parts = [
        "# Model families",
        _paragraph(
            f"Of the {len(outcomes) + len(untested)} causal architectures in transformers "
            f"{transformers.__version__}, `TideCache` serves {len(served)} and refuses "
            f"{len(refused)}; {len(untested)} are untested. Look for the `model_type` of your "
            "model's `config.json`. `make test-families` writes this page."
        ),
        "## Served",
        _paragraph(
            "With an ample budget, a tiny random model of each gives the stock cache's logits, to "
            "a thousandth of their standard deviation: for a prompt in chunks, for single tokens "
            "and in padded generation. That shows that attention is right, and says nothing of "
            "quality under a tight budget."
        ),
        _paragraph(_names(served)),
        "## Refused",
        "`TideCache` raises a `ValueError` with the reason.",
        _table("Reason", refused),
        "## Untested",
        _table("Why it does not run with the stock cache either", untested),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")


def read():
    """What `write` was given as `outcomes`."""
    sections = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", PAGE.read_text(), re.M | re.S))
    rows = [(SERVED, sections["Served"]), *re.findall(r"\| (.*) \| (.*) \|", sections["Refused"])]
    return {name: outcome for outcome, names in rows for name in re.findall("`(.*?)`", names)}
