"""How many items a recipe yields."""

from collections.abc import Sized
from contextlib import suppress
from dataclasses import replace

from headrace.plan import recipe as r
from headrace.plan.order import Order, sampled, share
from headrace.transforms.random import derive, salt_of


def length_of(recipe: r.Recipe) -> int:
    if not recipe.indexed:
        raise TypeError("a pipeline over a stream or a mix has no length")
    length: int | None = len(recipe.source)
    for operation in recipe.operations:
        if (
            isinstance(operation, r.Filter | r.FlatMap | r.Stage)
            or getattr(operation, "max_wait", None) is not None
        ):
            raise TypeError("a pipeline has no length after filter, flat_map, stage or max_wait")
        if isinstance(operation, r.Sample):
            seed = derive(recipe.seed, salt_of("Sample"))
            length = sampled(Order(length, seed), operation.indices, seed).length
        else:
            length = length_after(operation, length)
    if length is None:
        raise TypeError("a pipeline that repeats for ever has no length")
    return length


def has_length(recipe: r.Recipe) -> bool:
    """Without asking the source for its own, or calling a function of the user's."""
    operations = tuple(r.Take(1) if isinstance(op, r.Sample) else op for op in recipe.operations)
    with suppress(TypeError):
        length_of(replace(recipe, source=range(1 << 40), operations=operations))
        return isinstance(recipe.source, Sized)
    return False


def length_after(operation: r.Operation, length: int | None) -> int | None:
    """None is endless."""
    match operation:
        case r.Take(count):
            return count if length is None else min(count, length)
        case r.Repeat(count) if count == 0 or length == 0:
            return 0
        case _ if length is None:
            return None
        case r.Repeat(count):
            return None if count is None else length * count
        case r.Skip(count):
            return max(length - count, 0)
        case r.Shard(last=last):
            return share(length, *operation.resolved(), last)
        case r.Batch(size, last):
            return length // size if last == "drop" else -(-length // size)
    return length
