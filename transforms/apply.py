"""A function of your own, applied to one field."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from dataclasses import field as declare
from typing import Any

import numpy as np

from headrace.transforms.fields import Fields
from headrace.transforms.transform import as_columns, check_field, with_fields


@dataclass(frozen=True)
class Apply:
    """Replace the field with `fn` of it, a sample at a time. With `pil`, `fn` gets a Pillow image.

    It runs where your own functions do, so its draws from the global generators are reproducible.
    """

    fn: Callable[[Any], Any]
    pil: bool = False
    field: Hashable = declare(default="image", kw_only=True)

    def __post_init__(self) -> None:
        check_field(self.field)
        if not callable(self.fn):
            raise ValueError(f"fn must be callable, not {self.fn!r}")

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        if isinstance(sample, list):  # One value, which Fields would take for several samples.
            return self._apply(sample)
        fields = Fields(as_columns(sample))
        value = fields[self.field]
        if hasattr(sample, "ids") or getattr(value, "ndim", 0) == 4:
            return apply_to_batch(self, sample)
        fields[self.field] = self._apply(value)
        return with_fields(sample, fields.finish())

    def _apply(self, value: Any) -> Any:
        if not self.pil:
            return self.fn(value)
        from PIL import Image

        image = np.asarray(value)
        result = self.fn(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))
        if not isinstance(result, Image.Image):
            return result
        return np.atleast_3d(np.array(result)) if image.ndim == 3 else np.array(result)


def apply_to_batch(apply: Apply, batch: Any, rng: np.random.Generator | None = None) -> Any:
    """For a caller who knows that it is a batch. A batch of flat images does not look like one."""
    fields = Fields(as_columns(batch))
    column = fields[apply.field]
    results = [apply._apply(value) for value in column]
    fields[apply.field] = results if isinstance(column, list) else np.stack(results)
    return with_fields(batch, fields.finish())
