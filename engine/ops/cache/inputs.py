"""What a disk cache's samples depend on, beyond the code and values that its name covers.

That is the sources' files, the rest of the user's code, and the versions of libraries.
"""

import ast
import functools
import importlib.util
import os
import platform
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.dependencies import (
    Dependencies,
    cached_calls,
    is_users,
    is_users_file,
    namespace_of,
    package_at,
)
from headrace.formats import urls
from headrace.formats.access import FileStamps
from headrace.formats.columns import Ints
from headrace.formats.source import Source, overrides
from headrace.formats.tables import Table
from headrace.ops.cache.digest import Walk, digest
from headrace.plan.recipe import Recipe
from headrace.transforms import Transform
from headrace.workers.audit import stamp_of
from headrace.workers.seeding import state_of

_IDS_AT_ONCE = 1 << 20
_LINKS_FOLLOWED = 1000
_FINDS_MODULES = frozenset({"import_module", "__import__", "run_module"})
_FINDS_MEMBERS = frozenset({"getattr", "vars", "attrgetter", "methodcaller", "eval", "exec"})
_OPENCV = [f"opencv{part}-python{kind}" for part in ("", "-contrib") for kind in ("", "-headless")]
_BUILT_IN_LIBRARIES = {
    "headrace.formats.hdf5": ["h5py"],
    "headrace.transforms": ["imagecodecs", "numba", "pillow", "tifffile", *_OPENCV],
}


class Code:
    """The user's code before a cache, as it is now."""

    def __init__(self, key: Any, walk: Walk) -> None:
        """`walk` is that of `key`, whose digest names the cache."""
        found = Dependencies(key)
        values = dict(_values(found, walk))
        self.facts = {name: each.digest for name, each in values.items()}
        """Digests of values, by what a log calls each. Which of them can be found varies from run to run."""
        self.facts["Python's version"] = platform.python_version()
        self._modules = found.modules | {str(kind.__module__) for kind in found.kinds}
        self.files = {path: stamp_of(path).stamp for each in (walk, *values.values()) for path in each.mapped}
        """The stamps of the memory-mapped files, and of the modules that count by their files."""
        followed: set[str] = set()
        for name in _modules_by_file(found):
            self._follow(name, found.mentions, followed)

    def _follow(self, name: str, members: Iterable[str], followed: set[str]) -> None:
        """Note a module, its packages and the submodules among `members`, with all that they import."""
        package, *parts = name.split(".")
        file, folders = _find(package)
        if not any(is_users_file(package, path) for path in [file, *folders] if path):
            self._modules.add(package)
            return
        self._read(file, package if folders else "", followed)
        for at, part in enumerate(parts, 2):
            file, folders = _find_in(folders, part)
            self._read(file, ".".join(name.split(".")[: at if folders else at - 1]), followed)
        for member in members if folders else ():
            if any(_find_in(folders, member)):
                self._follow(f"{name}.{member}", (), followed)

    def _read(self, file: str | None, package: str, followed: set[str]) -> None:
        if file is None or file in followed:
            return
        followed.add(file)
        self.files[file] = stamp_of(file).stamp
        try:
            nodes = list(ast.walk(ast.parse(Path(file).read_bytes()))) if file.endswith(".py") else []
        except (OSError, SyntaxError, ValueError):  # The import will report this, if it is ever made.
            return
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._follow(alias.name, (), followed)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    self._follow(name, [alias.name for alias in node.names], followed)

    @functools.cached_property
    def libraries(self) -> dict[str, str | None]:
        """The version of each distribution that the code calls."""
        ours = (names for prefix, names in _BUILT_IN_LIBRARIES.items() if self._uses(prefix))
        versions = {name: version_of(name) for names in [["numpy"], *ours] for name in names}
        return versions | libraries_of({name.partition(".")[0] for name in self._modules})

    def _uses(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._modules)


def _values(found: Dependencies, walk: Walk) -> Iterator[tuple[str, Walk]]:
    """The digests of the values that the code reads, and that the cache's name does not cover."""
    values = {
        f"{module}.{name}": value
        for (module, name), value in found.globals.items()
        # A global that the code assigns, or may only find by reflection, differs between equal runs.
        if name not in found.stored and (name in found.mentions or callable(value))
        if id(value) not in walk.globals or isinstance(value, int | str | None)  # These are interned.
    }
    values |= {f"the patch of {name}": function for (_, name), function in found.patches.items()}
    for cache in found.caches:  # Such as a table that was loaded before the run, when nothing was watching.
        for arguments, keywords, result in cached_calls(cache):
            with suppress(Exception):
                values[f"a result of {cache.__qualname__} ({digest([arguments, keywords])[:8]})"] = result
    for name, value in values.items():
        for each in (value, getattr(value, "__code__", None) if callable(value) else None):
            with suppress(Exception):  # The value holds a handle.
                yield name, Walk(each)
                break


