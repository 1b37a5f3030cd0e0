"""Transforms that mix each row of a batch with the one before it, as in torchvision."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints
from headrace.transforms import formulas
from headrace.transforms.fields import Fields
from headrace.transforms.form import Form
from headrace.transforms.pixels import module_of
from headrace.transforms.random import Draws
from headrace.transforms.table import Floats
from headrace.transforms.transform import Transform, check_probability, form_for, is_number


@dataclass(frozen=True)
class _Mixing(Transform):
    alpha: float = 1.0
    _: KW_ONLY
    num_classes: int
    label: Hashable = "label"
    p: float = 1.0
    mixes_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)
        if not is_number(self.alpha) or self.alpha <= 0:
            raise ValueError(f"alpha must be a number above 0, not {self.alpha!r}")
        if not isinstance(self.num_classes, Integral) or self.num_classes < 1:
            raise ValueError(f"num_classes must be an integer, at least 1, not {self.num_classes!r}")
        if not isinstance(self.label, Hashable) or self.label == self.field:
            raise ValueError(
                f"label must be one name or position, other than the image's, not {self.label!r}"
            )

    def edit(self, fields: Fields, draws: Draws) -> None:
        name = type(self).__name__
        if fields.bare:
            raise ValueError(f"{name} needs images and labels, but the batch is a bare array")
        form, labels = form_for(fields, self.field, draws), self._soft(fields[self.label], len(draws))
        if (form.sizes != form.sizes[0]).any():
            raise ValueError(f"{name} needs images of one size. Resize or crop them first")
        rows = np.arange(len(draws)) if fields.mask is None else np.flatnonzero(fields.mask)
        uniform = draws.uniform(5)[:, rows]
        chosen = (uniform[0] < self.p) & (len(rows) > 1)
        shares = np.where(chosen, _symmetric_beta(self.alpha, *uniform[1:3]), 1)
        weights = self._mix(form, rows, shares, uniform[3:])
        xp = module_of(labels)
        own, other = xp.asarray(rows), xp.asarray(np.roll(rows, 1))
        labels[own] = formulas.blend(labels[own], labels[other], xp.asarray(weights[:, None]))
        fields[self.label] = labels

    def _soft(self, column: Any, rows: int) -> Any:
        """A new array of float32, rows by classes."""
        xp = module_of(column)
        labels = xp.asarray(column)
        if labels.dtype.kind not in "buif" or labels.shape not in ((rows,), (rows, self.num_classes)):
            raise ValueError(
                f"the labels in {self.label!r} must be numbers of shape ({rows},) or "
                f"({rows}, {self.num_classes}), not {labels.dtype} of shape {labels.shape}"
            )
        if labels.ndim == 2:
            return labels.astype(np.float32)
        hot = labels[:, None] == xp.arange(self.num_classes)
        if not (known := hot.any(axis=1)).all():
            raise ValueError(
                f"num_classes is {self.num_classes}, so a label is a whole number from 0 to "
                f"{self.num_classes - 1}, but {self.label!r} holds {labels[~known][0]}"
            )
        return hot.astype(np.float32)

    @abstractmethod
    def _mix(self, form: Form, rows: Ints, shares: Floats, uniform: Floats) -> NDArray[np.float32]:
        """Have each of `rows` keep about its share of its own image, and return what it does keep."""


@dataclass(frozen=True)
class MixUp(_Mixing):
    """Blend each row of a batch with the one before it, by a weight drawn from Beta(`alpha`, `alpha`).

    `p` is each row's chance. Labels become float32, rows by `num_classes`, and integer images become float32.
    """

    def _mix(self, form: Form, rows: Ints, shares: Floats, uniform: Floats) -> NDArray[np.float32]:
        weights = shares.astype(np.float32)

        def mix(touches: Any, images: Any, _: slice) -> None:
            work = images.astype(np.float32, copy=False)
            touches.mix(work, rows, weights)
            if work is not images:
                images[...] = work

        if form.dtype.kind != "f":
            form.scale(1, 0)
        if len(rows):
            form.touch(mix)
        return weights


@dataclass(frozen=True)
class CutMix(_Mixing):
    """Give each row of a batch a box from the one before it, of a share drawn from Beta(`alpha`, `alpha`).

    `p` is each row's chance. Labels become float32, rows by `num_classes`, weighted by the box's true area.
    """

    def _mix(self, form: Form, rows: Ints, shares: Floats, uniform: Floats) -> NDArray[np.float32]:
        size = form.sizes[0]
        centres, halves = np.floor(uniform.T * size), np.floor(np.sqrt(1 - shares)[:, None] / 2 * size)
        starts, ends = np.maximum(centres - halves, 0), np.minimum(centres + halves, size)
        boxes = np.hstack([starts, ends]).astype(np.int64, order="C")
        if len(rows):
            form.touch(lambda touches, images, _: touches.paste(images, rows, boxes))
        weights: Floats = 1 - (ends - starts).prod(axis=1) / size.prod()
        return weights.astype(np.float32)


def _symmetric_beta(alpha: float, first: Floats, second: Floats) -> Floats:
    """Beta(alpha, alpha) from two uniform numbers, with no rejection.

    If t is Student's with n = 2 alpha degrees, this is (1 + t / sqrt(n + t^2)) / 2. t is by Bailey's method.
    """
    power, cosine = first ** (1 / alpha), np.cos(2 * np.pi * second)
    shares: Floats = (1 + cosine * np.sqrt((1 - power) / (power + (1 - power) * cosine**2))) / 2
    return shares.clip(0, 1)
