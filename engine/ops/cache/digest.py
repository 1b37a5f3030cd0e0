"""A digest of data and of code, which names a disk cache. Unlike a pickle, it is the same in any process."""

import argparse
import copyreg
import dataclasses
import dis
import functools
import hashlib
import inspect
import os
import random
import sys
import sysconfig
import types
from collections import Counter
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.dependencies import is_generator
from headrace.formats.access import FileAccess
from headrace.formats.indexed import Index
from headrace.formats.source import Source, overrides
from headrace.formats.storage.blocks import BlockCache
from headrace.plan.recipe import Seed
from headrace.runtime.chunk import is_tensor

_PLAIN = (type(None), type(...), bool, int, float, complex, str, range)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})  # The user's and the system's too.
_GLOBAL_GENERATORS = tuple(getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
_DATED_SAMPLES = 10_000
_MANY_VALUES = 64
# Attributes of libraries' classes that differ between equal runs: a table in a set's order, the last call's
# parameters, a table of open file systems, and how far the last pass has read.
_VOLATILE = {
    ("albumentations", "BasicTransform"): ("_key2func", "params"),
    ("datasets", "IterableDataset"): ("_IterableDataset__hffs_cache", "_state_dict"),
    ("datasets", "_BaseExamplesIterable"): ("_state_dict",),
}
# Attributes that our classes have gained since the first release, whose names for caches are without them.
_SINCE_RELEASE: dict[tuple[str, str], tuple[str, ...]] = {("headrace", "Repeat"): ("renumbered", "if_empty")}

Kind = Literal["exact", "outline", "release"]
"""An outline has the user's functions and classes by name, so it stays when they are edited. The first
release's names have the seeds, and the dates of some files."""


class Dates(NamedTuple):
    """In a cache's key, the place where the first release had the dates of a source's files."""

    source: Any


def digest(value: Any, kind: Kind = "exact") -> str:
    """The user's functions and classes count by their code and all it refers to; installed ones by name."""
    return Walk(value, kind).digest


class Walk:
    """Computes a digest, and notes what it meets on the way."""

    def __init__(self, value: Any, kind: Kind = "exact") -> None:
        self.sources: dict[int, Source] = {}
        self.visits: Counter[int] = Counter()
        """How often it met each source, by its `id`."""
        self.globals: set[int] = set()
        """The `id` of each global's value that the digest covers."""
        self.mapped: set[str] = set()
        """The files of the memory-mapped arrays, whose contents the digest does not cover."""
        self._kind, self._hash = kind, hashlib.sha256()
        self._open: dict[int, int] = {}  # What we are inside, by depth, so that a cycle ends.
        self.add(value)
        self.digest = self._hash.hexdigest()[:32]

    def _write(self, *words: object) -> None:
        self._hash.update(ascii(words).encode())

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self._write(value)
        elif type(value) is Seed:
            self._write(int(value) if self._kind == "release" else "seed")
        elif type(value) is Dates:
            self._write(_dates(value.source) if self._kind == "release" else "")
        elif self._kind != "release" and _is_plain_table(value):
            self._write(value)
        elif type(value) in (bytes, bytearray):
            self._write("bytes", len(value))
            self._hash.update(value)
        elif any(value is generator for generator in _GLOBAL_GENERATORS):
            self._write("global", type(value).__name__)  # It is seeded for each sample.
        elif id(value) in self._open:
            self._write("cycle", self._open[id(value)])
        else:
            self._open[id(value)] = len(self._open)
            parts = self._parts(value)
            self._write(type(value).__name__, len(parts))
            for part in parts:
                self.add(part)
            del self._open[id(value)]

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(digest(each, self._kind) for each in value)
        if isinstance(value, np.ndarray | np.generic):
            return self._array_parts(value)
        if is_tensor(type(value)):
            return _tensor_parts(value.detach().cpu())
        if self._kind != "release" and is_generator(type(value)):  # The pipeline's seed replaces its state.
            return [type(value), type(getattr(value, "bit_generator", None))]
        if isinstance(value, Source):
            self.sources[id(value)] = value
            self.visits[id(value)] += 1
        if isinstance(value, Index):  # It follows from the files, and grows as they are read.
            return []
        if isinstance(value, BlockCache):  # How many lanes it serves bears on no sample.
            return [BlockCache, ()]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property | functools.cached_property):
            return [getattr(value, "fget", None) or getattr(value, "func", None)]
        if isinstance(value, type | types.FunctionType):
            if _is_installed(value.__module__) and not getattr(value, "__closure__", None):
                # Ours count by name alone, so that a cache outlives a move of their modules.
                module = "headrace" if value.__module__.startswith("headrace.") else value.__module__
                return [module, value.__qualname__]
            if self._kind == "outline":
                return [
                    value.__module__,
                    value.__qualname__,
                    [] if isinstance(value, type) else _cells(value),
                ]
            return _class_parts(value) if isinstance(value, type) else self._function_parts(value)
        # Such as `lru_cache`. A partial, or a wrapper of the user's, has more to it than what it wraps.
        adds_nothing = _is_installed(type(value).__module__) and not isinstance(value, functools.partial)
        if adds_nothing and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        registered = copyreg.dispatch_table.get(type(value))  # As for a compiled pattern, or a ufunc.
        reduced: Any = registered(value) if registered else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__module__", None)]
        if len(reduced) > 2 and type(state := reduced[2]) is dict:
            kept = {name: part for name, part in state.items() if _counts(value, name, part)}
            omitted = _SINCE_RELEASE if self._kind == "release" else _VOLATILE
            for base in type(value).__mro__:
                for name in omitted.get((str(base.__module__).partition(".")[0], base.__name__), ()):
                    kept.pop(name, None)
            reduced = (*reduced[:2], kept, *reduced[3:])
        return [list(part) if hasattr(part, "__next__") else part for part in reduced]

    def _function_parts(self, fn: types.FunctionType) -> list[Any]:
        if _is_installed(fn.__module__):  # A closure that a library made.
            return [fn.__qualname__, _cells(fn)]
        names = sorted(_names(fn.__code__))
        used = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
        through = _members([*used.values(), *_cells(fn)], names, set())
        self.globals.update(map(id, [*used.values(), *through]))
        cells = _named_cells(fn)
        for values in (used, cells) if self._kind != "release" else ():
            values.update({name: _settings_read(fn.__code__, name, each) for name, each in values.items()})
        return [fn.__code__, fn.__defaults__, fn.__kwdefaults__, list(cells.values()), used, through]

    def _array_parts(self, array: Any) -> Any:
        if hasattr(array, "filled"):  # A masked array.
            return [array.data, array.mask, array.fill_value]
        if array.dtype.hasobject:
            return [array.tolist()]
        if isinstance(array, np.memmap) and array.filename and array.base is getattr(array, "_mmap", None):
            self.mapped.add(path := str(array.filename))  # The file may be far too large to read.
            date = [os.stat(path).st_mtime_ns] if self._kind == "release" else []
            return [str(array.dtype), array.shape, array.strides, array.offset, path, *date]
        self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return [str(array.dtype), array.shape]


