"""What Numba kernels need and Numba lacks: raw pointers and C calls."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

kernel = njit(nogil=True, cache=True, error_model="numpy")
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
"""For a function that only kernels call."""


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to the items of the array `like`. Indexing it checks nothing."""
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
