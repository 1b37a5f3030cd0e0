"""Examples of unequal lengths, padded a batch at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import formats


def source_of(path, rows, dtype, kind=formats.TFRecord):
    with formats.TFRecordWriter(path) as writer:
        for row in rows:
            writer.write(formats.encode_example({"x": np.array(row, dtype)}))
    return kind(path, {"x": formats.VarLen(dtype)})


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 6), min_size=1, max_size=200),
    size=st.integers(1, 9),
    dtype=st.sampled_from(["int64", "float32"]),
    on=st.sampled_from(["thread", "process"]),
)
def test_each_batch_is_as_wide_as_its_longest_row(tmp_path_factory, pool, lengths, size, dtype, on):
    rows = [[10 * number + at for at in range(length)] for number, length in enumerate(lengths)]
    source = source_of(tmp_path_factory.mktemp("ragged") / "data", rows, dtype)
    pipe = hr.Pipeline(source, on=on).shuffle().batch(size, pad_value={"x": -1}).repeat(3)
    batches = list(pipe.open(workers=pool))
    assert sum(len(batch.ids) for batch in batches) == 3 * len(rows)
    for batch in batches:
        width = max(lengths[id] for id in batch.ids)
        assert batch["x"].dtype == dtype
        assert batch["x"].tolist() == [rows[id] + [-1] * (width - lengths[id]) for id in batch.ids]


def test_only_an_uneven_batch_needs_a_pad_value(tmp_path):
    rows = [[number] * (number // 2 % 3) for number in range(400)] + [[1], [2, 3]]
    with hr.Pipeline(source_of(tmp_path / "data", rows, "int64")).batch(2).open() as run:
        assert [row for _ in range(200) for row in next(run)["x"].tolist()] == rows[:400]
        with pytest.raises(ValueError, match="pad_value"):
            next(run)


def test_a_subclass_gets_a_list_that_it_can_change(tmp_path):
    class Negated(formats.TFRecord):
        def parse(self, records, ids):
            columns = super().parse(records, ids)
            for row in range(len(ids)):
                columns["x"][row] = -columns["x"][row]
            return columns

    source = source_of(tmp_path / "data", [[1], [2, 3]] * 50, "int64", Negated)
    batches = [batch["x"].tolist() for batch in hr.Pipeline(source).batch(2, pad_value=0)]
    assert batches == [[[-1, 0], [-2, -3]]] * 50
