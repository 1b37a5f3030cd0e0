"""Pickling for another process, with the contents of arrays kept out of the pickle."""

import io
import operator
import os
import pickle
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from headrace.dependencies import is_users_class, namespace_of
from headrace.memory.arena import SMALL_BYTES
from headrace.memory.region import Bytes, Region, Regions, anonymous_file, growing_file
from headrace.runtime.chunk import from_columns, is_tensor
from headrace.runtime.step import Result
from headrace.workers.overlay import class_of, token_of

Spans = list[tuple[int, int]]
"""The offset and size of each array's bytes."""
Parcel = tuple[bytes, list[Bytes]]
"""A pickle and its arrays' bytes, for a machine that shares no memory with this one."""

# These pickle by name. Without this shortcut, cloudpickle looks each one up in its module every time.
_IN_EVERY_MESSAGE = frozenset(
    map(id, [from_columns, Result, slice, np.dtype, np.empty(0).__reduce_ex__(5)[0]])
)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Turns arrays and CPU tensors into contiguous arrays, whose bytes can stay out of the pickle."""

    def __init__(self, inline: Callable[[Bytes], bool]) -> None:
        """An array stays in the pickle if `inline` returns True for its bytes."""
        self._file = io.BytesIO()
        self._buffers = buffers = list[Bytes]()

        def sort(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if inline(array):
                return True
            buffers.append(array)
            return False

        super().__init__(self._file, protocol=5, buffer_callback=sort)

    def parcel(self, value: Any) -> Parcel:
        self.dump(value)
        return self._file.getvalue(), self._buffers

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is np.ndarray and value.flags.c_contiguous) or id(value) in _IN_EVERY_MESSAGE:
            return NotImplemented
        if kind is np.ndarray or kind is np.memmap:
            return np.asarray(value, order="C").__reduce_ex__(5)
        if is_tensor(kind) and kind.__name__ == "Tensor" and not vars(value):
            try:
                return _tensor, (value.numpy(),)
            except (TypeError, RuntimeError):  # NumPy cannot represent this tensor.
                return _as_bytes(value) or NotImplemented
        if kind is types.CodeType and value.co_filename:  # cloudpickle drops the file's name.
            restore = operator.methodcaller("replace", co_filename=value.co_filename)
            return restore, (value.replace(co_filename=""),)
        if issubclass(kind, type) and is_users_class(value) and (token := token_of(value)):
            return class_of, (token,)
        if hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__") and is_users_class(kind):
            # Pickle would look up `__setstate__` on the empty object, where `__getattr__` often fails.
            reduced = value.__reduce_ex__(5)
            return (*reduced, set_attributes) if len(reduced) == 5 else reduced
        return super().reducer_override(value)


def _as_bytes(tensor: Any) -> Any:
    """For bfloat16 and float8. torch would pickle a view's whole storage, and cannot unpickle float8."""
    import torch

    if tensor.is_floating_point() and tensor.numel() and not (tensor.requires_grad or tensor.is_nested):
        with suppress(TypeError, RuntimeError):  # The tensor is sparse, or on a GPU.
            return _from_bytes, (
                tensor.flatten().contiguous().view(torch.uint8).numpy(),
                tensor.dtype,
                tensor.shape,
            )
    return None


def _from_bytes(data: Bytes, dtype: Any, shape: Any) -> Any:
    return _tensor(data).view(dtype).reshape(shape)


def _tensor(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)


def set_attributes(value: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes is value:  # A dict that is its own `__dict__`.
        slots = {"__dict__": value, **slots}
    elif attributes:
        namespace_of(value).update(attributes)
    for name, each in slots.items():
        object.__setattr__(value, name, each)


def pack(value: Any, arena: Regions, allocate: Callable[[list[int]], Sequence[Bytes]]) -> tuple[bytes, Spans]:
    """Pickle `value`. Its arrays stay where they are in `arena`, or are copied to blocks from `allocate`."""
    pickler = Pickler(lambda array: len(array) < SMALL_BYTES and arena.offset_of(array) is None)
    payload, buffers = pickler.parcel(value)
    offsets: list[Any] = list(map(arena.offset_of, buffers))
    if outside := [index for index, offset in enumerate(offsets) if offset is None]:
        for index, block in zip(outside, allocate([len(buffers[index]) for index in outside]), strict=True):
            block[:] = buffers[index]
            offsets[index] = arena.offset_of(block)
    return payload, list(zip(offsets, map(len, buffers), strict=True))


def unpack(payload: bytes, spans: Spans, view: Callable[[int, int], Bytes]) -> Any:
    return pickle.loads(payload, buffers=[view(*span) for span in spans])


def wrap(value: Any) -> Parcel:
    return Pickler(lambda array: len(array) < SMALL_BYTES).parcel(value)


def unwrap(parcel: Parcel, *, copy: bool = True) -> Any:
    """With `copy`, the arrays are writable even if the parcel's buffers are not."""
    payload, buffers = parcel
    return pickle.loads(payload, buffers=[buffer.copy() for buffer in buffers] if copy else buffers)


def write_program(parcel: Parcel) -> tuple[int, Spans]:
    """Write pickled functions and data sets to a file in memory, which all the workers map."""
    payload, buffers = parcel
    descriptor, spans = anonymous_file("program"), []
    try:
        with growing_file(), open(descriptor, "wb", closefd=False) as file:
            for buffer in [payload, *buffers]:
                file.write(bytes(-file.tell() % 64))
                spans.append((file.tell(), file.write(buffer)))  # type: ignore[arg-type]
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, spans


def read_program(descriptor: int, spans: Spans) -> Any:
    region = Region(descriptor, private=True)  # Copy on write: a change stays in the worker that made it.
    return unpack(region.view(*spans[0]).tobytes(), spans[1:], region.view)
