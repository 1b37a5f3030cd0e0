"""Transforms that move pixels, and masks and boxes with them. They follow torchvision."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.kernels.pixels import FILTERS, MAX_PIXELS, NEAREST, ArrayPixels, module_of
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, check_probability, is_range, items_of

Size = int | Sequence[int]

_ATTEMPTS = 10
_KINDS = ("image", "mask", "masks", "xyxy")


class _JointFields:
    """Applies each crop, resize and flip to all the fields that share a draw."""

    def __init__(self, fields: Fields, kinds: Mapping[Hashable, str]) -> None:
        if fields.bare and len(kinds) > 1:
            raise ValueError(f"the sample is a bare array, so it has no fields {list(kinds)}")
        self._fields = fields
        self._params = [
            (fields.params(name), kind) for name, kind in kinds.items() if kind in ("image", "mask")
        ]
        self._stacks = {
            name: not isinstance(fields[name], list) for name, kind in kinds.items() if kind == "masks"
        }
        self._boxes = [name for name, kind in kinds.items() if kind == "xyxy"]
        for name in self._boxes:
            _check_corners(name, fields[name])
        if any((params.sizes != self.sizes).any() for params, _ in self._params[1:]):
            sizes = [tuple(params.sizes[0].tolist()) for params, _ in self._params]
            raise ValueError(f"fields that share a draw must have one size, but {list(kinds)} have {sizes}")
        for name in self._stacks:
            for masks, size in zip(fields[name], self.sizes.tolist(), strict=True):
                if (shape := tuple(np.shape(masks))) != (0,) and list(shape[1:]) != size:
                    raise ValueError(
                        f"the masks in {name!r} must have shape (count, {size[0]}, {size[1]}), not {shape}"
                    )

    @property
    def sizes(self) -> Ints:
        return self._params[0][0].sizes

    def crop(self, starts: Ints, sizes: Ints) -> None:
        for params, _ in self._params:
            params.crop(starts, sizes)
        self._move_stacks(lambda params, row: params.crop(starts[row], sizes[row]))
        if self._boxes:
            self._move_boxes(np.ones_like(starts), -starts)

    def resize(self, sizes: Ints, radius: int, antialias: bool) -> None:
        scales = sizes / self.sizes
        for params, kind in self._params:
            params.resize(sizes, NEAREST if kind == "mask" else radius, antialias)
        self._move_stacks(lambda params, row: params.resize(sizes[row], NEAREST, False))
        if self._boxes:
            self._move_boxes(scales, np.zeros_like(sizes))

    def flip(self, rows: NDArray[np.bool_]) -> None:
        for params, _ in self._params:
            params.flip(rows)
        self._move_stacks(lambda params, row: params.flip(rows[row]))
        if self._boxes:
            mirrors = rows[:, None] * np.array([0, 1])
            self._move_boxes(1 - 2 * mirrors, self.sizes * mirrors)

    def _move_stacks(self, edit: Callable[[FusedParams, Ints], None]) -> None:
        """Edit the `"masks"` fields. Each sample has its own count of masks, so it is rendered alone."""
        if not self._stacks:
            return
        sizes = self.sizes
        for name, stacked in self._stacks.items():
            moved = []
            for row, given in enumerate(self._fields[name]):
                masks = module_of(given).asarray(given)
                if len(masks):
                    params = FusedParams(ArrayPixels(masks[..., None]), flat=True)
                    edit(params, np.full(len(masks), row))
                    moved.append(params.render())
                else:  # An empty list has no dtype. Batching promotes bool to the dtype of the other rows.
                    dtype = bool if masks.ndim == 1 else masks.dtype
                    moved.append(module_of(masks).empty((0, *sizes[row].tolist()), dtype))
            self._fields[name] = np.stack(moved) if stacked and (sizes == sizes[0]).all() else moved

    def _move_boxes(self, scales: Any, shifts: Any) -> None:
        maps = np.stack([scales, shifts, self.sizes])[..., ::-1]
        for name in self._boxes:
            column = self._fields[name]
            if isinstance(column, list):
                rows = zip(column, maps.swapaxes(0, 1)[:, :, None], strict=True)
                self._fields[name] = [_moved(name, _as_boxes(boxes)[None], own)[0] for boxes, own in rows]
            else:
                self._fields[name] = _moved(name, column, maps)
            self._fields.canvases[name] = self.sizes


def _check_corners(name: Hashable, column: Any) -> None:
    """Refuse torchvision's boxes if they declare a format other than XYXY."""
    for boxes in column if isinstance(column, list) else [column]:
        if (layout := getattr(getattr(boxes, "format", None), "name", "XYXY")) != "XYXY":
            raise ValueError(f"the boxes in {name!r} are {layout}. Convert them to XYXY first")


def _as_boxes(boxes: Any) -> Any:
    """An empty list becomes shape (0, 4), so that a batch can pad it to the other rows' shape."""
    boxes = module_of(boxes).asarray(boxes)
    return boxes.reshape(0, 4) if boxes.shape == (0,) else boxes


def _moved(name: Hashable, boxes: Any, maps: Any) -> Any:
    """Map each corner by its row's gain and bias, put the corners back in order, and clamp them."""
    xp = module_of(boxes)
    boxes = xp.asarray(boxes)
    if boxes.dtype.kind not in "uif" or (boxes.size and boxes.shape[1:][-1:] != (4,)):
        raise ValueError(
            f"the boxes in {name!r} need 4 numbers each, not {boxes.dtype} of shape {boxes.shape[1:]}"
        )
    gain, bias, limit = xp.asarray(maps[:, :, None, None])
    corners = xp.sort(boxes.reshape(len(boxes), -1, 2, 2) * gain + bias, axis=2)
    return xp.minimum(corners.clip(0, None), limit).astype(np.float32).reshape(boxes.shape)


