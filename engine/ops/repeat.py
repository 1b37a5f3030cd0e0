"""`repeat`: everything before it, once for each epoch."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import Ints
from headrace.formats.errors import Error
from headrace.formats.storage.blocks import Blocks
from headrace.ops.shard import Shard
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds, Start
from headrace.runtime.cursor import Cursor, decode, needs_notes
from headrace.runtime.epochs import run_epochs
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.ledger import receipts_of
from headrace.runtime.order import Derived, Order

_ENDLESS = 1_000_000
_ADVICE = (
    "A rank's share of a small source may be empty, or too little for a filter, a stage or a batch. "
    "Put repeat() before shard() and those steps."
)


@dataclass(frozen=True)
class Repeat(OrderOp):
    count: int | None
    renumbered: tuple[int, int | None] | None = None
    """An epoch that was started with another count, and that count. A resume sets it."""
    if_empty: str = ""
    """The planner's error for an empty epoch. Without one, that epoch ends an endless repeat."""

    name = "repeat"
    counts_items = False
    numbers_epochs = commutes_with_maps = commutes_with_cache = True

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        if self.count == 0 or before == 0:
            return 0
        return None if self.count is None or before is None else before * self.count

    def prepare(self, planner: Planner, before: Sequence[Op]) -> None:
        recipe = replace(planner.recipe, operations=tuple(before))
        if self.count is None and (error := _if_empty(recipe, planner)):
            planner.later[len(before)] = replace(self, if_empty=error)

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        length = None if self.if_empty else self.length(order.length)
        return Repeated(length, order.seed, order, self)

    def build(self, planner: Planner) -> None:
        planner.flush_through_filters()
        planner.add(RepeatStage(planner.take_stages(), self))

    def count_in(self, outer: int) -> int | None:
        """The count by which it numbers its passes in that epoch."""
        return self.renumbered[1] if self.renumbered and self.renumbered[0] == outer else self.count

    def first_epochs(self, outer: Any) -> Any:
        """Of its first pass within each epoch `outer` of a later repeat. An endless repeat gets a million."""
        first = outer * (self.count or _ENDLESS)
        if self.renumbered is None:
            return first
        epoch, count = self.renumbered
        return first + (outer == epoch) * (epoch * (count or _ENDLESS) - first)

    def saved_count(self) -> Any:
        return self.count if self.renumbered is None else [self.count, *self.renumbered]

    def state_token(self, later: Sequence[Op]) -> str:
        return f"repeat({self.count if any(op.numbers_epochs for op in later) else ''})"

    def cache_key(self) -> Any:
        return Repeat(self.count)

    def describe(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"


def _if_empty(before: Recipe, planner: Planner) -> str | None:
    """The error for an empty epoch, if a mix or other ranks rely on an endless repeat after `before`."""
    with suppress(TypeError):
        if before.count(exact=False) == 0:  # As after `take(0)`. The planner takes it for finite.
            return None
    starts = (op.name for op in planner.outer if isinstance(op, Start))
    for name, number in zip(starts, reversed(planner.path), strict=True):
        if name == "mix":
            return starved_mix(number, before.then(Repeat(None)))
    uneven = any(
        isinstance(op, Shard)
        and op.resolved()[1] > 1
        and (op.last == "keep" or any(each.varies_count for each in later))
        for op, _, later in before.walk()
    )
    if uneven:
        return (
            f"a whole epoch gave this rank no item, so it cannot repeat for ever as the others do. {_ADVICE}"
        )
    if any(part.start.name == "mix" for part, _ in before.parts()):
        return f"this mix should go on for ever, but a whole epoch gave no item. {_ADVICE}"
    return None


def starved_mix(number: int, recipe: Recipe) -> str:
    return (
        f"this mix should go on for ever, but a whole epoch of its pipeline {number} gave no item. "
        f"{_ADVICE} The pipeline is {recipe}"
    )


def replayed(recipe: Recipe, before: Sequence[Op]) -> str:
    """What a stage with no state must make again on a resume, if it follows these."""
    inner = (op for part in recipe.inputs for _, operations in part.leaves() for op in operations)
    return "whole run" if any(isinstance(op, Repeat) for op in (*inner, *before)) else "epoch"


def has_place(recipe: Recipe) -> bool:
    """Whether any of its sources can be read again, and so needs a cursor to go on in its place."""
    return not all(leaf.one_shot for leaf, _ in recipe.leaves())


class Restarting(Stage):
    """A stage whose cursor is only the count of its outputs, since it may hold items back.

    On a resume the stages before it start from the cursor `"from"` in its note, or else from the beginning.
    """

    counts = True

    def __init__(self, name: str, width: int, has_place: bool, *, metered: bool) -> None:
        """`width` is that of the cursors that it gets."""
        super().__init__(name if metered else None)
        self.name, self._width, self.has_place = name, width, has_place

    def cursor_before(self, context: Context) -> Cursor:
        if (note := context.note) is None:
            if context.resumed and self.has_place and not context.shared.replays:
                context.shared.progress.require(f"the places of the pipelines before {self.name}")
            return ()
        if not isinstance(note, dict) or not isinstance(note.get("from"), dict):
            raise ValueError(f"the state is damaged: the note of {self.name} is {note!r:.200}")
        cursor = decode(note["from"], needed=needs_notes(context.cursor))
        if len(cursor) not in (0, self._width):
            raise ValueError(f"the state does not fit the steps before {self.name}")
        return cursor


@dataclass(frozen=True)
class Repeated(Derived):
    op: Repeat

    def _split(self, epochs: Ints, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The number of the pass, its epoch, and the position in it."""
        if self.inner.length is None:
            return np.zeros_like(positions), self.op.first_epochs(epochs), positions
        if self.inner.length == 0 and len(positions):
            raise Error(self.op.if_empty)
        passes, positions = np.divmod(positions, self.inner.length)
        return passes, self.op.first_epochs(epochs) + passes, positions

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(*self._split(epochs, positions)[1:])

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        passes, epochs, positions = self._split(epochs, positions)
        return [*self.inner.cursors(epochs, positions), passes]

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple[Order, int]:
        inner, position = self.inner.resume(self.op.first_epochs(epoch) + cursor[-1], cursor[:-1])
        return replace(self, inner=inner), cursor[-1] * (self.inner.length or 0) + position

    @property
    def cursor_width(self) -> int:
        return self.inner.cursor_width + 1


class RepeatStage(Stage):
    summary = "repeat: runs all the above again for each epoch, with no pause between"
    counts = True

    def __init__(self, stages: Sequence[Stage], op: Repeat) -> None:
        super().__init__()
        self.stages, self._op = stages, op

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        count, zero = self._op.count, self._op.first_epochs(context.epoch)
        first = zero + context.count
        epochs = itertools.count(first) if count is None else range(first, zero + count)
        inner = replace(context, cursor=context.cursor[:-1])
        async with run_epochs(self.stages, epochs, self.meter, inner) as next_epoch:
            while epoch := await next_epoch():
                empty = not (context.resumed and epoch.number == first)
                async for chunk in epoch.output:
                    empty = False
                    if (ledger := context.shared.ledger).windows:
                        epoch.passed_on = ledger.still_open(epoch.passed_on) + receipts_of(chunk.rows)
                    await outbox.send(chunk.counted(epoch.number - zero))
                    del chunk
                if empty and count is None:  # Repeating an empty epoch would spin for ever.
                    if self._op.if_empty:
                        raise Error(self._op.if_empty)
                    break
