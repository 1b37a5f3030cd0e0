"""The base of every format: where a sample lies, its bytes, and what they mean."""

import copy
import operator
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, FileStamps
from headrace.formats.columns import Columns, Ints, to_samples
from headrace.formats.errors import FormatError
from headrace.formats.paths import PackedStrings, number_of
from headrace.formats.storage.blocks import BlockCache, Blocks
from headrace.formats.storage.extents import Extent as Extent
from headrace.formats.urls import public

Ids = Ints

_CHUNK_SECONDS, _REMOTE_CHUNK_SECONDS = 0.005, 0.5  # How long a chunk of a plain `for` loop may take.
_SIZES_SAMPLED = 1000
_LOCATED_AT_ONCE = 1 << 16


class Source(ABC):
    """An indexed data set, read a chunk of samples at a time. Subclass it for a format of your own.

    Only `__len__` and `parse` are required. The engine calls `len` once, off the loop, before anything else:
    list files and build indexes there, not in the constructor. It then calls `locate`, `read` and `parse`
    from several threads, or on copies in worker processes. If a call raises, the chunk is halved until the
    bad samples stand alone.

    `stateless`, `immutable`, `fresh_columns` and `small_files` are promises that let the engine work faster.
    Each counts only for the class whose body sets it, since a subclass may not keep it.

    Example:
        >>> class Squares(formats.Source):
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def parse(self, records, ids):
        ...         return {"square": ids**2}
        >>> [batch["square"].tolist() for batch in hr.Pipeline(Squares()).batch(2)]
        [[0, 1], [4, 9]]
    """

    stateless: bool = False
    """The methods have no side effects and read no global that changes, and the source can be pickled. The
    engine may then use larger chunks, more threads, and processes for decoding."""

    immutable: bool = False
    """The length and the samples never change. If it is also `stateless`, a Loader reads ahead into the next
    epoch."""

    fresh_columns: bool = False
    """`parse` returns Python values and new NumPy arrays, and keeps none of them. A whole batch is then
    delivered without a copy."""

    small_files: bool = False
    """Each sample is a whole file of modest size. The files are then read without being measured first."""

    long_reads: bool = False
    """Extents may run to many megabytes. They are then read ahead by a stage of their own."""

    storage_options: Mapping[str, Any] | None = None
    """Credentials and settings, for extents that name URLs."""

    @abstractmethod
    def __len__(self) -> int: ...

    def locate(self, ids: Ids) -> Sequence[Extent]:
        """Where each sample is stored. A source that needs no file returns no extents, as this default does.

        Args:
            ids: The indices of the samples, as an int64 array.
        """
        return ()

    def read(self, extents: Sequence[Extent]) -> Sequence[bytes]:
        """The bytes of each extent. This default reads local files and URLs.

        Args:
            extents: What `locate` returned.

        Raises:
            FormatError: If a file is too short for its extent, or has changed since it was first read.
        """
        return self._file_access.read(extents)

    @abstractmethod
    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        """The samples: a list of them, or a dict with an array or a list for each field.

        Args:
            records: What `read` returned.
            ids: The indices of the samples, as an int64 array.
        """

    def key(self, index: int) -> str | int:
        """What an error calls this sample. The default is its file and offset, or else its index."""
        for file, offset, _ in self.locate(np.array([index])):
            name = public(os.fsdecode(file))
            return f"{name}: record {index} at byte {offset}" if offset else name
        return index

    def fingerprint(self) -> str:
        """Text that tells this data from other data of the same length, wherever it is stored.

        A saved state holds it, and is refused by a source with another. It should read no sample.
        """
        return ""

    def data_files(self) -> Iterable[str]:
        """The files that hold the data, for a source that has many samples to a file.

        A disk cache then watches them, and a saved state covers a small sample of their contents.
        """
        return ()

    def weigh(self, ids: Ids) -> Ids | None:
        """About how many bytes each sample takes, or None if only reading it would tell.

        The engine limits a chunk's memory by this. With None it goes by the lengths of the extents, or reads
        a few samples at a time.

        Args:
            ids: The indices of the samples, as an int64 array.
        """
        return None

    def blocks(self) -> Blocks | None:
        """The runs of samples that must be decoded together, or None if each can be read by itself.

        A shuffle then keeps to a few blocks at a time, and all workers share one copy of each. This may be
        called for every chunk, so it should do no I/O after the first time. See `Blocks` for an example.
        """
        return None

    def from_blocks(self, ids: Ids, load: Callable[[int], Columns]) -> Columns:
        """For `parse`: copies of these samples, out of a cache that holds two windows of `blocks`.

        Args:
            ids: The indices of the samples, as an int64 array.
            load: Given a block's number, returns all its samples in the form that `parse` does.

        Raises:
            ValueError: If the blocks do not cover `ids`, or `load` returns the wrong number of samples.
        """
        if (blocks := blocks_of(self)) is None:
            raise ValueError(f"{type(self).__name__} calls from_blocks, so it must define blocks().")
        return self._block_cache.gather(blocks, ids, load)

    def list_lengths(self, field: str) -> NDArray[Any] | None:
        """The length of `field` in every sample, or None if only reading the samples would tell.

        `pack` plans its rows from these integers, so that its result is indexed. It is called off the loop.

        Args:
            field: The name of a field whose values are arrays.
        """
        return None

    @property
    def lazy_length(self) -> bool:
        """Whether finding the length takes a scan, so that `reach` answers long before `len` does."""
        return False

    def _has_lanes(self) -> bool:
        """Whether its blocks are dealt into several lanes. This starts no scan."""
        return not self.lazy_length and (blocks := blocks_of(self)) is not None and blocks.lanes > 1

    def reach(self, count: int) -> int:
        """`count`, or the length if that is less."""
        return min(count, len(self))

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        count = self.reach(index + 1) if index >= 0 else len(self)
        if not -count <= index < count:
            raise IndexError(f"index {index} is out of range for {count} samples")
        try:
            return self._samples(np.array([index % count]))[0]
        except FormatError as error:
            if str(key := self.key(index % count)) in str(error):
                raise
            raise FormatError(f"{key}: {error}") from error

    def __iter__(self) -> Iterator[Any]:
        if overrides(self, "__getitem__"):
            yield from map(self.__getitem__, range(len(self)))
            return
        start, rows = 0, 1
        self.reach(0)  # The files are listed before the copy is made, so that the listing is kept.
        seconds = _REMOTE_CHUNK_SECONDS if has_urls(self) else _CHUNK_SECONDS
        reader = self._for_reading(in_order=True) if is_copied(self) else self
        try:
            while start < (stop := reader.reach(start + rows)):
                started = time.perf_counter()
                try:
                    samples: Iterable[Any] = reader._samples(np.arange(start, stop))
                except Exception:  # Yield the samples before the bad one, and then raise with its name.
                    samples = map(reader.__getitem__, range(start, stop))
                quick = time.perf_counter() - started < seconds
                start, rows = stop, 2 * rows if quick else max(rows // 2, 1)
                yield from samples
        finally:
            if reader is not self:
                reader._end_reading()

    def _samples(self, ids: Ids) -> list[Any]:
        return to_samples(self.parse(self.read(self.locate(ids)), ids))

    # What a source learns as it reads goes in cached properties, which a disk cache's name leaves out.
    @cached_property
    def _file_access(self) -> FileAccess:
        return FileAccess(self.storage_options, type(self).__qualname__)

    @cached_property
    def _block_cache(self) -> BlockCache:
        return BlockCache()

    def _for_reading(self, *, in_order: bool) -> Self:
        """A shallow copy with a block cache of its own, so that two runs do not evict each other's blocks."""
        reader = copy.copy(self)
        reader._file_access, reader._block_cache = self._file_access, BlockCache()
        return reader

    def _list_fields(self) -> list[str] | None:
        """The fields that the format says are lists, or None if only reading the samples would tell."""
        return None

    def _end_reading(self) -> None:
        """Let go of cached blocks and open files. The source can still be read."""
        self._block_cache.clear()

    def _file_stamps(self) -> FileStamps:
        """For a disk cache: the state of the `data_files`, or else of every file that `locate` names."""
        if overrides(self, "data_files") or not overrides(self, "locate"):
            return self._file_access.stamps(PackedStrings(map(os.fsdecode, self.data_files())))
        files: list[Ints] = [np.empty(0, np.int64)]

        def paths() -> Iterator[str]:
            count = 0
            for start in range(0, len(self), _LOCATED_AT_ONCE):
                numbers: dict[Any, int] = {}
                extents = self.locate(np.arange(start, min(start + _LOCATED_AT_ONCE, len(self))))
                found = [numbers.setdefault(extent[0], len(numbers)) for extent in extents]
                files.append(np.array(found, np.int64) + count)
                count += len(numbers)
                yield from map(os.fsdecode, numbers)

        stamps, owners = self._file_access.stamps(PackedStrings(paths())), np.concatenate(files)
        return stamps._replace(files_of=owners.take) if len(owners) == len(self) else stamps

    def _is_raw(self, extents: Sequence[Extent]) -> bool:
        """Whether `read` would return these bytes as they are stored, so that the engine may fetch them."""
        return not overrides(self, "read")

    def _parse_for_batch(self, records: Sequence[bytes], ids: Ids) -> Columns:
        """`parse`, where the columns go straight to the batcher, and so may be `Ragged`."""
        return self.parse(records, ids)


def promises(source: Any, name: str, *methods: str) -> bool:
    """Whether a source, or a class of them, sets the promise `name` in its own class body.

    If only some `methods` matter, a subclass that overrides none of them inherits the promise.
    """
    kind = source if isinstance(source, type) else type(source)
    for members in map(vars, kind.__mro__ if Source in kind.__mro__ else ()):
        if name in members or not methods or not members.keys().isdisjoint(methods):
            return members.get(name) is True
    return False


def overrides(source: Source, method: str) -> bool:
    return getattr(type(source), method) is not getattr(Source, method)


def keeps_samples(source: Source) -> bool:
    """Whether a built-in format's ids and files are as that format made them, and not a subclass's own."""
    methods = "__len__", "__getitem__", "locate", "read", "parse", "data_files"
    return all(getattr(type(source), name).__module__.startswith("headrace.") for name in methods)


def blocks_of(source: Source) -> Blocks | None:
    """`source.blocks()`, checked. It is looked up on the class, since `blocks` is a natural name for data."""
    blocks = type(source).blocks(source)
    if not isinstance(blocks, Blocks | None):
        name, found = type(source).__name__, type(blocks).__name__
        raise ValueError(f"{name}.blocks() must return a formats.Blocks or None, not a {found}.")
    return blocks


def knows_lengths(source: Any) -> bool:
    """Whether it has a `list_lengths`, and no subclass has changed the samples since. This reads nothing."""
    for members in map(vars, type(source).__mro__ if isinstance(source, Source) else ()):
        if not members.keys().isdisjoint(("list_lengths", "parse", "__getitem__")):
            return "list_lengths" in members and overrides(source, "list_lengths")
    return False


def is_copied(source: Source) -> bool:
    """Whether a run may read it through a copy, which holds that run's blocks or its scan."""
    return source.lazy_length or blocks_of(source) is not None


def has_urls(source: Source) -> bool:
    """Whether it was given a URL among its files."""
    return "_file_access" in vars(source) and source._file_access.remote


def hold_files(source: Source, paths: Iterable[str]) -> None:
    """Hold a source to its files as they are when it lists them, unless a subclass may be writing them."""
    if promises(source, "immutable", "locate", "read"):
        source._file_access.hold(paths)


def listed_stamps(source: Source, paths: Iterable[str]) -> FileStamps:
    """A quicker `_file_stamps`, for a source whose samples are these files, which it already holds."""
    if not promises(source, "immutable", "__len__", "__getitem__", "locate", "read", "data_files"):
        return Source._file_stamps(source)
    return source._file_access.stamps(PackedStrings(paths), hold=False)._replace(files_of=np.asarray)


def stamps_with_table(source: Source, paths: Iterable[str], table: str, rows: str) -> FileStamps:
    """`listed_stamps`, and then the file that lists them.

    Its stamp comes from `rows`, a hash of what was read from it, so writing the same rows is no change.
    """
    files, own = listed_stamps(source, paths), source._file_access.stamps(PackedStrings([table]))
    return files._replace(
        paths=PackedStrings(chain(files.paths, own.paths)),
        stamps=np.append(files.stamps, number_of(rows)),
        modes=np.append(files.modes, own.modes),
        groups=np.append(files.groups, own.groups),
    )


def sampled_sizes(source: Source) -> Ids:
    """The sizes of evenly spaced files of `source`. Asking a store for millions would take minutes."""
    count = min(len(source), _SIZES_SAMPLED)
    extents = source.locate(np.arange(count) * len(source) // count)
    return source._file_access.sizes([extent.file for extent in extents])
