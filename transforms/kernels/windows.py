"""The CPU kernels that copy or sum a window with no resampling. They read it in place, at any strides.

`steps` holds the bytes from one pixel to the next and from one channel to the next, for each image or once
for all. As in `cpu`, nothing checks a bound and there is no fast-math.
"""

import math
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from headrace.formats.columns import Ints
from headrace.formats.native import (
    STREAMED_BYTES,
    copy_bytes,
    end_streams,
    helper,
    keep_alive,
    kernel,
    pointer,
    prefetch,
)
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
    along,
    channels_at,
    copy_tile,
    fetch,
    is_nontemporal,
)

NONTEMPORAL = any(map(get_host_cpu_features().get, ("sse4a", "avx512vbmi")))
"""Whether large results bypass the caches. That was measured to be faster on AMD's processors, which have
SSE4a, and on Xeons of Ice Lake, the first to have VBMI."""

_BYTES_PER_SUM = 2**16  # The squares of many more could overflow 32 bits.
_ZEROS = np.zeros(PIXELS * MOST_CHANNELS, np.float32)


def copy(table: Ints, steps: Ints, mean: Any, affine: Any, planar: bool, source: Any, target: Any) -> None:
    """Store `(x - mean) * affine[0] + affine[1]` for each window of `table`, from one dtype to another.

    `mean` is None, or contiguous float32 planes of the source's size. Planes of one line apply to every line.
    """
    channels = affine.shape[2]
    step = target.itemsize if planar else channels * target.itemsize
    kinds = tiles.kinds_of(source, steps, target, planar, channels)
    means = (0, 0, 0)
    if mean is not None:
        means = mean.ctypes.data, mean.strides[1] if mean.shape[1] > 1 else 0, mean.strides[0]
    # From planes to planes, one channel at a time is quickest.
    group_size = 1 if kinds[0][1] == kinds[1][1] == tiles.PLANES else min(channels, MOST_CHANNELS)
    # Non-temporal stores to several planes at once are slower than plain stores.
    bypass = NONTEMPORAL and target == np.float32 and (group_size == 1 or kinds[1][1] == tiles.PACKED)
    bypass = bypass and _aligned_pixels(table, step) * channels * target.itemsize > STREAMED_BYTES
    tiling = tiles.tiling_of(group_size, *kinds, mean is not None, bypass)
    _copy(table, steps, means, affine, planar, target.itemsize, _ZEROS, tiling)


def moments(table: Ints, steps: Ints, channels: int, dtype: Any) -> Floats:
    """The sum, and the sum of squares, of each channel of each window."""
    sums = np.zeros((2, channels, len(table)))
    (_sum_bytes if dtype == np.uint8 else _sum_floats)(table, steps, sums, _ZEROS.view(dtype))
    return sums.transpose(0, 2, 1)


@helper
def _inside(entry: Any, axis: int) -> tuple[int, int]:
    """The first position of the window that lies in the image, and the one after the last."""
    start, length = entry[axis + WINDOW_START], entry[axis + WINDOW_LENGTH]
    return min(max(-start, 0), length), min(max(entry[axis + SIZE] - start, 0), length)


@kernel
def _aligned_pixels(table: Any, step: int) -> int:
    """The pixels of all the windows, or 0 if padding or a target's address leaves some tiles unaligned."""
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
    """The bytes from a line to the one to prefetch: further down a tall image, or else in the next image."""
    if table[image, Y_AXIS + WINDOW_LENGTH] > 64:
        return 8 * table[image, PITCH]
    after = min(image + 1, len(table) - 1)
    down = table[after, Y_AXIS + WINDOW_START] - table[image, Y_AXIS + WINDOW_START]
    return table[after, SOURCE] - table[image, SOURCE] + down * table[image, PITCH]


@helper
def _copy_line(tiling: Any, source: Any, mean: Any, gain: Any, bias: Any, target: Any, span: Any) -> None:
    """Store the pixels of a line from `x` to `end`, by tiles where they fit."""
    x, end, width, flip, ahead = span
    overlaps = end - x >= PIXELS and not is_nontemporal(tiling)
    while x < end:
        if overlaps:
            x = min(x, end - PIXELS)  # The last tile overlaps the one before.
        if x + PIXELS > end or (is_nontemporal(tiling) and along(target, x)[0] % ALIGNMENT):
            read = width - 1 - x if flip else x
            copy_tile(tiling, 0, along(source, read), along(mean, read), gain, bias, along(target, x))
            x += 1
        elif flip:
            while x + PIXELS <= end:
                read = width - PIXELS - x
                fetch(along(source, read), ahead, len(gain))
                copy_tile(tiling, -1, along(source, read), along(mean, read), gain, bias, along(target, x))
                x += PIXELS
        else:
            while x + PIXELS <= end:
                fetch(along(source, x), ahead, len(gain))
                copy_tile(tiling, 1, along(source, x), along(mean, x), gain, bias, along(target, x))
                x += PIXELS


