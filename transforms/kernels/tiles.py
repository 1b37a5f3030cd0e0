"""Vector arithmetic on a tile: eight or sixteen neighbouring pixels, by up to eight of their channels.

LLVM's vectorisers do poorly on lines as short as a thumbnail's, and on most changes of layout. So a tile is
loaded as a few contiguous runs, shuffled into the target's order, and stored as runs again.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox
from numba.np.numpy_support import from_dtype

from headrace.formats.columns import Ints
from headrace.formats.native import fetch_line, helper, prefetch, stream_store

PIXELS, MOST_CHANNELS = 8, 8
ALIGNMENT = 4 * PIXELS
_AHEAD_BYTES = 4096  # A store waits for its cache line to be read, so prefetch the target this far ahead.

# What is contiguous in a tile: all of it, each channel's pixels, each pixel's channels, or nothing.
PACKED, PLANES, SPACED, SCATTERED = "packed", "planes", "spaced", "scattered"

_BYTE, _INT, _LONG, _FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()

Place = tuple[int, int]
"""A pixel and a channel, within a tile."""

Tile = Callable[[list[Place]], Any]
"""Emits the instructions that gather some places of a tile into a vector."""


class Tiling(types.Opaque):  # type: ignore[misc]
    """A tile's channels, the dtype and layout of its source and target, and whether it has a mean.

    Non-temporal stores need each tile's target to be contiguous float32, at a multiple of ALIGNMENT.

    Each instance is its own Numba type, so a kernel that takes one is compiled and cached for just that case.
    """

    def __init__(
        self, channels: int, source: tuple[Any, str], target: tuple[Any, str], mean: bool, nontemporal: bool
    ) -> None:
        self.channels, self.mean, self.nontemporal = channels, mean, nontemporal
        self.lanes = 1 << (channels - 1).bit_length()  # The shortest vector that holds a pixel.
        self.source, self.target = ((from_dtype(dtype), layout) for dtype, layout in (source, target))
        super().__init__(f"Tiling{channels, self.source, self.target, mean, nontemporal}")


typeof_impl.register(Tiling)(lambda tiling, _: tiling)
register_model(Tiling)(models.OpaqueModel)
unbox(Tiling)(lambda _, __, unboxer: NativeValue(unboxer.context.get_dummy_value()))
tiling_of = functools.cache(Tiling)


def kinds_of(source: Any, steps: Ints, target: Any, planar: bool, channels: int) -> list[tuple[Any, str]]:
    """The dtype and the layout of a tiling's source and of its target."""
    pair = (target.itemsize, 0) if planar else (channels * target.itemsize, target.itemsize)
    return [_kind(source, channels, steps.tolist()), _kind(target, channels, [pair])]


def _kind(dtype: Any, channels: int, steps: list[Any]) -> tuple[Any, str]:
    """The dtype, and the most contiguous tile layout that all these steps fit."""
    size = dtype.itemsize
    if all(across == size for across, _ in steps):
        return dtype, PLANES
    if any(deep != size for _, deep in steps):
        return dtype, SCATTERED
    packed = channels <= MOST_CHANNELS and all(across == channels * size for across, _ in steps)
    return dtype, PACKED if packed else SPACED


@helper
def along(place: Any, x: int) -> Any:
    """Move `x` pixels along. A place is an address, and the bytes to the next pixel and the next channel."""
    return place[0] + x * place[1], place[1], place[2]


@helper
def fetch(place: Any, ahead: int, channels: int) -> None:
    for channel in range(channels):
        prefetch(place[0] + channel * place[2] + ahead)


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

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        source_at, mean_at, gains, biases, target_at = arguments[2:]
        item, layout = context.get_value_type(tiling.source[0]), tiling.source[1]
        tile = _load(builder, source_at, item, _runs(layout, pixels, tiling.channels))
        means = (
            _load(builder, mean_at, _FLOAT, _runs(PLANES, pixels, tiling.channels)) if tiling.mean else None
        )

        def values_at(run: list[Place]) -> Any:
            places = [(pixels - 1 - x if direction.literal_value < 0 else x, c) for x, c in run]
            return builder.fsub(_floats(builder, tile(places)), means(places)) if means else tile(places)

        _store(builder, tiling, pixels, values_at, gains, biases, target_at)

    return types.void(tiling, direction, source, mean, gain, bias, target), generate


