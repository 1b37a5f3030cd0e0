"""Cutting a window out of its image, with Caffe's float32 arithmetic and its rounding."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.caffe import images
from headrace.caffe.errors import LayerError


class _Span(NamedTuple):
    """Along one axis: the pixels to take, and the length and the padding that they get in the crop."""

    start: int
    stop: int
    length: int
    before: int = 0
    after: int = 0


def warp(
    image: NDArray[Any], box: list[int], size: int, context_pad: int, square: bool, mirror: bool
) -> tuple[NDArray[Any], int, int]:
    """The window's pixels, and their top and left in a crop of `size`. The rest of that is off the image."""
    (x1, y1, x2, y2), (height, width, _) = box, image.shape
    down, across = _Span(y1, y2 + 1, size), _Span(x1, x2 + 1, size)
    if context_pad or square:
        lengths = y2 - y1 + 1, x2 - x1 + 1
        growth = np.float32(size) / np.float32(size - 2 * context_pad)
        down, across = (
            _widened(span, np.float32((max(lengths) if square else length) / 2) * growth, limit, size)
            for span, length, limit in zip((down, across), lengths, (height, width), strict=True)
        )
    top, left = down.before, across.after if mirror else across.before
    rows, columns = min(down.length, size - top), min(across.length, size - left)
    inside = 0 <= down.start < down.stop <= height and 0 <= across.start < across.stop <= width
    if not inside or min(rows, columns) < 1:
        raise LayerError(f"the window {box} is empty, or not inside its image of {width} by {height}.")
    pixels = images.resize(image[down.start : down.stop, across.start : across.stop], rows, columns)
    return pixels[:, ::-1] if mirror else pixels, top, left


def _widened(span: _Span, reach: np.float32, limit: int, size: int) -> _Span:
    centre = np.float32((span.start + span.stop) / 2)
    start, stop = _round(centre - reach), _round(centre + reach) + 1
    before, after = max(-start, 0), max(stop - limit, 0)
    scale = np.float32(size) / np.float32(max(stop - start, 1))
    lengths = (stop - start - before - after, before, after)
    return _Span(start + before, stop - after, *(_round(np.float32(length) * scale) for length in lengths))


def _round(value: np.float32) -> int:
    """Halves go away from zero, as in C."""
    return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))
