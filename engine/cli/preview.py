"""`headrace preview`: a contact sheet of what a source holds, or of what a pipeline delivers."""

import colorsys
import math
import textwrap
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.clips import STRIP_WIDTH, augmented_strip
from headrace.cli.dataset import Dataset, Skipped, distinct_bad, each
from headrace.cli.options import open_dataset
from headrace.cli.output import conclude, drafting, output_to_stderr, printable, say
from headrace.cli.reference import blamed_on, is_reference, load
from headrace.cli.scenes import Scene, file_scene, samples_in, scenes_of, with_boxes
from headrace.cli.values import augmentation, decode
from headrace.formats import urls
from headrace.formats.description import Fields, counted

_SIDE = 160  # Of the square that each image on a sheet must fit.
_DETAILED_SIDE = 320  # In its place, where there are boxes or masks to see.
_TINT, _IGNORED = 0.45, 255
_CLIPPED = 0.005  # The share of a sheet's normalised values that is drawn black, and likewise white.
_GAP, _CAPTION = 6, 20
_CARD_LINES, _CARD_COLUMNS, _CARD_LETTERS = 11, 22, 300
_MARK = "headrace preview"
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf")  # Looked for among the system's.


def preview(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="A source, or module:pipeline.")],
    out: Annotated[
        Path, typer.Argument(parser=options.local, metavar="OUT.png", help="The picture to write.")
    ],
    count: Annotated[int, typer.Option(min=1, max=1000, help="How many samples to show.")] = 24,
    augment: Annotated[
        bool, typer.Option("--augment", help="Crop and flip images and video at random, as in training.")
    ] = False,
    seed: options.Seed = 0,
    force: options.Force = False,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
    channels: options.Channels = None,
) -> None:
    """Draw some samples of a source, or of a pipeline of your own, with their labels, boxes and masks."""
    force = force or _is_sheet(out.expanduser())
    if is_reference(paths):
        if augment or seed or format or root:
            raise typer.BadParameter("--augment, --seed, --format and --root are not for a pipeline.")
        with drafting(out, None, force) as draft:
            samples, notes = _delivered(paths[0], count, image, label, channels == "bgr")
            _draw(samples, draft)
        noun = "clip" if all(scene.is_clip for scenes in samples for scene in scenes) else "image"
    else:
        data = open_dataset(paths, format, image, label, root, channels)
        data.find_clips()
        can_draw = data.format.documents or data.clip_media
        if not ("video" in data.clip_media.values() if augment else can_draw):
            data.need_image()
        with drafting(out, data.format, force) as draft:
            samples, notes = _stored(data, count, augment, seed)
            _draw(samples, draft)
        noun = "image" if data.image else "clip" if data.clip_media else "record"
    captions = [scene.caption for scenes in samples for scene in scenes]
    if conclude({"out": str(out), "count": len(captions), "captions": captions}, notes, as_json):
        say(f"Drew {counted(len(captions), noun)} in {out}")


def _stored(data: Dataset, count: int, augment: bool, seed: int) -> tuple[list[list[Scene]], list[str]]:
    """A scene for each of some records, and notes for the user. Text and tokens are drawn as they start."""
    names = data.format.box_labels

    def scenes(drawn: tuple[Any, int]) -> list[Scene]:
        fields, rng = data.format.fields(drawn[0]), np.random.default_rng([seed, drawn[1]])
        label = data.label_of(fields)
        caption = str(fields.get("path", "") if label is None else data.caption(label))
        of_clips = [
            _fitted(
                Scene(augmented_strip(file, rng), caption, is_clip=True)
                if augment and medium == "video"
                else file_scene(file, medium, caption)
            )
            for _, medium, file in data.clips_in(fields)
        ]
        if of_clips and not data.image:
            return of_clips
        sample = {"image": _visible(data.picture(fields)) if data.image else _card(fields)}
        kinds = {"image": "image"}
        if names is not None:
            kinds |= {name: kind for name, kind in (("boxes", "xyxy"), ("masks", "masks")) if name in fields}
            sample = fields | sample
        side = _SIDE if names is None else _DETAILED_SIDE
        for step in augmentation(side) if augment else [_fit(sample["image"], side, side)]:
            sample = replace(step, field=kinds)(sample, rng)
        if names is not None:
            scene = Scene(sample["image"], "", masks=[sample["masks"]] if "masks" in kinds else [])
            return [
                with_boxes(scene, sample["boxes"], [names.get(it, it) for it in sample["labels"].tolist()])
            ]
        return [Scene(sample["image"], caption), *of_clips]

    pipe = data.sample(count).map(lambda record, rng: (record, rng.integers(2**62)), rng=True, on="thread")
    if not (samples := list(each(pipe, scenes, skipped := Skipped(), "Drawing"))):
        raise skipped.nothing_in(data.name)
    return samples, data.notes + skipped.notes()


