"""What Numba kernels need and Numba lacks: raw pointers and C calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from headrace.formats.kernel_cache import KernelCache


def kernel(fn: Callable[..., Any], *, nogil: bool = True) -> Any:
    """Compile a function that Python calls. It runs without the GIL, and its machine code is kept on disk."""
    compiled = njit(fn, nogil=nogil, error_model="numpy")
    compiled._cache = KernelCache(fn)  # Numba's public settings would move the user's own kernels too.
    return compiled


brief_kernel = partial(kernel, nogil=False)
"""Compile a function that takes less time than it would to give up the GIL and get it back."""

helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
"""Compile a function that only kernels call. It is inlined."""


def callback(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function that a C library calls at its `address`. Its machine code is kept on disk."""

    def decorate(fn: Callable[..., Any]) -> Any:
        compiled: Any = CFunc(fn, (signature.args, signature.return_type), {}, {})
        compiled._cache = KernelCache(fn)
        compiled.compile()
        return compiled

    return decorate


_ROWS_AHEAD = 16  # Scattered small rows each miss the CPU's cache, so `gather` asks for them this early.
STREAMED_BYTES = 4 << 20
"""A larger result would be evicted from the CPU's caches before it was read. It is written with
non-temporal ("streaming") stores, which do not first read the memory that they replace."""


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to items of the type `like`, or of that array's. Indexing it checks nothing."""
    result = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, like), generate


@intrinsic
def keep_alive(_: Any, arrays: Any) -> Any:
    """Does nothing. Numba frees an array after its last use, and using its address does not count."""
    return types.void(arrays), lambda *_: None


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers, and return its result's register.

    A kernel that held a ctypes function instead could not be cached on disk.
    """

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        word = ir.IntType(64)
        callee = builder.inttoptr(values[0], ir.FunctionType(word, [word] * len(arguments)).as_pointer())
        items = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        words = [context.cast(builder, *pair, types.int64) for pair in zip(items, arguments, strict=True)]
        return builder.call(callee, words)

    return types.int64(types.int64, arguments), generate


def fetch_line(builder: Any, address: Any, *, to_write: bool = False) -> None:
    """Emit a prefetch of the cache line at `address`, which need not be valid."""
    word, place = ir.IntType(32), builder.inttoptr(address, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [place.type, word, word, word])
    instruction = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(instruction, [place, word(int(to_write)), word(3), word(1)])  # Into every cache, as data.


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """`fetch_line`, for a kernel that is about to read."""
    return types.void(types.int64), lambda _, builder, __, arguments: fetch_line(builder, arguments[0])


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """`memcpy`, between addresses."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def stream_store(builder: Any, value: Any, place: Any, align: int) -> None:
    """Emit a non-temporal store. The kernel must end with `end_streams`."""
    store = builder.store(value, place, align=align)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@intrinsic
def end_streams(_: Any) -> Any:
    """A memory fence. Without it, another core could see later stores before the non-temporal ones."""

    def generate(_: Any, builder: Any, __: Any, ___: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


def _streamer(size: int) -> Any:
    """An intrinsic that copies `size` bytes to an address that is a multiple of `size`, past the caches."""

    def stream(_: Any, target: Any, source: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
            kind = ir.VectorType(ir.IntType(32), size // 4).as_pointer()
            to, origin = (builder.inttoptr(address, kind) for address in arguments)
            stream_store(builder, builder.load(origin, align=1), to, size)

        return types.void(types.int64, types.int64), generate

    return intrinsic(stream)


_stream_16, _stream_64 = _streamer(16), _streamer(64)


@helper
def copy_row(target: int, source: int, size: int, total: int, following: int) -> None:
    """Copy a part of a result of `total` bytes, and fetch the `following` source. Then call `end_streams`."""
    if total <= STREAMED_BYTES or (target | size) & 15:
        copy_bytes(target, source, size)
    elif (target | size) & 63:
        for at in range(0, size, 16):
            prefetch(following + at)
            _stream_16(target + at, source + at)
    else:
        for at in range(0, size, 64):
            prefetch(following + at)
            _stream_64(target + at, source + at)


@kernel
def pad(values: int, bounds: Any, padding: Any, column: Any) -> None:
    """Fill each row of `column` from the address `values`, and the rest of it from `padding`."""
    width = column.shape[1] * column.itemsize
    for row in range(len(column)):
        to, size = (
            np.int64(column.ctypes.data) + row * width,
            (bounds[row + 1] - bounds[row]) * column.itemsize,
        )
        copy_bytes(to, values + bounds[row] * column.itemsize, size)
        copy_bytes(to + size, np.int64(padding.ctypes.data) + size, width - size)


@kernel
def gather(target: int, sources: Any, starts: Any, ends: Any, total: int) -> int:
    """Copy `end - start` bytes from each address, back to back into a result of `total` bytes.

    Returns the address after the last byte.
    """
    for row in range(len(sources)):
        size = ends[row] - starts[row]
        prefetch(sources[min(row + _ROWS_AHEAD, len(sources) - 1)])
        copy_row(target, sources[row], size, total, sources[min(row + 1, len(sources) - 1)])
        target += size
    end_streams()
    return target
