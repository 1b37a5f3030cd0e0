"""Whole images of any type: Pillow reads the header, and OpenCV the pixels."""

import importlib
import io
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.detect import JPEG_START, PNG_START
from headrace.formats.errors import FormatError
from headrace.transforms.pixels import MAX_PIXELS

END_OF_JPEG = b"\xff\xd9"

# By the name of Pillow's plugin.
_SIGNATURES = {
    "Jpeg": (JPEG_START,),
    "Png": (PNG_START,),
    "WebP": (b"RIFF",),
    "Gif": (b"GIF8",),
    "Bmp": (b"BM",),
    "Tiff": (b"II", b"MM"),
    "Ppm": (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"),
}
_DAMAGE = (OSError, SyntaxError, ValueError, struct.error)  # What Pillow raises for it.
_UPRIGHT = (False, 1, 1)
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to swap the axes, and then the steps down and across.
_ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def check_pixel_limit(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise FormatError(f"the image is {width} by {height}, over the limit of {MAX_PIXELS:,} pixels")


def is_turned(file: bytes) -> bool:
    return _orientation(_header(file)) != _UPRIGHT


def decode(file: bytes, mode: str, apply_exif: bool) -> NDArray[Any]:
    """The image, indexed height, width, channel."""
    import cv2

    header = _header(file)
    check_pixel_limit(header.height, header.width)
    # Pillow has read up to the first scan, so this passes over a thumbnail's marker.
    if header.format == "JPEG" and file.find(END_OF_JPEG, header.fp.tell()) < 0:
        raise FormatError("the JPEG is cut short: it has no end marker")
    if mode != "UNCHANGED" and (header.mode == "F" or (header.format, header.mode) == ("TIFF", "I")):
        raise FormatError("the image holds floats or signed values; decode it with mode='UNCHANGED'")
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    if mode == "UNCHANGED" and header.mode != "CMYK":
        flags = cv2.IMREAD_UNCHANGED
    elif mode == "GRAY" and header.format == "JPEG":
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION  # Its luma, as TurboJPEG gives.
    try:
        image: Any = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
    except cv2.error as error:
        raise FormatError(f"the {header.format} data cannot be decoded: {error.err}") from error
    if image is None:
        raise FormatError(f"the {header.format} data is damaged or cut short")
    if (header.format, header.mode) == ("TIFF", "RGBA") and image.dtype == np.uint8:
        # OpenCV has multiplied the colours by the alpha, which cannot be undone.
        image = cv2.cvtColor(np.asarray(header), cv2.COLOR_RGBA2BGRA)[..., : image.shape[2]]

    if mode != "UNCHANGED" and image.dtype != np.uint8:
        if image.dtype != np.uint16:
            raise FormatError(f"the image holds {image.dtype} values; decode it with mode='UNCHANGED'")
        image = (image >> 8).astype(np.uint8)
    if image.ndim == 3 and mode != "BGR":
        to_rgb = cv2.COLOR_BGRA2RGBA if image.shape[2] == 4 else cv2.COLOR_BGR2RGB
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY if mode == "GRAY" else to_rgb)
    image = image.reshape(*image.shape[:2], -1)
    # OpenCV has already turned a TIFF, whatever it was asked: the orientation is part of that format.
    if apply_exif and header.format != "TIFF":
        swap, down, across = _orientation(header)
        image = (image.swapaxes(0, 1) if swap else image)[::down, ::across]
    return np.ascontiguousarray(image)


def _header(file: bytes) -> Any:
    if not file:
        raise FormatError("the file is empty")
    plugin = next((plugin for plugin, starts in _SIGNATURES.items() if file.startswith(starts)), None)
    if plugin is None:
        kinds = ", ".join(_SIGNATURES).upper()
        raise FormatError(f"the data starts with {file[:16]!r}, and is not an image in {kinds} format")
    from PIL import Image

    # Not `Image.open`: it has a pixel limit of its own, and warns of images that are within ours.
    reader = getattr(importlib.import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")
    try:
        return reader(io.BytesIO(file))
    except Image.DecompressionBombError as error:
        raise FormatError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from error
    except _DAMAGE as error:
        raise FormatError(f"the {plugin.upper()} header is damaged or cut short: {error}") from error


def _orientation(header: Any) -> tuple[bool, int, int]:
    try:
        return _ORIENTATIONS.get(header.getexif().get(_ORIENTATION_TAG), _UPRIGHT)
    except _DAMAGE:
        return _UPRIGHT  # As viewers do: the pixels are still good.
