"""Stages that drop, add or reorder items, where that cannot be folded into the order."""

import itertools
import time
from functools import partial

import anyio.lowlevel
import numpy as np
from numpy.typing import NDArray

from headrace.batch import MASK
from headrace.channels.chunk import Chunk, bytes_per_item, concatenate, detached, rekey
from headrace.channels.failure import Failure
from headrace.formats.columns import Columns, leaves, map_leaves
from headrace.stages.chain import Chunks, Pass, Stage
from headrace.transforms.random import Keys, derive
from headrace.workers.waiting import in_thread

_MOST_ITEMS = 1024  # To a chunk that a stage makes, where it has more at hand.
_ENTRY = np.dtype([("row", np.int64, 4), ("item", object), ("members", object)])

Entries = NDArray[np.void]


class Take(Stage):
    counts = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        taken = this.count
        while taken < self._count and (chunk := await anext(inbox, None)) is not None:
            chunk = chunk[: self._count - taken]
            await outbox.send(chunk.counted(taken + 1 + np.arange(len(chunk))))
            taken += len(chunk)


class Skip(Stage):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        left = 0 if this.resumed else self._count  # If anything was delivered, the skipping is behind it.
        async for chunk in inbox:
            if left < len(chunk):
                await outbox.send(chunk[left:])
            left = max(left - len(chunk), 0)


class Shard(Stage):
    """Takes one item from each round of `world_size`. Its cursor is the round's, so all ranks agree on it."""

    def __init__(self, rank: int, world_size: int, last: str) -> None:
        super().__init__()
        self._rank, self._world_size, self._last = rank, world_size, last

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        rank, size = self._rank, self._world_size
        rest: Chunk | None = None
        async for chunk in inbox:
            chunk = concatenate(rest, chunk) if rest else chunk
            whole = len(chunk) // size * size
            rest = chunk[whole:]
            if whole:
                ours = chunk.pick(range(rank, whole, size))
                ours.cursors = chunk.cursors[size - 1 : whole : size]
                await outbox.send(ours)
        if rest and self._last != "drop" and (rank < len(rest) or self._last == "pad"):
            ours = rest.pick([rank % len(rest)])
            ours.cursors = rest.cursors[-1:]
            if rank >= len(rest):
                ours.members = ours.members and [rows.copy() for rows in ours.members]
                for rows in (ours.rows, *(ours.members or ())):
                    rows[..., MASK] = 0
            await outbox.send(ours)


class Window(Stage):
    """Shuffles through a buffer. Like a custom stage, it resumes by running again and dropping its count."""

    counts = True

    def __init__(self, size: int, seed: Keys) -> None:
        super().__init__()
        self._size, self._seed = size, seed

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        seed, seen, item_bytes = derive(self._seed, this.epoch), 0, 0
        position = this.count - this.replayed
        held = [np.empty(0, _ENTRY)]  # In pieces until it is full, since its size may be far past the data's.

        async def send(entries: Entries) -> None:
            nonlocal position
            position += len(entries)
            if len(entries := entries[max(len(entries) - (position - this.count), 0) :]):
                cursors = np.arange(position - len(entries), position)[:, None] + 1
                members = None if entries["members"][0] is None else entries["members"].tolist()
                chunk = Chunk(entries["row"].copy(), cursors, members=members, item_bytes=item_bytes)
                await outbox.send(chunk.holding(entries["item"].tolist()))
            await anyio.lowlevel.checkpoint()  # Or a channel's worth of chunks would hold up the loop.

        async for chunk in inbox:
            if _holds_views(chunk):  # The last of them to leave would keep them all in memory.
                chunk = chunk.holding(await in_thread(partial(map_leaves, _copied, chunk.data)), chunk.failed)
            started = time.perf_counter()
            entries, room = _entries(chunk), max(self._size - seen, 0)
            numbers = np.arange(seen + room, seen + len(chunk))
            seen, item_bytes = seen + len(chunk), chunk.item_bytes
            if room:
                held.append(entries[:room])
                held = [np.concatenate(held)] if seen >= self._size else held
            slots = derive(seed, numbers) % np.uint64(self._size)
            entries = _swap(held[0], slots, entries[room:])
            this.shared.budget.held_loop("window", len(chunk), time.perf_counter() - started)
            await send(entries)
            del chunk, entries
        rest = np.concatenate(held)
        order = derive(seed, seen + np.arange(len(rest))).argsort()[::-1]
        del held
        for start in range(0, len(rest), _MOST_ITEMS):
            leaving = order[start : start + _MOST_ITEMS]
            await send(rest[leaving])
            rest["item"][leaving] = None  # The next epoch's window is filling meanwhile.


def _holds_views(chunk: Chunk) -> bool:
    """Whether its items have arrays that are small parts of larger ones. The first speaks for them all."""
    return any(
        isinstance(leaf, np.ndarray) and getattr(leaf.base, "nbytes", 0) > 2 * leaf.nbytes
        for item in chunk[:1].items()
        for leaf in leaves(item)
    )


def _copied(column: Columns) -> Columns:
    if isinstance(column, np.ndarray) and column.ndim > 1:
        return [row.copy("K") for row in column]
    return detached(column)


def _entries(chunk: Chunk) -> Entries:
    entries = np.empty(len(chunk), _ENTRY)
    entries["row"], entries["item"] = chunk.rows, np.fromiter(chunk.items(), object)
    if chunk.members is not None:
        entries["members"] = np.fromiter(chunk.members, object)
    return entries


def _swap(held: Entries, slots: NDArray[np.uint64], arriving: Entries) -> Entries:
    """Put each arrival in its slot, in turn, and return what each one displaced."""
    by_slot = slots.argsort(kind="stable")
    again = slots[by_slot[1:]] == slots[by_slot[:-1]]
    earlier, later = by_slot[:-1][again], by_slot[1:][again]
    leaving = held[slots]
    leaving[later] = arriving[earlier]
    held[np.delete(slots, earlier)] = np.delete(arriving, earlier)
    return leaving


class Flatten(Stage):
    """Lays out what `Expand` made. Among an item's offspring, the cursor is the one before it and a count."""

    counts = True

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        before, delivered = this.cursor[:-1], this.replayed
        async for chunk in inbox:
            families = [[item] if type(item) is Failure else item for item in chunk.data]
            bounds = np.cumsum([0, *map(len, families)])
            cursors = np.vstack([before or np.zeros_like(chunk.cursors[0]), chunk.cursors])
            item_bytes = chunk.weight // max(int(bounds[-1]), 1) + bytes_per_item([], 1)
            offspring = itertools.islice(itertools.chain.from_iterable(families), delivered, None)
            for start in range(delivered, bounds[-1], _MOST_ITEMS):
                items = list(itertools.islice(offspring, _MOST_ITEMS))
                places = start + np.arange(len(items))
                parents = bounds.searchsorted(places, "right") - 1
                numbers, last = places - bounds[parents], places + 1 == bounds[parents + 1]
                rows = chunk.rows[parents]
                rekey(rows, numbers)
                flat = Chunk(rows, cursors[parents + last], item_bytes=item_bytes).holding(items)
                await outbox.send(flat.counted(np.where(last, 0, numbers + 1)))
            before, delivered = tuple(cursors[-1].tolist()), 0
