"""Decoding whole images. A header is checked against the pixel limit before any pixel is decoded."""

import importlib
import io
import re
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.detect import IMAGE_TYPES, image_type
from headrace.formats.errors import FormatError
from headrace.transforms.raster import TURNS, Raster, by_opencv, check_pixel_limit, from_cmyk, reading, turned

LONGEST_PNG_SIDE = 1_000_000  # As in libpng.

_ORIENTATION_TAG = 0x0112
_JPEG_MARKER = re.compile(rb"\xff([^\0\x01\xd0-\xd8\xff])(..)", re.DOTALL)  # A marker and its length.
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_LOSSLESS_JPEG, _START_OF_SCAN, _END_OF_JPEG = 0xC3, 0xDA, b"\xff\xd9"
# What may follow a JPEG's pixels in place of its end marker.
_TRAILER = re.compile(
    rb"(?P<padding>(.)\2*+\xff+\xd9)"  # One byte repeated, and then the marker.
    rb"|\xff*\Z|\0+\Z|\xff\xd8"  # Nothing, zeros, or another JPEG.
    rb"|\0{8}|\0\0.{0,14}[A-Za-z_]{4}",  # Zeros, and perhaps a block's name, as some phones write.
    re.DOTALL,
)
_ZEROS = re.compile(rb"(?<!\xff)\0\0")  # The zero after 0xFF belongs to the coded pixels.
_ZEROS_DISTANCE = 64
_CODESTREAM = re.compile(rb"(?:\A|jp2c(?:.{8})??)(?=\xff\x4f\xff\x51)", re.DOTALL)
_CMYK_JP2 = b"colr\x01\0\0\0\0\0\x0c"
_PALETTE_PNG = 3


def decode(file: bytes, mode: str, apply_exif: bool, *, colours: bool = False) -> NDArray[Any]:
    """The image, indexed by height, width and channel.

    Mode "UNCHANGED" gives a palette image's indices, or its colours if `colours` is true.
    """
    kind = type_of(file)
    with reading(kind):
        raster = _DECODERS[kind](file, mode, mode == "UNCHANGED" and not colours)
    image = raster.in_mode(mode)
    return np.require(
        turned(image, _orientation(file, kind)) if apply_exif else image, requirements=["C", "W"]
    )


def type_of(file: bytes) -> str:
    """The name of the file's type. A type that `decode` cannot read is an error."""
    if not file:
        raise FormatError("the file is empty")
    kind = image_type(file)
    if kind and kind.decodable:
        return kind.name
    known = ", ".join(kind.name for kind in IMAGE_TYPES if kind.decodable)
    if kind is None:
        raise FormatError(f"the data starts with {file[:16]!r}, and is no image of these types: {known}")
    raise FormatError(
        f"the image's type is {kind.name}, which headrace does not decode. "
        f"Decode it with a function of your own, or convert it to one of these: {known}"
    )


def is_turned(file: bytes) -> bool:
    """Whether the EXIF orientation rotates or flips the image."""
    return _orientation(file, type_of(file)) in TURNS


def _orientation(file: bytes, kind: str) -> Any:
    from PIL import Image

    # Damaged EXIF data is ignored, as viewers ignore it, because the pixels are still good.
    with suppress(FormatError), reading(kind):
        if kind == "PNG":
            if chunks := _png_chunks(file, lambda name: name == b"eXIf"):
                (exif := Image.Exif()).load(bytes(chunks[0][8:-4]))
                return exif.get(_ORIENTATION_TAG)
            # Pillow also finds EXIF data in text chunks, but refuses a file with a large colour profile.
            file = b"".join([file[:8], *_png_chunks(file, lambda name: name != b"iCCP")])
        if kind in ("JPEG", "PNG", "WebP", "AVIF"):
            return _open(file, kind).getexif().get(_ORIENTATION_TAG)
    return None


def _open(file: bytes, kind: str) -> Any:
    """Read the header with Pillow. `Image.open` would warn of images that are within our pixel limit."""
    from PIL import Image

    plugin = {"WebP": "WebP", "PNM": "Ppm"}.get(kind, kind.title())
    reader = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    try:
        image = reader(io.BytesIO(file))
    except Image.DecompressionBombError as error:
        raise FormatError(f"the image is over Pillow's limit for {kind}: {error}") from error
    check_pixel_limit(image.height, image.width)
    return image


