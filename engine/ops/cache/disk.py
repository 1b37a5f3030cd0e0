"""A cache on disk, as one run uses it: it finds a folder that is not stale, or makes one.

No record is ever changed or taken out of a folder that has its name. When something has changed, a new
folder takes over the records that still hold. So a run never mixes old records with new ones, whatever other
ranks and programs do meanwhile.
"""

import functools
import logging
import operator
import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.batch import KEY, Rows
from headrace.formats import urls
from headrace.formats.columns import Columns, Ints
from headrace.formats.errors import Error, FormatError
from headrace.formats.storage.versions import TICK_NS
from headrace.formats.writer import naming
from headrace.ops.cache import folders, inputs, released
from headrace.ops.cache.base import Level, RunCache
from headrace.ops.cache.digest import Walk, digest
from headrace.ops.cache.folders import Folder, Log
from headrace.ops.cache.segments import LENGTH, SEGMENT, Index
from headrace.ops.cache.stores import DiskStore, Store
from headrace.plan.recipe import Op, Recipe
from headrace.runtime.failure import describe
from headrace.runtime.lineage import KeyRules
from headrace.runtime.witness import Opened, Seen, Witness
from headrace.transforms.random import derive
from headrace.workers import audit

_log = logging.getLogger("headrace")

_UNUSED_SECONDS = 30 * 86400


class FolderStore(DiskStore):
    """A store in a locked folder, which has its cache write a log before each segment."""

    def __init__(self, cache: "DiskCache", folder: Folder) -> None:
        super().__init__(folder.path, folder.file_mode)
        self.folder, self._cache = folder, cache
        self.seeded = False
        """The folder is marked as having records that depend on this run's seeds."""
        self.logged = False
        """The folder has this run's log of the code."""
        self._old_segments = 0

    def open(self) -> None:
        super().open()
        self._old_segments = len(self._paths)

    @property
    def had_records(self) -> bool:
        return self._old_segments > 0

    def had(self, keys: Ints) -> NDArray[np.bool_]:
        """Which records were there when it was opened."""
        entries = self.find(keys)
        old: NDArray[np.bool_] = (entries[LENGTH] >= 0) & (entries[SEGMENT] < self._old_segments)
        return old

    def put(self, keys: Ints, columns: Columns) -> None:
        if self is self._cache.store and len(keys):
            if self._cache.by_sample:  # A recording also puts its bad samples.
                self._cache.remove_stale()
            super().put(keys, columns)

    def publish(self) -> None:
        if self is self._cache.store:
            super().publish()

    def _seal(self, index: Index) -> None:
        if self._draft is not None:
            with self._writing():
                self._cache.write_log(self)
        super()._seal(index)


class _Change(NamedTuple):
    """Why a folder is stale."""

    folder: Folder
    reason: str
    files: NDArray[np.bool_] | None = None
    """Which of the sources' files have changed, if nothing else has."""


