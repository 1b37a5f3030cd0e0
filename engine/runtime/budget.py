"""The budget: how many bytes a run may have in flight."""

import asyncio
from collections.abc import Callable

from headrace.runtime.stats import Stopwatch
from headrace.runtime.tuning import FEW_ROWS, MOST_ROWS, ChunkTuner, rows_for_consumer, rows_for_loop

_ROUND_ALLOWANCE, _LEAST_ALLOWANCE = 32 << 20, 2 << 20  # For a chunk on every worker, and for one chunk.


class Budget:
    """The bytes that are in a run's channels, or expected from its executors."""

    def __init__(self, tuners: list[ChunkTuner], memory_limit: int | None) -> None:
        self._tuners, self._memory_limit = tuners, memory_limit
        self.limited = memory_limit is not None
        self._caps = {"consumer": FEW_ROWS}
        self._held = 0
        self._released: asyncio.Event | None = None
        self.has_output: Callable[[], bool] = bool  # True while the consumer has something to take.
        self.spare_batches = 0  # To keep ready on top of the paces' own.
        self._root = self
        self.moves = 0  # Goes up whenever a chunk does anything.
        self.revise()

    def branch(self, tuners: list[ChunkTuner], branches: int) -> "Budget":
        """A budget for one of several chains that feed this one's."""
        budget = Budget(tuners, self._memory_limit and max(self._memory_limit // branches, 1))
        budget._caps, budget._root = self._caps, self._root
        return budget

    def moved(self) -> None:
        self._root.moves += 1

    def revise(self) -> None:
        """Take in what the paces have learnt."""
        known = [tuner for tuner in self._tuners if tuner.item_bytes]
        width = max((tuner.width for tuner in known or self._tuners), default=1)
        self.row_bytes = max((tuner.item_bytes // tuner.scale + 1 for tuner in known), default=0)
        if not known:
            # Rows that might weigh anything: one at a time under a limit, and else two for each worker.
            self.row_bytes, self.rows = self._memory_limit or 1 << 10, 1
            self._wanted = self._ceiling = self._memory_limit or 2 * width * self.row_bytes
            return
        self.rows = min(*(tuner.items * tuner.scale for tuner in known), *self._caps.values())
        if self._memory_limit:
            self.rows = min(self.rows, self.most_items(self.row_bytes, width))
        # A chunk for each worker, and then the batches to keep ready, or else a second chunk for each.
        working = max(tuner.width * max(self.rows, tuner.scale) for tuner in known) * self.row_bytes
        ready = ((tuner.ahead + self.spare_batches * tuner.batch) * tuner.item_bytes for tuner in known)
        wanted = working + max(working, *ready)
        self._wanted = min(wanted, self._memory_limit or wanted)
        self._ceiling = min(2 * wanted, self._memory_limit or 2 * wanted)

    def byte_limit(self, width: int, expected: int = 0) -> int:
        """The bytes at which a chunk is cut short.

        They leave half of any memory limit free when `width` workers have two chunks each. With no limit,
        only a jump in the size of the samples takes a chunk so far past what was `expected`.
        """
        if self._memory_limit:
            return max(self._memory_limit // (4 * width), 1)
        return max(_ROUND_ALLOWANCE // max(width, 2), _LEAST_ALLOWANCE, 2 * expected)

    def most_items(self, item_bytes: int, width: int) -> int:
        """The largest chunk that is expected to keep within its allowance."""
        return max(self.byte_limit(width) // max(item_bytes, 1), 1) if self.limited else MOST_ROWS

    def consumed(self, rows: int, seconds: float) -> None:
        """A chunk need not be larger than the consumer gets through in a moment."""
        self._caps["consumer"] = rows_for_consumer(rows, seconds)

    def held_loop(self, stage: str, rows: int, seconds: float) -> None:
        """Nor may it be so large that a stage holds up the loop with it."""
        if rows >= FEW_ROWS:
            self._caps[stage] = rows_for_loop(rows, seconds)

    @property
    def overdrawn(self) -> bool:
        return self._held > self._ceiling

    async def admit(self, blocked: Stopwatch) -> None:
        """Wait for room for one more chunk. There always is room when nothing is under way."""
        while self._held and self._held + self.rows * self.row_bytes > self._wanted:
            await self._next_release(blocked)

    async def afford(self, extra: int, blocked: Stopwatch, has_work: Callable[[], bool] = bool) -> None:
        """Wait for room for `extra` bytes that were never admitted, unless that would starve the consumer.

        It would not while the consumer has something to take, or while the caller `has_work` under way.
        """
        while extra > 0 and self._held + extra > self._ceiling and (self.has_output() or has_work()):
            await self._next_release(blocked)

    async def _next_release(self, blocked: Stopwatch) -> None:
        self._released = self._released or asyncio.Event()
        with blocked:
            await self._released.wait()

    def hold(self, size: int) -> None:
        self._held += size
        self.moved()

    def release(self, size: int) -> None:
        self.hold(-size)
        if self._released is not None:
            self._released.set()
            self._released = None
