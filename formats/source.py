"""The base of every format: where a sample lies, its bytes, and what they mean."""

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.formats.columns import Columns, Ints, to_samples
from headrace.formats.errors import FormatError
from headrace.formats.urls import public

if TYPE_CHECKING:
    from headrace.formats.access import FileAccess

Ids = Ints


class Extent(NamedTuple):
    """A run of bytes in a file, which may be a URL. With no `length`, it runs to the file's end."""

    file: str | os.PathLike[str]
    offset: int = 0
    length: int | None = None


class Source(ABC):
    """An indexed data set, read a chunk of samples at a time. Subclass it for a format of your own.

    The engine calls `len` once, off the loop, before anything else: list files and build indexes there,
    not in the constructor. It then calls `locate`, `read` and `parse` from several threads, or on pickled
    copies in worker processes. If a call raises, the chunk is halved until the bad samples stand alone.
    """

    long_reads: bool = False
    """True if extents may run to many megabytes. They are then read ahead by a stage of their own."""

    storage_options: Mapping[str, Any] | None = None
    """For extents that name URLs."""

    @cached_property
    def _file_access(self) -> "FileAccess":
        from headrace.formats.access import FileAccess  # It imports this module.

        return FileAccess(self.storage_options, type(self).__qualname__)

    @abstractmethod
    def __len__(self) -> int: ...

    def locate(self, ids: Ids) -> Sequence[Extent]:
        """The extent of each sample. A source that needs no file returns none, as this default does."""
        return ()

    def read(self, extents: Sequence[Extent]) -> Sequence[bytes]:
        """The bytes of each extent."""
        return self._file_access.read(extents)

    @abstractmethod
    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        """The samples, with no I/O: a list of them, or a dict with an array or a list for each field."""

    def _parse_for_batch(self, records: Sequence[bytes], ids: Ids) -> Columns:
        """As our own `parse`, where the columns go straight to a batcher. They may then be `Ragged`."""
        return self.parse(records, ids)

    def key(self, index: int) -> str | int:
        """What an error calls this sample."""
        for file, offset, _ in self.locate(np.array([index])):
            name = public(os.fsdecode(file))
            return f"{name}: record {index} at byte {offset}" if offset else name
        return index

    def fingerprint(self) -> str:
        """Tells this data from other data of the same length, wherever it lies. Reads no sample."""
        return ""

    def __getitem__(self, index: int) -> Any:
        ids = np.array([position_of(index, len(self))])
        return to_samples(self.parse(self.read(self.locate(ids)), ids))[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


def is_ours(code: Any) -> bool:
    """Whether a class or a method is headrace's own. A user's subclass may still inherit such methods."""
    return bool(code.__module__.startswith("headrace."))


def position_of(index: int, count: int) -> int:
    if not -count <= operator.index(index) < count:
        raise IndexError(f"index {index} is out of range for {count} samples")
    return operator.index(index) % count


def check_length(extent: Extent, data: bytes) -> bytes:
    """`data`, if it is all that `extent` promised."""
    file, offset, length = extent
    if length is not None and len(data) < length:
        raise FormatError(
            f"{public(os.fsdecode(file))}: expected {length} bytes at byte {offset}, "
            f"but the file ends after {len(data)} of them."
        )
    return data
