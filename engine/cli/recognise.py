"""From the paths on a command line to a data set. Every command starts here."""

import os
import re

import headrace as hr
from headrace.cli import tables
from headrace.cli.by_format import BY_FORMAT
from headrace.cli.dataset import Dataset
from headrace.cli.guess import guess_fields
from headrace.cli.layout import choose
from headrace.cli.options import local
from headrace.cli.reading import Skipped, each
from headrace.cli.text import counted, some
from headrace.formats import urls
from headrace.formats.image_list import TABLE_SUFFIXES

_PEEKED = 32
_SPLITS = re.compile(r"(?<![a-z])(train|data_batch|test|val|eval)", re.IGNORECASE)


def recognise(
    paths: list[str],
    format: str | None,
    image: str | None,
    label: str | None,
    root: str | None,
    channels: str | None = None,
) -> Dataset:
    """The data set at `paths`. The other arguments are the options that overrule a guess."""
    if "" in (*paths, root):
        raise hr.Error("a path is empty")
    paths, notes = list(map(os.path.expanduser, paths)), list[str]()
    has_columns = image not in (None, "image") or label not in (None, "label")
    format, files, others = _choose(paths, format, root is not None, has_columns, notes)
    kind = BY_FORMAT[format]
    if root is not None and not kind.takes_root:
        raise hr.Error(f"--root is for an image list, but {some(paths)} is {format}. See --format.")
    if others and not kind.is_caffe:
        names = some(map(os.path.basename, others))
        notes.append(f"passing over {counted(len(others), 'other file')}: {names}")
    bgr = channels == "bgr" if channels else kind.is_caffe
    data = kind(some(map(urls.scrubbed, paths)), format, files, notes, image, label, root, bgr)
    _warn_of_splits(data)
    data.peek(list(each(hr.Pipeline(data.source).take(_PEEKED), lambda record: record, Skipped())))
    guess_fields(data)
    return data


def _choose(
    paths: list[str], format: str | None, has_root: bool, has_columns: bool, notes: list[str]
) -> tuple[str, list[str], list[str]]:
    """As `choose`, but it also knows the label tables that name no image files, and their folders."""
    is_table = format == "list" or (not format and urls.public(paths[0]).lower().endswith(TABLE_SUFFIXES))
    if is_table and len(paths) == 1 and urls.ANY_SCHEME.match(paths[0]):
        return "list", paths, []
    for path in paths:
        local(path)
    try:
        found, files, others = choose(paths, format)
    except ValueError as error:  # Braces that stand for too many names.
        raise hr.Error(str(error)) from None
    if format:
        return found, files, others
    if found == "text" and (has_root or (has_columns and is_table) or all(map(tables.is_table, files))):
        return "list", files, others
    if found == "text" and is_table:
        notes.append("reading it as lines of text. If it lists images, pass --format list.")
    if found in ("folder", "images") and len(paths) == 1 and os.path.isdir(paths[0]):
        if (listed := tables.tables_in(paths[0], has_columns)) and (
            found == "images" or tables.has_only_splits(paths[0])
        ):
            notes.append(f"reading the images that {some(listed)} lists. --format {found} reads them all.")
            return "list", listed, []
        notes += [f"{file} is a label table. Name it to take the labels from it." for file in listed]
    return found, files, others


def _warn_of_splits(data: Dataset) -> None:
    found = {match[1].lower(): name for name in data.part_names() if (match := _SPLITS.search(name))}
    if (
        found.keys() & {"train", "data_batch"}
        and found.keys() & {"test", "val", "eval"}
        and len(data.classes) < 4
    ):
        data.notes.append(f"reading {some(found.values())} together. Name one split to keep them apart.")
