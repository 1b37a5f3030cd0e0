"""Transforms that move pixels. They follow torchvision."""

import math
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Integral

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.fields import Fields
from headrace.transforms.joint import KINDS, Joint
from headrace.transforms.pixels import MAX_PIXELS
from headrace.transforms.random import Draws
from headrace.transforms.table import FILTERS
from headrace.transforms.transform import Transform, check_probability, is_range, items_of

Size = int | Sequence[int]

_ATTEMPTS = 10


def _check_sides(name: str, value: Size, least: int = 1) -> None:
    pair = items_of(value) or (value, value)
    whole = all(isinstance(side, Integral) and not isinstance(side, bool) for side in pair)
    if len(pair) != 2 or not whole or not all(least <= side <= MAX_PIXELS for side in pair):
        raise ValueError(f"{name} must be an integer from {least} to {MAX_PIXELS:,}, or two, not {value!r}")


@dataclass(frozen=True)
class _Geometry(Transform):
    """`field` may be a dict from names to `"image"`, `"mask"`, `"masks"` or `"xyxy"`; they share the draw."""

    def __post_init__(self) -> None:
        if not isinstance(self.field, Mapping):
            super().__post_init__()
        kinds = self._kinds.values()
        if any(kind not in KINDS for kind in kinds) or not any(kind in ("image", "mask") for kind in kinds):
            raise ValueError(f"field must name an image or a mask, with kinds from {KINDS}: {self.field!r}")

    @property
    def _kinds(self) -> Mapping[Hashable, str]:
        return self.field if isinstance(self.field, Mapping) else {self.field: "image"}

    @property
    def _image_field(self) -> Hashable:
        return min(self._kinds, key=lambda name: KINDS.index(self._kinds[name]))

    def edit(self, fields: Fields, draws: Draws) -> None:
        self._move(Joint(fields, self._kinds), draws)

    @abstractmethod
    def _move(self, images: Joint, draws: Draws) -> None: ...


@dataclass(frozen=True)
class _Sized(_Geometry):
    size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_sides("size", self.size)

    def _sizes(self, images: Joint) -> Ints:
        return np.full_like(images.sizes, self.size)


@dataclass(frozen=True)
class _Resampling(_Sized):
    antialias: bool = declare(default=True, kw_only=True)
    interpolation: str = declare(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interpolation not in list(FILTERS):
            raise ValueError(f"interpolation must be one of {list(FILTERS)}, not {self.interpolation!r}")

    def _resize(self, images: Joint, sizes: Ints) -> None:
        images.resize(sizes, FILTERS[self.interpolation], bool(self.antialias))


@dataclass(frozen=True)
class Resize(_Resampling):
    """Resize to `(height, width)`, or so that the shorter side is `size`."""

    def _move(self, images: Joint, draws: Draws) -> None:
        sizes = self._sizes(images)
        if isinstance(self.size, Integral):
            sizes = sizes * images.sizes // images.sizes.min(axis=1, keepdims=True)
        self._resize(images, sizes)


@dataclass(frozen=True)
class RandomResizedCrop(_Resampling):
    """Crop a random share of the area (`scale`) at a random width to height (`ratio`), and resize it."""

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in (("scale", self.scale), ("ratio", self.ratio)):
            if not is_range(bounds, 0) or not bounds[0]:
                raise ValueError(f"{name} must be (low, high) with 0 < low <= high, not {bounds!r}")

    def _move(self, images: Joint, draws: Draws) -> None:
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
class CenterCrop(_Sized):
    """Keep the centre. An image that is too small is padded with zeros.

    A half-pixel offset goes to the even one, as in torchvision; with `round_down`, to `(side - size) // 2`.
    """

    round_down: bool = declare(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.round_down, bool | np.bool_):
            raise ValueError(f"round_down must be True or False, not {self.round_down!r}")
        if not self.round_down:
            # Caches on disk are named after these attributes, and some were named without this one.
            del vars(self)["round_down"]

    def _move(self, images: Joint, draws: Draws) -> None:
        sizes = self._sizes(images)
        spare = images.sizes - sizes
        starts = spare // 2 if self.round_down else np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))
        images.crop(starts.astype(np.int64), sizes)


@dataclass(frozen=True)
class RandomCrop(_Sized):
    """Crop at a random place, after padding with zeros: on every side, or by `(across, down)`."""

    padding: Size = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_sides("padding", self.padding, least=0)

    def _move(self, images: Joint, draws: Draws) -> None:
        sizes = self._sizes(images)
        padding = np.array(self.padding, np.int64, ndmin=1)[::-1]
        places = images.sizes - sizes + (2 * padding + 1)
        if places.min() < 1:
            height, width = images.sizes[places.min(axis=1).argmin()]
            raise ValueError(
                f"cannot crop {self.size} from an image {height} high and {width} wide. Resize it, or pad it"
            )
        images.crop((draws.uniform(2).T * places).astype(np.int64) - padding, sizes)


@dataclass(frozen=True)
class RandomFlip(_Geometry):
    """Mirror left to right with probability `p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)

    def _move(self, images: Joint, draws: Draws) -> None:
        images.flip(draws.uniform(1)[0] < self.p)


@dataclass(frozen=True)
class ChannelsFirst(Transform):
    """Store the image as channel, height, width. Later built-in transforms in the pipeline follow it."""

    def edit(self, fields: Fields, draws: Draws) -> None:
        fields.form(self.field).planar = True
