"""Lists a bucket's keys as folders, in the same order and by the same rules as a download of it."""

import errno
import fnmatch
import glob
from array import array
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from headrace.formats import urls
from headrace.formats.errors import StoreError
from headrace.formats.paths import LITTER, is_hidden, number_of
from headrace.formats.remote.client import MOST_REQUESTS, Client
from headrace.formats.remote.failures import CredentialsError, UnsupportedError
from headrace.formats.remote.stores import ODD_KEY, Stamp, mark_of
from headrace.formats.remote.waiting import for_each

_PAGE_KEYS = 1000
_HADOOP_MARKER = "_$folder$"


class _Folder(NamedTuple):
    files: set[str]
    folders: set[str]


def walk(client: Client, folder: str) -> list[tuple[str, list[str]]]:
    """As `paths.walk`."""
    listing = _Listing(client)
    found: list[tuple[str, list[str]]] = client.wait(listing.walk, folder)
    client.stamps.add_rows(listing.stamps)
    if not any(listing.folders[folder]):
        raise FileNotFoundError(errno.ENOENT, "No object was found under", folder)
    return found


def expand(client: Client, pattern: str) -> list[str]:
    """As `paths.expand`."""
    if pattern.startswith(urls.WEB) and ("*" in pattern or pattern.endswith("/")):
        raise _unlistable(pattern)
    if pattern.startswith(urls.WEB):
        client.stamp(pattern)
        return [pattern]
    if (stamp := client.stamps.get(pattern)) and stamp.size:
        return [pattern]
    listing, (root, key) = _Listing(client), urls.split(pattern)
    paths = client.wait(listing.expand, root, key)
    client.stamps.add_rows(listing.stamps)
    if not paths:
        raise FileNotFoundError(errno.ENOENT, "No object was found (404)", pattern)
    return sorted(paths)


