"""The lister, the first stage: it lists the ids of an indexed source, or reads the items of a stream."""

import asyncio
import functools
import inspect
import itertools
import math
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import anyio
import numpy as np

from headrace.batch import ID, RECEIPT, ROW_WIDTH, Batch, rows_of
from headrace.formats.columns import SCALARS
from headrace.formats.errors import Error
from headrace.memory.arena import Slab, Slot
from headrace.runtime import backlog
from headrace.runtime.backlog import Custody
from headrace.runtime.chunk import Chunk, bytes_per_item, detached, new_rows, size_of
from headrace.runtime.failure import Failure, raisable
from headrace.runtime.graph import Chunks, Context, Shared, Stage, helpers
from headrace.runtime.ledger import Demand, Window
from headrace.runtime.order import Order
from headrace.runtime.stats import Stopwatch
from headrace.runtime.step import NO_ROWS, Executor, Job, Result, Step
from headrace.runtime.tuning import ChunkTuner, next_cut
from headrace.runtime.waiting import call_soon, completion, in_thread
from headrace.transforms.random import Keys, derive
from headrace.workers.inherited import worker_number
from headrace.workers.seeding import Saved, Seeder, no_entropy

_BLOCK_ROWS, _BLOCK_CHUNKS, _MOST_ROWS = (
    1024,
    8,
    16384,
)  # Rows are listed ahead, since each call has a fixed cost.
_CLEANUP_SECONDS = 0.5
_UNUSED_SECONDS = 0.05  # How often a read that outlives its run checks whether the stream is still in use.
_TURN_ITEMS = 1024  # An iterator that never waits still gives the loop a turn this often.
_REPLY_SECONDS = 0.02  # A slow stream's items are sent on after this long, however few they are.


class Frontier(NamedTuple):
    """For a source of unknown length. It is listed as if it were endless, until a scan finds its end."""

    covers: Callable[[int], bool]
    """Scans past an id. True if the source goes on so far that the true order agrees up to that id."""
    true_order: Callable[[], Order]


