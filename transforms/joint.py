"""Fields that share a draw: images, masks and boxes, which a geometric transform moves together."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import fields as declared_fields
from enum import Enum
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.transforms.annotations import annotations_beside
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.kernels.pixels import FILTERS, NEAREST, ArrayPixels, module_of
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, is_number, items_of

KINDS = ("image", "mask", "masks", "xyxy")

Colour = float | Sequence[float]
Fill = Colour | Mapping[Any, Colour]
"""A number, a number for each channel, or a dict of those by field. A field that the dict lacks gets 0."""

Rows = Ints | slice
"""For each image or set of boxes that is being edited, the index of its sample."""


class PixelField(NamedTuple):
    """A field of images or masks."""

    name: Hashable
    is_mask: bool
    fill: Colour

    def fill_for(self, params: FusedParams) -> NDArray[Any]:
        """The fill, with a value for each channel, in the dtype that the images have by now."""
        given = np.array(self.fill, ndmin=1)
        with np.errstate(all="ignore"):
            values = given.astype(params.dtype)
        fits = np.isfinite(values).all() if params.dtype.kind == "f" else (values == given).all()
        if not fits or len(values) not in (1, params.channels):
            raise ValueError(
                f"fill={self.fill!r} does not fit the field {self.name!r}, which has {params.channels} "
                f"channel(s) of {params.dtype}. A dict gives each field its own fill"
            )
        return np.broadcast_to(values, params.channels)


class JointFields:
    """Applies each crop, resize and flip to all the fields that share a draw.

    Another kind of movement calls `move_pixels` and then `move_boxes`.
    """

    def __init__(self, fields: Fields, kinds: Mapping[Hashable, str], fill: Fill = 0) -> None:
        if fields.bare and len(kinds) > 1:
            raise ValueError(f"the sample is a bare array, so it has no fields {list(kinds)}")
        self._fields = fields
        self._params: list[tuple[PixelField, FusedParams]] = []
        self._stacks: list[tuple[PixelField, bool]] = []  # The flag says that the rows came as one array.
        self._boxes = [name for name, kind in kinds.items() if kind == "xyxy"]
        for name, kind in kinds.items():
            field = PixelField(name, kind != "image", _fill_of(fill, name))
            if kind == "masks":
                self._stacks.append((field, not isinstance(fields[name], list)))
            elif kind != "xyxy":
                self._params.append((field, fields.params(name)))
        for name in self._boxes:
            check_corners(name, fields[name])
        if any((params.sizes != self.sizes).any() for _, params in self._params[1:]):
            sizes = [tuple(params.sizes[0].tolist()) for _, params in self._params]
            raise ValueError(f"fields that share a draw must have one size, but {list(kinds)} have {sizes}")
        for (name, _, _), _ in self._stacks:
            for masks, size in zip(fields[name], self.sizes.tolist(), strict=True):
                if (shape := tuple(np.shape(masks))) != (0,) and list(shape[1:]) != size:
                    raise ValueError(
                        f"the masks in {name!r} must have shape (count, {size[0]}, {size[1]}), not {shape}"
                    )

    @property
    def sizes(self) -> Ints:
        return self._params[0][1].sizes

    def crop(self, starts: Ints, sizes: Ints, mode: str = "constant") -> None:
        """Keep a window. Its part outside the image gets the fill, or what `np.pad` gives in `mode`."""

        def crop(params: FusedParams, rows: Rows, field: PixelField) -> None:
            if mode == "constant" and not any(items_of(field.fill) or [field.fill]):
                params.crop(starts[rows], sizes[rows])  # The kernels pad with zeros.
                return
            fill = field.fill_for(params)
            inside = (np.stack([-starts[rows], params.sizes - starts[rows]])).clip(0, sizes[rows])
            params.crop(starts[rows], sizes[rows])
            if (inside[1] - inside[0] < sizes[rows]).any():
                params.in_place(partial(_paint_borders, np.hstack(list(inside)).tolist(), fill, mode))

        self.move_pixels(crop)
        if self._boxes:
            self._scale_boxes(np.ones_like(starts), -starts)

    def resize(self, sizes: Ints, radius: int, antialias: bool) -> None:
        scales = sizes / self.sizes
        self.move_pixels(
            lambda params, rows, field: params.resize(
                sizes[rows], NEAREST if field.is_mask else radius, antialias
            )
        )
        if self._boxes:
            self._scale_boxes(scales, np.zeros_like(sizes))

    def flip(self, chosen: NDArray[np.bool_]) -> None:
        self.move_pixels(lambda params, rows, _: params.flip(chosen[rows]))
        if self._boxes:
            mirrors = chosen[:, None] * np.array([0, 1])
            self._scale_boxes(1 - 2 * mirrors, self.sizes * mirrors)

    def move_pixels(self, edit: Callable[[FusedParams, Rows, PixelField], None]) -> None:
        """Call `edit(params, rows, field)` for every image and mask. `rows` indexes the samples' draws."""
        for field, params in self._params:
            edit(params, slice(None), field)
        # Each sample has its own count of masks in a `"masks"` field, so it is rendered alone.
        for field, stacked in self._stacks:
            sizes, moved = self.sizes, []
            for row, given in enumerate(self._fields[field.name]):
                masks = module_of(given).asarray(given)
                if len(masks):
                    params = FusedParams(ArrayPixels(masks[..., None]), flat=True)
                    edit(params, np.full(len(masks), row), field)
                    moved.append(params.render())
                else:  # An empty list has no dtype. Batching promotes bool to the dtype of the other rows.
                    dtype = bool if masks.ndim == 1 else masks.dtype
                    moved.append(module_of(masks).empty((0, *sizes[row].tolist()), dtype))
            self._fields[field.name] = np.stack(moved) if stacked and (sizes == sizes[0]).all() else moved

    def move_boxes(self, move: Callable[[Any, Rows], Any]) -> None:
        """Replace each box with the bounds of some points, clamped to the image's present size.

        `move(corners, rows)` gets the top left and bottom right of each box, with shape (samples, boxes, 2,
        2) and x before y. It returns the points, with shape (samples, boxes, points, 2).
        """
        sizes = self.sizes

        def moved(name: Hashable, given: Any, rows: slice) -> Any:
            xp = module_of(given)
            boxes = xp.asarray(given)
            check_boxes(name, boxes.dtype, boxes.shape[1:])
            points = xp.sort(move(boxes.reshape(len(boxes), -1, 2, 2), rows), axis=2)
            corners = xp.stack([points[:, :, 0], points[:, :, -1]], axis=2).clip(0, None)
            limits = xp.asarray(sizes[rows, None, None, ::-1])
            return xp.minimum(corners, limits).astype(np.float32).reshape(boxes.shape)

        for name in self._boxes:
            if isinstance(column := self._fields[name], list):
                self._fields[name] = [
                    moved(name, as_boxes(boxes)[None], slice(row, row + 1))[0]
                    for row, boxes in enumerate(column)
                ]
            else:
                self._fields[name] = moved(name, column, slice(None))
            self._fields.canvases[name] = sizes

    def _scale_boxes(self, scales: Any, shifts: Any) -> None:
        maps = np.stack([scales, shifts])[:, :, None, None, ::-1]

        def move(corners: Any, rows: Rows) -> Any:
            gain, bias = module_of(corners).asarray(maps[:, rows])
            return corners * gain + bias

        self.move_boxes(move)


