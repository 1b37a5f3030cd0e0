"""The rules of collation: how samples become columns, with which dtype and padding, and what is refused."""

import math
import struct
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.batch import as_array, as_tensor, numpy_lacks
from headrace.formats.columns import Columns, Ragged, like, split_fields
from headrace.runtime.chunk import is_tensor, kinds_of
from headrace.transforms.fields import AllocateColumn, channels_unknown, holds_tensors, shows_layout

Path = tuple[Hashable, ...]
ImageFields = Mapping[Hashable, bool]
"""The fields that later steps take for images, and whether each can stay a tensor until then."""
_PACKED_AT_ONCE = 4096
_NUMBERS = ((bool, np.bool_), (int, np.int64), (float, np.float64), (complex, np.complex128))
_WHOLE_IN_FLOAT32 = 2**24  # Beyond this, float32 lacks even some whole numbers.
_MOST_ROUNDING = 1 / 8  # The coarsest float's relative error. More is an overflow or an underflow.


class _Uneven(Exception):
    """The samples differ in dtype or shape, so they can be collated only as a whole batch."""


@dataclass
class Collator:
    """Stacks or pads each field of some samples, into the memory that `allocate` gives."""

    allocate: AllocateColumn
    pad_value: Any
    images: ImageFields
    alike: bool = False
    adopts: bool = False
    kind: type | None = None
    """The type of every sample, if they are known to be scalars of one type."""

    def __call__(self, columns: Columns, path: Path) -> Columns:
        if isinstance(columns, list):
            columns = split_fields(columns)
        if isinstance(columns, dict):
            return {name: self(column, (*path, name)) for name, column in columns.items()}
        if isinstance(columns, tuple):
            return like(columns, [self(column, (*path, index)) for index, column in enumerate(columns)])
        column = self._column(columns, path)
        if self.pad_value is not None:
            self._check_padding(column, path)
        if self.images and isinstance(column, np.ndarray) and column.ndim in (4, 5) and len(path) < 2:
            return self._images(columns, column, path)
        return column

    def _images(self, given: Any, column: NDArray[Any], path: Path) -> Columns:
        name = path[0] if path else None  # A bare image matches any field name.
        if (path and name not in self.images) or not holds_tensors(given, name):
            return column
        if self.images[name] if path else all(self.images.values()):
            return as_tensor(column)
        if not shows_layout(column.shape[-3:]):
            raise channels_unknown(name, "batch()")
        return column

    def _column(self, columns: Columns, path: Path) -> Columns:
        if isinstance(columns, list):
            return self._stack(columns, path)
        if isinstance(columns, Ragged):
            return self._pad_ragged(columns, path)
        if columns.ndim == 1 and columns.dtype.kind in "OSU":
            return self._stack(list(columns), path)
        if self.adopts and columns.flags.carray and columns.dtype.isnative:
            return columns
        column = self.allocate(path, columns.shape, native(columns.dtype))
        if column is not columns:  # They are the same if the last step wrote into the batch.
            column[...] = columns
        return column

    def _stack(self, values: list[Any], path: Path) -> Columns:
        kinds, field = {self.kind} if self.kind else kinds_of(values), _named(path)
        if any(issubclass(kind, Mapping | tuple) for kind in kinds) and any(map(_has_fields, values)):
            layouts = {repr(_layout(value)) for value in values}
            raise ValueError(
                f"cannot batch {field}: the fields differ, as in {', '.join(sorted(layouts)[:3])}"
            )
        numeric = {kind for kind in kinds if _is_numeric(kind)}
        if not numeric:
            return values
        if numeric != kinds:
            names = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise ValueError(f"cannot batch {field}: numbers are mixed with other things ({names})")
        if kinds == {int}:  # Ids, labels and tokens. `struct` converts them in half of NumPy's time.
            column = self.allocate(path, (len(values),), np.dtype(np.int64))
            with suppress(struct.error):  # For an integer that does not fit, `_numbers` has the message.
                for start in range(0, len(values), _PACKED_AT_ONCE):
                    part = values[start : start + _PACKED_AT_ONCE]
                    struct.pack_into(f"{len(part)}q", column.data, 8 * start, *part)
                return column
        if len(kinds) == 1 and _number_dtype(type(values[0])) is not None:
            return self._column(_numbers(values, field), path)

        tensors = set(filter(is_tensor, kinds))
        if tensors and any(map(numpy_lacks, {value.dtype for value in values if type(value) in tensors})):
            return self._stack_widened(values, path)
        arrays = values if kinds == {np.ndarray} else _as_arrays(values, kinds, field)
        shapes, dtypes = {array.shape for array in arrays}, {array.dtype for array in arrays}
        if self.alike and len(shapes) + len(dtypes) > 2:
            raise _Uneven
        # As in torch, integers among floats take the floats' dtype.
        dtype = np.result_type(*([dtype for dtype in dtypes if dtype.kind in "fc"] or dtypes))
        if len(dtypes) > 1 and dtype.kind in "fc":
            for whole in sorted((each for each in dtypes if each.kind in "iu"), key=str):
                check_integers(
                    np.concatenate([it.ravel() for it in arrays if it.dtype == whole]), dtype, field
                )
        if len(shapes) > 1:
            return self._pad(arrays, sorted(shapes), dtype, path, field)
        column = self.allocate(path, (len(arrays), *arrays[0].shape), dtype)
        for row, array in enumerate(arrays):
            column[row] = array
        return column

    def _stack_widened(self, values: list[Any], path: Path) -> Columns:
        """No array can hold bfloat16 and its like, so they go through float32 and end as a tensor."""
        if self.alike:
            raise _Uneven
        column = self._stack(
            [as_array(value) if _is_narrow_float(value) else value for value in values], path
        )
        dtypes = {getattr(value, "dtype", None) for value in values}
        if len(dtypes) > 1:
            return column
        if len({value.shape for value in values}) > 1:
            padding_in(values[0].dtype, self._padding(path), _named(path))
        return as_tensor(column).to(values[0].dtype)

    def _check_padding(self, column: Columns, path: Path) -> None:
        """Refuse a wrong `pad_value` at the first batch, even if that batch needs no padding."""
        if (value := self._padding(path)) is None:
            return
        # One value for several fields may be meant for some of them only.
        own = bool(path) and self._padding(path[:-1]) is None
        if not isinstance(column, list):
            if own and column.ndim > 1:
                padding_in(column.dtype, value, _named(path))
        elif list in kinds_of(column) and (own or _lists_numbers(column)):
            raise ValueError(
                f"cannot pad {_named(path)}: a Python list is left as it is, and only arrays are padded. "
                "Convert it with np.asarray, or give pad_value as a dict that leaves this field out."
            )

    def _padding(self, path: Path) -> Any:
        value = self.pad_value
        for name in path:
            value = value.get(name) if isinstance(value, Mapping) else value
        return None if isinstance(value, Mapping) else value

    def _pad_ragged(self, rows: Ragged, path: Path) -> Columns:
        if self.alike:
            raise _Uneven
        shape = len(rows), rows.longest
        if (
            (value := self._padding(path)) is None
            or math.prod(shape) == len(rows.values)
            or not rows.values.dtype.isnative
        ):
            return self._stack(list(rows), path)
        value = padding_in(rows.values.dtype, value, _named(path))
        rows.pad_into(column := self.allocate(path, shape, rows.values.dtype), value)
        return column

    def _pad(
        self, arrays: list[Any], shapes: list[tuple[int, ...]], dtype: np.dtype[Any], path: Path, field: str
    ) -> NDArray[Any]:
        if (value := self._padding(path)) is None or len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"cannot batch {field}: the shapes differ, as in {shapes[0]} and {shapes[-1]}. "
                "Resize or crop them first, or give batch() a pad_value or a collate function."
            )
        column: NDArray[Any] = self.allocate(path, (len(arrays), *map(max, *shapes)), dtype)
        column[...] = padding_in(dtype, value, field)
        for row, array in enumerate(arrays):
            column[row][tuple(map(slice, array.shape))] = array
        return column


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """In this machine's byte order, which stacking single arrays gives too."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _named(path: Path) -> str:
    return f"the field {'.'.join(map(str, path))!r}" if path else "the samples"


def _numbers(values: list[Any], field: str) -> NDArray[Any]:
    """`values` are scalars of one type."""
    try:
        array = np.fromiter(values, _number_dtype(type(values[0])), len(values))
    except OverflowError:
        raise OverflowError(
            f"cannot batch {field}: int64 cannot hold {max(values, key=abs)}. "
            "Give the values as np.uint64, or as strings."
        ) from None
    python_floats = array.dtype.kind in "fc" and not isinstance(values[0], np.generic)
    return narrowed(array, field) if python_floats else array


def _as_arrays(values: list[Any], kinds: set[type], field: str) -> list[Any]:
    """Each number is converted as it would be alone, since a chunk of such numbers may already have been."""
    numbers = {
        kind: iter(_numbers([value for value in values if type(value) is kind], field))
        for kind in kinds
        if _number_dtype(kind) is not None
    }
    return [np.asarray(next(numbers[type(it)]) if type(it) in numbers else it) for it in values]


def _lists_numbers(values: list[Any]) -> bool:
    kinds = kinds_of(values)
    if any(map(_is_numeric, kinds)):
        return True
    return list in kinds and any(_lists_numbers(value) for value in values if type(value) is list)


def _is_narrow_float(value: Any) -> bool:
    return is_tensor(type(value)) and numpy_lacks(value.dtype)


def _has_fields(value: Any) -> bool:
    return isinstance(value, Mapping | tuple) and len(value) > 0


def _layout(value: Any) -> Any:
    if isinstance(value, Mapping):
        return sorted(map(str, value))
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else type(value).__name__


def _is_numeric(kind: type) -> bool:
    if issubclass(kind, str | bytes):  # NumPy's own strings are among its scalars.
        return False
    return issubclass(kind, int | float | complex | np.ndarray | np.generic) or is_tensor(kind)


def _number_dtype(kind: type) -> np.dtype[Any] | None:
    """The dtype of every value of this type, if they have just one."""
    if issubclass(kind, np.generic):
        return np.dtype(kind) if np.dtype(kind).kind in "buifc" else None
    return next((np.dtype(dtype) for number, dtype in _NUMBERS if issubclass(kind, number)), None)


def narrowed(wide: NDArray[Any], field: str) -> NDArray[Any]:
    """Python's floats or complex numbers, in single precision. Only small ones may be rounded."""
    dtype = np.dtype(np.float32 if wide.dtype.kind == "f" else np.complex64)
    if np.abs(wide).max() <= _WHOLE_IN_FLOAT32:
        return wide.astype(dtype)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    for part in (np.real, np.imag):
        if (changed := (np.abs(part(wide)) > _WHOLE_IN_FLOAT32) & (part(narrow) != part(wide))).any():
            raise ValueError(
                f"cannot batch {field}: {dtype} would change {wide[changed][0].item()} to "
                f"{narrow[changed][0].item()}. Give the values as np.{wide.dtype} to keep them, "
                f"or as np.{dtype} to round them."
            )
    return narrow


