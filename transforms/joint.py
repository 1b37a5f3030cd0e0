"""Geometry that several fields share: images, masks and boxes."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.transforms.fields import Fields
from headrace.transforms.form import Form
from headrace.transforms.pixels import ArrayPixels, module_of
from headrace.transforms.table import NEAREST

KINDS = ("image", "mask", "masks", "xyxy")


class Joint:
    """Makes each edit of a `Form` to all the named fields."""

    def __init__(self, fields: Fields, kinds: Mapping[Hashable, str]) -> None:
        if fields.bare and len(kinds) > 1:
            raise ValueError(f"the sample is a bare array, so it has no fields {list(kinds)}")
        self._fields = fields
        self._forms = [(fields.form(name), kind) for name, kind in kinds.items() if kind in ("image", "mask")]
        self._stacks = {
            name: not isinstance(fields[name], list) for name, kind in kinds.items() if kind == "masks"
        }
        self._boxes = [name for name, kind in kinds.items() if kind == "xyxy"]
        for name in self._boxes:
            _check_corners(name, fields[name])
        if any((form.sizes != self.sizes).any() for form, _ in self._forms[1:]):
            sizes = [tuple(form.sizes[0].tolist()) for form, _ in self._forms]
            raise ValueError(f"fields that share a draw must have one size, but {list(kinds)} have {sizes}")
        for name in self._stacks:
            for masks, size in zip(fields[name], self.sizes.tolist(), strict=True):
                if (shape := tuple(np.shape(masks))) != (0,) and list(shape[1:]) != size:
                    raise ValueError(
                        f"the masks in {name!r} must have shape (count, {size[0]}, {size[1]}), not {shape}"
                    )

    @property
    def sizes(self) -> Ints:
        return self._forms[0][0].sizes

    def crop(self, starts: Ints, sizes: Ints) -> None:
        for form, _ in self._forms:
            form.crop(starts, sizes)
        self._move_stacks(lambda form, row: form.crop(starts[row], sizes[row]))
        if self._boxes:
            self._move_boxes(np.ones_like(starts), -starts)

    def resize(self, sizes: Ints, radius: int, antialias: bool) -> None:
        scales = sizes / self.sizes
        for form, kind in self._forms:
            form.resize(sizes, NEAREST if kind == "mask" else radius, antialias)
        self._move_stacks(lambda form, row: form.resize(sizes[row], NEAREST, False))
        if self._boxes:
            self._move_boxes(scales, np.zeros_like(sizes))

    def flip(self, rows: NDArray[np.bool_]) -> None:
        for form, _ in self._forms:
            form.flip(rows)
        self._move_stacks(lambda form, row: form.flip(rows[row]))
        if self._boxes:
            mirrors = rows[:, None] * np.array([0, 1])
            self._move_boxes(1 - 2 * mirrors, self.sizes * mirrors)

    def _move_stacks(self, edit: Callable[[Form, Ints], None]) -> None:
        """Their number varies, so a sample's masks are the rows of a form, which `edit` gets with its row."""
        if not self._stacks:
            return
        sizes = self.sizes
        for name, stacked in self._stacks.items():
            moved = []
            for row, given in enumerate(self._fields[name]):
                masks = module_of(given).asarray(given)
                if len(masks):
                    form = Form(ArrayPixels(masks[..., None]), flat=True)
                    edit(form, np.full(len(masks), row))
                    moved.append(form.draw())
                else:  # An empty list has no dtype. As bool, it takes that of whatever it is batched with.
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
    """torchvision's boxes say what their numbers mean."""
    for boxes in column if isinstance(column, list) else [column]:
        if (layout := getattr(getattr(boxes, "format", None), "name", "XYXY")) != "XYXY":
            raise ValueError(f"the boxes in {name!r} are {layout}. Convert them to XYXY first")


def _as_boxes(boxes: Any) -> Any:
    """An empty list is no boxes, in a shape that can be padded to the others'."""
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
