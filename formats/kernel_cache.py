"""Compiled kernels in the user's cache folder. One that cannot be loaded is compiled again.

Numba's own cache is not used, for three reasons. It writes beside the source, where its files outlive an
install. It notices edits only in a kernel's own file. And it raises on a full disk or a damaged file.

Each file holds one kernel for one signature: a pickle, led by the SHA-256 of the file's name and that pickle.
"""

import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from headrace.formats.paths import cache_folder

_log = logging.getLogger("headrace")


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _code_version() -> str:
    """A hash of the compilers, and of every file that another file's kernel may take a helper from."""
    folders = (Path(str(files(f"headrace.{package}"))) for package in ("formats", "transforms"))
    paths = (path for folder in folders for path in sorted(folder.rglob("*.py")) if path.is_file())
    sources = [hashlib.sha256(path.read_bytes()).digest() for path in paths]
    if not sources:
        raise FileNotFoundError("headrace is installed without its source files")
    return _hash(sources, sys.version, numba.__version__, llvmlite.__version__, np.__version__)


@contextmanager
def _optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log.info("Compiled kernels cannot be %s: %s", what, error)


_IMPORTED = ""
with _optional("cached"):
    _IMPORTED = _code_version()


def _folder() -> str:
    if chosen := numba.config.CACHE_DIR:
        return os.path.join(chosen, "headrace", "kernels", _IMPORTED)
    return cache_folder("kernels", _IMPORTED)


def _check_writers(descriptor: int) -> None:
    """Loading a kernel runs its code, so nobody but this user and root may have written it."""
    status = os.fstat(descriptor)
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {_folder()}, or to a file in it")


@contextmanager
def _opened_folder() -> Iterator[int]:
    """Files are opened through this descriptor, so that the folder cannot be swapped after its check."""
    folder = os.open(_folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check_writers(folder)
        yield folder
    finally:
        os.close(folder)


def _open(folder: int, name: str, mode: str) -> IO[bytes]:
    return open(name, mode, opener=lambda _, flags: os.open(name, flags, 0o644, dir_fd=folder))


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


class KernelCache(NullCache):  # type: ignore[misc]
    """Numba calls `load_overload` before it compiles `fn`, and `save_overload` afterwards."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._kernel = f"{fn.__module__}.{fn.__qualname__}"
        self._source = ""  # `_code_version` does not cover the file of a kernel in another package.
        with _optional("cached"):
            self._source = _hash(Path(fn.__code__.co_filename).read_bytes())

    def _name(self, signature: Any, context: Any) -> str:
        processor, switches = context.codegen().magic_tuple(), (numba.config.BOUNDSCHECK, numba.config.OPT)
        arguments = getattr(signature, "args", signature)  # A callback's signature has a result too.
        return f"{self._kernel}-{_hash([*map(str, arguments)], processor, switches, self._source)}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        with _optional("loaded"), suppress(FileNotFoundError), _opened_folder() as folder:
            with _open(folder, name := self._name(signature, context), "rb") as file:
                _check_writers(file.fileno())
                checksum, payload = file.read(32), file.read()
            if checksum == _checksum(name, payload):  # Damaged machine code would crash the process.
                context.refresh()
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with _optional("saved"):
            # Addresses are valid only in this process. After an edit, a kernel may be of either version.
            if result.library.has_dynamic_globals or _code_version() != _IMPORTED:
                return
            name, payload = self._name(signature, result.target_context), serialize.dumps(result._reduce())
            os.makedirs(_folder(), 0o755, exist_ok=True)
            with _opened_folder() as folder:
                draft = f"{name}.{uuid.uuid4().hex}"
                try:
                    with _open(folder, draft, "xb") as file:
                        file.writelines([_checksum(name, payload), payload])
                    os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
                finally:
                    with suppress(OSError):
                        os.unlink(draft, dir_fd=folder)
