"""Sources whose records are found by scanning. The index grows as far as it is needed, and is then saved.

A saved index is a line of JSON (`version`, `stamp`, `shape`, `damage`), the table as little-endian 64-bit
integers, and the CRC-32 of both. An index that is missing, stale or damaged is built again.
"""

import json
import logging
import os
import random
import sys
import threading
import time
import uuid
import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.errors import FormatError
from headrace.formats.paths import cache_folder, digest
from headrace.formats.source import Ids, Source
from headrace.formats.storage.versions import Lock

Result = TypeVar("Result")

_MOST_SCANNERS = 8
_MOST_FETCHERS = 16
_TICK_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # Before a progress bar is shown.
_FILE_VERSION = 1

_log = logging.getLogger("headrace")


class Table(NamedTuple):
    entries: Ids
    """A row for each record. What the columns mean is up to the format."""
    damage: dict[int, str]
    """What is wrong with each row that stands for a damaged part of the file."""


class Damage(NamedTuple):
    """A part of a file that cannot be read. It counts as one sample, so that the error policy applies."""

    entry: tuple[int, ...]
    reason: str


Pieces = Callable[[int], Iterator[Table]]
"""Gives a part's table, a piece at a time."""
Check = Callable[[int], None]
"""Raises if an index may not have so many records."""


class _Scanners:
    """Threads that scan whole parts. They are daemons, since a pool's threads would delay the exit."""

    def __init__(self, pieces: Pieces, parts: int) -> None:
        self.found = [0] * parts
        """How many records have been found in each part so far."""
        self.done = self.total = 0
        """How many parts have been scanned, and how many records those have."""
        self._pieces, self._closed = pieces, False
        self._waiting: deque[tuple[int, Future[list[Table]]]] = deque()
        self._threads: list[threading.Thread] = []

    def start(self, first: int) -> deque[Future[list[Table]]]:
        """The pieces of each part from `first` on."""
        futures = deque(Future[list[Table]]() for _ in range(first, len(self.found)))
        self._waiting.extend(_in_any_order(list(enumerate(futures, first))))
        for _ in range(min(os.cpu_count() or 1, _MOST_SCANNERS, len(futures))):
            work = partial(copy_context().run, self._work)  # Closing a run then ends its scans' requests.
            (thread := threading.Thread(target=work, name="headrace index", daemon=True)).start()
            self._threads.append(thread)
        return futures

    def _work(self) -> None:
        with suppress(IndexError):  # No part is left.
            while not self._closed:
                part, future = self._waiting.popleft()
                try:
                    future.set_result(self._scan(part))
                except BaseException as error:
                    future.set_exception(error)

    def _scan(self, part: int) -> list[Table]:
        tables = []
        for table in self._pieces(part):
            if self._closed:
                break
            tables.append(table)
            self.found[part] += len(table.entries)
        self.done, self.total = self.done + 1, self.total + self.found[part]
        return tables

    def close(self) -> None:
        self._closed = True
        for thread in self._threads:
            thread.join()


