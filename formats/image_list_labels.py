"""An image list's labels: numbers, arrays or strings.

That is decided from all of them, so that one bad line cannot change the type of the rest unnoticed.
"""

import re
from array import array
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.formats.image_list_rows import NUMBERS, LineError
from headrace.formats.paths import PackedStrings
from headrace.formats.source import Ids

Labels: TypeAlias = NDArray[Any] | PackedStrings | None

_FRACTION = re.compile(r"[.eE]")
_COMMA_NUMBER = re.compile(r"[-+]?[0-9.]+,[0-9.]+")

_TEXT = -1  # A label's width is the count of its numbers, or this.


def labels_of(texts: list[str], ids: Ids, line_of: Callable[[int], int]) -> Labels:
    """The value of each of the distinct `texts`. `ids` says which of them each line has."""
    widths = np.array([_width(text) for text in texts])
    uses = np.bincount(ids)
    if uses[widths == _TEXT].sum() > uses[widths > 0].sum():
        widths[widths > 0] = _TEXT  # Among names, "747" is one more name.
    # The commonest width is taken to be the right one, so the error names the odd line, even the first.
    usual = int(np.bincount(widths - _TEXT, uses)[widths - _TEXT].argmax())
    width = widths[usual]
    if (widths != width).any():
        odd = int((widths != width).argmax())
        raise LineError(
            line_of(odd),
            f"it has {_describe(texts[odd], widths[odd])}, but line {line_of(usual)} has "
            f"{_describe(texts[usual], width)}. Every line needs the same kind of label.",
        )
    if width == _TEXT:
        return _strings(texts, line_of)
    return _numbers(texts, width, line_of) if width else None


def _width(text: str) -> int:
    return len(text.split()) if not text or NUMBERS.fullmatch(text) else _TEXT


def _describe(text: str, width: int) -> str:
    kind = {_TEXT: "text", 1: "one number"}.get(width, f"{width} numbers")
    return f"{kind} ({text!r:.60})".replace("\\t", " ") if width else "no label"


def _strings(texts: list[str], line_of: Callable[[int], int]) -> PackedStrings:
    for index, text in enumerate(texts):
        if "\t" in text:
            columns = text.split("\t")
            problem = f"several labels must all be numbers, not {columns!r:.200}. Keep one column of text."
            raise LineError(line_of(index), problem)
        if _COMMA_NUMBER.fullmatch(text):
            problem = f"{text!r} could be one number or two. Write 1234.5 for one, and a space between two."
            raise LineError(line_of(index), problem)
    return PackedStrings(texts)


def _numbers(texts: list[str], width: int, line_of: Callable[[int], int]) -> NDArray[Any]:
    floats = any(map(_FRACTION.search, texts))
    # A lone label comes out as a Python float, which should be 5.58 and not float32's 5.579999923706055.
    dtype = np.dtype(np.int64 if not floats else np.float64 if width == 1 else np.float32)
    values: array[Any] = array(dtype.char)
    for index, text in enumerate(texts):
        try:
            values.extend(map(float if floats else int, text.split()))
        except (OverflowError, ValueError):
            raise LineError(line_of(index), f"{text!r:.60} does not fit a 64-bit integer.") from None
    table = np.frombuffer(values, dtype)
    return table if width == 1 else table.reshape(-1, width)
