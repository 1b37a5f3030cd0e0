"""Changing drawn images in place, in operations that CuPy shares with NumPy. The bits are `cpu_touches`'s."""

from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms import formulas
from headrace.transforms.formulas import (
    BRIGHTNESS,
    CONTRAST,
    FIXED_POINT,
    HUE,
    LEAST,
    LEVELS,
    MOST,
    TO_LEVELS,
)


class ArrayTouches:
    """Images are indexed row, height, width, channel. A box is top, left, bottom, right.

    All the other arguments are on the host.
    """

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def in_range(self, images: Any) -> bool:
        """Whether floats could be meant to run from 0 to 1."""
        return bool(((images >= LEAST) & (images <= MOST)).all())

    def jitter(self, images: Any, orders: Ints, factors: Any) -> None:
        """Make the changes in each row's order, by its factor for each. Images are uint8 or float32."""
        xp = self._xp
        planes = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        for changes in orders.T:
            for change in np.unique(changes).tolist():
                chosen = changes == change
                rows, factor = xp.asarray(np.flatnonzero(chosen)), xp.asarray(factors[chosen, change])
                planes[rows] = self._adjust(planes[rows], change, factor, images.dtype == np.uint8)
        images[...] = planes.transpose(0, 2, 3, 1).astype(images.dtype, copy=False)

    def _adjust(self, planes: Any, change: int, factor: Any, levels: bool) -> Any:
        xp, factor = self._xp, factor.reshape(-1, 1, 1, 1)
        colours = planes[:, :1], planes[:, 1:2], planes[:, 2:]
        whole = xp.floor if levels else xp.asarray
        if change == HUE:
            planes = xp.concatenate(formulas.turn(*colours, factor, xp.minimum, xp.maximum), axis=1)
            planes = planes * TO_LEVELS if levels else planes
        elif change == BRIGHTNESS:
            planes = planes * factor
        else:
            grey = whole(formulas.grey(*colours)) if planes.shape[1] == 3 else planes
            if change == CONTRAST:
                total = (grey * FIXED_POINT).astype(np.int32).sum((1, 2, 3), np.int64, keepdims=True)
                grey = (total / grey[0].size).astype(np.float32) / FIXED_POINT
            planes = formulas.blend(planes, grey, factor)
        return whole(planes.clip(0, LEVELS if levels else 1))

    def erase(self, images: Any, boxes: Ints, values: Any, keys: Any) -> None:
        """Fill each row's box. A channel has one of the `values`, or many that the row's key picks from."""
        xp, (_, _, width, channels) = self._xp, images.shape
        row, y, x = self._inside(images, boxes)
        if values.shape[1] == 1:
            images[row, y, x] = xp.asarray(values[:, 0])
        else:
            channel = xp.arange(channels)
            places = ((y * width + x)[:, None] * channels + channel).astype(np.uint64)
            picks = formulas.noise(xp.asarray(keys)[row][:, None], places).astype(np.int64)
            images[row, y, x] = xp.asarray(values)[channel, picks]

    def mix(self, images: Any, rows: Ints, weights: Any) -> None:
        """Blend each of `rows` with the one before it among them, keeping `weights` of its own. Float32."""
        xp, chosen = self._xp, weights < 1
        own, other = xp.asarray(rows[chosen]), xp.asarray(np.roll(rows, 1)[chosen])
        weight = xp.asarray(weights[chosen].reshape(-1, 1, 1, 1))
        images[own] = formulas.blend(images[own], images[other], weight)

    def paste(self, images: Any, rows: Ints, boxes: Ints) -> None:
        """Fill a box in each of `rows` from the one before it among them."""
        at, y, x = self._inside(images, boxes)
        own, other = self._xp.asarray(rows)[at], self._xp.asarray(np.roll(rows, 1))[at]
        images[own, y, x] = images[other, y, x]

    def _inside(self, images: Any, boxes: Ints) -> Any:
        """The box, line and column of each pixel that is in a box."""
        xp = self._xp
        top, left, bottom, right = xp.asarray(boxes.T[..., None, None].copy())
        y, x = xp.arange(images.shape[1])[:, None], xp.arange(images.shape[2])
        return xp.nonzero(((top <= y) & (y < bottom)) & ((left <= x) & (x < right)))
