"""Where Caffe aborts, we raise an error that names the layer."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace import Error


class LayerError(Error, ValueError):
    """Parameters do not suit each other, the blobs or the data."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Start the message of our errors, and of a file's, with `subject`. Their types stay."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(subject):  # A run that has failed raises one error again and again.
            error.args = (f"{subject}: {error}",)
        raise
    except OSError as error:
        if error.strerror and not error.strerror.startswith(subject):
            error.strerror = f"{subject}: {error.strerror}"
        raise
