"""The in-place operations for the CPU. `ArrayInPlace` says what each function does.

The images are contiguous, channel first or last. Nothing here checks a bound.
"""

from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.native import helper, kernel, pointer
from headrace.transforms.kernels import in_place
from headrace.transforms.kernels.in_place import (
    BRIGHTNESS,
    CONTRAST,
    FIXED_POINT,
    HUE,
    LEAST,
    LEVELS,
    MOST,
    TO_LEVELS,
)

_grey, _blend, _turn, _noise = map(helper, (in_place.grey, in_place.blend, in_place.turn_hue, in_place.noise))
_0, _1 = np.array([0, 1], np.float32)


def _lines(images: Any) -> Any:
    """A view of the images by row, plane and line, as they are stored. Channels last make one plane."""
    stored = images[:, None] if images.flags.c_contiguous else images.transpose(0, 3, 1, 2)
    return stored.reshape(*stored.shape[:3], -1)


def in_range(images: Any) -> bool:
    return bool(images.min() >= LEAST and images.max() <= MOST)


def jitter(images: Any, orders: Ints, factors: Any) -> None:
    lines = _lines(images)
    _jitter(lines.reshape(len(lines), -1), images.shape[3], lines.shape[1] == 3, orders, factors)


def erase(images: Any, boxes: Ints, values: Any, keys: Any) -> None:
    bits = f"u{images.itemsize}"
    _erase(_lines(images).view(bits), boxes, values.view(bits), keys)


def mix(images: Any, rows: Ints, weights: Any) -> None:
    _mix(_lines(images).reshape(len(images), -1), rows, weights)


def paste(images: Any, rows: Ints, boxes: Ints) -> None:
    lines = _lines(images).view(np.uint8)
    _paste(lines, rows, boxes, lines.shape[3] // images.shape[2])


@helper
def _least(a: Any, b: Any) -> Any:
    return a if a < b else b  # This compiles to one instruction, and `min` does not.


@helper
def _most(a: Any, b: Any) -> Any:
    return a if a > b else b


@helper
def _whole(value: Any, is_uint8: bool) -> Any:
    return np.floor(value) if is_uint8 else value


@helper
def _stored(value: Any, is_uint8: bool) -> Any:
    return _whole(_least(_most(value, _0), LEVELS if is_uint8 else _1), is_uint8)


@kernel
def _adjust(values: Any, channels: int, change: int, factor: Any, is_uint8: bool) -> None:
    """Make one change to the planes of one image."""
    pixels = len(values) // channels
    red, green, blue = values[:pixels], values[pixels : 2 * pixels], values[2 * pixels :]
    if change in (BRIGHTNESS, CONTRAST):
        total = np.int64(0)
        if change == CONTRAST:
            for i in range(pixels):
                grey = _whole(_grey(red[i], green[i], blue[i]), is_uint8) if channels == 3 else red[i]
                total += np.int32(grey * FIXED_POINT)
        mean = np.float32(total / pixels) / FIXED_POINT
        for i in range(len(values)):
            values[i] = _stored(_blend(values[i], mean, factor), is_uint8)
    elif change == HUE:
        stretch = TO_LEVELS if is_uint8 else _1
        for i in range(pixels):
            r, g, b = _turn(red[i], green[i], blue[i], factor, _least, _most)
            red[i] = _stored(r * stretch, is_uint8)
            green[i] = _stored(g * stretch, is_uint8)
            blue[i] = _stored(b * stretch, is_uint8)
    else:
        for i in range(pixels):
            r, g, b = red[i], green[i], blue[i]
            grey = _whole(_grey(r, g, b), is_uint8)
            red[i] = _stored(_blend(r, grey, factor), is_uint8)
            green[i] = _stored(_blend(g, grey, factor), is_uint8)
            blue[i] = _stored(_blend(b, grey, factor), is_uint8)


@kernel
def _jitter(images: Any, channels: int, planar: bool, orders: Any, factors: Any) -> None:
    values, pixels = np.empty(images.shape[1], np.float32), images.shape[1] // channels
    red, green, blue = values[:pixels], values[pixels : 2 * pixels], values[2 * pixels :]
    for row in range(len(images)):
        # A pointer has no check for negative indices, which would keep the loops from vectorising.
        image = pointer(np.int64(images[row].ctypes.data), images)
        if planar or channels == 1:
            for i in range(len(values)):
                values[i] = image[i]
        else:
            for i in range(pixels):
                red[i], green[i], blue[i] = image[3 * i], image[3 * i + 1], image[3 * i + 2]
        for change in orders[row]:
            _adjust(values, channels, change, factors[row, change], images.itemsize == 1)
        if planar or channels == 1:
            for i in range(len(values)):
                image[i] = values[i]
        else:
            for i in range(pixels):
                image[3 * i], image[3 * i + 1], image[3 * i + 2] = red[i], green[i], blue[i]


@kernel
def histograms(image: Any) -> Any:
    """The count of each level, by channel, in one contiguous image of uint8 with 1 or 3 channels."""
    values, counts = image.reshape(-1), np.zeros((3, 256), np.int64)
    for i in range(len(values) // 3):
        counts[0, values[3 * i]] += 1
        counts[1, values[3 * i + 1]] += 1
        counts[2, values[3 * i + 2]] += 1
    for value in values[len(values) // 3 * 3 :]:
        counts[0, value] += 1
    return (counts if image.shape[2] == 3 else counts.sum(axis=0).reshape(1, 256)).T


@kernel
def _erase(lines: Any, boxes: Any, values: Any, keys: Any) -> None:
    channels, planes = len(values), lines.shape[1]
    step = channels // planes
    width = lines.shape[3] // step
    for row in range(len(lines)):
        top, left, bottom, right = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
        for channel in range(channels):
            for y in range(top, bottom):
                line = lines[row, channel % planes, y, left * step + channel // planes :]
                value = values[channel, 0]
                if values.shape[1] == 1 and step == 1:  # A constant stride lets the loop vectorise.
                    for x in range(right - left):
                        line[x] = value
                elif values.shape[1] == 1:
                    for x in range(right - left):
                        line[np.uint64(x * step)] = value
                else:
                    for x in range(right - left):
                        place = np.uint64((y * width + left + x) * channels + channel)
                        line[np.uint64(x * step)] = values[channel, _noise(keys[row], place)]


# These two kernels go backwards, so that each row is read before it is changed. The first row's partner is
# the last row, which is therefore copied.


@kernel
def _mix(images: Any, rows: Any, weights: Any) -> None:
    last = images[rows[-1]].copy()
    for at in range(len(rows) - 1, -1, -1):
        own, other, weight = images[rows[at]], images[rows[at - 1]] if at else last, weights[at]
        if weight < 1:
            for i in range(len(own)):
                own[i] = _blend(own[i], other[i], weight)


@kernel
def _paste(lines: Any, rows: Any, boxes: Any, step: int) -> None:
    last = lines[rows[-1]].copy()
    for at in range(len(rows) - 1, -1, -1):
        own, other = lines[rows[at]], lines[rows[at - 1]] if at else last
        left, right = boxes[at, 1] * step, boxes[at, 3] * step
        for plane in range(len(own)):
            for y in range(boxes[at, 0], boxes[at, 2]):
                target, source = own[plane, y, left:right], other[plane, y, left:right]
                for i in range(len(target)):
                    target[i] = source[i]
