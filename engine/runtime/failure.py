"""An error that travels in a chunk, in the place of its sample."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle

from headrace.formats.errors import Error, LibraryError, StoreError
from headrace.runtime.machine import is_machines


@dataclass(slots=True)
class Failure:
    error: BaseException
    stage: str
    fatal: bool = False  # No sample is at fault, or a whole batch is, so `on_error` cannot let it through.

    def __post_init__(self) -> None:
        self.fatal = (
            self.fatal or isinstance(self.error, StoreError | LibraryError) or is_machines(self.error)
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self is CACHED or self is DROPPED:
            return "CACHED" if self is CACHED else "DROPPED"
        error = flatten_traceback(self.error)
        try:
            arrives_whole = str(pickle.loads(cloudpickle.dumps(error))) == str(error)
        except Exception:
            arrives_whole = False
        if not arrives_whole:
            notes = getattr(error, "__notes__", [])
            error = Error(describe(error))
            error.__notes__ = notes
        return Failure, (error, self.stage, self.fatal)


# Marks for rows on their way to a cache. Every step skips a Failure, and the cache removes these again.
CACHED = Failure(Error("it is in the cache"), "cache")
DROPPED = Failure(Error("a filter dropped it"), "cache")


class AllCached(list[Failure]):
    """The data of a chunk whose every row is CACHED. Its type spares each step a look at each row."""

    def __getitem__(self, rows: Any) -> Any:
        found = super().__getitem__(rows)
        return AllCached(found) if isinstance(found, list) else found


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def flatten_traceback(error: BaseException) -> BaseException:
    """Turn the traceback into a note. Frames do not pickle, and they keep their buffers alive."""
    if error.__traceback__ is not None:
        text = "".join(traceback.format_exception(error)).rstrip()
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error.__notes__ = [f"In the worker:\n{text}"]
    return error


def raisable(error: BaseException) -> Exception:
    """`error`, unless raising it would look like the end of the data, a cancellation or an exit."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapped = Error(f"a function in the pipeline raised {error!r}")
    wrapped.__cause__ = error
    return wrapped
