"""The fields of a chunk while transforms work on them, and the layout of each field's images.

An array is indexed channel last. A torch tensor is indexed channel first, as in torchvision. A 4-D value in a
sample is a clip, with an axis of frames before those.
"""

import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.columns import Columns, Ints, like, map_leaves, split_fields
from headrace.formats.detect import medium_of
from headrace.formats.storage.stored import StoredArrays
from headrace.transforms.fused import FusedParams
from headrace.transforms.kernels.pixels import ArrayPixels, Images, StoredPixels, each, module_of, on_device

AllocateColumn = Callable[[tuple[Hashable, ...] | None, tuple[int, ...], np.dtype[Any]], Any]
"""Allocates an array by path, shape and dtype. The path names a column of the batch, or is None."""

_DEFAULT_FIELDS = ("image", "audio", "video")


class Fields:
    """The columns that transforms work on. A field of images is held as `FusedParams` until it is rendered.

    A bare image, which is in no dict or tuple, is found under any name.

    Args:
        columns: Samples, as a list or as a column for each field.
        planar: The fields that are already indexed channel first.
        mask: Zero for each row that only pads a batch.
        collated: The fields whose arrays may have been collated from tensors, and so may be channel first.
    """

    def __init__(
        self,
        columns: Columns,
        planar: Collection[Hashable] = (),
        mask: NDArray[Any] | None = None,
        collated: Collection[Hashable] = (),
    ) -> None:
        self.mask = mask
        self._tree = split_fields(columns) if isinstance(columns, list) and columns else columns
        self.bare = not isinstance(self._tree, dict | tuple)
        self._inputs: dict[Hashable, Any] = {None: self._tree}
        if not self.bare:
            self._inputs = dict(enumerate(self._tree) if isinstance(self._tree, tuple) else self._tree)
        self._columns = self._inputs.copy()
        self._planar, self._collated = planar, collated
        self._of_batches = isinstance(columns, list) and bool(columns) and hasattr(columns[0], "ids")
        self.canvases: dict[Hashable, Ints] = {}  # For each field of boxes, the sizes of their images.

    def _key(self, field: Hashable) -> Hashable:
        if not self.bare and field not in self._columns:
            advice = ". Pass the right one as field= to each transform" if field in _DEFAULT_FIELDS else ""
            raise ValueError(
                f"the sample has no field {field!r}; its fields are {list(self._columns)}{advice}"
            )
        return None if self.bare else field

    def __getitem__(self, field: Hashable) -> Any:
        """The field's values, as an array or a list. Images with pending edits are rendered first."""
        if isinstance(params := self._columns[key := self._key(field)], FusedParams):
            self._planar = {*self._planar, field} if params.planar else self._planar
            self._collated = set(self._collated) - {field}
            self._columns[key] = as_tensors_like(self._inputs.get(key), params.render())
        elif isinstance(params, StoredArrays):
            self._columns[key] = params.read()
        return self._columns[key]

    def __setitem__(self, field: Hashable, column: Any) -> None:
        self._columns[None if self.bare else field] = column

    def __delitem__(self, field: Hashable) -> None:
        del self._columns[self._key(field)]

    def __iter__(self) -> Iterator[Hashable]:
        """The fields' names."""
        return iter(self._columns)

    @property
    def planar(self) -> Collection[Hashable]:
        """The fields whose arrays are indexed channel first."""
        return self._planar

    def given(self, field: Hashable) -> Any:
        """The field's values before any edit, with nothing rendered or read."""
        return self._inputs.get(field, self._columns[field])

    def has_params(self, field: Hashable) -> bool:
        return isinstance(self._columns[self._key(field)], FusedParams)

    def params(self, field: Hashable) -> FusedParams:
        """The fused parameters of a field of images, for a transform to edit."""
        if not isinstance(column := self._columns[self._key(field)], FusedParams):
            column = self[field] = _params_of(column, field, field in self._planar, field in self._collated)
            if self._of_batches and column.pixels.frames is not None:
                raise ValueError(
                    f"the field {field!r} must hold an image or a clip, but each item is another pipeline's "
                    "Batch. Put the transform in that pipeline"
                )
        return column

    def alone(self, field: Hashable, name: Hashable, params: FusedParams) -> "Fields":
        """New fields with only `params`, under `name`. They give tensors if `field` came as tensors."""
        fields = Fields({name: self._inputs.get(self._key(field))})
        fields[name] = params
        return fields

    def replace(self, field: Hashable, columns: Mapping[Hashable, FusedParams]) -> None:
        """Put several fields of images in the place of one. A bare image becomes a dict."""
        if isinstance(self._tree, tuple):
            raise ValueError("a tuple has no named fields. Make it a dict, as with .select(image=0, label=1)")
        key = self._key(field)
        if taken := [name for name in columns if name != key and name in self._columns]:
            raise ValueError(f"the sample already has a field {taken[0]!r}")
        self._inputs |= dict.fromkeys(columns, self._inputs.get(key))
        self._columns = {
            name: column
            for old, kept in self._columns.items()
            for name, column in (columns.items() if old == key else [(old, kept)])
        }
        self._tree, self.bare = self._columns, False

    def merge(self, parts: Sequence["SomeRows"]) -> None:
        """Take each row's fields from the part that holds the row."""
        for key in dict.fromkeys(key for part in parts for key in part.used):
            name = next(part.used[key] for part in parts if key in part.used)
            if self.has_params(name) or any(part.has_params(name) for part in parts):
                params = self.params(name)
                params.merge([(part.rows, part.params(name)) for part in parts])
            else:
                self[name] = _merged([part.rows for part in parts], [part[name] for part in parts])
            if all(name in part.canvases for part in parts):
                sizes = [part.canvases[name] for part in parts]
                self.canvases[name] = _merged([part.rows for part in parts], sizes)

    def finish(self, allocate: AllocateColumn | None = None) -> Columns:
        """Render every field. Tensors stay tensors, so that a later step knows their layout too."""
        for field, column in self._columns.items():
            if isinstance(column, FusedParams):
                path = () if self.bare else (field,)
                column = self._columns[field] = column.render(allocate and partial(allocate, path))
            elif isinstance(column, StoredArrays):
                column = self._columns[field] = column.read()
            if column is not (given := self._inputs.get(field)):
                self._columns[field] = as_tensors_like(given, column, self.canvases.get(field))
        return self.columns()

    def columns(self) -> Columns:
        if self.bare:
            return self._columns[None]
        return like(self._tree, self._columns.values()) if isinstance(self._tree, tuple) else self._columns


