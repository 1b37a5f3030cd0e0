"""What `Datums` asks of a key-value database."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from headrace.formats.source import Extent, Ids
from headrace.formats.storage.extents import Records
from headrace.formats.storage.indexed import Damage

REMEDY = "Copy the database again."


class Database(Protocol):
    """A database as it was when it was first looked at. It holds nothing open."""

    backend: str
    files: list[str]
    """All that its records depend on."""

    def sizes(self) -> dict[str, int]:
        """The files that hold records, and how many bytes of each are in use."""

    def fingerprint(self) -> str: ...

    def scan(self) -> Iterator[Ids | Damage]:
        """An entry for each value, in key order."""

    def locate(self, entries: Ids) -> Sequence[Extent]: ...

    def read(self, extents: Any) -> Records:
        """The values, from what `locate` gave."""

    def key(self, record: int, entry: Ids) -> str: ...


def with_damage(entries: Ids, reasons: Mapping[int, str]) -> Iterator[Ids | Damage]:
    """Kernels cannot make Damage, so they put the negative number of a reason in an entry's last column."""
    start = 0
    for row in np.flatnonzero(entries[:, -1] < 0).tolist():
        *place, fault = entries[row].tolist()
        yield entries[start:row]
        yield Damage((*place, 0), reasons[fault])
        start = row + 1
    yield entries[start:]
