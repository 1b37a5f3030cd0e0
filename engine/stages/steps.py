"""The two kinds of step: one that works on whole columns, and one that calls a function for each item."""

import inspect
import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import anyio
import anyio.lowlevel

from headrace.batch import Rows
from headrace.channels.chunk import IMMUTABLE, Chunk, keys_of, size_of
from headrace.channels.failure import Failure
from headrace.formats.columns import Columns, leaves, to_samples
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.random import derive
from headrace.workers.job import LAP, ROW, STOP, Job, Step, Stopped
from headrace.workers.seeding import SavedGlobals, reseeder, seed_globals

_TURN_SECONDS = 0.001


class ColumnStep(Step):
    """Works on many samples at once. When that fails, it halves them until the bad ones stand alone."""

    fills_batch = False
    """Its output is the batch's, so it may write there."""

    @abstractmethod
    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns: ...

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        def allocate(path: Any, shape: Any, dtype: Any) -> Any:
            return job.allocate(path if self.fills_batch else None, shape, dtype)

        if chunk.members is not None:
            batches = zip(chunk.data, chunk.members, strict=True)
            return chunk.holding([self._apply_to_batch(*batch, allocate) for batch in batches])
        if job.allowance is not None and chunk.data is None and not self.light:
            return self._read_within(job.allowance, chunk, job)
        if not chunk.failed and not job.row_by_row:
            try:
                return replace(chunk, data=self._apply(chunk, allocate), packed=False)
            except Exception as error:
                if len(chunk) == 1:
                    return chunk.holding([Failure(error, self.name)])
        return chunk.holding(self._halve(chunk, 0, job))

    def _read_within(self, room: int, chunk: Chunk, job: Job) -> Chunk:
        """Ids say nothing of what their records weigh, so take one at a time."""
        items: list[Any] = []
        while len(items) < len(chunk) and room >= 0:
            items += self._halve(chunk[len(items) : len(items) + 1], len(items), job)
            room -= size_of(items[-1])
        return _cut(chunk, len(items), job).holding(items)

    def _apply(self, chunk: Chunk, allocate: AllocateColumn | None) -> Columns:
        columns = self.apply(chunk.data, chunk.rows, allocate)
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

    def _halve(self, chunk: Chunk, first_row: int, job: Job) -> list[Any]:
        items, middle = [], (len(chunk) + 1) // 2
        for start, half in ((first_row, chunk[:middle]), (first_row + middle, chunk[middle:])):
            failed = half.failed and Failure in map(type, half.data)
            if len(half) > 1 and (failed or job.row_by_row):
                items += self._halve(half, start, job)
            elif failed:
                items += half.data
            elif len(half):
                if job.row_by_row:
                    job.progress[ROW] = start
                try:
                    items += to_samples(self._apply(half, None))
                except Exception as error:
                    items += self._halve(half, start, job) if len(half) > 1 else [Failure(error, self.name)]
        return items


class Call(Step):
    """Replaces each item with what a user's function returns for it."""

    def __init__(
        self, name: str, fn: Callable[..., Any], salt: int, on: str | None, concurrency: int | None, rng: bool
    ) -> None:
        self.name, self.on, self.concurrency = name, on, concurrency
        self._fn, self._salt, self._rng = fn, salt, rng
        self._draws = False  # It has been seen to use a global generator.

    def inputs(self, chunk: Chunk) -> list[Any]:
        return chunk.items()

    def keep(self, result: Any) -> Any:
        """What is kept of a result. This counts as part of the call."""
        return result

    def assemble(self, chunk: Chunk, inputs: list[Any], results: list[Any]) -> Chunk:
        return chunk.holding(results)

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        inputs = self.inputs(chunk)
        if not job.owns_globals:
            return self._finish(chunk, inputs, self._call_each(chunk, inputs, job, seeded=False), job)
        with SavedGlobals() as saved:
            # Seeding costs more than a small function does. So go without, and go back if the function
            # turns out to draw; but only where it cannot have changed its input.
            seeded = self._draws or not IMMUTABLE.issuperset(map(type, inputs))
            results = self._call_each(chunk, inputs, job, seeded)
            if not seeded and saved.have_moved():
                self._draws = True
                results = self._call_each(chunk, inputs, job, seeded=True)
        return self._finish(chunk, inputs, results, job)

    def _finish(self, chunk: Chunk, inputs: list[Any], results: list[Any], job: Job) -> Chunk:
        return self.assemble(_cut(chunk, len(results), job), inputs[: len(results)], results)

    def _keys(self, chunk: Chunk) -> list[int]:
        keys: list[int] = derive(keys_of(chunk.rows), self._salt).tolist()
        return keys

    def _call_each(self, chunk: Chunk, inputs: list[Any], job: Job, seeded: bool) -> list[Any]:
        fn, keep, progress, room = self._fn, self.keep, job.progress, job.allowance
        keys = self._keys(chunk) if seeded or self._rng else []
        reseed = reseeder() if self._rng else None
        results = list(inputs)
        progress[LAP] += 1
        for row, item in enumerate(inputs):
            if type(item) is Failure:
                continue
            if progress[STOP]:
                raise Stopped
            progress[ROW] = row
            if seeded:
                seed_globals(keys[row])
            try:
                results[row] = keep(fn(item, reseed(keys[row])) if reseed else fn(item))
            except Exception as error:
                results[row] = Failure(error, self.name, fatal=chunk.members is not None)
            if room is not None and (room := room - size_of(results[row])) < 0:
                return results[: row + 1]
        return results

    async def on_loop(self, chunk: Chunk, job: Job, timeout: float | None) -> Chunk:
        inputs = self.inputs(chunk)
        keys, reseed = (self._keys(chunk), reseeder()) if self._rng else ([], None)
        results, room, last_turn = list(inputs), job.allowance, time.perf_counter()
        for row, item in enumerate(inputs):
            if type(item) is Failure:
                continue
            try:
                result = self._fn(item, reseed(keys[row])) if reseed else self._fn(item)
                results[row] = self.keep(await _settled(result, timeout))
            except Exception as error:
                results[row] = Failure(error, self.name, fatal=chunk.members is not None)
            if room is not None and (room := room - size_of(results[row])) < 0:
                del results[row + 1 :]
                break
            if time.perf_counter() - last_turn > _TURN_SECONDS:
                await anyio.lowlevel.checkpoint()
                last_turn = time.perf_counter()
        return self._finish(chunk, inputs, results, job)


def _cut(chunk: Chunk, done: int, job: Job) -> Chunk:
    """The rows that a step has done. The job is told if it left any."""
    if done == len(chunk):
        return chunk
    job.cut = done
    return chunk[:done]


async def _settled(result: Any, timeout: float | None) -> Any:
    """What an `async def` returns, or the list of what it yields."""
    if not inspect.isawaitable(result) and not inspect.isasyncgen(result):
        return result
    with anyio.move_on_after(timeout):
        return [item async for item in result] if inspect.isasyncgen(result) else await result
    raise TimeoutError(f"the call ran past the timeout of {timeout} s")