def _is_plain_table(value: Any) -> bool:
    """Whether it is a long list of values or of flat records, whose `repr` is quicker than a walk."""
    if type(value) not in (list, tuple) or len(value) < _MANY_VALUES:
        return False
    if (kinds := set(map(type, value))) <= {list, tuple}:
        kinds = set(map(type, chain.from_iterable(value)))
    elif kinds == {dict}:
        kinds = set(map(type, chain.from_iterable(chain(value, map(dict.values, value)))))
    return all(kind in _PLAIN or issubclass(kind, PurePath) for kind in kinds)


def _tensor_parts(tensor: Any) -> list[Any]:
    try:
        return [tensor.numpy()]
    except TypeError:  # The tensor is sparse, or NumPy lacks its dtype.
        if str(tensor.layout) != "torch.strided":
            entries = tensor.to_sparse().coalesce()
            return [tuple(tensor.shape), entries.indices(), entries.values()]
        data = tensor.contiguous().reshape(-1).view(sys.modules["torch"].uint8)
        return [str(tensor.dtype), tuple(tensor.shape), data]


def _dates(source: Any) -> str:
    """A fingerprint, and the dates of the files: of a large source, those of evenly spaced samples."""
    if not isinstance(source, Source):
        return ""
    files: Any = source.data_files()
    if not overrides(source, "data_files"):
        ids = np.arange(0, len(source), len(source) // _DATED_SAMPLES + 1)
        files = dict.fromkeys(file for file, _, _ in source.locate(ids))
    dates = source._file_access.dates(files) if (files := list(files)) else []
    return " ".join([source.fingerprint(), *dates])


def _counts(owner: Any, name: str, value: Any) -> bool:
    if isinstance(value, FileAccess) or (name == "storage_options" and isinstance(owner, Source)):
        return False  # Credentials change, and the data does not.
    # What a cached property has stored depends on whether anyone has looked at it yet.
    return not isinstance(getattr(type(owner), name, None), functools.cached_property)


def _is_installed(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    path = getattr(sys.modules[module], "__file__", None)
    if module.partition(".")[0] == "headrace" or path is None:
        return True
    return path.startswith(_INSTALLED) or not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def _class_parts(kind: type) -> list[Any]:
    # Of what Python and its libraries add under dunder and other private names, only functions count.
    members = {
        name: member
        for name, member in vars(kind).items()
        if (isinstance(member, types.FunctionType) and not name.startswith("__annotate"))  # From Python 3.14.
        or not (name.startswith(("__", "_abc_")) or type(member).__name__.endswith(("_descriptor", "getter")))
    }
    return [kind.__qualname__, kind.__bases__, members]


def _members(values: list[Any], names: list[str], seen: set[str]) -> list[Any]:
    """For `project.helpers.resize(...)`: what the names find in the user's modules among `values`."""
    found = []
    for module in (value for value in values if isinstance(value, types.ModuleType)):
        if module.__name__ not in seen and not _is_installed(module.__name__):
            seen.add(module.__name__)
            members = [vars(module)[name] for name in names if name in vars(module)]
            found += members + _members(members, names, seen)
    return found


def _cells(fn: types.FunctionType) -> list[Any]:
    return list(_named_cells(fn).values())


def _named_cells(fn: types.FunctionType) -> dict[str, Any]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _settings_read(code: types.CodeType, name: str, value: Any) -> Any:
    """Of an object such as `args`, only the fields that the code reads, if the code does no more with it.

    The other fields, such as the run's name and seed, would give each run a cache of its own.
    """
    kind = type(value)
    if kind in (argparse.Namespace, types.SimpleNamespace) or dataclasses.is_dataclass(kind):
        read, fields = set(_attributes_read(code, name)), getattr(value, "__dict__", {})
        # A method or a property may read any field.
        if all(each in fields and inspect.getattr_static(value, each) is fields[each] for each in read):
            return {each: fields[each] for each in sorted(read)}
    return value


def _attributes_read(code: types.CodeType, name: str) -> Iterator[str]:
    """For each use of a variable, the attribute that is read from it, or "" for any other use."""
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for step, following in pairwise(steps):
        names = step.argval if type(step.argval) is tuple else (step.argval,)
        if step.opcode not in dis.hasconst and not step.opname.endswith("_ATTR") and name in map(str, names):
            is_read = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and following.opname == "LOAD_ATTR"
            yield following.argval if is_read else ""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _attributes_read(constant, name)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
