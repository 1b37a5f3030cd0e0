"""What `preview` finds to draw in what a pipeline delivers: images, clips, boxes, masks and labels."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import headrace as hr
from headrace.batch import as_array
from headrace.cli import clips
from headrace.cli.values import decode
from headrace.formats.description import Fields, some
from headrace.formats.detect import is_decodable
from headrace.transforms.fields import is_tensor
from headrace.transforms.kernels.pixels import on_device

_MASK = re.compile(r"mask|(?<![a-z])seg", re.IGNORECASE)
_LABEL = re.compile(r"(label|cls|class|classe|target|category|category_id|y)s?", re.IGNORECASE)
_AUDIO = re.compile(r"audio|speech|wav|sound|flac|mp3|ogg|opus", re.IGNORECASE)
_FEWEST_SAMPLES = 1000  # Of a waveform that has no such name.
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8  # Below it, a table of numbers is likelier than a grey image.
_CLASSES_SHOWN = 3


class Scene(NamedTuple):
    """An image, and what is drawn over it and under it."""

    pixels: np.ndarray
    """Height by width by channel."""
    caption: str
    boxes: Sequence[Sequence[float]] | None = None
    labels: Sequence[Any] = ()
    """One for each box, or none."""
    masks: Sequence[np.ndarray] = ()
    """Each is of class numbers (2-D), or has a plane for each object (3-D)."""
    is_clip: bool = False
    """The pixels are a waveform or a strip of frames, and so are wide."""


def samples_in(item: Any, real: np.ndarray) -> Iterator[Fields]:
    """The real samples of a delivered item, with nested values named as in "1/boxes". `real` is its mask."""
    if real.ndim > 1:  # Batches of batches.
        for row, own in enumerate(real):
            yield from samples_in(_row(item, row, len(real), top=True), own)
    elif len(real) > 1 or isinstance(item, hr.Batch | list) or _has_batch_axis(item):
        for row in np.flatnonzero(real).tolist():
            yield _leaves(_row(item, row, len(real), top=True), "")
    elif real.all():
        yield _leaves(item, "")


def _has_batch_axis(item: Any) -> bool:
    """Whether an item with one id is a batch of one."""
    return any(np.ndim(leaf) == 4 and len(leaf) == 1 for leaf in _leaves(item, "").values())


def _row(value: Any, row: int, rows: int, top: bool = False) -> Any:
    """One row of a batch, whether it was stacked, zipped or left as a list by a collate function."""
    if isinstance(value, Mapping):
        return {name: _row(part, row, rows) for name, part in value.items()}
    if isinstance(value, list | tuple):
        stacked = any(getattr(part, "ndim", 0) == 4 for part in value)
        if len(value) == rows and not stacked and not (top and isinstance(value, tuple)):
            return value[row]
        return tuple(_row(part, row, rows) for part in value)
    return value[row] if tuple(getattr(value, "shape", ()))[:1] == (rows,) else value


def _leaves(value: Any, name: str) -> Fields:
    """Tensors, pictures and lists of numbers become arrays on the host."""
    parts: Any = value.items() if isinstance(value, Mapping) else None
    if isinstance(value, list | tuple):
        if name and all(map(_is_plain, value)) and len({np.shape(part) for part in value}) < 2:
            return {name: np.array(value)}
        parts = enumerate(value)
    if parts is not None:
        found = (_leaves(part, f"{name}/{key}" if name else str(key)) for key, part in parts)
        return {key: leaf for leaves in found for key, leaf in leaves.items()}
    if is_tensor(type(value)):
        value = as_array(value)
    elif on_device(value):
        value = value.get()
    elif is_decodable(value):
        value = decode(value)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        value = np.array(value)  # A copy, so that the batch's buffer is free.
    return {name or "image": value}


def _is_plain(value: Any) -> bool:
    flat = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(part, int | float | str | np.generic) for part in flat)


def scenes_of(fields: Fields, image: str | None, label: str | None) -> list[Scene]:
    """A scene for each image and clip of a sample. The options `image` and `label` overrule a guess."""
    for option, names in (("--image", image), ("--label", label)):
        if unknown := [name for name in (names or "").split(",") if name and name not in fields]:
            raise hr.Error(f"{option}: the samples have no field {unknown[0]!r}, only {some(fields, 20)}")
    arrays = {
        name: it for name, it in fields.items() if isinstance(it, np.ndarray) and it.dtype.kind in "buif"
    }
    images = _images_in(arrays, image)
    sounds = {} if image else _sounds_in(arrays, alone=not images)
    files = {
        name: medium
        for name, value in fields.items()
        if not image and isinstance(value, bytes) and (medium := clips.medium_in([value]))
    }
    if not (images or sounds or files):
        raise hr.Error(f"no image or clip was recognised in the fields {some(fields, 20)}. See --image.")
    shown = {*images, *sounds, *files}
    rest = {name: value for name, value in arrays.items() if name not in shown}
    tables = [name for name, value in rest.items() if value.shape[1:] == (4,)]
    tables.sort(key=lambda name: "box" not in name.lower())
    boxes = rest[tables[0]] if tables else None
    found = fields[label] if label in fields else None if label == "" else _label_in(fields, shown)
    for_boxes = boxes is not None and np.asarray(found).shape == (len(boxes),)
    caption = "" if found is None or for_boxes or not np.size(found) else _caption(found)
    scenes: list[Scene] = []
    for name, pixels in images.items():
        masks = [mask for value in rest.values() if (mask := _as_mask(value, pixels)) is not None]
        words = [f"{name} {pixels.shape[1]}x{pixels.shape[0]}"] * (len(images) > 1)
        scene = Scene(pixels, ": ".join(filter(None, [*words, caption])), masks=masks)
        if arrays[name].ndim == 4:
            scene = _as_strip(scene, arrays[name])
        if boxes is not None and not scenes:  # A sample's boxes cannot fit all its views.
            scene = with_boxes(scene, boxes, np.asarray(found).tolist() if for_boxes else ())
        scenes.append(scene)
    scenes += [_clip_scene(caption, *clips.waveform(samples)) for samples in sounds.values()]
    return scenes + [file_scene(fields[name], medium, caption) for name, medium in files.items()]


def file_scene(file: bytes, medium: str, caption: str) -> Scene:
    """An audio or a video file. The caption gains its length and its rate or size."""
    return _clip_scene(caption, *clips.picture_of(file, medium))


def _clip_scene(caption: str, pixels: np.ndarray, words: str) -> Scene:
    return Scene(pixels, ": ".join(filter(None, [caption, words])), is_clip=True)


def _as_strip(scene: Scene, clip: np.ndarray) -> Scene:
    """The scene of a clip's first frame, with later frames beside it."""
    places = clips.strip_places(len(clip))
    frames: list[Any] = [_as_image(clip[place], named=True) for place in places]
    masks = [np.tile(mask, len(places)) for mask in scene.masks]
    return scene._replace(pixels=np.hstack(frames), masks=masks, is_clip=True)


