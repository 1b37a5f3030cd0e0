"""The two kinds of step: one calls a function for each item, and one works on whole columns."""

import asyncio
import inspect
import math
import random
import time
import types
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, cast

import anyio
import numpy as np

from headrace.batch import Rows
from headrace.formats.columns import SCALARS, Columns, Ints, concatenated, leaves
from headrace.formats.errors import Error
from headrace.runtime.chunk import Chunk, all_immutable, detached, keys_of, kinds_of, size_of
from headrace.runtime.failure import Failure
from headrace.runtime.step import LAP, NO_ROW, ROW, STOP, Calls, Job, Step, Stopped
from headrace.runtime.witness import note_draw, witnessed
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.random import derive
from headrace.workers.seeding import Seeder, reseeder
from headrace.yielded import History, Outputs

Seed = Callable[[int], None]

_FIRST_BACKOFF, _MOST_BACKOFF = 0.05, 5.0  # In seconds. The wait doubles after each failure.
_STOP_SECONDS = 0.05  # During a back-off, how often a worker looks whether the run has closed.
_JITTER = random.SystemRandom().uniform  # A draw from the global generator would change the function's draws.
_UNAWAITED = frozenset({types.CoroutineType, types.AsyncGeneratorType})
_QUICK_ROWS = 1024
_REPORTS = 256  # A chunk of more rows than this has a quick function, and reports its progress less often.