def check_integers(integers: NDArray[Any], dtype: np.dtype[Any], field: str) -> None:
    """Refuse those that the float `dtype` would change."""
    whole = 2 ** (np.finfo(dtype).nmant + 1)
    if not integers.size or -whole <= int(integers.min()) <= int(integers.max()) <= whole:
        return
    with np.errstate(over="ignore"):
        floats = integers.astype(dtype)
    # Python compares an integer with a float exactly, and NumPy does not.
    if (changed := integers.astype(object) != floats.astype(object)).any():
        raise ValueError(
            f"cannot batch {field}: its dtypes differ, and {dtype} would change the integer "
            f"{integers[changed][0]} to {floats[changed][0].item()}. Give every sample the same dtype."
        )


def padding_in(dtype: Any, value: Any, field: str) -> NDArray[Any]:
    """`value` in a dtype of NumPy's or torch's. A float may be rounded, but an integer must be exact."""
    given = as_array(value) if is_tensor(type(value)) else np.asarray(value)
    try:
        if (cast := _held(dtype, given)) is not None:
            return cast
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"cannot pad {field}: {dtype} cannot hold the pad_value {value!r}. "
        "Give pad_value as a dict, with a value that fits each field, or convert the field to a wider dtype."
    )


def _held(dtype: Any, given: NDArray[Any]) -> NDArray[Any] | None:
    ours = dtype if isinstance(dtype, np.dtype) else np.dtype(np.float32)
    if ours.kind not in "buifc":
        cast = given.astype(ours)
        return None if ours.kind in "SU" and (cast != given.astype(ours.kind)).any() else cast
    with np.errstate(all="ignore"):
        cast = np.asarray(given if ours.kind == "c" else given.real).astype(ours)
        if ours is not dtype:
            cast = as_array(as_tensor(cast).to(dtype))
        if cast.tolist() == given.tolist():
            return cast
        rounds = ours.kind in "fc" and given.dtype.kind in "fc"
        close = rounds and np.allclose(cast.astype(complex), given, _MOST_ROUNDING, 0, equal_nan=True)
    return cast if close else None
