"""A run's functions and data sets, pickled with the code and the globals that this process has now."""

import abc
import enum
import functools
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from cloudpickle.cloudpickle import _dynamic_class_reduce

from headrace import dependencies as d
from headrace.runtime.failure import describe
from headrace.workers import overlay, wire
from headrace.workers.handles import Call, Handles, Replaced
from headrace.workers.inherited import Settings
from headrace.workers.overlay import ModuleFacts, Request, Route, Setup

REMEDY = "Have each process make its own on first use, or pass workers=0."

_CODE = (types.FunctionType, types.ModuleType, type, *d.VALUES)
_FUNCTION_ATTRIBUTES = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")
_PICKLING = frozenset({"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__"})
_BUILDING = frozenset({"__new__", "__setitem__", "append", "extend"})
_SINGLETONS = (
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    ("torch", "default_generator"),
    ("os", "environ"),
    ("sys", "modules"),
)


class Snapshot:
    def __init__(self, *, local: bool) -> None:
        """`local` means that the workers are on this machine."""
        self.local, self._handles = local, Handles(local=local)
        self.setup = Setup(Settings.of_this_process(local=local), _users_modules())
        self._answers: dict[Request, wire.Parcel] = {}
        self._fetched: list[d.Dependencies] = []
        self._lock = threading.Lock()
        self._sent: set[Any] = set()
        self.lacks: list[str] = []
        """An error for each global of the script that cannot be sent. Workers raise it only on use."""

    def dump(self, program: Any) -> wire.Parcel:
        return self._dump(program, d.Dependencies(program), self._sent)

    @property
    def paths(self) -> set[str]:
        """The files that workers will open."""
        return self._handles.paths

    def answer(self, request: Request) -> wire.Parcel:
        """Pickle what a worker lacks. Every worker gets the value from when the first one asked."""
        kind, *names = request
        with self._lock:
            if request not in self._answers:
                value: Any = _source(*names) if kind == "source" else None
                value = overlay.class_of(*names) if kind == "class" else value
                wanted = [(names[0], names[1])] if kind == "global" else []
                found = d.Dependencies(value, names=wanted, watch=True)
                self._fetched.append(found)
                self._answers[request] = self._dump(value, found, self._sent - {tuple(names)})
            return self._answers[request]

    def is_stale(self) -> bool:
        """Whether the settings have changed, or anything that workers have fetched."""
        settings = Settings.of_this_process(local=self.local)
        return settings != self.setup.settings or any(found.changed() for found in self._fetched[:])

    def _dump(self, value: Any, found: d.Dependencies, sent: set[Any]) -> wire.Parcel:
        """`sent` names the globals and classes that the worker has. Those pickled here are added."""
        # Code first and then the deepest values, so that a `__setstate__` finds the globals that it reads.
        wanted = [item for item in reversed(found.globals.items()) if item[0] not in sent]
        wanted.sort(key=lambda item: not issubclass(type(item[1]), _CODE))
        sent.update(found.globals)
        pickler = _Pickler(self._handles, sent, found.stored)
        libraries = Call(overlay.import_libraries, (list(found.libraries),))
        settings = [pickler.setting(*name, each) for name, each in wanted]
        patches = [(*place, each) for place, each in found.patches.items()]
        settings += [Call(overlay.patch, patch) for patch in patches if pickler.failure(patch) is None]
        parcel = pickler.parcel(Call(_last, (libraries, settings, value)))
        sent.update(pickler.classes)
        self.lacks += pickler.refusals.get("__main__", ())
        return parcel


def _last(*values: Any) -> Any:
    return values[-1]


@functools.cache
def _source(path: str) -> bytes | None:
    with suppress(OSError):
        return Path(path).read_bytes()
    return None


def _users_modules() -> dict[str, ModuleFacts]:
    facts = {}
    for name, module in list(sys.modules.items()):
        if d.is_users(module) and (own := d.namespace_of(module)).get("__name__") == name:
            runs = name != "__main__" and not getattr(own.get("__spec__"), "_initializing", False)
            folders = list(own["__path__"]) if "__path__" in own else None
            names = frozenset(name for name in list(own) if not name.startswith("__"))
            facts[name] = ModuleFacts(own.get("__file__"), folders, own.get("__package__"), names, runs)
    return facts


