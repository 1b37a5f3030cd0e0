"""Which of an HDF5 file's data sets make up its samples."""

import math
from collections import Counter
from typing import Any

import headrace as hr
from headrace.cli.text import counted, some


def shapes_in(file: str) -> dict[str, tuple[int, ...]]:
    """The shape of each data set. It is empty for one that has no rows of values."""
    import h5py

    shapes = dict[str, tuple[int, ...]]()

    def visit(name: str | bytes, _: Any) -> None:
        item = opened.get(name)
        if isinstance(item, h5py.Dataset) and isinstance(name, str) and not name.startswith("#refs#"):
            if item.shape and not h5py.check_ref_dtype(item.dtype) and "MATLAB_empty" not in item.attrs:
                shapes[name] = item.shape
            else:
                shapes[name] = ()

    try:
        with h5py.File(file, "r", locking=False) as opened:
            opened.visititems_links(visit)
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        raise hr.Error(f"{file} cannot be read as HDF5: {error}") from None
    return shapes


def datasets_to_read(file: str, wanted: list[str | None], notes: list[str]) -> list[str]:
    """Those with the row count of a data set that is `wanted`, or else with the most values between them."""
    shapes, sizes = shapes_in(file), Counter[int]()
    for shape in filter(None, shapes.values()):
        sizes[shape[0]] += math.prod(shape)
    if not sizes:
        raise hr.Error(f"{file} has no data set with rows of values. It has only: {some(shapes) or 'groups'}")
    named = [shapes[name][0] for name in wanted if name and shapes.get(name)]
    rows = named[0] if named else max(sizes, key=sizes.__getitem__)
    if others := [name for name, shape in shapes.items() if shape[:1] != (rows,)]:
        notes.append(
            f"passing over the data sets that are not {counted(rows, 'row')} of values: {some(others)}. "
            "Name one with --image or --label to read those of its length."
        )
    return [name for name in shapes if name not in others]
