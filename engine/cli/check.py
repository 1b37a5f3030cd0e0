"""`headrace check`: read and decode everything, and find the records that could not join a batch."""

from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import typer

import headrace as hr
from headrace.cli import clips, options
from headrace.cli.dataset import ROOT_ADVICE, Dataset, each, reason
from headrace.cli.options import open_dataset
from headrace.cli.output import conclude, say
from headrace.cli.values import form_of
from headrace.formats.description import Fields, counted, some

_RARE = 0.1  # A label is a list of any length if more than this share of the records have another length.


class _Form(NamedTuple):
    """What must agree between one field's values in all records."""

    kind: str | None  # An empty list has none.
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return " of shape ".join(filter(None, [self.kind or "empty", " x ".join(map(str, self.shape))]))


Layout = tuple[tuple[str, _Form], ...]
"""The form of each field of a record. Most records share one layout, so few are kept in memory."""
_Findings = tuple[Layout, dict[str, clips.Header]]


def check(
    paths: options.Paths,
    as_json: options.Json = False,
    format: options.Format = None,
    image: options.Image = None,
    label: options.Label = None,
    root: options.Root = None,
) -> None:
    """Read and decode every record, and list those that training would fail on. Exits 1 if there are any."""
    data = open_dataset(paths, format, image, label, root)
    if not (count := len(data.source)):
        raise hr.Error(f"{data.name} has no records")
    data.format.verify_files()
    data.find_clips()
    survey = clips.ClipSurvey()
    bad: list[dict[str, str]] = []
    layouts: dict[Layout, int] = {}
    labels: set[str] = set()
    indices, layout_ids = array("q"), array("q")

    def examine(record: Any) -> _Findings:
        data.verify(fields := data.format.fields(record))
        headers = {name: clips.verified(file, medium) for name, medium, file in data.clips_in(fields)}
        # If the first records had no label to guess, later ones may have one.
        label = data.label or data.label_in(fields)
        if label:
            labels.add(label)
            fields = data.with_label(fields, label)
            if label in fields:
                _verify_label(label, fields[label])
        names = sorted(name for name, value in fields.items() if value is not None)
        return tuple((name, _form(data, fields, name, label)) for name in names), headers

    def note(error: hr.SampleError) -> None:
        bad.append({"key": str(error.key), "reason": reason(error)})

    def keep(found: _Findings, index: int) -> _Findings:
        layout, headers = found
        survey.add(headers)
        indices.append(index)
        layout_ids.append(layouts.setdefault(layout, len(layouts)))
        return found

    good = sum(1 for _ in each(hr.Pipeline(data.source), examine, note, "Checking", count, keep))
    if data.format.takes_root and not (good or data.samples):
        data.notes.append(f"no listed image could be read. {ROOT_ADVICE}")
    if labels:
        data.format.label = min(labels)
    counts = dict(zip(layouts, np.bincount(layout_ids).tolist(), strict=True))
    comparison = _Comparison(data, counts, label_named=bool(label))
    faults = ["; ".join(comparison.faults(dict(layout))) for layout in layouts]
    for index, layout_id in zip(indices, layout_ids, strict=True):
        if fault := faults[layout_id]:
            bad.append({"key": str(data.source.key(index)), "reason": fault})
            good -= 1
    notes = data.notes + comparison.notes() + [*survey.notes()]
    if conclude({"format": data.format.name, "count": count, "good": good, "bad": bad}, notes, as_json):
        for record in bad:
            say(f"{record['key']}: {record['reason']}")
        say(f"{counted(count, 'record')}: {good:,} good, {count - good:,} bad")
    raise typer.Exit(0 if good == count else 1)


def _verify_label(name: str, label: Any) -> None:
    """Raise if the label is wrong whatever the other records hold."""
    if label is None or (isinstance(label, bytes | str) and not label.strip()):
        raise hr.FormatError(f"its {name!r} is empty")
    if isinstance(label, list):
        for item in label:
            _verify_label(name, item)
    elif isinstance(label, float | np.generic | np.ndarray):  # noqa: SIM102
        if np.asarray(label).dtype.kind == "f" and not np.isfinite(label).all():
            raise hr.FormatError(f"its {name!r} is NaN or infinite")


