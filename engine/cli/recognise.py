"""From the paths on a command line to a data set. Every command starts here."""

import os
import re

import headrace as hr
from headrace.cli.by_format import BY_FORMAT
from headrace.cli.dataset import Dataset
from headrace.cli.guess import guess_fields
from headrace.cli.layout import choose
from headrace.cli.options import local
from headrace.cli.reading import Skipped, each
from headrace.cli.text import counted, some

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
    for path in paths:
        local(path)
    paths = list(map(os.path.expanduser, paths))
    format, files, others = choose(paths, format)
    kind, notes = BY_FORMAT[format], []
    if root is not None and not kind.takes_root:
        raise hr.Error(f"--root is for an image list, but {some(paths)} is {format}. See --format.")
    if others and not kind.is_caffe:
        names = some(map(os.path.basename, others))
        notes.append(f"passing over {counted(len(others), 'other file')}: {names}")
    bgr = channels == "bgr" if channels else kind.is_caffe
    data = kind(some(paths), format, files, notes, image, label, root, bgr)
    _warn_of_splits(data)
    data.peek(list(each(hr.Pipeline(data.source).take(_PEEKED), lambda record: record, Skipped())))
    guess_fields(data)
    return data


def _warn_of_splits(data: Dataset) -> None:
    found = {match[1].lower(): name for name in data.part_names() if (match := _SPLITS.search(name))}
    if (
        found.keys() & {"train", "data_batch"}
        and found.keys() & {"test", "val", "eval"}
        and len(data.classes) < 4
    ):
        data.notes.append(f"reading {some(found.values())} together. Name one split to keep them apart.")