def _by_pillow(image: Any, indices: bool) -> Raster:
    def read(size: int) -> bytes:
        # Pillow would fill in the rest if the program had set its LOAD_TRUNCATED_IMAGES.
        if not (data := image.fp.read(size)):
            raise EOFError("the file ends before its last pixel")
        return bytes(data)

    image.load_read = read
    try:
        image.load()
    finally:
        del image.load_read  # `read` refers to the image, and that cycle would delay freeing the pixels.
    if indices and image.mode in ("P", "L"):
        return Raster(np.asarray(image))
    return Raster(np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")))


def _opencv_flags(mode: str) -> int:
    import cv2

    return cv2.IMREAD_UNCHANGED if mode == "UNCHANGED" else cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH


class JpegFrame(NamedTuple):
    """What a JPEG's header says."""

    marker: int  # The start-of-frame marker, which names the coding process.
    bits: int
    height: int
    width: int
    components: int
    scan: int  # Where the first scan starts.


def jpeg_frame(file: bytes) -> JpegFrame | None:
    """Parse the header, or give None if it is not whole. Stray bytes between segments are skipped."""
    at, frame = 2, None
    while found := _JPEG_MARKER.search(file, at):
        marker, at = found[1][0], found.start(2) + max(int.from_bytes(found[2]), 2)
        if marker in _JPEG_FRAMES and not frame and found.end() + 6 <= len(file):
            frame = (marker, *struct.unpack_from(">BHHB", file, found.end()))
        elif marker == _START_OF_SCAN:
            return JpegFrame._make((*frame, at)) if frame else None
    return None


def _jpeg(file: bytes, mode: str, indices: bool) -> Raster:
    import cv2

    from headrace.transforms import libjpeg  # Importing it loads Numba.

    if (frame := _checked_frame(file)).components not in (1, 3, 4):
        raise NotImplementedError("it has neither 1, 3 nor 4 components")
    grey = mode == "GRAY" or frame.components == 1  # "GRAY" is the stored luma, as in a region decode.
    if (pixels := libjpeg.decode(file, "GRAY" if grey else "RGB")) is not None:
        return Raster(pixels)
    file = whole_jpeg(file)
    if frame.bits != 8 or frame.marker == _LOSSLESS_JPEG:
        import imagecodecs

        return Raster(imagecodecs.jpeg8_decode(file), 2**frame.bits - 1)
    return Raster(by_opencv(file, cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR))


def _checked_frame(file: bytes) -> JpegFrame:
    if (frame := jpeg_frame(file)) is None:
        raise ValueError("its header is not whole")
    check_pixel_limit(frame.height, frame.width, frame.components)
    if frame.marker & 4:
        raise NotImplementedError("it is hierarchical")
    return frame


@reading("JPEG")
def whole_jpeg(file: bytes) -> bytes:
    """The JPEG, ready for a decoder that ignores libjpeg's warnings, or an error if it is not whole.

    libjpeg decides, except in one case. Almost any bytes decode as pixels, so a cut file that other data
    follows gets the same warnings as a whole one with a trailer in place of its end marker. The file is whole
    if its pixels end exactly where a known trailer starts.
    """
    from headrace.transforms import libjpeg

    frame = _checked_frame(file)
    if (read := libjpeg.unmarked_end(file)) is None:
        return file
    # Arithmetic coding may stop before the last pixel, so only the end marker shows that the file is whole.
    ends = () if frame.marker & 8 else range(max(read - libjpeg.READ_AHEAD, frame.scan + 1), read + 1)
    for end in ends:
        if _starts_trailer(file, end) and _holds_pixels(file[:end]) and not _holds_pixels(file[: end - 1]):
            return file[:end] + _END_OF_JPEG
    raise FormatError("the JPEG has no end marker where its pixels end, as if it were cut short or damaged")


def _holds_pixels(start: bytes) -> bool:
    """Whether the start of a JPEG holds all of its pixels."""
    from headrace.transforms import libjpeg

    with suppress(FormatError):
        return libjpeg.unmarked_end(start + _END_OF_JPEG) is None
    return False


def _starts_trailer(file: bytes, at: int) -> bool:
    """Whether a trailer starts here, and is not the rest of something that libjpeg took for pixels."""
    if not (trailer := _TRAILER.match(file, at)):
        return False
    # Zeros are rare among coded pixels and common in binary data, which could end here by chance.
    nearby = max(at - _ZEROS_DISTANCE, file.rfind(bytes([0xFF, _START_OF_SCAN]), 0, at))
    if file.startswith(b"\0", at) and not trailer["padding"] and _ZEROS.search(file, nearby, at):
        return False
    if file[at - 1 : at] != trailer[0][:1] or file[at - 2 : at] == b"\xff\0":
        return True
    # The last byte is like the trailer's first. Flat colour ends in one zero byte, and needs its every bit.
    # But if only zeros follow, the file is likelier to be a download that stopped.
    is_lone_zero = file[at - 1] == 0 and file[at - 2] != 0 and any(memoryview(file)[at:])
    return is_lone_zero and not _holds_pixels(file[: at - 1] + b"\1")


def _png_chunks(file: bytes, wanted: Callable[[bytes], bool]) -> list[memoryview]:
    """The chunks of the wanted types, each from its length to its checksum. The last may be cut short."""
    chunks, at, name = [], 8, b""
    while at < len(file) and name != b"IEND":
        name, end = file[at + 4 : at + 8], at + 12 + int.from_bytes(file[at : at + 4])
        if wanted(name):
            chunks.append(memoryview(file)[at:end])
        at = end
    return chunks


def _png(file: bytes, mode: str, indices: bool) -> Raster:
    start, header = file[:12], file[12:29]
    if not header.startswith(b"IHDR"):
        if header.startswith(b"CgBI"):
            raise NotImplementedError("it is in the private format of iOS apps")
        raise ValueError("it has no header")
    if zlib.crc32(header).to_bytes(4) != file[29:33]:
        raise ValueError("its header's checksum does not match")
    width, height, bits, colour_type = struct.unpack_from(">IIBB", header, 4)
    check_pixel_limit(height, width)
    if max(height, width) > LONGEST_PNG_SIDE:
        raise NotImplementedError(f"a side is longer than {LONGEST_PNG_SIDE:,} pixels")
    needed = [b"PLTE", b"tRNS", b"IDAT", b"IEND"]
    if indices := indices and colour_type == _PALETTE_PNG:  # Indices are stored as grey levels are.
        header, needed = header[:13] + b"\0" + header[14:], needed[2:]
    # No other chunk changes a pixel, and the libraries refuse a file whose profile or text is large.
    chunks = _png_chunks(file, lambda name: name in needed)
    pixels = by_opencv(
        b"".join([start, header, zlib.crc32(header).to_bytes(4), *chunks]), _opencv_flags(mode)
    )
    return Raster(pixels // (255 // (2**bits - 1)) if indices and bits < 8 else pixels)


def _gif(file: bytes, mode: str, indices: bool) -> Raster:
    return _by_pillow(_open(file, "GIF"), indices)


def _by_either(kind: str, file: bytes, mode: str, indices: bool) -> Raster:
    """OpenCV is quicker, and keeps 10 or 12 bits. Pillow gives indices, and reads more variants."""
    import cv2

    image = _open(file, kind)
    if not (indices and image.mode == "P"):
        with suppress(ValueError):
            return Raster(by_opencv(file, cv2.IMREAD_UNCHANGED if mode == "UNCHANGED" else cv2.IMREAD_COLOR))
    return _by_pillow(image, indices)


def _pnm(file: bytes, mode: str, indices: bool) -> Raster:
    codec, _, _, arguments = _open(file, "PNM").tile[0]
    pixels = by_opencv(file, _opencv_flags(mode))
    # Pillow picks these codecs for a file whose maximum value needs scaling, and passes them that maximum.
    # OpenCV scales only 8-bit files in the text form.
    scaled = codec == "ppm" or (codec == "ppm_plain" and pixels.dtype == np.uint16)
    return Raster(pixels, arguments[-1] if scaled else None)


def _jpeg_2000(file: bytes, mode: str, indices: bool) -> Raster:
    import imagecodecs

    if not (found := _CODESTREAM.search(file)):
        raise ValueError("it has no codestream")
    boxes = file[: found.end()]
    right, bottom, left, top, components, depth = struct.unpack_from(">8x4I16xHB", file, found.end())
    check_pixel_limit(bottom - top, right - left, components)
    palette = components == 1 and b"pclr" in boxes
    # The palette is in the boxes, so the bare codestream gives the indices.
    data = file[found.end() :] if palette and indices else file
    pixels = imagecodecs.jpeg2k_decode(data, planar=False, numthreads=1)
    white = 2 ** ((depth & 0x7F) + 1) - 1
    if components == 4 and _CMYK_JP2 in boxes:
        pixels = from_cmyk(pixels, white)
    return Raster(pixels, None if palette else white)


def _tiff(file: bytes, mode: str, indices: bool) -> Raster:
    from headrace.transforms import tiff  # Importing it loads tifffile.

    return tiff.decode(file, mode, indices)


_DECODERS: dict[str, Callable[[bytes, str, bool], Raster]] = {
    "JPEG": _jpeg,
    "PNG": _png,
    "WebP": partial(_by_either, "WebP"),
    "GIF": _gif,
    "BMP": partial(_by_either, "BMP"),
    "PNM": _pnm,
    "AVIF": partial(_by_either, "AVIF"),
    "JPEG 2000": _jpeg_2000,
    "TIFF": _tiff,
}
