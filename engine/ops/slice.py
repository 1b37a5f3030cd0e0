"""`take` and `skip`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.ops.repeat import has_place
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds
from headrace.plan.state import description
from headrace.runtime.backlog import Custody, backlog_of
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.order import Derived, Order


@dataclass(frozen=True)
class Take(OrderOp):
    count: int

    name = "take"
    drops_samples = commutes_with_maps = True

    def length(self, before: int | None, seed: int | None = None) -> int:
        return self.count if before is None else min(self.count, before)

    def most_used(self, outputs: float) -> float:
        return min(outputs, self.count)

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        return Sliced(self.length(order.length), order.seed, order, 0)

    def build(self, planner: Planner) -> None:
        planner.flush_through_filters()
        planner.add(TakeStage(self.count, one_shot=not has_place(planner.built())))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"take({self.count})"

    def saved_count(self) -> Any:
        return self.count


@dataclass(frozen=True)
class Skip(OrderOp):
    count: int

    name = "skip"
    drops_samples = commutes_with_maps = True

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        return None if before is None else max(before - self.count, 0)

    def most_used(self, outputs: float) -> float:
        return outputs + self.count

    def fold(self, order: Order, seeds: Seeds, blocks: Blocks | None) -> Order:
        return Sliced(self.length(order.length), order.seed, order, self.count)

    def build(self, planner: Planner) -> None:
        planner.flush_through_filters()
        planner.add(SkipStage(self.count, planner.built()))

    def state_token(self, later: Sequence[Op]) -> str:
        return f"skip({self.count})"


@dataclass(frozen=True)
class Sliced(Derived):
    start: int

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return self.inner.rows(epochs, positions + self.start)


class TakeStage(Stage):
    summary = "take: counts items"
    counts = True

    def __init__(self, count: int, *, one_shot: bool) -> None:
        super().__init__()
        self._count, self._one_shot = count, one_shot

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        if self._one_shot and context.continued and not context.cursor:
            raise ValueError(
                f"a one-shot stream cannot be replayed, and the state lacks the count of take({self._count}) "
                "because a cache follows it. Put take after that step, or open the pipeline without this "
                "state."
            )
        taken = context.count
        while taken < self._count and (chunk := await anext(inbox, None)) is not None:
            chunk = chunk[: self._count - taken]
            await outbox.send(chunk.counted(taken + 1 + np.arange(len(chunk))))
            taken += len(chunk)


class SkipStage(Stage):
    summary = "skip: makes items, and drops them"

    def __init__(self, count: int, before: Recipe) -> None:
        super().__init__()
        self._count, self._before = count, before

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        left = 0 if context.resumed else self._count
        tally: dict[str, int] = {}
        name = ""
        if custody := self._custody(context):
            tally, name = custody.skipped, repr(description(self._before.then(Skip(self._count))))
            if left and context.shared.ledger.resumed:
                left -= self._dropped_earlier(custody, name, context)
        tally[name] = self._count - left
        async for chunk in inbox:
            tally[name] += min(left, len(chunk))
            context.shared.ledger.drop(chunk.rows[:left])
            if left < len(chunk):
                await outbox.send(chunk[left:])
            left = max(left - len(chunk), 0)

    def _custody(self, context: Context) -> Custody | None:
        """That of its first stream, if all its items come from one-shot streams."""
        if has_place(self._before):
            return None
        backlog = backlog_of(next(self._before.leaves())[0].source)
        windows = context.shared.ledger.windows.values()
        return next((each for each in windows if isinstance(each, Custody) and each.backlog is backlog), None)

    def _dropped_earlier(self, custody: Custody, name: str, context: Context) -> int:
        """How many items earlier runs dropped here, where the state has no place in the stream."""
        dropped = custody.backlog.skipped.get(name)
        if context.continued and dropped in (None, self._count):  # A later stage has forgotten the place.
            return self._count
        # Without its place in the state, a step that counts or holds items would give other ones.
        restarts = self._before.inputs or any(
            op.name in ("take", "stage", "cache") for op in self._before.operations
        )
        if (dropped and restarts) or (dropped is None and custody.began_elsewhere):
            raise ValueError(
                f"a one-shot stream cannot be replayed, and the state is from before skip({self._count}) "
                "passed on an item, so more items would be skipped. Skip them in the stream itself, or open "
                "the pipeline without this state."
            )
        return dropped or 0
