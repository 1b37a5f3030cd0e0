"""TensorFlow's record files."""

import threading
from collections.abc import Iterable, Mapping, Sequence

from headrace.formats.access import StorageOptions
from headrace.formats.columns import Columns, map_leaves
from headrace.formats.detect import codec_of
from headrace.formats.errors import Error
from headrace.formats.paths import Path
from headrace.formats.source import Ids
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Records, bytes_between
from headrace.formats.storage.file_records import ScannedFiles
from headrace.formats.storage.indexed import Damage
from headrace.formats.storage.ragged import Ragged
from headrace.formats.tfrecord.examples import Feature, FeatureParser
from headrace.formats.writer import Writer, naming

_WINDOW_BITS = {"gzip": 31, "zlib": 15}


class TFRecord(ScannedFiles):
    """Each record's `bytes`; or, with `features`, a dict parsed from its Example.

    `features` maps each key to a `Fixed`, a `VarLen` or a `Raw`. Checksums are always verified.
    """

    _kind = "tfrecord"

    def __init__(
        self,
        files: Path | Iterable[Path],
        features: Mapping[str, Feature] | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(files, storage_options=storage_options)
        self._parser = None if features is None else FeatureParser(features)

    @staticmethod
    def _codec_of(head: bytes) -> str | None:
        from headrace.formats.tfrecord.frames import starts_with_header  # It loads Numba.

        if starts_with_header(head):  # A record's length can look like any magic number.
            return None
        is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
        # Unless it is a damaged header: those of all but the longest records have zeros here.
        return None if head[4:8] == bytes(4) and is_zlib else codec_of(head) or ("zlib" if is_zlib else None)

    def _find(self, contents: Contents) -> Iterable[Ids | Damage]:
        from headrace.formats.tfrecord.frames import find_frames

        return find_frames(contents)

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        columns = self._parse_for_batch(records, ids)
        return map_leaves(lambda leaf: list(leaf) if type(leaf) is Ragged else leaf, columns)

    def _parse_for_batch(self, records: Sequence[bytes], ids: Ids) -> Columns:
        from headrace.formats.tfrecord.frames import unframe

        records = Records.of(records)
        return (self._parser or bytes_between)(records.data, *unframe(records))

    def __repr__(self) -> str:
        return f"TFRecord({self._files!r}{'' if self._parser is None else f', {self._parser!r}'})"


class TFRecordWriter(Writer):
    """Writes a TFRecord file, which gets its name when the writer closes.

    `compression` is None, `"gzip"` or `"zlib"`.
    """

    def __init__(self, path: Path, compression: str | None = None) -> None:
        from isal import isal_zlib

        if compression and str(compression).lower() not in _WINDOW_BITS:
            raise ValueError(f"compression must be None, 'gzip' or 'zlib', not {compression!r}")
        super().__init__(path)
        self._deflater = (
            isal_zlib.compressobj(wbits=_WINDOW_BITS[compression.lower()]) if compression else None
        )
        with self._all_or_nothing():
            self._file = open(self._draft, "r+b")  # noqa: SIM115
        self._lock, self._torn = threading.Lock(), False

    def write(self, record: bytes) -> None:
        """Add one record, such as `encode_example` gives."""
        from headrace.formats.tfrecord.frames import frame

        self._check_open()
        if not isinstance(record, bytes | bytearray | memoryview):
            raise ValueError(f"a record must be bytes, not {type(record).__name__}. See encode_example")
        if len(record := bytes(record)) > MAX_RECORD_BYTES:
            raise ValueError(f"the record is over the limit of {MAX_RECORD_BYTES >> 30} GiB")
        data = b"".join(frame(record))
        with self._lock, naming(self._path):
            self._check_whole()
            self._torn = True  # It stays so if this raises, which may leave half a record.
            self._file.write(self._deflater.compress(data) if self._deflater else data)
            self._torn = False

    def _check_whole(self) -> None:
        if self._torn:
            raise Error(f"{self._path} cannot be finished, because an earlier write failed. Write it again.")

    def _finish(self) -> None:
        with self._lock, self._file:
            self._check_whole()
            self._file.write(self._deflater.flush() if self._deflater else b"")
