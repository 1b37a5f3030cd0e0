"""A hop: steps that run in one trip to an executor. The reader, parser, transformer and pusher are hops."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import anyio

from headrace.channels.budget import Pace, next_cut
from headrace.channels.channel import Channel
from headrace.channels.chunk import Chunk
from headrace.channels.failure import raisable
from headrace.channels.stats import Meter, Work
from headrace.memory.arena import Slab, Slot
from headrace.stages.chain import Chunks, Pass, Stage, helpers
from headrace.workers.job import Executor, Result, Step
from headrace.workers.waiting import completion

_CHECK_SECONDS = 0.1


@dataclass
class _Pending:
    outcome: Future[Result] | Chunk
    items: int
    item_bytes: int

    @property
    def weight(self) -> int:
        return self.items * self.item_bytes


class Hop(Stage):
    """Submits chunks as they come, and awaits a bounded channel of the futures, in order."""

    def __init__(self, steps: Sequence[Step], on: str, pace: Pace, fills: int) -> None:
        """Its chunks go straight into batches of `fills` rows."""
        self.steps, self.on, self.pace, self._fills = steps, on, pace, fills
        self.meter = Meter([Work(step.name) for step in steps], pace.width)

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        shared, executor = this.shared, this.shared.executors[self]
        futures: Channel[_Pending] = shared.channel(self.meter, Meter())
        if not self.pace.item_bytes:
            futures.capacity = 2 * self.pace.width  # Until we know what the results weigh.
        pending = None
        try:
            async with helpers() as tasks:
                tasks.start_soon(self._submit_all, inbox, futures, executor, this)
                async for pending in futures:
                    chunk = pending.outcome
                    if isinstance(chunk, Future):
                        chunk = self._account(await _result(chunk, executor), pending)
                        shared.budget.revise()
                        futures.capacity = shared.capacity
                    futures.release()
                    if len(chunk):
                        await outbox.send(chunk)
                    del chunk
                    pending = None
        finally:
            for unwanted in [pending, *futures.close()]:
                if unwanted is not None and isinstance(unwanted.outcome, Future):
                    unwanted.outcome.cancel()

    async def _submit_all(
        self, inbox: Chunks, futures: Channel[_Pending], executor: Executor, this: Pass
    ) -> None:
        budget, pace, done = this.shared.budget, self.pace, 0
        slab: Slab | None = None
        try:
            async for chunk in inbox:
                inbox.release()
                if all(step.skips(chunk) for step in self.steps):
                    await futures.send(_Pending(chunk, len(chunk), chunk.item_bytes))
                    continue
                while len(chunk):
                    await futures.room()
                    # The lister's cut stands, unless it is far off for this hop.
                    wanted = min(2 * pace.items, budget.most_items(pace.item_bytes, pace.width))
                    count = min(len(chunk), next_cut(done, wanted if pace.item_bytes else 1, self._fills))
                    start = done % self._fills
                    if slab is None:
                        slab = Slab(this.shared.arena, max(self._fills, count))
                    future = executor.submit(chunk[:count], Slot(slab, start, count))
                    futures.put(_Pending(future, count, max(chunk.item_bytes, pace.item_bytes)))
                    chunk, done = chunk[count:], done + count
                    if start + count >= self._fills:
                        slab = None
            futures.finish()
        except Exception as error:
            futures.finish(raisable(error))

    def _account(self, result: Result, pending: _Pending) -> Chunk:
        for work, (items, seconds) in zip(self.meter.works, result.work, strict=True):
            work.add(items, seconds)
        self.pace.observe(pending.items, sum(seconds for _, seconds in result.work), result.item_bytes)
        result.chunk.item_bytes = max(result.item_bytes, pending.item_bytes)
        return result.chunk


async def _result(future: Future[Result], executor: Executor) -> Result:
    if not future.done():
        done = completion(future)
        while not done.is_set():
            with anyio.move_on_after(_CHECK_SECONDS):
                await done.wait()
            executor.check()
    return future.result()
