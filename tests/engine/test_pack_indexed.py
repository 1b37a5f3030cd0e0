"""`pack` on a source that knows its lengths."""

from collections import Counter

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
from headrace import formats


class Corpus(formats.Source):
    """It notes what is read. With a `block`, it decodes that many documents at a time."""

    def __init__(self, lengths, block=None, **layout):
        self.lengths, self.block, self.layout = list(lengths), block, layout
        self.read_ids, self.decoded = [], []

    def __len__(self):
        return len(self.lengths)

    def list_lengths(self, field):
        return np.array(self.lengths, np.uint16)

    def blocks(self):
        starts = self.block and [*range(0, len(self), self.block), len(self)]
        return starts and formats.Blocks(starts, **self.layout)

    def parse(self, records, ids):
        self.read_ids += ids.tolist()
        return self.from_blocks(ids, self.load) if self.block else self.make(ids.tolist())

    def load(self, number):
        self.decoded.append(number)
        return self.make(range(len(self))[number * self.block : (number + 1) * self.block])

    def make(self, ids):
        return [document(id, self.lengths[id]) for id in ids]


def planned(pipe, source):
    """Planning reads a few of the first documents, and no others. The source forgets those."""
    len(pipe)
    assert 0 < len(source.read_ids) <= 32 and max(source.read_ids) < 50
    source.read_ids.clear()
    source.decoded.clear()
    return pipe


ORDERS = {
    "plain": (lambda pipe: pipe, lambda items: items),
    "shuffle": (lambda pipe: pipe.shuffle(), lambda items: items),
    "slice": (lambda pipe: pipe.skip(3).take(50).shuffle(), lambda items: items[3:53]),
    "sample": (lambda pipe: pipe.sample([9, 2, 2, 7]), lambda items: [items[at] for at in (9, 2, 2, 7)]),
    "shuffled sample": (
        lambda pipe: pipe.sample([9, 2, 7]).shuffle(),
        lambda items: [items[at] for at in (9, 2, 7)],
    ),
}


@pytest.mark.slow
@settings(max_examples=120)
@given(
    lengths=st.builds(some_lengths, st.integers(10, 150), st.sampled_from([0, 1, 9, 60]), st.integers(0, 9)),
    blocks=st.sampled_from([{}, {"block": 7, "window": 1}, {"block": 2, "window": 1, "lanes": 4}]),
    order=st.sampled_from(list(ORDERS)),
    length=st.integers(1, 24),
    how=st.sampled_from(["best_fit", "concat"]),
    long=st.sampled_from(["split", "truncate"]),
    window=st.sampled_from([1, 9, 1000]),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    steps=st.integers(0, 12),
)
def test_every_token_comes_once_across_ranks_epochs_and_resumes(
    lengths, blocks, order, length, how, long, window, sizes, steps
):
    arrange, choose = ORDERS[order]
    rows = arrange(hr.Pipeline(Corpus(lengths, **blocks))).pack(length, how=how, long=long, window=window)
    expected = every_token(choose(documents(lengths)), length if long == "truncate" else None)
    epoch = collect(rows, epoch=3)
    assert len(epoch) == len(rows) and tokens_in(epoch) == expected
    assert how != "concat" or len(rows) == -(-len(expected) // length)

    def pipe(rank, size):
        return rows.shard(rank, size).batch(4).repeat(2)

    heads = [first(pipe(rank, sizes[0]), steps) for rank in range(sizes[0])]
    tails = [collect(pipe(rank, sizes[1]), workers=rank, state=heads[-1][1]) for rank in range(sizes[1])]
    assert len({len(head) for head, _ in heads}) == len(set(map(len, tails))) == 1
    batches = [batch for each in [*(head for head, _ in heads), *tails] for batch in each]
    assert tokens_in(real_rows(batches)) == sorted(2 * expected)


def test_concat_gives_the_rows_that_it_does_on_windows():
    lengths = some_lengths(300, 50)
    indexed, windowed = (hr.Pipeline(it) for it in (Corpus(lengths, 10, window=1), documents(lengths)))
    assert plain(collect(indexed.pack(16, how="concat"))) == plain(collect(windowed.pack(16, how="concat")))


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [{}, {"block": 100, "window": 2}])
def test_each_epoch_and_seed_packs_other_rows_and_epochs_have_one_length(blocks, pool):
    source = Corpus(some_lengths(1000, 12), **blocks)
    pipe = hr.Pipeline(source).shuffle().pack(32)
    loader = hr.Loader(pipe, workers=0, output="numpy")
    epochs = [list(loader), list(loader), collect(hr.Pipeline(source, seed=1).shuffle().pack(32))]
    assert len(epochs[0]) == len(epochs[1]) == len(loader)
    one, *others = ({frozenset(part[0] for part in segments_of(row)) for row in rows} for rows in epochs)
    assert all(len(one & other) < len(one) / 10 for other in others)
    assert plain(collect(hr.Pipeline(source).shuffle().repeat(2).pack(32))) == plain(epochs[0] + epochs[1])
    assert plain(collect(hr.Pipeline(source, on="process").shuffle().pack(32), pool)) == plain(epochs[0])


