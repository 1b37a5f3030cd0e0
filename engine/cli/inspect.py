"""`headrace inspect` and `headrace preview`: what a source holds, in words and as a contact sheet."""

import math
import textwrap
import unicodedata
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.dataset import QUICK_BYTES, ROOT_ADVICE, Dataset, Skipped, each
from headrace.cli.options import open_dataset
from headrace.cli.output import conclude, drafting, printable, say, show_table
from headrace.cli.values import Survey, augmentation, bytes_in, decode, encoded_form_of
from headrace.formats import urls
from headrace.formats.description import Fields, counted, inflated_head_of

_FEWEST, _MOST = 32, 10_000  # How many records `inspect` reads without --all.
_BARS, _BAR_WIDTH, _LABEL_WIDTH = 20, 30, 60
_SIDE = 160  # Of the square that each image on a sheet must fit.
_GAP, _CAPTION = 6, 20
_CARD_LINES, _CARD_COLUMNS, _CARD_LETTERS = 11, 22, 300
_MARK = "headrace preview"
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf")  # Looked for among the system's.


def inspect(
    paths: options.Paths,
    everything: Annotated[bool, typer.Option("--all", help="Read every record, not a sample.")] = False,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
) -> None:
    """Show a source's format, count, fields, shapes, types and labels."""
    data = open_dataset(paths, format, image, label, root)
    count = len(data.source) if everything or data.scan_bytes() <= QUICK_BYTES else None
    survey, labels, bad = Survey(), Counter[Any](), Skipped()

    def look(record: Any) -> tuple[Fields, Any]:
        fields = data.format.fields(record)
        return {name: encoded_form_of(value) for name, value in fields.items()}, data.label_of(fields)

    pipe = hr.Pipeline(data.source) if everything else data.sample(_sample_size(data))
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images, even for their headers.
        for forms, found in each(pipe, look, bad, "Reading", count if everything else None):
            survey.add(forms)
            _tally(labels, found)
    read = labelled = survey.samples + bad.count
    if count and data.label != data.image and (listed := data.format.all_labels()) is not None:
        labels, labelled = Counter(), count
        for found in listed:
            _tally(labels, data.label_of({"label": found}))
    if bad.count:
        remedy = ROOT_ADVICE if data.format.takes_root else "`headrace check` lists them."
        data.notes.append(f"{counted(bad.count, 'record')} could not be read, such as {bad.first}. {remedy}")

    result = {
        "format": data.format.name,
        "examples": data.format.examples,
        "files": len(data.format.files),
        "count": count,
        "estimated_count": _estimate(data, read) if count is None else None,
        "read": read,
        "unreadable": bad.count,
        "image": data.image,
        "label": data.label,
        "fields": {name: _describe(survey, name) for name in survey.forms},
        "labels": {data.caption(value): labels[value] for value in sorted(labels, key=_order)},
        "labels_sampled": labelled != count,
    }
    if conclude(result, data.notes, as_json):
        _show(result)


