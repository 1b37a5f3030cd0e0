"""The records that stages save in the state of a run over a one-shot stream. See `runtime/progress.py`."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from headrace.batch import RECEIPT, Rows
from headrace.ops.batch import Batch
from headrace.plan.planner import Planner
from headrace.plan.recipe import ItemOp, Op, OrderOp, Recipe
from headrace.runtime.chunk import Chunk
from headrace.runtime.cursor import Cursor, decode, number_of
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.ledger import Pieces, lock, receipts_of
from headrace.runtime.progress import Settled

_LEAST_PRUNED = 1024


def keeps_order(recipe: Recipe) -> bool:
    """Whether a resumed run gives its remaining items just as they would have come."""
    if not recipe.one_shot:
        return not any(op.depends_on_timing for op, _, _ in recipe.walk())
    return not recipe.inputs and all(
        not op.reorders if isinstance(op, OrderOp) else _is_plain(op) and not op.depends_on_timing
        for op in recipe.operations
    )


def _is_plain(op: Op) -> bool:
    """Whether it passes items on in their order, and does not count them from the start."""
    return op.per_item or isinstance(op, ItemOp | Batch)


class Tally:
    """Counts how many of a stage's items are settled, in whatever order. The others come again."""

    def __init__(self, stage: Stage, context: Context, count: int, *, in_order: bool) -> None:
        """`count` is what the cursor says. Unless they come `in_order`, other items may take their places."""
        self._ledger, progress = context.shared.ledger, context.shared.progress
        if (record := progress.earlier(stage)) is not None:
            count = record.get("count", 0)
        if type(count) is not int or count < 0:
            raise ValueError(f"the state is damaged: its 'progress' has the count {count!r:.200}")
        self.count, self._in_order = count, in_order
        self._open: list[int] = []  # Some of them may be settled by now.
        self._prune_at = _LEAST_PRUNED
        progress.follow(stage, self)

    def add(self, rows: Rows) -> None:
        with lock:
            self.count += len(rows)
            self._open += receipts_of(rows)
            if len(self._open) > self._prune_at:
                self._open = self._ledger.still_open(self._open)
                self._prune_at = 2 * len(self._open) + _LEAST_PRUNED

    def record(self, settled: Settled) -> dict[str, Any]:
        unsettled = self._ledger.still_open(self._open)
        if not self._in_order and any(map(settled, unsettled)):
            return {
                "refusal": "it is partway through the new items that flat_map made of an item of take, and "
                "take may now get other items. Put flat_map before take"
            }
        return {"count": count} if (count := self.count - len(unsettled)) else {}

    def let_go(self) -> None:
        pass


def bookmark(planner: Planner, op: Op) -> None:
    """Follow `op`, which has just been built, with a `Bookmark` if a one-shot stream comes before it."""
    if (before := planner.built()).one_shot:
        planner.add(Bookmark(before, planner.later + planner.outer, op.describe()))


class Bookmark(Stage):
    """Follows a stage that resumes from a cursor and makes its next items again, in a run that cannot replay.

    Its record has the cursor before its oldest open item, and what is settled of the later items.
    """

    summary = "bookmark: notes which of these items are done with, for a resume"
    saves_progress = True

    def __init__(self, before: Recipe, later: Sequence[Op], name: str = "a pipeline") -> None:
        """`before` gives its items to the operation `name`, or is the pipeline that the bookmark follows."""
        super().__init__()
        self.name, self.in_order = name, keeps_order(before)
        self.only_drops = all(_is_plain(op) or getattr(op, "alike", False) for op in later)
        """An item is settled out of turn only if it is dropped, so it may as well come again."""

    def cursor_before(self, context: Context) -> Cursor:
        record = context.shared.progress.earlier(self)
        return context.cursor if record is None else decode(record or {"cursor": []}, needed=True)

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        queue = _Queue(self, context)
        async for chunk in inbox:
            if len(chunk := queue.admit(chunk)):
                await outbox.send(chunk)
            del chunk


class _Queue:
    """A running `Bookmark`. It owns the receipts of its items, and moves the cursor as they are settled.

    What came of a one-shot stream stays open until the cursor has passed it, so that it can be made again.
    """

    def __init__(self, stage: Bookmark, context: Context) -> None:
        self._stage, self._ledger = stage, context.shared.ledger
        self._cursor: Sequence[Any] = stage.cursor_before(context)
        self._open: deque[tuple[int, Sequence[Any]]] = deque()  # The receipt and cursor of each later item.
        self._parts: dict[int, int] = {}  # The receipt that each came with.
        self._settled: set[int] = set()
        record = context.shared.progress.earlier(stage) or {}
        try:
            begun = {int(at): pieces and dict(pieces) for at, pieces in record.get("begun", ())}
        except (TypeError, ValueError):
            raise ValueError(f"the state is damaged: its 'progress' has {record!r:.200}") from None
        self._begun: dict[int, Pieces | None] = begun  # From the state, by place among the next items.
        self._admitted = 0
        context.shared.progress.follow(stage, self)

    def admit(self, chunk: Chunk) -> Chunk:
        """Give the items new receipts, and leave out those that an earlier run settled."""
        first, rows, cursors = self._admitted, chunk.rows.copy(), chunk.cursors
        with lock:
            receipts = self._ledger.receipts(self, len(chunk))
            self._parts.update(zip(receipts, receipts_of(rows), strict=True))
            self._open.extend(zip(receipts, zip(*cursors.T.tolist(), strict=True), strict=True))
            self._admitted += len(chunk)
            earlier = [self._begun.pop(at, {}) for at in range(first, self._admitted)] if self._begun else []
            gone = set(self._ledger.go_on(receipts, earlier))
        rows[:, RECEIPT] = np.arange(receipts.start, receipts.stop)
        if cursors.dtype == object:  # The record has the notes, and a state must not have them twice.
            cursors = np.fromiter(map(number_of, cursors.flat), np.int64).reshape(cursors.shape)
        chunk = chunk.at(rows, cursors)
        return chunk.pick([at for at, each in enumerate(receipts) if each not in gone]) if gone else chunk

    def settle(self, receipt: int) -> None:
        self._settled.add(receipt)
        if receipt != self._open[0][0]:
            self.set_aside(receipt)
        while self._open and self._open[0][0] in self._settled:
            receipt, self._cursor = self._open.popleft()
            self._settled.remove(receipt)
            self._ledger.settle_one(self._parts.pop(receipt))

    def set_aside(self, receipt: int) -> None:
        self._ledger.set_aside(self.parts_of(receipt))

    def counts(self, receipt: int) -> bool:
        return True  # The receipt that the item came with tells.

    def parts_of(self, receipt: int) -> Collection[int]:
        return (self._parts[receipt],)

    def record(self, settled: Settled) -> dict[str, Any]:
        stage, passed = self._stage, self._admitted - len(self._open)
        found = enumerate(settled(receipt) for receipt, _ in self._open)
        begun = [[at, pieces] for at, pieces in found if pieces != {}]
        begun += [[at - passed, pieces] for at, pieces in self._begun.items()]
        if not stage.in_order and stage.only_drops:
            begun = [[at, pieces] for at, pieces in begun if pieces is not None]
        if not stage.in_order and begun:
            return {
                "refusal": f"the items of {stage.name} were used out of turn or in part, and the earlier "
                "steps may now give another order. Reorder, split and drop items on only one side of it"
            }
        return {"cursor": tuple(self._cursor), "begun": begun} if self._cursor or begun else {}

    def let_go(self) -> None:
        self._ledger.settle([self._parts[receipt] for receipt in self._settled])
