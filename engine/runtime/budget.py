"""The budget: how many bytes a run may have in flight."""

import asyncio
from collections.abc import Callable

from headrace.runtime.stats import Stopwatch
from headrace.runtime.tuning import FEW_ROWS, MOST_ROWS, ChunkTuner, rows_for_consumer, rows_for_loop

_SHARED_BYTE_LIMIT = 32 << 20  # Divided among a stage's workers, when there is no memory limit.
_LEAST_BYTE_LIMIT = 2 << 20


class Budget:
    """Counts the bytes that are in a run's channels or expected from its executors.

    New chunks are admitted up to a target. Chunks that grow on their way may go on up to a ceiling.
    """

    def __init__(self, tuners: list[ChunkTuner], memory_limit: int | None) -> None:
        self._tuners, self._memory_limit = tuners, memory_limit
        self.limited = memory_limit is not None
        self._caps = {"consumer": FEW_ROWS}  # Limits on the rows in a chunk, by who set them.
        self._held = 0
        self._released: asyncio.Event | None = None
        self.has_output: Callable[[], bool] = bool  # True while the consumer has something to take.
        self.revise()

    def branch(self, tuners: list[ChunkTuner], branches: int) -> "Budget":
        """A budget for one of several chains that feed this one's."""
        budget = Budget(tuners, self._memory_limit and max(self._memory_limit // branches, 1))
        budget._caps = self._caps
        return budget

    def revise(self) -> None:
        """Compute the chunk size, the target and the ceiling from the tuners' latest figures."""
        known = [tuner for tuner in self._tuners if tuner.item_bytes]
        width = max((tuner.width for tuner in known or self._tuners), default=1)
        self.row_bytes = max((tuner.item_bytes // tuner.scale + 1 for tuner in known), default=0)
        if not known:
            # No size is known yet. Admit one row at a time under a limit, and otherwise two for each worker.
            self.row_bytes, self.rows = self._memory_limit or 1 << 10, 1
            self._target = self._ceiling = self._memory_limit or 2 * width * self.row_bytes
            return
        rows = min(tuner.items * tuner.scale for tuner in known)
        rows = max(rows, *(tuner.least_rows(self.row_bytes) for tuner in known))
        self.rows = min(rows, *self._caps.values())
        if self._memory_limit:
            self.rows = min(self.rows, self.most_items(self.row_bytes, width))
        # A chunk for each worker, plus the prefetched batches or a second chunk each, whichever is more.
        working = max(tuner.width * max(self.rows, tuner.scale) for tuner in known) * self.row_bytes
        ready = (tuner.ahead * tuner.item_bytes for tuner in known)
        target = working + max(working, *ready)
        self._target = min(target, self._memory_limit or target)
        self._ceiling = min(2 * target, self._memory_limit or 2 * target)

    def byte_limit(self, width: int, expected: int = 0) -> int:
        """The bytes at which a chunk is cut short.

        Under a memory limit, two such chunks for each of `width` workers fill half of the limit. With none,
        a chunk is cut only if its samples turn out much larger than `expected`.
        """
        if self._memory_limit:
            return max(self._memory_limit // (4 * width), 1)
        return max(_SHARED_BYTE_LIMIT // max(width, 2), _LEAST_BYTE_LIMIT, 2 * expected)

    def most_items(self, item_bytes: int, width: int) -> int:
        """The largest chunk that is expected to keep within its byte limit."""
        return max(self.byte_limit(width) // max(item_bytes, 1), 1) if self.limited else MOST_ROWS

    def consumed(self, rows: int, seconds: float) -> None:
        """Record that the consumer took `seconds` over `rows` rows."""
        self._caps["consumer"] = rows_for_consumer(rows, seconds)

    def held_loop(self, stage: str, rows: int, seconds: float) -> None:
        """Record that `stage` blocked the loop for `seconds` over `rows` rows."""
        if rows >= FEW_ROWS:
            self._caps[stage] = rows_for_loop(rows, seconds)

    @property
    def overdrawn(self) -> bool:
        return self._held > self._ceiling

    async def admit(self, blocked: Stopwatch) -> None:
        """Wait for room for one more chunk. There is always room when nothing is in flight."""
        while self._held and self._held + self.rows * self.row_bytes > self._target:
            await self._next_release(blocked)

    async def afford(self, extra: int, blocked: Stopwatch, has_work: Callable[[], bool] = bool) -> None:
        """Wait for room for `extra` bytes that were never admitted, unless that would starve the consumer.

        Waiting is safe while the consumer has something to take, or the caller `has_work` in flight.
        """
        while extra > 0 and self._held + extra > self._ceiling and (self.has_output() or has_work()):
            await self._next_release(blocked)

    async def _next_release(self, blocked: Stopwatch) -> None:
        self._released = self._released or asyncio.Event()
        with blocked:
            await self._released.wait()

    def hold(self, size: int) -> None:
        self._held += size

    def release(self, size: int) -> None:
        self.hold(-size)
        if self._released is not None:
            self._released.set()
            self._released = None
