"""Telling the machine's errors, such as a full disk, from a sample's."""

import errno
import mmap
import os
import re

_CODES = frozenset(
    {
        *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS),  # Storage.
        *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN),  # EAGAIN: too many processes.
    }
)
# Python and native libraries often give the system's reason only as text.
_REASONS = re.compile(
    "|".join(
        [
            *(re.escape(os.strerror(code)) for code in _CODES - {errno.ENOMEM}),
            "can't start new thread",
            "failed to map segment from shared object",
            "No usable temporary directory",
        ]
    )
)
_ALLOCATION = re.compile(f"{re.escape(os.strerror(errno.ENOMEM))}|Insufficient memory|bad_alloc")
_AMPLE_BYTES = 1 << 30


def is_machines(error: BaseException) -> bool:
    """Whether `error`, or one that led to it, says that the machine ran out of something.

    If an allocation fails while there is ample memory, it was too large, and the sample is at fault.
    """
    errors, seen = [error], set()
    while errors:
        if id(error := errors.pop()) in seen:
            continue
        seen.add(id(error))
        text = _systems_text(error)
        if (isinstance(error, OSError) and error.errno in _CODES) or _REASONS.search(text):
            return True
        if (isinstance(error, MemoryError) or _ALLOCATION.search(text)) and not _has_ample_memory():
            return True
        errors += filter(None, [error.__cause__, error.__context__])
        errors += error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return False


def _systems_text(error: BaseException) -> str:
    """The message of an error whose type reports system errors. Other types may quote a sample's text."""
    if isinstance(error, OSError) and error.strerror:
        return str(error.strerror)
    native = type(error).__module__ in ("cv2", "lmdb") or isinstance(error, OSError | ImportError)
    return " ".join(map(str, error.args)) if native or type(error) is RuntimeError else ""


def _has_ample_memory() -> bool:
    try:
        mmap.mmap(-1, _AMPLE_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    return True
