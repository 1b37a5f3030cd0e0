"""What a workload's file declares, and how it is found."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

BENCHMARKS = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace-benchmarks"
CHECKED_BATCHES = 2

Role = Literal["headrace", "peer", "variant", "limit", "probe"]
F = TypeVar("F", bound=Callable[..., Any])


class NoWorkloadError(Exception):
    """A file cannot be loaded as a workload."""


def cores() -> int:
    """The number of cores this measurement is pinned to. Every contender sizes itself by it."""
    return len(os.sched_getaffinity(0))


class Data(NamedTuple):
    """Where a workload's input lies, and what the table says about it."""

    path: Path = Path()
    note: str = ""


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Fill a folder under another name, so that an interrupted build is never taken for a whole one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        folder = Path(scratch, path.name)
        folder.mkdir()
        yield folder
        folder.rename(path)


def _files(path: Path) -> list[Path]:
    """The file, or the files at any depth of the folder. Links to folders are not followed."""
    return [each for each in [path, *path.rglob("*")] if each.is_file()]


def warm(folder: Path) -> int:
    """Read the folder's files, or one file, into the page cache, and return their bytes."""
    statuses = {path: os.stat(path) for path in _files(folder)}
    for path in {status.st_ino: path for path, status in statuses.items()}.values():  # Once for hard links.
        with open(path, "rb") as file:
            while file.read(2**20):
                pass
    return sum(status.st_size for status in statuses.values())


def evict(folder: Path) -> None:
    """Drop the folder's files, and no others, from the page cache."""
    for path in _files(folder):
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # A page that is not yet written cannot be evicted.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class Entry:
    """One row of a table."""

    name: str
    role: Role
    function: Callable[..., Any]
    environment: str | None = None  # None is the interpreter that runs the harness.
    unit: str = "items/s"


@dataclass
class Workload:
    """One job, and the contenders that do it.

    A contender is a function from the data's path to an endless iterable of batches, each an array, or a
    mapping or tuple of arrays. It imports its library itself, because no environment has them all.
    """

    description: str
    # Gets the data's path and a contender's first batches, joined in NumPy. Raises if they are wrong.
    check: Callable[[Path, Any], None] | None = None
    # A further check of headrace alone, for a job whose random output has no exact reference.
    check_headrace: Callable[[Path], None] | None = None
    data: Callable[..., Data] = Data
    scalable: bool = False  # `data` takes the value of --scale.
    gpu: bool = False  # It runs only when it is named.
    group: str | None = None  # A name that runs it together with others.
    checked_batches: int = CHECKED_BATCHES
    stretch: float = 1  # Lengthens the timed window, where it would hold only a few batches.
    evict_every: int | None = None  # Items after which the data's files leave the page cache again.
    entries: dict[str, Entry] = field(default_factory=dict, init=False)

    def headrace(self, function: F) -> F:
        return self._add("headrace", "headrace")(function)

    def peer(self, name: str, environment: str | None = None) -> Callable[[F], F]:
        """Add a peer. Its environment, by default its name, is "caffe" or a key of `PACKAGES`."""
        return self._add(name, "peer", environment=environment or name)

    def variant(self, name: str) -> Callable[[F], F]:
        """Add another form of headrace. It is measured like a peer, but is never the fastest peer."""
        return self._add(name, "variant")

    def limit(self, function: F) -> F:
        """Add the bare computation for one core. The harness runs a copy on each and adds up the rates."""
        return self._add("limit", "limit")(function)

    def probe(self, name: str, unit: str) -> Callable[[F], F]:
        """Add a figure that is not a rate: `function(path, seconds)` measures and returns it."""
        return self._add(name, "probe", unit=unit)

    def _add(self, name: str, role: Role, **details: str) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.entries[name] = Entry(name, role, function, **details)
            return function

        return register


def names() -> list[str]:
    return sorted(file.stem.replace("_", "-") for file in (BENCHMARKS / "workloads").glob("[!_.]*.py"))


def groups() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names():
        if group := load(name).group:
            found.setdefault(group, []).append(name)
    return found


def title(name: str) -> str:
    """What a workload's results are called."""
    return Path(name).stem.replace("_", "-")


def load(name: str) -> Workload:
    """`name` is one of `names()`, or the path of a `.py` file in any folder."""
    module = _module_at(Path(name)) if name.endswith(".py") else f"workloads.{name.replace('-', '_')}"
    workload = getattr(importlib.import_module(module), "workload", None)
    if not isinstance(workload, Workload):
        raise NoWorkloadError(f"{name} does not define `workload = Workload(...)`")
    return workload


def _module_at(file: Path) -> str:
    """Make the file importable by name, as workers need it to be, and with it the modules beside it."""
    if not (file := file.resolve()).is_file():
        raise NoWorkloadError(f"there is no file {file}")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # Last, so that nothing in the folder hides a library.
    found = None if "." in file.stem else importlib.util.find_spec(file.stem)
    if found is None or found.origin is None or Path(found.origin).resolve() != file:
        raise NoWorkloadError(f"`import {file.stem}` does not give {file}. Rename the file")
    return file.stem
