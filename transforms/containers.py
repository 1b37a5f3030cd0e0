"""Transforms that choose, for each sample, which other transforms it gets.

The rows are parted by their choice, each part is edited alone, and the parts are merged again. A sample's
result must not depend on which other samples share its chunk, so every row ends with the same dtypes,
whichever choices occur.
"""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as declare
from functools import cached_property
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.apply import Apply
from headrace.transforms.augment import Mixing
from headrace.transforms.boxes import SanitizeBoxes
from headrace.transforms.fields import Fields, SomeRows
from headrace.transforms.joint import Geometry, Joint, JointFields
from headrace.transforms.random import Draws
from headrace.transforms.transform import (
    Transform,
    check_probability,
    edit_with,
    is_number,
    items_of,
    shrinks_early,
)

Member = Transform | Apply
Chain = tuple[Transform, ...]
"""Transforms that are applied one after another."""


@dataclass(frozen=True)
class _Applied(Transform):
    """An `Apply` among the members of a container."""

    fn: Apply
    keeps_dtype: bool

    @property
    def needs_host(self) -> bool:  # type: ignore[override]
        return self.fn.needs_host

    @property
    def reads_images(self) -> list[Hashable]:
        return self.fn.reads_images

    def edit(self, fields: Fields, draws: Draws) -> None:
        values = list(fields[self.field])
        results = self.fn.for_items(True, fields.planar)({self.field: values})[self.field]
        for value, result in zip(values, results, strict=True):
            before, after = (getattr(each, "dtype", None) for each in (value, result))
            if self.keeps_dtype and str(before) != str(after):
                raise ValueError(
                    f"{self.fn.__name__} turned {before} into {after}, but the samples that do not get it "
                    "would keep their dtype. Convert every sample in a step of its own"
                )
        fields[self.field] = results


@dataclass(frozen=True)
class Container(Transform):
    """A transform that holds chains of others. It declares whatever they do."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.pure:
            cls.pure = property(lambda self: all(member.pure for member in self.members))  # type: ignore[assignment]

    @property
    @abstractmethod
    def _chains(self) -> list[Chain]: ...

    def _chain(self, given: Any, *, keeps_dtype: bool) -> Chain:
        name, chain = type(self).__name__, []
        if not isinstance(given, list | tuple):
            raise ValueError(f"{name} takes a list of transforms, not {given!r}")
        for each in given:
            if not isinstance(each, Transform | Apply):
                raise ValueError(
                    f"{name} takes transforms, such as T.RandomFlip(), not {each!r}. "
                    "Give a function of the image as T.Apply(function)"
                )
            member = _Applied(each, keeps_dtype, field=each.field) if isinstance(each, Apply) else each
            if member.decodes_files or member.fields_after(member.reads_images) != {*member.reads_images}:
                raise ValueError(f"{name} cannot hold {type(member).__name__}. Put that outside it")
            chain.append(member)
        return tuple(chain)

    @cached_property
    def members(self) -> list[Transform]:
        return [member for chain in self._chains for member in with_members(chain)]

    @property
    def needs_host(self) -> bool:  # type: ignore[override]
        """Whether any member is refused after `to_device`."""
        return any(member.needs_host for member in self.members)

    @property
    def mixes_rows(self) -> bool:  # type: ignore[override]
        """Whether any member needs whole batches."""
        return any(member.mixes_rows for member in self.members)

    @property
    def sets_size(self) -> bool:  # type: ignore[override]
        """Whether every chain crops or resizes, before any code of yours."""
        return all(map(shrinks_early, self._chains))


def with_members(chain: Chain) -> list[Transform]:
    return [member for each in chain for member in (each, *each.members)]


@dataclass(frozen=True)
class _Branching(Container):
    """Each sample gets one of the chains."""

    transforms: Sequence[Any]
    field: Any = declare(default="image", init=False, repr=False)

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.transforms, list | tuple) or not self.transforms:
            raise ValueError(f"{name} takes a list of at least one transform, not {self.transforms!r}")
        frozen = tuple(tuple(each) if isinstance(each, list) else each for each in self.transforms)
        vars(self)["transforms"] = frozen
        for member in self.members:
            if member.channels_first:
                raise ValueError(
                    f"{name} cannot hold {type(member).__name__}, because every sample needs the same "
                    "layout. Put that after it"
                )
        vars(self)["field"] = [*self.reads_images, *(member.field for member in self.members), "image"][0]

    @property
    def reads_images(self) -> list[Hashable]:
        return list(dict.fromkeys(name for member in self.members for name in member.reads_images))

    @abstractmethod
    def _choices(self, draws: Draws) -> Ints:
        """The number of each row's chain."""

    def edit(self, fields: Fields, draws: Draws) -> None:
        for member in self.members:  # Whatever the samples choose, so that all of them are refused or none.
            if isinstance(member, Joint | Mixing):
                member.check_annotations(fields)
        dtypes = {name: self._dtype(name, fields.params(name).dtype) for name in self.reads_images}
        choices, parts = self._choices(draws), []
        for number, chain in enumerate(self._chains):
            if not len(chosen := np.flatnonzero(choices == number)):
                continue
            # A row is mixed with the row before it, which may have made another choice.
            mixes = any(member.mixes_rows for member in chain)
            part = SomeRows(fields, np.arange(len(choices)) if mixes else chosen)
            for place, member in enumerate(chain):
                edit_with(member, part, draws.of_member(number, place, part.rows))
            parts.append(part.narrowed(chosen) if mixes else part)
            self._convert_images(parts[-1], dtypes)
            self._convert_annotations(parts[-1], with_members(chain))
        fields.merge(parts)

    def _dtype(self, name: Hashable, dtype: np.dtype[Any]) -> np.dtype[Any]:
        for member in self.members:
            if name in member.reads_images:
                dtype = member.result_dtype(dtype)
        return dtype

    def _convert_images(self, part: SomeRows, dtypes: Mapping[Hashable, np.dtype[Any]]) -> None:
        for name, dtype in dtypes.items():
            if (params := part.params(name)).dtype == dtype:
                continue
            if dtype.kind != "f":
                raise ValueError(
                    f"a transform in {type(self).__name__} turned the field {name!r} from {dtype} into "
                    f"{params.dtype}. Define its result_dtype, so that the other samples get that dtype too"
                )
            params.scale(1, 0, dtype)

    def _convert_annotations(self, part: SomeRows, applied: list[Transform]) -> None:
        """Give labels, boxes and masks the form that the members of the other chains give them."""
        labels = {each.label for each in applied if isinstance(each, Mixing)}
        moved = [each.field for each in applied if isinstance(each, Geometry)]
        for member in self.members:
            if isinstance(member, Mixing) and member.label not in labels:
                labels.add(member.label)
                part[member.label] = member.soft_labels(part, len(part.rows))
            elif isinstance(member, SanitizeBoxes) and not any(member is each for each in applied):
                member.keep_all(part)
            elif (
                isinstance(member, Geometry)
                and isinstance(member.field, Mapping)
                and member.field not in moved
            ):
                moved.append(member.field)
                joint = JointFields(part, member.kinds)
                joint.move_pixels(lambda params, rows, field: None)
                joint.move_boxes(lambda corners, rows: corners)