class _Pickler(wire.Pickler):
    def __init__(self, handles: Handles, sent: set[Any] | None, stored: set[str]) -> None:
        """With `sent=None`, this only tests whether a value pickles, and follows no global or class."""
        super().__init__(inline=lambda array: not len(array))
        self._handles, self._sent, self._stored = handles, sent, stored
        self._scopes: dict[int, dict[str, Any]] = {}
        self.classes: set[str] = set()
        self.refusals: dict[str, list[str]] = {}
        self._plain: set[type] = set()
        self._cells: dict[int, Any] = {}
        self._substitutes: dict[int, tuple[Any, ...]] = {}
        for module, name in _SINGLETONS:
            if (value := getattr(sys.modules.get(module), name, None)) is not None:
                self._substitutes[id(value)] = getattr, (sys.modules[module], name)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._substitutes:
            return self._substitutes[id(value)]
        if kind in self._plain:  # A shortcut, since a data set may hold millions of objects.
            return value.__reduce_ex__(5)
        if kind is types.FunctionType and _is_users_function(value):
            return self._by_name(value) or self._function(value)
        if d.is_users_cache(value):
            return self._cache(value)
        if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
            return kind, (), None, None, iter(list(value.items()))
        if issubclass(kind, type) and d.is_users_class(value):
            return self._class(value)
        if d.is_users(value):
            return overlay.namespace, (value.__name__, True)
        reduced = self._handles.reduce(value) or _sentinel(value) or _without_hooks(value)
        reduced = reduced or super().reducer_override(value)
        alike = issubclass(kind, d.VALUES) or (d.is_users_class(kind) and not issubclass(kind, type))
        if alike and reduced is NotImplemented and kind not in self.dispatch_table:
            self._plain.add(kind)
        return reduced

    def setting(self, module: str, name: str, value: Any) -> Call:
        self._defer_unpicklable(value, module, ((False, name),), set())
        return Call(overlay.set_global, (module, name, value))

    def _by_name(self, function: types.FunctionType) -> tuple[Any, ...] | None:
        """A module's function is a global too, even if no other function mentions it."""
        name = function.__qualname__
        if self._sent is not None and "." not in name and _named(function.__module__, name) is function:
            self._defer_unpicklable(function, function.__module__, ((False, name),), set())
        return self._substitutes.get(id(function))

    def _function(self, function: types.FunctionType) -> tuple[Any, ...]:
        home, read = d.home_of(function), {} if self._sent is None else d.globals_read(function)
        settings: list[Call] = []
        if home is None:
            scope: Any = self._scopes.setdefault(id(function.__globals__), {"__name__": function.__module__})
        elif d.is_users(home):
            # Only a named function makes a worker import its module. A lambda's may be a whole service.
            scope = Call(overlay.namespace, (home.__name__, "<" not in function.__code__.co_qualname))
            for name, value in read.items():
                if self._sent is not None and (home.__name__, name) not in self._sent:
                    self._sent.add((home.__name__, name))
                    settings.append(self.setting(home.__name__, name, value))
        else:  # A library's decorator made the function.
            scope = Call(import_module, (home.__name__,))
        closure = function.__closure__ and tuple(map(self._cell, function.__closure__))
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        state = attributes, read if home is None else {}, settings
        return (
            overlay.make_function,
            (function.__code__, scope, closure),
            state,
            None,
            None,
            overlay.fill_function,
        )

    def _cache(self, cache: Any) -> tuple[Any, ...]:
        """An `lru_cache` with its results, since the program may have changed one, such as a config."""
        calls = [] if self._sent is None else d.cached_calls(cache)
        results: list[Any] = []
        state = results, [call for call in calls if self.failure(call) is None]
        arguments = cache.__wrapped__, cache.cache_parameters(), results
        return overlay.make_cache, arguments, state, None, None, overlay.fill_cache

    def _cell(self, cell: types.CellType) -> Any:
        """Functions that share a closure's variable here share it in the worker too."""
        return self._cells.setdefault(id(cell), _Cell(cell))

    def _class(self, kind: type) -> tuple[Any, ...]:
        token = overlay.token_of(kind) or kind.__qualname__
        if self._sent is None or token in self._sent:
            return overlay.class_of, (token,)
        self.classes.add(token)
        make, arguments, (members, _), *_ = _dynamic_class_reduce(kind)
        module, name = kind.__module__, kind.__qualname__
        # After a reload, objects of the old class and of the new one may both exist.
        importable = module != "__main__" and _named(module, name) is kind
        if (slots := vars(kind).get("__slots__")) and not issubclass(kind, enum.Enum):
            arguments[3]["__slots__"] = slots  # cloudpickle would give its objects a dict instead.
        # A library's metaclass makes the private members itself, when the worker imports the class.
        if importable and _library_base(type(kind)) not in (type, abc.ABCMeta):
            members = {key: member for key, member in members.items() if key[0] != "_" or _is_method(member)}
        route = tuple((False, part) for part in name.split("."))
        for key, member in members.items():
            self._defer_unpicklable(member, module, (*route, (False, key)), set())
        where = (module, name) if importable else None
        return (
            overlay.make_class,
            (token, where, where and overlay.shape_of(kind), make, arguments),
            (members, set(vars(kind)), token, name, _enum_attributes(kind)),
            None,
            None,
            overlay.fill_class,
        )

    def _defer_unpicklable(self, value: Any, module: str, route: Route, seen: set[int]) -> bool:
        """Take a global's unpicklable parts from the worker's own import. Returns whether it has any."""
        if id(value) in seen or id(value) in self._substitutes or (error := self.failure(value)) is None:
            return id(value) in self._substitutes
        seen.add(id(value))
        parts = [
            self._defer_unpicklable(part, module, (*route, step), seen) for step, part in _parts_of(value)
        ]
        if not any(parts):
            name = ".".join([module, *(str(key) for _, key in route)])
            refusal = f"{name} cannot be sent to a worker: {describe(error)}. {REMEDY}"
            self.refusals.setdefault(module, []).append(refusal)
            arguments = module, route, type(value).__name__, route[-1][1] in self._stored, refusal
            self._substitutes[id(value)] = overlay.from_import, arguments
        return True

    def failure(self, value: Any) -> Exception | None:
        has_module = issubclass(type(value), type) and isinstance(value.__module__, str)
        if has_module or issubclass(type(value), (types.ModuleType, *d.VALUES)):
            return None
        try:
            _Pickler(self._handles, None, set()).parcel(value)
        except Replaced:
            raise
        except Exception as error:
            return error
        return None


