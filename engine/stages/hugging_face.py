"""Reading a Hugging Face `datasets.Dataset` a chunk at a time. Row by row, that is many times slower."""

import re
import sys
from typing import Any

import numpy as np

from headrace.batch import ID, Rows, numpy_lacks
from headrace.formats.columns import Columns
from headrace.runtime.chunk import is_tensor
from headrace.steps import ColumnStep
from headrace.transforms.fields import AllocateColumn

_PLAIN_FEATURE = re.compile(r"Value|ClassLabel|Array\dD")
_NUMBER = re.compile(r"int\d+|uint(8|16|32)|float\d+")
_OTHER_PLAIN_DTYPE = re.compile(r"bool|(large_)?(string|binary)")


def is_plain_table(source: Any) -> bool:
    """Whether it is such a Dataset, and a row of it is the same whichever others are read with it.

    A transform may draw, or pad to its batch. In an array, one null turns all the integers into floats.
    """
    if type(source) is not getattr(sys.modules.get("datasets"), "Dataset", None):
        return False
    kind, options, names = (source.format[key] for key in ("type", "format_kwargs", "columns"))
    if kind not in ("numpy", "torch"):
        return kind is None and not options
    features = source.features
    return (
        set(options or ()) <= ({"dtype"} if kind == "torch" else set())
        and all(_is_plain(features[name]) for name in names)
        and not any(_has_nulls(array) for name in names for array in source.data.column(name).chunks)
    )


def _is_plain(feature: Any) -> bool:
    """Whether it is only numbers and text, with nothing to decode and no axis whose length is left open."""
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    if hasattr(feature, "feature"):  # A list.
        return _is_plain(feature.feature)
    if not _PLAIN_FEATURE.fullmatch(type(feature).__name__) or None in getattr(feature, "shape", ()):
        return False
    return bool(_NUMBER.fullmatch(feature.dtype) or _OTHER_PLAIN_DTYPE.fullmatch(feature.dtype))


def _has_one_size(feature: Any) -> bool:
    if isinstance(feature, dict):
        return all(map(_has_one_size, feature.values()))
    if hasattr(feature, "feature"):  # A list.
        return getattr(feature, "length", -1) >= 0 and _has_one_size(feature.feature)
    return _is_plain(feature) and not feature.dtype.endswith(("string", "binary"))


def _has_nulls(array: Any) -> bool:
    array = getattr(array, "storage", array)  # An extension type's.
    if hasattr(array, "values"):  # Lists.
        return bool(array.null_count) or _has_nulls(array.values)
    return bool(array.null_count) or any(_has_nulls(array.field(n)) for n in range(array.type.num_fields))


class ReadTable(ColumnStep):
    name = "reader(Dataset)"

    def __init__(self, source: Any, on: str | None, *, only_stacked: bool) -> None:
        """If its samples are `only_stacked`, and never seen apart, a tensor need not be cut into rows."""
        self._source, self.on, self._only_stacked = source, on or "process", only_stacked
        # In NumPy's format a row keeps the stored dtype of a lone number, while several rows become int64
        # or float32. A lone bool is an array with no axes.
        features = source.features
        self.opaque = not all(_has_one_size(features[name]) for name in source.format["columns"])
        names = source.format["columns"] if source.format["type"] == "numpy" else []
        lone = {name: features[name].dtype for name in names if type(features[name]).__name__ == "Value"}
        self._bools = {name for name, dtype in lone.items() if dtype == "bool"}
        self._numbers = [
            name
            for name, dtype in lone.items()
            if _NUMBER.fullmatch(dtype) and dtype not in ("int64", "float32")
        ]

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        ids = rows[:, ID].tolist()
        with np.errstate(over="ignore" if self._numbers else None):  # Those float32s are replaced below.
            read = {name: self._column(column) for name, column in self._source[ids].items()}
        if self._numbers:
            stored = self._source._getitem(ids, format_type="arrow", format_columns=None)
            read |= {name: list(stored[name].to_numpy()) for name in self._numbers}
        return read | {name: list(map(np.asarray, read[name])) for name in self._bools}

    def _column(self, values: Any) -> Columns:
        # Images stay tensors, since that is what tells later steps that their channels come first.
        whole = self._only_stacked and is_tensor(type(values)) and values.ndim != 4
        return values.numpy() if whole and not numpy_lacks(values.dtype) else list(values)
