"""Which version of each object a source has seen. It reads no other."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.formats.storage.locks import Lock

Span = tuple[int, int]

_MOST_LOOSE = 1 << 16


class Stamp(NamedTuple):
    """Tells one version of an object from another."""

    size: int
    mark: int
    """A hash of its ETag, or else its date. 0 if the server gives neither."""

    @staticmethod
    def of(meta: Mapping[str, Any]) -> "Stamp":
        """From what obstore says of an object."""
        return Stamp(meta["size"], mark_of(meta["e_tag"], int(meta["last_modified"].timestamp())))


class Answer(NamedTuple):
    """What a store sent."""

    stamp: Stamp
    """Its size is -1 if a part came without it."""
    data: Any
    checksum: int | None = None
    """Of the whole object, if a web server sent that."""


class Stamps:
    """All but the latest are in one array, which workers share. An object keeps its first stamp."""

    def __init__(self) -> None:
        self._listed = np.empty((3, 0), np.int64)  # The hash of the URL, in order; the size; the mark.
        self._asked: dict[str, Stamp] = {}
        self._lock = Lock()

    def get(self, url: str) -> Stamp | None:
        """None if the object was never listed or asked about."""
        if (stamp := self._asked.get(url)) is None and (listed := self._listed).size:
            at = listed[0].searchsorted(number := number_of(url))
            if at < listed.shape[1] and (row := listed[:, at].tolist())[0] == number:
                return Stamp(*row[1:])
        return stamp

    def add(self, url: str, stamp: Stamp) -> Stamp:
        """Note the answer to a request. Gives the stamp that is kept."""
        return self.get(url) or self._asked.setdefault(url, stamp)

    def pack(self) -> None:
        """Move the answers to the array, where each takes a tenth of the memory, if there are many."""
        if len(self._asked) > max(_MOST_LOOSE, self._listed.shape[1] // 8):
            asked = self._asked.copy()
            self.add_listed(np.array([(number_of(url), *stamp) for url, stamp in asked.items()], np.int64))
            for url in asked:
                self._asked.pop(url, None)

    def add_listed(self, rows: Any) -> None:
        """`rows` is a buffer of three 64-bit integers for each object."""
        with self._lock.here():
            listed = np.hstack([self._listed, np.frombuffer(rows, np.int64).reshape(-1, 3).T])
            self._listed = np.ascontiguousarray(listed[:, listed[0].argsort(kind="stable")])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_asked": self._asked.copy()}  # Another thread may be adding to it.


def mark_of(tag: str | None, date: int) -> int:
    """Azure quotes an ETag in a header, but not in a listing."""
    tag = (tag or "").removeprefix("W/").strip('"')
    return number_of(tag) if tag else date


def number_of(text: str) -> int:
    """A 64-bit hash. The names of saved indexes and copies depend on it."""
    data = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(data, "little", signed=True)
