"""The lines of an image list, each split into a path and the text of its label."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import TextIO

from headrace.formats.access import FileAccess
from headrace.formats.detect import IMAGE_EXTENSIONS

MAX_LINE_CHARACTERS = 1_000_000

Row = tuple[int, str, str]

_EXTENSION = f"(?i:{'|'.join(extension[1:] for extension in IMAGE_EXTENSIONS)})"
_AFTER_IMAGE = re.compile(rf'\.{_EXTENSION}"?(?: *([,;])|(\s)|$)')
# Where spaces separate, a path is quoted, or runs to an image's extension, or else is one word.
_SPACED_LINE = re.compile(rf'("[^"]+"|(?:[^.]*+\.)+?{_EXTENSION}|\S+)(?:\s+|$)(.*)')
_NAME = re.compile(r"\.|\D\d|\d\D")

# Stricter than `float`, which takes "nan" and "1_0" too.
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
NUMBERS = re.compile(rf"(?>{_NUMBER})(?:(?:\t| +)(?>{_NUMBER}))*+")


class LineError(Exception):
    """Its arguments are a line's number and what is wrong with it."""


def lines_of(text: TextIO) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    number = 0
    try:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise LineError(number, "it has a NUL byte, so this is not a list in UTF-8 text.")
            if len(line) > MAX_LINE_CHARACTERS:
                raise LineError(number, f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if line := line.strip():
                yield number, line
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start) + 1  # Text is decoded a block ahead.
        problem = f"byte {error.object[error.start]:#04x} is not UTF-8. Save the list as UTF-8 text."
        raise LineError(number, problem) from None


def rows_of(file: str, access: FileAccess) -> Iterator[Row]:
    """The line number, path and label of each sample. A path has forward slashes."""
    with io.TextIOWrapper(access.open(file), encoding="utf-8-sig") as text:
        yield from _rows(line for line in lines_of(text) if not line[1].startswith("# "))


def _rows(lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
    head = list(islice(lines, 100))
    votes = Counter(filter(None, (_separator(line) for _, line in head)))
    separator = max(votes, key=votes.__getitem__, default=" ")
    has_extensions = any(_AFTER_IMAGE.search(line) for _, line in head)
    may_be_header = True
    for number, line in chain(head, lines):
        try:
            path, label = _split(line, separator)
        except csv.Error as error:
            raise LineError(number, f"a quoted field cannot be read ({error}): {line!r:.200}") from None
        if _is_name(path):
            yield number, path.replace("\\", "/"), label
        elif not path and not label:
            continue  # A spreadsheet's empty row.
        elif may_be_header and _is_header(path, label):
            pass
        elif path and not has_extensions:
            yield number, path.replace("\\", "/"), label
        else:
            raise LineError(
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
    return "/" in path or bool(_NAME.search(path) and not NUMBERS.fullmatch(path))


def _is_header(path: str, label: str) -> bool:
    if NUMBERS.fullmatch(path) or _AFTER_IMAGE.search(label):
        return False
    return not NUMBERS.fullmatch(label) or path.lower() in ("path", "file", "filename", "image")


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
