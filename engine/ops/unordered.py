"""`ordered=False`: each item goes through the functions by itself, and is delivered as soon as it is done."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, cast

import numpy as np

from headrace.ops.batch import Batch
from headrace.ops.delivery import Prefetch, ToDevice
from headrace.ops.flat_map import FlatMap, Flatten
from headrace.ops.map import Filter, Function, Map
from headrace.ops.repeat import Repeat
from headrace.ops.select import Select
from headrace.ops.shard import Shard
from headrace.ops.slice import Skip, Take
from headrace.plan.planner import Planner
from headrace.plan.recipe import ImageFields, Op, Recipe
from headrace.runtime.budget import Budget
from headrace.runtime.chunk import Chunk
from headrace.runtime.cursor import Noted, column
from headrace.runtime.dispatch import MapStage
from headrace.runtime.failure import Failure, raisable
from headrace.runtime.graph import Chunks, Context, Stage, helpers
from headrace.runtime.stats import Meter
from headrace.runtime.tuning import ChunkTuner
from headrace.runtime.waiting import Tasks, task_group

_Path = tuple[int, ...]
"""Which of an item's outputs this is: its number in the list of each `flat_map`."""
_Outputs = list[tuple[_Path, Chunk]]
"""What came of one item, in order, as chunks of one row."""


@dataclass(frozen=True)
class Unordered(Op):
    """Stands just before each function that has `ordered=False`. The first one builds the stage."""

    name = "ordered=False"
    merges_samples = False
    # `changes_count` stays True, because the place in a state then counts as one rank's own.

    @property
    def varies_count(self) -> bool:
        return False

    def length(self, before: int | None, seed: int | None = None) -> int | None:
        return before

    def image_fields(self, later: ImageFields) -> ImageFields:
        return later

    def describe(self) -> str:
        return ""  # The function's own text has it.

    def resuming(self, recipe: Recipe, before: Sequence[Op]) -> str | None:
        if recipe.one_shot or any(isinstance(op, Unordered) for op in before):
            return None
        earlier = replace(recipe, operations=tuple(before)).resuming()
        return f"{earlier}; ordered=False starts at its oldest undelivered item, and skips the delivered ones"

    def build(self, planner: Planner) -> None:
        planner.detach()
        planner.flush()
        plan, tuner = planner.plan, planner.tuner()
        first_stage, first_tuner, width = len(plan.stages), len(plan.tuners), plan.cursor_width
        for _ in range(_reach(planner.later)):
            if not isinstance(operation := planner.later.pop(0), Unordered):
                operation.build(planner)
        planner.flush()
        parts = plan.stages[first_stage:]
        del plan.stages[first_stage:], plan.tuners[first_tuner:]  # Their jobs always have one row.
        plan.cursor_width = width
        planner.add(UnorderedStage(parts, tuner))


def _can_join(op: Op) -> bool:
    return isinstance(op, Function | Select | Prefetch | Unordered)


def _reach(later: Sequence[Op]) -> int:
    """How many of the operations after an `Unordered` go into its stage.

    A later `flat_map` or unordered function must: alone, it would resume by counting items in their order.
    """
    return max(
        at
        for at, op in enumerate(takewhile(_can_join, later), 1)
        if isinstance(op, FlatMap) or (isinstance(op, Function) and not op.ordered)
    )


def is_unordered(recipe: Recipe) -> bool:
    return recipe.has(Unordered) or any(map(is_unordered, recipe.inputs))


def _replays_unordered(recipe: Recipe) -> bool:
    """Whether a resume makes some of its items again, in another order."""
    return (recipe.has(Unordered) and not recipe.one_shot) or any(map(_replays_unordered, recipe.inputs))


def check_order(before: Recipe, last: Op) -> None:
    """Raise a ValueError if `ordered=False` would keep the operation `last` from being exact after these."""
    if isinstance(last, Shard) and is_unordered(before):
        raise ValueError("after ordered=False each rank has another order, so put shard before that step")
    if isinstance(last, Unordered):
        _check_input(before)
    if isinstance(last, Map | Filter | Select | Batch | Take | Skip | Repeat | Prefetch | ToDevice):
        return  # These resume from the cursor of their last item alone.
    run = takewhile(_can_join, reversed(before.operations))
    joins = isinstance(last, FlatMap | Unordered) and any(isinstance(op, Unordered) for op in run)
    if _replays_unordered(before) and not joins:
        directly = "directly after it, " if isinstance(last, FlatMap | Unordered) else ""
        raise ValueError(
            f"{last.name} relies on getting its items in the same order again, and an earlier step has "
            f"ordered=False. Put {last.name} before that step, {directly}or pass ordered=True there."
        )


