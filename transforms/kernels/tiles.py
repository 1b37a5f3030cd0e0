"""Vector arithmetic on a tile: eight neighbouring pixels, by up to eight of their channels.

LLVM's vectorisers give up on rows as short as a thumbnail's, and on most changes of layout. So a tile is
loaded as a few contiguous runs, put in the target's order by shuffles, and stored as runs again.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox
from numba.np.numpy_support import from_dtype

from headrace.formats.native import fetch_line, stream_store

PIXELS, MOST_CHANNELS = 8, 8
ALIGNMENT = 4 * PIXELS
_AHEAD_BYTES = 4096  # A store waits for its line to be read, so that is asked for this long before.

# What is contiguous in a tile: all of it, each channel's pixels, each pixel's channels, or nothing.
PACKED, PLANES, SPACED, SCATTERED = "packed", "planes", "spaced", "scattered"

_BYTE, _INT, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_LANES = ir.VectorType(_INT, PIXELS)

Place = tuple[int, int]
"""A pixel and a channel, within a tile."""


class Tiling(types.Opaque):  # type: ignore[misc]
    """A tile's channels, the dtype and layout of its source and target, and whether it has a mean.

    If it `streams`, each tile's target must be contiguous float32, at a multiple of ALIGNMENT.

    It is its own Numba type, so a kernel that takes one is compiled, and cached, for just that case.
    """

    def __init__(
        self, channels: int, source: tuple[Any, str], target: tuple[Any, str], mean: bool, streams: bool
    ) -> None:
        self.channels, self.mean, self.streams = channels, mean, streams
        self.source, self.target = ((from_dtype(dtype), layout) for dtype, layout in (source, target))
        super().__init__(f"Tiling{channels, self.source, self.target, mean, streams}")


typeof_impl.register(Tiling)(lambda tiling, _: tiling)
register_model(Tiling)(models.OpaqueModel)
unbox(Tiling)(lambda _, __, unboxer: NativeValue(unboxer.context.get_dummy_value()))


@intrinsic
def channels_at(_: Any, tiling: Any, address: Any) -> Any:
    """A float32 for each of the tile's channels, as a tuple, which stays in registers."""
    result = types.UniTuple(types.float32, tiling.channels)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[1], context.get_value_type(result).as_pointer()))

    return result(tiling, types.int64), generate


@intrinsic(prefer_literal=True)
def copy_tile(
    _: Any, tiling: Any, direction: Any, source: Any, mean: Any, gain: Any, bias: Any, target: Any
) -> Any:
    """Store `(source - mean) * gain + bias`. Bytes that stay bytes are only moved.

    `direction` is a literal: 1 for a tile, -1 for a tile in mirror image, and 0 for a single pixel.
    `source`, `mean` and `target` are each an address, and the bytes to the next pixel and the next channel.
    `mean` is float32 planes, and is read only if the tiling has one.
    """
    if not isinstance(direction, types.IntegerLiteral):
        return None
    pixels = PIXELS if direction.literal_value else 1
    stores = _registers(tiling.target[1], pixels, tiling.channels)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        source_at, mean_at, gains, biases, target_at = arguments[2:]
        item, layout = context.get_value_type(tiling.source[0]), tiling.source[1]
        tile = _load(builder, source_at, item, _runs(layout, pixels, tiling.channels))
        means = (
            _load(builder, mean_at, _FLOAT, _runs(PLANES, pixels, tiling.channels)) if tiling.mean else None
        )
        for run in stores:
            places = [(pixels - 1 - x if direction.literal_value < 0 else x, c) for x, c in run]
            values = tile(places)
            if tiling.target[0] == types.float32:
                if item == _BYTE:
                    values = builder.uitofp(values, ir.VectorType(_FLOAT, len(run)))
                if means:
                    values = builder.fsub(values, means(places))
                values = builder.fmul(values, _spread(builder, gains, run))
                values = builder.fadd(values, _spread(builder, biases, run))
            place = _pointer(builder, target_at, run[0], values.type)
            if tiling.streams:
                stream_store(builder, values, place, ALIGNMENT if pixels == PIXELS else 4)
            else:
                builder.store(values, place, align=1)
                if pixels == PIXELS:
                    ahead = builder.add(builder.ptrtoint(place, _LONG), _LONG(_AHEAD_BYTES))
                    fetch_line(builder, ahead, to_write=True)

    return types.void(tiling, direction, source, mean, gain, bias, target), generate


@intrinsic
def streams(_: Any, tiling: Any) -> Any:
    """`tiling.streams`, as a constant."""
    return types.boolean(tiling), lambda *_: ir.IntType(1)(tiling.streams)


