"""The members of a tar archive: ustar, GNU or pax. `tarfile` takes ten times as long, holding the GIL."""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from headrace.formats.errors import FormatError

BLOCK = 512

_MOST_EXTENDED_BYTES = 1 << 20
_PADDING_BYTES = 64 << 10
_ZEROS = bytes(BLOCK)
_FILES, _LINKS, _SPARSE = b"0\x007", b"12", b"S"
_LONG_NAME, _PAX, _OTHER_EXTENDED = b"L", b"xX", b"gK"


class Member(NamedTuple):
    """A file or a link. `data` is the offset of its bytes."""

    name: str
    start: int
    """Where its first header is."""
    data: int
    size: int
    flaw: str | None
    """Why its data is not the file's."""

    @property
    def end(self) -> int:
        """Where the next member's first header is."""
        return self.data + self.size + -self.size % BLOCK


def members(read: Callable[[int, int], bytes], *, whole: bool) -> Iterator[Member]:
    """The files and links that `read(offset, length)` holds. A `whole` archive must end in zeros."""
    start = at = 0
    extended: dict[bytes, bytes] = {}
    ended = True
    while header := read(at, BLOCK):
        at += BLOCK
        if ended := _ZEROS.startswith(header) and start == at - BLOCK:  # More may follow, after a `cat`.
            padding = read(at, _PADDING_BYTES)
            start = at = at + (len(padding) - len(padding.lstrip(b"\0"))) // BLOCK * BLOCK
            continue
        kind, size = header[156:157], _checked_size(header, at - BLOCK)
        if kind in _LONG_NAME + _PAX + _OTHER_EXTENDED:
            if size > _MOST_EXTENDED_BYTES:
                raise FormatError(f"the extended header at byte {at - BLOCK} claims {size} bytes")
            if kind == _LONG_NAME:
                extended[b"path"] = _text(read(at, size))
            elif kind in _PAX:
                extended |= _pax_fields(read(at, size), at)
            at += size + -size % BLOCK
            continue
        more = kind == _SPARSE and header[482]
        while more:  # GNU's list of holes runs on, in blocks that the size does not count.
            more, at = any(read(at + 504, 1)), at + BLOCK
        prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path")
        name = name or (prefix and prefix + b"/") + _text(header[:100])
        sparse = kind == _SPARSE or any(field.startswith(b"GNU.sparse.") for field in extended)
        flaw = "a link" if kind in _LINKS else "a sparse file" if sparse else None
        size = 0 if kind in b"123456" else int(extended.get(b"size", size))
        member = Member(name.decode("utf-8", "surrogateescape"), start, at, size, flaw)
        if kind in _FILES or flaw:
            yield member
        start = at = member.end
        extended = {}
    if whole and not ended:
        raise FormatError("the archive ends without its end marker, so it is cut short")


def _checked_size(header: bytes, at: int) -> int:
    # Adler-32's low half is one more than the sum of the bytes, if they are too few for it to wrap round.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(header[148:156])
    try:
        if len(header) == BLOCK and total == _octal(header[148:156]):
            size = int.from_bytes(header[125:136]) if header[124] == 0x80 else _octal(header[124:136])
            if size >= 0:
                return size
    except ValueError:
        pass
    if not at:
        raise FormatError("this is not a tar archive, or its start is damaged")
    raise FormatError(f"the header at byte {at} is {'damaged' if len(header) == BLOCK else 'cut short'}")


def _pax_fields(data: bytes, at: int) -> dict[bytes, bytes]:
    """Each is its own length in digits, a space, a name, "=", a value and a newline."""
    fields, start = {}, 0
    while start < len(data):
        digits = data[start : start + 8].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        name, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not equals or (name == b"size" and not (value[:-1].isdigit() and len(value) < 20)):
            raise FormatError(f"the extended header at byte {at} is damaged")
        fields[name], start = value[:-1], end
    return fields


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _octal(field: bytes) -> int:
    return int(_text(field).strip() or b"0", 8)
