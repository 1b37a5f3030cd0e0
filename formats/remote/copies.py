"""Parts of objects on the local disk. The folder fills up to its cap, and then keeps what it has.

Every epoch reads everything once, so evicting the oldest part would always evict the one that is due next.
Each file has a 16-byte hash of the object's version, and then the part. It is written in `drafts`, at its
full size from the start, and then renamed. The file `used` holds the total size, and is updated under a lock.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from headrace.formats.paths import digest

_VERSION_BYTES = 16
_PAGE_BYTES = 4096
_log = logging.getLogger("headrace")


class Part(NamedTuple):
    """A byte range of one version of an object, and its path in the copy."""

    place: str
    version: bytes
    size: int


class Copies:
    """One data set's folder, which threads and processes may share."""

    def __init__(self, folder: str, cap: int) -> None:
        self._folder, self._cap = folder, cap
        self._drafts, self._swept = f"{folder}/drafts", False
        self._used = 0  # As last read from the file `used`.

    def part(self, identity: str, version: str, start: int, stop: int) -> Part:
        """The part with these bytes of an object. Its place and version are a stored format."""
        name = digest(os.fsencode(identity))
        place = f"{self._folder}/{name[:2]}/{name}.{start}"
        return Part(place, digest(version.encode(), b"%d" % stop).encode(), stop - start)

    def has_room(self, part: Part) -> bool:
        """Whether the part fits under the cap, by the total that was last read."""
        return self._used + _weight(_VERSION_BYTES + part.size) <= self._cap

    def has(self, part: Part) -> bool:
        """Whether a part of its size is in its place. Only `read` looks at the version."""
        with suppress(OSError):
            return os.path.getsize(part.place) == _VERSION_BYTES + part.size
        return False

    def read(self, part: Part, spans: list[tuple[int, int]]) -> list[bytes] | None:
        """These spans of the part, if it is here. Another version of it is deleted."""
        with suppress(OSError), open(part.place, "rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, file.read(_VERSION_BYTES)) == (_VERSION_BYTES + part.size, part.version):
                return [_read(file, _VERSION_BYTES + start, stop - start) for start, stop in spans]
            with self._counting():
                if os.path.samestat(status, os.stat(part.place)):
                    os.unlink(part.place)
                    self._used -= _weight(status.st_size)
        return None

    def keep(self, part: Part, data: Any) -> None:
        """Store the part if there is room. After a disk error, warn once and store nothing more."""
        try:
            self._store(part, data)
        except OSError as error:
            if self._cap:
                _log.warning("No more is added to the local copy: %s", error)
            self._cap = 0
            with suppress(OSError), self._counting():
                self._sweep()

    def _store(self, part: Part, data: Any) -> None:
        draft = f"{self._drafts}/{os.path.basename(part.place)}"
        for folder in (self._drafts, os.path.dirname(part.place)):
            os.makedirs(folder, exist_ok=True)
        with ExitStack() as stack:
            with self._counting():
                if not self._swept:
                    self._sweep()
                if os.path.exists(draft) or os.path.exists(part.place) or not self.has_room(part):
                    return
                file = stack.enter_context(open(draft, "xb"))  # The part is now ours to write.
                fcntl.flock(file, fcntl.LOCK_EX)
                self._used += _weight(file.truncate(_VERSION_BYTES + part.size))
            file.writelines([part.version, data])
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could leave other bytes under the name.
            os.replace(draft, part.place)

    def _sweep(self) -> None:
        """Delete the drafts that nobody has locked, since their writers failed or were killed."""
        for name in os.listdir(self._drafts):
            with suppress(OSError), open(draft := f"{self._drafts}/{name}", "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                size = os.fstat(file.fileno()).st_size
                os.unlink(draft)
                self._used -= _weight(size)
        self._swept = True

    @contextmanager
    def _counting(self) -> Iterator[None]:
        descriptor = os.open(f"{self._folder}/used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._used = int.from_bytes(os.pread(descriptor, 8, 0), "little")
            yield
            os.pwrite(descriptor, max(self._used, 0).to_bytes(8, "little"), 0)
        finally:
            os.close(descriptor)


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)


def _weight(size: int) -> int:
    return size + -size % _PAGE_BYTES
