"""Functions, transforms and other arguments as a recipe's text shows them."""

import dataclasses
import functools
import inspect
import reprlib
from typing import Any

import numpy as np

from headrace.transforms import Apply, Transform, Views


def call_text(name: str, /, *arguments: str, **keywords: Any) -> str:
    given = (f"{keyword}={value_text(value)}" for keyword, value in keywords.items() if value is not None)
    return f"{name}({', '.join([*arguments, *given])})"


def value_text(value: Any) -> str:
    if isinstance(value, Views):
        return call_text("Views", **value.views, field=None if value.field == "image" else value.field)
    if isinstance(value, tuple) and _holds_transforms(value):
        return f"[{', '.join(map(value_text, value))}]"
    if isinstance(value, Transform):
        fields = sorted(dataclasses.fields(value), key=lambda field: field.kw_only is True)
        given = {field: value_text(getattr(value, field.name)) for field in fields if field.repr}
        words = (
            text if field.default is dataclasses.MISSING and not field.kw_only else f"{field.name}={text}"
            for field, text in given.items()
            if text != value_text(field.default)
        )
        return call_text(type(value).__name__, *words)
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 4 else f"<{value.dtype} array of shape {value.shape}>"
    return name_of(value) if callable(value) else reprlib.repr(value)


def _holds_transforms(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_transforms, value[:8]))  # A source may be a tuple of any length.
    return isinstance(value, Transform | Apply)


def name_of(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    return str(getattr(fn, "__name__", type(fn).__name__))


def declared(fn: Any, name: str, default: Any) -> Any:
    """An attribute that the class of `fn` defines. A proxy's `__getattr__` declares nothing."""
    return getattr(fn, name) if hasattr(type(fn), name) else default


def is_async(fn: Any) -> bool:
    tests = inspect.iscoroutinefunction, inspect.isasyncgenfunction
    return any(test(candidate) for test in tests for candidate in (fn, type(fn).__call__))
