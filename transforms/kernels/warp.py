"""The CPU kernels of affine transforms. They give torchvision's pixels, also where an image meets the fill.

Images are contiguous and indexed height, width, channel. `inverse` is 2 by 3, and maps a result pixel's
(x, y, 1) to its place in the source, where whole numbers are the centres of pixels.
"""

from typing import Any

import numpy as np

from headrace.formats.native import copy_bytes, helper, keep_alive, kernel, pointer

_1 = np.float32(1)


@helper
def _copy_pixels(target: int, sources: Any, size: int) -> None:
    for x in range(len(sources)):
        copy_bytes(target + x * size, sources[x], size)


@kernel
def nearest(source: Any, target: Any, inverse: Any, fill: Any) -> None:
    """Copy the nearest pixel, or `fill` outside the source. The pixels are bytes, so any dtype fits."""
    height, width, size = source.shape
    corner, outside = np.int64(source.ctypes.data), np.int64(fill.ctypes.data)
    sources = np.empty(target.shape[1], np.int64)
    x_step, y_step = inverse[0, 0], inverse[1, 0]
    for y in range(len(target)):
        x_start, y_start = inverse[0, 1] * y + inverse[0, 2], inverse[1, 1] * y + inverse[1, 2]
        for x in range(len(sources)):
            across, down = np.rint(x_start + x_step * x), np.rint(y_start + y_step * x)
            inside = (across >= 0) & (across < width) & (down >= 0) & (down < height)
            sources[x] = corner + np.int64((down * width + across) * size) if inside else outside
        line = np.int64(target.ctypes.data) + y * len(sources) * size
        if size == 3:  # A constant size compiles to plain moves.
            _copy_pixels(line, sources, 3)
        elif size == 1:
            _copy_pixels(line, sources, 1)
        else:
            _copy_pixels(line, sources, size)
    keep_alive((source, target, fill))


@helper
def _store_planes(source: Any, planes: Any, channels: int) -> None:
    for y in range(len(source)):
        line = pointer(np.int64(source[y].ctypes.data), source)
        for channel in range(channels):
            plane = pointer(np.int64(planes[channel, y + 1, 1:].ctypes.data), planes)
            for x in range(source.shape[1]):
                plane[x] = line[x * channels + channel]


@kernel
def bilinear(source: Any, target: Any, inverse: Any, fill: Any, fades: bool) -> None:
    """Blend four pixels of uint8 or float32, of which any outside the source count as 0.

    With `fades`, the result is then blended with `fill` by the share of the four that is outside. Each line
    takes several short loops, because all but the one that fetches the pixels then vectorise.
    """
    (height, width, channels), count = source.shape, target.shape[1]
    planes = np.zeros((channels, height + 3, width + 3), np.float32)  # The border needs no other case.
    if channels == 3:  # A constant stride lets the loop vectorise.
        _store_planes(source, planes, 3)
    else:
        _store_planes(source, planes, channels)
    offsets, pitch = np.empty(count, np.int64), planes.strides[1]
    floats, pairs = np.empty((4, count), np.float32), np.empty((2, 2 * count), np.float32)
    east, south, shares, values, above, below = floats[0], floats[1], floats[2], floats[3], pairs[0], pairs[1]
    above_at, below_at = np.int64(above.ctypes.data), np.int64(below.ctypes.data)
    x_step, y_step = inverse[0, 0], inverse[1, 0]
    for y in range(len(target)):
        x_start, y_start = inverse[0, 1] * y + inverse[0, 2] + 1, inverse[1, 1] * y + inverse[1, 2] + 1
        for x in range(count):
            across, down = (
                _clamped(x_start + x_step * x, width + 1.0),
                _clamped(y_start + y_step * x, height + 1.0),
            )
            left, top = np.floor(across), np.floor(down)
            offsets[x], east[x], south[x] = np.int64(top * pitch + left * 4), across - left, down - top
            shares[x] = _share_inside(across, width) * _share_inside(down, height) if fades else 1.0
        for channel in range(channels):
            plane, outside = np.int64(planes[channel].ctypes.data), fill[channel]
            for x in range(count):
                at = plane + offsets[x]
                copy_bytes(above_at + 8 * x, at, 8)
                copy_bytes(below_at + 8 * x, at + pitch, 8)
            for x in range(count):
                upper = above[2 * x] * (_1 - east[x]) + above[2 * x + 1] * east[x]
                lower = below[2 * x] * (_1 - east[x]) + below[2 * x + 1] * east[x]
                value = (upper * (_1 - south[x]) + lower * south[x]) * shares[x] + outside * (_1 - shares[x])
                values[x] = np.rint(value) if source.itemsize == 1 else value
            line = pointer(np.int64(target[y, :, channel].ctypes.data), target)
            for x in range(count):
                line[x * channels] = values[x]
    keep_alive((source, target, planes, above, below))


@helper
def _clamped(value: float, most: float) -> float:
    value = value if value > 0 else 0.0  # This also catches NaN, and compiles to one instruction.
    return value if value < most else most


@helper
def _share_inside(place: float, length: int) -> Any:
    """Of the two pixels around a place on an axis that starts with one pixel of border."""
    return _clamped(place, 1.0) * _clamped(length + 1 - place, 1.0)
