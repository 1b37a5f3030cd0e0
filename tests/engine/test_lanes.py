"""Lanes: ranks decode blocks of their own, and the order does not depend on the world size."""

from collections import Counter

import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats
from headrace.batch import ID
from headrace.formats.storage.blocks import in_lanes
from headrace.ops.shard import Shard
from headrace.ops.shuffle import Shuffle
from headrace.runtime.order import Order
from headrace.transforms.random import derive


class Pages(formats.Source):
    def __init__(self, sizes, **options):
        self.layout, self.loads = formats.Blocks(np.cumsum([0, *sizes]), **options), []

    def __len__(self):
        return int(self.layout.starts[-1])

    def blocks(self):
        return self.layout

    def parse(self, records, ids):
        return self.from_blocks(ids, self.load)

    def load(self, number):
        self.loads.append(number)
        return np.arange(*self.layout.starts[number : number + 2])


def ids_of(pipe, **options):
    with pipe.open(workers=0, **options) as run:
        return [int(item) for item in run]


@pytest.mark.parametrize("seed", range(12))
def test_every_sample_comes_once_whatever_the_sizes(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, rng.choice([3, 40]), count := int(rng.integers(8, 60)))
    groups = np.unique([0, *rng.integers(0, count, 9), count]) if seed % 2 else None
    source = Pages(
        sizes, window=int(rng.integers(1, 4)), lanes=int(rng.choice([2, 7, 24, 96])), groups=groups
    )
    pipe = hr.Pipeline(source, seed=seed)
    assert sorted(ids_of(pipe.shuffle())) == list(range(len(source)))
    assert sorted(whole := ids_of(pipe.shard(0, 1))) == list(range(len(source)))
    assert sorted(ids_of(pipe.shard(1, 3, last="keep").shuffle())) == sorted(whole[1::3])


@pytest.mark.parametrize("world", [1, 2, 3, 6, 8, 24])
def test_each_rank_decodes_its_share_of_the_blocks_about_once(world):
    sizes = np.random.default_rng(0).integers(90, 110, 192)
    whole = ids_of(hr.Pipeline(Pages(sizes, window=2, lanes=24), seed=1).shuffle())
    for rank in {0, world - 1}:
        source = Pages(sizes, window=2, lanes=24)
        pipe = hr.Pipeline(source, seed=1).shuffle().shard(rank, world, last="keep")
        assert ids_of(pipe) == whole[rank::world]
        assert len(source.loads) <= 1.2 * 192 / world + 1


def test_a_state_fits_another_world_size():
    pipe = hr.Pipeline(Pages([50] * 64, lanes=8), seed=2).shuffle()
    with pipe.shard(3, 8, last="keep").open(workers=0) as run:
        for _ in range(100):
            next(run)
        state = run.state_dict()
    assert ids_of(pipe.shard(1, 5, last="keep"), state=state) == ids_of(pipe)[801::5]


@pytest.mark.parametrize("world", [1, 2, 5, 8])
def test_without_a_shuffle_ranks_share_one_order_in_lanes(world):
    def pipe(source):
        return hr.Pipeline(source).skip(3).repeat(2)

    sizes = np.random.default_rng(0).integers(40, 60, 64)
    stored = list(range(3, sizes.sum()))
    assert ids_of(pipe(Pages(sizes, lanes=8))) == 2 * stored
    whole = ids_of(pipe(Pages(sizes, lanes=8)).shard(0, 1))
    assert sorted(whole[: len(stored)]) == stored and set(np.diff(whole[: len(stored) : 8])) == {1}
    with pipe(Pages(sizes, lanes=8)).shard(2, 3, last="keep").open(workers=0) as run:
        assert [int(next(run)) for _ in range(100)] == whole[2:300:3]
        state = run.state_dict()
    for rank in range(world):
        ours = pipe(source := Pages(sizes, lanes=8)).shard(rank, world, last="keep")
        assert ids_of(ours, state=state) == whole[300 + rank :: world]
        assert world < 8 or len(source.loads) <= 2 * 10


def test_a_take_a_sample_and_the_inputs_of_a_zip_keep_their_order_in_a_shard():
    laned, plain = hr.Pipeline(Pages([10] * 64, lanes=8)), hr.Pipeline(range(640))
    assert ids_of(laned.take(600).shard(1, 8)) == list(range(1, 600, 8))
    assert ids_of(laned.sample(range(639, 0, -1)).shard(0, 2)) == list(range(639, 0, -2))
    for pairs in (hr.zip([laned.shard(3, 8), plain.shard(3, 8)]), hr.zip([laned, plain]).shard(3, 8)):
        assert [left - right for left, right in collect(pairs)] == [0] * 80


def test_the_blocks_of_a_group_come_from_front_to_back():
    source = Pages([20] * 64, window=1, lanes=4, groups=np.arange(0, 65, 8))
    ids_of(hr.Pipeline(source, seed=3).shuffle())
    assert source.loads != sorted(source.loads)
    for group in range(8):
        assert [block for block in source.loads if block // 8 == group] == [*range(8 * group, 8 * group + 8)]


@pytest.mark.parametrize("order", [hr.Pipeline.shuffle, lambda pipe: pipe])
def test_a_concat_and_a_zip_keep_the_lanes(order):
    for combine in (hr.concat, hr.zip):
        sources = [Pages([30] * 64, window=2, lanes=8) for _ in range(2)]
        with order(combine([hr.Pipeline(each) for each in sources])).shard(5, 8).open(workers=0) as run:
            assert sum(1 for _ in run) == (480 if combine is hr.concat else 240)
        assert sum(len(each.loads) for each in sources) == 16


def test_epochs_differ_and_batches_mix_all_lanes():
    pipe = hr.Pipeline(Pages([100] * 64, lanes=8), seed=4).shuffle()
    first, second = ids_of(pipe), ids_of(pipe, epoch=1)
    assert np.mean(np.equal(first, second)) < 0.01
    for start in range(0, 6400, 800):
        blocks = Counter(id // 100 for id in first[start : start + 256])
        assert len(blocks) >= 30
        assert max(blocks.values()) < 24


@pytest.mark.slow
def test_a_trillion_tokens_on_1024_ranks():
    """The figures of docs/scaling.md: 1.5 billion documents, in 24,000 groups of 42 slices."""
    starts, groups = np.arange(24_000 * 42 + 1) * 1_500, np.arange(24_001) * 42
    blocks = in_lanes(starts, 4_000_000, groups, lanes=1024)
    order = Shuffle(None).fold(Order(int(starts[-1]), derive(0, 0)), lambda kind: derive(0, 1), blocks)
    seen = []
    for rank in (0, 1, 512, 1023):
        ours = Shard(rank, 1024, "keep").fold(order, None, blocks)
        positions = np.arange(0, ours.length, 1 if rank == 0 else 97)
        seen.append(ids := ours.rows(np.zeros_like(positions), positions)[:, ID])
        assert ours.lanes == 1
        assert len(np.unique(ids // 63_000)) <= 25  # A 1,024th of the groups is 23.4.
    assert len(np.unique(np.concatenate(seen))) == sum(map(len, seen))
    assert in_lanes(starts, 4_000_000, groups).lanes == 24


@pytest.mark.parametrize("options", [{"lanes": 0}, {"lanes": 1.5}, {"groups": [0, 1]}, {"groups": [1, 2]}])
def test_bad_lanes_and_groups_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        formats.Blocks([0, 5, 10], **options)
