"""Reading a list or a table of images into rows of a path and a label.

The last section is the rule that finds a table's layout. The rest reads the layout that it is given.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, dropwhile, islice, takewhile
from typing import TextIO

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.detect import IMAGE_EXTENSIONS, codec_of
from headrace.formats.errors import FormatError
from headrace.formats.storage.contents import Inflated, Stream

MAX_LINE_CHARACTERS = 1_000_000
_HEAD_LINES = 100

Column = str | int
Cells = list[str]
Line = tuple[int, str]
Row = tuple[int, str, str]

# Stricter than `float`, which also takes "nan" and "1_0".
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
NUMBERS = re.compile(rf"(?>{_NUMBER})(?:(?:\t| +)(?>{_NUMBER}))*+")
FLAGS = {"true": "1", "false": "0"}  # As pandas and spreadsheets write one-hot columns.

_EXTENSION = f"(?i:{'|'.join(extension[1:] for extension in IMAGE_EXTENSIONS)})"
# In a line with no tab, the path is quoted, or runs to an image's extension, or else is one word.
_SPACED_LINE = re.compile(rf'^\s*("[^"]+"|(?:[^.]*+\.)+?{_EXTENSION}|\S+)(?:\s+|$)(.*)')


class LineError(Exception):
    """Its arguments are a line's number and what is wrong with the line."""


def quoted(text: str) -> str:
    """`text` for a message. Secrets are removed first, because a shortened URL may not look like a URL."""
    return f"{urls.scrubbed(text[:10_000])!r:.200}".replace("\\t", " ")


@contextmanager
def open_text(access: FileAccess, file: str) -> Iterator[TextIO]:
    """Open a file of UTF-8 text, which may be compressed."""
    contents = access.contents(file, here=True)
    if codec := codec_of(contents.read(0, io.DEFAULT_BUFFER_SIZE)):
        contents = Inflated(file, codec, contents.size(), contents.read)
    try:
        yield io.TextIOWrapper(io.BufferedReader(Stream(contents)), encoding="utf-8-sig")
    except LineError:
        if not contents.damage:  # Damage cuts the last line short, and is then the real cause.
            raise
    if contents.damage:
        raise FormatError(f"{file}: {contents.damage}. Copy the file again.")


def lines_of(text: TextIO) -> Iterator[Line]:
    """The number and the text of each line that is not blank."""
    number, remedy = 0, "Save it as UTF-8 text: in a spreadsheet, as CSV UTF-8."
    try:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise LineError(number, f"it has a NUL byte. {remedy}")
            if len(line) > MAX_LINE_CHARACTERS:
                raise LineError(number, f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if not line.isspace():
                yield number, line
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start) + 1  # Text is decoded a block ahead.
        raise LineError(number, f"byte {error.object[error.start]:#04x} is not UTF-8. {remedy}") from None


