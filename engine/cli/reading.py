"""Going through a data set in parallel, and hearing of every bad record."""

import logging
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import headrace as hr
from headrace.cli.progress import progress
from headrace.cli.text import counted

Result = TypeVar("Result")


class _Listener(logging.Handler):
    def __init__(self, hear: Callable[[logging.LogRecord], None]) -> None:
        super().__init__(logging.WARNING)
        self._hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        self._hear(record)


@contextmanager
def listening(hear: Callable[[logging.LogRecord], None]) -> Iterator[None]:
    """Give `hear` each of headrace's warnings."""
    logger, listener = logging.getLogger("headrace"), _Listener(hear)
    logger.addHandler(listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)


def sample_error(record: logging.LogRecord) -> hr.SampleError | None:
    """The bad sample that a warning is about."""
    return getattr(record, "sample_error", None)


def _hearing_of_bad(on_bad: Callable[[hr.SampleError], None]) -> AbstractContextManager[None]:
    """Give `on_bad` each sample that a run skips.

    The log has them all. `run.errors` keeps the latest 1,000, and more may come between two good samples.
    """

    def hear(record: logging.LogRecord) -> None:
        if error := sample_error(record):
            on_bad(error)

    return listening(hear)


@contextmanager
def distinct_bad() -> Iterator[Collection[hr.SampleError]]:
    """Collects the samples that runs skip. Each counts once, though every epoch meets it."""
    by_key: dict[str | int, hr.SampleError] = {}
    with _hearing_of_bad(lambda error: by_key.update({error.key: error})):
        yield by_key.values()


def reason(error: hr.SampleError) -> str:
    """What is wrong with the sample, without its name."""
    cause = error.__cause__
    if isinstance(cause, OSError) and cause.strerror:
        return cause.strerror
    return str(cause or error).removeprefix(f"{error.key}: ").rstrip(".")


def each(
    pipe: hr.Pipeline,
    work: Callable[[Any], Result],
    on_bad: Callable[[hr.SampleError], None] | None,
    title: str | None = None,
    total: int | None = None,
    finish: Callable[[Result, int], Result] | None = None,
) -> Generator[Result, None, None]:
    """`work` of each good sample, in order. With no `on_bad`, a bad one is an error. `title` is for a bar.

    `finish` is applied to each result in turn, with the sample's index in the source.
    """
    heard = 0

    def hear(error: hr.SampleError) -> None:
        nonlocal heard
        heard += 1
        if on_bad:
            on_bad(error)

    # Threads, since decoding, resizing and encoding release the GIL, and processes are slow to start.
    run = pipe.map(work, on="thread").open(on_error="skip" if on_bad else "raise", max_errors=None)
    try:
        with _hearing_of_bad(hear), run, progress(title, total) as show:
            for done, result in enumerate(run, 1):
                show(done + heard)
                yield finish(result, int(run.ids[0])) if finish else result
    except hr.SampleError as error:
        if not heard:  # Otherwise it says that all were bad, and each has been heard of.
            remedy = "`headrace check` lists every bad record, and --skip-bad leaves them out."
            raise hr.Error(f"{error.key}: {reason(error)}. {remedy}") from None


class Skipped:
    """An `on_bad` that counts."""

    def __init__(self, errors: Iterable[hr.SampleError] = ()) -> None:
        self.count, self.first = 0, ""
        for error in errors:
            self(error)

    def __call__(self, error: hr.SampleError) -> None:
        self.count, self.first = self.count + 1, self.first or f"{error.key}: {reason(error)}"

    def notes(self) -> list[str]:
        """One, if any record was bad."""
        return [f"left out {counted(self.count, 'bad record')}, such as {self.first}"] if self.count else []

    def nothing_in(self, name: str) -> hr.Error:
        """The error for a data set that gave no good record."""
        return hr.Error(
            f"{name}: no record is good. {self.first}" if self.count else f"{name} has no records"
        )
