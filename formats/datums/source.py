"""Caffe's databases of Datums: LMDB and LevelDB."""

import errno
import os
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.columns import Columns
from headrace.formats.datums.database import Database
from headrace.formats.description import Format
from headrace.formats.errors import FormatError
from headrace.formats.indexed import Damage, Indexed
from headrace.formats.paths import Path, absolute, digest
from headrace.formats.source import Extent, Ids, Source
from headrace.formats.storage.blocks import BlockCache
from headrace.formats.storage.extents import Records


class _Location:
    """Opens the database once for all copies of a source, since they share one index of it."""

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

    An encoded image is bytes. Any other is uint8 or float32, height by width by channel, with the channels in
    the stored order. Nothing in the database is locked or written.

    Args:
        path: The database's folder, or an LMDB's file. It must be local.

    Raises:
        FileNotFoundError: On first use, if nothing is at `path`.
        FormatError: On first use, if `path` holds no database; or when a damaged record is read.

    Example:
        >>> with formats.DatumWriter("train_lmdb") as writer:
        ...     writer.write(np.zeros((4, 6, 3), np.uint8), 7)
        >>> sample = formats.Datums("train_lmdb")[0]
        >>> sample["image"].shape, sample["label"]
        ((4, 6, 3), 7)
    """

    stateless = immutable = fresh_columns = True
    _kind = "datums"

    def __init__(self, path: Path) -> None:
        self._cache, self._in_order = BlockCache(), False  # Unused, but the names of disk caches hold them.
        super().__init__()
        self._location = _Location(absolute(path, "path"))
        self._file_access = self._location.access

    @property
    def backend(self) -> str:
        """Which kind of database it is: "lmdb" or "leveldb"."""
        return self._location.database.backend

    def data_files(self) -> Iterable[str]:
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

    def weigh(self, ids: Ids) -> Ids | None:
        return getattr(self.locate(ids), "lengths", None)  # A subclass may locate with a plain list.

    def read(self, extents: Sequence[Extent]) -> Sequence[bytes]:
        return self._location.database.read(extents)

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        # A subclass may replace images with others of any shape, so it gets a list and not one array.
        return columns_of(records, stacks=type(self).parse is Datums.parse)

    def key(self, index: int) -> str | int:
        _, (entry,) = self._entries(np.array([index]), damaged=True)
        return self._location.database.key(index, entry)

    def __repr__(self) -> str:
        return f"Datums({self._location.path!r})"


class LmdbFormat(Format):
    name, signature, sidecars = "lmdb", rb"(.{16}|.{24})\xde\xc0\xef\xbe", r".*(lock\.mdb|-lock)"
    image_field, label_field, bgr, sparse = "image", "label", True, True

    def open(self) -> Source:
        return Datums(self._only(self.files))


class LevelDbFormat(Format):
    """It is recognised by its file CURRENT, which names the manifest."""

    name, signature = "leveldb", rb"MANIFEST-\d+\r?\n\Z"
    sidecars = r"LOCK|LOG(\.old)?|MANIFEST-\d+|\d+\.(ldb|sst|log)"
    image_field, label_field, bgr, estimable = "image", "label", True, False

    def open(self) -> Source:
        return Datums(self._only(sorted(set(map(os.path.dirname, self.files)))))


def columns_of(datums: Sequence[bytes], *, stacks: bool = True) -> Columns:
    """The Datums' images and labels. With `stacks`, raw images of one shape come as one array, for speed."""
    from headrace.formats.datums.parser import parse_datums  # It loads Numba.

    return parse_datums(Records.of(datums), stacks=stacks)
