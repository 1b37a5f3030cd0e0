"""`Views`: several differently transformed copies of an image, from one decode."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from headrace.formats.columns import Ints
from headrace.transforms.clips import ClipPixels
from headrace.transforms.containers import Chain, Container, Member, with_members
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.joint import Joint
from headrace.transforms.kernels.pixels import ArrayPixels, Pixels, Regions
from headrace.transforms.random import Draws
from headrace.transforms.transform import edit_with


@dataclass(frozen=True, init=False)
class Views(Container, pure=True):
    """Replace the image with a field for each view. Each view has its own transforms and its own draws.

    The image is decoded once, and of a JPEG only the box that holds every view's crop.

    Args:
        field: The name of the image in a sample, which is a dict. A bare image becomes a dict.
        **views: For each new field, a list of transforms. They get only the image, and need no `field`.

    Raises:
        ValueError: There is no view, a view holds `DecodeImage`, `Views` or a transform that needs other
            fields, or the sample has a field with a view's name, or boxes or masks that a view would not fit.

    Example:
        >>> views = T.Views(large=[T.RandomResizedCrop(32)], small=[T.RandomResizedCrop(16), T.RandomFlip()])
        >>> {name: view.shape for name, view in views(np.zeros((60, 80, 3), "u1")).items()}
        {'large': (32, 32, 3), 'small': (16, 16, 3)}
    """

    views: Mapping[str, Sequence[Member]]

    def __init__(self, *, field: Hashable = "image", **views: Sequence[Member]) -> None:
        frozen = {name: tuple(chain) if isinstance(chain, list) else chain for name, chain in views.items()}
        vars(self).update(field=field, views=frozen)
        super().__post_init__()
        if not views:
            raise ValueError("Views needs at least one view, as in Views(first=[...], second=[...])")
        for name, chain in zip(views, self._chains, strict=True):
            if len(_fields_of(chain)) > 1 or any(member.mixes_rows for member in chain):
                raise ValueError(
                    f"a view holds only an image, but the transforms of {name!r} need other fields. "
                    f"Put them after Views, with field={name!r}"
                )

    @cached_property
    def _chains(self) -> list[Chain]:
        return [self._chain(chain, keeps_dtype=False) for chain in self.views.values()]

    @property
    def planar_fields(self) -> set[Hashable]:
        chains = zip(self.views, self._chains, strict=True)
        return {name for name, chain in chains if any(member.channels_first for member in chain)}

    def fields_after(self, names: Iterable[Hashable]) -> set[Hashable]:
        return {new for name in names for new in (self.views if name == self.field else [name])}

    def edit(self, fields: Fields, draws: Draws) -> None:
        for member in self.members:  # Each will get only the image.
            if isinstance(member, Joint):
                member.check_annotations(fields, self.field)
        source = fields.params(self.field)
        if not source.only_moves:
            source.flush()  # Rendered once here, and not once for each view.
        views = [_View(fields, self.field, chain, draws, number) for number, chain in enumerate(self._chains)]
        if isinstance(source.pixels, ArrayPixels):
            starts = [source.over(source.pixels) for _ in views]
        elif isinstance(source.pixels, ClipPixels):
            starts = [view.plan_frames(source) for view in views]
            _render_clips_together(source.pixels, starts)
        else:
            starts = [view.plan_first_pass(source) for view in views]
            _render_together(source.pixels, starts)
        done = [view.finish(start) for view, start in zip(views, starts, strict=True)]
        fields.replace(self.field, dict(zip(self.views, done, strict=True)))


def _fields_of(chain: Chain) -> list[Hashable]:
    given = (member.kinds if isinstance(member, Joint) else [member.field] for member in with_members(chain))
    return list(dict.fromkeys(name for names in given for name in names))


class _View:
    """One view of a chunk, while its transforms are applied."""

    def __init__(self, fields: Fields, field: Hashable, chain: Chain, draws: Draws, number: int) -> None:
        self._fields, self._field, self._name = fields, field, (_fields_of(chain) or [field])[0]
        self._steps = [(member, draws.of_member(number, place)) for place, member in enumerate(chain)]

    def plan_first_pass(self, source: FusedParams) -> FusedParams:
        """Apply the first transforms for as long as they only crop, resize and flip, and read no pixel."""
        unread = _Unread(source.pixels)
        params = source.over(unread)
        with suppress(_NeedsPixels):
            while self._steps and self._steps[0][0].pure:
                edited = self._edited(params.over(unread), 1)
                if not edited.only_moves or edited.pixels is not unread:
                    break
                params = edited
                del self._steps[0]
        return params

    def plan_frames(self, source: FusedParams) -> FusedParams:
        """Apply the transforms up to the last crop or resize, to clips that are not decoded yet."""
        pure = takewhile(lambda member: member.pure, (member for member, _ in self._steps))
        count = max((count for count, member in enumerate(pure, 1) if member.sets_size), default=0)
        params = self._edited(source.over(source.pixels), count)
        del self._steps[:count]
        params.flush()
        return params

    def finish(self, params: FusedParams) -> FusedParams:
        """Apply the remaining transforms."""
        return self._edited(params, len(self._steps))

    def _edited(self, params: FusedParams, count: int) -> FusedParams:
        alone = self._fields.alone(self._field, self._name, params)
        for member, draws in self._steps[:count]:
            edit_with(member, alone, copy.copy(draws))  # A step may be tried twice, with the same draws.
        return alone.params(self._name)


def _render_together(pixels: Pixels, views: list[FusedParams]) -> None:
    """Load the box around every view's region, a few rows at a time, and render each view from it."""
    starts, ends = np.stack([view.regions() for view in views], axis=1)
    images: list[list[Any]] = [[] for _ in views]
    for run, sources, pitches in pixels.load(lambda: (starts.min(axis=0), ends.max(axis=0))):
        rows = np.arange(len(pixels.sizes))[run]
        loaded = _Loaded(pixels, rows, sources, pitches)
        for view, rendered in zip(views, images, strict=True):
            rendered[run] = view.over(loaded, rows).arrays()
    for view, rendered in zip(views, images, strict=True):
        view.restart(rendered)


