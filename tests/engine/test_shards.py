"""Ranks share out one global order, and stay in step."""

import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats


class Records(formats.Source):
    """A byte to a record, over several files."""

    def __init__(self, paths):
        self.extents = [formats.Extent(path, at, 1) for path in paths for at in range(path.stat().st_size)]

    def __len__(self):
        return len(self.extents)

    def locate(self, ids):
        return [self.extents[index] for index in ids]

    def parse(self, records, ids):
        return {"n": np.frombuffer(b"".join(records), np.uint8)}


@pytest.mark.slow
@pytest.mark.parametrize("bad", [(), (0, 17, 18, 19, 99, 100)])
@pytest.mark.parametrize("world_size", [2, 3, 8])
@pytest.mark.parametrize("cuts", [[], [3, 70], "stream"])
def test_equal_batch_counts_and_each_sample_once(tmp_path, cuts, world_size, bad):
    def check(sample):
        assert sample["n"] not in bad
        return sample

    if cuts == "stream":
        pipe = hr.Pipeline(lambda: ({"n": n} for n in range(101))).shuffle(30)
    else:
        for number, part in enumerate(np.split(np.arange(101, dtype=np.uint8), cuts)):
            part.tofile(tmp_path / str(number))
        pipe = hr.Pipeline(Records(sorted(tmp_path.iterdir()))).shuffle()
    pipes = [pipe.shard(rank, world_size).map(check).batch(4).repeat(2) for rank in range(world_size)]
    ranks = [collect(pipe, on_error="replace") for pipe in pipes]
    assert len({tuple(len(batch.ids) for batch in rank) for rank in ranks}) == 1
    for epoch in range(2):
        batches = [batch for rank in ranks for batch in rank if batch.epoch == epoch]
        ids = np.concatenate([batch.ids[batch.mask] for batch in batches])
        assert sorted(ids) == [n for n in range(101) if n not in bad]
        assert np.concatenate([batch["n"][batch.mask] for batch in batches]).tolist() == ids.tolist()


@pytest.mark.parametrize(("last", "counts"), [("pad", [4, 4, 4]), ("drop", [3, 3, 3]), ("keep", [4, 3, 3])])
def test_ranks_take_turns_at_the_global_order(last, counts):
    pipe = hr.Pipeline(range(10)).shuffle()
    order = collect(pipe) * 2
    for rank, count in enumerate(counts):
        assert collect(pipe.shard(rank, 3, last=last)) == order[rank::3][:count]
        assert len(pipe.shard(rank, 3, last=last)) == count


def test_more_ranks_than_samples():
    batches = [collect(hr.Pipeline([{"n": 0}, {"n": 1}]).shard(rank, 5).batch(4)) for rank in range(5)]
    assert [batch.mask.tolist() for [batch] in batches] == [[True]] * 2 + [[False]] * 3


def test_the_defaults_come_from_the_environment(monkeypatch):
    pipe = hr.Pipeline(range(6)).shard()
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert collect(pipe) == list(range(6))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert collect(pipe) == [1, 4]
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(ValueError, match="3 of 3"):
        collect(pipe)


def test_an_initialised_torch_distributed_comes_before_the_environment(monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")  # A group with no sockets.
    distributed.init_process_group("fake", store=fake.FakeStore(), rank=2, world_size=3)
    try:
        assert collect(hr.Pipeline(range(6)).shard()) == [2, 5]
    finally:
        distributed.destroy_process_group()
