"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

import headrace as hr
from headrace.formats import urls

FormatName = Literal[
    "folder", "images", "list", "text", "tfrecord", "lmdb", "leveldb", "hdf5", "tar", "cifar10", "cifar100",
    "mnist",
]  # fmt: skip

_PANEL = "If PATH is not recognised as you meant"

Paths = Annotated[list[str], typer.Argument(metavar="PATH", help="Files, folders, globs or brace ranges.")]
Format = Annotated[
    FormatName | None,
    typer.Option(metavar="NAME", help=f"One of {', '.join(get_args(FormatName))}.", rich_help_panel=_PANEL),
]
Image = Annotated[
    str | None,
    typer.Option(
        metavar="FIELD", help="The image's field, or a table's column of paths.", rich_help_panel=_PANEL
    ),
]
Label = Annotated[
    str | None,
    typer.Option(
        metavar="FIELD", help="The label's field, or a table's columns: a,b.", rich_help_panel=_PANEL
    ),
]
Root = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="Where an image list's paths start.", rich_help_panel=_PANEL),
]
Channels = Annotated[
    Literal["rgb", "bgr"] | None,
    typer.Option(
        case_sensitive=False,
        help="The order of raw pixels. By default bgr in Caffe's databases, and rgb elsewhere.",
        rich_help_panel=_PANEL,
    ),
]

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave out bad records, instead of stopping.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Fixes the random choices.")]
Resize = Annotated[int | None, typer.Option(min=1, max=10_000, metavar="N", help="Make each image N by N.")]


def local(text: str) -> Path:
    """Refuses a URL, which as a Path would be a local folder called "s3:". Its secrets are not repeated."""
    try:
        urls.check_local(text, "it")
    except ValueError:
        raise hr.Error(
            f"the command needs a local path, not {urls.scrubbed(text)}. Use a local copy."
        ) from None
    return Path(text)