def _form(data: Dataset, fields: Fields, name: str, label: str | None) -> _Form:
    if name == data.image:  # Resizing evens out the sizes, and decoding the channels.
        picture = data.picture(fields)
        return _Form(
            f"an image of {counted(3 if isinstance(picture, bytes) else picture.shape[2], 'channel')}", ()
        )
    kind, shape = form_of(fields[name])
    if kind and not data.format.examples and kind.startswith(("int", "uint", "float", "bool")):
        kind = "a number"  # A batch promotes numbers to one type, but an Example's feature has only one.
    # Other fields can be padded, so it only matters whether they are lists.
    return _Form(kind, shape if name == label else (0,) * len(shape))


class _Comparison:
    """What most records have is taken to be right. `layouts` has the count of records with each."""

    def __init__(self, data: Dataset, layouts: dict[Layout, int], label_named: bool) -> None:
        self._data, self._total = data, sum(layouts.values())
        self._kinds: dict[str, Counter[str]] = {}
        self._shapes: dict[str, Counter[tuple[int, ...]]] = {}
        for layout, count in layouts.items():
            for name, (kind, shape) in layout:
                self._shapes.setdefault(name, Counter())[shape] += count
                self._kinds.setdefault(name, Counter()).update({kind: count} if kind else {})
        # A label of varying length, such as the classes of an image's objects, may be empty or absent.
        shapes = self._shapes.get(data.label or "", Counter())
        lengths = sorted(count for shape, count in shapes.items() if shape != (0,))
        for_objects = data.format.box_labels is not None or "object" in (data.label or "")
        self._label_varies = for_objects or sum(lengths[:-1]) > max(1, _RARE * self._total)
        self._needs_label = data.label is not None and (label_named or not self._label_varies)

    def faults(self, forms: dict[str, _Form]) -> Iterator[str]:
        """Why a record with these fields could not be batched with the others."""
        label = self._data.label
        if self._needs_label and label not in forms:
            yield f"it has no {label!r}"
        for name, shapes in self._shapes.items():
            form, have = forms.get(name), shapes.total()
            if form is None:
                # To an Example, a list that is absent is an empty one.
                optional = self._data.format.examples and set(shapes) != {()}
                if name != label and 2 * have >= self._total and not optional:
                    yield f"it has no {name!r}, which {have:,} of {self._total:,} records have"
            elif name != label and 2 * have < self._total and not self._data.format.examples:
                yield f"it has {name!r}, which {self._total - have:,} of {self._total:,} records lack"
            elif fault := self._unlike(name, form):
                yield f"its {name!r} is {fault}"

    def _unlike(self, name: str, form: _Form) -> str | None:
        """How `form` differs from the field's usual form, or None if it fits."""
        is_fixed = name == self._data.label and not self._label_varies
        if is_fixed and 0 in form.shape:
            return "empty"
        if form.kind is None:
            return None
        kinds, shapes = self._kinds[name], self._shapes[name]
        kind = kinds.most_common(1)[0][0]
        shape = max(shapes, key=lambda it: (0 not in it, shapes[it])) if is_fixed else form.shape
        # Among the names of classes, "747" is one more name.
        is_name = self._data.format.numbers_as_text and kind == "bytes"
        if form == (kind, shape) or is_name:
            return None
        if not is_fixed:
            form, shape = _Form(form.kind, ()), ()
        return f"{form}, but in other records it is {_Form(kind, shape)}"

    def notes(self) -> list[str]:
        """Notes on what is no fault, but needs a step in the pipeline."""
        data, notes = self._data, []
        if data.label is None and data.image is not None and data.wants_label:
            notes.append("no label was recognised, so none was checked. See --label.")
        if self._label_varies and self._total:
            notes.append(f"{data.label!r} varies in length, so batch() needs a pad_value.")
        partial = [name for name, shapes in self._shapes.items() if shapes.total() < self._total]
        if data.format.examples and partial:
            notes.append(f"some records lack {some(partial)}. Read those as VarLen, or with a default.")
        return notes