@intrinsic(prefer_literal=True)
def blend_rows(
    _: Any, tiling: Any, pixels: Any, source: Any, pitch: Any, taps: Any, weights: Any, row: Any
) -> Any:
    """Store in `row`, as packed float32, the weighted sum of `taps` tiles that lie `pitch` bytes apart.

    `pixels` is a literal power of two. `source`, `weights` and `row` are places as in `copy_tile`, with a tap
    for a channel in `weights`.
    """
    if not isinstance(pixels, types.IntegerLiteral):
        return None
    shape, layout = (pixels.literal_value, tiling.channels), tiling.source[1]
    runs = _registers(PLANES if layout == PLANES else PACKED, *shape)  # Shuffle the sum, not each term.

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        source_at, pitch, taps, weights_at, row_at = arguments[2:]
        item = context.get_value_type(tiling.source[0])

        def terms(tap: Any, weight_at: Any) -> list[Any]:
            line = builder.add(builder.extract_value(source_at, 0), builder.mul(tap, pitch))
            tile = _load(builder, builder.insert_value(source_at, line, 0), item, _runs(layout, *shape))
            weight = _read_floats(builder, weight_at, 1)
            return [
                builder.fmul(_floats(builder, tile(run)), _pick(builder, weight, [0] * len(run)))
                for run in runs
            ]

        tile = _joined(builder, _sum(builder, taps, weights_at, terms), runs)
        for run in _registers(PACKED, *shape):
            values = tile(run)
            builder.store(values, _pointer(builder, row_at, run[0], values.type), align=1)

    return types.void(tiling, pixels, source, types.int64, types.int64, weights, row), generate


@intrinsic(prefer_literal=True)
def blend_columns(
    _: Any,
    tiling: Any,
    pixels: Any,
    row: Any,
    offsets: Any,
    taps: Any,
    weights: Any,
    affine: Any,
    target: Any,
) -> Any:
    """Store `x * affine[0] + affine[1]`, where a pixel of `x` is the weighted sum of `taps` pixels of a row.

    `row` is the address of packed float32. `offsets` is the address of an int64 for each pixel: the bytes
    from `row` to its first term. A pixel fills `tiling.lanes` lanes, and has its weight in each of them.
    Spare lanes read on into the next pixel, and are dropped. The rest is as in `blend_rows`.
    """
    if not isinstance(pixels, types.IntegerLiteral):
        return None
    count = pixels.literal_value
    lanes = [(x, lane) for x in range(count) for lane in range(tiling.lanes)]

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        row_at, offsets_at, taps, weights_at, affine, target_at = arguments[2:]
        offsets_at = builder.inttoptr(offsets_at, _LONG.as_pointer())
        offsets = [builder.load(builder.gep(offsets_at, [_LONG(x)])) for x in range(count)]

        def terms(tap: Any, weight_at: Any) -> list[Any]:
            first = builder.add(row_at, builder.mul(tap, _LONG(4 * tiling.channels)))
            parts = [_read_floats(builder, builder.add(first, offset), tiling.lanes) for offset in offsets]
            values = _joined(builder, parts, [lanes])(lanes)
            return [builder.fmul(values, _read_floats(builder, weight_at, len(lanes)))]

        (total,) = _sum(builder, taps, weights_at, terms)
        if (
            tiling.source[0] == types.uint8
        ):  # Round as a resize to uint8 would, so that fusing changes nothing.
            total = _bytes(builder, total)
        gains, biases = cgutils.unpack_tuple(builder, affine)
        _store(builder, tiling, count, _joined(builder, [total], [lanes]), gains, biases, target_at)

    return types.void(tiling, pixels, *[types.int64] * 3, weights, affine, target), generate


@intrinsic
def lanes_of(_: Any, tiling: Any) -> Any:
    """`tiling.lanes`, as a constant."""
    return types.int64(tiling), lambda *_: _LONG(tiling.lanes)


@intrinsic
def is_nontemporal(_: Any, tiling: Any) -> Any:
    """`tiling.nontemporal`, as a constant."""
    return types.boolean(tiling), lambda *_: ir.IntType(1)(tiling.nontemporal)


def _registers(layout: str, pixels: int, channels: int) -> list[list[Place]]:
    """The tile's places in stored order, in groups of a power of two. LLVM splits other vectors."""
    places = [place for run in _runs(layout, pixels, channels) for place in run]
    length = pixels if layout == PLANES else max(pixels, PIXELS)
    return [places[start : start + length] for start in range(0, len(places), length)]


