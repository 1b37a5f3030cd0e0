"""The reader: from a chunk's ids to its bytes, or to the items of a source that has no files."""

import asyncio
import operator
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import aiofiles
import numpy as np

from headrace.batch import ID, Rows
from headrace.formats import ImageFolder, ImageList
from headrace.formats.columns import SCALARS, Columns, Ints
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Extent, Ids, Source, check_length, is_ours
from headrace.formats.storage.extents import Extents, Records
from headrace.formats.storage.stored import Stored
from headrace.formats.urls import is_url
from headrace.runtime.chunk import Chunk, detached, size_of
from headrace.runtime.failure import Failure
from headrace.runtime.step import Job
from headrace.runtime.waiting import in_thread, task_group
from headrace.stages.source_step import SourceStep
from headrace.steps import Call, ColumnStep
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.random import salt_of

_LONG_BYTES = 4 << 20
_SAMPLES_LOCATED = 1024
_IMAGES_AT_ONCE = 16
_GLANCED_ITEMS = 64


class Read(SourceStep):
    """Reads a chunk's extents where the map stage runs. On the loop, it reads the long ones side by side."""

    name = "reader"

    def __init__(self, source: Source, waits: Waits, on: str | None, concurrency: int | None = None) -> None:
        super().__init__(source, waits, on, concurrency)
        self.opaque = self.runs_user_code
        if self._by_extents and not is_ours(type(source).locate):
            _find_files(source)

    @property
    def _by_extents(self) -> bool:
        return type(self._source).read is Source.read

    @property
    def _reads_images(self) -> bool:
        return type(self._source) in (ImageFolder, ImageList) and not self._source._file_access.remote

    def stride(self, byte_limit: int) -> int:
        return _IMAGES_AT_ONCE if self._reads_images else super().stride(byte_limit)

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if isinstance(self._source, Stored) and not chunk.failed:
            with suppress(Exception):  # Halving the chunk finds whose error it is.
                # Located once, both to be weighed and to be read.
                if isinstance(extents := self._waits.call(self._source.locate, chunk.ids), Extents):
                    chunk = chunk.holding(extents, failed=False)
        return super().__call__(chunk, job)

    def weigh(self, chunk: Chunk) -> Ints | None:
        if isinstance(chunk.data, Extents):
            return chunk.data.lengths
        if isinstance(self._source, Stored) or not self._by_extents:
            return super().weigh(chunk)
        if self._reads_images:
            return None  # A `stat` for each file would cost more than reading them a few at a time.
        try:
            lengths = self._lengths([Extent(*extent) for extent in self._source.locate(chunk.ids)])
            return None if None in lengths else np.array(lengths, np.int64).reshape(len(chunk))
        except Exception:
            return None  # Reading finds whose error it is.

    def _lengths(self, extents: list[Extent], *, asks: bool = False) -> list[int | None]:
        """Unless it `asks` the store, None for a whole object that was never listed or read."""
        access = self._source._file_access
        whole = [file for file, _, length in extents if length is None]
        whole = [file for file in whole if asks or not is_url(file) or access._client.stamps.get(str(file))]
        sizes = dict(zip(whole, access.sizes(whole).tolist(), strict=True))
        return [sizes.get(file) if length is None else length for file, _, length in extents]

    def _ask(self, columns: Columns, ids: Ids) -> Columns:
        records = self._source.read(columns if isinstance(columns, Extents) else self._source.locate(ids))
        return records if isinstance(records, Records) else list(records)

    async def on_loop(self, chunk: Chunk, job: Job, timeout: float | None) -> Chunk:
        if chunk.failed:  # Some rows are in a cache.
            return await in_thread(partial(self, chunk, job))
        # Threads of our own, since the loop's default ones are the host's, and would outlive the run.
        loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(4, "headrace reader")
        try:
            if (weights := await loop.run_in_executor(threads, self.weigh, chunk)) is None:
                return await loop.run_in_executor(threads, self, chunk, job)
            chunk = job.fitting(chunk, weights)
            long = await loop.run_in_executor(threads, self._long_extents, chunk, weights)
            records: list[Any] = [None] * len(chunk)

            def check_version(extent: Extent, descriptor: int) -> None:
                self._source._file_access.versions.check(os.fsdecode(extent.file), os.fstat(descriptor))

            async def read_long(row: int, extent: Extent) -> None:
                try:
                    async with aiofiles.open(extent.file, "rb", executor=threads) as file:
                        size = await file.seek(0, 2)  # So that a false length allocates nothing large.
                        await file.seek(extent.offset)
                        data = await file.read(min(extent.length or 0, size))
                        await loop.run_in_executor(threads, check_version, extent, file.fileno())
                        records[row] = check_length(extent, data)
                except Exception as error:
                    records[row] = Failure(error, self.name)

            async with task_group() as tasks:
                for row, extent in long.items():
                    tasks.start_soon(read_long, row, extent)
                if short := [row for row in range(len(chunk)) if row not in long]:
                    done = await loop.run_in_executor(
                        threads, self._waits.call, self._make, chunk.pick(short), 0, job
                    )
                    for row, record in zip(short, done.data, strict=True):
                        records[row] = record
            return chunk.holding(records)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _long_extents(self, chunk: Chunk, weights: Ints) -> dict[int, Extent]:
        if not self._by_extents or weights.max() < _LONG_BYTES:
            return {}
        try:
            extents = [Extent(*extent) for extent in self._source.locate(chunk.ids)]
        except Exception:
            return {}  # The short way finds whose error it is.
        long = {row: extent for row, extent in enumerate(extents) if (extent.length or 0) >= _LONG_BYTES}
        return {row: extent for row, extent in long.items() if not is_url(extent.file)}


