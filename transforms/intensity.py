"""Transforms that scale and shift values. They give floats in the input's units, and clip nothing."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from headrace.transforms.fields import Fields
from headrace.transforms.kernels.pixels import Floats
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, is_number


@dataclass(frozen=True)
class _Scaling(Transform):
    def result_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """float32, or the transform's own `dtype`."""
        return np.dtype(getattr(self, "dtype", np.float32))


@dataclass(frozen=True)
class RandomBrightness(_Scaling, pure=True):
    """Add one random number to every value of an image, giving float32.

    Args:
        max_delta: The number is drawn from `[-max_delta, max_delta)`, in the image's own units.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: `max_delta` is negative.

    Example:
        >>> image = T.RandomBrightness(20)(np.full((1, 1), 100, "u1"))
        >>> 80 <= image.item() <= 120
        True
    """

    max_delta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_number(self.max_delta) or self.max_delta < 0:
            raise ValueError(f"max_delta must be a number, at least 0, not {self.max_delta!r}")

    def edit(self, fields: Fields, draws: Draws) -> None:
        fields.params(self.field).scale(1, (2 * draws.uniform(1).T - 1) * self.max_delta)


@dataclass(frozen=True)
class RandomContrast(_Scaling, pure=True):
    """Scale each channel about its own mean by one random factor, giving float32.

    Args:
        lower: The least factor.
        upper: The greatest factor.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: `lower` is negative, or above `upper`.

    Example:
        >>> T.RandomContrast(2, 2)(np.array([[10, 20]], "u1")).tolist()
        [[5.0, 25.0]]
    """

    lower: float
    upper: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (is_number(self.lower) and is_number(self.upper) and 0 <= self.lower <= self.upper):
            raise ValueError(f"expected 0 <= lower <= upper, not {self.lower!r} and {self.upper!r}")

    def edit(self, fields: Fields, draws: Draws) -> None:
        params = fields.params(self.field)
        factor = self.lower + draws.uniform(1).T * (self.upper - self.lower)
        params.scale(factor, params.moments()[0] * (1 - factor))


@dataclass(frozen=True)
class Standardize(_Scaling, pure=True):
    """Give each image mean 0 and standard deviation 1, in float32.

    The divisor is at least 1 / sqrt(number of values), so that a flat image is not divided by zero.

    Args:
        field: The name or position of the image in a sample.

    Example:
        >>> T.Standardize()(np.array([[10, 14]], "u1")).tolist()
        [[-1.0, 1.0]]
    """

    def edit(self, fields: Fields, draws: Draws) -> None:
        params = fields.params(self.field)
        means, variances = params.moments()
        mean = _across_channels(means)
        variance = _across_channels(variances) + _across_channels(np.square(means - mean))
        sizes = params.sizes
        gain = 1 / np.sqrt(np.maximum(variance, 1 / (sizes[:, :1] * sizes[:, 1:] * params.channels)))
        params.scale(gain, -mean * gain)


def _across_channels(values: Floats) -> Floats:
    """Each row's mean. NumPy sums eight or more adjacent values pairwise, so fix the layout for those."""
    channels = values.shape[1]
    mean: Floats = np.add.reduce(values if channels < 8 else values.copy("C"), 1, keepdims=True) / channels
    return mean


def _per_channel(name: str, value: ArrayLike) -> NDArray[Any]:
    numbers = np.asarray(value)
    if (
        numbers.dtype.kind not in "uif"
        or numbers.ndim > 1
        or not numbers.size
        or not np.isfinite(numbers).all()
    ):
        raise ValueError(f"{name} must be one number, or one for each channel, not {value!r}")
    return numbers


