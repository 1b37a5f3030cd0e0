"""A batch of dict samples, and what is known about its rows."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints, map_leaves
from headrace.transforms.pixels import on_device

Rows = Ints
"""For each row: its index in the source, its epoch, a key of its own, and 1 unless it is only padding."""

ID, EPOCH, KEY, MASK = range(4)


class Batch(dict[Any, Any]):
    """A dict from field to array. It stays valid for as long as anyone holds it, or a view of it."""

    _rows: Rows = np.zeros((0, 4), np.int64)

    @property
    def ids(self) -> NDArray[np.int64]:
        """Each row's index in the source."""
        return self._rows[..., ID].copy()

    @property
    def mask(self) -> NDArray[np.bool_]:
        """False for each row that only pads the batch, or stands in for a bad sample."""
        return self._rows[..., MASK].astype(bool)

    @property
    def epoch(self) -> int:
        """The epoch of the first row."""
        return int(self._rows[..., EPOCH].flat[0])

    def torch(self) -> dict[Any, Any]:
        """A plain dict with a tensor in place of each array of numbers. Nothing is copied."""
        return {field: map_leaves(as_tensor, column) for field, column in self.items()}

    def copy(self) -> Self:
        batch = type(self)(self)
        batch._rows = self._rows
        return batch


def as_tensor(leaf: Any) -> Any:
    """A tensor on the memory of an array of numbers, on any device. Anything else is left as it is."""
    import torch

    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "buifc":
        if not leaf.dtype.isnative or min(leaf.strides, default=0) < 0:  # No tensor can be laid out so.
            leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(leaf)
    return torch.from_dlpack(leaf) if on_device(leaf) and not isinstance(leaf, torch.Tensor) else leaf


def as_array(tensor: Any) -> NDArray[Any]:
    """A tensor's values. Floats that NumPy lacks become float32, which holds them exactly."""
    array: NDArray[Any] = (tensor.float() if numpy_lacks(tensor.dtype) else tensor).numpy(force=True)
    return array


def numpy_lacks(dtype: Any) -> bool:
    """Whether a torch dtype is bfloat16, or a float of 8 bits."""
    return bool(dtype.is_floating_point) and str(dtype)[6:] not in ("float16", "float32", "float64")


def as_batch(value: Any, rows: Rows) -> Any:
    """`value` as a Batch with these rows, if it is a plain dict or a Batch."""
    if type(value) not in (dict, Batch):
        return value
    batch = Batch(value)
    batch._rows = rows
    return batch


def rows_of(batch: Batch) -> Rows:
    return batch._rows
