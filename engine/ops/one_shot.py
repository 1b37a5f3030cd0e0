"""The recipes that cannot resume over a one-shot stream.

A state is the place of the last item that was delivered. A run also settles items past that place, where a
step drops or reorders them, and a one-shot stream does not give those again.
"""

from collections.abc import Sequence

from headrace.ops.cache import Cache
from headrace.ops.flat_map import FlatMap, hides_pieces
from headrace.ops.map import Filter
from headrace.ops.shuffle import Shuffle
from headrace.ops.slice import Take
from headrace.ops.stage import Stage
from headrace.ops.unordered import Unordered
from headrace.plan.recipe import Op, Recipe


def check_resume(recipe: Recipe) -> None:
    """Raise a ValueError if a resume past the start could lose or repeat items of a one-shot stream."""
    for op, before, later in recipe.walk():
        if not before.one_shot:
            continue
        if isinstance(op, Stage) and op.initial and (step := _first(later, Filter, Unordered)):
            cause = f"{step} follows {op.describe()}, whose state would lack some of the items that it took"
            remedy = "Put that step before the stage, or do its work in the stage"
        elif isinstance(op, Take) and (step := _first(later, Filter, Unordered, Shuffle)):
            cause = f"{step} follows {op.describe()}, which would lose its count and give too many items"
            remedy = "Put take after that step"
        elif (
            isinstance(op, FlatMap)
            and hides_pieces(before)
            and (step := _first(before.operations, Unordered) or _first(later, Unordered, Shuffle, Cache))
        ):
            cause = f"with {step}, a flat_map after a stage would repeat items that were delivered"
            remedy = "Put flat_map before the stage"
        else:
            continue
        raise ValueError(
            f"a one-shot stream cannot be replayed, and {cause}. {remedy}, or open the pipeline without "
            "this state."
        )


def _first(operations: Sequence[Op], *kinds: type[Op]) -> str | None:
    """The name of the first operation of these kinds. A shuffle counts only if it has a buffer."""
    found = (op for op in operations if isinstance(op, kinds))
    return next((op.name for op in found if not (isinstance(op, Shuffle) and op.buffer is None)), None)
