"""The one place that tells a path from a URL. Formats list, measure and read their files through it."""

import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import compress, islice
from numbers import Real
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats import paths as local
from headrace.formats import urls
from headrace.formats.columns import Ints
from headrace.formats.errors import FormatError
from headrace.formats.paths import PackedStrings, Path, digest, number_of, relative_names, without_sidecars
from headrace.formats.remote import listing
from headrace.formats.remote.addresses import Addresses, web_names
from headrace.formats.remote.client import Client
from headrace.formats.remote.copies import Copies
from headrace.formats.remote.fetch import Fetch, all_read
from headrace.formats.remote.waiting import check_wanted
from headrace.formats.storage.contents import Contents, ObjectContents, Stream, read_local
from headrace.formats.storage.extents import Bytes, Extent, Extents, Records
from headrace.formats.storage.statuses import stamps_of, statuses_of
from headrace.formats.storage.versions import Status, Versions

StorageOptions: TypeAlias = Mapping[str, Any] | None

_SPLIT = re.compile(r"(?<![a-z=])(train|test|val|valid|validation|dev|eval)(?![a-z])")
_HEAD_BYTES = 512  # Enough to tell the kind of a file, except for HDF5 with a user block.
_STAMPED_BYTES = 16 << 10
_FILES_AT_ONCE = 1 << 17  # Bounds the memory that looking at millions of files takes.
_MISSING = 0, 0o777, -1  # The stamp, the mode and the group of a missing file.


class FileStamps(NamedTuple):
    """The present state of a source's files, for a disk cache. Each array has an item for each path."""

    paths: PackedStrings
    """A path may occur more than once."""
    stamps: Ints
    """A hash of the inode, size and dates, or of an object's identity and version. 0 for a missing file."""
    modes: Ints
    """The permission bits. An object has 0o600, and a missing file 0o777."""
    groups: Ints
    """-1 for an object or a missing file."""
    files_of: Callable[[Ints], Ints] | None = None
    """Gives, for each id, the index of the one file that it comes from. It may scan the files.

    None means that any file may bear on any sample.
    """


class _Batch(NamedTuple):
    """Some paths and URLs."""

    is_url: NDArray[np.bool_]
    objects: list[str]
    """The URLs."""
    statuses: Status[Ints]
    """Of the others."""


