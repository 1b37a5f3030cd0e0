"""Torch's images. A tensor is indexed channel first, as in torchvision, and an array channel last."""

import sys
from collections.abc import Hashable
from itertools import repeat
from typing import Any

from headrace.transforms.pixels import each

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
    """Whether an image of this shape cannot be mistaken, should it stop being a tensor."""
    return _looks_first(shape) or _looks_last(shape)


def check_channels_first(shape: tuple[int, ...], field: Hashable) -> None:
    if _looks_last(shape):
        raise ValueError(
            f"the field {field!r} holds a torch tensor, which must be indexed channel, height, width, but "
            f"its shape is {tuple(shape)}. Give tensor.permute(2, 0, 1), or tensor.numpy() for channels last"
        )


def check_channels_last(shape: tuple[int, ...], field: Hashable) -> None:
    """For an array that may have been collated from tensors."""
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
    """What a transform made of `given`, with a tensor for each tensor. torchvision's keep their class."""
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
    return each(lambda tensor: tensor.as_subclass(kind), tensors) if name in ("Image", "Mask") else tensors
