"""Makes a few dozen of a disk cache's samples again and compares them, for the changes that no log shows.

The run's own stages and workers make them, apart from the run's items and before the cache serves any.
"""

import asyncio
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from headrace.batch import EPOCH, ID, KEY, ROW_WIDTH, Batch
from headrace.formats.columns import IMMUTABLE
from headrace.formats.errors import Error
from headrace.formats.source import Source, is_copied
from headrace.ops.cache.base import Level, RunCache
from headrace.ops.cache.digest import digest
from headrace.ops.cache.disk import DiskCache, FolderStore
from headrace.ops.cache.layouts import pickled
from headrace.ops.cache.recording import LENGTH, Recording, read
from headrace.runtime.chunk import Chunk, detached, new_rows
from headrace.runtime.dispatch import MapStage
from headrace.runtime.epochs import run_epochs
from headrace.runtime.failure import DROPPED, Failure, raisable
from headrace.runtime.graph import Chunks, Context, Stage
from headrace.runtime.lineage import KeyRules
from headrace.runtime.stats import Meter
from headrace.runtime.tuning import ChunkTuner
from headrace.runtime.waiting import in_thread, task_group
from headrace.runtime.witness import witnessed

_COMPARED = 32
_REPEATED = 16  # Samples that differ are made about this many more times, so that chance is ruled out.
_SEARCHED = 1 << 17  # The most ids that are looked up, to find cached samples all over a source.
_TRIAL = -1  # The epoch of a row that is made only to be compared. The steps before a cache ignore epochs.
_FAILED, _END = "failed", "end"
_DIFFERS = "though its files and code are the same, {} is not as it was"


def is_trial(chunk: Chunk) -> bool:
    return bool(chunk.rows[0, EPOCH] == _TRIAL)


def _fingerprint(item: Any) -> str:
    """Text that is equal for equal items, whether or not they have been stored."""
    if type(item) is Failure:
        if item.fatal:
            raise raisable(item.error)
        return "dropped" if item is DROPPED else _FAILED
    stored = _as_stored(dict(item) if type(item) is Batch else item)
    with suppress(Exception):
        return digest(stored)
    return type(item).__name__  # It holds a handle, and cannot be compared.


def _as_stored(value: Any) -> Any:
    """Pickling may change an object's type or its attributes."""
    if type(value) is dict:
        return {name: _as_stored(each) for name, each in value.items()}
    if type(value) is tuple:
        return tuple(map(_as_stored, value))
    if type(value) in IMMUTABLE or type(value) is np.ndarray or isinstance(value, np.generic):
        return value
    return pickle.loads(pickled(value))


def _unrepeatable(cache: DiskCache, what: str) -> Error:
    return Error(
        f"the steps before {cache.op.describe()} do not give the same result twice, as {what} shows, so "
        "nothing can tell whether the cache is stale. Pass key= to name the cache yourself, and it will be "
        "used unchecked. If they draw random numbers on threads, take those from map(..., rng=True)."
    )


def _reject_if_unlogged_change(cache: DiskCache, store: FolderStore) -> bool:
    if reason := cache.unlogged_change(store):
        cache.reject(store, reason)
    return bool(reason)


