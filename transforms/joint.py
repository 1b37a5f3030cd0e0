"""Geometry that several fields share: images, masks and boxes."""

import importlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.transforms.fields import Fields
from headrace.transforms.pixels import on_device
from headrace.transforms.table import NEAREST, Ints

KINDS = ("image", "mask", "xyxy")


class Joint:
    """Makes each edit of a `Form` to all the named fields."""

    def __init__(self, fields: Fields, kinds: Mapping[Hashable, str]) -> None:
        if fields.bare and len(kinds) > 1:
            raise ValueError(f"the sample is a bare array, so it has no fields {list(kinds)}")
        self._fields = fields
        self._forms = [(fields.form(name), kind) for name, kind in kinds.items() if kind != "xyxy"]
        self._boxes = [name for name, kind in kinds.items() if kind == "xyxy"]
        if any((form.sizes != self.sizes).any() for form, _ in self._forms[1:]):
            sizes = [tuple(form.sizes[0].tolist()) for form, _ in self._forms]
            raise ValueError(f"fields that share a draw must have one size, but {list(kinds)} have {sizes}")

    @property
    def sizes(self) -> Ints:
        return self._forms[0][0].sizes

    def crop(self, starts: Ints, sizes: Ints) -> None:
        for form, _ in self._forms:
            form.crop(starts, sizes)
        if self._boxes:
            self._move_boxes(np.ones_like(starts), -starts)

    def resize(self, sizes: Ints, radius: int, antialias: bool) -> None:
        scales = sizes / self.sizes
        for form, kind in self._forms:
            form.resize(sizes, NEAREST if kind == "mask" else radius, antialias)
        self._move_boxes(scales, np.zeros_like(sizes))

    def flip(self, rows: NDArray[np.bool_]) -> None:
        for form, _ in self._forms:
            form.flip(rows)
        if self._boxes:
            mirrors = rows[:, None] * np.array([0, 1])
            self._move_boxes(1 - 2 * mirrors, self.sizes * mirrors)

    def _move_boxes(self, scales: Any, shifts: Any) -> None:
        """Map each corner, put the corners back in order, and clamp them to the image."""
        for name in self._boxes:
            column, moved = self._fields[name], []
            for boxes, scale, shift, size in zip(column, scales, shifts, self.sizes, strict=True):
                xp = importlib.import_module("cupy") if on_device(boxes) else np
                boxes = xp.asarray(boxes)
                if boxes.size and boxes.shape[-1:] != (4,):
                    raise ValueError(f"the boxes in {name!r} need 4 numbers each, not shape {boxes.shape}")
                gain, bias, limit = xp.asarray(np.stack([scale, shift, size])[:, ::-1])
                corners = xp.sort(boxes.reshape(-1, 2, 2) * gain + bias, axis=1)
                moved.append(xp.minimum(corners.clip(0, None), limit).astype(np.float32).reshape(boxes.shape))
            self._fields[name] = moved if isinstance(column, list) else np.stack(moved)
