"""Makes each request: it waits for capacity, retries failures, and checks the object's version, or stamp."""

import asyncio
import errno
import logging
import random
import time
import uuid
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from headrace.formats import urls
from headrace.formats.errors import StoreError
from headrace.formats.remote import failures, waiting
from headrace.formats.remote.addresses import Addresses
from headrace.formats.remote.stores import Answer, Span, Stamp, Stores, check_usable, seconds
from headrace.formats.storage.versions import VersionTable

if TYPE_CHECKING:
    from headrace.formats.remote.web import Web

T = TypeVar("T")

MOST_REQUESTS = 256
_SHARE_BYTES = 256 << 10  # A larger request counts as several, so at most 64 MiB are on their way.
_MOST_DENIED = 100
_RECENT_OBJECTS = 4
_MOST_UNRANGED_BYTES = 16 << 20
_QUIET_DOWNLOADS = 32  # Before a warning. Sampling the contents for a state takes fewer.
_log = logging.getLogger("headrace")


class _Limiter:
    """Limits the requests in flight on one loop, by number and size. They start in the order of asking."""

    def __init__(self) -> None:
        self._shares, self._queue = asyncio.Semaphore(MOST_REQUESTS), asyncio.Lock()

    async def within(self, size: int, request: Callable[[], Awaitable[T]]) -> T:
        held = 0
        try:
            async with self._queue:
                while held <= min(size // _SHARE_BYTES, MOST_REQUESTS - 1):
                    await self._shares.acquire()
                    held += 1
            return await request()
        finally:
            for _ in range(held):
                self._shares.release()


class Client:
    """Makes one source's requests to buckets and web servers."""

    def __init__(self, options: Mapping[str, Any], addresses: Addresses) -> None:
        self.stamps = VersionTable(Stamp, np.int64)
        self.addresses, self.stores = addresses, Stores(options)
        self.odd_keys: dict[str, str | None] = {}
        """The key of each object that obstore cannot read. None if two keys have the same name."""
        self._checksums = VersionTable(Stamp, np.int64)  # Of objects that a web server sent whole.
        self._served = False
        self._readable: deque[str] = deque(maxlen=_RECENT_OBJECTS)  # The last objects that were served.
        self._limiters: weakref.WeakValueDictionary[object, _Limiter] = weakref.WeakValueDictionary()
        self._unranged: set[str] = set()
        self._downloads_for_parts = 0
        self._denied = 0  # How many requests in a row got a 403.
        self._nonce = uuid.uuid4().hex

    def stamp(self, url: str) -> Stamp:
        """The object's stamp. If it is not known, this blocks while the store is asked."""
        return self.stamps.get(url) or self.wait(self.ask_stamp, url)

    def ask_stamps(self, many: Iterable[str]) -> dict[str, OSError]:
        """Ask for the stamps that are not known, side by side. Returns the errors, by URL."""
        errors = {}

        async def ask(url: str) -> None:
            try:
                await self.ask_stamp(url)
            except OSError as error:
                errors[url] = error

        self.stamps.pack()
        self._checksums.pack()
        if unknown := {url for url in many if self.stamps.get(url) is None}:
            self.wait(waiting.for_each, ask, unknown, MOST_REQUESTS)
        return errors

    def check_any_readable(self, error: PermissionError) -> None:
        """If every object is refused, raise an error that ends the run, since no sample is at fault."""
        if self._denied > 1 and not self._readable:
            raise failures.CredentialsError(f"{error}. It answered so for every object.")

    def wait(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a coroutine function that makes requests, from code that blocks."""
        check_usable()
        return waiting.wait(function, *arguments)

    def version(self, url: str) -> str:
        """For indexes and copies on disk. With no ETag or date, it is unique to this source."""
        size, mark = self.stamp(url)
        return f"{size} {mark or self._nonce}"

    async def ask_stamp(self, url: str) -> Stamp:
        """Ask the store for the object's stamp, and raise if it differs from the first one."""
        if not url.startswith(urls.WEB) and not urls.split(url)[1]:
            raise IsADirectoryError(errno.EISDIR, "It is a whole bucket", url)

        async def request() -> Answer:
            try:
                return await self._request(url, None, measure=True)
            except (PermissionError, failures.RefusedError):
                if url.startswith(urls.WEB):
                    raise
            # Only the body of an answer tells a wrong key or region from a forbidden object. HEAD has none.
            return await self._request(url, (0, 1))

        return self._check(url, await self._answer(request), None)

    async def get(self, url: str, span: Span | None, stamp: Stamp | None, *, blocking: bool = False) -> Any:
        """A buffer with a part of the object, or all of it. With `blocking`, this never suspends."""
        size = stamp.size if stamp else 0
        if span and span != (0, size) and not (url in self._unranged and size <= _MOST_UNRANGED_BYTES):
            try:
                data = await self._get(url, span, span[1] - span[0], stamp, blocking)
                while (start := span[0] + len(data)) < span[1]:  # A server may send less than is asked for.
                    data = b"".join([data, await self._get(url, (start, span[1]), 0, stamp, blocking)])
                return data
            except failures.RangeIgnoredError:
                if size > _MOST_UNRANGED_BYTES:
                    raise
            self._unranged.add(url)
        data = await self._get(url, None, size, stamp, blocking)
        if not span or span == (0, size):
            return data
        self._downloads_for_parts += 1
        if self._downloads_for_parts == _QUIET_DOWNLOADS:
            _log.warning("%s will be slow: its server ignores Range.", urls.public(url))
        return bytes(memoryview(data)[slice(*span)])

    async def _get(self, url: str, span: Span | None, size: int, stamp: Stamp | None, blocking: bool) -> Any:
        request = partial(self._request, url, span, blocking=blocking)
        answer = await self._answer(request, size, blocking)
        self._check(url, answer, stamp)
        return answer.data

    async def _answer(
        self, request: Callable[[], Awaitable[Answer]], size: int = 0, blocking: bool = False
    ) -> Answer:
        """A plain 403 may mean one forbidden object or expired credentials. Asking for others tells which."""
        try:
            return await self.retried(request, size, blocking=blocking)
        except PermissionError as error:
            others = self._readable.copy()
            for url in others:
                if not await self._is_denied(url, blocking):
                    raise
            if others:
                raise failures.CredentialsError(
                    f"{error}. It now also refuses what it served before: have they expired?"
                ) from None
            raise

    async def _is_denied(self, url: str, blocking: bool) -> bool:
        try:
            await self._request(url, None, measure=True, blocking=blocking)
        except (OSError, StoreError) as error:
            return isinstance(error, PermissionError | failures.CredentialsError)
        return False

    def _check(self, url: str, answer: Answer, known: Stamp | None) -> Stamp:
        """Hold the object to its first answer. Not every server heeds If-Match, so we compare ourselves."""
        if url not in self._readable.copy():  # Another thread may be adding to it.
            self._readable.append(url)
        first = known or self.stamps.add(url, answer.stamp)
        same = answer.stamp.mark == first.mark and answer.stamp.size in (first.size, -1)
        if answer.checksum is not None:
            # The checksum is the better test, since a server may send no ETag, or a new one each time.
            contents = Stamp(answer.stamp.size, answer.checksum)
            if earlier := self._checksums.get(url):
                same = contents == earlier
            elif same:
                self._checksums.add(url, contents)
        if not same:
            raise failures.changed(url)
        return first

    async def _request(
        self, url: str, span: Span | None, *, measure: bool = False, blocking: bool = False
    ) -> Answer:
        if url.startswith(urls.WEB):
            self.stores.check_for_web()
            return await self.from_web(url, self.addresses.whole(url), span, measure, blocking)
        if url not in self.odd_keys:
            try:
                return await self.stores.get(url, span, measure=measure, blocking=blocking)
            except (failures.UnsupportedError, FileNotFoundError) as error:
                key = self.addresses.written_key(url)
                if not self.stores.can_sign(url) or not (key or isinstance(error, StoreError)):
                    raise
                key = key or urls.split(url)[1]
        elif (key := self.odd_keys[url]) is None:
            raise StoreError(f"{url}: two keys differ only in a doubled slash. Rename or delete one of them.")
        address = await self.stores.signed(url, key, blocking=blocking)
        answer = await self.from_web(url, address, span, measure, blocking)
        self.odd_keys[url] = key
        return answer

    async def from_web(
        self, url: str, address: str, span: Span | None = None, measure: bool = False, blocking: bool = False
    ) -> Answer:
        """One request for `address`, which errors call `url`."""
        request = partial(self._web.get, url, address, span, measure=measure)
        return waiting.run_here(request) if blocking else await waiting.on_our_loop(request)

    @cached_property
    def _web(self) -> "Web":
        from headrace.formats.remote.web import Web  # aiohttp is slow to import, and buckets seldom need it.

        if options := self.stores.options.get("client_options") or {}:
            self.stores.find("https://server")  # obstore checks their names and types, with no request.
        return Web(options)

    async def retried(
        self, request: Callable[[], Awaitable[T]], size: int = 0, *, blocking: bool = False
    ) -> T:
        """The answer to `request`, of `size` bytes. A transient failure is retried."""
        check_usable()
        pauses, tries = _pauses(self.stores.options.get("retry_config") or {}), 1
        while True:
            try:
                answer = await (request() if blocking else self._limiter().within(size, request))
                self._denied, self._served = 0, True
                return answer
            except PermissionError as error:
                self._denied += 1
                if self._denied > _MOST_DENIED:
                    raise failures.CredentialsError(
                        f"{error}. That is over {_MOST_DENIED} in a row: have they expired?"
                    ) from None
                raise
            except (failures.TransientError, failures.UnreachableCredentialsError) as error:
                if isinstance(error, failures.CredentialsError) and not self._served:
                    raise
                if (pause := next(pauses, None)) is None:
                    raise StoreError(f"{error} It was tried {tries} times.") from None
                pause = max(pause, getattr(error, "pause", 0))
            time.sleep(pause) if blocking else await asyncio.sleep(pause)
            tries += 1

    def _limiter(self) -> _Limiter:
        loop = asyncio.get_running_loop()
        return self._limiters.get(loop) or self._limiters.setdefault(loop, _Limiter())

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {
            "_limiters": None,
            "_unranged": set(),
            "_readable": self._readable.copy(),
            "odd_keys": self.odd_keys.copy(),
        }
        state.pop("_web", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _limiters=weakref.WeakValueDictionary())


def _pauses(config: Mapping[str, Any]) -> Iterator[float]:
    """Exponential back-off with jitter, from obstore's `retry_config` and with its defaults."""
    backoff, jitter = config.get("backoff") or {}, random.SystemRandom()
    end = time.monotonic() + seconds(config.get("retry_timeout", "3min"))
    pause = least = seconds(backoff.get("init_backoff", "100ms"))
    for _ in range(config.get("max_retries", 10)):
        if time.monotonic() > end:
            return
        yield pause
        longest = seconds(backoff.get("max_backoff", "15s"))
        pause = min(jitter.uniform(least, pause * backoff.get("base", 2)), longest)
