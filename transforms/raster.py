"""The result of every image decoder, and its conversion to each mode of `DecodeImage`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.transforms.kernels.pixels import MAX_PIXELS

# For each EXIF orientation: whether to swap the axes, and then the steps down and across.
TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Raster(NamedTuple):
    pixels: NDArray[Any]  # Height, width and perhaps channel, with red first.
    white: int | None = None  # The brightest value, if that is not the dtype's greatest.
    alpha: bool = True  # Whether the second of two channels is alpha, and not a band of its own.

    def in_mode(self, mode: str) -> NDArray[Any]:
        import cv2

        pixels = np.atleast_3d(self.pixels)
        channels = pixels.shape[2]
        if mode == "UNCHANGED":
            return pixels[..., [0, 0, 0, 1]] if channels == 2 and self.alpha else pixels
        if pixels.dtype not in (np.uint8, np.uint16):
            raise FormatError(f"the image holds {pixels.dtype} values; decode it with mode='UNCHANGED'")
        if channels > 4:
            raise FormatError(f"the image has {channels} bands; decode it with mode='UNCHANGED'")
        pixels = _as_bytes(pixels[..., : 3 if channels > 2 else 1], self.white or np.iinfo(pixels.dtype).max)
        if channels > 2:
            code = {"BGR": cv2.COLOR_RGB2BGR, "GRAY": cv2.COLOR_RGB2GRAY}.get(mode)
        else:
            code = None if mode == "GRAY" else cv2.COLOR_GRAY2RGB
        return pixels if code is None else np.atleast_3d(cv2.cvtColor(pixels, code))


def _as_bytes(pixels: NDArray[Any], white: int) -> NDArray[Any]:
    """Convert to uint8. Values of over 8 bits keep their top 8, and values of fewer bits are stretched."""
    if white == 0xFFFF:
        pixels = pixels >> 8
    elif white != 0xFF:
        gain, divisor = (256, white + 1) if white > 0xFF else (255, white)
        pixels = np.minimum(pixels.astype(np.uint32) * gain // divisor, 0xFF)
    return pixels.astype(np.uint8, copy=False)


def from_cmyk(inks: NDArray[Any], white: int) -> NDArray[Any]:
    light = white - inks[..., :4].astype(np.uint32)
    return np.asarray(light[..., :3] * light[..., 3:] // white, inks.dtype)


def turned(pixels: NDArray[Any], orientation: Any) -> NDArray[Any]:
    swap, down, across = TURNS.get(orientation, (False, 1, 1))
    return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]


def check_pixel_limit(height: int, width: int, channels: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise FormatError(f"the image is {width} by {height}, over the limit of {MAX_PIXELS:,} pixels")
    if height * width * channels > 4 * MAX_PIXELS:
        raise FormatError(
            f"the image is {width} by {height} by {channels}, over the limit of {4 * MAX_PIXELS:,} values"
        )


@contextmanager
def reading(kind: str) -> Iterator[None]:
    """Turn a library's error into a FormatError. For a bad file, the parsers raise errors of every type."""
    try:
        yield
    except (FormatError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, NotImplementedError) or "support" in str(error):
            raise FormatError(f"this kind of {kind} image cannot be decoded: {error}") from error
        raise FormatError(f"the {kind} data is damaged or cut short: {error}") from error


def by_opencv(file: bytes, flags: int) -> NDArray[Any]:
    """Decode with the `flags` of `cv2.imread`, and put red first."""
    import cv2

    flags |= cv2.IMREAD_IGNORE_ORIENTATION  # This leaves IMREAD_UNCHANGED, which is -1, as it is.
    try:
        pixels = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError(error.err) from error
        raise NotImplementedError(f"it is past one of OpenCV's limits ({error.err})") from error
    if pixels is None:
        raise ValueError("OpenCV cannot read its pixels")
    if pixels.ndim == 2:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB)
