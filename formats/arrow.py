"""Arrow's IPC files and streams, such as Feather files and those in a Hugging Face cache.

Both are a run of messages, each a FlatBuffers header and a body. pyarrow decodes them, but cannot tell where
a batch lies or how many rows it has without reading it. So the headers are read here, and saved as an index.
"""

import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.arrow_values import pyarrow, storage_of
from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError
from headrace.formats.indexed import saved_entries
from headrace.formats.source import Extent, Source
from headrace.formats.tables import Damaged, Outline, Table, TableFormat

_MAGIC, _CONTINUATION = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_MOST_PADDING = 64
_MOST_HEADER_BYTES = 64 << 20
_EXPANSION = 2  # Assumed for a compressed batch, whose header does not tell its decoded size.


class Arrow(Table):
    """A dict for each row of Arrow files or streams, as in a Hugging Face cache. It needs the extra `arrow`.

    The values are those that `Parquet` gives.

    Args:
        files: A path, a URL, a glob, a folder or a list of them.
        columns: The names of the columns to read. None means all.
        lanes: How many lanes a shuffle or a shard has, as for `Parquet`.
        storage_options: Credentials and settings for URLs.

    Raises:
        ImportError: If pyarrow is not installed.
        ValueError: If `columns` or `lanes` is none of those.
        FormatError: On first use, if a file is not Arrow, is cut short, or has other columns.

    Example:
        >>> import pyarrow as pa, pyarrow.feather
        >>> pa.feather.write_feather(pa.table({"text": ["a", "b"], "n": [1, 2]}), "rows.arrow")
        >>> list(formats.Arrow("rows.arrow", ["text"]))
        [{'text': 'a'}, {'text': 'b'}]
    """

    stateless = immutable = fresh_columns = True
    _group_name = "record batch"

    def _messages(self, path: str) -> "_Messages":
        return _Messages(self._file_access, path)

    def _outline(self, path: str) -> Outline:
        messages = self._kept(path, self._messages)
        rows, sizes = messages.batches[:, [_Message._fields.index(name) for name in ("rows", "decoded")]].T
        return Outline(messages.schema, np.column_stack([rows, sizes, rows]))

    def _decode(self, path: str, group: int, rows: range, names: list[str]) -> Any:
        return self._kept(path, self._messages).decode(group, names)


class _Message(NamedTuple):
    """A row of the index."""

    kind: int
    offset: int
    header: int
    body: int
    rows: int = 0
    decoded: int = 0
    dictionary: int = 0
    is_delta: int = 0


class _Flat(NamedTuple):
    """A FlatBuffers table. Its fields go by their numbers in Arrow's Message.fbs."""

    data: bytes
    at: int

    @staticmethod
    def root(header: bytes) -> "_Flat":
        start = 8 if header.startswith(_CONTINUATION) else 4
        return _Flat(header, start + struct.unpack_from("<I", header, start)[0])

    def _place(self, field: int) -> int:
        places = self.at - struct.unpack_from("<i", self.data, self.at)[0]
        if 4 + 2 * field >= struct.unpack_from("<H", self.data, places)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, places + 4 + 2 * field)[0]
        return offset and self.at + offset

    def number(self, field: int, code: str) -> int:
        return struct.unpack_from(code, self.data, at)[0] if (at := self._place(field)) else 0

    def child(self, field: int) -> "_Flat":
        return _Flat(self.data, self._place(field) + self.number(field, "<I"))

    def pairs(self, field: int) -> Ints:
        """A vector of structs of two int64."""
        count = struct.unpack_from("<I", self.data, at := self.child(field).at)[0]
        return np.frombuffer(self.data, "<i8", 2 * count, at + 4).reshape(count, 2)


