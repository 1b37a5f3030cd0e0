"""`headrace preview`: a contact sheet."""

import math
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from headrace import transforms as T
from headrace.cli import options
from headrace.cli.glance import glance
from headrace.cli.output import drafting
from headrace.cli.pixels import augmentation, decode
from headrace.cli.reading import Skipped, each
from headrace.cli.recognise import recognise
from headrace.cli.text import conclude, counted, printable, say

_SIDE, _GAP, _CAPTION = 160, 6, 20
_MARK = "headrace preview"
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf")  # Looked for among the system's.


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
    """Draw some of the images, with their labels, on one sheet."""
    data = recognise(paths, format, image, label, root, channels)
    data.need_image()

    def tile(drawn: tuple[Any, int]) -> tuple[np.ndarray, str]:
        fields, rng = data.fields(drawn[0]), np.random.default_rng([seed, drawn[1]])
        pixels = decode(data.picture(fields))
        pixels = pixels[..., :3] if pixels.shape[2] in (3, 4) else pixels[..., :1]
        for step in augmentation(_SIDE) if augment else [_fit(*pixels.shape[:2])]:
            pixels = step(pixels, rng)
        found = data.label_of(fields)
        return pixels, fields.get("path", "") if found is None else data.caption(found)

    skipped = Skipped()
    with drafting(out, data, force or _is_sheet(out.expanduser())) as draft:
        pipe = glance(data, count).map(
            lambda record, rng: (record, rng.integers(2**62)), rng=True, on="thread"
        )
        if not (tiles := list(each(pipe, tile, skipped, "Drawing"))):
            raise skipped.nothing_in(data.name)
        images, captions = [pixels for pixels, _ in tiles], [str(caption) for _, caption in tiles]
        _draw(_levels(images), captions, draft)
    result = {"out": str(out), "count": len(tiles), "captions": captions}
    if conclude(result, data.notes + skipped.notes(), as_json):
        say(f"Drew {counted(len(tiles), 'image')} in {out}")


def _fit(height: int, width: int) -> Any:
    scale = _SIDE / max(height, width)
    size = max(round(height * scale), 1), max(round(width * scale), 1)
    return T.Resize(size, interpolation="nearest" if scale >= 2 else "bilinear")


def _levels(images: list[np.ndarray]) -> list[np.ndarray]:
    """As uint8. Other types share one scale: 0 to 1, 0 to 255, or else their own range."""
    finite = [pixels[np.isfinite(pixels)] for pixels in images if pixels.dtype != np.uint8]
    low = min((float(values.min(initial=0)) for values in finite), default=0)
    high = max((float(values.max(initial=0)) for values in finite), default=0)
    if low == 0:  # With a margin, since resampling may overshoot by a rounding.
        high = 1 if high < 1.001 else 255 if 32 < high < 255.1 else high

    def scaled(pixels: np.ndarray) -> np.ndarray:
        levels: np.ndarray = np.nan_to_num((pixels.astype(float) - low) / (high - low) * 255)
        return levels.clip(0, 255).round().astype(np.uint8)

    return [pixels if pixels.dtype == np.uint8 else scaled(pixels) for pixels in images]


def _draw(images: list[np.ndarray], captions: list[str], path: Path) -> None:
    from PIL import Image, ImageDraw, PngImagePlugin

    columns = min(math.ceil(math.sqrt(1.5 * len(images))), len(images))
    across, down = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white"
    )
    pen, fonts = ImageDraw.Draw(sheet), _fonts()
    for index, (pixels, caption) in enumerate(zip(images, captions, strict=True)):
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


def _fonts() -> list[Any]:
    from PIL import ImageFont

    fonts = []
    for name in _FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, 12))
    return fonts or [ImageFont.load_default(13)]  # It has little beyond ASCII.


def _legible(caption: str, font: Any) -> str:
    """Letters that the font lacks are spelt out, since it would draw them all as the same box."""
    box = bytes(font.getmask("\uffff"))
    letters = printable(unicodedata.normalize("NFC", caption))
    return "".join(c if c.isascii() or bytes(font.getmask(c)) != box else ascii(c)[1:-1] for c in letters)


def _is_sheet(path: Path) -> bool:
    """An earlier sheet is replaced freely. Any other picture may be the end of a glob, with OUT forgotten."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_MARK}".encode() in file.read(100)
