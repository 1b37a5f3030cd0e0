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

END_OF_JPEG = b"\xff\xd9"
LONGEST_PNG_SIDE = 1_000_000  # As in libpng.

_ORIENTATION_TAG = 0x0112
_JPEG_MARKER = re.compile(rb"\xff([^\0\x01\xd0-\xd8\xff])(..)", re.DOTALL)  # A marker and its length.
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_JPEG, _PROGRESSIVE_JPEG, _LOSSLESS_JPEG, _START_OF_SCAN = (0xC0, 0xC1), 0xC2, 0xC3, 0xDA
_START_OF_JPEG = b"\xff\xd8"
_PADDING = b"\0\xff\r\n "  # What cameras' buffers and uploads leave after the end marker.
# Some encoders leave a few bytes of padding, or a restart marker, between the pixels and the end marker.
_PADDED_END = re.compile(rb"(?:[^\xff]|\xff[\0\xd0-\xd7]){0,16}\xff+\xd9")
# What may follow the pixels in place of the end marker: zeros, zeros and a block's name, or another JPEG.
_TRAILER = re.compile(rb"\0{8}|\0\0+(?:\Z|\xff\xd9)|\0\0.{0,14}[A-Za-z_]{4}|\xff\xd8", re.DOTALL)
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
    one_scan: bool  # Whether that scan holds all the pixels.


def jpeg_frame(file: bytes) -> JpegFrame | None:
    """Parse the header, or give None if it is not whole. Stray bytes between segments are skipped."""
    at, frame = 2, None
    while found := _JPEG_MARKER.search(file, at):
        marker, at = found[1][0], found.start(2) + max(int.from_bytes(found[2]), 2)
        if marker in _JPEG_FRAMES and not frame and found.end() + 6 <= len(file):
            frame = (marker, *struct.unpack_from(">BHHB", file, found.end()))
        elif marker == _START_OF_SCAN:
            if not frame:
                break
            one_scan = frame[0] in _SEQUENTIAL_JPEG and file.startswith(bytes(frame[-1:]), found.end())
            return JpegFrame._make((*frame, at, one_scan))
    return None


def _jpeg(file: bytes, mode: str, indices: bool) -> Raster:
    import cv2

    if (frame := jpeg_frame(file)) is None:
        raise ValueError("its header is not whole")
    check_pixel_limit(frame.height, frame.width, frame.components)
    if frame.marker & 4 or frame.components not in (1, 3, 4):
        raise NotImplementedError("it is hierarchical, or has neither 1, 3 nor 4 components")
    file = whole_jpeg(file, frame)
    if frame.bits != 8 or frame.marker == _LOSSLESS_JPEG:
        import imagecodecs

        return Raster(imagecodecs.jpeg8_decode(file), 2**frame.bits - 1)
    grey = mode == "GRAY" or frame.components == 1  # "GRAY" is the stored luma, as in a region decode.
    return Raster(by_opencv(file, cv2.IMREAD_GRAYSCALE if grey else cv2.IMREAD_COLOR))


def whole_jpeg(file: bytes, frame: JpegFrame) -> bytes:
    """The JPEG, ready for OpenCV, or an error if it is cut short.

    Almost any bytes decode as pixels, so OpenCV would fill a cut image from whatever follows the cut. In a
    whole file, the pixels end at the end marker, or exactly at a trailer that some phones write in its place.
    """
    is_closed = file.rstrip(_PADDING).endswith(END_OF_JPEG) and file.find(_START_OF_JPEG, frame.scan) < 0
    if is_closed and file.endswith(END_OF_JPEG):
        return file
    from headrace.transforms import libjpeg  # Importing it loads Numba.

    if frame.one_scan:  # Some phones write wrong scan parameters, which libjpeg ignores with a warning.
        file = b"".join([file[: frame.scan - 3], b"\0\x3f\0", memoryview(file)[frame.scan :]])

    def bytes_read(end: int) -> int | None:
        return libjpeg.bytes_read(file[:end] + END_OF_JPEG)

    def follows_zeros(end: int) -> bool:
        """Zeros are rare among coded pixels and common in binary data, which could end there by chance."""
        return frame.one_scan and bool(_ZEROS.search(file, max(end - _ZEROS_DISTANCE, frame.scan), end + 1))

    read = bytes_read(len(file)) if frame.marker in (*_SEQUENTIAL_JPEG, _PROGRESSIVE_JPEG) else None
    if read is None and file.find(END_OF_JPEG, frame.scan) >= 0:  # libjpeg cannot check this kind of file.
        return file
    if read and is_closed:  # A comment or more padding may lie between the pixels and the end marker.
        return file
    if read and (marker := _PADDED_END.match(file, read - 2)) and not follows_zeros(marker.end() - 1):
        return file
    for end in range(read - libjpeg.READ_AHEAD, read + 1) if read and frame.one_scan else ():
        is_end = file.startswith(END_OF_JPEG, end) or (_TRAILER.match(file, end) and not follows_zeros(end))
        if is_end and bytes_read(end) and not bytes_read(end - 1):
            return file[:end] + END_OF_JPEG
    raise FormatError("the JPEG is cut short or damaged: it has no end marker where its pixels end")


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