class _Messages:
    """One file's schema and index, and the reading of its batches."""

    def __init__(self, access: FileAccess, path: str) -> None:
        self._access, self._path, self._size = access, path, access.size(path)
        pa = pyarrow()
        try:
            index = saved_entries(access, path, "arrow", lambda: np.array(list(self._scan()), np.int64))
            self._head = self._read(int(index[0, 1]), int(index[0, 2]))
            self.schema = pa.ipc.open_stream(self._head).schema
        except (struct.error, ValueError, pa.ArrowException) as error:
            raise FormatError(f"{path} cannot be read as Arrow: {error}") from None
        self.batches = index[index[:, 0] == _BATCH]
        self._dictionaries = list(map(_Message._make, index[index[:, 0] == _DICTIONARY].tolist()))

    def _read(self, offset: int, length: int) -> bytes:
        length = min(length, self._size - offset)
        return self._access.read([Extent(self._path, offset, length)])[0] if length > 0 else b""

    def _scan(self) -> Iterator[_Message]:
        start, at, guess = self._read(0, _MOST_PADDING + 8), 0, 0
        if is_file := start.startswith(_MAGIC):
            at = len(start) - len(start[len(_MAGIC) :].lstrip(b"\0")) & -8
            tail = self._read(max(self._size - 10, 0), 10)
            if not tail.endswith(_MAGIC[:6]):
                raise ValueError("it is cut short")
        end = self._size - 10 - int.from_bytes(tail[:4], "little") if is_file else self._size
        first = at
        while at < end:
            header = self._read(at, max(guess, 8))
            prefix = 8 if header.startswith(_CONTINUATION) else 4
            length = prefix + struct.unpack_from("<I", header, prefix - 4)[0]
            if length == prefix and at > first:  # The end of the stream.
                return
            if length > min(end - at, _MOST_HEADER_BYTES):
                raise ValueError(f"it is cut short, damaged at byte {at}, or in another format")
            header += self._read(at + len(header), length - len(header))
            message = _parsed(header, at, guess := length)
            if (message.kind == _SCHEMA) != (at == first) or min(message[:6]) < 0:
                raise ValueError(f"it is damaged at byte {at}, or in another format")
            if (at := at + length + message.body) > end:
                raise ValueError("it is cut short")
            yield message
        if at == first:
            raise ValueError("it is empty")

    def _dictionaries_for(self, offset: int) -> list[_Message]:
        """In a stream, a dictionary holds until the next with its id. In a file, it may come last."""
        current: dict[int, list[_Message]] = {}
        for each in self._dictionaries:
            if each.offset < offset or each.dictionary not in current:
                current[each.dictionary] = [
                    *(current.get(each.dictionary, []) if each.is_delta else []),
                    each,
                ]
        return [each for messages in current.values() for each in messages]

    def decode(self, number: int, names: list[str]) -> Any:
        pa, batch = pyarrow(), _Message._make(self.batches[number].tolist())
        fields = sorted(map(self.schema.get_field_index, names))
        before = [
            Extent(self._path, it.offset, it.header + it.body) for it in self._dictionaries_for(batch.offset)
        ]
        spans = self._spans(batch, fields)
        records = self._access.read(
            before + [Extent(self._path, batch.offset + at, size) for at, size in spans]
        )
        head = b"".join([self._head, *records[: len(before)]])
        # The other columns' bytes stay zero, and their pages are never touched.
        stream = np.zeros(len(head) + batch.header + batch.body, np.uint8)
        stream.data[: len(head)] = head
        for (at, size), record in zip(spans, records[len(before) :], strict=True):
            stream.data[len(head) + at : len(head) + at + size] = record
        try:
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            decoded = pa.ipc.open_stream(pa.py_buffer(stream), options=options).read_next_batch()
            decoded.validate(full=True)  # Or a damaged offset would be followed out of its buffer.
        except MemoryError:
            raise
        except (OSError, StopIteration, pa.ArrowException) as error:
            raise Damaged(f"the record batch cannot be decoded: {error}") from None
        return pa.Table.from_batches([decoded])

    def _spans(self, batch: _Message, fields: list[int]) -> list[tuple[int, int]]:
        """The parts of a batch's message that these columns need."""
        whole = [(0, batch.header + batch.body)]
        if len(fields) == len(self.schema):
            return whole
        firsts = np.cumsum([0, *map(_count_buffers, self.schema.types)])
        buffers = _Flat.root(self._read(batch.offset, batch.header)).child(2).pairs(2)
        # A string view has any number of buffers, so the columns cannot be told apart.
        if len(buffers) != firsts[-1] or (buffers < 0).any() or (buffers.sum(1) > batch.body).any():
            return whole
        spans = [(0, batch.header)]
        for field in fields:
            if len(used := (own := buffers[firsts[field] : firsts[field + 1]])[own[:, 1] > 0]):
                start = int(used[:, 0].min())
                spans.append((batch.header + start, int(used.sum(1).max()) - start))
        return spans


def _parsed(header: bytes, offset: int, length: int) -> _Message:
    root = _Flat.root(header)
    kind, body, inner = root.number(1, "<B"), root.number(3, "<q"), root.child(2)
    message = partial(_Message, kind, offset, length, body)
    if kind == _BATCH:
        return message(inner.number(0, "<q"), body * (_EXPANSION if inner.number(3, "<I") else 1))
    if kind == _DICTIONARY:
        return message(dictionary=inner.number(0, "<q"), is_delta=inner.number(2, "<B"))
    return message()


def _count_buffers(kind: Any) -> int:
    """The least number of buffers that a column of this type has in a message."""
    types, kind = pyarrow().types, storage_of(kind)
    # Only these have no bitmap of nulls in a message.
    lacking = types.is_null(kind) or types.is_union(kind) or types.is_run_end_encoded(kind)
    children = (_count_buffers(kind.field(child).type) for child in range(kind.num_fields))
    return int(kind.num_buffers - lacking + sum(children))


class ArrowFormat(TableFormat):
    name, extensions = "arrow", (".arrow", ".arrows", ".feather")
    signature = rb"ARROW1\0\0|\xff\xff\xff\xff...\0[\x04-\x40]\0\0\0"

    def open(self) -> Source:
        return Arrow(self.files)
