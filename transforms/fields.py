"""The fields of a chunk while a run of transforms works on them."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, like, split_fields
from headrace.transforms.form import Form
from headrace.transforms.pixels import ArrayPixels, Images, each, on_device
from headrace.transforms.tensors import (
    as_tensors_like,
    check_channels_first,
    check_channels_last,
    holds_tensors,
)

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

    def form(self, field: Hashable) -> Form:
        column = self[field]
        if not isinstance(column, Form):
            column = self[field] = _form_of(column, field, field in self._planar, field in self._doubted)
        return column

    def finish(self, allocate: AllocateColumn | None = None) -> Columns:
        """Draw the forms. What came as tensors leaves as tensors, so a later pass knows its layout too."""
        for field, column in self._columns.items():
            if isinstance(column, Form):
                path = () if self.bare else (field,)
                column = self._columns[field] = column.draw(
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


def _form_of(column: Any, field: Hashable, planar: bool, doubted: bool) -> Form:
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
        return Form(ArrayPixels(each(lambda image: image[..., None], images)), flat=True)
    if not planar and (planar := holds_tensors(column, field)):
        each(lambda image: check_channels_first(image.shape[-3:], field), images)
    if doubted and not planar:
        each(lambda image: check_channels_last(image.shape[-3:], field), images)
    if planar:
        images = each(lambda image: image.swapaxes(-3, -2).swapaxes(-2, -1), images)
    return Form(ArrayPixels(images), planar=planar)


def _as_array(image: Any) -> Any:
    return image if on_device(image) else np.asarray(image)
