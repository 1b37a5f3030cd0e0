"""Reading a stream in a worker, where the global random generators can be seeded for it."""

import asyncio
import inspect
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace.memory.arena import Slab, Slot
from headrace.runtime.chunk import Chunk, detached
from headrace.runtime.failure import Failure, raisable
from headrace.runtime.graph import Shared
from headrace.runtime.step import NO_ROWS, Executor, Job, Result, Step
from headrace.waking import completion
from headrace.workers.inherited import worker_number
from headrace.workers.seeding import Saved, Seeder, no_entropy

_REPLY_SECONDS = 0.02  # A slow stream's items are sent on after this long, however few they are.


def stream_of(source: Any) -> Any:
    if is_pipeline(source):  # A plain loop over it would be its next epoch, which no state could name.
        return source._epoch(0)
    return source if hasattr(source, "__iter__") or hasattr(source, "__aiter__") else source()


def is_pipeline(source: Any) -> bool:
    return any(kind.__module__ == "headrace.pipeline" for kind in type(source).__mro__)


def is_asynchronous(source: Any) -> bool:
    return hasattr(source, "__aiter__") or inspect.isasyncgenfunction(source)


class Request(NamedTuple):
    lister: int
    """Who asks. A mix may read one source in two places."""
    seed: int
    """The epoch's."""
    position: int
    wanted: int = 1


@dataclass
class _Bookmark:
    seed: int
    position: int
    items: Iterator[Any]
    generators: Saved


class Pull(Step):
    """Answers a request with some items, whether the stream has ended, and the Failure that ended it.

    Asked for any other place than where it stopped, it starts the epoch again and reads up to there. So a
    resumed run, and a worker that replaces a dead one, give the same items.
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

    def _read(self, request: Request, items: list[Any]) -> bool:
        mark = self._bookmarks.pop(request.lister, None)
        if mark is not None and (mark.seed, mark.position) == (request.seed, request.position):
            mark.generators.restore()
            iterator = mark.items
        else:
            del mark  # Its clean-up may draw, so that comes before the seeding.
            self._seeder.seed(request.seed)
            if hasattr(stream := stream_of(self._source), "__aiter__") and not hasattr(stream, "__iter__"):
                if worker_number() is None:  # It may belong to the caller's loop.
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


async def pulled(reader: Executor, request: Request, shared: Shared) -> AsyncIterator[Any]:
    """The items of the stream that `reader` pulls, from the place that `request` names."""

    def submit() -> Future[Result]:
        chunk = Chunk(np.zeros((1, 4), np.int64), NO_ROWS, [request._replace(wanted=shared.budget.rows)])
        return reader.submit(chunk, Slot(Slab(shared.arena, 1), 0, 1, None))

    future, ended = submit(), False
    try:
        while not ended:
            await completion(future)
            items, ended, failure = future.result().chunk.data[0]
            if not ended:  # The worker reads on while these are handed over.
                request = request._replace(position=request.position + len(items))
                future = submit()
            if items and type(items[0]) is _OnLoop:
                numbers = itertools.count()
                async for item in items.pop().stream:
                    if next(numbers) >= request.position:
                        yield detached(item)
            for item in items:
                yield item
        if failure is not None:
            raise raisable(failure.error)
    finally:
        future.cancel()