class Call(Step):
    """Replaces each item with what the function returns for it."""

    runs_user_code = calls_by_row = True
    keep: Callable[[Any, Any], Any] | None = None
    """Turns a result into what is kept of it. This counts as part of the call."""

    gets_indices = False
    """Its inputs are known to be ints."""
    retries = 0
    """How many more times an item is tried, if the function raises."""

    def __init__(
        self, name: str, fn: Callable[..., Any], salt: int, on: str | None, concurrency: int | None, rng: bool
    ) -> None:
        self.name, self.on, self.concurrency = name, on, concurrency
        self._fn, self._salt, self._rng = fn, salt, rng
        self._seeder = Seeder(None if hasattr(type(fn), "seeds_itself") else fn)
        self._history = History()

    def prepare(self) -> None:
        self._seeder.look()

    def inputs(self, chunk: Chunk) -> list[Any]:
        return chunk.items()

    def assemble(self, results: Chunk, inputs: list[Any]) -> Chunk:
        return results

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        seeder, inputs = self._seeder, self.inputs(chunk)
        unchanging = self.gets_indices or all_immutable(inputs)
        # A function may change its input, so the first chunk, which may be run again, needs a spare.
        tries = [inputs, detached(inputs)] if job.owns_globals and seeder.is_new and not unchanging else []

        def work(seed: Seed | None) -> Chunk:
            items, job.cut = tries.pop() if tries else inputs, None
            return self._finish(chunk, items, job, *self._call_each(chunk, items, job, seed))

        if job.owns_globals:
            quick, repeatable = unchanging and len(inputs) >= _QUICK_ROWS, unchanging or bool(tries)
            return seeder.run(
                lambda seeded: work(seeder.seed if seeded else None), quick=quick, repeatable=repeatable
            )
        with seeder.turn():
            return work(seeder.seed_held if seeder.held else None)

    def _finish(
        self,
        chunk: Chunk,
        inputs: list[Any],
        job: Job,
        results: list[Any],
        failed: bool,
        weight: int,
        kind: type | None = None,
    ) -> Chunk:
        """Scalars are left out of the `weight` of the results, so 0 means that all are scalars."""
        if weight and any(map(self._needs_awaiting, kinds_of(results))):
            for result in filter(inspect.iscoroutine, results):
                result.close()
            raise Error(
                f"{self.name} returned a coroutine or an async generator, which nothing would await. "
                "Make the function an `async def` that awaits it, or pass on='loop'."
            )
        chunk = job.only(chunk, len(results), weight).holding(results, failed)
        chunk.kind = kind
        return self.assemble(chunk, inputs)

    def _keys(self, chunk: Chunk) -> list[int]:
        keys: list[int] = derive(keys_of(chunk.rows, by_epoch=not self.cached), self._salt).tolist()
        return keys

    def _caller(self, chunk: Chunk, results: list[Any], seed: Seed | None) -> Callable[[Any], Any]:
        """What to call with the item whose result is next: if nothing else is needed, the bare function."""
        fn = self._fn
        if not (seed or self._rng or chunk.failed):
            return fn
        keys, reseed = self._keys(chunk), reseeder() if self._rng else None
        if reseed:
            note_draw()

        def call(item: Any) -> Any:
            if type(item) is Failure:
                return item
            if seed:
                seed(keys[len(results)])
            return fn(item, reseed(keys[len(results)])) if reseed else fn(item)

        return call

    def _needs_awaiting(self, kind: type) -> bool:
        """A map may pass a future on, but a filter would take any future for true."""
        return kind in _UNAWAITED or (
            self.keep is not None and kind is not bool and hasattr(kind, "__await__")
        )

    def outputs_of(self, item: Any) -> Outputs:
        """For a generator that the function gave. No step sees its items before it ends."""
        return Outputs(self.name, inputs=item, history=self._history)

    def _kept(self, result: Any, item: Any) -> Any:
        as_it_is = self.keep is None or type(result) is Failure or self._needs_awaiting(type(result))
        return result if as_it_is else self.keep(result, item)  # type: ignore[misc]

    def _call_each(
        self, chunk: Chunk, inputs: list[Any], job: Job, seed: Seed | None
    ) -> tuple[list[Any], bool, int, type | None]:
        """The results, whether any failed, their bytes, and their type if they are scalars of just one."""
        results: list[Any] = []
        failed, progress = chunk.failed, job.progress
        # Locals, and one comparison for each scalar: for a quick function this loop is most of the cost.
        type_of, scalar, changes = type, cast(type | None, None), 0
        weight, room = 0, job.byte_limit or math.inf
        caller = self._caller(chunk, results, seed)
        call = caller if self.keep is None else lambda item: self._kept(caller(item), item)
        if self.retries:
            call = self._retrying(call, inputs, results, job)
        stride = 1 if job.timed or job.row_by_row else len(inputs) // _REPORTS or 1
        progress[LAP] += 1
        for row in range(0, len(inputs), stride):
            if progress[STOP]:
                raise Stopped
            progress[ROW] = row
            for item in inputs[row : row + stride]:
                try:
                    results.append(result := call(item))
                    if type_of(result) is not scalar:
                        changes += 1
                        if type_of(result) in SCALARS:
                            scalar = type_of(result)
                        elif (weight := weight + size_of(result)) > room:
                            return results, failed, weight, None
                except Exception as error:
                    results.append(Failure(error, self.name, fatal=chunk.members is not None))
                    failed = True
        return results, failed, weight, scalar if changes == 1 and not failed else None

    def _retrying(
        self, call: Callable[[Any], Any], inputs: list[Any], results: list[Any], job: Job
    ) -> Callable[[Any], Any]:
        """`call` seeds the generators anew each time, so every try makes the same draws."""

        def retrying(item: Any) -> Any:
            for tried in range(self.retries):
                spare = detached(item)  # The function may change its input before it raises.
                with suppress(Exception):
                    return call(item)
                item = inputs[len(results)] = spare
                job.retries += 1
                _back_off(job, _backoff_seconds(tried))
            return call(item)

        return retrying

    def calls(self, chunk: Chunk, job: Job, timeout: float | None) -> Calls:
        inputs, held = self.inputs(chunk), self._seeder.held
        keys = self._keys(chunk) if self._rng or held else []
        results: list[Any] = []
        idle: list[Callable[[int], np.random.Generator]] = []  # Calls that overlap need a generator each.
        weight = 0

        async def try_once(row: int) -> Any:
            reseed = (idle.pop() if idle else reseeder()) if self._rng else None
            arguments = (inputs[row], reseed(keys[row])) if reseed else (inputs[row],)
            outcome: Awaitable[Any] = _settled(self.outputs_of, self._fn, arguments, timeout)
            outcome = self._seeder.seeding(outcome, keys[row]) if held else outcome
            result = self._kept(await outcome, inputs[row])
            if reseed:
                idle.append(reseed)
                note_draw()
            return result

        async def retrying(row: int) -> Any:
            for tried in range(self.retries):
                spare = detached(inputs[row])
                with suppress(Exception):
                    return await try_once(row)
                inputs[row] = spare
                job.retries += 1
                await asyncio.sleep(_backoff_seconds(tried))
            return await try_once(row)

        async def make(row: int) -> bool:
            nonlocal weight
            results.append(inputs[row])
            if type(inputs[row]) is not Failure:
                try:
                    results[row] = await (retrying(row) if self.retries else try_once(row))
                except Exception as error:
                    results[row] = Failure(error, self.name, fatal=chunk.members is not None)
            if job.byte_limit is None:
                return True
            weight += size_of(results[row])
            return weight <= job.byte_limit

        def finish(rows: list[int] | None) -> Chunk:
            if rows is None:
                return self._finish(chunk, inputs, job, results, Failure in map(type, results), weight or 1)
            members = chunk.members and [chunk.members[row] for row in rows]
            part = Chunk(chunk.rows[rows], chunk.cursors[: len(rows)], members=members)
            made = [results[row] for row in rows]
            for row in rows:  # Or a slow call would keep the others' results in memory.
                results[row] = None
            return self._finish(part, [inputs[row] for row in rows], job, made, Failure in map(type, made), 1)

        async def make_witnessed(row: int) -> bool:
            with witnessed(self.witnesses):
                return await make(row)

        return Calls(len(inputs), make_witnessed if self.witnesses else make, finish)


