"""The arena: batch buffers that every worker can write, each reused once its last view is dropped."""

import bisect
import errno
import math
import mmap
import os
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import Error
from headrace.memory.region import (
    Bytes,
    ForkCopy,
    Region,
    Regions,
    Span,
    address_of,
    anonymous_file,
    growing_file,
)

SMALL_BYTES = 32 << 10
"""Below this, copying an array costs less than sharing it."""

_IDLE_SECONDS = 10.0
_FIRST_REGION_BYTES = 64 << 20
_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@dataclass(slots=True)
class Block:
    """A buffer in the arena."""

    region: Region
    offset: int  # In its region.
    size: int
    lease: Callable[[], "_Lease | None"] = lambda: None
    idle_since: float | None = None  # None while it is lent, and once its pages are discarded.
    unpin: Callable[[], None] | None = None
    fork_copy: ForkCopy | None = None  # Holds a copy of the block, for forked children.

    @property
    def address(self) -> int:
        return self.region.address + self.offset


class _Lease:
    """The owner of all the views of a lent block. When it is collected, the block returns to the arena."""

    def __init__(self, arena: "Arena", block: Block, size: int) -> None:
        self._arena, self._block, self.size = arena, block, size

    def __del__(self) -> None:
        self._arena.give_back(self._block)