def _sample_size(data: Dataset) -> int:
    size = sum(map(bytes_in, data.peeked))
    return int(np.clip(QUICK_BYTES // 4 * len(data.peeked) // max(size, 1), _FEWEST, _MOST))


def _tally(labels: Counter[Any], label: Any) -> None:
    if isinstance(label, float) and np.isfinite(label):
        labels[float(f"{label:.6g}")] += 1  # Labels that print alike share a bar.
    elif label is not None and label != []:
        label = urls.scrubbed(label) if isinstance(label, str) else label
        labels[label if isinstance(label, int | str) else _brief(label)] += 1


def _brief(label: Any) -> str:
    """A list of labels as short text. A one-hot row is named by the places of its ones."""
    row = np.asarray(label, object)
    if row.ndim == 1 and all(isinstance(value, int | float) and value in (0, 1) for value in row):
        return f"ones at {np.flatnonzero(row).tolist()}"
    return urls.scrubbed(str(label))[:_LABEL_WIDTH]


def _order(label: Any) -> tuple[bool, Any]:
    return isinstance(label, str), label


def _estimate(data: Dataset, read: int) -> int | None:
    """The count of records, from the sizes of the first `read`. None if those sizes cannot tell."""
    if not data.format.estimable or inflated_head_of(data.format.files[0]):
        return None
    try:
        size = sum(extent.length or 0 for extent in data.source.locate(np.arange(read)))
    except hr.FormatError:
        return None
    return int(float(f"{data.scan_bytes() * read / size:.2g}")) if size else None


def _describe(survey: Survey, name: str) -> dict[str, Any]:
    """A field's types, its least and greatest size along each axis, and how often it is missing."""
    shapes = {shape for (kind, shape) in survey.forms[name] if kind}
    rank = max(map(len, shapes), default=0)
    # An Example's list of one value has no shape, so it is given a length of 1 here.
    sizes = np.array([shape or (1,) * rank for shape in shapes if len(shape) == rank or rank == 1])
    least, most = (sizes.min(0).tolist(), sizes.max(0).tolist()) if sizes.size else ([], [])
    return {
        "types": survey.types(name),
        "min_shape": least,
        "max_shape": most,
        "missing": survey.missing(name),
    }


def _show(result: dict[str, Any]) -> None:
    kind = " of Examples" if result["examples"] else ""
    files = f", in {result['files']:,} files" if result["files"] > 1 else ""
    say(f"Format: {result['format']}{kind}{files}")
    if result["count"] is not None:
        say(f"Records: {result['count']:,}")
    elif result["estimated_count"]:
        say(f"Records: about {result['estimated_count']:,} (--all counts them)")
    else:
        say(f"Records: at least {result['read']:,} (--all counts them)")
    part = "the first" if result["count"] is None else "a sample of"
    sample = f" (of {part} {result['read']:,} records; --all reads all)"
    if result["fields"]:
        say(f"Fields{sample * (result['read'] != result['count'])}:")
        rows = (
            [
                name,
                "image" if name == result["image"] else "label" if name == result["label"] else "",
                ", ".join(field["types"]),
                " x ".join(map(_span, field["min_shape"], field["max_shape"])),
                f"{field['missing']:,}" if field["missing"] else "",
            ]
            for name, field in result["fields"].items()
        )
        show_table(["field", "used as", "type", "shape"], ["missing"], rows)
    if labels := result["labels"]:
        bars = list(labels.items()) if len(labels) <= _BARS else Counter(labels).most_common(_BARS)
        which = f", of which the {_BARS} commonest" * (len(bars) < len(labels))
        say(f"Labels{sample * result['labels_sampled']}: {len(labels):,} distinct{which}")
        most = max(labels.values())
        rows = ([name[:_LABEL_WIDTH], "#" * -(-_BAR_WIDTH * n // most), f"{n:,}"] for name, n in bars)
        show_table(["label", ""], ["records"], rows)


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"


def preview(
    paths: options.Paths,
    out: Annotated[
        Path, typer.Argument(parser=options.local, metavar="OUT.png", help="The picture to write.")
    ],
    count: Annotated[int, typer.Option(min=1, max=1000, help="How many images to show.")] = 24,
    augment: Annotated[
        bool, typer.Option("--augment", help="Crop and flip at random, as in training.")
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
    """Draw some of the images, with their labels, on one sheet. Text and tokens are drawn as they start."""
    data = open_dataset(paths, format, image, label, root, channels)
    if augment or not data.format.documents:
        data.need_image()

    def tile(drawn: tuple[Any, int]) -> tuple[np.ndarray, str]:
        fields, rng = data.format.fields(drawn[0]), np.random.default_rng([seed, drawn[1]])
        pixels = _visible(data.picture(fields)) if data.image else _card(fields)
        for step in augmentation(_SIDE) if augment else [_fit(*pixels.shape[:2])]:
            pixels = step(pixels, rng)
        found = data.label_of(fields)
        return pixels, fields.get("path", "") if found is None else data.caption(found)

    skipped = Skipped()
    with drafting(out, data.format, force or _is_sheet(out.expanduser())) as draft:
        pipe = data.sample(count).map(
            lambda record, rng: (record, rng.integers(2**62)), rng=True, on="thread"
        )
        if not (tiles := list(each(pipe, tile, skipped, "Drawing"))):
            raise skipped.nothing_in(data.name)
        images, captions = [pixels for pixels, _ in tiles], [str(caption) for _, caption in tiles]
        _draw(images, captions, draft)
    result = {"out": str(out), "count": len(tiles), "captions": captions}
    if conclude(result, data.notes + skipped.notes(), as_json):
        say(f"Drew {counted(len(tiles), 'image' if data.image else 'record')} in {out}")


def _fit(height: int, width: int) -> Any:
    scale = _SIDE / max(height, width)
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


def _draw(images: list[np.ndarray], captions: list[str], path: Path) -> None:
    """Write the sheet as a PNG."""
    from PIL import Image, ImageDraw, PngImagePlugin

    columns = min(math.ceil(math.sqrt(1.5 * len(images))), len(images))
    across, down = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white"
    )
    pen, fonts = ImageDraw.Draw(sheet), _fonts()
    for index, (pixels, caption) in enumerate(zip(_levels(images), captions, strict=True)):
        left, top = index % columns * across + _GAP, index // columns * down + _GAP
        tile = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        sheet.paste(tile, (left + (_SIDE - tile.width) // 2, top + (_SIDE - tile.height) // 2))
        text, font = min(((_legible(caption[:100], font), font) for font in fonts), key=lambda p: len(p[0]))
        while pen.textlength(text, font) > _SIDE:
            text = text.removesuffix("...")[:-1] + "..."
        pen.text((left + (_SIDE - pen.textlength(text, font)) / 2, top + _SIDE + 2), text, "black", font)
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", _MARK)
    sheet.save(path, "PNG", pnginfo=info)


def _levels(images: list[np.ndarray]) -> list[np.ndarray]:
    """The images in uint8. Other types share one scale: 0 to 1, 0 to 255, or else their own range."""
    finite = [pixels[np.isfinite(pixels)] for pixels in images if pixels.dtype != np.uint8]
    low = min((float(values.min(initial=0)) for values in finite), default=0)
    high = max((float(values.max(initial=0)) for values in finite), default=0)
    if low == 0:  # With a margin, since resampling may overshoot by a rounding.
        high = 1 if high < 1.001 else 255 if 32 < high < 255.1 else high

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
