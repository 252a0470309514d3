"""Tries every causal architecture of transformers, and then writes docs/families.md.

Given names, it tries only those and leaves the page alone.
"""

import argparse
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import transformers

import page
from planned import plan_of
from tiny import ARCHITECTURES, UNTESTED, tiny, tiny_config
from trial import refusal_of


def outcome_of(architecture):
    model = tiny(architecture)
    refusal = refusal_of(model)
    return page.Outcome(refusal or page.SERVED, plan_of(tiny_config(architecture), model, refusal))


def _try(architecture):
    """The outcome, and the traceback of a failure."""
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    try:
        return outcome_of(architecture), None
    except Exception as error:
        return ["FAILED", repr(error)], traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama or gemma4_text")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ARCHITECTURES]:
        parser.error(f"transformers has no causal architecture {unknown[0]!r}")
    names = arguments.names or [name for name in ARCHITECTURES if name not in UNTESTED]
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
        page.write(outcomes, UNTESTED)
        print(f"None of {len(names)} failed; wrote {page.PAGE}")


if __name__ == "__main__":
    main()
