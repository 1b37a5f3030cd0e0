"""Images that a text file or a table lists, with their labels."""

import logging
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.access import FileAccess, FileStamps, StorageOptions, as_paths
from headrace.formats.columns import Columns
from headrace.formats.detect import IMAGE_EXTENSIONS
from headrace.formats.errors import FormatError
from headrace.formats.label_table import FLAGS, NUMBERS, Column, LineError, Row, Table, open_text, quoted
from headrace.formats.paths import PackedStrings, Path, digest, relative_names
from headrace.formats.source import Extent, Ids, Source, hold_files, sampled_sizes, stamps_with_table

Labels: TypeAlias = NDArray[Any] | PackedStrings | None

TABLE_SUFFIXES = tuple(map("".join, product((".csv", ".tsv"), ("", ".gz", ".zst", ".bz2", ".xz"))))

_FRACTION = re.compile(r"[.eE]")
_COMMA_NUMBER = re.compile(r"[-+]?[0-9.]+,[0-9.]+")
_TEXT = -1  # The width of a text label. Any other label's width is the count of its numbers.
_STRAY_FLOATS = 0.02  # The share of lines up to which a fraction among integers is taken for a mistake.

_EXTENSIONS = (*IMAGE_EXTENSIONS, *map(str.upper, IMAGE_EXTENSIONS))
_URL_EXTENSIONS = (".jpg", ".png", ".jpeg", ".JPEG", ".tif")  # Trying each costs a request.

_log = logging.getLogger("headrace")


class _ListedURLError(FormatError, ValueError):
    """A list has a URL that cannot be read. Such a URL in an argument is a ValueError, and so is this."""


class _Listing(NamedTuple):
    names: PackedStrings
    labels: Labels  # Each distinct label, once.
    label_ids: Ids


