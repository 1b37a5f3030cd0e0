"""One request to a web server, through aiohttp. obstore refuses legal answers, such as chunked ones."""

import asyncio
import base64
import calendar
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_tz
from functools import cached_property, lru_cache
from string import punctuation
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from isal.isal_zlib import crc32
from yarl import URL

from headrace.formats import urls
from headrace.formats.errors import StoreError
from headrace.formats.paths import number_of
from headrace.formats.remote import waiting
from headrace.formats.remote.failures import TransientError, broken, range_ignored, refused
from headrace.formats.remote.stores import TIMEOUTS, Answer, Span, Stamp, is_true, mark_of, seconds

_MOST_REDIRECTS = 20
_MOST_UNANNOUNCED_BYTES = 1 << 30  # A body that never ends, such as a camera's, would fill the memory.
_MOST_HEADER_BYTES = 256 << 10
_MOST_HEADERS = 1000
_MOST_KEPT_SERVERS = 64  # A list may name thousands, and each idle connection takes a descriptor.
_MOST_TARGETS = 4096
_LONGEST_PAUSE = 60
_REDIRECTS = (300, 301, 302, 303, 307, 308)
_RANGE = re.compile(r"(\d+)-(\d+)/(\d+|\*)")
_SIGNED = re.compile(r"^[^/]*//[^/?]*@|[?&][^&=]*(sig|signature|token)=", re.IGNORECASE)
# Servers often send such a file with a Content-Encoding, though the compressed bytes are the file itself.
_COMPRESSED = (".gz", ".tgz", ".gzip", ".zst", ".zstd")
_ENCODINGS = ("gzip", "deflate", "br", "zstd", "x-gzip", "compress")
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-encoding", "accept-language")
_LEGAL = punctuation.translate(dict.fromkeys(b'"<>`{}'))

_sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}


