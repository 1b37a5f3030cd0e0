"""The user's modules in a worker: its own import of each, with the parent's code and values laid over it.

The import is needed for a module's side effects on libraries, and for globals that cannot be pickled. It may
fail, or find other code than the parent has. A snapshot's pickle calls the functions in this file.
"""

import builtins
import enum
import functools
import inspect
import io
import os
import sys
import types
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any, NamedTuple, NoReturn

from headrace.dependencies import is_users_file, namespace_of
from headrace.formats.errors import Error
from headrace.runtime.failure import describe
from headrace.workers.audit import Address, Recorder
from headrace.workers.inherited import Settings

Request = tuple[str, ...]
"""Names what the snapshot lacks: ("global", module, name), ("class", token) or ("source", path)."""
Route = tuple[tuple[bool, Any], ...]
"""The path from a global to a part of it. Each step is (True, key) or (False, attribute name)."""


class ModuleFacts(NamedTuple):
    file: str | None
    folders: list[str] | None
    package: str | None
    names: frozenset[str]
    runs: bool
    """False for the script, and for a module that the parent is still importing: those start the run."""


@dataclass
class Setup:
    settings: Settings
    modules: dict[str, ModuleFacts]
    opened_files: Address | None = None


class Unsent(BaseException):
    """The code used a global that could not be sent. It is no Exception, so `on_error` cannot skip it."""


_OPEN = open

_active: "Overlay | None" = None
_modules: dict[tuple[str, str | None], "_Module"] = {}
_imports: dict["_Module", dict[str, Any]] = {}  # Each module's globals after this process imported it.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Overlay:
    """One run's view of the modules. Runs that share a worker swap their overlays in and out."""

    def __init__(self, setup: Setup, fetch: Callable[[Request], Callable[[], Any]]) -> None:
        """`fetch` asks the parent for more, and returns a function that unpickles the answer."""
        self.settings, self.modules, self.fetch = setup.settings, setup.modules, fetch
        self._recorder = Recorder(setup.opened_files)
        self.unsent = {name: set(facts.names) for name, facts in self.modules.items()}
        self.tokens: set[str] = set()
        self.importing, self._loaded = 0, False
        self.refusal: str | None = None
        self.absent: list[tuple[str, Route]] = []
        self.unpatched: dict[tuple[Any, str], Any] = {}
        self._values: dict[Any, dict[str, Any]] = {}  # By module or class.
        self._entries: dict[str, types.ModuleType] = {}  # Its `sys.modules` entries, while swapped out.

    @contextmanager
    def in_place(self) -> Iterator[None]:
        global _active
        if _active is None:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        if _active is not self:
            if _active is not None:
                _active._withdraw()
            _active = self
            self.settings.apply()
            self.settings.filter_warnings()
            sys.modules.update(self._entries or {"__main__": namespace("__main__", False)})
            for owner in self._values:
                self.restore(owner, self._values[owner])
        try:
            with self._recorder.recording() if self._loaded else nullcontext():
                yield
        finally:
            if self.refusal is not None:  # Even if the user's code caught it.
                raise Error(self.refusal)

    def load(self, unpickle: Callable[[], Any]) -> Any:
        warnings.simplefilter("ignore")  # The parent has already shown or filtered the imports' warnings.
        loaded, self._loaded = unpickle(), True
        while self.absent:  # Handles that the parent opened on first use, as this process now will.
            module, (*route, (_, key)) = self.absent.pop()
            with suppress(LookupError):
                del _follow(namespace_of(namespace(module, False)), route)[key]
        self.settings.apply()
        self.settings.filter_warnings()
        return loaded

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._values.setdefault(owner, {})[name] = value
        self.restore(owner, {name: value})

    def values_in(self, owner: Any) -> dict[str, Any]:
        """The current values of the names that were sent for `owner`."""
        now = vars(owner)
        return {name: now[name] for name in self._values.get(owner, ()) if name in now}

    def restore(self, owner: Any, values: dict[str, Any]) -> None:
        if isinstance(owner, types.ModuleType):
            return namespace_of(owner).update(values)
        for name, value in values.items():
            with suppress(TypeError, AttributeError):  # A class with a native metaclass stays as imported.
                type.__setattr__(owner, name, value)

    def _withdraw(self) -> None:
        self._values = {owner: self.values_in(owner) for owner in self._values}
        for (owner, name), value in self.unpatched.items():
            self.restore(owner, {name: value})
        ours = [name for name, module in list(sys.modules.items()) if type(module) is _Module]
        self._entries = {name: sys.modules.pop(name) for name in ours}


