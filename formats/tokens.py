"""Flat files of tokens: raw, NumPy's `.npy`, llm.c's shards, and Megatron's `.bin` with its `.idx`."""

import io
import math
import re
import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.formats.access import DataFiles, FileStamps, StorageOptions
from headrace.formats.columns import Columns, Ints, Ragged
from headrace.formats.description import Format
from headrace.formats.errors import Error, FormatError
from headrace.formats.file_records import FileRecords, check_compression, check_index, whole_size
from headrace.formats.indexed import for_each_file, saved_entries
from headrace.formats.paths import Path, digest
from headrace.formats.source import Ids, Source, keeps_samples
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records

_FIELD = "input_ids"
_SUFFIX = re.compile(r"\.(bin|npy)(\.(gz|zst|bz2|xz))?$")
_SIDECARS = r"_.*|(README|LICENSE).*|.*\.(idx|json|md|txt|csv(\.gz)?|crc|lock|ya?ml|py|pkl|model)"
_HEAD_BYTES = 16 << 10  # NumPy refuses a header of over 10,000 bytes.
_SCAN_BYTES = 4 << 20
_BOUNDS_HASHED = 1 << 16

# llm.c's header is 256 int32: one of these numbers, a version, and the count of tokens.
_SHARD_DTYPES, _SHARD_HEADER_BYTES = {20240520: "<u2", 20240801: "<u4"}, 1024

# Megatron's index has a magic string, a version, the dtype's code, and the counts of sequences and of
# documents plus one. Then come each sequence's length (int32) and offset in bytes (int64), each document's
# first sequence and the count of sequences (int64), and for multimodal data a byte for each sequence.
_INDEX_HEADER, _INDEX_MAGIC = struct.Struct("<9sQBQQ"), b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _TokenFiles(DataFiles):
    sidecars = _SIDECARS

    def _data_among(self, found: list[str], kept: list[str]) -> list[str]:
        """Only `.bin` and `.npy` files, if there are any. A lone index stands for its `.bin`."""
        named = set(self._patterns)
        if any(map(_SUFFIX.search, kept)):
            kept = [path for path in kept if path in named or _SUFFIX.search(path) or path.endswith(".idx")]
        kept = kept or [path for path in found if path.endswith(".idx")]
        indexes = {_index_of(path) for path in kept if not path.endswith(".idx")}
        return [re.sub(r"\.idx$", ".bin", path) for path in kept if path not in indexes]


def _index_of(path: str) -> str:
    return f"{_SUFFIX.sub('', path)}.idx"


class _Layout(NamedTuple):
    """What a file's header, or the header of its index, says."""

    dtype: np.dtype[Any]
    offset: int
    """Of the first token."""
    shape: tuple[int, ...]
    index_file: str | None = None


class _Index(NamedTuple):
    dtype: np.dtype[Any]
    offsets: Ints
    """Where each file's first token lies."""
    starts: Ints
    """The id of each file's first sample, and then the number of samples."""
    bounds: Ints | None
    """Each document's first token, counted through all the files, and then the end. Windows need none."""
    indexes: list[str]
    """Megatron's, for the files that have one."""


