"""Caffe's databases of Datums: LMDB and LevelDB."""

import errno
import os
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.columns import Columns
from headrace.formats.datums.database import Database
from headrace.formats.errors import FormatError
from headrace.formats.paths import Path, absolute, digest
from headrace.formats.source import Extent, Ids
from headrace.formats.storage.extents import Records
from headrace.formats.storage.indexed import Damage, Indexed


class _Location:
    """Copies of a source share its index, so through this they share the database that it describes."""

    def __init__(self, path: str) -> None:
        self.path, self.access = path, FileAccess()

    @cached_property
    def database(self) -> Database:
        from headrace.formats.datums.leveldb import LevelDbFolder  # Both load Numba.
        from headrace.formats.datums.lmdb import LmdbFile

        if os.path.isfile(self.path):
            return LmdbFile(self.path, self.access)
        if not os.path.exists(self.path):
            raise FileNotFoundError(errno.ENOENT, "No database was found", self.path)
        names = {"data.mdb", "CURRENT"}.intersection(os.listdir(self.path))
        if not names:
            raise FormatError(
                f"{self.path} has neither an LMDB's data.mdb nor a LevelDB's CURRENT. "
                "Give the database's own folder."
            )
        if len(names) > 1:
            raise FormatError(f"{self.path} holds both an LMDB and a LevelDB. Move data.mdb elsewhere.")
        if "CURRENT" in names:
            return LevelDbFolder(self.path, self.access)
        return LmdbFile(f"{self.path}/data.mdb", self.access)


class Datums(Indexed):
    """`{"image": array or bytes, "label": int}`, from Caffe's LMDB or LevelDB, in the order of the keys.

    An image is uint8 or float32, and height by width by channel in the stored order; or bytes, if encoded.
    `path` is the database's folder, or an LMDB's file. Nothing there is locked or written.
    """

    _kind = "datums"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._location = _Location(absolute(path, "path"))
        self._file_access = self._location.access

    @property
    def backend(self) -> str:
        """Which kind of database it is: "lmdb" or "leveldb"."""
        return self._location.database.backend

    def files(self) -> Iterable[str]:
        return self._location.database.files

    def fingerprint(self) -> str:
        return digest(self.backend.encode(), self._location.database.fingerprint().encode())

    def _count_parts(self) -> int:
        return 1

    def _part_files(self, part: int) -> list[str]:
        return self._location.database.files

    def _scan(self, part: int) -> Iterable[Ids | Damage]:
        return self._location.database.scan()

    def locate(self, ids: Ids) -> Sequence[Extent]:
        return self._location.database.locate(self._entries(ids)[1])

    def read(self, extents: Sequence[Extent]) -> Sequence[bytes]:
        return self._location.database.read(extents)

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        # A subclass may go on to put other images in their places, which takes a list.
        return columns_of(records, stacks=type(self).parse is Datums.parse)

    def key(self, index: int) -> str | int:
        _, (entry,) = self._entries(np.array([index]), damaged=True)
        return self._location.database.key(index, entry)

    def __repr__(self) -> str:
        return f"Datums({self._location.path!r})"


def columns_of(datums: Sequence[bytes], *, stacks: bool = True) -> Columns:
    """Their images and labels. If it `stacks`, raw images of one shape come as one array, which is faster."""
    from headrace.formats.datums.parser import parse_datums  # It loads Numba.

    return parse_datums(Records.of(datums), stacks=stacks)
