"""Finds what the user's code depends on: the globals that it reads, and the objects that it holds.

The result decides what is sent to workers, which generators are seeded, whether anything has changed
between two epochs, and whether a disk cache is stale.
"""

import asyncio
import datetime
import dis
import functools
import gc
import importlib.util
import io
import json
import logging
import operator
import os
import random
import sys
import sysconfig
import threading
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, compress, filterfalse, repeat
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from headrace.formats.access import FileAccess
from headrace.formats.indexed import Index
from headrace.formats.remote.waiting import Waits
from headrace.formats.source import promises
from headrace.formats.storage.blocks import BlockCache
from headrace.memory.region import Bytes, FileMaps, Span, span_of
from headrace.runtime.chunk import is_tensor
from headrace.runtime.witness import Witness

Global = tuple[str, str]
"""The name of a module, and a name in it."""

VALUES = (type(None), int, float, complex, str, bytes, range, np.generic, PurePath, datetime.date)
"""Immutable types that hold nothing mutable."""

CACHED = type(functools.cache(abs))

_MANY_OBJECTS, _SAMPLE_SIZE = 10_000, 64
_MAX_CALLS = 128  # A larger `lru_cache` probably holds samples, which a worker can make again.
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
# These refer to much of the process, and to nothing that affects a sample.
_NOT_FOLLOWED = (
    logging.Filterer,
    threading.Thread,
    asyncio.AbstractEventLoop,
    types.FrameType,
    Waits,
    Witness,
)
_FILE_CACHES = (FileAccess, Index, BlockCache)  # Our caches inside a user's source, which grow as it reads.
_OWN_RUNS = frozenset({"headrace.pipeline", "headrace.loader", "headrace.run"})
_REFLECTION = frozenset({"globals", "eval", "exec", "vars", "dir", "getattr"})
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


def namespace_of(owner: Any) -> dict[str, Any]:
    """Like `vars`, but it does not make a lazy module load, or a proxy forward the call."""
    namespace: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return namespace


def is_module(value: Any) -> TypeGuard[types.ModuleType]:
    """Whether `value` really is a module. `isinstance` also accepts proxies and cffi's libraries."""
    return issubclass(type(value), types.ModuleType)


def is_users(module: Any) -> bool:
    """Whether a module is the script, or part of the user's project, and not a library."""
    if not is_module(module):
        return False
    namespace = namespace_of(module)
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return True
    if isinstance(file := namespace.get("__file__"), str):
        return file.endswith(".py") and is_users_file(name, file)
    if (spec := namespace.get("__spec__")) is None:  # The module was made by `ModuleType(name)`.
        return type(module) is types.ModuleType and "." not in name and not name.startswith("_")
    return any(is_users_file(name, folder) for folder in spec.submodule_search_locations or ())


@functools.cache
def is_users_file(module: str, path: str) -> bool:
    package, parts = module.partition(".")[0], path.split(os.sep)
    if package == "headrace":
        return False
    if folders := [at for at, part in enumerate(parts) if part in _PACKAGE_FOLDERS]:
        return package in _installed_from_folders(os.sep.join(parts[: folders[-1] + 1]))
    return not path.startswith(_LIBRARY_FOLDERS)


def package_at(path: str) -> str | None:
    """The top-level package that a file belongs to, if the file is a library's or Python's own."""
    parts = path.split(os.sep)
    if folders := [at for at, part in enumerate(parts[:-1]) if part in _PACKAGE_FOLDERS]:
        return parts[folders[-1] + 1].partition(".")[0]
    for folder in _LIBRARY_FOLDERS:
        if path.startswith(folder):
            return path.removeprefix(folder).partition(os.sep)[0].partition(".")[0]
    return None


@functools.cache
def _installed_from_folders(site: str) -> set[str]:
    """The packages in `site` that were installed by `pip install .`, and so are the user's own."""
    packages: set[str] = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError):
            by_conda = origin.with_name("INSTALLER").read_text().strip() == "conda"
            if "dir_info" in json.loads(origin.read_bytes()) and not by_conda:
                files = origin.with_name("RECORD").read_text().splitlines()
                packages |= {file.partition("/")[0].partition(".")[0] for file in files}
    return packages


