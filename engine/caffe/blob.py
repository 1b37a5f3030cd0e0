"""Caffe's Blob."""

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
from headrace.caffe.synced_memory import SyncedHead, SyncedMemory, gpu_of, is_adopted, join, place, preserve

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class _FromProto:
    # A plain classmethod would let Caffe's `blob.from_proto(...)` quietly leave the blob as it was.
    def __get__(self, blob: "Blob | None", kind: "type[Blob]") -> "Callable[..., Blob]":
        return kind._from_proto if blob is None else blob._load


class Blob:
    """`data` and `diff`: two arrays of one shape, in float32 or float64, that start as zeros.

    The shape is numbers or one sequence. Each array is in a `SyncedMemory`, which explains `device`.
    Arithmetic runs on the side that has the newest values.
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
        """Change the shape. Within the capacity the values stay, in flat order; beyond it they become zeros.

        The memory stays too, unless it was adopted: that array is left as it is, and writes go to a copy.
        """
        dims = _whole_numbers(shape)
        if dims != self._shape or not dims:
            self._count, self._shape = checked_count(dims), dims
            nbytes = self._count * self._dtype.itemsize
            self._data = self._data if nbytes <= self._data.size() else self._allocate()
            self._diff = self._diff if nbytes <= self._diff.size() else self._allocate()
        if is_adopted(self._data):
            preserve(self._data)

    def reshape_like(self, other: "Blob") -> None:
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

    def share_data(self, other: "Blob") -> None:
        """Use the memory of `other`'s data, which must have this count and dtype."""
        self._check_fit(other.count, other.dtype)
        self._data = other._data

    def share_diff(self, other: "Blob") -> None:
        """Use the memory of `other`'s diff, which must have this count and dtype."""
        self._check_fit(other.count, other.dtype)
        self._diff = other._diff

    def shape_equals(self, other: "Blob | bytes") -> bool:
        """Compare with a Blob or a BlobProto. Legacy dimensions match a shape with leading ones left out."""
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
        """Subtract the diff from the data."""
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
        """Add the diff of `source`, which must have this count, to this one."""
        self._check_fit(source.count, self._dtype)
        with self._operands(self._diff, source.diff_memory, source.dtype) as (diff, addend):
            diff += addend

    def copy_from(self, source: "Blob", copy_diff: bool = False, reshape: bool = False) -> None:
        """Copy the data of `source`, or else its diff. Another shape is an error, unless `reshape` is set."""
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
        """The bytes of a BlobProto, as in a `.binaryproto` file."""
        return blob_proto.encode(self.cpu_data(), self.cpu_diff() if write_diff else None)

    @classmethod
    def _from_proto(cls, proto: bytes, dtype: DTypeLike = "float32", device: Any = None) -> Self:
        """A Blob from the bytes of a BlobProto, such as a mean file's."""
        return cls(dtype=dtype, device=device)._load(proto)

    def _load(self, proto: bytes, reshape: bool = True) -> Self:
        """Take the values of a BlobProto, and its shape unless `reshape` is False."""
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
        # Nothing stops the consumer from writing, so the other side becomes stale.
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
        """An array to write and one to read, where the target's head is, or the source's if it has none."""
        leader = source if target.head is SyncedHead.UNINITIALIZED else target
        if (gpu := gpu_of(leader)) and join(target, gpu) and join(source, gpu):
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
        # Where the size allows, the Blobs that share this memory see the new array too.
        return self._data if array.nbytes == self._data.size() else self._allocate()


def swap_in(blob: Blob, array: Any) -> None:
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


def _whole_numbers(arguments: tuple[Any, ...]) -> Dims:
    """From `f(1, 2)` or `f((1, 2))`."""
    one = arguments[0] if len(arguments) == 1 else None
    numbers = one if isinstance(one, Iterable) and np.iterable(one) else arguments
    try:
        return tuple(map(operator.index, numbers))
    except TypeError:
        raise ValueError(f"expected whole numbers, not {numbers!r}") from None
