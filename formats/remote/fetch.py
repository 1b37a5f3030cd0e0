"""Reading many extents side by side: requests to stores, and long reads of local files."""

import asyncio
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiofiles

from headrace.formats import urls
from headrace.formats.errors import FormatError
from headrace.formats.remote.client import MOST_REQUESTS, Client
from headrace.formats.remote.copies import Copies, Part
from headrace.formats.remote.stores import Span, Stamp
from headrace.formats.remote.waiting import check_wanted, for_each, on_disk
from headrace.formats.storage.contents import read_local
from headrace.formats.storage.extents import Extent, check_length
from headrace.formats.storage.versions import Versions

_CELL_BYTES = 2 << 20  # Objects are cut into cells. A request stays in one, and a copy holds whole ones.
_GAP_BYTES = 64 << 10  # Downloading a gap of this size costs less than one more request.
_LONG_BYTES = 4 << 20  # A shorter local read is not worth its own trips to a thread.
_LONG_READS = 4  # At once, for each chunk.

_downloads: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class _Run:
    """Extents that touch or overlap."""

    start: int
    stop: int
    rows: list[int]
    pieces: dict[int, Any] = field(default_factory=dict)
    """By their offset in the object."""
    error: OSError | None = None


@dataclass(slots=True)
class _Request:
    url: str
    stamp: Stamp | None
    """None for a request for a whole object of unknown size."""
    cell: Span
    wanted: list[tuple[_Run, int, int]]
    copy: Part | None = None

    @property
    def span(self) -> Span | None:
        return (self.wanted[0][1], self.wanted[-1][2]) if self.stamp else None

    def deliver(self, data: Any, span: Span | None) -> None:
        for run, start, stop in self.wanted:
            if span is None or span == (start, stop):
                run.pieces[start] = data
            else:  # Copied, so that the bytes between the runs can be freed.
                run.pieces[start] = bytes(memoryview(data)[start - span[0] : stop - span[0]])