def _check_input(before: Recipe) -> None:
    """A resume finds the items that were delivered by their positions, so those must not vary."""
    leaves = list(before.leaves())
    if all(leaf.one_shot for leaf, _ in leaves):
        return
    if before.one_shot:
        raise ValueError(
            f"ordered=False cannot resume a {before.start.name} of a one-shot stream and other sources. "
            "Put the step in each of the pipelines, or pass ordered=True."
        )
    if any(isinstance(op, Batch) and op.max_wait is not None for _, ops in leaves for op in ops):
        raise ValueError(
            "ordered=False cannot resume after max_wait, whose batches differ from run to run. "
            "Put the step before the batch, or pass ordered=True."
        )


class _Place(Noted):
    """How many items are delivered from the first on. Its note says which of the later ones are not."""

    __slots__ = ()

    def saved(self) -> Any:
        taken, undone, partly = self.note
        return {"taken": taken, "undone": [[at, *path] for at, path in (undone | partly).items()]}


class _Progress:
    """Which of the stage's items are delivered. An item is known by its position in the stage's input.

    The earlier stages resume just before the oldest item that is undone. The note lists the undone items and
    not the delivered ones, so it stays small however long one call takes.
    """

    def __init__(self, context: Context) -> None:
        self._replays = context.shared.replays
        self._position = self._taken = context.count
        self._cursor: Sequence[Any] = context.cursor[:-1]
        """That of the earlier stages, before the item at `_position`."""
        self.open: dict[int, Sequence[Any]] = {}
        """The cursor before each item that this run has started and not sent on."""
        self._undone: dict[int, _Path] = {}
        """Those items and the ones that a saved state left undone, each with its last delivered output."""
        if self._replays and (note := context.note) is not None:
            try:
                self._taken, self._undone = note["taken"], {at: tuple(path) for at, *path in note["undone"]}
                is_sound = all(type(n) is int for each in ([self._taken], *note["undone"]) for n in each)
            except (KeyError, TypeError, ValueError):
                is_sound = False
            if not is_sound:
                raise ValueError(f"the state is damaged: the note of ordered=False is {note!r:.200}")
        elif self._replays and context.count:
            raise ValueError("the state is damaged: it lacks the note of ordered=False")

    def take(self, cursor: Sequence[Any]) -> int | None:
        """The position of the next item, which has this cursor. None if it was delivered before the resume."""
        at, before = self._position, self._cursor or [0] * len(cursor)
        self._position, self._cursor = at + 1, cursor
        if at < self._taken and at not in self._undone:
            return None
        self._taken, self.open[at] = max(self._taken, at + 1), before
        self._undone.setdefault(at, ())
        return at

    def was_delivered(self, at: int, path: _Path) -> bool:
        """A shorter path that leads to the last one is a new failure, in the place of a whole list."""
        last = self._undone[at]
        return bool(last) and (path == last or path < last[: len(path)])

    def finish(self, at: int, paths: Sequence[_Path]) -> list[list[Any]]:
        """The cursors of an item's outputs, which are about to be sent on."""
        cursors = []
        if len(paths) > 1:
            undone = self._undone.copy()
            cursors = [self._place(undone, {at: path}) for path in paths[:-1]]
        del self._undone[at], self.open[at]
        return [*cursors, self._place(self._undone.copy(), {})] if paths else []

    def _place(self, undone: dict[int, _Path], partly: dict[int, _Path]) -> list[Any]:
        oldest, before = next(iter(self.open.items()), (self._position, self._cursor))
        return [*before, _Place(oldest, (self._taken, undone, partly))]


class UnorderedStage(Stage):
    """Takes each item through its `parts`, which are map stages and `Flatten`s that do not run themselves."""

    summary = "ordered=False: takes each item alone through the functions above, and sends it on when done"
    counts = True

    def __init__(self, parts: Sequence[Stage], tuner: ChunkTuner) -> None:
        super().__init__()
        self.parts, self.tuner = parts, tuner
        self.map_stages = [part for part in parts if isinstance(part, MapStage)]
        for part in parts:
            part.meter.starved, part.meter.blocked = self.meter.starved, self.meter.blocked

    @property
    def width(self) -> int:
        return sum(stage.tuner.width for stage in self.map_stages)

    def most_open(self, budget: Budget) -> int:
        """A current and a next item for each worker, unless those would pass the memory limit."""
        if budget.limited and not self.tuner.item_bytes:
            return 1
        return min(2 * self.width, budget.most_items(self.tuner.item_bytes, 1))

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        async with helpers() as tasks:
            await _Flow(self, context, tasks).run(inbox, outbox)

    async def outputs_of(self, item: Chunk, context: Context, first: int = 0, path: _Path = ()) -> _Outputs:
        """What the parts from `first` on make of a chunk of one row."""
        for at, part in enumerate(self.parts[first:], first):
            if item.all_failed:
                break
            if isinstance(part, Flatten):
                items = await _laid_out(part, item, context)
                return await self._outputs_of_each(items, context, at + 1, path)
            assert isinstance(part, MapStage)
            try:
                item = await part.process_row(item, context)
            except Exception as error:
                return [(path, item.holding([Failure(error, part.steps[0].name, fatal=True)]))]
            if not len(item):
                return []
        return [(path, item)]

    async def _outputs_of_each(
        self, items: list[Chunk], context: Context, first: int, path: _Path
    ) -> _Outputs:
        if first == len(self.parts):
            return [((*path, number), item) for number, item in enumerate(items)]
        made: list[_Outputs] = [[] for _ in items]
        waiting = enumerate(items)

        async def work() -> None:
            for number, item in waiting:
                made[number] = await self.outputs_of(item, context, first, (*path, number))

        async with task_group() as tasks:
            for _ in range(min(len(items), self.width)):
                tasks.start_soon(work)
        return [output for outputs in made for output in outputs]


