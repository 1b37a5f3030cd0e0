"""`ordered=False`: each item goes through the functions by itself, and is delivered as soon as it is done."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, repeat, takewhile
from operator import itemgetter
from typing import Any, NamedTuple, cast

import anyio
import numpy as np

from headrace.batch import Rows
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
from headrace.runtime.chunk import Chunk, bytes_per_item
from headrace.runtime.cursor import Noted, column, reach
from headrace.runtime.dispatch import CHECK_SECONDS, Collect, MapStage
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Chunks, Context, Stage, helpers
from headrace.runtime.stats import Meter
from headrace.runtime.step import Result
from headrace.runtime.tuning import ChunkTuner

_Path = tuple[int, ...]
"""Which of an item's outputs this is: its number in the list of each `flat_map`."""


@dataclass(frozen=True)
class Unordered(Op):
    """Stands just before each function that has `ordered=False`. The first one builds the stage."""

    name = "ordered=False"
    merges_samples = False
    # `changes_count` stays True, because the place in a state then counts as one rank's own.

    @property
    def varies_count(self) -> bool:
        return False

    @property
    def depends_on_timing(self) -> bool:
        return True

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
        del plan.stages[first_stage:], plan.tuners[first_tuner:]  # Their chunks are not tuned.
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
        taken, undone, finished, count, partly, read = self.note
        gone = set(finished[:count])
        left = [[at, *path] for at, path in (undone | partly).items() if at not in gone]
        return {"taken": taken, "undone": left, **reach(chain(*read))}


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
        self._resumed_from = context.cursor[-1:]  # An earlier run may have read further than this one has.
        self.open: dict[int, Sequence[Any]] = {}
        """The cursor before each item that this run has started and not sent on."""
        self._undone: dict[int, _Path] = {}
        """Those items and the ones that a saved state left undone, each with its last delivered output."""
        self._snapshot: tuple[dict[int, _Path], list[int]] | None = None
        """A copy of `_undone`, and the items finished since. Cursors share it, since a copy each is slow."""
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
        """The position of the next item, which has this cursor. None if an earlier run delivered it."""
        at, before = self._position, self._cursor or [0] * len(cursor)
        self._position, self._cursor = at + 1, cursor
        if at < self._taken and at not in self._undone:
            return None
        self._taken, self.open[at] = max(self._taken, at + 1), before
        self._undone.setdefault(at, ())
        self._snapshot = None
        return at

    def was_delivered(self, at: int, path: _Path) -> bool:
        """A shorter path that leads to the last one is a new failure, in the place of a whole list."""
        last = self._undone[at]
        return bool(last) and (path == last or path < last[: len(path)])

    def finish(self, at: int, paths: Sequence[_Path]) -> list[list[Any]]:
        """The cursors of an item's outputs, which are about to be sent on."""
        undone, finished = self._snapshot = self._snapshot or (self._undone.copy(), [])
        cursors = [self._place(undone, finished, {at: path}) for path in paths[:-1]]
        del self._undone[at], self.open[at]
        finished.append(at)
        return [*cursors, self._place(undone, finished, {})] if paths else []

    def _place(self, undone: dict[int, _Path], finished: list[int], partly: dict[int, _Path]) -> list[Any]:
        oldest, before = next(iter(self.open.items()), (self._position, self._cursor))
        read = self._resumed_from, self._cursor
        return [*before, _Place(oldest, (self._taken, undone, finished, len(finished), partly, read))]


