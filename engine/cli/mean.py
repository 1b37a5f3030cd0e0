"""`headrace mean`: writes the mean image of a source, as Caffe's `compute_image_mean` does."""

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace.cli import options
from headrace.cli.dataset import Skipped, each
from headrace.cli.options import open_dataset
from headrace.cli.output import conclude, drafting, say, show_table
from headrace.cli.values import (
    Alike,
    as_caffe_reads,
    swap_red_and_blue,
)
from headrace.formats.description import counted
from headrace.formats.writer import naming


def mean(
    paths: options.Paths,
    out: Annotated[
        Path, typer.Argument(parser=options.local, metavar="OUT.binaryproto", help="The BlobProto to write.")
    ],
    resize: options.Resize = None,
    skip_bad: options.SkipBad = False,
    force: options.Force = False,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
    channels: options.Channels = None,
) -> None:
    """Write the mean image for Caffe, and print each channel's mean and deviation."""
    from headrace.caffe import blob_proto  # It loads protobuf.

    data = open_dataset(paths, format, image, label, root, channels)
    data.need_image()
    # A database keeps its channel order. Any other source gets BGR, as in the LMDB that `convert` makes.
    bgr = data.bgr or not data.format.bgr

    def measure(record: Any) -> tuple[np.ndarray, np.ndarray]:
        pixels = as_caffe_reads(
            data.picture(data.format.fields(record)), resize, "UNCHANGED" if data.format.bgr else "RGB"
        )
        planes = np.ascontiguousarray((swap_red_and_blue(pixels) if bgr else pixels).transpose(2, 0, 1))
        rows = planes.reshape(len(planes), -1).astype(np.float64)
        centres = rows.mean(axis=1)
        rows -= centres[:, None]
        return planes, np.array([centres, np.einsum("ij,ij->i", rows, rows) / rows.shape[1]])

    def fitting(measured: Any, index: int) -> Any:
        channels, *size = measured[0].shape
        resizable = not alike.first or alike.first[0][1][2] == channels
        remedy = "Pass --resize N" if resizable else "Convert them with --to lmdb first"
        alike.check((None, (*size, channels)), index, remedy)
        return measured

    skipped, alike, count = Skipped(), Alike(data.source), 0
    with drafting(out, data.format, force) as draft, np.errstate(all="ignore"):
        pipe = hr.Pipeline(data.source)
        for planes, (centres, within) in each(
            pipe, measure, skipped if skip_bad else None, "Adding", len(data.source), fitting
        ):
            if not count:
                total, (means, squares) = np.zeros(planes.shape, np.float32), np.zeros((2, len(planes)))
            total += planes  # In float32 and in order, so that it rounds as Caffe's sum does.
            count += 1
            step = centres - means  # Welford's update, with each image as a group of values.
            means += step / count
            squares += within + step * (centres - means)
        if not count:
            raise skipped.nothing_in(data.name)
        with naming(draft):
            draft.write_bytes(blob_proto.encode(total[None] / np.float32(count), None, legacy=True))

    colours = ["blue", "green", "red", "alpha"] if bgr else ["red", "green", "blue", "alpha"]
    names = colours[: len(total)] if len(total) in (3, 4) else [str(index) for index in range(len(total))]
    deviations = np.sqrt(squares / count)
    result = {"out": str(out), "count": count, "shape": total.shape, "channels": names}
    figures = {"mean": _for_json(means), "std": _for_json(deviations)}
    if conclude(result | figures, data.notes + skipped.notes(), as_json):
        say(f"Wrote the mean of {counted(count, 'image')}, {' x '.join(map(str, total.shape))}, to {out}")
        rows = ([name, f"{m:.6g}", f"{d:.6g}"] for name, m, d in zip(names, means, deviations, strict=True))
        show_table(["channel"], ["mean", "deviation"], rows)


def _for_json(values: np.ndarray) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
