"""`zip`: tuples with one item of each of several pipelines, up to the end of the shortest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from headrace.batch import ID, KEY, LINEAGE, MASK, NO_RECEIPT, RECEIPT
from headrace.formats.columns import Ints
from headrace.formats.errors import SampleError
from headrace.formats.storage.blocks import Blocks
from headrace.ops.combine import Combiner, Tap
from headrace.ops.router import IndexedCombination, Route
from headrace.plan.planner import Planner
from headrace.runtime.chunk import Chunk, rekey, rekeyed
from headrace.runtime.error_policy import amended
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context
from headrace.runtime.lineage import UNKNOWN, Rule, pop, push


@dataclass(frozen=True)
class Zip(IndexedCombination):
    name = "zip"
    alike, pairs_items = False, True

    def __post_init__(self) -> None:
        streams = [id(leaf.source) for recipe in self.recipes for leaf, _ in recipe.leaves() if leaf.one_shot]
        if len(set(streams)) < len(streams):
            raise ValueError(
                "two pipelines of this zip read the same iterator, so each would miss the other's items. "
                "Pass a function that makes the iterator."
            )

    def combined_length(self, lengths: Sequence[int | None]) -> int | None:
        return min((length for length in lengths if length is not None), default=None)

    def combined_blocks(self, blocks: Sequence[Blocks | None]) -> Blocks | None:
        """The largest, since a run of positions in one input is a run in the others too."""
        known = [each for each in blocks if each is not None and len(each.starts) > 1]
        largest = max(known, key=lambda each: each.starts[-1] / (len(each.starts) - 1), default=None)
        if largest is None or all(each.lanes == 1 for each in known):
            return largest
        # Each input's cache holds only as many lanes and blocks as its own shuffle would use.
        window, lanes = min(each.window for each in known), min(each.lanes for each in known)
        return replace(largest, window=window, lanes=lanes)

    def route(self, positions: Ints, lengths: Sequence[int | None]) -> Route:
        return Route(None, positions)

    async def gather(self, taps: Sequence[Tap], rows: Chunk) -> Chunk | None:
        return await _next_tuples(taps, len(rows))

    def combined_keys(self, rules: Sequence[Rule], ids: Ints, lineages: Ints, seeds: Sequence[int]) -> Ints:
        others = []
        for rule in reversed(rules[1:]):
            theirs, lineages = pop(lineages)
            differences, lineages = pop(lineages)
            others.append(rule(ids ^ differences, theirs, seeds))
        return reduce(rekeyed, reversed(others), rules[0](ids, lineages, seeds))

    def build_sequential(self, planner: Planner, parts: list[Planner]) -> None:
        for part in parts:
            # A bad sample stands for an unknown number of this input's items, so it cannot be skipped.
            if any(op.changes_count for _, operations in part.recipe.leaves() for op in operations):
                part.apply_error_policy()
        planner.add(ZipStage(self.name, self.attach(planner, parts), planner.tuner()))


class ZipStage(Combiner):
    """Its cursor is those of its inputs, side by side."""

    summary = "zip: takes one item of each pipeline above"

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, strict = context.shared.budget, replace(context.shared, tolerate=_refuse)
        async with self.running(self.inputs, replace(context, shared=strict)) as taps:
            while chunk := await _next_tuples(taps, budget.rows):
                await self.send(chunk, outbox, context)
                del chunk
                await budget.admit(self.meter.blocked)


def _refuse(error: SampleError, sample: Hashable) -> None:
    raise amended(
        error,
        "Going on without it could pair the wrong items, because its pipeline regroups the samples. "
        "Put batch, filter, flat_map and stage after the zip.",
    )


async def _next_tuples(taps: Sequence[Tap], most: int) -> Chunk | None:
    """A tuple has the id and the epoch of its first item. One with a bad item fails in that item's name."""
    for tap in taps:
        if not await tap.wait():
            return None
    count = min(most, *(tap.ready for tap in taps))
    first, *others = parts = [tap.take(count) for tap in taps]
    rows, members = first.rows.copy(), first.members and [each.copy() for each in first.members]
    for other in others:
        rekey(rows, other.rows[:, KEY])
        push(rows, rows[:, ID] ^ other.rows[:, ID])  # Equal ids then take no bits.
        push(rows, other.rows[:, LINEAGE])
        rows[:, MASK] &= other.rows[:, MASK]
        members = other.members and members
        for ours, theirs in zip(members or (), other.members or (), strict=False):
            if ours.shape == theirs.shape:
                ours[..., MASK] &= theirs[..., MASK]
    if any((part.rows[:, RECEIPT] != NO_RECEIPT).any() for part in parts):
        rows = taps[0].ledger.joined(rows, np.stack([part.rows for part in parts], axis=1))
    cursors, item_bytes = np.hstack([part.cursors for part in parts]), sum(part.item_bytes for part in parts)
    chunk = Chunk(rows, cursors, members=members, item_bytes=item_bytes)
    if not any(part.failed or part.members for part in parts):
        return chunk.holding(tuple(part.data for part in parts), failed=False)
    items: list[object] = list(zip(*(part.items() for part in parts), strict=True))
    for part in filter(lambda part: part.failed, reversed(parts)):
        for row in (row for row, item in enumerate(part.data) if type(item) is Failure):
            items[row], rows[row, :RECEIPT] = part.data[row], part.rows[row, :RECEIPT]
            rows[row, LINEAGE] = UNKNOWN
    return chunk.holding(items)
