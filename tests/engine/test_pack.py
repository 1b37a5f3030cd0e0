"""`pack` on windows, and `bucket`."""

import json
from itertools import islice

import numpy as np
import pytest
from documents import (
    STRIDE,
    document,
    documents,
    every_token,
    first,
    plain,
    real_rows,
    segments_of,
    some_lengths,
    tokens_in,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from running import collect

import headrace as hr

HOWS = ["best_fit", "concat"]
lengths = st.lists(st.integers(0, 40), max_size=60)
packings = st.fixed_dictionaries(
    {
        "length": st.integers(1, 24),
        "how": st.sampled_from(HOWS),
        "long": st.sampled_from(["split", "truncate"]),
        "window": st.sampled_from([1, 2, 7, 1000]),
    }
)
SHAPES = {
    "indexed": lambda items: hr.Pipeline(items).shuffle(),
    "stream": lambda items: hr.Pipeline(lambda: iter(items)).shuffle(5),
    "flat_map": lambda items: hr.Pipeline([items[at : at + 4] for at in range(0, len(items), 4)]).flat_map(
        list, on="thread"
    ),
    "mix": lambda items: hr.mix([hr.Pipeline(items[::2]), hr.Pipeline(items[1::2])], [2, 1], until="all"),
}


def packed_tokens(items, packing):
    return every_token(items, packing["length"] if packing["long"] == "truncate" else None)


@pytest.mark.slow
@settings(max_examples=60)
@given(lengths, packings, st.sampled_from(list(SHAPES)), st.integers(0, 2), st.integers(0, 30))
def test_every_token_comes_once_and_a_resume_is_exact(lengths, packing, shape, epoch, stop):
    items = documents(lengths)
    pipe = SHAPES[shape](items).pack(**packing)
    rows = collect(pipe, epoch=epoch)
    assert tokens_in(rows) == packed_tokens(items, packing)
    assert all(row["input_ids"].shape == (packing["length"],) and "name" not in row for row in rows)
    if packing["how"] == "concat":
        assert all(row["segment_ids"].all() for row in rows[:-1])
    else:  # Only a document that is longer than a row is cut.
        assert all(
            (part[0] - 1) % STRIDE % packing["length"] == 0 for row in rows for part in segments_of(row)
        )
    head, state = first(pipe, stop, epoch=epoch)
    middle, state = first(pipe, 3, workers=2, state=state)
    assert plain(head + middle + collect(pipe, state=state)) == plain(rows)


@pytest.mark.slow
@settings(max_examples=40)
@given(lengths, packings, st.integers(1, 4), st.integers(1, 4), st.integers(0, 6))
def test_ranks_after_pack_share_two_epochs_at_any_world_size(lengths, packing, before, after, steps):
    items = documents(lengths)

    def pipe(rank, size):
        return hr.Pipeline(items).shuffle().pack(**packing).repeat(2).shard(rank, size).batch(2)

    heads = [first(pipe(rank, before), steps) for rank in range(before)]
    tails = [collect(pipe(rank, after), state=heads[-1][1]) for rank in range(after)]
    assert len({len(head) for head, _ in heads}) == len(set(map(len, tails))) == 1
    batches = [batch for each in [*(head for head, _ in heads), *tails] for batch in each]
    assert tokens_in(real_rows(batches)) == sorted(2 * packed_tokens(items, packing))


@pytest.mark.parametrize("step", [lambda pipe: pipe.pack(16), lambda pipe: pipe.bucket(64)])
def test_ranks_before_the_step_must_agree_on_the_end(step):
    with pytest.raises(ValueError, match=r"comes after shard.*unequal"):
        collect(step(hr.Pipeline(documents([3] * 9)).shard(0, 2)))


def test_masked_rows_never_enter():
    items = documents(some_lengths(11, 9))
    ranks = [hr.Pipeline(items).shard(rank, 3).pack(16).repeat().batch(1) for rank in range(3)]
    rows = [real_rows(batch for batch in first(pipe, 9)[0] if batch.epoch == 0) for pipe in ranks]
    assert tokens_in(row for own in rows for row in own) == every_token(items)
    broken = hr.Pipeline([*items[:5], {"input_ids": "text"}, *items[5:]]).pack(16)
    assert tokens_in(collect(broken, on_error="replace")) == every_token(items)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    lengths, packings, st.sampled_from(["plain", "shuffled", "flat_map", "mix"]), st.lists(st.integers(0, 5))
)
def test_a_one_shot_stream_loses_and_repeats_no_token(lengths, packing, shape, stops):
    items = documents(lengths)
    if shape == "flat_map":
        pipe = hr.Pipeline(items[at : at + 3] for at in range(0, len(items), 3)).flat_map(list, on="thread")
    elif shape == "mix":
        pipe = hr.mix([hr.Pipeline(iter(items[::2])), hr.Pipeline(items[1::2])], [1, 1], until="all")
    else:
        pipe = hr.Pipeline(iter(items))
    pipe = pipe.pack(**packing)
    pipe, batches, state = (pipe.shuffle(4) if shape == "shuffled" else pipe).batch(2), [], None
    for stop in stops[:4]:
        some, state = first(pipe, stop, state=state)
        batches += some
    assert tokens_in(real_rows(batches + collect(pipe, state=state))) == packed_tokens(items, packing)


