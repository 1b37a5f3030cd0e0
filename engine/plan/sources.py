"""The start of a plan over an indexed source: its order, and the steps that read it."""

from collections.abc import Callable

import numpy as np

from headrace.formats.source import Source
from headrace.plan import order as o
from headrace.plan import recipe as r
from headrace.plan.length import length_after
from headrace.stages.parser import Parse
from headrace.stages.reader import Gather, GetItem, Read
from headrace.transforms.random import Keys
from headrace.workers.job import Step


def fold(order: o.Order, operation: r.Operation, seed: Callable[[str], Keys]) -> o.Order:
    length = length_after(operation, order.length)
    match operation:
        case r.Shuffle():
            return o.Shuffled(length, seed("Shuffle"), order)
        case r.Sample(indices):
            return o.sampled(order, indices, seed("Sample"))
        case r.Shard(last=last):
            return o.Sharded(length, order.seed, order, *operation.resolved(), last)
        case r.Repeat(count):
            return o.Repeated(length, order.seed, order, count)
        case r.Take():
            return o.Sliced(length, order.seed, order, 0)
        case r.Skip(count):
            return o.Sliced(length, order.seed, order, count)
    return order


def source_steps(recipe: r.Recipe, workers: int) -> list[Step]:
    source, on, kind = recipe.source, recipe.on, type(recipe.source)
    if isinstance(source, Source) and kind.__getitem__ is Source.__getitem__:
        reads = kind.locate is not Source.locate or kind.read is not Source.read
        apart = source.long_reads and on is None
        read = Read(source, "loop", max(workers, 2)) if apart else Read(source, on)
        return [*([read] if reads else []), Parse(source, on, reads=reads)]
    if kind in (range, list, tuple, np.ndarray, np.memmap):
        return [Gather(source, on)]
    on = on or ("loop" if r.is_async(source.__getitem__) else "process")
    collates = any(isinstance(op, r.Batch) and op.collate for op in recipe.operations)
    return [GetItem(source, on, protect=collates or recipe.has(r.Function, r.Stage))]