@intrinsic
def new_sums(_: Any, tiling: Any) -> Any:
    """Zeroed lanes for `add_tile`, which LLVM keeps in registers: sums, and sums of squares."""
    result = types.UniTuple(types.UniTuple(types.voidptr, tiling.channels), 2)

    def generate(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        def slots() -> Any:
            zeroed = [cgutils.alloca_once_value(builder, _LANES(None)) for _ in range(tiling.channels)]
            return cgutils.pack_array(builder, [builder.bitcast(slot, cgutils.voidptr_t) for slot in zeroed])

        return cgutils.pack_array(builder, [slots(), slots()])

    return result(tiling), generate


@intrinsic
def add_tile(_: Any, tiling: Any, sums: Any, source: Any, skip: Any) -> Any:
    """Add a tile of bytes, and their squares, but for its first `skip` pixels."""
    shape = tiling.source[1], PIXELS, tiling.channels

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        tile = _load(builder, arguments[2], _BYTE, _runs(*shape))
        skips = _vector(builder, [builder.trunc(arguments[3], _INT)] * PIXELS)
        totals, squares = (_slots(builder, slots) for slots in cgutils.unpack_tuple(builder, arguments[1]))
        for places, total, square in zip(_registers(*shape), totals, squares, strict=True):
            kept = builder.icmp_signed(">=", _LANES([x for x, _ in places]), skips)
            values = builder.select(kept, builder.zext(tile(places), _LANES), _LANES(None))
            builder.store(builder.add(builder.load(total), values), total)
            builder.store(builder.add(builder.load(square), builder.mul(values, values)), square)

    return types.void(tiling, sums, source, types.int64), generate


@intrinsic
def take_sums(_: Any, tiling: Any, sums: Any) -> Any:
    """Each channel's total in one half of `new_sums`, which starts again from zero."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        totals = [_LANES(None)] * tiling.channels
        registers = _registers(tiling.source[1], PIXELS, tiling.channels)
        for places, slot in zip(registers, _slots(builder, arguments[1]), strict=True):
            values = builder.load(slot)
            builder.store(_LANES(None), slot)
            for channel in {c for _, c in places}:
                own = builder.and_(values, _LANES([-(c == channel) for _, c in places]))
                totals[channel] = builder.add(totals[channel], own)
        name = f"llvm.vector.reduce.add.v{PIXELS}i32"
        add = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_LANES]), name)
        return cgutils.pack_array(builder, [builder.call(add, [total]) for total in totals])

    return types.UniTuple(types.uint32, tiling.channels)(tiling, sums), generate


def _slots(builder: Any, slots: Any) -> list[Any]:
    return [builder.bitcast(slot, _LANES.as_pointer()) for slot in cgutils.unpack_tuple(builder, slots)]


def _registers(layout: str, pixels: int, channels: int) -> list[list[Place]]:
    """The tile in its own order, eight items at a time. Across a loop, LLVM takes odd lengths apart."""
    places = [place for run in _runs(layout, pixels, channels) for place in run]
    length = pixels if layout == PLANES else PIXELS
    return [places[start : start + length] for start in range(0, len(places), length)]


def _runs(layout: str, pixels: int, channels: int) -> list[list[Place]]:
    if layout == PLANES:
        return [[(x, c) for x in range(pixels)] for c in range(channels)]
    places = [(x, c) for x in range(pixels) for c in range(channels)]
    length = {PACKED: len(places), SPACED: channels, SCATTERED: 1}[layout]
    return [places[start : start + length] for start in range(0, len(places), length)]


def _load(builder: Any, at: Any, item: Any, runs: list[list[Place]]) -> Callable[[list[Place]], Any]:
    """Load a tile. The result gives a vector of any of its places."""
    kind = ir.VectorType(item, len(runs[0]))
    parts = [builder.load(_pointer(builder, at, run[0], kind), align=1) for run in runs]
    while len(parts) > 1:  # A shuffle joins two vectors of one length.
        both = _indices(range(2 * parts[0].type.count))
        parts += [parts[0].type(ir.Undefined)] * (len(parts) % 2)
        parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    loaded = [place for run in runs for place in run]
    return lambda places: _pick(builder, parts[0], map(loaded.index, places))


def _pointer(builder: Any, at: Any, place: Place, kind: Any) -> Any:
    address, *steps = cgutils.unpack_tuple(builder, at)
    for step, count in zip(steps, place, strict=True):
        address = builder.add(address, builder.mul(step, _LONG(count)))
    return builder.inttoptr(address, kind.as_pointer())


def _spread(builder: Any, per_channel: Any, places: list[Place]) -> Any:
    return _vector(builder, [builder.extract_value(per_channel, channel) for _, channel in places])


def _vector(builder: Any, items: list[Any]) -> Any:
    vector = ir.VectorType(items[0].type, len(items))(ir.Undefined)
    for lane, item in enumerate(items):
        vector = builder.insert_element(vector, item, _INT(lane))
    return vector


def _pick(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector.type(ir.Undefined), _indices(lanes))


def _indices(lanes: Any) -> Any:
    listed = list(lanes)
    return ir.VectorType(_INT, len(listed))(listed)
