"""`type: "MemoryData"`: batches of arrays that the caller holds."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.base_data import BaseDataLayer
from headrace.caffe.parameters import Positive
from headrace.caffe.storage import swap_in
from headrace.caffe.transformation import TransformationParameter
from headrace.caffe.transformer import DataTransformer, as_sample, calls_of, set_calls

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class MemoryDataParameter:
    batch_size: Positive
    channels: Positive
    height: Positive
    width: Positive


@register_layer("MemoryData")
class MemoryDataLayer(BaseDataLayer):
    """Goes round the rows that it was last given. It takes `batch_size`, `channels`, `height` and `width`."""

    messages = {"memory_data_param": MemoryDataParameter}  # noqa: RUF012
    memory_data_param: MemoryDataParameter
    _tops = (2,)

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
        """Go round these arrays, or their first `n` rows. `data` is neither copied nor transformed."""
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
        """Transform these Datums, and go round them. They are as `DataTransformer.transform` takes them."""
        with naming(self._title):
            samples = [as_sample(datum) for datum in datums]
        self.add_mat_vector(samples, [sample.get("label", 0) for sample in samples])

    def add_mat_vector(self, images: Iterable[Any], labels: ArrayLike) -> None:
        """Transform these images, which are indexed height, width, channel, and go round them."""
        self._check_consumed("add data")
        with naming(self._title):
            self._hold(self._transformer().transform(list(images)), labels, added=True)

    def set_batch_size(self, size: int) -> None:
        """The number of rows that later forwards give."""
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
        swap_in(top[0], self._data[start:stop])
        swap_in(top[1], self._labels[start:stop])
        self._position = stop % len(self._data)
        self._has_new_data &= self._position > 0

    def state_dict(self) -> dict[str, Any]:
        """The position. The arrays are the caller's to give again, before `load_state_dict`."""
        return {
            "rows": len(self._data),
            "position": self._position,
            "batch_size": self.batch_size,
            "unread": int(self._has_new_data),
            "draws": calls_of(self._transformer()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the saved position, in the arrays that it now holds."""
        names = "rows", "position", "batch_size", "unread", "draws"
        rows, position, batch_size, unread, draws = (self._count_in(state, name) for name in names)
        if position and rows != len(self._data):
            raise self._error(
                f"the state is at row {position} of {rows}, but the layer has {len(self._data)} rows. "
                "Give it the same data before the state."
            )
        set_calls(self._transformer(), draws)
        self._position, self.batch_size = position, batch_size
        self._has_new_data = bool(unread and len(self._data))

    def _transformer(self) -> DataTransformer:
        found: DataTransformer | None = getattr(self, "data_transformer", None)
        return self._from_setup(found)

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
