"""Where a cache keeps its samples: in segments, which are either in memory or files in a folder.

A store writes its samples into a draft, and publishes the draft as a segment, which never changes. Its
index has the entries of the draft and of every segment that it has found.
"""

import fcntl
import logging
import os
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, to_samples
from headrace.formats.storage.extents import Bytes, groups_of
from headrace.formats.storage.stored import InMemory, Payloads, sums_size
from headrace.formats.writer import naming
from headrace.ops.cache import segments
from headrace.ops.cache.layouts import FILTERED, PICKLED, Layout, Wanted, by_layout, decode, encode
from headrace.ops.cache.segments import (
    KEY,
    LAYOUT,
    LENGTH,
    OFFSET,
    SEGMENT,
    VERSION_1,
    CacheError,
    Draft,
    Index,
)
from headrace.runtime.failure import DROPPED, describe

_log = logging.getLogger("headrace")

_MOST_LAYOUTS = 256  # Samples of further layouts are pickled, since each layout is read by itself.
_SEGMENT_BYTES = 256 << 20
_SEGMENT_SECONDS = 30.0  # About the most work that a kill can cost.
_MOST_DROPPED = 0.25  # A segment is rewritten once this share of its bytes is dropped.
_REWRITTEN_BYTES = 16 << 20  # How much of a segment is in memory while it is rewritten.


class Store(ABC):
    """Samples by 64-bit key. What was put is seen at once by this object, and by others once published."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # `find` never takes it, since a writer holds it during I/O.
        self._layouts: list[Layout] = [FILTERED, PICKLED]
        self._numbers = {layout: number for number, layout in enumerate(self._layouts)}
        self._drafted: list[Ints] = []

    def open(self) -> None:
        """Call it before anything but `publish` and `close`. Until then the store has touched no file."""
        self._start_index()
        self._scan()

    def _start_index(self) -> None:
        from headrace.formats.storage.hash_table import HashTable  # It loads Numba.

        self._index = HashTable(SEGMENT + 1)

    def keys(self) -> Ints:
        return np.array(self._index.entries()[KEY])

    def find(self, keys: Ints) -> Ints:
        """Each key's entry, in a column. A key with none has a negative LENGTH. It does no I/O."""
        return self._index.find(keys)

    def has(self, keys: Ints) -> NDArray[np.bool_]:
        return self._index.has(keys)

    def is_filtered(self, entries: Ints) -> NDArray[np.bool_]:
        """Whether a filter dropped each entry's sample."""
        found: NDArray[np.bool_] = entries[LAYOUT] == self._numbers[FILTERED]
        return found

    def get(self, keys: Ints) -> list[Any]:
        return to_samples(self.load(self.find(keys), Wanted()))

    def load(self, entries: Ints, wanted: Wanted) -> Columns:
        """Copies of the samples: as columns if they have one layout, and otherwise as a list."""
        numbers = entries[LAYOUT]
        if len(numbers) and (numbers == numbers[0]).all():
            if numbers[0] < 0:
                raise KeyError(int(entries[KEY, 0]))
            return self._decode(self._layouts[numbers[0]], entries, wanted)
        samples: list[Any] = [None] * len(numbers)
        for rows in groups_of(numbers).values():
            for row, sample in zip(
                rows.tolist(), to_samples(self.load(entries[:, rows], Wanted())), strict=True
            ):
                samples[row] = sample
        return samples

    def _decode(self, layout: Layout, entries: Ints, wanted: Wanted) -> Columns:
        if layout == FILTERED:
            return [DROPPED] * entries.shape[1]
        return decode(layout, self._payloads(entries), entries[LENGTH], wanted)

    def put(self, keys: Ints, columns: Columns) -> None:
        """A sample may be DROPPED."""
        for layout, rows, samples in by_layout(columns) if len(keys) else ():
            if layout not in self._numbers and len(self._layouts) >= _MOST_LAYOUTS:
                layout = PICKLED
            data, offsets, lengths = encode(layout, samples)
            entries = np.empty((SEGMENT + 1, len(offsets)), np.int64)
            with self._lock:
                entries[SEGMENT], start = self._append(data)
                entries[KEY], entries[OFFSET], entries[LENGTH] = keys[rows], start + offsets, lengths
                entries[LAYOUT] = self._number(layout)
                self._drafted.append(entries)
                self._index.add(entries)

    def _number(self, layout: Layout) -> int:
        if layout not in self._numbers:
            self._numbers[layout] = len(self._layouts)
            self._layouts.append(layout)
        return self._numbers[layout]

    def _add(self, index: Index, segment: int) -> None:
        """Add the entries of a segment that was found."""
        entries = np.vstack([index.entries[:SEGMENT], np.full(index.entries.shape[1], segment)])
        entries[LAYOUT] = np.array(list(map(self._number, index.layouts)), np.int64)[entries[LAYOUT]]
        self._index.add(entries)

    def sync(self) -> None:
        """If it is time to, publish what was put and look for what others have published."""
        if self._is_due():
            with self._lock:
                self.publish()
                self._scan()

    def publish(self) -> None:
        with self._lock:
            if self._drafted:
                entries = np.hstack(self._drafted)
                used, entries[LAYOUT] = np.unique(entries[LAYOUT], return_inverse=True)
                self._seal(Index(entries, [self._layouts[number] for number in used]))
                self._drafted = []

    def discard(self) -> None:
        """Forget what was put but not published."""
        with self._lock:
            if self._drafted:
                self._index.remove(SEGMENT, self._drafted[0][SEGMENT, :1])
            self._drafted = []
            self._drop_draft()

    def close(self) -> None:
        self.discard()

    @abstractmethod
    def _payloads(self, entries: Ints) -> Payloads: ...

    @abstractmethod
    def _append(self, data: Bytes) -> tuple[int, int]:
        """Add records to the draft. Returns its number as a segment, and the offset of the first record."""

    @abstractmethod
    def _seal(self, index: Index) -> None:
        """Publish the draft, which has this index."""

    @abstractmethod
    def _drop_draft(self) -> None: ...

    @abstractmethod
    def _is_due(self) -> bool: ...

    @abstractmethod
    def _scan(self) -> None:
        """Add the segments that were published since the last scan."""