class Index:
    """The tables of all parts, end to end. It only grows, so reading it takes no lock."""

    def __init__(self) -> None:
        self.entries: Ids = np.empty((0, 0), np.int64)  # Only the first `count` rows are in use.
        self.count = 0
        self.damage: dict[int, str] = {}
        self._starts: Ids = np.zeros(1, np.int64)  # In use up to the part that is being scanned.
        self._part = 0
        self._scan: Iterator[Table] | None = None
        self._scanned = 0  # Rows that this scan of the part has found. A restarted scan repeats some.
        self._lock = Lock()

    @property
    def starts(self) -> Ids:
        """The id of the first record of each part that was reached. When all are done, the count follows."""
        return self._starts[: self._part + 1]

    def reach(self, count: int, parts: int, pieces: Pieces, check: Check) -> None:
        while self.count < count and self._part < parts:
            check(self.count)
            with self._lock.here():
                if self.count < count and self._part < parts:
                    self._step(parts, pieces)

    def _step(self, parts: int, pieces: Pieces) -> None:
        scan, self._scan = self._scan, None  # A scan that raised would seem finished if it were resumed.
        if scan is None:
            scan, self._scanned = pieces(self._part), 0
        if (piece := next(scan, None)) is None:
            self._end_part(parts)
        else:
            self._add(piece)
            self._scan = scan

    def finish(self, parts: int, pieces: Pieces, check: Check, title: str) -> None:
        """Scan all that is left, several parts at once."""
        with (
            self._lock.here(),
            progress(title, parts) as show,
            closing(_Scanners(pieces, parts)) as scanners,
        ):
            futures = scanners.start(first := self._part)
            while futures:
                show(first + scanners.done, scanners.found)
                check(int(self._starts[first]) + scanners.total)
                if wait([futures[0]], _TICK_SECONDS).done:
                    self._scan, self._scanned = None, 0
                    tables = futures.popleft().result()
                    check(int(self._starts[self._part]) + sum(len(table.entries) for table in tables))
                    for table in tables:
                        self._add(table)
                    self._end_part(parts)

    def _add(self, piece: Table) -> None:
        first = int(self._starts[self._part]) + self._scanned
        end = first + len(piece.entries)
        if end > len(self.entries):  # The pages that are never written cost nothing.
            entries = np.empty((2 * end, piece.entries.shape[1]), np.int64)
            if self.count:
                entries[: self.count] = self.entries[: self.count]
            self.entries = entries
        if end > self.count:
            self.entries[first:end] = piece.entries
            self.damage |= {first + row: why for row, why in piece.damage.items()}
        self.count, self._scanned = max(self.count, end), self._scanned + len(piece.entries)

    def _end_part(self, parts: int) -> None:
        if len(self._starts) <= parts:
            self._starts = np.zeros(parts + 1, np.int64)
        self._starts[self._part + 1] = self.count
        self._part += 1

    def pause(self) -> None:
        """Close what a scan holds open. If more is needed, its part is scanned again."""
        self._scan = None

    def __getstate__(self) -> dict[str, Any]:
        with self._lock.here():
            known = {"entries": self.entries[: self.count], "_starts": self._starts.copy(), "_scan": None}
            return vars(self) | known


class Indexed(Source):
    """A source whose data comes in parts. Each part is scanned by itself, and has its own index file."""

    _kind: ClassVar[str]
    """The extension of its index files. It must change if the meaning of the entries does."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._index = Index()

    @abstractmethod
    def _count_parts(self) -> int: ...

    @abstractmethod
    def _part_files(self, part: int) -> list[str]:
        """The files that the part's index depends on. The first names it."""

    @abstractmethod
    def _scan(self, part: int) -> Iterable[Ids | Damage]:
        """The part's entries, a few thousand rows or megabytes at a time."""

    def _check_count(self, count: int) -> None:
        """Raise if that is too many records for the size of the data."""

    @property
    def lazy_length(self) -> bool:
        return type(self).__len__ is Indexed.__len__  # A subclass may have a length of its own.

    def reach(self, count: int) -> int:
        return self._scan_to(count) if self.lazy_length else super().reach(count)

    def _scan_to(self, count: int) -> int:
        self._index.reach(count, self._count_parts(), self._pieces, self._check_count)
        return min(count, self._index.count)

    def __len__(self) -> int:
        if len(self._index.starts) <= self._count_parts():
            reader, title = self._for_reading(in_order=True), f"Indexing {self!r}"
            try:
                self._index.finish(self._count_parts(), reader._pieces, self._check_count, title)
            finally:
                reader._end_reading()
        return self._index.count

    def _entries(self, ids: Ids, *, damaged: bool = False) -> tuple[Ids, Ids]:
        """Each id's part and entry. An id that stands for damage raises, unless `damaged` is set."""
        index = self._index
        if (count := int(ids.max(initial=-1)) + 1) > self._scan_to(count):
            raise IndexError(f"index {count - 1} is out of range for {index.count} samples")
        if index.damage and not damaged and (bad := index.damage.keys() & ids.tolist()):
            raise FormatError(index.damage[min(bad)])
        return index.starts.searchsorted(ids, "right") - 1, index.entries.take(ids, axis=0)

    def _end_reading(self) -> None:
        super()._end_reading()
        self._index.pause()

    def _pieces(self, part: int) -> Iterator[Table]:
        files, access = self._part_files(part), self._file_access
        place = cache_folder("indexes", f"{digest(os.fsencode(access.identity(files[0])))}.{self._kind}")
        stamp = digest(*map(access.version, files))
        if (saved := _load(place, stamp)) is not None:
            yield saved
            return
        entries: list[Ids] = []
        damage, count = {}, 0
        for found in self._scan(part):
            if isinstance(found, Damage):
                damage[count], piece = found.reason, Table(np.array([found.entry]), {0: found.reason})
            else:
                piece = Table(found, {})
            if len(piece.entries):
                entries.append(piece.entries)
                count += len(piece.entries)
                yield piece
        if entries:
            _save(place, stamp, Table(np.concatenate(entries), damage))


