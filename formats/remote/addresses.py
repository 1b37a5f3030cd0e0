"""Gives each URL a name that may be shown and saved, and adds its secrets back only for a request."""

import re
import zlib
from urllib.parse import urlsplit

from headrace.formats import urls
from headrace.formats.paths import Path, braces, number_of

# The parameters of S3's, Google's, CloudFront's and Azure's signatures. Others may select the object.
_SIGNING = re.compile(
    r"(X-Amz-[\w-]+|X-Goog-[\w-]+|AWSAccessKeyId|GoogleAccessId|Key-Pair-Id|Policy|Expires|Signature"
    r"|sig|s[eiprstv]|sip|spr|srt|sdd|sk[estv]|sk[ot]id)=",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(r"(^|&|-)sig(nature)?=", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)([^/?#]*@)?")


def web_names(file: Path) -> list[Path]:
    """Expand the braces of a web address. Each result keeps the login and query. A path is unchanged."""
    if not (url := urls.typed(file)) or not url.startswith(urls.WEB):
        return [file]
    scheme, login, rest = _LOGIN.split(url, maxsplit=1)
    path, mark, query = rest.partition("?")
    pattern, end = (path, mark + query) if "," in query else (rest, "")  # Such a query may be JSON.
    return [f"{scheme}{login or ''}{name[len(scheme) :]}{end}" for name in braces(scheme + pattern)]


class Addresses:
    """The URLs that one source was given."""

    def __init__(self) -> None:
        self._signed: dict[str, str] = {}  # The whole URL for each name that leaves a secret out.
        self._bare: set[int] = set()  # Checksums of the addresses with no secret. A false match is harmless.
        self._doubled: dict[str, str] = {}  # The original key of each folder that was given with `//`.

    def name(self, url: str, argument: str) -> str:
        """Check a URL that the user gave as `argument`, and note its secrets."""
        root, key = urls.split(url)
        if not urls.is_url(url) or root.endswith("://") or "\0" in url:
            known = ", ".join(urls.SCHEMES)
            raise ValueError(
                f"{argument} must be a path or start with one of {known}: {urls.scrubbed(url)!r}"
            )
        if not url.startswith(urls.WEB):
            if "@" in root or ":" in root.partition("://")[2]:
                raise ValueError(
                    f"{argument} must name just a bucket. Put keys and endpoint in storage_options."
                )
            if _SIGNATURE.search(key.partition("?")[2]):  # It would otherwise be shown as part of the key.
                raise ValueError(
                    f"{argument} has a signature, which a bucket's URL cannot carry. "
                    "Put it in storage_options, as Azure's 'sas_key', or give the https address."
                )
            if "//" in f"/{key}".rstrip("/"):
                folder = key[: f"/{key}".rstrip("/").rindex("//")]
                self._doubled[urls.join(root, folder).rstrip("/")] = f"{folder}/"
            return urls.join(root, key).rstrip("/")
        if not urls.has_server(url):  # The URL is not quoted, since any part of it could be secret.
            raise ValueError(
                f"{argument} has a port that is not a number. In a password, write / ? # as %2F %3F %23."
            )
        name, url = urls.public(url), url.partition("#")[0]
        checksum = zlib.crc32(name.encode(errors="surrogatepass"))
        if name == url and name not in self._signed:
            self._bare.add(checksum)
        elif checksum in self._bare or self._signed.setdefault(name, url) != url:
            self._signed[name := f"{name}#{len(self._signed)}"] = (
                url  # Two URLs differ only in their secrets.
            )
        if "@" in root and "?" not in root:  # A password is for the whole server.
            self._signed.setdefault(urls.public(root), root)
        return name

    def whole(self, url: str) -> str:
        """The name `url`, with the secrets that were given for it, or for a folder above it."""
        folder = url
        while self._signed and "://" in folder:
            for given in (f"{folder}/", folder) if folder != url else (url,):
                if given in self._signed:
                    start, mark, query = self._signed[given].partition("?")
                    return start + url[len(given) :] + mark + query
            folder = folder.rpartition("/")[0]
        return url

    def written_key(self, url: str) -> str | None:
        """The key as it was given, if that had `//`. That is usually a typo, so this key is tried second."""
        folder = url
        while self._doubled and "://" in folder:
            if folder in self._doubled:
                return self._doubled[folder] + url[len(folder) + 1 :]
            folder = folder.rpartition("/")[0]
        return None

    def identity(self, url: str) -> str:
        """A name that tells the object from others, and does not depend on its signature."""
        query = urlsplit(self.whole(url)).query if url.startswith(urls.WEB) else ""
        if _SIGNATURE.search(query):
            query = "&".join(part for part in query.split("&") if not _SIGNING.match(part))
        return urls.public(url) + (f"?{number_of(query)}" if query else "")