class Arena:
    """An allocator over one sparse file in memory, so an offset means the same in every process.

    The file is mapped a region at a time as it grows, since `ulimit -v` also counts unused pages.
    """

    def __init__(self) -> None:
        self.descriptor = anonymous_file("arena")
        self.regions = Regions()
        self._lock = threading.Lock()
        self._blocks: list[Block] = []
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        self._returned: deque[Block] = deque()
        self._trimmed_at = time.monotonic()
        self._closed, self._shared = False, True
        self._getpid, self._pid = os.getpid, os.getpid()  # Kept, since `os` may be gone at shutdown.
        self._is_finalizing = sys.is_finalizing
        self._fork_copies: dict[Region, ForkCopy] = {}
        _arenas[id(self)] = self

    def unshare(self) -> None:
        """Use private memory, which can have huge pages. Call it before any block is lent."""
        self._shared = False

    def allocate(self, size: int) -> Bytes:
        # Round up to one of four sizes in each power of two, so that similar requests can share blocks.
        step = max(1 << max(size.bit_length() - 3, 0), mmap.PAGESIZE)
        rounded = max(-(-size // step), 1) * step
        with self._lock:
            self._collect()
            fits = [each for each, free in self._free.items() if free and rounded <= each <= 2 * rounded]
            block = self._free[min(fits)].pop() if fits else self._grow(rounded)
            lease = _Lease(self, block, size)
            block.lease, block.idle_since = weakref.ref(lease), None
        return np.asarray(Span(lease, block.address, size))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        return self.allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def view(self, offset: int, size: int) -> Bytes:
        """Another view of a block that is still lent."""
        block = self._block_at(offset)
        return np.asarray(Span(block.lease(), block.region.address + offset - block.region.start, size))

    def region_at(self, offset: int) -> tuple[int, int]:
        """The start and the size of the region that holds a block, for a worker to map."""
        region = self._block_at(offset).region
        return region.start, region.size

    def block_of(self, array: NDArray[Any]) -> Block | None:
        offset = self.regions.offset_of(array)
        return None if offset is None else self._block_at(offset)

    def join(self, parts: list[NDArray[Any]]) -> NDArray[Any] | None:
        """The rows of `parts` as one array with no copy, if they follow each other in one block."""
        first, block = parts[0], self.block_of(parts[0])
        if block is None or block is not self.block_of(parts[-1]):
            return None
        start = end = address_of(first)
        for part in parts:
            if address_of(part) != end:
                return None
            end += part.nbytes
        joined = np.asarray(Span(block.lease(), start, end - start))
        return joined.view(first.dtype).reshape(-1, *first.shape[1:])

    def give_back(self, block: Block) -> None:
        # The garbage collector can call this at any moment, in any thread, so it takes no lock.
        self._returned.append(block)
        # A forked child must not free shared pages. At shutdown, the modules that freeing uses may be gone.
        if self._closed and self._getpid() == self._pid and not self._is_finalizing():
            self._discard_returned()

    def close(self) -> None:
        """Free all the blocks that are not lent. Each of the others is freed with its last view."""
        with self._lock:
            for block in self._blocks:
                _unpin(block)
            self._returned.extend(block for blocks in self._free.values() for block in blocks)
            self._free.clear()
            self._closed = True
            self._discard_returned()
            os.close(self.descriptor)
            # Unmap the unused end, or keeping a batch from each of many runs would use up the address space.
            if self._blocks:
                last = self._blocks[-1]
                last.region.shrink(last.offset + last.size)

    def before_fork(self) -> None:
        """Copy the lent blocks for the child, since the parent may reuse them as soon as it has forked."""
        if not self._shared:
            return
        blocks = self._blocks.copy()
        ends = {block.region: block.offset + block.size for block in blocks}
        for block in blocks:
            if (lease := block.lease()) is not None:
                fork_copy = self._fork_copies.get(block.region)
                if fork_copy is None or fork_copy.size < ends[block.region]:
                    fork_copy = self._fork_copies[block.region] = ForkCopy(block.region, ends[block.region])
                fork_copy.take(block.offset, lease.size)
                block.fork_copy = fork_copy

    def after_fork_in_child(self) -> None:
        fork_copies, self._fork_copies, self._shared = self._fork_copies, {}, False
        for block in self._blocks:
            block.fork_copy = None
        for fork_copy in fork_copies.values():
            fork_copy.replace_region()

    def _discard_returned(self) -> None:
        while True:
            try:
                block = self._returned.pop()
            except IndexError:
                return
            _drop_copy(block)
            block.region.discard(block.offset, block.size, shared=self._shared)

    def _block_at(self, offset: int) -> Block:
        after = bisect.bisect(self._blocks, offset, key=lambda block: block.region.start + block.offset)
        return self._blocks[after - 1]

    def _collect(self) -> None:
        if self._closed:
            raise Error("the run is closed")
        now = time.monotonic()
        while self._returned:
            block = self._returned.popleft()
            _drop_copy(block)
            block.idle_since = now
            self._free[block.size].append(block)
        if now - self._trimmed_at > _IDLE_SECONDS:
            self._trimmed_at = now
            for block in self._blocks:
                if block.idle_since is not None and now - block.idle_since > _IDLE_SECONDS:
                    _unpin(block)
                    block.region.discard(block.offset, block.size, shared=self._shared)
                    block.idle_since = None

    def _grow(self, size: int) -> Block:
        last = self._blocks[-1] if self._blocks else None
        if last is not None and last.offset + last.size + size <= last.region.size:
            block = Block(last.region, last.offset + last.size, size)
        else:
            start = 0 if last is None else last.region.start + last.region.size
            if start + size > 4 * _MACHINE_BYTES:  # The kernel would never refuse to map a sparse file.
                message = f"cannot allocate {size:,} bytes: the run's buffers already span {start:,}"
                raise OSError(errno.ENOMEM, message)
            half = start // 2 // mmap.PAGESIZE * mmap.PAGESIZE
            block = Block(Region(self.descriptor, start, max(size, half, _FIRST_REGION_BYTES)), 0, size)
        if self._shared:
            with growing_file():
                os.ftruncate(self.descriptor, block.region.start + block.offset + size)
        else:
            block.region.unshare(block.offset, size)
        if not block.offset:
            self.regions.mapped.append(block.region)
        self._blocks.append(block)
        return block


_arenas: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


def _live_arenas() -> list[Arena]:
    return [arena for ref in _arenas.valuerefs() if (arena := ref()) is not None]


def _before_fork() -> None:
    if not _is_subprocess_fork():
        for arena in _live_arenas():
            arena.before_fork()


def _after_fork_in_child() -> None:
    if not _is_subprocess_fork():
        for arena in _live_arenas():
            arena.after_fork_in_child()


def _is_subprocess_fork() -> bool:
    """Whether `subprocess` is forking. With a `preexec_fn` it runs the hooks, but its child only execs."""
    forker = sys._getframe(1).f_back
    return forker is not None and forker.f_globals.get("__name__") == "subprocess"


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def _drop_copy(block: Block) -> None:
    fork_copy, block.fork_copy = block.fork_copy, None
    if fork_copy is not None:
        fork_copy.discard(block.offset, block.size, shared=False)


def _unpin(block: Block) -> None:
    if block.unpin is not None:
        block.unpin()
        block.unpin = None


class Slab:
    """The columns of a batch that several chunks fill. The first request for a column sets its type."""

    def __init__(self, arena: Arena, rows: int) -> None:
        self.arena, self.rows = arena, rows
        self._columns: dict[Hashable, NDArray[Any]] = {}
        self._lock = threading.Lock()

    def column(self, path: Hashable, row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        with self._lock:
            if path not in self._columns:
                self._columns[path] = self.arena.empty((self.rows, *row_shape), dtype)
            return self._columns[path]


class Slot(NamedTuple):
    """The rows of a slab that one chunk writes, and the limits on that chunk's work."""

    slab: Slab
    start: int
    rows: int
    byte_limit: int | None
    """The most bytes that the chunk may grow to."""
    strict: bool = False
    """The byte limit comes from `memory_limit`, so it is enforced even where measuring sizes is slow."""
    first_step: int = 0
    """The chunk has been through the steps before this one."""
    is_early: Callable[[], bool] = bool
    """Returns True if the chunk must not start yet. The chunk then comes back with no work done."""
    report: Callable[[Any], None] | None = None
    """On the loop, it is called as rows finish, with a function that takes their numbers and result."""

    def place(self, path: Hashable | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """This slot's rows of the column at `path`. With no path, or if they do not fit, a new array."""
        if path is not None and shape[0] == self.rows:
            column = self.slab.column(path, shape[1:], dtype)
            if column.shape[1:] == shape[1:] and column.dtype == dtype:
                return column[self.start : self.start + self.rows]
        return self.slab.arena.empty(shape, dtype)
