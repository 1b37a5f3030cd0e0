"""TFRecord's framing: an 8-byte length, its checksum, the record, and its checksum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.formats.errors import FormatError
from headrace.formats.indexed import Damage
from headrace.formats.native import helper, kernel
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.crc32c import START, add_byte, checksum, checksums, load, masked
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Bytes, Records

HEADER, FOOTER = 12, 4

_WINDOW_BYTES = 1 << 20
_SEARCH_BYTES = 128 << 20  # How far to search for the end of a record whose header is damaged.
_REMEDY = "Copy the file again."


def frame(record: bytes) -> list[bytes]:
    """The four parts that store a record."""
    length = len(record).to_bytes(8, "little")
    sums = (checksum(_array(part), 0, len(part)).to_bytes(4, "little") for part in (length, record))
    return [length, next(sums), record, next(sums)]


def starts_with_header(head: bytes) -> bool:
    """Whether `head` starts with a length and its correct checksum."""
    return len(head) >= HEADER and bool(_is_header(_array(head), 0))


def unframe(records: Records) -> tuple[Ids, Ids]:
    """Verify the checksums, and return where each record's payload starts and ends."""
    if not _verify(records.data, records.starts, records.ends):
        raise FormatError(f"the record is damaged: its checksum does not match. {_REMEDY}")
    return records.starts + HEADER, records.ends - FOOTER


def find_frames(contents: Contents) -> Iterator[Ids | Damage]:
    """Scan a file for the offset and length of each frame, with a Damage for each one that is unreadable."""
    at = 0
    while len(window := _array(contents.read(at, _WINDOW_BYTES))):
        if len(window) < HEADER:
            yield Damage((at, 0), f"the file ends {len(window)} bytes into a record's header. {_REMEDY}")
            return
        if len(entries := _walk(window)):
            entries[:, 0] += at
            start, length = entries[-1].tolist()  # Only the last can run past the window.
            yield entries[:-1]
            if (reason := _length_problem(contents, start, length)) is not None:
                yield Damage((start, 0), reason)
                return
            yield entries[-1:]
            at = start + length
        elif (end := _find_end(contents, at)) is not None:
            yield Damage((at, 0), f"the record's header is damaged: its checksum does not match. {_REMEDY}")
            at = end
        else:
            yield Damage((at, 0), _unreadable_reason(at))
            return


def _length_problem(contents: Contents, start: int, length: int) -> str | None:
    if length > HEADER + MAX_RECORD_BYTES + FOOTER:
        return f"the record claims more than the limit of {MAX_RECORD_BYTES >> 30} GiB. {_REMEDY}"
    if (size := contents.reach(start + length)) < start + length:
        return f"the file ends {size - start} bytes into a record of {length}. {_REMEDY}"
    return None


def _unreadable_reason(at: int) -> str:
    if at:
        return f"a header's checksum does not match, and the rest of the file cannot be read. {_REMEDY}"
    return "this is not a TFRecord file, or its start is damaged. If it is not, leave it out with a glob."


def _find_end(contents: Contents, at: int) -> int | None:
    """The end of the record at `at`, whose length is damaged.

    It searches for the record's own checksum and not for the next header, since a record's bytes may contain
    what looks like other records.
    """
    state = START
    for start in range(at + HEADER, at + _SEARCH_BYTES, _WINDOW_BYTES):
        window = _array(contents.read(start, _WINDOW_BYTES + FOOTER + HEADER))
        found, state = _search(window, state)
        if found >= 0 or len(window) < _WINDOW_BYTES:
            return None if found < 0 else start + int(found)
    return None


def _array(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


@kernel
def _is_header(data: Any, at: int) -> bool:
    return checksum(data, at, at + 8) == load(data, at + 8, 4)  # type: ignore[no-any-return]


@kernel
def _walk(window: Any) -> Any:
    """The offset and length of each frame whose header is in the window, up to one that is damaged."""
    entries, count, at = np.empty((len(window) // (HEADER + FOOTER) + 1, 2), np.int64), 0, 0
    while at + HEADER <= len(window) and _is_header(window, at):
        length = load(window, at, 8)
        length = HEADER + FOOTER + (length if 0 <= length <= MAX_RECORD_BYTES else MAX_RECORD_BYTES + 1)
        entries[count, 0], entries[count, 1] = at, length
        count, at = count + 1, at + length
    return entries[:count].copy()


@kernel
def _search(window: Any, state: int) -> tuple[int, int]:
    """The end of the frame if it is in `window`, or -1; and the running checksum, to resume from."""
    for at in range(min(_WINDOW_BYTES, len(window) - FOOTER + 1)):
        end = at + FOOTER
        if masked(state) == load(window, at, 4) and (end + HEADER > len(window) or _is_header(window, end)):
            return end, state
        state = add_byte(state, window[at])
    return -1, state


@kernel
def _verify(data: Any, starts: Any, ends: Any) -> bool:
    """Whether every frame is intact. It checksums two records at a time, which is faster."""
    for row in range(0, len(starts), 2):
        other = min(row + 1, len(starts) - 1)
        start, end, other_start, other_end = starts[row], ends[row], starts[other], ends[other]
        if not (_is_frame(data, start, end) and _is_frame(data, other_start, other_end)):
            return False
        found = checksums(data, start + HEADER, end - FOOTER, other_start + HEADER, other_end - FOOTER)
        if found != (load(data, end - FOOTER, 4), load(data, other_end - FOOTER, 4)):
            return False
    return True


@helper
def _is_frame(data: Any, start: int, end: int) -> Any:
    length = end - start - HEADER - FOOTER
    return length >= 0 and load(data, start, 8) == length and _is_header(data, start)