class ImageList(Source):
    """`{"image": bytes, "label": ...}` for each row of a list or a table of paths and labels.

    The label is an int, a float, an array if rows have several numbers, a string, or absent.

    Args:
        file: The path or URL of a list as Caffe reads it, or of a CSV or TSV table. It may be compressed.
        root: The folder that the paths are appended to. By default, relative paths start at the folder of
            `file`.
        path: The heading or position of the images' column. By default it is found from the table.
        label: The heading or position of the label's column, or a list of them. `[]` gives no label.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: `path` or `label` is neither a heading nor a position.
        FormatError: On first use, if a row cannot be read or the table's columns are ambiguous.

    Example:
        >>> with open("labels.csv", "w") as table:
        ...     print("file,age,breed", "cat.jpg,3,tabby", sep="\\n", file=table)
        >>> with open("cat.jpg", "wb") as image:
        ...     _ = image.write(b"pixels")
        >>> formats.ImageList("labels.csv", label="breed")[0]
        {'image': b'pixels', 'label': 'tabby'}
    """

    stateless = immutable = fresh_columns = small_files = True

    def __init__(
        self,
        file: Path,
        root: Path | None = None,
        *,
        path: Column | None = None,
        label: Column | Iterable[Column] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._file_access = FileAccess(storage_options)
        self._file = self._file_access.name(file, "file")
        self._root = None if root is None else self._file_access.name(root, "root")
        self._prefix = os.path.join(self._root or os.path.dirname(self._file), "")
        labels = list(label) if isinstance(label, Iterable) and not isinstance(label, str) else [label]
        for column in [path] * (path is not None) + labels * (label is not None):
            if not (isinstance(column, str) or (type(column) is int and column >= 0)):
                raise ValueError(f"a column is a heading, or a position from 0, not {column!r}")
        self._columns = path, None if label is None else labels

    @cached_property
    def _columns(self) -> tuple[Any, Any]:
        """`path` and `label`. A disk cache's name leaves out cached properties, and has the fingerprint."""
        return None, None

    def __len__(self) -> int:
        return len(self._listing.names)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        return list(map(Extent, self._paths(self._listing.names.take(ids))))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        _, labels, label_ids = self._listing
        if labels is None:
            return {"image": list(records)}
        if isinstance(labels, PackedStrings):
            return {"image": list(records), "label": labels.take(label_ids[ids])}
        rows = labels[label_ids[ids]]
        return {"image": list(records), "label": rows.tolist() if rows.ndim == 1 else rows}

    def fingerprint(self) -> str:
        names, labels, label_ids = self._listing
        values = relative_names(labels) if isinstance(labels, PackedStrings) else labels
        return digest(
            relative_names(as_paths(names, self._file_access)),
            b"" if values is None else values,
            label_ids,
            sampled_sizes(self),
        )

    def _paths(self, names: Iterable[str]) -> Iterator[str]:
        return (urls.resolve(self._prefix, name) for name in names)

    def _file_stamps(self) -> FileStamps:
        names, labels, label_ids = self._listing
        values = labels.blob if isinstance(labels, PackedStrings) else labels
        rows = digest(names.blob, b"" if values is None else values, label_ids)
        return stamps_with_table(self, self._paths(names), self._file, rows)

    def __repr__(self) -> str:
        given = zip(("path", "label"), self._columns, strict=True)
        columns = "".join(f", {name}={value!r}" for name, value in given if value is not None)
        return f"ImageList({self._file!r}, root={self._root!r}{columns})"

    def _rows(self) -> Iterator[Row]:
        with open_text(self._file_access, self._file) as text:
            for number, path, label in Table(text, *self._columns).rows():
                path = path[2:].lstrip("/") if path.startswith("./") else path
                if "://" in path and urls.ANY_SCHEME.match(path):
                    try:
                        path = self._file_access.name(path, "an image")
                    except ValueError as error:
                        raise _ListedURLError(f"{self._file}: line {number}: {error}") from None
                yield number, path.lstrip("/") if self._root else path, label

    @cached_property
    def _listing(self) -> _Listing:
        texts: dict[str, int] = {}
        label_ids, line_numbers = array("q"), array("q")

        def paths() -> Iterator[str]:
            for number, path, label in self._rows():
                line_numbers.append(number)
                label_ids.append(texts.setdefault(label, len(texts)))
                yield path

        try:
            names = PackedStrings(paths())
            if not names:
                raise FormatError(
                    f"{self._file}: it lists no images. Each line should be a path and a label."
                )
            ids = np.frombuffer(label_ids, np.int64)
            labels = _labels(self._file, list(texts), ids, lambda at: line_numbers[label_ids.index(at)])
        except LineError as error:
            problem = f"line {error.args[0]}: {urls.scrubbed(error.args[1])}"
        else:
            names = self._image_files(names)
            hold_files(self, self._paths(names))
            return _Listing(names, labels, ids)
        # Raised outside `except`, so that the traceback has no LineError, which may quote a signed URL.
        raise FormatError(f"{self._file}: {problem}")

    def _image_files(self, names: PackedStrings) -> PackedStrings:
        """`names`, with the subfolder and the extensions that a table of ids leaves out."""
        prefix, is_file = self._prefix, self._file_access.is_file
        some = [names[at] for at in (0, len(names) // 2, len(names) - 1)]
        are_ids = not all(name.lower().endswith(IMAGE_EXTENSIONS) for name in some)
        may_be_below = not self._root and urls.public(self._file).lower().endswith(TABLE_SUFFIXES)
        if not (are_ids or may_be_below) or any(
            name.startswith(("/", *urls.SCHEMES)) or is_file(urls.resolve(prefix, name)) for name in some
        ):
            return names
        endings = ("", *(_URL_EXTENSIONS if urls.is_url(prefix) else _EXTENSIONS) * are_ids)
        below = _subfolders(self._file) if may_be_below and not urls.is_url(prefix) else []
        found = {
            folder: ending
            for folder, ending, name in product(["", *below], endings, some)
            if is_file(urls.resolve(prefix, folder + name + ending))
        }
        if len(found) > 1 or (not found and are_ids and may_be_below):
            places = " and ".join(prefix + folder for folder in list(found)[:5])
            problem = f"its images are in {places}" if found else f"no image was found for {quoted(some[0])}"
            raise FormatError(f"{urls.public(self._file)}: {problem}. Name the folder with root=.")
        for folder, ending in found.items():
            files = self._with_extensions(names, prefix + folder, ending) if ending else names
            return PackedStrings(folder + file for file in files)
        return names

    def _with_extensions(self, names: Iterable[str], folder: str, usual: str) -> Iterator[str]:
        """Each name with the extension of its image in `folder`.

        A missing image gets the `usual` extension. So does every image on a web server, which has no listing.
        """
        endings: dict[str, str] = {}
        for place, files in () if folder.startswith(urls.WEB) else self._file_access.walk(folder[:-1] or "/"):
            for stem, ending in (os.path.splitext(f"{place}/{file}"[len(folder) :]) for file in files):
                if ending.lower() in IMAGE_EXTENSIONS:
                    endings[stem] = endings.get(stem, "") + ending
        for name in names:
            ending = endings.get(name, "" if name.lower().endswith(IMAGE_EXTENSIONS) else usual)
            if ending.count(".") > 1:
                both = " or ".join(f"{name}.{each}" for each in sorted(ending.split(".")[1:]))
                raise FormatError(f"{self._file}: {name!r} could be {both}. Write its extension.")
            yield name + ending


def _subfolders(table: str) -> list[str]:
    """The folders that a table's name points to. Another split's folder often reuses the table's ids."""
    split = re.sub(r"(?i)[_-]?labels?[_-]?|\..*", "", os.path.basename(table))
    splits = [split] if split else ["train", "val", "test"]  # An archive may unpack to train/train.
    return ["images/", *(place for it in splits for place in (f"{it}/", f"{it}/{it}/", f"{it}_images/"))]


def _labels(file: str, texts: list[str], ids: Ids, line_of: Callable[[int], int]) -> Labels:
    """The value of each distinct label in `texts`. `ids` has each line's index into `texts`.

    Every line must have the same kind of label, so that one bad line cannot change the type of the others.
    """
    texts = [_flags_as_digits(text) if "\t" in text and "e" in text.lower() else text for text in texts]
    widths = np.array([len(text.split()) if not text or NUMBERS.fullmatch(text) else _TEXT for text in texts])
    uses = np.bincount(ids)
    if uses[widths == _TEXT].sum() > uses[widths > 0].sum():
        widths[widths > 0] = _TEXT  # Among names, "747" is one more name.
    # The commonest width counts as right, so that an error names the odd line even if that is the first.
    usual = int(np.bincount(widths - _TEXT, uses)[widths - _TEXT].argmax())
    width = widths[usual]

    def describe(index: int) -> str:
        kind = {_TEXT: "text", 1: "one number"}.get(widths[index], f"{widths[index]} numbers")
        kind = "an empty cell" if "" in texts[index].split("\t") else kind
        return f"{kind} ({quoted(texts[index]):.60})" if widths[index] else "no label"

    if (widths != width).any():
        odd = int((widths != width).argmax())
        problem = f"it has {describe(odd)}, but line {line_of(usual)} has {describe(usual)}."
        remedy = " For a set of classes, give each class a column of 0 and 1." if widths.min() > 0 else ""
        raise LineError(line_of(odd), f"{problem} Every line needs the same kind of label.{remedy}")
    if width == _TEXT:
        return _strings(texts, line_of)
    floats = bool(_FRACTION.search("".join(texts)))
    fractions = np.array([len(_FRACTION.findall(text)) for text in texts if floats])
    if floats and 2 * uses[fractions < width].sum() >= len(ids):
        odd = int(fractions.argmax())
        problem = f"{quoted(texts[odd]):.60} turns labels that are written as integers into floats."
        if width == 1 and uses[fractions > 0].sum() <= _STRAY_FLOATS * len(ids):
            raise LineError(line_of(odd), f"{problem} Correct it, or write them all with a point.")
        _log.warning("%s: line %d: %s", file, line_of(odd), problem)
    return _numbers(texts, width, floats, line_of) if width else None


def _flags_as_digits(text: str) -> str:
    return "\t".join(FLAGS.get(cell.lower(), cell) for cell in text.split("\t"))


def _strings(texts: list[str], line_of: Callable[[int], int]) -> PackedStrings:
    for index, text in enumerate(texts):
        if "\t" in text:
            columns = quoted(text.replace("\t", ", "))
            problem = f"several labels must all be numbers, not {columns}. Choose one column with label=."
            raise LineError(line_of(index), problem)
        if _COMMA_NUMBER.fullmatch(text):
            problem = f"{text!r} could be one number or two. Write 1234.5 for one, and a space between two."
            raise LineError(line_of(index), problem)
    return PackedStrings(texts)


def _numbers(texts: list[str], width: int, floats: bool, line_of: Callable[[int], int]) -> NDArray[Any]:
    # A lone label comes out as a Python float, which should be 5.58 and not float32's 5.579999923706055.
    dtype = np.dtype(np.int64 if not floats else np.float64 if width == 1 else np.float32)
    values: array[Any] = array(dtype.char)
    for index, text in enumerate(texts):
        try:
            values.extend(map(float if floats else int, text.split()))
        except (OverflowError, ValueError):
            raise LineError(line_of(index), f"{text!r:.60} does not fit a 64-bit integer.") from None
    table = np.frombuffer(values, dtype)
    return table if width == 1 else table.reshape(-1, width)