def test_a_one_shot_state_within_a_packed_row_is_refused():
    pipe = hr.Pipeline(iter(documents([3] * 20))).pack(8).flat_map(lambda row: [row, row], on="thread")
    _, state = first(pipe, 1)
    with pytest.raises(ValueError, match="partway through"):
        collect(pipe, state=state)


@pytest.mark.parametrize(
    ("step", "least"),
    [
        (lambda pipe: pipe.pack(8, window=6).batch(2), 12),
        (lambda pipe: pipe.pack(8, window=6, how="concat"), 8),
        (lambda pipe: pipe.bucket(16, window=6), 6),
    ],
)
def test_max_ahead_bounds_the_documents_in_flight(step, least):
    items, taken = documents(np.array(some_lengths(200, 12)) + 1), []

    def stream():
        for item in items:
            taken.append(item)
            yield item

    with pytest.raises(ValueError, match=f"Raise max_ahead to {least},"):
        collect(step(hr.Pipeline(stream())), max_ahead=least - 1)
    taken.clear()
    delivered = set()
    with step(hr.Pipeline(stream())).open(max_ahead=least) as run:
        for batch in run:
            count = len(taken)
            delivered |= set(batch["input_ids"].ravel().tolist()) - {0}
            assert (
                sum(not delivered.issuperset(item["input_ids"].tolist()) for item in taken[:count]) <= least
            )
    assert sorted(delivered) == every_token(items)


@pytest.mark.parametrize(
    "step", [lambda pipe: pipe.pack(4, window=10), lambda pipe: pipe.bucket(4, window=10)]
)
def test_a_resume_redoes_one_window(step):
    seen = []
    pipe = step(hr.Pipeline(range(1000)).map(lambda n: seen.append(n) or document(n, 4), on="thread"))
    _, state = first(pipe, 905)
    seen.clear()
    assert len(collect(pipe, state=state)) == 95
    assert min(seen) == 900
    assert len(str(state)) < 400


def test_a_state_is_refused_by_other_documents_or_arguments():
    def pipe(length, **options):
        return hr.Pipeline(range(50)).map(lambda n: document(n, length), on="thread").pack(8, **options)

    _, state = first(pipe(3), 2)
    with pytest.raises(ValueError, match="made its last window again"):
        collect(pipe(4), state=state)
    with pytest.raises(ValueError, match="saved with recipe"):
        collect(pipe(3, how="concat"), state=state)
    state["notes"]["0"]["made"] = -1
    with pytest.raises(ValueError, match="damaged"):
        collect(pipe(3), state=state)


def test_a_mix_may_get_new_weights_at_a_resume():
    left, right = documents([3] * 40), documents([5] * 40, first=40)

    def pipe(weights):
        return hr.mix([hr.Pipeline(left), hr.Pipeline(right)], weights, until="all").pack(8, window=10)

    head, state = first(pipe([1, 1]), 7)
    assert tokens_in(head + collect(pipe([1, 9]), state=state)) == every_token(left + right)


def test_best_fit_fills_the_rows():
    sizes = np.random.default_rng(0).lognormal(np.log(400), 1, 8000).astype(int) + 1
    items = [{"input_ids": np.ones(size, np.uint8)} for size in sizes]
    batches = collect(hr.Pipeline(items).pack(2048).batch(64))
    assert sum(int(batch["input_ids"].sum()) for batch in batches) == sizes.sum()
    assert sizes.sum() / sum(batch["input_ids"].size for batch in batches) > 0.995


def test_fields_keep_their_dtypes_and_get_their_own_padding():
    items = [
        {
            "tokens": np.array(tokens, np.uint16),
            "attention_mask": [1] * len(tokens),
            "scores": [0.5] * len(tokens),
            "pairs": np.ones((len(tokens), 2), np.int8),
            "embedding": np.zeros(3),
            "position_ids": [9] * len(tokens),
        }
        for tokens in ([5, 6, 7], [8, 9])
    ]
    [row] = collect(hr.Pipeline(items).pack(6, field="tokens", pad_value=50256))
    assert plain([row]) == [
        {
            "tokens": [5, 6, 7, 8, 9, 50256],
            "attention_mask": [1, 1, 1, 1, 1, 0],
            "scores": [0.5] * 5 + [0],
            "pairs": [[1, 1]] * 5 + [[0, 0]],
            "segment_ids": [1, 1, 1, 2, 2, 0],
            "position_ids": [0, 1, 2, 0, 1, 0],
        }
    ]
    assert " ".join(str(value.dtype) for value in row.values()) == "uint16 int64 float32 int8 int32 int32"
    [row] = collect(hr.Pipeline(items).pack(6, field="tokens", pad_value={"attention_mask": -100}))
    assert (row["tokens"][-1], row["attention_mask"][-1]) == (0, -100)
    with pytest.raises(ValueError, match="uint16 cannot hold the pad_value -1"):
        collect(hr.Pipeline(items).pack(6, field="tokens", pad_value=-1))


