"""Chunks too large for the cache are stored in another way, and records of nearly one length read so."""

import h5py
import numpy as np
import pytest
from datum_cases import WRITERS, Datum, numbered, write_lmdb
from numpy.testing import assert_array_equal

from headrace import formats

ROWS = 600


def noise(width):
    return np.random.default_rng(width).integers(0, 256, (ROWS, width), np.uint8)


def one_chunk(source):
    len(source)
    ids = np.random.default_rng(0).permutation(ROWS)
    return ids, source.parse(source.read(source.locate(ids)), ids)


@pytest.mark.parametrize("widths", [[8208], [8209], [8208, 8200, 8, 16384]])
def test_raw_features_are_joined_right(tmp_path, widths):
    rows = [row[: widths[number % len(widths)]] for number, row in enumerate(noise(max(widths)))]
    with formats.TFRecordWriter(tmp_path / "data") as writer:
        for row in rows:
            writer.write(formats.encode_example({"x": row.tobytes()}))
    ids, columns = one_chunk(formats.TFRecord(tmp_path / "data", {"x": formats.Raw("uint8", (-1,))}))
    assert [row.tobytes() for row in columns["x"]] == [rows[id].tobytes() for id in ids]


@pytest.mark.parametrize("width", [8208, 8209])
def test_rows_are_gathered_right_from_compressed_blocks(tmp_path, width):
    with h5py.File(tmp_path / "data", "w") as file:
        file.create_dataset("x", data=noise(width), chunks=(100, width), compression=1)
    ids, columns = one_chunk(formats.HDF5(tmp_path / "data", ["x"]))
    assert_array_equal(columns["x"], noise(width)[ids], strict=True)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS.keys())
@pytest.mark.parametrize("field", ["data", "float_data"])
def test_datums_whose_labels_differ_in_length(tmp_path, write, field):
    images, labels = noise(120), [(-1, 0, 300, 1 << 30)[number % 4] for number in range(ROWS)]
    values = {
        b"%08d" % number: Datum(
            channels=3, height=5, width=8, label=labels[number], **{field: image.tobytes()}
        ).SerializeToString()
        for number, image in enumerate(images)
    }
    source = formats.Datums(write(tmp_path, values))
    ids, columns = one_chunk(source)
    assert_array_equal(columns["image"], images[ids].reshape(-1, 3, 5, 8).transpose(0, 2, 3, 1))
    assert columns["label"] == [labels[id] for id in ids]
    assert list(source.read(source.locate(ids))) == [values[b"%08d" % id] for id in ids]


def test_a_subclass_of_datums_gets_a_list_that_it_can_change(tmp_path):
    class Halved(formats.Datums):
        def parse(self, records, ids):
            columns = super().parse(records, ids)
            for row, image in enumerate(columns["image"]):
                columns["image"][row] = image[:, ::2] / 2
            return columns

    _, columns = one_chunk(Halved(write_lmdb(tmp_path, numbered(ROWS))))
    assert {(image.shape, image.dtype.name) for image in columns["image"]} == {((1, 6, 1), "float64")}
