"""Reading a list or a table of images into rows of a path and a label.

The last section holds every rule that chooses a table's layout. `Table` then checks the choice, and refuses a
table that is in doubt with a message that lists its columns.
"""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, dropwhile, islice, takewhile, zip_longest
from typing import TextIO

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.detect import IMAGE_EXTENSIONS, codec_of
from headrace.formats.errors import FormatError
from headrace.formats.storage.contents import Inflated, Stream

MAX_LINE_CHARACTERS = 1_000_000
_HEAD_LINES = 100

Column = str | int
Line = tuple[int, str]
Row = tuple[int, str, str]

# Stricter than `float`, which also takes "nan" and "1_0".
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
NUMBERS = re.compile(rf"(?>{_NUMBER})(?:(?:\t| +)(?>{_NUMBER}))*+")
FLAGS = {"true": "1", "false": "0"}  # As pandas and spreadsheets write one-hot columns.

_EXTENSION = f"(?i:{'|'.join(extension[1:] for extension in IMAGE_EXTENSIONS)})"
# In a line with no tab, the path is quoted, or runs to an image's extension, or else is one word.
_SPACED_LINE = re.compile(rf'^\s*("[^"]+"|(?:[^.]*+\.)+?{_EXTENSION}|\S+)(?:\s+|$)(.*)')

# These show that a table could be read in another way.
_FILE = re.compile(r"\.[A-Za-z]\w{1,3}$")
_NUMBER_CELL = re.compile(f"(?i)^(?:{NUMBERS.pattern}|true|false)$")
_COORDINATES = r"(bbox|box|roi)?c?[xy](\d|min|max|center)?|left|top"

