"""The batcher: it cuts the rows into batches. Where chunks were packed side by side, that copies nothing."""

import contextlib
import math
import time
from typing import Any

import anyio
import numpy as np

from headrace.batch import MASK, Rows, as_tensor
from headrace.formats.columns import Columns, like, map_leaves, to_samples
from headrace.memory.arena import SMALL_BYTES, Arena
from headrace.runtime.chunk import Chunk, is_tensor
from headrace.runtime.failure import Failure
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.stages.collate import Pieces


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
                    await outbox.send(self._split(chunk[:start]))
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
            await self._send(batches, outbox, context.shared.arena)
            del chunk, batches  # Or they would keep their buffers from reuse while we wait.
        if pending and self._last != "drop":
            await self._send([pending], outbox, context.shared.arena)

    def _split(self, chunk: Chunk) -> Chunk:
        """Whole batches that lie in one packed chunk, with next to no work for each."""
        started, size = time.perf_counter(), self._size

        def split(column: Any) -> Any:
            if isinstance(column, list):
                return [column[start : start + size] for start in range(0, len(column), size)]
            return column.reshape(len(column) // size, size, *column.shape[1:])

        values, members = to_samples(map_leaves(split, chunk.data)), list(split(chunk.rows))
        self.meter.add((len(values), time.perf_counter() - started))
        cursors = chunk.cursors[size - 1 :: size]
        return Chunk(chunk.rows[::size], cursors, values, members, item_bytes=size * chunk.item_bytes)

    async def _send(self, batches: list[list[Chunk]], outbox: Chunks, arena: Arena) -> None:
        started = time.perf_counter()
        values, members, cursors, weight = [], [], [], 0
        for pieces in batches:
            if good := [piece for piece in pieces if not piece.failed or type(piece.data[0]) is not Failure]:
                value, rows = self._assemble(good, arena)
                values.append(value)
                members.append(rows)
                cursors.append(pieces[-1].cursors[-1])
                weight += sum(piece.weight for piece in good)
        if values:
            first_rows = np.array([rows.reshape(-1, 4)[0] for rows in members])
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
            return np.concatenate(parts)
        if (joined := arena.join(parts)) is not None:
            return joined
    raise _NeedsCopy
