"""A text file with a line for each image: its path, then its label.

Lines are split into a path and the text of a label. What the labels are (numbers, arrays or strings) is
decided afterwards, from all of them, so that one bad line cannot change the type of the rest unnoticed.
"""

import csv
import io
import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.paths import (
    IMAGE_EXTENSIONS,
    PackedStrings,
    Path,
    as_paths,
    digest,
    relative_names,
    sampled_sizes,
)
from headrace.formats.source import Extent, Ids, Source

MAX_LINE_CHARACTERS = 1_000_000

_EXTENSION = f"(?i:{'|'.join(extension[1:] for extension in IMAGE_EXTENSIONS)})"
_AFTER_IMAGE = re.compile(rf'\.{_EXTENSION}"?(?: *([,;])|(\s)|$)')
# Where spaces separate, a path is quoted, or runs to an image's extension, or else is one word.
_SPACED_LINE = re.compile(rf'("[^"]+"|(?:[^.]*+\.)+?{_EXTENSION}|\S+)(?:\s+|$)(.*)')
_NAME = re.compile(r"\.|\D\d|\d\D")

# Stricter than `float`, which takes "nan" and "1_0" too.
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_NUMBERS = re.compile(rf"(?>{_NUMBER})(?:(?:\t| +)(?>{_NUMBER}))*+")
_FRACTION = re.compile(r"[.eE]")
_COMMA_NUMBER = re.compile(r"[-+]?[0-9.]+,[0-9.]+")

_TEXT = -1  # A label's width is the count of its numbers, or this.


class _LineError(Exception):
    """Its arguments are a line's number and what is wrong with it."""


class _Listing(NamedTuple):
    names: PackedStrings
    labels: NDArray[Any] | PackedStrings | None  # Each distinct label, once.
    label_ids: Ids


class ImageList(Source):
    """`{"image": bytes, "label": ...}` for each line of `file`, which holds a path and then a label.

    Paths are appended to `root`. Without it, relative ones start at the folder of `file`. The label is an
    int, a float, an array if lines have several numbers, a string, or absent.
    """

    def __init__(
        self, file: Path, root: Path | None = None, *, storage_options: StorageOptions = None
    ) -> None:
        self._file_access = FileAccess(storage_options)
        self._file = self._file_access.name(file, "file")
        self._root = None if root is None else self._file_access.name(root, "root")
        self._prefix = os.path.join(self._root or os.path.dirname(self._file), "")

    def __len__(self) -> int:
        return len(self._listing.names)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        names = self._listing.names.take(ids)
        return [Extent(urls.resolve(self._prefix, name)) for name in names]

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

    def __repr__(self) -> str:
        return f"ImageList({self._file!r}, root={self._root!r})"

    @cached_property
    def _listing(self) -> _Listing:
        texts: dict[str, int] = {}
        label_ids, line_numbers = array("q"), array("q")

        def paths() -> Iterator[str]:
            for number, path, label in _rows(_lines(self._file, self._file_access)):
                line_numbers.append(number)
                label_ids.append(texts.setdefault(label, len(texts)))
                path = path.replace("\\", "/").removeprefix("./")
                if "://" in path and urls.ANY_SCHEME.match(path):
                    yield self._file_access.name(path, f"{self._file}: line {number}: an image")
                else:
                    yield path.lstrip("/") if self._root else path

        try:
            names = PackedStrings(paths())
            if not names:
                raise FormatError(
                    f"{self._file}: it lists no images. Each line should be a path and a label."
                )
            ids = np.frombuffer(label_ids, np.int64)
            labels = _labels(list(texts), ids, lambda label_id: line_numbers[label_ids.index(label_id)])
        except _LineError as error:
            problem = f"line {error.args[0]}: {urls.scrubbed(error.args[1])}"
        else:
            return _Listing(names, labels, ids)
        raise FormatError(f"{self._file}: {problem}")  # Out here, with no context that quotes a signed URL.


def _lines(file: str, access: FileAccess) -> Iterator[tuple[int, str]]:
    """Each line that is not blank or a comment, with its number."""
    number = 0
    with io.TextIOWrapper(access.open(file), encoding="utf-8-sig") as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if "\0" in line:
                    raise _LineError(number, "it has a NUL byte, so this is not a list in UTF-8 text.")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise _LineError(number, f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                if (line := line.strip()) and not line.startswith("# "):
                    yield number, line
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start) + 1  # Text is decoded a block ahead.
            problem = f"byte {error.object[error.start]:#04x} is not UTF-8. Save the list as UTF-8 text."
            raise _LineError(number, problem) from None


