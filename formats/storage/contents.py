"""Reading by offset: from a local file, from a compressed one as it is inflated, or from a remote object."""

import errno
import importlib
import io
import os
import stat
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from typing import Any

from headrace.formats.errors import FormatError
from headrace.formats.storage.extents import Extent, check_length
from headrace.formats.storage.versions import Lock, Versions, row_of
from headrace.formats.urls import check_local

CODECS = (None, "gzip", "zlib", "bzip2", "xz", "zstd")

_INFLATED_BYTES, _INFLATED_RATIO = 2 << 30, 250  # A file is refused only if it passes both limits.
_STEP_BYTES = 128 << 10  # Damage loses the output of its whole step, so steps are short.
_HEADER_BYTES = 72 << 10  # A gzip header has up to 64 KiB of extra data, a name and a comment.
_BLOCK_BYTES = 64 << 10
_MOST_AHEAD = 64  # In blocks.
_KEPT = _MOST_AHEAD + 32  # In blocks. A scan steps back by a megabyte at most.


class Contents:
    """A local file, held to the version that its source first found. It closes with its last reference."""

    damage: str | None = None
    """Why the contents end early, once that has been found."""
    descriptor = -1

    def __init__(self, path: str, versions: Versions) -> None:
        self.path, self._versions, self.descriptor = path, versions, os.open(path, os.O_RDONLY)
        self.status = os.fstat(self.descriptor)
        if stat.S_ISDIR(self.status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        versions.check(path, self.status)
        self._size = self.status.st_size

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # There is a Contents for each file, and `weakref.finalize` takes longer than reading a small one.
        if self.descriptor >= 0:
            close(self.descriptor)

    def check(self) -> None:
        """Raise if the file has changed."""
        status = os.fstat(self.descriptor)
        if row_of(status) != row_of(self.status):
            self._versions.check(self.path, status)

    def reach(self, end: int) -> int:
        """`end`, or the size of the contents if that is less."""
        return min(end, self._size)

    def size(self) -> int:
        return self.reach(1 << 62)

    def read(self, offset: int, length: int | None = None) -> bytes:
        """`length` bytes, or fewer at the end of the contents. With no `length`, all that is left."""
        end = self.size() if length is None else self.reach(offset + length)
        data = os.pread(self.descriptor, end - offset, offset) if offset < end else b""
        # One read returns at most 2 GiB.
        while (at := offset + len(data)) < end and (more := os.pread(self.descriptor, end - at, at)):
            data += more
        self.check()
        return data


def read_local(extents: Sequence[Extent], versions: Versions) -> list[Any]:
    """For each extent in a local file, its bytes or its error."""
    try:
        records: list[Any] = versions.read_unchanged(extents)
    except Exception:  # A malformed extent must fail only its own sample.
        records = [None] * len(extents)
    for at, record in enumerate(records):
        if record is None:
            try:
                records[at] = _read_checked(extents[at], versions)
            except Exception as error:
                records[at] = error
    return records


def _read_checked(extent: Extent, versions: Versions) -> bytes:
    file, offset, length = extent
    check_local(path := os.fsdecode(file), "an extent's file")
    data = Contents(path, versions).read(offset, length)
    return data if length in (None, len(data)) else check_length(extent, data)


class Inflated(Contents):
    """A compressed file, inflated on demand into a nameless temporary file, which is never left behind.

    Forked processes share that file. Each piece has a fixed offset, so writing it twice does no harm.
    """

    def __init__(self, path: str, codec: str, size: int, read: Callable[[int, int], bytes]) -> None:
        """`size` and `read` are those of the compressed file."""
        with tempfile.TemporaryFile(prefix="headrace-") as file:
            self.path, self.descriptor = path, os.dup(file.fileno())
        self._codec, self._limit = codec, max(_INFLATED_BYTES, _INFLATED_RATIO * size)
        self._read = read
        self._pieces: Generator[bytes, None, str | None] | None = None
        self._size = self._at = 0  # `_at` is the next piece's offset. It lags after a restart.
        self._whole, self._lock = False, Lock()

    def check(self) -> None:
        """Nothing else can write the temporary file, and the compressed one was checked as it was read."""

    def reach(self, end: int) -> int:
        while self._size < end and not self._whole:
            with self._lock.here():  # Held for one step, so that a thread that needs less can go on.
                if self._size < end and not self._whole:
                    self._grow()
        return min(end, self._size)

    def _grow(self) -> None:
        if self._size > self._limit:
            raise FormatError(
                f"{self.path} inflates past the limit of {_INFLATED_BYTES >> 30} GiB and "
                f"{_INFLATED_RATIO} times its size. If that is as it should be, decompress it first."
            )
        pieces, self._pieces = self._pieces, None  # After an error, inflating has to start again.
        if pieces is None:
            pieces, self._at = _inflate(self._read, self._codec), 0
        try:
            piece = memoryview(next(pieces))
        except StopIteration as end:
            self.damage, self._whole = end.value, True
            return
        try:
            while piece:
                written = os.pwrite(self.descriptor, piece, self._at)
                piece, self._at = piece[written:], self._at + written
        except OSError as error:
            reason = f"{error.strerror}, while inflating {self.path} into the folder that TMPDIR names"
            raise OSError(error.errno, reason, tempfile.gettempdir()) from None
        self._size, self._pieces = max(self._size, self._at), pieces


def _inflate(read: Callable[[int, int], bytes], codec: str) -> Generator[bytes, None, str | None]:
    """Yield the data of each member of the file. If the file is damaged, return what is wrong with it."""
    offset, pending, inflater, ended = 0, b"", None, False
    while True:
        if inflater is None:
            pending = pending.lstrip(b"\0")  # Tape drives and some tools pad with zeros.
        # ISA-L misreads a member's header that comes in two pieces.
        if not ended and (len(pending) < _HEADER_BYTES if inflater is None else inflater.needs_input):
            more = read(offset, _STEP_BYTES)
            offset, pending, ended = offset + len(more), pending + more, not more
            if inflater is None:
                continue
        if inflater is None:
            if not pending:
                return None
            inflater = _inflater(codec)
        try:
            piece, pending = inflater.decompress(pending, _STEP_BYTES), b""
        except MemoryError:
            raise
        except Exception as error:  # Each codec has a type of its own.
            return f"its {codec} data is damaged before byte {offset} ({error})"
        yield piece
        if inflater.eof:
            pending, inflater = inflater.unused_data, None
        elif ended and not piece:
            return f"its {codec} data is cut short at byte {offset}"


def _inflater(codec: str) -> Any:
    import bz2
    import lzma

    from isal import igzip_lib

    if codec == "zstd":
        zstd = importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        # Large corpora are often made with `--long=31`, which the default limit refuses.
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})
    if codec in ("gzip", "zlib"):
        return igzip_lib.IgzipDecompressor(getattr(igzip_lib, f"DECOMP_{codec.upper()}"))
    return bz2.BZ2Decompressor() if codec == "bzip2" else lzma.LZMADecompressor()


