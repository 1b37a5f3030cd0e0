"""The types and shapes that each field has, over many samples."""

import io
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import headrace as hr
from headrace import formats
from headrace.cli.fields import Fields
from headrace.cli.pixels import decode
from headrace.cli.sniff import is_encoded
from headrace.transforms.codecs import type_of

Shape = tuple[int, ...]
Form = tuple[str | None, Shape]


def form_of(value: Any) -> Form:
    """A type, which an empty list does not have, and a shape."""
    if isinstance(value, bytes | str):
        return "bytes" if isinstance(value, bytes) else "str", ()
    if isinstance(value, list | tuple):
        kind, shape = form_of(value[0]) if value else (None, ())
        return f"steps of {kind}" if isinstance(value, tuple) else kind, (len(value), *shape)
    array = np.asarray(value)
    return array.dtype.name, array.shape


def encoded_form_of(value: Any) -> Form:
    """As `form_of`, but an image file has its own type and shape."""
    if is_encoded(value):
        from PIL import Image

        with suppress(Exception):  # Pillow's readers raise all kinds.
            if type_of(value) == "TIFF":  # Pillow knows no more than four bands.
                return "TIFF", decode(value, "UNCHANGED").shape
            with Image.open(io.BytesIO(value)) as image:
                return image.format, (image.height, image.width, len(image.getbands()))
    return form_of(value)


def quiet_headers() -> "warnings.catch_warnings[None]":
    """Pillow warns of large and odd images, though only their headers are read."""
    return warnings.catch_warnings(action="ignore")


@dataclass
class Alike:
    """Refuses an image whose form is not the first one's."""

    source: formats.Source
    first: tuple[Form, int] | None = None

    def check(self, form: Form, index: int, remedy: str) -> None:
        """Raise, with `remedy`, unless the image at `index` is like the first."""
        self.first = self.first or (form, index)
        if form != self.first[0]:
            found, first = self._describe(form, index), self._describe(*self.first)
            raise hr.Error(f"the images differ: {found}, but {first}. {remedy}.")

    def _describe(self, form: Form, index: int) -> str:
        words = filter(None, [" x ".join(map(str, form[1])), form[0]])
        return f"{self.source.key(index)} has {' '.join(words)}"


@dataclass
class Survey:
    """How often each field has each form."""

    samples: int = 0
    forms: dict[str, Counter[Form]] = field(default_factory=dict)

    def add(self, forms: Fields) -> None:
        """Count one sample, given as the form of each field."""
        self.samples += 1
        for name, form in forms.items():
            if name not in self.forms:
                self.forms[name] = Counter()
            self.forms[name][form] += 1

    def types(self, name: str) -> list[str]:
        """Those that the field has had, sorted."""
        return sorted({kind for kind, _ in self.forms[name] if kind})

    def shapes(self, name: str) -> set[Shape]:
        """Those that the field has had."""
        return {shape for _, shape in self.forms[name]}

    def missing(self, name: str) -> int:
        """In how many samples it is absent, or an empty list."""
        return self.samples - sum(count for (kind, _), count in self.forms[name].items() if kind)
