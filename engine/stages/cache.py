"""The two ways to cache: by sample, where each can be asked for in any order, and else as a recording."""

import io
import pickle
import sys
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import cloudpickle
import numpy as np

from headrace.batch import EPOCH, KEY
from headrace.channels.budget import Pace
from headrace.channels.chunk import Chunk, bytes_per_item, is_tensor
from headrace.channels.failure import CACHED, DROPPED, Failure, describe
from headrace.formats.errors import Error, SampleError
from headrace.memory.stores import Store
from headrace.stages.chain import Chunks, Pass, Stage, helpers, run_chain
from headrace.transforms.random import derive
from headrace.workers.job import Job, Step
from headrace.workers.waiting import in_thread

_POLL_SECONDS = 0.005
_LENGTH = -1  # The key of a recording's length.
_NOTHING = b"-"  # The record of a sample that a filter dropped. No pickle is so short.


class _TensorPickler(pickle.Pickler):
    """Left to itself, torch would store with each row the whole tensor that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(kind := type(value)) or kind.__name__ != "Tensor":
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # NumPy has no such array.
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        return value.detach().clone().__reduce_ex__(5)


def _pickled(item: Any) -> bytes:
    try:
        try:
            if "torch" not in sys.modules:
                return pickle.dumps(item, protocol=5)
            _TensorPickler(file := io.BytesIO(), protocol=5).dump(item)
            return file.getvalue()
        except (pickle.PicklingError, AttributeError):  # Such as an instance of a local class.
            return bytes(cloudpickle.dumps(item, protocol=5))
    except Exception as error:
        raise Error(f"a sample cannot be cached, since it does not pickle: {describe(error)}") from error


class Shelf:
    """What one run of steps has made of each sample, by the sample's key."""

    def __init__(self, store: Store, salt: int) -> None:
        self.store, self._salt = store, salt
        self.under_way: set[int] = set()

    def keys(self, chunk: Chunk) -> list[int]:
        keys: list[int] = derive(chunk.rows[:, KEY], self._salt).view(np.int64).tolist()
        return keys


class Lookup(Stage):
    """Marks the rows that are cached, so that every step up to `Keep` passes over them."""

    def __init__(self, shelf: Shelf) -> None:
        super().__init__()
        self._shelf = shelf

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        store, under_way, our_turn = self._shelf.store, self._shelf.under_way, False
        async for chunk in inbox:
            keys = self._shelf.keys(chunk)
            if not our_turn and not all(store.has(keys)):
                await this.turn()  # The pass before may be making these very samples.
                under_way.clear()
                our_turn = True
            while keys:
                count = 0
                found = store.has(keys)
                while count < len(keys) and (found[count] or keys[count] not in under_way):
                    if not found[count]:
                        under_way.add(keys[count])
                    count += 1
                if count:
                    await outbox.send(_marked(chunk[:count], found[:count]))
                    chunk, keys = chunk[count:], keys[count:]
                else:  # A sample has come round again before it was made once.
                    await anyio.sleep(_POLL_SECONDS)


def _marked(chunk: Chunk, found: list[bool]) -> Chunk:
    if not any(found):
        return chunk
    return chunk.holding([CACHED if hit else item for hit, item in zip(found, chunk.items(), strict=True)])


class Keep(Step):
    """Stores the samples that were just made, and loads those that were marked."""

    name, on = "cache", "thread"

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        store, keys, items = self._shelf.store, self._shelf.keys(chunk), list(chunk.items())
        store.put(
            {
                key: _NOTHING if item is DROPPED else _pickled(item)
                for key, item in zip(keys, items, strict=True)
                if type(item) is not Failure or item is DROPPED  # A bad sample is tried again next time.
            }
        )
        self._shelf.under_way.difference_update(keys)
        cached = [row for row, item in enumerate(items) if item is CACHED]
        for row, record in zip(cached, store.get([keys[row] for row in cached]), strict=True):
            items[row] = DROPPED if record == _NOTHING else pickle.loads(record)
        store.sync()
        kept = [row for row, item in enumerate(items) if item is not DROPPED]
        return chunk.holding(items) if len(kept) == len(items) else chunk.holding(items).pick(kept)


