"""Writing Caffe's LMDB of Datums."""

import errno
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headrace.formats.paths import Path, absolute
from headrace.formats.storage.extents import MAX_RECORD_BYTES
from headrace.formats.writer import Writer

_COMMIT_BYTES = 16 << 20
_RECORD_OVERHEAD = 200  # The bytes of the Python objects that hold a record until the commit.
_FIRST_MAP_BYTES = 1 << 20
_EIGHT_DIGIT_KEYS = 10**8
_MAX_KEY_BYTES = 511  # LMDB's own limit.


class DatumWriter(Writer):
    """Writes an LMDB of Datums, which Caffe and `Datums` read.

    Args:
        path: A new or empty folder. The database appears there when the writer closes.

    Raises:
        FileExistsError: `path` is in use.

    Example:
        >>> with formats.DatumWriter("lmdb") as writer:
        ...     writer.write(np.zeros((4, 4, 3), np.uint8), label=7)
        >>> formats.Datums("lmdb")[0]["label"]
        7
    """

    def __init__(self, path: Path) -> None:
        import lmdb

        path = os.path.realpath(absolute(path, "path"))
        # A rename can replace an empty folder, unless something is mounted there.
        if os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path) or os.path.ismount(path)):
            raise FileExistsError(errno.EEXIST, "DatumWriter needs a path that is not in use", path)
        super().__init__(path, is_folder=True)
        with self._all_or_nothing(), self._system_errors():
            # The draft is private and is synced on close, so it needs no lock and no sync per commit.
            # `lib_version=0` writes LMDB 0.9's format, since Caffe cannot read that of 1.0.
            self._database = lmdb.open(self._draft, _FIRST_MAP_BYTES, lock=False, sync=False, lib_version=0)
        self._pending: list[tuple[bytes, bytes]] = []
        self._pending_bytes = self._count = 0
        self._last_key = b""

    def write(self, image: ArrayLike | bytes, label: int, *, key: str | bytes | None = None) -> None:
        """Add one Datum.

        Args:
            image: The bytes of an image file, or an array of uint8 or floats that is height by width, with
                or without channels.
            label: An integer that fits in 32 bits.
            key: The record's key, which must sort after the last one. The default is the record's number,
                in eight digits.

        Raises:
            ValueError: An argument is invalid, or the writer is closed.
            OSError: The disk cannot be written. The writer then closes and keeps nothing.
        """
        self._check_open()
        if not isinstance(label, numbers.Integral) or not -(2**31) <= int(label) < 2**31:
            raise ValueError(f"a label must be an integer that fits in 32 bits, not {label!r}")
        key = self._checked_key(_key_of(self._count) if key is None else key)
        value = _datum_class()(label=int(label), **_image_fields(image)).SerializeToString()
        self._pending.append((key, value))
        self._pending_bytes += len(key) + len(value) + _RECORD_OVERHEAD
        self._count, self._last_key = self._count + 1, key
        if self._pending_bytes >= _COMMIT_BYTES:
            with self._all_or_nothing(), self._system_errors():
                self._commit()

    def _checked_key(self, key: str | bytes) -> bytes:
        stored = key.encode(errors="surrogateescape") if isinstance(key, str) else key
        if not isinstance(stored, bytes) or not 0 < len(stored) <= _MAX_KEY_BYTES:
            raise ValueError(f"a key must be text or bytes, of 1 to {_MAX_KEY_BYTES} bytes, not {key!r:.200}")
        if stored <= self._last_key:
            raise ValueError(
                f"the key {stored!r} must sort after {self._last_key!r}, since records are read in the "
                "order of their keys. Start each with its number, in eight digits"
            )
        return stored

    def _commit(self) -> None:
        import lmdb

        while self._pending:
            try:
                with self._database.begin(write=True) as transaction:
                    transaction.cursor().putmulti(self._pending, append=True)
                self._pending, self._pending_bytes = [], 0
            except lmdb.MapFullError:
                self._database.set_mapsize(2 * max(self._database.info()["map_size"], self._pending_bytes))

    def _finish(self) -> None:
        with self._system_errors(), self._database:
            self._commit()

    @contextmanager
    def _system_errors(self) -> Iterator[None]:
        """Turn LMDB's errors into OSErrors. LMDB gives the system's reason only as text."""
        import lmdb

        try:
            yield
        except lmdb.Error as error:
            code = next((code for code in errno.errorcode if str(error).endswith(os.strerror(code))), None)
            if code is None:
                raise
            if code == errno.EIO:  # LMDB reports any short write as EIO. Another write raises the real cause.
                with open(os.path.join(self._draft, "data.mdb"), "ab") as file:
                    file.write(bytes(_COMMIT_BYTES))
            raise OSError(code, os.strerror(code)) from error


def _key_of(number: int) -> bytes:
    """Eight digits, as Caffe's tools write. Larger numbers get a prefix, so that they still sort last."""
    return b"%08d" % number if number < _EIGHT_DIGIT_KEYS else b"%d_%019d" % (_EIGHT_DIGIT_KEYS - 1, number)


def _image_fields(image: Any) -> dict[str, Any]:
    if isinstance(image, bytes | bytearray | memoryview):
        _check_size(memoryview(image).nbytes)
        return {"data": bytes(image), "encoded": True}
    array = np.asarray(image)
    if array.ndim not in (2, 3) or (array.dtype != np.uint8 and array.dtype.kind != "f"):
        raise ValueError(
            "an image must be encoded bytes, or an array of uint8 or floats that is height by width, "
            f"with or without channels. This one is {array.dtype}, of shape {array.shape}"
        )
    field, dtype = (
        ("data", np.dtype(np.uint8)) if array.dtype == np.uint8 else ("float_data", np.dtype("<f4"))
    )
    _check_size(array.size * dtype.itemsize)
    planes = np.atleast_3d(array).transpose(2, 0, 1)
    shape = dict(zip(("channels", "height", "width"), planes.shape, strict=True))
    return shape | {field: np.ascontiguousarray(planes, dtype).tobytes(), "encoded": False}


def _check_size(size: int) -> None:
    if not 0 < size <= MAX_RECORD_BYTES - _RECORD_OVERHEAD:
        raise ValueError(f"an image must not be empty, and must be under {MAX_RECORD_BYTES >> 30} GiB")


@cache
def _datum_class() -> Any:
    from headrace.formats.messages import message_classes

    # Packed floats have the same encoding as bytes. Declaring bytes avoids a Python float for each value.
    fields = ["int32 channels", "int32 height", "int32 width", "bytes data", "int32 label"]
    fields += ["bytes float_data", "bool encoded"]
    schema = {"Datum": [f"optional {field} {number}" for number, field in enumerate(fields, 1)]}
    return message_classes("caffe", schema)["Datum"]
