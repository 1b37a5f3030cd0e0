"""obstore's errors in our own words. Its messages quote signed URLs and whatever the server answered."""

import errno
import re
from collections.abc import Iterable
from http.client import responses

from headrace.formats import urls
from headrace.formats.errors import StoreError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
_REMEDY = "Check the store and `storage_options`. A public bucket needs {'skip_signature': True}."


class BrokenAnswerError(StoreError):
    """An answer began well and broke off. obstore asks again only if it can go on where that stopped."""


class RangeIgnoredError(StoreError):
    """The server answered a request for a part with the whole."""


def changed(url: str) -> OSError:
    """The error for an object that has been replaced."""
    reason = "The object has changed since this source first saw it. Make a new source"
    return OSError(errno.ESTALE, reason, urls.public(url))


def translated(error: Exception, url: str, secrets: Iterable[str]) -> Exception:
    """An OSError if it is about this object alone, and otherwise a StoreError."""
    name, (text, _, details) = urls.public(url), str(error).partition("\n\nDebug source:")
    if found := _STATUS.search(text):
        status, code = int(found[1]), _CODE.search(text)
        answer = f"{status} {responses.get(status, 'Error')}" + (f" ({code[1]})" if code else "")
        if status in (404, 410):
            return FileNotFoundError(errno.ENOENT, f"The store answered {answer}", name)
        if status == 403:
            reason = f"The store answered {answer}. Check the credentials, and that they may read it"
            return PermissionError(errno.EACCES, reason, name)
        if status in (412, 416):  # We ask only for bytes that it had.
            return changed(url)
        return StoreError(f"{name}: the store answered {answer}{_tries(text)}. {_REMEDY}")
    if text.startswith("Operation not supported: Range") or "non-partial response" in text:
        return RangeIgnoredError(
            f"{name}: the server ignores Range, so it cannot send parts of this large file. "
            "Use a server that can, or download the file."
        )
    what = "stalled" if "TimedOut" in details or "Timeout" in details else "broke off"
    if "RetryError" in details:
        what = "could not be made" if "kind: Connect" in details else what
        return StoreError(f"{name}: the connection {what}{_tries(text)}. {_REMEDY}")
    if re.search("body|Range request", text, re.IGNORECASE):
        return BrokenAnswerError(f"{name}: the answer {what} before its end, again and again. {_REMEDY}")
    return StoreError(f"{name}: {said(error, secrets)}")


def said(error: Exception, secrets: Iterable[str]) -> str:
    """The first line of an error that we do not know."""
    text = urls.scrubbed(str(error).partition("\n")[0])
    for secret in secrets:
        text = text.replace(secret, "...")
    return text[:300]


def _tries(text: str) -> str:
    found = re.search(r"after (\d+) retries", text)
    return f", in each of {int(found[1]) + 1} tries" if found else ""
