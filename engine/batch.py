"""`Batch`, and conversions between NumPy arrays and torch tensors."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Ints, map_leaves
from headrace.formats.errors import optional
from headrace.transforms.kernels.pixels import on_device

Rows = Ints
"""For each row: its index in the source, its epoch, its random key, its mask, its lineage (see
`runtime/lineage.py`), its pipeline in a mix, and its receipt in the run's ledger."""

ROW_WIDTH = 7
ID, EPOCH, KEY, MASK, LINEAGE, SOURCE, RECEIPT = range(ROW_WIDTH)
NO_SOURCE = NO_RECEIPT = -1


class Batch(dict[Any, Any]):
    """A batch of dict samples: a dict from field to array, which also knows where its rows came from.

    Its arrays are never overwritten while you hold them, or any view of them.

    Example:
        >>> [batch] = hr.Pipeline(formats.Arrays(x=np.array([5, 6, 7]))).skip(1).batch(3, last="pad")
        >>> batch["x"][batch.mask], batch.ids[batch.mask], batch.epoch
        (array([6, 7]), array([1, 2]), 0)
    """

    _rows: Rows = np.zeros((0, ROW_WIDTH), np.int64)

    @property
    def ids(self) -> NDArray[np.int64]:
        """Each row's index in the source."""
        return self._rows[..., ID].copy()

    @property
    def mask(self) -> NDArray[np.bool_]:
        """False for each row that is padding, or replaces a bad sample."""
        return self._rows[..., MASK].astype(bool)

    @property
    def sources(self) -> NDArray[np.int64]:
        """For each row, the number of its pipeline in the outermost `mix` or `concat`, or -1 for none."""
        return self._rows[..., SOURCE].copy()

    @property
    def epoch(self) -> int:
        """The epoch of the first row."""
        return int(self._rows[..., EPOCH].flat[0])

    def torch(self) -> dict[Any, Any]:
        """Return a plain dict in which each array of numbers is a tensor on the same memory."""
        return {field: map_leaves(as_tensor, column) for field, column in self.items()}

    def copy(self) -> Self:
        """Return a shallow copy that keeps `ids`, `mask`, `sources` and `epoch`."""
        batch = type(self)(self)
        batch._rows = self._rows
        return batch


def as_tensor(leaf: Any) -> Any:
    """A tensor that shares the memory of an array of numbers. Any other value is returned unchanged."""
    torch = optional("torch", "Making tensors")
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "buifc":
        if not leaf.dtype.isnative or min(leaf.strides, default=0) < 0:  # torch supports neither.
            leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(leaf)
    if not on_device(leaf) or isinstance(leaf, torch.Tensor):
        return leaf
    return torch.from_dlpack(leaf.copy() if min(leaf.strides, default=0) < 0 else leaf)


def as_array(tensor: Any) -> NDArray[Any]:
    """A tensor's values as an array. Floats that NumPy lacks become float32, which holds them exactly."""
    array: NDArray[Any] = (tensor.float() if numpy_lacks(tensor.dtype) else tensor).numpy(force=True)
    return array


def numpy_lacks(dtype: Any) -> bool:
    """Whether a torch dtype is bfloat16, or a float of 8 bits."""
    return bool(dtype.is_floating_point) and str(dtype)[6:] not in ("float16", "float32", "float64")


def as_batch(value: Any, rows: Rows) -> Any:
    """`value` as a Batch with these rows, if it is a plain dict or a Batch. Otherwise `value` itself."""
    if type(value) not in (dict, Batch):
        return value
    batch = Batch(value)
    batch._rows = rows
    return batch


def rows_of(batch: Batch) -> Rows:
    return batch._rows


def real_rows(batch: Any, rows: Rows, receiver: str) -> Any:
    """A batch without its masked rows. A field that has no value for each row stays as it is."""
    mask = rows[..., MASK].astype(bool)
    real = mask.reshape(len(rows), -1).any(axis=1)
    kept, has_rows = np.flatnonzero(real).tolist(), False

    def picked(leaf: Any) -> Any:
        nonlocal has_rows
        if isinstance(leaf, list) and len(leaf) == len(rows):
            has_rows = True
            return [leaf[row] for row in kept]
        if tuple(getattr(leaf, "shape", ()))[:1] == (len(rows),):
            has_rows = True
            return leaf[kept]
        return leaf

    result = map_leaves(picked, batch)
    if not isinstance(batch, int | float | np.generic) and not (has_rows and mask[real].all()):
        raise ValueError(
            f"{receiver} would get a batch with padding or a stand-in for a bad sample, and those rows "
            f"cannot be taken out of this {type(batch).__name__}. "
            "Use last='keep' or 'drop', and on_error='skip'."
        )
    return as_batch(result, rows[real])
