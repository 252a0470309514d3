"""Checks a cache's options before there is a model."""

from kvtide import _core
from kvtide._options import Options, translate


def check_early(budget: str, options: Options) -> None:
    """Raises what is wrong with the options whatever the model, before a model is loaded."""
    cache, pool = translate([], budget, options)
    _core.check_without_model(cache, _core.Pool.create(pool))
