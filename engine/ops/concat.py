"""`concat`: the items of several pipelines, one pipeline after another."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.ops.combine import Combiner
from headrace.ops.router import IndexedCombination, Route
from headrace.plan.planner import Planner
from headrace.runtime.graph import Chunks, Context


@dataclass(frozen=True)
class Concat(IndexedCombination):
    name = "concat"

    def __post_init__(self) -> None:
        for number, recipe in enumerate(self.recipes[:-1]):
            with suppress(TypeError):  # Its length is unknown.
                if recipe.count(exact=False) is None:
                    raise ValueError(
                        f"pipeline {number} repeats for ever, so concat would never reach the next"
                    )

    def combined_length(self, lengths: Sequence[int | None]) -> int | None:
        return None if None in lengths else sum(length or 0 for length in lengths)

    def combined_blocks(self, blocks: Sequence[Blocks | None]) -> Blocks | None:
        """None unless every input has blocks, since a shuffle by blocks would mix the others poorly."""
        known = [each for each in blocks if each is not None]
        if not known or len(known) < len(blocks):
            return None
        sizes = np.concatenate([[0], *(np.diff(each.starts) for each in known)])
        groups = np.concatenate([[0], *(np.diff(each.group_starts) for each in known)]).cumsum()
        window, lanes = min(each.window for each in known), min(each.lanes for each in known)
        return Blocks(sizes.cumsum(), window, lanes, groups)

    def route(self, positions: Ints, lengths: Sequence[int | None]) -> Route:
        starts = np.cumsum([0, *(length or 0 for length in lengths)])
        owners = starts.searchsorted(positions, "right") - 1
        return Route(owners, positions - starts[owners])

    def build_sequential(self, planner: Planner, parts: list[Planner]) -> None:
        inputs = self.attach(planner, parts)
        planner.plan.cursor_width = max(input.cursor_width for input in inputs)
        planner.add(ConcatStage(self.name, inputs, planner.tuner()))


class ConcatStage(Combiner):
    """Its cursor is the current input's, padded with zeros to the longest, and then that input's number."""

    summary = "concat: runs the pipelines above, one after another"
    counts = True

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        width = max(input.cursor_width for input in self.inputs)
        for number in range(context.count, len(self.inputs)):
            async with self.running([self.inputs[number]], context) as (tap,):
                while await tap.wait():
                    chunk = tap.take(tap.ready)
                    cursors = np.pad(chunk.cursors, [(0, 0), (0, width - len(tap.cursor))])
                    await self.send(chunk.at(chunk.rows, cursors).counted(number), outbox, context)
                    del chunk
                    await context.shared.budget.admit(self.meter.blocked)
            for free in self.inputs[number].free:
                free()
            context = replace(context, cursor=(), continued=False)
