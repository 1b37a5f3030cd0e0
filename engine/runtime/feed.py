"""Reading a stream, on the loop or on a thread, into a buffer that a stage takes its chunks from."""

import asyncio
import inspect
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import anyio
import numpy as np

from headrace.formats.columns import SCALARS
from headrace.formats.errors import Error
from headrace.runtime import backlog
from headrace.runtime.backlog import Custody
from headrace.runtime.chunk import detached, size_of
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Context
from headrace.runtime.ledger import Window
from headrace.runtime.stats import Stopwatch
from headrace.runtime.waiting import call_soon, completion

_CLEANUP_SECONDS = 0.5
_UNUSED_SECONDS = 0.05  # How often a read that outlives its run checks whether the stream is still in use.
_TURN_ITEMS = 1024  # An iterator that never waits still gives the loop a turn this often.


class Feed:
    """The buffer that every stream is read through: an iterable, a worker's replies, or a custom stage.

    It gathers items while the stage is busy: a quick stream makes large chunks, and a slow one has no delay.
    """

    def __init__(self, skip: int, byte_limit: int, *, copies: bool) -> None:
        """It gathers no more once it holds `byte_limit` bytes.

        It `copies` the items of a source, which may fill one array again and again, or keep what it yields.
        """
        self._copies = copies
        self.reading = Stopwatch()
        self._skip, self._wanted = skip, 1
        self._byte_limit, self._weight = byte_limit, 0
        self._loop = asyncio.get_running_loop()
        self._items: deque[Any] = deque()
        self._arrived, self._room, self._room_for_thread = asyncio.Event(), asyncio.Event(), threading.Event()
        self._waiting = self._ended = self._stopped = self._limited = False
        self._error: Exception | None = None

    async def take(self, wanted: Callable[[], int]) -> list[Any]:
        """Up to `wanted()` items. The list is empty only at the stream's end."""
        self._wanted = wanted()
        await self._wait_for_items(1)
        self._wanted = wanted()  # During the wait, a later stage may have found the items large.
        items = self._pop(self._wanted)
        if not self._items:
            self._weight = 0
        self._make_room()
        if not items and self._error is not None:
            raise self._error
        return items

    async def _wait_for_items(self, count: int) -> None:
        """Or for the stream's end."""
        while True:
            self._arrived.clear()
            self._waiting = True  # Set before the check, so that a thread that adds an item now wakes us.
            ended = self._ended
            if len(self._items) >= count or ended:
                break
            await self._arrived.wait()
        self._waiting = False

    def _pop(self, most: int) -> list[Any]:
        return [self._items.popleft() for _ in range(min(most, len(self._items)))]

    def _make_room(self) -> None:
        self._room.set()
        self._room_for_thread.set()

    async def _wait_for_room(self) -> None:
        while self._is_full() and not self._stopped:
            self._room.clear()
            await self._room.wait()

    def _is_full(self) -> bool:
        if self._limited and self._is_at_limit():
            return True
        return len(self._items) >= (1 if self._weight > self._byte_limit else self._wanted)

    def _is_at_limit(self) -> bool:
        """For a subclass that sets `_limited`. Checking that first spares a call for each item."""
        return False

    def _add(self, item: Any) -> None:
        if self._skip:
            self._skip -= 1
            return
        if type(item) not in SCALARS:
            self._weight += size_of(item)
        self._items.append(detached(item) if self._copies else item)
        if self._waiting:
            self._waiting = False
            call_soon(self._loop, self._arrived.set)

    async def fill(self, open_stream: Callable[[], Any], *, asynchronous: bool) -> None:
        """Read the stream to its end. One that may block gets a thread, which opens it too."""
        try:
            await self._read(open_stream, asynchronous=asynchronous)
        except (Exception, SystemExit) as error:
            self._error = raisable(error)
        except asyncio.CancelledError as error:
            if not self._stopped:  # Or a reader that outlives the run would keep the traceback's frames.
                self._error = raisable(error)  # Seen only if the stream cancelled itself.
            raise
        finally:
            self._ended = True
            self._arrived.set()

    async def _read(self, open_stream: Callable[[], Any], *, asynchronous: bool) -> None:
        stream = open_stream() if asynchronous else await self._fill_on_thread(open_stream)
        if stream is not None:
            await self._fill_on_loop(stream)

    async def _fill_on_loop(self, stream: AsyncIterable[Any]) -> None:
        iterator, count = aiter(stream), 0
        try:
            await self._wait_for_room()
            while not self._stopped:
                with self.reading:
                    try:
                        self._add(await anext(iterator))
                    except StopAsyncIteration:
                        return
                if (count := count + 1) % _TURN_ITEMS == 0:
                    await asyncio.sleep(0)
                if self._is_full():
                    await self._wait_for_room()
        finally:
            if inspect.isasyncgen(iterator):
                with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                    await iterator.aclose()

    async def _fill_on_thread(self, open_stream: Callable[[], Any]) -> Any:
        """Returns the stream unread if it turns out to be asynchronous."""
        outcome: list[Any] = []
        finished = asyncio.Event()

        def read() -> None:
            try:
                with self.reading:
                    stream = open_stream()
                if not hasattr(stream, "__aiter__"):
                    self._read_blocking(stream)
                    stream = None
                outcome.append(stream)
            except BaseException as error:
                outcome.append(raisable(error))
            call_soon(self._loop, finished.set)

        # A daemon, because a stream that blocks for ever must not keep the program from ending.
        thread = threading.Thread(target=read, name="headrace stream", daemon=True)
        thread.start()
        try:
            await finished.wait()
        finally:
            if not finished.is_set():
                self._stopped = True
            self._room_for_thread.set()
            with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                await finished.wait()
                thread.join()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def _read_blocking(self, stream: Any) -> None:
        iterator, end = iter(stream), object()
        while not self._stopped:
            with self.reading:
                while not self._is_full() and not self._stopped:
                    if (item := next(iterator, end)) is end:
                        return
                    self._add(item)
                    del item
            self._room_for_thread.clear()
            if self._is_full() and not self._stopped:
                self._room_for_thread.wait()


