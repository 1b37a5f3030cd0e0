"""Running a chain of stages once for each epoch, as `repeat`, a Run and a Loader all do.

Each epoch has a channel of its own, so its end is that channel's end.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import anyio

from headrace.formats.errors import Error
from headrace.runtime.agreement import Agreement
from headrace.runtime.channel import Channel
from headrace.runtime.chunk import Chunk
from headrace.runtime.cursor import Cursor, reach
from headrace.runtime.graph import Chunks, Context, Shared, Stage, helpers, run_chain
from headrace.runtime.ledger import Scope
from headrace.runtime.stats import Meter
from headrace.runtime.waiting import call_soon

_EPOCHS_AHEAD = 8


@dataclass
class Epoch:
    """An epoch that is under way."""

    number: int
    output: Chunks
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    in_ledger: Scope = field(default_factory=Scope)
    passed_on: list[int] = field(default_factory=list)
    """The receipts of its items that later stages may still hold."""
    weight = 0


@asynccontextmanager
async def run_epochs(
    stages: Sequence[Stage],
    numbers: Iterable[int],
    receiver: Meter,
    context: Context,
    until_due: Callable[[int], Awaitable[None]] | None = None,
) -> AsyncIterator[Callable[[], Awaitable[Epoch | None]]]:
    """Run `stages` for each epoch in `numbers`, the first from `context.cursor`.

    So that no worker idles, an epoch starts once the previous one is listed and `until_due` has returned.
    The block gets a function that ends the current epoch and gives the next, or None after the last.
    """
    started: Channel[Epoch] = Channel(context.shared.budget, _EPOCHS_AHEAD, Meter(), Meter())
    unread: deque[Epoch] = deque()
    current: Epoch | None = None

    async def run_one(epoch: Epoch, inner: Context, finished: anyio.Event) -> None:
        with epoch.scope:
            await run_chain(stages, epoch.output, inner)
        inner.listed.set()
        await inner.previous_epoch()
        finished.set()

    async def start_all() -> None:
        cursor, previous = context.cursor, context.previous
        for number in numbers:
            await started.room()
            if until_due is not None:
                await until_due(number)
            unread.append(epoch := Epoch(number, context.shared.channel(stages[-1].meter, receiver)))
            shared = replace(context.shared, scopes=(*context.shared.scopes, epoch.in_ledger))
            inner = Context(shared, number, cursor, previous=previous)
            started.put(epoch)
            cursor, previous = (), anyio.Event()
            tasks.start_soon(run_one, epoch, inner, previous)
            await inner.listed.wait()
        started.finish()
        context.listed.set()

    def end(epoch: Epoch) -> None:
        epoch.output.close()
        context.shared.ledger.abandon(epoch.in_ledger, epoch.passed_on)

    async def next_epoch() -> Epoch | None:
        nonlocal current
        if current is not None:
            current.scope.cancel()
            end(unread.popleft())
        current = await anext(started, None)
        return current

    try:
        async with helpers() as tasks:
            tasks.start_soon(start_all)
            yield next_epoch
    finally:
        started.close()
        for epoch in unread:
            end(epoch)


class Position(NamedTuple):
    epoch: int
    cursor: Cursor = ()


class Request(NamedTuple):
    """The consumer's wish to read from a position to the end of its epoch."""

    generation: int
    """Tells two requests for the same position apart."""
    position: Position
    agreement: Agreement | None = None
    """Where the ranks must agree on the end."""


class Output:
    """The consumer's end of a run. A Run makes one request, and a Loader makes one for each loop over it."""

    def __init__(self, start: Position) -> None:
        self.request = Request(0, start)
        self.reads_ahead = False
        """The next epoch may start before it is requested."""
        self.on_reading_ahead: Callable[[], None] = lambda: None
        self._served: Request | None = None  # The request that `_channel` answers.
        self._channel: Chunks | None = None
        self._due = 0  # The latest epoch that was requested of the running stages.
        self._stopped = False
        self._deliveries = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._changed = asyncio.Event()

    def seek(self, position: Position, agreement: Agreement | None = None) -> None:
        """From any thread. If `position` starts the next epoch, the work done on that epoch is kept."""
        self.request = Request(self.request.generation + 1, position, agreement or self.request.agreement)
        if self._loop is not None:
            call_soon(self._loop, self._notify)

    async def fetch(self, request: Request) -> Chunk | None:
        """The next chunk, or None at the epoch's end or once a later request has replaced this one."""
        await self._until(lambda: request is self._served or request is not self.request or self._stopped)
        chunk = await anext(self._channel, None) if self._channel and request is self._served else None
        if chunk is None and self._stopped:  # A cancellation must not look like the end of the data.
            raise Error("the run was cancelled")
        self._deliveries += 1
        return chunk

    def deliveries(self) -> int:
        return self._deliveries

    def more(self, request: Request) -> list[Chunk]:
        """After `fetch`, further chunks that are ready. One stays, so that the budget sees an output."""
        return self._channel.take_all_but_one() if self._channel and request is self._served else []

    async def request_for(self, epoch: int) -> Request:
        """For a running stage to wait until the consumer reads its epoch."""
        await self._until(lambda: self._served is self.request and self.request.position.epoch == epoch)
        assert self._served is not None
        return self._served

    def release(self) -> None:
        """Stop counting the last chunk against the budget."""
        if self._channel is not None:
            self._channel.release()

    def is_ready(self) -> bool:
        """Whether the consumer can go on without waiting."""
        channel = self._channel if self.request is self._served else None
        return channel is not None and (channel.has_cargo() or channel.finished)

    async def serve(self, stages: Sequence[Stage], shared: Shared, cursor_width: int) -> None:
        """Run the stages for each request, until cancelled."""
        self._loop = asyncio.get_running_loop()
        try:
            while True:
                request = self.request
                if (width := len(request.position.cursor)) in (0, cursor_width):
                    await self._serve_in_turn(request, stages, shared)
                else:
                    misfit = f"the state does not fit: its cursor has {width} numbers, not {cursor_width}"
                    channel = shared.channel(Meter(), Meter())
                    channel.finish(ValueError(misfit))
                    await self._answer(request, channel)
        finally:
            self.stop()

    def stop(self) -> None:
        """On the loop. From now on, `fetch` raises where it would wait."""
        self._stopped = True
        self._notify()

    async def _serve_in_turn(self, request: Request, stages: Sequence[Stage], shared: Shared) -> None:
        """Serve `request`, and later ones for as long as each is for the start of the next epoch."""
        self._due, cursor = request.position
        shared = replace(shared, streams=reach(cursor).get("streams", {}))
        numbers, context = itertools.count(self._due), Context(shared, cursor=cursor)
        async with run_epochs(stages, numbers, Meter(), context, self._until_due) as next_epoch:
            try:
                while epoch := await next_epoch():
                    await self._answer(request, epoch.output)
                    if (request := self.request).position != Position(epoch.number + 1):
                        return
                    self._due += 1
                    self._notify()
            except BaseException:
                self.stop()  # Before the channels are closed, which wakes the consumer.
                raise

    async def _answer(self, request: Request, channel: Chunks) -> None:
        """Let the consumer read `channel`, until it makes another request."""
        self._served, self._channel = request, channel
        self._notify()
        await self._until(lambda: self.request is not request)

    async def _until_due(self, epoch: int) -> None:
        await self._until(lambda: epoch <= self._due + self.reads_ahead)
        if epoch > self._due:
            self.on_reading_ahead()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
