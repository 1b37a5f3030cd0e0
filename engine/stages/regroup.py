"""Stages that drop, add or reorder items, where that cannot be folded into the order."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.batch import KEY, MASK
from headrace.channels.chunk import Chunk, bytes_per_item, concatenate, keys_of
from headrace.channels.failure import Failure
from headrace.stages.chain import Chunks, Pass, Stage
from headrace.transforms.random import Keys, derive

_DRAIN_ITEMS = 256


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
                await outbox.send(replace(ours, cursors=chunk.cursors[size - 1 : whole : size]))
        if rest and self._last != "drop" and (rank < len(rest) or self._last == "pad"):
            ours = replace(rest.pick([rank % len(rest)]), cursors=rest.cursors[-1:])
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
        held: list[tuple[Any, Any, Any]] = []

        async def send(entries: list[tuple[Any, Any, Any]]) -> None:
            nonlocal position
            position += len(entries)
            if entries := entries[max(len(entries) - (position - this.count), 0) :]:
                rows, items, members = map(list, zip(*entries, strict=True))
                cursors = np.arange(position - len(entries), position)[:, None] + 1
                chunk = Chunk(np.array(rows), cursors, item_bytes=item_bytes).holding(items)
                await outbox.send(chunk if members[0] is None else replace(chunk, members=members))

        async for chunk in inbox:
            slots = (derive(seed, seen + np.arange(len(chunk))) % np.uint64(self._size)).tolist()
            entries = zip(
                chunk.rows.tolist(), chunk.items(), chunk.members or [None] * len(chunk), strict=True
            )
            seen, item_bytes, leaving = seen + len(chunk), chunk.item_bytes, []
            for slot, entry in zip(slots, entries, strict=True):
                if len(held) < self._size:
                    held.append(entry)
                else:
                    leaving.append(held[slot])
                    held[slot] = entry
            await send(leaving)
        held = [held[index] for index in derive(seed, seen + np.arange(len(held))).argsort().tolist()]
        while held:
            await send([held.pop() for _ in range(min(len(held), _DRAIN_ITEMS))])


class Flatten(Stage):
    """Lays out what `Expand` made. Within an item's offspring, the cursor is the one before it, and a count."""

    counts = True

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        before, delivered = this.cursor[:-1], this.replayed
        async for chunk in inbox:
            families = [[item] if type(item) is Failure else item for item in chunk.data]
            sizes = np.array([len(family) for family in families])
            parents = np.repeat(np.arange(len(chunk)), sizes)
            numbers = np.arange(len(parents)) - (sizes.cumsum() - sizes)[parents]
            rows = chunk.rows[parents]
            rows[:, KEY] = derive(keys_of(rows), numbers).view(np.int64)
            previous = np.vstack([before or np.zeros(chunk.cursors.shape[1], np.int64), chunk.cursors[:-1]])
            last = numbers + 1 == sizes[parents]
            cursors = np.where(last[:, None], chunk.cursors[parents], previous[parents])
            items = list(itertools.chain.from_iterable(families))
            flat = Chunk(rows, cursors, item_bytes=chunk.weight // max(len(items), 1) + bytes_per_item([], 1))
            flat = flat.holding(items).counted(np.where(last, 0, numbers + 1))[delivered:]
            before, delivered = tuple(chunk.cursors[-1].tolist()), 0
            if len(flat):
                await outbox.send(flat)