@dataclass(eq=False)
class Memory:
    """The segments of a cache in memory: the index of each, whose offsets are addresses, and its records."""

    segments: list[tuple[Index, list[Bytes]]] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()


class MemoryStore(Store):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory
        self._draft: list[Bytes] = []
        self._drafts = self._scanned = 0
        self._freed: list[int] = []

    def _payloads(self, entries: Ints) -> Payloads:
        with self._lock:
            # A thread that outlives its run may have found its entries just before the draft was freed.
            if self._freed and np.isin(entries[SEGMENT], self._freed).any():
                raise CacheError("the cache was closed")
            return InMemory(entries[OFFSET] + sums_size(entries[LENGTH]), (self._memory, self._draft))

    def _append(self, data: Bytes) -> tuple[int, int]:
        self._draft.append(data)
        return self._drafts, data.ctypes.data

    def _seal(self, index: Index) -> None:
        self._memory.segments.append((index, self._draft))
        self._draft, self._drafts = [], self._drafts + 1

    def _drop_draft(self) -> None:
        if self._draft:
            self._freed.append(self._drafts)
            self._draft, self._drafts = [], self._drafts + 1

    def _is_due(self) -> bool:
        return True

    def _scan(self) -> None:
        for index, _ in self._memory.segments[self._scanned :]:
            self._add(index, -1)
            self._scanned += 1