def home_of(function: types.FunctionType) -> types.ModuleType | None:
    """The module whose globals a function reads."""
    module = sys.modules.get(function.__globals__.get("__name__"))  # type: ignore[arg-type]
    is_home = is_module(module) and namespace_of(module) is function.__globals__
    return module if is_home else None


def is_users_class(kind: type) -> bool:
    if not isinstance(kind.__module__, str):  # A library made the class at run time, as protobuf does.
        return False
    module = sys.modules.get(kind.__module__)
    return bool(kind.__flags__ & 1 << 9) and (module is None or is_users(module))  # Bit 9 marks a heap type.


def is_users_cache(value: Any) -> bool:
    return type(value) is CACHED and is_users(sys.modules.get(value.__module__))


class Names(NamedTuple):
    """The names that a code object uses, including those in its nested functions."""

    globals: tuple[str, ...]
    stored: frozenset[str]
    every: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: types.CodeType) -> Names:
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    used = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")]
    stored = frozenset(step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR"))
    imports = [
        "." * steps[at - 2].argval + step.argval
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    return Names(
        tuple(dict.fromkeys(chain(used, *(names.globals for names in inner)))),
        stored.union(*(names.stored for names in inner)),
        tuple(dict.fromkeys(chain(code.co_names, *(names.every for names in inner)))),
        tuple(chain(imports, *(names.imports for names in inner))),
    )


def globals_read(function: types.FunctionType) -> dict[str, Any]:
    names, namespace = names_in(function.__code__).globals, function.__globals__
    if {"globals", "eval", "exec"}.intersection(names).difference(namespace):
        names = (*names, *(name for name in list(namespace) if not name.startswith("_")))
    return {name: namespace[name] for name in names if name in namespace}


def cached_calls(cache: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """The arguments, keywords and result of each call that a `functools.lru_cache` remembers."""
    size, parameters = cache.cache_info().currsize, cache.cache_parameters()
    if not 0 < size <= _MAX_CALLS:
        return []
    # The cache refers to its type, and then to a dict or, if bounded, to each entry's key, result and type.
    _, *parts = gc.get_referents(cache)
    unbounded = parameters["maxsize"] is None
    entries = list(parts[0].items()) if unbounded else [parts[at : at + 2] for at in range(0, 3 * size, 3)]
    separator = next(part for part in reversed(parts) if type(part) is object)
    calls = []
    for key, result in entries:
        # A key is the arguments, a separator, each keyword and its value, and then any types.
        key = key if type(key) is tuple else (key,)
        typed = parameters["typed"]
        count = next((at for at, part in enumerate(key) if part is separator), len(key) // (1 + typed))
        named = key[count + 1 : len(key) - typed * (count + (len(key) - 2 * count) // 3)]
        calls.append((key[:count], dict(zip(named[::2], named[1::2], strict=True)), result))
    return calls


def global_generators() -> list[Any]:
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [random.random.__self__, np.random.rand.__self__, torch]  # type: ignore[attr-defined]


class Dependencies:
    """Every object that can be reached from some roots, except through libraries' code.

    The search calls none of the user's code. It is breadth-first and handles each type in bulk, so a list of
    a million paths takes a fraction of a second.
    """

    def __init__(self, *roots: Any, names: Iterable[Global] = (), watch: bool = False) -> None:
        """Search from `roots` and the globals in `names`. With `watch`, keep what `changed` needs."""
        self.globals: dict[Global, Any] = {}
        self.patches: dict[tuple[Any, str], types.FunctionType] = {}
        """The user's functions that have been put in a library's module or class."""
        self.libraries: dict[str, None] = {}
        """Submodules that the code uses as attributes, and which a worker must therefore import."""
        self.stored: set[str] = set()
        """The globals and attributes that the code assigns."""
        self.mentions: dict[str, None] = {}
        """Every global and attribute that the code names."""
        self.kinds: set[type] = set()
        self.modules: set[str] = set()
        """The modules that the code holds, and those of the functions and classes from libraries."""
        self.homes: set[str] = set()
        """The modules that define the user's functions and classes."""
        self.imports: set[str] = set()
        """The modules that the user's functions import in their bodies, whether or not they are loaded."""
        self.generators: list[Any] = []
        """The random generators that are held, other than the global ones."""
        self.namespaces: list[Mapping[str, Any]] = []
        """The attributes of the user's classes and objects, except for types with very many objects."""
        self.caches: list[Any] = []
        self.shared = False
        """Whether some of the state is shared with other processes, and so may change at any time."""
        self._roots, self._names, self._watch = roots, list(names), watch
        self._levels: list[list[Any]] = []
        self._stamps: list[Any] = []
        self._maps = FileMaps()
        self._modules: list[tuple[types.ModuleType, set[str]]] = []  # With the names that were followed.
        modules = filter(is_module, list(sys.modules.values()))
        self._seen = {id(sys.modules), *map(id, map(namespace_of, modules)), *map(id, global_generators())}
        level = [*roots, *(self._global(sys.modules[module], name) for module, name in self._names)]
        while level:
            self._levels.append(level)
            level = self._children(level) or list(self._module_members())
        del self._seen
        if not watch:
            self._levels.clear()

    def changed(self) -> bool:
        """Search again, and return whether anything differs."""
        now = Dependencies(*self._roots, names=self._names, watch=True)
        same_shape = now._stamps == self._stamps and [*map(len, now._levels)] == [*map(len, self._levels)]
        return not same_shape or not all(map(_are_equal, now._levels, self._levels))

    def _children(self, level: list[Any]) -> list[Any]:
        children: list[Any] = []
        for kind, group in _by_type(level).items():
            # Records hold only plain values, and adding them all to `_seen` would take most of the time.
            if not _are_records(group):
                fresh = dict(zip(map(id, group), group, strict=True))
                for known in self._seen.intersection(fresh):
                    del fresh[known]
                self._seen.update(fresh)
                group = list(fresh.values())
            if group:
                self.kinds.add(kind)
                children += self._parts(kind, group)
        return children

    def _parts(self, kind: type, values: list[Any]) -> Iterable[Any]:
        if (
            issubclass(kind, _NOT_FOLLOWED + _FILE_CACHES)
            or kind.__module__ in _OWN_RUNS
            or (promises(kind, "immutable") and not is_users_class(kind))  # Only its indexes would differ.
        ):
            return ()
        if issubclass(kind, types.ModuleType):
            self._modules += [(module, set()) for module in values]
            self.modules.update(str(namespace_of(module).get("__name__")) for module in values)
            return ()
        if kind is types.FunctionType:
            return list(chain.from_iterable(map(self._function_parts, values)))
        if issubclass(kind, type):
            return list(chain.from_iterable(map(self._class_parts, values)))
        if kind is types.BuiltinFunctionType:
            self.modules.update(str(function.__module__) for function in values)
        if is_generator(kind):
            self.generators += values
            return ()
        if issubclass(kind, np.random.BitGenerator):
            self.generators += map(np.random.Generator, values)
            return ()
        if kind is CACHED:
            return list(chain.from_iterable(map(self._cache_parts, values)))
        if kind in (list, tuple, dict):
            self._stamps.append(list(map(len, values)) if self._watch else None)
            return chain.from_iterable(chain(values, map(dict.values, values)) if kind is dict else values)
        return self._object_parts(kind, values)

    def _object_parts(self, kind: type, values: list[Any]) -> Iterable[Any]:
        namespaces: list[dict[str, Any]] = []
        # Reading `__dict__` also makes Python create it, so `get_referents` gives the same in each search.
        with suppress(AttributeError, TypeError):
            namespaces = list(map(object.__getattribute__, values, repeat("__dict__")))
        wraps = namespaces and all(map(operator.contains, namespaces, repeat("__wrapped__")))
        if is_users_class(kind):
            self.namespaces += namespaces if len(values) <= _SAMPLE_SIZE else ()
        elif wraps and kind is not functools.partial:
            return [namespace["__wrapped__"] for namespace in namespaces]  # Skip a JIT's own state.
        parts = [kind, *gc.get_referents(*values)]
        if issubclass(kind, dict):
            parts += chain.from_iterable(map(dict.keys, values))
        if issubclass(kind, np.ndarray):
            parts += chain.from_iterable(array.flat for array in values if array.dtype == object)
        if self._watch and (stamp := self._stamper(kind, values[0])):
            self._stamps.append(list(map(stamp, values)))
        return parts

    def _class_parts(self, kind: type) -> Iterator[Any]:
        yield from kind.__bases__
        if not is_users_class(kind):
            self.modules.add(str(kind.__module__))
            ours = str(kind.__module__).startswith("headrace.")
            for name, member in () if ours else list(vars(kind).items()):
                # A library's class may hold one generator for all its objects, as MONAI's transforms do.
                if is_generator(type(member)) or self._note_patch(kind, name, member):
                    yield member
            return
        self.homes.add(kind.__module__)
        self.namespaces.append(vars(kind))
        for name, member in list(vars(kind).items()):
            # Python itself adds data under such names, for example on the first pickling.
            if not name.startswith(("__", "_abc_")) or callable(member) or isinstance(member, classmethod):
                yield from (name, member)

    def _cache_parts(self, cache: Any) -> Iterator[Any]:
        yield cache.__wrapped__
        if is_users_cache(cache):
            self.caches.append(cache)
            yield from (result for _, _, result in cached_calls(cache))

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        yield from (*(function.__closure__ or ()), vars(function))
        if (home := home_of(function)) is not None and not is_users(home):
            self.modules.add(home.__name__)
            return
        names, read = names_in(function.__code__), globals_read(function)
        self.mentions |= dict.fromkeys(names.every)
        self.stored |= names.stored
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__, *read.values())
        if home is not None:
            self.homes.add(home.__name__)
            self.globals |= {(home.__name__, name): value for name, value in read.items()}
        modules = [*read.values(), *(imported := list(self._imported(function, names.imports)))]
        yield from imported
        for module in filter(is_users, modules if _REFLECTION.intersection(names.globals) else ()):
            yield from (self._global(module, name) for name in list(vars(module)) if not name.startswith("_"))

    def _imported(self, function: types.FunctionType, imports: Iterable[str]) -> Iterator[types.ModuleType]:
        """The user's modules that a function imports in its body, as far as they are loaded."""
        for name in imports:
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            self.imports.add(name)
            if name.partition(".")[0] == "torch" and "torch" in sys.modules:
                self.libraries["torch"] = None  # A worker must import it before the call, to seed it.
            while name:
                if is_users(module := sys.modules.get(name)):
                    yield module  # type: ignore[misc]
                name = name.rpartition(".")[0]

    def _module_members(self) -> Iterator[Any]:
        """The members of the modules found whose names the code mentions, as in `settings.SIZE`."""
        for module, taken in self._modules:
            namespace, is_users_module = namespace_of(module), is_users(module)
            owner = namespace.get("__name__")
            for name in filterfalse(taken.__contains__, filter(namespace.__contains__, self.mentions)):
                taken.add(name)
                value, dotted = namespace[name], f"{owner}.{name}"
                if is_users_module:
                    yield from () if name.startswith("__") else [self._global(module, name)]
                elif sys.modules.get(dotted, ()) is value:
                    self.libraries[dotted] = None
                    yield value
                elif issubclass(type(value), type) or self._note_patch(module, name, value):
                    yield value

    def _note_patch(self, owner: Any, name: str, value: Any) -> bool:
        if is_patch := type(value) is types.FunctionType and is_users(home_of(value)):
            self.patches[owner, name] = value
        return is_patch

    def _global(self, module: types.ModuleType, name: str) -> Any:
        namespace = namespace_of(module)
        return self.globals.setdefault((namespace["__name__"], name), namespace.get(name))

    def _stamper(self, kind: type, example: Any) -> Any:
        """A function that summarises the state which references do not show, such as an array's bytes."""
        library = str(kind.__module__).partition(".")[0]
        if any(base.__name__ == "BaseProxy" for base in kind.__mro__):  # From a multiprocessing.Manager.
            self.shared = True
        elif base := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
            return base.__len__
        elif issubclass(kind, np.ndarray):
            return self._array_stamp
        elif is_tensor(kind):
            return self._tensor_stamp
        elif issubclass(kind, io.FileIO):
            return lambda file: file.closed or not file.readable() or file_mark(file.fileno())
        elif library == "h5py" and hasattr(kind, "file"):
            return lambda node: bool(node) and self._hdf5_stamp(node.file)
        elif kind is getattr(sys.modules.get("lmdb"), "Environment", None):
            return _lmdb_stamp
        elif library == "tokenizers" and hasattr(kind, "to_str"):
            return _tokenizer_stamp
        elif library != "pyarrow" and self._buffer_stamp(example) is not None:
            return self._buffer_stamp
        return None

    def _array_stamp(self, array: Any) -> Any:
        own = array.base is None and array.flags.c_contiguous and array.dtype.kind in "buif"
        contents = _checksum(array) if own else self._bytes_stamp(span_of(np.asarray(array)))
        return array.shape, array.strides, array.dtype, contents

    def _tensor_stamp(self, tensor: Any) -> Any:
        if (
            not tensor.is_cpu
            or tensor.is_nested
            or str(tensor.layout) != "torch.strided"
            or not tensor.numel()
        ):
            return tensor.is_inference() or tensor._version
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        data = np.asarray(Span(tensor, tensor.data_ptr(), (last + 1) * tensor.element_size()))
        # The first bytes are compared even in shared memory, because each copy of a Hugging Face stream
        # moves its epoch to shared memory of its own.
        return tensor.shape, tensor.stride(), self._bytes_stamp(data), data[:8].tobytes()

    def _buffer_stamp(self, value: Any) -> Any:
        with suppress(TypeError, ValueError, BufferError):
            return self._bytes_stamp(np.frombuffer(value, np.uint8))
        return None

    def _bytes_stamp(self, data: Bytes) -> Any:
        if (mapped := self._maps.behind(data)) is None:
            return _checksum(data)
        self.shared |= mapped.mode == "r+"
        return mapped.mode == "r+" or file_mark(mapped.path)

    def _hdf5_stamp(self, file: Any) -> Any:
        self.shared |= file.mode != "r"
        return object() if file.mode != "r" else file.driver == "sec2" and file_mark(file.id.get_vfd_handle())


def _by_type(values: list[Any]) -> dict[type, list[Any]]:
    """The values grouped by type, without those of the immutable types in `VALUES`."""
    every = set(map(type, values))
    wanted = {kind for kind in every if not issubclass(kind, VALUES)}
    if len(every) == 1:
        return dict.fromkeys(wanted, values)
    groups: dict[type, list[Any]] = defaultdict(list)
    for value in compress(values, map(wanted.__contains__, map(type, values))) if wanted else ():
        groups[type(value)].append(value)
    return groups


def _are_records(group: list[Any]) -> bool:
    """Whether `group` seems, from a sample, to be many distinct objects that hold a few plain values."""
    if len(group) < _MANY_OBJECTS:
        return False
    sample = group[:: len(group) // _SAMPLE_SIZE]
    parts = gc.get_referents(*sample)
    if type(group[0]) is not dict:  # An object may keep its attributes in a dict.
        parts = [each for part in parts for each in (part.values() if type(part) is dict else [part])]
    plain = all(issubclass(kind, (type, *VALUES)) for kind in set(map(type, parts)))
    return plain and len(parts) < _SAMPLE_SIZE * len(sample) and len(set(map(id, sample))) == len(sample)


def is_generator(kind: type) -> bool:
    torch = getattr(sys.modules.get("torch"), "Generator", random.Random)
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def _checksum(data: Any) -> int:
    from isal.isal_zlib import crc32

    return crc32(data)


def file_mark(file: int | str) -> Any:
    """The inode, size and date of a file, which change when it is written or replaced."""
    with suppress(OSError, ValueError):
        status = os.stat(file)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return False


def _tokenizer_stamp(tokenizer: Any) -> int | None:
    with suppress(Exception):  # A tokenizer with a part written in Python cannot be serialised.
        return _checksum(tokenizer.to_str().encode())
    return None


def _lmdb_stamp(environment: Any) -> Any:
    with suppress(sys.modules["lmdb"].Error):
        return environment.info()["last_txnid"]


def _are_equal(ours: list[Any], theirs: list[Any]) -> bool:
    pairs = compress(zip(ours, theirs, strict=True), map(operator.is_not, ours, theirs))
    return all(type(a) is type(b) and issubclass(type(a), VALUES) and bool(a == b) for a, b in pairs)
