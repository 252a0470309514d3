"""Checks a cache's options before there is a model."""

import warnings

from kvtide._cache import Cache
from kvtide._options import Options
from kvtide._profile import read_profile

AMPLE = "1TiB"  # A budget costs nothing until it is used.


def check_early(budget: str, options: Options) -> None:
    """Raises what is wrong with the options whatever the model, before a model is loaded."""
    if (profile := options.get("profile")) is not None:
        # The rest of it can be checked only against the model.
        types = read_profile(profile).kv_types if options.get("policy") == "fixed" else None
        options = options | Options(profile=None, kv_types=options.get("kv_types") or types)
    shape = {"query_heads": 1, "kv_heads": 1, "head_dim": 64, "max_tokens": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Cache(1024, budget=AMPLE, **shape, **options)
        try:
            Cache(1024, budget=budget, **shape, **options)
        except ValueError as error:
            if "need a minimum" not in str(error):
                raise
