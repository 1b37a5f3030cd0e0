"""The reader: from a chunk's ids to its bytes, or to the items of a source that has no files."""

import bisect
import math
import operator
import os
import re
import sys
from abc import abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from headrace.batch import ID, Rows, numpy_lacks
from headrace.formats.columns import SCALARS, Columns, Ints
from headrace.formats.errors import StoreError
from headrace.formats.remote.fetch import Fetch
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import Extent, Ids, Source, has_urls, overrides, promises
from headrace.formats.storage.extents import Extents, Records, supplied_by
from headrace.formats.urls import is_url
from headrace.runtime.chunk import Chunk, detached, is_tensor, size_of
from headrace.runtime.failure import Failure
from headrace.runtime.step import Job
from headrace.runtime.waiting import in_thread
from headrace.steps import Call, ColumnStep
from headrace.transforms.fields import AllocateColumn
from headrace.transforms.random import salt_of

_SAMPLES_LOCATED = 1024
_SMALL_FILES_AT_ONCE = 16
_UNMEASURED_OBJECTS = 64  # The most objects of unknown size that one chunk asks a store for.
_ITEMS_SAMPLED = 64

_PLAIN_FEATURE = re.compile(r"Value|ClassLabel|Array\dD")
_NUMBER = re.compile(r"int\d+|uint(8|16|32)|float\d+")
_OTHER_PLAIN_DTYPE = re.compile(r"bool|(large_)?(string|binary)")


class SourceStep(ColumnStep):
    """The base of the reader and the parser. Both call a source, which may wait for a store."""

    outlives_job = opaque = asks_source = True
    by_blocks = False
    """Its source decodes blocks of samples."""
    window_rows = math.inf
    """Under a shuffle by blocks, how many rows this rank takes from a window before the next one begins."""
    shares_state = False
    """Its source keeps decoded blocks or a growing index, which threads can share and processes cannot."""
    remote = False
    """It waits for a store, which takes about as long for a chunk as for one sample."""

    def __init__(self, source: Source, waits: Waits, on: str | None) -> None:
        self._source, self._waits, self.on = source, waits, on
        self.runs_user_code = not promises(source, "stateless")

    @abstractmethod
    def _ask(self, columns: Columns, ids: Ids) -> Columns: ...

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        with supplied_by(allocate and partial(allocate, None)):
            return self._ask(columns, rows[:, ID].copy())

    def weigh(self, chunk: Chunk) -> Ints | None:
        with suppress(Exception):  # Reading the chunk then finds the sample that is at fault.
            if (weights := self._source.weigh(chunk.ids)) is not None:
                return np.asarray(weights, np.int64).reshape(len(chunk))
        return None

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        return self._waits.call(super().__call__, chunk, job)


class Read(SourceStep):
    """Reads a chunk's extents. On the loop, its requests and its long local reads wait side by side."""

    name = "reader"

    def __init__(self, source: Source, waits: Waits, on: str | None) -> None:
        super().__init__(source, waits, on)
        self.long_reads, self._by_extents = source.long_reads, not overrides(source, "read")
        self._small_files = promises(source, "small_files") and not has_urls(source)
        if self._by_extents and not promises(source, "small_files"):
            _note_versions(source)

    def stride(self, byte_limit: int) -> int:
        return _SMALL_FILES_AT_ONCE if self._small_files else super().stride(byte_limit)

    def __call__(self, chunk: Chunk, job: Job) -> Chunk:
        if overrides(self._source, "data_files") and not chunk.failed:
            with suppress(Exception):  # Halving the chunk then finds the sample that is at fault.
                # The chunk is located only once, both to be weighed and to be read.
                if isinstance(extents := self._waits.call(self._source.locate, chunk.ids), Extents):
                    chunk = chunk.holding(extents, failed=False)
        return super().__call__(chunk, job)

    def weigh(self, chunk: Chunk) -> Ints | None:
        if isinstance(chunk.data, Extents):
            return chunk.data.lengths
        weights = super().weigh(chunk)
        # A `stat` for each small file would cost more than reading the files a few at a time.
        if weights is None and self._by_extents and not self._small_files:
            with suppress(Exception):
                lengths = self._lengths([Extent(*extent) for extent in self._source.locate(chunk.ids)])
                return None if None in lengths else np.array(lengths, np.int64).reshape(len(chunk))
        return weights

    def _lengths(self, extents: list[Extent], *, asks: bool = False) -> list[int | None]:
        """A whole object that was never listed or read has None, unless `asks` allows a request for it."""
        access = self._source._file_access
        whole = [file for file, _, length in extents if length is None]
        whole = [file for file in whole if asks or not is_url(file) or access._client.stamps.get(str(file))]
        sizes = dict(zip(whole, access.sizes(whole).tolist(), strict=True))
        return [sizes.get(file) if length is None else length for file, _, length in extents]

    def _ask(self, columns: Columns, ids: Ids) -> Columns:
        records = self._source.read(columns if isinstance(columns, Extents) else self._source.locate(ids))
        return records if isinstance(records, Records) else list(records)

    async def on_loop(self, chunk: Chunk, job: Job, timeout: float | None) -> Chunk:
        """Only the waiting is done on the loop. Whatever blocks is done on threads."""
        try:
            if (planned := await in_thread(partial(self._waits.call, self._plan, chunk, job))) is None:
                return await in_thread(partial(self, chunk, job))
            chunk, rows, fetch = planned
            await fetch.run()
            return await in_thread(partial(self._filled, chunk, rows, fetch))
        except StoreError as error:
            return chunk.holding([Failure(error, self.name, fatal=True)] * len(chunk))

    def _plan(self, chunk: Chunk, job: Job) -> tuple[Chunk, list[int], Fetch] | None:
        """The part of the chunk that fits the byte limit, its rows that are in no cache, and their reads.

        None if the source has to read the chunk itself.
        """
        source = self._source
        rows = [row for row, item in enumerate(chunk.items()) if type(item) is not Failure]
        try:
            located = source.locate(chunk.ids[rows])
            if not source._is_raw(located) or len(extents := [Extent(*each) for each in located]) != len(
                rows
            ):
                return None
            weights = np.zeros(len(chunk), np.int64)
            lengths = self._lengths(extents, asks=job.strict)
            guess = (job.byte_limit or 0) // _UNMEASURED_OBJECTS
            weights[rows] = [guess if length is None else length for length in lengths]
            part = job.fitting(chunk, weights)
            count = bisect.bisect_left(rows, len(part))
            fetch = source._file_access.fetch(extents[:count])
        except StoreError:
            raise
        except Exception:
            job.cut = None
            return None  # Halving the chunk then finds the sample that is at fault.
        return part, rows[:count], fetch

    def _filled(self, chunk: Chunk, rows: list[int], fetch: Fetch) -> Chunk:
        items: list[Any] = list(chunk.items())
        for row, record in zip(rows, fetch.records(), strict=True):
            items[row] = record if type(record) is bytes else Failure(record, self.name)
        filled = chunk.holding(items)
        if not self._by_extents and not filled.failed:  # Its own `read` would have joined the records.
            return chunk.holding(Records.of(items), failed=False)
        return filled


