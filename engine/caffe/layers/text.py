"""The text files that layers read, and the paths in them."""

import os
from collections.abc import Generator

from headrace import FormatError
from headrace.formats import label_table


def lines_of(file: str) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank, with its number. As in Caffe, a path can be any bytes."""
    with open(os.path.expanduser(file), encoding="utf-8-sig", errors="surrogateescape") as text:
        try:
            yield from ((number, line.lstrip()) for number, line in label_table.lines_of(text))
        except label_table.LineError as error:
            raise FormatError(f"{file}, line {error.args[0]}: {error.args[1]}") from None


def path_of(start: str, name: str) -> str:
    """`start` is the working directory when the layer was set up. It may have changed since."""
    return os.path.join(start, os.path.expanduser(name))
