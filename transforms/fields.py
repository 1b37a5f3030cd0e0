"""The fields of a chunk while a run of transforms works on them."""

import sys
from collections.abc import Callable, Collection, Hashable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, like, split_fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.kernels.pixels import ArrayPixels, Images, each, on_device

AllocateColumn = Callable[[tuple[Hashable, ...] | None, tuple[int, ...], np.dtype[Any]], Any]
"""Gives an array of a shape and dtype, for the column at a path of field names, or for no column."""


class Fields:
    """Columns, and a form for each that a transform has touched. A bare image answers to any name."""

    def __init__(
        self,
        columns: Columns,
        planar: Collection[Hashable] = (),
        mask: NDArray[Any] | None = None,
        doubted: Collection[Hashable] = (),
    ) -> None:
        self.mask = mask  # Zero for each row that is only padding.
        self._tree = split_fields(columns) if isinstance(columns, list) and columns else columns
        self.bare = not isinstance(self._tree, dict | tuple)
        self._columns: dict[Hashable, Any] = {None: self._tree}
        if not self.bare:
            self._columns = dict(enumerate(self._tree) if isinstance(self._tree, tuple) else self._tree)
        self._planar, self._doubted = planar, doubted
        self.canvases: dict[Hashable, Ints] = {}  # For each field of boxes, the sizes of their images.

    def __getitem__(self, field: Hashable) -> Any:
        """The field's column, or its form if it has one."""
        if not self.bare and field not in self._columns:
            raise ValueError(f"the sample has no field {field!r}; its fields are {list(self._columns)}")
        return self._columns[None if self.bare else field]

    def __setitem__(self, field: Hashable, column: Any) -> None:
        self._columns[None if self.bare else field] = column

    def params(self, field: Hashable) -> FusedParams:
        column = self[field]
        if not isinstance(column, FusedParams):
            column = self[field] = _params_of(column, field, field in self._planar, field in self._doubted)
        return column

    def finish(self, allocate: AllocateColumn | None = None) -> Columns:
        """Draw the forms. What came as tensors leaves as tensors, so a later pass knows its layout too."""
        for field, column in self._columns.items():
            if isinstance(column, FusedParams):
                path = () if self.bare else (field,)
                column = self._columns[field] = column.render(
                    allocate and (lambda shape, dtype, path=path: allocate(path, shape, dtype))
                )
            given = self._tree if self.bare else self._tree[field]
            if column is not given:
                self._columns[field] = as_tensors_like(given, column, self.canvases.get(field))
        return self.columns()

    def columns(self) -> Columns:
        if self.bare:
            return self._columns[None]
        return like(self._tree, self._columns.values()) if isinstance(self._tree, tuple) else self._columns


def _params_of(column: Any, field: Hashable, planar: bool, doubted: bool) -> FusedParams:
    images: Images = each(_as_array, column)
    if getattr(images, "ndim", 1) == 0 or len(images) == 0:
        raise ValueError(f"the field {field!r} holds no images")
    first = images[0]
    if isinstance(column, list) and isinstance(column[0], bytes | bytearray | memoryview):
        raise ValueError(f"the field {field!r} holds bytes, not pixels. Put DecodeImage() first")
    ranks = {image.ndim for image in images} if isinstance(images, list) else {first.ndim}
    if ranks not in ({2}, {3}) or first.dtype.kind not in "buif":
        raise ValueError(
            f"the field {field!r} must hold an image, indexed height, width and perhaps channel, "
            f"but it holds {first.dtype} of shape {first.shape}"
        )
    if first.ndim == 2:
        return FusedParams(ArrayPixels(each(lambda image: image[..., None], images)), flat=True)
    if not planar and (planar := holds_tensors(column, field)):
        each(lambda image: check_channels_first(image.shape[-3:], field), images)
    if doubted and not planar:
        each(lambda image: check_channels_last(image.shape[-3:], field), images)
    if planar:
        images = each(lambda image: image.swapaxes(-3, -2).swapaxes(-2, -1), images)
    return FusedParams(ArrayPixels(images), planar=planar)


def _as_array(image: Any) -> Any:
    return image if on_device(image) else np.asarray(image)


_MOST_COLOURS = 4


def is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def holds_tensors(column: Any, field: Hashable) -> bool:
    if not isinstance(column, list):
        return is_tensor(type(column))
    if len(found := set(map(is_tensor, set(map(type, column))))) > 1:
        raise ValueError(
            f"the field {field!r} holds both torch tensors, which are channels first, and arrays, "
            "which are channels last. Make them all one or the other"
        )
    return found == {True}


def _looks_last(shape: tuple[int, ...]) -> bool:
    return shape[2] <= _MOST_COLOURS < shape[0]


def _looks_first(shape: tuple[int, ...]) -> bool:
    return shape[0] in (1, 3) and shape[2] > _MOST_COLOURS


def shows_layout(shape: tuple[int, ...]) -> bool:
    """Whether an image of this shape cannot be mistaken, should it stop being a tensor."""
    return _looks_first(shape) or _looks_last(shape)


def check_channels_first(shape: tuple[int, ...], field: Hashable) -> None:
    if _looks_last(shape):
        raise ValueError(
            f"the field {field!r} holds a torch tensor, which must be indexed channel, height, width, but "
            f"its shape is {tuple(shape)}. Give tensor.permute(2, 0, 1), or tensor.numpy() for channels last"
        )


def check_channels_last(shape: tuple[int, ...], field: Hashable) -> None:
    """For an array that may have been collated from tensors."""
    if _looks_first(shape):
        raise ValueError(
            f"the field {field!r} holds arrays, which must be indexed height, width, channel, but their "
            f"shape is {shape}. If they were batched from torch tensors, put "
            f".map({_declaration(field)}) before batch(). Otherwise transpose them, or give tensors"
        )


def _declaration(field: Hashable) -> str:
    return "T.ChannelsFirst()" if field in (None, "image") else f"T.ChannelsFirst(field={field!r})"


def channels_unknown(field: Hashable, step: str) -> ValueError:
    return ValueError(
        f"{'the samples are' if field is None else f'the field {field!r} holds'} torch tensors, which {step} "
        "turns into arrays, so a later transform cannot tell where their channels are. "
        f"Put .map({_declaration(field)}) before {step}, or give arrays with the channels last."
    )


def as_tensors_like(given: Any, column: Any, canvases: Any = None) -> Any:
    """What a transform made of `given`, with a tensor for each tensor. torchvision's keep their class."""
    if isinstance(given, list):
        if not any(map(is_tensor, set(map(type, given)))):
            return column
        return list(map(as_tensors_like, given, column, repeat(None) if canvases is None else canvases))
    if not is_tensor(type(given)):
        return column
    kind, tensors = type(given), each(sys.modules["torch"].as_tensor, column)
    name = kind.__name__ if kind.__module__.startswith("torchvision.") else None
    if name == "BoundingBoxes" and canvases is not None and canvases.ndim == 1:
        boxes = tensors.as_subclass(kind)
        vars(boxes).update(vars(given), canvas_size=tuple(canvases.tolist()))
        return boxes
    return each(lambda tensor: tensor.as_subclass(kind), tensors) if name in ("Image", "Mask") else tensors
