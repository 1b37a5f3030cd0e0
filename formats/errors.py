"""The errors that headrace raises."""

from typing import Any

SKIP_ADVICE = "Pass on_error='skip' to go on without it."


class Error(Exception):
    """The base of every error that headrace defines."""


class FormatError(Error):
    """A file is damaged, or is not what its source expects."""


class StoreError(Error):
    """A store cannot be used. That is no sample's fault, so it ends a run under any `on_error`."""


class SampleError(Error):
    """One sample could not be made. The original error is its `__cause__`.

    `key` is the sample's file and record, or else its index; `stage` names the step that failed.
    """

    def __init__(self, message: str, key: str | int, stage: str) -> None:
        super().__init__(message)
        self.key = key
        self.stage = stage

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.key, self.stage)


def unadvised(error: SampleError) -> str:
    """Its message, for a caller that has no `on_error` to offer."""
    return str(error).removesuffix(f" {SKIP_ADVICE}")