def _backoff_seconds(tried: int) -> float:
    """The random part keeps calls that failed together from being retried together."""
    return min(_FIRST_BACKOFF * 2.0 ** min(tried, 32), _MOST_BACKOFF) * _JITTER(0.5, 1)


def _back_off(job: Job, seconds: float) -> None:
    """Sleep between two tries. The run's timeout applies to each try, and not to this wait."""
    progress, until = job.progress, time.monotonic() + seconds
    row, progress[ROW] = progress[ROW], NO_ROW
    while (left := until - time.monotonic()) > 0:
        if progress[STOP]:
            raise Stopped
        time.sleep(min(left, _STOP_SECONDS))
    progress[LAP] += 1
    progress[ROW] = row


async def _settled(
    outputs_of: Callable[[Any], Outputs],
    fn: Callable[..., Any],
    arguments: tuple[Any, ...],
    timeout: float | None,
) -> Any:
    """What an `async def` returns, or the list of what it yields."""
    result = fn(*arguments)
    if not inspect.isawaitable(result) and not inspect.isasyncgen(result):
        return result
    with nullcontext() if timeout is None else anyio.move_on_after(timeout):
        if inspect.isasyncgen(result):
            detach = outputs_of(arguments[0])
            return [detach(item) async for item in result]
        return await result
    raise TimeoutError(f"the call ran past the timeout of {timeout} s")


_LEAST_STRIDE, _SECONDS_PER_ROW = 128, 1e-6


