"""Vector arithmetic on a tile: eight neighbouring pixels, by up to eight of their channels.

LLVM's vectorisers do poorly on lines as short as a thumbnail's, and on most changes of layout. So a tile is
loaded as a few contiguous runs, shuffled into the target's order, and stored as runs again.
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
_AHEAD_BYTES = 4096  # A store waits for its cache line to be read, so prefetch the target this far ahead.

# What is contiguous in a tile: all of it, each channel's pixels, each pixel's channels, or nothing.
PACKED, PLANES, SPACED, SCATTERED = "packed", "planes", "spaced", "scattered"

_BYTE, _INT, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()

Place = tuple[int, int]
"""A pixel and a channel, within a tile."""


class Tiling(types.Opaque):  # type: ignore[misc]
    """A tile's channels, the dtype and layout of its source and target, and whether it has a mean.

    Non-temporal stores need each tile's target to be contiguous float32, at a multiple of ALIGNMENT.

    Each instance is its own Numba type, so a kernel that takes one is compiled and cached for just that case.
    """

    def __init__(
        self, channels: int, source: tuple[Any, str], target: tuple[Any, str], mean: bool, nontemporal: bool
    ) -> None:
        self.channels, self.mean, self.nontemporal = channels, mean, nontemporal
        self.source, self.target = ((from_dtype(dtype), layout) for dtype, layout in (source, target))
        super().__init__(f"Tiling{channels, self.source, self.target, mean, nontemporal}")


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
            if tiling.nontemporal:
                stream_store(builder, values, place, ALIGNMENT if pixels == PIXELS else 4)
            else:
                builder.store(values, place, align=1)
                if pixels == PIXELS:
                    ahead = builder.add(builder.ptrtoint(place, _LONG), _LONG(_AHEAD_BYTES))
                    fetch_line(builder, ahead, to_write=True)

    return types.void(tiling, direction, source, mean, gain, bias, target), generate


@intrinsic
def is_nontemporal(_: Any, tiling: Any) -> Any:
    """`tiling.nontemporal`, as a constant."""
    return types.boolean(tiling), lambda *_: ir.IntType(1)(tiling.nontemporal)


def _registers(layout: str, pixels: int, channels: int) -> list[list[Place]]:
    """The tile's places in stored order, in groups of eight. LLVM splits vectors of other lengths."""
    places = [place for run in _runs(layout, pixels, channels) for place in run]
    length = pixels if layout == PLANES else PIXELS
    return [places[start : start + length] for start in range(0, len(places), length)]


def _runs(layout: str, pixels: int, channels: int) -> list[list[Place]]:
    """The tile's places, grouped into runs that are contiguous in memory."""
    if layout == PLANES:
        return [[(x, c) for x in range(pixels)] for c in range(channels)]
    places = [(x, c) for x in range(pixels) for c in range(channels)]
    length = {PACKED: len(places), SPACED: channels, SCATTERED: 1}[layout]
    return [places[start : start + length] for start in range(0, len(places), length)]


def _load(builder: Any, at: Any, item: Any, runs: list[list[Place]]) -> Callable[[list[Place]], Any]:
    """Load a tile, and return a function that gathers any of its places into a vector."""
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