class Tokens(FileRecords):
    """`{"input_ids": array}` for each window or document in flat files of tokens.

    With neither `length` nor `end`, the documents are those of a Megatron `.idx` beside each file, or the
    rows of a `.npy` file with two axes. No sample reaches from one file into the next.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. They may be compressed.
        dtype: The tokens' integer type. A `.npy` file, a `.idx` and llm.c's header give it. For any other
            file it is required, since no guess is safe.
        length: Gives windows of this many tokens. A shorter rest at the end of a file is no window.
        end: Gives documents that close with this token, which is kept. The rest of a file is a document too.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: If `dtype` is no integer type, `length` or `end` is out of range, or both are given.
        FormatError: On first use, if a file is cut short, has another dtype, or needs one of the arguments.

    Example:
        >>> np.uint16([5, 6, 0, 7, 0, 8]).tofile("train.bin")
        >>> [sample["input_ids"].tolist() for sample in formats.Tokens("train.bin", "uint16", end=0)]
        [[5, 6, 0], [7, 0], [8]]
        >>> formats.Tokens("train.bin", "uint16", length=3)[1]
        {'input_ids': array([7, 0, 8], dtype=uint16)}
    """

    stateless = immutable = fresh_columns = True
    _file_set, _lanes = _TokenFiles, None

    def __init__(
        self,
        files: Path | Iterable[Path],
        dtype: DTypeLike | None = None,
        *,
        length: int | None = None,
        end: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(files, storage_options=storage_options)
        if length is not None and end is not None:
            raise ValueError("give length for windows or end for documents, and not both. See also pack().")
        self._dtype = None if dtype is None else _integer_dtype(dtype)
        self._length = _whole("length", length, 1, MAX_RECORD_BYTES // 8)
        self._end = _whole("end", end, -(2**63), 2**64 - 1)

    @cached_property
    def _index(self) -> _Index:
        paths, reader = list(self._files.paths), self._for_reading(in_order=True)
        self._compressed()  # Fetches every file's first bytes at once, not with one request after another.
        found = for_each_file(reader._outline, len(paths), self._file_access)
        layouts = [layout for layout, _ in found]
        for path, layout in zip(paths, layouts, strict=True):
            if layout.dtype != layouts[0].dtype:
                raise FormatError(
                    f"the tokens are {layouts[0].dtype} in {paths[0]}, but {layout.dtype} in {path}. "
                    "Make a source for each dtype."
                )
        totals, bounds = np.array([math.prod(layout.shape) for layout in layouts]), None
        if self._length:
            counts = totals // self._length
        else:
            counts, firsts = np.array([len(ends) for _, ends in found]), totals.cumsum() - totals
            bounds = np.concatenate([[0], *(ends for _, ends in found)])
            bounds[1:] += firsts.repeat(counts)
        offsets = np.array([layout.offset for layout in layouts])
        indexes = [layout.index_file for layout in layouts if layout.index_file]
        return _Index(layouts[0].dtype, offsets, np.append(0, counts.cumsum()), bounds, indexes)

    def _outline(self, file: int) -> tuple[_Layout, Ints]:
        """A file's layout, and how many tokens lie before the end of each of its documents."""
        contents = self._contents(file)
        path, layout = contents.path, self._layout(contents)
        if self._length:
            return layout, np.empty(0, np.int64)
        if (end := self._end) is not None:
            if not np.iinfo(layout.dtype).min <= end <= np.iinfo(layout.dtype).max:
                raise FormatError(f"{path} has tokens of {layout.dtype}, and none of those can be end={end}.")
            part = f"{layout.dtype.str} {layout.offset} {end}"
            ends = saved_entries(self._file_access, path, "ends", lambda: self._scan(contents, layout), part)
        elif layout.index_file:
            ends = _indexed_ends(self._file_access.contents(layout.index_file), path, layout)
        elif len(layout.shape) == 2:
            ends = np.arange(1, layout.shape[0] + 1 if layout.shape[1] else 1) * layout.shape[1]
        else:
            raise FormatError(
                f"{path} has no Megatron index at {_index_of(path)}, so nothing says where a sample ends. "
                "Pass length= for windows, or end= for the token that closes a document."
            )
        if (longest := np.diff(ends, prepend=0).max(initial=0)) * layout.dtype.itemsize > MAX_RECORD_BYTES:
            raise FormatError(
                f"{path} has a document of {longest:,} tokens, over the limit of {MAX_RECORD_BYTES >> 30} "
                "GiB. Check dtype and end, or pass length= for windows."
            )
        return layout, ends

    def _layout(self, contents: Contents) -> _Layout:
        path, head, size = contents.path, contents.read(0, _HEAD_BYTES), whole_size(contents)
        magic, index = int.from_bytes(head[:4], "little"), _index_of(path)
        if head.startswith(b"PK\x03\x04"):
            raise FormatError(f"{path} is a zip file, as from torch.save or np.savez. Save it with np.save.")
        check_compression(path, head)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            layout = _npy_layout(path, head)
        elif magic in _SHARD_DTYPES and len(head) >= _SHARD_HEADER_BYTES:
            count = int.from_bytes(head[8:12], "little")
            layout = _Layout(self._dtype or np.dtype(_SHARD_DTYPES[magic]), _SHARD_HEADER_BYTES, (count,))
        elif self._file_access.is_file(index):
            dtype = _index_header(self._file_access.contents(index))[0]
            layout = _Layout(dtype, 0, (-(-size // dtype.itemsize),), index)
        elif self._dtype is not None:
            layout = _Layout(self._dtype, 0, (-(-size // self._dtype.itemsize),))
        else:
            raise FormatError(
                f"{path} has no header, and no Megatron index at {index}, so nothing gives its tokens' type. "
                "Pass the dtype that it was written with, such as dtype='uint16' or dtype='uint32'."
            )
        if self._dtype is not None and self._dtype.name != layout.dtype.name:
            raise FormatError(
                f"{layout.index_file or path} says that the tokens are {layout.dtype}, not {self._dtype}."
            )
        if (needed := layout.offset + (count := math.prod(layout.shape)) * layout.dtype.itemsize) != size:
            raise FormatError(
                f"{path} has {size:,} bytes, where {count:,} tokens of {layout.dtype} would take {needed:,}. "
                "It is cut short, or has another dtype."
            )
        return layout

    def _scan(self, contents: Contents, layout: _Layout) -> Ints:
        found, count, width = [np.empty(0, np.int64)], 0, layout.dtype.itemsize
        total, stored_bytes = math.prod(layout.shape), self._file_access.size(contents.path)
        for first in range(0, total, _SCAN_BYTES // width):
            tokens = np.frombuffer(contents.read(layout.offset + first * width, _SCAN_BYTES), layout.dtype)
            closes = tokens == self._end
            closes[-1] |= first + len(tokens) == total
            found.append(first + 1 + np.flatnonzero(closes))
            check_index(contents.path, count := count + len(found[-1]), stored_bytes, "Check dtype and end.")
        return np.concatenate(found)

    @property
    def _starts(self) -> Ids:
        return self._index.starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, ids: Ids) -> Extents:
        index = self._index
        files, width = index.starts.searchsorted(ids, "right") - 1, index.dtype.itemsize
        if (bounds := index.bounds) is None:
            counts = np.full(len(ids), self._length)
            firsts = (ids - index.starts[files]) * counts
        else:
            firsts, counts = bounds[ids] - bounds[index.starts[files]], bounds[ids + 1] - bounds[ids]
        return Extents(self._files.paths, files, index.offsets[files] + firsts * width, counts * width)

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        tokens = self._tokens(records)
        return {_FIELD: list(tokens) if isinstance(tokens, Ragged) else tokens}

    def _parse_for_batch(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return {_FIELD: self._tokens(records)} if keeps_samples(self) else self.parse(records, ids)

    def _tokens(self, records: Sequence[bytes]) -> NDArray[Any] | Ragged:
        stored, dtype = Records.of(records), self._index.dtype
        values = stored.data.view(dtype).astype(dtype.newbyteorder("="), copy=False)
        rows = Ragged(values, np.append(0, stored.ends // dtype.itemsize))
        return values.reshape(len(rows), rows.longest) if len(rows) * rows.longest == len(values) else rows

    def _list_fields(self) -> list[str]:
        return [_FIELD]

    def list_lengths(self, field: str) -> NDArray[Any] | None:
        """The number of tokens in each sample, from the index."""
        if field != _FIELD:
            raise ValueError(f"{self!r} has no field {field!r}. It has only {_FIELD!r}")
        if (bounds := self._index.bounds) is None:
            return np.broadcast_to(np.int32(self._length or 0), len(self))
        lengths = np.empty(len(self), np.int32)
        np.subtract(bounds[1:], bounds[:-1], out=lengths, casting="unsafe")
        return lengths

    def key(self, index: int) -> str | int:
        extents = self.locate(np.array([index]))
        return self._key(file := extents.files[0], index - self._starts[file], extents.offsets[0])

    def _record_name(self, record: int) -> str:
        return f"{'window' if self._length else 'document'} {record}"

    def data_files(self) -> Iterable[str]:
        return [*self._files.paths, *self._index.indexes]

    def _file_stamps(self) -> FileStamps:
        stamps = super()._file_stamps()
        return stamps._replace(files_of=None) if self._index.indexes else stamps  # A sample has two files.

    def fingerprint(self) -> str:
        index = self._index
        bounds = b"" if index.bounds is None else index.bounds[:: len(self) // _BOUNDS_HASHED + 1].tobytes()
        settings = f"{index.dtype.str} {self._length} {self._end} {super().fingerprint()}"
        return digest(settings.encode(), bounds)

    def __repr__(self) -> str:
        given = {"dtype": self._dtype and str(self._dtype), "length": self._length, "end": self._end}
        settings = "".join(f", {name}={value!r}" for name, value in given.items() if value is not None)
        return f"{type(self).__name__}({self._files!r}{settings})"


def _integer_dtype(given: Any) -> np.dtype[Any]:
    """Python's `int` is refused, since it says nothing of how many bytes a stored token has."""
    try:
        if given not in (int, "int") and (dtype := np.dtype(given)).kind in "iu":
            return cast(np.dtype[Any], dtype)
    except TypeError:
        pass
    raise ValueError(f"dtype must be one of NumPy's integer types, such as 'uint16', not {given!r}")


def _whole(name: str, value: Any, least: int, most: int) -> int | None:
    if value is not None and not (
        isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
    ):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return None if value is None else int(value)


def _npy_layout(path: str, head: bytes) -> _Layout:
    npy, file = np.lib.format, io.BytesIO(head)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except Exception as error:  # NumPy lets the errors of Python's own parser through.
        raise FormatError(f"{path} has a damaged .npy header: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise FormatError(f"{path} is {dtype} of shape {shape}. Tokens are integers, with one axis or two.")
    if by_column and len(shape) == 2 and min(shape) > 1:
        raise FormatError(f"{path} is in Fortran's order. Save np.ascontiguousarray of it.")
    return _Layout(dtype, file.tell(), shape)


def _index_header(index: Contents) -> tuple[np.dtype[Any], int, int]:
    """The tokens' dtype, the number of sequences, and the number of entries for documents."""
    head = index.read(0, _INDEX_HEADER.size).ljust(_INDEX_HEADER.size, b"\xff")
    magic, version, code, sequences, documents = _INDEX_HEADER.unpack(head)
    if (magic, version) != (_INDEX_MAGIC, 1) or code not in _INDEX_DTYPES:
        raise FormatError(f"{index.path} is not Megatron's index of integer tokens, in its 'mmap' form.")
    if index.size() - (needed := len(head) + 12 * sequences + 8 * documents) not in (0, sequences):
        raise FormatError(
            f"{index.path} has {index.size():,} bytes, where Megatron's index of {sequences:,} sequences "
            f"would take {needed:,}. It is cut short, or another program's."
        )
    return np.dtype(_INDEX_DTYPES[code]), sequences, documents


def _indexed_ends(index: Contents, path: str, layout: _Layout) -> Ints:
    """A document may have several sequences, as after `--split-sentences`."""
    _, count, documents = _index_header(index)
    data = index.read(_INDEX_HEADER.size, 12 * count + 8 * documents)
    lengths, pointers = np.frombuffer(data, "<i4", count), np.frombuffer(data, "<i8", count, 4 * count)
    firsts = np.frombuffer(data, "<i8", documents, 12 * count) if documents > 1 else np.arange(count + 1)
    bounds = np.append(0, lengths.cumsum(dtype=np.int64))
    is_ordered = (
        (lengths >= 0).all() and (np.diff(firsts) >= 0).all() and (firsts[0], firsts[-1]) == (0, count)
    )
    if not is_ordered or (pointers != bounds[:-1] * layout.dtype.itemsize).any():
        raise FormatError(f"{index.path} is damaged: its lengths, offsets and documents do not agree.")
    if bounds[-1] != layout.shape[0]:
        raise FormatError(
            f"{index.path} lists {bounds[-1]:,} tokens, but {path} has {layout.shape[0]:,}. Copy both again."
        )
    ends: Ints = bounds[firsts[1:]]
    return ends


class TokensFormat(Format):
    """Tokens have no signature, so they are told by their names, where no other format is found."""

    name, extensions, sidecars = "tokens", (".bin", ".npy"), _SIDECARS
    image_field = label_field = ""
    documents = True
    settings: ClassVar = {"dtype": str, "length": int, "end": int}

    def open(self) -> Source:
        files = [file for file in self.files if _SUFFIX.search(file)] or self.files
        try:
            len(source := Tokens(files, **self.chosen))
        except ValueError as error:
            raise Error(f"--format: {error}") from None
        except FormatError as error:
            example = " The command takes these as in --format tokens:dtype=uint16,end=50256."
            raise Error(f"{error}{example * ('Pass ' in str(error))}") from None
        return source
