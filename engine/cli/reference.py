"""A pipeline of the user's, which a command is given as `module:name`."""

import importlib
import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import headrace as hr
from headrace.formats.errors import unadvised

_REFERENCE = re.compile(r"([\w./-]+|[^:]+\.py):[\w.]+")


def is_reference(paths: list[str]) -> bool:
    """Whether PATH names code and not data."""
    return len(paths) == 1 and bool(_REFERENCE.fullmatch(paths[0])) and not os.path.exists(paths[0])


def load(reference: str) -> Callable[[], hr.Pipeline]:
    """A function that makes the pipeline that `module:name` refers to."""
    path, _, name = reference.partition(":")
    sys.path.insert(0, os.getcwd())
    with blamed_on(reference):
        module = os.path.relpath(os.path.expanduser(path)).removesuffix(".py")
        if "." in os.path.dirname(module):  # A path such as "../train.py" cannot be spelt as a module's name.
            if not os.path.exists(f"{module}.py") and not os.path.isdir(module):
                raise hr.Error(f"{path}: there is no such file")
            folder, module = os.path.split(os.path.abspath(module))
            sys.path.insert(0, folder)
        found = operator.attrgetter(name)(importlib.import_module(module.replace("/", ".")))

    def make() -> hr.Pipeline:
        pipe = found() if callable(found) else found
        if not isinstance(pipe, hr.Pipeline):
            raise hr.Error(f"{reference} gives a {type(pipe).__name__}, not a Pipeline")
        return pipe

    return make


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a one-line error that starts with `name`."""
    try:
        yield
    except hr.SampleError as error:
        raise hr.Error(f"{unadvised(error)} See --skip-bad.") from None
    except hr.Error:
        raise
    except Exception as error:
        raise hr.Error(f"{name}: {type(error).__name__}: {error}") from None
