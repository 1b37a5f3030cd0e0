"""`RandAugment` and `TrivialAugment`, which pick for each sample among torchvision's fourteen operations."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.affine import Warping, inverses_of, matrices_of, move_boxes, warped
from headrace.transforms.augment import check_colours
from headrace.transforms.fused import FusedParams
from headrace.transforms.joint import Fill, JointFields, PixelField, Rows
from headrace.transforms.kernels.pixels import Floats
from headrace.transforms.random import Draws
from headrace.transforms.retouch import Picture, retouch

_OPERATIONS = 14
_IDENTITY, _SHEAR_X, _SHEAR_Y, _TRANSLATE_X, _TRANSLATE_Y, _ROTATE = range(6)
_BRIGHTNESS, _COLOUR, _CONTRAST, _SHARPNESS, _POSTERIZE, _SOLARIZE, _AUTOCONTRAST, _EQUALIZE = range(6, 14)
_BY_FACTOR = {
    _BRIGHTNESS: Picture.brighten,
    _COLOUR: Picture.saturate,
    _CONTRAST: Picture.contrast,
    _SHARPNESS: Picture.sharpen,
}


class _Limits(NamedTuple):
    """What the operations do at the greatest magnitude."""

    shear: float
    across: Any  # A shift in pixels, for all images or for each.
    down: Any
    degrees: float
    factor: float  # Its distance from 1.
    dropped_bits: int


class _Round(NamedTuple):
    """One operation for each row, and its magnitude in that operation's own units."""

    operations: Ints
    magnitudes: Floats


@dataclass(frozen=True)
class _Policy(Warping):
    num_magnitude_bins = 31

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_integer("num_magnitude_bins", self.num_magnitude_bins, 2)

    def _check_fill(self) -> None:
        if self.fill is not None:
            super()._check_fill()

    @abstractmethod
    def _limits(self, sizes: Ints) -> _Limits: ...

    @abstractmethod
    def _rounds(self, draws: Draws, limits: _Limits) -> list[_Round]: ...

    def _round(self, uniform: Floats, bins: Any, limits: _Limits) -> _Round:
        operations, count = (uniform[0] * _OPERATIONS).astype(np.int64), self.num_magnitude_bins
        signed = [
            0,
            limits.shear,
            limits.shear,
            limits.across,
            limits.down,
            limits.degrees,
            *[limits.factor] * 4,
        ]
        ends = np.choose(operations, [*signed, 0, 0, 0, 0])
        magnitudes = _spaced(operations == _SOLARIZE, ends, count, bins)
        magnitudes[(operations < len(signed)) & (uniform[1] < 0.5)] *= -1
        bits = np.rint(8 - bins * limits.dropped_bits / (count - 1))
        return _Round(operations, np.where(operations == _POSTERIZE, bits, magnitudes))

    def _move(self, images: JointFields, draws: Draws) -> None:
        sizes = images.sizes
        rounds = self._rounds(draws, self._limits(sizes))
        matrices = [_matrices(each, sizes) for each in rounds]
        inverses = list(map(inverses_of, matrices))

        def edit(params: FusedParams, rows: Rows, field: PixelField) -> None:
            if not field.is_mask:
                check_colours(self, params)
            fill = None if self.fill is None else field.fill_for(params)
            retouch(params, partial(change, np.arange(len(sizes))[rows], fill, field))

        def change(samples: Ints, fill: Any, field: PixelField, picture: Picture, row: int) -> None:
            sample = samples[row]
            if not field.is_mask:
                picture.check_range(self)
            for each, inverse in zip(rounds, inverses, strict=True):
                if _SHEAR_X <= each.operations[sample] <= _ROTATE:
                    pixels = picture.pixels()
                    pixels[...] = warped(pixels, inverse[sample], pixels.shape[:2], fill, self._radius(field))
                elif not field.is_mask:
                    _change_tone(picture, each.operations.item(sample), each.magnitudes.item(sample))

        images.move_pixels(edit)
        for each in matrices or [matrices_of(sizes / 2, 0)]:
            move_boxes(images, each)


