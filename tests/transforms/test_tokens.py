"""`CausalLabels` and `PaddingFree`."""

import numpy as np
import pytest
from documents import plain
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T

ITEMS = [{"input_ids": np.array(tokens, np.uint16)} for tokens in ([5, 6, 7], [8, 9], [1, 2, 3, 4, 5])]


def test_labels_are_the_same_for_rows_and_batches():
    rows = hr.Pipeline(ITEMS).pack(6)
    labels = [[-100, 6, 7, -100, 9, -100], [-100, 2, 3, 4, 5, -100]]
    for pipe in (rows.map(T.CausalLabels()).batch(2), rows.batch(2, pad_value=0).map(T.CausalLabels())):
        [batch] = collect(pipe)
        assert (batch["labels"].tolist(), batch["labels"].dtype) == (labels, np.int64)
    assert T.CausalLabels()(collect(rows.batch(2))[0])["labels"].tolist() == labels
    assert T.CausalLabels()(collect(rows)[0])["labels"].tolist() == labels[0]


def test_labels_that_hide_a_prompt_are_kept():
    items = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9], "labels": [8, 9]}]
    [row] = collect(hr.Pipeline(items).pack(6).map(T.CausalLabels()))
    assert row["labels"].tolist() == [-100, -100, 7, -100, 9, -100]
    [batch] = collect(hr.Pipeline(items).bucket(6).map(T.CausalLabels()))
    assert batch["labels"].tolist() == [[-100, -100, 7], [-100, 9, -100]]


