"""`SanitizeBoxes`: dropping the objects that a crop has cut away."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from dataclasses import field as declare
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.transforms.fields import Fields
from headrace.transforms.joint import Joint, JointFields, as_boxes, check_boxes
from headrace.transforms.random import Draws
from headrace.transforms.transform import is_number, items_of

_BESIDE_LABELS = ("iscrowd", "area")  # What else `formats.Coco` can give for each object.


@dataclass(frozen=True)
class SanitizeBoxes(Joint, pure=True):
    """Drop each box that is too small or not inside the image, together with its label and its mask.

    Args:
        min_size: The least height and width of a box that stays.
        min_area: The least area of a box that stays.
        labels_getter: The field, or a list of fields, with a value for each box; or None. By default it is
            `"labels"`, and also `"iscrowd"` and `"area"` if the sample has them.
        field: The dict that the geometric transforms take, with one field of boxes. Or the name of the
            boxes, beside an `"image"` and perhaps `"masks"`.

    Raises:
        ValueError: A limit is below 1, a field is missing or does not have one value for each box, or the
            sample has other boxes or masks than `field` and `labels_getter` name.

    Example:
        >>> boxes = [[1, 1, 5, 5], [8, 2, 8, 6]]
        >>> sample = T.SanitizeBoxes()({"image": np.zeros((8, 8), "u1"), "boxes": boxes, "labels": [3, 7]})
        >>> sample["boxes"].tolist(), sample["labels"].tolist()
        ([[1, 1, 5, 5]], [3])
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: Any = "default"
    field: Any = declare(default="boxes", kw_only=True)
    needs_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("min_size", self.min_size), ("min_area", self.min_area)):
            if not is_number(least) or least < 1:
                raise ValueError(f"{name} must be at least 1, not {least!r}")
        if len(self._of_kind("xyxy", self.kinds)) != 1:
            raise ValueError(f"field must name one field of boxes, as 'xyxy': {self.field!r}")
        if not all(isinstance(name, str | int) for name in self._labels(())):
            raise ValueError(
                f"labels_getter must be a field's name, a list of names or None, not {self.labels_getter!r}"
            )

    @property
    def kinds(self) -> Mapping[Hashable, str]:
        """The image, and the boxes and masks that `field` names."""
        return super().kinds if isinstance(self.field, Mapping) else {"image": "image", self.field: "xyxy"}

    def _kinds_in(self, fields: Fields) -> Mapping[Hashable, str]:
        has_masks = not isinstance(self.field, Mapping) and "masks" in list(fields)
        return {**self.kinds, "masks": "masks"} if has_masks else self.kinds

    def _named(self, fields: Fields) -> list[Hashable]:
        return [*super()._named(fields), *self._kinds_in(fields), *self._labels(list(fields))]

    @staticmethod
    def _of_kind(wanted: str, kinds: Mapping[Hashable, str]) -> list[Hashable]:
        return [name for name, kind in kinds.items() if kind == wanted]

    def _labels(self, present: Any) -> list[Hashable]:
        if isinstance(self.labels_getter, str) and self.labels_getter == "default":
            return ["labels", *(name for name in _BESIDE_LABELS if name in present)]
        if isinstance(self.labels_getter, list | tuple | None):
            return list(items_of(self.labels_getter))
        return [self.labels_getter]

    def edit(self, fields: Fields, draws: Draws) -> None:
        self.check_annotations(fields)
        self._select(fields, self._keeps)

    def keep_all(self, fields: Fields) -> None:
        """Drop no box, but give the fields the form that `edit` gives them."""
        self._select(fields, lambda name, boxes, size: np.ones(len(boxes), bool))

    def _select(self, fields: Fields, keeps_of: Callable[..., NDArray[np.bool_]]) -> None:
        kinds, present = self._kinds_in(fields), list(fields)
        sizes, (name,) = JointFields(fields, kinds).sizes, self._of_kind("xyxy", kinds)
        boxes = list(map(as_boxes, fields[name]))
        keeps = [keeps_of(name, own, size) for own, size in zip(boxes, sizes.tolist(), strict=True)]
        fields[name] = [own[keep] for own, keep in zip(boxes, keeps, strict=True)]
        fields.canvases[name] = sizes
        stacks = self._of_kind("masks", kinds)
        for other in dict.fromkeys([*self._labels(present), *stacks]):
            # An empty list has no dtype or shape of its own.
            empties = [np.empty((0, *size), bool) if other in stacks else np.empty(0, int) for size in sizes]
            fields[other] = [_kept(other, *row) for row in zip(fields[other], keeps, empties, strict=True)]

    def _keeps(self, name: Hashable, boxes: NDArray[Any], size: list[int]) -> NDArray[np.bool_]:
        check_boxes(name, boxes.dtype, boxes.shape)
        if boxes.ndim != 2:
            raise ValueError(f"the boxes in {name!r} must have shape (count, 4), not {boxes.shape}")
        corners = boxes.reshape(-1, 2, 2).astype(np.result_type(boxes, np.float32))
        sides = corners[:, 1] - corners[:, 0]
        inside = ((corners >= 0) & (corners <= size[::-1])).all(axis=(1, 2))
        return np.asarray(inside & (sides >= self.min_size).all(axis=1) & (sides.prod(1) >= self.min_area))


def _kept(name: Hashable, given: Any, keep: NDArray[np.bool_], empty: NDArray[Any]) -> Any:
    """One sample's values for the boxes that stay. A list of numbers becomes an array, so that it pads."""
    values = empty if isinstance(given, list | tuple) and not given else np.asarray(given)
    if values.shape[:1] != keep.shape:
        raise ValueError(
            f"the field {name!r} must have a value for each of {len(keep)} boxes, not shape {values.shape}"
        )
    kept = values[keep]
    return kept.tolist() if isinstance(given, list) and values.dtype.kind not in "buif" else kept