class ColumnStep(Step):
    """Works on many samples at once. When that fails, it halves them until the bad ones stand alone."""

    opaque = False
    """Its output's size cannot be predicted, and each call may have a fixed cost, such as a row group."""
    _quickest: float | None = None  # Seconds for its quickest call, which estimates the fixed cost.

    @abstractmethod
    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns: ...

    def weigh(self, chunk: Chunk) -> Ints | None:
        """The bytes that it will make of each row, if they may vary and it can tell. No row has failed."""
        return None

    def stride(self, byte_limit: int) -> int:
        """How many rows to make between checks of their size, if it cannot `weigh` a chunk. 0 is all."""
        if not self.opaque:
            return 0
        repaying = 0 if self._quickest is None else int(self._quickest / _SECONDS_PER_ROW)
        return max(repaying, _LEAST_STRIDE)

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if self.skips(chunk):
            return chunk
        allocate = self.allocator(job)
        if chunk.members is not None:
            batches = zip(chunk.data, chunk.members, strict=True)
            made = (chunk[:1].holding([self._apply_to_batch(*batch, allocate)]) for batch in batches)
            return _within(chunk, job, made)
        if job.byte_limit is not None and not self.light:
            if (weights := self.weights(chunk)) is not None:
                chunk = job.fitting(chunk, weights)
            else:
                stride = 1 if job.strict and chunk.data is None else self.stride(job.byte_limit)
                if 0 < stride < len(chunk):
                    starts = range(0, len(chunk), stride)
                    parts = (self._make(chunk[at : at + stride], at, job) for at in starts)
                    return _within(chunk, job, parts)
        return self._make(chunk, 0, job, allocate)

    def one_by_one(self, chunk: Chunk, job: Job, before: Callable[[int], None]) -> Chunk:
        """Make each item alone, after calling `before` with its row. A timeout applies to each item."""

        def make(row: int) -> Chunk:
            if job.progress[STOP]:
                raise Stopped
            job.progress[ROW], item = row, chunk[row : row + 1]
            before(row)
            if item.members is None:
                return self._make(item, row, job)
            return item.holding([self._apply_to_batch(item.data[0], item.members[0], self.allocator(job))])

        job.progress[LAP] += 1
        return _within(chunk, job, map(make, range(len(chunk))))

    def weights(self, chunk: Chunk) -> Ints | None:
        """`weigh`, with 0 for each row that has failed."""
        if not chunk.failed:
            return self.weigh(chunk)
        good, weights = _good_rows(chunk), np.zeros(len(chunk), np.int64)
        if not good or (found := self.weigh(chunk.pick(good))) is None:
            return None
        weights[good] = found
        return weights

    def _make(self, chunk: Chunk, first: int, job: Job, allocate: AllocateColumn | None = None) -> Chunk:
        """`first` is the number in the job of the chunk's first row."""
        if not chunk.failed:
            return self._halving(chunk, range(first, first + len(chunk)), job, allocate)
        items = list(chunk.data)
        if good := _good_rows(chunk):
            made = self._halving(chunk.pick(good), [first + row for row in good], job)
            for row, item in zip(good, made.items(), strict=True):
                items[row] = item
        return chunk.holding(items)

    def _halving(
        self, chunk: Chunk, places: Sequence[int], job: Job, allocate: AllocateColumn | None = None
    ) -> Chunk:
        """`chunk` has no Failure yet, and `places` are its rows' numbers in the job."""
        if len(chunk) == 1 or not job.row_by_row:
            if job.row_by_row:
                job.progress[ROW] = places[0]
            try:
                return chunk.holding(self._apply(chunk, allocate), failed=False)
            except Exception as error:
                if (
                    len(chunk) == 1 or Failure(error, self.name).fatal
                ):  # Halving cannot isolate such an error.
                    return chunk.holding([Failure(error, self.name)] * len(chunk))
        middle = (len(chunk) + 1) // 2
        first = self._halving(chunk[:middle], places[:middle], job)
        return chunk.holding(first.items() + self._halving(chunk[middle:], places[middle:], job).items())

    def _apply(self, chunk: Chunk, allocate: AllocateColumn | None) -> Columns:
        started = time.perf_counter()
        columns = self.apply(chunk.data, chunk.rows, allocate)
        if self.opaque:
            self._quickest = min(time.perf_counter() - started, self._quickest or math.inf)
        if (lengths := set(map(len, leaves(columns)))) != {len(chunk)}:
            raise ValueError(
                f"expected columns of {len(chunk)} rows, but their lengths are {sorted(lengths)}"
            )
        return columns

    def _apply_to_batch(self, batch: Any, rows: Rows, allocate: AllocateColumn) -> Any:
        try:
            return batch if type(batch) is Failure else self.apply(batch, rows, allocate)
        except Exception as error:
            return Failure(error, self.name, fatal=True)


def _good_rows(chunk: Chunk) -> list[int]:
    return [row for row, item in enumerate(chunk.data) if type(item) is not Failure]


def _within(chunk: Chunk, job: Job, parts: Iterable[Chunk]) -> Chunk:
    """The data of `parts`, which are made one by one until they pass the job's byte limit."""
    done: list[Chunk] = []
    weight = 0
    for part in parts:
        done.append(part)
        weight += size_of(part.data)
        fatal = part.failed and type(last := part.data[-1]) is Failure and last.fatal
        if weight > (job.byte_limit or math.inf) or fatal:
            break
    chunk = job.only(chunk, sum(map(len, done)), weight)
    return chunk.holding(concatenated([part.data for part in done]), any(part.failed for part in done))