def _delivered(
    reference: str, count: int, image: str | None, label: str | None, bgr: bool
) -> tuple[list[list[Scene]], list[str]]:
    """The scenes of each of a pipeline's first samples, and notes for the user."""
    with output_to_stderr(), blamed_on(reference), distinct_bad() as bad:
        # Workers give the same samples, and take longer to start than these few take to make.
        run = load(reference)().open(workers=0, on_error="skip")
        with run:
            found = islice((fields for item in run for fields in samples_in(item, run.mask)), count)
            samples = [[_fitted(it, bgr) for it in scenes_of(fields, image, label)] for fields in found]
    if not samples:
        raise Skipped(bad).nothing_in(reference)
    return samples, Skipped(bad).notes()


def _fitted(scene: Scene, bgr: bool = False) -> Scene:
    """The scene at the size at which it is drawn."""
    pixels = scene.pixels[..., ::-1] if bgr else scene.pixels
    side = _DETAILED_SIDE if scene.boxes is not None or scene.masks else _SIDE
    resize = _fit(pixels, side, STRIP_WIDTH if scene.is_clip else side)
    gains = np.tile(np.divide(resize.size, pixels.shape[:2])[::-1], 2)
    masks = [
        replace(resize, field={"image": "image", "mask": "mask" if mask.ndim == 2 else "masks"})(
            {"image": pixels, "mask": mask}
        )["mask"]
        for mask in scene.masks
    ]
    boxes = None if scene.boxes is None else [(box * gains).tolist() for box in scene.boxes]
    pixels = resize(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    return scene._replace(pixels=pixels, boxes=boxes, masks=masks)


def _fit(pixels: np.ndarray, most_height: int, most_width: int) -> Any:
    height, width = pixels.shape[:2]
    scale = min(most_height / height, most_width / width)
    size = max(round(height * scale), 1), max(round(width * scale), 1)
    return T.Resize(size, interpolation="nearest" if scale >= 2 else "bilinear")


def _visible(picture: bytes | np.ndarray) -> np.ndarray:
    """Three channels or one, to be drawn. An image of many bands shows its first."""
    try:
        pixels = decode(picture)
    except hr.FormatError:  # Floats and bands have no RGB. A damaged file raises again.
        pixels = decode(picture, "UNCHANGED")
    return pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels[..., :1]


def _card(fields: Fields) -> np.ndarray:
    """The start of each field, as a picture. The fields share the lines."""
    from PIL import Image, ImageDraw

    font, card, lines = _fonts()[0], Image.new("RGB", (_SIDE, _SIDE), "whitesmoke"), list[str]()
    for at, (name, value) in enumerate(list(fields.items())[:_CARD_LINES]):
        share = (_CARD_LINES - len(lines)) // min(len(fields) - at, _CARD_LINES - len(lines))
        start = value[:_CARD_LETTERS] if isinstance(value, str | bytes | list) or np.ndim(value) else value
        text = f"{name}: {start.tolist() if isinstance(start, np.ndarray) else start}"
        text = _legible(" ".join(urls.scrubbed(text)[:_CARD_LETTERS].split()), font)
        lines += textwrap.wrap(text, _CARD_COLUMNS, max_lines=share, placeholder="...")
    for at, line in enumerate(lines):
        ImageDraw.Draw(card).text((2, at * _SIDE // _CARD_LINES), line, "black", font)
    return np.asarray(card)


def _draw(samples: list[list[Scene]], path: Path) -> None:
    """Write the sheet as a PNG. A sample's views stand side by side."""
    from PIL import Image, ImageDraw, PngImagePlugin

    scenes, views = [scene for own in samples for scene in own], len(samples[0])
    side = max(max(scene.pixels.shape[:2]) for scene in scenes)
    height = max(len(scene.pixels) for scene in scenes) if any(it.is_clip for it in scenes) else side
    columns = min(math.ceil(math.sqrt(1.5 * len(scenes) * height / side) / views) * views, len(scenes))
    across, down = side + _GAP, height + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * across + _GAP, math.ceil(len(scenes) / columns) * down + _GAP), "white"
    )
    pen, fonts = ImageDraw.Draw(sheet), _fonts()
    for index, (pixels, scene) in enumerate(zip(_levels([it.pixels for it in scenes]), scenes, strict=True)):
        left, top = index % columns * across + _GAP, index // columns * down + _GAP
        tile = Image.fromarray(_with_masks(pixels, scene.masks))
        _draw_boxes(ImageDraw.Draw(tile), scene, fonts[0])
        sheet.paste(tile, (left + (side - tile.width) // 2, top + (height - tile.height) // 2))
        text, font = min(((_legible(scene.caption[:100], it), it) for it in fonts), key=lambda p: len(p[0]))
        while pen.textlength(text, font) > side:
            text = text.removesuffix("...")[:-1] + "..."
        pen.text((left + (side - pen.textlength(text, font)) / 2, top + height + 2), text, "black", font)
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", _MARK)
    sheet.save(path, "PNG", pnginfo=info)


def _colour(number: int) -> tuple[int, ...]:
    """A bright colour. Steps of the golden ratio keep the hues of neighbouring numbers apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.85, 1))


def _with_masks(pixels: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """RGB, tinted by object or by class. Class 0 has no tint, and the ignored classes are white."""
    shown = np.repeat(pixels, 3 // pixels.shape[2], axis=2).astype(float)
    for mask in masks:
        if mask.ndim == 3:
            parts = [(plane > 0.5, _colour(number)) for number, plane in enumerate(mask)]
        else:
            classes = np.nan_to_num(mask).round().astype(int) if mask.dtype.kind == "f" else mask.astype(int)
            found = np.unique(classes[classes != 0]).tolist()
            parts = [(classes == it, (255,) * 3 if it == _IGNORED or it < 0 else _colour(it)) for it in found]
        for where, colour in parts:
            shown[where] += _TINT * (colour - shown[where])
    return shown.round().astype(np.uint8)


def _draw_boxes(pen: Any, scene: Scene, font: Any) -> None:
    """Each box has the colour of its object's mask, and its label in a corner."""
    for number, (left, top, right, bottom) in enumerate(np.clip(scene.boxes or np.empty((0, 4)), -1e4, 1e4)):
        if right > left and bottom > top:
            corners = left, top, max(right - 1, left), max(bottom - 1, top)
            pen.rectangle(corners, outline=_colour(number), width=2)
            if scene.labels:
                text, at = _legible(str(scene.labels[number])[:30], font), (max(left, 0) + 2, max(top, 0))
                pen.rectangle(pen.textbbox(at, text, font), _colour(number))
                pen.text(at, text, "black", font)


def _levels(images: list[np.ndarray]) -> list[np.ndarray]:
    """The images in uint8. Other types share one scale: 0 to 1, 0 to 255, or else their own range."""
    finite = [pixels[np.isfinite(pixels)] for pixels in images if pixels.dtype != np.uint8]
    low = min((float(values.min(initial=0)) for values in finite), default=0)
    high = max((float(values.max(initial=0)) for values in finite), default=0)
    if low == 0:  # With a margin, since resampling may overshoot by a rounding.
        high = 1 if high < 1.001 else 255 if 32 < high < 255.1 else high
    else:  # Normalised. A few extremes, such as the noise of erasing, would make the rest pale.
        least, most = np.quantile(np.concatenate(finite), [_CLIPPED, 1 - _CLIPPED]).tolist()
        low, high = (least, most) if least < most else (low, high)

    def scaled(pixels: np.ndarray) -> np.ndarray:
        levels: np.ndarray = np.nan_to_num((pixels.astype(float) - low) / (high - low) * 255)
        return levels.clip(0, 255).round().astype(np.uint8)

    return [pixels if pixels.dtype == np.uint8 else scaled(pixels) for pixels in images]


def _fonts() -> list[Any]:
    from PIL import ImageFont

    fonts = []
    for name in _FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, 12))
    return fonts or [ImageFont.load_default(13)]  # The default has little beyond ASCII.


def _legible(caption: str, font: Any) -> str:
    """The caption, with escapes for letters that the font lacks and would draw as the same box."""
    box = bytes(font.getmask("\uffff"))
    letters = printable(unicodedata.normalize("NFC", caption))
    return "".join(c if c.isascii() or bytes(font.getmask(c)) != box else ascii(c)[1:-1] for c in letters)


def _is_sheet(path: Path) -> bool:
    """Whether `preview` drew this file. Any other picture may be a glob's last match, with OUT forgotten."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_MARK}".encode() in file.read(100)