class _Cell:
    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __reduce__(self) -> tuple[Any, ...]:
        with suppress(ValueError):  # The cell is empty.
            return _new_cell, (), [self._cell.cell_contents], None, None, overlay.fill_cell
        return _new_cell, ()


def _new_cell() -> types.CellType:
    return types.CellType()


def _is_users_function(function: types.FunctionType) -> bool:
    """This includes a library's wrapper around the user's function, which has its `__module__`."""
    return d.is_users(d.home_of(function)) or d.is_users(sys.modules.get(function.__module__))


def _is_method(member: Any) -> bool:
    return isinstance(member, types.FunctionType | classmethod | staticmethod | property)


def _named(module: str, name: str) -> Any:
    owner: Any = sys.modules.get(module)
    for part in name.split("."):
        if d.is_module(owner):
            owner = d.namespace_of(owner).get(part)
        else:
            owner = vars(owner).get(part) if issubclass(type(owner), type) else None
    return owner


def _library_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if not d.is_users_class(base))


def _enum_attributes(kind: type) -> dict[str, dict[str, Any]]:
    """What an Enum's `__init__`, or the program, has set on each member."""
    members = kind.__members__.items() if issubclass(kind, enum.Enum) else ()
    return {
        name: {key: value for key, value in vars(member).items() if not key[0] == key[-1] == "_"}
        for name, member in members
    }


def _without_hooks(value: Any) -> tuple[Any, ...] | None:
    """Rebuild an object without the user's `__new__` and `__setitem__`, which may fail or change values."""
    kind = type(value)
    if not d.is_users_class(kind) or (base := _library_base(kind)) not in (object, list, dict, OrderedDict):
        return None
    own = {name for each in kind.__mro__[: kind.__mro__.index(base)] for name in vars(each)}
    if own & _PICKLING or not (base is OrderedDict or own & ({"__new__"} if base is object else _BUILDING)):
        return None
    items = () if base is object else list.copy(value) if base is list else list(base.items(value))  # type: ignore[attr-defined]
    return _blank, (kind, base), (base, items, object.__getstate__(value)), None, None, _fill


def _blank(kind: type, base: Any) -> Any:
    return base.__new__(kind)


def _fill(value: Any, state: tuple[Any, Any, Any]) -> None:
    base, items, attributes = state
    for item in items:
        base.append(value, item) if base is list else base.__setitem__(value, *item)
    wire.set_attributes(value, attributes)


def _parts_of(value: Any) -> Iterable[tuple[tuple[bool, Any], Any]]:
    """Items and attributes. A library's object is not split, since it would be half sent, half imported."""
    parts: list[tuple[tuple[bool, Any], Any]] = []
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        parts += [((True, key), part) for key, part in items]
    if d.is_users_class(type(value)) or isinstance(value, types.SimpleNamespace):
        with suppress(AttributeError):
            parts += [((False, name), part) for name, part in d.namespace_of(value).items()]
    return parts


def _sentinel(value: Any) -> tuple[Any, ...] | None:
    """Pickle a library's stateless object, such as `dataclasses.MISSING`, by name to keep its identity."""
    kind = type(value)
    if kind.__bases__ != (object,) or d.is_users_class(kind) or getattr(value, "__dict__", None) != {}:
        return None
    module = sys.modules.get(kind.__module__)
    names = (name for name, each in list(getattr(module, "__dict__", {}).items()) if each is value)
    return next(((getattr, (module, name)) for name in names), None)
