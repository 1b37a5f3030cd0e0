"""The warning for a pipeline that gives every rank the same data."""

import warnings
import weakref

from headrace.ops.shard import Shard
from headrace.plan.recipe import Recipe
from headrace.plan.text import name_of
from headrace.workers.launchers import world

_warned: weakref.WeakValueDictionary[int, Recipe] = weakref.WeakValueDictionary()


def warn_if_unsharded(recipe: Recipe) -> None:
    """Once for each pipeline, however often it is opened."""
    try:
        ranks = world().size
    except ValueError:  # The environment names no number of ranks, which matters only to `shard`.
        return
    if ranks > 1 and not _is_sharded(recipe) and id(recipe) not in _warned:
        _warned[id(recipe)] = recipe
        which = f"the pipeline over {name_of(recipe.source)}"
        which = f"a pipeline of this {recipe.start.name}" if recipe.inputs else which
        warnings.warn(
            f"{ranks} ranks are running, but {which} has no .shard(), so every rank gets the same data. "
            "Add .shard(), or .shard(0, 1) if each rank should read all that its source gives.",
            stacklevel=2,
        )


def _is_sharded(recipe: Recipe) -> bool:
    return all(any(isinstance(op, Shard) for op in operations) for _, operations in recipe.leaves())
