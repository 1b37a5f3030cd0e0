"""`headrace convert`: writes a source in another format."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.dataset import Dataset, Skipped, each
from headrace.cli.options import open_dataset
from headrace.cli.output import conclude, drafting, say, shard_name
from headrace.cli.values import (
    SIZE_KEYS,
    Alike,
    Survey,
    as_caffe_reads,
    bytes_in,
    decode,
    encode,
    form_of,
    swap_red_and_blue,
)
from headrace.formats.arrow_values import arrow_type, common_type, pyarrow, to_arrow
from headrace.formats.description import Fields, counted
from headrace.formats.detect import is_decodable, is_jpeg
from headrace.formats.tables import Table
from headrace.formats.writer import naming

_KEY_BYTES = 511  # The longest key that LMDB takes.
_BLOCK_ROWS, _BLOCK_BYTES = 1024, 16 << 20  # The most that is written to HDF5 at once.
_GROUP_ROWS, _GROUP_BYTES = 65536, 4 << 20  # Small row groups shuffle well, and divide among many ranks.


def convert(
    paths: options.Paths,
    out: Annotated[
        Path,
        typer.Argument(
            parser=options.local, metavar="OUT", help="A file; or a folder, for an LMDB or shards."
        ),
    ],
    to: Annotated[
        Literal["tfrecord", "lmdb", "hdf5", "parquet"], typer.Option(case_sensitive=False, help="The format.")
    ],
    resize: options.Resize = None,
    encoded: Annotated[bool, typer.Option("--encoded", help="Store image files, not raw pixels.")] = False,
    shards: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Write N parts in the folder OUT.")
    ] = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Write the records in a random order.")] = False,
    seed: options.Seed = 0,
    skip_bad: options.SkipBad = False,
    force: options.Force = False,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
    channels: options.Channels = None,
) -> None:
    """Write a source as TFRecords, a Caffe LMDB, HDF5 or Parquet."""
    data = open_dataset(paths, format, image, label, root, channels)
    kind = {kind.format: kind for kind in (_TFRecordTarget, _LmdbTarget, _Hdf5Target, _ParquetTarget)}[to]
    if resize or encoded or kind.needs_image:
        data.need_image()
    skipped, counts, parts = Skipped(), list[int](), shards or 1
    with drafting(out, data.format, force, over_folder=force or bool(shards) or kind.is_folder) as draft:
        if 0 < (total := len(data.source)) < parts:
            raise hr.Error(f"{data.name} has {counted(total, 'record')}, too few for {parts:,} shards")
        target = kind(data, resize, encoded, shuffle)
        pipe = hr.Pipeline(data.source, seed=seed)
        names = [shard_name(index, shards, target.suffix) for index in range(shards)] if shards else [""]
        rows = each(
            pipe.shuffle() if shuffle else pipe,
            target.prepare_verified if skip_bad else target.prepare,
            skipped if skip_bad else None,
            "Converting",
            total,
            target.finish,
        )
        with closing(rows):
            try:
                for index, name in enumerate(names):
                    # The last shard reads on to the end, so that a bad record there is reached.
                    share = None if index == parts - 1 else (total + parts - 1 - index) // parts
                    before = target.count
                    target.write(draft / name, islice(rows, share))
                    counts.append(target.count - before)
            except ValueError as error:  # A writer has refused a row.
                raise hr.Error(str(error).replace(str(draft), str(out))) from None
        if not sum(counts):
            raise skipped.nothing_in(data.name)
        if not all(counts):
            raise hr.Error(f"{data.name} has so many bad records that a shard would be empty. Use fewer.")
    files = {str(out / name): count for name, count in zip(names, counts, strict=True)}
    result = {"out": str(out), "format": to, "count": sum(counts), "skipped": skipped.count, "files": files}
    if conclude(result, data.notes + sorted(target.notes) + skipped.notes(), as_json):
        in_shards = f", in {counted(shards, 'shard')}" if shards else ""
        say(f"Wrote {counted(sum(counts), 'record')} to {out}{in_shards}")


class _Target(ABC):
    """A format to write. The arguments are `convert`'s options, and `side` is the value of --resize."""

    format: str
    suffix: str
    is_folder = False
    needs_image = False

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        self._data, self._side, self._encoded, self._shuffled = data, side, encoded, shuffled
        self._same_format = data.format.name == self.format
        self.count = 0
        self.notes: set[str] = set()

    @abstractmethod
    def prepare(self, record: Any) -> Any:
        """A row, from one of the source's samples. Several threads call it."""

    def prepare_verified(self, record: Any) -> Any:
        """For --skip-bad: as `prepare`, but an image file is decoded even if it is only copied."""
        self._data.verify(self._data.format.fields(record), image=not self._side)
        return self.prepare(record)

    def finish(self, row: Any, index: int) -> Any:
        """The row to write. It is called in order, with the sample's index in the source."""
        self.count += 1
        return row

    @abstractmethod
    def write(self, path: Path, rows: Iterable[Any]) -> None:
        """Write one file or database."""

    def _as_uint8_or_float32(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype in (np.uint8, np.float32):
            return pixels
        self.notes.add(f"{pixels.dtype} pixels are stored as float32")
        return pixels.astype(np.float32)

    def _drop(self, name: str, why: str) -> None:
        self.notes.add(f"{name!r} is left out: {why}")

    def _picture(self, fields: Fields) -> bytes | np.ndarray:
        picture = self._data.picture(fields)
        if isinstance(picture, bytes) and not is_decodable(picture):
            decode(picture)  # Raises, with the reason.
        return picture

    def _with_image(self, fields: Fields, as_file: bool) -> Fields:
        """`fields`, with the image resized or encoded as the options ask, and with the name of its class.

        An image file stays a file if `as_file` is set, or if there is no resize.
        """
        data, side = self._data, self._side
        if data.format.classes:
            fields = fields | {"class": data.format.classes[fields["label"]]}
        if data.image is None:
            return fields
        image = picture = self._picture(fields)
        as_file = self._encoded or (isinstance(picture, bytes) and (as_file or not side))
        if side:
            pixels = decode(picture, "UNCHANGED" if as_file else "RGB")
            if pixels.shape[:2] != (side, side):
                image = T.Resize((side, side))(pixels)
                fields = fields | {key: side for keys in SIZE_KEYS[:2] for key in keys if key in fields}
                if any(name != data.image and is_decodable(value) for name, value in fields.items()):
                    self.notes.add(f"only {data.image!r} is resized. Other images keep their size")
            elif not as_file:
                image = pixels
        if as_file and isinstance(image, np.ndarray):
            image = encode(image, picture)
            if "image/format" in fields:
                fields = fields | {"image/format": b"JPEG" if is_jpeg(image) else b"PNG"}
        return fields | {data.image: image}


def _as_bytes(value: Any) -> Any:
    """Text as bytes. A file's name that is not UTF-8 gets back its own bytes."""
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


class _TFRecordTarget(_Target):
    """A row is an Example's bytes. A TFRecord's records are copied, unless the images must change."""

    format, suffix = "tfrecord", ".tfrecord"

    def prepare(self, record: Any) -> Any:
        data = self._data
        if self._same_format and not (self._side or self._encoded or data.bgr):
            return record
        fields = self._with_image(data.format.fields(record), as_file=True)
        if data.image and isinstance(pixels := fields[data.image], np.ndarray):
            for keys, size in zip(SIZE_KEYS, pixels.shape, strict=True):
                fields[next((key for key in keys if key in fields), keys[0])] = size
            fields[data.image] = self._as_uint8_or_float32(pixels).tobytes()
        kept = {name: _as_bytes(value) for name, value in fields.items() if self._holds(name, value)}
        return formats.encode_example(kept)

    def _holds(self, name: str, value: Any) -> bool:
        kind, shape = form_of(value)
        if kind and kind.startswith(("steps", "complex", "object", "void")):
            self._drop(name, f"an Example cannot hold {kind}")
            return False
        if len(shape) > 1:
            self.notes.add(f"{name!r} is flattened, since a feature is a list")
        if isinstance(value, np.ndarray | np.generic) and kind == "float64":
            self.notes.add(f"{name!r} is rounded to float32")
        return True

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        with formats.TFRecordWriter(path) as writer:
            for row in rows:
                writer.write(row)


class _LmdbTarget(_Target):
    """Datums, as Caffe's `convert_imageset` makes them. A row is an image, its label and its key."""

    format, suffix = "lmdb", ".lmdb"
    is_folder = needs_image = True

    @cached_property
    def _names(self) -> list[str]:
        """The samples' files, which go in the keys."""
        return self._data.format.sample_names()

    def prepare(self, record: Any) -> tuple[bytes | np.ndarray, int]:
        data, fields = self._data, self._data.format.fields(record)
        for name in fields.keys() - {data.image, data.label, "path" if self._names else None}:
            self._drop(name, "a Datum holds only an image and a label")
        if data.format.classes:
            self.notes.add("the classes' names are left out. A label is a name's place in sorted order")
        label = data.label_of(fields)
        if not data.label:
            self.notes.add("the records have no label, so each Datum's label is 0. See --label")
            label = 0
        elif not isinstance(label, int) or not -(2**31) <= label < 2**31:
            problem = "is missing" if label is None else "is not one 32-bit integer, as a Datum's must be"
            raise ValueError(f"the label {data.label!r} {problem}. To write no labels, pass --label ''")
        picture = self._picture(fields)
        if isinstance(picture, np.ndarray):
            picture = self._as_uint8_or_float32(picture)
        elif self._encoded and (not self._side or decode(picture).shape[:2] == (self._side, self._side)):
            return picture, label
        pixels = as_caffe_reads(picture, self._side)
        return encode(pixels, picture) if self._encoded else swap_red_and_blue(pixels), label

    def prepare_verified(self, record: Any) -> tuple[bytes | np.ndarray, int]:
        row = self.prepare(record)
        if self._encoded and not self._side:  # The one case in which a Datum gets a file that is only copied.
            decode(self._data.picture(self._data.format.fields(record)))
        return row

    def finish(self, row: Any, index: int) -> Any:
        # Caffe numbers the lines of its list, so a bad image leaves a gap.
        number = self.count if self._shuffled else index
        key = os.fsencode(f"{number:08d}_{self._names[index]}")[:_KEY_BYTES] if self._names else None
        return super().finish((*row, key), index)

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        with formats.DatumWriter(path) as writer:
            for image, label, key in rows:
                writer.write(image, label, key=key)


class _Hdf5Target(_Target):
    """A data set for each field. A row is a sample's fields, and every image must have the same form."""

    format, suffix = "hdf5", ".h5"

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        super().__init__(data, side, encoded, shuffled)
        self._alike = Alike(data.source)
        self._dropped: set[str] = set()
        self._blanks: Fields = {}  # For fields that some records lack. An array makes the data set ragged.
        if data.uneven:
            self._plan()

    def _plan(self) -> None:
        """Read every record first, since a data set has one type and shape and the records may not."""
        data, survey = self._data, Survey()

        def look(record: Any) -> Fields:
            return {
                name: form_of(value)
                for name, value in data.format.fields(record).items()
                if name != data.image
            }

        for forms in each(hr.Pipeline(data.source), look, Skipped(), "Surveying", len(data.source)):
            survey.add(forms)
        for name in survey.forms:
            types, shapes, missing = survey.types(name), survey.shapes(name), survey.missing(name)
            kind = types[0] if len(types) == 1 and not types[0].startswith(("steps", "object")) else None
            if kind and len(shapes) == 1 and not missing:
                continue
            if kind in ("bytes", "str") and shapes <= {(), (0,)}:
                self._blanks[name] = b"" if kind == "bytes" else ""
                self.notes.add(f"{name!r} is empty where a record lacks it")
            elif kind and kind not in ("bytes", "str") and max(map(len, shapes)) <= 1:
                self._blanks[name] = np.empty(0, kind)
            else:
                self._dropped.add(name)
                self._drop(name, f"no data set can hold its values ({', '.join(types) or 'it has none'})")

    def prepare(self, record: Any) -> Fields:
        data, given = self._data, self._data.format.fields(record)
        fields = self._with_image(given, as_file=False)
        if data.image and self._same_format and isinstance(pixels := fields[data.image], np.ndarray):
            stored = given[data.image]  # From HDF5 to HDF5, the axes stay as they were stored.
            if data.is_planar(stored):
                fields[data.image] = pixels.transpose(2, 0, 1)
            elif np.ndim(stored) == 2:
                fields[data.image] = pixels[..., 0]
        for name, blank in self._blanks.items():
            value = fields.get(name, [])
            if isinstance(blank, np.ndarray):
                fields[name] = np.array(value, blank.dtype, ndmin=1)
            elif isinstance(value, list):
                fields[name] = blank
        return {name: _as_utf8(value) for name, value in fields.items() if name not in self._dropped}

    def finish(self, row: Any, index: int) -> Any:
        self._alike.check(form_of(row.get(self._data.image)), index, "Pass --resize N, or --encoded")
        return super().finish(row, index)

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        with formats.HDF5Writer(path) as writer:
            for block in _in_blocks(rows, _BLOCK_ROWS, _BLOCK_BYTES):
                writer.write(self._columns(block))

    def _columns(self, rows: list[Fields]) -> Fields:
        columns: Fields = {name: [row[name] for row in rows] for name in rows[0]}
        for name, blank in self._blanks.items():
            if isinstance(blank, np.ndarray):
                columns[name] = np.fromiter(columns[name], object, len(rows))
        return columns


class _ParquetTarget(_Target):
    """A column for each field. Every record is read once beforehand, since all shards need one schema."""

    format, suffix = "parquet", ".parquet"

    def __init__(self, data: Dataset, side: int | None, encoded: bool, shuffled: bool) -> None:
        super().__init__(data, side, encoded, shuffled)
        pa = pyarrow()
        self._kinds: dict[str, Any] = {}
        self._as_json: set[str] = set()
        # A table's rows are copied, with their nesting and their types.
        self._copies = isinstance(data.source, Table | formats.JsonLines) and not (
            side or encoded or data.bgr
        )
        stored = data.source._arrow_types() if self._copies and isinstance(data.source, Table) else {}
        found: dict[str, set[Any]] = {}

        def look(record: Any) -> Fields:
            return {
                name: stored[name] if name in stored else arrow_type(it)
                for name, it in self._fields(record).items()
            }

        for kinds in each(hr.Pipeline(data.source), look, Skipped(), "Surveying", len(data.source)):
            for name, kind in kinds.items():
                found.setdefault(name, set()).add(kind)
        for name, seen in found.items():
            if data.format.examples and any(kind is not None and pa.types.is_list(kind) for kind in seen):
                # An Example's list of one value is shown as that value.
                seen = {kind if kind is None or pa.types.is_list(kind) else pa.list_(kind) for kind in seen}
            if (kind := common_type(seen)) is not None:
                self._kinds[name] = kind
            elif isinstance(data.source, formats.JsonLines):
                self._kinds[name] = pa.string()
                self._as_json.add(name)
                self.notes.add(
                    f"{name!r} is stored as JSON text, since no other column can hold all its values"
                )
            else:
                self._drop(name, "no column can hold all its values")
        if found and not self._kinds:
            raise hr.Error(f"no field of {data.name} has values that one column can hold")

    def _fields(self, record: Any) -> Fields:
        is_copy = self._copies and isinstance(record, dict)  # A line of JSON may be any value.
        fields = record if is_copy else self._with_image(self._data.format.fields(record), as_file=True)
        return {name: _as_utf8(value) for name, value in fields.items()}

    def prepare(self, record: Any) -> Fields:
        fields = self._fields(record)
        fields |= {name: json.dumps(fields[name]) for name in self._as_json & fields.keys()}
        return {name: to_arrow(fields.get(name), kind) for name, kind in self._kinds.items()}

    def write(self, path: Path, rows: Iterable[Any]) -> None:
        import pyarrow.parquet as pq

        pa = pyarrow()
        schema = pa.schema(self._kinds)
        path.parent.mkdir(exist_ok=True)
        with (
            naming(path),
            pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer,
        ):
            for block in _in_blocks(rows, _GROUP_ROWS, _GROUP_BYTES):
                try:
                    table = pa.Table.from_pylist(block, schema)
                except (pa.ArrowException, OverflowError) as error:
                    raise ValueError(f"{path} cannot hold one of the values: {error}") from None
                writer.write_table(table)


def _in_blocks(rows: Iterable[Fields], most_rows: int, most_bytes: int) -> Iterator[list[Fields]]:
    block, size = list[Fields](), 0
    for row in rows:
        block.append(row)
        size += bytes_in(row)
        if len(block) == most_rows or size > most_bytes:
            yield block
            block, size = [], 0
    if block:
        yield block


def _as_utf8(value: Any) -> Any:
    """Strings in HDF5 and Parquet are UTF-8, so other bytes in a name are escaped."""
    return _as_bytes(value).decode(errors="backslashreplace") if isinstance(value, str) else value