class _Listing:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.folders: dict[str, _Folder] = {}
        self.stamps = array("q")

    async def expand(self, root: str, key: str) -> set[str]:
        """The objects that `key` stands for. It is taken as a glob only if nothing has that name."""
        url, refusal = f"{root}/{key}".rstrip("/"), None
        try:
            stamp = self._client.stamps.get(url) or await self._client.ask_stamp(url)
        # Permission to list a prefix does not imply permission to read an object of that name.
        except OSError as error:
            refusal = error if isinstance(error, PermissionError) else None
        else:
            if not stamp.size:  # It may be the marker of a folder.
                with suppress(PermissionError, CredentialsError):
                    if found := await self._under(url):
                        return found
            return {url}
        found = await self._under(url)
        if not found and glob.has_magic(key):
            await self._match(found, root, *key.split("/"))
        if not found and refusal:
            raise refusal
        return found

    async def _under(self, top: str) -> set[str]:
        return {f"{folder}/{name}" for folder, names in await self.walk(top) for name in names}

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
        try:
            async for page in self._pages(top):
                for meta in page:
                    if (url := self._note(top, meta["path"], Stamp.of(meta))) != top:
                        folder, _, name = url.rpartition("/")
                        _reached(tree, folder).files.add(name)
                        doubtful.update(() if meta["size"] else [folder])
        except UnsupportedError:
            if not self._client.stores.can_sign(top):
                raise
            return await self._odd_levels(top)
        self.folders |= tree
        # A console marks a folder with the key "a/", which obstore lists as a file "a", usually empty.
        doubtful.update(folder for folder, (files, folders) in tree.items() if files & folders)
        await for_each(self._one_level, doubtful, MOST_REQUESTS)
        await self._as_written(top)

    async def _pages(self, top: str) -> AsyncIterator[Any]:
        """After a failure, the listing goes on from the last key."""
        pages, last = None, None

        async def request(store: Any, key: str) -> Any:
            nonlocal pages
            stream, pages = pages or store.list(key or None, offset=last, chunk_size=_PAGE_KEYS), None
            page, pages = await anext(stream, None), stream
            return page

        while page := await self._client.retried(partial(self._client.stores.ask, top, request)):
            last = page[-1]["path"]
            yield page

    async def _one_level(self, folder: str) -> _Folder:
        request = partial(
            self._client.stores.ask, folder, lambda store, key: store.list_with_delimiter_async(key or None)
        )
        try:
            found = await self._client.retried(request)
        except UnsupportedError:
            if not self._client.stores.can_sign(folder):
                raise
            await self._odd_levels(folder)
            return self.folders[folder]
        files, folders = set(), {path.rpartition("/")[2] for path in found["common_prefixes"]}
        for meta in found["objects"]:
            url = self._note(folder, meta["path"], Stamp.of(meta))
            name = url.rpartition("/")[2]
            if url != folder and (meta["size"] or not _is_marker(name, folders)):
                files.add(name)
        self.folders[folder] = _Folder(files, folders)
        await self._as_written(folder)
        return self.folders[folder]

    async def _as_written(self, folder: str) -> None:
        key = self._client.addresses.written_key(folder)
        if key and not any(self.folders[folder]) and self._client.stores.can_sign(folder):
            await self._odd_levels(folder, key if key.endswith("/") else f"{key}/")

    async def _odd_levels(self, top: str, prefix: str = "") -> None:
        """List without obstore, which fails on any key with `//`. Such a key gets a single slash here."""
        (root, key), tree = urls.split(top), {top: _Folder(set(), set())}
        empty = []
        async for path, stamp in _any_keys(self._client, top, prefix or (key and f"{key}/")):
            url = "/".join([root, *filter(None, path.split("/"))])
            if path.endswith("/"):
                _reached(tree, url)
                continue
            folder, _, name = self._note(top, url[len(root) + 1 :], stamp).rpartition("/")
            if name in (files := _reached(tree, folder).files):
                self._client.odd_keys[url] = None
            elif ODD_KEY.search(path):
                self._client.odd_keys[url] = path
            files.add(name)
            empty += [] if stamp.size else [(tree[folder], name)]
        for (files, folders), name in empty:
            files -= {name} if _is_marker(name, folders) else set()
        self.folders |= tree

    def _note(self, folder: str, key: str, stamp: Stamp) -> str:
        url = f"{urls.split(folder)[0]}/{key}"
        self.stamps.extend((number_of(url), *stamp))
        return url


async def _any_keys(client: Client, url: str, prefix: str) -> AsyncIterator[tuple[str, Stamp]]:
    """S3's own listing of all that starts with `prefix`."""
    query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}

    async def request() -> Any:
        address = await client.stores.signed(url, "", urlencode(query, quote_via=quote))
        return (await client.from_web(url, address)).data

    while True:
        try:
            page = ElementTree.fromstring(await client.retried(request))
        except ElementTree.ParseError as error:
            raise StoreError(f"{url}: the store's listing is not XML: {error}") from None
        decode = unquote_plus if page.findtext("{*}EncodingType") else str
        for item in page.iterfind("{*}Contents"):
            key, size, tag = (item.findtext(f"{{*}}{name}", "") for name in ("Key", "Size", "ETag"))
            yield decode(key), Stamp(int(size), mark_of(tag, 0))
        if not (token := page.findtext("{*}NextContinuationToken")):
            return
        query["continuation-token"] = token


def _is_marker(name: str, folders: set[str]) -> bool:
    """Whether an empty object only stands for a folder, as those of Hadoop and blobfuse do."""
    return name in folders or name.endswith(_HADOOP_MARKER)


def _reached(tree: dict[str, _Folder], folder: str) -> _Folder:
    if folder not in tree:
        above, _, name = folder.rpartition("/")
        _reached(tree, above).folders.add(name)
        tree[folder] = _Folder(set(), set())
    return tree[folder]


def _unlistable(url: str) -> ValueError:
    return ValueError(f"{url}: a web server cannot be listed. Give a list of URLs, or use ImageList.")
