"""The text files that layers read, and the paths in them."""

import os
from collections.abc import Generator
from functools import partial

from headrace import FormatError

MAX_LINE_CHARACTERS = 1_000_000


def lines_of(file: str) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number. As in Caffe, a path can be any bytes."""
    with open(os.path.expanduser(file), encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise FormatError(f"{file}, line {number}: this is not UTF-8 text, since it has a NUL byte.")
            if len(line) > MAX_LINE_CHARACTERS:
                raise FormatError(
                    f"{file}, line {number}: it is over the limit of {MAX_LINE_CHARACTERS:,} characters."
                )
            if line := line.strip():
                yield number, line


def prefix_of(root_folder: str) -> str:
    """`root_folder`, fixed against a change of directory. Caffe adds no slash to it."""
    return os.path.join(os.getcwd(), root_folder)
