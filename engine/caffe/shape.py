"""A Blob's shape, and what Caffe computes from it."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from headrace.caffe.errors import LayerError

Dims = tuple[int, ...]

LEGACY = ("num", "channels", "height", "width")  # The four axes that old Caffe named.
MAX_AXES, MAX_COUNT = 32, 2**31 - 1  # Caffe's own limits.


def whole_numbers(arguments: tuple[Any, ...]) -> Dims:
    """From `f(1, 2)` or `f((1, 2))`."""
    one = arguments[0] if len(arguments) == 1 else None
    numbers = one if isinstance(one, Iterable) and np.iterable(one) else arguments
    try:
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise ValueError(f"expected whole numbers, not {numbers!r}") from None


def checked_count(shape: Dims) -> int:
    if len(shape) > MAX_AXES:
        raise ValueError(f"a Blob has at most {MAX_AXES} axes, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {shape} has a negative dimension")
    if math.prod(filter(None, shape)) > MAX_COUNT:
        raise LayerError(f"the shape {shape} is over the limit of {MAX_COUNT:,} values")
    return math.prod(shape)


class Shaped:
    """The part of a Blob that needs no memory."""

    _shape: Dims = ()
    _count = 0  # As in Caffe, a Blob that was never shaped is empty, and one shaped to () is a scalar.

    @property
    def shape(self) -> Dims:
        """The length of each axis."""
        return self._shape

    @property
    def count(self) -> int:
        """The number of values."""
        return self._count

    @property
    def num(self) -> int:
        """`legacy_shape(0)`."""
        return self.legacy_shape(0)

    @property
    def channels(self) -> int:
        """`legacy_shape(1)`."""
        return self.legacy_shape(1)

    @property
    def height(self) -> int:
        """`legacy_shape(2)`."""
        return self.legacy_shape(2)

    @property
    def width(self) -> int:
        """`legacy_shape(3)`."""
        return self.legacy_shape(3)

    def num_axes(self) -> int:
        """The number of axes."""
        return len(self._shape)

    def canonical_axis_index(self, axis: int) -> int:
        """The axis counted from the front, where -1 is the last."""
        if not -len(self._shape) <= axis < len(self._shape):
            raise AxisError(f"a Blob of shape {self._shape} has no axis {axis}")
        return axis % len(self._shape)

    def legacy_shape(self, axis: int) -> int:
        """The length of one of four axes, which is 1 if the Blob has too few."""
        if len(self._shape) > 4:
            raise ValueError(f"num, channels, height and width do not describe {self._shape}: use shape")
        if not -4 <= axis < 4:
            raise AxisError(axis, 4)
        return self._shape[axis] if -len(self._shape) <= axis < len(self._shape) else 1

    def shape_string(self) -> str:
        """As in Caffe's log: `64 1 28 28 (50176)`."""
        return " ".join([*map(str, self._shape), f"({self._count})"])

    def offset(self, *indices: Any) -> int:
        """The flat position of `(n, c, h, w)`, or of an index for each axis. Those left out are 0."""
        index = whole_numbers(indices)
        lengths = self._shape + (1,) * (4 - len(self._shape))
        padded = index + (0,) * (len(lengths) - len(index))
        if (
            len(padded) > len(lengths)
            or not self._count
            or not all(map(operator.contains, map(range, lengths), padded))
        ):
            raise AxisError(f"the index {index} is outside a Blob of shape {self._shape}")
        return int(np.ravel_multi_index(padded, lengths))
