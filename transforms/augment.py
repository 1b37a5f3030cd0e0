"""Augmentations that change the rendered images in place: colour, erasing and mixing, as in torchvision."""

import functools
import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.transforms.annotations import annotations_beside
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.kernels.in_place import HUE, NOISE_BITS, SATURATION, blend
from headrace.transforms.kernels.pixels import Floats, module_of
from headrace.transforms.random import Draws
from headrace.transforms.transform import (
    Transform,
    check_probability,
    is_number,
    is_range,
    items_of,
)

Spread = float | Sequence[float] | None

_ATTEMPTS = 10
# For each change of colour: the amount that changes nothing, the least amount and the greatest.
_FACTOR = (1, 0, math.inf)
_CHANGES = {"brightness": _FACTOR, "contrast": _FACTOR, "saturation": _FACTOR, "hue": (0, -0.5, 0.5)}


def params_for(fields: Fields, field: Hashable, draws: Draws) -> FusedParams:
    """The field's parameters. The in-place kernels check no bounds, so every image must have a draw."""
    params = fields.params(field)
    if len(params.sizes) != len(draws):
        raise ValueError(f"the batch has {len(draws)} rows, but {field!r} holds {len(params.sizes)} images")
    return params


def check_colours(transform: Transform, params: FusedParams) -> None:
    if params.channels not in (1, 3) or not (params.dtype == np.uint8 or params.dtype.kind == "f"):
        raise ValueError(
            f"{type(transform).__name__} takes 1 or 3 channels of uint8 or floats, but the image, indexed "
            f"height, width, channel, has {params.channels} of {params.dtype}"
        )


def check_in_range(transform: Transform, kernels: Any, images: Any) -> None:
    if images.dtype != np.uint8 and not kernels.in_range(images):
        raise ValueError(
            f"{type(transform).__name__} takes floats from 0 to 1, but these run from "
            f"{float(images.min()):.4g} to {float(images.max()):.4g}. "
            "Put it before Normalize, while the image is uint8"
        )


@dataclass(frozen=True)
class ColorJitter(Transform, pure=True):
    """Change the brightness, contrast, saturation and hue at random, in a random order.

    The image is RGB or grey, as uint8 or as floats from 0 to 1, and keeps its dtype.

    Args:
        brightness: The range of a factor: `(low, high)`, or a number `d` for `(1 - d, 1 + d)`.
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: The range of a shift in turns, from -0.5 to 0.5: `(low, high)`, or `d` for `(-d, d)`.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: A range is out of bounds, or the image has other channels or values.

    Example:
        >>> T.ColorJitter(brightness=(2, 2))(np.array([[[10, 20, 200]]], "u1")).tolist()
        [[[20, 40, 255]]]
    """

    brightness: Spread = 0
    contrast: Spread = 0
    saturation: Spread = 0
    hue: Spread = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _CHANGES:
            self._range(name)

    def _range(self, name: str) -> tuple[float, float]:
        given, (centre, least, most) = getattr(self, name), _CHANGES[name]
        pair: Any = 0 if given is None else given
        if is_number(pair):
            pair = (max(centre - pair, least), centre + pair)
        if not is_range(pair, least, most):
            raise ValueError(
                f"{name} must be a number from 0 to {most}, or (low, high) with "
                f"{least} <= low <= high <= {most}, not {given!r}"
            )
        return float(pair[0]), float(pair[1])

    def edit(self, fields: Fields, draws: Draws) -> None:
        params = params_for(fields, self.field, draws)
        check_colours(self, params)
        low, high = np.array([self._range(name) for name in _CHANGES]).T
        idle = (low == high) & (low == [centre for centre, _, _ in _CHANGES.values()])
        idle[SATURATION:] |= params.channels == 1
        changes, uniform = np.flatnonzero(~idle), draws.uniform(8).T
        orders = np.ascontiguousarray(changes[uniform[:, 4 + changes].argsort(axis=1, kind="stable")])
        amounts = low + uniform[:, :4] * (high - low)
        amounts[:, HUE] = amounts[:, HUE] % 1 * 6
        factors = amounts.astype(np.float32, order="C")

        kernels = params.in_place_kernels

        def jitter(images: Any, rows: slice) -> None:
            work = images if images.dtype == np.uint8 else images.astype(np.float32, copy=False)
            check_in_range(self, kernels, work)
            kernels.jitter(work, orders[rows], factors[rows])
            if work is not images:
                images[...] = work

        if len(changes):
            params.in_place(jitter)


