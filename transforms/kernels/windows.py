"""The CPU kernels for forms that do not resample. They read each window in place, whatever its strides.

`steps` holds the bytes from a pixel to the next and from a channel to the next: one pair for each image, or
one for all. As in `cpu`, nothing checks a bound and there is no fast-math.
"""

import functools
import math
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from headrace.formats.columns import Ints
from headrace.formats.native import STREAMED_BYTES, end_streams, helper, kernel, pointer, prefetch
from headrace.transforms.kernels import tiles
from headrace.transforms.kernels.pixels import (
    FLIP,
    PITCH,
    SIZE,
    SOURCE,
    TARGET,
    WINDOW_LENGTH,
    WINDOW_START,
    X_AXIS,
    Y_AXIS,
    Floats,
)
from headrace.transforms.kernels.tiles import (
    ALIGNMENT,
    MOST_CHANNELS,
    PIXELS,
    add_tile,
    channels_at,
    copy_tile,
    new_sums,
    streams,
    take_sums,
)

STREAMS_FLOATS = bool(get_host_cpu_features().get("sse4a"))
"""Whether this is one of AMD's processors. There streaming is faster; on a Skylake Xeon, twice as slow."""

_TILES_TO_A_SUM = 2**32 // (PIXELS * 255**2) - 2  # More could overflow 32 bits.
_tiling = functools.cache(tiles.Tiling)
_ZEROS = np.zeros(PIXELS * MOST_CHANNELS, np.float32)


def copy(table: Ints, steps: Ints, mean: Any, affine: Any, planar: bool, source: Any, target: Any) -> None:
    """Store `(x - mean) * affine[0] + affine[1]` for each window of `table`, from one dtype to another.

    `mean` is None, or contiguous float32 planes that lie over the whole source. One line serves for all.
    """
    channels = affine.shape[2]
    pair = (target.itemsize, 0) if planar else (channels * target.itemsize, target.itemsize)
    kinds = _kind(source, channels, steps.tolist()), _kind(target, channels, [pair])
    means = (0, 0, 0)
    if mean is not None:
        means = mean.ctypes.data, mean.strides[1] if mean.shape[1] > 1 else 0, mean.strides[0]
    # From planes to planes, one at a time is quickest.
    together = 1 if kinds[0][1] == kinds[1][1] == tiles.PLANES else min(channels, MOST_CHANNELS)
    # Streaming to several planes at once is slower than not streaming.
    streamed = STREAMS_FLOATS and target == np.float32 and (together == 1 or kinds[1][1] == tiles.PACKED)
    streamed = streamed and _pixels_to_stream(table, pair[0]) * channels * target.itemsize > STREAMED_BYTES
    tiling = _tiling(together, *kinds, mean is not None, streamed)
    _copy(table, steps, means, affine, planar, target.itemsize, _ZEROS, tiling)


def moments(table: Ints, steps: Ints, channels: int, dtype: Any) -> Floats:
    """The sum, and the sum of squares, of each channel of each window."""
    sums, kind = np.zeros((2, channels, len(table))), _kind(dtype, channels, steps.tolist())
    if dtype == np.uint8:
        tiling = _tiling(min(channels, MOST_CHANNELS), kind, kind, False, False)
        _sum_bytes(table, steps, sums, _ZEROS.view(dtype), tiling)
    else:
        _sum_floats(table, steps, sums, _ZEROS)
    return sums.transpose(0, 2, 1)


def _kind(dtype: Any, channels: int, steps: list[Any]) -> tuple[Any, str]:
    """The dtype, and the best layout that all these steps fit."""
    size = dtype.itemsize
    if all(across == size for across, _ in steps):
        return dtype, tiles.PLANES
    if any(deep != size for _, deep in steps):
        return dtype, tiles.SCATTERED
    packed = channels <= MOST_CHANNELS and all(across == channels * size for across, _ in steps)
    return dtype, tiles.PACKED if packed else tiles.SPACED


@helper
def _inside(entry: Any, axis: int) -> tuple[int, int]:
    """The first position of the window that lies in the image, and the one after the last."""
    start, length = entry[axis + WINDOW_START], entry[axis + WINDOW_LENGTH]
    return min(max(-start, 0), length), min(max(entry[axis + SIZE] - start, 0), length)


