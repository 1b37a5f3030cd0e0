"""`repeat`: everything before it, once for each epoch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import Ints
from headrace.formats.errors import Error
from headrace.formats.storage.blocks import Blocks
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds
from headrace.runtime.agreement import default_group
from headrace.runtime.cursor import Cursor, decode, needs_notes
from headrace.runtime.epochs import run_epochs
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.ledger import receipts_of
from headrace.runtime.order import Derived, Order

_ENDLESS = 1_000_000


@dataclass(frozen=True)
class Repeat(OrderOp):
    count: int | None

    name = "repeat"
    counts_items = False
    numbers_epochs = commutes_with_maps = commutes_with_cache = True

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        if self.count == 0 or before == 0:
            return 0
        return None if self.count is None or before is None else before * self.count

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        return Repeated(self.length(order.length), order.seed, order, self.count)

    def build(self, planner: Planner) -> None:
        planner.flush_through_filters()
        before = tuple(planner.operations[: -len(planner.later) - 1])
        uneven = any(
            op.evens_ranks and any(each.varies_count for each in later)
            for op, _, later in replace(planner.recipe, operations=before).walk()
        )
        awaited = uneven and default_group() is not None
        planner.add(RepeatStage(planner.take_stages(), self.count, awaited=awaited))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"repeat({self.count if any(op.numbers_epochs for op in later) else ''})"


def replayed(recipe: Recipe, before: Sequence[Op]) -> str:
    """What a stage with no state must make again on a resume, if it follows these."""
    inner = (op for part in recipe.inputs for _, operations in part.leaves() for op in operations)
    return "whole run" if any(isinstance(op, Repeat) for op in (*inner, *before)) else "epoch"


def has_place(recipe: Recipe) -> bool:
    """Whether any of its sources can be read again, and so needs a cursor to go on in its place."""
    return not all(leaf.one_shot for leaf, _ in recipe.leaves())


def replayable_sources(recipe: Recipe) -> list[bool]:
    """Which sources can be read again, where only some can and each row's key still names its source.

    Otherwise the list is empty.
    """
    mixed = [part for part, _ in recipe.parts() if part.one_shot and has_place(part)]
    merged = any(
        not getattr(part.start, "alike", True) or any(op.merges_samples for op in part.operations)
        for part in mixed
    )
    # A custom stage gives its items new keys, which count as one source's.
    renumbered = any(
        part.inputs and any(op.name == "stage" for op in part.operations) for part, _ in recipe.parts()
    )
    return [not leaf.one_shot for leaf, _ in recipe.leaves()] if mixed and not (merged or renumbered) else []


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
                raise ValueError(
                    f"the state lacks the places of the pipelines before {self.name}, and the one-shot "
                    "stream among them cannot be replayed. Open the pipeline without this state."
                )
            return ()
        if not isinstance(note, dict) or not isinstance(note.get("from"), dict):
            raise ValueError(f"the state is damaged: the note of {self.name} is {note!r:.200}")
        cursor = decode(note["from"], needed=needs_notes(context.cursor))
        if len(cursor) not in (0, self._width):
            raise ValueError(f"the state does not fit the steps before {self.name}")
        return cursor


def _inner_epoch(outer: int, count: int | None) -> int:
    """The first epoch of a repeat within epoch `outer` of a later one. An endless repeat gets a million."""
    return outer * (count or _ENDLESS)


@dataclass(frozen=True)
class Repeated(Derived):
    count: int | None

    def _split(self, epochs: Ints, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The number of the pass, its epoch, and the position in it."""
        if self.inner.length is None:
            return np.zeros_like(positions), epochs * _inner_epoch(1, self.count), positions
        passes, positions = np.divmod(positions, self.inner.length)
        return passes, epochs * _inner_epoch(1, self.count) + passes, positions

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(*self._split(epochs, positions)[1:])

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        passes, epochs, positions = self._split(epochs, positions)
        return [*self.inner.cursors(epochs, positions), passes]

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple[Order, int]:
        inner, position = self.inner.resume(_inner_epoch(epoch, self.count) + cursor[-1], cursor[:-1])
        return replace(self, inner=inner), cursor[-1] * (self.inner.length or 0) + position

    @property
    def cursor_width(self) -> int:
        return self.inner.cursor_width + 1


class RepeatStage(Stage):
    summary = "repeat: runs all the above again for each epoch, with no pause between"
    counts = True

    def __init__(self, stages: Sequence[Stage], count: int | None, *, awaited: bool) -> None:
        """It is `awaited` if other ranks would go on after an epoch that is empty on this one."""
        super().__init__()
        self.stages, self._count, self._awaited = stages, count, awaited

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        zero = _inner_epoch(context.epoch, self._count)
        first = zero + context.count
        epochs = itertools.count(first) if self._count is None else range(first, zero + self._count)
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
                if empty and self._count is None:  # Repeating an empty epoch would spin for ever.
                    if self._awaited:
                        raise Error(
                            f"epoch {epoch.number} gave this rank no item, so it cannot repeat for ever as "
                            "the other ranks do. Put repeat() before shard() and the steps that drop items."
                        )
                    break