class UnorderedStage(Stage):
    """Takes each item through its `parts`: map stages and `Flatten`s, which do not run by themselves."""

    summary = "ordered=False: sends each item on as soon as the functions above are done with it"
    counts = trickles = True

    def __init__(self, parts: Sequence[Stage], tuner: ChunkTuner) -> None:
        super().__init__()
        self.parts, self.tuner = parts, tuner
        self.map_stages = {at: part for at, part in enumerate(parts) if isinstance(part, MapStage)}
        for part in parts:
            part.meter.starved, part.meter.blocked = self.meter.starved, self.meter.blocked

    @property
    def width(self) -> int:
        return sum(stage.tuner.width for stage in self.map_stages.values())

    def most_open(self, budget: Budget) -> int:
        """A current and a next item for each worker, unless those would pass the memory limit."""
        if budget.limited and not self.tuner.item_bytes:
            return 1
        return min(2 * self.width, budget.most_items(self.tuner.item_bytes, 1))

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        flow = _Flow(self, context)
        try:
            async with helpers() as tasks:
                tasks.start_soon(flow.admit_all, inbox)
                await flow.send_all(outbox)
        finally:
            for future in flow.futures.copy():
                future.cancel()


class _Output(NamedTuple):
    path: _Path
    row: list[int]
    value: Any
    members: Rows | None


@dataclass(slots=True)
class _Item:
    """One of the stage's inputs. In the stage, a row's cursor is the item that it came of, and its path."""

    position: int
    outputs: list[_Output]
    rows_left: int = 1
    """How many rows that came of it are still among the parts."""


