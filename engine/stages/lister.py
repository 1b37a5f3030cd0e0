"""The lister, the first stage: it lists the ids of an indexed source, or reads the items of a stream."""

import asyncio
import inspect
import math
import time
from collections.abc import AsyncIterable, Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from headrace.batch import ID, RECEIPT, ROW_WIDTH, Batch, rows_of
from headrace.memory.arena import Slab, Slot
from headrace.runtime.backlog import Custody
from headrace.runtime.chunk import Chunk, bytes_per_item, new_rows
from headrace.runtime.cursor import Deferred, column
from headrace.runtime.failure import Failure, raisable
from headrace.runtime.feed import Feed, OneShotFeed, Reader
from headrace.runtime.graph import Chunks, Context, Stage, helpers
from headrace.runtime.ledger import Demand
from headrace.runtime.order import Order
from headrace.runtime.step import NO_ROWS, Job, Step
from headrace.runtime.tuning import ChunkTuner, next_cut
from headrace.runtime.waiting import completion, in_thread, without_loop
from headrace.stages.checksum import Checksum
from headrace.transforms.random import Keys, derive
from headrace.workers.inherited import worker_number
from headrace.workers.seeding import Saved, Seeder, no_entropy
from headrace.yielded import Watch

# Rows are listed ahead, since each call has a fixed cost.
_BLOCK_ROWS, _BLOCK_CHUNKS, _MOST_ROWS = 1024, 8, 16384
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
                work = partial(self._list, order, context, position, min(stop, end or stop))
                block, block_start = await in_thread(work) if order.slow else work(), position
                last = int(block.rows[:, ID].max()) if frontier else 0
                if frontier and not await in_thread(partial(frontier.covers, last)):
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
        outbox.end_cursor = order.end_cursor
        context.listed.set()

    def _list(self, order: Order, context: Context, start: int, stop: int) -> Chunk:
        started = time.perf_counter()
        epochs, positions = np.full(stop - start, context.epoch), np.arange(start, stop)
        block = Chunk(order.rows(epochs, positions), np.column_stack(order.cursors(epochs, positions)))
        self.meter.add((0, seconds := time.perf_counter() - started))  # Items count when they are sent.
        if not order.slow:
            context.shared.budget.held_loop("lister", len(block), seconds)
        return block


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

    def __init__(self, source: Any, seed: Keys, tuner: ChunkTuner, path: Sequence[int]) -> None:
        super().__init__("lister")
        self.source, self._seed, self._tuner = source, seed, tuner
        self._key = ".".join(map(str, ["stream", *path]))  # Its name in a state.

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, position, counted = context.shared.budget, context.count, 0.0
        checksum = Checksum(self._key, context.epoch)
        # On a thread, chance decides whether a delivery falls between two items.
        deliveries = context.shared.deliveries if is_asynchronous(self.source) else lambda: 0
        if isinstance(window := context.shared.ledger.windows.get(self), Custody):
            most = self.demand.most if context.shared.on_error == "raise" else math.inf
            feed: Feed = OneShotFeed(context, Watch("the stream", deliveries, window.notice), window, most)
        else:
            feed = Feed(context, Watch("the stream", deliveries), context.replayed, window)
            feed.on_read = checksum.add
        await budget.admit(self.meter.blocked)
        async with helpers() as tasks:
            tasks.start_soon(lambda: feed.fill(self._read(feed, checksum, context)))
            while items := await feed.take(lambda: budget.rows):
                chunk = numbered(items, self._seed, context.epoch, position)
                if context.shared.replays:
                    checksum.check(context.shared.streams, ended=False)
                    counts = range(position + 1, position + len(items) + 1)
                    entries = map(Deferred, counts, repeat(checksum.note), repeat(False))
                    chunk.cursors = column(list(entries))[:, None]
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
        checksum.check(context.shared.streams, ended=True)
        context.listed.set()

    async def _read(self, feed: Feed, checksum: Checksum, context: Context) -> None:
        if (worker := context.shared.stream_readers.get(id(self.source))) is None:
            opener = partial(stream_of, self.source)
            return await feed.read_source(opener, asynchronous=is_asynchronous(self.source))
        seed, position = int(derive(self._seed, context.epoch).item()), context.replayed
        rest: Any = None

        async def pull(most: float) -> bool:
            nonlocal position, rest
            asked = id(self), seed, position, most, checksum
            request = Chunk(np.zeros((1, ROW_WIDTH), np.int64), NO_ROWS, [asked])
            future = worker.submit(request, Slot(Slab(context.shared.arena, 1), 0, 1, int(feed.byte_limit)))
            try:
                await completion(future)
            finally:
                future.cancel()
            items, rest, copy = future.result().chunk.data[0]
            checksum.adopt(copy)
            feed.put(items)
            position += len(items)
            return rest is True

        await feed.pump(pull)
        if isinstance(rest, Failure):
            raise raisable(rest.error)
        if hasattr(rest, "__aiter__"):
            await feed.read_stream(rest)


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


class Pull(Step):
    """Runs a `Reader` in a worker, where the global random generators can be seeded for the stream.

    Its one row is a request, with the arguments of `_read`. The reply is the items, that method's result and
    the checksum.

    Asked for another position than where it stopped, it starts the epoch again and reads up to there. A
    resumed run, and a worker that replaces a dead one, therefore give the same items.
    """

    runs_user_code = True

    def __init__(self, source: Any) -> None:
        self.name = f"the stream {getattr(source, '__name__', type(source).__name__)}"
        self._source, self._seeder, self._watch = source, Seeder(source), Watch("the stream")
        # By lister, since a mix may read one source twice: the seed, position, iterator and generators.
        self._paused: dict[int, tuple[int, int, Iterator[Any], Saved]] = {}

    def prepare(self) -> None:
        self._seeder.look()

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        reader = Reader(0, job.byte_limit or math.inf, self._watch)
        *asked, checksum = chunk.data[0]
        reader.on_read = checksum.add
        with self._seeder.saved(), no_entropy():
            try:
                rest = self._read(reader, checksum, *asked)
            except Exception as error:
                rest = Failure(error, self.name)
            self._seeder.report_draws()
        return chunk.holding([(list(reader.items), rest, checksum)])

    def _read(
        self, reader: Reader, checksum: Checksum, lister: int, seed: int, position: int, most: float
    ) -> Any:
        """Whether the stream goes on. An async stream that only the loop can read is returned unread."""
        paused = self._paused.pop(lister, None)
        if paused and paused[:2] == (seed, position):
            iterator, generators = paused[2:]
            generators.restore()
            self._seeder.watch_draws()
        else:
            del paused  # The old iterator's clean-up may draw, so it must run before the seeding.
            self._seeder.seed(seed)
            if hasattr(stream := stream_of(self._source), "__aiter__") and not hasattr(stream, "__iter__"):
                if worker_number() is None:  # The stream may belong to the caller's loop.
                    return stream
                stream = _blocking(stream)
            iterator, reader.skip = iter(stream), position
            checksum.start_again()
        while not reader.items:  # An empty reply would restart the count of a worker's deaths at one item.
            if not without_loop(reader.read(iterator, most, seconds=_REPLY_SECONDS, awaited=False)):
                return False
        self._paused[lister] = seed, position + len(reader.items), iterator, self._seeder.saved()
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