@dataclass(frozen=True)
class RandomErasing(Transform, pure=True):
    """Fill a random box of an image. If ten random boxes do not fit, erase nothing.

    Args:
        p: The probability of erasing.
        scale: The range of the box's share of the image's area.
        ratio: The range of the box's height over its width.
        value: One number, one for each channel, or `"random"` for standard normal noise.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: An argument is out of range, or the image's dtype cannot hold `value`.

    Example:
        >>> erase = T.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1), value=1)
        >>> int(erase(np.zeros((8, 8), "u1")).sum())
        16
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)
        if not is_range(self.scale, 0, 1):
            raise ValueError(f"scale must be (low, high) with 0 <= low <= high <= 1, not {self.scale!r}")
        if not is_range(self.ratio, 0) or not self.ratio[0]:
            raise ValueError(f"ratio must be (low, high) with 0 < low <= high, not {self.ratio!r}")
        if not self._is_noise and not all(map(is_number, self._numbers)):
            raise ValueError(f'value must be a number, one for each channel, or "random", not {self.value!r}')

    @property
    def _is_noise(self) -> bool:
        return isinstance(self.value, str) and self.value == "random"

    @property
    def _numbers(self) -> tuple[Any, ...]:
        return items_of(self.value) or (self.value,)

    def edit(self, fields: Fields, draws: Draws) -> None:
        params, uniform = params_for(fields, self.field, draws), draws.uniform(2 * _ATTEMPTS + 4)
        values, boxes = self._values(params.channels, params.dtype), self._boxes(params.sizes, uniform[1:])
        keys = (uniform[0] * 2.0**53).astype(np.uint64)
        erase = params.in_place_kernels.erase
        params.in_place(lambda images, rows: erase(images, boxes[rows], values, keys[rows]))

    def _boxes(self, whole: Ints, uniform: Floats) -> Ints:
        """Each row's top, left, bottom and right. The box is empty if the row is not to be erased."""
        (least, most), (wide, tall) = self.scale, self.ratio
        areas = whole.prod(axis=1) * (least + uniform[:_ATTEMPTS] * (most - least))
        ratios = wide * np.exp(uniform[_ATTEMPTS:-3] * math.log(tall / wide))
        heights, widths = attempts = np.rint(np.sqrt([areas * ratios, areas / ratios]))
        fits = (heights < whole[:, 0]) & (widths < whole[:, 1]) & (uniform[-3] < self.p)
        sizes = np.where(fits.any(axis=0), attempts[:, fits.argmax(axis=0), np.arange(len(whole))], 0)
        starts = np.floor(uniform[-2:] * (whole.T - sizes + 1))
        return np.concatenate([starts, starts + sizes]).T.astype(np.int64, order="C")

    def _values(self, channels: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """For each channel, its one fill value, or the table that its noise is picked from."""
        if self._is_noise:
            if dtype.kind != "f":
                raise ValueError(
                    f'value="random" is standard normal noise, which {dtype} cannot hold. '
                    "Put RandomErasing after Normalize"
                )
            return np.tile(_normal_quantiles().astype(dtype), (channels, 1))
        numbers = self._numbers
        if len(numbers) not in (1, channels):
            raise ValueError(
                f"RandomErasing was given {len(numbers)} channels, but the image, "
                f"indexed height, width, channel, has {channels}"
            )
        if (
            dtype.kind in "ui"
            and not np.iinfo(dtype).min <= min(numbers) <= max(numbers) <= np.iinfo(dtype).max
        ):
            raise ValueError(f"the image is {dtype}, which cannot hold the value {self.value!r}")
        return np.full((channels, 1), np.array(numbers)[:, None].astype(dtype), dtype)


@functools.cache
def _normal_quantiles() -> Floats:
    """A table to pick noise from, which is quick and gives the same bits on every device."""
    from statistics import NormalDist  # Slow to import.

    count, quantile = 2**NOISE_BITS, NormalDist().inv_cdf
    return np.array([quantile((index + 0.5) / count) for index in range(count)])


@dataclass(frozen=True)
class Mixing(Transform):
    """A transform that mixes each row of a batch, and its label, with the row before."""

    alpha: float = 1.0
    _: KW_ONLY
    num_classes: int
    label: Hashable = "label"
    p: float = 1.0
    smoothing: float = 0.0
    mixes_rows = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)
        if not is_number(self.alpha) or self.alpha <= 0:
            raise ValueError(f"alpha must be a number above 0, not {self.alpha!r}")
        if not isinstance(self.num_classes, Integral) or self.num_classes < 1:
            raise ValueError(f"num_classes must be an integer, at least 1, not {self.num_classes!r}")
        if not is_number(self.smoothing) or not 0 <= self.smoothing <= 1:
            raise ValueError(f"smoothing must be between 0 and 1, not {self.smoothing!r}")
        if not self.smoothing:
            # A disk cache's name hashes the attributes, and must not depend on this one at its default.
            del vars(self)["smoothing"]
        if not isinstance(self.label, Hashable) or self.label == self.field:
            raise ValueError(
                f"label must be one name or position, other than the image's, not {self.label!r}"
            )

    def edit(self, fields: Fields, draws: Draws) -> None:
        name = type(self).__name__
        if fields.bare:
            raise ValueError(f"{name} needs images and labels, but the batch is a bare array")
        self.check_annotations(fields)
        params, labels = params_for(fields, self.field, draws), self.soft_labels(fields, len(draws))
        if not params.have_one_shape:
            raise ValueError(f"{name} needs images of one size. Resize or crop them, or cut clips, first")
        rows = np.arange(len(draws)) if fields.mask is None else np.flatnonzero(fields.mask)
        uniform = draws.uniform(5)[:, rows]
        chosen = (uniform[0] < self.p) & (len(rows) > 1)
        shares = np.where(chosen, _symmetric_beta(self.alpha, *uniform[1:3]), 1)
        weights = self._mix(params, rows, shares, uniform[3:])
        xp = module_of(labels)
        own, other = xp.asarray(rows), xp.asarray(np.roll(rows, 1))
        labels[own] = blend(labels[own], labels[other], xp.asarray(weights[:, None]))
        fields[self.label] = labels

    def check_annotations(self, fields: Fields) -> None:
        """Refuse a batch with boxes or masks, which would not fit the mixed images."""
        if left := annotations_beside(fields, self.field, [self.field, self.label]):
            raise ValueError(
                f"{type(self).__name__} cannot mix the boxes or masks in {left}. Drop them first, with select"
            )

    def soft_labels(self, fields: Fields, rows: int) -> Any:
        """The labels as a new float32 array, rows by classes, smoothed."""
        labels, share = self._soft(fields[self.label], rows), float(self.smoothing)
        return labels * (1 - share) + share / int(self.num_classes) if share else labels

    def _soft(self, column: Any, rows: int) -> Any:
        xp = module_of(column)
        labels = xp.asarray(column)
        if labels.dtype.kind not in "buif" or labels.shape not in ((rows,), (rows, self.num_classes)):
            raise ValueError(
                f"the labels in {self.label!r} must be numbers of shape ({rows},) or "
                f"({rows}, {self.num_classes}), not {labels.dtype} of shape {labels.shape}"
            )
        if labels.ndim == 2:
            return labels.astype(np.float32)
        hot = labels[:, None] == xp.arange(self.num_classes)
        if not (known := hot.any(axis=1)).all():
            raise ValueError(
                f"num_classes is {self.num_classes}, so a label is a whole number from 0 to "
                f"{self.num_classes - 1}, but {self.label!r} holds {labels[~known][0]}"
            )
        return hot.astype(np.float32)

    @abstractmethod
    def _mix(self, params: FusedParams, rows: Ints, shares: Floats, uniform: Floats) -> NDArray[np.float32]:
        """Mix `rows` so that each keeps about its share of its own image. Return the exact shares."""


