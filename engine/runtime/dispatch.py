"""A map stage: it sends each chunk through its steps in one trip to an executor, and keeps their order."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from headrace.batch import SOURCE
from headrace.formats.source import Source
from headrace.memory.arena import Slab, Slot
from headrace.runtime.budget import Budget
from headrace.runtime.channel import Channel
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import raisable
from headrace.runtime.graph import Chunks, Context, Shared, Stage, helpers
from headrace.runtime.stats import Meter, Work
from headrace.runtime.step import AUTO, NO_ROWS, Result, Step
from headrace.runtime.tuning import BULK, ChunkTuner, next_cut
from headrace.runtime.waiting import call_soon, completion

CHECK_SECONDS = 0.1
"""How often a stage that waits asks its executor about the run's timeout."""

Collect = Callable[[], tuple[Chunk, Chunk]]
"""Gives some submitted rows that are done, and what the steps made of them. It raises a job's error."""


@dataclass
class _Pending:
    """A chunk, and its future once it is submitted."""

    chunk: Chunk
    item_bytes: int
    future: Future[Result] | None = None
    first_step: int = 0

    @property
    def weight(self) -> int:
        return len(self.chunk) * self.item_bytes


class _Turns:
    """Keeps the order of calls in a map stage with one worker, whose function may rely on that order.

    While rows of a chunk that was cut short are undone, later chunks must not start.
    """

    def __init__(self) -> None:
        self.futures: list[Future[Result]] = []
        self._moved = asyncio.Event()

    def is_held_up(self) -> bool:
        """Whether a finished job has left rows undone. Any thread may ask."""
        done = (future for future in self.futures.copy() if future.done() and not future.cancelled())
        return any(future.exception() is None and future.result().rests for future in done)

    def leave(self, future: Future[Result] | None) -> None:
        """Call it once all the rows of the future's chunk are done."""
        if future in self.futures:
            self.futures.remove(future)
            self._moved.set()

    async def wait(self) -> None:
        while self.is_held_up():
            self._moved.clear()
            await self._moved.wait()


