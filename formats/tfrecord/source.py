"""TensorFlow's record files."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from headrace.formats.access import StorageOptions
from headrace.formats.columns import Columns, Ragged, map_leaves
from headrace.formats.description import Fields, Format
from headrace.formats.detect import codec_of, is_decodable
from headrace.formats.errors import Error, FormatError
from headrace.formats.file_records import ScannedFiles
from headrace.formats.indexed import Damage
from headrace.formats.paths import Path
from headrace.formats.source import Ids, Source
from headrace.formats.storage.contents import Contents
from headrace.formats.storage.extents import MAX_RECORD_BYTES, Records, bytes_between
from headrace.formats.tfrecord.examples import Feature, FeatureParser, Fixed, VarLen, parse_sequence_example
from headrace.formats.writer import Writer, naming

_WINDOW_BITS = {"gzip": 31, "zlib": 15}


class TFRecord(ScannedFiles):
    """Each record's `bytes`; or, with `features`, a dict parsed from its Example. Checksums are verified.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. They may be compressed.
        features: A `Fixed`, a `VarLen` or a `Raw` for each key to take from the Examples.
        storage_options: Credentials and settings for URLs.

    Raises:
        FormatError: When a record is read that is damaged, or does not fit `features`.

    Example:
        >>> with formats.TFRecordWriter("train.tfrecord") as writer:
        ...     writer.write(formats.encode_example({"name": "pug", "label": 3}))
        >>> formats.TFRecord("train.tfrecord", {"name": formats.Fixed("bytes")})[0]
        {'name': b'pug'}
    """

    stateless = immutable = fresh_columns = True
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
        # A damaged header can look like zlib, but it has zeros in the high half of its length.
        return None if head[4:8] == bytes(4) and is_zlib else codec_of(head) or ("zlib" if is_zlib else None)

    def _find(self, contents: Contents) -> Iterable[Ids | Damage]:
        from headrace.formats.tfrecord.frames import find_frames

        return find_frames(contents)

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        columns = self._parse_ragged(records)
        return map_leaves(lambda leaf: list(leaf) if type(leaf) is Ragged else leaf, columns)

    def _parse_for_batch(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return self._parse_ragged(records) if type(self).parse is TFRecord.parse else self.parse(records, ids)

    def _parse_ragged(self, records: Sequence[bytes]) -> Columns:
        from headrace.formats.tfrecord.frames import unframe

        records = Records.of(records)
        return (self._parser or bytes_between)(records.data, *unframe(records))

    def __repr__(self) -> str:
        return f"TFRecord({self._files!r}{'' if self._parser is None else f', {self._parser!r}'})"


class TFRecordFormat(Format):
    name, priority = "tfrecord", 1  # A record's length can look like another format's signature.

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        if head[4:8] != bytes(4):  # The high half of a record's length. Most other files are spared Numba.
            return False
        from headrace.formats.tfrecord.frames import starts_with_header

        return starts_with_header(head)

    def open(self) -> Source:
        return TFRecord(self.files)

    def peek(self, samples: list[Any]) -> None:
        """The records are Examples if at least half of those that are not empty parse as one."""
        self._first = list(filter(None, map(_features_of, samples)))
        self.examples = bool(self._first) and 2 * len(self._first) >= sum(map(bool, samples))

    def fields(self, sample: Any) -> Fields:
        """A list of one value is that value."""
        if not self.examples:
            return {"record": sample}
        context, lists = parse_sequence_example(sample)
        fields = {key: values[0] if len(values) == 1 else values for key, values in context.items()}
        return fields | {key: tuple(steps) for key, steps in lists.items()}

    def for_training(self) -> tuple[Source, str | None]:
        """The source parses an encoded image itself, or every feature if there is no image."""
        lists = {key: values for first in self._first[::-1] for key, values in first.items() if len(values)}
        if self.examples and self.image is None:
            kinds = {key: "bytes" if isinstance(it, list) else it.dtype for key, it in lists.items()}
            return TFRecord(self.files, {key: VarLen(kind) for key, kind in kinds.items()} or None), None
        if self.examples and self.image in lists and is_decodable(lists[self.image][0]):
            return TFRecord(self.files, {self.image: Fixed("bytes")}), self.image
        return self.source, None


def _features_of(record: bytes) -> Fields | None:
    """An Example's features, or None. Other messages may parse too, but their keys are not words."""
    with suppress(FormatError):
        context, lists = parse_sequence_example(record)
        if all(key and key.isprintable() for key in [*context, *lists]):
            return dict.fromkeys(lists, ()) | context
    return None


class TFRecordWriter(Writer):
    """Writes a TFRecord file, which gets its name when the writer closes. Threads may share a writer.

    Args:
        path: The local file to write.
        compression: None, "gzip" or "zlib".

    Raises:
        ValueError: If `compression` is none of those.

    Example:
        >>> with formats.TFRecordWriter("notes.tfrecord", "gzip") as writer:
        ...     writer.write(b"any bytes")
        >>> list(formats.TFRecord("notes.tfrecord"))
        [b'any bytes']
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
        """Add one record.

        Args:
            record: Any bytes, such as `encode_example` gives.

        Raises:
            ValueError: If `record` is not bytes, or is over 1 GiB.
        """
        from headrace.formats.tfrecord.frames import frame

        self._check_open()
        if not isinstance(record, bytes | bytearray | memoryview):
            raise ValueError(f"a record must be bytes, not {type(record).__name__}. See encode_example")
        if len(record := bytes(record)) > MAX_RECORD_BYTES:
            raise ValueError(f"the record is over the limit of {MAX_RECORD_BYTES >> 30} GiB")
        data = b"".join(frame(record))
        with self._lock, naming(self._path):
            self._check_whole()
            self._torn = True  # A write that raises may leave half a record, and then this stays set.
            self._file.write(self._deflater.compress(data) if self._deflater else data)
            self._torn = False

    def _check_whole(self) -> None:
        if self._torn:
            raise Error(f"{self._path} cannot be finished, because an earlier write failed. Write it again.")

    def _finish(self) -> None:
        with self._lock, self._file:
            self._check_whole()
            self._file.write(self._deflater.flush() if self._deflater else b"")