def _rows(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """The line number, path and label of each sample."""
    head = list(islice(lines, 100))
    votes = Counter(filter(None, (_separator(line) for _, line in head)))
    separator = max(votes, key=votes.__getitem__, default=" ")
    has_extensions = any(_AFTER_IMAGE.search(line) for _, line in head)
    may_be_header = True
    for number, line in chain(head, lines):
        try:
            path, label = _split(line, separator)
        except csv.Error as error:
            raise _LineError(number, f"a quoted field cannot be read ({error}): {line!r:.200}") from None
        if _is_name(path):
            yield number, path, label
        elif not path and not label:
            continue  # A spreadsheet's empty row.
        elif may_be_header and _is_header(path, label):
            pass
        elif path and not has_extensions:
            yield number, path, label
        else:
            raise _LineError(
                number,
                f"{line!r:.200} does not start with an image's path. The path must be the first column, "
                "and only the first row may be a header. Write ./ before a name that has no extension.",
            )
        may_be_header = False


def _separator(line: str) -> str | None:
    """What follows the path on this line, if anything. A space stands for tabs too."""
    if found := _AFTER_IMAGE.search(line):
        return " " if found[2] else found[1]
    return " " if "\t" in line else next((mark for mark in ";, " if mark in line), None)


def _is_name(path: str) -> bool:
    """False for a plain word or number: a heading, a total, a row number, a label in the first column."""
    return "/" in path or bool(_NAME.search(path) and not _NUMBERS.fullmatch(path))


def _is_header(path: str, label: str) -> bool:
    if _NUMBERS.fullmatch(path) or _AFTER_IMAGE.search(label):
        return False
    return not _NUMBERS.fullmatch(label) or path.lower() in ("path", "file", "filename", "image")


def _split(line: str, separator: str) -> tuple[str, str]:
    """The path, and the label with a tab between its columns."""
    if separator == " ":
        if "\t" not in line and (found := _SPACED_LINE.match(line)):
            path, label = found.groups()
            return (_unquote(path), _unquote(label)) if '"' in line else (path, label)
        separator = "\t"
    if '"' in line:
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    else:
        fields = line.split(separator)
    # Tabs that line the labels up come right after the path. Any other empty column is a missing label.
    label = "\t".join(map(str.strip, fields[1:]))
    return fields[0].strip(), label.strip() if separator == "\t" else label.rstrip()


def _unquote(field: str) -> str:
    return field[1:-1] if field.count('"') == 2 and field[0] == field[-1] == '"' else field


def _labels(texts: list[str], ids: Ids, line_of: Callable[[int], int]) -> NDArray[Any] | PackedStrings | None:
    """The value of each of the distinct `texts`. `ids` says which of them each line has."""
    widths = np.array([_width(text) for text in texts])
    uses = np.bincount(ids)
    if uses[widths == _TEXT].sum() > uses[widths > 0].sum():
        widths[widths > 0] = _TEXT  # Among names, "747" is one more name.
    # The commonest width is taken to be the right one, so the error names the odd line, even the first.
    usual = int(np.bincount(widths - _TEXT, uses)[widths - _TEXT].argmax())
    width = widths[usual]
    if (widths != width).any():
        odd = int((widths != width).argmax())
        raise _LineError(
            line_of(odd),
            f"it has {_describe(texts[odd], widths[odd])}, but line {line_of(usual)} has "
            f"{_describe(texts[usual], width)}. Every line needs the same kind of label.",
        )
    if width == _TEXT:
        return _strings(texts, line_of)
    return _numbers(texts, width, line_of) if width else None


def _width(text: str) -> int:
    return len(text.split()) if not text or _NUMBERS.fullmatch(text) else _TEXT


def _describe(text: str, width: int) -> str:
    kind = {_TEXT: "text", 1: "one number"}.get(width, f"{width} numbers")
    return f"{kind} ({text!r:.60})".replace("\\t", " ") if width else "no label"


def _strings(texts: list[str], line_of: Callable[[int], int]) -> PackedStrings:
    for index, text in enumerate(texts):
        if "\t" in text:
            columns = text.split("\t")
            problem = f"several labels must all be numbers, not {columns!r:.200}. Keep one column of text."
            raise _LineError(line_of(index), problem)
        if _COMMA_NUMBER.fullmatch(text):
            problem = f"{text!r} could be one number or two. Write 1234.5 for one, and a space between two."
            raise _LineError(line_of(index), problem)
    return PackedStrings(texts)


def _numbers(texts: list[str], width: int, line_of: Callable[[int], int]) -> NDArray[Any]:
    floats = any(map(_FRACTION.search, texts))
    # A lone label comes out as a Python float, which should be 5.58 and not float32's 5.579999923706055.
    dtype = np.dtype(np.int64 if not floats else np.float64 if width == 1 else np.float32)
    values: array[Any] = array(dtype.char)
    for index, text in enumerate(texts):
        try:
            values.extend(map(float if floats else int, text.split()))
        except (OverflowError, ValueError):
            raise _LineError(line_of(index), f"{text!r:.60} does not fit a 64-bit integer.") from None
    table = np.frombuffer(values, dtype)
    return table if width == 1 else table.reshape(-1, width)
