"""A list or a table of images: its separator, its header, and which columns are the path and the label."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, dropwhile, islice, pairwise, takewhile, zip_longest
from typing import TextIO

from headrace.formats import urls
from headrace.formats.detect import IMAGE_EXTENSIONS

MAX_LINE_CHARACTERS = 1_000_000
_HEAD_LINES = 100

Column = str | int
Line = tuple[int, str]
Row = tuple[int, str, str]

# Stricter than `float`, which takes "nan" and "1_0" too.
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
NUMBERS = re.compile(rf"(?>{_NUMBER})(?:(?:\t| +)(?>{_NUMBER}))*+")
FLAGS = {"true": "1", "false": "0"}  # As pandas and spreadsheets write one-hot columns.
_WORD = re.compile(r"[^./\d]*+")
_STRAY = re.compile(f"{_WORD.pattern}|{NUMBERS.pattern}")  # Among images' names, a heading or a total.

_EXTENSION = f"(?i:{'|'.join(extension[1:] for extension in IMAGE_EXTENSIONS)})"
_FILE = re.compile(r"\.[A-Za-z]\w{1,3}$")
_IMAGE = re.compile(rf'\.{_EXTENSION}"?(?: *([,;|])|(\s)|$)')
# In a list with spaces, a path is quoted, or runs to an image's extension, or else is one word.
_SPACED_LINE = re.compile(rf'^\s*("[^"]+"|(?:[^.]*+\.)+?{_EXTENSION}|\S+)(?:\s+|$)(.*)')

# The usual headings, as `_spelt` gives them. The last are those of columns that are neither path nor label.
PATHS = re.compile(r"(image|img|photo|picture|file)(file)?(path|name|url|id)?|path")
_LABELS = re.compile(r"(label|class|target|category)(s|es|id|idx|index)?")
_EXTRAS = re.compile(r"|unnamed\d+|(image)?id|index|s?no|split|subset|k?fold|usage|(note|comment|remark)s?")
_COORDINATE = re.compile(r"(bbox|box|roi)?c?[xy](\d|min|max|center)?|left|top")

_log = logging.getLogger("headrace")


class LineError(Exception):
    """Its arguments are a line's number and what is wrong with it."""


def quoted(text: str) -> str:
    """For a message. Secrets go first, since a URL that is cut short may no longer look like one."""
    return f"{urls.scrubbed(text[:10_000])!r:.200}".replace("\\t", " ")