@dataclass(frozen=True)
class MixUp(Mixing, pure=True):
    """Blend each row of a batch with the row before it. Integer images become float32.

    Args:
        alpha: Each row's weight is drawn from Beta(`alpha`, `alpha`).
        num_classes: The number of classes. Labels become float32, rows by classes.
        label: The name or position of the labels, which are class numbers or already soft.
        p: The probability that a row is mixed.
        smoothing: The share of every label, mixed or not, that is spread evenly over all the classes.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: An argument is out of range, the input is not a batch, or its images differ in size.

    Example:
        >>> batch = {"image": np.zeros((2, 8, 8, 3), "u1"), "label": np.array([0, 2])}
        >>> T.MixUp(0.2, num_classes=3)(batch)["label"].shape
        (2, 3)
    """

    def result_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """float32, unless the images are floats already."""
        return dtype if dtype.kind == "f" else np.dtype(np.float32)

    def _mix(self, params: FusedParams, rows: Ints, shares: Floats, uniform: Floats) -> NDArray[np.float32]:
        weights, kernels = shares.astype(np.float32), params.in_place_kernels

        def mix(images: Any, _: slice) -> None:
            work = images.astype(np.float32, copy=False)
            kernels.mix(work, rows, weights)
            if work is not images:
                images[...] = work

        if params.dtype.kind != "f":
            params.scale(1, 0)
        if len(rows):
            params.in_place(mix)
        return weights


