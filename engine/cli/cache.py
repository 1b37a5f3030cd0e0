"""`headrace cache`: shows and removes disk caches, indexes, local copies and compiled kernels."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.filesize import decimal

import headrace as hr
from headrace.cli import options
from headrace.cli.output import conclude, say
from headrace.formats.paths import cache_folder
from headrace.ops.cache import folders

_CACHE = "cache"
_SHARED = {"indexes": "indexes", "copies/*": "local copy", "kernels": "kernels"}
"""The folders under `cache_folder()`, each of which is made again when it is needed."""
_DAY_SECONDS = 86_400

app = typer.Typer(no_args_is_help=True, help="Show or remove disk caches, indexes and local copies.")

Folders = Annotated[
    list[Path] | None,
    typer.Argument(parser=options.local, metavar="[FOLDER]...", help="Only the caches in these folders."),
]


class _Entry(NamedTuple):
    kind: str
    path: Path
    of: str
    """The pipeline, if it is a cache that says so."""
    size: int
    used: float
    """When a file in it was last written. A run touches a cache's lock when it opens the cache."""

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "path": str(self.path),
            "of": self.of,
            "bytes": self.size,
            "used": self.used,
        }


@app.command("list")
def list_(where: Folders = None, as_json: options.Json = False) -> None:
    """Show what headrace keeps on disk, with its size."""
    _report(_entries(where), "In all", [], as_json)


@app.command()
def clean(
    where: Folders = None,
    everything: Annotated[bool, typer.Option("--all", help="Also remove every disk cache.")] = False,
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Keep what was used or written since then.")
    ] = 0,
    as_json: options.Json = False,
) -> None:
    """Remove the caches in FOLDER, or else the indexes, local copies and compiled kernels."""
    removed, notes, failed = [], [], False
    for entry in _entries(where):
        if older_than and time.time() - entry.used < older_than * _DAY_SECONDS:
            continue
        if entry.kind != _CACHE:
            shutil.rmtree(entry.path, ignore_errors=True)
        elif not (where or everything):  # A cache may have taken hours to fill.
            notes.append(f"the cache {entry.path} is kept. To remove it, name its folder or pass --all")
            continue
        else:
            folders.remove(entry.path)
        if entry.path.exists():
            notes.append(f"{entry.path} is kept, since it is in use or may not be removed")
            failed = True
        else:
            removed.append(entry)
    _report(removed, "Removed", notes, as_json)
    if failed:
        raise typer.Exit(1)


def _report(entries: list[_Entry], title: str, notes: list[str], as_json: bool) -> None:
    total = sum(entry.size for entry in entries)
    if conclude({"entries": [entry.as_json() for entry in entries], "bytes": total}, notes, as_json):
        for entry in entries:  # Not a table, which would fold a path that the user may want to copy.
            day = time.strftime("%Y-%m-%d", time.localtime(entry.used))
            say(f"{decimal(entry.size):>10}  {day}  {entry.kind:<10}  {entry.path}")
            if entry.of:
                say(f"{'':12}{entry.of}")
        say(f"{title}: {decimal(total)}")


def _entries(where: list[Path] | None) -> list[_Entry]:
    """The caches in these folders. Without any, every cache that this user has opened, and what is shared."""
    for folder in where or ():
        if not folder.is_dir():
            raise hr.Error(f"{folder} is not a folder. Give the path that was given to cache().")
    inside = [each for folder in where or () for each in (folder, *folder.iterdir())] or folders.registered()
    found = dict.fromkeys(sorted(each.resolve() for each in inside if _is_cache(each)), _CACHE)
    for pattern, kind in () if where else _SHARED.items():
        found |= dict.fromkeys(sorted(Path(cache_folder()).glob(pattern)), kind)
    counted: set[tuple[int, int]] = set()
    return [_measured(kind, path, counted) for path, kind in found.items()]


def _is_cache(folder: Path) -> bool:
    """A user's own folder is never taken for one, whatever its name."""
    if not re.fullmatch(r"[0-9a-f]{32}(-\d+)?", folder.name) or not os.access(folder, os.R_OK):
        return False
    if "pipeline" in (folders.read_manifest(folder) or ()):
        return True
    names = os.listdir(folder) if folder.is_dir() else []  # The first release wrote no manifest.
    return bool(names) and all(re.fullmatch(r"[0-9a-f]{32}\.(segment|draft)|lock", name) for name in names)


def _measured(kind: str, path: Path, counted: set[tuple[int, int]]) -> _Entry:
    """A file that two caches share by a hard link counts for the first."""
    size, used = 0, 0.0
    for status in _files(path):
        used = max(used, status.st_mtime)
        if (identity := (status.st_dev, status.st_ino)) not in counted:
            size += status.st_size
            if status.st_nlink > 1:
                counted.add(identity)
    pipeline = (folders.read_manifest(path) or {}).get("pipeline", "")
    return _Entry(kind, path, " ".join(str(pipeline).split()), size, used or path.stat().st_mtime)


def _files(folder: Path) -> Iterator[os.stat_result]:
    for place, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # A run has just renamed it.
                yield os.lstat(os.path.join(place, name))