@kernel
def _pixels_to_stream(table: Any, step: int) -> int:
    """All of them, or none if some tiles could not be aligned, as those of padding never are."""
    pixels = 0
    for entry in table:
        height, width = entry[Y_AXIS + WINDOW_LENGTH], entry[X_AXIS + WINDOW_LENGTH]
        padded = _inside(entry, Y_AXIS) != (0, height) or _inside(entry, X_AXIS) != (0, width)
        if padded or entry[TARGET] % math.gcd(step, ALIGNMENT):
            return 0
        pixels += height * width
    return pixels


@helper
def _ahead(table: Any, image: int) -> Any:
    """From a line to the one worth fetching meanwhile: some way down, or else in the next image."""
    if table[image, Y_AXIS + WINDOW_LENGTH] > 64:
        return 8 * table[image, PITCH]
    after = min(image + 1, len(table) - 1)
    down = table[after, Y_AXIS + WINDOW_START] - table[image, Y_AXIS + WINDOW_START]
    return table[after, SOURCE] - table[image, SOURCE] + down * table[image, PITCH]


@helper
def _at(place: Any, x: int) -> Any:
    """A place is an address, and the bytes to the next pixel and the next channel."""
    return place[0] + x * place[1], place[1], place[2]


@helper
def _fetch(place: Any, ahead: int, channels: int) -> None:
    for channel in range(channels):
        prefetch(place[0] + channel * place[2] + ahead)


@helper
def _copy_line(tiling: Any, source: Any, mean: Any, gain: Any, bias: Any, target: Any, span: Any) -> None:
    """Store the pixels of a line from `x` to `end`, by tiles where they fit."""
    x, end, width, flip, ahead = span
    overlaps = end - x >= PIXELS and not streams(tiling)
    while x < end:
        if overlaps:
            x = min(x, end - PIXELS)  # The last tile overlaps the one before.
        if x + PIXELS > end or (streams(tiling) and _at(target, x)[0] % ALIGNMENT):
            read = width - 1 - x if flip else x
            copy_tile(tiling, 0, _at(source, read), _at(mean, read), gain, bias, _at(target, x))
            x += 1
        elif flip:
            while x + PIXELS <= end:
                read = width - PIXELS - x
                _fetch(_at(source, read), ahead, len(gain))
                copy_tile(tiling, -1, _at(source, read), _at(mean, read), gain, bias, _at(target, x))
                x += PIXELS
        else:
            while x + PIXELS <= end:
                _fetch(_at(source, x), ahead, len(gain))
                copy_tile(tiling, 1, _at(source, x), _at(mean, x), gain, bias, _at(target, x))
                x += PIXELS


@kernel
def _copy(
    table: Any, steps: Any, means: Any, affine: Any, planar: bool, itemsize: int, zeros: Any, tiling: Any
) -> None:
    images, channels = affine.shape[1:]
    gains, zero = np.int64(affine.ctypes.data), (np.int64(zeros.ctypes.data), 0, 0)
    together = len(channels_at(tiling, gains))
    for image in range(images):
        entry, own = table[image], min(image, len(steps) - 1)
        pitch, across, deep, flip = entry[PITCH], steps[own, 0], steps[own, 1], entry[FLIP]
        height, width = entry[Y_AXIS + WINDOW_LENGTH], entry[X_AXIS + WINDOW_LENGTH]
        y0, x0 = entry[Y_AXIS + WINDOW_START], entry[X_AXIS + WINDOW_START]
        top, bottom = _inside(entry, Y_AXIS)
        left, right = _inside(entry, X_AXIS)
        ahead = _ahead(table, image)
        step, plane = (itemsize, height * width * itemsize) if planar else (channels * itemsize, itemsize)
        for group in range(0, channels, together):
            channel = min(group, channels - together)  # The last group overlaps the one before.
            gain = channels_at(tiling, gains + 4 * (image * channels + channel))
            bias = channels_at(tiling, gains + 4 * ((images + image) * channels + channel))
            source = entry[SOURCE] + y0 * pitch + x0 * across + channel * deep
            mean = means[0] + y0 * means[1] + x0 * 4 + channel * means[2]
            target = entry[TARGET] + channel * plane

            # Padding comes first, so that its tiles may run over the pixels.
            before, after = (width - right, width - left) if flip else (left, right)
            for y in range(height if bottom - top < height or right - left < width else 0):
                x = 0
                while x < width:
                    if before <= x < after and top <= y < bottom:
                        x = after
                    elif width < PIXELS:
                        copy_tile(
                            tiling, 0, zero, zero, gain, bias, (target + (y * width + x) * step, step, plane)
                        )
                        x += 1
                    else:
                        out = target + (y * width + min(x, width - PIXELS)) * step
                        copy_tile(tiling, 1, zero, zero, gain, bias, (out, step, plane))
                        x += PIXELS

            for y in range(top, bottom):
                line, under = (source + y * pitch, across, deep), (mean + y * means[1], 4, means[2])
                out = target + y * width * step, step, plane
                _copy_line(tiling, line, under, gain, bias, out, (before, after, width, flip, ahead))
    end_streams()


