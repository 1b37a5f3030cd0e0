"""Drawing a contact sheet: images in a grid, each above its caption."""

import math
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from headrace.cli.text import printable

SIDE = 160  # Of the square that an image must fit.

_GAP, _CAPTION = 6, 20
_MARK = "headrace preview"
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf")  # Looked for among the system's.


def draw(images: list[np.ndarray], captions: list[str], path: Path) -> None:
    """Write the sheet as a PNG."""
    from PIL import Image, ImageDraw, PngImagePlugin

    columns = min(math.ceil(math.sqrt(1.5 * len(images))), len(images))
    across, down = SIDE + _GAP, SIDE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white"
    )
    pen, fonts = ImageDraw.Draw(sheet), _fonts()
    for index, (pixels, caption) in enumerate(zip(_levels(images), captions, strict=True)):
        left, top = index % columns * across + _GAP, index // columns * down + _GAP
        tile = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        sheet.paste(tile, (left + (SIDE - tile.width) // 2, top + (SIDE - tile.height) // 2))
        text, font = min(((_legible(caption[:100], font), font) for font in fonts), key=lambda p: len(p[0]))
        while pen.textlength(text, font) > SIDE:
            text = text.removesuffix("...")[:-1] + "..."
        pen.text((left + (SIDE - pen.textlength(text, font)) / 2, top + SIDE + 2), text, "black", font)
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", _MARK)
    sheet.save(path, "PNG", pnginfo=info)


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


def is_sheet(path: Path) -> bool:
    """An earlier sheet is replaced freely. Any other picture may be the end of a glob, with OUT forgotten."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_MARK}".encode() in file.read(100)
