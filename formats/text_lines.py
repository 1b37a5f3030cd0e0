"""Text files, a line at a time."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns
from headrace.formats.description import Fields, Format, text_of
from headrace.formats.errors import FormatError
from headrace.formats.file_records import ScannedFiles, check_compression
from headrace.formats.indexed import Damage
from headrace.formats.source import Ids, Source
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES

_HEAD_BYTES, _WINDOW_BYTES = 4096, 1 << 20
_CR, _LF = b"\r\n"


class TextLines(ScannedFiles):
    r"""A `str` for each line of UTF-8 text, blank ones too, without its LF, CRLF or CR.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. They may be compressed.
        storage_options: Credentials and settings for URLs.

    Raises:
        FormatError: When a line that is not UTF-8 is read.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("poem.txt").write_text("one\n\ntwo\n")
        >>> list(formats.TextLines("poem.txt"))
        ['one', '', 'two']
    """

    stateless = immutable = fresh_columns = True
    _kind = "lines"

    def _find(self, contents: Contents) -> Iterator[Ids | Damage]:
        check_compression(contents.path, contents.read(0, _HEAD_BYTES))
        # Refuse the whole file, because most lines of UTF-16 would pass for UTF-8.
        if contents.read(0, 2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            yield Damage((0, 0), "the file is UTF-16. Save it as UTF-8.")
            return
        start = at = len(codecs.BOM_UTF8) if contents.read(0, 3) == codecs.BOM_UTF8 else 0
        for first, window, ends in line_ends(contents, start, np.dtype(np.uint8)):
            bounds, at = np.append(start, first + ends), first + len(window)
            if np.append(bounds, at)[1] - start > MAX_RECORD_BYTES:
                yield Damage((start, 0), f"the line is over the limit of {MAX_RECORD_BYTES >> 30} GiB.")
                return
            yield np.column_stack([bounds[:-1], np.diff(bounds)])
            start = int(bounds[-1])
        if start < at:  # The last line has no line ending. If damage cut it short, it is a bad sample.
            yield np.array([[start, at - start]]) if contents.damage is None else Damage((start, 0), "")

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        try:
            return [record.rstrip(b"\r\n").decode() for record in records]
        except UnicodeDecodeError as error:
            raise FormatError(f"the line is not UTF-8 ({error.reason}). Save the file as UTF-8.") from error

    def _record_name(self, record: int) -> str:
        return f"line {record + 1}"


def line_ends(contents: Contents, at: int, unit: np.dtype[Any]) -> Iterator[tuple[int, NDArray[Any], Ids]]:
    """For each window from the byte `at` on: its offset, its code units, and where lines end in it."""
    width = unit.itemsize
    # One unit more than the window, to see whether an LF follows a CR at its end.
    while len(data := contents.read(at, _WINDOW_BYTES + width)) >= width:
        ahead = np.frombuffer(data, unit, len(data) // width).astype(unit.newbyteorder("="), copy=False)
        is_end, window = ahead == _LF, ahead[: _WINDOW_BYTES // width]
        is_end |= (ahead == _CR) & ~np.append(is_end[1:], False)
        yield at, window, 1 + np.flatnonzero(is_end[: len(window)])
        at += window.nbytes


class TextFormat(Format):
    """Any text that is no other format."""

    name, priority, plain_text = "text", -4, True
    image_field = label_field = ""

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        return text_of(head) is not None

    def open(self) -> Source:
        return TextLines(self.files)

    def fields(self, sample: Any) -> Fields:
        return {"text": sample}
