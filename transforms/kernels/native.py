"""Four-lane arithmetic for the CPU kernels, which Numba lacks."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_LANES = ir.VectorType(ir.FloatType(), 4)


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
