"""Reading a stream: a `Reader` takes its items, and a `Feed` holds them for a stage to make chunks of."""

import asyncio
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from itertools import repeat
from time import perf_counter
from typing import Any, Self

import anyio

from headrace.batch import NO_RECEIPT
from headrace.formats.columns import SCALARS, Ints
from headrace.formats.errors import Error
from headrace.runtime import backlog
from headrace.runtime.backlog import Custody
from headrace.runtime.chunk import size_of
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Context
from headrace.runtime.ledger import Window
from headrace.runtime.stats import Stopwatch
from headrace.runtime.waiting import call_soon, completion, without_loop
from headrace.runtime.witness import keeping_witnesses

_CLEANUP_SECONDS = 0.5
_UNUSED_SECONDS = 0.05  # How often a read that outlives its run checks whether the stream is still in use.
_TURN_SECONDS = 0.002  # An iterator that never waits still gives the loop a turn this often.

Detach = Callable[[Any, int], Any]
"""Gives an item that is safe from the stream, which may fill one array again, or keep what it yields.

It also takes the count of earlier items that are still in the reader.
"""


class Reader:
    """Takes a stream's items, whether on the loop, on a thread or in a worker. It drops the first `skip`."""

    def __init__(self, skip: int, byte_limit: float, detach: Detach) -> None:
        self.items: deque[Any] = deque()
        self.skip, self.byte_limit, self._weight = skip, byte_limit, 0
        self._stopped = False
        self._detach = detach
        self.on_read: Callable[[Any], None] | None = None  # Called for each item, also a dropped one.
        self._on_item: Callable[[], None] | None = None  # Called once, for the next item.

    async def read(self, iterator: Any, most: float, *, seconds: float, awaited: bool) -> bool:
        """Add up to `most` items, or fewer once `seconds` or the byte limit are passed. False at the end."""
        until, end = perf_counter() + seconds, StopAsyncIteration if awaited else StopIteration
        while most > 0 and not self._stopped:
            try:
                item = await anext(iterator) if awaited else next(iterator)
            except end:
                return False
            if self.on_read is not None:
                self.on_read(item)
            if self.skip:
                self.skip -= 1
            else:
                if type(item) not in SCALARS:
                    self._weight += size_of(item)
                    item = self._detach(item, len(self.items))
                self.items.append(item)
                most -= 1
                if (on_item := self._on_item) is not None:
                    self._on_item = None
                    on_item()
            del item
            if self._weight > self.byte_limit or perf_counter() > until:
                break
        return True


