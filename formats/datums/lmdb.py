"""Reading an LMDB file without the library, which allows a process only one handle on a file.

The file is a B-tree of pages. A page's header starts with its number, and ends with its flags and the bounds
of its free space. The offsets of its nodes follow. A node is 4 bytes of size, 2 of flags, 2 of key size, the
key and the value. In a branch page, the first 6 bytes are the number of the child.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.access import FileAccess, read_extents
from headrace.formats.datums.database import REMEDY, with_damage
from headrace.formats.errors import FormatError
from headrace.formats.indexed import Damage
from headrace.formats.native import helper, kernel
from headrace.formats.paths import PackedStrings, digest
from headrace.formats.source import Ids
from headrace.formats.storage.crc32c import load
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records
from headrace.formats.storage.versions import CHANGED

_OLD_HEADER, _NEW_HEADER = 16, 24
"""The bytes of a page's header in LMDB 0.9 and 1.0."""
_BAD_PAGE, _PAST_END, _TOO_LONG, _NAMED = -1, -2, -3, -4
"""Codes that take the place of an entry's length. `_NAMED` marks a named database, which is not a record."""
_MAX_PAGES = 1 << 46
"""Page numbers are taken modulo this, so that the offset of a damaged one cannot overflow."""

_BRANCH, _LEAF, _KINDS = 1, 2, 0x6F
_OVERFLOWS, _IS_DATABASE = 1, 2
_NODE_HEADER = 8