class Table:
    """A list or a table, whose first lines decide how all its lines are read.

    `path` and `label` name columns. Where one is None, its columns are inferred.
    """

    def __init__(
        self, text: TextIO, path: Column | None = None, label: Sequence[Column] | None = None
    ) -> None:
        self._path, self._label = path, label
        lines = (it for it in lines_of(text) if "#" not in it[1] or not it[1].lstrip().startswith("# "))
        head = dict(islice(lines, _HEAD_LINES))
        if stated := re.fullmatch(r'"?(?i:sep)=([^"\n]?)\W*', head.get(1, "")):  # Excel's "sep=;" line.
            del head[1]
        is_first = not isinstance(path, int) or path == 0
        separator = (
            (stated[1] or "\t") if stated else _find_separator([*map(str.rstrip, head.values())], is_first)
        )
        split = _split(chain(head.items(), lines), separator)
        ahead = list(islice(split, _HEAD_LINES))
        rows = {number: row for number, cells in ahead if (row := _trimmed(cells))}
        separated = {number for number, line in head.items() if separator in line.rstrip()}
        wide = [number for number in rows if number in separated and len(rows[number]) > 1]
        given = {*_names(column for column in (path, *(label or ())) if isinstance(column, str))}
        named = [number for number in wide if given and given <= {*_names(rows[number])}]
        self._header_line = top = named[0] if named else _find_header(rows, wide)
        self._separator, self._rows = separator, dropwhile(lambda row: row[0] <= top, chain(ahead, split))
        self.has_columns = top in separated
        """False for a header such as "file name", which may be one heading or two."""
        self.header = rows.get(top, [])
        self.samples = [row for number, row in rows.items() if number > top]
        """The cells of the first samples."""
        filled = max(map(len, self.samples), default=0)
        if self.has_columns and head[top].rstrip(' "\n').endswith(separator):
            self.header += [""] * (filled - len(self.header))  # These columns have values but no heading.
        if separator == "\t" and not any(any(row[1:-1]) for row in [self.header, *self.samples]):
            del self.header[1:-1]  # These tabs only line the labels up.
        self.names = _names(self.header)
        self._width = len(self.header) or filled

    def rows(self) -> Iterator[Row]:
        """Each sample's line number, its path with forward slashes, and its label's cells joined by tabs."""
        if not self.samples:
            return
        at, labels = self._columns()
        is_assumed = self._path is None and len(self.header) < len(self.samples[0])
        is_stray = _find_strays(self.header, self.samples, at, is_assumed)
        # In a list, the label is the rest of the line, and tabs may line it up.
        is_list = self._label is None and [at, *labels] == list(range(self._width))
        padding = "\t" if self._separator == "\t" else ""
        lacks_label = bool(labels) and (self.has_columns or "label" in self.names)
        for number, cells in self._rows:
            if is_list and len(cells) == 2 and cells[0]:  # A faster form of the next branch.
                path, label = cells[0].strip(), cells[1].strip()
            elif is_list:
                path, _, label = "\t".join(map(str.strip, cells)).lstrip(padding).partition("\t")
                label = label.lstrip(padding).rstrip()
            else:
                cells = cells if len(cells) == self._width else self._padded(number, cells)
                path, label = cells[at].strip(), "\t".join([cells[it].strip() for it in labels]).rstrip()
            if not path or ("/" not in path and is_stray(path)):
                if not _trimmed(cells):
                    continue  # A spreadsheet's empty row.
                place = f"column {at}" if at else "the first column"
                problem = f"{quoted(self._separator.join(cells))} has no image's path in {place}"
                remedy = (
                    "There can be only one header, so start any other line that is no sample with '# '. "
                    "Write ./ before a name that has no extension"
                )
                raise self._refusal(f"{problem}. {remedy}", number)
            if "\n" in path or "\n" in label:
                raise LineError(number, "a quoted path or label runs on to the next line. Close its quote.")
            lacks_label = lacks_label and not label
            yield number, path.replace("\\", "/"), label
        if lacks_label:
            problem = "every label is empty. To read the images alone, pass label=[]."
            raise LineError(self._header_line, problem)

    def _columns(self) -> tuple[int, list[int]]:
        """The positions of the path and of the label's cells."""
        is_later_path = self._path == self._width == 1 and " " in self.samples[0][0]  # As in "3 a.jpg".
        if not self.has_columns and (is_later_path or _is_spaced_table(self.header, self.samples[0])):
            problem = "spaces separate only a path from its label. Put tabs or commas between these columns."
            raise LineError(self._header_line or 1, problem)
        labels = [self._position(column) for column in self._label or ()]
        if self._path is not None:
            at = self._position(self._path)
        else:
            found = _find_paths(self.names, self.samples, {*labels}) if self.header else {0}
            at = self._position(self._only(found, "column that could be the image's path"))
        if self._label is not None:
            return at, labels
        rest = _find_labels(self.names, self.samples, at) if self.header else {*range(self._width)} - {at}
        if rest is None:
            raise self._refusal("more than one column could be the label, or all those of numbers")
        return at, sorted(rest)

    def _refusal(self, problem: str, number: int = 0) -> LineError:
        """An error that lists the columns, for line `number` or else the header."""
        columns = ", ".join(map(quoted, self.header[:50])) + ", ..." * (len(self.header) > 50)
        known = f"Its columns are {columns}" if columns else "With no header, its columns are 0, 1 and so on"
        message = f"{problem}. {known}. Choose with path= and label=."
        return LineError(number or self._header_line or 1, message)

    def _padded(self, number: int, cells: Cells) -> Cells:
        """A row may leave off its last cells."""
        if (missing := self._width - len(cells := _trimmed(cells))) < 0:
            raise self._refusal(f"it has {len(cells)} cells, for {self._width} columns", number)
        return cells + [""] * missing

    def _position(self, column: Column) -> int:
        if isinstance(column, int):
            found = {column} if column < self._width else set()
        else:
            found = _where(re.escape(column), self.header) or _where(_names([column])[0], self.names)
        return self._only(found, f"column {column!r}")

    def _only(self, found: set[int], what: str) -> int:
        if len(found) != 1:
            raise self._refusal(f"it has {'more than one' if found else 'no'} {what}")
        return found.pop()


