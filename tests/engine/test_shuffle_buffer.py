"""A shuffle buffer holds its samples, and not the chunks that they came in."""

import numpy as np
import pytest

import headrace as hr
from headrace import formats

ROWS = np.arange(4000 * 16).reshape(4000, 16)
PIPES = {
    "columns": hr.Pipeline(formats.Arrays(x=ROWS)),
    "samples": hr.Pipeline(formats.Arrays(x=ROWS)).filter(lambda sample: True, on="thread"),
    "pieces": hr.Pipeline([ROWS]).flat_map(lambda rows: [{"x": row} for row in rows], on="thread"),
}


@pytest.mark.parametrize("name", PIPES)
def test_views_are_copied(name):
    found = [sample["x"] for sample in PIPES[name].shuffle(100)]
    assert max(getattr(x.base, "nbytes", 0) for x in found) <= 2 * ROWS[0].nbytes
    assert sorted(x.tolist() for x in found) == ROWS.tolist()


def test_other_arrays_are_not():
    made = [row.copy() for row in ROWS[:50]]
    found = hr.Pipeline(range(50)).map(made.__getitem__, on="thread").shuffle(10)
    assert set(map(id, found)) == set(map(id, made))