@pytest.mark.parametrize("name", ["labels", "completion_mask"])
def test_labels_and_masks_are_never_left_out(name):
    plain_text, chat = {"input_ids": [1, 2, 3]}, {"input_ids": [1, 2, 3], name: [0, 0, 1]}
    for items in ([plain_text] * 3 + [chat], [{**chat, "input_ids": [1, 2, 3, 0]}] * 4):
        with pytest.raises(ValueError, match=f"cannot pack the field '{name}'"):
            collect(hr.Pipeline(items).pack(8))
    assert name not in collect(hr.Pipeline([{**plain_text, name: 1}]).pack(8))[0]


def test_padding_in_labels_is_ignored_by_a_loss():
    pipe = hr.Pipeline([{"input_ids": tokens, "labels": tokens} for tokens in ([5, 6], [7])])
    assert collect(pipe.pack(4))[0]["labels"].tolist() == [5, 6, 7, -100]
    assert collect(pipe.bucket(4))[0]["labels"].tolist() == [[5, 6], [7, -100]]
    assert collect(pipe.pack(4, pad_value={"labels": -1}))[0]["labels"].tolist() == [5, 6, 7, -1]


def test_a_field_that_one_document_lacks_is_not_dropped_silently():
    items = documents([3, 4, 5])
    items[1]["weights"] = items[1]["weights"][:2]
    with pytest.raises(ValueError, match=r"cannot pack the field 'weights'.* one of 4 tokens has 2 values"):
        collect(hr.Pipeline(items).pack(8))


@pytest.mark.parametrize("one_shot", [False, True])
def test_a_field_that_is_as_long_by_chance_in_a_later_window_stays_out(one_shot):
    items = [{**item, "box": np.zeros(4)} for item in documents([2, 3, 5] + [4] * 7)]
    for stop in range(9):
        pipe = hr.Pipeline(iter(items) if one_shot else items).pack(5, window=3)
        head, state = first(pipe, stop)
        rows = head + collect(pipe, state=state)
        assert {tuple(row) for row in rows} == {("input_ids", "weights", "segment_ids", "position_ids")}
        assert tokens_in(rows) == every_token(items)


@pytest.mark.parametrize("name", ["labels", "scores"])
def test_windows_that_differ_in_a_field_are_refused(name):
    lacking, having = [{"input_ids": [1, 2]}] * 3, [{"input_ids": [1, 2], name: [0, 1]}] * 3
    for items in (lacking + having, having + lacking):
        with pytest.raises(ValueError, match=f"cannot pack the field '{name}'"):
            collect(hr.Pipeline(items).pack(4, window=3))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (document(9, 9), "has 9 tokens, and a row holds 8"),
        ({"text": "a"}, "no field 'input_ids'"),
        ({"input_ids": "a"}, "Tokenise the text first"),
    ],
)
def test_a_bad_document_is_named(bad, cause):
    items = documents([3, 8])
    pipe = hr.Pipeline([items[0], bad, items[1]]).pack(8, long="error")
    with pytest.raises(hr.SampleError, match=f"sample 1: .*{cause}"):
        collect(pipe)
    assert tokens_in(collect(pipe, on_error="skip")) == every_token(items)