class SomeRows(Fields):
    """Some rows of other `Fields`, to edit apart from the rest. A field is taken when it is first used."""

    def __init__(self, whole: Fields, rows: Ints) -> None:
        mask = None if whole.mask is None else whole.mask[rows]
        super().__init__(None, whole._planar, mask, whole._collated)
        self.bare, self._columns = whole.bare, dict.fromkeys(whole._columns)
        self._whole, self.rows = whole, rows
        self.used: dict[Hashable, Hashable] = {}
        """For each key that was taken, the name that was asked for."""

    def _key(self, field: Hashable) -> Hashable:
        if (key := super()._key(field)) not in self.used:
            self.used[key], whole = field, self._whole
            column = whole.params(field) if whole.has_params(field) else whole[field]
            self._columns[key] = map_leaves(self._taken, column)
            if key in whole._inputs:  # Only the types count, so that tensors are rendered as tensors.
                given = whole._inputs[key]
                self._inputs[key] = self._taken(given) if isinstance(given, list) else given
        return key

    def narrowed(self, rows: Ints) -> "SomeRows":
        """Some of these rows, with the edits so far."""
        part = SomeRows(self, rows)
        for name in self.used.values():
            part._key(name)
        part.canvases = {name: sizes[rows] for name, sizes in self.canvases.items()}
        return part

    def _taken(self, column: Any) -> Any:
        if isinstance(column, FusedParams):
            return column.take(self.rows)
        return [column[row] for row in self.rows.tolist()] if isinstance(column, list) else column[self.rows]

    def __setitem__(self, field: Hashable, column: Any) -> None:
        if not self.bare and field not in self._columns:
            raise ValueError(f"a transform that only some samples get cannot add the field {field!r}")
        self._columns[self._key(field)] = column

    def __delitem__(self, field: Hashable) -> None:
        raise ValueError(f"a transform that only some samples get cannot remove the field {field!r}")


def _merged(rows: list[Ints], columns: list[Any]) -> Any:
    """One column from the columns of some rows each. It is an array if they are arrays of one kind."""
    first, order = columns[0], np.concatenate(rows).argsort()
    if isinstance(first, dict):
        return {name: _merged(rows, [column[name] for column in columns]) for name in first}
    if isinstance(first, tuple):
        return like(first, (_merged(rows, list(each)) for each in zip(*columns, strict=True)))
    if not any(isinstance(column, list) for column in columns):
        arrays = list(map(_as_array, columns))
        if len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
            return module_of(first).concatenate(arrays)[order]
    values = [value for column in columns for value in column]
    return [values[place] for place in order.tolist()]


