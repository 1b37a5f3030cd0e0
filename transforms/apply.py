"""A function of your own, applied to one field."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from dataclasses import field as declare
from typing import Any

import numpy as np

from headrace.transforms.fields import (
    Fields,
    as_tensors_like,
    check_channels_first,
    check_channels_last,
    is_tensor,
)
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
        if inspect.iscoroutinefunction(self.fn):
            raise ValueError(
                f"nothing would await {self.fn!r}. Give map an `async def` that takes the sample"
            )

    def __call__(self, sample: Any, rng: np.random.Generator | None = None, *, planar: bool = False) -> Any:
        """With `planar`, an array is indexed channel first, as a tensor always is."""
        value = None if isinstance(sample, list) else Fields(as_columns(sample))[self.field]
        applier = apply_to_batch if getattr(value, "ndim", 0) == 4 else apply_to_sample
        return applier(self, sample, planar=planar)

    def _apply(self, value: Any, planar: bool = False) -> Any:
        if not self.pil:
            return self.fn(value)
        from PIL import Image

        image, tensor = np.asarray(value), is_tensor(type(value))
        if image.ndim > 3:
            raise ValueError(
                f"with pil=True the field {self.field!r} must hold one image, not shape {image.shape}. "
                "For a clip or a volume, leave out pil and convert each frame in your function"
            )
        if image.ndim == 3 and not planar:
            (check_channels_first if tensor else check_channels_last)(image.shape, self.field)
        if planar := (planar or tensor) and image.ndim == 3:
            image = image.transpose(1, 2, 0)
        result = self.fn(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))
        if not isinstance(result, Image.Image):
            return result
        image = np.atleast_3d(np.array(result)) if image.ndim == 3 else np.array(result)
        image = image.transpose(2, 0, 1).copy() if planar else image
        return as_tensors_like(value, image)


def apply_to_sample(
    apply: Apply, sample: Any, rng: np.random.Generator | None = None, *, planar: bool = False
) -> Any:
    """For a caller who has made no batches. A clip or a volume looks like one."""
    if isinstance(sample, list):  # One value, which Fields would take for several samples.
        return apply._apply(sample)
    if isinstance(sample, dict) and hasattr(sample, "ids"):  # A Batch, as another run delivers them.
        return apply_to_batch(apply, sample, planar=planar)
    fields = Fields(as_columns(sample))
    fields[apply.field] = apply._apply(fields[apply.field], planar)
    return with_fields(sample, fields.columns())


def apply_to_batch(
    apply: Apply, batch: Any, rng: np.random.Generator | None = None, *, planar: bool = False
) -> Any:
    """For a caller who knows that it is a batch. A batch of flat images does not look like one."""
    fields = Fields(as_columns(batch))
    column = fields[apply.field]
    results: Any = [apply._apply(value, planar) for value in column]
    if not isinstance(column, list):
        stacked = np.stack(results)
        results = as_tensors_like(column, stacked) if is_tensor(type(results[0])) else stacked
    fields[apply.field] = results
    return with_fields(batch, fields.columns())
