"""`headrace convert`: write a source in another format."""

from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer

import headrace as hr
from headrace.cli import options
from headrace.cli.output import drafting, shard_name
from headrace.cli.reading import Skipped, each
from headrace.cli.recognise import recognise
from headrace.cli.target import Target
from headrace.cli.text import conclude, counted, say
from headrace.cli.to_hdf5 import Hdf5
from headrace.cli.to_lmdb import Lmdb
from headrace.cli.to_tfrecord import Examples

_TARGETS: dict[str, type[Target]] = {kind.format: kind for kind in (Examples, Lmdb, Hdf5)}


def convert(
    paths: options.Paths,
    out: Annotated[
        Path,
        typer.Argument(
            parser=options.local, metavar="OUT", help="A file; or a folder, for an LMDB or shards."
        ),
    ],
    to: Annotated[
        Literal["tfrecord", "lmdb", "hdf5"], typer.Option(case_sensitive=False, help="The format.")
    ],
    resize: options.Resize = None,
    encoded: Annotated[bool, typer.Option("--encoded", help="Store image files, not raw pixels.")] = False,
    shards: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Write N parts in the folder OUT.")
    ] = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Write the records in a random order.")] = False,
    seed: options.Seed = 0,
    skip_bad: options.SkipBad = False,
    force: options.Force = False,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
    channels: options.Channels = None,
) -> None:
    """Write a source as TFRecords, a Caffe LMDB or HDF5."""
    data = recognise(paths, format, image, label, root, channels)
    kind = _TARGETS[to]
    if resize or encoded or kind.needs_image:
        data.need_image()
    skipped, counts, parts = Skipped(), list[int](), shards or 1
    with drafting(out, data, force, over_folder=force or bool(shards) or kind.is_folder) as draft:
        if 0 < (total := len(data.source)) < parts:
            raise hr.Error(f"{data.name} has {counted(total, 'record')}, too few for {parts:,} shards")
        target = kind(data, resize, encoded, shuffle)
        pipe = hr.Pipeline(data.source, seed=seed)
        names = [shard_name(index, shards, target.suffix) for index in range(shards)] if shards else [""]
        rows = each(
            pipe.shuffle() if shuffle else pipe,
            target.prepare_verified if skip_bad else target.prepare,
            skipped if skip_bad else None,
            "Converting",
            total,
            target.finish,
        )
        with closing(rows):
            try:
                for index, name in enumerate(names):
                    # The last reads on to the end, so that a bad record there is reached.
                    share = None if index == parts - 1 else (total + parts - 1 - index) // parts
                    before = target.count
                    target.write(draft / name, islice(rows, share))
                    counts.append(target.count - before)
            except ValueError as error:  # A writer has refused a row.
                raise hr.Error(str(error).replace(str(draft), str(out))) from None
        if not sum(counts):
            raise skipped.nothing_in(data.name)
        if not all(counts):
            raise hr.Error(f"{data.name} has so many bad records that a shard would be empty. Use fewer.")
    files = {str(out / name): count for name, count in zip(names, counts, strict=True)}
    result = {"out": str(out), "format": to, "count": sum(counts), "skipped": skipped.count, "files": files}
    if conclude(result, data.notes + sorted(target.notes) + skipped.notes(), as_json):
        in_shards = f", in {counted(shards, 'shard')}" if shards else ""
        say(f"Wrote {counted(sum(counts), 'record')} to {out}{in_shards}")