def _runs(layout: str, pixels: int, channels: int) -> list[list[Place]]:
    """The tile's places, grouped into runs that are contiguous in memory."""
    if layout == PLANES:
        return [[(x, c) for x in range(pixels)] for c in range(channels)]
    places = [(x, c) for x in range(pixels) for c in range(channels)]
    length = {PACKED: len(places), SPACED: channels, SCATTERED: 1}[layout]
    return [places[start : start + length] for start in range(0, len(places), length)]


def _load(builder: Any, at: Any, item: Any, runs: list[list[Place]]) -> Tile:
    kind = ir.VectorType(item, len(runs[0]))
    return _joined(
        builder, [builder.load(_pointer(builder, at, run[0], kind), align=1) for run in runs], runs
    )


def _joined(builder: Any, parts: list[Any], runs: list[list[Place]]) -> Tile:
    """The tile whose places, in the order of `runs`, are the lanes of `parts`."""
    while len(parts) > 1:  # A shuffle joins two vectors of one length.
        both = _indices(range(2 * parts[0].type.count))
        parts += [parts[0].type(ir.Undefined)] * (len(parts) % 2)
        parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    loaded = [place for run in runs for place in run]
    return lambda places: _pick(builder, parts[0], map(loaded.index, places))


def _store(builder: Any, tiling: Tiling, pixels: int, tile: Tile, gains: Any, biases: Any, at: Any) -> None:
    is_float = tiling.target[0] == types.float32
    for run in (_registers if is_float else _runs)(tiling.target[1], pixels, tiling.channels):
        values = tile(run)
        if is_float:
            values = builder.fmul(_floats(builder, values), _spread(builder, gains, run))
            values = builder.fadd(values, _spread(builder, biases, run))
        place = _pointer(builder, at, run[0], values.type)
        if tiling.nontemporal and pixels == PIXELS:
            stream_store(builder, values, place, ALIGNMENT)
        elif tiling.nontemporal:
            # Intel streams one integer but not one float, and a plain store among streamed ones is very slow.
            for lane, single in enumerate(run):
                bits = builder.bitcast(builder.extract_element(values, _INT(lane)), _INT)
                # This empty instruction stops LLVM from turning the integer back into a float.
                bits = builder.asm(ir.FunctionType(_INT, [_INT]), "", "=r,0", [bits], side_effect=False)
                stream_store(builder, bits, _pointer(builder, at, single, _INT), 4)
        else:
            builder.store(values, place, align=1)
            if pixels > 1:
                ahead = builder.add(builder.ptrtoint(place, _LONG), _LONG(_AHEAD_BYTES))
                fetch_line(builder, ahead, to_write=True)


def _sum(builder: Any, taps: Any, weights: Any, terms: Callable[[Any, Any], list[Any]]) -> list[Any]:
    """Add up `terms(tap, address of its weights)`. Taps are added in order, as in the CUDA kernel."""
    weights_at, _, step = cgutils.unpack_tuple(builder, weights)
    totals = [cgutils.alloca_once_value(builder, term) for term in terms(_LONG(0), weights_at)]
    with cgutils.for_range(builder, taps, start=_LONG(1)) as loop:
        added = terms(loop.index, builder.add(weights_at, builder.mul(loop.index, step)))
        for total, term in zip(totals, added, strict=True):
            builder.store(builder.fadd(builder.load(total), term), total)
    return [builder.load(total) for total in totals]


def _floats(builder: Any, values: Any) -> Any:
    is_bytes = values.type.element == _BYTE
    return builder.uitofp(values, ir.VectorType(_FLOAT, values.type.count)) if is_bytes else values


def _bytes(builder: Any, values: Any) -> Any:
    """Clip floats to the range of a byte, and round half to even."""
    count = values.type.count
    for comparison, bound in (">", 0.0), ("<", 255.0):
        bounds = values.type([bound] * count)
        values = builder.select(builder.fcmp_ordered(comparison, values, bounds), values, bounds)
    # From 2**23 up, a float's last bit is worth 1. The sum therefore has the rounded value in its low byte.
    words = builder.bitcast(builder.fadd(values, values.type([2.0**23] * count)), ir.VectorType(_INT, count))
    return builder.trunc(words, ir.VectorType(_BYTE, count))


def _read_floats(builder: Any, address: Any, count: int) -> Any:
    return builder.load(builder.inttoptr(address, ir.VectorType(_FLOAT, count).as_pointer()), align=1)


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