class MapStage(Stage):
    """Submits chunks as they come, and awaits a bounded channel of the futures, in order."""

    cuts_chunks = True
    """A job may stop at its byte limit, and leave its other rows to be submitted again."""

    def __init__(
        self, steps: Sequence[Step], on: str, tuner: ChunkTuner, fills: int, reads: Source | None
    ) -> None:
        """Its chunks go straight into batches of `fills` rows. `reads` is any source that its steps use."""
        self.steps, self.on, self.tuner, self._fills, self.reads = steps, on, tuner, fills, reads
        self._limits = tuner.limits
        self.meter = Meter([Work(step.name, step.runs_user_code) for step in steps], tuner.width, place=on)

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        shared = context.shared
        futures: Channel[_Pending] = shared.channel(self.meter, Meter())
        if not self.tuner.item_bytes:
            futures.capacity = 2 * self.tuner.width  # Until we know what the results weigh.
        due: deque[_Pending] = deque()  # The oldest chunk, or what its job left undone, in pieces.
        turns = _Turns()
        try:
            async with helpers() as tasks:
                tasks.start_soon(self._submit_all, inbox, futures, turns, context)
                async for pending in futures:
                    due.append(pending)
                    future = pending.future
                    del pending  # Or the variable would keep a batch's buffer from being reused.
                    while due:
                        chunk = await self._collect(due, context)
                        futures.capacity = self._most_chunks(shared)
                        futures.release()
                        if len(chunk):
                            await outbox.send(chunk)
                        del chunk
                        if due:
                            await shared.budget.afford(self.tuner.item_bytes, self.meter.blocked)
                            self._resubmit(due, context)
                    turns.leave(future)
                    del future
        finally:
            for unwanted in [*due, *futures.close()]:
                if unwanted.future is not None:
                    unwanted.future.cancel()

    def submit_unordered(
        self, chunk: Chunk, context: Context, notify: Callable[[Collect], None]
    ) -> tuple[int, Future[Result] | None]:
        """For a stage that uses this one without `run`: submit the first rows, and return their count.

        `notify` is called on the loop whenever some of them are done. So that no row waits for another, a job
        has just one row, unless its executor can report each row by itself.
        """
        step, loop = self.steps[0], asyncio.get_running_loop()
        # An autoscaler learns from whole jobs.
        reports = self.on == "loop" and step.calls_by_row and step.concurrency != AUTO
        chunk = chunk if reports else chunk[:1]
        if self._skips(chunk):
            notify(lambda: (chunk, chunk))
            return len(chunk), None
        bare = Chunk(chunk.rows, chunk.cursors)

        def collect(take: Callable[[], tuple[list[int], Result]]) -> tuple[Chunk, Chunk]:
            rows, result = take()
            given = Chunk(bare.rows[rows], bare.cursors[rows])
            return given, self._accept(_Pending(given, 0), result, context)

        def ended(future: Future[Result]) -> None:
            if not future.cancelled() and (not reports or future.exception()):
                call_soon(loop, notify, partial(collect, lambda: ([0], future.result())))

        report = (lambda take: notify(partial(collect, take))) if reports else None
        slot = Slot(Slab(context.shared.arena, len(chunk)), 0, len(chunk), None, report=report)
        future = context.shared.executors[self].submit(chunk.at(chunk.rows, NO_ROWS), slot)
        future.add_done_callback(ended)
        return len(chunk), future

    async def run_apart(self, chunk: Chunk, context: Context) -> Chunk:
        """What the steps make of rows that are no part of the run. No meter or tuner learns of them."""
        slot = Slot(Slab(context.shared.arena, len(chunk)), 0, len(chunk), None)
        future = context.shared.executors[self].submit(chunk.at(chunk.rows[:, :SOURCE], NO_ROWS), slot)
        try:
            await self._wait_for(future, context.shared)
        finally:
            future.cancel()
        result = future.result()
        return result.chunk.at(chunk.rows[result.kept], chunk.cursors[result.kept])

    async def _submit_all(
        self, inbox: Chunks, futures: Channel[_Pending], turns: _Turns, context: Context
    ) -> None:
        shared, done = context.shared, 0
        slab: Slab | None = None

        def has_work() -> bool:
            return futures.has_cargo(2 * self.tuner.width)  # A current and a next chunk for each worker.

        try:
            async for chunk in inbox:
                inbox.release()
                # Rows that a cache has are not read from their source, so the source's limits do not hold.
                self.tuner.limits = BULK if self.on == "thread" and chunk.all_failed else self._limits
                if self._skips(chunk):
                    if self.tuner.item_bytes:  # Or this idle stage would keep every stage's chunks small.
                        self.tuner.observe(len(chunk), 0, self.tuner.item_bytes)
                    await futures.send(_Pending(chunk, chunk.item_bytes))
                else:
                    while len(chunk):
                        await futures.room()
                        count = min(len(chunk), next_cut(done, self._most_items(shared.budget), self._fills))
                        extra = count * (self.tuner.item_bytes - chunk.item_bytes)
                        await shared.budget.afford(extra, self.meter.blocked, has_work)
                        await turns.wait()
                        start = done % self._fills
                        slab = slab or Slab(shared.arena, max(self._fills, count))
                        futures.put(self._submit(chunk[:count], slab, start, context, turns=turns))
                        chunk, done = chunk[count:], done + count
                        if start + count >= self._fills:
                            slab = None
                del chunk
            futures.finish()
        except Exception as error:
            futures.finish(raisable(error))

    def _skips(self, chunk: Chunk) -> bool:
        return all(step.skips(chunk) for step in self.steps)

    def _most_chunks(self, shared: Shared) -> int:
        """Any chunk may turn out to reach its byte limit, so few are let in at once."""
        tuner, budget = self.tuner, shared.budget
        if budget.limited:
            ready = tuner.ahead // tuner.items
        else:
            items = max(min(tuner.items, budget.rows // tuner.scale), 1)
            ready = math.ceil(tuner.ahead / items)
        return min(2 * tuner.width + ready, shared.capacity)

    def _most_items(self, budget: Budget) -> int:
        """Chunks keep the lister's size, unless that is far too large for this stage."""
        tuner = self.tuner
        return (
            min(tuner.most_items, budget.most_items(tuner.peak_bytes, tuner.width)) if tuner.item_bytes else 1
        )

    def _submit(
        self,
        chunk: Chunk,
        slab: Slab,
        start: int,
        context: Context,
        first_step: int = 0,
        turns: _Turns | None = None,
    ) -> _Pending:
        budget, tuner = context.shared.budget, self.tuner
        byte_limit = (
            budget.byte_limit(tuner.width, len(chunk) * tuner.peak_bytes) if self.cuts_chunks else None
        )
        turns = turns if tuner.width == 1 else None
        is_early = turns.is_held_up if turns else bool
        slot = Slot(slab, start, len(chunk), byte_limit, budget.limited, first_step, is_early)
        # No step reads the last columns of a row. For quick steps, sending the rows is much of the cost.
        future = context.shared.executors[self].submit(chunk.at(chunk.rows[:, :SOURCE], NO_ROWS), slot)
        if turns:
            turns.futures.append(future)
        # Keep no data here, so that it is freed as soon as the job is done.
        chunk = Chunk(chunk.rows, chunk.cursors, item_bytes=chunk.item_bytes)
        return _Pending(chunk, max(chunk.item_bytes, tuner.item_bytes), future)

    async def _collect(self, due: deque[_Pending], context: Context) -> Chunk:
        """Take the first of `due`, when it is done. Rows that its job left undone take its place."""
        pending = due[0]
        if pending.future is None:
            return due.popleft().chunk
        if not pending.future.done():
            await self._wait_for(pending.future, context.shared)
        result = pending.future.result()
        due.popleft()
        for first_step, rest in reversed(result.rests):
            numbers = rest.cursors[:, 0]
            rest = rest.at(pending.chunk.rows[numbers], pending.chunk.cursors[numbers])
            due.appendleft(_Pending(rest, pending.item_bytes, first_step=first_step))
        return self._accept(pending, result, context)

    def _accept(self, pending: _Pending, result: Result, context: Context) -> Chunk:
        """Account for a job's result, and give its chunk back its rows and cursors."""
        rows = pending.chunk.rows
        undone = (rows[rest.cursors[:, 0]] for _, rest in result.rests)
        context.shared.ledger.drop(rows, rows[result.kept], *undone)  # The rows that a filter left out.
        if not result.taken:
            return pending.chunk[:0]
        self.meter.width = self.tuner.width
        self.meter.add(*result.work, end=result.finished_at)
        self.meter.cpu_seconds += result.cpu_seconds
        self.meter.retries += result.retries
        if asking := sum(
            work[1] for step, work in zip(self.steps, result.work, strict=True) if step.asks_source
        ):
            self.tuner.fixed_seconds = min(self.tuner.fixed_seconds, asking)
        self.tuner.observe(result.taken, result.seconds, result.item_bytes, result.peak_bytes)
        if result.rests:
            self.tuner.items = min(self.tuner.items, result.taken)
        context.shared.budget.revise()
        chunk = result.chunk.at(pending.chunk.rows[result.kept], pending.chunk.cursors[result.kept])
        chunk.item_bytes = max(result.item_bytes, pending.item_bytes)
        return chunk

    async def _wait_for(self, future: Future[Result], shared: Shared) -> None:
        done = completion(future)
        while shared.timed and not future.done():
            await asyncio.wait([done], timeout=CHECK_SECONDS)
            shared.executors[self].check()
        await done

    def _resubmit(self, due: deque[_Pending], context: Context) -> None:
        """Give each worker a piece of the rows that were left undone."""
        count = self._most_items(context.shared.budget)
        for index in range(self.tuner.width):
            if index < len(due) and due[index].future is None:
                first_step = due[index].first_step
                piece, rest = due[index].chunk[:count], due[index].chunk[count:]
                due[index] = self._submit(
                    piece, Slab(context.shared.arena, len(piece)), 0, context, first_step
                )
                if len(rest):
                    due.insert(index + 1, _Pending(rest, rest.item_bytes, first_step=first_step))
