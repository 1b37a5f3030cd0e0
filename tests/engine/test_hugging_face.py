"""Hugging Face data sets as sources. They are built here, and nothing is downloaded."""

import numpy as np
import pytest

import headrace as hr

torch = pytest.importorskip("torch")

COLUMNS = {
    "tokens": np.arange(120).reshape(40, 3).tolist(),
    "label": list(range(40)),
    "text": [f"row {n}" for n in range(40)],
}


@pytest.fixture(scope="module", autouse=True)
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        yield pytest.importorskip("datasets")


def described(value):
    if isinstance(value, dict):
        return {name: described(field) for name, field in value.items()}
    return type(value), getattr(value, "dtype", None), repr(value)


@pytest.mark.slow
def test_a_dataset_on_disk_gives_a_dataloaders_batches(datasets, tmp_path):
    datasets.Dataset.from_dict(COLUMNS).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).select(range(39, 0, -2)).with_format("torch")
    with hr.Loader(hr.Pipeline(dataset).batch(8), workers=1) as loader:
        assert list(map(described, loader)) == list(map(described, torch.utils.data.DataLoader(dataset, 8)))


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
@pytest.mark.parametrize(
    "column",
    [
        pytest.param([[0.5] * (n % 3 + 1) for n in range(40)], id="ragged"),
        pytest.param([{"a": n, "b": [n, n]} for n in range(40)], id="nested"),
        pytest.param([n if n % 9 else None for n in range(40)], id="nulls"),
        pytest.param([{"a": [n if n % 9 else None, 1]} for n in range(40)], id="nested nulls"),
    ],
)
def test_a_sample_is_what_indexing_gives(datasets, kind, column):
    dataset = datasets.Dataset.from_dict({**COLUMNS, "odd": column}).with_format(kind)
    with hr.Pipeline(dataset).shuffle().open(workers=0) as run:
        for sample in run:
            assert described(sample) == described(dataset[int(run.ids[0])])


def test_a_transform_is_seeded_for_each_sample(datasets):
    dataset = datasets.Dataset.from_dict(COLUMNS).with_transform(
        lambda rows: {"x": torch.rand(len(rows["text"]))}
    )
    with (
        hr.Loader(hr.Pipeline(dataset).batch(40), workers=0) as whole,
        hr.Loader(hr.Pipeline(dataset).batch(1), workers=0) as single,
    ):
        assert next(iter(whole))["x"].tolist() == [batch["x"].item() for batch in single]


def test_an_iterable_dataset_is_a_stream(datasets):
    stream = datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(num_shards=4)
    with hr.Loader(hr.Pipeline(stream).batch(40)) as loader:
        assert [batch["label"].tolist() for batch in [*loader, *loader]] == [COLUMNS["label"]] * 2


def test_a_table_in_bfloat16(datasets):
    torch = pytest.importorskip("torch")
    table = datasets.Dataset.from_dict({"x": [[0.5], [2.0]]}).with_format("torch", dtype=torch.bfloat16)
    with hr.Loader(hr.Pipeline(table).batch(2), workers=0) as loader:
        assert [(batch["x"].dtype, batch["x"].tolist()) for batch in loader] == [
            (torch.bfloat16, [[0.5], [2]])
        ]


