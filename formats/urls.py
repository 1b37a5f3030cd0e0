"""URLs as text. In a bucket's URL every character is part of the key; a web address may carry secrets."""

import posixpath
import re
from urllib.parse import quote, unquote

WEB = ("http://", "https://")
SCHEMES = ("s3://", "gs://", "az://", *WEB)
ANY_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
UNESCAPED = "/!$&'()*,;=:@[]|^"  # In a path, as obstore sends it.

_ABSOLUTE = ("/", *SCHEMES)
_SECRETS = re.compile(r"(?<=://)[^/?#\s]*@|[?#].*", re.DOTALL)
_SERVER = re.compile(r"\w+://([^/?#]*@)?(\[[^\]]*\]|[^/?#:@]*)(:\d{1,5}|:(?!.*@))?([/?#]|$)")
# Its "server" may be a user and the start of a password, as in "ftp://me:12/3@host".
_UNCLEAR = re.compile(r"\w+://[^/?#:]*:[^/?#]*[/?#].*@")
_IN_TEXT = re.compile(r"(\w+://)\S+")


def is_url(path: object) -> bool:
    """Whether it is a URL that we can read."""
    return isinstance(path, str) and path.startswith(SCHEMES)


def has_server(url: str) -> bool:
    """False if its port is no number, as when a password has a character that ends the server's name."""
    return _SERVER.match(url) is not None


def public(path: str) -> str:
    """What may be shown: a web address with no user, password or query."""
    return _SECRETS.sub("", path) if path[:8].lower().startswith(WEB) else path


def scrubbed(text: str) -> str:
    """`text`, with the same taken out of all that looks like a URL."""
    return _IN_TEXT.sub(
        lambda url: f"{url[1]}..." if _UNCLEAR.match(url[0]) else _SECRETS.sub("", url[0]), text
    )


def split(url: str) -> tuple[str, str]:
    """The bucket or the server, with its scheme; and the rest."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}", key


def join(folder: str, name: str) -> str:
    """The URL of a relative path. Only a file system knows `..` and `//`, so they are worked out here."""
    root, key = split(folder)
    name = quote(name, UNESCAPED, errors="surrogateescape") if folder.startswith(WEB) else name
    return root + posixpath.normpath("/" + f"{key}/{name}".lstrip("/"))


def resolve(prefix: str, name: str) -> str:
    """Where `name` is, if relative names start with `prefix`: a folder's path or URL, and a slash."""
    if name.startswith(_ABSOLUTE):
        return name
    return prefix + name if prefix.startswith("/") else join(prefix, name)


def as_path(path: str) -> str:
    """A URL spelt as a copy of its server would be, under `/`."""
    if not is_url(path):
        return path
    return "/" + (unquote(path) if path.startswith(WEB) else path).partition("://")[2]
