"""The lister: the first stage. It says which samples come next, as fast as the budget has room for them."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from headrace.batch import ID, Rows
from headrace.formats.columns import Ints
from headrace.runtime.budget import next_cut
from headrace.runtime.chunk import Chunk
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.waiting import in_thread

_BLOCK_ROWS, _BLOCK_CHUNKS, _MOST_ROWS = 1024, 8, 16384  # Listed at once, since each time has a price.


class Listing(Protocol):
    """What the lister needs of the plan's order."""

    @property
    def length(self) -> int | None: ...

    @property
    def calls_user(self) -> bool: ...

    @property
    def slow(self) -> bool: ...

    @property
    def steps(self) -> list[str]: ...

    def rows(self, epochs: Ints, positions: Ints) -> Rows: ...

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]: ...

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple["Listing", int]: ...


class Frontier(NamedTuple):
    """For a source that is listed as if it were endless, until reading it finds its end."""

    covers: Callable[[int], bool]
    """Scans on past an id. True if the end is not so near that the true order could differ up to there."""
    true_order: Callable[[], Listing]


class Lister(Stage):
    def __init__(self, order: Listing, batch: int, frontier: Frontier | None = None) -> None:
        """Chunks are cut to line up with batches of `batch` samples."""
        super().__init__("lister")
        self.order, self._batch, self.frontier = order, batch, frontier

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        if context.resumed and self.frontier is not None:
            self.order, self.frontier = await in_thread(self.frontier.true_order), None
        order, start = (
            self.order.resume(context.epoch, context.cursor) if context.resumed else (self.order, 0)
        )
        budget, end, frontier = context.shared.budget, order.length, self.frontier
        position = block_start = start
        block: Chunk | None = None
        while end is None or position < end:
            await budget.admit(self.meter.blocked)
            await outbox.room()
            count = next_cut(position - start, budget.rows, self._batch)
            count = count if end is None else min(count, end - position)
            if block is None or position + count > block_start + len(block):
                # A user's function may be slow, and should not be asked about epochs that are far off.
                ahead = 0 if order.calls_user else max(_BLOCK_ROWS, min(_BLOCK_CHUNKS * count, _MOST_ROWS))
                stop = position + max(ahead // count, 1) * count
                work = functools.partial(self._list, order, context, position, min(stop, end or stop))
                block, block_start = await in_thread(work) if order.slow else work(), position
                last = int(block.rows[:, ID].max()) if frontier else 0
                if frontier and not await in_thread(functools.partial(frontier.covers, last)):
                    order, frontier, block = await in_thread(frontier.true_order), None, None
                    self.order, self.frontier, end = order, None, order.length
                    continue
            chunk = block[position - block_start : position - block_start + count]
            chunk.item_bytes = budget.row_bytes
            outbox.put(chunk)
            self.meter.works[0].items += count
            position += count
        context.listed.set()

    def _list(self, order: Listing, context: Context, start: int, stop: int) -> Chunk:
        started = time.perf_counter()
        epochs, positions = np.full(stop - start, context.epoch), np.arange(start, stop)
        block = Chunk(order.rows(epochs, positions), np.column_stack(order.cursors(epochs, positions)))
        self.meter.add((0, seconds := time.perf_counter() - started))  # Items count when they are sent.
        if not order.slow:
            context.shared.budget.held_loop("lister", len(block), seconds)
        return block