def _find_files(source: Source) -> None:
    """Hold a user's source to the files that it takes parts of, or each worker would find its own version."""
    count = min(len(source), _SAMPLES_LOCATED)
    with suppress(Exception):  # Reading finds whose error it is.
        access, extents = source._file_access, source.locate(np.arange(count) * len(source) // count)
        access.sizes({file for file, offset, _ in extents if offset and not is_url(file)})


class Gather(ColumnStep):
    """Copies items out of a range, an array, a list or a tuple. No code of the user's runs."""

    name = "reader"

    def __init__(self, source: Any, on: str | None) -> None:
        self._source = source
        # A list stays here: its items are objects, so each worker would need a copy of them all.
        self.on = on or ("thread" if isinstance(source, list | tuple) else None)
        self.light = self.on is None

    def weigh(self, chunk: Chunk) -> Ints:
        ids = chunk.rows[:, ID]
        some = map(self._source.__getitem__, ids[:: len(ids) // _GLANCED_ITEMS + 1].tolist())
        if SCALARS.issuperset(map(type, some)):  # Weighing numbers would take longer than gathering them.
            return np.zeros(len(ids), np.int64)
        return np.fromiter(map(size_of, map(self._source.__getitem__, ids.tolist())), np.int64, len(ids))

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        if isinstance(self._source, np.ndarray) and not self._source.dtype.hasobject:
            return np.asarray(self._source[rows[:, ID]])
        if isinstance(self._source, range) and max(abs(self._source.start), abs(self._source.stop)) < 2**62:
            return (rows[:, ID] * self._source.step + self._source.start).tolist()
        return detached(list(map(self._source.__getitem__, rows[:, ID].tolist())))


class GetItem(Call):
    """Calls a data set's own `__getitem__`."""

    gets_indices = True

    def __init__(self, source: Any, on: str, protect: bool) -> None:
        """With `protect`, samples are copied, because a later function might change them in place."""
        name = f"reader({type(source).__name__}.__getitem__)"
        super().__init__(name, partial(operator.getitem, source), salt_of("source"), on, None, rng=False)
        self.keep = detached if protect else None

    def inputs(self, chunk: Chunk) -> list[Any]:
        ids: list[Any] = chunk.rows[:, ID].tolist()
        return [item or index for item, index in zip(chunk.data, ids, strict=True)] if chunk.failed else ids
