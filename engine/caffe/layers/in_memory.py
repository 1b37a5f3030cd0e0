"""The layers that read no file: `Input`, `DummyData` with Caffe's fillers, and `MemoryData`."""

import dataclasses
import enum
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.caffe.blob import adopt
from headrace.caffe.blob_proto import LEGACY_AXES, checked_count
from headrace.caffe.errors import error_prefix
from headrace.caffe.layer import Blobs, Layer, register_layer
from headrace.caffe.layers.base import BaseDataLayer
from headrace.caffe.parameters import Positive, Unsigned
from headrace.caffe.transformer import (
    DataTransformer,
    TransformationParameter,
    as_sample,
)

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class BlobShape:
    dim: tuple[Unsigned, ...] = ()

    def __post_init__(self) -> None:
        checked_count(self.dim)


@dataclass(frozen=True)
class InputParameter:
    shape: tuple[BlobShape, ...] = ()


@register_layer("Input")
class InputLayer(Layer):
    """`type: "Input"`, and a net's top-level `input` fields: shapes its tops, which the caller fills.

    Args:
        shape: One shape for all the tops, or a list with one for each. Without it, the tops are not reshaped.
        **options: As for `Layer`.

    Example:
        >>> from headrace import caffe
        >>> top = [caffe.Blob()]
        >>> caffe.InputLayer(shape=[1, 3]).setup([], top)
        >>> top[0].shape
        (1, 3)
    """

    messages = {"input_param": InputParameter}  # noqa: RUF012
    input_param: InputParameter

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Give each top its `shape`, if there is one."""
        self._check_blobs(bottom, top, tops=None)
        for blob, shape in zip(top, self._per_top("shape", self.input_param.shape, top), strict=False):
            blob.reshape(shape.dim)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Leave the tops as the caller filled them."""

    def state_dict(self) -> dict[str, Any]:
        """An empty dict. The values in the tops belong to the caller, and are not saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """There is nothing to restore."""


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


def _check_filler_shape(filler: FillerParameter, shape: tuple[int, ...]) -> None:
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


def _run_filler(filler: FillerParameter, array: NDArray[Any], rng: np.random.Generator) -> None:
    """Overwrite a contiguous array of float32 or float64."""
    _check_filler_shape(filler, array.shape)  # The caller may have reshaped the top since `setup`.
    match filler.type:
        case "constant":
            array.fill(np.float32(filler.value))
        case "uniform":
            _uniform(array, filler.min, filler.max, rng)
        case "gaussian":
            _gaussian(array, filler.mean, filler.std, rng)
            if filler.sparse >= 0:  # `sparse` is the mean count of non-zero values along the first axis.
                array *= rng.random(array.shape, np.float32) < filler.sparse / len(array)
        case "positive_unitball":
            rows = array.reshape(len(array), -1)
            rng.random(dtype=rows.dtype, out=rows)
            np.subtract(1, rows, out=rows)  # The values are then above 0, so no row sums to 0.
            rows /= rows.sum(axis=1, keepdims=True)
        case "xavier":
            limit = math.sqrt(3 / _fan(filler, array))
            _uniform(array, -limit, limit, rng)
        case "msra":
            _gaussian(array, 0, math.sqrt(2 / _fan(filler, array)), rng)
        case "bilinear":
            # Caffe 1.0's formula, which is off centre where width % 4 is 2 or 3. Later commits changed it.
            half = math.ceil(array.shape[-1] / 2)
            centre = np.float32((2 * half - 1 - half % 2) / (2 * half))
            line = 1 - abs(np.arange(array.shape[-1], dtype=np.float32) / np.float32(half) - centre)
            array[...] = np.outer(line, line)


def _uniform(array: NDArray[Any], low: float, high: float, rng: np.random.Generator) -> None:
    rng.random(dtype=array.dtype, out=array)
    array *= high - low
    array += low
    np.minimum(array, high, out=array)  # Rounding can exceed `high`.


def _gaussian(array: NDArray[Any], mean: float, std: float, rng: np.random.Generator) -> None:
    rng.standard_normal(dtype=array.dtype, out=array)
    array *= std
    array += mean


def _fan(filler: FillerParameter, array: NDArray[Any]) -> float:
    fan_in, fan_out = array.size / len(array), array.size / math.prod(array.shape[1:2])
    return float((fan_in, fan_out, (fan_in + fan_out) / 2)[filler.variance_norm.value])


@dataclass(frozen=True)
class DummyDataParameter:
    data_filler: tuple[FillerParameter, ...] = ()
    shape: tuple[BlobShape, ...] = ()
    num: tuple[Unsigned, ...] = ()
    channels: tuple[Unsigned, ...] = ()
    height: tuple[Unsigned, ...] = ()
    width: tuple[Unsigned, ...] = ()

    def __post_init__(self) -> None:
        legacy = [name for name in LEGACY_AXES if getattr(self, name)]
        if len(legacy) != (0 if self.shape else 4):
            given = ["shape", *legacy] if self.shape else legacy
            raise ValueError(f"it needs either shape or all of num, channels, height and width, not {given}.")


@register_layer("DummyData")
class DummyDataLayer(Layer):
    """`type: "DummyData"`: constants or random numbers.

    As in Caffe, a constant top is filled once, and the others in each forward.

    Args:
        shape: One shape for all the tops, or a list with one for each. The older `num`, `channels`, `height`
            and `width` can take its place.
        data_filler: One filler for all the tops, or a list with one for each. The default gives zeros. A
            filler is a dict of its fields, whose `type` is "constant", "uniform", "gaussian",
            "positive_unitball", "xavier", "msra" or "bilinear".
        **options: As for `Layer`.

    Example:
        >>> from headrace import caffe
        >>> layer, top = caffe.DummyDataLayer(shape=[2], data_filler={"value": 3}), [caffe.Blob()]
        >>> layer.setup([], top)
        >>> top[0].data.tolist()
        [3.0, 3.0]
    """

    messages = {"dummy_data_param": DummyDataParameter}  # noqa: RUF012
    dummy_data_param: DummyDataParameter
    _fillers: tuple[FillerParameter, ...] | None = None
    _forwards = 0

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Shape the tops, and fill those that are constant."""
        self._check_blobs(bottom, top, tops=None)
        param = self.dummy_data_param
        self._fillers = self._per_top("data_filler", param.data_filler or (FillerParameter(),), top)
        shapes = [shape.dim for shape in self._per_top("shape", param.shape, top)] or zip(
            *(self._per_top(name, getattr(param, name), top) for name in LEGACY_AXES), strict=True
        )
        for blob, shape, filler in zip(top, shapes, self._fillers, strict=True):
            try:
                blob.reshape(shape)
                _check_filler_shape(filler, shape)
            except ValueError as error:
                raise self._error(str(error)) from None
        self._fill(top, constants=True)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Fill the tops that are not constant with new values."""
        self._fill(top, constants=False)
        self._forwards += 1

    def _fill(self, top: Blobs, *, constants: bool) -> None:
        rng = np.random.default_rng([self.seed, self.rank, self._forwards])
        for blob, filler in zip(top, self._after_setup(self._fillers), strict=True):
            if (filler.type == "constant") == constants:
                _run_filler(filler, values := np.empty(blob.shape, blob.dtype), rng)
                adopt(blob, values)

    def state_dict(self) -> dict[str, Any]:
        """The number of forwards so far, which fixes the next random draws."""
        return {"forwards": self._forwards}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the random draws from what `state_dict` returned."""
        self._forwards = self._saved_count(state, "forwards")


