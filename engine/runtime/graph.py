"""Stages, and how a chain of them runs: each a task, each joined to the next by a channel."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import anyio

from headrace.formats.errors import SampleError
from headrace.memory.arena import Arena
from headrace.runtime.budget import Budget
from headrace.runtime.channel import Channel
from headrace.runtime.chunk import Chunk
from headrace.runtime.cursor import Cursor, Noted, number_of
from headrace.runtime.failure import raisable
from headrace.runtime.ledger import Demand, Ledger, Scope
from headrace.runtime.progress import Progress
from headrace.runtime.stats import Meter, Work
from headrace.runtime.step import Executor
from headrace.runtime.waiting import Tasks, task_group

Chunks = Channel[Chunk]


@dataclass
class Shared:
    """What all the stages of a run have in common."""

    budget: Budget
    arena: Arena
    executors: dict["Stage", Executor]
    capacity: int
    """The most chunks in one channel. The budget's limit in bytes is nearly always reached first."""
    replays: bool
    """False for a one-shot stream, where what was delivered does not come again on resume."""
    timed: bool
    """The run has a timeout."""
    on_error: str
    tolerate: Callable[[SampleError, Hashable], None]
    """Records a sample's error, or raises it if that passes `max_errors`."""
    stream_readers: dict[int, Executor]
    """For each stream that is read with seeded generators, by its `id`, the executor that reads it."""
    ledger: Ledger
    progress: Progress
    stage_returned: Callable[[Any], None]
    """Takes the operation of a custom stage that has returned. Raises if the ranks would now end apart."""
    deliveries: Callable[[], int]
    """How often the consumer has fetched a chunk."""
    scopes: tuple[Scope, ...] = ()
    """The epochs that these stages run in: the run's, and that of each `repeat` after them."""
    streams: dict[str, list[int]] = field(default_factory=dict)
    """What a resume's replay of each stream must arrive at. See `cursor.reach`."""

    def channel(self, sender: Meter, receiver: Meter) -> Channel[Any]:
        return Channel(self.budget, self.capacity, sender, receiver)


@dataclass(frozen=True)
class Context:
    """One epoch of a chain. Each stage gets a copy with its own part of the cursor."""

    shared: Shared
    epoch: int = 0
    cursor: Cursor = ()
    listed: anyio.Event = field(default_factory=anyio.Event)
    """Set when the lister has nothing more to send. The next epoch then starts, behind this one."""
    previous: anyio.Event | None = None
    """Set when the previous epoch has finished."""
    continued: bool = False
    """This stage or a later one is resumed. This stage's part of the cursor may still be empty."""

    @property
    def resumed(self) -> bool:
        return any(self.cursor)

    @property
    def count(self) -> int:
        """For a stage that sets `counts`: its number on the cursor that is resumed from, or else 0."""
        return number_of(self.cursor[-1]) if self.cursor else 0

    @property
    def note(self) -> Any:
        """The note on that number, or None. It may come from a damaged state, so check its form."""
        return self.cursor[-1].saved() if self.cursor and isinstance(self.cursor[-1], Noted) else None

    @property
    def replayed(self) -> int:
        """How many of its items a stage that counts must drop, to resume."""
        return self.count if self.shared.replays else 0

    async def previous_epoch(self) -> None:
        """Wait for the previous epoch to end. Epochs overlap, so do this before any visible side effect."""
        if self.previous is not None:
            await self.previous.wait()


class Stage(ABC):
    summary = ""
    """Its line in `explain()`."""
    counts = False
    """It adds a number of its own to each cursor, with `Chunk.counted`."""
    demand: Demand | None = None
    """For a lister that decides which source items are taken. It must keep within its window."""
    saves_progress = False
    """It has a record of its own in the state of a run over a one-shot stream. See `progress.py`."""
    remembers: str | None = None
    """Its name, if it may keep something of a one-shot stream's items that a cursor does not tell."""
    unsaved: str | None = None
    """If it may remember what no state holds and no resume replays, the cause and the remedy."""
    trickles = False
    """It sends a few items at a time, as they become ready."""

    def __init__(self, name: str | None = None) -> None:
        self.meter = Meter([Work(name)] if name else [])

    def cursor_before(self, context: Context) -> Cursor:
        """The cursor that the stages before it resume from, or a ValueError."""
        return context.cursor[:-1] if self.counts else context.cursor

    @abstractmethod
    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        """Run one epoch, as the only reader of `inbox` and the only writer of `outbox`.

        The first stage of a chain has an empty `inbox`. Epochs overlap, so keep an epoch's state in local
        variables, and not on the stage.
        """


async def run_chain(
    stages: Sequence[Stage], outbox: Chunks, context: Context, inbox: Chunks | None = None
) -> None:
    """Run until the last stage ends. An error is not raised here: it follows the chunks down the channels."""
    cursors, context = [context.cursor], replace(context, continued=context.continued or context.resumed)
    try:
        for stage in stages[:0:-1]:
            cursors.append(stage.cursor_before(replace(context, cursor=cursors[-1])))
    except ValueError as misfit:
        outbox.finish(misfit)
        return
    inboxes = [
        inbox or context.shared.channel(Meter(), stages[0].meter),
        *(context.shared.channel(sender.meter, stage.meter) for sender, stage in pairwise(stages)),
    ]
    outboxes = [*inboxes[1:], outbox]
    scopes = [anyio.CancelScope() for _ in stages]

    async def run_stage(index: int, cursor: Cursor) -> None:
        try:
            with scopes[index]:
                await stages[index].run(inboxes[index], outboxes[index], replace(context, cursor=cursor))
                if outboxes[index].end_cursor is None and not stages[index].counts:
                    outboxes[index].end_cursor = inboxes[index].end_cursor
                outboxes[index].finish()  # Only here: a crash must not look like the end of the data.
        except Exception as error:
            outboxes[index].finish(raisable(inboxes[index].as_sent(error)))
        finally:
            for scope in scopes[:index]:
                scope.cancel()
            inboxes[index].close()

    try:
        async with task_group() as tasks:
            for index, cursor in enumerate(reversed(cursors)):
                tasks.start_soon(run_stage, index, cursor, name=f"headrace {type(stages[index]).__name__}")
    finally:
        for channel in inboxes:
            channel.close()


@asynccontextmanager
async def helpers() -> AsyncIterator[Tasks]:
    """A task group whose tasks end with the block, and which lets the block's error out unwrapped."""
    failure = None
    async with task_group() as tasks:
        try:
            yield tasks
        except Exception as error:
            failure = error
        tasks.cancel()
    if failure is not None:
        raise failure
