"""Batching changes no value without a word: not by a narrower dtype, and not by padding."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect

import headrace as hr

TIME = 1_700_000_000.5


def batched(values, **options):
    [batch] = collect(hr.Pipeline([{"x": value} for value in values]).batch(len(values), **options))
    return batch["x"]


def uneven(dtype):
    return [np.ones(1, dtype), np.ones(2, dtype)]


@pytest.mark.parametrize(
    "values",
    [
        [0.5, TIME],
        [math.nan, -TIME],
        [1e300, 0.0],
        [1, TIME],
        [np.float64(1), TIME],
        [1j, complex(1, TIME)],
        [complex(TIME, math.nan)],
        [2**24 + 1, 0.5],
        [np.int64(2**24 + 1), np.float32(1)],
        [np.array([2**24 + 1]), np.ones(1, "f4")],
        [np.array([2049, 1]), np.ones(1, "f2")],
        [np.array([70_000]), np.ones(1, "f2")],
        [np.uint64(2**63 + 1), -1],
        [2**53 + 1, np.float64(1)],
    ],
)
def test_a_number_that_the_batch_would_change_is_refused(values):
    with pytest.raises(ValueError, match=r"'x'.*would change.*Give"):
        batched(values, pad_value=0)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.1, math.nan, math.inf, -math.inf, 1e-60], "f4"),
        ([2.0**24, 2.0**100, 1e9], "f4"),
        ([2**40, 0.5], "f4"),
        ([np.float64(TIME), np.float64(1e300)], "f8"),
        ([np.float64(TIME), 2**53], "f8"),
        ([0.1j, complex(2**30, 0.1)], "c8"),
    ],
)
def test_other_numbers_pass(values, dtype):
    np.testing.assert_array_equal(batched(values), np.array(values, dtype), strict=True)


def test_an_integer_beyond_int64_names_its_field():
    with pytest.raises(OverflowError, match=r"'x'.*np\.uint64"):
        batched([1, 2**63])


@pytest.mark.parametrize("workers", [0, "pool"])
def test_only_the_batch_with_such_a_float_is_refused_even_from_a_cache(workers, pool):
    pipe = hr.Pipeline(range(300)).map(lambda n: {"at": ({"time": TIME if n == 205 else 0.5},)}).cache()
    for _ in range(2):
        with pipe.batch(10).open(workers=workers and pool, on_error="skip") as run:
            assert len([next(run) for _ in range(20)]) == 20
            with pytest.raises(ValueError, match=r"'at\.0\.time'"):
                next(run)


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([1, True, 0.1, 2**24 + 1, 2**30, TIME, np.float64(0.1), np.float16(2), np.uint64(7)]),
        min_size=2,
        max_size=6,
    )
)
def test_a_batch_of_mixed_numbers_does_not_depend_on_where_chunks_end(values):
    def outcome(before):
        pipe = hr.Pipeline([0] * before * len(values) + values).batch(len(values))
        try:
            return repr(collect(pipe)[-1])
        except ValueError:
            return "refused"

    assert outcome(0) == outcome(1) == outcome(40)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (bool, 2),
        (bool, -100),
        (bool, 0.5),
        ("u1", -1),
        ("u1", np.int64(256)),
        ("u8", np.array(-100)),
        ("i8", 0.5),
        ("i8", math.nan),
        ("i8", -math.inf),
        ("i8", 2**63),
        ("i8", 2**70),
        ("i8", "0"),
        ("f2", -1e9),
        ("f2", 50257),
        ("f2", 1e-12),
        ("f4", np.float64(1e300)),
        ("f4", 1j),
        ("U1", "<pad>"),
    ],
)
def test_a_pad_value_that_does_not_fit_is_refused(dtype, value):
    values = [each[:, None] for each in uneven(dtype)]
    for pad_value in (value, {"x": value}):
        with pytest.raises(ValueError, match=r"'x'.*cannot hold the pad_value"):
            batched(values, pad_value=pad_value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (bool, 0),
        (bool, 1.0),
        ("u1", np.int64(255)),
        ("i2", -100.0),
        ("u8", 2**64 - 1),
        ("f2", 0.1),
        ("f2", -math.inf),
        ("f4", math.nan),
        ("f4", -1e30),
        ("f4", -3.4028235e38),
        ("c8", 0.1j),
        ("M8[D]", np.datetime64("NaT")),
    ],
)
def test_a_pad_value_that_fits(dtype, value):
    padded = batched(uneven(dtype), pad_value=value)
    np.testing.assert_array_equal(padded[0, 1], np.array(value).astype(dtype), strict=True)


def test_a_fields_own_pad_value_is_checked_even_where_nothing_is_padded():
    even = [np.ones(2, "u1")] * 3
    assert batched(even, pad_value=-100).tolist() == [[1, 1]] * 3
    with pytest.raises(ValueError, match="uint8 cannot hold"):
        batched(even, pad_value={"x": -100})


def test_pad_values_of_and_for_tensors():
    torch = pytest.importorskip("torch")
    halves = [torch.ones(length, dtype=torch.bfloat16) for length in (1, 2)]
    assert batched(halves, pad_value=torch.tensor(-100)).tolist() == [[1, -100], [1, 1]]
    assert batched(uneven("f4"), pad_value=halves[0][0] * 3).tolist() == [[1, 3], [1, 1]]
    for values, value in [(halves, 257), (halves, 3.4e38), (uneven("u1"), torch.tensor(-1))]:
        with pytest.raises(ValueError, match="cannot hold"):
            batched(values, pad_value=value)


@pytest.mark.parametrize("values", [[[1], [2, 3]], [[1], [2]], [[], [[0.5]]], [None, [np.ones(2)]]])
def test_a_pad_value_that_meets_a_list_of_numbers_is_refused(values):
    with pytest.raises(ValueError, match=r"'x'.*list.*np\.asarray"):
        batched(values, pad_value=0)
    assert len(batched(values, pad_value={"other": 0})) == 2


@pytest.mark.parametrize("values", [["a", "bc"], [b"", b"a"], [["a"], ["b", "c"], []], [[{"id": 1}], []]])
def test_text_is_still_listed_beside_padded_fields(values):
    assert batched(values, pad_value=0) == values


def test_a_list_of_words_cannot_have_a_pad_value_of_its_own():
    with pytest.raises(ValueError, match="list"):
        batched([["a"], ["b", "c"]], pad_value={"x": ""})


def test_a_pad_value_must_fit_a_ragged_column(tmp_path):
    with hr.formats.TFRecordWriter(tmp_path / "data") as writer:
        for length in (1, 2):
            writer.write(hr.formats.encode_example({"x": np.ones(length, "int64")}))
    source = hr.formats.TFRecord(tmp_path / "data", {"x": hr.formats.VarLen("int64")})
    with pytest.raises(ValueError, match=r"'x'.*int64 cannot hold"):
        collect(hr.Pipeline(source).batch(2, pad_value=0.5))