class FileAccess:
    """Lists and reads one source's files, and holds each to the version that it first found.

    Only this object has the credentials and signatures of URLs, and a disk cache's name leaves it out.
    """

    def __init__(self, options: StorageOptions = None, title: str = "") -> None:
        """The local copy is named after `title`, or else after the first name that is given."""
        if not isinstance(options, Mapping | None):
            raise ValueError(f"storage_options must be a dict, not a {type(options).__name__}")
        self._options, self._title = dict(options or {}), title
        self._cap = self._options.pop("local_copy", None) or 0
        if not isinstance(self._cap, Real) or isinstance(self._cap, bool) or not float(self._cap) >= 0:
            raise ValueError(f"local_copy must be a number of bytes, such as 50e9, not {self._cap!r}")
        self._addresses = Addresses()
        self.versions = Versions()
        self._expects_stamps = False
        self._held: FileStamps | None = None
        self.remote = False
        """Whether `name` has been given a URL."""

    def name(self, path: Path, argument: str) -> str:
        """What to call a path or a URL that the user gave: absolute, and with no secret in it."""
        if url := urls.typed(path):
            name = self._addresses.name(url, argument)
            self.remote = True
        else:
            name = local.absolute(path, argument)
        self._title = self._title or name
        return name

    @cached_property
    def _client(self) -> Client:
        return Client(self._options, self._addresses)

    @cached_property
    def _copies(self) -> Copies | None:
        folder = local.cache_folder("copies", digest(os.fsencode(self._title)))
        return Copies(folder, self._cap) if self._cap else None

    def expand(self, patterns: Iterable[str]) -> Iterable[str]:
        """The files of each path, glob or folder in turn, sorted."""
        self._stat_urls(patterns)
        for pattern in patterns:
            yield from (
                local.with_braces(pattern, self._objects) if urls.is_url(pattern) else local.expand(pattern)
            )

    def _objects(self, patterns: list[str]) -> list[str]:
        self._stat_urls(patterns)
        return [url for pattern in patterns for url in listing.expand(self._client, pattern)]

    def walk(self, folder: str) -> Iterable[tuple[str, list[str]]]:
        """Each folder from `folder` down and the names of its files, in no order, without hidden ones."""
        return listing.walk(self._client, folder) if urls.is_url(folder) else local.walk(folder)

    def is_file(self, path: str) -> bool:
        """Whether there is a file or an object of this name."""
        return not self._stat_urls([path]) if urls.is_url(path) else os.path.isfile(path)

    def size(self, path: str) -> int:
        """The size of a file or an object, which from now on is held to this version."""
        if urls.is_url(path):
            return self._client.stamp(path).size
        self.versions.note(path, status := os.stat(path))
        return status.st_size

    def hold(self, paths: Iterable[str]) -> None:
        """From now on, hold each local file to this version, unless it has been seen before."""
        if self._expects_stamps and not self.remote:
            self._held = self.stamps(PackedStrings(paths))
        else:
            for _ in self._statuses(paths):
                pass

    @contextmanager
    def expecting_stamps(self) -> Iterator[None]:
        """For a run that will ask for `stamps` as it starts. Files listed until then need only one look."""
        self._expects_stamps, self._held = True, None
        try:
            yield
        finally:
            self._expects_stamps, self._held = False, None

    def _statuses(self, paths: Iterable[str], *, hold: bool = True) -> Iterator[_Batch]:
        paths = iter(paths)
        while batch := list(islice(paths, _FILES_AT_ONCE)):
            is_url = np.array([path.startswith(urls.SCHEMES) for path in batch])
            objects, files = (list(compress(batch, which.tolist())) for which in (is_url, ~is_url))
            statuses = statuses_of(files, check_wanted)
            if hold:
                self.versions.hold(files, statuses)
            yield _Batch(is_url, objects, statuses)

    def sizes(self, paths: Iterable[Any], missing: int = 0) -> Ints:
        """The size of each file. A missing one is no error, so that reading it fails only its own sample."""
        batches = [np.empty(0, np.int64)]
        for is_url, objects, found in self._statuses(map(os.fsdecode, paths)):
            batches.append(sizes := np.empty(len(is_url), np.int64))
            sizes[~is_url], errors = np.where(found.mode, found.size, missing), self._stat_urls(objects)
            sizes[is_url] = [missing if url in errors else self._client.stamp(url).size for url in objects]
        return np.concatenate(batches)

    def stamps(self, paths: PackedStrings, *, hold: bool = True) -> FileStamps:
        """Look at every file now. With `hold`, no later version can be read under a file's stamp."""
        held, self._held, self._expects_stamps = self._held, None, False
        if held is not None and np.array_equal(held.paths.blob, paths.blob):
            return held
        batches = [np.empty((0, 3), np.int64)]
        for is_url, objects, found in self._statuses(paths, hold=hold):
            batches.append(rows := np.full((len(is_url), 3), _MISSING))
            stamped = np.stack([stamps_of(found), found.mode & 0o777, found.group], 1)
            rows[~is_url] = np.where(found.mode[:, None], stamped, _MISSING)
            errors = self._stat_urls(objects)
            for at, url in zip(np.flatnonzero(is_url), objects, strict=True):
                if url not in errors:
                    rows[at, :2] = number_of(f"{self.identity(url)} {self._client.version(url)}"), 0o600
        return FileStamps(paths, *np.concatenate(batches).T.copy())

    def dates(self, paths: Sequence[Any]) -> list[str]:
        """For a disk cache's name: each existing file's mtime, or each object's identity and version."""
        missing = self._stat_urls(paths)
        self.hold(map(os.fsdecode, paths))
        return [
            f"{self.identity(path)} {self._client.version(path)}"
            if urls.is_url(path)
            else str(os.stat(path).st_mtime_ns)
            for path in paths
            if (path not in missing if urls.is_url(path) else os.path.exists(path))
        ]

    def identity(self, path: str) -> str:
        """A name for the file that does not depend on the symlink or signature that it is reached by."""
        return self._addresses.identity(path) if urls.is_url(path) else os.path.realpath(path)

    def version(self, path: str) -> bytes:
        """For a saved index. It covers the first bytes too, since dates can miss a quick rewrite."""
        if urls.is_url(path):
            return self._client.version(path).encode()
        contents = self.contents(path)
        status, head = contents.status, contents.read(0, _STAMPED_BYTES)
        return b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(head))

    def _stat_urls(self, paths: Iterable[Any]) -> Mapping[str, OSError]:
        """Ask for the sizes and versions of the URLs among `paths`, side by side. Returns their errors."""
        found = [path for path in paths if urls.is_url(path)]
        return self._client.ask_stamps(found) if found else {}

    def fetch(self, extents: Iterable[Extent]) -> Fetch:
        """The reads of these extents, ready to be run side by side on a loop."""
        return Fetch(self._client, self._copies, extents, self.versions)

    def read(self, extents: Sequence[Extent], *, here: bool = False) -> list[bytes]:
        """The bytes of each extent. With `here`, this thread makes the requests itself, one by one."""
        if not any(urls.is_url(extent[0]) for extent in extents):
            return all_read(read_local(extents, self.versions))
        fetch = self.fetch(extents)
        fetch.run_here() if here else fetch.wait()
        return all_read(fetch.records())

    def read_into(self, data: Bytes, starts: Ints, extents: Extents) -> None:
        """Put each extent at its start in `data`."""
        if self.remote:
            for start, record in zip(starts.tolist(), self.read([*extents]), strict=True):
                data.data[start : start + len(record)] = record
        else:
            from headrace.formats.storage.pread import read_into  # It loads Numba.

            read_into(data, starts, extents, self.versions)

    def heads(self, paths: Sequence[str]) -> list[bytes]:
        """Enough of the start of each file to tell its kind."""
        if not self.remote:
            return [self.contents(path).read(0, _HEAD_BYTES) for path in paths]
        return self.read([Extent(path, 0, min(self.size(path), _HEAD_BYTES)) for path in paths])

    def contents(self, path: str, *, here: bool = False) -> Contents:
        """The file's bytes by offset. `here` is as for `read`."""
        if not urls.is_url(path):
            return Contents(path, self.versions)

        def fetch(offset: int, length: int) -> bytes:
            return self.read([Extent(path, offset, length)], here=here)[0]

        return ObjectContents(path, self.size(path), fetch, random_access=here)

    def reader(self, path: str) -> Callable[[int, int], bytes]:
        """`contents(path).read`, with no file open between calls."""
        if urls.is_url(path):
            return self.contents(path).read
        return lambda offset, length: self.contents(path).read(offset, length)

    def chunk_reader(self, paths: PackedStrings, file: int) -> Callable[[int, int], bytes | Bytes]:
        """A quicker `reader`, for lengths that are known to fit in the file. It loads Numba."""
        if self.remote:
            return self.contents(paths[file]).read
        from headrace.formats.storage.pread import read_one

        return partial(read_one, paths, file, self.versions)

    def open(self, path: str) -> BinaryIO:
        """A file object, for libraries that want one."""
        # h5py holds its lock while it reads. Another thread could need that lock to collect garbage, so
        # waiting for one could deadlock.
        return io.BufferedReader(Stream(self.contents(path, here=True)))