def _paint_borders(insides: list[list[int]], fill: NDArray[Any], mode: Any, images: Any, rows: slice) -> None:
    """Pad each image around the part that has its own pixels: (top, left, bottom, right)."""
    for image, (top, left, bottom, right) in zip(images, insides[rows], strict=True):
        if mode == "constant":
            image[:top] = image[bottom:] = image[top:bottom, :left] = image[top:bottom, right:] = fill
        else:
            widths = (top, image.shape[0] - bottom), (left, image.shape[1] - right), (0, 0)
            image[...] = np.pad(image[top:bottom, left:right], widths, mode)


def filter_name(interpolation: Any) -> str:
    """The key in `FILTERS` for a name, torchvision's `InterpolationMode` or Pillow's `Resampling`."""
    name = interpolation.name.lower() if isinstance(interpolation, Enum) else interpolation
    if name in ("nearest-exact", "nearest_exact"):
        return "nearest"
    if name not in list(FILTERS):
        raise ValueError(f"interpolation must be one of {list(FILTERS)}, not {interpolation!r}")
    return cast(str, name)


def _fill_of(fill: Fill, name: Hashable) -> Colour:
    return fill.get(name, 0) if isinstance(fill, Mapping) else fill


def check_corners(name: Hashable, column: Any) -> None:
    """Refuse torchvision's boxes if they declare a format other than XYXY."""
    for boxes in column if isinstance(column, list) else [column]:
        if (layout := getattr(getattr(boxes, "format", None), "name", "XYXY")) != "XYXY":
            raise ValueError(f"the boxes in {name!r} are {layout}. Convert them to XYXY first")


