"""A list or a table of images: its separator, its header, and which columns are the path and the label."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, takewhile, tee
from typing import TextIO

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.detect import IMAGE_EXTENSIONS

MAX_LINE_CHARACTERS = 1_000_000
_HEAD_LINES = 100

Column = str | int
Line = tuple[int, str]
Row = tuple[int, str, str]

# Stricter than `float`, which takes "nan" and "1_0" too.
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
NUMBERS = re.compile(rf"(?>{_NUMBER})(?:(?:\t| +)(?>{_NUMBER}))*+")
FLAG = re.compile(r"(?i)(?<![^\t])(?:(true)|false)(?![^\t])")
_WORD_OR_NUMBER = re.compile(rf"[^./\d]*+|{NUMBERS.pattern}")

_EXTENSION = f"(?i:{'|'.join(extension[1:] for extension in IMAGE_EXTENSIONS)})"
_IMAGE = re.compile(rf'\.{_EXTENSION}"?(?: *([,;|])|(\s)|$)')
_FILE = re.compile(r"\.[A-Za-z]\w{1,3}$")
_WORD = re.compile(r'(?:"[^"]*")+|\S+')
# In a list with spaces, a path is quoted, or runs to an image's extension, or else is one word.
_SPACED_LINE = re.compile(rf'^\s*("[^"]+"|(?:[^.]*+\.)+?{_EXTENSION}|\S+)(?:\s+|$)(.*)')

# Headings, as `_spelt` gives them.
PATHS = re.compile(r"(image|img|photo|picture|file)_?(file)?_?(path|name|url|id)?|path")
IDS = re.compile(r"id|id_code")
_LABELS = re.compile(r"(label|class|target|category)(s|es|_?(id|idx|index))?")
_CLASS_NAMES = re.compile(r"(label|class|target|category)_?name")
_NOT_PATHS = re.compile(rf"{_LABELS.pattern}|{_CLASS_NAMES.pattern}|.*mask.*")
_ROW_NUMBERS = re.compile(r"|x|unnamed_\d+|(image_?|img_?|row_?)?id|index|idx|no|row")
_ASIDES = re.compile(r"|split|subset|k?fold|usage|is_(train|valid|test)|(note|remark|comment)s?")
_KNOWN = re.compile("|".join(known.pattern for known in (PATHS, IDS, _NOT_PATHS, _ROW_NUMBERS, _ASIDES)))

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


@contextmanager
def open_table(
    file: str, access: FileAccess, path: Column | None = None, label: Sequence[Column] | None = None
) -> Iterator["Table"]:
    """`path` and `label` are headings or positions. None leaves them to be found."""
    with io.TextIOWrapper(access.open(file), encoding="utf-8-sig") as text:
        lines = (line for line in lines_of(text) if not line[1].lstrip().startswith("# "))
        yield Table(file, lines, path, label)


class Table:
    """Its first lines decide how all are read. `header` is empty if it has none."""

    def __init__(
        self, file: str, lines: Iterator[Line], path: Column | None, label: Sequence[Column] | None
    ) -> None:
        self._file, self._path, self._label = file, path, label
        self._given = {_spelt(name) for name in (path, *(label or ())) if isinstance(name, str)}
        head = dict(islice(lines, _HEAD_LINES))
        if stated := re.fullmatch(r'"?(?i:sep)=([^"]?)\W*', head.get(1, "")):  # Excel's.
            del head[1]
        self.separator = (stated[1] or "\t") if stated else self._find_separator(list(head.values()))
        self._lines, ahead = tee(chain(head.items(), lines))
        split = islice(_split(ahead, self.separator), _HEAD_LINES)
        rows = {number: row for number, cells in split if (row := _trimmed(cells))}
        self._start = self._find_header(rows)
        self.sample = [row for number, row in rows.items() if number > self._start]
        header = rows.get(self._start, [])
        if self.separator == "\t" and len(header) > 2 and header[0] and not any(header[1:-1]):
            header = [header[0], header[-1]]  # The tabs between them only line the labels up.
        is_quoted = head.get(self._start, "").startswith('"')
        if header and all(
            len(row) == len(header) + 1 and row[0].isdigit() and (is_quoted or any(map(_IMAGE.search, row)))
            for row in self.sample
        ):
            header = ["", *header]  # R's write.table gives its row names no heading.
        self.header, self.names = header, list(map(_spelt, header))

    def _find_separator(self, lines: list[str]) -> str:
        """A space stands for columns of words. A tab also stands for a list, whose paths may hold spaces."""
        top = list(takewhile(lambda line: not _IMAGE.search(line), lines))
        header = "".join(top[:1] if top == lines else top[-1:])

        def vote(line: str) -> str | None:
            if (found := _IMAGE.search(line)) and found.lastindex:
                return found[1] or "\t"
            if found and not isinstance(self._path, int):  # Any mark before it may be part of the name.
                line = header
            return next((mark.replace(" ", "\t") for mark in "\t;,| " if mark in line.strip()), None)

        votes = Counter(filter(None, map(vote, lines)))
        separator = max(votes, key=votes.__getitem__, default="\t")
        if separator != "\t" or "\t" in "".join(lines):
            return separator
        words, below = _WORD.findall(header), lines[lines.index(header) + 1 :] if header else []
        if words[:1] and self._is_heading(words[0]) and PATHS.fullmatch(_spelt(" ".join(words[:2]))):
            return separator  # "file name" is one heading.
        extra = len(_WORD.findall("".join(below[:1]))) - len(words)
        has_columns = any(map(self._is_heading, words)) and extra in (0, header.startswith('"'))
        return " " if has_columns or isinstance(self._path, int) else separator

    def _is_heading(self, cell: str) -> bool:
        """Whether it is what the column of paths is usually called, or what the user has called a column."""
        return (name := _spelt(cell)) in self._given or bool(PATHS.fullmatch(name) or IDS.fullmatch(name))

    def _find_header(self, rows: dict[int, list[str]]) -> int:
        """The number of its line, or 0. What is above it is a title."""
        top = list(takewhile(lambda number: not any(map(_IMAGE.search, rows[number])), rows))
        wide = [number for number in top if len(rows[number]) > 1]
        for number in wide + top:
            first, *others = row = rows[number]
            is_sample = number != top[0] and len(others) == 1 and NUMBERS.fullmatch(others[0])
            names = set(map(_spelt, row))
            # One usual word may be a label, as in "0002,photo".
            is_known = _KNOWN.fullmatch(_spelt(first)) or len([*filter(_KNOWN.fullmatch, names - {""})]) > 1
            if (is_known or names & self._given) and any(map(self._is_heading, row)) and not is_sample:
                return number
        for number in wide[:1] + top[:1]:
            first, *others = rows[number]
            if not re.search(r"[./\d]", first) and not NUMBERS.fullmatch("\t".join(others).strip()):
                return number
        return 0

    def _find_path(self, labels: list[int]) -> int:
        def signs(column: int) -> tuple[bool, ...]:
            """The strongest first."""
            name, file = self.names[column], _IMAGE if column else _FILE
            holds_files = any(map(file.search, self._cells(column)))
            return holds_files, *map(bool, (PATHS.fullmatch(name), IDS.fullmatch(name), name))

        columns = range(len(self.names))
        taken = {*labels, *self._called(_NOT_PATHS, columns)}
        free = {column: signs(column) for column in columns if column not in taken}
        if len(columns) == 2 and 0 in free and free[0][0]:  # The other may be a file too, such as a mask.
            return 0
        most = max(free.values(), default=())
        best = [column for column, found in free.items() if found == most] or [0]
        if len(best) > 1 and len(columns) > 2 and any(most[:2]):
            raise self._refusal("more than one column could be the image's path")
        return best[0]

    def _find_labels(self, path: int) -> list[int]:
        width = len(self.header) or max(map(len, self.sample), default=0)
        columns = [column for column in range(width) if column != path]
        if not self.header:
            return columns
        aside = {*self._called(_ASIDES, columns), *self._called(_ROW_NUMBERS, range(path))}
        others = [column for column in columns if column not in aside] or columns[path:]
        named = self._called(_LABELS, others) or self._called(_CLASS_NAMES, others)
        cells = [cell for column in others for cell in self._cells(column)[:1]]
        numbers = all(NUMBERS.fullmatch(cell) or FLAG.fullmatch(cell) for cell in cells)
        if not named and (numbers or len(cells) < 2):
            return others
        # Numbers beside a class may be its box, and so a part of the label.
        chosen = {self.names[column] for column in named}
        rest = {self.names[column] for column in others} - chosen - {"width", "height"}
        if len(chosen) != 1 or (numbers and rest and chosen != {"label"}):
            raise self._refusal("more than one column could be the label")
        if numbers and rest:
            message = "%s: the label is the column 'label' alone, without %s. Choose its columns with label=."
            _log.warning(message, self._file, quoted(", ".join(sorted(rest))))
        return named

    def _cells(self, column: int) -> list[str]:
        return [row[column] for row in self.sample if column < len(row) and row[column]]

    def _called(self, pattern: re.Pattern[str], columns: Sequence[int]) -> list[int]:
        return [column for column in columns if pattern.fullmatch(self.names[column])]

    def _position(self, column: Column) -> int:
        if isinstance(column, int):
            found = [column] if any(column < len(row) for row in [self.header, *self.sample]) else []
        else:
            found = [at for at, cell in enumerate(self.header) if cell == column]
            found = found or [at for at, name in enumerate(self.names) if name == _spelt(column)]
        if len(found) != 1:
            raise self._refusal(f"it has {'more than one' if found else 'no'} column {column!r}")
        return found[0]

    def _refusal(self, problem: str) -> LineError:
        columns = ", ".join(map(quoted, self.header[:50])) + ", ..." * (len(self.header) > 50)
        known = f"Its columns are {columns}" if columns else "With no header, its columns are 0, 1 and so on"
        return LineError(self._start or 1, f"{problem}. {known}. Choose with path= and label=.")

    def rows(self) -> Iterator[Row]:
        """Each sample's line number, its path with forward slashes, and its label's cells between tabs."""
        labels = [self._position(column) for column in self._label or ()]
        at = self._find_path(labels) if self._path is None else self._position(self._path)
        labels = self._find_labels(at) if self._label is None else labels
        width = max(len(self.header), 1 + max([at, *labels]))
        spaced, start = self.separator.isspace(), self._start
        # In a plain list the label is the rest of the line, however it is headed or lined up.
        gaps = {column for column, cell in enumerate(self.header) if column and spaced and not cell}
        plain = self._label is None and [at, *labels] == [n for n in range(width) if n not in gaps]
        heading = next(filter(self._is_heading, self.header[at : at + 1]), "")
        has_files = any(map(_IMAGE.search, self._cells(at) if self.header else chain(*self.sample)))
        lacks_label = bool(set(labels).intersection(self._called(_LABELS, range(len(self.names)))))
        for number, cells in _split(self._lines, "\t" if plain and spaced else self.separator):
            if number <= start:
                continue
            if plain and len(cells) < 3 and cells[0]:  # The commonest case of the next, and quicker.
                path, label = cells[0].strip(), cells[1].strip() if len(cells) > 1 else ""
            elif plain:
                path, _, label = "\t".join(map(str.strip, cells)).strip("\t" * spaced).partition("\t")
                label = label.strip() if spaced else label.rstrip()
            else:
                if len(cells) != width:
                    cells = self._fitted(number, cells, width)
                path = cells[at].strip()
                label = "\t".join([cells[column].strip() for column in labels]).rstrip()
            is_stray = has_files and "/" not in path and _WORD_OR_NUMBER.fullmatch(path)
            if is_stray or not path or path == heading:
                if not _trimmed(cells):
                    continue  # A spreadsheet's empty row.
                raise LineError(
                    number,
                    f"{quoted(self.separator.join(cells))} has no image's path in "
                    f"{f'column {at}' if at else 'the first column'}. There can be only one header. "
                    "Write ./ before a name that has no extension, or choose the column with path=.",
                )
            if "\n" in path or "\n" in label:
                raise LineError(number, "a quoted path or label runs on to the next line. Close its quote.")
            lacks_label = lacks_label and not label
            yield number, path.replace("\\", "/"), label
        if lacks_label and self.sample:
            raise LineError(start, "every label is empty. To read the images alone, pass label=[].")

    def _fitted(self, number: int, cells: list[str], width: int) -> list[str]:
        if (self.header or self._label is None) and len(_trimmed(cells)) > width:
            raise LineError(
                number, f"it has more cells than there are columns. Quote any with {self.separator!r}."
            )
        if self.separator == " " and len(cells) < width:  # Nothing shows which cell is the empty one.
            raise LineError(number, "it has fewer cells than there are columns. Separate them with commas.")
        return cells + [""] * (width - len(cells))


def _split(lines: Iterator[Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line."""
    dialect = csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect
    later = (f"{line}\n" for _, line in lines)  # A quoted cell may span lines.
    for number, line in lines:
        if separator == "\t" and "\t" not in line:
            cells = line.split(None, 1)
            may_go_on = len(cells) > 1 and "." in cells[1] and not cells[0].lower().endswith(IMAGE_EXTENSIONS)
            if may_go_on or '"' in line:  # Otherwise the path is the first word.
                cells = [*map(_unquoted, _SPACED_LINE.findall(line)[0])]
            yield number, cells
        elif '"' in line or separator == " ":
            try:
                yield number, next(csv.reader(chain([f"{line}\n"], later), dialect))
            except csv.Error as error:
                raise LineError(number, f"a quoted cell cannot be read ({error}): {quoted(line)}") from None
        else:
            yield number, line.split(separator)  # What `csv` would give, and quicker.


def _trimmed(cells: list[str]) -> list[str]:
    """Without the spaces around each, and without the empty ones at the end."""
    cells = [cell.strip() for cell in cells]
    return cells[: max((at for at, cell in enumerate(cells, 1) if cell), default=0)]


def _spelt(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell
