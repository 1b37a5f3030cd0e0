"""`headrace inspect`: what a source holds."""

from collections import Counter
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace.cli import options
from headrace.cli.dataset import Dataset
from headrace.cli.fields import Fields, bytes_in
from headrace.cli.glance import QUICK_BYTES, glance, scan_bytes
from headrace.cli.reading import Skipped, each
from headrace.cli.recognise import recognise
from headrace.cli.sniff import head_of
from headrace.cli.survey import Survey, encoded_form_of, quiet_headers
from headrace.cli.text import conclude, counted, say, show_table
from headrace.formats import urls

_FEWEST, _MOST = 32, 10_000  # Records in a sample.
_BARS, _BAR_WIDTH, _LABEL_WIDTH = 20, 30, 60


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
    data = recognise(paths, format, image, label, root)
    count = len(data.source) if everything or scan_bytes(data) <= QUICK_BYTES else None
    survey, labels, bad = Survey(), Counter[Any](), Skipped()

    def look(record: Any) -> tuple[Fields, Any]:
        fields = data.fields(record)
        return {name: encoded_form_of(value) for name, value in fields.items()}, data.label_of(fields)

    pipe = hr.Pipeline(data.source) if everything else glance(data, _sample_size(data))
    with quiet_headers():
        for forms, found in each(pipe, look, bad, "Reading", count if everything else None):
            survey.add(forms)
            _tally(labels, found)
    read = labelled = survey.samples + bad.count
    if data.lists_labels and count and data.label != "image":
        listing: Any = data.source.parse([b""] * count, np.arange(count))
        labels, labelled = Counter(), count
        for found in listing.get("label", ()):
            _tally(labels, data.label_of({"label": found}))
    if bad.count:
        remedy = "--root says where the paths start" if data.takes_root else "`headrace check` lists them"
        data.notes.append(f"{counted(bad.count, 'record')} could not be read, such as {bad.first}. {remedy}.")

    result = {
        "format": data.format,
        "examples": data.examples,
        "files": len(data.files),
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
        labels[float(f"{label:.6g}")] += 1  # As it is shown.
    elif label is not None and label != []:
        label = urls.scrubbed(label) if isinstance(label, str) else label
        labels[label if isinstance(label, int | str) else _brief(label)] += 1


def _brief(label: Any) -> str:
    """A row of zeros and ones goes by the places of its ones."""
    row = np.asarray(label, object)
    if row.ndim == 1 and all(isinstance(value, int | float) and value in (0, 1) for value in row):
        return f"ones at {np.flatnonzero(row).tolist()}"
    return urls.scrubbed(str(label))[:_LABEL_WIDTH]


def _order(label: Any) -> tuple[bool, Any]:
    return isinstance(label, str), label


def _estimate(data: Dataset, read: int) -> int | None:
    """From the sizes of the first records, if those tell."""
    if not data.estimable or head_of(data.files[0])[1]:
        return None
    try:
        size = sum(extent.length or 0 for extent in data.source.locate(np.arange(read)))
    except hr.FormatError:
        return None
    return int(float(f"{scan_bytes(data) * read / size:.2g}")) if size else None


def _describe(survey: Survey, name: str) -> dict[str, Any]:
    """The least and the greatest size along each axis."""
    shapes = {shape for (kind, shape) in survey.forms[name] if kind}
    rank = max(map(len, shapes), default=0)
    # A list of one value shows as that value.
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