def _sounds_in(arrays: dict[str, np.ndarray], *, alone: bool) -> dict[str, np.ndarray]:
    """The arrays that are audio, as samples by channels. `alone` says that the sample has no image."""
    sounds = {}
    for name, value in arrays.items():
        if value.dtype.kind == "f" and value.ndim in (1, 2) and value.size:
            samples = value.T if value.ndim == 2 and len(value) < value.shape[1] else value
            samples = samples.reshape(len(samples), -1)
            is_long = alone and len(samples) >= _FEWEST_SAMPLES and not _LABEL.fullmatch(name)
            if samples.shape[1] < _SMALLEST_SIDE and (is_long or _AUDIO.search(name)):
                sounds[name] = samples
    return sounds


def with_boxes(scene: Scene, boxes: np.ndarray, labels: Sequence[Any]) -> Scene:
    """The caption gains their count. A box with no area, such as a batch's padding, is not counted."""
    count = int((boxes[:, 2:] > boxes[:, :2]).all(axis=1).sum())
    caption = ", ".join(filter(None, [scene.caption, f"{count} box{'es' * (count != 1)}"]))
    return scene._replace(caption=caption, boxes=boxes.tolist(), labels=labels)


def _images_in(arrays: dict[str, np.ndarray], chosen: str | None) -> dict[str, np.ndarray]:
    """The arrays that are pictures and no earlier picture's mask, with their channels last."""
    images: dict[str, np.ndarray] = {}
    for name in chosen.split(",") if chosen else sorted(arrays, key=lambda it: bool(_MASK.search(it))):
        if name not in arrays or (pixels := _as_image(arrays[name], named=bool(chosen))) is None:
            continue
        if images and not chosen:
            first = next(iter(images.values()))
            binary = pixels.dtype.kind != "f" and pixels.max() <= 1 < first.max() + (first.dtype.kind == "f")
            flat = pixels.dtype.kind != "f" and pixels.shape[2] == 1 < first.shape[2]
            if _MASK.search(name) or ((binary or flat) and _as_mask(arrays[name], first) is not None):
                continue
        images[name] = pixels
    return images


def _as_image(value: np.ndarray, named: bool) -> np.ndarray | None:
    value = value[0] if value.ndim == 4 and len(value) else value  # A clip is judged by its first frame.
    if not value.size or value.ndim not in (2, 3):
        return None
    if value.ndim == 2:
        return value[..., None] if named or min(value.shape) >= _SMALLEST_SIDE else None
    if value.shape[0] in _CHANNELS and value.shape[2] not in _CHANNELS:
        value = value.transpose(1, 2, 0)
    if not named and value.shape[2] not in _CHANNELS:
        return None
    return value[..., :3] if value.shape[2] in (3, 4) else value[..., :1]


def _as_mask(value: np.ndarray, pixels: np.ndarray) -> np.ndarray | None:
    size = pixels.shape[:2]
    if value.shape == (*size, 1) or (value.shape == (1, *size) and value.max() > 1):
        return value.reshape(size)
    return value if value.ndim in (2, 3) and value.shape[-2:] == size else None


def _label_in(fields: Fields, shown: Collection[str]) -> Any:
    """The value with a label's name, or else the first small value of a tuple."""
    small = {name: value for name, value in fields.items() if name not in shown and np.ndim(value) < 2}
    named = (name for name in small if _LABEL.fullmatch(name.rpartition("/")[2]))
    return small.get(next(named, next(filter(str.isdigit, small), "")))


def _caption(label: Any) -> str:
    """Soft labels, as MixUp gives them, show their largest shares."""
    values = np.asarray(label)
    if (
        values.ndim == 1
        and values.dtype.kind == "f"
        and values.min() >= 0
        and np.isclose(values.sum(), 1, 0.01)
    ):
        top = [at for at in (-values).argsort()[:_CLASSES_SHOWN] if values[at] >= 0.005]
        return ", ".join(f"{at} ({values[at]:.0%})" for at in top)
    return f"{values:.6g}" if not values.ndim and values.dtype.kind == "f" else str(values.tolist())
