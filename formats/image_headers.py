"""An image's size from its file's header, for budgeting memory and for checking annotations.

Pillow reads only the rarer headers, because opening a file with it takes as long as decoding a small image.
"""

import io
import struct
from contextlib import suppress
from typing import Any

_CHANNELS = 3
_MAX_BYTES = 1 << 32
_BOXES_BYTES = 4096  # How far into an AVIF or JPEG 2000 file the box with the size is looked for.
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_ORIENTATION, _SIDEWAYS = 0x112, (5, 6, 7, 8)
_TIFF_WIDTH, _TIFF_HEIGHT, _TIFF_SHORT = 256, 257, 3


def decoded_bytes(file: Any) -> int:
    """The size of the image as 8-bit RGB, or 0 if the header cannot be read."""
    try:
        return min(_CHANNELS * _pixels(file if type(file) is bytes else bytes(memoryview(file))), _MAX_BYTES)
    except (TypeError, LookupError, struct.error):  # The decoder reports what is wrong with the file.
        return 0


def decoded_size(file: bytes, apply_exif: bool) -> tuple[int, int] | None:
    """The height and width that `DecodeImage` will give, or None if the header cannot be read."""
    size = _stored_size(file)
    if size and not apply_exif:
        return size
    from PIL import Image

    with suppress(Exception), Image.open(io.BytesIO(file)) as image:  # The decoder reports a bad file.
        size = image.height, image.width  # Pillow has turned a TIFF's already, as the decoder always does.
        if apply_exif and image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _SIDEWAYS:
            return image.width, image.height
    return size


def _stored_size(file: bytes) -> tuple[int, int] | None:
    """The height and width of a JPEG or a PNG, before any turn by its EXIF. None for any other file."""
    with suppress(LookupError, struct.error):
        if file[12:16] == b"IHDR":
            return struct.unpack_from(">II", file, 16)[::-1]
        at = 2
        while file[0] == file[at] == 0xFF:
            if (marker := file[at + 1]) in _JPEG_FRAMES:
                return struct.unpack_from(">HH", file, at + 5)
            at += 1 if marker == 0xFF else 2 + (file[at + 2] << 8 | file[at + 3])
    return None


def _pixels(file: bytes) -> int:
    if size := _stored_size(file):
        return size[0] * size[1]
    match file[:4], file[12:16]:
        case b"GIF8", _:
            return _area("<HH", file, 6)
        case b"RIFF", b"VP8 ":
            return _area("<HH", file, 26)
        case b"RIFF", b"VP8L":
            sides = int.from_bytes(file[21:25], "little")
            return ((sides & 0x3FFF) + 1) * ((sides >> 14 & 0x3FFF) + 1)
        case b"RIFF", b"VP8X":
            return (int.from_bytes(file[24:27], "little") + 1) * (int.from_bytes(file[27:30], "little") + 1)
        case b"II*\0", _:
            return _tiff_pixels(file, "<")
        case b"MM\0*", _:
            return _tiff_pixels(file, ">")
    for box, offset in ((b"ispe", 8), (b"ihdr", 4)):  # AVIF and JPEG 2000.
        if file[0] == 0 and (at := file.find(box, 0, _BOXES_BYTES)) > 0:
            return _area(">II", file, at + offset)
    return len(file)  # The other types are hardly compressed.


def _area(layout: str, file: bytes, at: int) -> int:
    sides: tuple[int, ...] = struct.unpack_from(layout, file, at)
    return sides[0] * sides[1]


def _tiff_pixels(file: bytes, order: str) -> int:
    (start,) = struct.unpack_from(f"{order}I", file, 4)
    sides: dict[int, int] = {}
    for at in range(
        start + 2, start + 2 + 4 * 12, 12
    ):  # Tags are sorted: width and height are in the first 4.
        tag, kind = struct.unpack_from(f"{order}HH", file, at)
        (sides[tag],) = struct.unpack_from(order + ("H" if kind == _TIFF_SHORT else "I"), file, at + 8)
    return max(sides[_TIFF_WIDTH] * sides[_TIFF_HEIGHT], len(file))