class DiskStore(Store):
    """Any number of processes may use a folder at once. No file stays open but the folder and the draft."""

    def __init__(self, folder: Path, mode: int = 0o666) -> None:
        """Its files are created with this `mode`."""
        super().__init__()
        self._folder, self._mode = folder, mode
        self._descriptor: int | None = None
        self._paths: list[Path] = []
        self._names = np.empty(0, np.int64)  # For each segment, the address of its path as a C string.
        self._strings: list[Bytes] = []  # Also those that were replaced, which a kernel may still be reading.
        self._crcs: dict[int, Ints] = {}  # For the segments of version 1.
        self._draft: tuple[int, Draft] | None = None
        self._write_error: OSError | None = None
        self._scanned_at = time.monotonic()

    def open(self) -> None:
        with naming(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._folder, os.O_RDONLY)
        for path in self._folder.glob("*.draft"):
            segments.remove_if_abandoned(path)
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # No segment is removed while this is held.
        super().open()

    def close(self) -> None:
        super().close()
        if (descriptor := self._descriptor) is None:
            return
        self._descriptor = None
        try:
            if any(self._folder.glob("*.dropped")) and _locks_alone(descriptor):
                self._compact()
        except Exception as error:  # The dropped records stay dropped, and the next to close tries again.
            _log.info("The cache in %s keeps the space of dropped samples: %s", self._folder, describe(error))
        finally:
            os.close(descriptor)

    def _name(self, segment: int, path: Path) -> None:
        """Set the path of a segment, which may be the next new one."""
        self._strings.append(string := np.frombuffer(os.fsencode(path) + b"\0", np.uint8))
        if segment == len(self._paths):
            self._names = np.append(self._names, 0)
        self._paths[segment : segment + 1], self._names[segment] = [path], string.ctypes.data

    def _is_due(self) -> bool:
        full = (draft := self._draft) is not None and draft[1].size > _SEGMENT_BYTES
        return full or time.monotonic() - self._scanned_at > _SEGMENT_SECONDS

    def _scan(self) -> None:
        self._scanned_at = time.monotonic()
        for path, index, kept in self._indexes(set(self._folder.glob("*.segment")) - set(self._paths)):
            self._add_file(path, index._replace(entries=index.entries[:, kept]))

    def _add_file(self, path: Path, index: Index) -> None:
        self._name(segment := len(self._paths), path)
        if index.crcs is not None:
            self._crcs[segment] = index.crcs
        self._add(index, segment)

    def _indexes(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Index, NDArray[np.bool_]]]:
        """Each segment's path and index, and which of its records have not been dropped."""
        paths = sorted(paths)
        lists = map(segments.read_dropped, self._folder.glob("*.dropped") if paths else ())
        keys, ids = np.vstack([np.empty((0, 2), np.int64), *lists]).T
        dropped = groups_of(ids)
        for path in paths:
            index = segments.read_index(path)
            yield path, index, ~np.isin(index.entries[KEY], keys[dropped.get(segments.segment_id(path), [])])

    def _decode(self, layout: Layout, entries: Ints, wanted: Wanted) -> Columns:
        if layout != VERSION_1:
            return super()._decode(layout, entries, wanted)
        places = entries[[SEGMENT, OFFSET, LENGTH]].T.tolist()
        return [segments.read_version_1(self._paths[at], self._crcs[at], *place) for at, *place in places]

    def _payloads(self, entries: Ints) -> Payloads:
        from headrace.formats.storage.bands import InFiles  # It loads Numba.

        return InFiles(entries[[SEGMENT, OFFSET, LENGTH]], self._names, self._recover)

    def _recover(self, segment: int, retried: bool) -> Ints:
        with self._lock:  # The segment may be a draft that is being renamed.
            if not retried:
                return self._names
            path, cause = self._paths[segment], self._write_error
        try:
            os.close(os.open(path, os.O_RDONLY))
        except OSError as error:
            cause = cause or error
            raise CacheError(f"{path}: this part of the cache cannot be read: {cause.strerror}.") from cause
        raise segments.damaged(path)

    def _append(self, data: Bytes) -> tuple[int, int]:
        with self._writing():
            if self._draft is None:
                self._draft = len(self._paths), Draft(self._folder, self._mode)
                self._name(self._draft[0], self._draft[1].path)
            return self._draft[0], self._draft[1].append(data)

    def _seal(self, index: Index) -> None:
        if self._draft is not None:  # Otherwise a write has failed, and has raised its error.
            with self._writing():
                number, draft = self._draft
                draft.append(segments.index_bytes(index))
                self._name(number, draft.publish(f"{draft.path.stem}.segment"))
            self._draft = None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After one write fails, all do. The draft goes at once, since the disk may be full."""
        if self._write_error is not None:
            raise self._write_error
        try:
            with naming(self._folder):
                yield
        except OSError as error:
            self._write_error = error
            self._drop_draft()
            raise

    def _drop_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft is not None:
            draft[1].discard()

    def drop(self, keys: Ints) -> None:
        """Forget these samples, here and in the stores that open later. Other open stores still have them."""
        if not len(keys):
            return
        with self._lock:
            self.publish()
            pairs, keys = [], np.unique(keys)
            for path, index, kept in self._indexes(self._folder.glob("*.segment")):
                known = index.entries[KEY, kept]
                pairs.append(_pairs(path, known[keys.take(keys.searchsorted(known), mode="clip") == known]))
            self._write_dropped(pairs)
            self._index.remove(KEY, keys)

    def _write_dropped(self, pairs: list[Ints]) -> None:
        if any(map(len, pairs)):
            with naming(self._folder):
                data = segments.dropped_bytes(np.vstack(pairs))
                segments.write_whole(self._folder, self._mode, data, f"{uuid.uuid4().hex}.dropped")

    def _compact(self) -> None:
        """Give back the space of dropped records. No other store has the folder open."""
        lists, pairs, removed = list(self._folder.glob("*.dropped")), [], False
        for path, index, kept in self._indexes(self._folder.glob("*.segment")):
            lengths = index.entries[LENGTH]
            if lengths[~kept].sum() <= _MOST_DROPPED * lengths.sum():
                pairs.append(_pairs(path, index.entries[KEY, ~kept]))
            else:
                self._rewrite(path, index._replace(entries=index.entries[:, kept]))
                path.unlink()
                removed = True
        if removed or len(lists) > 1:
            self._write_dropped(pairs)
            for path in lists:
                path.unlink()

    def _rewrite(self, path: Path, index: Index) -> None:
        """Publish a segment with the samples of another that `index` names."""
        old, new = DiskStore(self._folder), DiskStore(self._folder, self._mode)
        old._start_index()
        new._start_index()
        old._add_file(path, index)
        try:
            for rows in groups_of(index.entries[LENGTH].cumsum() // _REWRITTEN_BYTES).values():
                keys = index.entries[KEY, rows]
                new.put(keys, old.load(old.find(keys), Wanted()))
            new.publish()
        finally:
            new.discard()


def _pairs(path: Path, keys: Ints) -> Ints:
    return np.column_stack([keys, np.full(len(keys), segments.segment_id(path))])


def _locks_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
