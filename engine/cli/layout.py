"""Which of the files under some paths are the data, and in what format."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import filterfalse, islice

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.sniff import kind_of
from headrace.cli.text import some
from headrace.formats.detect import IMAGE_EXTENSIONS
from headrace.formats.folders import is_hidden

_SNIFFED = 200  # Of the files with one suffix. The rest are taken to be like most of these.
_FOLDERS_SEEN = 50
_TEXT = {"list", "text"}
_VAGUE = _TEXT | {"empty", "unknown"}
_PAPERWORK = re.compile(r"^(readme|licen[cs]e|notice)|\.(md|json|ya?ml)$", re.IGNORECASE)


def files_of(source: formats.Source) -> Iterator[str]:
    """The file of each sample."""
    return (os.fspath(extent.file) for extent in source.locate(np.arange(len(source))))


def choose(paths: list[str], format: str | None) -> tuple[str, list[str], list[str]]:
    """The format, unless it is given; its files; and the other files."""
    if format == "folder" or (not format and len(paths) == 1 and _has_classes(paths[0])):
        return "folder", paths, []
    files = list(files_of(formats.Files(paths)))
    kinds = _kinds(files)
    format = format or _format_of(some(paths), kinds)
    if format in _TEXT:
        texts = {file for kind in _TEXT for file in kinds.get(kind, ())} or set(files)
        chosen = set(filterfalse(_is_paperwork, texts)) or texts
    else:
        chosen = set(kinds.get(format, files))
    # A shard whose start is damaged shows no format. It must fail when it is read, and not go missing.
    families = set(map(_family, chosen))
    for file in (file for kind in _VAGUE for file in kinds.get(kind, ())):
        if _family(file) in families or (format == "images" and _named_as_image(file)):
            chosen.add(file)
    return format, [file for file in files if file in chosen], [file for file in files if file not in chosen]


def _has_classes(folder: str) -> bool:
    """Whether its first subfolders hold images, with no data of another kind about."""
    found = False
    for parent, folders, names in islice(os.walk(folder, followlinks=True), _FOLDERS_SEEN):
        folders[:] = sorted(filterfalse(is_hidden, folders))
        files = sorted(os.path.join(parent, name) for name in filterfalse(is_hidden, names))
        others = [file for file in files if not _named_as_image(file)]
        kinds = _kinds(others[:_SNIFFED] + files[:1]).keys() - _VAGUE
        if kinds - {"images"}:
            return False
        found |= parent != folder and (len(others) < len(files) or "images" in kinds)
    return found


def _kinds(files: list[str]) -> dict[str, list[str]]:
    seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
    kinds: dict[str, list[str]] = {}
    for file in files:
        votes = seen[_suffix(file) or _family(file)]
        if votes.total() < _SNIFFED:
            votes[kind := kind_of(file)] += 1
        else:
            kind = max(votes, key=votes.__getitem__)
        kinds.setdefault(kind, []).append(file)
    return kinds


def _format_of(where: str, kinds: dict[str, list[str]]) -> str:
    found = kinds.keys() - _VAGUE
    if not found and any(map(_named_as_image, kinds.get("unknown", []) + kinds.get("empty", []))):
        return "images"
    if not found and "unknown" not in kinds:
        texts = kinds.keys() & _TEXT
        found = {kind for kind in texts if not all(map(_is_paperwork, kinds[kind]))} or texts
    if len(found) == 1:
        return found.pop()
    listed = "; ".join(
        f"{kind} ({some(map(os.path.basename, kinds[kind]), 2)})" for kind in sorted(found or kinds)
    )
    if found:
        raise hr.Error(f"{where} has several formats: {listed}. Choose one with --format, or name its files.")
    raise hr.Error(
        f"{where}: no known format was found, only {listed}. If it is damaged, name its format with --format."
    )


def _suffix(file: str) -> str:
    return re.sub(r"\d+", "0", os.path.splitext(file)[1].lower())


def _family(file: str) -> str:
    """What the names of a set's shards have in common."""
    suffix = _suffix(file)
    return (
        suffix if suffix not in ("", ".gz", ".txt", ".json") else re.sub(r"\d+", "0", os.path.basename(file))
    )


def _is_paperwork(file: str) -> bool:
    return _PAPERWORK.search(os.path.basename(file)) is not None


def _named_as_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_EXTENSIONS)
