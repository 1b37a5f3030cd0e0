"""`headrace preview`: a contact sheet."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from headrace import transforms as T
from headrace.cli import options, sheet
from headrace.cli.glance import glance
from headrace.cli.output import drafting
from headrace.cli.pixels import augmentation, visible
from headrace.cli.reading import Skipped, each
from headrace.cli.recognise import recognise
from headrace.cli.text import conclude, counted, say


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
        pixels = visible(data.picture(fields))
        for step in augmentation(sheet.SIDE) if augment else [_fit(*pixels.shape[:2])]:
            pixels = step(pixels, rng)
        found = data.label_of(fields)
        return pixels, fields.get("path", "") if found is None else data.caption(found)

    skipped = Skipped()
    with drafting(out, data, force or sheet.is_sheet(out.expanduser())) as draft:
        pipe = glance(data, count).map(
            lambda record, rng: (record, rng.integers(2**62)), rng=True, on="thread"
        )
        if not (tiles := list(each(pipe, tile, skipped, "Drawing"))):
            raise skipped.nothing_in(data.name)
        images, captions = [pixels for pixels, _ in tiles], [str(caption) for _, caption in tiles]
        sheet.draw(images, captions, draft)
    result = {"out": str(out), "count": len(tiles), "captions": captions}
    if conclude(result, data.notes + skipped.notes(), as_json):
        say(f"Drew {counted(len(tiles), 'image')} in {out}")


def _fit(height: int, width: int) -> Any:
    scale = sheet.SIDE / max(height, width)
    size = max(round(height * scale), 1), max(round(width * scale), 1)
    return T.Resize(size, interpolation="nearest" if scale >= 2 else "bilinear")
