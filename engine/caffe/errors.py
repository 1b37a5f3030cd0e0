"""Where Caffe aborts, headrace raises an error that names the layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace import Error


class LayerError(Error, ValueError):
    """A layer's parameters do not fit each other, its blobs or its data."""


@contextmanager
def error_prefix(subject: str) -> Iterator[None]:
    """Start the message of a headrace error or an OSError with `subject`, keeping the error's type."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(subject):  # A failed run raises the same error object every time.
            error.args = (f"{subject}: {error}",)
        raise
    except OSError as error:
        if error.strerror and not error.strerror.startswith(subject):
            error.strerror = f"{subject}: {error.strerror}"
        raise
