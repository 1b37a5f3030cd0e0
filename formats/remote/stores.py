"""From a URL and `storage_options` to an obstore store and a key in it."""

import base64
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from headrace.formats import urls
from headrace.formats.errors import StoreError
from headrace.formats.remote.failures import said

_MOST_STORES = 256
# obstore's own limit of 30 s is on a whole request, which a large object may need more than.
_TIMEOUTS = {"read_timeout": "20s", "timeout": "1day"}
_SHORTEST_SECRET = 6
_NO_KEY = re.compile(r"/\.{0,2}/|[\x00-\x1f\x7f]")  # obstore refuses or drops these.


class Stores:
    """Each has its own connections, and takes milliseconds to make, so they are kept."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self._made: dict[tuple[str, str], Any] = {}

    def find(self, url: str) -> tuple[Any, str]:
        """The store and the key for a URL that has its secrets in it."""
        root, key, fixed = *urls.split(url), ""
        if url.startswith(urls.WEB):
            parts = urlsplit(url)
            root, key = f"{parts.scheme}://{parts.netloc}", unquote(path := parts.path[1:])
            if not _is_sent_as(key, path):
                key, fixed = "", path
            fixed += f"?{parts.query}" if parts.query else ""
        if (store := self._made.get((root, fixed))) is None:
            if len(self._made) >= _MOST_STORES:
                self._made.clear()
            store = self._made[root, fixed] = self._make(root, fixed)
        return store, key

    def _make(self, root: str, fixed: str) -> Any:
        """`fixed` is what all of a web store's addresses have after the server, to be sent as it is."""
        from obstore import store

        options = dict(self.options)
        plain = [root, *(str(options[name]) for name in options if "endpoint" in name or name == "base_url")]
        client: Any = dict(_TIMEOUTS)
        if any(url.startswith("http://") for url in plain):
            client["allow_http"] = True
        client |= options.pop("client_options", None) or {}
        try:
            if not root.startswith(urls.WEB):
                return store.from_url(root, client_options=client, **options)
            if user := urlsplit(root).netloc.rpartition("@")[0]:  # obstore would not send it.
                login = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
                client["default_headers"] = {
                    "Authorization": f"Basic {login}",
                    **client.get("default_headers", {}),
                }
            address = f"{urls.public(root)}/{fixed}"
            return store.HTTPStore(address, client_options=client, retry_config=options.get("retry_config"))
        except Exception as error:
            reason = said(error, self.secrets())
        raise StoreError(f"{urls.public(root)}: obstore does not take these storage_options: {reason}")

    def secrets(self) -> list[str]:
        """Whatever in the options might be one, so that errors can leave it out."""
        return [text for text in _texts(self.options) if len(text) >= _SHORTEST_SECRET]

    def __reduce__(self) -> tuple[Any, ...]:
        return Stores, (self.options,)


def _is_sent_as(key: str, path: str) -> bool:
    """obstore spells a key its own way, but to a server a%2Fb need not be a/b, nor a%2Bb a+b."""
    safe = urls.UNESCAPED + "+"
    return quote(key, safe, errors="replace") == quote(
        path, safe + "%", errors="replace"
    ) and not _NO_KEY.search(f"/{key}/")


def check_usable() -> None:
    """Raise if obstore is missing, or would hang in this process."""
    if _first_process() != os.getpid():
        raise StoreError(
            "URLs cannot be read in a process that was forked from one that had read some: obstore would "
            "hang. Use headrace.Loader, or give DataLoader multiprocessing_context='spawn'."
        )


@cache
def _first_process() -> int:
    try:
        import obstore  # noqa: F401
    except ImportError:
        raise StoreError("Reading URLs needs obstore: pip install 'headrace[cloud]'") from None
    return os.getpid()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner in value.values():
            yield from _texts(inner)
    elif isinstance(value, str):
        yield value