def test_a_rank_and_a_resume_read_only_their_own_documents():
    source = Corpus(some_lengths(2000, 12))
    pipe = hr.Pipeline(source).shuffle().pack(32).shard(1, 4, last="keep")
    _, state = first(pipe, len(pipe) - 5)
    assert state["cursor"] == [4 * (len(pipe) - 5)]
    source.read_ids.clear()
    rows = collect(pipe, state=state)
    assert len(rows) == 5 and set(source.read_ids) == {token // STRIDE for token in tokens_in(rows)}


@pytest.mark.parametrize(("how", "most"), [("best_fit", 10), ("concat", 12)])
def test_ranks_do_not_decode_each_others_blocks(how, most):
    source = Corpus(some_lengths(64 * 60, 20), 60, window=2, lanes=8)
    for rank in range(8):
        source.decoded.clear()
        collect(hr.Pipeline(source).shuffle().pack(16, how=how).shard(rank, 8, last="drop").batch(4))
        assert len(set(source.decoded) - {0}) <= most  # Planning reads the first documents.
        assert len(set(source.decoded)) <= 1.5 * 64 / 8
        assert len(source.decoded) <= len(set(source.decoded)) + 1


@pytest.mark.parametrize("seed", range(6))
def test_a_ranks_share_of_the_blocks_holds_with_padding_and_rows_that_cross_blocks(seed):
    source = Corpus(some_lengths(64 * 60 + 1, 20), 60, window=2, lanes=8)
    packed = planned(hr.Pipeline(source, seed=seed).shuffle().pack(16, how="concat"), source)
    for rank in range(8):
        source.decoded.clear()
        collect(packed.shard(rank, 8).batch(64))
        assert len(set(source.decoded)) <= 1.5 * 64 / 8


@pytest.mark.parametrize("how", ["best_fit", "concat"])
def test_nor_do_they_without_a_shuffle(how):
    source = Corpus(lengths := some_lengths(64 * 60, 20), 60, window=2, lanes=8)
    packed, rows = planned(hr.Pipeline(source).pack(16, how=how), source), []
    for rank in range(8):
        source.decoded.clear()
        rows += real_rows(collect(packed.shard(rank, 8).batch(4)))
        assert len(source.decoded) <= 12
    assert tokens_in(rows) == every_token(documents(lengths))


def test_small_blocks_are_packed_together_and_decoded_once():
    lengths = some_lengths(3000, 20)
    source = Corpus(lengths, 10, window=8)
    rows = collect(planned(hr.Pipeline(source).shuffle().pack(64).batch(4), source))
    assert sum(lengths) / (len(real_rows(rows)) * 64) > 0.98
    assert Counter(source.decoded) == Counter(range(300))


def test_blocks_that_decode_front_to_back_stay_in_order():
    source = Corpus([8] * 2400, 200, window=1, groups=[0, 3, 6, 9, 12])
    collect(planned(hr.Pipeline(source).shuffle().pack(4).batch(1), source))
    runs = np.reshape(source.decoded, (4, 3))
    assert (runs - runs[:, :1] == [0, 1, 2]).all() and source.decoded != sorted(source.decoded)


@pytest.mark.parametrize(
    "step",
    [
        lambda pipe: pipe.shuffle().take(20),
        lambda pipe: pipe.shard(0, 2, last="keep"),
        lambda pipe: pipe.map(dict, on="thread"),
    ],
)
def test_documents_that_may_differ_by_epoch_or_rank_are_packed_on_windows(step):
    pipe = step(hr.Pipeline(Corpus(some_lengths(50, 9))))
    with pytest.raises(TypeError, match="no length after pack"):
        len(pipe.pack(8))
    assert tokens_in(collect(pipe.pack(8), epoch=1)) == every_token(collect(pipe, epoch=1))


def test_packed_corpora_mix_and_concatenate():
    pipes = [hr.Pipeline(Corpus(some_lengths(99, 9, seed))).shuffle().pack(8) for seed in range(2)]
    expected = sorted(token for pipe in pipes for token in tokens_in(collect(pipe)))
    assert tokens_in(collect(both := hr.concat(pipes).shuffle())) == expected
    assert len(both) == sum(map(len, pipes))
    assert tokens_in(collect(hr.mix(pipes, [1, 2], until="all"))) == expected


def test_a_cache_keeps_one_epochs_rows(tmp_path):
    lengths = some_lengths(200, 9)
    for path in (None, tmp_path):
        pipe = hr.Pipeline(Corpus(lengths)).shuffle().pack(16).cache(path)
        first(pipe, 9)
        assert tokens_in(collect(pipe, epoch=1)) == every_token(documents(lengths))


def test_a_bad_document_is_named():
    source = Corpus([3, 9, 4])
    pipe = hr.Pipeline(source).pack(8, long="error")
    with pytest.raises(hr.SampleError, match=r"packed row \d: .*sample 1: .*has 9 tokens"):
        collect(pipe)
    assert tokens_in(collect(pipe, on_error="skip")) == every_token([document(0, 3), document(2, 4)])
    source.lengths[1] = 2
    with pytest.raises(hr.SampleError, match=r"sample 1: .*list_lengths gave \[9\]"):
        collect(pipe)
    source.lengths.append(5)
    assert tokens_in(collect(pipe)) == every_token(documents([3, 2, 4, 5]))


def test_a_state_is_refused_by_other_lengths_or_arguments():
    _, state = first(hr.Pipeline(Corpus([3] * 20)).pack(8), 2)
    for other in (hr.Pipeline(Corpus([4] * 20)).pack(8), hr.Pipeline(Corpus([3] * 20)).pack(7)):
        with pytest.raises(ValueError, match="does not fit"):
            collect(other, state=state)


def test_it_is_shown_as_it_was_written():
    pipe = hr.Pipeline(Corpus([3])).skip(0).shuffle().pack(8, long="error").batch(2)
    assert repr(pipe) == "Pipeline(<Corpus>, seed=0).skip(0).shuffle().pack(8, long='error').batch(2)"
    assert "seeks to its place" in pipe.explain()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["best_fit", "concat"])
