"""Transforms that move pixels, and masks and boxes with them. They follow torchvision."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Integral
from typing import Any, cast

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.fields import Fields
from headrace.transforms.joint import Fill, Geometry, JointFields, filter_name
from headrace.transforms.kernels.pixels import FILTERS, MAX_PIXELS
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, check_probability, is_range, items_of

Size = int | Sequence[int]

_ATTEMPTS = 10
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")


def _are_integers(sides: Sequence[Any], least: int) -> bool:
    whole = all(isinstance(side, Integral) and not isinstance(side, bool) for side in sides)
    return whole and all(least <= side <= MAX_PIXELS for side in sides)


def _check_sides(name: str, value: Size, least: int = 1) -> None:
    pair = items_of(value) or (value, value)
    if len(pair) != 2 or not _are_integers(pair, least):
        raise ValueError(f"{name} must be an integer from {least} to {MAX_PIXELS:,}, or two, not {value!r}")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def _check_padding_mode(mode: str, kinds: Mapping[Hashable, str]) -> None:
    if mode not in _PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, not {mode!r}")
    if mode != "constant" and "xyxy" in kinds.values():
        raise ValueError(f"padding_mode={mode!r} would repeat objects without their boxes. Use 'constant'")


@dataclass(frozen=True)
class _Sized(Geometry):
    size: Size
    sets_size = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_size()

    def _check_size(self) -> None:
        _check_sides("size", self.size)

    def _sizes(self, images: JointFields) -> Ints:
        return np.full_like(images.sizes, self.size)


@dataclass(frozen=True)
class _Resampling(_Sized):
    antialias: bool = declare(default=True, kw_only=True)
    interpolation: str = declare(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["interpolation"] = filter_name(self.interpolation)

    def _resize(self, images: JointFields, sizes: Ints) -> None:
        images.resize(sizes, FILTERS[self.interpolation], bool(self.antialias))


@dataclass(frozen=True)
class Resize(_Resampling, pure=True):
    """Resize an image.

    Args:
        size: `(height, width)`, or the length of the shorter side. With None, the longer side becomes
            `max_size`.
        max_size: The most that the longer side may be. The shorter side is then less than `size`.
        antialias: Whether to widen the filter when shrinking, as Pillow does.
        interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`, or torchvision's `InterpolationMode`.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: A side is not a positive integer, the interpolation is unknown, or `max_size` is given
            with two sides or is not above `size`.

    Example:
        >>> T.Resize(30)(np.zeros((60, 80, 3), "u1")).shape
        (30, 40, 3)
        >>> T.Resize(30, max_size=32)(np.zeros((60, 80, 3), "u1")).shape
        (24, 32, 3)
    """

    size: Size | None  # type: ignore[assignment]
    max_size: int | None = declare(default=None, kw_only=True)
    _unnamed_defaults = ("max_size",)

    def _check_size(self) -> None:
        if self.size is not None or self.max_size is None:
            super()._check_size()
        if self.max_size is not None:
            if items_of(self.size) or items_of(self.max_size):
                raise ValueError("with max_size, size must be one integer or None, and max_size one integer")
            _check_sides("max_size", self.max_size, least=cast(int, self.size or 0) + 1)

    def _move(self, images: JointFields, draws: Draws) -> None:
        sizes = images.sizes if self.size is None else self._sizes(images)
        if isinstance(self.size, Integral):
            sizes = sizes * images.sizes // images.sizes.min(axis=1, keepdims=True)
        if self.max_size is not None:
            longer = sizes.max(axis=1, keepdims=True)
            fitted = np.maximum(sizes * self.max_size // longer, 1)
            sizes = fitted if self.size is None else np.where(longer > self.max_size, fitted, sizes)
        self._resize(images, sizes)


@dataclass(frozen=True)
class RandomResizedCrop(_Resampling, pure=True):
    """Crop a random box and resize it. If ten random boxes do not fit, crop the centre.

    Args:
        size: The result's `(height, width)`, or the side of a square.
        scale: The range of the box's share of the image's area.
        ratio: The range of the box's width over its height.
        antialias: Whether to widen the filter when shrinking, as Pillow does.
        interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`, or torchvision's `InterpolationMode`.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: A side or a range is not positive, or the interpolation is unknown.

    Example:
        >>> T.RandomResizedCrop(24)(np.zeros((60, 80, 3), "u1")).shape
        (24, 24, 3)
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in (("scale", self.scale), ("ratio", self.ratio)):
            if not is_range(bounds, 0) or not bounds[0]:
                raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {bounds!r}")

    def _move(self, images: JointFields, draws: Draws) -> None:
        whole, uniform = images.sizes, draws.uniform(2 * _ATTEMPTS + 2)
        (least, most), (narrow, wide) = self.scale, self.ratio
        areas = whole.prod(axis=1) * (least + uniform[:_ATTEMPTS] * (most - least))
        ratios = narrow * np.exp(uniform[_ATTEMPTS:-2] * math.log(wide / narrow))
        attempts = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)))
        fits = ((attempts > 0) & (attempts <= whole)).all(axis=-1)
        sizes = attempts[fits.argmax(axis=0), np.arange(len(whole))]
        starts = uniform[-2:].T * (whole - sizes + 1)
        # Where no attempt fits, take the largest central crop that has an allowed ratio.
        central = np.rint(whole[:, ::-1] * (1 / narrow, wide)).clip(1, whole)
        found = fits.any(axis=0)[:, None]
        starts, sizes = np.where(found, (starts, sizes), ((whole - central) // 2, central)).astype(np.int64)
        images.crop(starts, sizes)
        self._resize(images, self._sizes(images))


@dataclass(frozen=True)
class CenterCrop(_Sized, pure=True):
    """Keep the centre of an image. An image that is too small is padded.

    Args:
        size: `(height, width)`, or the side of a square.
        round_down: Start at `(side - size) // 2`, as Caffe and TensorFlow do. By default half a pixel rounds
            to even, as in torchvision.
        fill: The padding's value: a number, one for each channel, or a dict of those by field.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: A side is not a positive integer.

    Example:
        >>> T.CenterCrop((1, 2))(np.array([[1, 2, 3, 4]], "u1")).tolist()
        [[2, 3]]
    """

    round_down: bool = declare(default=False, kw_only=True)
    fill: Fill = declare(default=0, kw_only=True)
    _unnamed_defaults = ("round_down", "fill")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_flag("round_down", self.round_down)

    @property
    def needs_host(self) -> bool:  # type: ignore[override]
        """Whether it is refused after `to_device`, as it is unless it pads with zeros."""
        return not self._pads_with_zeros

    def _move(self, images: JointFields, draws: Draws) -> None:
        sizes = self._sizes(images)
        spare = images.sizes - sizes
        starts = spare // 2 if self.round_down else np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))
        images.crop(starts.astype(np.int64), sizes)


@dataclass(frozen=True)
class RandomCrop(_Sized, pure=True):
    """Pad an image, and crop it at a random place.

    Args:
        size: `(height, width)`, or the side of a square.
        padding: The pixels to add on every side, or `(across, down)`.
        pad_if_needed: Whether to pad an image that is still too small, by the shortfall on both sides.
        fill: The padding's value: a number, one for each channel, or a dict of those by field.
        padding_mode: `"constant"` pads with `fill`. `"edge"`, `"reflect"` and `"symmetric"` are `np.pad`'s.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: A side is not a positive integer, or a padded image is smaller than `size`.

    Example:
        >>> T.RandomCrop(32, padding=4)(np.zeros((32, 32, 3), "u1")).shape
        (32, 32, 3)
    """

    padding: Size = 0
    pad_if_needed: bool = declare(default=False, kw_only=True)
    fill: Fill = declare(default=0, kw_only=True)
    padding_mode: str = declare(default="constant", kw_only=True)
    _unnamed_defaults = ("pad_if_needed", "fill", "padding_mode")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_sides("padding", self.padding, least=0)
        _check_flag("pad_if_needed", self.pad_if_needed)
        _check_padding_mode(self.padding_mode, self.kinds)

    @property
    def needs_host(self) -> bool:  # type: ignore[override]
        """Whether it is refused after `to_device`, as it is unless it pads with zeros."""
        return self.padding_mode != "constant" or not self._pads_with_zeros

    def _move(self, images: JointFields, draws: Draws) -> None:
        sizes = self._sizes(images)
        padding = np.array(self.padding, np.int64, ndmin=1)[::-1]
        if self.pad_if_needed:
            padding = padding + np.maximum(sizes - images.sizes - 2 * padding, 0)
        places = images.sizes - sizes + (2 * padding + 1)
        if places.min() < 1:
            height, width = images.sizes[places.min(axis=1).argmin()]
            raise ValueError(
                f"cannot crop {self.size} from an image {height} high and {width} wide. Resize it, or pad it"
            )
        starts = (draws.uniform(2).T * places).astype(np.int64)
        if self.padding_mode == "constant":
            images.crop(starts - padding, sizes)
        else:  # The padding may repeat pixels that are outside the crop.
            images.crop(np.zeros_like(sizes) - padding, images.sizes + 2 * padding, self.padding_mode)
            images.crop(starts, sizes)


@dataclass(frozen=True)
class Pad(Geometry, pure=True):
    """Add a border to an image.

    Args:
        padding: The pixels to add on every side, `(across, down)`, or `(left, top, right, bottom)`. A
            negative number crops.
        fill: The padding's value: a number, one for each channel, or a dict of those by field.
        padding_mode: `"constant"` pads with `fill`. `"edge"`, `"reflect"` and `"symmetric"` are `np.pad`'s.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: `padding` is not 1, 2 or 4 integers, the mode is unknown, or `fill` does not fit a field.

    Example:
        >>> pad = T.Pad((1, 0), fill={"seg": 255}, field={"image": "image", "seg": "mask"})
        >>> pad({"image": np.ones((1, 1), "u1"), "seg": np.ones((1, 1), "u1")})
        {'image': array([[0, 1, 0]], dtype=uint8), 'seg': array([[255,   1, 255]], dtype=uint8)}
    """

    padding: Size
    fill: Fill = 0
    padding_mode: str = "constant"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._sides) != 4 or not _are_integers(self._sides, -MAX_PIXELS):
            raise ValueError(f"padding must be 1, 2 or 4 integers, not {self.padding!r}")
        _check_padding_mode(self.padding_mode, self.kinds)

    @property
    def _sides(self) -> tuple[int, ...]:
        """Left, top, right and bottom."""
        given = items_of(self.padding) or (self.padding,)
        return cast(tuple[int, ...], given * (4 // len(given)))

    @property
    def needs_host(self) -> bool:  # type: ignore[override]
        """Whether it is refused after `to_device`, as it is unless it pads with zeros."""
        return self.padding_mode != "constant" or not self._pads_with_zeros

    def _move(self, images: JointFields, draws: Draws) -> None:
        left, top, right, bottom = map(int, self._sides)
        sizes = images.sizes + np.array([top + bottom, left + right])
        images.crop(np.full_like(sizes, (-top, -left)), sizes, self.padding_mode)


@dataclass(frozen=True)
class RandomFlip(Geometry, pure=True):
    """Mirror an image left to right, at random.

    Args:
        p: The probability of mirroring.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: `p` is not between 0 and 1.

    Example:
        >>> T.RandomFlip(p=1)(np.array([[1, 2, 3]], "u1")).tolist()
        [[3, 2, 1]]
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)

    def _move(self, images: JointFields, draws: Draws) -> None:
        images.flip(draws.uniform(1)[0] < self.p)


@dataclass(frozen=True)
class ChannelsFirst(Transform, pure=True):
    """Store an image as channel, height, width. Later transforms in the pipeline keep that layout.

    Args:
        field: The name or position of the image in a sample.

    Example:
        >>> T.ChannelsFirst()(np.zeros((60, 80, 3), "u1")).shape
        (3, 60, 80)
    """

    channels_first = True

    def edit(self, fields: Fields, draws: Draws) -> None:
        """Do nothing: `fuse` sets the layout for any transform that declares `channels_first`."""