@kernel
def _read_nodes(pages: Any, numbers: Any, header: int, leaves: bool, file_bytes: int, seen: Any) -> Any:
    """The offset and length of each value in leaf pages, or of each child of branch pages.

    A damaged page gives one `_BAD_PAGE` entry. `seen` marks the pages visited, so that a cycle ends.
    """
    size, count = pages.shape[1], 0
    entries = np.empty((pages.size // _NODE_HEADER, 2), np.int64)
    for row, number in enumerate(numbers):
        page, found = pages[row], -1
        kind = load(page, header - 6, 2) & _KINDS
        if load(page, 0, 8) == number and kind == (_LEAF if leaves else _BRANCH) and not seen[number]:
            seen[number] = True
            found = _read_page(page, number * size, header, leaves, file_bytes, entries[count:])
        if found < 0:
            entries[count, 0], entries[count, 1], found = number * size, _BAD_PAGE, 1
        count += found
    return entries[:count].copy()


@helper
def _read_page(page: Any, origin: int, header: int, leaf: bool, file_bytes: int, entries: Any) -> Any:
    """Fill an entry for each of the page's nodes. Returns their count, or -1 if the page is damaged."""
    size, base = len(page), header if header == _NEW_HEADER else 0
    lower, upper = base + load(page, header - 4, 2), base + load(page, header - 2, 2)
    count = (lower - header) // 2
    if count < 1 or not lower <= upper <= size - count * _NODE_HEADER:
        return -1
    for index in range(count):
        node = base + load(page, header + 2 * index, 2)
        if not upper <= node <= size - _NODE_HEADER:
            return -1
        length, flags, key = load(page, node, 4), load(page, node + 4, 2), load(page, node + 6, 2)
        value = node + _NODE_HEADER + key + (key & 1 if header == _NEW_HEADER else 0)
        if not leaf:
            offset, length = (length | flags << 32) % _MAX_PAGES * size, size
        elif flags > _IS_DATABASE or value + (8 if flags == _OVERFLOWS else length) > size:
            return -1
        elif flags == _OVERFLOWS:
            offset = load(page, value, 8) % _MAX_PAGES * size + header
        else:
            offset, length = origin + value, _NAMED if flags else length
        if offset < 2 * size:  # No node may point into the two meta pages.
            return -1
        if length > MAX_RECORD_BYTES:
            length = _TOO_LONG
        elif offset + length > file_bytes:
            length = _PAST_END
        entries[index, 0], entries[index, 1] = offset, length
    return count


_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_VERSIONS = {_OLD_HEADER: 1, _NEW_HEADER: 3}
_META = struct.Struct("<4sI16x IH42x 4xHH24xQQ QQ")
_ENCRYPTED, _DUPSORT = 0x2000, 0x04
_MAX_DEPTH = 32
_WINDOW_BYTES = 1 << 20
_FINGERPRINT_BYTES = 64 << 10

_CONVERT = "Copy its records to a plain LMDB, as DatumWriter makes."
_REASONS = {
    _BAD_PAGE: f"a page is damaged, and the records under it are lost. {REMEDY}",
    _PAST_END: f"the file ends before this place, so it is cut short or damaged. {REMEDY}",
    _TOO_LONG: f"the record claims more than the limit of {MAX_RECORD_BYTES >> 30} GiB. {REMEDY}",
}


class _Meta(NamedTuple):
    """One of the two meta pages that start the file. Commits overwrite them alternately."""

    magic: bytes
    version: int
    page_bytes: int
    file_flags: int
    flags: int
    depth: int
    records: int
    root: int
    last_page: int
    commit: int


class LmdbFile:
    """The unnamed database, as of its last commit. An entry is a value's offset and length."""

    backend = "lmdb"

    def __init__(self, path: str, access: FileAccess) -> None:
        self.files, self._path, self._paths, self._access = [path], path, PackedStrings([path]), access
        self._header = _header_bytes(path, access.contents(path).read(0, 32))
        self._meta = meta = self._read_meta()
        if meta.file_flags & _ENCRYPTED:
            raise FormatError(f"{path} is an encrypted LMDB, which is not supported. {_CONVERT}")
        if meta.flags & _DUPSORT:
            raise FormatError(f"{path} allows several values for a key (dupsort), unlike Caffe's. {_CONVERT}")

    def _read_meta(self) -> _Meta:
        contents = self._access.contents(self._path)

        def meta_at(offset: int) -> _Meta:
            data = contents.read(offset + self._header, _META.size)
            meta = _Meta._make(_META.unpack(data.ljust(_META.size, b"\0")))
            sized = 256 <= meta.page_bytes <= 1 << 16 and meta.page_bytes.bit_count() == 1
            if len(data) < _META.size or meta.magic != _MAGIC or not sized or meta.depth > _MAX_DEPTH:
                raise FormatError(f"{self._path}: the LMDB's first pages are cut short or damaged. {REMEDY}")
            if meta.version != _VERSIONS[self._header]:
                raise FormatError(
                    f"{self._path} has LMDB's data version {meta.version}, not 1 or 3. {_CONVERT}"
                )
            return meta

        first = meta_at(0)
        return max(meta_at(first.page_bytes), first, key=lambda meta: meta.commit)  # The second, on a tie.

    def _check_unchanged(self) -> None:
        """Compare the meta pages, since a writer with `writemap` can reuse pages before the mtime changes."""
        if self._read_meta() != self._meta:
            raise FormatError(f"{self._path} {CHANGED}")

    def sizes(self) -> dict[str, int]:
        used = (self._meta.last_page + 1) * self._meta.page_bytes
        return {self._path: min(used, self._access.size(self._path))}

    def fingerprint(self) -> str:
        """A hash of the first pages. It omits the file's size, which on Windows is that of the whole map."""
        meta = self._meta
        used = min(max(meta.last_page - 1, 0) * meta.page_bytes, _FINGERPRINT_BYTES)
        return digest(_META.pack(*meta), self._access.contents(self._path).read(2 * meta.page_bytes, used))

    def scan(self) -> Iterator[Ids | Damage]:
        meta, size = self._meta, self._access.contents(self._path).size()
        count, named, damaged = 0, 0, False
        for entries in self._values(size):
            is_named = entries[:, 1] == _NAMED
            count, named = count + len(entries), named + int(is_named.sum())
            damaged |= bool((entries[~is_named, 1] < 0).any())
            yield from with_damage(entries[~is_named], _REASONS)
        if count != meta.records and not damaged:
            reason = f"the LMDB should have {meta.records} records, but {count} were found. {REMEDY}"
            yield Damage((0, 0), reason)
        elif named == count > 0:
            raise FormatError(f"{self._path} has only named databases, and Caffe's have no name. {_CONVERT}")

    def _values(self, size: int) -> Iterator[Ids]:
        meta = self._meta
        if meta.depth:
            inside = (meta.root + 1) * meta.page_bytes <= size
            root = [
                meta.root % _MAX_PAGES * meta.page_bytes,
                meta.page_bytes if inside else _PAST_END,
            ]
            yield from self._values_below(
                np.array([root]), meta.depth, size, np.zeros(size // meta.page_bytes, bool)
            )

    def _values_below(self, entries: Ids, levels: int, size: int, seen: NDArray[np.bool_]) -> Iterator[Ids]:
        """The entries of the values that are `levels` below the pages in `entries`, with damage in place."""
        page_bytes = self._meta.page_bytes
        step, bad = _WINDOW_BYTES // page_bytes, np.flatnonzero(entries[:, 1] < 0)
        cuts = np.unique(np.concatenate([np.arange(0, len(entries), step), bad, bad + 1]))
        for window in filter(len, np.split(entries, cuts) if levels else [entries]):
            if not levels or window[0, 1] < 0:
                yield window
                continue
            data, numbers = self.read(self.locate(window)).data, window[:, 0] // page_bytes
            nodes = _read_nodes(data.reshape(-1, page_bytes), numbers, self._header, levels == 1, size, seen)
            yield from self._values_below(nodes, levels - 1, size, seen)

    def locate(self, entries: Ids) -> Extents:
        return Extents(self._paths, np.zeros(len(entries), np.int64), entries[:, 0], entries[:, 1])

    def read(self, extents: Extents) -> Records:
        records = read_extents(extents, self._access, evenly=True)
        self._check_unchanged()
        return records

    def key(self, record: int, entry: Ids) -> str:
        return f"{self._path}: record {record} at byte {entry[0]}"


def _header_bytes(path: str, head: bytes) -> int:
    """The size of a page's header, which tells the LMDB's version. The magic number follows the header."""
    if (header := head.find(_MAGIC)) in _VERSIONS:
        return header
    if header >= 0 or _MAGIC[::-1] in head:
        machine = "32-bit" if header >= 0 else "big-endian"
        raise FormatError(
            f"{path} is the LMDB of a {machine} machine, which is not supported. "
            "Run `mdb_dump` on such a machine, and `mdb_load` on this one."
        )
    raise FormatError(
        f"{path} is not an LMDB file, or its start is damaged. Give the folder of an LMDB or a LevelDB."
    )