def _render_clips_together(pixels: ClipPixels, views: list[FusedParams]) -> None:
    """Render from one decode each view that has not had to decode the clips by itself."""
    lazy = {view: view.pixels for view in views if isinstance(view.pixels, ClipPixels)}
    for view, clips in zip(lazy, pixels.render_each(list(lazy.values())) if lazy else (), strict=True):
        view.restart(clips)


class _Loaded:
    """The `Pixels` of the images that another's `load` has just yielded, which belong to `rows`."""

    frames: Ints | None = None

    def __init__(self, pixels: Pixels, rows: Ints, addresses: Ints, pitches: Ints) -> None:
        self.kernels, self.dtype, self.channels = pixels.kernels, pixels.dtype, pixels.channels
        self.sizes: Ints = pixels.sizes[rows]
        self.steps = pixels.steps
        self._addresses, self._pitches = addresses, pitches

    def packed(self) -> "_Loaded":
        return self

    def take(self, rows: Ints) -> "_Loaded":
        return _Loaded(self, rows, self._addresses[rows], self._pitches[rows])

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        yield slice(None), self._addresses, self._pitches


class _NeedsPixels(BaseException):
    """A transform tried to read pixels that are not loaded yet. No `except Exception` may swallow this."""


class _Unread:
    """`Pixels` with the sizes of some rows of others, which cannot be read."""

    frames: Ints | None = None

    def __init__(self, pixels: Pixels, rows: Ints | slice = slice(None)) -> None:
        self.kernels, self.dtype, self.channels = pixels.kernels, pixels.dtype, pixels.channels
        self.sizes: Ints = pixels.sizes[rows]
        self.steps: Ints = pixels.steps if len(pixels.steps) == 1 else pixels.steps[rows]

    def packed(self) -> "_Unread":
        return self

    def take(self, rows: Ints) -> "_Unread":
        return _Unread(self, rows)

    def load(self, regions: Regions) -> Iterator[tuple[slice, Ints, Ints]]:
        raise _NeedsPixels
