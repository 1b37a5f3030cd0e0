"""A bucket's keys as folders, so that they are found in the order and by the rules of a local copy."""

import errno
import fnmatch
import glob
from array import array
from typing import Any, NamedTuple

from headrace.formats import urls
from headrace.formats.folders import LITTER, is_hidden
from headrace.formats.remote.client import MOST_REQUESTS, Client
from headrace.formats.remote.stamps import Stamp, number_of
from headrace.formats.remote.waiting import for_each

_PAGE_KEYS = 1000


class _Folder(NamedTuple):
    files: set[str]
    folders: set[str]


def walk(client: Client, folder: str) -> list[tuple[str, list[str]]]:
    """As `folders.walk`."""
    listing = _Listing(client)
    found: list[tuple[str, list[str]]] = client.wait(listing.walk, folder)
    client.stamps.add_listed(listing.stamps)
    if not any(listing.folders[folder]):
        raise FileNotFoundError(errno.ENOENT, "No object was found under", folder)
    return found


def expand(client: Client, pattern: str) -> list[str]:
    """As `folders.expand`."""
    if pattern.startswith(urls.WEB) and ("*" in pattern or pattern.endswith("/")):
        raise _unlistable(pattern)
    if pattern.startswith(urls.WEB):
        client.stamp(pattern)
    if client.stamps.get(pattern):
        return [pattern]
    listing, (root, key) = _Listing(client), urls.split(pattern)
    paths = client.wait(listing.expand, root, key)
    client.stamps.add_listed(listing.stamps)
    if not paths:
        raise FileNotFoundError(errno.ENOENT, "No object was found (404)", pattern)
    return sorted(paths)


class _Listing:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.folders: dict[str, _Folder] = {}
        self.stamps = array("q")

    async def expand(self, root: str, key: str) -> set[str]:
        """A name that exists is never a pattern."""
        url, refusal = f"{root}/{key}".rstrip("/"), None
        try:
            await self._client.ask_stamp(url)
            return {url}
        except OSError as error:  # Leave to list a prefix is no leave to ask for an object of its name.
            refusal = error if isinstance(error, PermissionError) else None
        found = {f"{folder}/{name}" for folder, names in await self.walk(url) for name in names}
        if not found and glob.has_magic(key):
            await self._match(found, root, *key.split("/"))
        if not found and refusal:
            raise refusal
        return found

    async def _match(self, found: set[str], folder: str, part: str, *rest: str) -> None:
        if part == "**":
            inner, rest = [path for path, _ in await self.walk(folder)], rest or ("*",)
        elif rest and not glob.has_magic(part):
            inner = [f"{folder}/{part}"]
        else:
            files, folders = self.folders.get(folder) or await self._one_level(folder)
            names = {part} & (files | folders) or {
                name
                for name in fnmatch.filter(files | folders, part)
                if name not in LITTER and (part.startswith(".") or not name.startswith("."))
            }
            inner = [f"{folder}/{name}" for name in names & folders] if rest else []
            found.update(() if rest else (f"{folder}/{name}" for name in names & files))
        await for_each(lambda path: self._match(found, path, *rest), inner, MOST_REQUESTS)

    async def walk(self, top: str) -> list[tuple[str, list[str]]]:
        if top.startswith(urls.WEB):
            raise _unlistable(top)
        await self._all_levels(top)
        found, left = [], [top]
        while left:
            files, folders = self.folders.get(folder := left.pop()) or _Folder(set(), set())
            found.append((folder, [name for name in files if not is_hidden(name)]))
            left += [f"{folder}/{name}" for name in folders if not is_hidden(name)]
        return found

    async def _all_levels(self, top: str) -> None:
        tree, doubtful = {top: _Folder(set(), set())}, set[str]()

        async def request(store: Any, key: str) -> None:
            async for page in store.list(key or None, chunk_size=_PAGE_KEYS):
                for meta in page:
                    if (url := self._note(top, meta)) != top:
                        folder, _, name = url.rpartition("/")
                        _reached(tree, folder).files.add(name)
                        doubtful.update(() if meta["size"] else [folder])

        await self._client.ask(top, request)
        self.folders |= tree
        # The key "a/", by which a console keeps an empty folder, is listed like an empty file "a".
        await for_each(self._one_level, doubtful, MOST_REQUESTS)

    async def _one_level(self, folder: str) -> _Folder:
        found = await self._client.ask(
            folder, lambda store, key: store.list_with_delimiter_async(key or None)
        )
        inside = [url for meta in found["objects"] if (url := self._note(folder, meta)) != folder]
        files, folders = (
            {p.rpartition("/")[2] for p in paths} for paths in (inside, found["common_prefixes"])
        )
        self.folders[folder] = _Folder(files, folders)
        return self.folders[folder]

    def _note(self, folder: str, meta: Any) -> str:
        url = f"{urls.split(folder)[0]}/{meta['path']}"
        self.stamps.extend((number_of(url), *Stamp.of(meta)))
        return url


def _reached(tree: dict[str, _Folder], folder: str) -> _Folder:
    if folder not in tree:
        above, _, name = folder.rpartition("/")
        _reached(tree, above).folders.add(name)
        tree[folder] = _Folder(set(), set())
    return tree[folder]


def _unlistable(url: str) -> ValueError:
    return ValueError(f"{url}: a web server cannot be listed. Give a list of URLs, or use ImageList.")