class CountedFeed(Feed):
    """Reads a source only while its window has room, and gives the items their receipts."""

    def __init__(self, skip: int, context: Context, window: Window, *, copies: bool) -> None:
        super().__init__(skip, context.shared.budget.byte_limit(2), copies=copies)
        self._shared = weakref.proxy(context.shared)  # A reader that outlives the run must not keep it alive.
        self._window, self._limited = window, window.limit < math.inf
        self._on_room = partial(call_soon, self._loop, self._make_room)
        self.receipts = np.empty(0, np.int64)
        """Those of the items that `take` gave last."""

    def room(self) -> float:
        # In this order, an item that gets its receipt meanwhile is counted twice, and is never missed.
        return -len(self._items) + self._window.room()

    def _is_at_limit(self) -> bool:
        if self.room() > 0:
            return False
        self._window.waiters.add(self._on_room)
        return self.room() <= 0  # The consumer's thread may have settled a receipt just now.

    def _pop(self, most: int) -> list[Any]:
        count = min(most, len(self._items))
        self.receipts = self._shared.ledger.issue(self._window, count, self._shared.scopes)
        return super()._pop(count)


class OneShotFeed(CountedFeed):
    """Reads a one-shot stream's backlog, then the stream. It leaves the stream fit for the next run."""

    def __init__(self, context: Context, custody: Custody, most: float) -> None:
        """It takes no more than `most` items."""
        super().__init__(0, context, custody, copies=True)
        self._custody, self._items, self._left = custody, custody.taken, most
        self._limited |= most < math.inf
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
            return self._custody.hash(self._items[place]) if place < len(self._items) else None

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

    def _is_at_limit(self) -> bool:
        with backlog.lock:
            if len(self._items) >= self._left:
                self._stop()
        return self._stopped or super()._is_at_limit()

    def _stop(self) -> None:
        self._stopped = True

    async def _read(self, open_stream: Callable[[], Any], *, asynchronous: bool) -> None:
        await self._read_backlog()
        if self._stopped:
            return
        stream, kept = open_stream(), self._custody.backlog
        self._is_generator = inspect.isgenerator(stream) or inspect.isasyncgen(stream)
        if (failure := kept.failure) is not None:
            kept.failure, self._custody.failure = (
                None,
                Error(f"the stream failed in an earlier run: {failure}"),
            )
            raise self._custody.failure
        if inspect.isasyncgen(stream):
            await self._read_generator(stream)
        else:
            await super()._read(open_stream, asynchronous=asynchronous)

    async def _read_backlog(self) -> None:
        """Including what the readers of closed runs are about to receive, which keeps the items in order."""
        while True:
            await self._wait_for_room()
            stragglers = self._custody.backlog.stragglers.copy()
            with backlog.lock:  # Or the run could close while the item is in neither place.
                if not self._stopped and (found := self._custody.backlog.pop(self._custody.begun)):
                    self._add(found.pop())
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
        task = self._loop.create_task(self._fill_on_loop(items), name="headrace stream")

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

    async def _fill_on_loop(self, stream: AsyncIterable[Any]) -> None:
        with self._calls():
            await super()._fill_on_loop(stream)

    def _read_blocking(self, stream: Any) -> None:
        with self._calls():
            super()._read_blocking(stream)

    @contextmanager
    def _calls(self) -> Iterator[None]:
        """Around all the calls of the stream. The last of them may return after the run has closed."""
        custody = self._custody
        custody.reader = reader = Future[None]()
        try:
            yield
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