def _spaced(starts: Any, ends: Any, count: int, places: Any) -> Floats:
    """Items of `torch.linspace`, to the last bit, which can decide a whole shift or a threshold."""
    starts, ends = np.array([starts, ends], np.float32)
    steps = ((ends - starts) / np.float32(count - 1)).astype(float)
    items = np.where(places < count // 2, starts + steps * places, ends - steps * (count - 1 - places))
    return np.asarray(items.astype(np.float32), float)


def _matrices(round_: _Round, sizes: Ints) -> Floats:
    """Each row's movement, which is none for an operation on tones. Shears are about the top left corner."""
    operations, magnitudes = round_.operations[:, None], round_.magnitudes[:, None]
    shears = np.degrees(np.arctan(magnitudes)) * (operations == (_SHEAR_X, _SHEAR_Y))
    shifts = np.trunc(magnitudes) * (operations == (_TRANSLATE_X, _TRANSLATE_Y))
    turns = operations == _ROTATE
    return matrices_of(sizes[:, ::-1] / 2 * turns, (-magnitudes * turns)[:, 0], shifts, 1, shears)


def _change_tone(picture: Picture, operation: int, magnitude: float) -> None:
    if operation in _BY_FACTOR:
        _BY_FACTOR[operation](picture, 1 + magnitude)
    elif operation == _POSTERIZE:
        picture.posterize(int(magnitude))
    elif operation == _SOLARIZE:
        picture.solarize(magnitude * picture.white)
    elif operation == _AUTOCONTRAST:
        picture.autocontrast()
    elif operation == _EQUALIZE:
        picture.equalize()


def _check_integer(name: str, value: Any, least: int, most: float = np.inf) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        bounds = f"from {least} to {most}" if most < np.inf else f"of at least {least}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")


@dataclass(frozen=True)
class RandAugment(_Policy, pure=True):
    """Apply some operations that are picked at random, all at one magnitude.

    The image is RGB or grey, as uint8 or as floats from 0 to 1, and keeps its size and its dtype.

    Args:
        num_ops: How many operations each sample gets. One may be picked twice.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: The number of strengths.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or torchvision's `InterpolationMode`.
        fill: The value outside a moved image: a number, one for each channel, or a dict of those by field.
            The default is black.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone. Only images change in tone.

    Raises:
        ValueError: An argument is out of range, or the image has other channels or values.

    Example:
        >>> T.RandAugment(2, 9)(np.zeros((60, 80, 3), "u1")).shape
        (60, 80, 3)
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Fill | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_integer("num_ops", self.num_ops, 0)
        _check_integer("magnitude", self.magnitude, 0, self.num_magnitude_bins - 1)

    def _limits(self, sizes: Ints) -> _Limits:
        return _Limits(0.3, 150 / 331 * sizes[:, 1], 150 / 331 * sizes[:, 0], 30, 0.9, 4)

    def _rounds(self, draws: Draws, limits: _Limits) -> list[_Round]:
        uniform = draws.uniform(2 * self.num_ops).reshape(self.num_ops, 2, len(draws))
        return [self._round(each, self.magnitude, limits) for each in uniform]


@dataclass(frozen=True)
class TrivialAugment(_Policy, pure=True):
    """Apply one operation that is picked at random, at a random magnitude, as `TrivialAugmentWide` does.

    The image is RGB or grey, as uint8 or as floats from 0 to 1, and keeps its size and its dtype.

    Args:
        num_magnitude_bins: The number of strengths to pick from.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or torchvision's `InterpolationMode`.
        fill: The value outside a moved image: a number, one for each channel, or a dict of those by field.
            The default is black.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone. Only images change in tone.

    Raises:
        ValueError: An argument is out of range, or the image has other channels or values.

    Example:
        >>> T.TrivialAugment()(np.zeros((60, 80, 3), "u1")).shape
        (60, 80, 3)
    """

    num_magnitude_bins: int = 31
    interpolation: str = "nearest"
    fill: Fill | None = None  # type: ignore[assignment]

    def _limits(self, sizes: Ints) -> _Limits:
        return _Limits(0.99, 32, 32, 135, 0.99, 6)

    def _rounds(self, draws: Draws, limits: _Limits) -> list[_Round]:
        uniform = draws.uniform(3)
        return [self._round(uniform, np.floor(uniform[2] * self.num_magnitude_bins), limits)]