def lines_of(text: TextIO) -> Iterator[Line]:
    """Each line that is not blank, with its number, and with no space at its end."""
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
    """Its first lines decide how all are read. `path` and `label` name columns, or are None to find them."""

    def __init__(
        self, text: TextIO, path: Column | None = None, label: Sequence[Column] | None = None
    ) -> None:
        self._path, self._label = path, label
        lines = (line for line in lines_of(text) if not line[1].lstrip().startswith("# "))
        head = dict(islice(lines, _HEAD_LINES))
        if stated := re.fullmatch(r'"?(?i:sep)=([^"]?)\W*', head.get(1, "")):  # Excel's.
            del head[1]
        self.separator = (stated[1] or "\t") if stated else _separator(list(head.values()), path)
        split = _split(chain(head.items(), lines), self.separator)
        ahead = list(islice(split, _HEAD_LINES))
        self._rows = chain(ahead, split)
        rows = {number: row for number, cells in ahead if (row := _trimmed(cells))}
        self._start = _header_line(rows, [path, *(label or ())])
        self.header = rows.get(self._start, [])
        if self.separator == "\t" and len(self.header) > 2 and not any(self.header[1:-1]):
            del self.header[1:-1]  # These tabs only line the labels up.
        self.has_columns = self.separator in head.get(self._start, "")  # A list's "file name" is one heading.
        self.names = list(map(_spelt, self.header))
        self.columns = list(zip_longest(*(rows[n] for n in rows if n > self._start), fillvalue=""))
        self.columns += [("",)] * (len(self.header) - len(self.columns))
        self._width = len(self.header or self.columns)

    def rows(self, file: str) -> Iterator[Row]:
        """Each sample's line number, its path with forward slashes, and its label's cells between tabs."""
        labels = [self._position(column) for column in self._label or ()]
        at = self._find_path(labels) if self._path is None else self._position(self._path)
        labels = self._find_labels(at, file) if self._label is None else labels
        # In a list, the label is the rest of the line, and tabs may line it up.
        is_list = self._label is None and [at, *labels] == list(range(self._width))
        padding = "\t" if self.separator == "\t" else ""
        heading = self.header[at] if self.header else ""
        has_images = _has_image(chain(*self.columns) if self._path is None else self.columns[at])
        lacks_label = bool(labels) and (self.has_columns or "label" in self.names)
        for number, cells in dropwhile(lambda row: row[0] <= self._start, self._rows):
            if is_list and len(cells) == 2 and cells[0]:  # The commonest case of the next, and quicker.
                path, label = cells[0].strip(), cells[1].strip()
            elif is_list:
                path, _, label = "\t".join(map(str.strip, cells)).lstrip(padding).partition("\t")
                label = label.lstrip(padding).rstrip()
            else:
                cells = cells if len(cells) == self._width else self._fitted(number, cells)
                path, label = cells[at].strip(), "\t".join([cells[it].strip() for it in labels]).rstrip()
            if not path or path == heading or (has_images and "/" not in path and _STRAY.fullmatch(path)):
                if not _trimmed(cells):
                    continue  # A spreadsheet's empty row.
                place = f"column {at}" if at else "the first column"
                problem = f"{quoted(self.separator.join(cells))} has no image's path in {place}"
                remedy = "There can be only one header. Write ./ before a name that has no extension"
                raise self._refusal(f"{problem}. {remedy}", number)
            if "\n" in path or "\n" in label:
                raise LineError(number, "a quoted path or label runs on to the next line. Close its quote.")
            lacks_label = lacks_label and not label
            yield number, path.replace("\\", "/"), label
        if lacks_label and any(map(any, self.columns)):
            raise LineError(self._start, "every label is empty. To read the images alone, pass label=[].")

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        """Empty cells may be left off the end. Between spaces, nothing shows which cell is the empty one."""
        missing = self._width - len(cells := _trimmed(cells))
        if missing < 0 or (missing and self.separator == " "):
            raise self._refusal(f"it has {len(cells)} cells, for {self._width} columns", number)
        return cells + [""] * missing

    def _find_path(self, labels: list[int]) -> int:
        """The column of images' names, or else with a path's heading, or "id", or any heading."""
        ranks = {
            at: (_has_image(self.columns[at]), bool(PATHS.fullmatch(name)), name == "id", bool(name))
            for at, name in enumerate(self.names)
            if not (at in labels or _LABELS.fullmatch(name) or re.search("mask|seg", name))
        }
        path = max(ranks, key=ranks.__getitem__, default=0)
        rank, is_pair = ranks.get(path, (False, False, False, False)), self._width == 2
        is_tied = any(rank[:2]) and not is_pair and list(ranks.values()).count(rank) > 1
        # In a list, the first column is the path, and the second may be a mask.
        may_be_first = path and (PATHS.fullmatch(self.names[0]) or _FILE.search(self.columns[0][0]))
        if is_tied or (may_be_first and 0 not in labels and (is_pair or not rank[0])):
            raise self._refusal("more than one column could be the image's path")
        return path

    def _find_labels(self, path: int, file: str) -> list[int]:
        """The column with a label's heading, or else all but the extras. Several must be numbers."""
        others = [at for at in range(self._width) if at != path]
        if not self.header:
            return others
        firsts = [column[0].lower() for column in self.columns]
        texts = {at for at in others if not (NUMBERS.fullmatch(firsts[at]) or firsts[at] in FLAGS)}
        named = [at for at in others if _LABELS.fullmatch(self.names[at])]
        labels = named or [at for at in others if not _EXTRAS.fullmatch(self.names[at])] or others[path:]
        unused = {self.names[at] for at in {*others} - {*labels}}
        if len(labels) > 1 and (texts.intersection(labels) or (named and unused)):
            raise self._refusal("more than one column could be the label")
        if path == 0 and unused and not texts:  # As a list, all its numbers would be the label.
            if any(map(_COORDINATE.fullmatch, unused)) or (not named and "id" in unused):
                raise self._refusal("one column of numbers could be the label, or all of them")
            _log.warning("%s: the label leaves out %s. Choose with label=.", file, ", ".join(sorted(unused)))
        return labels

    def _position(self, column: Column) -> int:
        found = [at for at, cell in enumerate(self.header) if cell == column]
        if isinstance(column, int):
            found = [column] if column < self._width else []
        elif not found:
            found = [at for at, name in enumerate(self.names) if name == _spelt(column)]
        if len(found) != 1:
            raise self._refusal(f"it has {'more than one' if found else 'no'} column {column!r}")
        return found[0]

    def _refusal(self, problem: str, number: int = 0) -> LineError:
        columns = ", ".join(map(quoted, self.header[:50])) + ", ..." * (len(self.header) > 50)
        known = f"Its columns are {columns}" if columns else "With no header, its columns are 0, 1 and so on"
        return LineError(number or self._start or 1, f"{problem}. {known}. Choose with path= and label=.")


