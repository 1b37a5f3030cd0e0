"""The start of a plan over an indexed source: its order, and the steps that read it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Source
from headrace.formats.storage.blocks import Blocks
from headrace.formats.storage.stored import Stored
from headrace.plan import order as o
from headrace.plan import recipe as r
from headrace.plan.block_order import shuffled
from headrace.plan.length import length_after
from headrace.stages.hugging_face import ReadTable, is_plain_table
from headrace.stages.lister import Frontier
from headrace.stages.parser import Parse
from headrace.stages.reader import Gather, GetItem, Read
from headrace.stages.source_step import SourceStep
from headrace.stages.url_reader import ReadUrls, reads_urls
from headrace.transforms.random import Keys
from headrace.workers.job import Step

Seeder = Callable[[str], Keys]

_SPARE_CHUNKS = 6  # That wait for a store, beyond one for each worker. A chunk waits for its slowest request.


class Start(NamedTuple):
    order: o.Order
    frontier: Frontier | None
    steps: list[Step]
    close: Callable[[], None] = lambda: None


def start_of(recipe: r.Recipe, folded: Sequence[r.Operation], seed: Seeder, workers: int) -> Start:
    source, source_seed, waits = recipe.source, seed("source"), Waits()

    def order_of(length: int | None, blocks: Blocks | None = None) -> o.Order:
        order = o.Order(length, source_seed)
        for operation in folded:
            order = _fold(order, operation, seed, blocks)
        return order

    if not isinstance(source, Stored):
        return Start(order_of(len(source)), None, _steps(recipe, source, waits, workers), waits.cancel)
    in_order = not any(isinstance(op, r.Shuffle | r.Sample) for op in folded)
    if in_order and source.scans:
        reader, shares, blocks = source.for_reading(in_order=True), True, None
        # A shard that drops or pads its last round must know whether a round is the last.
        margin = math.prod(op.resolved()[1] for op in folded if isinstance(op, r.Shard))
        order, frontier = (
            order_of(None),
            Frontier(
                lambda id: waits.call(reader.reach, id + margin) == id + margin,
                lambda: order_of(waits.call(len, reader)),
            ),
        )
    else:
        order, frontier = order_of(len(source), blocks := source.blocks()), None
        reader, shares = source.for_reading(in_order=in_order), blocks is not None
    steps = _steps(recipe, reader, waits, workers, shares=shares)
    if isinstance(steps[0], SourceStep):
        steps[0].by_blocks = blocks is not None
    return Start(order, frontier, steps, partial(_close, reader, waits))


def _close(reader: Stored, waits: Waits) -> None:
    waits.cancel()
    reader.close()


def _fold(order: o.Order, operation: r.Operation, seed: Seeder, blocks: Blocks | None) -> o.Order:
    length = length_after(operation, order.length)
    match operation:
        case r.Shuffle():
            return shuffled(order, blocks, seed("Shuffle"))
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


def _steps(recipe: r.Recipe, source: Any, waits: Waits, workers: int, *, shares: bool = False) -> list[Step]:
    """A source that `shares` inflated blocks or a growing index is read in this process, for all workers."""
    on, kind = recipe.on, type(source)
    if isinstance(source, Source) and kind.__getitem__ in (Source.__getitem__, Stored.__getitem__):
        first_on = on or ("thread" if shares and workers else None)
        remote, width = on is None and reads_urls(source), max(workers, 2) + _SPARE_CHUNKS
        if kind.locate is Source.locate and kind.read is Source.read:
            parse = Parse(source, waits, first_on, reads=False)
            if remote and workers:  # It reads as it parses.
                parse.on, parse.concurrency, parse.remote = "thread", width, True
            return [parse]
        if remote:
            read: Read = ReadUrls(source, waits, "loop", width)
        elif source.long_reads and on is None:
            read = Read(source, waits, "loop", max(workers, 2))
        else:
            read = Read(source, waits, first_on)
        return [read, Parse(source, waits, on, reads=True)]
    if kind in (range, list, tuple, np.ndarray, np.memmap):
        return [Gather(source, on)]
    collates = any(isinstance(op, r.Batch) and op.collate for op in recipe.operations)
    seen_apart = collates or recipe.has(r.Function, r.Stage)
    if is_plain_table(source):
        only_stacked = recipe.has(r.Batch) and not seen_apart and not recipe.has(r.Cache)
        return [ReadTable(source, on, only_stacked=only_stacked)]
    on = on or ("loop" if r.is_async(source.__getitem__) else "process")
    return [GetItem(source, on, protect=seen_apart)]