@helper
def _sum_in_order(entry: Any, across: int, deep: int, sums: Any, image: int, like: Any) -> None:
    """Add in the order in which the window would be drawn, because that decides how floats round."""
    top, bottom = _inside(entry, Y_AXIS)
    left, right = _inside(entry, X_AXIS)
    first = entry[X_AXIS + WINDOW_START] + (right - 1 if entry[FLIP] else left)
    step = -across if entry[FLIP] else across
    for channel in range(sums.shape[1]):
        total = squares = 0.0
        for y in range(top, bottom):
            line = entry[SOURCE] + (entry[Y_AXIS + WINDOW_START] + y) * entry[PITCH] + first * across
            for x in range(right - left):
                value = np.float64(pointer(line + x * step + channel * deep, like)[0])
                total += value
                squares += value * value
        sums[0, channel, image], sums[1, channel, image] = total, squares


@kernel
def _sum_floats(table: Any, steps: Any, sums: Any, like: Any) -> None:
    for image in range(len(table)):
        own = min(image, len(steps) - 1)
        _sum_in_order(table[image], steps[own, 0], steps[own, 1], sums, image, like)


@helper
def _add(sums: Any, image: int, channel: int, skip: int, totals: Any, squares: Any) -> None:
    for index in range(skip, len(totals)):
        sums[0, channel + index, image] += totals[index]
        sums[1, channel + index, image] += squares[index]


@kernel
def _sum_bytes(table: Any, steps: Any, sums: Any, like: Any, tiling: Any) -> None:
    """These sums are whole numbers, and so exact in any order."""
    channels, lanes = sums.shape[1], new_sums(tiling)
    together = len(take_sums(tiling, lanes[0]))
    for image in range(len(table)):
        entry, own = table[image], min(image, len(steps) - 1)
        pitch, across, deep = entry[PITCH], steps[own, 0], steps[own, 1]
        top, bottom = _inside(entry, Y_AXIS)
        left, right = _inside(entry, X_AXIS)
        if right - left < PIXELS:
            _sum_in_order(entry, across, deep, sums, image, like)
            continue
        spare, ahead = (right - left) % PIXELS, _ahead(table, image)
        corner = entry[SOURCE] + entry[Y_AXIS + WINDOW_START] * pitch + entry[X_AXIS + WINDOW_START] * across
        for group in range(0, channels, together):
            channel, room = min(group, channels - together), _TILES_TO_A_SUM
            for y in range(top, bottom):
                line = corner + y * pitch + channel * deep, across, deep
                if spare:
                    add_tile(tiling, lanes, _at(line, right - PIXELS), PIXELS - spare)
                    room -= 1
                for x in range(left, right - spare, PIXELS):
                    _fetch(_at(line, x), ahead, together)
                    add_tile(tiling, lanes, _at(line, x), 0)
                    room -= 1
                    if room <= 0:
                        totals, squares = take_sums(tiling, lanes[0]), take_sums(tiling, lanes[1])
                        _add(sums, image, channel, group - channel, totals, squares)
                        room = _TILES_TO_A_SUM
            totals, squares = take_sums(tiling, lanes[0]), take_sums(tiling, lanes[1])
            _add(sums, image, channel, group - channel, totals, squares)