class Lister(Stage):
    def __init__(self, order: Order, batch: int, frontier: Frontier | None = None) -> None:
        """Chunks are cut to line up with batches of `batch` samples."""
        super().__init__("lister")
        self.order, self._batch, self.frontier = order, batch, frontier

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        if context.resumed and self.frontier is not None:
            self.order, self.frontier = await in_thread(self.frontier.true_order), None
        order, start = (
            self.order.resume(context.epoch, context.cursor) if context.resumed else (self.order, 0)
        )
        budget, end, frontier = context.shared.budget, order.length, self.frontier
        position = block_start = start
        block: Chunk | None = None
        window = (ledger := context.shared.ledger).windows.get(self)
        while end is None or position < end:
            await budget.admit(self.meter.blocked)
            await outbox.room()
            room = math.inf if window is None else await window.wait_for_room(self.meter.blocked)
            count = next_cut(position - start, int(min(budget.rows, room)), self._batch)
            count = count if end is None else min(count, end - position)
            if block is None or position + count > block_start + len(block):
                # A user's function may be slow, and should not be asked about epochs that are far off.
                ahead = 0 if order.calls_user else max(_BLOCK_ROWS, min(_BLOCK_CHUNKS * count, _MOST_ROWS))
                stop = position + max(ahead // count, 1) * count
                work = functools.partial(self._list, order, context, position, min(stop, end or stop))
                block, block_start = await in_thread(work) if order.slow else work(), position
                last = int(block.rows[:, ID].max()) if frontier else 0
                if frontier and not await in_thread(functools.partial(frontier.covers, last)):
                    order, frontier, block = await in_thread(frontier.true_order), None, None
                    self.order, self.frontier, end = order, None, order.length
                    continue
            chunk = block[position - block_start : position - block_start + count]
            chunk.item_bytes = budget.row_bytes
            if window is not None:
                chunk.rows[:, RECEIPT] = ledger.issue(window, count, context.shared.scopes)
            outbox.put(chunk)
            self.meter.works[0].items += count
            position += count
        context.listed.set()

    def _list(self, order: Order, context: Context, start: int, stop: int) -> Chunk:
        started = time.perf_counter()
        epochs, positions = np.full(stop - start, context.epoch), np.arange(start, stop)
        block = Chunk(order.rows(epochs, positions), np.column_stack(order.cursors(epochs, positions)))
        self.meter.add((0, seconds := time.perf_counter() - started))  # Items count when they are sent.
        if not order.slow:
            context.shared.budget.held_loop("lister", len(block), seconds)
        return block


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
        self._waiting = self._ended = self._stopped = False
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
        return len(self._items) >= (1 if self._weight > self._byte_limit else self._wanted)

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
            self._stopped |= not finished.is_set()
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


class _CountedFeed(Feed):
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

    def _is_full(self) -> bool:
        if self._limited and self.room() <= 0:
            self._window.waiters.add(self._on_room)
            if self.room() <= 0:  # The consumer's thread may have settled a receipt just now.
                return True
        return super()._is_full()

    def _pop(self, most: int) -> list[Any]:
        count = min(most, len(self._items))
        self.receipts = self._shared.ledger.issue(self._window, count, self._shared.scopes)
        return super()._pop(count)


class _OneShotFeed(_CountedFeed):
    """Reads a one-shot stream's backlog, then the stream. It leaves the stream fit for the next run."""

    def __init__(self, context: Context, custody: Custody, most: float) -> None:
        """It takes no more than `most` items."""
        super().__init__(0, context, custody, copies=True)
        self._custody, self._items, self._left = custody, custody.taken, most
        self._stopped, self._is_generator = not most, False
        self._restart = custody.restart[: int(min(len(custody.restart), custody.limit, most))]

    async def take(self, wanted: Callable[[], int]) -> list[Any]:
        if self._restart:
            await self._refuse_restart()
        return await super().take(wanted)

    async def _refuse_restart(self) -> None:
        """Hold the first items back for as long as they are those that the stream began with before."""
        hashes, self._restart = self._restart, []
        for count, expected in enumerate(hashes, 1):
            self._wanted, self._weight = count, 0
            self._make_room()
            await self._wait_for_items(count)
            with backlog.lock:
                if len(self._items) < count or self._custody.hash(self._items[count - 1]) != expected:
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
            return super()._pop(most)

    def _is_full(self) -> bool:
        self._stopped |= self._custody.closed
        return super()._is_full()

    def _add(self, item: Any) -> None:
        super()._add(item)
        self._left -= 1
        if self._left <= 0:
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
                if not (self._stopped or self._custody.closed) and (found := self._custody.backlog.pop()):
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
            self._stopped |= not task.done()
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


def numbered(items: list[Any], seed: Keys, epoch: int | list[int], first: int) -> Chunk:
    """A chunk of a stream's items, numbered from `first`. Batches from a pipeline keep their rows."""
    ids = np.arange(first, first + len(items))
    chunk = Chunk(
        new_rows(seed, epoch, ids), ids[:, None] + 1, items, item_bytes=bytes_per_item(items, len(items))
    )
    if all(type(item) is Batch and len(rows_of(item)) for item in items):
        chunk.members = [rows_of(item) for item in items]
    return chunk


class StreamLister(Stage):
    summary = "lister: reads the stream in order"
    counts = True
    demand: Demand

    def __init__(self, source: Any, seed: Keys, tuner: ChunkTuner) -> None:
        super().__init__("lister")
        self.source, self._seed, self._tuner = source, seed, tuner

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, position, counted = context.shared.budget, context.count, 0.0
        if reader := context.shared.stream_readers.get(id(self.source)):
            request = PullRequest(id(self), int(derive(self._seed, context.epoch).item()), context.replayed)
            feed, asynchronous = self._feed(0, context, copies=False), True
            room = feed.room if isinstance(feed, _CountedFeed) else None
            opener = partial(pulled, reader, request, context.shared, room)
        else:
            feed = self._feed(context.replayed, context, copies=True)
            opener, asynchronous = partial(stream_of, self.source), is_asynchronous(self.source)
        await budget.admit(self.meter.blocked)
        async with helpers() as tasks:
            tasks.start_soon(lambda: feed.fill(opener, asynchronous=asynchronous))
            while items := await feed.take(lambda: budget.rows):
                chunk = numbered(items, self._seed, context.epoch, position)
                if isinstance(feed, _CountedFeed):
                    chunk.rows[:, RECEIPT] = feed.receipts
                self._tuner.observe(len(items), 0, chunk.item_bytes)
                budget.revise()
                chunk.item_bytes = budget.row_bytes
                position += len(items)
                self.meter.add((len(items), seconds := feed.reading.seconds - counted))
                counted += seconds
                await outbox.send(chunk)
                del items, chunk
                await budget.admit(self.meter.blocked)
        context.listed.set()

    def _feed(self, skip: int, context: Context, *, copies: bool) -> Feed:
        shared = context.shared
        if (window := shared.ledger.windows.get(self)) is None:
            return Feed(skip, shared.budget.byte_limit(2), copies=copies)
        if isinstance(window, Custody):
            return _OneShotFeed(context, window, self.demand.most if shared.on_error == "raise" else math.inf)
        return _CountedFeed(skip, context, window, copies=copies)


def stream_of(source: Any) -> Any:
    if is_pipeline(source):  # A plain loop over it would be its next epoch, which no state could name.
        return source._epoch(0)
    return source if hasattr(source, "__iter__") or hasattr(source, "__aiter__") else source()


def is_pipeline(source: Any) -> bool:
    return any(kind.__module__ == "headrace.pipeline" for kind in type(source).__mro__)


def is_one_shot(source: Any) -> bool:
    return hasattr(source, "__next__") or hasattr(source, "__anext__")


def is_asynchronous(source: Any) -> bool:
    return hasattr(source, "__aiter__") or inspect.isasyncgenfunction(source)


class PullRequest(NamedTuple):
    lister: int
    """The `id` of the lister that asks, since a mix may read one source in two places."""
    seed: int
    position: int
    wanted: int = 1


@dataclass
class _Bookmark:
    seed: int
    position: int
    items: Iterator[Any]
    generators: Saved


class Pull(Step):
    """Reads a stream in a worker, where the global random generators can be seeded for it.

    Its one row is a request. It answers with some items, whether the stream has ended, and any Failure.
    Asked for another position than where it stopped, it starts the epoch again and reads up to there. A
    resumed run, and a worker that replaces a dead one, therefore give the same items.
    """

    runs_user_code = True

    def __init__(self, source: Any) -> None:
        self.name = f"the stream {getattr(source, '__name__', type(source).__name__)}"
        self._source = source
        self._seeder = Seeder(source)
        self._bookmarks: dict[int, _Bookmark] = {}

    def prepare(self) -> None:
        self._seeder.look()

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        items: list[Any] = []
        with self._seeder.saved(), no_entropy():
            try:
                ended, failure = self._read(chunk.data[0], items), None
            except Exception as error:
                ended, failure = True, Failure(error, self.name)
        return chunk.holding([(items, ended, failure)])

    def _read(self, request: PullRequest, items: list[Any]) -> bool:
        mark = self._bookmarks.pop(request.lister, None)
        if mark is not None and (mark.seed, mark.position) == (request.seed, request.position):
            mark.generators.restore()
            iterator = mark.items
        else:
            del mark  # The old iterator's clean-up may draw, so it must run before the seeding.
            self._seeder.seed(request.seed)
            if hasattr(stream := stream_of(self._source), "__aiter__") and not hasattr(stream, "__iter__"):
                if worker_number() is None:  # The stream may belong to the caller's loop.
                    items.append(_OnLoop(stream))
                    return True
                stream = _blocking(stream)
            iterator = itertools.islice(stream, request.position, None)
        deadline = time.monotonic() + _REPLY_SECONDS
        for item in iterator:
            items.append(detached(item))  # The stream may fill one array again and again.
            if len(items) == request.wanted or time.monotonic() > deadline:
                position = request.position + len(items)
                generators = self._seeder.saved()
                self._bookmarks[request.lister] = _Bookmark(request.seed, position, iterator, generators)
                return False
        return True


def _blocking(stream: AsyncIterable[Any]) -> Iterator[Any]:
    loop, items = asyncio.new_event_loop(), aiter(stream)
    try:
        while True:
            yield loop.run_until_complete(anext(items))
    except StopAsyncIteration:
        return
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


class _OnLoop(NamedTuple):
    """In place of the items, a stream that turned out to be asynchronous."""

    stream: AsyncIterable[Any]


async def pulled(
    reader: Executor, request: PullRequest, shared: Shared, room: Callable[[], float] | None
) -> AsyncIterator[Any]:
    """The items of the stream that `reader` pulls, from the position that `request` names.

    Given a `room`, it pulls only when it is asked for an item, and no more items than that.
    """

    def submit() -> Future[Result]:
        rows = np.zeros((1, ROW_WIDTH), np.int64)
        wanted = int(min(shared.budget.rows, max(room(), 1) if room else math.inf))
        chunk = Chunk(rows, NO_ROWS, [request._replace(wanted=wanted)])
        return reader.submit(chunk, Slot(Slab(shared.arena, 1), 0, 1, None))

    future, ended = submit(), False
    try:
        while not ended:
            await completion(future)
            items, ended, failure = future.result().chunk.data[0]
            if not ended:
                request = request._replace(position=request.position + len(items))
            if not ended and not room:  # The worker reads on while these are handed over.
                future = submit()
            if items and type(items[0]) is _OnLoop:
                numbers = itertools.count()
                async for item in items.pop().stream:
                    if next(numbers) >= request.position:
                        yield detached(item)
            for item in items:
                yield item
            if not ended and room:
                future = submit()
        if failure is not None:
            raise raisable(failure.error)
    finally:
        future.cancel()
