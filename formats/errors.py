"""The errors that headrace raises."""

import importlib
from typing import Any

SKIP_ADVICE = "Pass on_error='skip' to go on without it."


class Error(Exception):
    """The base of every error that headrace defines.

    Example:
        >>> issubclass(hr.FormatError, hr.Error) and issubclass(hr.SampleError, hr.Error)
        True
    """


class FormatError(Error):
    """A file is damaged, or is not what its source expects.

    Example:
        >>> _ = open("rows.bin", "wb").write(bytes(10))
        >>> try:
        ...     len(formats.FixedLength("rows.bin", record_bytes=4))
        ... except hr.FormatError as error:
        ...     print(error)
        /.../rows.bin: its 10 bytes are not a whole number of records of 4...
    """


class StoreError(Error):
    """A bucket or a server cannot be used. No sample is at fault, so it ends a run under any `on_error`."""


class LibraryError(Error, ImportError):
    """A library is not installed. No sample is at fault, so it ends a run under any `on_error`."""


class SampleError(Error):
    """One sample could not be made. The original error is its `__cause__`.

    Args:
        message: What went wrong.
        key: The sample's file and record, or else its index. It is kept as an attribute.
        stage: The name of the step that failed. It is kept as an attribute.

    Example:
        >>> try:
        ...     list(hr.Pipeline(["1", "two"]).map(int).open(workers=0))
        ... except hr.SampleError as error:
        ...     print(error.key, error.stage, type(error.__cause__).__name__)
        1 transformer(int) ValueError
    """

    def __init__(self, message: str, key: str | int, stage: str) -> None:
        super().__init__(message)
        self.key = key
        self.stage = stage

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.key, self.stage)


def unadvised(error: SampleError) -> str:
    """The error's message without the advice on `on_error`, for a caller that has no such option."""
    return str(error).removesuffix(f" {SKIP_ADVICE}")


def optional(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import a module that only `purpose` needs. The `extra` installs it, or else a package of its name."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        requirement = f"'headrace[{extra}]'" if extra else package
        raise LibraryError(f"{purpose} needs {package} ({error}): pip install {requirement}") from error
