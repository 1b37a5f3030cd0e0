"""From the paths on a command line to a data set. Every command starts here."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import headrace as hr
from headrace import formats
from headrace.cli.dataset import Dataset
from headrace.cli.fields import are_examples, reader
from headrace.cli.guess import guess_fields
from headrace.cli.layout import choose, has_classes
from headrace.cli.options import local
from headrace.cli.reading import Skipped, each
from headrace.cli.sniff import head_of
from headrace.cli.text import counted, some

_PEEKED = 32
_SPLITS = re.compile(r"(?<![a-z])(train|data_batch|test|val|eval)", re.IGNORECASE)
_OF_FILES: dict[str, Callable[[list[str]], formats.Source]] = {
    "images": formats.Files,
    "text": formats.TextLines,
    "tfrecord": formats.TFRecord,
    "tar": formats.Tar,
    "cifar10": formats.Cifar10,
    "cifar100": formats.Cifar100,
}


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
    paths, notes = list(map(os.path.expanduser, paths)), list[str]()
    if format == "folder" or (
        not format and len(paths) == 1 and os.path.isdir(paths[0]) and has_classes(paths[0])
    ):
        format, files = "folder", paths
    else:
        format, files = choose(paths, format, notes)
    if root is not None and format != "list":
        raise hr.Error(f"--root is for an image list, but {some(paths)} is {format}. See --format.")
    data = Dataset(some(paths), format, _source(format, files, root, [image, label], notes), files, notes)
    data.bgr = channels == "bgr" if channels else data.is_caffe
    _warn_of_splits(data)

    records = list(each(hr.Pipeline(data.source).take(_PEEKED), lambda record: record, Skipped()))
    data.fields = reader(format, files, records)
    data.examples = format == "tfrecord" and are_examples(records)
    for record in records:
        with suppress(hr.FormatError):
            data.peeked.append(data.fields(record))
    guess_fields(data, image, label)
    return data


def _source(
    format: str, files: list[str], root: str | None, wanted: list[str | None], notes: list[str]
) -> formats.Source:
    if format in _OF_FILES:
        return _OF_FILES[format](files)
    if format == "hdf5":
        return formats.HDF5(files, _datasets(files[0], wanted, notes))
    if format == "mnist":
        pair = sorted(files, key=lambda file: head_of(file)[0][3:4], reverse=True)  # By their number of axes.
        if len(pair) != 2:
            found = some(map(os.path.basename, files))
            raise hr.Error(
                f"MNIST takes one file of images and one of labels, but found {found}. Name the two."
            )
        return formats.Mnist(*pair)
    if format == "leveldb":
        files = sorted(set(map(os.path.dirname, files)))
    elif format == "lmdb":
        files = [file for file in files if not file.endswith(("lock.mdb", "-lock"))] or files
    if len(files) > 1:
        raise hr.Error(f"only one {format} can be read at a time, but found {some(files)}. Name one.")
    if format == "list":
        try:
            len(listed := formats.ImageList(files[0], root))
        except ValueError as error:  # A URL that cannot be read.
            raise hr.Error(str(error)) from None
        return listed
    return formats.ImageFolder(files[0]) if format == "folder" else formats.Datums(files[0])


def _datasets(file: str, wanted: list[str | None], notes: list[str]) -> list[str]:
    """Those with the row count of a data set that is `wanted`, or else with the most values between them."""
    import h5py

    shapes, sizes = dict[str, tuple[int, ...]](), Counter[int]()

    def visit(name: str | bytes, _: Any) -> None:
        item = opened.get(name)
        if isinstance(item, h5py.Dataset) and isinstance(name, str) and not name.startswith("#refs#"):
            if item.shape and not h5py.check_ref_dtype(item.dtype) and "MATLAB_empty" not in item.attrs:
                shapes[name] = item.shape
                sizes[len(item)] += item.size
            else:
                shapes[name] = ()

    try:
        with h5py.File(file, "r", locking=False) as opened:
            opened.visititems_links(visit)
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise hr.Error(f"{file} cannot be read as HDF5: {error}") from None
    if not sizes:
        raise hr.Error(f"{file} has no data set with rows of values. It has only: {some(shapes) or 'groups'}")
    named = [shapes[name.strip("/")][0] for name in wanted if name and shapes.get(name.strip("/"))]
    rows = named[0] if named else max(sizes, key=sizes.__getitem__)
    if others := [name for name, shape in shapes.items() if shape[:1] != (rows,)]:
        notes.append(
            f"passing over the data sets that are not {counted(rows, 'row')} of values: {some(others)}. "
            "Name one with --image or --label to read those of its length."
        )
    return [name for name in shapes if name not in others]


def _warn_of_splits(data: Dataset) -> None:
    names = data.classes or ([] if data.format == "images" else map(os.path.basename, data.files))
    found = {match[1].lower(): name for name in names if (match := _SPLITS.search(name))}
    if (
        found.keys() & {"train", "data_batch"}
        and found.keys() & {"test", "val", "eval"}
        and len(data.classes) < 4
    ):
        data.notes.append(f"reading {some(found.values())} together. Name one split to keep them apart.")