@dataclass(frozen=True)
class MemoryDataParameter:
    batch_size: Positive
    channels: Positive
    height: Positive
    width: Positive


@register_layer("MemoryData")
class MemoryDataLayer(BaseDataLayer):
    """`type: "MemoryData"`: cycles through the arrays or images that it was last given.

    Args:
        batch_size: The rows in a batch.
        channels: The first axis of a row.
        height: The second axis of a row.
        width: The third axis of a row.
        **options: As for `BaseDataLayer`, such as `transform_param`.

    Example:
        >>> from headrace import caffe
        >>> layer = caffe.MemoryDataLayer(batch_size=2, channels=1, height=1, width=1)
        >>> layer.setup([], top := [caffe.Blob(), caffe.Blob()])
        >>> layer.reset(np.zeros((4, 1, 1, 1), np.float32), labels=[5, 6, 7, 8])
        >>> layer.forward([], top)
        >>> top[1].data.ravel().tolist()
        [5.0, 6.0]
    """

    messages = {"memory_data_param": MemoryDataParameter}  # noqa: RUF012
    memory_data_param: MemoryDataParameter
    _top_counts = (2,)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        param = self.memory_data_param
        self.batch_size: int = param.batch_size
        self.channels, self.height, self.width = self._row_shape = param.channels, param.height, param.width
        self._data: NDArray[Any] = np.empty(0, np.float32)
        self._labels: NDArray[Any] = self._data
        self._dtype, self._position, self._has_new_data = self._data.dtype, 0, False

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Shape the tops. The data comes later."""
        self._dtype = top[0].dtype
        top[0].reshape(self.batch_size, *self._row_shape)
        top[1].reshape(self.batch_size)

    def reset(self, data: NDArray[Any], labels: ArrayLike, n: int | None = None) -> None:
        """Cycle through these arrays from now on.

        Args:
            data: A C-contiguous array of the first top's dtype. It is neither copied nor transformed.
            labels: A number for each row.
            n: Use only the first `n` rows.

        Raises:
            ValueError: The arrays have the wrong dtype or shape, or do not make whole batches.
        """
        if not isinstance(data, np.ndarray) or data.dtype != self._dtype or not data.flags.c_contiguous:
            found = (
                f"{data.dtype} with strides {data.strides}" if isinstance(data, np.ndarray) else type(data)
            )
            raise self._error(f"data is not copied, so it must be C-contiguous {self._dtype}, not {found}.")
        if n is not None and not 0 < n <= len(data):
            raise self._error(f"n is {n}, but data has {len(data)} rows.")
        self._hold(data[:n], np.asarray(labels)[:n], added=False)
        if self.transform_param != TransformationParameter():
            _log.warning("%s does not apply transform_param to arrays, as Caffe's does not.", self._title)

    def add_datum_vector(self, datums: Iterable[Any]) -> None:
        """Like `add_mat_vector`, with the images and labels of Datums.

        Args:
            datums: Each Datum's bytes or message, or samples of `formats.Datums`.
        """
        with error_prefix(self._title):
            samples = [as_sample(datum) for datum in datums]
        self.add_mat_vector(samples, [sample.get("label", 0) for sample in samples])

    def add_mat_vector(self, images: Iterable[Any], labels: ArrayLike) -> None:
        """Transform these images, and cycle through them from now on.

        Args:
            images: Arrays indexed height, width, channel.
            labels: A number for each image.

        Raises:
            ValueError: The results have the wrong shape or do not make whole batches, or some images that
                were added before have not been read yet.
        """
        self._check_consumed("add data")
        with error_prefix(self._title):
            self._hold(self._transformer().transform(list(images)), labels, added=True)

    def set_batch_size(self, size: int) -> None:
        """Change the batch size for later forwards.

        Args:
            size: The rows in a batch.

        Raises:
            ValueError: `size` is below 1, or some images that were added have not been read yet.
        """
        self._check_consumed("change batch_size")
        if not isinstance(size, int | np.integer) or size < 1:
            raise self._error(f"batch_size must be a whole number, at least 1, not {size!r}.")
        self.batch_size = int(size)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Swap the next `batch_size` rows into the tops, with no copy."""
        if not len(self._data):
            raise self._error("it has no data yet. Call set_input_arrays, reset or add_mat_vector first.")
        start, stop = self._position, self._position + self.batch_size
        if stop > len(self._data):
            raise self._error(
                f"batch_size is {self.batch_size}, but {len(self._data) - start} rows are left."
            )
        adopt(top[0], self._data[start:stop])
        adopt(top[1], self._labels[start:stop])
        self._position = stop % len(self._data)
        self._has_new_data &= self._position > 0

    def state_dict(self) -> dict[str, Any]:
        """The position. The arrays are not saved, so give them again before `load_state_dict`."""
        return {
            "rows": len(self._data),
            "position": self._position,
            "batch_size": self.batch_size,
            "unread": int(self._has_new_data),
            "draws": self._transformer()._calls,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from the saved position, in the arrays that the layer now holds."""
        names = "rows", "position", "batch_size", "unread", "draws"
        rows, position, batch_size, unread, draws = (self._saved_count(state, name) for name in names)
        if position and rows != len(self._data):
            raise self._error(
                f"the state is at row {position} of {rows}, but the layer has {len(self._data)} rows. "
                "Give it the same data before the state."
            )
        self._transformer()._calls = draws
        self._position, self.batch_size = position, batch_size
        self._has_new_data = bool(unread and len(self._data))

    def _transformer(self) -> DataTransformer:
        found: DataTransformer | None = getattr(self, "data_transformer", None)
        return self._after_setup(found)

    def _hold(self, data: NDArray[Any], labels: ArrayLike, *, added: bool) -> None:
        labels = np.ascontiguousarray(labels, self._dtype)
        if data.shape[1:] != self._row_shape:
            raise self._error(f"channels, height and width are {self._row_shape}, not {data.shape[1:]}.")
        if not len(data) or len(data) % self.batch_size:
            raise self._error(f"it needs a multiple of batch_size, {self.batch_size}, not {len(data)} rows.")
        if labels.size != len(data):
            raise self._error(f"it needs a label for each of the {len(data)} rows, not {labels.shape}.")
        self._data, self._labels = data, labels.reshape(-1, 1, 1, 1)
        self._position, self._has_new_data = 0, added

    def _check_consumed(self, action: str) -> None:
        if self._has_new_data:
            left = len(self._data) - self._position
            raise self._error(f"it cannot {action} until the last {left} rows that were added are consumed.")
