"""A decoder for ordinary colour PNGs. Most of the work is inflating, where ISA-L beats OpenCV's zlib."""

import struct
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from headrace.formats.native import helper, kernel, pointer
from headrace.transforms.codecs import LONGEST_PNG_SIDE
from headrace.transforms.kernels.pixels import MAX_PIXELS

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
# The channels for each accepted end of the header: 8 bits, RGB or RGBA, and not interlaced.
_CHANNELS = {b"\x08\x02\0\0\0": 3, b"\x08\x06\0\0\0": 4}
_METADATA = {
    b"tEXt",
    b"zTXt",
    b"iTXt",
    b"tIME",
    b"pHYs",
    b"gAMA",
    b"cHRM",
    b"sRGB",
    b"iCCP",
    b"eXIf",
    b"bKGD",
}
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


class Lines(NamedTuple):
    """A PNG that is inflated and checked. Its filters are undone later, and only as far as a crop needs."""

    data: NDArray[np.uint8]  # A row for each line: the kind of its filter, and then its pixels.
    width: int
    channels: int

    def unfilter(self, height: int, width: int, mode: str, target: int) -> None:
        """Write the top left corner to an address. Each pixel depends on those above it and to its left."""
        _unfilter(self.data, self.channels, mode == "BGR", height, width, target)


def inflate(file: bytes, mode: str) -> Lines | None:
    """The lines, or None for an unusual or damaged file, which OpenCV then decodes or refuses."""
    if not file.startswith(_START) or file[24:29] not in _CHANNELS or mode not in ("RGB", "BGR"):
        return None
    (width, height), channels = struct.unpack_from(">II", file, 16), _CHANNELS[file[24:29]]
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > LONGEST_PNG_SIDE:
        return None
    size, inflater = height * (1 + width * channels), isal_zlib.decompressobj()
    try:
        lines = inflater.decompress(_deflated(memoryview(file)), size + 1)
    except (isal_zlib.error, struct.error):  # type: ignore[misc]
        return None
    if len(lines) != size or not inflater.eof:
        return None
    data = np.frombuffer(lines, np.uint8).reshape(height, -1)
    return Lines(data, width, channels) if data[:, 0].max() <= _PAETH else None


def _deflated(file: memoryview) -> bytes:
    """The compressed pixels. Empty if a chunk is damaged, is out of order, or could change a pixel."""
    parts: list[memoryview] = []
    at, before = 8, b""
    while before != b"IEND":
        length, kind = struct.unpack_from(">I4s", file, at)
        end = at + 8 + length
        if struct.unpack_from(">I", file, end)[0] != isal_zlib.crc32(file[at + 4 : end]):
            return b""
        if kind == b"IDAT" and (before == kind or not parts):
            parts.append(file[at + 8 : end])
        elif before and kind != b"IEND" and kind not in _METADATA:
            return b""
        at, before = end + 4, kind
    return b"".join(parts)


@helper
def _predict(kind: int, left: int, up: int, corner: int) -> int:
    if kind == _PAETH:
        from_left, from_up, from_corner = abs(up - corner), abs(left - corner), abs(left + up - 2 * corner)
        other = up if from_up <= from_corner else corner
        return left if from_left <= min(from_up, from_corner) else other
    return left if kind == _SUB else up if kind == _UP else (left + up) >> 1 if kind == _AVERAGE else 0


@kernel
def _unfilter(lines: Any, channels: int, swap: bool, height: int, width: int, target: int) -> None:
    """Undo the PNG filters. No colour depends on the skipped alpha."""
    first, last = (2, 0) if swap else (0, 2)
    for y in range(height):
        line = pointer(np.int64(lines.ctypes.data) + y * lines.shape[1], lines)
        out = pointer(target + y * width * 3, lines)
        above = pointer(target + max(y - 1, 0) * width * 3, lines)
        kind, up_mask = np.int64(line[0]), np.int64(-min(y, 1))  # The first line has zeros above it.
        red = green = blue = old_red = old_green = old_blue = np.int64(0)
        for x in range(width):
            at, to = 1 + x * channels, 3 * x
            up_red, up_green = np.int64(above[to + first]) & up_mask, np.int64(above[to + 1]) & up_mask
            up_blue = np.int64(above[to + last]) & up_mask
            red = (np.int64(line[at]) + _predict(kind, red, up_red, old_red)) & 255
            green = (np.int64(line[at + 1]) + _predict(kind, green, up_green, old_green)) & 255
            blue = (np.int64(line[at + 2]) + _predict(kind, blue, up_blue, old_blue)) & 255
            out[to + first], out[to + 1], out[to + last] = red, green, blue
            old_red, old_green, old_blue = up_red, up_green, up_blue
