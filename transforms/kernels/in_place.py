"""In-place operations: the formulas for one pixel, and a version for whole arrays on a device.

Numba compiles the same formulas for the CPU, so both give the same bits. The constants are typed, because
Numba would otherwise widen each step to 64 bits.
"""

from typing import Any

import numpy as np

from headrace.formats.columns import Ints

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

LEVELS = np.float32(255)
TO_LEVELS = np.float32(255.999 / 255)
"""After a change of hue, torchvision multiplies by this and rounds down, so that whole numbers survive."""
FIXED_POINT = np.float32(2**22)
"""Grey values are summed as integers at this scale, so that the order of the sum does not matter."""
LEAST, MOST = np.float32(-0.5), np.float32(1.5)
"""Floats beyond these were not meant to run from 0 to 1. A bicubic resize overshoots by less."""
NOISE_BITS = 12

_0, _1, _2, _3, _4, _6 = np.array([0, 1, 2, 3, 4, 6], np.float32)
_RED, _GREEN, _BLUE = np.array([0.2989, 0.587, 0.114], np.float32)
_27, _30, _TOP = np.array([27, 30, 64 - NOISE_BITS], np.uint64)
_STEP, _FIRST, _SECOND = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def grey(red: Any, green: Any, blue: Any) -> Any:
    return red * _RED + green * _GREEN + blue * _BLUE


def blend(value: Any, other: Any, weight: Any) -> Any:
    return value * weight + other * (_1 - weight)


def turn_hue(red: Any, green: Any, blue: Any, sixths: Any, least: Any, most: Any) -> tuple[Any, Any, Any]:
    """Add 0 to 6 sixths of a turn to the hue. `least` and `most` are the minimum and maximum functions.

    The hue is kept in sixths times the chroma, which needs no division and no case for grey.
    """
    low, high = least(least(red, green), blue), most(most(red, green), blue)
    chroma = high - low
    # From red to cyan, by way of green or of blue, one channel moves at a time. This adds up the moves.
    from_red = (most(green, blue) - low) + (high - red) + (least(green, blue) - low)
    hue = from_red + (chroma * _6 - from_red * _2) * (blue > green) + chroma * sixths
    hue = hue - chroma * _6 * (hue >= chroma * _6)
    return (
        low + least(most(abs(hue - chroma * _3) - chroma, _0), chroma),
        low + least(most(chroma * _2 - abs(hue - chroma * _2), _0), chroma),
        low + least(most(chroma * _2 - abs(hue - chroma * _4), _0), chroma),
    )


def noise(key: Any, place: Any) -> Any:
    """`NOISE_BITS` random bits for each place in an image: the top of SplitMix64's output."""
    bits = key + place * _STEP
    bits = (bits ^ (bits >> _30)) * _FIRST
    return (bits ^ (bits >> _27)) * _SECOND >> _TOP


class ArrayInPlace:
    """The in-place operations, in calls that CuPy shares with NumPy.

    Images are indexed row, height, width, channel, and a box is top, left, bottom, right. All arguments but
    the images are on the host.
    """

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def in_range(self, images: Any) -> bool:
        """Whether floats could be meant to run from 0 to 1."""
        return bool(((images >= LEAST) & (images <= MOST)).all())

    def jitter(self, images: Any, orders: Ints, factors: Any) -> None:
        """Make each row's changes of colour in its order, by its factors. Images are uint8 or float32."""
        xp = self._xp
        planes = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        for changes in orders.T:
            for change in np.unique(changes).tolist():
                chosen = changes == change
                rows, factor = xp.asarray(np.flatnonzero(chosen)), xp.asarray(factors[chosen, change])
                planes[rows] = self._adjust(planes[rows], change, factor, images.dtype == np.uint8)
        images[...] = planes.transpose(0, 2, 3, 1).astype(images.dtype, copy=False)

    def _adjust(self, planes: Any, change: int, factor: Any, is_uint8: bool) -> Any:
        xp, factor = self._xp, factor.reshape(-1, 1, 1, 1)
        colours = planes[:, :1], planes[:, 1:2], planes[:, 2:]
        whole = xp.floor if is_uint8 else xp.asarray
        if change == HUE:
            planes = xp.concatenate(turn_hue(*colours, factor, xp.minimum, xp.maximum), axis=1)
            planes = planes * TO_LEVELS if is_uint8 else planes
        elif change == BRIGHTNESS:
            planes = planes * factor
        else:
            luma = whole(grey(*colours)) if planes.shape[1] == 3 else planes
            if change == CONTRAST:
                total = (luma * FIXED_POINT).astype(np.int32).sum((1, 2, 3), np.int64, keepdims=True)
                luma = (total / luma[0].size).astype(np.float32) / FIXED_POINT
            planes = blend(planes, luma, factor)
        return whole(planes.clip(0, LEVELS if is_uint8 else 1))

    def erase(self, images: Any, boxes: Ints, values: Any, keys: Any) -> None:
        """Fill each row's box. A channel of `values` is one value, or a table for the key to pick from."""
        xp, (_, _, width, channels) = self._xp, images.shape
        row, y, x = self._inside(images, boxes)
        if values.shape[1] == 1:
            images[row, y, x] = xp.asarray(values[:, 0])
        else:
            channel = xp.arange(channels)
            places = ((y * width + x)[:, None] * channels + channel).astype(np.uint64)
            picks = noise(xp.asarray(keys)[row][:, None], places).astype(np.int64)
            images[row, y, x] = xp.asarray(values)[channel, picks]

    def mix(self, images: Any, rows: Ints, weights: Any) -> None:
        """Blend each of `rows` with the previous one, keeping `weights` of its own. Images are float32."""
        xp, chosen = self._xp, weights < 1
        own, other = xp.asarray(rows[chosen]), xp.asarray(np.roll(rows, 1)[chosen])
        weight = xp.asarray(weights[chosen].reshape(-1, 1, 1, 1))
        images[own] = blend(images[own], images[other], weight)

    def paste(self, images: Any, rows: Ints, boxes: Ints) -> None:
        """Fill a box in each of `rows` from the previous one."""
        at, y, x = self._inside(images, boxes)
        own, other = self._xp.asarray(rows)[at], self._xp.asarray(np.roll(rows, 1))[at]
        images[own, y, x] = images[other, y, x]

    def _inside(self, images: Any, boxes: Ints) -> Any:
        """The box number, y and x of each pixel that is in a box."""
        xp = self._xp
        top, left, bottom, right = xp.asarray(boxes.T[..., None, None].copy())
        y, x = xp.arange(images.shape[1])[:, None], xp.arange(images.shape[2])
        return xp.nonzero(((top <= y) & (y < bottom)) & ((left <= x) & (x < right)))