class Fetch:
    """The reads of some extents. Neighbours in an object share one request.

    The constructor and `records` block. Between them, await `run`, or call `wait` or `run_here`.
    """

    def __init__(
        self, client: Client, copies: Copies | None, extents: Iterable[Extent], versions: Versions
    ) -> None:
        self._versions = versions
        self._client, self._copies, self._extents = client, copies, list(extents)
        self._records: list[Any] = [b""] * len(self._extents)
        self._runs: list[_Run] = []
        self._requests: list[_Request] = []
        rows_of: dict[Any, list[int]] = defaultdict(list)
        self._local: dict[int, Extent] = {}  # By row, until each is read.
        for row, extent in enumerate(self._extents):
            if urls.is_url(extent[0]):
                rows_of[extent[0]].append(row)
            else:
                self._local[row] = extent
        # A single answer cannot mix versions, so a whole object needs no stamp unless a copy is kept.
        errors = client.ask_stamps(
            url
            for url, rows in rows_of.items()
            if copies or any(self._extents[r][1:] != (0, None) for r in rows)
        )
        for url, rows in rows_of.items():
            if url in errors:
                self._runs.append(_Run(0, 0, rows, error=errors[url]))
            elif stamp := client.stamps.get(url):
                self._plan(url, stamp, rows)
            else:
                self._runs.append(run := _Run(0, 0, rows))
                self._requests.append(_Request(url, None, (0, 0), [(run, 0, 0)]))

    def _plan(self, url: str, stamp: Stamp, rows: list[int]) -> None:
        runs, size = self._runs_of(rows, stamp.size), stamp.size
        # A web server may not be able to send parts. A whole copy is stored as the first cell.
        whole = url.startswith(urls.WEB) and (
            (runs[0].start, runs[0].stop) == (0, size)
            or bool(self._copies and size > _CELL_BYTES and self._copies.has(self._part(url, (0, size))))
        )
        step, cells = max(size, 1) if whole else _CELL_BYTES, defaultdict(list)
        for run in runs:
            for at in range(run.start - run.start % step, run.stop, step) if run.start < run.stop else ():
                cells[at, min(at + step, size)].append((run, max(run.start, at), min(run.stop, at + step)))
        self._runs += runs
        for cell, wanted in cells.items():
            request = _Request(url, stamp, cell, wanted)
            if copies := self._copies:
                request.copy = self._part(url, cell)
                if self._from_copy(request):
                    continue
                if copies.has_room(request.copy):
                    self._requests.append(request)
                    continue
            stop = -_GAP_BYTES - 1
            for piece in wanted:
                if piece[1] - stop > _GAP_BYTES:
                    self._requests.append(_Request(url, stamp, cell, []))
                self._requests[-1].wanted.append(piece)
                stop = piece[2]

    def _part(self, url: str, cell: Span) -> Part:
        assert self._copies
        return self._copies.part(self._client.addresses.identity(url), self._client.version(url), *cell)

    def _runs_of(self, rows: list[int], size: int) -> list[_Run]:
        runs: list[_Run] = []
        for row in sorted(rows, key=lambda row: self._extents[row][1]):
            _, start, length = self._extents[row]
            stop = size if length is None else min(size, start + length)
            if start < 0:
                runs.append(_Run(start, start, [row], error=OSError(f"the offset {start} is negative")))
            elif runs and start <= runs[-1].stop:
                runs[-1].stop = max(runs[-1].stop, stop)
                runs[-1].rows.append(row)
            else:
                runs.append(_Run(start, stop, [row]))
        return runs

    def _from_copy(self, request: _Request) -> bool:
        assert self._copies and request.copy
        spans = [(start - request.cell[0], stop - request.cell[0]) for _, start, stop in request.wanted]
        found = self._copies.read(request.copy, spans)
        for (run, start, _), data in zip(request.wanted, found or (), strict=False):
            run.pieces[start] = data
        return found is not None

    async def run(self) -> None:
        """Do the reads. An error about one object is kept for `records`. Any other is raised at once."""
        await for_each(self._send, self._requests, MOST_REQUESTS)
        if long := [row for row, (_, _, length) in self._local.items() if (length or 0) >= _LONG_BYTES]:
            # The loop's default threads are the host program's, and would outlive the run.
            threads = ThreadPoolExecutor(_LONG_READS, "headrace reader")
            try:
                await for_each(partial(self._read_long, threads), long, _LONG_READS)
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

    async def _read_long(self, threads: ThreadPoolExecutor, row: int) -> None:
        path, offset, length = extent = self._local[row]
        with suppress(Exception):  # `records` then reads the row again, and keeps the error.
            async with aiofiles.open(path, "rb", executor=threads) as file:
                size = await file.seek(0, os.SEEK_END)  # A false length must allocate nothing large.
                await file.seek(offset)
                data = await file.read(min(length or 0, size))
                await asyncio.wrap_future(
                    threads.submit(lambda: self._versions.check(os.fsdecode(path), os.fstat(file.fileno())))
                )
            self._records[row] = check_length(extent, data)
            del self._local[row]

    def wait(self) -> None:
        """`run`, for a caller that blocks."""
        if self._requests:
            self._client.wait(self.run)

    def run_here(self) -> None:
        """Make the requests one by one, without waiting for any other Python thread."""
        for request in self._requests:
            check_wanted()
            with suppress(StopIteration):
                self._download(request, blocking=True).send(None)

    async def _send(self, request: _Request) -> None:
        if request.copy is None:
            return await self._download(request)
        # Other chunks may want the same cell.
        lock = _downloads.setdefault((asyncio.get_running_loop(), request.copy.place), asyncio.Lock())
        async with lock:
            if not (os.path.exists(request.copy.place) and await on_disk(self._from_copy, request)):
                await self._download(request)

    async def _download(self, request: _Request, *, blocking: bool = False) -> None:
        copies, part = self._copies, request.copy
        kept = copies and part and copies.has_room(part)
        span = request.cell if kept else request.span
        try:
            data = await self._client.get(request.url, span, request.stamp, blocking=blocking)
        except OSError as error:
            for run, _, _ in request.wanted:
                run.error = error
            return
        request.deliver(data, span)
        if copies and part and kept:
            copies.keep(part, data) if blocking else await on_disk(copies.keep, part, data)

    def records(self) -> list[Any]:
        """For each extent, its bytes or its error."""
        for row, found in zip(self._local, read_local([*self._local.values()], self._versions), strict=True):
            self._records[row] = found
        while self._runs:
            run = self._runs.pop()
            if isinstance(run.error, PermissionError):
                self._client.check_any_readable(run.error)
            data, run.pieces = b"".join([run.pieces[at] for at in sorted(run.pieces)]), {}
            for row in run.rows:
                _, offset, length = self._extents[row]
                record = data[offset - run.start : None if length is None else offset - run.start + length]
                self._records[row] = run.error or (
                    record if len(record) == length else self._checked(row, record)
                )
        return self._records

    def _checked(self, row: int, record: bytes) -> bytes | FormatError:
        try:
            return check_length(Extent(*self._extents[row]), record)
        except FormatError as error:
            return error


def all_read(records: list[Any]) -> list[bytes]:
    """The bytes that `Fetch.records` gave, or else raise the first of its errors."""
    for record in records:
        if isinstance(record, Exception):
            raise record
    return records
