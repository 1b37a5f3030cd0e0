"""`headrace inspect`: what a source holds."""

import warnings
from collections import Counter
from typing import Annotated, Any

import numpy as np
import typer

import headrace as hr
from headrace.cli import clips, options
from headrace.cli.dataset import QUICK_BYTES, ROOT_ADVICE, Dataset, Skipped, each
from headrace.cli.options import open_dataset
from headrace.cli.output import conclude, say, show_table
from headrace.cli.values import Survey, bytes_in, encoded_form_of
from headrace.formats import urls
from headrace.formats.description import Fields, counted, inflated_head_of, some

_FEWEST, _MOST = 32, 10_000  # How many records `inspect` reads without --all.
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
    """Show a source's format, count, fields, shapes, types, clips and labels."""
    data = open_dataset(paths, format, image, label, root)
    count = len(data.source) if everything or data.scan_bytes() <= QUICK_BYTES else None
    survey, labels, bad = Survey(), Counter[Any](), Skipped()

    clip_survey = clips.ClipSurvey()
    try:
        data.find_clips()
    except hr.Error as error:
        data.notes.append(f"showing clips as bytes. {error}")

    def look(record: Any) -> tuple[Fields, dict[str, clips.Header], Any]:
        fields = data.format.fields(record)
        found = data.clips_in(fields) if data.clip_media else ()
        headers = {name: clips.header_of(file, medium) for name, medium, file in found}
        forms = {name: encoded_form_of(value) for name, value in fields.items()}
        return forms | {name: it.form for name, it in headers.items()}, headers, data.label_of(fields)

    pipe = hr.Pipeline(data.source) if everything else data.sample(_sample_size(data))
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of large images, even for their headers.
        for forms, headers, found in each(pipe, look, bad, "Reading", count if everything else None):
            survey.add(forms)
            clip_survey.add(headers)
            _tally(labels, found)
    read = labelled = survey.samples + bad.count
    if count and data.label != data.image and (listed := data.format.all_labels()) is not None:
        labels, labelled = Counter(), count
        for found in listed:
            _tally(labels, data.label_of({data.format.label_field or "label": found}))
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
        "clips": clip_survey.summary(),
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
        roles = {name: clip["medium"] for name, clip in result["clips"].items()}
        roles |= {result["label"]: "label", result["image"]: "image"}
        rows = (
            [
                name,
                roles.get(name, ""),
                ", ".join(field["types"]),
                " x ".join(map(_span, field["min_shape"], field["max_shape"])),
                f"{field['missing']:,}" if field["missing"] else "",
            ]
            for name, field in result["fields"].items()
        )
        show_table(["field", "used as", "type", "shape"], ["missing"], rows)
    for name, clip in result["clips"].items():
        _show_clips(name, clip)
    if labels := result["labels"]:
        bars = list(labels.items()) if len(labels) <= _BARS else Counter(labels).most_common(_BARS)
        which = f", of which the {_BARS} commonest" * (len(bars) < len(labels))
        say(f"Labels{sample * result['labels_sampled']}: {len(labels):,} distinct{which}")
        most = max(labels.values())
        rows = ([name[:_LABEL_WIDTH], "#" * -(-_BAR_WIDTH * n // most), f"{n:,}"] for name, n in bars)
        show_table(["label", ""], ["records"], rows)


def _show_clips(name: str, clip: dict[str, Any]) -> None:
    least, mean, most = (f"{clip['seconds'][key]:,.2f}" for key in ("min", "mean", "max"))
    say(f"{clip['medium'].title()} in {name!r}:")
    say(f"  seconds: {least}" if least == most else f"  seconds: {least} to {most}, and {mean} on average")
    for key in clips.PROPERTIES[clip["medium"]]:
        say(
            f"  {key.replace('_', ' ')}: {some(f'{value} ({count:,})' for value, count in clip[key].items())}"
        )


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"
