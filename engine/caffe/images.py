"""Image files to pixels, exactly as Caffe's calls to OpenCV give them."""

import struct
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace import FormatError
from headrace.formats.detect import JPEG_START, is_jpeg

Mode = Literal["BGR", "GRAY"] | None
"""None keeps the stored channels, and ignores EXIF."""

_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)


def decode(file: bytes, mode: Mode) -> NDArray[Any]:
    """Height, width, channel. `DecodeImage` has another grey for a colour PNG, and turns more than JPEGs."""
    import cv2

    flags = {"BGR": cv2.IMREAD_COLOR, "GRAY": cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}[mode]
    if not is_jpeg(file):
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    try:
        image = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
    except cv2.error as error:
        raise FormatError(f"the image is empty, damaged or too large ({error.err}).") from error
    if image is None:
        raise FormatError(f"the data starts with {file[:16]!r}, and is no image, or is damaged or cut short.")
    if image.dtype != np.uint8:
        raise FormatError(f"the image holds {image.dtype} values, not bytes. Set force_color or force_gray.")
    return np.atleast_3d(image)


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """`Resize` is only within a level of this."""
    import cv2

    return np.atleast_3d(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))


def as_bitmap(image: NDArray[Any]) -> bytes:
    """A file that decodes to these very pixels."""
    import cv2

    return cv2.imencode(".bmp", image)[1].tobytes()


def jpeg_shape(file: Any, mode: Mode) -> tuple[int, int, int] | None:
    """Of an ordinary JPEG, before EXIF turns it. None for anything else."""
    at = len(JPEG_START)
    if is_jpeg(file):
        while at + 10 <= len(file) and file[at] == 0xFF:
            marker, length, _, height, width, components = struct.unpack_from(">xBHBHHB", file, at)
            if marker in _JPEG_FRAMES:
                return height, width, 1 if mode == "GRAY" or (mode is None and components == 1) else 3
            at += 2 + length
    return None
