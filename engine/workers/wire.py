"""Pickling for another process, with the contents of arrays kept out of the pickle."""

import io
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from headrace.channels.chunk import Chunk, is_tensor
from headrace.memory.arena import SMALL_BYTES
from headrace.memory.region import Bytes, Region, address_of, anonymous_file
from headrace.workers.job import Result

Spans = list[tuple[int, int]]
"""The offset and size of each array's bytes."""
Parcel = tuple[bytes, list[Bytes]]
"""A pickle and its arrays' bytes, for a machine that shares no memory with this one."""

# These go by name. To find that out, cloudpickle would look each one up in its module, on every trip.
_IN_EVERY_MESSAGE = frozenset(map(id, [Chunk, Result, slice, np.dtype, np.empty(0).__reduce_ex__(5)[0]]))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Makes every array and CPU tensor into a contiguous array, whose bytes pickle can hand over whole."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is np.ndarray and value.flags.c_contiguous) or id(value) in _IN_EVERY_MESSAGE:
            return NotImplemented
        if kind is np.ndarray or kind is np.memmap:
            return np.asarray(value, order="C").__reduce_ex__(5)
        if is_tensor(kind) and kind.__name__ == "Tensor":
            try:
                return _tensor, (value.numpy(),)
            except (TypeError, RuntimeError):  # NumPy has no such array, so torch pickles it.
                return NotImplemented
        if kind is types.CodeType and value.co_filename:  # cloudpickle drops it, and tracebacks need it.
            restore = operator.methodcaller("replace", co_filename=value.co_filename)
            return restore, (value.replace(co_filename=""),)
        return super().reducer_override(value)


class _ReplyPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Sent back by value, a class of the script's would have its methods replaced by copies.
        if isinstance(value, type) and value.__module__ == "__main__":
            return _from_main, (value.__qualname__, cloudpickle.dumps(value))
        return super().reducer_override(value)


class _ProgramPickler(_Pickler):
    def __init__(self, mapped: set[str], *arguments: Any, **options: Any) -> None:
        """It adds to `mapped` the files that travel by their paths."""
        super().__init__(*arguments, **options)
        self._mapped = mapped

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            root = value
            while isinstance(root.base, np.ndarray):
                root = root.base
            if isinstance(root, np.memmap) and root.mode != "c" and os.path.exists(root.filename or ""):
                offset = root.offset + address_of(value) - address_of(root)
                mode = "r" if root.mode == "r" else "r+"
                self._mapped.add(str(root.filename))
                return _mapped, (root.filename, mode, offset, value.shape, value.dtype, value.strides)
        return super().reducer_override(value)


def _tensor(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)


def _from_main(name: str, by_value: bytes) -> Any:
    return getattr(sys.modules["__main__"], name, None) or pickle.loads(by_value)


def _mapped(path: str, mode: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, mode), offset, strides)


def _dump(pickler: Callable[..., _Pickler], value: Any, inline: Callable[[Bytes], bool]) -> Parcel:
    file, buffers = io.BytesIO(), []

    def sort(buffer: pickle.PickleBuffer) -> bool:
        array = np.frombuffer(buffer.raw(), np.uint8)
        if inline(array):
            return True
        buffers.append(array)
        return False

    pickler(file, protocol=5, buffer_callback=sort).dump(value)
    return file.getvalue(), buffers


def pack(
    value: Any, region: Region, allocate: Callable[[list[int]], Sequence[Bytes]], *, reply: bool = False
) -> tuple[bytes, Spans]:
    """Pickle `value`. Its arrays stay where they are in `region`, or are copied to blocks from `allocate`."""
    payload, buffers = _dump(
        _ReplyPickler if reply else _Pickler,
        value,
        inline=lambda array: len(array) < SMALL_BYTES and region.offset_of(array) is None,
    )
    outside = [index for index, array in enumerate(buffers) if region.offset_of(array) is None]
    if outside:
        for index, block in zip(outside, allocate([len(buffers[index]) for index in outside]), strict=True):
            block[:] = buffers[index]
            buffers[index] = block
    return payload, [(address_of(array) - region.address, len(array)) for array in buffers]


def unpack(payload: bytes, spans: Spans, view: Callable[[int, int], Bytes]) -> Any:
    return pickle.loads(payload, buffers=[view(*span) for span in spans])


def wrap(value: Any, *, reply: bool = False) -> Parcel:
    return _dump(_ReplyPickler if reply else _Pickler, value, inline=lambda array: len(array) < SMALL_BYTES)


def unwrap(parcel: Parcel, *, copy: bool = True) -> Any:
    """Copied, its arrays can be written even if the parcel's cannot."""
    payload, buffers = parcel
    return pickle.loads(payload, buffers=[buffer.copy() for buffer in buffers] if copy else buffers)


def wrap_program(program: Any) -> tuple[Parcel, set[str]]:
    """Functions and data sets, and the paths of the memmaps among them."""
    mapped: set[str] = set()
    return _dump(partial(_ProgramPickler, mapped), program, inline=lambda array: not len(array)), mapped


def write_program(program: Any) -> tuple[int, Spans]:
    """Pickle functions and data sets into a file that all the workers map, and so share."""
    payload, buffers = wrap_program(program)[0]
    descriptor, spans = anonymous_file("program"), []
    with open(descriptor, "wb", closefd=False) as file:
        for buffer in [payload, *buffers]:
            file.write(bytes(-file.tell() % 64))
            spans.append((file.tell(), file.write(buffer)))  # type: ignore[arg-type]
    return descriptor, spans


def read_program(descriptor: int, spans: Spans) -> Any:
    region = Region(descriptor, private=True)  # Copy on write: a change stays in the worker that made it.
    return unpack(region.view(*spans[0]).tobytes(), spans[1:], region.view)
