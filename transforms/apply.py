"""Applying a user's function to one field."""

import inspect
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from dataclasses import field as declare
from functools import partial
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
    """Replace one field of each sample with `fn` of that field.

    It runs like any function of yours, so its draws from the global generators are reproducible.

    Args:
        fn: Takes one sample's value, even after `.batch`.
        pil: Whether to give `fn` a Pillow image, and convert a Pillow result back.
        field: The name or position of the value in a sample.

    Raises:
        ValueError: `fn` is not callable, or is an `async def`.

    Example:
        >>> T.Apply(str.upper, field="text")({"text": "cat", "label": 3})
        {'text': 'CAT', 'label': 3}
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

    @property
    def __name__(self) -> str:
        inner = self.fn
        while isinstance(inner, partial):
            inner = inner.func
        return f"Apply({getattr(inner, '__name__', type(inner).__name__)})"

    @property
    def reads_images(self) -> list[Hashable]:
        """The field, if it is converted to Pillow, which needs to know its layout."""
        return [self.field] if self.pil else []

    @property
    def needs_host(self) -> bool:
        """Whether it is refused after `to_device`, as it is if it converts to Pillow."""
        return self.pil

    def for_items(self, batched: bool, planar: Collection[Hashable]) -> Callable[..., Any]:
        """The function that a pipeline calls. A shape alone cannot tell a clip from a batch.

        Args:
            batched: Whether the items are batches.
            planar: The fields whose arrays are indexed channel first.
        """
        return partial(self._on_batch if batched else self._on_sample, planar=self.field in planar)

    def __call__(self, sample: Any, rng: np.random.Generator | None = None, *, planar: bool = False) -> Any:
        """Transform a sample or a batch outside a pipeline.

        Args:
            sample: A dict, a tuple or a bare value. A `Batch` or a 4-D array is a batch.
            rng: Not used.
            planar: Whether an array is indexed channel first, as a tensor always is.
        """
        value = None if isinstance(sample, list) else Fields(as_columns(sample))[self.field]
        return (self._on_batch if getattr(value, "ndim", 0) == 4 else self._on_sample)(sample, planar=planar)

    def _on_sample(self, sample: Any, rng: object = None, *, planar: bool) -> Any:
        if isinstance(sample, list):  # Fields would take this one value for several samples.
            return self._apply(sample)
        if isinstance(sample, dict) and hasattr(sample, "ids"):  # A Batch that another pipeline made.
            return self._on_batch(sample, planar=planar)
        fields = Fields(as_columns(sample))
        fields[self.field] = self._apply(fields[self.field], planar)
        return with_fields(sample, fields.columns())

    def _on_batch(self, batch: Any, rng: object = None, *, planar: bool) -> Any:
        fields = Fields(as_columns(batch))
        column = fields[self.field]
        results: Any = [self._apply(value, planar) for value in column]
        if not isinstance(column, list):
            stacked = np.stack(results)
            results = as_tensors_like(column, stacked) if is_tensor(type(results[0])) else stacked
        fields[self.field] = results
        return with_fields(batch, fields.columns())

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
