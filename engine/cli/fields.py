"""A sample of any format, as values by name."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.sniff import IMAGE_SUFFIXES, is_encoded

Fields = dict[str, Any]
"""A sample's values by name. A tuple is the steps of a SequenceExample's list."""

SIZE_KEYS = (
    ("height", "image/height", "rows"),
    ("width", "image/width", "cols"),
    ("channels", "image/channels", "depth"),
)
"""Where Examples say what shape their image has."""

_RAW_TYPES = {1: "uint8", 4: "float32"}


def are_examples(records: list[bytes]) -> bool:
    """Whether at least half of those that are not empty are Examples."""
    return any(records) and 2 * sum(map(_is_example, records)) >= sum(map(bool, records))


def bytes_in(fields: Fields) -> int:
    """Roughly."""
    return sum(len(v) if isinstance(v, bytes | str) else getattr(v, "nbytes", 8) for v in fields.values())


def raw_image(value: bytes, fields: Fields) -> np.ndarray | None:
    """The pixels, if other fields give a shape that fits them."""
    found = [next((fields[key] for key in keys if key in fields), None) for keys in SIZE_KEYS]
    height, width, channels = (int(size) if isinstance(size, np.integer) else 0 for size in found)
    if min(height, width) < 1 or channels < 0 or len(value) % (height * width):
        return None
    depth = len(value) // (height * width)
    channels = channels or (depth if depth <= 4 else depth // 4)
    if not channels or depth % channels or depth // channels not in _RAW_TYPES:
        return None
    return np.frombuffer(value, _RAW_TYPES[depth // channels]).reshape(height, width, channels)


def is_rgba_or_float(value: Any, fields: Fields) -> bool:
    """Whether it has four raw bytes a pixel, and no field says how many channels they make."""
    if not isinstance(value, bytes) or is_encoded(value) or not fields.keys().isdisjoint(SIZE_KEYS[2]):
        return False
    return (pixels := raw_image(value, fields)) is not None and pixels.strides[1] == 4


def flatten(sample: Mapping[str, Any], prefix: str = "") -> Fields:
    """What is nested is named by its path."""
    fields: Fields = {}
    for name, value in sample.items():
        fields |= flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
    return fields


def _is_example(record: bytes) -> bool:
    """Other messages parse too, but with no keys, or with keys that are not words."""
    try:
        context, lists = formats.parse_sequence_example(record)
    except hr.FormatError:
        return False
    return bool(context or lists) and all(key and key.isprintable() for key in [*context, *lists])


def example_fields(record: bytes) -> Fields:
    """A list of one value is that value."""
    context, lists = formats.parse_sequence_example(record)
    fields = {key: values[0] if len(values) == 1 else values for key, values in context.items()}
    return fields | {key: tuple(steps) for key, steps in lists.items()}


def usual_image_suffix(samples: list[Fields]) -> str | None:
    """The commonest among these samples of a tar."""
    suffixes = Counter(key for sample in samples for key in sample if key in IMAGE_SUFFIXES)
    return max(suffixes, key=suffixes.__getitem__, default=None)


def tar_fields(sample: Fields, usual: str | None) -> Fields:
    """A PNG among JPEGs goes in the field of the others, and a class is a number."""
    fields = dict(sample)
    if usual and usual not in fields and (other := next((k for k in fields if k in IMAGE_SUFFIXES), None)):
        fields[usual] = fields.pop(other)
    for key in fields.keys() & {"cls", "class", "label"}:
        with suppress(ValueError):
            fields[key] = int(fields[key])
    return fields
