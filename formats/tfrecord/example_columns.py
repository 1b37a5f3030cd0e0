"""Turning what `read_examples` finds in a chunk of Examples into columns, or into an error message."""

import difflib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.formats.columns import Columns, Ragged, split
from headrace.formats.errors import FormatError
from headrace.formats.source import Ids
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Bytes, Records, bytes_between, new_bytes
from headrace.formats.tfrecord.example_wire import MISSING, join, key_table, measure, read_examples
from headrace.formats.tfrecord.examples import (
    KINDS,
    NOT_AN_EXAMPLE,
    Feature,
    Fixed,
    Raw,
    VarLen,
    key_bytes,
    parse_example,
    parse_sequence_example,
)

_KEYS_SHOWN = 40


class ColumnReader:
    """Reads `features`, and the int64 features called `dimensions` that the shapes of Raw ones name."""

    def __init__(self, features: dict[str, Feature], dimensions: list[str]) -> None:
        self._features = features
        kinds = {key: "bytes" if isinstance(it, Raw) else it.dtype for key, it in features.items()}
        kinds |= dict.fromkeys(dimensions, "int64")
        self._keys = {key: (number, kind) for number, (key, kind) in enumerate(kinds.items())}
        names = Records.of(list(map(key_bytes, kinds)))
        numbers = np.array([KINDS.index(kind) + 1 for kind in kinds.values()])
        self._wanted = names.data, key_table(names.data, names.starts, names.ends), numbers

    def __call__(self, data: Bytes, starts: Ids, ends: Ids) -> Columns:
        if not len(starts):
            return {key: [] for key in self._features}
        valid, counts, summary, integers, floats = read_examples(data, starts, ends, *self._wanted)
        if not valid:
            raise FormatError(f"the record is not an Example. {NOT_AN_EXAMPLE}")
        floats = floats.view(np.float32)
        parsed = _ParsedChunk(
            self._features, self._keys, data, starts, ends, counts, summary.tolist(), integers, floats
        )
        return {key: _COLUMNS[type(feature)](parsed, key, feature) for key, feature in self._features.items()}


@dataclass(slots=True)
class _ParsedChunk:
    """A chunk of records, and the results of `read_examples` for it."""

    features: dict[str, Feature]
    keys: dict[str, tuple[int, str]]
    data: Bytes
    starts: Ids
    ends: Ids
    counts: Ids
    summary: list[list[int]]
    integers: Ids
    floats: Any

    def values(self, key: str, count: int | None, optional: bool) -> tuple[Any, Ids | None]:
        """All of a key's values, and each record's count of them, or None if the counts are equal.

        Each record must have `count` values, or any number if `count` is None.
        """
        number, kind = self.keys[key]
        least, most, start, end = self.summary[number]
        values = (self.floats if kind == "float32" else self.integers)[start:end]
        if least == most and count in (None, most):
            return values, None
        counts = self.counts[:, number]
        fits = counts >= 0 if count is None else counts == count
        if not (fits := fits | (counts == MISSING) if optional else fits).all():
            raise FormatError(self._mismatch_message(key, int(fits.argmin()), count))
        return values, np.maximum(counts, 0)

    def bytes_at(self, spans: Ids) -> list[bytes]:
        return bytes_between(self.data, spans[::2], spans[1::2])

    def _mismatch_message(self, key: str, row: int, expected: int | None) -> str:
        number, kind = self.keys[key]
        count, feature = int(self.counts[row, number]), self.features.get(key)
        if count == MISSING:
            remedy = "Check the key" + (", or give Fixed a default." if isinstance(feature, Fixed) else ".")
            return _missing_message(key, self.data[self.starts[row] : self.ends[row]].tobytes(), remedy)
        if count < MISSING:
            found = KINDS[MISSING - count - 1]
            problem, remedy = f"holds {found}, not {kind}", f"Read it with Fixed or VarLen as {found!r}"
            remedy += ", or with Raw if the bytes are an array." if found == "bytes" else "."
        else:
            problem = f"has {count} value{'s' * (count != 1)}, not {expected}"
            remedy = f"Read it with VarLen({kind!r})."
            if isinstance(feature, Fixed):
                remedy += " Or fix the shape." if count else " A default is not for an empty list."
        if not isinstance(feature, Fixed | Raw) and expected is not None:
            remedy = "A dimension of a Raw must be one int64: name another key, or give a number or -1."
        return f"the feature {key!r} {problem}. {remedy}"


def _missing_message(key: str, record: bytes, remedy: str) -> str:
    problem = f"the feature {key!r} is missing"
    try:
        keys = sorted(parse_example(record))
    except FormatError as error:
        return f"{problem}, and {error}"
    if key in keys:
        return f"{problem}: its key is there, but with no kind of value. {remedy}"
    try:
        steps = parse_sequence_example(record)[1]
    except FormatError:
        steps = {}
    if key in steps:
        return (
            f"{problem} from the context: it is a feature list of a SequenceExample. "
            "Read the file with features=None, and map parse_sequence_example."
        )
    if not keys or not all(map(str.isprintable, keys)):
        problem += f", and the record has no {'readable ' * bool(keys)}keys, so it may not be an Example"
        return f"{problem}. {remedy} If it is not an Example: {NOT_AN_EXAMPLE}"
    shown = ", ".join(repr(name[:100]) for name in keys[:_KEYS_SHOWN])
    shown += f" and {len(keys) - _KEYS_SHOWN} more" * (len(keys) > _KEYS_SHOWN)
    guess = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(key, keys, 1, 0.8))
    return f"{problem}. The record has {shown}.{guess} {remedy}"