@dataclass(frozen=True)
class CutMix(Mixing, pure=True):
    """Paste into each row of a batch a box from the row before it, and weight the labels by area.

    Args:
        alpha: The share that each row keeps is drawn from Beta(`alpha`, `alpha`).
        num_classes: The number of classes. Labels become float32, rows by classes.
        label: The name or position of the labels, which are class numbers or already soft.
        p: The probability that a row is mixed.
        smoothing: The share of every label, mixed or not, that is spread evenly over all the classes.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: An argument is out of range, the input is not a batch, or its images differ in size.

    Example:
        >>> batch = {"image": np.zeros((2, 8, 8, 3), "u1"), "label": np.array([0, 2])}
        >>> T.CutMix(num_classes=3)(batch)["label"].shape
        (2, 3)
    """

    def _mix(self, params: FusedParams, rows: Ints, shares: Floats, uniform: Floats) -> NDArray[np.float32]:
        size = params.sizes[0]
        centres, halves = np.floor(uniform.T * size), np.floor(np.sqrt(1 - shares)[:, None] / 2 * size)
        starts, ends = np.maximum(centres - halves, 0), np.minimum(centres + halves, size)
        boxes = np.hstack([starts, ends]).astype(np.int64, order="C")
        if len(rows):
            paste = params.in_place_kernels.paste
            params.in_place(lambda images, _: paste(images, rows, boxes))
        weights: Floats = 1 - (ends - starts).prod(axis=1) / size.prod()
        return weights.astype(np.float32)


def _symmetric_beta(alpha: float, first: Floats, second: Floats) -> Floats:
    """Beta(alpha, alpha) from two uniform numbers, with no rejection sampling.

    Bailey's method gives Student's t with n = 2 alpha degrees. The result is (1 + t / sqrt(n + t^2)) / 2.
    """
    power, cosine = first ** (1 / alpha), np.cos(2 * np.pi * second)
    shares: Floats = (1 + cosine * np.sqrt((1 - power) / (power + (1 - power) * cosine**2))) / 2
    return shares.clip(0, 1)
