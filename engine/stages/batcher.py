"""The batcher: it collates samples, and cuts the rows into batches.

A batch passes three parts. `Pack` collates a chunk in the worker that made it, straight into the buffers of
its batch. `Batcher` cuts the rows into batches on the loop, with no copy if they were packed side by side.
`Collate` stacks or pads the batches that `Pack` had to leave. The rules for that are in `collation.py`.
"""

import contextlib
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import anyio
import numpy as np

from headrace.batch import MASK, ROW_WIDTH, Rows, as_tensor
from headrace.formats.columns import Columns, Ragged, like, map_leaves, to_samples
from headrace.memory.arena import SMALL_BYTES, Arena
from headrace.runtime.chunk import Chunk, detached, is_tensor
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context, Shared, Stage
from headrace.runtime.ledger import Ledger
from headrace.runtime.step import Job, Step
from headrace.stages.collation import Collator, ImageFields
from headrace.steps import Call


class _NeedsCopy(Exception):
    pass


class Batcher(Stage):
    summary = "batcher: cuts the rows into batches"

    def __init__(self, size: int, last: str, max_wait: float | None) -> None:
        super().__init__("batcher")
        self._size, self._last, self._max_wait = size, last, max_wait

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        pending: list[Chunk] = []
        missing, deadline = self._size, math.inf
        while True:
            try:
                chunk = await _next_before(inbox, deadline)
            except StopAsyncIteration:
                break
            inbox.release()
            batches = []
            if chunk is None:
                batches, pending, missing = [pending], [], self._size
            else:
                start = 0
                if not pending and chunk.packed and len(chunk) >= self._size:
                    start = len(chunk) // self._size * self._size
                    await outbox.send(self._split(chunk[:start], context.shared.ledger))
                while start < len(chunk):
                    pending.append(chunk[start : start + missing])
                    start, missing = start + missing, missing - len(pending[-1])
                    if not missing:
                        batches.append(pending)
                        pending, missing = [], self._size
            if batches or not pending:
                deadline = math.inf
            if pending and deadline == math.inf and self._max_wait is not None:
                deadline = anyio.current_time() + self._max_wait
            await self._send(batches, outbox, context.shared)
            del chunk, batches  # Or they would keep their buffers from reuse while we wait.
        if pending and self._last != "drop":
            if inbox.end_cursor is not None:  # A longer rank's batch of this step has its last item too.
                last = pending.pop()
                pending.append(last.at(last.rows, np.vstack([last.cursors[:-1], [inbox.end_cursor]])))
            await self._send([pending], outbox, context.shared)

    def _split(self, chunk: Chunk, ledger: Ledger) -> Chunk:
        """Cut a packed chunk into whole batches, by reshaping its columns."""
        started, size = time.perf_counter(), self._size

        def split(column: Any) -> Any:
            if isinstance(column, list):
                return [column[start : start + size] for start in range(0, len(column), size)]
            return column.reshape(len(column) // size, size, *column.shape[1:])

        values, members = to_samples(map_leaves(split, chunk.data)), list(split(chunk.rows))
        self.meter.add((len(values), time.perf_counter() - started))
        rows, cursors = ledger.joined(chunk.rows[::size], members), chunk.cursors[size - 1 :: size]
        return Chunk(rows, cursors, values, members, item_bytes=size * chunk.item_bytes)

    async def _send(self, batches: list[list[Chunk]], outbox: Chunks, shared: Shared) -> None:
        started = time.perf_counter()
        values, members, cursors, parts, weight = [], [], [], [], 0
        for pieces in batches:
            if good := [piece for piece in pieces if not piece.failed or type(piece.data[0]) is not Failure]:
                value, rows = self._assemble(good, shared.arena)
                values.append(value)
                members.append(rows)
                parts.append(pieces)  # A bad sample holds its place until its batch is delivered.
                cursors.append(pieces[-1].cursors[-1])
                weight += sum(piece.weight for piece in good)
            else:
                shared.ledger.drop(np.concatenate([piece.rows for piece in pieces]))
        if values:
            first_rows = np.array([rows.reshape(-1, ROW_WIDTH)[0] for rows in members])
            groups = (np.concatenate([piece.rows for piece in pieces]) for pieces in parts)
            first_rows = shared.ledger.joined(first_rows, groups)
            self.meter.add((len(values), time.perf_counter() - started))
            await outbox.send(
                Chunk(first_rows, np.array(cursors), values, members, item_bytes=weight // len(values))
            )

    def _assemble(self, pieces: list[Chunk], arena: Arena) -> tuple[Any, Rows]:
        count = sum(map(len, pieces))
        if self._last == "pad" and count < self._size:
            pieces = [*pieces, pieces[-1][-1:].pick([0] * (self._size - count))]
        rows = _members(pieces)
        if len(rows) > count and self._last == "pad":
            rows[count:, ..., MASK] = 0
        if all(piece.packed for piece in pieces):
            if len(pieces) == 1:
                return pieces[0].data, rows
            with contextlib.suppress(_NeedsCopy):
                return _join([piece.data for piece in pieces], arena), rows
        return Pieces([piece.data if piece.members is None else piece.items() for piece in pieces]), rows


async def _next_before(inbox: Chunks, deadline: float) -> Chunk | None:
    if deadline == math.inf:
        return await anext(inbox)
    with anyio.CancelScope(deadline=deadline):
        return await anext(inbox)
    return None


def _members(pieces: list[Chunk]) -> Rows:
    if pieces[0].members is None:
        return pieces[0].rows if len(pieces) == 1 else np.concatenate([piece.rows for piece in pieces])
    inner = [rows for piece in pieces for rows in piece.members or ()]
    if len({rows.shape for rows in inner}) == 1:
        return np.stack(inner)
    return np.concatenate([piece.rows for piece in pieces])  # Unequal batches: the first row of each.


def _join(parts: list[Columns], arena: Arena) -> Columns:
    """Join packed columns, if that is cheap enough for the loop."""
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise _NeedsCopy
    if isinstance(first, list):
        return [value for part in parts for value in part]
    if isinstance(first, dict) and all(part.keys() == first.keys() for part in parts):
        return {name: _join([part[name] for part in parts], arena) for name in first}
    if isinstance(first, tuple) and all(len(part) == len(first) for part in parts):
        return like(first, [_join(list(column), arena) for column in zip(*parts, strict=True)])
    if is_tensor(type(first)):
        return as_tensor(_join([part.numpy() for part in parts], arena))
    if isinstance(first, np.ndarray) and len({(part.shape[1:], part.dtype) for part in parts}) == 1:
        if sum(part.nbytes for part in parts) < SMALL_BYTES:
            return np.concatenate(parts, dtype=first.dtype)  # By default it would repack a struct.
        if (joined := arena.join(parts)) is not None:
            return joined
    raise _NeedsCopy


@dataclass
class Pieces:
    """A batch that is cut, but not yet collated."""

    columns: list[Columns]

    def samples(self) -> list[Any]:
        return [sample for piece in self.columns for sample in to_samples(piece)]

    def lists(self) -> Columns:
        """The samples, kept as a list for each field if they are in one piece."""
        if len(self.columns) > 1:
            return self.samples()
        return map_leaves(lambda leaf: leaf if type(leaf) is Ragged else to_samples(leaf), self.columns[0])


class Pack(Step):
    """Collates a chunk where it was made, straight into its batch's rows.

    It leaves unlike samples alone, since a batch's dtype and padding must not depend on where chunks end.
    """

    name, light = "batcher(stack)", True

    adopts = False
    """Nothing else holds the arrays that it gets, so a whole batch needs no copy."""

    def __init__(self, pad_value: Any, images: ImageFields) -> None:
        self._pad_value, self._images = pad_value, images

    def skips(self, chunk: Chunk) -> bool:
        return chunk.failed or chunk.members is not None

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if self.skips(chunk):
            return chunk
        try:
            adopts = self.adopts and job.slab_rows == len(chunk)
            collator = Collator(
                job.allocate, self._pad_value, self._images, alike=True, adopts=adopts, kind=chunk.kind
            )
            return replace(chunk, data=collator(chunk.data, ()), packed=True)
        except Exception:  # `Collate` tries again with the whole batch, and reports any real error.
            return chunk


class Collate(Step):
    """Finishes the batches that are still in pieces."""

    name, light = "batcher(collate)", True

    def __init__(self, pad_value: Any, images: ImageFields) -> None:
        self._pad_value, self._images = pad_value, images

    def skips(self, chunk: Chunk) -> bool:
        return Pieces not in map(type, chunk.data)

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        collator = Collator(
            lambda _, shape, dtype: job.allocate(None, shape, dtype), self._pad_value, self._images
        )

        def finish(batch: Any) -> Any:
            try:
                return collator(batch.lists(), ()) if type(batch) is Pieces else batch
            except Exception as error:
                return Failure(error, self.name, fatal=True)

        return chunk.holding(list(map(finish, chunk.data)))


class CustomCollate(Call):
    def inputs(self, chunk: Chunk) -> list[Any]:
        batches = list(chunk.data)
        for index, (batch, rows) in enumerate(zip(chunk.data, chunk.members or (), strict=True)):
            if type(batch) is Pieces:
                samples = batches[index] = batch.samples()
                # Padding repeats one sample, which the function may change in place.
                for row in np.nonzero(rows[..., MASK] == 0)[0].tolist():
                    samples[row] = detached(samples[row])
        return batches