def exactly(value):
    if isinstance(value, dict):
        return [(name, exactly(field)) for name, field in value.items()]
    if isinstance(value, list):
        return list, list(map(exactly, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.shape, list(map(exactly, value.flat))
    if hasattr(value, "getbands"):
        return value.mode, value.size, value.tobytes()
    content = value.tolist() if hasattr(value, "tolist") else value
    return type(value), getattr(value, "dtype", None), getattr(value, "shape", None), repr(content)


def columns_of_every_kind(datasets):
    """For each name, a feature and the value of row n."""
    value, sequence = datasets.Value, datasets.Sequence
    numbers = ["int8", "int32", "int64", "uint8", "uint32", "uint64", "float16", "float32", "float64"]
    return {
        **{name: (value(name), np.dtype(name).type) for name in numbers},
        "time": (value("float64"), lambda n: 1.7e9 + n / 2 if n % 5 else np.nan),
        "huge": (value("float64"), lambda n: 1e300),
        "bool": (value("bool"), lambda n: n % 2 == 0),
        "text": (value("string"), lambda n: "a" * n),
        "bytes": (value("binary"), lambda n: b"\1" * n + b"\0" * (n % 2)),
        "date": (value("timestamp[s]"), lambda n: n),
        "class": (datasets.ClassLabel(num_classes=3), lambda n: n % 3),
        "even": (sequence(value("float64")), lambda n: [n + 0.1, 1.7e9]),
        "fixed": (sequence(value("uint8"), 2), lambda n: [n, 1]),
        "ragged": (sequence(value("int16")), lambda n: [n] * (n // 2 % 3)),
        "flags": (sequence(value("bool")), lambda n: [True] * (n // 2 % 3)),
        "words": (sequence(value("string")), lambda n: ["a" * n] * (n // 4 % 3)),
        "pairs": (sequence(value("string")), lambda n: ["a" * n, "b"]),
        "grid": (sequence(sequence(value("int32"))), lambda n: [[n] * (n // 2 % 3)] * 2),
        "jagged": (sequence(sequence(value("float64"))), lambda n: [[0.1] * k for k in range(n // 2 % 4)]),
        "struct": ({"a": value("float64"), "b": sequence(value("int8"))}, lambda n: {"a": 0.1, "b": [1] * n}),
        "structs": ([{"a": value("int8"), "b": value("string")}], lambda n: [{"a": n, "b": "x"}] * (n % 3)),
        "matrix": (datasets.Array2D((2, 2), "float64"), lambda n: np.full((2, 2), n + 0.1)),
        "open": (datasets.Array2D((None, 2), "int8"), lambda n: np.full((n % 3, 2), n)),
        "image": (datasets.Image(), lambda n: np.full((5 + n // 8, 6, 3), n, "u1")),
        "gaps": (value("int32"), lambda n: n or None),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (None, {}),
        ("numpy", {}),
        ("torch", {}),
        ("numpy", {"dtype": object}),
        ("torch", {"dtype": torch.float64}),
        ("numpy", {"output_all_columns": True}),
        ("torch", {"output_all_columns": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*not writable")
def test_every_kind_of_column_is_what_indexing_gives(datasets, kind, options):
    for name, (feature, make) in columns_of_every_kind(datasets).items():
        if (kind, name) == ("torch", "date"):  # No tensor can hold one.
            continue
        features = datasets.Features({"n": datasets.Value("int32"), name: feature})
        table = datasets.Dataset.from_dict({"n": range(16), name: [*map(make, range(16))]}, features)
        for rows in (table, table.shuffle(seed=0).select(range(12))):
            dataset = rows.with_format(kind, [name], **options)
            expected = [exactly(dataset[row]) for row in range(len(dataset))]
            with hr.Pipeline(dataset).repeat(3).open(workers=0) as run:
                assert list(map(exactly, run)) == expected * 3, name


@pytest.mark.parametrize("kind", [None, "numpy", "torch"])
def test_plain_columns_are_read_many_rows_at_a_time(datasets, kind, monkeypatch):
    dataset = datasets.Dataset.from_dict({**COLUMNS, "score": [0.1] * 40}).with_format(kind)
    keys, getitem = [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda it, key: keys.append(key) or getitem(it, key))
    with hr.Pipeline(dataset).batch(8).open(workers=0) as run:
        assert len(list(run)) == 5
    assert {type(key) for key in keys} == {list}


def test_a_cache_that_a_batch_filled_still_gives_tensors(datasets):
    cached = hr.Pipeline(datasets.Dataset.from_dict(COLUMNS).with_format("torch")).cache()
    with cached.batch(8).open(workers=0) as batches, cached.open(workers=0) as samples:
        list(batches)
        assert {type(sample["tokens"]) for sample in samples} == {torch.Tensor}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork\\(\\)")
@pytest.mark.parametrize("dataloader", [True, False])
def test_set_epoch_reaches_a_stream_in_a_worker_that_stays(datasets, dataloader):
    """The stream keeps its epoch in a shared tensor, and shares that again when it is unpickled."""
    torch = pytest.importorskip("torch")
    stream = datasets.Dataset.from_dict({"id": range(12)}).to_iterable_dataset(4).shuffle(1, buffer_size=3)
    if dataloader:
        ours = hr.DataLoader(stream, None, num_workers=1, persistent_workers=True)
        expected = torch.utils.data.DataLoader(stream, None, num_workers=1)
    else:
        ours, expected = (hr.Loader(hr.Pipeline(stream).shard(0, 1), workers=count) for count in (1, 0))
    with ours:
        for epoch in range(3):
            stream.set_epoch(epoch)
            assert list(ours) == list(expected)