class _Rows(list[Chunk]):
    async def send(self, chunk: Chunk) -> None:
        self.extend(chunk[row : row + 1] for row in range(len(chunk)))


async def _laid_out(flatten: Flatten, item: Chunk, context: Context) -> list[Chunk]:
    """The new items in one item's list, as chunks of one row."""
    inbox = context.shared.channel(Meter(), Meter())
    inbox.put(item)
    inbox.finish()
    await flatten.run(inbox, cast(Chunks, rows := _Rows()), replace(context, cursor=()))
    return rows


class _Flow:
    """One epoch of an `UnorderedStage`. One task admits the items, many await them, and one sends them on."""

    def __init__(self, stage: UnorderedStage, context: Context, tasks: Tasks) -> None:
        self._stage, self._context, self._tasks = stage, context, tasks
        self._progress = _Progress(context)
        self._admitted: asyncio.Queue[tuple[int, Chunk]] = asyncio.Queue()
        self._finished: deque[tuple[int, _Outputs]] = deque()
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._ended = False
        self._error: Exception | None = None

    async def run(self, inbox: Chunks, outbox: Chunks) -> None:
        self._tasks.start_soon(self._admit_all, inbox)
        while self._progress.open or not self._ended:
            await self._has_news.wait()
            await outbox.room()
            self._has_news.clear()
            self._send_finished(outbox)
            self._has_room.set()
        if self._error is not None:
            raise self._error

    async def _admit_all(self, inbox: Chunks) -> None:
        progress, budget, workers = self._progress, self._context.shared.budget, 0
        try:
            async for chunk in inbox:
                for row, cursor in enumerate(chunk.cursors.tolist()):
                    while len(progress.open) >= self._stage.most_open(budget):
                        self._has_room.clear()
                        await self._has_room.wait()
                    if (at := progress.take(cursor)) is None:
                        self._context.shared.ledger.drop(chunk.rows[row : row + 1])
                        continue
                    self._admitted.put_nowait((at, chunk[row : row + 1]))
                    if workers < len(progress.open):
                        self._tasks.start_soon(self._work)
                        workers += 1
                del chunk
        except Exception as error:  # It follows the items that came before it.
            self._error = raisable(error)
        self._ended = True
        self._has_news.set()

    async def _work(self) -> None:
        while True:
            at, item = await self._admitted.get()
            self._finished.append((at, await self._stage.outputs_of(item, self._context)))
            self._has_news.set()
            del item

    def _send_finished(self, outbox: Chunks) -> None:
        stage, progress, pieces, cursors = self._stage, self._progress, [], []
        while self._finished:
            at, outputs = self._finished.popleft()
            paths = []
            for path, piece in outputs:
                if progress.was_delivered(at, path):
                    self._context.shared.ledger.drop(piece.rows)
                else:
                    paths.append(path)
                    pieces.append(piece)
            cursors += progress.finish(at, paths)
        if item_bytes := max(each.tuner.item_bytes for each in stage.map_stages):
            stage.tuner.observe(stage.width, 0, item_bytes)
            self._context.shared.budget.revise()
        if pieces:
            outbox.put(_joined(pieces, cursors))


def _joined(pieces: list[Chunk], cursors: list[list[Any]]) -> Chunk:
    rows = np.concatenate([piece.rows for piece in pieces])
    entries = column([entry for cursor in cursors for entry in cursor]).reshape(len(rows), -1)
    chunk = Chunk(rows, entries, item_bytes=max(piece.item_bytes for piece in pieces))
    if all(piece.members is not None for piece in pieces):
        chunk.members = [rows for piece in pieces for rows in piece.members or ()]
    return chunk.holding([piece.items()[0] for piece in pieces])