def unseeded_states(recipe: Recipe) -> str:
    """A digest of the generators that the pipeline may leave unseeded, such as those that a stream holds."""
    streams = [leaf.start for leaf, _ in recipe.leaves() if not leaf.indexed]
    others = [op for op, _, _ in recipe.walk() if not op.per_item]
    generators = Dependencies(*(op.cache_key() for op in (*streams, *others))).generators
    return digest(sorted(digest(state_of(each)) for each in generators))


def _modules_by_file(found: Dependencies) -> set[str]:
    """The modules that may not be loaded yet, or whose members the search cannot tell."""
    names = set(found.imports)
    names |= {name for name in found.homes if package_at(_file_of(sys.modules.get(name)) or "")}
    if not _FINDS_MODULES.isdisjoint(found.mentions) or {"sys", "modules"} <= found.mentions.keys():
        names |= {name for name, module in list(sys.modules.items()) if is_users(module)}
    elif not _FINDS_MEMBERS.isdisjoint(found.mentions):
        names |= {name for name in found.modules if is_users(sys.modules.get(name))}
    # A compiled module of the user's own has no version, and no code to look at.
    files = ((name, _file_of(sys.modules.get(name))) for name in found.modules)
    names |= {name for name, file in files if file and file.endswith(".so") and is_users_file(name, file)}
    return {name for name in names if name not in ("__main__", "__mp_main__") and not name.startswith(".")}


def _file_of(module: Any) -> str | None:
    with suppress(AttributeError):
        return file if isinstance(file := namespace_of(module).get("__file__"), str) else None
    return None


def _find(package: str) -> tuple[str | None, list[str]]:
    """A top-level module's file and folders. Nothing is imported."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            return spec.origin if spec.has_location else None, list(spec.submodule_search_locations or ())
    return _file_of(sys.modules.get(package)), []


def _find_in(folders: list[str], name: str) -> tuple[str | None, list[str]]:
    """A submodule's file and folders."""
    inner = [path for folder in folders if os.path.isdir(path := os.path.join(folder, name))]
    for path in inner:
        if os.path.isfile(file := os.path.join(path, "__init__.py")):
            return file, [path]
    files = (os.path.join(folder, f"{name}.py") for folder in folders)
    return (file, []) if (file := next(filter(os.path.isfile, files), "")) else (None, inner)


def project_stamps() -> dict[str, int]:
    """The stamp of each of the user's modules that is loaded, which tells later whether any was edited."""
    files = (_file_of(module) for module in list(sys.modules.values()) if is_users(module))
    return {file: stamp_of(file).stamp for file in map(os.path.abspath, filter(None, files))}


def libraries_of(packages: Iterable[str]) -> dict[str, str | None]:
    """The versions of the distributions of these top-level packages, and of those that they require."""
    versions: dict[str, str | None] = {}
    due: list[str] = []
    for package in set(packages) - sys.stdlib_module_names - {"headrace", "__main__", "None"}:
        file, folders = _find(package)
        if (path := file or next(iter(folders), None)) and not is_users_file(package, path):
            names = [package] if _distribution(package) else _providers(tuple(sys.path)).get(package)
            due += names or [f"module {package}"]
    while due:
        if (name := due.pop()) not in versions:
            versions[name] = version_of(name)
            needs = (found.requires or ()) if (found := _distribution(name)) else ()
            due += [
                re.split(r"[^\w.-]", need)[0].lower()
                for need in needs
                if "extra" not in need.partition(";")[2]
            ]
    return versions


def version_of(name: str) -> str | None:
    """A distribution's version. A module that is in no distribution has the stamp of its file."""
    if name.startswith("module "):
        return (file := _find(name.removeprefix("module "))[0]) and f"{stamp_of(file).stamp:x}"
    return found.version if (found := _distribution(name)) else None


def _distribution(name: str) -> metadata.Distribution | None:
    with suppress(metadata.PackageNotFoundError, ValueError):
        return metadata.distribution(name)
    return None


@functools.lru_cache(1)
def _providers(path: tuple[str, ...]) -> dict[str, list[str]]:
    """The distributions of each package. This reads every list of files, so it is kept for each `path`."""
    return dict(metadata.packages_distributions())


def opens_other_files(recipe: Recipe) -> bool:
    """Whether its items may come from files besides its sources'.

    The user's code may open any. A decoder opens those that Hugging Face's structs name.
    """
    plain = range, list, tuple, np.ndarray, np.memmap
    sources = [leaf.source for leaf, _ in recipe.leaves()]
    calls = [getattr(op, "fn", None) for op, _, _ in recipe.walk() if op.calls_function]
    if calls and any(isinstance(source, list | tuple | Table) for source in sources):
        return True
    members = [member for each in calls if isinstance(each, Transform) for member in each.members]
    code = *(source for source in sources if type(source) not in plain), *calls, *members
    is_ours = all(isinstance(each, Source | Transform) and _is_ours(type(each)) for each in code)
    return not (is_ours and all(member.pure for member in members))  # A member may call a function.


