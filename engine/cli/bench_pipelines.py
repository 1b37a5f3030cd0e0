"""The pipelines that `bench` times: a usual one over a source, or the user's own."""

import importlib
import operator
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.cli.dataset import Dataset
from headrace.cli.pixels import augmentation
from headrace.cli.survey import form_of
from headrace.formats.errors import unadvised

_LARGEST_CROP = 224


def usual_pipeline(data: Dataset, batch: int) -> hr.Pipeline:
    """Decode, crop, flip and normalise. With no image, only read and batch."""
    source, name = data.source, data.image
    if name is None or not data.peeked:
        if data.examples:
            forms = {key: form_of(value)[0] for fields in data.peeked[::-1] for key, value in fields.items()}
            kinds = {key: kind for key, kind in forms.items() if kind in ("int64", "float32", "bytes")}
            source = formats.TFRecord(data.files, {k: formats.VarLen(v) for k, v in kinds.items()} or None)
        return hr.Pipeline(source).repeat().batch(batch, pad_value=0)
    fields = next(fields for fields in data.peeked if name in fields)
    picture, stored = data.picture(fields), fields[name]
    encoded = isinstance(picture, bytes)
    pipe = hr.Pipeline(source).repeat()
    if data.examples and encoded:
        source = formats.TFRecord(data.files, {name: formats.Fixed("bytes")})
        pipe = hr.Pipeline(source).repeat().select(image=name)
    elif data.packed or data.is_planar(stored) or (encoded and picture is not stored):

        def find_image(record: Any) -> dict[str, Any]:
            return {"image": data.picture(data.fields(record))}

        pipe = pipe.map(find_image, on="thread")
    elif column := data.image_column():
        pipe = pipe.select(image=column)
    side = _LARGEST_CROP if isinstance(picture, bytes) else min(*picture.shape[:2], _LARGEST_CROP)
    decoding = [T.DecodeImage()] if encoded else []
    return pipe.map(*decoding, *augmentation(side), T.Normalize(115, 64), T.ChannelsFirst()).batch(batch)


def load(reference: str) -> Callable[[], hr.Pipeline]:
    """A function that makes the pipeline that `module:name` refers to."""
    path, _, name = reference.partition(":")
    sys.path.insert(0, os.getcwd())
    with blamed_on(reference):
        module = os.path.relpath(os.path.expanduser(path)).removesuffix(".py")
        if "." in os.path.dirname(module):  # As in "..". No module's name leads there from here.
            if not os.path.exists(f"{module}.py") and not os.path.isdir(module):
                raise hr.Error(f"{path}: there is no such file")
            folder, module = os.path.split(os.path.abspath(module))
            sys.path.insert(0, folder)
        found = operator.attrgetter(name)(importlib.import_module(module.replace("/", ".")))

    def make() -> hr.Pipeline:
        pipe = found() if callable(found) else found
        if not isinstance(pipe, hr.Pipeline):
            raise hr.Error(f"{reference} gives a {type(pipe).__name__}, not a Pipeline")
        return pipe

    return make


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    """The user's code may raise anything."""
    try:
        yield
    except hr.SampleError as error:
        raise hr.Error(f"{unadvised(error)} See --skip-bad.") from None
    except hr.Error:
        raise
    except Exception as error:
        raise hr.Error(f"{name}: {type(error).__name__}: {error}") from None
