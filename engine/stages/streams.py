"""Streams: the lister of an iterable source, and the feed that turns any iterable into chunks."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable
from functools import partial
from typing import Any

import anyio
import numpy as np

from headrace.batch import Batch, rows_of
from headrace.formats.columns import SCALARS
from headrace.runtime.budget import ChunkTuner
from headrace.runtime.chunk import Chunk, bytes_per_item, detached, new_rows, size_of
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Chunks, Context, Stage, helpers
from headrace.runtime.stats import Stopwatch
from headrace.stages.seeded_stream import Request, is_asynchronous, pulled, stream_of
from headrace.transforms.random import Keys, derive
from headrace.waking import call_soon

_CLEANUP_SECONDS = 0.5
_TURN_ITEMS = 1024  # An iterator that never waits still gives the loop a turn this often.


class Feed:
    """Gathers a stream's items while the stage is busy. A slow stream's come one by one, with no delay."""

    def __init__(self, skip: int, byte_limit: int, *, copies: bool) -> None:
        """It gathers no more once it holds `byte_limit` bytes.

        It `copies` the items of a source, which may fill one array again and again, or keep what it yields.
        """
        self._copies = copies
        self.reading = Stopwatch()
        self._skip, self._wanted = skip, 1
        self._allowance, self._weight = byte_limit, 0
        self._loop = asyncio.get_running_loop()
        self._items: deque[Any] = deque()
        self._arrived, self._room, self._room_for_thread = asyncio.Event(), asyncio.Event(), threading.Event()
        self._hungry = self._ended = self._stopped = False
        self._error: Exception | None = None

    async def take(self, wanted: Callable[[], int]) -> list[Any]:
        """Up to `wanted()` items. None only at the end."""
        self._wanted = wanted()
        while True:
            self._arrived.clear()
            self._hungry = True  # Before looking, so that a thread that adds one now will wake us.
            ended = self._ended
            if self._items or ended:
                break
            await self._arrived.wait()
        self._hungry = False
        self._wanted = wanted()  # During the wait, a later stage may have found that they grow heavy.
        items = [self._items.popleft() for _ in range(min(self._wanted, len(self._items)))]
        if not self._items:
            self._weight = 0
        self._room.set()
        self._room_for_thread.set()
        if not items and self._error is not None:
            raise self._error
        return items

    def _is_full(self) -> bool:
        return len(self._items) >= (1 if self._weight > self._allowance else self._wanted)

    def _add(self, item: Any) -> None:
        if self._skip:
            self._skip -= 1
            return
        if type(item) not in SCALARS:
            self._weight += size_of(item)
        self._items.append(detached(item) if self._copies else item)
        if self._hungry:
            self._hungry = False
            call_soon(self._loop, self._arrived.set)

    async def fill(self, open_stream: Callable[[], Any], *, asynchronous: bool) -> None:
        """Read the stream to its end. One that may block gets a thread, which opens it too."""
        try:
            stream = open_stream() if asynchronous else await self._fill_on_thread(open_stream)
            if stream is not None:
                await self._fill_on_loop(stream)
        except (Exception, SystemExit) as error:
            self._error = raisable(error)
        except asyncio.CancelledError as error:
            self._error = raisable(error)  # Seen only if the stream cancelled itself.
            raise
        finally:
            self._ended = True
            self._arrived.set()

    async def _fill_on_loop(self, stream: AsyncIterable[Any]) -> None:
        iterator, count = aiter(stream), 0
        try:
            while True:
                with self.reading:
                    try:
                        self._add(await anext(iterator))
                    except StopAsyncIteration:
                        return
                if (count := count + 1) % _TURN_ITEMS == 0:
                    await asyncio.sleep(0)
                while self._is_full():
                    self._room.clear()
                    await self._room.wait()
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


def numbered(items: list[Any], seed: Keys, epoch: int, first: int) -> Chunk:
    """A chunk of a stream's items, numbered from `first`. Batches of a pipeline's keep their rows."""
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

    def __init__(self, source: Any, seed: Keys, tuner: ChunkTuner) -> None:
        super().__init__("lister")
        self._source, self._seed, self._tuner = source, seed, tuner

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        budget, position, counted = context.shared.budget, context.count, 0.0
        byte_limit = budget.byte_limit(2)
        if reader := context.shared.stream_readers.get(id(self._source)):
            seed = int(derive(self._seed, context.epoch).item())
            feed, asynchronous = Feed(0, byte_limit, copies=False), True
            opener = partial(pulled, reader, Request(id(self), seed, context.replayed), context.shared)
        else:
            feed, asynchronous = (
                Feed(context.replayed, byte_limit, copies=True),
                is_asynchronous(self._source),
            )
            opener = partial(stream_of, self._source)
        await budget.admit(self.meter.blocked)
        async with helpers() as tasks:
            tasks.start_soon(lambda: feed.fill(opener, asynchronous=asynchronous))
            while items := await feed.take(lambda: budget.rows):
                chunk = numbered(items, self._seed, context.epoch, position)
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
