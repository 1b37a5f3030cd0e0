"""The CPU kernel that resamples. Like those in `windows`, it reads its source in place, at any strides.

For each line of the result, it blends source lines into one row of floats, and then blends that row's pixels.
"""

from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.formats.native import helper, keep_alive, kernel, pointer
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
from headrace.transforms.kernels.tiles import (
    MOST_CHANNELS,
    along,
    blend_columns,
    blend_rows,
    channels_at,
    fetch,
    kinds_of,
    lanes_of,
    tiling_of,
)

_AHEAD_LINES = 4  # Source lines are prefetched this many lines of the result before they are blended.
_TILE = 16  # One channel of this many pixels fills the widest vector registers.
_CACHE_LINE = 16  # In floats.


def render(
    table: Ints,
    steps: Ints,
    affine: Any,
    radius: int,
    antialias: bool,
    planar: bool,
    source: Any,
    target: Any,
) -> None:
    """Resample each image of `table` and store `x * affine[0] + affine[1]`, from one dtype to another."""
    channels = affine.shape[2]
    kinds = kinds_of(source, steps, target, planar, channels)
    tiling = tiling_of(min(channels, MOST_CHANNELS), *kinds, False, False)
    _render(table, steps, affine, radius, antialias, planar, target.itemsize, tiling)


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
def _taps(axis: Any, radius: int, antialias: bool, flip: bool, lanes: int) -> Any:
    """For each position in the window: the first source pixel to blend, the count, and the weights.

    Padding has a count of 0. The weights have a row for each tap, with `lanes` copies for each position.
    Then come the first source pixel that is read, the one after the last, and the greatest count.
    """
    scale = axis[BOX_LENGTH] / axis[SIZE]
    stretch = scale if antialias and scale > 1 else 1.0
    support = 0.0 if scale == 1 else radius * stretch
    length = axis[WINDOW_LENGTH]
    starts, counts = np.zeros(length, np.int64), np.zeros(length, np.int64)
    weights = np.zeros((int(2 * support) + 2, length * lanes + _CACHE_LINE), np.float32)
    weights = weights[:, -np.int64(weights.ctypes.data) // 4 % _CACHE_LINE :]  # Aligned vectors load faster.
    unscaled = np.zeros(len(weights), np.float64)
    low, high, most = 1 << 62, 0, 1
    for index in range(length):
        position = axis[WINDOW_START] + (length - 1 - index if flip else index)
        if position < 0 or position >= axis[SIZE]:
            continue
        centre = (position + 0.5) * scale
        first, count, total, unscaled[0] = int(centre), 1, 1.0, 1.0
        if support != NEAREST:
            first = max(int(centre - support + 0.5), 0)
            count = min(int(centre + support + 0.5), axis[BOX_LENGTH]) - first
            total = 0.0
            for tap in range(count):
                unscaled[tap] = _weight((first + tap + 0.5 - centre) / stretch, radius, antialias)
                total += unscaled[tap]
        for tap in range(count):
            weight = unscaled[tap] / total
            for lane in range(lanes):
                weights[tap, index * lanes + lane] = weight
        starts[index], counts[index] = axis[BOX_START] + first, count
        low, high, most = min(low, starts[index]), max(high, starts[index] + count), max(most, count)
    return starts, counts, weights, min(low, high), high, most


@helper
def _blend_lines(tiling: Any, source: Any, pitch: int, taps: int, weights: Any, row: Any, span: Any) -> None:
    pixels, channels, ahead = span
    for start in range(0, pixels, _TILE):
        x = min(start, pixels - _TILE)  # The last tile overlaps the one before.
        fetch(along(source, x), ahead, channels)
        blend_rows(tiling, _TILE, along(source, x), pitch, taps, weights, along(row, x))


@helper
def _blend_pixels(
    tiling: Any, row: int, offsets: int, taps: int, weights: Any, affine: Any, target: Any, width: int
) -> None:
    for start in range(0, width, _TILE):
        x = min(start, width - _TILE)
        blend_columns(tiling, _TILE, row, offsets + 8 * x, taps, along(weights, x), affine, along(target, x))


@kernel
def _render(
    table: Any,
    steps: Any,
    affine: Any,
    radius: int,
    antialias: bool,
    planar: bool,
    itemsize: int,
    tiling: Any,
) -> None:
    images, channels = affine.shape[1:]
    gains = np.int64(affine.ctypes.data)
    group_size, lanes = len(channels_at(tiling, gains)), lanes_of(tiling)
    for image in range(images):
        entry, own = table[image], min(image, len(steps) - 1)
        pitch, across, deep, flip = entry[PITCH], steps[own, 0], steps[own, 1], entry[FLIP] != 0
        # The constants are cast, because Numba would compile `_taps` again for each literal.
        tops, y_counts, y_weights, _, _, _ = _taps(
            entry[Y_AXIS:], radius, antialias, np.bool_(0), np.int64(1)
        )
        offsets, x_counts, x_weights, left, right, x_taps = _taps(
            entry[X_AXIS:], radius, antialias, flip, lanes
        )
        height, width, span = len(tops), len(offsets), right - left

        # The zeros after the row are what padding pixels, taps with no weight and spare lanes read.
        floats = np.zeros((span + x_taps + 1, group_size), np.float32)
        row, offsets_at = (np.int64(floats.ctypes.data), 4 * group_size, 4), np.int64(offsets.ctypes.data)
        for x in range(width):
            offsets[x] = (offsets[x] - left if x_counts[x] else span) * row[1]
        across_weights = np.int64(x_weights.ctypes.data), 4 * lanes, x_weights.strides[0]
        step, plane = (itemsize, height * width * itemsize) if planar else (channels * itemsize, itemsize)

        for group in range(0, channels, group_size):
            channel = min(group, channels - group_size)  # The last group overlaps the one before.
            gain = channels_at(tiling, gains + 4 * (image * channels + channel))
            bias = channels_at(tiling, gains + 4 * ((images + image) * channels + channel))
            for y in range(height):
                source = entry[SOURCE] + tops[y] * pitch + left * across + channel * deep, across, deep
                weights, taps = (
                    (np.int64(y_weights.ctypes.data) + 4 * y, 0, y_weights.strides[0]),
                    y_counts[y],
                )
                later = min(y + _AHEAD_LINES, height - 1)
                reach = span, group_size, (tops[later] + y_counts[later] - 1 - tops[y]) * pitch
                if not taps:
                    for i in range(span * group_size):
                        pointer(row[0], floats)[i] = 0
                elif span < _TILE:
                    for x in range(span):
                        blend_rows(tiling, 1, along(source, x), pitch, taps, weights, along(row, x))
                elif taps == 2:  # The usual count. As a constant, it lets the compiler unroll the sum.
                    _blend_lines(tiling, source, pitch, 2, weights, row, reach)
                else:
                    _blend_lines(tiling, source, pitch, taps, weights, row, reach)

                out = entry[TARGET] + channel * plane + y * width * step, step, plane
                if width < _TILE:
                    for x in range(width):
                        weights, at = along(across_weights, x), offsets_at + 8 * x
                        blend_columns(tiling, 1, row[0], at, x_taps, weights, (gain, bias), along(out, x))
                elif x_taps == 2:
                    _blend_pixels(tiling, row[0], offsets_at, 2, across_weights, (gain, bias), out, width)
                else:
                    _blend_pixels(
                        tiling, row[0], offsets_at, x_taps, across_weights, (gain, bias), out, width
                    )
        keep_alive((floats, offsets, x_weights, y_weights))
