"""Launches the kernels of `cuda.cu` on CuPy's current stream. It has the same interface as `cpu`."""

import functools
from pathlib import Path
from typing import Any

import cupy as xp
import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.kernels.in_place import ArrayInPlace
from headrace.transforms.kernels.pixels import BOX_LENGTH, SIZE, SOURCE, WINDOW_LENGTH, X_AXIS, Y_AXIS, Floats

TARGET_DTYPES = (np.uint8, np.float16, np.float32)
READS_IN_PLACE = False  # There is no `copy`, the images must be packed, and `moments` needs them whole.
in_place = ArrayInPlace(xp)

_THREADS, _LANES = 256, 4


@functools.cache
def _kernel(name: str, source: Any, target: Any, channels: int, **switches: int) -> Any:
    switches = {"PLANAR": 0, "RESAMPLES": 0, "RADIUS": 0, "ANTIALIAS": 0, "CHANNELS": channels} | switches
    defines = [f"-D{switch}={int(value)}" for switch, value in switches.items()]
    # Fused multiply-adds round differently from the CPU kernels.
    options = ("--fmad=false", f"-DSource={np.dtype(source)}", f"-DTarget={np.dtype(target)}", *defines)
    return xp.RawKernel(Path(__file__).with_name("cuda.cu").read_text(), name, options)


def address(array: Any) -> int:
    return int(array.data.ptr)


def render(
    table: Ints,
    steps: Ints,
    affine: Any,
    radius: int,
    antialias: bool,
    planar: bool,
    source: Any,
    target: Any,
) -> None:
    resamples = any((table[:, axis + BOX_LENGTH] != table[:, axis + SIZE]).any() for axis in (Y_AXIS, X_AXIS))
    switches = {"PLANAR": planar, "RESAMPLES": resamples, "RADIUS": radius, "ANTIALIAS": antialias}
    pixels = int((table[:, Y_AXIS + WINDOW_LENGTH] * table[:, X_AXIS + WINDOW_LENGTH]).max())
    tiles = -(-pixels // (_THREADS * _LANES))
    # One upload for both, because each small copy adds much to the time of so short a kernel.
    parameters = xp.asarray(np.frombuffer(table.tobytes() + affine.tobytes(), np.uint8))
    _kernel("render", source, target, affine.shape[2], **switches)(
        (len(table) * tiles,), (_THREADS,), (parameters, len(table), tiles)
    )


def moments(table: Ints, steps: Ints, channels: int, dtype: Any) -> Floats:
    addresses = table[:, SOURCE].copy()
    pixels = table[:, Y_AXIS + WINDOW_LENGTH] * table[:, X_AXIS + WINDOW_LENGTH]
    shares = xp.empty((2, len(addresses), channels, _THREADS), np.float64)
    _kernel("moments", dtype, dtype, channels)(
        (len(addresses),), (_THREADS,), (xp.asarray(addresses), xp.asarray(pixels), shares, len(addresses))
    )
    sums: Floats = xp.asnumpy(shares.sum(axis=-1))
    return sums
