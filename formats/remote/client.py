"""One request at a time: made when there is room, tried again if it breaks, and checked against a stamp."""

import asyncio
import errno
import logging
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from headrace.formats import urls
from headrace.formats.errors import StoreError
from headrace.formats.remote import waiting
from headrace.formats.remote.addresses import Addresses
from headrace.formats.remote.failures import BrokenAnswerError, RangeIgnoredError, changed, translated
from headrace.formats.remote.stamps import Stamp, Stamps
from headrace.formats.remote.stores import Stores, check_usable

T = TypeVar("T")
Span = tuple[int, int]

MOST_REQUESTS = 256
_SHARE_BYTES = 256 << 10  # A larger request counts as several, so at most 64 MiB are on their way.
_PAUSES = (0.1, 0.4, 1.6)
_MOST_DENIED = 100
_MOST_UNRANGED_BYTES = 16 << 20
_log = logging.getLogger("headrace")


class _Room:
    """The requests that one loop may have under way. They get their shares in the order of asking."""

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
    """What one source asks of stores."""

    def __init__(self, options: Mapping[str, Any], addresses: Addresses) -> None:
        self.stamps, self.addresses, self._stores = Stamps(), addresses, Stores(options)
        self._rooms: weakref.WeakValueDictionary[object, _Room] = weakref.WeakValueDictionary()
        self._unranged: set[str] = set()
        self._denied = 0  # In a row.
        self._nonce = uuid.uuid4().hex

    def stamp(self, url: str) -> Stamp:
        """The one that is known, or else wait for the store to give it."""
        return self.stamps.get(url) or self.wait(self.ask_stamp, url)

    def learn(self, many: Iterable[str]) -> dict[str, OSError]:
        """Ask for the stamps that are not known, side by side. Gives the errors of those that have none."""
        errors = {}

        async def ask(url: str) -> None:
            try:
                await self.ask_stamp(url)
            except OSError as error:
                errors[url] = error

        if unknown := {url for url in many if self.stamps.get(url) is None}:
            self.wait(waiting.for_each, ask, unknown, MOST_REQUESTS)
        return errors

    def wait(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a coroutine function that makes requests, from code that blocks."""
        check_usable()
        return waiting.wait(function, *arguments)

    def version(self, url: str) -> str:
        """For what is kept on disk. If the server would not show a change, no other source will match it."""
        size, mark = self.stamp(url)
        return f"{size} {mark or self._nonce}"

    async def ask_stamp(self, url: str) -> Stamp:
        """Ask the store, but give the first stamp that it gave."""
        if not url.startswith(urls.WEB) and not urls.split(url)[1]:
            raise IsADirectoryError(errno.EISDIR, "It is a whole bucket", url)
        # A URL that is signed for GET refuses HEAD. The body is then left unread.
        options = {"head": not (url.startswith(urls.WEB) and "?" in self.addresses.whole(url))}
        result = await self.ask(url, lambda store, key: store.get_async(key, options=options))
        return self.stamps.add(url, Stamp.of(result.meta))

    async def get(self, url: str, span: Span | None, stamp: Stamp | None, *, blocking: bool = False) -> Any:
        """A buffer with a part of the object, or all of it. With `blocking`, this never suspends."""
        size = stamp.size if stamp else 0
        if span and span != (0, size) and not (url in self._unranged and size <= _MOST_UNRANGED_BYTES):
            try:
                return await self._get(url, {"range": span}, span[1] - span[0], stamp, blocking)
            except RangeIgnoredError:
                if size > _MOST_UNRANGED_BYTES:
                    raise
            if not self._unranged:
                _log.warning("%s will be slow: its server ignores Range.", urls.public(url))
            self._unranged.add(url)
        data = await self._get(url, {}, size, stamp, blocking)
        return data if span in (None, (0, size)) else bytes(memoryview(data)[slice(*span or ())])

    async def _get(self, url: str, options: Any, size: int, stamp: Stamp | None, blocking: bool) -> Any:
        async def request(store: Any, key: str) -> Any:
            result = (
                store.get(key, options=options) if blocking else await store.get_async(key, options=options)
            )
            # The answer's own stamp, since not every server heeds If-Match.
            if stamp and Stamp.of(result.meta) != stamp:
                return None
            data = result.bytes() if blocking else await result.bytes_async()
            if stamp and len(data) != size:
                raise ValueError("the body has another length than was asked for")
            return data

        if (data := await self.ask(url, request, size, blocking=blocking)) is None:
            raise changed(url)
        return data

    async def ask(
        self, url: str, request: Callable[[Any, str], Awaitable[T]], size: int = 0, *, blocking: bool = False
    ) -> T:
        """`request(store, key)`. Its errors leave here with nothing of obstore's chained to them."""
        check_usable()
        store, key = self._stores.find(self.addresses.whole(url))
        most = (self._stores.options.get("retry_config") or {}).get("max_retries")
        for pause in (*_PAUSES[:most], None):
            try:
                if blocking:
                    answer = await request(store, key)
                else:
                    answer = await self._room().within(size, lambda: request(store, key))
                self._denied = 0
                return answer
            except Exception as error:
                failure = translated(error, url, self._stores.secrets())
            if pause is None or not isinstance(failure, BrokenAnswerError):
                break
            time.sleep(pause) if blocking else await asyncio.sleep(pause)
        self._denied += isinstance(failure, PermissionError)
        if self._denied > _MOST_DENIED and isinstance(failure, PermissionError):
            raise StoreError(f"{failure}. That is over {_MOST_DENIED} in a row: have they expired?")
        raise failure

    def _room(self) -> _Room:
        loop = asyncio.get_running_loop()
        return self._rooms.get(loop) or self._rooms.setdefault(loop, _Room())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rooms": None, "_unranged": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rooms=weakref.WeakValueDictionary())
