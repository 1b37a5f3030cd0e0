"""The reader for URLs: a chunk's requests wait together on the loop, and all else is done on threads."""

import bisect
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.formats.errors import StoreError
from headrace.formats.source import Extent, Source, is_ours
from headrace.formats.storage.extents import Extents, Records
from headrace.formats.storage.file_records import FileRecords
from headrace.formats.urls import is_url
from headrace.runtime.chunk import Chunk
from headrace.runtime.failure import Failure
from headrace.runtime.step import Job
from headrace.runtime.waiting import in_thread
from headrace.stages.reader import Read

if TYPE_CHECKING:
    from headrace.formats.remote.fetch import Fetch

_UNMEASURED_OBJECTS = 64  # The most of unknown size that a chunk asks for.


class ReadUrls(Read):
    remote = True

    async def on_loop(self, chunk: Chunk, job: Job, timeout: float | None) -> Chunk:
        try:
            if (planned := await in_thread(partial(self._waits.call, self._plan, chunk, job))) is None:
                return await in_thread(partial(self, chunk, job))
            chunk, rows, fetch = planned
            await fetch.run()
            return await in_thread(partial(self._filled, chunk, rows, fetch))
        except StoreError as error:
            return chunk.holding([Failure(error, self.name, fatal=True)] * len(chunk))

    def _plan(self, chunk: Chunk, job: Job) -> tuple[Chunk, list[int], "Fetch"] | None:
        """The part of the chunk that there is room for, its rows that are in no cache, and their requests."""
        source = self._source
        rows = [row for row, item in enumerate(chunk.items()) if type(item) is not Failure]
        try:
            located = source.locate(chunk.ids[rows])
            if isinstance(source, FileRecords) and type(source).read is FileRecords.read:
                plain = isinstance(located, Extents) and source.lie_plain(located)
            else:
                plain = type(source).read is Source.read
            if not plain or len(extents := [Extent(*extent) for extent in located]) != len(rows):
                return None
            weights = np.zeros(len(chunk), np.int64)
            lengths, guess = (
                self._lengths(extents, asks=job.strict),
                (job.byte_limit or 0) // _UNMEASURED_OBJECTS,
            )
            weights[rows] = [guess if length is None else length for length in lengths]
            part = job.fitting(chunk, weights)
            count = bisect.bisect_left(rows, len(part))
            fetch = source._file_access.fetch(extents[:count])
        except StoreError:
            raise
        except Exception:
            job.cut = None
            return None  # Halving the chunk finds whose error it is.
        return part, rows[:count], fetch

    def _filled(self, chunk: Chunk, rows: list[int], fetch: "Fetch") -> Chunk:
        items: list[Any] = list(chunk.items())
        for row, record in zip(rows, fetch.records(), strict=True):
            items[row] = record if type(record) is bytes else Failure(record, self.name)
        filled = chunk.holding(items)
        if isinstance(self._source, FileRecords) and not filled.failed:
            return chunk.holding(Records.of(items), failed=False)
        return filled


def reads_urls(source: Source) -> bool:
    """Our own sources know. Of the user's, we go by its options or its first extent."""
    if type(source).read is not Source.read or is_ours(type(source).locate):
        return "_file_access" in vars(source) and source._file_access.remote
    try:
        return source.storage_options is not None or is_url(source.locate(np.array([0]))[0][0])
    except Exception:
        return False