class Feed(Reader):
    """Reads ahead while its stage is busy: a quick stream makes large chunks, and a slow one has no delay."""

    def __init__(self, context: Context, detach: Detach, skip: int = 0, window: Window | None = None) -> None:
        """Given a source's `window`, it reads only while that has room, and gives the items receipts."""
        super().__init__(skip, context.shared.budget.byte_limit(2), detach)
        self.reading = Stopwatch()
        self.receipts: Ints | int = NO_RECEIPT
        """Those of the items that `take` gave last."""
        self._shared = weakref.proxy(context.shared)  # A reader that outlives the run must not keep it alive.
        self._loop, self._window, self._wanted = asyncio.get_running_loop(), window, 1
        self._arrived, self._freed, self._freed_for_thread = (
            asyncio.Event(),
            asyncio.Event(),
            threading.Event(),
        )
        self._ended = False
        self._error: Exception | None = None

    async def take(self, wanted: Callable[[], int]) -> list[Any]:
        """Up to `wanted()` items. The list is empty only at the stream's end."""
        self._wanted = wanted()
        await self._wait_for_items(1)
        self._wanted = wanted()  # During the wait, a later stage may have found the items large.
        items = self._pop(self._wanted)
        if not self.items:
            self._weight = 0
        self._make_room()
        if not items and self._error is not None:
            raise self._error
        return items

    async def _wait_for_items(self, count: int) -> None:
        """Or for the stream's end."""
        while True:
            self._arrived.clear()
            # Set before the check, so that a thread that adds an item now wakes this task.
            self._on_item = partial(call_soon, self._loop, self._arrived.set)
            if self._ended or len(self.items) >= count:
                break
            await self._arrived.wait()
        self._on_item = None

    def _pop(self, most: int) -> list[Any]:
        count = min(most, len(self.items))
        if self._window is not None:
            self.receipts = self._shared.ledger.issue(self._window, count, self._shared.scopes)
        return list(map(deque.popleft, repeat(self.items, count)))

    def put(self, items: list[Any]) -> None:
        """On the loop, add items that another reader took."""
        self._weight += size_of(items)
        self.items += items
        self._arrived.set()

    def _room(self) -> float:
        """How many more items may be read."""
        held = len(self.items)  # First, so that an item that gets its receipt meanwhile is never missed.
        most: float = 1 if self._weight > self.byte_limit else self._wanted
        if (window := self._window) is not None:
            if (room := window.room()) <= held:
                window.waiters.add(self._on_room)
                room = window.room()  # The consumer's thread may have settled a receipt just now.
            most = min(most, room)
        return most - held

    def _on_room(self) -> None:
        call_soon(self._loop, self._make_room)

    def _make_room(self) -> None:
        self._freed.set()
        self._freed_for_thread.set()

    async def _wait_for_room(self, *, on_loop: bool = True) -> float:
        """The room, or 0 once the feed has stopped."""
        while True:
            (self._freed if on_loop else self._freed_for_thread).clear()
            if (room := self._room()) > 0 or self._stopped:
                return 0 if self._stopped else room
            await self._freed.wait() if on_loop else self._freed_for_thread.wait()

    async def fill(self, reading: Awaitable[None]) -> None:
        """Await the `reading` of the whole stream. `take` raises its error, after the items before it."""
        try:
            await reading
        except (Exception, SystemExit) as error:
            self._error = raisable(error)
        except asyncio.CancelledError as error:
            if not self._stopped:  # Or a reader that outlives the run would keep the traceback's frames.
                self._error = raisable(error)  # Seen only if the stream cancelled itself.
            raise
        finally:
            self._ended = True
            self._arrived.set()

    async def pump(self, read: Callable[[float], Awaitable[bool]], *, on_loop: bool = True) -> None:
        """Call `read` with the room whenever there is some, until it returns False."""
        while room := await self._wait_for_room(on_loop=on_loop):
            with self.reading:
                if not await read(room):
                    return
            if on_loop and self._room() > 0:
                await asyncio.sleep(0)

    async def read_stream(self, stream: Any, *, on_loop: bool = True) -> None:
        iterator = aiter(stream) if on_loop else iter(stream)
        try:
            await self.pump(
                partial(self.read, iterator, seconds=_TURN_SECONDS, awaited=on_loop), on_loop=on_loop
            )
        finally:
            if inspect.isasyncgen(iterator):
                with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                    await iterator.aclose()

    async def read_source(self, open_stream: Callable[[], Any], *, asynchronous: bool) -> None:
        """A stream that may block gets a thread, which opens it too."""
        stream = open_stream() if asynchronous else await self._read_on_thread(open_stream)
        if stream is not None:
            await self.read_stream(stream)

    async def _read_on_thread(self, open_stream: Callable[[], Any]) -> Any:
        """Returns the stream unread if it turns out to be asynchronous."""
        outcome = Future[Any]()

        def read() -> None:
            try:
                with self.reading:
                    stream = open_stream()
                if not hasattr(stream, "__aiter__"):
                    stream = without_loop(self.read_stream(stream, on_loop=False))
                outcome.set_result(stream)
            except BaseException as error:
                outcome.set_exception(raisable(error))

        # A daemon, because a stream that blocks for ever must not keep the program from ending.
        thread = threading.Thread(target=keeping_witnesses(read), name="headrace stream", daemon=True)
        thread.start()
        try:
            await completion(outcome)
        finally:
            with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                if not outcome.done():
                    self._stop()
                    self._make_room()
                    await completion(outcome)
                thread.join()
        return outcome.result()

    def _stop(self) -> None:
        self._stopped = True


