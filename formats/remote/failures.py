"""Errors for failed requests. They are worded here, since libraries and servers quote signed URLs.

An OSError is about one object alone, so its samples may be skipped. A StoreError ends the run.
"""

import errno
import os
import re
from collections.abc import Iterable
from http import HTTPStatus

from headrace.formats import urls
from headrace.formats.errors import StoreError

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
_REGION = re.compile(r"<Region>([a-z0-9-]{1,30})</Region>")
_REGION_CODES = (
    "AuthorizationHeaderMalformed",
    "AuthorizationQueryParametersError",
    "IllegalLocationConstraintException",
    "PermanentRedirect",
)
_CREDENTIAL_CODES = re.compile(r"Token|Signature|AccessKey|Authenticat|Authoriz|Security|TimeTooSkewed")
# obstore reports a failed request for credentials like a failed request for the object.
_FOR_CREDENTIALS = re.compile(
    r"token request|credential provider|Error performing (PUT|POST) "
    r"|Error performing GET http://(169\.254\.|\[fd00:ec2:|[^/]*/latest/meta-data/)"
)
_ODD_KEY = re.compile(r'path: (".{0,200}")')
_CHECK = "Check the store and `storage_options`."
_GIVE_KEYS = (
    "Give keys in `storage_options` or the environment. A public bucket needs {'skip_signature': True}."
)


class TransientError(StoreError):
    """The same request may succeed later. The server may have asked for `pause` seconds of rest."""

    pause = 0.0


class RefusedError(StoreError):
    """The store answered with a status that we have no remedy for."""


class CredentialsError(StoreError):
    """There are no credentials, or the store does not accept them."""


class UnreachableCredentialsError(CredentialsError):
    """The service that gives out credentials did not answer. Outside a cloud there is none."""


class RangeIgnoredError(StoreError):
    """The server answered a request for a part with the whole."""


class UnsupportedError(StoreError):
    """A key or an answer is legal, but obstore does not take it."""


def changed(url: str) -> OSError:
    """The error for an object that has been replaced. Its samples are bad, as a changed file's are."""
    reason = "The object has changed since this source first saw it. Make a new source"
    return OSError(errno.ESTALE, reason, urls.public(url))


def range_ignored(url: str) -> RangeIgnoredError:
    return RangeIgnoredError(
        f"{urls.public(url)}: the server ignores Range, or compresses its answers, so it cannot send parts "
        "of this large file. Use a server that can, or download the file."
    )


def broken(url: str, what: str) -> TransientError:
    return TransientError(f"{urls.public(url)}: {what}. {_CHECK}")


def refused(url: str, status: int, body: str, *, signed: bool = False) -> Exception:
    """The error for an answer's status. A `signed` web address carries its own credentials."""
    name, code = urls.public(url), found[1] if (found := _CODE.search(body)) else ""
    answer = f"{status} {_PHRASES.get(status, 'Error')}" + (f" ({code})" if code else "")
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"The store answered {answer}", name)
    if status in (412, 416):  # Only bytes that the object once had are asked for.
        return changed(url)
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return broken(url, f"the store answered {answer}")
    if url.startswith("s3://") and (status == 301 or code in _REGION_CODES):
        region = repr(found[1]) if (found := _REGION.search(body)) else "..."
        return StoreError(
            f"{name}: the store answered {answer}, as it does when the bucket is in another region. "
            f"Set storage_options={{'region': {region}}}, or AWS_REGION."
        )
    if status in (401, 407) or (status == 403 and signed) or _CREDENTIAL_CODES.search(code):
        remedy = "Check the address's password or signature." if url.startswith(urls.WEB) else _GIVE_KEYS
        return CredentialsError(
            f"{name}: the store answered {answer}, so the credentials are missing, wrong or expired. {remedy}"
        )
    if status == 403:
        reason = f"The store answered {answer}. Check the credentials, and that they may read it"
        return PermissionError(errno.EACCES, reason, name)
    return RefusedError(f"{name}: the store answered {answer}. {_CHECK}")


def translated(error: Exception, url: str, secrets: Iterable[str]) -> Exception:
    """Our error for one of obstore's, whose kind shows only in its text."""
    text, _, details = str(error).partition("\n\nDebug source:")
    status = int(found[1]) if (found := _STATUS.search(text)) else 0
    service = os.environ.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    if _FOR_CREDENTIALS.search(text) or (service and service in text):
        cause = f"Their service answered {status}" if status else "Their service did not answer"
        cause = said(error, secrets) if "credential provider" in text else cause
        busy = status == 429 or status >= 500
        kind = TransientError if busy else CredentialsError if status else UnreachableCredentialsError
        return kind(f"{url}: no credentials were found. {cause}. {_GIVE_KEYS}")
    if status or "BareRedirect" in details:
        return refused(url, status or 301, text)
    if "x-ms-resource-type: directory" in text:
        return IsADirectoryError(errno.EISDIR, "It is a folder", url)
    if text.startswith("Operation not supported: Range") or "NotPartial" in details:
        return range_ignored(url)
    if "InvalidPath" in details or text.startswith("Could not parse path"):
        key = f" {found[1]}" if (found := _ODD_KEY.search(details)) else ""
        return UnsupportedError(
            f"{url}: the key{key} has `//`, `/./`, `/../` or a control character, which cannot be used with "
            "this store. Rename that object, or name files and folders that do not hold it."
        )
    if re.search("header (missing|contained non)|contained non UTF-8", text, re.IGNORECASE):
        return UnsupportedError(f"{url}: {said(error, secrets)}. Change that metadata of the object.")
    if "panicked" in text:
        return StoreError(
            f"{url}: obstore could not form a request. Check that the endpoint starts with https:// or "
            "http://, and that no key, in `storage_options` or the environment, ends in a line break."
        )
    what = "stalled" if "TimedOut" in details or "Timeout" in details else "broke off"
    if "RetryError" in details:
        return broken(url, f"the connection {'could not be made' if 'kind: Connect' in details else what}")
    if re.search("body|Range request", text, re.IGNORECASE):
        return broken(url, f"the answer {what} before its end")
    return StoreError(f"{url}: {said(error, secrets)}")


def said(error: Exception, secrets: Iterable[str]) -> str:
    """The first line of an unrecognised error, without any secrets."""
    text = urls.scrubbed(str(error).partition("\n")[0])
    for secret in secrets:
        text = text.replace(secret, "...")
    return text[:300]
