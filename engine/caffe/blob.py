"""Caffe's Blob: an array of data and one of gradients, each on the host or on a device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace import Error
from headrace.caffe import blob_proto
from headrace.caffe.storage import Storage
from headrace.caffe.synced_memory import SyncedHead, SyncedMemory, gpu_of, join

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class _FromProto:
    # A plain classmethod would let Caffe's `blob.from_proto(...)` quietly leave the blob as it was.
    def __get__(self, blob: "Blob | None", kind: "type[Blob]") -> "Callable[..., Blob]":
        return kind._from_proto if blob is None else blob._load


class Blob(Storage):
    """`data` and `diff`: two arrays of one shape, in float32 or float64, that start as zeros.

    The shape is numbers or one sequence. Each array is in a `SyncedMemory`, which explains `device`.
    Arithmetic runs on the side that has the newest values.
    """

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
