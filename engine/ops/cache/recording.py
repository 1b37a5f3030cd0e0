"""Caching items that cannot be asked for by sample: a recording of one whole epoch."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import numpy as np

from headrace.batch import EPOCH, NO_SOURCE, RECEIPT, ROW_WIDTH, Batch, Rows
from headrace.formats.columns import split_fields, to_samples
from headrace.formats.errors import SampleError
from headrace.ops.cache import segments
from headrace.ops.cache.layouts import Wanted
from headrace.ops.cache.stores import Store
from headrace.runtime.chunk import Chunk, bytes_per_item
from headrace.runtime.cursor import Deferred, column, reach
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context, Stage, helpers, run_chain
from headrace.runtime.tuning import ChunkTuner
from headrace.runtime.waiting import in_thread

LENGTH = np.array([-1])
"""The key of a recording's length. Each item is under its position, with its row and its batch's rows."""


class Recording(Stage):
    """Runs its stages once, as epoch 0, and from then on plays their output back.

    Only a whole recording is kept. One with a bad sample lasts for this run, so the next run tries again.
    """

    summary = "cache: records one pass of all the above, and plays it back"
    counts = True

    def __init__(self, stages: Sequence[Stage], store: Store, tuner: ChunkTuner) -> None:
        super().__init__("cache")
        self._stages, self._store, self._tuner = stages, store, tuner

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        await context.previous_epoch()
        if self._store.has(LENGTH)[0]:
            await self._play(outbox, context)
        else:
            await self._record(outbox, context)

    async def _record(self, outbox: Chunks, context: Context) -> None:
        output = context.shared.channel(self._stages[-1].meter, self.meter)
        position = context.count - context.replayed
        whole, clean = not position, True

        def tolerate(error: SampleError, sample: Hashable) -> None:
            nonlocal clean
            clean = False
            context.shared.tolerate(error, sample)

        watched = replace(context.shared, tolerate=tolerate)
        await in_thread(self._store.discard)  # An epoch that was cut short may have left records.
        try:
            async with helpers() as tasks:
                tasks.start_soon(
                    run_chain, self._stages, output, Context(watched, continued=context.continued)
                )
                async for chunk in output:
                    await in_thread(partial(self._write, chunk, position))
                    failures = [item for item in chunk.data if type(item) is Failure] if chunk.failed else []
                    whole &= not any(item.fatal or context.shared.on_error == "raise" for item in failures)
                    clean &= not failures
                    delivered = min(max(context.count - position, 0), len(chunk))
                    context.shared.ledger.drop(chunk.rows[:delivered])
                    if delivered < len(chunk):
                        await outbox.send(self._placed(chunk[delivered:], position + delivered, context))
                    position += len(chunk)
                    del chunk
        finally:
            output.close()
        if whole:
            await in_thread(partial(self._store.put, LENGTH, [position]))
            if clean:
                await in_thread(self._store.publish)

    def _write(self, chunk: Chunk, first: int) -> None:
        items = chunk.items() if chunk.data is None else chunk.data
        if chunk.members is not None:  # A batch gets its rows back from the chunk.
            items = [dict(item) if type(item) is Batch else item for item in items]
        members: Sequence[Rows | None] = chunk.members or [None] * len(chunk)
        self._store.put(first + np.arange(len(chunk)), (chunk.rows, members, items))

    async def _play(self, outbox: Chunks, context: Context) -> None:
        budget, position = context.shared.budget, context.count
        length = (await in_thread(partial(self._store.get, LENGTH)))[0]
        while position < length:
            await budget.admit(self.meter.blocked)
            count = min(self._tuner.items, budget.most_items(self._tuner.item_bytes, 1), length - position)
            byte_limit = budget.byte_limit(1, count * self._tuner.item_bytes)
            started = anyio.current_time()
            chunk = await in_thread(partial(read, self._store, position, count, byte_limit))
            count = len(chunk)
            self._tuner.observe(count, seconds := anyio.current_time() - started, chunk.item_bytes)
            self.meter.add((0, seconds))
            budget.revise()
            await outbox.send(self._placed(chunk, position, context))
            position += count
            del chunk

    def _placed(self, chunk: Chunk, position: int, context: Context) -> Chunk:
        """In this epoch, with a count for a cursor."""
        later = np.zeros(ROW_WIDTH, np.int64)
        later[EPOCH] = context.epoch
        self.meter.works[0].items += len(chunk)
        counts, cursors = position + 1 + np.arange(len(chunk)), chunk.cursors

        def note(count: int) -> Any:
            """A resume records the epoch again, and checks each stream's replay by this."""
            return {"streams": reach(cursors[count - position - 1]).get("streams", {})}

        if "streams" in reach(cursors[-1]):
            counts = column([Deferred(count, note, needed=False) for count in counts.tolist()])
        return replace(
            chunk,
            rows=chunk.rows + later,
            members=chunk.members and [rows + later for rows in chunk.members],
            cursors=counts[:, None],
        )


def read(store: Store, first: int, count: int, byte_limit: float = math.inf) -> Chunk:
    """The recorded items from `first` on: `count` of them, or fewer if those pass the byte limit."""
    entries = store.find(first + np.arange(count))
    count = min(int(entries[segments.LENGTH].cumsum().searchsorted(byte_limit)) + 1, count)
    columns = store.load(entries[:, :count], Wanted())
    rows, members, items = split_fields(columns) if isinstance(columns, list) else columns
    batches = None if members[0] is None else [*map(_widened, members)]
    items = items if batches is None else to_samples(items)
    failed = isinstance(items, list) and Failure in map(type, items)
    rows, cursors = _widened(np.asarray(rows)), np.empty((count, 0), np.int64)
    return Chunk(rows, cursors, items, batches, failed, item_bytes=bytes_per_item(items, count))


def _widened(rows: Rows) -> Rows:
    """With no receipt, which was the recording run's. The first release had no lineage or source."""
    widened, width = np.full((*rows.shape[:-1], ROW_WIDTH), NO_SOURCE), min(rows.shape[-1], RECEIPT)
    widened[..., :width] = rows[..., :width]
    return widened
