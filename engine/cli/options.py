"""The arguments and options that the commands share, and the data set that they name."""

import os
import re
from collections import Counter
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import headrace as hr
from headrace import formats
from headrace.cli.dataset import Dataset
from headrace.formats import urls
from headrace.formats.description import (
    EMPTY,
    FORMATS,
    UNKNOWN,
    counted,
    files_by_format,
    is_vague,
    sample_files,
    shard_family,
    some,
)
from headrace.formats.file_layouts import commonest_medium
from headrace.formats.paths import without_sidecars

_PANEL = "If PATH is not recognised as you meant"
_PAPERWORK = re.compile(r"^(readme|licen[cs]e|notice)|\.(md|json|ya?ml)$", re.IGNORECASE)

Paths = Annotated[list[str], typer.Argument(metavar="PATH", help="Files, folders, globs or brace ranges.")]
Format = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"One of {', '.join(sorted(FORMATS))}.", rich_help_panel=_PANEL),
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
    typer.Option(
        metavar="FOLDER", help="Where the paths in an image list or COCO file start.", rich_help_panel=_PANEL
    ),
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
    """`text` as a Path. A URL is refused, since as a Path it would be a local folder called "s3:"."""
    try:
        urls.check_local(text, "it")
    except ValueError:
        raise hr.Error(
            f"the command needs a local path, not {urls.scrubbed(text)}. Use a local copy."
        ) from None
    return Path(text)


def open_dataset(
    paths: list[str],
    format: str | None,
    image: str | None,
    label: str | None,
    root: str | None,
    channels: str | None = None,
) -> Dataset:
    """The data set at `paths`. The other arguments are the options that overrule a guess."""
    format, _, settings = (None, "", "") if format is None else format.partition(":")
    if format is not None and format not in FORMATS:
        raise typer.BadParameter(
            f"{format!r} is not one of {', '.join(sorted(FORMATS))}.", param_hint="--format"
        )
    if "" in (*paths, root):
        raise hr.Error("a path is empty")
    paths = list(map(os.path.expanduser, paths))
    kind, files, others = _choose(paths, format)
    found = kind(files, image, label, root)
    found.chosen = _chosen(kind, settings)
    for other in () if format else FORMATS.values():
        if taken := other.takes_over(paths, found):
            notes, found = found.notes, other(taken, image, label, root)
            found.notes, others = notes, others if taken == files else []
            break
    if root is not None and not found.takes_root:
        raise hr.Error(f"--root is for an image list, but {some(paths)} is {found.name}. See --format.")
    if others:
        names = some(map(os.path.basename, others))
        found.notes.append(f"passing over {counted(len(others), 'other file')}: {names}")
    return Dataset(some(map(urls.scrubbed, paths)), found, channels)


def _chosen(kind: type[formats.Format], settings: str) -> dict[str, Any]:
    """The values of `key=value,...`, which follows the format's name."""
    pairs = [setting.partition("=") for setting in settings.split(",") if setting]
    try:
        return {key.strip(): kind.settings[key.strip()](value.strip()) for key, _, value in pairs}
    except (KeyError, ValueError):
        known = ",".join(f"{key}={key.upper()}" for key in kind.settings) or "no settings"
        raise typer.BadParameter(
            f"{kind.name} takes {known}, not {settings!r}.", param_hint="--format"
        ) from None


def _choose(paths: list[str], format: str | None) -> tuple[type[formats.Format], list[str], list[str]]:
    """The format, unless it is given; its files; and the files that are passed over."""
    for kind in [FORMATS[format]] if format else FORMATS.values() if len(paths) == 1 else ():
        if all(kind.takes_whole(path, bool(format)) for path in paths):
            return kind, paths, []
    for path in paths:
        local(path)
    try:
        files = list(sample_files(formats.Files(paths)))
    except ValueError as error:  # Braces that stand for too many names.
        raise hr.Error(str(error)) from None
    groups = files_by_format(files)
    kind = FORMATS[format or _only_format(some(paths), groups)]
    if kind.plain_text:
        texts = {file for name in _text_formats(groups) for file in groups[name]} or set(files)
        chosen = set(filterfalse(_is_paperwork, texts)) or texts
    else:
        chosen = set(groups.get(kind.name, files))
    # A shard whose start is damaged shows no format. It must fail when it is read, and not go missing.
    families = set(map(shard_family, chosen))
    for file in (file for name in filter(is_vague, groups) for file in groups[name]):
        if shard_family(file) in families or file.lower().endswith(kind.extensions):
            chosen.add(file)
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in map(os.path.abspath, paths)]
    rest = without_sidecars(files, folders, kind.sidecars)
    return kind, [file for file in rest if file in chosen] or files, [f for f in rest if f not in chosen]


def _only_format(where: str, groups: dict[str, list[str]]) -> str:
    """The one format among the files. Text counts only if there is nothing else, and a README last of all."""
    damaged = [file.lower() for file in groups.get(UNKNOWN, []) + groups.get(EMPTY, [])]
    found = list(filterfalse(is_vague, groups)) or [
        name for name, kind in FORMATS.items() if any(file.endswith(kind.extensions) for file in damaged)
    ]
    counts = Counter({FORMATS[name].medium: len(groups.get(name, ())) for name in found})
    if counts.keys() - {"", "image"}:
        # Covers lie beside audio, and recordings beside any data, so only the commonest medium may count.
        media = {""} if "" in counts and "image" not in counts else {"", commonest_medium(counts)}
        found = [name for name in found if FORMATS[name].medium in media] or found
    if not found and UNKNOWN not in groups:
        texts = _text_formats(groups)
        found = [name for name in texts if not all(map(_is_paperwork, groups[name]))] or texts
    if len(found) == 1:
        return found[0]
    shown = sorted(groups.keys() & found or groups)
    listed = "; ".join(f"{name} ({some(map(os.path.basename, groups[name]), 2)})" for name in shown)
    if found:
        raise hr.Error(f"{where} has several formats: {listed}. Choose one with --format, or name its files.")
    raise hr.Error(
        f"{where}: no known format was found, only {listed}. If it is damaged, name its format with --format."
    )


def _text_formats(groups: dict[str, list[str]]) -> list[str]:
    return [name for name in groups if name in FORMATS and FORMATS[name].plain_text]


def _is_paperwork(file: str) -> bool:
    return _PAPERWORK.search(os.path.basename(file)) is not None