class ObjectContents(Contents):
    """A remote object, for one thread. Reading in order fetches ever further ahead, and each byte once."""

    def __init__(
        self, url: str, size: int, fetch: Callable[[int, int], bytes], *, random_access: bool
    ) -> None:
        """Reading ahead goes on after a skipped record. With `random_access`, only after a short skip."""
        self.path, self._size, self._fetch = url, size, fetch
        self._gap = _MOST_AHEAD // 8 if random_access else _MOST_AHEAD
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._next, self._ahead = 0, 0

    def reach(self, end: int) -> int:
        return min(end, self._size)

    def read(self, offset: int, length: int | None = None) -> bytes:
        if (end := self.size() if length is None else self.reach(offset + length)) <= offset:
            return b""
        numbers = range(offset // _BLOCK_BYTES, (end - 1) // _BLOCK_BYTES + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            self._load(missing[0], missing[-1] + 1)
        data = b"".join([self._blocks[number] for number in numbers])
        for number in numbers:
            self._blocks.move_to_end(number)
        while len(self._blocks) > _KEPT:
            self._blocks.popitem(last=False)
        return data[offset % _BLOCK_BYTES : offset % _BLOCK_BYTES + end - offset]

    def _load(self, first: int, stop: int) -> None:
        onward = 0 <= first - self._next <= self._gap
        self._ahead = min(4 * self._ahead or 1, _MOST_AHEAD) if onward else 1
        self._next = max(stop, first + self._ahead)
        start = first * _BLOCK_BYTES
        data = self._fetch(start, self.reach(self._next * _BLOCK_BYTES) - start)
        for number, at in enumerate(range(0, len(data), _BLOCK_BYTES), first):
            self._blocks[number] = data[at : at + _BLOCK_BYTES]


class Stream(io.RawIOBase):
    """Contents as a file object."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._at = contents, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._contents.size())[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._contents.read(self._at, len(view))
        view[: len(data)] = data
        self._at += len(data)
        return len(data)
