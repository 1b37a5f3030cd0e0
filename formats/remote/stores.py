"""Buckets, through obstore: from a URL and `storage_options` to a store, and one request to it."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from headrace.formats import urls
from headrace.formats.errors import StoreError
from headrace.formats.paths import number_of
from headrace.formats.remote.failures import said, translated
from headrace.formats.remote.waiting import note_cancelled, prepare_exit

T = TypeVar("T")
Span = tuple[int, int]

# obstore's default limits a whole request to 30 s, which is too short for a large object.
TIMEOUTS: dict[str, Any] = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "1day"}
ODD_KEY = re.compile(r"(^|/)\.{0,2}/|[\x00-\x1f\x7f]")  # obstore refuses these.

_MOST_STORES = 256
_SHORTEST_SECRET = 6
_SIGNED_FOR = timedelta(hours=1)
_UNITS = {
    "n": 1e-9,
    "u": 1e-6,
    "ms": 1e-3,
    "milli": 1e-3,
    "s": 1,
    "mo": 2.63e6,
    "M": 2.63e6,
    "m": 60,
    "h": 3600,
}
_UNITS |= {"d": 86_400, "w": 604_800, "y": 3.156e7}


class Stamp(NamedTuple):
    """Tells one version of an object from another."""

    size: int
    mark: int
    """A hash of its ETag, or else its date. 0 if the server gives neither."""

    @staticmethod
    def of(meta: Mapping[str, Any]) -> "Stamp":
        """From what obstore says of an object."""
        return Stamp(meta["size"], mark_of(meta["e_tag"], int(meta["last_modified"].timestamp())))


class Answer(NamedTuple):
    """What a store sent."""

    stamp: Stamp
    """Its size is -1 if a part came without it."""
    data: Any
    checksum: int | None = None
    """Of the whole object, if a web server sent that."""


def mark_of(tag: str | None, date: int) -> int:
    """A stamp's mark. Quotes are dropped, since Azure quotes an ETag in a header but not in a listing."""
    tag = (tag or "").removeprefix("W/").strip('"')
    return number_of(tag) if tag else date


