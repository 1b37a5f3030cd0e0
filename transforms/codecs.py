"""Whole images of any type: Pillow reads the header, and OpenCV the pixels."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.transforms.pixels import MAX_PIXELS

_TYPES = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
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
    return _header(file).getexif().get(_ORIENTATION_TAG) in _ORIENTATIONS


def decode(file: bytes, mode: str, apply_exif: bool) -> NDArray[Any]:
    """The image, indexed height, width, channel."""
    import cv2

    header = _header(file)
    check_pixel_limit(header.height, header.width)
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    if mode == "UNCHANGED" and header.mode != "CMYK":
        flags = cv2.IMREAD_UNCHANGED
    elif mode == "GRAY" and header.format == "JPEG":
        flags = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION  # Its luma, as TurboJPEG gives.
    image: Any = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
    if image is None:
        raise FormatError(f"the {header.format} data is damaged or cut short")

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
        swap, down, across = _ORIENTATIONS.get(header.getexif().get(_ORIENTATION_TAG), (False, 1, 1))
        image = (image.swapaxes(0, 1) if swap else image)[::down, ::across]
    return np.ascontiguousarray(image)


def _header(file: bytes) -> Any:
    from PIL import Image

    if not file:
        raise FormatError("the file is empty")
    try:
        return Image.open(io.BytesIO(file), formats=_TYPES)
    except Image.DecompressionBombError as error:
        raise FormatError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError:
        raise FormatError(
            f"the data starts with {file[:16]!r}, and is not a whole image in {', '.join(_TYPES)} format"
        ) from None
    except OSError as error:
        raise FormatError(f"the image's header is damaged or cut short: {error}") from error
