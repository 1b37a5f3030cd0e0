"""What the CPU kernels need and Numba lacks: raw pointers, C calls and four-lane arithmetic."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_LANES = ir.VectorType(ir.FloatType(), 4)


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


@intrinsic
def blend_pixel(_: Any, target: Any, source: Any, step: Any, weights: Any, taps: Any) -> Any:
    """Write four floats at `target`: the weighted sum of `taps` pixels that lie `step` bytes apart.

    All are addresses. The sum is unrolled, so `taps` must be a literal. Neither LLVM vectoriser finds this.
    """
    if not isinstance(taps, types.IntegerLiteral):
        return None

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        target, source, step, weights, _ = arguments
        total = None
        for tap in range(taps.literal_value):
            term = _weighted(builder, source, step, weights, ir.IntType(64)(tap))
            total = term if total is None else builder.fadd(total, term)
        builder.store(total, builder.inttoptr(target, _LANES.as_pointer()), align=4)

    return types.void(*[types.int64] * 4, taps), generate


@intrinsic
def add_to_pixel(_: Any, target: Any, source: Any, step: Any, weights: Any, tap: Any) -> Any:
    """Add one more tap to what `blend_pixel` wrote."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        lanes = builder.inttoptr(arguments[0], _LANES.as_pointer())
        term = _weighted(builder, *arguments[1:])
        builder.store(builder.fadd(builder.load(lanes, align=4), term), lanes, align=4)

    return types.void(*[types.int64] * 5), generate


def _weighted(builder: Any, source: Any, step: Any, weights: Any, tap: Any) -> Any:
    address = builder.add(source, builder.mul(step, tap))
    pixel = builder.load(builder.inttoptr(address, _LANES.as_pointer()), align=4)
    weight = builder.load(builder.gep(builder.inttoptr(weights, ir.FloatType().as_pointer()), [tap]))
    first = builder.insert_element(_LANES(ir.Undefined), weight, ir.IntType(32)(0))
    spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 4)([0] * 4))
    return builder.fmul(pixel, spread)
