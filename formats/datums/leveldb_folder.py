"""A LevelDB, read without the library, which locks and rewrites what it opens."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.formats.access import FileAccess
from headrace.formats.datums.database import with_damage
from headrace.formats.datums.leveldb_blocks import FILE, LENGTH, OFFSET, REASONS, SIZE, read_values
from headrace.formats.datums.leveldb_manifest import read_manifest
from headrace.formats.datums.leveldb_table import writes_of_table
from headrace.formats.datums.leveldb_writes import in_force, joined, writes_of_log
from headrace.formats.paths import PackedStrings, digest
from headrace.formats.source import Extent, Ids
from headrace.formats.storage.extents import Records
from headrace.formats.storage.indexed import Damage

_MARKED_BYTES = 64 << 10


@dataclass(frozen=True, eq=False)
class Values(Sequence[Extent]):
    """A value's extent is that of its block, but `lengths` are the values' own."""

    paths: PackedStrings
    entries: Ids

    @property
    def lengths(self) -> Ids:
        return self.entries[:, LENGTH]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, rows: Any) -> Any:
        if (found := self.entries[rows]).ndim > 1:
            return Values(self.paths, found)
        return Extent(self.paths[found[FILE]], int(found[OFFSET]), int(found[SIZE]))


class LevelDbFolder:
    """Entries number its files from 0: the logs, and then the tables."""

    backend = "leveldb"

    def __init__(self, folder: str, access: FileAccess) -> None:
        self._access = access
        manifest, self._logs, self._tables = read_manifest(folder, access)
        self._paths = PackedStrings([*self._logs, *(table.path for table in self._tables)])
        self.files = [os.path.join(folder, "CURRENT"), manifest, *self._paths]

    def sizes(self) -> dict[str, int]:
        """Leaves out the manifest and empty logs, which the library replaces whenever it opens the folder."""
        return {path: size for path in self._paths if (size := self._access.size(path))}

    def fingerprint(self) -> str:
        sizes = self.sizes()
        heads = [self._access.contents(path).read(0, _MARKED_BYTES) for path in list(sizes)[:1]]
        return digest(" ".join(map(str, sizes.values())).encode(), *heads)

    def scan(self) -> Iterator[Ids | Damage]:
        """A key is settled once no unread table can hold it, so reading starts before the scan ends."""
        waiting = [writes_of_log(file, self._access.contents(path)) for file, path in enumerate(self._logs)]
        for file, table in enumerate([*self._tables, None], len(self._logs)):
            halves = [writes.split(table.first_key if table else None) for writes in waiting]
            if halves:
                yield from with_damage(in_force(joined([settled for settled, _ in halves])), REASONS)
            waiting = [rest for _, rest in halves if len(rest.keys)]
            if table:
                waiting.append(writes_of_table(file, table, self._access))

    def locate(self, entries: Ids) -> Values:
        return Values(self._paths, entries)

    def read(self, extents: Values) -> Records:
        return read_values(self._paths, len(self._logs), extents.entries, self._access)

    def key(self, record: int, entry: Ids) -> str:
        return f"{self._paths[entry[FILE]]}: record {record} in the block at byte {entry[OFFSET]}"