@dataclass(frozen=True)
class Normalize(_Scaling, pure=True):
    """Compute `(x * scale - mean) / std`.

    Args:
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        scale: Pass `1 / 255` if the image is uint8 and `mean` is for values from 0 to 1.
        dtype: float16, float32 or float64.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: A number is not finite, `std` is zero, or the counts of channels differ.

    Example:
        >>> T.Normalize(mean=128, std=64)(np.array([[0, 192]], "u1")).tolist()
        [[-2.0, 1.0]]
    """

    mean: ArrayLike
    std: ArrayLike
    scale: float = 1
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        mean, std = _per_channel("mean", self.mean), _per_channel("std", self.std)
        if not is_number(self.scale):
            raise ValueError(f"scale must be a number, not {self.scale!r}")
        if len({1, mean.size, std.size}) > 2:
            raise ValueError(f"mean and std need one number, or one a channel, not {mean} and {std}")
        if not std.all():
            raise ValueError(f"std must not be zero, but it is {self.std!r}")
        if not any(np.dtype(allowed) == self.dtype for allowed in ("float16", "float32", "float64")):
            raise ValueError(f"dtype must be float16, float32 or float64, not {self.dtype!r}")

    def edit(self, fields: Fields, draws: Draws) -> None:
        params, mean, std = (
            fields.params(self.field),
            np.asarray(self.mean, float),
            np.asarray(self.std, float),
        )
        if not {mean.size, std.size} <= {1, params.channels}:
            raise ValueError(
                f"Normalize was given {max(mean.size, std.size)} channels, but the image, "
                f"indexed height, width, channel, has {params.channels}"
            )
        if params.dtype == np.uint8 and self.scale == 1 and 0 < mean.max() < 1:
            warnings.warn(
                "Normalize's means are below 1, but the image runs from 0 to 255. Pass scale=1/255.",
                stacklevel=1,
            )
        params.scale((self.scale / std).reshape(1, -1), (-mean / std).reshape(1, -1), self.dtype)


@dataclass(frozen=True)
class SubtractMean(_Scaling, pure=True):
    """Compute `(x - mean) * scale` as Caffe does, with every value and every step in float32.

    Args:
        mean: One number, one for each channel, or an image indexed height, width, channel.
        scale: The factor to apply after subtracting.
        field: The name or position of the image in a sample.

    Raises:
        ValueError: A number is not finite, or `mean` does not fit the image's shape.

    Example:
        >>> T.SubtractMean(100, scale=0.5)(np.array([[90, 120]], "u1")).tolist()
        [[-5.0, 10.0]]
    """

    mean: ArrayLike
    scale: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        mean = np.asarray(self.mean)
        if mean.dtype.kind not in "uif" or mean.ndim > 3 or not mean.size or not np.isfinite(mean).all():
            given = repr(self.mean) if mean.size < 10 else f"{mean.dtype} of shape {mean.shape}"
            raise ValueError(
                f"mean must be finite: one number, one for each channel, or an image, not {given}"
            )
        if not is_number(self.scale):
            raise ValueError(f"scale must be a number, not {self.scale!r}")

    @functools.cached_property
    def _is_image(self) -> bool:
        return np.ndim(self.mean) > 1

    @functools.cached_property
    def _planes(self) -> NDArray[np.float32]:
        mean = np.asarray(self.mean, np.float32)
        image = np.atleast_3d(mean) if self._is_image else mean.reshape(1, 1, -1)
        return np.moveaxis(image, -1, 0).copy()

    def edit(self, fields: Fields, draws: Draws) -> None:
        params, (channels, *size) = fields.params(self.field), self._planes.shape
        if self._is_image:
            differs = (params.sizes != size).any(axis=1)
            if differs.any() or channels != params.channels:
                shape = (*params.sizes[differs.argmax()].tolist(), params.channels)
                raise ValueError(
                    f"the mean image has shape {(*size, channels)}, but the image has shape {shape}, as "
                    "height, width, channel. Subtract the mean where the image has its size"
                )
        elif channels not in (1, params.channels):
            raise ValueError(
                f"SubtractMean was given {channels} channels, but the image, "
                f"indexed height, width, channel, has {params.channels}"
            )
        params.subtract(self._planes, self.scale)
