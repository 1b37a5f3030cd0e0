"""Which fields are the image and the label."""

from collections.abc import Sequence
from copy import copy

import numpy as np

import headrace as hr
from headrace.cli.dataset import Dataset
from headrace.cli.fields import is_rgba_or_float
from headrace.cli.sniff import IMAGE_SUFFIXES, is_encoded
from headrace.cli.text import some

# The likeliest first.
_ENCODED = ("image", "image/encoded", *IMAGE_SUFFIXES)
_IMAGES = (*_ENCODED, "images", "img", "imgs", "image_raw", "encoded", "pixels", "data", "x")
_LABELS = ("label", "labels", "image/class/label", "cls", "class", "class_id", "target", "targets", "y")
_SMALLEST_SIDE = 8  # Below it, a table of numbers is likelier than a grey image.


def guess_fields(data: Dataset) -> None:
    """Set `data.image` and `data.label` where the user gave none, and check those that were given."""
    image, label = data.image, data.label
    for option, name in (("--image", image), ("--label", label)):
        if name is not None and data.peeked and name not in data.names:
            raise hr.Error(f"{option}: {data.name} has no field {name!r}, only {some(data.names, 20)}")
    if data.free_form:
        images = [name for name in data.names if _holds_images(data, name)]
        data.image = image or _pick(data, "--image", _likeliest(images, _IMAGES) or images)
        data.label = label or _pick(data, "--label", _likeliest(data.names, _LABELS))
        if any(is_rgba_or_float(fields.get(data.image or ""), fields) for fields in data.peeked):
            data.notes.append(
                f"{data.image!r} is taken as RGBA. If it is grey float32, add a feature channels = 1."
            )
    else:
        data.image = image or "image"
        data.label = label or (data.usual_label if "label" in data.names or not data.peeked else None)


def _likeliest(names: list[str], usual: Sequence[str]) -> list[str]:
    for ending in ("", "/"):  # A whole name is a better sign than the last part of one.
        for word in usual:
            if found := [
                n for n in names if n.lower() == word or (ending and n.lower().endswith(f"/{word}"))
            ]:
                return found
    return []


def _pick(data: Dataset, option: str, names: list[str]) -> str | None:
    if len(names) > 1:
        data.notes.append(f"any of {some(names)} could be the {option[2:]}. Choose with {option}.")
    return names[0] if len(names) == 1 else None


def _holds_images(data: Dataset, name: str) -> bool:
    trial, lengths = copy(data), set()
    trial.image = name
    for fields in data.peeked:
        try:
            picture = trial.picture(fields)
        except hr.FormatError:
            continue
        if isinstance(picture, bytes):
            if is_encoded(picture):
                return True
            lengths.add(len(picture))
        elif picture.shape[2] in (1, 3, 4) and (
            np.ndim(fields[name]) != 2 or min(picture.shape[:2]) >= _SMALLEST_SIDE
        ):
            return True
    if not lengths or name.lower() not in _IMAGES[:-2]:
        return False
    if data.examples and len(lengths) == 1 and not min(lengths) % 4 and min(lengths) >= _SMALLEST_SIDE**2:
        data.notes.append(f"{name!r} may be raw pixels, but no height and width features say in what shape.")
        return False
    return name.lower() in _ENCODED  # Then they are images, and damaged.
