"""Caffe's fillers."""

import dataclasses
import enum
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


class VarianceNorm(enum.Enum):
    FAN_IN = 0
    FAN_OUT = 1
    AVERAGE = 2


@dataclasses.dataclass(frozen=True)
class FillerParameter:
    type: Literal["constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear"] = (
        "constant"
    )
    value: float = 0.0
    min: float = 0.0
    max: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    sparse: int = -1
    variance_norm: VarianceNorm = VarianceNorm.FAN_IN

    def __post_init__(self) -> None:
        if self.sparse < -1 or (self.sparse != -1 and self.type != "gaussian"):
            raise ValueError(f"sparse is {self.sparse}, but must be -1, or 0 or more in a gaussian filler.")
        if self.type == "uniform" and not 0 <= self.max - self.min < math.inf:
            raise ValueError(f"min and max must be finite and in order, not {self.min} and {self.max}.")
        if self.type == "gaussian" and not self.std > 0:
            raise ValueError(f"std must be above 0, not {self.std}.")


def check_shape(filler: FillerParameter, shape: tuple[int, ...]) -> None:
    """Raise ValueError where Caffe would abort."""
    if not math.prod(shape):
        raise ValueError(f"a filler needs at least one value to fill, but the shape is {shape}.")
    if filler.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        raise ValueError(
            f"the bilinear filler needs four axes, the last two equal, but the shape is {shape}."
        )
    if not shape and (filler.type in ("positive_unitball", "xavier", "msra") or filler.sparse >= 0):
        raise ValueError(f"this {filler.type} filler needs at least one axis, but the shape is ().")
    if shape and filler.sparse > shape[0]:
        raise ValueError(f"sparse is {filler.sparse}, more than the first axis of the shape {shape}.")


def fill(filler: FillerParameter, array: NDArray[Any], rng: np.random.Generator) -> None:
    """Overwrite a contiguous array of float32 or float64."""
    check_shape(filler, array.shape)
    match filler.type:
        case "constant":
            array.fill(np.float32(filler.value))
        case "uniform":
            _uniform(array, filler.min, filler.max, rng)
        case "gaussian":
            _gaussian(array, filler.mean, filler.std, rng)
            if filler.sparse >= 0:  # The mean number of values left along the first axis.
                array *= rng.random(array.shape, np.float32) < filler.sparse / len(array)
        case "positive_unitball":
            rows = array.reshape(len(array), -1)
            rng.random(dtype=rows.dtype, out=rows)
            np.subtract(1, rows, out=rows)  # Never 0, so no row sums to 0.
            rows /= rows.sum(axis=1, keepdims=True)
        case "xavier":
            limit = math.sqrt(3 / _fan(filler, array))
            _uniform(array, -limit, limit, rng)
        case "msra":
            _gaussian(array, 0, math.sqrt(2 / _fan(filler, array)), rng)
        case "bilinear":
            # Caffe 1.0's, which is off centre where width % 4 is 2 or 3. Its last revision moved it.
            half = math.ceil(array.shape[-1] / 2)
            centre = np.float32((2 * half - 1 - half % 2) / (2 * half))
            line = 1 - abs(np.arange(array.shape[-1], dtype=np.float32) / np.float32(half) - centre)
            array[...] = np.outer(line, line)


def _uniform(array: NDArray[Any], low: float, high: float, rng: np.random.Generator) -> None:
    rng.random(dtype=array.dtype, out=array)
    array *= high - low
    array += low
    np.minimum(array, high, out=array)  # Rounding can pass it.


def _gaussian(array: NDArray[Any], mean: float, std: float, rng: np.random.Generator) -> None:
    rng.standard_normal(dtype=array.dtype, out=array)
    array *= std
    array += mean


def _fan(filler: FillerParameter, array: NDArray[Any]) -> float:
    fan_in, fan_out = array.size / len(array), array.size / math.prod(array.shape[1:2])
    return float((fan_in, fan_out, (fan_in + fan_out) / 2)[filler.variance_norm.value])
