"""R-CNN's window file.

For each image it has `#` and the image's number, the path, the channels, height and width, and the count of
windows. Then a line for each window: its class, its overlap, and its inclusive corners x1, y1, x2, y2.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace import FormatError
from headrace.caffe.layers.text import lines_of
from headrace.formats import urls

_LINE = np.dtype([("label", "<i4"), ("overlap", "<f4"), ("box", "<i4", 4)])
_WINDOW = np.dtype([*_LINE.descr, ("image", "<i4"), ("line", "<i8")])


def read_windows(file: str) -> tuple[list[str], NDArray[Any]]:
    """The images' paths, and each window's label, overlap, box, image and line."""
    paths: list[str] = []
    windows = []
    with closing(lines_of(file)) as lines:
        reader = _Reader(file, lines)
        while reader.has_more():
            if (mark := reader.word("#")) != "#":
                raise reader.error(
                    f"expected '# {len(paths)}' to start an image, not {mark!r:.60}. "
                    "Is the count of windows before it too low?"
                )
            # Caffe would find a window's image by this number, in the order of the file.
            if (index := reader.number("the image's number")) != len(paths):
                raise reader.error(f"images are numbered from 0, so expected {len(paths)}, not {index}.")
            paths.append(reader.path())
            if (channels := reader.number("the number of channels")) != 3:
                raise reader.error(f"images are read in colour, so expected 3 channels, not {channels}.")
            reader.number("the height")
            reader.number("the width")
            windows.append(reader.windows(reader.number("the count of windows"), index))
    if not paths:
        raise FormatError(f"{file}: the window file is empty.")
    return paths, np.concatenate(windows)


class _Reader:
    def __init__(self, file: str, lines: Iterator[tuple[int, str]]) -> None:
        self._file, self._lines = file, lines
        self._number, self._rest = 0, ""

    def error(self, message: str) -> FormatError:
        return FormatError(f"{self._file}, line {self._number}: {urls.scrubbed(message)}")

    def has_more(self) -> bool:
        if not self._rest:
            self._number, self._rest = next(self._lines, (self._number, ""))
        return bool(self._rest)

    def word(self, what: str) -> str:
        if not self.has_more():
            raise self.error(f"the file ends before {what}.")
        word, self._rest = [*self._rest.split(None, 1), ""][:2]
        return word

    def number(self, what: str) -> int:
        if not (word := self.word(what)).isdecimal() or len(word) > 9:
            raise self.error(f"expected {what}, a whole number, not {word!r:.60}.")
        return int(word)

    def path(self) -> str:
        """A word; or the rest of the line, if that has spaces but does not go on with the channels."""
        line = self._rest if self.has_more() else ""
        try:
            urls.check_local(line, "the image")
        except ValueError as error:
            raise self.error(str(error)) from None
        word = self.word("the image's path")
        if all(part.replace(".", "").isdecimal() for part in self._rest.split()):
            return word
        self._rest = ""
        return line

    def windows(self, count: int, image: int) -> NDArray[Any]:
        lines = [(self._number, self._rest)] if self._rest and count else []
        self._rest = "" if lines else self._rest
        lines += islice(self._lines, count - len(lines))
        windows = np.empty(len(lines), _WINDOW)
        if lines:
            windows[list(_LINE.names or ())] = self._parse(lines, count)
            windows["image"], windows["line"] = image, [number for number, _ in lines]
            self._number = lines[-1][0]
        if len(lines) < count:
            raise self.error(f"the file ends after {len(lines)} of this image's {count} windows.")
        return windows

    def _parse(self, lines: list[tuple[int, str]], count: int) -> NDArray[Any]:
        try:
            windows = np.loadtxt([line for _, line in lines], _LINE, comments=None, ndmin=1)
            if np.isfinite(windows["overlap"]).all():
                return windows
        except ValueError:
            pass
        for half in (lines[: len(lines) // 2], lines[len(lines) // 2 :]) if len(lines) > 1 else ():
            self._parse(half, count)
        self._number, line = lines[0]
        raise self.error(
            f"expected one of this image's {count} windows, as `class overlap x1 y1 x2 y2` with spaces "
            f"between and whole numbers but for the overlap, not {line!r:.200}."
        )