def check_boxes(name: Hashable, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    """Refuse one sample's boxes unless they are numbers, four for each box."""
    if dtype.kind not in "uif" or (all(shape) and shape[-1:] != (4,)):
        raise ValueError(f"the boxes in {name!r} need 4 numbers each, not {dtype} of shape {shape}")


def as_boxes(boxes: Any) -> Any:
    """An empty list becomes shape (0, 4), so that a batch can pad it to the other rows' shape."""
    boxes = module_of(boxes).asarray(boxes)
    return boxes.reshape(0, 4) if boxes.shape == (0,) else boxes


@dataclass(frozen=True)
class Joint(Transform):
    """A transform whose `field` may be a dict from names to `KINDS`, or to None to leave a field alone."""

    def __post_init__(self) -> None:
        if not isinstance(self.field, Mapping):
            super().__post_init__()
        kinds = self.kinds.values()
        if any(kind not in KINDS for kind in kinds) or not any(kind in ("image", "mask") for kind in kinds):
            raise ValueError(f"field must name an image or a mask, with kinds from {KINDS}: {self.field!r}")

    @property
    def kinds(self) -> Mapping[Hashable, str]:
        """The fields that the transform changes."""
        given = self.field if isinstance(self.field, Mapping) else {self.field: "image"}
        return {name: kind for name, kind in given.items() if kind is not None}

    def _named(self, fields: Fields) -> list[Hashable]:
        """The fields for which the user has said what to do."""
        return list(self.field) if isinstance(self.field, Mapping) else list(self.kinds)

    def check_annotations(self, fields: Fields, image: Hashable = None) -> None:
        """Refuse a sample with boxes or masks that would no longer fit `image`, by default `field`'s."""
        image = self.reads_images[0] if image is None else image
        if left := annotations_beside(fields, image, [image, *self._named(fields)]):
            example = f"{dict(self.kinds)}".removesuffix("}") + f", {left[0]!r}: KIND}}"
            raise ValueError(
                f"{type(self).__name__} would leave {left} unchanged, but boxes and masks must follow their "
                f"image. Give each a kind in field, as in field={example}: 'xyxy' for "
                "boxes, 'mask', 'masks' for one for each object, or None to leave it alone. Take nested "
                "boxes and masks out into fields of their own first"
            )

    @property
    def reads_images(self) -> list[Hashable]:
        return [name for wanted in ("image", "mask") for name, kind in self.kinds.items() if kind == wanted]


@dataclass(frozen=True)
class Geometry(Joint):
    """A transform that moves the fields of `field` with one draw.

    A subclass that pads declares a dataclass field `fill`, which is checked here and given to `JointFields`.
    """

    fill = cast(Fill, 0)
    _unnamed_defaults: ClassVar[tuple[str, ...]] = ()
    """Options that count in a disk cache's name only away from their defaults, so that old names stay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_fill()
        for option in declared_fields(self):
            if option.name in self._unnamed_defaults:
                value = getattr(self, option.name)
                if (np.isscalar(value) and value == option.default) or value is option.default:
                    vars(self).pop(option.name, None)

    def _check_fill(self) -> None:
        padded = [name for name, kind in self.kinds.items() if kind != "xyxy"]
        if isinstance(self.fill, Mapping) and any(name not in padded for name in self.fill):
            raise ValueError(f"fill may name only the images and masks of field, {padded}: {self.fill!r}")
        for name in padded:
            fill = _fill_of(self.fill, name)
            if not all(map(is_number, items_of(fill) or [fill])):
                raise ValueError(
                    f"fill must be a number, one for each channel, or a dict of those, not {self.fill!r}"
                )
            if len(items_of(fill)) > 1 and self.kinds[name] != "image":
                raise ValueError(f"fill must be one number for the mask {name!r}. Give a dict by field")
        masks = [name for name in padded if self.kinds[name] != "image"]
        if masks and len(padded) > 1 and not isinstance(self.fill, Mapping) and not self._pads_with_zeros:
            raise ValueError(
                f"fill={self.fill!r} would also be written into {masks}, as a class. Give each field its "
                f"own, as in fill={ {self.reads_images[0]: self.fill} }. A field that the dict lacks gets 0"
            )

    @property
    def _pads_with_zeros(self) -> bool:
        fills = self.fill.values() if isinstance(self.fill, Mapping) else [self.fill]
        return not any(np.any(fill) for fill in fills)

    def edit(self, fields: Fields, draws: Draws) -> None:
        self.check_annotations(fields)
        self._move(JointFields(fields, self.kinds, 0 if self.fill is None else self.fill), draws)

    @abstractmethod
    def _move(self, images: JointFields, draws: Draws) -> None: ...
