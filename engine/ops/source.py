"""A pipeline's source, as its first operation: one that is indexed, or a stream."""

import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.arrays import Arrays
from headrace.formats.columns import IMMUTABLE
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Source, blocks_of, overrides, promises
from headrace.formats.storage.blocks import Blocks
from headrace.ops.batch import Batch
from headrace.ops.cache import Cache
from headrace.ops.cache.digest import Dates
from headrace.ops.shard import with_lanes, world_sizes
from headrace.plan.planner import Planner
from headrace.plan.recipe import ANY_LENGTH, Op, Recipe, Start
from headrace.plan.text import call_text, is_async, value_text
from headrace.runtime.order import Order
from headrace.runtime.step import Step
from headrace.stages.lister import Frontier, StreamLister, is_one_shot
from headrace.stages.parser import Parse
from headrace.stages.reader import Gather, GetItem, Read, ReadTable, is_plain_table, reads_urls


def start_of(source: Any, on: str | None) -> Start:
    """The operation that reads what was given to `Pipeline`."""
    kind = type(source)
    # A torch IterableDataset inherits a `__getitem__` that only raises.
    streams = any(base.__name__ == "IterableDataset" for base in kind.__mro__)
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not streams:
        return Indexed(source, on)
    if not (hasattr(source, "__iter__") or hasattr(source, "__aiter__") or callable(source)):
        raise ValueError(f"a source must be indexed, iterable or a function, not {kind.__name__}")
    return Stream(source, on)


@dataclass(frozen=True)
class _Read(Start):
    source: Any
    on: str | None

    name = "Pipeline"

    def cache_key(self) -> Any:
        return self.source, Dates(self.source)

    def describe_start(self, seed: int) -> str:
        return call_text("Pipeline", _source_text(self.source), seed=seed, on=self.on)


class Stream(_Read):
    @property
    def one_shot(self) -> bool:
        return is_one_shot(self.source)

    def build(self, planner: Planner) -> None:
        planner.items_on = self.on
        planner.borrowed = self.one_shot  # The run keeps each item as it was taken, until it is delivered.
        planner.add(
            lister := StreamLister(self.source, planner.seeds("source"), planner.tuner(), planner.path)
        )
        lister.demand = planner.demand()

    def claimed_length(self, seed: int | None) -> int | None:
        if not isinstance(self.source, Sized):
            return super().claimed_length(seed)
        return ANY_LENGTH if seed is None else len(self.source)

    def data_token(self) -> str:
        return "stream"

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str:
        if self.one_shot:
            return "restores the counters only, since the stream can be read only once"
        return "replays the epoch so far, because the source is a stream"


class Indexed(_Read):
    indexed = True

    def length(self, before: int | None, seed: int | None = None) -> int:
        return ANY_LENGTH if seed is None else len(self.source)

    def build(self, planner: Planner) -> None:
        """The operations up to the first that cannot fold become the order that the lister computes."""
        source, waits, folded, seed = self.source, Waits(), planner.take_order_ops(), planner.seeds("source")

        def order_of(length: int | None, blocks: Blocks | None = None) -> Order:
            return planner.fold(folded, Order(length, seed), blocks)

        folded = with_lanes(folded, source._has_lanes, planner) if isinstance(source, Source) else folded
        in_order, blocks, frontier = not any(op.reorders for op in folded), None, None
        if not isinstance(source, Source):
            order, reader = order_of(len(source)), source
        elif in_order and source.lazy_length:
            order, reader = order_of(None), source._for_reading(in_order=True)
            # A shard that drops or pads its last round must know whether a round is the last.
            margin = math.prod(world_sizes(folded))
            frontier = Frontier(
                lambda id: waits.call(reader.reach, id + margin) == id + margin,
                lambda: order_of(waits.call(len, reader)),
            )
        else:
            length, blocks = len(source), blocks_of(source)
            order = order_of(length, blocks)
            reader = source if blocks is None else source._for_reading(in_order=in_order)
            if blocks is not None and blocks.lanes > 1:
                reader._block_cache.lanes = order.lanes
        shares = blocks is not None or frontier is not None
        steps = _steps(planner, reader, waits, by_blocks=blocks is not None, shares_state=shares)
        if blocks is not None and not in_order and len(blocks.starts) - 1 > 2 * blocks.window:
            mixed = blocks.window * blocks.lanes
            rows = len(source) * mixed / (len(blocks.starts) - 1) / math.prod(world_sizes(folded))
            steps[0] = steps[0].replace(window_rows=rows)
        if shares:
            planner.plan.free.append(reader._end_reading)
            planner.plan.closers.append(reader._end_reading)
        planner.plan.closers.append(waits.cancel)
        planner.add_lister(order, frontier)
        planner.steps, planner.items_on = steps, self.on or "process"
        planner.may_have_tensors = not _gives_no_tensors(source)

    def data_token(self) -> str:
        source = self.source
        if isinstance(source, Source) and source.lazy_length:  # Its length may not be known yet.
            return f"records ({source.fingerprint()})"
        length = len(source)
        mark = source.fingerprint() if isinstance(source, Source) else ""
        return f"{length} samples" + (f" ({mark})" if mark else "")

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str:
        return "seeks to its place, and reads no earlier sample"


def _gives_no_tensors(source: Any) -> bool:
    """Only a list's first item is checked, since items that are batched together are alike."""
    if type(source) in (range, list, tuple):
        return all(type(item) in IMMUTABLE for item in source[:1])
    return promises(source, "fresh_columns") and not isinstance(source, Arrays)  # It may hold any objects.


def _steps(planner: Planner, source: Any, waits: Waits, *, by_blocks: bool, shares_state: bool) -> list[Step]:
    recipe, on, kind = planner.recipe, planner.recipe.start.on, type(source)
    if isinstance(source, Source) and not overrides(source, "__getitem__"):
        reads = kind.locate is not Source.locate or kind.read is not Source.read
        first, *rest = [*([Read(source, waits, on)] if reads else []), Parse(source, waits, on, reads=reads)]
        remote = on is None and reads_urls(source) and (reads or planner.workers > 0)
        return [first.replace(by_blocks=by_blocks, shares_state=shares_state, remote=remote), *rest]
    if kind in (range, list, tuple, np.ndarray, np.memmap):
        return [Gather(source, on)]
    seen_apart = any(op.calls_function for op in planner.operations + planner.outer)
    if is_plain_table(source):
        only_stacked = recipe.has(Batch) and not seen_apart and not recipe.has(Cache)
        return [ReadTable(source, on, only_stacked=only_stacked)]
    on = on or ("loop" if is_async(source.__getitem__) else "process")
    return [GetItem(source, on, protect=seen_apart)]


def _source_text(source: Any) -> str:
    if isinstance(source, range) or (
        isinstance(source, Source) and type(source).__repr__ is not object.__repr__
    ):
        return repr(source)
    if isinstance(source, list | tuple):
        return f"<{type(source).__name__} of {len(source):,}>"
    return (
        value_text(source)
        if isinstance(source, np.ndarray) or callable(source)
        else f"<{type(source).__name__}>"
    )
