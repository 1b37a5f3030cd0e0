"""Changes of tone and sharpness that are made to one rendered image at a time, as torchvision makes them.

Neighbouring changes run together, while the image is in the CPU's cache. On uint8, those that map each value
alone are joined into one lookup table.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.transforms.augment import check_colours, check_in_range, params_for
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams, convert
from headrace.transforms.kernels.in_place import CONTRAST, SATURATION, grey
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, check_probability, is_number, is_range, items_of

_IDENTITY = np.arange(256, dtype=np.uint8)[:, None]
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_MOST_CHANNELS = 4  # Of one call to an OpenCV filter.


class Picture:
    """One contiguous image, indexed height, width, channel, which its methods change in place.

    Except for `blur`, they take uint8, or floats from 0 to 1.
    """

    def __init__(self, pixels: NDArray[Any], kernels: Any) -> None:
        self._pixels, self._kernels = pixels, kernels
        self._table: NDArray[Any] | None = None  # Pending: 256 levels, by one channel or by each.
        self._is_uint8 = pixels.dtype == np.uint8
        self.white = 255 if self._is_uint8 else 1

    def pixels(self) -> NDArray[Any]:
        """The image, with every change so far."""
        if self._table is not None:
            import cv2

            table, pixels = np.ascontiguousarray(self._table)[None], self._pixels
            values = pixels if table.shape[2] > 1 else pixels.reshape(len(pixels), -1)
            cv2.LUT(values, table, dst=values)
            self._table = None
        return self._pixels

    def check_range(self, transform: Transform) -> None:
        check_in_range(transform, self._kernels, self._pixels)

    def _map(self, function: Callable[[Any], Any]) -> None:
        """Replace each value with a function of it in float32. For uint8, the result is rounded down."""
        if self._is_uint8:
            table = _IDENTITY if self._table is None else self._table
            self._table = function(table.astype(np.float32)).astype(np.uint8)
        else:
            self._pixels[...] = function(self._pixels.astype(np.float32, copy=False))

    def brighten(self, factor: float) -> None:
        self._map(lambda values: (values * np.float32(factor)).clip(0, self.white))

    def solarize(self, threshold: float) -> None:
        self._map(lambda values: np.where(values >= np.float32(threshold), self.white - values, values))

    def posterize(self, bits: int) -> None:
        levels = 2**bits
        step = (256 if self._is_uint8 else 1) / levels
        self._map(lambda values: np.floor(values / step).clip(0, levels - 1) * step)

    def autocontrast(self) -> None:
        if self._is_uint8:
            present = self._histograms() > 0
            low, high = present.argmax(axis=0), 255 - present[::-1].argmax(axis=0)
        else:
            planes = self._pixels.transpose(2, 0, 1)
            low, high = np.array([[plane.min(), plane.max()] for plane in planes]).T
        least, span = np.where(low < high, [low, high - low], 0).astype(np.float32)
        step = np.where(span > 0, span * np.float32(1 / self.white), 1)
        self._map(lambda values: ((values - least) / step).clip(0, self.white))

    def equalize(self) -> None:
        if not self._is_uint8:
            levels = (self._pixels.astype(np.float32).clip(0, 1) * np.float32(255.999)).astype(np.uint8)
            (picture := Picture(levels, self._kernels)).equalize()
            self._pixels[...] = picture.pixels() * np.float32(1 / 255)
            return
        counts = self._histograms()
        darker, channels = counts.cumsum(axis=0) - counts, np.arange(counts.shape[1])
        step = darker[255 - (counts[::-1] > 0).argmax(axis=0), channels] // 255
        table = np.where(step > 0, np.minimum((darker + step // 2) // np.maximum(step, 1), 255), _IDENTITY)
        self._map(lambda values: table[values.astype(np.intp), channels])

    def _histograms(self) -> NDArray[np.int64]:
        """The count of each level in each channel, as they would be after the pending table."""
        counts = self._kernels.histograms(self._pixels)
        if self._table is None:
            return np.asarray(counts)
        mapped = np.zeros_like(counts)
        np.add.at(mapped, (self._table, np.arange(counts.shape[1])), counts)
        return np.asarray(mapped)

    def contrast(self, factor: float) -> None:
        self._jitter(CONTRAST, factor)

    def saturate(self, factor: float) -> None:
        if self._pixels.shape[2] == 3:
            self._jitter(SATURATION, factor)

    def _jitter(self, change: int, factor: float) -> None:
        pixels = self.pixels()
        work = pixels if self._is_uint8 else pixels.astype(np.float32, copy=False)
        self._kernels.jitter(work[None], np.array([[change]]), np.full((1, 4), factor, np.float32))
        if work is not pixels:
            pixels[...] = work

    def make_grey(self) -> None:
        if self._is_uint8:
            self.saturate(0)
        elif self._pixels.shape[2] == 3:  # Floats of any range, which `saturate` would clamp.
            self._pixels[...] = grey(*self._pixels.astype(np.float32).transpose(2, 0, 1))[..., None]

    def sharpen(self, factor: float) -> None:
        """Blend with a smoothed copy. The outermost pixels stay as they are."""
        import cv2

        pixels = self.pixels()
        if min(pixels.shape[:2]) > 2:
            work = pixels if self._is_uint8 else pixels.astype(np.float32, copy=False)
            smooth = cv2.filter2D(work, -1, _SMOOTH)
            # OpenCV rounds to the nearest level, and torchvision rounds down.
            blend = cv2.addWeighted(work, factor, smooth, 1 - factor, -0.499 if self._is_uint8 else 0)
            inner = blend.reshape(pixels.shape)[1:-1, 1:-1]
            pixels[1:-1, 1:-1] = inner if self._is_uint8 else inner.clip(0, 1)

    def blur(self, sides: Sequence[int], sigma: float) -> None:
        """A Gaussian filter of `sides` across and down, with the image reflected at its edges."""
        import cv2

        pixels = self.pixels()
        # Taps beyond this many deviations change a level by under 0.04, or a float by under its last bit.
        reach = math.ceil(sigma * (4 if self._is_uint8 else 6) - 0.5)
        across, down = (_gaussian(min(side // 2, reach), sigma) for side in sides)
        for first in range(0, pixels.shape[2] if reach else 0, _MOST_CHANNELS):
            group = pixels[..., first : first + _MOST_CHANNELS]
            work: Any = np.ascontiguousarray(group, np.uint8 if self._is_uint8 else np.float32)
            done = cv2.sepFilter2D(work, -1, across, down).reshape(group.shape)
            group[...] = done if done.dtype == group.dtype else convert(np, done, group.dtype)


def _gaussian(radius: int, sigma: float) -> NDArray[np.float32]:
    weights = np.exp(-0.5 * np.square(np.arange(-radius, radius + 1) / sigma))
    return np.asarray(weights / weights.sum(), np.float32)


Change = Callable[[Picture, int], None]
"""Changes the picture of a row."""


class _Changes(list[Change]):
    """The in-place operation that makes neighbouring transforms' changes."""

    kernels: Any

    def __call__(self, images: Any, rows: slice) -> None:
        for row, image in enumerate(images, rows.start):
            picture = Picture(image, self.kernels)
            for change in self:
                change(picture, row)
            picture.pixels()