def test_padding_free_has_the_form_that_transformers_expects():
    items = [{**item, "attention_mask": np.ones_like(item["input_ids"])} for item in ITEMS]
    [batch] = collect(hr.Pipeline(items).pack(6).batch(3, last="pad").map(T.PaddingFree()))
    assert plain([batch]) == [
        {
            "input_ids": [[5, 6, 7, 8, 9, 1, 2, 3, 4, 5]],
            "labels": [[-100, 6, 7, -100, 9, -100, 2, 3, 4, 5]],
            "position_ids": [[0, 1, 2, 0, 1, 0, 1, 2, 3, 4]],
            "seq_idx": [[0, 0, 0, 1, 1, 2, 2, 2, 2, 2]],
            "cu_seq_lens_q": [0, 3, 5, 10],
            "cu_seq_lens_k": [0, 3, 5, 10],
            **dict.fromkeys(["max_length_q", "max_length_k"], 5),
            "use_cache": False,
            "num_items_in_batch": None,
        }
    ]
    assert {batch[name].dtype.name for name in ("input_ids", "labels", "position_ids")} == {"int64"}
    assert {batch[name].dtype.name for name in ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")} == {"int32"}
    assert type(batch["max_length_q"]) is int


FIVE = hr.Pipeline([{"input_ids": [at, at]} for at in range(1, 6)])


class Pairs(formats.Source):
    def __len__(self):
        return 5

    def list_lengths(self, field):
        return np.full(5, 2)

    def parse(self, records, ids):
        return {"input_ids": np.column_stack([ids, ids]) + 1}


def labels_in(batches):
    return sorted(label for it in batches for label in np.ravel(it["labels"]).tolist() if label != -100)


@pytest.mark.parametrize("source", [FIVE, hr.Pipeline(Pairs())], ids=["windows", "indexed"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda rows, shard, labels: shard(rows).batch(2).map(labels),
        lambda rows, shard, labels: shard(rows).batch(4, last="pad").map(labels).map(dict, on="thread"),
        lambda rows, shard, labels: shard(rows.map(labels)).batch(4, last="pad"),
        lambda rows, shard, labels: shard(rows.batch(2).map(labels)),
        lambda rows, shard, labels: shard(rows.map(labels).shuffle(3)),
        lambda rows, shard, labels: shard(rows).map(labels).cache().batch(2),
        lambda rows, shard, labels: shard(rows).batch(2).map(T.PaddingFree()),
        lambda rows, shard, labels: shard(rows).batch(3).map(labels, T.PaddingFree()),
    ],
)
def test_padding_rows_have_no_labels(source, steps):
    rows = source.pack(2)
    ranks = [steps(rows, lambda pipe, at=at: pipe.shard(at, 2), T.CausalLabels()) for at in (1, 0)]
    for epoch in range(2):
        assert labels_in(it for pipe in ranks for it in collect(pipe, epoch=epoch)) == [1, 2, 3, 4, 5]


def test_nor_has_the_stand_in_for_a_bad_row():
    rows = (
        hr.Pipeline(Pairs())
        .pack(2)
        .map(lambda row: 1 // int(row["input_ids"][0] - 3) * 0 or row, on="thread")
    )
    for pipe in (rows.map(T.CausalLabels()), rows.map(T.CausalLabels()).batch(5)):
        assert labels_in(collect(pipe, on_error="replace")) == [1, 2, 4, 5]
    with pytest.raises(hr.SampleError, match="would keep another row's labels"):
        collect(rows.map(T.CausalLabels()).map(dict, on="thread").batch(5), on_error="replace")


@pytest.mark.parametrize(
    ("then", "named"),
    [
        (lambda pipe: pipe.batch(2, last="pad"), "batch"),
        (lambda pipe: pipe.shard(0, 2), "shard"),
        (lambda pipe: pipe.cache(), "cache"),
    ],
)
def test_padding_that_would_keep_its_labels_is_refused(then, named):
    labelled = hr.Pipeline(Pairs()).pack(2).shard(0, 2).map(T.CausalLabels()).map(dict, on="thread")
    with pytest.raises(ValueError, match=f"which rows are padding, so it cannot run before {named}"):
        collect(then(labelled))


def test_a_batch_of_only_padding_adds_nothing_to_the_gradients():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    batches = FIVE.pack(2).shard(1, 2).batch(1)
    real, _, padding = collect(batches.map(T.PaddingFree()))
    assert model(**real.torch()).loss > 0
    (loss := model(**padding.torch()).loss).backward()
    assert loss == 0 and all(torch.count_nonzero(each.grad) == 0 for each in model.parameters())
    padding = collect(batches.map(T.CausalLabels()))[-1].torch()
    model(input_ids=padding["input_ids"], labels=padding["labels"]).loss.backward()
    assert all(torch.count_nonzero(each.grad) == 0 for each in model.parameters())


def test_a_batch_of_empty_items_has_a_token_and_no_label():
    items = [{"input_ids": np.ones(size, np.int32), "loss_mask": np.ones(size, bool)} for size in (0, 0)]
    [batch] = collect(hr.Pipeline(items).bucket(8).map(T.PaddingFree()))
    assert [batch[name].tolist() for name in ("input_ids", "labels", "loss_mask")] == [[[0]], [[-100]], [[0]]]
    assert (batch["cu_seq_lens_q"].tolist(), batch["num_items_in_batch"]) == ([0, 1], 1)


def test_a_field_that_has_a_buckets_width_by_chance_is_not_taken_for_tokens():
    items = [{"input_ids": [1] * size, "loss_mask": [1] * size, "box": [1, 2, 3, 4]} for size in (4, 3, 2, 2)]
    batches = collect(hr.Pipeline(items).bucket(8).map(T.PaddingFree()))
    assert [batch["box"].tolist() for batch in batches] == [[[1, 2, 3, 4]] * 2] * 2
    assert sorted(batch["loss_mask"].shape for batch in batches) == [(1, 4), (1, 7)]
    with pytest.raises(ValueError, match="needs a value of 'box_mask' for each token"):
        collect(hr.Pipeline([{"input_ids": [1, 2], "box_mask": [1]}]).bucket(8).map(T.PaddingFree()))


def test_other_inputs_are_refused():
    with pytest.raises(hr.SampleError, match="needs the segment_ids of pack"):
        collect(hr.Pipeline(ITEMS).map(T.CausalLabels()))
    with pytest.raises(ValueError, match=r"Put it after \.batch"):
        collect(hr.Pipeline(ITEMS).pack(6).map(T.PaddingFree()))


def test_the_loss_on_packed_rows_is_that_on_the_documents_one_by_one():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    # Large weights make the loss depend on what each token attends to.
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.5, **sizes)
    model, rng = transformers.LlamaForCausalLM(config).eval(), np.random.default_rng(0)
    items = [{"input_ids": rng.integers(1, 50, length)} for length in rng.integers(2, 20, 12)]

    @torch.no_grad()
    def total_loss(**inputs):
        return model(**inputs).loss.item() * int((inputs["labels"][:, 1:] != -100).sum())

    alone = (torch.from_numpy(item["input_ids"])[None] for item in items)
    expected = pytest.approx(sum(total_loss(input_ids=tokens, labels=tokens) for tokens in alone), rel=1e-5)
    batches = hr.Pipeline(items).pack(32).batch(2)
    for pipe in (batches, hr.Pipeline(items).bucket(64)):
        assert sum(total_loss(**batch.torch()) for batch in collect(pipe.map(T.PaddingFree()))) == expected
    rows = [batch.torch() for batch in collect(batches.map(T.CausalLabels()))]
    names = "input_ids", "labels", "position_ids"
    model.config.use_cache = False  # A cache would join the documents.
    assert sum(total_loss(**{name: batch[name] for name in names}) for batch in rows) == expected
    assert sum(total_loss(**{name: batch[name] for name in names[:2]}) for batch in rows) != expected