_log = logging.getLogger("headrace")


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
    """The number and the text of each line that is not blank, without trailing spaces."""
    number, remedy = 0, "Save it as UTF-8 text: in a spreadsheet, as CSV UTF-8."
    try:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise LineError(number, f"it has a NUL byte. {remedy}")
            if len(line) > MAX_LINE_CHARACTERS:
                raise LineError(number, f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            if line := line.rstrip():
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
        lines = (line for line in lines_of(text) if not line[1].lstrip().startswith("# "))
        head = dict(islice(lines, _HEAD_LINES))
        if stated := re.fullmatch(r'"?(?i:sep)=([^"]?)\W*', head.get(1, "")):  # Excel's "sep=;" line.
            del head[1]
        separator = _find_separator([*head.values()], in_names=isinstance(path, int) and path > 0)
        self._separator = (stated[1] or "\t") if stated else separator
        split = _split(chain(head.items(), lines), self._separator)
        ahead = list(islice(split, _HEAD_LINES))
        self._rows = chain(ahead, split)
        rows = {number: row for number, cells in ahead if (row := _trimmed(cells))}
        separated = {number for number, line in head.items() if self._separator in line}
        wide = {number for number in separated if len(rows.get(number, ())) > 1}  # The others may be titles.
        given = {_normalised(column) for column in (path, *(label or ())) if isinstance(column, str)}
        named = [number for number in wide if given and given <= {*map(_normalised, rows[number])}]
        self._header_line = min(named) if named else _find_header(rows, wide)
        self.header = rows.get(self._header_line, [])
        has_title = min(wide, default=self._header_line) < self._header_line
        is_unknown = bool(self.header) and not any(map(_is_heading, self.header))
        self._header_may_be_sample = not named and (has_title or is_unknown)
        if self._separator == "\t" and len(self.header) > 2 and not any(self.header[1:-1]):
            del self.header[1:-1]  # These tabs only line the labels up.
        self.has_columns = self._header_line in separated
        """False for a header such as "file name", which may be one heading or two."""
        self.columns = list(zip_longest(*(rows[n] for n in rows if n > self._header_line), fillvalue=""))
        """The cells of the first samples."""
        # A last column that has values counts even if its heading is empty.
        written = len(dict(ahead).get(self._header_line, ()))
        if self._separator != "\t":
            self.header += [""] * (min(written, len(self.columns)) - len(self.header))
        self.names = list(map(_normalised, self.header))
        self.columns += [("",)] * (len(self.header) - len(self.columns))
        self._width = len(self.header or self.columns)
        self.positions = {*range(self._width)}

    def rows(self, file: str) -> Iterator[Row]:
        """Each sample's line number, its path with forward slashes, and its label's cells joined by tabs."""
        self._check_spaces()
        labels = [self._position(column) for column in self._label or ()]
        at = self._path_column({*labels})
        labels = self._label_columns(at, file) if self._label is None else labels
        # In a list, the label is the rest of the line, and tabs may line it up.
        is_list = self._label is None and [at, *labels] == list(range(self._width))
        padding = "\t" if self._separator == "\t" else ""
        headings = {self.header[at], *filter(_is_heading, self.columns[at])} if self.header else ()
        has_images = any(map(_IMAGE.search, chain(*self.columns) if self._path is None else self.columns[at]))
        is_stray = re.compile(f"{_WORD.pattern}|{NUMBERS.pattern}").fullmatch  # A heading or a total.
        lacks_label = bool(labels) and (self.has_columns or "label" in self.names)
        for number, cells in dropwhile(lambda row: row[0] <= self._header_line, self._rows):
            if is_list and len(cells) == 2 and cells[0]:  # A faster form of the next branch.
                path, label = cells[0].strip(), cells[1].strip()
            elif is_list:
                path, _, label = "\t".join(map(str.strip, cells)).lstrip(padding).partition("\t")
                label = label.lstrip(padding).rstrip()
            else:
                cells = cells if len(cells) == self._width else self._padded(number, cells)
                path, label = cells[at].strip(), "\t".join([cells[it].strip() for it in labels]).rstrip()
            if not path or path in headings or (has_images and "/" not in path and is_stray(path)):
                if not _trimmed(cells):
                    continue  # A spreadsheet's empty row.
                place = f"column {at}" if at else "the first column"
                problem = f"{quoted(self._separator.join(cells))} has no image's path in {place}"
                remedy = "There can be only one header. Write ./ before a name that has no extension"
                raise self.refusal(f"{problem}. {remedy}", number)
            if "\n" in path or "\n" in label:
                raise LineError(number, "a quoted path or label runs on to the next line. Close its quote.")
            lacks_label = lacks_label and not label
            yield number, path.replace("\\", "/"), label
        if lacks_label and any(map(any, self.columns)):
            problem = "every label is empty. To read the images alone, pass label=[]."
            raise LineError(self._header_line, problem)

    def headed(self, pattern: str | re.Pattern[str]) -> set[int]:
        """The columns whose normalised heading matches."""
        return {at for at, name in enumerate(self.names) if re.fullmatch(pattern, name)}

    def holding(self, pattern: re.Pattern[str]) -> set[int]:
        """The columns in which one of the first samples has a match."""
        return {at for at in self.positions if any(map(pattern.search, self.columns[at]))}

    def is_unique(self, at: int) -> bool:
        """Whether none of the first samples repeats another's cell in a column."""
        return len({*self.columns[at]}) == len(self.columns[at])

    def refusal(self, problem: str, number: int = 0) -> LineError:
        """An error that lists the columns, for line `number` or else the header."""
        columns = ", ".join(map(quoted, self.header[:50])) + ", ..." * (len(self.header) > 50)
        known = f"Its columns are {columns}" if columns else "With no header, its columns are 0, 1 and so on"
        message = f"{problem}. {known}. Choose with path= and label=."
        return LineError(number or self._header_line or 1, message)

    def _check_spaces(self) -> None:
        """Refuse a table such as "file label split", which would be read as a path and one long label."""
        words = set() if self.has_columns else {*" ".join(self.header).lower().replace(" name", "").split()}
        is_known = any(re.fullmatch(f"{_LABELS}|{_EXTRAS}", word) for word in words)
        if is_known and 2 < len(words) <= sum(len(cells[0].split()) for cells in self.columns):
            problem = "spaces separate only a path from its label. Put tabs or commas between these columns."
            raise LineError(self._header_line, problem)

    def _path_column(self, labels: set[int]) -> int:
        if self._path is not None:
            found = {self._position(self._path)}
        else:
            found = _find_paths(self, labels) - labels if self.header else {0}
            if found and (self._width == 2 or not self.holding(_IMAGE)):
                # Read as a list, "mask,image" has its path first.
                found |= {0} & self.holding(_FILE) - labels
        if len(found) != 1:
            unknown = "no heading names the images' column, and the first column has repeats or is no path"
            raise self.refusal("more than one column could be the image's path" if found else unknown)
        is_in_doubt = self._header_may_be_sample and not isinstance(self._path, str)
        if is_in_doubt and any(cells := self.columns[min(found)]) and all(map(_WORD.fullmatch, cells)):
            problem = 'it could be the header, or a sample such as "rex,photo"'
            raise self.refusal(f"{problem}. Name a heading, or write ./ before a sample's name")
        return found.pop()

    def _label_columns(self, path: int, file: str) -> list[int]:
        """Refuse a label whose columns are in doubt, and warn of numbers that it leaves out."""
        labels, named = _find_labels(self, path), self.headed(_LABELS)
        unused = self.positions - labels - {path}
        text = self.headed(".*") - {at for at in self.holding(_NUMBER_CELL) if self.columns[at][0]} - {path}
        could_be_list = path == 0 and not text  # Read as a list, all the numbers would be the label.
        is_mixed = len(labels) > 1 and (labels & text or (named and unused))
        # A heading that was merged over several columns leaves the others' headings empty.
        is_merged = bool(self.header) and not self.header[-1] and self._width - 1 in unused - text
        if is_mixed or is_merged or (could_be_list and unused & self.headed(_COORDINATES if named else "id")):
            raise self.refusal("more than one column could be the label, or all those of numbers")
        if could_be_list and unused:
            names = ", ".join(self.names[at] for at in sorted(unused))
            _log.warning("%s: the label leaves out %s. Choose with label=.", file, names)
        return sorted(labels)

    def _padded(self, number: int, cells: list[str]) -> list[str]:
        """A row may leave off its last cells."""
        if (missing := self._width - len(cells := _trimmed(cells))) < 0:
            raise self.refusal(f"it has {len(cells)} cells, for {self._width} columns", number)
        return cells + [""] * missing

    def _position(self, column: Column) -> int:
        if isinstance(column, int):
            found = {column} if column < self._width else set()
        else:
            found = {at for at, cell in enumerate(self.header) if cell == column}
            found = found or self.headed(_normalised(column))
        if len(found) != 1:
            raise self.refusal(f"it has {'more than one' if found else 'no'} column {column!r}")
        return found.pop()


def _split(lines: Iterator[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The number of each row's first line, and the row's cells. Spaces may stand in for a tab."""
    dialect = csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect
    later = (f"{line}\n" for _, line in lines)  # A quoted cell may span lines.
    for number, line in lines:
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


def _trimmed(cells: Iterable[str]) -> list[str]:
    """The cells without the spaces around them, and without the empty cells at the end."""
    row = list(map(str.strip, cells))
    while row and not row[-1]:
        row.pop()
    return row


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell


def _normalised(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


# Inferring the layout. Headings are matched in their normalised form.

_IMAGE = re.compile(rf'\.{_EXTENSION}"?( *[,;|]|\s|$)')  # An image's extension, and what follows it.
_WORD = re.compile(r"[^./\d]*+")
PATHS = re.compile(r"(image|img|photo|picture|file)(file)?(path|name|url|id)?|path|fname")
_LABELS = r"(label|class|target|category)(s|es|id|idx|index)?"
_EXTRAS = r"|unnamed\d+|(image)?id|index|s?no|split|subset|k?fold|usage|(note|comment|remark)s?"


def _is_heading(cell: str) -> bool:
    return "/" not in cell and bool(re.fullmatch(f"{PATHS.pattern}|id|name|label|class", _normalised(cell)))


def _find_separator(lines: list[str], in_names: bool) -> str:
    """The mark that most lines have, or else a tab. Unless `in_names`, it must occur outside a name."""
    text = "".join(found[1] if not in_names and (found := _IMAGE.search(line)) else line for line in lines)
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;,|" if mark in text}
    return max((it for it in counts if 2 * counts[it] >= len(lines)), key=counts.__getitem__, default="\t")


def _find_header(rows: dict[int, list[str]], wide: set[int]) -> int:
    """The first row with a known heading and no digit, or else a first row that is no sample, or else 0."""
    top = list(takewhile(lambda number: not any(map(_IMAGE.search, rows[number])), rows))
    for number in (top := [number for number in top if number in wide] or top):
        if any(map(_is_heading, rows[number])) and not re.search(r"(?<!Unnamed: )\d", "".join(rows[number])):
            return number
    path, _, label = "\t".join(rows[top[0]] if top else "0").partition("\t")
    return top[0] if _is_heading(path) or (_WORD.fullmatch(path) and not NUMBERS.fullmatch(label)) else 0


def _find_paths(table: Table, labels: set[int]) -> set[int]:
    """The columns with images' names or a path's heading, or else "id", "name" or a first column of keys."""
    images = table.holding(_IMAGE) - table.headed(f"{_LABELS}|.*(mask|seg).*") - labels
    images = {0} if images == table.positions == {0, 1} else images  # An input and its target, as in a list.
    first = {0} - table.headed(f"{_LABELS}|{_EXTRAS}") if table.is_unique(0) else set()
    named = table.headed(PATHS)
    return images & named or images | named or table.headed("id") or table.headed("name") or first


def _find_labels(table: Table, path: int) -> set[int]:
    """The columns with a label's heading, or else all but the extras, or else all after the path."""
    others = table.positions - {path}
    return others & table.headed(_LABELS) or others - table.headed(_EXTRAS) or others - {*range(path)}