def _fixed(parsed: _ParsedChunk, key: str, feature: Fixed) -> Any:
    rows, size = len(parsed.starts), math.prod(feature.shape)
    values, counts = parsed.values(key, size, optional=feature.default is not None)
    if is_bytes := feature.dtype == "bytes":
        values = np.array(parsed.bytes_at(values), object)
    if counts is not None:
        present, values = values, np.empty((rows, size), values.dtype)
        values[...] = np.array(feature.default, values.dtype)
        values[counts > 0] = present.reshape(-1, size)
    column = values.reshape(rows, *feature.shape)
    return column.tolist() if is_bytes else column


def _var_len(parsed: _ParsedChunk, key: str, feature: VarLen) -> Any:
    rows = len(parsed.starts)
    values, counts = parsed.values(key, None, optional=True)
    if feature.dtype == "bytes":
        values = parsed.bytes_at(values)
        return split(values, _bounds(np.full(rows, len(values) // rows) if counts is None else counts))
    if counts is None or counts.min() == counts.max():
        return values.reshape(rows, len(values) // rows)
    return Ragged(values, _bounds(counts))


def _raw(parsed: _ParsedChunk, key: str, feature: Raw) -> Any:
    rows, dtype = len(parsed.starts), np.dtype(feature.dtype)
    spans, _ = parsed.values(key, 1, optional=False)
    least, most, total = measure(spans)
    join(parsed.data, spans, joined := new_bytes(total))
    sizes: Any = feature.shape
    if str not in map(type, sizes) and least == most == math.prod(sizes) * dtype.itemsize:
        return _numbers(joined, dtype).reshape(rows, *sizes)
    lengths = spans[1::2] - spans[::2]
    shapes = _shapes(parsed, key, feature, lengths)
    if (shapes == shapes[0]).all():
        return _numbers(joined, dtype).reshape(rows, *shapes[0])
    parts = split(_numbers(joined, dtype), _bounds(lengths // dtype.itemsize))
    return list(map(np.ndarray.reshape, parts, shapes.tolist()))


def _shapes(parsed: _ParsedChunk, key: str, feature: Raw, lengths: Ids) -> Ids:
    """Each record's shape. It raises unless the shape takes exactly the record's `lengths` bytes."""
    shapes = np.empty((len(lengths), len(feature.shape)), np.int64)
    for axis, size in enumerate(feature.shape):
        shapes[:, axis] = _dimension(parsed, size) if isinstance(size, str) else abs(size)
    item_bytes = np.dtype(feature.dtype).itemsize
    # Logarithms cannot overflow. Zeros count as 1, since NumPy refuses even an empty array with huge axes.
    fits = (shapes >= 0).all(1) & (np.log2(np.maximum(shapes, 1)).sum(1) <= math.log2(2 * MAX_RECORD_BYTES))
    expected = shapes.prod(1) * item_bytes
    rest = lengths // np.maximum(expected, 1) if -1 in feature.shape else 1
    if not (fits := fits & (expected * rest == lengths)).all():
        row = int(fits.argmin())
        raise FormatError(_length_message(key, feature, shapes[row].tolist(), int(lengths[row])))
    if -1 in feature.shape:
        shapes[:, feature.shape.index(-1)] = rest
    return shapes


def _length_message(key: str, feature: Raw, sizes: list[int], length: int) -> str:
    shape = tuple(-1 if given == -1 else size for given, size in zip(feature.shape, sizes, strict=True))
    expected = math.prod(sizes) * np.dtype(feature.dtype).itemsize
    takes = f"takes a multiple of {expected}" if -1 in shape else f"takes {expected}"
    return (
        f"the feature {key!r} has {length} byte{'s' * (length != 1)}, but {feature.dtype} of shape {shape} "
        f"{'is impossible' if min(sizes, default=0) < 0 or expected == length else takes}. "
        "Check the dtype and shape. If it is an encoded image, read it with Fixed('bytes') and decode it."
    )


def _dimension(parsed: _ParsedChunk, key: str) -> Any:
    feature = parsed.features.get(key)
    return _fixed(parsed, key, feature if isinstance(feature, Fixed) else Fixed("int64")).ravel()


def _numbers(joined: Bytes, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "b":
        return joined != 0
    return joined.view(dtype) if dtype.isnative else joined.view(dtype).astype(dtype.newbyteorder())


def _bounds(counts: Ids) -> Ids:
    return np.concatenate([[0], counts.cumsum()])


_COLUMNS: dict[type, Any] = {Fixed: _fixed, VarLen: _var_len, Raw: _raw}