@dataclass(frozen=True)
class RandomApply(_Branching, pure=True):
    """Apply a list of transforms to a sample, in order, or none of them.

    If a member changes the dtype, as `Normalize` does, the other samples are converted to that dtype too.

    Args:
        transforms: Any transforms but `DecodeImage`, `ChannelsFirst` and `Views`. Each names its own field.
        p: The probability that a sample gets them.

    Raises:
        ValueError: The list is empty or holds something else, or `p` is not between 0 and 1.

    Example:
        >>> T.RandomApply([T.CenterCrop((1, 2)), T.RandomFlip(p=1)], p=1)(np.array([[1, 2, 3, 4]], "u1"))
        array([[3, 2]], dtype=uint8)
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probability(self.p)

    @cached_property
    def _chains(self) -> list[Chain]:
        return [(), self._chain(self.transforms, keeps_dtype=True)]

    def _choices(self, draws: Draws) -> Ints:
        return np.asarray(draws.uniform(1)[0] < self.p, np.int64)


@dataclass(frozen=True)
class RandomChoice(_Branching, pure=True):
    """Apply one of several transforms to each sample.

    If a member changes the dtype, as `MixUp` does, the other samples are converted to that dtype too.

    Args:
        transforms: The choices: any transforms but `DecodeImage`, `ChannelsFirst` and `Views`. A choice may
            be a list, which is applied in order. Each transform names its own field.
        p: A weight for each choice. By default they are equal.

    Raises:
        ValueError: The list is empty or holds something else, or the weights do not fit it.

    Example:
        >>> sizes = T.RandomChoice([T.Resize(4), [T.Resize(8), T.CenterCrop(6)]])
        >>> sorted({image.shape for image in hr.Pipeline([np.zeros((9, 9), "u1")] * 50).map(sizes)})
        [(4, 4), (6, 6)]
    """

    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = items_of(self.p)
        valid = all(is_number(weight) and weight >= 0 for weight in weights) and any(weights)
        if self.p is not None and not (valid and len(weights) == len(self.transforms)):
            raise ValueError(
                f"p must be {len(self.transforms)} weights, none negative and not all 0, not {self.p!r}"
            )

    @cached_property
    def _chains(self) -> list[Chain]:
        choices = (each if isinstance(each, tuple) else [each] for each in self.transforms)
        return [self._chain(choice, keeps_dtype=True) for choice in choices]

    def _choices(self, draws: Draws) -> Ints:
        bounds = np.cumsum(items_of(self.p) or [1] * len(self.transforms), dtype=float)
        return np.asarray(np.searchsorted(bounds / bounds[-1], draws.uniform(1)[0], "right"))
