"""`take` and `skip`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import Ints
from headrace.formats.storage.blocks import Blocks
from headrace.ops.one_shot import Tally, keeps_order
from headrace.plan.planner import Planner
from headrace.plan.recipe import Op, OrderOp, Recipe, Seeds
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.ledger import lock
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
        planner.add(TakeStage(self.count, planner.built()))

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

    def __init__(self, count: int, before: Recipe) -> None:
        super().__init__()
        self._count, self._in_order, self.saves_progress = count, keeps_order(before), before.one_shot

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        taken, tally = context.count, None
        if self.saves_progress:
            if context.continued and not context.cursor:
                context.shared.progress.require(f"the count of take({self._count})")
            tally = Tally(self, context, taken, in_order=self._in_order)
            taken = tally.count
        while taken < self._count and (chunk := await anext(inbox, None)) is not None:
            chunk = chunk[: self._count - taken]
            if tally:
                tally.add(chunk.rows)
            await outbox.send(chunk.counted(taken + 1 + np.arange(len(chunk))))
            taken += len(chunk)


class SkipStage(Stage):
    summary = "skip: makes items, and drops them"

    def __init__(self, count: int, before: Recipe) -> None:
        super().__init__()
        self._count, self.saves_progress = count, before.one_shot

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        left, tally = 0 if context.resumed else self._count, None
        if self.saves_progress:
            tally = Tally(self, context, self._count * context.continued, in_order=True)
            left = self._count - tally.count
        async for chunk in inbox:
            with lock:
                if tally:
                    tally.add(chunk.rows[:left])
                context.shared.ledger.drop(chunk.rows[:left])
            if left < len(chunk):
                await outbox.send(chunk[left:])
            left = max(left - len(chunk), 0)
