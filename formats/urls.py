"""URLs as text. In a bucket's URL every character is part of the key; a web address may carry secrets."""

import os
import posixpath
import re
from urllib.parse import quote, unquote

WEB = ("http://", "https://")
SCHEMES = ("s3://", "gs://", "az://", *WEB)
ANY_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
UNESCAPED = "/!$&'()*,;=:@[]|^"  # The characters that obstore leaves unescaped in a path.

_ABSOLUTE = ("/", *SCHEMES)
_SECRETS = re.compile(r"(?<=://)[^/?#]*@|[?#].*", re.DOTALL)
_SERVER = re.compile(r"\w+://([^/?#]*@)?(\[[^\]]*\]|[^/?#:@]*)(:\d{1,5}|:(?!.*@))?([/?#]|$)")
# A URL whose host and port may really be a user and the start of a password, as in "ftp://me:12/3@host".
_UNCLEAR = re.compile(r"\w+://[^/?#:]*:[^/?#]*[/?#].*@")
# A URL within text. A `Path` leaves it one slash, and it may have spaces in its password or before its query.
_IN_TEXT = re.compile(r"\b(\w\w+:/)/?((?:[^\s/@]*:[^/@\n]*@)?(?:[^?\n]*\?(?=\S*=))?\S*)")
_AROUND = "\ufeff\"'<> \t\r\n\xa0"
_AS_PATH = re.compile(r"(https?|s3|gs|az):/", re.IGNORECASE)


def is_url(path: object) -> bool:
    """Whether it is a URL that we can read."""
    return isinstance(path, str) and path.startswith(SCHEMES)


def has_server(url: str) -> bool:
    """False if the port is not a number, as happens when a password has an unescaped `/`, `?` or `#`."""
    return _SERVER.match(url) is not None


def typed(path: object) -> str | None:
    """`path` without the spaces or quotes that were pasted with it, if it is a URL. Otherwise None."""
    if not isinstance(path, str) or not (scheme := ANY_SCHEME.match(url := path.lstrip(_AROUND))):
        return None
    url = scheme[0].lower() + url[scheme.end() :]
    return url.rstrip(_AROUND) if len(url) < len(path) else url.rstrip() if url.startswith(WEB) else url


def check_local(path: str, argument: str) -> None:
    """Refuse a URL in any form, before the system's error for a missing file can quote its secrets."""
    if ":/" not in path:
        return
    if typed(path):
        raise ValueError(f"{argument} must be local, not the URL {scrubbed(path)!r}. Copy the data yourself.")
    # A mirror may really have a folder "https:".
    if _AS_PATH.search(path) and scrubbed(path) != path:
        mistaken = not os.path.lexists(path)
    else:
        start = _AS_PATH.match(path.lstrip(_AROUND))
        mistaken = start is not None and not os.path.isdir(start[0])
    if mistaken:
        raise ValueError(
            f"{argument} must be a path, but {scrubbed(path)!r} is a URL that was made into one. "
            "Where URLs are taken, give it as a str, with both slashes and no folder before it."
        )


def public(path: str) -> str:
    """`path` as errors may show it. A web address loses its user, password and query."""
    if path[:8].lower().startswith(WEB):
        return _SECRETS.sub("", path)
    return scrubbed(path) if _AS_PATH.search(path) and not is_url(path) else path


def scrubbed(text: str) -> str:
    """`text` with the secrets taken out of everything that looks like a URL, even one that is cut short."""

    def shown(found: re.Match[str]) -> str:
        start, url = text[found.start() : found.start(2)], f"{found[1]}/{found[2]}"
        if _UNCLEAR.match(url) or not has_server(url.rstrip("\"'.,)]")):
            return f"{start}..."
        return start + _SECRETS.sub("", url).partition("://")[2]

    return _IN_TEXT.sub(shown, text)


def split(url: str) -> tuple[str, str]:
    """The scheme with the bucket or server, and the key or path that follows."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}", key


def join(folder: str, name: str) -> str:
    """The URL of a relative path. Only a file system knows `..` and `//`, so they are worked out here."""
    root, key = split(folder)
    name = quote(name, UNESCAPED, errors="surrogateescape") if folder.startswith(WEB) else name
    return root + posixpath.normpath("/" + f"{key}/{name}".lstrip("/"))


def resolve(prefix: str, name: str) -> str:
    """The full path or URL of `name`. `prefix` is the folder of relative names, and ends in a slash."""
    if name.startswith(_ABSOLUTE):
        return name
    return prefix + name if prefix.startswith("/") else join(prefix, name)


def as_path(path: str) -> str:
    """A URL as the path that it would have in a mirror at `/`, such as "/bucket/key"."""
    if not is_url(path):
        return path
    return "/" + (unquote(path) if path.startswith(WEB) else path).partition("://")[2]
