"""Running the `headrace` command in this process, and small data sets for it."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from headrace import formats
from headrace.cli import main

CONFORMANCE = Path(__file__).parents[1] / "data/conformance"
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 12, 16, 3), np.uint8)
LABELS = [0, 0, 0, 0, 1, 1]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(list(map(str, arguments)))
    return Result(status, out.getvalue(), err.getvalue())


def result(*arguments, status=0):
    done = run(*arguments, "--json")
    assert done.status == status, done.err
    return json.loads(done.out)


def refusal(*arguments):
    done = run(*arguments)
    assert done.status and not done.out
    (line,) = done.err.splitlines()
    return line


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def decoded(data):
    return np.array(Image.open(io.BytesIO(data)))


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def image_folder(root, pixels=PIXELS):
    for index, (image, label) in enumerate(zip(pixels, LABELS, strict=True)):
        put(root / ["cat", "dog"][label] / f"{index}.png", encoded(image))
    return root


def examples(path, rows, compression=None):
    with formats.TFRecordWriter(path, compression) as writer:
        for row in rows:
            writer.write(row if isinstance(row, bytes) else formats.encode_example(row))
    return path


def datums(path, pixels=PIXELS):
    with formats.DatumWriter(path) as writer:
        for image, label in zip(pixels, LABELS, strict=True):
            writer.write(image[..., ::-1], label)
    return path


def hdf5(path, **arrays):
    with formats.HDF5Writer(path) as writer:
        writer.write(arrays)
    return path