class Stores:
    """obstore's store for each bucket. They are kept, since each has connections and is slow to make."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self._made: dict[tuple[str, str], Any] = {}

    async def ask(self, url: str, request: Callable[[Any, str], Awaitable[T]]) -> T:
        """Await `request(store, key)`. obstore's error is not chained to ours, since it may hold secrets."""
        root, key = urls.split(url)
        store = self.find(root)
        try:
            return await request(store, key)
        except asyncio.CancelledError:
            note_cancelled()
            raise
        except Exception as error:
            failure = translated(error, url, self._secrets())
        raise failure

    async def get(self, url: str, span: Span | None, *, measure: bool, blocking: bool) -> Answer:
        """A part of the object, or all, or with `measure` only its stamp."""
        options: Any = {"head": True} if measure else {"range": span} if span else {}

        async def request(store: Any, key: str) -> Answer:
            result = (
                store.get(key, options=options) if blocking else await store.get_async(key, options=options)
            )
            stamp, (start, stop) = Stamp.of(result.meta), result.range
            if measure:
                return Answer(stamp, b"")
            data = result.bytes() if blocking else await result.bytes_async()
            if len(data) != stop - start:
                raise ValueError("the body has another length than was asked for")
            return Answer(stamp, data)

        return await self.ask(url, request)

    def check_for_web(self) -> None:
        """Raise for an option that a web server would ignore. A bucket's own are allowed, to mix the two."""
        names = [name for name in self.options if name not in ("client_options", "retry_config")]
        if unknown := [name for name in names if not _is_bucket_option(name)]:
            raise StoreError(
                f"For a web server, storage_options has no key {', '.join(map(repr, unknown))}. It takes "
                "'local_copy', 'retry_config' and 'client_options', as in "
                "{'client_options': {'timeout': '60s', 'default_headers': {...}}}."
            )

    def can_sign(self, url: str) -> bool:
        """Whether `signed` works for this URL's bucket."""
        return url.startswith("s3://") and not self._is_set(url, "virtual_hosted_style_request")

    async def signed(self, url: str, key: str, query: str = "", *, blocking: bool = False) -> str:
        """A web address for any key in the S3 bucket of `url`, or with a `query` for the bucket itself.

        obstore signs only the keys that it takes. But it puts the bucket's name in the address as it is,
        so the rest is made a part of that name. A `#` cuts off the slash that obstore adds.
        """
        import obstore

        folder, slash, name = key.rpartition("/")
        if query or ODD_KEY.search(name):
            rest, name = f"?{query}#" if query else f"/{quote(key)}#", ""
        elif ODD_KEY.search(key):
            rest = f"{slash}{quote(folder)}"
        else:
            rest, name = "", key
        public = self._is_set(url, "skip_signature")
        store = self.find(urls.split(url)[0], rest, public=public)

        async def request(*_: Any) -> str:
            arguments: Any = store, "GET", name, _SIGNED_FOR
            return str(obstore.sign(*arguments) if blocking else await obstore.sign_async(*arguments))

        address = (await self.ask(url, request)).partition("#")[0]
        return re.split("[?&]X-Amz-", address)[0] if public else address

    def _is_set(self, url: str, name: str) -> bool:
        return is_true(self.find(urls.split(url)[0]).config.get(name, os.getenv(f"AWS_{name.upper()}")))

    def find(self, root: str, rest: str = "", *, public: bool = False) -> Any:
        """The store for a bucket. The other arguments are for `signed`."""
        place = root, f"{public} {rest}"
        if (store := self._made.get(place)) is None:
            if len(self._made) >= _MOST_STORES:
                self._made.clear()
            store = self._made[place] = self._make(root, rest, public)
        return store

    def _make(self, root: str, rest: str, public: bool) -> Any:
        from obstore import store

        # `Client` does the retrying, for buckets and web servers alike.
        options: Any = {**self.options, "retry_config": {"max_retries": 0}}
        endpoints = [str(options[name]) for name in options if "endpoint" in name or name == "base_url"]
        client: Any = dict(TIMEOUTS)
        if any(url.startswith("http://") for url in endpoints):
            client["allow_http"] = True
        client |= options.pop("client_options", None) or {}
        try:
            if root.startswith(urls.WEB):
                return store.HTTPStore(root, client_options=client)
            if not rest and not public:
                return store.from_url(root, client_options=client, **options)
            config = dict(self.find(root).config)
            config["bucket"] += rest
            if public:  # With no keys, obstore would look for some. The signature is then cut off.
                config |= {"access_key_id": "none", "secret_access_key": "none"}
            provider = None if public else options.get("credential_provider")
            return store.S3Store(config=config, client_options=client, credential_provider=provider)  # type: ignore[arg-type]
        except Exception as error:
            reason = said(error, self._secrets())
        raise StoreError(f"obstore does not take these storage_options: {reason}")

    def _secrets(self) -> list[str]:
        """Every string in the options that might be a secret, so that errors can leave it out."""
        return [text for text in _texts(self.options) if len(text) >= _SHORTEST_SECRET]

    def __reduce__(self) -> tuple[Any, ...]:
        return Stores, (self.options,)


@cache
def _is_bucket_option(name: Any) -> bool:
    """obstore publishes no list of its keys, but it checks them as it makes a store, with no request."""
    from obstore import store
    from obstore.exceptions import UnknownConfigurationKeyError

    def knows(make: Any, where: str, options: Any) -> bool:
        try:
            make(where, **options)
        except UnknownConfigurationKeyError:
            return False
        except Exception as error:  # Unless it is `client_options` refusing the key, it is about the value.
            return not str(error).startswith("Invalid key")
        return True

    # A bucket also takes the keys of `client_options`, such as "timeout", which a web server would not see.
    if not isinstance(name, str) or knows(store.HTTPStore, "https://server", {"client_options": {name: ""}}):
        return False
    return any(
        knows(kind, "bucket", {name: ""}) for kind in (store.S3Store, store.GCSStore, store.AzureStore)
    )


def is_true(value: Any) -> bool:
    """Read a boolean option as obstore does."""
    return str(value).lower() in ("true", "1", "on", "yes", "y")


def seconds(duration: Any) -> float:
    """Read a duration as obstore does: a timedelta, or text such as "1min 30s"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not (parts := re.findall(rf"([\d.]+)\s*({'|'.join(_UNITS)})", str(duration))):
        raise StoreError(f"A time in storage_options must be a timedelta or such as '20s', not {duration!r}.")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def check_usable() -> None:
    """Raise if the `cloud` extra is missing, or requests would hang in this process."""
    if _first_process() != os.getpid():
        raise StoreError(
            "URLs cannot be read in a process that was forked from one that had read some: it would "
            "hang. Use headrace.Loader, or give DataLoader multiprocessing_context='spawn'."
        )


@cache
def _first_process() -> int:
    if not all(map(find_spec, ["obstore", "aiohttp"])):
        raise StoreError("Reading URLs needs obstore and aiohttp: pip install 'headrace[cloud]'")
    prepare_exit()
    return os.getpid()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner in value.values():
            yield from _texts(inner)
    elif isinstance(value, str):
        yield value