@pytest.mark.parametrize(
    "options",
    [
        {"length": 0},
        {"how": "first_fit"},
        {"long": "drop"},
        {"pad_value": None},
        {"window": 0},
        {"field": []},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        hr.Pipeline([]).pack(**{"length": 8, **options})


def test_batches_are_refused():
    with pytest.raises(ValueError, match="takes single items"):
        collect(hr.Pipeline(documents([2, 2])).batch(2).pack(8))


@settings(max_examples=40)
@given(lengths, st.integers(1, 60), st.sampled_from([1, 7, 1000]), st.integers(0, 12), st.booleans())
def test_buckets_keep_to_the_budget_and_resume(lengths, budget, window, stop, one_shot):
    items = documents(lengths)
    source = hr.Pipeline(iter(items)) if one_shot else hr.Pipeline(items).shuffle()
    pipe = source.bucket(budget, pad_value=-1, window=window)
    head, state = first(pipe, stop)
    batches, seen = head + collect(pipe, workers=2, state=state), []
    for batch in batches:
        assert batch["input_ids"].shape == (len(batch.ids), batch["lengths"].max())
        assert batch["input_ids"].size <= budget or len(batch.ids) == 1
        for row, id, length in zip(real_rows([batch]), batch.ids, batch["lengths"], strict=True):
            seen.append(number := int(row["name"][1:]))
            assert one_shot or number == id
            assert row["input_ids"][:length].tolist() == items[number]["input_ids"].tolist()
            assert (row["input_ids"][length:] == -1).all() and not row["weights"][length:].any()
    assert sorted(seen) == list(range(len(items)))
    assert one_shot or plain(batches) == plain(collect(pipe))


def test_buckets_waste_little_and_come_in_no_order_of_length():
    batches = collect(hr.Pipeline(documents(some_lengths(2000, 100))).bucket(1000))
    assert sum(it["lengths"].sum() for it in batches) > 0.97 * sum(it["input_ids"].size for it in batches)
    assert 0.3 < (np.diff([batch["lengths"].max() for batch in batches]) > 0).mean() < 0.7


def test_a_bucket_does_not_replace_a_samples_own_lengths():
    assert collect(hr.Pipeline([{"input_ids": [1, 2], "lengths": 2}]).bucket(6))[0]["lengths"].tolist() == [2]
    with pytest.raises(hr.SampleError, match="would replace the sample's own field 'lengths'"):
        collect(hr.Pipeline([{"input_ids": [1, 2], "lengths": [1, 1]}]).bucket(6))


def test_a_bucket_keeps_the_mask_of_a_replaced_sample():
    pipe = hr.Pipeline([{"input_ids": [1]}, {"input_ids": "bad"}, {"input_ids": [2, 3]}]).bucket(6)
    [batch] = collect(pipe, on_error="replace")
    assert dict(zip(batch.ids.tolist(), batch.mask.tolist(), strict=True)) == {0: True, 1: False, 2: True}


def test_a_hugging_face_tokenizer_takes_a_batch_of_texts_in_a_call():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    rng, words = np.random.default_rng(0), ["mill", "race", "wheel", "weir", "sluice", "pond"]
    texts = [" ".join(rng.choice(words, length)) for length in some_lengths(300, 30)]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words, 1)}))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model)
    calls = []

    def tokenize(batch):
        calls.append(len(batch["text"]))
        return [{"input_ids": ids} for ids in tokenizer(batch["text"])["input_ids"]]

    source = hr.Pipeline([{"text": text} for text in texts]).shuffle().batch(25)
    pipe = source.flat_map(tokenize, on="thread").pack(32, window=40)
    rows = collect(pipe)
    assert calls == [25] * 12
    parts = (
        row["input_ids"][row["segment_ids"] == at] for row in rows for at in set(row["segment_ids"]) - {0}
    )
    assert sorted(map(tokenizer.decode, parts)) == sorted(filter(None, texts))
    _, state = first(pipe, len(rows) - 1)
    calls.clear()
    assert plain(collect(pipe, state=state)) == plain(rows[-1:])
    assert len(calls) <= 3


@pytest.mark.slow
def test_a_resume_after_a_billion_tokens_tokenises_one_window_again():
    """On the way there, each distinct text is tokenised once, and its tokens are used again."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    rng, words = np.random.default_rng(0), ["mill", "race", "wheel", "weir", "sluice", "pond"]
    texts = [" ".join(rng.choice(words, length)) for length in rng.integers(1000, 7000, 101)]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words, 1)}))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, calls = transformers.PreTrainedTokenizerFast(tokenizer_object=model), []

    def tokenize(batch):
        return [{"input_ids": np.uint8(ids)} for ids in tokenizer(batch)["input_ids"]]

    def counted(batch):
        calls.append(len(batch))
        return tokenize(batch)

    def pipe(fn):
        corpus = hr.Pipeline([texts[at % len(texts)] for at in range(1_000_000)])
        return corpus.shuffle().batch(64).flat_map(fn, on="thread").pack(2048).batch(16)

    known, tokens = dict(zip(texts, tokenize(texts), strict=True)), 0
    with pipe(lambda batch: [known[text] for text in batch]).open(workers=0) as run:
        while tokens < 10**9:
            tokens += np.count_nonzero(next(run)["segment_ids"])
        state, expected = json.loads(json.dumps(run.state_dict())), list(islice(run, 40))
    with pipe(counted).open(workers=0, state=state) as run:
        batches, redone = [next(run)], len(calls)
        batches += islice(run, 39)
    assert plain(batches) == plain(expected)
    # The window has 254 texts, which lie in 5 calls, and one call reads ahead. Over 3,800 calls came before.
    assert redone <= 6 and len(str(state)) < 600
