"""Cutting a large JSON object into small parts, since a parser holds the GIL until it has finished."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from headrace.formats.native import kernel

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'"\\,{}'
_SQUARE = 0x20  # The bit in which a square bracket differs from a curly one.
_BLANK = re.compile(rb"[ \t\r\n]*")

Decode = Callable[[Any], Any]


class JsonLists:
    """The text of a JSON object whose lists are parsed an item at a time. An unread list is not checked."""

    def __init__(self, text: bytearray) -> None:
        self._text = memoryview(text)
        self._marks, firsts = _marks(np.frombuffer(text, np.uint8))
        self._bounds = list(pairwise([*firsts.tolist(), len(self._marks)]))

    def outline(self, decode: Decode) -> Any:
        """Parse the object with its inner objects emptied, and each list as `[number]`, for `items`."""
        outline, start, shifts = bytearray(), 0, [(0, 0)]
        for number, (first, stop) in enumerate(self._bounds):
            outline += self._text[start : self._marks[first] + 1]
            outline += b"" if outline[-1] == _OPEN else b"%d" % number
            start = self._marks.item(stop - 1)
            shifts.append((len(outline), start - len(outline)))
        try:
            return decode(outline + self._text[start:])
        except msgspec.DecodeError as error:
            raise _moved(error, shifts) from None

    def items(self, number: int, name: str, decode: Decode) -> Iterator[Any]:
        """Parse each item of a list. An error says which item is bad, as in `name[7]`."""
        marks = self._marks[slice(*self._bounds[number])]
        if len(marks) == 2 and _BLANK.fullmatch(self._text[marks[0] + 1 : marks[1]]):
            return
        for place, (before, after) in enumerate(pairwise(marks.data)):
            try:
                yield decode(self._text[before + 1 : after])
            except msgspec.DecodeError as error:
                raise msgspec.DecodeError(f"{name}[{place}]: {_moved(error, [(0, before + 1)])}") from None


def _moved(error: Exception, shifts: list[tuple[int, int]]) -> Exception:
    """The error with its offset in the whole text. Each pair is an offset, and what to add from there on."""

    def moved(found: re.Match[str]) -> str:
        at = int(found[1])
        return f"(byte {at + max(pair for pair in shifts if pair[0] <= at)[1]})"

    return msgspec.DecodeError(re.sub(r"\(byte (\d+)\)", moved, str(error)))


@kernel
def _marks(text: Any) -> Any:
    """The offsets of the brackets and commas of the outermost value's own lists and objects.

    The second array has the index of each opening bracket. The text's end closes what is still open.
    """
    marks, firsts = [0][:0], [0][:0]  # Numba takes a list's type from an item.
    at = depth = 0
    quoted = False
    while at < len(text):
        letter = text[at]
        if letter == _QUOTE:
            quoted = not quoted
        elif quoted:
            at += letter == _BACKSLASH
        else:
            opens, closes = letter | _SQUARE == _OPEN, letter | _SQUARE == _CLOSE
            depth += opens
            if depth == 2 and (opens or closes or letter == _COMMA):
                if opens:
                    firsts.append(len(marks))
                marks.append(at)
            depth -= closes
        at += 1
    if depth > 1:
        marks.append(len(text))
    return np.array(marks), np.array(firsts)
