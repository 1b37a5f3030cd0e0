"""The interface that `Datums` uses to read an LMDB or a LevelDB."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from headrace.formats.indexed import Damage
from headrace.formats.source import Extent, Ids
from headrace.formats.storage.extents import Records

REMEDY = "Copy the database again."


class Database(Protocol):
    """A snapshot of a database, taken when it was first opened. It keeps no file open."""

    backend: str
    files: list[str]
    """Every file that its records depend on."""

    def sizes(self) -> dict[str, int]:
        """The files that hold records, and how many bytes of each are in use."""

    def fingerprint(self) -> str: ...

    def scan(self) -> Iterator[Ids | Damage]:
        """An index entry for each value, in key order: a row of integers that locates the value."""

    def locate(self, entries: Ids) -> Sequence[Extent]: ...

    def read(self, extents: Any) -> Records:
        """Read the values that `locate` found."""

    def key(self, record: int, entry: Ids) -> str: ...


def with_damage(entries: Ids, reasons: Mapping[int, str]) -> Iterator[Ids | Damage]:
    """Yield the entries, with a Damage in place of each whose last column is a key of `reasons`.

    Kernels cannot make Damage objects, so they mark an entry with such a negative code instead.
    """
    start = 0
    for row in np.flatnonzero(entries[:, -1] < 0).tolist():
        *place, fault = entries[row].tolist()
        yield entries[start:row]
        yield Damage((*place, 0), reasons[fault])
        start = row + 1
    yield entries[start:]
