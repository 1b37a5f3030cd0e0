"""What the engine can ask of our own file formats, beyond what it asks of any source."""

import copy
import operator
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, Self

import numpy as np

from headrace.formats.columns import to_samples
from headrace.formats.errors import FormatError
from headrace.formats.source import Ids, Source, position_of
from headrace.formats.storage.blocks import BlockCache, Blocks

_CHUNK_SECONDS, _REMOTE_CHUNK_SECONDS = 0.005, 0.5


class Stored(Source):
    """Many samples to a file.

    `locate` and `parse` raise a FormatError that says what is wrong. Their callers add where, from `key`.
    What it finds out about its files goes in cached properties, which a disk cache's name leaves out.
    """

    def __init__(self) -> None:
        self._cache, self._in_order = BlockCache(), False

    @property
    def scans(self) -> bool:
        """Its length is found by reading it, so `reach` can answer long before `len` does."""
        return False

    @abstractmethod
    def files(self) -> Iterable[str]:
        """The paths that hold the data."""

    def reach(self, count: int) -> int:
        """`count`, or the length if that is less."""
        return min(count, len(self))

    def blocks(self) -> Blocks | None:
        """None if any sample can be read by itself."""
        return None

    def weigh(self, ids: Ids) -> Ids | None:
        """About how many bytes each sample takes, if that is known without reading it."""
        try:
            return getattr(self.locate(ids), "lengths", None)
        except (FormatError, OSError):
            return None  # Reading finds whose error it is.

    def for_reading(self, *, in_order: bool) -> Self:
        """A copy with inflated blocks of its own, so that two readers do not evict each other's."""
        reader = copy.copy(self)
        reader._cache, reader._in_order = BlockCache(), in_order
        return reader

    def close(self) -> None:
        """Let go of inflated blocks and open files. The source can still be read."""
        self._cache.clear()

    def _samples(self, ids: Ids) -> list[Any]:
        return to_samples(self.parse(self.read(self.locate(ids)), ids))

    def __getitem__(self, index: int) -> Any:
        index = position_of(index, self.reach(operator.index(index) + 1) if index >= 0 else len(self))
        try:
            return self._samples(np.array([index]))[0]
        except FormatError as error:
            raise FormatError(f"{self.key(index)}: {error}") from error

    def __iter__(self) -> Iterator[Any]:
        return self._by_chunks() if type(self).__getitem__ is Stored.__getitem__ else super().__iter__()

    def _by_chunks(self) -> Iterator[Any]:
        start, rows = 0, 1
        self.reach(0)  # Before the copy, so that what it finds is kept.
        seconds = _REMOTE_CHUNK_SECONDS if self._file_access.remote else _CHUNK_SECONDS
        with closing(self.for_reading(in_order=True)) as reader:
            while start < (stop := reader.reach(start + rows)):
                started = time.perf_counter()
                try:
                    samples: Iterable[Any] = reader._samples(np.arange(start, stop))
                except Exception:  # Give what comes before the bad one, and then name it.
                    samples = map(reader.__getitem__, range(start, stop))
                quick = time.perf_counter() - started < seconds
                start, rows = stop, 2 * rows if quick else max(rows // 2, 1)
                yield from samples
