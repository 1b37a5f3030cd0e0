"""Text files, a line at a time."""

import codecs
from collections.abc import Iterator, Sequence

import numpy as np

from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES
from headrace.formats.storage.file_records import ScannedFiles
from headrace.formats.storage.indexed import Damage

_WINDOW_BYTES = 1 << 20
_CR, _LF = b"\r\n"


class TextLines(ScannedFiles):
    """A `str` for each line of UTF-8 text, blank ones too, without its LF, CRLF or CR."""

    _kind = "lines"

    def _find(self, contents: Contents) -> Iterator[Ids | Damage]:
        # Most lines of UTF-16 would pass for UTF-8.
        if contents.read(0, 2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            yield Damage((0, 0), "the file is UTF-16. Save it as UTF-8.")
            return
        start = at = len(codecs.BOM_UTF8) if contents.read(0, 3) == codecs.BOM_UTF8 else 0
        # One byte more than the window, to see whether an LF follows a CR at its end.
        while len(ahead := np.frombuffer(contents.read(at, _WINDOW_BYTES + 1), np.uint8)):
            is_end = ahead == _LF
            is_end |= (ahead == _CR) & ~np.append(is_end[1:], False)
            bounds = np.append(start, at + 1 + np.flatnonzero(is_end[:_WINDOW_BYTES]))
            at += min(len(ahead), _WINDOW_BYTES)
            if np.append(bounds, at)[1] - start > MAX_RECORD_BYTES:
                yield Damage((start, 0), f"the line is over the limit of {MAX_RECORD_BYTES >> 30} GiB.")
                return
            yield np.column_stack([bounds[:-1], np.diff(bounds)])
            start = int(bounds[-1])
        if start < at:  # If the contents end in damage, this is only part of a line.
            yield np.array([[start, at - start]]) if contents.damage is None else Damage((start, 0), "")

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        try:
            return [record.rstrip(b"\r\n").decode() for record in records]
        except UnicodeDecodeError as error:
            raise FormatError(f"the line is not UTF-8 ({error.reason}). Save the file as UTF-8.") from error

    def _record_name(self, record: int) -> str:
        return f"line {record + 1}"