class FileSet:
    """The `files` argument of a source: a path, a glob, a folder or a list of them. Listed on first use."""

    def __init__(self, files: Path | Iterable[Path], access: FileAccess) -> None:
        self.access = access
        if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable):
            files = [files]
        patterns = [access.name(each, "files") for file in files for each in web_names(file)]
        if not patterns:
            raise ValueError("files is empty. Give a path, a glob, a folder or a list of them.")
        # A set, or what `Path.glob` yields, comes in another order on another run.
        listed = isinstance(files, Sequence | np.ndarray)
        self._patterns = PackedStrings(patterns if listed else sorted(patterns))

    @cached_property
    def paths(self) -> PackedStrings:
        """Every file, in the order of reading."""
        return PackedStrings(self.access.expand(self._patterns))

    @cached_property
    def lengths(self) -> Ints:
        """The size of each of `paths`, or -1 for a missing file."""
        return self.access.sizes(self.paths, missing=-1)

    @cached_property
    def sizes(self) -> Ints:
        """As `lengths`, with 0 for a missing file."""
        return self.lengths.clip(0) if self.lengths.min() < 0 else self.lengths

    def fingerprint(self) -> str:
        """A hash of the relative names and the sizes."""
        return digest(relative_names(as_paths(self.paths, self.access)), self.sizes)

    def __repr__(self) -> str:
        first, others = self._patterns[0], len(self._patterns) - 1
        return f"[{first!r}, and {others} more]" if others else repr(first)


class DataFiles(FileSet):
    """Without the sidecars that a folder or a glob brings in, and of one split."""

    sidecars: ClassVar[str]
    """A regular expression for their names."""

    @cached_property
    def paths(self) -> PackedStrings:
        given, found = list(self._patterns), list(self.access.expand(self._patterns))
        if not (kept := self._data_among(found, without_sidecars(found, given, self.sidecars))):
            raise FormatError(f"{self!r} has no data, only {os.path.basename(found[0])} and its like.")
        _check_one_split(kept, given)
        return PackedStrings(kept)

    def _data_among(self, found: list[str], kept: list[str]) -> list[str]:
        """`kept` are those of `found` that are no sidecars."""
        return kept


def _check_one_split(paths: list[str], given: list[str]) -> None:
    """Refuse a folder or a glob that would join training data with data that is held out."""
    parts = [part for pattern in given for part in pattern.split("/")]
    globs = [part for part in parts if re.search(r"[*?[{]", part)]
    literal, asked = set(parts), set(_SPLIT.findall("/".join(globs)))
    unnamed = ("/".join(part for part in path.split("/") if part not in literal) for path in paths)
    splits = {split for name in unnamed for split in _SPLIT.findall(name)[-1:]}
    if "train" in splits and len(splits) > 1 and not splits <= asked:
        raise FormatError(
            f"{given[0]} has the splits {', '.join(sorted(splits))}. Name one by its folder, or a glob such "
            "as '*train*'. To read several together, give a list with an entry for each."
        )


def as_paths(names: PackedStrings, access: FileAccess) -> PackedStrings:
    """`names` with URLs spelt as paths, so that a bucket has the same fingerprint as its download."""
    return PackedStrings(map(urls.as_path, names)) if access.remote else names


def read_extents(extents: Extents, access: FileAccess, *, evenly: bool = False) -> Records:
    """The bytes of extents in files that are not compressed."""
    records = Records.empty(extents.lengths, evenly=evenly)
    access.read_into(records.data, records.starts, extents)
    return records
