"""The warning for a pipeline that gives every rank the same data."""

import warnings
import weakref

from headrace.plan import recipe as r

_warned: weakref.WeakValueDictionary[int, r.Recipe] = weakref.WeakValueDictionary()


def warn_if_unsharded(recipe: r.Recipe) -> None:
    """Once for each pipeline, however often it is opened."""
    try:
        _, ranks = r.Shard(0, None, "keep").resolved()
    except ValueError:  # The environment names no number of ranks, which matters only to `shard`.
        return
    if ranks > 1 and not _is_sharded(recipe) and id(recipe) not in _warned:
        _warned[id(recipe)] = recipe
        mixed = isinstance(recipe.source, r.Mixture)
        which = "a pipeline of this mix" if mixed else f"the pipeline over {r.name_of(recipe.source)}"
        warnings.warn(
            f"{ranks} ranks are running, but {which} has no .shard(), so every rank gets the same data. "
            "Add .shard(), or .shard(0, 1) if each rank should read all that its source gives.",
            stacklevel=2,
        )


def _is_sharded(recipe: r.Recipe) -> bool:
    source = recipe.source
    return recipe.has(r.Shard) or (isinstance(source, r.Mixture) and all(map(_is_sharded, source.recipes)))