def _params_of(column: Any, field: Hashable, planar: bool, collated: bool) -> FusedParams:
    if isinstance(column, StoredArrays):
        if not (planar or collated) and StoredPixels.can_read(column):
            return FusedParams(StoredPixels(column), flat=len(column.shapes) == 2)
        column = column.read()
    images: Images = each(_as_array, column)
    if getattr(images, "ndim", 1) == 0 or len(images) == 0:
        raise ValueError(f"the field {field!r} holds no images")
    first = images[0]
    if isinstance(column, list) and isinstance(column[0], bytes | bytearray | memoryview):
        decoder = "DecodeVideo(frames)" if medium_of(bytes(column[0])) == "video" else "DecodeImage()"
        raise ValueError(f"the field {field!r} holds bytes, not pixels. Put {decoder} first")
    ranks = {image.ndim for image in images} if isinstance(images, list) else {first.ndim}
    if ranks not in ({2}, {3}, {4}) or first.dtype.kind not in "buif":
        raise ValueError(
            f"the field {field!r} must hold an image, indexed height, width and perhaps channel, "
            f"or a clip of images with channels, but it holds {first.dtype} of shape {first.shape}"
        )
    if first.ndim == 2:
        return FusedParams(ArrayPixels(each(lambda image: image[..., None], images)), flat=True)
    if not planar and (planar := holds_tensors(column, field)):
        each(lambda image: check_channels_first(image.shape[-3:], field), images)
    if collated and not planar:
        each(lambda image: check_channels_last(image.shape[-3:], field), images)
    if planar:
        images = each(lambda image: image.swapaxes(-3, -2).swapaxes(-2, -1), images)
    return FusedParams(ArrayPixels(images), planar=planar)


def _as_array(image: Any) -> Any:
    return image if on_device(image) else np.asarray(image)


_MOST_COLOURS = 4


def is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def holds_tensors(column: Any, field: Hashable) -> bool:
    if not isinstance(column, list):
        return is_tensor(type(column))
    if len(found := set(map(is_tensor, set(map(type, column))))) > 1:
        raise ValueError(
            f"the field {field!r} holds both torch tensors, which are channels first, and arrays, "
            "which are channels last. Make them all one or the other"
        )
    return found == {True}


def _looks_last(shape: tuple[int, ...]) -> bool:
    return shape[2] <= _MOST_COLOURS < shape[0]


def _looks_first(shape: tuple[int, ...]) -> bool:
    return shape[0] in (1, 3) and shape[2] > _MOST_COLOURS


def shows_layout(shape: tuple[int, ...]) -> bool:
    """Whether the shape alone tells where the channels are, even after a tensor becomes an array."""
    return _looks_first(shape) or _looks_last(shape)


def check_channels_first(shape: tuple[int, ...], field: Hashable) -> None:
    if _looks_last(shape):
        raise ValueError(
            f"the field {field!r} holds a torch tensor, which must be indexed channel, height, width, but "
            f"its shape is {tuple(shape)}. Give tensor.permute(2, 0, 1), or tensor.numpy() for channels last"
        )


def check_channels_last(shape: tuple[int, ...], field: Hashable) -> None:
    """Refuse an array that looks as if it was collated from tensors."""
    if _looks_first(shape):
        raise ValueError(
            f"the field {field!r} holds arrays, which must be indexed height, width, channel, but their "
            f"shape is {shape}. If they were batched from torch tensors, put "
            f".map({_declaration(field)}) before batch(). Otherwise transpose them, or give tensors"
        )


def _declaration(field: Hashable) -> str:
    return "T.ChannelsFirst()" if field in (None, "image") else f"T.ChannelsFirst(field={field!r})"


def channels_unknown(field: Hashable, step: str) -> ValueError:
    return ValueError(
        f"{'the samples are' if field is None else f'the field {field!r} holds'} torch tensors, which {step} "
        "turns into arrays, so a later transform cannot tell where their channels are. "
        f"Put .map({_declaration(field)}) before {step}, or give arrays with the channels last."
    )


def as_tensors_like(given: Any, column: Any, canvases: Any = None) -> Any:
    """`column`, with a tensor wherever `given` has one. torchvision's tensors keep their class."""
    if isinstance(given, list):
        if not any(map(is_tensor, set(map(type, given)))):
            return column
        return list(map(as_tensors_like, given, column, repeat(None) if canvases is None else canvases))
    if not is_tensor(type(given)):
        return column
    kind, tensors = type(given), each(sys.modules["torch"].as_tensor, column)
    name = kind.__name__ if kind.__module__.startswith("torchvision.") else None
    if name == "BoundingBoxes" and canvases is not None and canvases.ndim == 1:
        boxes = tensors.as_subclass(kind)
        vars(boxes).update(vars(given), canvas_size=tuple(canvases.tolist()))
        return boxes
    return (
        each(lambda tensor: tensor.as_subclass(kind), tensors)
        if name in ("Image", "Mask", "Video")
        else tensors
    )
