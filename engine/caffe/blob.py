"""Caffe's Blob: an array of data and one of gradients, each on the host or on a device."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from numpy.exceptions import AxisError
from numpy.typing import ArrayLike, DTypeLike, NDArray

from headrace import Error
from headrace.caffe import blob_proto
from headrace.caffe.blob_proto import Dims, checked_count
from headrace.caffe.synced_memory import (
    SyncedHead,
    SyncedMemory,
    copy_on_next_write,
    gpu_of,
    is_adopted,
    place,
    try_device,
)

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class _FromProto:
    """Works on both the class and an instance. As a classmethod, `blob.from_proto()` would not fill it."""

    def __get__(self, blob: "Blob | None", kind: "type[Blob]") -> "Callable[..., Blob]":
        return kind._from_proto if blob is None else blob._load


class Blob:
    """Two arrays of one shape, `data` and `diff`, which start as zeros.

    Each array is held in a `SyncedMemory`. Arithmetic runs on the host or the device, whichever has the
    newest values. A Blob works with `np.asarray` and DLPack.

    Args:
        *shape: The length of each axis, as numbers or as one sequence. With none, the Blob is empty.
        dtype: "float32" or "float64".
        device: As for `SyncedMemory`.

    Raises:
        ValueError: The dtype is another one, or `reshape` refuses the shape.

    Example:
        >>> from headrace import caffe
        >>> blob = caffe.Blob(2, 3)
        >>> blob.data[...] = 2
        >>> blob.shape, blob.sumsq_data()
        ((2, 3), 24.0)
    """

    _shape: Dims = ()
    _count = 0  # As in Caffe, a Blob that was never shaped is empty, and one shaped to () is a scalar.

    def __init__(self, *shape: Any, dtype: DTypeLike = "float32", device: Any = None) -> None:
        self._dtype, self._placement = _float_type(dtype), place(device)
        self._data, self._diff = self._allocate(), self._allocate()
        if shape:
            self.reshape(*shape)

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
        """The length of axis 0, as `legacy_shape` gives it."""
        return self.legacy_shape(0)

    @property
    def channels(self) -> int:
        """The length of axis 1, as `legacy_shape` gives it."""
        return self.legacy_shape(1)

    @property
    def height(self) -> int:
        """The length of axis 2, as `legacy_shape` gives it."""
        return self.legacy_shape(2)

    @property
    def width(self) -> int:
        """The length of axis 3, as `legacy_shape` gives it."""
        return self.legacy_shape(3)

    def num_axes(self) -> int:
        """The number of axes."""
        return len(self._shape)

    def canonical_axis_index(self, axis: int) -> int:
        """The number of an axis, counted from the front.

        Args:
            axis: An axis, where -1 is the last.

        Raises:
            numpy.exceptions.AxisError: The Blob has no such axis.
        """
        if not -len(self._shape) <= axis < len(self._shape):
            raise AxisError(f"a Blob of shape {self._shape} has no axis {axis}")
        return axis % len(self._shape)

    def legacy_shape(self, axis: int) -> int:
        """The length of one of four axes, or 1 if the Blob lacks that axis.

        Args:
            axis: From -4 to 3.

        Raises:
            ValueError: The Blob has more than four axes, or `axis` is out of range.
        """
        if len(self._shape) > 4:
            raise ValueError(f"num, channels, height and width do not describe {self._shape}: use shape")
        if not -4 <= axis < 4:
            raise AxisError(axis, 4)
        return self._shape[axis] if -len(self._shape) <= axis < len(self._shape) else 1

    def shape_string(self) -> str:
        """The shape and the count as Caffe logs them: `64 1 28 28 (50176)`."""
        return " ".join([*map(str, self._shape), f"({self._count})"])

    def offset(self, *indices: Any) -> int:
        """The position of a value in the flattened array.

        Args:
            *indices: An index for each axis, as numbers or as one sequence. Those left out are 0.

        Raises:
            numpy.exceptions.AxisError: An index is out of range.
        """
        index = _whole_numbers(indices)
        lengths = self._shape + (1,) * (4 - len(self._shape))
        padded = index + (0,) * (len(lengths) - len(index))
        if (
            len(padded) > len(lengths)
            or not self._count
            or not all(map(operator.contains, map(range, lengths), padded))
        ):
            raise AxisError(f"the index {index} is outside a Blob of shape {self._shape}")
        return int(np.ravel_multi_index(padded, lengths))

    def reshape(self, *shape: Any) -> None:
        """Change the shape.

        If the new shape fits in the memory, the values stay, in flat order. Otherwise they become zeros.
        An array that `set_cpu_data` or `set_gpu_data` adopted is not written again: writes go to a copy.

        Args:
            *shape: The length of each axis, as numbers or as one sequence.

        Raises:
            ValueError: A length is negative, or there are over 32 axes or over 2**31 - 1 values.
        """
        dims = _whole_numbers(shape)
        if dims != self._shape or not dims:
            self._count, self._shape = checked_count(dims), dims
            nbytes = self._count * self._dtype.itemsize
            self._data = self._data if nbytes <= self._data.size() else self._allocate()
            self._diff = self._diff if nbytes <= self._diff.size() else self._allocate()
        if is_adopted(self._data):
            copy_on_next_write(self._data)

    def reshape_like(self, other: "Blob") -> None:
        """Take the shape of the Blob `other`."""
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
        """The data on the host, as `mutable_cpu_data()` gives it. Assigning copies the values in."""
        self.mutable_cpu_data()[...] = values

    @property
    def diff(self) -> NDArray[Any]:
        """`mutable_cpu_diff()`. Assigning to it copies the values in."""
        return self.mutable_cpu_diff()

    @diff.setter
    def diff(self, values: ArrayLike) -> None:
        """The diff on the host, as `mutable_cpu_diff()` gives it. Assigning copies the values in."""
        self.mutable_cpu_diff()[...] = values

    @property
    def data_memory(self) -> SyncedMemory:
        """The memory that holds the data. Caffe's C++ calls this `data()`."""
        return self._data

    @property
    def diff_memory(self) -> SyncedMemory:
        """The memory that holds the diff. Caffe's C++ calls this `diff()`."""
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
        """Use an array as the data, with no copy. Arrays that the Blob gave out before keep their values.

        Args:
            data: A C-contiguous NumPy array.

        Raises:
            ValueError: The array is not contiguous, or has another dtype or count than the Blob.
        """
        memory = self._memory_for(data)
        memory.set_cpu_data(data)
        self._data = memory

    def set_gpu_data(self, data: Any) -> None:
        """Use a CuPy array as the data. Otherwise the same as `set_cpu_data`."""
        memory = self._memory_for(data)
        memory.set_gpu_data(data)
        self._data = memory

    def share_data(self, other: "Blob") -> None:
        """Use the same memory for the data as another Blob does.

        Args:
            other: The Blob whose data is shared.

        Raises:
            ValueError: `other` has another count or dtype.
        """
        self._check_fit(other.count, other.dtype)
        self._data = other._data

    def share_diff(self, other: "Blob") -> None:
        """Use the same memory for the diff as another Blob does. Otherwise the same as `share_data`."""
        self._check_fit(other.count, other.dtype)
        self._diff = other._diff

    def shape_equals(self, other: "Blob | bytes") -> bool:
        """Whether the shapes match. A BlobProto's legacy shape `(1, 1, 2, 3)` also matches `(2, 3)`.

        Args:
            other: A Blob, or the bytes of a BlobProto.
        """
        if isinstance(other, Blob):
            return self._shape == other.shape
        proto = blob_proto.parse(other)
        return (1,) * (4 - len(self._shape) if proto.legacy else 0) + self._shape == proto.shape

    def data_at(self, *indices: Any) -> float:
        """One value of the data, indexed as in `offset`."""
        return float(self.cpu_data().flat[self.offset(*indices)])

    def diff_at(self, *indices: Any) -> float:
        """One value of the diff, indexed as in `offset`."""
        return float(self.cpu_diff().flat[self.offset(*indices)])

    def asum_data(self) -> float:
        """The sum of the data's absolute values."""
        return self._sum(self._data, abs)

    def asum_diff(self) -> float:
        """The sum of the diff's absolute values."""
        return self._sum(self._diff, abs)

    def sumsq_data(self) -> float:
        """The sum of the data's squares."""
        return self._sum(self._data, lambda values: values * values)

    def sumsq_diff(self) -> float:
        """The sum of the diff's squares."""
        return self._sum(self._diff, lambda values: values * values)

    def scale_data(self, factor: float) -> None:
        """Multiply the data by `factor`."""
        self._scale(self._data, factor)

    def scale_diff(self, factor: float) -> None:
        """Multiply the diff by `factor`."""
        self._scale(self._diff, factor)

    def update(self) -> None:
        """Subtract the diff from the data.

        Raises:
            headrace.Error: The data is uninitialized.
        """
        if self._data.head is SyncedHead.UNINITIALIZED:
            raise Error("update needs data, but this Blob's is uninitialized. Fill it first.")
        with self._operands(self._data, self._diff) as (data, diff):
            data -= diff

    def clear_diff(self) -> None:
        """Set the diff to zeros."""
        if self._diff.head is not SyncedHead.UNINITIALIZED:
            with self._operands(self._diff, self._diff) as (diff, _):
                diff.fill(0)

    def add_diff_from(self, source: "Blob") -> None:
        """Add another Blob's diff to this one's.

        Args:
            source: The Blob whose diff is added.

        Raises:
            ValueError: `source` has another count.
        """
        self._check_fit(source.count, self._dtype)
        with self._operands(self._diff, source.diff_memory, source.dtype) as (diff, addend):
            diff += addend

    def copy_from(self, source: "Blob", copy_diff: bool = False, reshape: bool = False) -> None:
        """Copy another Blob's values into this one.

        Args:
            source: The Blob to copy.
            copy_diff: Copy the diff instead of the data.
            reshape: Take the shape of `source` first.

        Raises:
            ValueError: The shapes differ, and `reshape` is False.
        """
        if reshape:
            self.reshape_like(source)
        elif self._array_shape() != source._array_shape():
            raise ValueError(f"cannot copy the shape {source.shape} to {self._shape} without reshape=True")
        memories = (self._diff, source.diff_memory) if copy_diff else (self._data, source.data_memory)
        with self._operands(*memories, source.dtype) as (target, values):
            target[...] = values

    from_proto = _FromProto()
    """`Blob.from_proto(bytes, dtype=...)` makes a Blob; `blob.from_proto(bytes, reshape=True)` fills one."""

    def to_proto(self, write_diff: bool = False) -> bytes:
        """The bytes of a BlobProto, as in a `.binaryproto` file.

        Args:
            write_diff: Store the diff as well as the data.
        """
        return blob_proto.encode(self.cpu_data(), self.cpu_diff() if write_diff else None)

    @classmethod
    def _from_proto(cls, proto: bytes, dtype: DTypeLike = "float32", device: Any = None) -> Self:
        """Make a Blob from a BlobProto.

        Args:
            proto: The message's bytes, such as the contents of a mean file.
            dtype: "float32" or "float64".
            device: As for `SyncedMemory`.

        Raises:
            headrace.FormatError: The bytes are not a whole BlobProto.
        """
        return cls(dtype=dtype, device=device)._load(proto)

    def _load(self, proto: bytes, reshape: bool = True) -> Self:
        """Fill this Blob from a BlobProto.

        Args:
            proto: The message's bytes.
            reshape: Take the message's shape too.

        Raises:
            headrace.FormatError: The bytes are not a whole BlobProto.
            ValueError: The shapes differ, and `reshape` is False.
        """
        parsed = blob_proto.parse(proto)
        parsed.check_counts()
        if not reshape and not self.shape_equals(proto):
            raise ValueError(f"cannot load the shape {parsed.shape} into {self._shape} without reshape=True")
        self.reshape(parsed.shape if reshape else self._shape)
        self.data.reshape(-1)[...] = parsed.data
        if parsed.diff.size:
            self.diff.reshape(-1)[...] = parsed.diff
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.cpu_data() if copy else self.data, dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CUDA, gpu.index) if (gpu := gpu_of(self._data)) else (_DLPACK_CPU, 0)

    def __dlpack__(self, **options: Any) -> Any:
        # The consumer may write to the array, so export it as mutable.
        if (gpu := gpu_of(self._data)) and options.get("dl_device") != (_DLPACK_CPU, 0):
            with gpu.selected():
                return self.mutable_gpu_data().__dlpack__(**options)
        return self.data.__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<Blob {self._shape} {self._dtype}, {self._data.head.name}>"

    @contextmanager
    def _operands(
        self, target: SyncedMemory, source: SyncedMemory, source_dtype: np.dtype[Any] | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """A writable `target` and a readable `source`, both on the host or both on the device.

        They are on the side that has the target's newest values, or the source's if the target has none yet.
        """
        leader = source if target.head is SyncedHead.UNINITIALIZED else target
        if (gpu := gpu_of(leader)) and try_device(target, gpu) and try_device(source, gpu):
            with gpu.selected():
                yield self._view(target.mutable_gpu_data()), self._view(source.gpu_data(), source_dtype)
        else:
            yield self._view(target.mutable_cpu_data()), self._view(source.cpu_data(), source_dtype)

    def _scale(self, memory: SyncedMemory, factor: float) -> None:
        if memory.head is not SyncedHead.UNINITIALIZED:
            with self._operands(memory, memory) as (values, _):
                values *= self._dtype.type(factor)

    def _sum(self, memory: SyncedMemory, term: Callable[[Any], Any]) -> float:
        if memory.head is SyncedHead.UNINITIALIZED:
            return 0.0
        gpu = gpu_of(memory)
        with gpu.selected() if gpu else nullcontext():
            values = self._view(memory.gpu_data() if gpu else memory.cpu_data())
            return float(term(values).sum(dtype=np.float64))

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
        # Keep the SyncedMemory if its size fits, so that Blobs that share it see the new array too.
        return self._data if array.nbytes == self._data.size() else self._allocate()


def adopt(blob: Blob, array: Any) -> None:
    """Make `array`, on the host or on a device, the data of `blob`. It is copied only to change its dtype."""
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


def _whole_numbers(arguments: tuple[Any, ...]) -> Dims:
    """The numbers in a call of either form: `f(1, 2)` or `f((1, 2))`."""
    one = arguments[0] if len(arguments) == 1 else None
    numbers = one if isinstance(one, Iterable) and np.iterable(one) else arguments
    try:
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise ValueError(f"expected whole numbers, not {numbers!r}") from None