def _split(lines: Iterator[Line], separator: str) -> Iterator[tuple[int, Cells]]:
    """The number of each row's first line, and the row's cells. Spaces may stand in for a tab."""
    dialect = csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect
    later = (line for _, line in lines)  # A quoted cell may span lines.
    for number, line in lines:
        line = line.rstrip()
        if separator == "\t" and "\t" not in line:
            cells = line.split(None, 1)  # Faster than `_SPACED_LINE`, which most lines do not need.
            is_split = len(cells) > 1 and "." in cells[1] and not cells[0].lower().endswith(IMAGE_EXTENSIONS)
            if is_split or '"' in line:
                cells = list(map(_unquoted, _SPACED_LINE.findall(line)[0]))
            yield number, cells
        elif '"' in line:
            try:
                yield number, next(csv.reader(chain([f"{line}\n"], later), dialect))
            except csv.Error as error:
                raise LineError(number, f"a quoted cell cannot be read ({error}): {quoted(line)}") from None
        else:
            yield number, line.split(separator)  # As `csv` would, but with no limit on a cell's length.


def _trimmed(cells: Iterable[str]) -> Cells:
    """The cells without the spaces around them, and without the empty cells at the end."""
    row = list(map(str.strip, cells))
    while row and not row[-1]:
        row.pop()
    return row


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell


def _names(headings: Iterable[str]) -> Cells:
    """Headings without letter case and punctuation. A slash stays, because "./file" is a path."""
    return [re.sub(r"[^\w/]|_", "", heading.casefold()) for heading in headings]


def _where(pattern: str, *rows: Cells) -> set[int]:
    """The columns in which one of the rows has a cell that matches."""
    return {at for row in rows for at, cell in enumerate(row) if re.fullmatch(pattern, cell)}


# The rule that finds the layout.

_IMAGE = rf'(?s).*?\.{_EXTENSION}"?( *[,;|]|\s|$).*'  # The group is what follows the image's name.
_WORD = r"[^./\d]*"
PATHS = r"(image|img|photo|picture|file)(file)?(path|name|url|id|number)?|path|fname"
_LABELS = r"(label|class|target|category)(s|es|id|idx|index)?"
_IDS = r"(image|patient|subject|study|lesion|user)?id|index|sr?no|unnamed\d+"
_EXTRAS = rf"{_IDS}|split|subset|k?fold|usage|(note|comment|remark)s?"
_COORDINATES = r"(bbox|box|roi)?c?[xy](\d|min|max|center)?|left|top"


def _find_separator(lines: list[str], is_path_first: bool) -> str:
    """The mark that most lines have, or else a tab. A mark that is only inside paths does not count."""
    text = "".join(it[1] if is_path_first and (it := re.match(_IMAGE, line)) else line for line in lines)
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,|" if mark in text}
    return max((it for it in counts if 2 * counts[it] >= len(lines)), key=counts.__getitem__, default="\t")