def saved_entries(access: FileAccess, path: str, kind: str, make: Callable[[], Ids], part: str = "") -> Ids:
    """What `make` finds in a file, saved as an index. `part` tells apart a file's indexes of one `kind`."""
    place = cache_folder("indexes", f"{digest(os.fsencode(access.identity(path)), part.encode())}.{kind}")
    if (table := _load(place, stamp := digest(access.version(path)))) is None:
        _save(place, stamp, table := Table(make(), {}))
    return table.entries


def for_each_file(function: Callable[[int], Result], count: int, access: FileAccess) -> list[Result]:
    """The result of `function` for each number below `count`, from several threads."""
    width = _MOST_FETCHERS if access.remote else min(os.cpu_count() or 1, _MOST_SCANNERS)
    with ThreadPoolExecutor(width, "headrace index") as threads:
        # With the caller's context, closing a run ends the threads' requests too.
        futures = {at: threads.submit(copy_context().run, function, at) for at in _in_any_order(range(count))}
        try:
            return [futures[at].result() for at in range(count)]
        finally:
            threads.shutdown(cancel_futures=True)


def _in_any_order(parts: Sequence[Result]) -> list[Result]:
    """Ranks that start together then take different files first, and find each other's saved indexes."""
    return random.Random().sample(parts, len(parts))


def _load(place: str, stamp: str) -> Table | None:
    with suppress(OSError, ValueError, LookupError, TypeError), open(place, "rb") as file:
        header = json.loads(line := file.readline())
        if (header["version"], header["stamp"]) == (_FILE_VERSION, stamp):
            rest = memoryview(file.read())
            if zlib.crc32(rest[:-4], zlib.crc32(line)) == int.from_bytes(rest[-4:], "little"):
                return Table(np.frombuffer(rest[:-4], "<i8").reshape(header["shape"]), dict(header["damage"]))
    return None


def _save(place: str, stamp: str, table: Table) -> None:
    """Several ranks may save at once, since each publishes the same bytes by a rename."""
    header = {
        "version": _FILE_VERSION,
        "stamp": stamp,
        "shape": table.entries.shape,
        "damage": [*table.damage.items()],
    }
    line, entries = (
        f"{json.dumps(header)}\n".encode(),
        np.ascontiguousarray(table.entries, "<i8").ravel().data,
    )
    draft = f"{place}.{uuid.uuid4().hex}"
    try:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        with open(draft, "xb") as file:
            file.writelines([line, entries, zlib.crc32(entries, zlib.crc32(line)).to_bytes(4, "little")])
        os.replace(draft, place)
    except OSError as error:
        _log.info("An index cannot be saved, so it will be built again next time: %s", error)
    finally:
        with suppress(OSError):
            os.unlink(draft)


@contextmanager
def progress(title: str, parts: int) -> Iterator[Callable[[int, list[int]], None]]:
    """A progress bar for long indexing, on a terminal only.

    It yields a function that takes the number of parts that are done, and the records found in each part.
    """
    due, bar = time.monotonic() + _QUIET_SECONDS, None

    def show(done: int, records: list[int]) -> None:
        nonlocal bar, due
        if time.monotonic() > due and sys.stderr is not None and sys.stderr.isatty():
            bar, due = bar or stack.enter_context(_bar(title, parts)), time.monotonic() + 0.1
            bar.update(bar.task_ids[0], completed=done, records=sum(records))

    with ExitStack() as stack:
        yield show


def _bar(title: str, parts: int) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bar = Progress(
        TextColumn("{task.description:.60}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[records]:,} records"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(title, total=parts if parts > 1 else None, records=0)
    return bar