def _overlay() -> Overlay:
    assert _active is not None
    return _active


class _Module(types.ModuleType):
    """A module that fetches a global which the snapshot missed, such as one that `getattr` looks up."""

    def __getattribute__(self, name: str) -> Any:
        overlay, own = _overlay(), namespace_of(self)["__name__"]
        if name in overlay.unsent.get(own, ()) and not overlay.importing:
            unpickle = overlay.fetch(("global", own, name))
            overlay.unsent[own].discard(name)
            overlay.load(unpickle)
        return super().__getattribute__(name)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if (facts := _overlay().modules.get(name)) is not None:
            file, folders = facts.file, facts.folders
        else:
            found = PathFinder.find_spec(name, path)
            if not found or type(found.loader) is not SourceFileLoader:
                return None
            file, folders = found.origin, found.submodule_search_locations
            if not is_users_file(name, file):
                return None
        spec = ModuleSpec(name, _Loader(name, file or ""), origin=file)
        spec.submodule_search_locations, spec.has_location = folders, file is not None
        return spec


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return namespace(self.name, False) if self.name in _overlay().modules else _Module(self.name)

    def exec_module(self, module: Any) -> None:
        overlay = _overlay()
        if (facts := overlay.modules.get(self.name)) is None:
            # The parent has not imported this module. It keeps the source, so all workers get one version.
            source = overlay.fetch(("source", self.path))()
            return exec(self.source_to_code(source or self.get_data(self.path), self.path), vars(module))
        if module in _imports:
            return
        sent = overlay.values_in(module)
        overlay.importing += 1
        try:
            if facts.runs and facts.file:
                builtins.open = io.open = _open
                super().exec_module(module)
        except (Exception, SystemExit) as error:
            vars(module)["__import_error__"] = describe(error)
        finally:
            overlay.importing -= 1
            _imports[module] = dict(vars(module))
            overlay.restore(module, sent)
        if not overlay.importing:
            builtins.open = io.open = _OPEN
            overlay.settings.apply()


def _open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    """`open` during an import. It must not truncate a file, such as a log, that the parent's import wrote."""
    with suppress(OSError, TypeError):
        if "w" in mode and _overlay().importing and os.path.getsize(os.fspath(file)) and os.path.isfile(file):
            file = os.devnull
    return _OPEN(file, mode, *arguments, **options)


def namespace(name: str, imported: bool) -> _Module:
    """A module of the user's. Unless it is to be `imported`, it has only what was sent."""
    facts = _overlay().modules.get(name) or ModuleFacts(None, None, None, frozenset(), False)
    if (name, facts.file) not in _modules:
        module = _modules[name, facts.file] = _Module(name)
        vars(module).update(__package__=facts.package, __builtins__=vars(builtins))
    if imported and name not in sys.modules:
        with suppress(ImportError):  # The module may have a name that cannot be imported.
            import_module(name)
    return _modules[name, facts.file]


def import_libraries(names: list[str]) -> None:
    for name in names:
        with suppress(ImportError):
            import_module(name)


def set_global(module: str, name: str, value: Any) -> None:
    overlay, owner = _overlay(), namespace(module, False)
    overlay.unsent.get(module, set()).discard(name)
    if name not in overlay._values.get(owner, ()):  # A later fetch does not undo what the code has set.
        overlay.set(owner, name, value)


def patch(owner: Any, name: str, function: types.FunctionType) -> None:
    """Put a function of the user's in a library's module or class, for this run alone."""
    _overlay().unpatched.setdefault((owner, name), inspect.getattr_static(owner, name, None))
    _overlay().set(owner, name, function)


def make_function(code: types.CodeType, scope: Any, closure: Any) -> types.FunctionType:
    return types.FunctionType(
        code, scope if type(scope) is dict else namespace_of(scope), None, None, closure
    )


def fill_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any], Any]) -> None:
    attributes, own_globals, _ = state
    function.__globals__.update(own_globals)
    for name, value in attributes.items():
        setattr(function, name, value)


