"""Tries every architecture of transformers that generates text, and writes docs/families.md.

Given names, it tries only those and leaves the page alone.
"""

import argparse
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import transformers

import page
from architectures import ARCHITECTURES
from planned import plan_of
from tiny import tiny, tiny_config
from trial import refusal_of
from untested import UNTESTED, check_untestable


def outcome_of(architecture):
    model = tiny(architecture)
    refusal = refusal_of(model)
    return page.Outcome(refusal or page.SERVED, plan_of(tiny_config(architecture), model, refusal))


def _try(architecture):
    """The outcome, and the traceback of a failure."""
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        if architecture in UNTESTED:
            check_untestable(architecture)
            return ["untested", UNTESTED[architecture].reason], None
        return outcome_of(architecture), None
    except (Exception, pytest.fail.Exception) as error:
        return ["FAILED", repr(error)], traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama or gemma4_text")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ARCHITECTURES]:
        parser.error(f"transformers has no generating architecture {unknown[0]!r}")
    names = arguments.names or list(ARCHITECTURES)
    outcomes, failed = {}, []
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for name, (outcome, failure) in zip(names, pool.map(_try, names), strict=True):
            said = failure if failure and arguments.names else "; ".join(outcome)
            print(f"{name}: {said}", flush=True)
            outcomes[name] = outcome
            failed += [name] if failure else []
    if failed:
        sys.exit(f"{len(failed)} of {len(names)} failed: {' '.join(failed)}")
    if not arguments.names:
        tested = {name: outcome for name, outcome in outcomes.items() if name not in UNTESTED}
        page.write(tested, {name: entry.reason for name, entry in UNTESTED.items()})
        print(f"None of {len(names)} failed; wrote {page.PAGE}")


if __name__ == "__main__":
    main()
