"""Writing OUT: it appears whole or not at all, and never at the cost of the input."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import headrace as hr
from headrace.cli.dataset import Dataset
from headrace.cli.layout import files_of
from headrace.formats.storage.stored import Stored
from headrace.formats.writer import copy_permissions

_WRITTEN_HERE = re.compile(r"(data|lock)\.mdb|part-\d+-of-\d+\.(tfrecord|lmdb|h5)")


def shard_name(index: int, shards: int, suffix: str) -> str:
    """Such as "part-00002-of-00008.h5"."""
    return f"part-{index:05d}-of-{shards:05d}{suffix}"


@contextmanager
def drafting(out: Path, data: Dataset, force: bool, *, over_folder: bool = False) -> Iterator[Path]:
    """A path to write a file or a folder at. It takes the place of `out` if the block ends well.

    Only with `over_folder` may `out` be a folder.
    """
    place = Path(os.path.realpath(out.expanduser()))
    _check(place, data, force, over_folder)
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".draft", ".headrace-", place.parent) as folder:
        new, old = Path(folder, "new"), Path(folder, "old")
        try:
            yield new
        except OSError as error:
            if error.filename is not None:  # The draft's name would mean nothing to the user.
                error.filename = str(error.filename).replace(str(new), str(place))
            raise
        _check(place, data, force, over_folder)  # It may have appeared meanwhile.
        for part in new.iterdir() if new.is_dir() else ():
            copy_permissions(place / part.name, part)
        copy_permissions(place, new)
        try:
            if place.exists() and (place.is_dir() or new.is_dir()):  # Only files replace each other at once.
                place.rename(old)
            new.replace(place)
        finally:
            if old.exists() and not place.exists():
                old.rename(place)


def _check(place: Path, data: Dataset, force: bool, over_folder: bool) -> None:
    if not place.exists():
        return
    if not (place.is_dir() or place.is_file()):
        raise hr.Error(f"{place} is not a file or a folder")
    if place.is_dir() and not over_folder:
        raise hr.Error(f"{place} is a folder, but a file is to be written. Name the file.")
    if os.path.ismount(place):
        raise hr.Error(f"{place} is a mount point, so it cannot be replaced. Choose a new name.")
    doomed = set()
    for path in place.rglob("*") if place.is_dir() else [place]:
        if path != place and not _WRITTEN_HERE.fullmatch(path.name):
            raise hr.Error(
                f"{place} is a folder with other things in it, such as {path.name}. Choose a new name."
            )
        doomed.add(_identity(path))
    if _identity(os.curdir) in {_identity(place), *doomed}:
        raise hr.Error(f"replacing {place} would delete the working directory. Choose a new name.")
    if doomed and not force:
        raise hr.Error(f"{place} exists. Pass --force to replace it.")
    if doomed and not doomed.isdisjoint(filter(None, map(_identity, _inputs(data)))):
        raise hr.Error(f"{place} is being read, so it cannot be replaced. Choose a new name.")


def _inputs(data: Dataset) -> Iterator[str]:
    """Every file that is read."""
    yield from data.files
    yield from data.source.files() if isinstance(data.source, Stored) else files_of(data.source)


def _identity(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None
