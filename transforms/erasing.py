"""Erasing a random box, as in torchvision."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.transforms.fields import Fields
from headrace.transforms.formulas import NOISE_BITS
from headrace.transforms.random import Draws
from headrace.transforms.table import Floats
from headrace.transforms.transform import (
    Transform,
    check_probability,
    form_for,
    is_number,
    is_range,
    items_of,
)

_ATTEMPTS = 10


@dataclass(frozen=True)
class RandomErasing(Transform):
    """With probability `p`, fill a box: a random share of the area (`scale`) and height to width (`ratio`).

    `value` is one number, one for each channel, or `"random"` for standard normal noise.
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
        form, uniform = form_for(fields, self.field, draws), draws.uniform(2 * _ATTEMPTS + 4)
        values, boxes = self._values(form.channels, form.dtype), self._boxes(form.sizes, uniform[1:])
        keys = (uniform[0] * 2.0**53).astype(np.uint64)
        form.touch(lambda touches, images, rows: touches.erase(images, boxes[rows], values, keys[rows]))

    def _boxes(self, whole: Ints, uniform: Floats) -> Ints:
        """Empty for a row that is passed over, or where no attempt fits."""
        (least, most), (flat, tall) = self.scale, self.ratio
        areas = whole.prod(axis=1) * (least + uniform[:_ATTEMPTS] * (most - least))
        ratios = flat * np.exp(uniform[_ATTEMPTS:-3] * math.log(tall / flat))
        heights, widths = attempts = np.rint(np.sqrt([areas * ratios, areas / ratios]))
        fits = (heights < whole[:, 0]) & (widths < whole[:, 1]) & (uniform[-3] < self.p)
        sizes = np.where(fits.any(axis=0), attempts[:, fits.argmax(axis=0), np.arange(len(whole))], 0)
        starts = np.floor(uniform[-2:] * (whole.T - sizes + 1))
        return np.concatenate([starts, starts + sizes]).T.astype(np.int64, order="C")

    def _values(self, channels: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """For each channel, what it may be filled with."""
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
    """Picking from a table is quick, and gives the same bits on every device."""
    from statistics import NormalDist  # Slow to import.

    count, quantile = 2**NOISE_BITS, NormalDist().inv_cdf
    return np.array([quantile((index + 0.5) / count) for index in range(count)])