@kernel
def _copy(
    table: Any, steps: Any, means: Any, affine: Any, planar: bool, itemsize: int, zeros: Any, tiling: Any
) -> None:
    images, channels = affine.shape[1:]
    gains, zero = np.int64(affine.ctypes.data), (np.int64(zeros.ctypes.data), 0, 0)
    group_size = len(channels_at(tiling, gains))
    for image in range(images):
        entry, own = table[image], min(image, len(steps) - 1)
        pitch, across, deep, flip = entry[PITCH], steps[own, 0], steps[own, 1], entry[FLIP]
        height, width = entry[Y_AXIS + WINDOW_LENGTH], entry[X_AXIS + WINDOW_LENGTH]
        y0, x0 = entry[Y_AXIS + WINDOW_START], entry[X_AXIS + WINDOW_START]
        top, bottom = _inside(entry, Y_AXIS)
        left, right = _inside(entry, X_AXIS)
        ahead = _ahead(table, image)
        step, plane = (itemsize, height * width * itemsize) if planar else (channels * itemsize, itemsize)
        for group in range(0, channels, group_size):
            channel = min(group, channels - group_size)  # The last group overlaps the one before.
            gain = channels_at(tiling, gains + 4 * (image * channels + channel))
            bias = channels_at(tiling, gains + 4 * ((images + image) * channels + channel))
            source = entry[SOURCE] + y0 * pitch + x0 * across + channel * deep
            mean = means[0] + y0 * means[1] + x0 * 4 + channel * means[2]
            target = entry[TARGET] + channel * plane

            # Padding is stored first, because its tiles may overlap the image's pixels.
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


@kernel
def _sum_floats(table: Any, steps: Any, sums: Any, like: Any) -> None:
    """Add the values in the order in which they would be rendered, which decides how floats round."""
    for image in range(len(table)):
        entry, own = table[image], min(image, len(steps) - 1)
        across, deep = steps[own, 0], steps[own, 1]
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


@helper
def _gather_line(target: int, source: int, step: int, count: int, like: Any) -> None:
    """Copy `count` bytes that lie `step` apart. Constant sizes and strides compile to vector instructions."""
    out, line = pointer(target, like), pointer(source, like)
    if step == 1 and 16 <= count <= 32:
        copy_bytes(target, source, 16)
        copy_bytes(target + count - 16, source + count - 16, 16)
    elif step == 3:
        for x in range(count):
            out[x] = line[3 * x]
    else:
        for x in range(count):
            out[x] = line[step * x]


@kernel
def _sum_bytes(table: Any, steps: Any, sums: Any, like: Any) -> None:
    """Gather each channel into one run before summing it, because a loop over a short line is slow."""
    areas = table[:, Y_AXIS + WINDOW_LENGTH] * table[:, X_AXIS + WINDOW_LENGTH]
    run = np.empty(areas.max(), np.uint8)
    run_at = np.int64(run.ctypes.data)
    for image in range(len(table)):
        entry, own = table[image], min(image, len(steps) - 1)
        pitch, across, deep = entry[PITCH], steps[own, 0], steps[own, 1]
        top, bottom = _inside(entry, Y_AXIS)
        left, right = _inside(entry, X_AXIS)
        height, width, ahead = bottom - top, right - left, _ahead(table, image)
        y0, x0 = entry[Y_AXIS + WINDOW_START] + top, entry[X_AXIS + WINDOW_START] + left
        for channel in range(sums.shape[1]):
            corner = entry[SOURCE] + y0 * pitch + x0 * across + channel * deep
            for y in range(height):
                prefetch(corner + y * pitch + ahead)
                _gather_line(run_at + y * width, corner + y * pitch, across, width, like)
            for start in range(0, height * width, _BYTES_PER_SUM):
                values, total, squares = pointer(run_at + start, like), np.uint32(0), np.uint32(0)
                for i in range(min(height * width - start, _BYTES_PER_SUM)):
                    total, squares = np.uint32(total + values[i]), np.uint32(squares + values[i] * values[i])
                sums[0, channel, image] += total
                sums[1, channel, image] += squares
    keep_alive(run)
