"""`type: "Data"`: Datums from an LMDB or a LevelDB."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace import Pipeline, formats
from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs, register_layer
from headrace.caffe.layers.pictures import PictureLayer, Pictures
from headrace.caffe.parameters import LocalPath, Positive
from headrace.caffe.transformer import transformation_of
from headrace.formats.datums.source import columns_of


class Backend(enum.Enum):
    LEVELDB = 0
    LMDB = 1


@dataclass(frozen=True)
class DataParameter:
    source: LocalPath
    batch_size: Positive
    backend: Backend | None = None


class _Datums(formats.Datums):
    pictures: Pictures | None = None

    def parse(self, records: Sequence[bytes], ids: Any) -> Any:
        columns = columns_of(records)
        return columns if self.pictures is None else self.pictures(columns["image"], columns["label"])


@register_layer("Data")
class DataLayer(PictureLayer):
    """Raw, float or encoded Datums in the order of their keys, round and round. A second top has the labels.

    It takes `source`, `batch_size`, `backend` (as a keyword, it can be left out) and `transform_param`.
    """

    messages = {"data_param": DataParameter}  # noqa: RUF012
    data_param: DataParameter

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Open the database, and shape the tops by its first Datum."""
        param, datums = self.data_param, _Datums(self.data_param.source)
        if param.backend is not None and param.backend.name != (found := datums.backend.upper()):
            raise self._error(
                f"data_param.backend is {param.backend.name} (the default is LEVELDB), but {param.source!r} "
                f"is in {found} format. Write `backend: {found}`."
            )
        try:
            first = datums[0]["image"]
        except IndexError:
            raise self._error(f"data_param.source, {param.source!r}, has no records.") from None
        transformation = transformation_of(self.data_transformer)
        with naming(str(datums.key(0))):
            forced = self.transform_param.force_color != self.transform_param.force_gray
            mode = transformation.mode() if forced or isinstance(first, bytes) else None
            may_vary = mode is None and param.batch_size == 1
            datums.pictures = pictures = Pictures(transformation, first, mode, may_vary=may_vary)
        self._serve(datums, Pipeline(datums, seed=self.seed).repeat(), pictures, param.batch_size, top)