def reads_urls(source: Source) -> bool:
    """Whether it was given URLs. One that only names them in `locate` is judged by its first extent."""
    if has_urls(source) or overrides(source, "read"):
        return has_urls(source)
    try:
        return source.storage_options is not None or is_url(source.locate(np.array([0]))[0][0])
    except Exception:
        return False


def _note_versions(source: Source) -> None:
    """Look at the files that it takes parts of now, or each worker could find another version of them."""
    count = min(len(source), _SAMPLES_LOCATED)
    with suppress(Exception):  # Reading then finds the sample that is at fault.
        access, extents = source._file_access, source.locate(np.arange(count) * len(source) // count)
        access.hold(map(os.fsdecode, source.data_files()))
        access.sizes({file for file, offset, _ in extents if offset and not is_url(file)})


class Gather(ColumnStep):
    """Copies items out of a range, an array, a list or a tuple. No code of the user's runs."""

    name = "reader"

    def __init__(self, source: Any, on: str | None) -> None:
        self._source = source
        # A list stays in this process, because each worker would need a copy of all its objects.
        self.on = on or ("thread" if isinstance(source, list | tuple) else None)
        self.light = self.on is None

    def weigh(self, chunk: Chunk) -> Ints:
        ids = chunk.rows[:, ID]
        some = map(self._source.__getitem__, ids[:: len(ids) // _ITEMS_SAMPLED + 1].tolist())
        if SCALARS.issuperset(map(type, some)):  # Weighing numbers would take longer than gathering them.
            return np.zeros(len(ids), np.int64)
        return np.fromiter(map(size_of, map(self._source.__getitem__, ids.tolist())), np.int64, len(ids))

    def apply(self, columns: Columns, rows: Rows, allocate: AllocateColumn | None) -> Columns:
        if isinstance(self._source, np.ndarray) and not self._source.dtype.hasobject:
            return np.asarray(self._source[rows[:, ID]])
        if isinstance(self._source, range) and max(abs(self._source.start), abs(self._source.stop)) < 2**62:
            return (rows[:, ID] * self._source.step + self._source.start).tolist()
        return detached(list(map(self._source.__getitem__, rows[:, ID].tolist())))


class GetItem(Call):
    """Calls a data set's own `__getitem__`."""

    gets_indices = True

    def __init__(self, source: Any, on: str, protect: bool) -> None:
        """With `protect`, samples are copied, because a later function might change them in place."""
        name = f"reader({type(source).__name__}.__getitem__)"
        super().__init__(name, partial(operator.getitem, source), salt_of("source"), on, None, rng=False)
        self.keep = (lambda sample, _: detached(sample)) if protect else None

    def inputs(self, chunk: Chunk) -> list[Any]:
        ids: list[Any] = chunk.rows[:, ID].tolist()
        return [item or index for item, index in zip(chunk.data, ids, strict=True)] if chunk.failed else ids


class ReadTable(ColumnStep):
    """Reads a Hugging Face `datasets.Dataset` a chunk at a time, many times faster than row by row."""

    name = "reader(Dataset)"

    def __init__(self, source: Any, on: str | None, *, only_stacked: bool) -> None:
        """`only_stacked` says that nothing sees a sample before the batcher, so tensors can stay whole."""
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
        # Images stay tensors, because later steps take a tensor to have its channels first.
        whole = self._only_stacked and is_tensor(type(values)) and values.ndim != 4
        return values.numpy() if whole and not numpy_lacks(values.dtype) else list(values)


def is_plain_table(source: Any) -> bool:
    """Whether it is a Hugging Face Dataset whose rows are the same whichever others are read with them.

    A transform may be random, or pad to its batch. In an array, one null turns all the integers into floats.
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
    array = getattr(array, "storage", array)  # An extension type wraps a plain array.
    if hasattr(array, "values"):  # Lists.
        return bool(array.null_count) or _has_nulls(array.values)
    return bool(array.null_count) or any(_has_nulls(array.field(n)) for n in range(array.type.num_fields))