class Recording(Stage):
    """Runs its stages once, as epoch 0, and from then on plays their output back.

    Only a whole one is kept. One with a bad sample lasts for this run alone, so that the next tries again.
    """

    counts = True

    def __init__(self, stages: Sequence[Stage], store: Store, pace: Pace) -> None:
        super().__init__("cache")
        self._stages, self._store, self._pace = stages, store, pace

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        await this.turn()
        if self._store.has([_LENGTH])[0]:
            await self._play(outbox, this)
        else:
            await self._record(outbox, this)

    async def _record(self, outbox: Chunks, this: Pass) -> None:
        output = this.shared.channel(self._stages[-1].meter, self.meter)
        position = this.count - this.replayed
        whole, flawless = not position, True

        def tolerate(error: SampleError, sample: Hashable) -> None:
            nonlocal flawless
            flawless = False
            this.shared.tolerate(error, sample)

        watched = replace(this.shared, tolerate=tolerate)
        await in_thread(self._store.discard)  # What a pass that was cut short left.
        try:
            async with helpers() as tasks:
                tasks.start_soon(run_chain, self._stages, output, Pass(watched))
                async for chunk in output:
                    await in_thread(partial(self._write, chunk, position))
                    failures = [item for item in chunk.data if type(item) is Failure] if chunk.failed else []
                    whole &= not any(item.fatal or this.shared.on_error == "raise" for item in failures)
                    flawless &= not failures
                    delivered = min(max(this.count - position, 0), len(chunk))
                    if delivered < len(chunk):
                        await outbox.send(self._placed(chunk[delivered:], position + delivered, this))
                    position += len(chunk)
                    del chunk
        finally:
            output.close()
        if whole:
            await in_thread(partial(self._store.put, {_LENGTH: b"%d" % position}))
            if flawless:
                await in_thread(self._store.publish)

    def _write(self, chunk: Chunk, first: int) -> None:
        members: Sequence[Any] = chunk.members or [None] * len(chunk)
        items = chunk.items() if chunk.members is None else chunk.data
        entries = zip(chunk.rows.tolist(), members, items, strict=True)
        self._store.put({first + index: _pickled(entry) for index, entry in enumerate(entries)})

    async def _play(self, outbox: Chunks, this: Pass) -> None:
        budget, position = this.shared.budget, this.count
        length = int((await in_thread(partial(self._store.get, [_LENGTH])))[0])
        while position < length:
            await budget.admit(self.meter.blocked)
            count = min(self._pace.items, budget.most_items(self._pace.item_bytes, 1), length - position)
            started = anyio.current_time()
            chunk = await in_thread(partial(self._read, position, count))
            self._pace.observe(count, seconds := anyio.current_time() - started, chunk.item_bytes)
            self.meter.add((0, seconds))
            budget.revise()
            await outbox.send(self._placed(chunk, position, this))
            position += count
            del chunk

    def _read(self, first: int, count: int) -> Chunk:
        entries = map(pickle.loads, self._store.get(range(first, first + count)))
        rows, members, items = map(list, zip(*entries, strict=True))
        chunk = Chunk(np.array(rows), np.empty((count, 0), np.int64), item_bytes=bytes_per_item(items, count))
        return replace(chunk.holding(items), members=None if members[0] is None else members)

    def _placed(self, chunk: Chunk, position: int, this: Pass) -> Chunk:
        """In this pass's epoch, with a count for a cursor."""
        later = np.zeros(4, np.int64)
        later[EPOCH] = this.epoch
        self.meter.works[0].items += len(chunk)
        return replace(
            chunk,
            rows=chunk.rows + later,
            members=chunk.members and [rows + later for rows in chunk.members],
            cursors=position + 1 + np.arange(len(chunk))[:, None],
        )
