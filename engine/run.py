"""`Run`: the iterator that delivers a pipeline's items to the consumer."""

import asyncio
import os
import threading
import time
import warnings
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.batch import EPOCH, ID, MASK, ROW_WIDTH, SOURCE, Rows
from headrace.execution import Runtime
from headrace.formats.errors import Error, SampleError
from headrace.ops.shard import Shard
from headrace.plan.recipe import Recipe
from headrace.plan.state import run_state
from headrace.plan.text import name_of
from headrace.runtime.chunk import Chunk
from headrace.runtime.driver import OnCallersLoop, OnPrivateLoop
from headrace.runtime.epochs import Position
from headrace.runtime.ledger import receipts_of
from headrace.runtime.stats import Stats, summarise
from headrace.workers.launchers import usable_cpus, world

_YIELD_SECONDS = 0.001  # While items are ready, `async for` still yields to the event loop this often.


if TYPE_CHECKING:  # A default makes a bare `Pipeline` a valid annotation. `typing` has defaults from 3.13.
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


class Run(Generic[T_co]):
    """A running pipeline, which `Pipeline.open` makes. It closes itself when the data ends or an error comes.

    With `async with` and `async for`, the engine runs on your event loop. With `with` and `for`, it runs on
    a thread of its own.

    Raises:
        SampleError: A sample failed, and `on_error` did not let it through.
        Error: The run was used in both ways, or in a forked process.

    Example:
        >>> import asyncio
        >>> async def main():
        ...     async with hr.Pipeline(range(10, 15)).batch(3, last="pad").open() as run:
        ...         async for batch in run:
        ...             print(batch[run.mask], run.ids[run.mask])
        >>> asyncio.run(main())
        [10 11 12] [0 1 2]
        [13 14] [3 4]
    """

    _closes_at_end = True

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._driver: OnCallersLoop | OnPrivateLoop | None = None
        self._closed = False
        self._error: Exception | None = None
        self._reading, self._reading_async = threading.Lock(), asyncio.Lock()
        self._items: deque[T_co] = deque()  # The current chunk's undelivered items.
        self._chunk: Chunk | None = None  # Its rows and cursors only, so delivered items can be freed.
        self._receipts: list[int] = []  # Its items' receipts, if the run keeps a ledger.
        self._last: tuple[Chunk, int] | None = None  # The chunk and index of the last item delivered.
        self._fetched_at = self._yielded_at = self._waiting = self._working = 0.0

    def __enter__(self) -> Self:
        self._drive(OnPrivateLoop)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await self._drive(OnCallersLoop).started()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _drive(self, kind: Any) -> Any:
        if self._driver is None:
            if self._closed:
                raise Error("this run is closed. Open the pipeline again")
            _warn_if_unsharded(self._runtime.recipe)
            if not self._runtime.for_loader:
                self._runtime.begin(self._runtime.output.request.position)
            try:
                driver = kind(self._runtime)
            except BaseException:
                self._runtime.leave()
                raise
            # The finalizer holds the user's functions, which may hold this run, so `close` detaches it.
            self._if_dropped = weakref.finalize(self, driver.close)
            self._driver = driver
        if type(self._driver) is not kind:
            raise Error("a run is used either with `async with` and `async for`, or with `with` and `for`")
        return self._driver

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        self._check_process()
        with self._reading:
            if not self._items and not self._closed:
                asked_at = time.perf_counter()
                try:
                    self._receive(self._drive(OnPrivateLoop).fetch(), asked_at)
                except Exception as error:
                    self._fail(error)
            if not self._items or self._closed:
                self._items.clear()
                if self._closed or self._closes_at_end:
                    self.close()
                raise self._error or StopIteration
            return self._deliver()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        self._check_process()
        async with self._reading_async:
            asked_at = time.perf_counter()
            if fetches := not self._items and not self._closed:
                try:
                    self._receive(await self._drive(OnCallersLoop).fetch(), asked_at)
                except Exception as error:
                    self._fail(error)
            if self._items and not self._closed and (fetches or asked_at - self._yielded_at > _YIELD_SECONDS):
                # The items are already in `_items`, so a cancellation here loses none.
                await self._drive(OnCallersLoop).yield_to_stages()
                self._yielded_at = time.perf_counter()
            with self._reading:
                if self._items and not self._closed:
                    return self._deliver()
            if self._closed or self._closes_at_end:
                await self.aclose()
            raise self._error or StopAsyncIteration

    def _check_process(self) -> None:
        if self._driver is not None and self._driver.pid != os.getpid():
            raise Error("this run belongs to the process that started it. Open another in the forked one")

    def _fail(self, error: Exception) -> None:
        if not self._closed:  # An error after `close` was most likely caused by it, so it is dropped.
            self._closed, self._error = True, error
            for custody in self._runtime.progress.custodies:
                if custody.failure in (error, error.__cause__):
                    custody.failure = None

    def _receive(self, chunk: Chunk | None, asked_at: float) -> None:
        now = time.perf_counter()
        if chunk is None:
            if self._chunk is not None:  # The wait for an epoch's end must not count as the consumer's work.
                self._waiting += now - asked_at
                self._fetched_at += now - asked_at
            return
        if (timeline := self._runtime.timeline) is not None:
            before = (
                [] if self._chunk is None else [("your loop", len(self._chunk), asked_at - self._fetched_at)]
            )
            timeline.add("consumer", [*before, ("waiting for data", len(chunk), now - asked_at)], now)
        if self._chunk is not None:
            self._waiting += now - asked_at
            self._working += asked_at - self._fetched_at
            self._runtime.budget.consumed(
                len(self._chunk) * self._runtime.plan.item_rows, asked_at - self._fetched_at
            )
        self._items, self._fetched_at = deque(chunk.items()), now
        self._chunk = Chunk(chunk.rows, chunk.cursors, members=chunk.members)
        self._receipts = receipts_of(chunk.rows) if self._runtime.ledger.windows else []

    def _deliver(self) -> T_co:
        assert self._chunk is not None
        self._last = self._chunk, -len(self._items)
        if self._receipts:
            self._runtime.progress.deliver(self._receipts[-len(self._items)])
        item = self._items.popleft()
        if self._runtime.transfers is not None:
            self._runtime.transfers.deliver(item)
        return item

    def close(self) -> None:
        """Stop the workers and free the run's memory. Items that were delivered stay valid."""
        self._closed = True
        if self._driver is not None:
            self._driver.close()
            self._if_dropped.detach()
        self._drop_items()

    async def aclose(self) -> None:
        """Close the run without blocking the event loop."""
        self._closed = True
        if self._driver is not None:
            await self._driver.aclose()
            self._if_dropped.detach()
        self._drop_items()

    def _drop_items(self) -> None:
        # A thread that holds the lock may be about to deliver an item. Its next call drops the rest.
        if self._reading.acquire(blocking=False):
            self._items = deque()
            self._reading.release()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last item delivered, as a small dict for JSON.

        Raises:
            Error: The run has not started.
            ValueError: A stage over a one-shot stream has no `state_dict`, so no state could resume.

        Example:
            >>> pipe = hr.Pipeline(range(4))
            >>> with pipe.open() as run:
            ...     first, state = next(run), run.state_dict()
            >>> with pipe.open(state=state) as run:
            ...     list(run)
            [1, 2, 3]
        """
        runtime = self._started()
        runtime.progress.check_savable()
        known, position = runtime.identity | runtime.progress.saved(), self._position(self._last)
        return run_state(known, position) | ({"epoch": position.epoch} if position.epoch else {})

    def _position(self, last: tuple[Chunk, int] | None) -> Position:
        """The position after the item `last`, or with None, the one where reading started."""
        start = self._runtime.output.request.position
        return start if last is None else Position(start.epoch, tuple(last[0].cursors[last[1]].tolist()))

    def stats(self) -> Stats:
        """Return each step's items and times so far, the bottleneck and advice, which print as a table.

        Raises:
            Error: The run has not started.

        Example:
            >>> with hr.Pipeline(range(4)).open() as run:
            ...     items = list(run)
            ...     run.stats().stages[-1].items
            4
        """
        runtime = self._started()
        return summarise(
            runtime.plan.meters,
            self._waiting,
            self._working,
            usable_cpus(),
            fetched=len(self._items) + (self._driver.queued if self._driver else 0),
            errors=runtime.error_log.total,
            replaced_workers=runtime.replaced_workers,
        )

    def _started(self) -> Runtime:
        if not self._runtime.prepared:
            raise Error("the run has not started. Enter it with `with` or `async with` first")
        return self._runtime

    @property
    def errors(self) -> list[SampleError]:
        """The last 1,000 errors that `on_error` let through."""
        return list(self._runtime.error_log.errors)

    @property
    def undelivered(self) -> list[Any]:
        """The items that were taken from one-shot streams and not delivered, as they were taken.

        Once this run has closed, the next run on the same stream object gets them first.

        Raises:
            ValueError: They no longer fit the last state, or a stage with no state may hold others unseen.

        Example:
            >>> stream = iter(range(5))
            >>> with hr.Pipeline(stream).batch(3, last="drop").open() as run:
            ...     batches = list(run)
            >>> run.undelivered, list(hr.Pipeline(stream))
            ([3, 4], [3, 4])
        """
        return self._runtime.progress.undelivered()

    @property
    def ids(self) -> NDArray[np.int64]:
        """The source index of each row of the last item. A single sample has one row."""
        return self._rows()[..., ID].copy()

    @property
    def mask(self) -> NDArray[np.bool_]:
        """False for each row of the last item that is padding, or replaces a bad sample."""
        return self._rows()[..., MASK].astype(bool)

    @property
    def sources(self) -> NDArray[np.int64]:
        """For each row of the last item, its pipeline's number in the outermost `mix` or `concat`, or -1."""
        return self._rows()[..., SOURCE].copy()

    @property
    def epoch(self) -> int | None:
        """The epoch of the last item's first row, or None before the first item."""
        return None if self._last is None else int(self._rows()[..., EPOCH].flat[0])

    def _rows(self) -> Rows:
        if self._last is None:
            return np.empty((0, ROW_WIDTH), np.int64)
        chunk, index = self._last
        return chunk.rows[[index]] if chunk.members is None else chunk.members[index]


_warned: weakref.WeakValueDictionary[int, Recipe] = weakref.WeakValueDictionary()


def _warn_if_unsharded(recipe: Recipe) -> None:
    """Warn, once for each pipeline, that every rank would get the same data."""
    try:
        ranks = world().size
    except ValueError:  # The launcher's variables are unusable, which only `shard` needs to report.
        return
    if ranks > 1 and not _is_sharded(recipe) and id(recipe) not in _warned:
        _warned[id(recipe)] = recipe
        which = f"the pipeline over {name_of(recipe.source)}"
        which = f"a pipeline of this {recipe.start.name}" if recipe.inputs else which
        warnings.warn(
            f"{ranks} ranks are running, but {which} has no .shard(), so every rank gets the same data. "
            "Add .shard(), or .shard(0, 1) if each rank should read all that its source gives.",
            stacklevel=2,
        )


def _is_sharded(recipe: Recipe) -> bool:
    return all(any(isinstance(op, Shard) for op in operations) for _, operations in recipe.leaves())
