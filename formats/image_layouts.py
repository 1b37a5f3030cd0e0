"""Lists and tables of images, as the command sees them. A folder of images may turn out to have one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any

from headrace.formats import urls
from headrace.formats.access import FileAccess
from headrace.formats.description import (
    Fields,
    Format,
    sample_files,
    some,
    text_of,
)
from headrace.formats.detect import IMAGE_EXTENSIONS
from headrace.formats.errors import Error, FormatError
from headrace.formats.file_layouts import FolderFormat, ImagesFormat, LabelledFiles
from headrace.formats.image_list import TABLE_SUFFIXES, ImageList
from headrace.formats.label_table import PATHS, Column, LineError, Row, Table, open_text
from headrace.formats.paths import is_hidden
from headrace.formats.source import Extent, Source
from headrace.formats.text_lines import TextFormat

_ROWS_SEEN = 100
_PROSE_WORDS = 5  # A cell with more words is a sentence.
_MASK_EXTENSIONS = (*IMAGE_EXTENSIONS, ".npy", ".npz", ".mat")

# These are compiled when first used, which keeps `import headrace` quick.
_IMAGE_FOLDER = r"(?i)(train|test|val|valid|validation)?_?(images|imgs)?"
_MASK_FOLDER = r"(?i)mask|seg|label|annot|^gt|truth"
_ID_HEADING = r"(?i)^id(?![a-z])|(?-i:[a-z]U?ID$)"  # Such as "id", "id_code" and "GalaxyID".
_ID = r"(?=.*[\d/])\w[\w/-]*"  # Such as "17", "2007_000032" and "pug/a", but no plain word or fraction.
_LISTED_IMAGE = rf'(?i)\S({"|".join(map(re.escape, IMAGE_EXTENSIONS))})"?([\s,;]|$)'


class ListFormat(LabelledFiles):
    """A list or a table of images' paths and labels."""

    name, priority, plain_text, takes_root = "list", -3, True, True
    image_field = "image"

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        """At least half of its first lines name an image file."""
        lines = (text_of(head) or "").splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith(("# ", "{"))][:_ROWS_SEEN]
        return bool(lines) and 2 * sum(bool(re.search(_LISTED_IMAGE, line)) for line in lines) >= len(lines)

    @classmethod
    def takes_whole(cls, path: str, named: bool) -> bool:
        return bool(urls.ANY_SCHEME.match(path)) and (named or _named_as_table(path))

    @classmethod
    def takes_over(cls, paths: list[str], found: Format) -> list[str] | None:
        """A table that names no image files, or the table at the top of a folder of images."""
        has_columns = found.image not in (None, "image") or found.label not in (None, "label")
        if isinstance(found, TextFormat):
            named = _named_as_table(paths[0])
            if found.root is not None or (has_columns and named) or all(map(_lists_ids, found.files)):
                return found.files
            if named:
                found.notes.append("reading it as lines of text. If it lists images, pass --format list.")
        elif isinstance(found, ImagesFormat | FolderFormat) and len(paths) == 1 and os.path.isdir(paths[0]):
            tables = [file for file in _tables_in(paths[0]) if has_columns or _lists_ids(file)]
            has_classes = not all(re.fullmatch(_IMAGE_FOLDER, name) for name in _subfolders(paths[0]))
            if tables and (isinstance(found, ImagesFormat) or not has_classes):
                found.notes.append(
                    f"reading the images that {some(tables)} lists. --format {found.name} reads them all."
                )
                return tables
            found.notes += [
                f"{file} is a label table. Name it to take the labels from it." for file in tables
            ]
        return None

    def open(self) -> Source:
        file = self._only(self.files)
        try:
            self._columns = _columns(file, self.image, self.label)
            source = ImageList(file, self.root, **self._columns)
        except ValueError as error:  # A URL of a kind that cannot be read.
            raise Error(str(error)) from None
        self.image = None  # The options have named columns, and the samples' fields keep their own names.
        if self._columns.get("label"):
            self.label = None
        try:
            len(source)  # Read the table now, so that its faults are not blamed on its first samples.
        except FormatError as error:
            if not str(error).endswith("root=."):
                raise
            raise Error(f"{error} If the file lists no images, pass --format text.") from None
        return source

    def peek(self, samples: list[Any]) -> None:
        # A caption may end like a file's name, so labels are masks only if most of them look so.
        masks = sum(_names_mask(sample.get("label")) for sample in samples)
        self._has_masks = 2 * masks > len(samples)

    def verify(self, fields: Fields, decode: Callable[[bytes], object]) -> None:
        """Where the labels name masks, each must name a good one."""
        label = fields.get("label")
        if isinstance(label, str) and self._has_masks:
            mask = self._read_mask(label, fields["image"])
            try:
                if _named_as_image(urls.public(label)):
                    decode(mask)
            except FormatError as error:
                raise FormatError(f"its mask {label!r} is bad: {error}") from None

    @cached_property
    def _mask_folders(self) -> list[str]:
        """The folders with names such as "masks", beside the list, in the root, or beside the root."""
        root = self.root and os.path.expanduser(self.root)
        parents = [os.path.dirname(self.files[0]), *([root, f"{root}/.."] if root else [])]
        return [
            os.path.abspath(f"{parent}/{name}") + "/"
            for parent in filter(os.path.isdir, parents)
            for name in _subfolders(parent)
            if re.search(_MASK_FOLDER, name)
        ]

    def _read_mask(self, label: str, image: bytes) -> bytes:
        access, name = self.source._file_access, label.replace("\\", "/")
        start = (
            access.name(self.root, "root") if self.root else os.path.dirname(access.name(self.files[0], ""))
        )
        if urls.typed(name):
            try:
                name = access.name(name, "a mask")
            except ValueError as error:
                raise FormatError(str(error)) from None
        for folder in [*self._mask_folders, os.path.join(start, "")]:
            path = urls.resolve(folder, name.lstrip("/") if self.root else name)
            if access.is_file(path):
                (mask,) = self.source.read([Extent(path)])
                # Where masks have their images' names, a missing mask's name leads to the image itself.
                if mask != image or not self._mask_folders or folder in self._mask_folders:
                    return mask
        raise FormatError(f"its mask {label!r} is missing. To check the images alone, pass --label ''")

    def sample_names(self) -> list[str]:
        # Caffe's keys keep a leading "./" or "/", which the source has dropped.
        with _open_table(self.files[0], **self._columns) as table:
            return [urls.public(path) for _, path, _ in table.rows()]


