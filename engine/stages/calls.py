"""Steps that call a user's function for each item."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import anyio
import anyio.lowlevel

from headrace.channels.chunk import Chunk, all_immutable, keys_of, size_of
from headrace.channels.failure import Failure
from headrace.transforms.random import derive
from headrace.workers.job import LAP, ROW, STOP, Job, Step, Stopped
from headrace.workers.seeding import SavedGlobals, reseeder, seed_globals

_TURN_SECONDS = 0.001
_QUICK_ROWS = 1024
_REPORTS = 256  # A chunk of more rows than this has a quick function, and reports its progress less often.


class Call(Step):
    """Replaces each item with what the function returns for it."""

    users = True
    keep: Callable[[Any], Any] | None = None
    """Turns a result into what is kept of it. This counts as part of the call."""

    gets_indices = False
    """Its inputs are known to be ints."""

    def __init__(
        self, name: str, fn: Callable[..., Any], salt: int, on: str | None, concurrency: int | None, rng: bool
    ) -> None:
        self.name, self.on, self.concurrency = name, on, concurrency
        self._fn, self._salt, self._rng = fn, salt, rng
        self._draws = False  # It has been seen to use a global generator.

    def inputs(self, chunk: Chunk) -> list[Any]:
        return chunk.items()

    def assemble(self, results: Chunk, inputs: list[Any]) -> Chunk:
        return results

    def skips(self, chunk: Chunk) -> bool:
        return chunk.all_failed

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        inputs = self.inputs(chunk)
        if not job.owns_globals:
            return self._finish(chunk, inputs, *self._call_each(chunk, inputs, job, seeded=False), job)
        with SavedGlobals() as saved:
            # Only a quick function gets so long a chunk, and seeding would cost more than it does. So go
            # without, and go back if it turns out to draw; but only where it cannot have changed its input.
            repeatable = self.gets_indices or all_immutable(inputs)
            seeded = self._draws or not repeatable or len(inputs) < _QUICK_ROWS
            outcome = self._call_each(chunk, inputs, job, seeded)
            if repeatable and (saved.torch_came_later() or (not seeded and saved.have_moved())):
                self._draws = True
                outcome = self._call_each(chunk, inputs, job, seeded=True)
        return self._finish(chunk, inputs, *outcome, job)

    def _finish(self, chunk: Chunk, inputs: list[Any], results: list[Any], failed: bool, job: Job) -> Chunk:
        return self.assemble(job.only(chunk, len(results)).holding(results, failed), inputs)

    def _caller(self, chunk: Chunk, results: list[Any], seeded: bool) -> Callable[[Any], Any]:
        """What to call with the item whose result is next: if nothing else is needed, the bare function."""
        fn = self._fn
        if not (seeded or self._rng or chunk.failed):
            return fn
        keys = derive(keys_of(chunk.rows, by_epoch=not self.cached), self._salt).tolist()
        reseed = reseeder() if self._rng else None

        def call(item: Any) -> Any:
            if type(item) is Failure:
                return item
            if seeded:
                seed_globals(keys[len(results)])
            return fn(item, reseed(keys[len(results)])) if reseed else fn(item)

        return call

    def _kept(self, result: Any) -> Any:
        return result if self.keep is None or type(result) is Failure else self.keep(result)

    def _call_each(self, chunk: Chunk, inputs: list[Any], job: Job, seeded: bool) -> tuple[list[Any], bool]:
        results: list[Any] = []
        failed, progress, room = chunk.failed, job.progress, job.allowance
        caller = self._caller(chunk, results, seeded)
        call = caller if self.keep is None else lambda item: self._kept(caller(item))
        stride = 1 if job.timed or job.row_by_row or room is not None else len(inputs) // _REPORTS or 1
        progress[LAP] += 1
        for row in range(0, len(inputs), stride):
            if progress[STOP]:
                raise Stopped
            progress[ROW] = row
            for item in inputs[row : row + stride]:
                try:
                    results.append(call(item))
                except Exception as error:
                    results.append(Failure(error, self.name, fatal=chunk.members is not None))
                    failed = True
            if room is not None and (room := room - size_of(results[-1])) < 0:
                break
        return results, failed

    async def on_loop(self, chunk: Chunk, job: Job, timeout: float | None) -> Chunk:
        results: list[Any] = []
        inputs, call = self.inputs(chunk), self._caller(chunk, results, seeded=False)
        failed, room, last_turn = chunk.failed, job.allowance, time.perf_counter()
        for item in inputs:
            try:
                results.append(self._kept(await _settled(call(item), timeout)))
            except Exception as error:
                results.append(Failure(error, self.name, fatal=chunk.members is not None))
                failed = True
            if room is not None and (room := room - size_of(results[-1])) < 0:
                break
            if time.perf_counter() - last_turn > _TURN_SECONDS:
                await anyio.lowlevel.checkpoint()
                last_turn = time.perf_counter()
        return self._finish(chunk, inputs, results, failed, job)


async def _settled(result: Any, timeout: float | None) -> Any:
    """What an `async def` returns, or the list of what it yields."""
    if not inspect.isawaitable(result) and not inspect.isasyncgen(result):
        return result
    with anyio.move_on_after(timeout):
        return [item async for item in result] if inspect.isasyncgen(result) else await result
    raise TimeoutError(f"the call ran past the timeout of {timeout} s")