@pytest.mark.parametrize("lengths", [some_lengths(1300, 40), [5] * 130], ids=["ragged", "equal"])
def test_a_list_column_of_parquet_is_packed_with_the_lists_beside_it(how, lengths, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    items = documents(lengths)
    rows = [{**item, "embedding": np.zeros(7), "meta": {"number": 1}} for item in items]
    rows.insert(3, dict.fromkeys(rows[0]))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=len(items) // 65)
    packed = hr.Pipeline(formats.Parquet(tmp_path)).shuffle().pack(32, how=how)
    head, state = first(packed.batch(4), 2)
    tails = [collect(packed.shard(rank, 2).batch(4), workers=2) for rank in range(2)]
    assert tokens_in(real_rows(tails[0] + tails[1])) == every_token(items)
    assert tokens_in(real_rows(head + collect(packed.batch(4), state=state))) == every_token(items)
    assert list(head[0]) == ["input_ids", "weights", "segment_ids", "position_ids"]
    assert len(real_rows(tails[0] + tails[1])) == len(packed)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_fields_of_a_row_do_not_depend_on_the_rows_read_with_it(workers, tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{**item, "box": [1, 2, 3, 4]} for item in documents(some_lengths(200, 7))]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    packed = hr.Pipeline(formats.Parquet(tmp_path / "a.parquet")).shuffle().pack(8)
    for size in (1, 8):
        fields = {tuple(batch) for batch in collect(packed.batch(size), workers=workers)}
        assert fields == {("input_ids", "weights", "segment_ids", "position_ids")}

    rows = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3] if at % 4 else None} for at in range(1, 41)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "b.parquet")
    packed = hr.Pipeline(formats.Parquet(tmp_path / "b.parquet")).pack(3)
    with pytest.raises(hr.SampleError, match="cannot pack the field 'labels'"):
        collect(packed, workers=workers)
    kept = collect(packed, workers=workers, on_error="skip")
    assert [row["labels"].tolist() for row in kept] == [[-100, 2, 3]] * 30


class Extended(Corpus):
    """Its documents have the fields that `extra` gives for their number and their length."""

    def __init__(self, lengths, extra):
        super().__init__(lengths)
        self.extra = extra

    def make(self, ids):
        return [
            item | self.extra(id, self.lengths[id]) for id, item in zip(ids, super().make(ids), strict=True)
        ]


@pytest.mark.parametrize("bad", [0, 3, 100])
def test_nor_do_the_fields_of_a_source_of_your_own(bad):
    def extra(id, length):
        if id < bad:
            raise ValueError("it is damaged")
        return {"box": np.zeros(4), "scores": [0.5 if id % 2 else 1] * length}

    packed = hr.Pipeline(Extended([4, 3, 4, 2, 1] * 60, extra)).pack(4, window=50)
    runs = [collect(packed, workers=workers, on_error="skip") for workers in (0, 1, 3)]
    runs += [collect(packed.shard(rank, 120, last="keep"), on_error="skip") for rank in range(80, 90)]
    forms = {tuple((name, str(it.dtype)) for name, it in row.items()) for rows in runs for row in rows}
    assert [[name for name, _ in form] for form in forms] == [
        ["input_ids", "weights", "scores", "segment_ids", "position_ids"]
    ]
    assert len(runs[0]) >= 140 and plain(runs[0]) == plain(runs[1]) == plain(runs[2])


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ({"labels": [1, 2, 3]}, "'labels': .* the first ones lack it"),
        ({"scores": [1, 2]}, "'scores': .* the first ones lack it"),
        ({"input_ids": [0.5, 1.5]}, "'input_ids': it is int64 in the first documents"),
    ],
)
def test_a_field_that_the_first_documents_lack_is_refused(later, cause):
    packed = hr.Pipeline(Extended([2] * 200, lambda id, _: later if id >= 150 else {})).pack(2)
    for workers in (0, 2):
        with pytest.raises(hr.SampleError, match=f"cannot pack the field {cause}"):
            collect(packed, workers=workers)
        assert tokens_in(collect(packed, workers=workers, on_error="skip")) == every_token(
            documents([2] * 150)
        )
