"""Records that are all one size."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral

import numpy as np

from headrace.formats.access import StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.paths import Path
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Extents, Records
from headrace.formats.storage.file_records import FileRecords


class FixedLength(FileRecords):
    """A uint8 array of `record_bytes` for each record. Each file may have a header and a footer to skip."""

    def __init__(
        self,
        files: Path | Iterable[Path],
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(files, storage_options=storage_options)
        self._record_bytes = _size("record_bytes", record_bytes, least=1)
        self._header_bytes = _size("header_bytes", header_bytes, least=0)
        self._footer_bytes = _size("footer_bytes", footer_bytes, least=0)

    @cached_property
    def _starts(self) -> Ids:
        reader = self.for_reading(in_order=True)
        self._compressed()  # All at once, rather than with a request for each file in turn.
        return np.cumsum(
            [0, *(self._count(reader._contents(file)) for file in range(len(self._files.paths)))]
        )

    def _count(self, contents: Contents) -> int:
        size = whole_size(contents)
        count, spare = divmod(size - self._header_bytes - self._footer_bytes, self._record_bytes)
        if spare or count < 0:
            raise FormatError(
                f"{contents.path}: its {size} bytes are not a whole number of {self._layout()}. "
                "If it is cut short, copy it again. If it is another kind of file, leave it out with a glob."
            )
        return count

    def _layout(self) -> str:
        ends = f" between a header of {self._header_bytes} and a footer of {self._footer_bytes}"
        return f"records of {self._record_bytes}{ends if self._header_bytes or self._footer_bytes else ''}"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, ids: Ids) -> Extents:
        files = self._starts.searchsorted(ids, "right") - 1
        offsets = self._header_bytes + (ids - self._starts[files]) * self._record_bytes
        return Extents(self._files.paths, files, offsets, np.full(len(ids), self._record_bytes))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return Records.of(records).data.reshape(len(ids), self._record_bytes)

    def key(self, index: int) -> str | int:
        extents = self.locate(np.array([index]))
        return self._key(file := extents.files[0], index - self._starts[file], extents.offsets[0])

    def __repr__(self) -> str:
        return (
            f"FixedLength({self._files!r}, {self._record_bytes}, {self._header_bytes}, {self._footer_bytes})"
        )


def whole_size(contents: Contents) -> int:
    size = contents.size()
    if contents.damage is not None:
        raise FormatError(f"{contents.path}: {contents.damage}. Copy the file again.")
    return size


def _size(name: str, value: int, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= value <= MAX_RECORD_BYTES:
        raise ValueError(f"{name} must be a whole number from {least} to {MAX_RECORD_BYTES}, not {value!r}")
    return int(value)
