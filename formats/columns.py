"""Columns: several samples, stored field by field.

Columns are a tree. Its branches are dicts and tuples, and each leaf is an array or a list with one entry
for each sample. So a plain list of samples is the simplest case: a tree of one leaf.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Columns: TypeAlias = Any
Ints: TypeAlias = NDArray[np.int64]

SCALARS = frozenset({int, float, bool, type(None)})
IMMUTABLE = SCALARS | {str, bytes}


def field_names(given: Any, argument: str) -> list[str] | None:
    """The fields that the user chose in `argument`: a name, several, or None for all."""
    if given is None:
        return None
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be a name, a list of names or None, not {given!r}")
    return list(dict.fromkeys(map(str, sorted(names) if isinstance(given, set | frozenset) else names)))


def like(branch: tuple[Any, ...], values: Iterable[Any]) -> tuple[Any, ...]:
    """`values` as a tuple of the same kind as `branch`: named or plain."""
    return getattr(branch, "_make", tuple)(values)


def map_leaves(fn: Callable[[Any], Any], tree: Columns) -> Columns:
    if isinstance(tree, dict):
        return {name: map_leaves(fn, branch) for name, branch in tree.items()}
    if isinstance(tree, tuple):
        return like(tree, [map_leaves(fn, branch) for branch in tree])
    return fn(tree)


def leaves(tree: Columns) -> Iterator[Any]:
    if isinstance(tree, dict | tuple):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def to_samples(columns: Columns) -> list[Any]:
    if isinstance(columns, dict):
        return [dict(zip(columns, row, strict=True)) for row in _rows(columns.values())]
    if isinstance(columns, tuple):
        return [like(columns, row) for row in _rows(columns)]
    return columns if isinstance(columns, list) else list(columns)


def _rows(branches: Iterable[Columns]) -> Iterator[tuple[Any, ...]]:
    return zip(*map(to_samples, branches), strict=True)


def split_fields(samples: list[Any]) -> Columns:
    """A list for each field if all the samples have the same fields, and otherwise `samples` itself."""
    first = samples[0]
    if type(first) is dict and set(map(type, samples)) == {dict}:  # The usual case, with no Python loop.
        with suppress(KeyError):
            if set(map(len, samples)) == {len(first)} != {0}:
                return {name: list(map(itemgetter(name), samples)) for name in first}
    elif isinstance(first, Mapping) and first:
        if all(isinstance(sample, Mapping) and sample.keys() == first.keys() for sample in samples):
            return {name: [sample[name] for sample in samples] for name in first}
    elif isinstance(first, tuple) and first:  # noqa: SIM102
        if all(type(sample) is type(first) and len(sample) == len(first) for sample in samples):
            return like(first, map(list, zip(*samples, strict=True)))
    return samples


def concatenated(parts: list[Columns]) -> Columns:
    """All the rows of `parts`. They are joined field by field if alike, since making samples is slow."""
    first = parts[0]
    if all(type(part) is type(first) for part in parts):
        if type(first) is dict and all(list(part) == list(first) for part in parts):
            return {name: concatenated([part[name] for part in parts]) for name in first}
        if isinstance(first, tuple) and all(len(part) == len(first) for part in parts):
            return like(first, map(concatenated, map(list, zip(*parts, strict=True))))
        if type(first) is np.ndarray and len({(part.shape[1:], part.dtype) for part in parts}) == 1:
            return np.concatenate(parts, dtype=first.dtype)
    return [sample for part in parts for sample in to_samples(part)]


@dataclass(frozen=True, eq=False)
class Ragged:
    """A column of rows of unequal length, which a kernel can pad. Only the batcher is ever given one.

    Row i is `values[bounds[i] : bounds[i + 1]]`.
    """

    values: NDArray[Any]
    bounds: Ints

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def longest(self) -> int:
        return int(np.diff(self.bounds).max())

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, rows: slice) -> "Ragged":
        assert rows.step is None
        span = range(len(self))[rows]
        bounds = self.bounds[span.start : span.start + len(span) + 1]
        return Ragged(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(split(self.values, self.bounds))

    def pad_into(self, column: NDArray[Any], value: Any) -> None:
        """`column` is contiguous, of the values' dtype, and as wide as the longest row."""
        from headrace.formats.native import pad  # It loads Numba.

        padding = np.empty(column.shape[1], column.dtype)
        padding[...] = value
        pad(self.values.ctypes.data, self.bounds, padding, column)


def split(values: Any, bounds: Ints) -> list[Any]:
    return [values[start:end] for start, end in pairwise(bounds.tolist())]