class SampleComparison:
    """Compares the samples of one level, until enough of those in the cache's store have proved the same."""

    def __init__(
        self, cache: DiskCache, level: Level, makers: Callable[[], list[MapStage]], *, from_lister: bool
    ) -> None:
        """With `from_lister`, the makers need only a row to make a sample, so any can be chosen."""
        self._cache, self._level, self._makers, self._from_lister = cache, level, makers, from_lister
        self._store: FolderStore | None = None
        self._left = 0
        self._compared: list[int] = []
        self._made: dict[int, str] = {}
        self._lock = asyncio.Lock()  # Epochs overlap.

    def is_due(self) -> bool:
        return self._left > 0 or self._store is not self._cache.store

    async def run(self, chunk: Chunk, context: Context) -> None:
        """Return once the cache's store may serve the chunk. That may be a new store."""
        async with self._lock:
            while True:
                if self._store is not (store := self._cache.store):
                    assert isinstance(store, FolderStore)
                    share = max(_COMPARED // len(self._cache.levels), 2)
                    self._left, self._compared = share if store.had_records else 0, []
                    if self._left and self._from_lister:
                        await self._compare(store, await in_thread(partial(self._all_over, store)), context)
                    self._store = store
                if self._left and store is self._cache.store:
                    assert isinstance(store, FolderStore)
                    await self._compare(store, chunk, context)
                if store is self._cache.store:
                    return

    def _all_over(self, store: FolderStore) -> Chunk:
        """Rows from all over the source, or from its start if reading far into it would be slow."""
        level, lister = self._level, self._level.lister
        assert lister is not None
        length = level.source_length() or _SEARCHED
        ids = np.linspace(0, length - 1, min(length, _SEARCHED)).round().astype(np.int64)
        rows = new_rows(lister.order.seed, 0, ids)
        rows = rows[store.had(self._cache.keys(level, store, rows))]
        if isinstance(source := level.sources[0], Source) and is_copied(source):
            rows = rows[: self._left]
        return Chunk(rows, np.empty((len(rows), 0), np.int64))

    async def _compare(self, store: FolderStore, chunk: Chunk, context: Context) -> None:
        keys = self._cache.keys(self._level, store, chunk.rows)
        wanted = store.had(keys) & ~np.isin(keys, self._compared)
        if chunk.failed:
            wanted &= [type(item) is not Failure for item in chunk.data]
        rows = np.flatnonzero(wanted)
        rows = np.sort(rows[np.unique(keys[rows], return_index=True)[1]])
        if not len(rows):
            return
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), self._left)).round().astype(np.int64)]
        chunk, keys = chunk.pick(rows.tolist()), keys[rows]
        made = await self._make(chunk, context)
        stored = await in_thread(lambda: [_fingerprint(store.get(key)[0]) for key in keys[:, None]])
        if failed := [row for row, each in enumerate(made) if each == _FAILED]:  # The fault may pass.
            for row, each in zip(failed, await self._make(chunk.pick(failed), context), strict=True):
                made[row] = each
        if differing := [row for row, each in enumerate(made) if each != stored[row]][:_REPEATED]:
            await self._check_repeatable(chunk, {row: made[row] for row in differing}, context)
            reason = _DIFFERS.format(f"sample {chunk.rows[differing[0], ID]}")
            await in_thread(partial(self._cache.reject, store, reason))
        else:
            await in_thread(partial(_reject_if_unlogged_change, self._cache, store))
        self._left -= len(keys)
        self._compared += keys.tolist()

    async def _check_repeatable(self, chunk: Chunk, made: dict[int, str], context: Context) -> None:
        rows = [row for row, each in made.items() if each != _FAILED]
        for _ in range(_REPEATED // len(rows) if rows else 0):
            for row, again in zip(rows, await self._make(chunk.pick(rows), context), strict=True):
                if again not in (made[row], _FAILED):
                    raise _unrepeatable(self._cache, f"sample {chunk.rows[row, ID]}")

    async def _make(self, chunk: Chunk, context: Context) -> list[str]:
        """The fingerprint of what the steps make of each row. Each row is a job of its own."""
        errors: list[Exception] = []

        async def make(row: int) -> None:
            part = chunk.pick([row])
            part.rows[:, EPOCH] = _TRIAL
            part = part if part.data is None else part.holding(detached(part.data))
            try:
                for stage in self._makers():
                    part = await stage.run_apart(part, context)
            except Exception as error:
                errors.append(error)

        async with task_group() as tasks:
            for row in range(len(chunk)):
                tasks.start_soon(make, row)
        if errors:
            raise errors[0]
        return [self._made.pop(key) for key in chunk.rows[:, KEY].tolist()]

    def receive(self, chunk: Chunk) -> None:
        """For the step that would store these rows, had they been the run's."""
        self._made.update(zip(chunk.rows[:, KEY].tolist(), map(_fingerprint, chunk.items()), strict=True))


class CheckedRecording(Recording):
    """A recording that is compared before it is played, and whose rows get the keys of this run's seed."""

    def __init__(self, stages: Sequence[Stage], cache: RunCache, tuner: ChunkTuner) -> None:
        super().__init__(stages, cache.store, tuner)
        self._cache = cache
        self._disk = cache if isinstance(cache, DiskCache) else None
        self._witnesses = [] if cache.witness is None else [cache.witness]
        self._ready = self._disk is None
        self._old_seeds: tuple[int, ...] = ()  # The recording's, if they are not this run's.

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        await context.previous_epoch()
        if not self._ready and (cache := self._disk) is not None:
            with witnessed(self._witnesses):
                while cache.key is None and await self._differs(cache, context):
                    pass
            old, new = await in_thread(cache.recorded_seeds), cache.key_rules.seeds
            self._old_seeds = old if old != new and len(old) == len(new) else ()  # A key allows any steps.
            self._store, self._ready = cache.store, True
        await super().run(inbox, outbox, context)

    async def _differs(self, cache: DiskCache, context: Context) -> bool:
        """Whether the start of the recording differs from a new one. If so, the cache gets another store."""
        store = cache.store
        assert isinstance(store, FolderStore)
        if not store.has(LENGTH)[0]:
            return False
        stored = await in_thread(partial(_recorded_start, store))
        if (made := await self._make_start(len(stored), context)) != stored and _FAILED in made:
            made = await self._make_start(len(stored), context)  # The fault may pass.
        if made == stored:
            return await in_thread(partial(_reject_if_unlogged_change, cache, store))
        for _ in range(max(_REPEATED // len(stored), 1)):
            if (
                _FAILED not in (again := await self._make_start(len(stored), context)) + made
                and again != made
            ):
                raise _unrepeatable(cache, "the start of the epoch")
        await in_thread(partial(cache.reject, store, _DIFFERS.format("the start of the epoch")))
        return True

    async def _make_start(self, count: int, context: Context) -> list[str]:
        """The fingerprints of the first items. The run's log of errors does not count their bad samples."""
        made: list[str] = []
        shared = replace(context.shared, tolerate=lambda error, sample: None)
        async with run_epochs(self._stages, [0], Meter(), Context(shared)) as next_epoch:
            epoch = await next_epoch()
            assert epoch is not None
            async for chunk in epoch.output:
                made += await in_thread(partial(_fingerprints, chunk[: count - len(made)]))
                shared.ledger.drop(chunk.rows)
                if len(made) == count:
                    return made
        return [*made, _END]

    async def _record(self, outbox: Chunks, context: Context) -> None:
        self._cache.progress.done = 0
        try:
            with witnessed(self._witnesses):
                await super()._record(outbox, context)
        finally:
            self._cache.progress.end()

    def _write(self, chunk: Chunk, first: int) -> None:
        if self._disk and not chunk.failed:
            self._disk.remove_stale()
        super()._write(chunk, first)
        self._cache.progress.add(len(chunk))
        if (cache := self._disk) and cache.witness and not cache.witness.drew:
            # A key that does not follow from its row's id and lineage fits no other seed.
            cache.witness.drew |= not _translate(chunk, cache.key_rules, cache.key_rules.seeds)

    def _placed(self, chunk: Chunk, position: int, context: Context) -> Chunk:
        chunk = super()._placed(chunk, position, context)
        if self._disk and self._old_seeds:
            _translate(chunk, self._disk.key_rules, self._old_seeds)
        return chunk


def _translate(chunk: Chunk, rules: KeyRules, old_seeds: Sequence[int]) -> bool:
    """`KeyRules.translate`, for a chunk's rows and those of its batches."""
    found = [rules.translate(chunk.rows, old_seeds, are_members=False)]
    for rows in chunk.members or ():
        found.append(rules.translate(flat := rows.reshape(-1, ROW_WIDTH), old_seeds, are_members=True))
        if old_seeds != rules.seeds:
            rows[...] = flat.reshape(rows.shape)
    return all(found)


def _fingerprints(chunk: Chunk) -> list[str]:
    return list(map(_fingerprint, chunk.items() if chunk.members is None else chunk.data))


def _recorded_start(store: FolderStore) -> list[str]:
    """The fingerprints of the items that hold the first few dozen samples, and of the end if that is near."""
    (length,), found, samples = store.get(LENGTH), [], 0
    for position in range(length):
        found += _fingerprints(chunk := read(store, position, 1))
        samples += 1 if chunk.members is None else max(len(chunk.members[0]), 1)
        if samples >= _COMPARED:
            return found
    return [*found, _END]
