"""Image files to pixels, exactly as Caffe's calls to OpenCV give them."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace import FormatError
from headrace.formats.detect import is_jpeg
from headrace.transforms import codecs

Mode = Literal["BGR", "GRAY"] | None
"""None keeps the stored channels, and ignores EXIF."""

_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)


def decode(file: bytes, mode: Mode) -> NDArray[Any]:
    """Height, width, channel. `DecodeImage` has another grey for a colour PNG, and turns more than JPEGs."""
    import cv2

    flags = {"BGR": cv2.IMREAD_COLOR, "GRAY": cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}[mode]
    if not is_jpeg(file):
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    elif frame := codecs.jpeg_frame(file):
        file = codecs.whole_jpeg(file, frame)
    try:
        image = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
    except cv2.error as error:
        raise FormatError(f"the image is empty, damaged or too large ({error.err}).") from error
    if image is None:
        codecs.decode(file, "UNCHANGED", apply_exif=False)  # It raises with the reason, if the file is bad.
        raise FormatError(
            f"OpenCV, with which Caffe decodes, cannot read this kind of {codecs.type_of(file)} image. "
            "Convert it, or read it with a Pipeline and DecodeImage."
        )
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
    frame = codecs.jpeg_frame(file) if is_jpeg(file) else None
    if frame is None or frame.marker not in _JPEG_FRAMES:
        return None
    return frame.height, frame.width, 1 if mode == "GRAY" or (mode is None and frame.components == 1) else 3
