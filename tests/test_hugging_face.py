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
