"""Recognising a label table, with the reader that `ImageList` uses, and naming its columns."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import headrace as hr
from headrace import formats
from headrace.cli.layout import files_of
from headrace.formats.access import FileAccess
from headrace.formats.detect import IMAGE_EXTENSIONS
from headrace.formats.folders import is_hidden
from headrace.formats.image_list import TABLE_SUFFIXES
from headrace.formats.label_table import PATHS, Column, LineError, Row, Table

_IMAGE_FOLDER = re.compile(r"(?i)(train|test|val|valid|validation)?_?(images|imgs)?")
_IDS = re.compile(r"(?i)^id(?![a-z])|(?-i:[a-z]U?ID$)")  # Such as "id", "id_code" and "GalaxyID".
_ROWS_SEEN, _PROSE_WORDS = 100, 5


class _Head(formats.ImageList):
    """The text may be a corpus of many gigabytes."""

    def _rows(self) -> Iterator[Row]:
        return islice(super()._rows(), _ROWS_SEEN)


@contextmanager
def open_table(file: str, **columns: Any) -> Iterator[Table]:
    """As `ImageList` would read it, given these `columns`."""
    access = FileAccess()
    with io.TextIOWrapper(access.open(access.name(file, "PATH")), encoding="utf-8-sig") as text:
        yield Table(text, **columns)


def is_table(file: str) -> bool:
    """Whether this text, which names few image files or none, lists images: by its header, or its ids."""
    with suppress(LineError), open_table(file) as table:
        cells = [cell for column in table.columns for cell in column]
        # JSON's keys are no header, and a table of sentences may have ids too.
        is_json = "".join(table.header).startswith(("{", "["))
        if (table.has_columns or "label" in table.names) and any(cells) and not is_json:
            is_prose = any(len(cell.split()) > _PROSE_WORDS for cell in cells)
            has_ids = any(map(_IDS.search, table.header)) or table.names[:2] == ["name", "label"]
            if any(map(PATHS.fullmatch, table.names)) or (has_ids and not is_prose):
                return True
    with suppress(hr.FormatError):
        images = (name for name in files_of(_Head(file, label=[])) if name.lower().endswith(IMAGE_EXTENSIONS))
        return any(map(os.path.isfile, images))
    return False


def tables_in(folder: str, has_columns: bool) -> list[str]:
    """The label tables at its top. Kaggle's sample submission has no true labels.

    With `has_columns`, the user has named columns, so any CSV or TSV file is one.
    """
    names = sorted(name for name in os.listdir(folder) if not is_hidden(name))
    names = [
        name for name in names if name.lower().endswith(TABLE_SUFFIXES) and "submission" not in name.lower()
    ]
    files = filter(os.path.isfile, (os.path.join(folder, name) for name in names))
    return [file for file in files if has_columns or is_table(file)]


def has_only_splits(folder: str) -> bool:
    """Whether its subfolders have names such as "train" and "images", which are no classes."""
    with os.scandir(folder) as entries:
        return all(
            _IMAGE_FOLDER.fullmatch(it.name) for it in entries if it.is_dir() and not is_hidden(it.name)
        )


def columns(file: str, image: str | None, label: str | None) -> dict[str, Any]:
    """`ImageList`'s `path` and `label`, from --image and --label. A comma parts several labels."""
    header: list[str] = []
    if image or label:
        with suppress(LineError), open_table(file) as table:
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


def with_options(message: str) -> str:
    """One of `ImageList`'s messages, with the command's options in place of its arguments."""
    message = re.sub(r"\blabel=\[\]", "--label ''", message)
    return re.sub(
        r"(?:(?<=with )|(?<=and ))(path|label|root)=(?=[. ])",
        lambda found: "--" + found[1].replace("path", "image"),
        message,
    )
