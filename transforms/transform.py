"""The base of the built-in transforms, and how a run of them is applied as one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, like, to_samples
from headrace.transforms.fields import AllocateColumn, Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.random import Draws, Keys


@dataclass(frozen=True)
class Transform(ABC):
    """An operation on one field of a sample or a batch, or on a bare image, with a draw for each sample."""

    field: Any = declare(default="image", kw_only=True)
    mixes_rows: ClassVar[bool] = False
    """A row's result depends on the other rows, so it can only be given whole batches."""

    def __post_init__(self) -> None:
        check_field(self.field)

    @property
    def _image_field(self) -> Hashable:
        """The field that tells a sample from a batch."""
        name: Hashable = self.field
        return name

    @abstractmethod
    def edit(self, fields: Fields, draws: Draws) -> None:
        """For the engine: change the forms of a chunk's fields, with numbers from `draws` alone."""

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        """Transform a sample or a batch. With no `rng`, draws come from NumPy's global generator."""
        columns = as_columns(sample)
        image = Fields(columns)[self._image_field]
        batched = is_batch(sample, image)
        if not batched:
            check_takes_samples(self)
        rows = len(image) if batched else 1
        keys = np.frombuffer((rng or np.random).bytes(8 * rows), np.uint64)
        mask = sample.mask if hasattr(sample, "ids") and len(sample.ids) == rows else None
        doubted = [self._image_field] if batched and isinstance(image, np.ndarray) else []
        result = fuse([(self, 0)], columns if batched else [sample], keys, mask=mask, doubted=doubted)
        if not batched:
            return to_samples(result)[0]
        return with_fields(sample, result)


def fuse(
    transforms: Iterable[tuple[Transform, int]],
    columns: Columns,
    keys: Keys,
    planar: Collection[Hashable] = (),
    allocate: AllocateColumn | None = None,
    mask: NDArray[Any] | None = None,
    doubted: Collection[Hashable] = (),
) -> Columns:
    """Apply each transform, with its salt, drawing as few times as the forms allow.

    `planar` names the fields that are already indexed channel first, and `doubted` those whose arrays may
    have been collated from tensors. `mask` is zero for rows of padding.
    """
    fields = Fields(columns, planar, mask, doubted)
    for transform, salt in transforms:
        transform.edit(fields, Draws(keys, salt))
    return fields.finish(allocate)


def check_field(field: object) -> None:
    if not isinstance(field, Hashable):
        raise ValueError(f"field must be one name or position, not {field!r}. Only geometry takes a dict")


def check_takes_samples(transform: Transform) -> None:
    if transform.mixes_rows:
        raise ValueError(
            f"{type(transform).__name__} mixes the rows of a batch, but it was given single samples. "
            "Put it after .batch(), or call it with a Batch or a 4-D array of images"
        )


def check_probability(p: Any) -> None:
    if not is_number(p) or not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, not {p!r}")


def items_of(value: Any) -> tuple[Any, ...]:
    """The items of a tuple, a list or an array. Anything else has none."""
    listed = value.tolist() if isinstance(value, np.ndarray) and value.ndim else value
    return tuple(listed) if isinstance(listed, tuple | list) else ()


def is_range(value: Any, least: float, most: float = math.inf) -> bool:
    pair = items_of(value)
    return len(pair) == 2 and all(map(is_number, pair)) and least <= pair[0] <= pair[1] <= most


def params_for(fields: Fields, field: Hashable, draws: Draws) -> FusedParams:
    """The field's form, for a touch. Its kernels check no bounds, so every image must have a draw."""
    params = fields.params(field)
    if len(params.sizes) != len(draws):
        raise ValueError(f"the batch has {len(draws)} rows, but {field!r} holds {len(params.sizes)} images")
    return params


def is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def as_columns(sample: Any) -> Columns:
    return dict(sample) if isinstance(sample, Mapping) else sample


def is_batch(sample: Any, image: Any) -> bool:
    return hasattr(sample, "ids") or isinstance(image, list) or getattr(image, "ndim", 0) == 4


def with_fields(sample: Any, fields: Columns) -> Any:
    """`fields` in the type of `sample`, so that a Batch keeps its ids."""
    if isinstance(sample, dict):
        sample = sample.copy()
        sample.update(fields)
        return sample
    return like(sample, fields) if isinstance(sample, tuple) else fields