def _named_as_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_EXTENSIONS)


def _named_as_table(path: str) -> bool:
    return urls.public(path).lower().endswith(TABLE_SUFFIXES)


def _names_mask(label: Any) -> bool:
    return isinstance(label, str) and urls.public(label).lower().endswith(_MASK_EXTENSIONS)


def _subfolders(folder: str) -> list[str]:
    return sorted(filterfalse(is_hidden, next(os.walk(folder), ("", [], []))[1]))


def _tables_in(folder: str) -> Iterator[str]:
    """The CSV and TSV files at the top of a folder. Kaggle's sample submission has no true labels."""
    tables = list(filter(_named_as_table, filterfalse(is_hidden, sorted(os.listdir(folder)))))
    names = (name for name in tables if os.path.splitext(name)[0] not in tables)  # Not x.csv.gz beside x.csv.
    files = (os.path.join(folder, name) for name in names if "submission" not in name.lower())
    return filter(os.path.isfile, files)


@contextmanager
def _open_table(file: str, **columns: Any) -> Iterator[Table]:
    """The table as `ImageList` would read it, given these `columns`."""
    access = FileAccess()
    with open_text(access, access.name(file, "PATH")) as text:
        yield Table(text, **columns)


class _FirstRows(ImageList):
    """Reads only the start of a text, which may turn out to be a corpus of many gigabytes."""

    def _rows(self) -> Iterator[Row]:
        return islice(super()._rows(), _ROWS_SEEN)


def _lists_ids(file: str) -> bool:
    """Whether a text that names few image files or none still lists images, by its header or by its ids."""
    with suppress(LineError, FormatError), _open_table(file) as table:
        if _has_id_heading(table) or _has_bare_ids(table):
            return True
    with suppress(FormatError):
        return any(map(os.path.isfile, filter(_named_as_image, sample_files(_FirstRows(file, label=[])))))
    return False


def _has_id_heading(table: Table) -> bool:
    cells = [cell for row in table.samples for cell in row]
    is_json = "".join(table.header).startswith(("{", "["))
    if is_json or not any(cells) or not (table.has_columns or "label" in table.names):
        return False
    has_ids = any(re.search(_ID_HEADING, it) for it in table.header) or table.names[:2] == ["name", "label"]
    is_prose = any(len(cell.split()) > _PROSE_WORDS for cell in cells)  # Sentences may have ids too.
    return any(re.fullmatch(PATHS, name) for name in table.names) or (has_ids and not is_prose)


def _has_bare_ids(table: Table) -> bool:
    """Whether each line is an id of its own, alone or with a word for a label, as in Pascal VOC's lists."""
    if not 0 < max(map(len, table.samples), default=0) <= 2:
        return False
    if table.header and not (re.search(_ID_HEADING, table.header[0]) or re.fullmatch(PATHS, table.names[0])):
        return False
    ids, labels = [row[0] for row in table.samples], [row[-1] for row in table.samples]
    are_ids = len(set(ids)) == len(ids) and all(re.fullmatch(_ID, cell) for cell in ids)
    return are_ids and all(re.fullmatch(r"\S*|[-+.\d\s]*", cell) for cell in labels)


def _columns(file: str, image: str | None, label: str | None) -> dict[str, Any]:
    """`ImageList`'s `path` and `label`, from --image and --label. Commas separate several labels."""
    header: list[str] = []
    if image or label:
        with suppress(LineError, FormatError), _open_table(file) as table:
            header = table.header + table.names

    def column(text: str) -> Column:
        return int(text) if text.isdecimal() and text not in header else text

    found: dict[str, Any] = {}
    # "image" and "label" are also the names of the sample's own fields.
    if image is not None and (image != "image" or image in header):
        found["path"] = column(image)
    if label is not None and (label != "label" or label in header):
        found["label"] = [label] if label in header else [column(it.strip()) for it in label.split(",") if it]
    return found
