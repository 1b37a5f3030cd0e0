"""Between Arrow's arrays and samples. A row's value never depends on the other rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, Ragged, split, to_samples
from headrace.formats.errors import optional
from headrace.formats.storage.extents import groups_of


def pyarrow() -> Any:
    """The module, which only tables need."""
    return optional("pyarrow", "A Parquet or Arrow file", "arrow")


def is_list(kind: Any) -> bool:
    types = pyarrow().types
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view
    return any(test(kind) for test in (*tests, types.is_large_list_view))


def storage_of(kind: Any) -> Any:
    """The type that an extension type wraps, or else the type itself."""
    return getattr(kind, "storage_type", kind)


def value_kind(kind: Any) -> str:
    """A type in words. Types that differ only in how they are stored have the same words."""
    types = pyarrow().types
    if types.is_dictionary(kind):
        return value_kind(kind.value_type)
    if is_list(kind):
        return f"list<{value_kind(kind.value_type)}>"
    if types.is_struct(kind):
        return f"struct<{', '.join(sorted(f'{each.name}: {value_kind(each.type)}' for each in kind))}>"
    return str(kind).removeprefix("large_").removesuffix("_view")


def _is_number(kind: Any) -> bool:
    """Whether NumPy has a dtype for it. A timestamp with a zone would lose the zone."""
    types = pyarrow().types
    if types.is_timestamp(kind):
        return kind.tz is None
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_date32, types.is_duration
    return any(test(kind) for test in tests)


def _is_text(kind: Any) -> bool:
    return value_kind(kind) in ("string", "binary")


def _numbers(array: Any) -> NDArray[Any]:
    numbers: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return numbers


def lengths_of(array: Any) -> Ints:
    """The length of each list. A null has 0."""
    lengths = getattr(array, "storage", array).value_lengths()
    return _numbers(lengths.fill_null(0) if lengths.null_count else lengths).astype(np.int64)


def _bounds(lengths: Ints) -> Ints:
    return np.concatenate([[0], lengths.cumsum()])


def prepared(array: Any) -> Any:
    """A column in the form that is quickest to gather from: an ndarray, a `Ragged`, or still Arrow's."""
    pa, kind = pyarrow(), array.type
    if pa.types.is_dictionary(kind) and _is_text(kind):  # Equal rows then share one string.
        words = np.append(_numbers(_takeable(array.dictionary)), [None])
        return words[_numbers(array.indices.cast(pa.int64()).fill_null(-1))]
    if pa.types.is_dictionary(kind):
        return prepared(array.dictionary_decode())
    if not array.null_count and _is_number(kind):
        return _numbers(array)
    if not array.null_count and is_list(kind) and _is_number(kind.value_type):
        flat, lengths = array.flatten(), lengths_of(array)
        if not flat.null_count:
            values = _numbers(flat)
            even = lengths.min() == lengths.max()
            return values.reshape(len(lengths), lengths[0]) if even else Ragged(values, _bounds(lengths))
    return _takeable(array)


def _takeable(array: Any) -> Any:
    kind = _without_views(array.type)
    return array if kind == array.type else array.cast(kind)


def _without_views(kind: Any) -> Any:
    """Arrow cannot take rows from string views, which Polars writes."""
    pa = pyarrow()
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_views(each.type)) for each in kind])
    if is_list(kind) and (inner := _without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def gathered(columns: Sequence[Any], which: Ints, rows: Ints, *, ragged: bool) -> Columns:
    """Copies of `columns[which[i]][rows[i]]`, where each column is `prepared`.

    Lists of numbers of unequal length come as a `Ragged` if that is set, and otherwise as a list of arrays.
    """
    from headrace.formats.gathering import gather_rows  # It loads Numba.

    forms = set(map(_form, columns))
    if None not in forms and len({form[0] for form in forms if form}) == 1:
        found = gather_rows(columns, which, rows)
        if len(forms) == 1 and type(first := columns[0]) is np.ndarray:
            return found.values.reshape(len(rows), *first.shape[1:])
        return found if ragged else list(found)
    samples: list[Any] = [None] * len(rows)
    for number, places in groups_of(which).items():
        for place, sample in zip(places.tolist(), _taken(columns[number], rows[places]), strict=True):
            samples[place] = sample
    return samples


def _form(column: Any) -> tuple[np.dtype[Any], Any] | None:
    """The dtype and a row's shape, for a column of numbers."""
    if type(column) is Ragged:
        return column.values.dtype, None
    is_numbers = type(column) is np.ndarray and not column.dtype.hasobject
    return (column.dtype, column.shape[1:]) if is_numbers else None


def _taken(column: Any, rows: Ints) -> list[Any]:
    if type(column) is Ragged:
        return list(gathered([column], np.zeros_like(rows), rows, ragged=False))
    return to_samples(column[rows] if type(column) is np.ndarray else _values(column.take(rows)))


def _values(array: Any) -> Any:
    """An ndarray or a list, with an item for each row. Nothing in it is shared with `array`."""
    pa, kind = pyarrow(), array.type
    if pa.types.is_dictionary(kind):
        return _values(_takeable(array.dictionary).take(array.indices))
    if _is_text(kind):
        return _numbers(array).tolist()
    if array.null_count:
        good = _numbers(array.is_valid())
        values = np.full(len(array), None)
        if good.any():
            values[good] = np.fromiter(to_samples(_values(array.filter(good))), object)
        return values.tolist()
    if _is_number(kind):
        return _numbers(array).copy()
    if isinstance(kind, pa.FixedShapeTensorType):
        return array.to_numpy_ndarray().copy()
    if is_list(storage_of(kind)):
        return _lists(getattr(array, "storage", array))
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = zip(kind, array.flatten(), strict=True)
        return to_samples({field.name: _values(child) for field, child in fields})
    return array.to_pylist()


def _lists(array: Any) -> list[Any]:
    """A list of numbers is an array, and so is a list of such arrays of one shape. Others stay lists."""
    flat = array.flatten()
    rows = split(_values(flat), _bounds(lengths_of(array)))
    if not _is_number(flat.type):
        return [np.stack(row) if _stacks(row) else list(row) for row in rows]
    if not flat.null_count:
        return rows
    dtype = _numbers(flat.drop_null()).dtype
    return [row if any(item is None for item in row) else np.array(row, dtype) for row in rows]


def _stacks(row: Any) -> bool:
    return len(row) > 0 and all(type(item) is np.ndarray and item.shape == row[0].shape for item in row)


def arrow_type(value: Any) -> Any:
    """The type of a column that could hold a sample's value, or None if there is none."""
    pa = pyarrow()
    try:
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return pa.scalar(_nested(value)).type
        kind = pa.from_numpy_dtype(value.dtype)
    except (pa.ArrowException, OverflowError):
        return None
    for _ in value.shape:
        kind = pa.list_(kind)
    return kind


def common_type(kinds: set[Any]) -> Any:
    """The type that holds the values of all these results of `arrow_type`, or None."""
    pa = pyarrow()
    if any(kind is None for kind in kinds):
        return None
    try:
        schemas = [pa.schema({"": kind}) for kind in sorted(kinds, key=str)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no empty struct.


def to_arrow(value: Any, kind: Any) -> Any:
    """A sample's value as pyarrow takes it for this type. A lone value for a list becomes a list of one."""
    value = _nested(value)
    return [value] if is_list(kind) and not isinstance(value, list | tuple | np.ndarray | None) else value


def _nested(value: Any) -> Any:
    """pyarrow takes only arrays of one axis, and dates only as Python's."""
    if isinstance(value, np.ndarray | np.datetime64) and value.dtype == "M8[D]":
        return value.tolist()
    if isinstance(value, dict):
        return {name: _nested(each) for name, each in value.items()}
    if isinstance(value, np.ndarray) and value.ndim < 2:
        return value[()]
    if isinstance(value, list) and {bool, float} <= {*map(type, value)}:  # pyarrow would make True into 1.0.
        raise pyarrow().ArrowInvalid("a list has both booleans and numbers")
    return list(map(_nested, value)) if isinstance(value, list | np.ndarray) else value


def typical(sizes: Ints) -> int:
    """The mean of sizes, weighted by size, so that many small blocks do not hide a few large ones."""
    return math.ceil(float(np.square(sizes, dtype=float).sum()) / max(int(sizes.sum()), 1))
