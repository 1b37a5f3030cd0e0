"""COCO's segmentations as masks. pycocotools draws them, but trusts its input, so that is checked here."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError, optional

_MOST_BYTES = 4 << 30  # Of one image's masks.
_REACH = 16  # How many of the image's longer sides a polygon's corner may be from the origin.


def pycocotools() -> Any:
    """The module `pycocotools.mask`, which only masks need."""
    return optional("pycocotools.mask", "Reading COCO's masks", "coco")


def masks_of(segmentations: list[str], height: int, width: int) -> NDArray[np.uint8]:
    """A mask of 0 and 1 for each object, from the JSON of its polygons or its run lengths."""
    if min(height, width) < 1 or height * width * max(len(segmentations), 1) >= _MOST_BYTES:
        raise FormatError(
            f"cannot make {len(segmentations)} masks of {width} by {height}. The annotations must have "
            f"each image's width and height, and its masks must take under {_MOST_BYTES >> 30} GiB."
        )
    masks = np.zeros((len(segmentations), height, width), np.uint8)
    for number, segmentation in enumerate(map(json.loads, segmentations)):
        if not segmentation:
            raise FormatError(f"its object {number} has no segmentation. Read the file without masks.")
        try:
            runs = (_stored_runs if isinstance(segmentation, dict) else _drawn_runs)(
                segmentation, height, width
            )
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise FormatError(f"the segmentation of its object {number} is bad: {reason}.") from None
        # Runs of 0 and 1 alternate, down each column in turn.
        masks[number] = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
    return masks


def _drawn_runs(polygons: Any, height: int, width: int) -> list[int]:
    corners = [np.array(polygon, float) for polygon in polygons]
    if any(flat.ndim != 1 or len(flat) % 2 for flat in corners):
        raise ValueError("each polygon must be a list of x, y, x, y, ...")
    if not all((abs(flat) <= _REACH * max(height, width)).all() for flat in corners):
        raise ValueError("a polygon has a corner far outside the image")
    # Fewer than three corners enclose nothing, and pycocotools would take four numbers for a box.
    if not (areas := [flat.tolist() for flat in corners if len(flat) >= 6]):
        return [height * width]
    tools = pycocotools()
    return _expanded(tools.merge(tools.frPyObjects(areas, height, width))["counts"])


def _stored_runs(rle: dict[str, Any], height: int, width: int) -> list[int]:
    if list(map(float, rle["size"])) != [height, width]:
        raise ValueError(f"its size is {rle['size']}, but the image's height and width are {[height, width]}")
    counts = rle["counts"]
    runs = _expanded(counts.encode()) if isinstance(counts, str) else list(map(int, counts))
    if sum(runs) != height * width or min(runs) < 0:
        raise ValueError(f"its runs do not add up to the image's {height * width:,} pixels")
    return runs


def _expanded(text: bytes) -> list[int]:
    """Compressed run lengths. pycocotools' `decode` leaves memory unset where they stop short of the end.

    Each letter holds five bits of a signed number, lowest first, and a sixth if more follow. From the fourth
    on, a number is the difference from the run before the last.
    """
    runs: list[int] = []
    value = shift = 0
    for letter in text:
        bits = letter - ord("0")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (bits & 16) << (shift - 4)
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return runs