def _separator(lines: list[str], path: Column | None) -> str:
    """What most lines have after an image's name, or else at all. A tab also stands for a list's spaces."""

    def vote(line: str) -> str | None:
        if (found := _IMAGE.search(line)) and found.lastindex:
            return found[1] or "\t"
        if found and not isinstance(path, int):
            return None  # The name ends the line, and any mark before it may be part of it.
        return next((mark.replace(" ", "\t") for mark in "\t;,| " if mark in line.strip()), None)

    header, row = (line.split() for line in [*lines, "", ""][:2])
    has_only_spaces = not re.search(r"(?i)[\t,;|]| name", " ".join(lines[:1]))  # "class name" is one heading.
    if has_only_spaces and 2 < len({*header}) == len(row) and _usual(header) > 1:
        return " "  # Three or more headings, each over one word.
    first = next((at for at, line in enumerate(lines) if _IMAGE.search(line)), 0)
    votes = Counter(filter(None, map(vote, lines[max(first - 1, 0) :])))  # Titles have no vote.
    return max(votes, key=votes.__getitem__, default="\t")


def _header_line(rows: dict[int, list[str]], given: Sequence[Column | None]) -> int:
    """A row with usual headings just above a sample, or else the first if it holds words. 0 if neither."""
    top = list(takewhile(lambda number: not _has_image(rows[number]), rows))
    wide = [number for number in top if len(rows[number]) > 1]
    for number, below in pairwise(rows):
        row = rows[number]
        # One usual word further along is not enough, since it may be a label, as in "rex,photo".
        is_usual = number in wide and (_usual(row, given) > 1 or (_are_words(row) and _usual(row[:1])))
        if is_usual and (below not in top or not _are_words(rows[below])):
            return number
    return next((n for n in wide[:1] + top[:1] if _are_words(rows[n]) or _usual(rows[n][:1])), 0)


def _usual(cells: list[str], given: Sequence[Column | None] = ()) -> int:
    """How many are usual headings. One that the user has given counts twice."""
    names = [name for name in map(_spelt, cells) if name]
    known = sum(any(kind.fullmatch(name) for kind in (PATHS, _LABELS, _EXTRAS)) for name in names)
    return known + 2 * sum(isinstance(column, str) and _spelt(column) in names for column in given)


def _are_words(row: list[str]) -> bool:
    return bool(_WORD.fullmatch(row[0])) and not NUMBERS.fullmatch("\t".join(row[1:]).strip())


def _split(lines: Iterator[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line."""
    dialect = csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect
    later = (f"{line}\n" for _, line in lines)  # A quoted cell may span lines.
    for number, line in lines:
        if separator == "\t" and "\t" not in line:
            cells = line.split(None, 1)  # Quicker than the pattern, which most lines do not need.
            may_go_on = len(cells) > 1 and "." in cells[1] and not cells[0].lower().endswith(IMAGE_EXTENSIONS)
            if may_go_on or '"' in line:
                cells = list(map(_unquoted, _SPACED_LINE.findall(line)[0]))
            yield number, cells
        elif '"' in line or separator == " ":
            try:
                yield number, next(csv.reader(chain([f"{line}\n"], later), dialect))
            except csv.Error as error:
                raise LineError(number, f"a quoted cell cannot be read ({error}): {quoted(line)}") from None
        else:
            yield number, line.split(separator)  # What `csv` would give, and quicker.


def _trimmed(cells: Iterable[str]) -> list[str]:
    """Without the spaces around each, and without the empty ones at the end."""
    row = list(map(str.strip, cells))
    while row and not row[-1]:
        row.pop()
    return row


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell


def _spelt(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def _has_image(cells: Iterable[str]) -> bool:
    return any(map(_IMAGE.search, cells))