class OneShotFeed(Feed):
    """Reads a one-shot stream's backlog, then the stream. It leaves the stream fit for the next run."""

    def __init__(self, context: Context, detach: Detach, custody: Custody, most: float) -> None:
        """It takes no more than `most` items."""
        super().__init__(context, detach, 0, custody)
        self._custody, self.items, self._left = custody, custody.taken, most
        self._is_generator, custody.on_close = False, self._stop
        if custody.closed:
            self._stop()
        self._restart = custody.restart[: int(min(len(custody.restart), custody.limit, most))]

    async def take(self, wanted: Callable[[], int]) -> list[Any]:
        if self._restart:
            await self._refuse_restart()
        return await super().take(wanted)

    async def _peek(self, place: int) -> str | None:
        """The hash of an item that is yet to be taken, or None if the run would not read so far."""
        if place < self._custody.limit:
            self._wanted, self._weight = place + 1, 0
            self._make_room()
            await self._wait_for_items(place + 1)
        with backlog.lock:
            return self._custody.hash(self.items[place]) if place < len(self.items) else None

    async def _refuse_restart(self) -> None:
        """Hold the first items back for as long as they are those that the stream began with before."""
        hashes, self._restart = self._restart, []
        for place, expected in enumerate(hashes):
            if await self._peek(place) != expected:
                return
        if len(hashes) == 1 and await self._peek(1) == hashes[0]:  # See `Custody.head`.
            return
        raise ValueError(
            "the state does not fit: this one-shot stream begins with items that were delivered before the "
            "state was saved, so it seems to have started again. Give Pipeline the function that makes the "
            "stream, which a resume replays. If these are the remaining items, delete the key 'heads'."
        )

    def _pop(self, most: int) -> list[Any]:
        with backlog.lock:
            if self._custody.closed:
                raise Error("the run was closed")
            items = super()._pop(most)
            self._left -= len(items)
            return items

    def _room(self) -> float:
        with backlog.lock:
            if (left := self._left - len(self.items)) <= 0:
                self._stop()
        return min(left, super()._room())

    async def read_source(self, open_stream: Callable[[], Any], *, asynchronous: bool) -> None:
        await self._read_backlog()
        if self._stopped:
            return
        stream, kept = open_stream(), self._custody.backlog
        self._is_generator = inspect.isgenerator(stream) or inspect.isasyncgen(stream)
        if (failure := kept.failure) is not None:
            kept.failure = None
            self._custody.failure = Error(f"the stream failed in an earlier run: {failure}")
            raise self._custody.failure
        if inspect.isasyncgen(stream):
            await self._read_generator(stream)
        else:
            await super().read_source(open_stream, asynchronous=asynchronous)

    async def _read_backlog(self) -> None:
        """Including what the readers of closed runs are about to receive, which keeps the items in order."""
        while True:
            await self._wait_for_room()
            stragglers = self._custody.backlog.stragglers.copy()
            with backlog.lock:  # Or the run could close while the item is in neither place.
                if not self._stopped and (found := self._custody.backlog.pop()):
                    self.put([self._detach(found.pop(), 0)])
                    continue
            if self._stopped or not stragglers:
                return
            await completion(stragglers.pop())

    async def _read_generator(self, stream: AsyncGenerator[Any, Any]) -> None:
        """In a task that may outlive the run, since cancelling a generator's `anext` would end it."""
        kept = self._custody.backlog
        if kept.loop is not None and kept.loop.is_closed():
            raise Error(
                "this async generator was closed along with the event loop of an earlier run, so its other "
                "items cannot be read. Open all its runs on one loop"
            )
        kept.loop, items = kept.loop or self._loop, _Unowned(stream)
        task = self._loop.create_task(self.read_stream(items), name="headrace stream")

        def finished(_: object) -> None:
            if not task.cancelled() and (task.exception() or items.has_ended()):
                kept.loop = None

        task.add_done_callback(finished)
        try:
            await asyncio.wait([task])
            task.result()
        finally:
            if not task.done():
                self._stop()
            self._make_room()
            items.cancel_once_unused(task)

    async def read_stream(self, stream: Any, *, on_loop: bool = True) -> None:
        """The last call of the stream may return after the run has closed."""
        custody = self._custody
        custody.reader = reader = Future[None]()
        try:
            await super().read_stream(stream, on_loop=on_loop)
        except Exception as error:
            if self._is_generator:  # It has now ended, which the next run must not take for the data's end.
                custody.failure = error
            raise
        finally:
            if custody.closed:
                custody.hand_in_late()
            reader.set_result(None)


class _Unowned:
    """Iterates over an async generator without keeping it alive, and without closing it."""

    def __init__(self, generator: AsyncGenerator[Any, Any]) -> None:
        self._generator: Callable[[], Any] = weakref.ref(generator)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Any:
        return anext(self._generator())

    def has_ended(self) -> bool:
        return getattr(self._generator(), "ag_frame", None) is None

    def cancel_once_unused(self, task: asyncio.Task[None]) -> None:
        """Cancel the task that waits for the generator's next item, once no run could ever get that item."""
        if sys.getrefcount(self._generator()) <= 2:  # The pending `anext`'s reference, and the argument.
            task.cancel()
        elif not task.done():
            task.get_loop().call_later(_UNUSED_SECONDS, self.cancel_once_unused, task)