def _find_header(rows: dict[int, Cells], wide: list[int]) -> int:
    """Of the rows above the images that can be a header, the one with most known headings, or else 0."""
    top = list(takewhile(lambda number: not _where(_IMAGE, rows[number]), rows))
    known = {it: len(_where(f"{PATHS}|name|{_LABELS}|{_EXTRAS}", _names(rows[it]))) for it in top}
    # A row of ids may have a label such as "photo", so one known heading counts only above images.
    likely = [it for it in top if it <= min(wide or top) or (known[it] and len(top) < len(rows))]
    found = [it for it in top if known[it] > 1 or (it in likely and _is_no_sample(*rows[it]))]
    return max(found, key=lambda number: (number in wide, known[number]), default=0)


def _is_no_sample(first: str, *others: str) -> bool:
    is_path_heading = re.fullmatch(f"{PATHS}|id|no|column1", _names([first])[0])
    return bool(is_path_heading or (re.fullmatch(_WORD, first) and not NUMBERS.fullmatch("\t".join(others))))


def _find_paths(names: Cells, samples: list[Cells], given: set[int]) -> set[int]:
    """The columns with the best claim to be the path. `given` are those that `label=` names."""
    named, labels = _where(PATHS, names) - given, given | _where(f"{_LABELS}|.*(mask|seg).*", names)
    if len(names) == 2 and 0 in _where(rf"{_IMAGE}|.*\.[a-z]{{3}}", samples[0]) - given:
        return {0} | named  # An input and its target, which a list has in that order.
    images = _where(_IMAGE, *samples) - labels
    first = {0} - _where(f"|{_EXTRAS}", names) - _where(r"0|-?\d*\.\d+", samples[0])  # A class or a score.
    keys = first if first and len({row[0] for row in samples}) == len(samples) else {*range(len(names))}
    found = images & named or images | named or _where("id", names) or _where("name", names) or keys - labels
    # Above paths that are plain words, an unknown header could be one more sample.
    is_known = _where(f"{PATHS}|id.*|name", names[:1]) or _where("label|class", names)
    return found if is_known or not (found - images) & _where(_WORD, *samples) else set()


def _find_labels(names: Cells, samples: list[Cells], path: int) -> set[int] | None:
    """The columns with a label's heading, or else all but the extras. None if that is in doubt."""
    others, after = {*range(len(names))} - {path}, {*range(path + 1, len(names))}
    named, numbers = _where(_LABELS, names) & others, _where(f"(?i){NUMBERS.pattern}|true|false", *samples)
    labels = named or others - _where(f"|no|{_EXTRAS}", names) or after
    parts = _where(f"|{_COORDINATES}" if named else "|id", names)  # A merged heading leaves blank ones.
    is_mixed = len(labels) > 1 and (
        labels - numbers or min(labels) < path < max(labels) or (named and named != others)
    )
    return None if is_mixed or (parts & numbers & after) - labels else labels


def _find_strays(header: Cells, samples: list[Cells], at: int, is_assumed: bool) -> Callable[[str], object]:
    """A test for cells that are no path, but a second header, a total or a row's number.

    `is_assumed` says that column `at` is the path only by its place, so images elsewhere count too.
    """
    if (images := _where(_IMAGE, *samples)) and (at in images or is_assumed):
        return re.compile(f"{_WORD}|{NUMBERS.pattern}").fullmatch
    later = [it for it in samples if at in _where(f"{PATHS}|id", _names(it)) and not NUMBERS.match(it[-1])]
    return {row[at] for row in [header, *later] if row}.__contains__


def _is_spaced_table(header: Cells, sample: Cells) -> bool:
    """Whether words such as "file label split" head three or more columns. "file name" is one heading."""
    words = [*{*" ".join(header).lower().replace(" name", "").split()}]
    return 2 < len(words) <= len(" ".join(sample).split()) and bool(_where(f"{_LABELS}|{_EXTRAS}", words))