class Web:
    """One source's requests. Its `options` are obstore's `client_options`, as for buckets."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options = TIMEOUTS | {name.lower(): value for name, value in options.items()}
        self._timeout = aiohttp.ClientTimeout(
            total=seconds(options["timeout"]),
            sock_connect=seconds(options["connect_timeout"]),
            sock_read=seconds(options["read_timeout"]),
        )
        self._headers = {"user-agent": options.get("user_agent", "headrace"), "accept-encoding": "identity"}
        for name, value in options.get("default_headers", {}).items():
            self._headers[name.lower()] = value.decode() if isinstance(value, bytes) else value
        self._proxy_for = lru_cache(_MOST_KEPT_SERVERS)(self._find_proxy)
        self._servers: set[str | None] = set()
        self._targets: dict[str, str] = {}

    async def get(self, name: str, address: str, span: Span | None, *, measure: bool = False) -> Answer:
        """A part of the object, or all. With `measure`, only its stamp.

        Measuring is a GET of one byte, since many servers refuse HEAD or answer it differently.
        """
        span = (0, 1) if measure else span
        try:
            if target := self._targets.get(address):
                with suppress(StoreError, OSError, aiohttp.ClientError):  # The target may have expired.
                    return await self._get(name, address, target, span, measure)
                self._targets.pop(address, None)
            return await self._get(name, address, address, span, measure)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError) as error:
            failure = _translated(error, name)
        raise failure  # Outside the handler, so that no chained error quotes the address.

    async def _get(self, name: str, address: str, target: str, span: Span | None, measure: bool) -> Answer:
        decodes = name.startswith(urls.WEB) and not urls.public(name).lower().endswith(_COMPRESSED)
        response, target = await self._follow(name, address, target, span, decodes)
        async with response:
            headers, status = response.headers, response.status
            if status not in (200, 203, 206) and not (measure and span and status == 416):
                raise await self._refusal(name, address, response)
            if span and target != address and len(self._targets) < _MOST_TARGETS:
                self._targets[address] = target  # Another redirect may lead to a mirror with other ETags.
            encoded = decodes and _is_encoded(name, headers.get("Content-Encoding", ""))
            mark = mark_of(headers.get("ETag"), _date(headers.get("Last-Modified", "")))
            if found := _RANGE.search(headers.get("Content-Range", "")):
                start, stop, total = int(found[1]), int(found[2]) + 1, int(found[3].replace("*", "-1"))
                if not span and (start or stop < total):
                    raise broken(name, "the answer is a part, though the whole was asked for")
                if span and not encoded and (total > 0 or not measure):
                    return await _part(name, response, (start, stop), span, Stamp(total, mark))
            if not span or (measure and status in (200, 203) and not found and not encoded):
                size = None if encoded else response.content_length
                if measure and size is not None:
                    return Answer(Stamp(size, mark), b"")
                return await _whole(name, response, mark, announced=size is not None, keep=not measure)
        if not measure:
            raise range_ignored(name)
        return await self._get(name, address, target, None, measure)  # It is empty, or of an unknown size.

    async def _follow(
        self, name: str, address: str, target: str, span: Span | None, decodes: bool
    ) -> tuple[aiohttp.ClientResponse, str]:
        """The answer at the end of the redirects, and its address."""
        for _ in range(_MOST_REDIRECTS):
            url, headers = _as_written(target), self._headers_for(address, target)
            plain = is_true(self._options.get("allow_http", address.startswith("http://")))
            if url.scheme != "https" and not (url.scheme == "http" and plain):
                raise StoreError(
                    f"{urls.public(name)}: it leads to an address that is not https. "
                    "To allow http, set storage_options={'client_options': {'allow_http': True}}."
                )
            if span:
                headers["range"] = f"bytes={span[0]}-{span[1] - 1}"
            if len(self._servers) < _MOST_KEPT_SERVERS:
                self._servers.add(url.raw_host)
            if url.raw_host not in self._servers:
                headers["connection"] = "close"
            proxy = self._proxy_for(url.scheme, url.raw_host)
            response = await _session().get(
                url,
                headers=headers,
                allow_redirects=False,
                auto_decompress=decodes and not span,
                timeout=self._timeout,
                proxy=proxy,
                ssl=self._tls if proxy or url.scheme == "https" else True,
            )
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response, target
            response.release()
            target = urljoin(target, response.headers["Location"])
        raise StoreError(f"{urls.public(name)}: the server redirects it over {_MOST_REDIRECTS} times.")

    def _headers_for(self, address: str, target: str) -> dict[str, str]:
        """A login goes only to the server that it was given for. So do headers, which may hold any key."""
        given, asked, headers = urlsplit(address), urlsplit(target), self._headers.copy()
        same = given.hostname == asked.hostname and given.port == asked.port
        if not same or (given.scheme, asked.scheme) == ("https", "http"):
            given = asked
            headers = {k: v for k, v in headers.items() if k in _PUBLIC_HEADERS}
        if user := given.netloc.rpartition("@")[0]:
            login = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode()
            headers.setdefault("authorization", f"Basic {login}")
        return headers

    async def _refusal(self, name: str, address: str, response: aiohttp.ClientResponse) -> Exception:
        body = b""
        with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            while len(body) < 4096 and (more := await response.content.read(4096)):
                body += more
        signed = name.startswith(urls.WEB) and bool(
            _SIGNED.search(address) or "authorization" in self._headers
        )
        error = refused(name, response.status, body.decode("latin-1"), signed=signed)
        if (
            isinstance(error, TransientError)
            and (pause := response.headers.get("Retry-After", "")).isdecimal()
        ):
            error.pause = min(float(pause), _LONGEST_PAUSE)
        return error

    def _find_proxy(self, scheme: str, host: str | None) -> str | None:
        proxies = getproxies()
        if given := self._options.get("proxy_url"):
            proxies = {"all": given, "no": self._options.get("proxy_excludes", "")}
        proxy = proxies.get(scheme) or proxies.get("all")
        if not proxy or proxy_bypass_environment(host, proxies):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    @cached_property
    def _tls(self) -> ssl.SSLContext | bool:
        if is_true(self._options.get("allow_invalid_certificates")):
            return False
        if not (
            roots := [*filter(None, map(self._options.get, ("root_certificate", "proxy_ca_certificate")))]
        ):
            return True
        context = ssl.create_default_context()
        for root in roots:
            context.load_verify_locations(cadata=root.decode() if isinstance(root, bytes) else root)
        return context


async def _part(name: str, response: Any, sent: Span, wanted: Span, stamp: Stamp) -> Answer:
    """Read a range. A cache may send more than was asked for, and a server with a limit may send less."""
    if not sent[0] <= wanted[0] < sent[1]:
        raise broken(name, "the answer is not the part that was asked for")
    try:
        data = await response.content.readexactly(min(sent[1], wanted[1]) - sent[0])
    except asyncio.IncompleteReadError:
        raise broken(name, "the answer broke off before its end") from None
    return Answer(stamp, data[wanted[0] - sent[0] :])


async def _whole(name: str, response: Any, mark: int, *, announced: bool, keep: bool) -> Answer:
    pieces, size, checksum = [], 0, 0
    async for piece in response.content.iter_any():
        size, checksum = size + len(piece), crc32(piece, checksum)
        if size > _MOST_UNANNOUNCED_BYTES and not announced:
            raise StoreError(
                f"{urls.public(name)}: the server does not tell its size, and it is over the limit of "
                f"{_MOST_UNANNOUNCED_BYTES >> 30} GiB for such answers. Download the file."
            )
        if keep:
            pieces.append(piece)
    return Answer(Stamp(size, mark), b"".join(pieces), checksum)


def _is_encoded(name: str, encoding: str) -> bool:
    """Servers also put a character set or "none" in this header, which browsers ignore."""
    used = [word for word in re.findall(r"[\w-]+", encoding.lower()) if word in _ENCODINGS]
    if used and (encoding.lower() != used[0] or used[0] in ("x-gzip", "compress")):
        raise StoreError(f"{urls.public(name)}: the Content-Encoding {', '.join(used)} cannot be decoded.")
    return bool(used)


def _as_written(address: str) -> URL:
    """Only what HTTP forbids is escaped: to a server a%2Fb need not be a/b, and a signature covers both."""
    parts = urlsplit(address)
    path = (
        urljoin("http://host", f"/.{parts.path}")[len("http://host") :] if "/." in parts.path else parts.path
    )
    rest = quote(path + (f"?{parts.query}" if parts.query else ""), _LEGAL, errors="surrogateescape")
    return URL(f"{URL(parts.scheme + '://' + parts.netloc.rpartition('@')[2])}{rest}", encoded=True)


def _date(text: str) -> int:
    """Seconds, as in a bucket's listing. A date in a form of the server's own still shows a change."""
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(text):
            return calendar.timegm(parts[:6]) - (parts[9] or 0)
    return number_of(text) if text else 0


def _translated(error: Exception, name: str) -> StoreError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return StoreError(
            f"{urls.public(name)}: the server's certificate is not trusted "
            f"({getattr(error.certificate_error, 'verify_message', '')}). "
            "Give its authority's in storage_options={'client_options': {'root_certificate': ...}}."
        )
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return broken(name, "the connection could not be made")
    if isinstance(error, TimeoutError):
        return broken(name, "the connection stalled")
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.http.HttpProcessingError):
        return broken(name, "the answer broke off before its end, or cannot be decoded")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return StoreError(f"{urls.public(name)}: the proxy answered {error.status}.")
    if isinstance(error, aiohttp.ClientResponseError):
        return broken(name, "the answer is not HTTP, or cannot be decoded")
    if isinstance(error, ValueError):
        return StoreError(f"{urls.public(name)}: the address, its redirect or a header is not valid.")
    return broken(name, "the connection broke off")


def _session() -> aiohttp.ClientSession:
    """The running loop's session. Each loop that gets here lasts as long as the process."""
    if (session := _sessions.get(loop := asyncio.get_running_loop())) is None or session.closed:
        session = _sessions[loop] = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=_MOST_HEADER_BYTES,
            max_field_size=_MOST_HEADER_BYTES,
            max_headers=_MOST_HEADERS,
        )
        waiting.close_at_exit(session.close)
    return session