def make_cache(function: Any, parameters: dict[str, Any], results: list[Any]) -> Any:
    """An `lru_cache` is filled only by calls, so `fill_cache` makes calls that return from `results`."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return results.pop() if results else function(*arguments, **keywords)

    return functools.update_wrapper(functools.lru_cache(**parameters)(call), function)


def fill_cache(cache: Any, state: tuple[list[Any], list[Any]]) -> None:
    results, calls = state
    for arguments, keywords, result in calls:
        results.append(result)
        with suppress(AttributeError):  # An argument that leads back to this cache has no attributes yet.
            cache(*arguments, **keywords)
        results.clear()


def fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def shape_of(kind: type) -> tuple[Any, ...]:
    """What cannot be changed in a class once it is made."""
    members = [(member.name, repr(member.value)) for member in kind] if issubclass(kind, enum.Enum) else ()
    return type(kind), kind.__bases__, repr(vars(kind).get("__slots__")), members


def make_class(token: str, where: tuple[str, str] | None, shape: Any, make: Any, arguments: Any) -> type:
    """Use the imported class if it fits. A new one would run its metaclass and `__init_subclass__` again."""
    kind: Any = _classes.get(token)
    if kind is None and where is not None:
        namespace(where[0], True)
        with suppress(LookupError, AttributeError, TypeError):
            kind = _own(where[0], [(False, name) for name in where[1].split(".")])
        kind = kind if isinstance(kind, type) and shape_of(kind) == shape else None
    _classes[token] = kind = kind or make(*arguments)
    _tokens[kind] = token
    _overlay().tokens.add(token)
    return kind  # type: ignore[no-any-return]


def fill_class(kind: Any, state: tuple[dict[str, Any], set[str], str, str, dict[str, Any]]) -> None:
    members, names, token, kind.__qualname__, enum_attributes = state
    _tokens[kind] = token
    for name, attributes in enum_attributes.items():
        vars(kind[name]).update(attributes)
    for subclass in members.pop("_abc_impl", ()):
        kind.register(subclass)
    for name in vars(kind).keys() - names:
        if not name.startswith("__") or callable(vars(kind)[name]):
            with suppress(TypeError, AttributeError):
                type.__delattr__(kind, name)
    for name, member in members.items():
        _overlay().set(kind, name, member)


def token_of(kind: type) -> str | None:
    """The id that parent and worker share for a user's class. A worker has it only if the class was sent."""
    if kind not in _tokens and _active is None:
        _classes[_tokens.setdefault(kind, uuid.uuid4().hex)] = kind
    return _tokens.get(kind)


def class_of(token: str) -> type:
    if _active is not None and token not in _active.tokens:
        _active.load(_active.fetch(("class", token)))
    return _classes[token]


def _follow(namespace: dict[str, Any], route: Sequence[tuple[bool, Any]]) -> Any:
    value = namespace[route[0][1]]
    for is_item, key in route[1:]:
        value = value[key] if is_item else vars(value)[key]
    return value


def _own(module: str, route: Sequence[tuple[bool, Any]]) -> Any:
    return _follow(_imports[namespace(module, True)], route)


def from_import(module: str, route: Route, kind: str, made_on_use: bool, refusal: str) -> Any:
    """The value from this process's own import, for a global that cannot be pickled."""
    try:
        value = _own(module, route)
        if type(value).__name__ == kind or (value is None and made_on_use):
            return value
    except (LookupError, AttributeError, TypeError):
        if route[-1][0] and isinstance(route[-1][1], str | int | tuple):
            with suppress(LookupError, AttributeError, TypeError):
                if _own(module, route[:-1]) == {}:
                    _overlay().absent.append((module, route))
    if error := vars(namespace(module, False)).get("__import_error__"):
        refusal += f" The worker's own import of {module} failed: {error}"
    return _Unavailable(refusal)


class _Unavailable:
    """Stands for a global that a worker cannot have. That is an error only if the worker uses it."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        _overlay().refusal = self._refusal
        raise Unsent(self._refusal)

    __getattr__ = __call__ = __bool__ = __enter__ = __exit__ = __iter__ = __next__ = __len__ = _refuse
    __getitem__ = __setitem__ = __contains__ = __str__ = _refuse