def retouch(params: FusedParams, change: Change) -> None:
    """Call `change(picture, row)` for each image, after rendering."""
    if not isinstance(changes := params.last_in_place, _Changes):
        changes = _Changes()
        changes.kernels = params.in_place_kernels
        params.in_place(changes, packed=True)
    changes.append(change)


@dataclass(frozen=True)
class RandomGrayscale(Transform, pure=True):
    """Give every channel the image's grey value, at random. The image is RGB or grey, and keeps its dtype.

    Args:
        p: The probability of doing so.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: `p` is not between 0 and 1, or the image is not 1 or 3 channels of uint8 or floats.

    Example:
        >>> T.RandomGrayscale(p=1)(np.array([[[255, 0, 0]]], "u1")).tolist()
        [[[76, 76, 76]]]
    """

    p: float = 0.1
    needs_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)

    def edit(self, fields: Fields, draws: Draws) -> None:
        params, chosen = params_for(fields, self.field, draws), draws.uniform(1)[0] < self.p
        check_colours(self, params)
        retouch(params, lambda picture, row: picture.make_grey() if chosen[row] else None)


@dataclass(frozen=True)
class RandomSolarize(Transform, pure=True):
    """Invert every value from a threshold up, at random. The image is uint8, or floats from 0 to 1.

    Args:
        threshold: The least value to invert, in the image's own units.
        p: The probability of doing so.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: `p` is not between 0 and 1, the image has other values, or `threshold` is above them.

    Example:
        >>> T.RandomSolarize(128, p=1)(np.array([[100, 200]], "u1")).tolist()
        [[100, 55]]
    """

    threshold: float
    p: float = 0.5
    needs_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)
        if not is_number(self.threshold) or not 0 <= self.threshold <= 255:
            raise ValueError(f"threshold must be a number from 0 to 255, not {self.threshold!r}")

    def edit(self, fields: Fields, draws: Draws) -> None:
        params, chosen = params_for(fields, self.field, draws), draws.uniform(1)[0] < self.p
        if params.dtype != np.uint8 and (params.dtype.kind != "f" or self.threshold > 1):
            raise ValueError(
                f"RandomSolarize takes uint8, or floats with a threshold from 0 to 1, but the image is "
                f"{params.dtype} and the threshold {self.threshold}. Put it before Normalize"
            )

        def solarize(picture: Picture, row: int) -> None:
            picture.check_range(self)
            if chosen[row]:
                picture.solarize(self.threshold)

        retouch(params, solarize)


@dataclass(frozen=True)
class GaussianBlur(Transform, pure=True):
    """Blur an image by a random amount. It keeps its dtype, and is reflected at its edges.

    Args:
        kernel_size: The filter's side in pixels, or `(across, down)`. Each is odd.
        sigma: The range of the filter's standard deviation in pixels, or one number.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: A side is not odd and positive, or `sigma` is not positive.

    Example:
        >>> T.GaussianBlur((3, 1), sigma=1)(np.array([[0, 0, 100, 0, 0]], "u1")).tolist()
        [[0, 27, 45, 27, 0]]
    """

    kernel_size: int | Sequence[int]
    sigma: float | Sequence[float] = (0.1, 2.0)
    needs_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = _pair(self.kernel_size)
        whole = len(sides) == 2 and all(isinstance(side, Integral) for side in sides)
        if not whole or not all(side > 0 and side % 2 for side in sides):
            raise ValueError(
                f"kernel_size must be an odd, positive integer, or two, not {self.kernel_size!r}"
            )
        if not is_range(_pair(self.sigma), 0) or not _pair(self.sigma)[0]:
            raise ValueError(
                f"sigma must be above 0, or (low, high) with 0 < low <= high, not {self.sigma!r}"
            )

    def edit(self, fields: Fields, draws: Draws) -> None:
        sides, (low, high) = _pair(self.kernel_size), _pair(self.sigma)
        sigmas = (low + draws.uniform(1)[0] * (high - low)).tolist()
        retouch(params_for(fields, self.field, draws), lambda picture, row: picture.blur(sides, sigmas[row]))


def _pair(value: Any) -> tuple[Any, ...]:
    items = items_of(value) or (value,)
    return items * 2 if len(items) == 1 else items