class DiskCache(RunCache):
    """With a `key`, any folder of its name will do. This class then checks nothing, and has no witness."""

    def __init__(self, op: Op, before: Recipe, path: Path, key: str | None, *, by_sample: bool) -> None:
        super().__init__(op, before, DiskStore(path), by_sample=by_sample)  # `open` replaces this store.
        self.path, self.key = path, key
        self.progress.title += f" {path.name}"
        self.witness = Witness() if key is None else None
        self.later: list[Witness] = []
        """The witnesses of the caches that its items go on to."""
        self.key_rules = KeyRules()
        """For a recording, those of its rows."""
        self._seeds = digest([part.seed for part, _ in before.parts()])
        self._released_path: Path | None = None
        self._sources: list[inputs.SourceFiles] = []
        self._stamps = np.empty(0, np.int64)
        self._logs: list[Path] = []  # Those that this run has written.
        self._stale: set[Path] = set()  # To be removed, once there are records to take their place.
        self._rejected: list[Folder] = []  # Those whose samples proved to differ.
        self._due_for_removal = False
        self._folders, self._lock = ExitStack(), threading.Lock()
        self._closed = False
        self._started_ns = time.time_ns() - TICK_NS

    def identify(self) -> None:
        """Compute its name. Call it before the sources are used, which may change their attributes."""
        recipe = self.before
        if self.key is not None:
            # Each rank has a recording of its own share.
            shards = [
                op.cache_key() for op, _, _ in recipe.walk() if op.name == "shard" and not self.by_sample
            ]
            self._name = digest([self.key, self.by_sample, *shards])
            if recipe.one_shot:  # The release had no keys, and its recording of such a stream needs one now.
                with suppress(Exception):  # The release refused a stream that it could not examine.
                    self._released_path = released.path_of(self.path, recipe.cache_key())
            return
        if self.by_sample:  # The order is no part of the name, so every rank can use every sample.
            recipe = replace(recipe, operations=tuple(op for op in recipe.operations if op.per_item))
        self._cache_key = recipe.cache_key()
        try:
            self._walk = Walk(self._cache_key)
        except Exception as error:
            raise ValueError(
                f"a cache on disk is named after its source and steps, and these cannot be examined: "
                f"{describe(error)}. Open such handles when they are first used, name the cache with key=, "
                "or cache in memory."
            ) from error
        # Of two rules for batches' rows that have equal seeds, a recording cannot tell which gave a key.
        seeds = self.key_rules.seeds if len(self.key_rules.members) > 1 else ()
        self._name = digest([self._walk.digest, self.by_sample, [*map(seeds.index, seeds)]])
        self._released_path = released.path_of(self.path, self._cache_key)

    def add_level(self, level: Level) -> Level:
        """Under a key, a step that is added must not change the salts."""
        return super().add_level(level if self.key is None else replace(level, salt=len(self.levels)))

    def keys(self, level: Level, store: Store, rows: Rows) -> Ints:
        """Once a step has drawn, new samples get seeded keys. Those with plain keys still hold."""
        keys = level.plain_keys_of(rows)
        if self.witness is None or not self.witness.drew:
            return keys
        return np.where(store.has(keys), keys, level.seeded_keys(rows[:, KEY]))

    def recorded_seeds(self) -> tuple[int, ...]:
        """The seeds of `key_rules`, as they were for the run that made the recording."""
        assert isinstance(self.store, FolderStore)
        return tuple((folders.read_manifest(self.store.folder.path) or {}).get("row_seeds", ()))

    # Opening.

    def open(self) -> None:
        if self.key is None:
            self._code = inputs.Code(self._cache_key, self._walk)
            self._sources = inputs.source_files(self.before, self._walk)
            self._stamps = np.concatenate([self._stamps, *(each.files.stamps for each in self._sources)])
            self._facts = self._code.facts | {
                f"the {name} of source {number}, a {type(each.source).__name__},": value
                for number, each in enumerate(self._sources, 1)
                for name, value in each.facts().items()
            }
            if not self.by_sample:
                self._facts["the state of a random generator"] = inputs.unseeded_states(self.before)
        with naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        self._use_next()
        del self.stores[0]
        if self.key is None and inputs.opens_other_files(self.before):
            audit.watch_for_witnesses()

    def reject(self, store: FolderStore, reason: str) -> None:
        """Go on in another folder, since the samples in this store differ from those that are made now."""
        with self._lock:
            if self._closed:
                raise Error("the run was closed")
            if store is not self.store:
                return
            self._rejected.append(store.folder)
            _warn(_Change(store.folder, reason))
            self._use_next()

    def _use_next(self) -> None:
        while (folder := self._find_or_make()) is None:  # Another rank made one first.
            pass
        self._folders.callback(folder.close)
        store = FolderStore(self, folder)
        try:
            store.open()
            for path in self._logs:
                folder.link(path)
        except BaseException:
            store.close()
            raise
        store.seeded = self._seeds in folder.seeds()
        self.stores.append(store)
        folder.note_use()
        folders.register(folder.path)
        if self.witness is not None:
            self.witness.drew |= store.seeded
            if folder.project() != (project := inputs.project_stamps()):
                folder.write_project(project)
            self._write_first_ids(folder)
            # A later cache's samples come of these, so they depend on the same files.
            for log in folder.logs() if self.later else ():
                seen = Seen(
                    {path: Opened(stamp, 0) for path, stamp in log.files.items()}, set(), store.seeded
                )
                for witness in self.later:
                    witness.tell(seen)
        self._due_for_removal = True
        if store.had_records:
            self.progress.done = len(store.keys())
            self.remove_stale()
        else:
            self.progress.done = 0

    def _find_or_make(self) -> Folder | None:
        # The numbers come first, so that a folder that another rank makes now is found, or has our number.
        numbers = [folders.number_of(each) for each in self.path.glob(f"{self._name}-*")]
        caches = folders.caches_in(self.path)
        with ExitStack() as stack:
            found = [*self._candidates(caches, stack)]
            changes: list[_Change] = []
            for at, folder in enumerate(found):
                if (change := self._change_in(folder)) is None:
                    # Recordings that were made side by side, for example, leave copies.
                    self._stale |= {each.path for each in found[at + 1 :] if each.seeds() == folder.seeds()}
                    with suppress(FileNotFoundError):
                        return Folder(folder.path)
                    return None
                changes.append(change)
                self._stale.add(folder.path)
            if not (changes or self._rejected) and (old := released.unadopted(self._released_path, stack)):
                written_ns = released.written_ns(old) or 0
                if (change := self._change_since_release(old, written_ns)) is None:
                    return self._adopted(old, written_ns)
                changes.append(change)
                self._stale.add(old.path)
            return self._make(self.path / f"{self._name}-{max(numbers, default=0) + 1}", changes, caches)

    def _candidates(self, caches: dict[Path, dict[str, Any]], stack: ExitStack) -> Iterator[Folder]:
        """The folders that may serve this run: those for its seeds first, and then the newest."""
        found = []
        for path in sorted(caches, key=folders.number_of, reverse=True):
            if caches[path].get("name") != self._name or any(each.path == path for each in self._rejected):
                continue
            with suppress(FileNotFoundError):
                stack.callback((folder := Folder(path)).close)
                if folder.is_marked_stale():
                    self._stale.add(path)
                elif not (self.by_sample or folder.segments()):  # Until it is whole, it is its maker's alone.
                    folder.remove_if_empty()
                elif not (seeds := folder.seeds()) or self._seeds in seeds:
                    found.append(folder)
        return iter(sorted(found, key=lambda folder: not folder.seeds()))

    def _change_in(self, folder: Folder) -> _Change | None:
        if self.key is not None:
            return None
        try:
            logs = list(folder.logs())
        except FormatError as error:
            return _Change(folder, str(error))
        if reason := self._difference(logs):
            return _Change(folder, reason)
        if not logs or (stamps := folder.array("stamps")) is None or stamps.shape != self._stamps.shape:
            return _Change(folder, "its list of files is missing or does not fit")
        return self._changed_files(folder, stamps != self._stamps)

    def _difference(self, logs: list[Log]) -> str | None:
        for name, value in {item for log in logs for item in log.facts.items()}:
            if self._facts.get(name, value) != value:
                return f"{name} has changed"
        for name, version in {item for log in logs for item in log.libraries.items()}:
            if (now := inputs.version_of(name)) != version:
                return f"the version of {name} was {version}, and is now {now}"
        for path, stamp in {item for log in logs for item in log.files.items()}:
            if audit.stamp_of(path).stamp != stamp:
                return f"{path}, which its steps read, has changed"
        return None

    def _changed_files(self, folder: Folder, changed: NDArray[np.bool_]) -> _Change | None:
        for each, mask in zip(self._sources, self._by_source(changed), strict=True):
            if mask.any():
                path, others = urls.public(each.files.paths[int(mask.argmax())]), int(changed.sum()) - 1
                reason = f"{path} and {others:,} more of its files have" if others else f"{path} has"
                return _Change(folder, f"{reason} changed", changed)
        return None

    def _by_source(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(array, np.cumsum([len(each.files.paths) for each in self._sources], dtype=int))[:-1]

    def _change_since_release(self, folder: Folder, written_ns: int) -> _Change | None:
        if self.key is not None:
            return None
        for path in self._code.files:
            if audit.stamp_of(path).ctime_ns > written_ns:
                return _Change(folder, f"{path}, which its steps read, has changed")
        paths = chain.from_iterable(each.files.paths for each in self._sources)
        return self._changed_files(folder, released.are_newer(paths, written_ns))

    def unlogged_change(self, store: FolderStore) -> str | None:
        """Why the release's records are stale, to judge by the files that the compared samples opened."""
        if self.witness is None or (written_ns := released.written_ns(store.folder)) is None:
            return None
        path = released.newer_like(self.witness.opened(), written_ns)
        return path and f"{path}, which its steps may have read, has changed"

    def _adopted(self, old: Folder, written_ns: int) -> Folder:
        if self.witness is not None:
            self.witness.drew = True  # The release gave every record a seeded key.
        folder = Folder(old.path)
        with suppress(OSError):  # A folder that cannot be written is served as it is.
            folder.restrict(self._source_readers)
            if self.witness is not None:
                folder.add_seeds(self._seeds)
            self._describe(folder, written_ns)
        return folder

    # Making a folder.

    def _make(self, path: Path, changes: list[_Change], caches: dict[Path, dict[str, Any]]) -> Folder | None:
        folders.remove_abandoned(self.path)
        with naming(path):
            folder = Folder.draft(self.path, self._readers)
        try:
            intact = self._intact(changes[0]) if changes else None
            with naming(path):
                kept = 0 if intact is None else self._inherit(changes[0].folder, folder, intact)
                manifest = self._describe(folder, released.written_ns(changes[0].folder) if kept else None)
                if not folder.publish(path):
                    folder.discard()
                    return None
        except BaseException:
            folder.discard()
            raise
        superseded = list(self._superseded(manifest, caches))
        self._stale |= {change.folder.path for change in superseded}
        for change in changes[:1] or superseded[:1]:
            _warn(change, kept)
        return folder

    def _describe(self, folder: Folder, released_ns: int | None) -> dict[str, Any]:
        """Write all that a later run checks. The manifest comes last."""
        manifest: dict[str, Any] = {
            "pipeline": re.sub(r"\n *", "", str(self.before)),
            "source": self.before.start.describe_start(0),
            "kind": "samples" if self.by_sample else "recording",
            "key": self.key,
            "name": self._name,
            "row_seeds": self.key_rules.seeds,
            "released_ns": released_ns,
        }
        if self.key is None:
            with suppress(Exception):  # The source may have opened a handle since `identify`.
                manifest["outline"] = digest(self._cache_key, "outline")
            folder.write_array("stamps", self._stamps)
            folder.add_log(Log(self._facts, self._code.libraries, self._code.files))
        folder.write_manifest(manifest)
        return manifest

    def _readers(self, group: int) -> int:
        """Only its owner may read a cache whose data does not all come from files that we know."""
        known = {id(each.source) for each in self._sources if len(each.files.paths)}
        if inputs.opens_other_files(self.before) or any(
            id(leaf.source) not in known for leaf, _ in self.before.leaves()
        ):
            return stat.S_IRWXU
        return self._source_readers(group)

    def _source_readers(self, group: int) -> int:
        return functools.reduce(
            operator.and_, (each.readers(self.path, group) for each in self._sources), 0o777
        )

    def _intact(self, change: _Change) -> Ints | None:
        """The keys of the samples that a change to some files leaves as they were, if that can be told."""
        if change.files is None or not self.by_sample:
            return None
        firsts = change.folder.array("first_ids")
        old = [None] * len(self._sources) if firsts is None else self._by_source(firsts)
        masks: dict[int, NDArray[np.bool_]] = {}
        for each, changed, old_firsts in zip(self._sources, self._by_source(change.files), old, strict=True):
            if changed.any():
                if (mask := each.intact(changed, old_firsts)) is None:
                    return None
                masks[id(each.source)] = mask
        keys = [np.empty(0, np.int64)]
        for level in self.levels:
            for origin, source in enumerate(level.sources):
                ids = np.flatnonzero(masks[id(source)]) if id(source) in masks else np.arange(len(source))
                keys.append(level.plain_keys(origin, ids))
                if level.lister is not None:
                    keys.append(level.seeded_keys(derive(level.lister.order.seed, ids)))
        return np.concatenate(keys)

    def _inherit(self, old: Folder, new: Folder, intact: Ints) -> int:
        """Give a new folder the records with these keys, and return how many the old one had."""
        segments = old.segments()  # Before the logs, which another run may be adding to.
        logs = list(old.path.glob("*.seen"))
        if not len(intact) or not segments or self._difference(list(old.logs())):
            return 0
        for path in (*logs, *old.path.glob("*.dropped"), *segments):
            new.link(path)
        if old.seeds() or not logs:  # The first release's has no logs, and only seeded keys.
            new.add_seeds(self._seeds)
        store = DiskStore(new.path, new.file_mode)
        try:
            store.open()
            kept = np.isin(keys := store.keys(), intact)
            store.drop(keys[~kept])
        finally:
            store.close()
        return int(kept.sum())

    def _superseded(self, manifest: dict[str, Any], caches: dict[Path, dict[str, Any]]) -> Iterator[_Change]:
        """The caches of other names that a new one replaces. Those that have long been unused go as well."""
        for path, other in caches.items() if self.key is None else ():
            if other.get("key") is not None or other.get("source") != manifest["source"]:
                continue
            if folders.unused_seconds(path) > _UNUSED_SECONDS:
                self._stale.add(path)
            elif other.get("name") != self._name and other.get("outline", "") == manifest.get("outline"):
                with suppress(FileNotFoundError):
                    (folder := Folder(path)).close()
                    stamps = folder.project().items()
                    if edited := [file for file, stamp in stamps if audit.stamp_of(file).stamp != stamp]:
                        yield _Change(
                            folder, f"its steps differ, now that {', '.join(edited[:3])} was edited"
                        )

    # Filling and closing.

    def write_log(self, store: FolderStore) -> None:
        """Note what the steps have been seen to do, before the records that came of it are published."""
        if self.witness is None:
            return
        seen = self.witness.take()
        if seen.drew and not store.seeded:
            store.folder.add_seeds(self._seeds)
            store.seeded = True
        log = Log({}, inputs.libraries_of(seen.packages), {})
        # Code that walks a tree may come upon the cache's own files, which change as it fills.
        own = f"{os.path.abspath(self.path)}/" if folders.holds_only_caches(self.path) else ()
        for path, opened in seen.files.items():
            if opened is None or self._is_scratch(path, opened):
                continue
            if not f"{os.path.normpath(path)}/".startswith(own):
                log.files[path] = opened.stamp
        if not store.logged:
            log = Log(self._facts, log.libraries | self._code.libraries, log.files | self._code.files)
        if any(log):
            self._logs.append(store.folder.add_log(log))
        store.logged = True

    def _is_scratch(self, path: str, opened: Opened) -> bool:
        """Whether a file was made during this run and is gone again, as a subprocess's output may be."""
        return opened.ctime_ns > self._started_ns and audit.stamp_of(path) == audit.MISSING

    def remove_stale(self) -> None:
        """Call it once the folder in use has records. Until then, the change may be a passing fault."""
        if self._due_for_removal:
            self._due_for_removal = False
            for folder in self._rejected:
                folder.mark_stale()
            self._remove_stale()

    def _remove_stale(self) -> None:
        assert isinstance(self.store, FolderStore)
        for path in self._stale - {self.store.folder.path}:
            if folders.remove(path):
                _log.info("Removed the old cache in %s.", path)

    def _write_first_ids(self, folder: Folder) -> None:
        """They tell later whether a changed file has moved the samples of the files after it."""
        scanning = any(level.lister is not None and level.lister.frontier for level in self.levels)
        wanted = self.by_sample and any(each.by_sample for each in self._sources)
        if wanted and not scanning and not (folder.path / "first_ids.npy").exists():
            with suppress(Exception):  # Without them, a change only costs more.
                folder.write_array("first_ids", np.concatenate([each.first_ids() for each in self._sources]))

    def close(self) -> None:
        with self._lock:
            self._closed = True
        try:
            super().close()
        finally:
            if isinstance(store := self.store, FolderStore) and store.folder.segments():
                self._write_first_ids(store.folder)
            self._folders.close()
            if isinstance(store, FolderStore):
                store.folder.note_use()
                if not store.folder.remove_if_empty():
                    self._stale |= {folder.path for folder in self._rejected}
                    if not self._due_for_removal:
                        self._remove_stale()


def _warn(change: _Change, kept: int = 0) -> None:
    outcome = f"Its {kept:,} other records are kept." if kept else "It is made again."
    _log.warning("The cache in %s is stale: %s. %s", change.folder.path, change.reason, outcome)
