"""The CPU backend, and its kernel that resamples. The kernels that only copy are in `windows`.

Nothing here checks a bound, because `FusedParams` keeps every box inside its image. There is no fast-math, so
the results are the same on every processor, and the CUDA kernels can match them.
"""

from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.native import helper, keep_alive, kernel, pointer
from headrace.transforms.kernels import cpu_in_place, windows
from headrace.transforms.kernels.pixels import (
    BILINEAR,
    BOX_LENGTH,
    BOX_START,
    FLIP,
    NEAREST,
    PITCH,
    SIZE,
    SOURCE,
    TARGET,
    WINDOW_LENGTH,
    WINDOW_START,
    X_AXIS,
    Y_AXIS,
)

xp = np
TARGET_DTYPES = (np.uint8, np.float32)
READS_IN_PLACE = True
copy, moments = windows.copy, windows.moments
in_place = cpu_in_place


def address(array: Any) -> int:
    return int(array.ctypes.data)


def render(
    table: Ints, affine: Any, radius: int, antialias: bool, planar: bool, source: Any, target: Any
) -> None:
    """Resample each image of `table` and store `x * affine[0] + affine[1]`, from one dtype to another."""
    _render(table, affine, radius, antialias, planar, np.empty(0, source), np.empty(0, target))


@helper
def _weight(distance: float, radius: int, antialias: bool) -> float:
    x = abs(distance)
    if x >= radius:
        return 0.0
    if radius == BILINEAR:
        return 1.0 - x
    a = -0.5 if antialias else -0.75  # Pillow's cubic, and torch's.
    return ((a + 2) * x - (a + 3)) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * a


@kernel
def _taps(axis: Any, radius: int, antialias: bool) -> Any:
    """For each position in the window: the first source pixel to blend, the count, and the weights."""
    scale = axis[BOX_LENGTH] / axis[SIZE]
    stretch = scale if antialias and scale > 1 else 1.0
    support = 0.0 if scale == 1 else radius * stretch
    length = axis[WINDOW_LENGTH]
    starts, counts = np.zeros(length, np.int64), np.zeros(length, np.int64)
    weights = np.zeros((length, int(2 * support) + 2), np.float32)
    for index in range(length):
        position = axis[WINDOW_START] + index
        if position < 0 or position >= axis[SIZE]:
            continue
        centre = (position + 0.5) * scale
        if support == NEAREST:
            starts[index], counts[index], weights[index, 0] = axis[BOX_START] + int(centre), 1, 1
            continue
        first = max(int(centre - support + 0.5), 0)
        count = min(int(centre + support + 0.5), axis[BOX_LENGTH]) - first
        total = 0.0
        for tap in range(count):
            total += _weight((first + tap + 0.5 - centre) / stretch, radius, antialias)
        for tap in range(count):
            weights[index, tap] = _weight((first + tap + 0.5 - centre) / stretch, radius, antialias) / total
        starts[index], counts[index] = axis[BOX_START] + first, count
    return starts, counts, weights


@helper
def _blend_rows(
    out: Any, first_row: int, pitch: int, weights: Any, count: int, items: int, like: Any
) -> None:
    """The vertical pass. It comes first because it runs over contiguous memory, so it vectorises fully."""
    # Start with one row or two, so that pairs remain. Rows are added in order, as in the CUDA kernel.
    upper, a = pointer(first_row, like), weights[0]
    if count % 2:
        for i in range(items):
            out[i] = np.float32(upper[i]) * a
    else:
        lower, b = pointer(first_row + pitch, like), weights[1]
        for i in range(items):
            out[i] = np.float32(upper[i]) * a + np.float32(lower[i]) * b
    for tap in range(2 - count % 2, count, 2):
        upper, lower = pointer(first_row + tap * pitch, like), pointer(first_row + (tap + 1) * pitch, like)
        a, b = weights[tap], weights[tap + 1]
        for i in range(items):
            out[i] = out[i] + np.float32(upper[i]) * a + np.float32(lower[i]) * b


@helper
def _blend_rgb(line: Any, row: Any, offsets: Any, weights: Any, taps: int, width: int) -> None:
    for x in range(width):
        at, weight = offsets[x], weights[x * taps]
        red, green, blue = row[at] * weight, row[at + 1] * weight, row[at + 2] * weight
        for tap in range(1, taps):
            weight = weights[x * taps + tap]
            red += row[at + 3 * tap] * weight
            green += row[at + 3 * tap + 1] * weight
            blue += row[at + 3 * tap + 2] * weight
        line[3 * x], line[3 * x + 1], line[3 * x + 2] = red, green, blue


