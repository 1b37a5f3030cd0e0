"""Recognising a sample's boxes, masks and keypoints, so that no transform leaves them behind unnoticed."""

import functools
import math
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from headrace.formats.columns import to_samples
from headrace.formats.storage.stored import StoredArrays
from headrace.transforms.fields import Fields

_TORCHVISIONS = ("BoundingBoxes", "KeyPoints", "Mask")
# The last word of a name, before any extension, and the fewest axes of a value that has places in it.
# So `num_boxes` and a text's `attention_mask` do not count.
_AXES = {"box": 1, "boxes": 1, "bbox": 1, "bboxes": 1, "keypoints": 1}
_AXES |= {"mask": 2, "masks": 2, "seg": 2, "segmentation": 2}
_LAST_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)\d*(\.(png|jpe?g|tiff?|bmp|webp|npy))?$")
_FLAT = {bool, int, float, str, bytes, type(None)}


def annotations_beside(fields: Fields, image: Hashable, named: Collection[Hashable]) -> list[Hashable]:
    """The fields, other than those `named`, that hold places in the images of the field `image`."""
    if fields.bare:
        return []
    search = _Search(fields, image)
    others = (name for name in fields if name not in named)
    return [name for name in others if search.in_column(fields.given(name), _least_axes(name))]


class _Search:
    """Nested functions that call themselves would form a cycle, and keep the batch's buffers from reuse."""

    def __init__(self, fields: Fields, image: Hashable) -> None:
        self._fields, self._image = fields, image

    @functools.cached_property
    def _sizes(self) -> set[tuple[int, ...]]:
        return set(map(tuple, self._fields.params(self._image).sizes.tolist()))

    def _has_places(self, shape: tuple[int, ...], least: float) -> bool:
        return len(shape) >= least or (len(shape) == 2 and shape in self._sizes)

    def _in_value(self, value: Any, least: float) -> bool:
        """Whether one sample's value is an annotation, or holds one. `least` is from its name."""
        if isinstance(value, Mapping):
            return least < math.inf or any(self._in_value(it, _least_axes(key)) for key, it in value.items())
        if isinstance(value, list | tuple):
            parts = value[:1] if isinstance(value, list) else value
            return least <= 1 or any(self._in_value(part, least - 1) for part in parts)
        if isinstance(value, bytes):  # A mask's file.
            return least < math.inf
        shape = value.size[::-1] if hasattr(value, "getbands") else getattr(value, "shape", ())  # Pillow's.
        return _is_torchvisions(value) or (isinstance(shape, tuple) and self._has_places(tuple(shape), least))

    def in_column(self, column: Any, least: float) -> bool:
        if isinstance(column, StoredArrays):
            return any(self._has_places(tuple(shape), least) for shape in column.shapes.T.tolist())
        if isinstance(column, dict | tuple | list):
            values = to_samples(column)
            is_flat = least == math.inf and set(map(type, values)) <= _FLAT
            return not is_flat and any(self._in_value(value, least) for value in values)
        return _is_torchvisions(column) or self._has_places(tuple(getattr(column, "shape", ())[1:]), least)


@functools.lru_cache(1024)
def _least_axes(name: Hashable) -> float:
    found = _LAST_WORD.search(name) if isinstance(name, str) else None
    return _AXES.get(found[1].lower(), math.inf) if found else math.inf


def _is_torchvisions(value: Any) -> bool:
    return type(value).__name__ in _TORCHVISIONS and type(value).__module__.startswith("torchvision.")
