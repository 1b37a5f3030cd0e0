"""A Blob's memory: its capacity, its typed views, and the arrays that it adopts or shares."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from headrace.caffe.shape import Shaped, checked_count, whole_numbers
from headrace.caffe.synced_memory import SyncedMemory, is_adopted, place, preserve


class Storage(Shaped):
    """The part of a Blob that holds its two arrays."""

    def __init__(self, *shape: Any, dtype: DTypeLike = "float32", device: Any = None) -> None:
        self._dtype, self._placement = _float_type(dtype), place(device)
        self._data, self._diff = self._allocate(), self._allocate()
        if shape:
            self.reshape(*shape)

    def reshape(self, *shape: Any) -> None:
        """Change the shape. Within the capacity the values stay, in flat order; beyond it they become zeros.

        The memory stays too, unless it was adopted: that array is left as it is, and writes go to a copy.
        """
        dims = whole_numbers(shape)
        if dims != self._shape or not dims:
            self._count, self._shape = checked_count(dims), dims
            nbytes = self._count * self._dtype.itemsize
            self._data = self._data if nbytes <= self._data.size() else self._allocate()
            self._diff = self._diff if nbytes <= self._diff.size() else self._allocate()
        if is_adopted(self._data):
            preserve(self._data)

    def reshape_like(self, other: "Storage") -> None:
        """Take the shape of `other`."""
        self.reshape(other._array_shape())

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 or float64."""
        return self._dtype

    @property
    def data(self) -> NDArray[Any]:
        """`mutable_cpu_data()`. Assigning to it copies the values in."""
        return self.mutable_cpu_data()

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self.mutable_cpu_data()[...] = values

    @property
    def diff(self) -> NDArray[Any]:
        """`mutable_cpu_diff()`. Assigning to it copies the values in."""
        return self.mutable_cpu_diff()

    @diff.setter
    def diff(self, values: ArrayLike) -> None:
        self.mutable_cpu_diff()[...] = values

    @property
    def data_memory(self) -> SyncedMemory:
        """What Caffe's C++ calls `data()`."""
        return self._data

    @property
    def diff_memory(self) -> SyncedMemory:
        """What Caffe's C++ calls `diff()`."""
        return self._diff

    def cpu_data(self) -> NDArray[Any]:
        """The data on the host, read-only."""
        return np.asarray(self._view(self._data.cpu_data()))

    def cpu_diff(self) -> NDArray[Any]:
        """The diff on the host, read-only."""
        return np.asarray(self._view(self._diff.cpu_data()))

    def mutable_cpu_data(self) -> NDArray[Any]:
        """The data on the host, for writing."""
        return np.asarray(self._view(self._data.mutable_cpu_data()))

    def mutable_cpu_diff(self) -> NDArray[Any]:
        """The diff on the host, for writing."""
        return np.asarray(self._view(self._diff.mutable_cpu_data()))

    def gpu_data(self) -> Any:
        """The data as a CuPy array, for reading."""
        return self._view(self._data.gpu_data())

    def gpu_diff(self) -> Any:
        """The diff as a CuPy array, for reading."""
        return self._view(self._diff.gpu_data())

    def mutable_gpu_data(self) -> Any:
        """The data as a CuPy array, for writing."""
        return self._view(self._data.mutable_gpu_data())

    def mutable_gpu_diff(self) -> Any:
        """The diff as a CuPy array, for writing."""
        return self._view(self._diff.mutable_gpu_data())

    def set_cpu_data(self, data: NDArray[Any]) -> None:
        """Adopt a contiguous array of this dtype and count, with no copy. Earlier arrays are unchanged."""
        memory = self._memory_for(data)
        memory.set_cpu_data(data)
        self._data = memory

    def set_gpu_data(self, data: Any) -> None:
        """Adopt a CuPy array, as `set_cpu_data` does a NumPy array."""
        memory = self._memory_for(data)
        memory.set_gpu_data(data)
        self._data = memory

    def share_data(self, other: "Storage") -> None:
        """Use the memory of `other`'s data, which must have this count and dtype."""
        self._check_fit(other.count, other.dtype)
        self._data = other._data

    def share_diff(self, other: "Storage") -> None:
        """Use the memory of `other`'s diff, which must have this count and dtype."""
        self._check_fit(other.count, other.dtype)
        self._diff = other._diff

    def _allocate(self) -> SyncedMemory:
        return SyncedMemory(self._count * self._dtype.itemsize, device=self._placement)

    def _array_shape(self) -> tuple[int, ...]:
        return self._shape if self._shape or self._count else (0,)

    def _view(self, memory: Any, dtype: np.dtype[Any] | None = None) -> Any:
        dtype = self._dtype if dtype is None else dtype
        return memory[: self._count * dtype.itemsize].view(dtype).reshape(self._array_shape())

    def _check_fit(self, count: int, dtype: Any) -> None:
        if count != self._count or dtype != self._dtype:
            raise ValueError(
                f"this Blob of shape {self._shape} holds {self._count:,} values of {self._dtype}, "
                f"not {count:,} of {dtype}"
            )

    def _memory_for(self, array: Any) -> SyncedMemory:
        if not hasattr(array, "flags"):
            raise ValueError(f"a Blob adopts a NumPy or CuPy array, not {type(array).__name__}")
        self._check_fit(array.size, array.dtype)
        # Where the size allows, the Blobs that share this memory see the new array too.
        return self._data if array.nbytes == self._data.size() else self._allocate()


def swap_in(blob: Storage, array: Any) -> None:
    """Make `array`, on the host or on a device, the data of `blob`."""
    blob.reshape(array.shape)
    array = array if array.dtype == blob.dtype else array.astype(blob.dtype)
    if hasattr(array, "__array_interface__"):
        blob.set_cpu_data(array)
    else:
        blob.set_gpu_data(array)


def _float_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        if dtype is not None and (found := np.dtype(dtype)) in (np.float32, np.float64):
            return found
    except TypeError:
        pass
    raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
