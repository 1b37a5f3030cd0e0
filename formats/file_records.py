"""Records that lie one after another in files, any of which may be compressed."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, FileSet, FileStamps, StorageOptions, read_extents
from headrace.formats.description import text_of
from headrace.formats.detect import codec_of, starts_with
from headrace.formats.errors import FormatError
from headrace.formats.indexed import Damage, Indexed
from headrace.formats.paths import Path, digest
from headrace.formats.source import Extent, Ids, Source, keeps_samples
from headrace.formats.storage.blocks import BlockCache, Blocks
from headrace.formats.storage.contents import CODECS, Contents, Inflated
from headrace.formats.storage.extents import Extents, Records, groups_of
from headrace.formats.urls import public

_WINDOW_FILES = 32  # How many compressed files a shuffle mixes. Twice as many stay open.
_LANES = 8
_FILES_IN_ORDER = 4  # How many stay open when there is no shuffle.
_UNKNOWN, _PLAIN = -1, 0
_FREE_RECORDS, _BYTES_PER_RECORD = 1 << 24, 2  # An index is refused only if it passes both limits.

# For each compression that is not read: the pattern that starts its files, if it has one, and its extensions.
_UNREAD: dict[str, tuple[bytes | None, tuple[str, ...]]] = {
    "LZ4": (rb"\x04\x22\x4d\x18[\x40-\x7d][\x40\x50\x60\x70]|\x02\x21\x4c\x18", (".lz4",)),
    "Snappy": (rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0", (".snappy", ".sz")),
    "Brotli": (None, (".br",)),
    "zlib": (None, (".zz", ".zlib", ".deflate")),
    "LZMA": (None, (".lzma",)),
    "lzip": (rb"LZIP\x01", (".lz",)),
    "LZO": (rb"\x89LZO\0\r\n", (".lzo",)),
    "Unix compress": (None, (".Z",)),
    "zip": (rb"PK\x03\x04", ()),
    "7-Zip": (rb"7z\xbc\xaf\x27\x1c", ()),
    "RAR": (rb"Rar!\x1a\x07", ()),
}


class _Codecs:
    """Each file's index into CODECS. A file's first bytes are read when it is first asked about."""

    def __init__(self, files: FileSet, tell: Callable[[bytes], str | None]) -> None:
        self._files, self._tell = files, tell

    @cached_property
    def _numbers(self) -> NDArray[np.int8]:
        return np.full(len(self._files.paths), _UNKNOWN, np.int8)

    def __getitem__(self, files: Ids) -> NDArray[np.int8]:
        if len(unknown := files[self._numbers[files] == _UNKNOWN]):
            heads = self._files.access.heads(self._files.paths.take(unknown := np.unique(unknown)))
            self._numbers[unknown] = [CODECS.index(self._tell(head)) for head in heads]
        return self._numbers[files]


class FileRecords(Source):
    """The base of such formats. If a file is compressed, its extents count bytes of the inflated data."""

    _codec_of = staticmethod(codec_of)
    _file_set: ClassVar[type[FileSet]] = FileSet
    _lanes: int | None = 1
    """Of a shuffle of compressed files. With None, the number of files decides. Saved states depend on it."""

    def __init__(self, files: Path | Iterable[Path], *, storage_options: StorageOptions = None) -> None:
        self._cache, self._in_order = BlockCache(), False  # `_cache` is unused, but caches' names hold it.
        self._file_access = FileAccess(storage_options)
        self._files = self._file_set(files, self._file_access)
        self._codecs = _Codecs(self._files, self._codec_of)

    @property
    @abstractmethod
    def _starts(self) -> Ids:
        """The id of each file's first record, and then the number of records."""

    def data_files(self) -> Iterable[str]:
        return self._files.paths

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def weigh(self, ids: Ids) -> Ids | None:
        return getattr(self.locate(ids), "lengths", None)  # A subclass may locate with a plain list.

    def blocks(self) -> Blocks | None:
        return Blocks(self._starts, *self._mixing()) if self._compressed() else None

    def _has_lanes(self) -> bool:
        if type(self).blocks is not FileRecords.blocks:
            return super()._has_lanes()
        return self._mixing()[1] > 1 and self._compressed()

    def _mixing(self) -> tuple[int, int]:
        """The window and the lanes of `blocks`."""
        lanes = self._lanes or (_LANES if len(self._files.paths) > _WINDOW_FILES else 1)
        return max(_WINDOW_FILES // lanes, 2), int(lanes)

    def _compressed(self) -> bool:
        return bool(self._codecs[np.arange(len(self._files.paths))].any())

    def _for_reading(self, *, in_order: bool) -> Self:
        reader = super()._for_reading(in_order=in_order)
        reader._in_order = in_order
        return reader

    def _file_stamps(self) -> FileStamps:
        stamps = super()._file_stamps()
        if not keeps_samples(self):
            return stamps
        return stamps._replace(files_of=lambda ids: self._starts.searchsorted(ids, "right") - 1)

    def _is_raw(self, extents: Sequence[Extent]) -> bool:
        own_read = type(self).read is not FileRecords.read
        return not own_read and isinstance(extents, Extents) and not self._codecs[extents.files].any()

    def read(self, extents: Sequence[Extent]) -> Sequence[bytes]:
        assert isinstance(extents, Extents)
        if not self._codecs[extents.files].any():
            return read_extents(extents, self._file_access)
        from headrace.formats.storage.pread import read_contents  # It loads Numba.

        records = Records.empty(extents.lengths)
        starts, plain = records.starts, self._codecs[extents.files] == _PLAIN
        if plain.any():
            self._file_access.read_into(records.data, starts[plain], extents[plain])
        for file, rows in groups_of(extents.files).items():
            if not plain[rows[0]]:
                contents, part = self._contents(file), extents[rows]
                contents.reach(int((part.offsets + part.lengths).max()))
                read_contents(records.data, starts[rows], part, contents)
        return records

    def _contents(self, file: int) -> Contents:
        path, codec = self._files.paths[file], CODECS[self._codecs[np.array([file])].item()]
        access = self._file_access
        if not codec:
            return access.contents(path)
        window, lanes = self._mixing()
        mixed = max(window * (self._block_cache.lanes or lanes), _WINDOW_FILES)
        kept = _FILES_IN_ORDER if self._in_order else 2 * mixed
        ((_, contents),) = self._block_cache.each(
            [file], lambda _: Inflated(path, codec, access.size(path), access.reader(path)), kept
        )
        return contents

    def _key(self, file: int, record: int, offset: int) -> str:
        inflated = " of the inflated data" if self._codecs[np.array([file])][0] else ""
        return f"{self._files.paths[file]}: {self._record_name(record)} at byte {offset}{inflated}"

    def _record_name(self, record: int) -> str:
        return f"record {record}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._files!r})"


class ScannedFiles(Indexed, FileRecords):
    """Files whose records are found by a scan. Each is a part of the index, with offsets and lengths."""

    def __init__(self, files: Path | Iterable[Path], *, storage_options: StorageOptions = None) -> None:
        super().__init__(files, storage_options=storage_options)

    @abstractmethod
    def _find(self, contents: Contents) -> Iterable[Ids | Damage]:
        """The entries of one file. Each lies inside the contents, and is at most MAX_RECORD_BYTES long."""

    def _count_parts(self) -> int:
        return len(self._files.paths)

    def _part_files(self, part: int) -> list[str]:
        return [self._files.paths[part]]

    def _scan(self, part: int) -> Iterator[Ids | Damage]:
        contents = self._contents(part)
        last: Damage | None = None  # Held back, since damaged compression may turn out to be its cause.
        count, size = 0, self._file_access.size(contents.path)
        for found in self._find(contents):
            if not isinstance(found, Damage) and len(found):
                check_index(contents.path, count := count + len(found), min(found[-1, :2].sum(), size))
            yield from [last] if last else []
            last = found if isinstance(found, Damage) else None
            yield from [] if last else [found]
        # Compressed data shows only at its end whether it is whole.
        entry = last.entry if last else (contents.size(), 0)
        if contents.damage is not None:
            yield Damage(entry, f"the rest of the file cannot be read: {contents.damage}. Copy it again.")
        elif last:
            yield last

    def _check_count(self, count: int) -> None:
        if count > _FREE_RECORDS:  # Many files may pass the limit together.
            check_index(repr(self), count, self._files.sizes.sum())

    @property
    def _starts(self) -> Ids:
        len(self)
        return self._index.starts

    def locate(self, ids: Ids) -> Sequence[Extent]:
        files, entries = self._entries(ids)
        return Extents(self._files.paths, files, entries[:, 0], entries[:, 1])

    def key(self, index: int) -> str | int:
        (file,), ((offset, _),) = self._entries(np.array([index]), damaged=True)
        return self._key(file, index - self._index.starts[file], offset)

    def fingerprint(self) -> str:
        # A state holds no length for these sources, so the same files in another format must differ here.
        return digest(self._kind.encode(), super().fingerprint().encode())


def check_compression(path: str, head: bytes) -> None:
    """For formats with no signature, which would take compressed bytes for their own."""
    for name, (signature, extensions) in _UNREAD.items():
        named = public(path).endswith(extensions) and text_of(head) is None
        if named or (signature and starts_with(head, signature)):
            raise FormatError(
                f"{path} is compressed with {name}, which cannot be read. "
                "Decompress it, or compress it with gzip, zstd, bzip2 or xz."
            )


def whole_size(contents: Contents) -> int:
    size = contents.size()
    if contents.damage is not None:
        raise FormatError(f"{contents.path}: {contents.damage}. Copy the file again.")
    return size


def check_index(
    title: str, records: int, stored_bytes: int, remedy: str = "Decompress it, or take out its blank lines."
) -> None:
    if records > max(_FREE_RECORDS, stored_bytes // _BYTES_PER_RECORD):
        raise FormatError(
            f"{title} is past the limit for an index: it has over {_FREE_RECORDS:,} records, and they take "
            f"under {_BYTES_PER_RECORD} bytes each on disk. {remedy}"
        )