def _is_ours(value: Any) -> bool:
    return str(value.__module__).startswith("headrace.")


class SourceFiles(NamedTuple):
    """The files of one source, as they are now."""

    source: Source
    files: FileStamps
    by_sample: bool
    """Each file bears only on its own samples."""

    def facts(self) -> dict[str, str]:
        """What bears on all the samples. The fingerprints of our own sources change with any file's size."""
        source, paths = self.source, self.files.paths
        # A URL's signature may change, and its stamp covers the rest of it.
        facts: dict[str, Any] = {
            "list of files": len(paths) if len(paths) and urls.is_url(paths[0]) else paths.blob
        }
        if not _is_ours(type(source).fingerprint):
            facts["fingerprint"] = source.fingerprint()
        if _is_ours(type(source)) or isinstance(getattr(type(source), "classes", None), property):
            facts["list of classes"] = getattr(source, "classes", None)
        return {name: digest(value) for name, value in facts.items()}

    def blocks(self) -> Iterator[tuple[Ints, Ints]]:
        """All the ids, some at a time, with the number of each one's file. This may scan the files."""
        assert self.files.files_of is not None
        for start in range(0, length := len(self.source), _IDS_AT_ONCE):
            ids = np.arange(start, min(start + _IDS_AT_ONCE, length))
            yield ids, self.files.files_of(ids)

    def first_ids(self) -> Ints:
        """The id of each file's first sample, or -1 if it has none or they cannot be told."""
        firsts = np.full(len(self.files.paths), np.iinfo(np.int64).max)
        for ids, numbers in self.blocks() if self.by_sample else ():
            np.minimum.at(firsts, numbers, ids)
        return np.where(firsts == np.iinfo(np.int64).max, -1, firsts)

    def intact(self, changed: NDArray[np.bool_], old_firsts: Ints | None) -> NDArray[np.bool_] | None:
        """For each id, whether it has the sample that it had before some files `changed`. None for no id."""
        firsts = self.first_ids()
        if (firsts[changed] < 0).any():
            return None
        if old_firsts is not None:
            changed = changed | (firsts != old_firsts)
        elif overrides(
            self.source, "data_files"
        ):  # A file's count may have changed, and moved all later ids.
            changed = np.logical_or.accumulate(changed)
        return np.concatenate([np.empty(0, bool), *(~changed[numbers] for _, numbers in self.blocks())])

    def readers(self, cache: Path, group: int) -> int:
        """The permission bits that a folder in `cache`, which belongs to `group`, may have."""
        paths, modes, groups = self.files.paths, self.files.modes, self.files.groups
        allowed = _readers(modes, groups == group, stat.S_IROTH)
        if allowed == stat.S_IRWXU:
            return allowed
        some = map(os.path.realpath, paths.take(np.arange(0, len(paths), len(paths) // _LINKS_FOLLOWED + 1)))
        folders = {path.rpartition("/")[0] or "/" for each in (paths, some) for path in each}
        above = {each for folder in folders for each in Path(os.path.realpath(folder), "_").parents}
        # Whoever can reach the cache can pass the folders above it.
        found = [
            os.stat(each) for each in above - {*Path(os.path.realpath(cache), "_").parents} if each.exists()
        ]
        modes, groups = np.array([(each.st_mode, each.st_gid) for each in found], np.int64).reshape(-1, 2).T
        return allowed & _readers(modes, groups == group, stat.S_IXOTH)


def _readers(modes: Ints, in_group: NDArray[np.bool_], bit: int) -> int:
    """The permission bits of those to whom every mode gives the right that `bit` gives to others."""
    group, others = modes & bit << 3 != 0, modes & bit != 0
    everyone = group & others
    group_may, others_may = np.where(in_group, group, everyone), np.where(in_group, others, everyone)
    return stat.S_IRWXU | stat.S_IRWXG * bool(group_may.all()) | stat.S_IRWXO * bool(others_may.all())


def source_files(recipe: Recipe, walk: Walk) -> list[SourceFiles]:
    """Those of the recipe's sources, and of the sources that its code holds."""
    leaves, found = [id(leaf.source) for leaf, _ in recipe.leaves()], []
    for number, source in walk.sources.items():
        try:
            files = source._file_stamps()
        except Exception:
            if number in leaves:
                raise
            continue  # The code may hold a source that it never reads.
        only_read = walk.visits[number] == leaves.count(number)
        found.append(SourceFiles(source, files, only_read and files.files_of is not None))
    return found