def _check_sides(name: str, value: Size, least: int = 1) -> None:
    pair = items_of(value) or (value, value)
    whole = all(isinstance(side, Integral) and not isinstance(side, bool) for side in pair)
    if len(pair) != 2 or not whole or not all(least <= side <= MAX_PIXELS for side in pair):
        raise ValueError(f"{name} must be an integer from {least} to {MAX_PIXELS:,}, or two, not {value!r}")


@dataclass(frozen=True)
class _Geometry(Transform):
    """A transform whose `field` may be a dict from names to `_KINDS`. Those fields share the draw."""

    def __post_init__(self) -> None:
        if not isinstance(self.field, Mapping):
            super().__post_init__()
        kinds = self._kinds.values()
        if any(kind not in _KINDS for kind in kinds) or not any(kind in ("image", "mask") for kind in kinds):
            raise ValueError(f"field must name an image or a mask, with kinds from {_KINDS}: {self.field!r}")

    @property
    def _kinds(self) -> Mapping[Hashable, str]:
        return self.field if isinstance(self.field, Mapping) else {self.field: "image"}

    @property
    def reads_images(self) -> list[Hashable]:
        return [name for wanted in ("image", "mask") for name, kind in self._kinds.items() if kind == wanted]

    def edit(self, fields: Fields, draws: Draws) -> None:
        self._move(_JointFields(fields, self._kinds), draws)

    @abstractmethod
    def _move(self, images: _JointFields, draws: Draws) -> None: ...


@dataclass(frozen=True)
class _Sized(_Geometry):
    size: Size
    sets_size = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_sides("size", self.size)

    def _sizes(self, images: _JointFields) -> Ints:
        return np.full_like(images.sizes, self.size)


@dataclass(frozen=True)
class _Resampling(_Sized):
    antialias: bool = declare(default=True, kw_only=True)
    interpolation: str = declare(default="bilinear", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.interpolation not in list(FILTERS):
            raise ValueError(f"interpolation must be one of {list(FILTERS)}, not {self.interpolation!r}")

    def _resize(self, images: _JointFields, sizes: Ints) -> None:
        images.resize(sizes, FILTERS[self.interpolation], bool(self.antialias))


@dataclass(frozen=True)
class Resize(_Resampling, pure=True):
    """Resize an image.

    Args:
        size: `(height, width)`, or the length of the shorter side.
        antialias: Whether to widen the filter when shrinking, as Pillow does.
        interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`. All the fields of a dict move together.

    Raises:
        ValueError: A side is not a positive integer, or the interpolation is unknown.

    Example:
        >>> T.Resize(30)(np.zeros((60, 80, 3), "u1")).shape
        (30, 40, 3)
    """

    def _move(self, images: _JointFields, draws: Draws) -> None:
        sizes = self._sizes(images)
        if isinstance(self.size, Integral):
            sizes = sizes * images.sizes // images.sizes.min(axis=1, keepdims=True)
        self._resize(images, sizes)


@dataclass(frozen=True)
class RandomResizedCrop(_Resampling, pure=True):
    """Crop a random box and resize it. If ten random boxes do not fit, crop the centre.

    Args:
        size: The result's `(height, width)`, or the side of a square.
        scale: The range of the box's share of the image's area.
        ratio: The range of the box's width over its height.
        antialias: Whether to widen the filter when shrinking, as Pillow does.
        interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`. All the fields of a dict move together.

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

    def _move(self, images: _JointFields, draws: Draws) -> None:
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
    """Keep the centre of an image. An image that is too small is padded with zeros.

    Args:
        size: `(height, width)`, or the side of a square.
        round_down: Start at `(side - size) // 2`, as Caffe and TensorFlow do. By default half a pixel rounds
            to even, as in torchvision.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`. All the fields of a dict move together.

    Raises:
        ValueError: A side is not a positive integer.

    Example:
        >>> T.CenterCrop((1, 2))(np.array([[1, 2, 3, 4]], "u1")).tolist()
        [[2, 3]]
    """

    round_down: bool = declare(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.round_down, bool | np.bool_):
            raise ValueError(f"round_down must be True or False, not {self.round_down!r}")
        if not self.round_down:
            # A disk cache's name hashes the attributes, and must not depend on this one at its default.
            del vars(self)["round_down"]

    def _move(self, images: _JointFields, draws: Draws) -> None:
        sizes = self._sizes(images)
        spare = images.sizes - sizes
        starts = spare // 2 if self.round_down else np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))
        images.crop(starts.astype(np.int64), sizes)


@dataclass(frozen=True)
class RandomCrop(_Sized, pure=True):
    """Pad an image with zeros, and crop it at a random place.

    Args:
        size: `(height, width)`, or the side of a square.
        padding: The pixels to add on every side, or `(across, down)`.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`. All the fields of a dict move together.

    Raises:
        ValueError: A side is not a positive integer, or a padded image is smaller than `size`.

    Example:
        >>> T.RandomCrop(32, padding=4)(np.zeros((32, 32, 3), "u1")).shape
        (32, 32, 3)
    """

    padding: Size = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_sides("padding", self.padding, least=0)

    def _move(self, images: _JointFields, draws: Draws) -> None:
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
class RandomFlip(_Geometry, pure=True):
    """Mirror an image left to right, at random.

    Args:
        p: The probability of mirroring.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`. All the fields of a dict move together.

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

    def _move(self, images: _JointFields, draws: Draws) -> None:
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
