"""The base class of the transforms, and `fuse`, which applies several of them in one pass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.formats import image_headers
from headrace.formats.columns import Columns, like, to_samples
from headrace.formats.detect import is_jpeg
from headrace.transforms.fields import AllocateColumn, Fields
from headrace.transforms.random import Draws, Keys


@dataclass(frozen=True)
class Transform(ABC):
    """The base class of the image transforms. A subclass defines `edit`, and fuses with its neighbours.

    A subclass is run like any function of yours: in worker processes, seeded, and on a copy of its input.
    Write `class Mine(T.Transform, pure=True)` to promise that `edit` changes no array that it is given, and
    takes its random numbers only from `draws`. It then runs on threads, as the built-in transforms do.

    Args:
        field: The name or position of the image in a sample. A bare image needs none.

    Attributes:
        mixes_rows: A row's result depends on other rows, so the transform needs whole batches.
        reads_mask: A row's result depends on its mask, so the transform runs after all padding is added.
        decodes_files: The field holds the bytes of files, which `edit` decodes on the host.
        needs_host: `edit` cannot take CuPy arrays, so the transform is refused after `to_device`.
        sets_size: The transform crops or resizes, so its result is expected to be smaller than a photograph.
        channels_first: The image is stored as channel, height, width from this transform on.

    Example:
        >>> class RandomInvert(T.Transform):
        ...     def edit(self, fields, draws):
        ...         inverted = draws.uniform(1).T < 0.5
        ...         fields.params(self.field).scale(np.where(inverted, -1, 1), 255 * inverted)
        >>> pipe = hr.Pipeline([np.zeros((4, 4), "u1")] * 50).map(T.CenterCrop(1), RandomInvert())
        >>> with pipe.open(workers=0) as run:
        ...     sorted({image.item() for image in run})
        [0.0, 255.0]
    """

    field: Any = declare(default="image", kw_only=True)
    pure: ClassVar[bool] = False
    mixes_rows: ClassVar[bool] = False
    reads_mask: ClassVar[bool] = False
    decodes_files: ClassVar[bool] = False
    needs_host: ClassVar[bool] = False
    sets_size: ClassVar[bool] = False
    channels_first: ClassVar[bool] = False

    def __init_subclass__(cls, pure: bool = False, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.pure = vars(cls).get("pure", pure)  # Not inherited, because a subclass may add any code.

    def __post_init__(self) -> None:
        check_field(self.field)

    @property
    def reads_images(self) -> list[Hashable]:
        """The fields that the transform takes as images, and whose layout it must therefore know."""
        return [] if self.decodes_files else [self.field]

    @property
    def members(self) -> list["Transform"]:
        """The transforms that this one holds, at any depth."""
        return []

    @property
    def planar_fields(self) -> set[Hashable]:
        """The fields that the transform makes channel first."""
        return {self.field} if self.channels_first else set()

    def fields_after(self, names: Iterable[Hashable]) -> set[Hashable]:
        """The fields that hold the images of `names` after the transform."""
        return set(names)

    def decoded_bytes(self, file: Any, shrinks: bool) -> int:
        """About how much memory a decoder takes for a file. With `shrinks`, a crop or a resize follows."""
        # A JPEG is rendered into its small result as it is decoded. Other types are all decoded first.
        return 0 if shrinks and is_jpeg(file) else image_headers.decoded_bytes(file)

    def result_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype that the transform gives an image of `dtype`. `RandomApply` gives it to every row."""
        return dtype

    @abstractmethod
    def edit(self, fields: Fields, draws: Draws) -> None:
        """Transform some samples, each independently of the others unless `mixes_rows` is set.

        Args:
            fields: `fields.params(name)` gives the fused parameters of a field of images, to edit.
                `fields[name]` gets or sets any field's values, with one for each sample.
            draws: `draws.uniform(count)` gives `count` random numbers for each sample.
        """

    def __call__(self, sample: Any, rng: np.random.Generator | None = None) -> Any:
        """Transform a sample or a batch outside a pipeline.

        Args:
            sample: A dict, a tuple or a bare image. A `Batch`, a 4-D array or a list of images is a batch.
                In a field named `"video"`, a 4-D array is one clip. A 5-D array is a batch of clips.
            rng: The source of the draws. The default is NumPy's global generator.

        Raises:
            ValueError: The field is missing, or does not hold an image that the transform can take.
        """
        columns, field = as_columns(sample), (self.reads_images or [self.field])[0]
        image = Fields(columns)[field]
        sample_axes = 4 if field == "video" else 3
        batched = hasattr(sample, "ids") or isinstance(image, list) or getattr(image, "ndim", 0) > sample_axes
        if not batched:
            check_takes_samples(self)
        rows = len(image) if batched else 1
        keys = np.frombuffer((rng or np.random).bytes(8 * rows), np.uint64)
        mask = sample.mask if hasattr(sample, "ids") and len(sample.ids) == rows else None
        collated = [field] if batched and isinstance(image, np.ndarray) else []
        result = fuse([(self, 0)], columns if batched else [sample], keys, mask=mask, collated=collated)
        return with_fields(sample, result) if batched else to_samples(result)[0]


def fuse(
    transforms: Iterable[tuple[Transform, int]],
    columns: Columns,
    keys: Keys,
    planar: Collection[Hashable] = (),
    allocate: AllocateColumn | None = None,
    mask: NDArray[Any] | None = None,
    collated: Collection[Hashable] = (),
) -> Columns:
    """Apply each transform with its salt, in as few passes as possible. `Fields` explains the arguments."""
    fields = Fields(columns, planar, mask, collated)
    for transform, salt in transforms:
        for name in filter(fields.has_params, fields) if transform.mixes_rows else ():
            fields.params(name).rows_are_mixed = True
        edit_with(transform, fields, Draws(keys, salt))
    return fields.finish(allocate)


def edit_with(transform: Transform, fields: Fields, draws: Draws) -> None:
    transform.edit(fields, draws)
    if transform.channels_first:
        fields.params(transform.field).planar = True


def shrinks_early(transforms: Iterable[Transform]) -> bool:
    """Whether a crop or a resize comes before any transform of a user's, which may ask for whole images."""
    for transform in transforms:
        if transform.sets_size:
            return True
        kinds = map(type, (transform, *transform.members))
        if not (transform.pure and all(kind.__module__.startswith("headrace.") for kind in kinds)):
            break
    return False


def as_columns(sample: Any) -> Columns:
    return dict(sample) if isinstance(sample, Mapping) else sample


def with_fields(sample: Any, fields: Columns) -> Any:
    """`fields` in the type of `sample`, so that a Batch keeps its ids."""
    if isinstance(sample, dict):
        sample = sample.copy()
        sample.clear()
        sample.update(fields)
        return sample
    return like(sample, fields) if isinstance(sample, tuple) else fields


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


def is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def items_of(value: Any) -> tuple[Any, ...]:
    """The items of a tuple, a list or an array. Any other value has no items."""
    listed = value.tolist() if isinstance(value, np.ndarray) and value.ndim else value
    return tuple(listed) if isinstance(listed, tuple | list) else ()


def is_range(value: Any, least: float, most: float = math.inf) -> bool:
    pair = items_of(value)
    return len(pair) == 2 and all(map(is_number, pair)) and least <= pair[0] <= pair[1] <= most
