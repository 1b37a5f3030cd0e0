"""Process state that can change a sample. Workers are not forked, so it is sent to them."""

import csv
import fcntl
import multiprocessing
import os
import stat
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

LOW_DESCRIPTORS = 256
"""A worker opens the parent's files under their numbers below this, and keeps its own files above."""

# There is already a worker for each core, so a library's own threads would only get in the way.
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
# Each chunk needs the memory that the last one freed. By default glibc unmaps it, which costs page faults.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
# Otherwise a string's hash, and the order of a set of strings, would depend on the worker.
_ONE_HASH = {"PYTHONHASHSEED": "0"}
# Libraries' global options, with their defaults.
_SWITCHES = {
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): False,
    ("PIL.Image", "MAX_IMAGE_PIXELS"): 1024**3 // 4 // 3,
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"): 1 << 20,
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"): 64 << 20,
}

_number: int | None = None
_mirrored: set[int] = set()


def worker_number() -> int | None:
    """This worker's number in its pool, or None outside a worker."""
    return _number


def become_worker(number: int) -> None:
    global _number
    _number = number


def worker_variables() -> dict[str, str]:
    """The variables that a worker starts with, unless the user has set them otherwise."""
    ours = dict.fromkeys(_ONE_THREAD, "1") | _KEEP_MEMORY | _ONE_HASH
    return {name: os.environ.get(name, value) for name, value in ours.items()}


@dataclass(frozen=True)
class Settings:
    variables: dict[str, str]
    folder: str | None
    """The working folder. It is None for another machine, which also keeps its own variables and path."""
    path: list[str]
    arguments: list[str]
    manager_key: bytes
    switches: dict[tuple[str, str], Any]
    limits: tuple[int, int]
    """The recursion limit, and the limit on a CSV field's size."""
    warning_filters: list[Any] = field(compare=False)  # Libraries add some whenever they are imported.
    dtype: str
    ranks: tuple[int, int] | None

    @classmethod
    def of_this_process(cls, *, local: bool) -> "Settings":
        torch, distributed = sys.modules.get("torch"), sys.modules.get("torch.distributed")
        joined = distributed is not None and distributed.is_available() and distributed.is_initialized()
        return cls(
            (dict(os.environ) if local else _set_since_start()) | worker_variables(),
            os.getcwd() if local else None,
            [folder if local else os.path.abspath(folder) for folder in sys.path],
            list(sys.argv),
            bytes(multiprocessing.current_process().authkey),
            {key: getattr(sys.modules.get(key[0]), key[1], usual) for key, usual in _SWITCHES.items()},
            (sys.getrecursionlimit(), csv.field_size_limit()),
            list(filter(_is_sent, warnings.filters)),
            str(getattr(torch, "get_default_dtype", lambda: "torch.float32")()).removeprefix("torch."),
            (distributed.get_rank(), distributed.get_world_size()) if distributed and joined else None,
        )

    def apply(self) -> None:
        """Set them in a worker. A library is imported only if one of its options is not the default."""
        if self.folder is None:
            sys.path += [folder for folder in self.path if folder not in sys.path]
        else:
            os.chdir(self.folder)
            sys.path[:] = self.path
            for name in os.environ.keys() - self.variables.keys():
                del os.environ[name]
        os.environ.update(self.variables.items() - os.environ.items())
        time.tzset()
        sys.setrecursionlimit(self.limits[0])
        csv.field_size_limit(self.limits[1])
        sys.argv[:] = self.arguments
        multiprocessing.current_process().authkey = self.manager_key
        for (module, name), value in self.switches.items():
            if module in sys.modules or value != _SWITCHES[module, name]:
                setattr(import_module(module), name, value)
        if "torch" in sys.modules or self.dtype != "float32":
            torch = import_module("torch")
            torch.set_default_dtype(getattr(torch, self.dtype))
            if torch.distributed.is_available():
                # A group with no backend answers `get_rank`, as after a fork, and refuses any collective.
                group = self.ranks and torch.distributed.ProcessGroup(
                    torch.distributed.HashStore(), *self.ranks
                )
                torch.distributed.GroupMember.WORLD = group

    def filter_warnings(self) -> None:
        own = [each for each in warnings.filters if not _is_sent(each)]
        warnings.resetwarnings()
        warnings.filters += own + self.warning_filters  # type: ignore[operator]


def _is_sent(warning_filter: Any) -> bool:
    """Filters are sent since they can make warnings errors. Other categories would need heavy imports."""
    return warning_filter[2].__module__.partition(".")[0] in ("builtins", "PIL")


def _set_since_start() -> dict[str, str]:
    """The variables that the program itself has set."""
    with suppress(OSError):
        first = set(os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0"))
        ours = ((name, value) for name, value in os.environ.items() if f"{name}={value}" not in first)
        return {name: value for name, value in ours if not name.startswith(("RAY_", "CUDA_"))}
    return {}


def mirror_descriptors() -> None:
    """Open the files that the parent reads under its numbers, since a Dataset may hold a bare descriptor."""
    while _mirrored:
        with suppress(OSError):
            os.close(_mirrored.pop())
    for number in range(3, LOW_DESCRIPTORS):
        link = f"/proc/{os.getppid()}/fd/{number}"
        with suppress(OSError):
            if stat.S_ISREG(os.stat(link).st_mode) and not os.lstat(link).st_mode & stat.S_IWUSR:
                opened = os.open(link, os.O_RDONLY)
                if opened != number:
                    placed = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, number)
                    os.close(opened)
                    opened = placed
                _mirrored.add(opened) if opened == number else os.close(opened)