class _Flow:
    """One epoch of an `UnorderedStage`."""

    def __init__(self, stage: UnorderedStage, context: Context) -> None:
        self._stage, self._context, self._progress = stage, context, _Progress(context)
        self._waiting: dict[int, deque[Chunk]] = {at: deque() for at in stage.map_stages}
        self._submitted = dict.fromkeys(stage.map_stages, 0)  # The rows that each one's executor has.
        self.futures: set[Future[Result]] = set()
        self._collectable: deque[tuple[int, Collect]] = deque()
        self._finished: list[_Item] = []
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._ended = False
        self._error: Exception | None = None

    async def admit_all(self, inbox: Chunks) -> None:
        try:
            async for chunk in inbox:
                while len(chunk):
                    while not (room := self._room()):
                        self._has_room.clear()
                        await self._has_room.wait()
                    self._admit(chunk[:room])
                    chunk = chunk[room:]
                del chunk
        except Exception as error:  # It follows the items that came before it.
            self._error = raisable(error)
        self._ended = True
        self._has_news.set()

    def _room(self) -> int:
        """How many items to admit. Admitting several at a time shares the cost of a job among them."""
        most = self._stage.most_open(self._context.shared.budget)
        return room if (room := most - len(self._progress.open)) > most // 4 else 0

    def _admit(self, chunk: Chunk) -> None:
        positions = list(map(self._progress.take, chunk.cursors.tolist()))
        if None in positions:
            rows, chunk = chunk.rows, chunk.pick([row for row, at in enumerate(positions) if at is not None])
            self._context.shared.ledger.drop(rows, chunk.rows)
        if tickets := [(_Item(at, []), ()) for at in positions if at is not None]:
            self._waiting[0].append(chunk.at(chunk.rows, column(tickets)[:, None]))
            self._has_news.set()

    async def send_all(self, outbox: Chunks) -> None:
        while self._progress.open or not self._ended:
            await self._wait_for_news()
            await outbox.room()
            self._has_news.clear()
            while self._collectable:
                await self._collect(*self._collectable.popleft())
            self._submit()
            if self._finished:
                self._send(outbox)
        if self._error is not None:
            raise self._error

    async def _wait_for_news(self) -> None:
        shared = self._context.shared
        if not shared.timed:
            await self._has_news.wait()
            return
        with anyio.move_on_after(CHECK_SECONDS):
            await self._has_news.wait()
        for stage in self._stage.map_stages.values():
            shared.executors[stage].check()

    def _submit(self) -> None:
        for at, stage in self._stage.map_stages.items():
            waiting = self._waiting[at]
            while waiting and (room := 2 * stage.tuner.width - self._submitted[at]) > 0:
                taken, future = stage.submit_unordered(
                    waiting[0][:room], self._context, partial(self._notify, at)
                )
                self._submitted[at] += taken
                if len(rest := waiting.popleft()[taken:]):
                    waiting.appendleft(rest)
                if future is not None:
                    self.futures.add(future)
                    future.add_done_callback(self.futures.discard)

    def _notify(self, at: int, collect: Collect) -> None:
        self._collectable.append((at, collect))
        self._has_news.set()

    async def _collect(self, at: int, collect: Collect) -> None:
        given, made = collect()
        self._submitted[at] -= len(given)
        await self._pass_on(made, at + 1)
        self._leave(given)

    async def _pass_on(self, chunk: Chunk, at: int) -> None:
        """Give new rows to the part `at`. Past the last part, they are outputs."""
        tickets, parts = chunk.cursors[:, 0].tolist(), self._stage.parts
        if at == len(parts):
            entries = zip(chunk.rows.tolist(), chunk.items(), chunk.members or repeat(None), strict=False)
            for (item, path), entry in zip(tickets, entries, strict=True):
                item.outputs.append(_Output(path, *entry))
        elif isinstance(flatten := parts[at], Flatten):
            for row, (item, path) in enumerate(tickets):
                if (parent := chunk[row : row + 1]).all_failed:
                    await self._pass_on(parent, len(parts))
                    continue
                numbers = count()
                for new in await _laid_out(flatten, parent, self._context):
                    paths = column([(item, (*path, next(numbers))) for _ in range(len(new))])
                    await self._pass_on(new.at(new.rows, paths[:, None]), at + 1)
        elif tickets:
            for item, _ in tickets:
                item.rows_left += 1
            self._waiting[at].append(chunk)

    def _leave(self, given: Chunk) -> None:
        for item, _ in given.cursors[:, 0].tolist():
            item.rows_left -= 1
            if not item.rows_left:
                self._finished.append(item)

    def _send(self, outbox: Chunks) -> None:
        stage, progress, shared = self._stage, self._progress, self._context.shared
        outputs: list[_Output] = []
        cursors: list[list[Any]] = []
        for item in self._finished:
            first = len(outputs)
            for output in sorted(item.outputs, key=itemgetter(0)):
                if progress.was_delivered(item.position, output.path):
                    shared.ledger.drop(np.array([output.row]))
                else:
                    outputs.append(output)
            cursors += progress.finish(item.position, [output.path for output in outputs[first:]])
            item.outputs.clear()  # A job that is still under way may refer to the item.
        self._finished.clear()
        item_bytes = max(each.tuner.item_bytes for each in stage.map_stages.values())
        if item_bytes != stage.tuner.item_bytes:
            stage.tuner.observe(stage.width, 0, item_bytes)
            shared.budget.revise()
        if outputs:
            outbox.put(_chunk_of(outputs, cursors))
        if self._room():
            self._has_room.set()


class _Sent(list[Chunk]):
    async def send(self, chunk: Chunk) -> None:
        self.append(chunk)


async def _laid_out(flatten: Flatten, parent: Chunk, context: Context) -> list[Chunk]:
    """The new items in the list of one row. It never waits."""
    inbox = context.shared.channel(Meter(), Meter())
    inbox.put(parent.at(parent.rows, np.zeros((1, 1), np.int64)))
    inbox.finish()
    start = replace(context, cursor=context.cursor and (0, 0))  # It must know whether the run was resumed.
    await flatten.run(inbox, cast(Chunks, sent := _Sent()), start)
    return sent


def _chunk_of(outputs: list[_Output], cursors: list[list[Any]]) -> Chunk:
    _, rows, values, members = map(list, zip(*outputs, strict=True))
    entries = column([*chain.from_iterable(cursors)]).reshape(len(rows), -1)
    chunk = Chunk(np.array(rows, np.int64), entries, item_bytes=bytes_per_item(values, len(values)))
    chunk.members = None if any(each is None for each in members) else members
    return chunk.holding(values)