@kernel
def _blend_columns(
    line: Any, row: Any, offsets: Any, weights: Any, taps: int, width: int, channels: int
) -> None:
    """The horizontal pass. A constant number of taps lets the compiler unroll the sum."""
    if channels != 3:
        for x in range(width):
            for channel in range(channels):
                at = offsets[x] + channel
                total = row[at] * weights[x * taps]
                for tap in range(1, taps):
                    total += row[at + tap * channels] * weights[x * taps + tap]
                line[x * channels + channel] = total
    elif taps == 2:
        _blend_rgb(line, row, offsets, weights, 2, width)
    elif taps == 3:
        _blend_rgb(line, row, offsets, weights, 3, width)
    elif taps == 4:
        _blend_rgb(line, row, offsets, weights, 4, width)
    else:
        _blend_rgb(line, row, offsets, weights, taps, width)


@helper
def _store_planes(out: Any, plane: int, line: Any, width: int, channels: int) -> None:
    if channels == 3:  # A constant stride lets the loop vectorise.
        for x in range(width):
            out[x], out[plane + x], out[2 * plane + x] = line[3 * x], line[3 * x + 1], line[3 * x + 2]
    else:
        for channel in range(channels):
            for x in range(width):
                out[channel * plane + x] = line[x * channels + channel]


@kernel
def _render(
    table: Any, affine: Any, radius: int, antialias: bool, planar: bool, source: Any, target: Any
) -> None:
    channels = affine.shape[2]
    for image in range(len(table)):
        entry = table[image]
        y_starts, y_counts, y_weights = _taps(entry[Y_AXIS:], radius, antialias)
        x_starts, x_counts, x_weights = _taps(entry[X_AXIS:], radius, antialias)
        height, width = len(y_starts), len(x_starts)
        items = width * channels

        left, right, taps = 1 << 62, 0, 1  # The source columns that are read.
        for x in range(width):
            if x_counts[x]:
                left, right = min(left, x_starts[x]), max(right, x_starts[x] + x_counts[x])
                taps = max(taps, x_counts[x])
        span = max(right - left, 0) * channels
        # The zeros after the row are what padding pixels, and taps with no weight, read.
        buffers = np.zeros(span + taps * channels + 3 * items + 8, np.float32)
        row_at = np.int64(buffers.ctypes.data)
        line_at = row_at + 4 * (span + taps * channels + 4)
        row, line = pointer(row_at, affine), pointer(line_at, affine)
        gain = pointer(line_at + 4 * (items + 4), affine)
        bias = pointer(line_at + 4 * (2 * items + 4), affine)
        offsets, weights = np.empty(width, np.int64), np.empty((width, taps), np.float32)
        for x in range(width):
            unflipped = width - 1 - x if entry[FLIP] else x
            offsets[x] = (x_starts[unflipped] - left) * channels if x_counts[unflipped] else span
            for tap in range(taps):
                weights[x, tap] = x_weights[unflipped, tap]
            for channel in range(channels):
                gain[x * channels + channel] = affine[0, image, channel]
                bias[x * channels + channel] = affine[1, image, channel]
        copies_rows = span == items and entry[X_AXIS + BOX_LENGTH] == entry[X_AXIS + SIZE] and not entry[FLIP]
        offsets_at = pointer(np.int64(offsets.ctypes.data), offsets)
        weights_at = pointer(np.int64(weights.ctypes.data), weights)

        for y in range(height):
            if y_counts[y] and span:
                first = entry[SOURCE] + y_starts[y] * entry[PITCH] + left * channels * source.itemsize
                blended = line if copies_rows else row
                _blend_rows(blended, first, entry[PITCH], y_weights[y], y_counts[y], span, source)
                if not copies_rows:
                    _blend_columns(line, row, offsets_at, weights_at, taps, width, channels)
            else:
                for i in range(items):
                    line[i] = 0
            if source.itemsize == 1:  # Round as a resize to uint8 would, so that fusing changes nothing.
                for i in range(items):
                    line[i] = np.rint(min(max(line[i], np.float32(0)), np.float32(255))) * gain[i] + bias[i]
            else:
                for i in range(items):
                    line[i] = line[i] * gain[i] + bias[i]
            if planar:
                out = pointer(entry[TARGET] + y * width * target.itemsize, target)
                _store_planes(out, height * width, line, width, channels)
            else:
                out = pointer(entry[TARGET] + y * items * target.itemsize, target)
                for i in range(items):
                    out[i] = line[i]
        keep_alive((buffers, offsets, weights))
