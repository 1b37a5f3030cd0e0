"""Reading a Hugging Face `datasets.Dataset` a chunk at a time. Row by row, that is many times slower."""

import sys
from typing import Any

from headrace.batch import ID, Rows, numpy_lacks
from headrace.channels.chunk import is_tensor
from headrace.formats.columns import Columns
from headrace.stages.steps import ColumnStep
from headrace.transforms.fields import AllocateColumn


def is_plain_table(source: Any) -> bool:
    """Whether it is such a Dataset, and a row of it is the same whichever others are read with it.

    A transform may draw, or pad to its batch. In an array, one null turns all the integers into floats.
    """
    if type(source) is not getattr(sys.modules.get("datasets"), "Dataset", None):
        return False
    if (kind := source.format["type"]) not in ("numpy", "torch"):
        return kind is None
    columns = map(source.data.column, source.format["columns"])
    return not any(_has_nulls(array) for column in columns for array in column.chunks)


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

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        return {name: self._column(column) for name, column in self._source[rows[:, ID].tolist()].items()}

    def _column(self, values: Any) -> Columns:
        whole = self._only_stacked and is_tensor(type(values)) and not numpy_lacks(values.dtype)
        return values.numpy() if whole else list(values)
