"""The order and the state for a billion records on 1,024 ranks. A range stands in for the data."""

import json
from itertools import islice

import numpy as np
import pytest

import headrace as hr

RECORDS, RANKS, BATCH = 10**9, 1024, 32
SHUFFLED = hr.Pipeline(range(RECORDS), seed=3).shuffle()


def stretch(start, count):
    """Those positions of the whole order."""
    return np.concatenate(list(SHUFFLED.skip(start).take(count).batch(8192).open(workers=0)))


def rank_pipe(rank, ranks, batch=BATCH):
    return SHUFFLED.shard(rank, ranks).repeat().batch(batch)


def first_batch(pipe, state=None):
    with pipe.open(workers=0, state=state) as run:
        return next(run), run.mask, run.state_dict()


@pytest.mark.slow
def test_all_the_ranks_deal_out_one_order_and_have_one_small_state():
    batches, _, states = zip(*(first_batch(rank_pipe(rank, RANKS, 2)) for rank in range(RANKS)), strict=True)
    dealt = np.stack(batches, axis=1).ravel()
    assert len(set(dealt.tolist())) == 2 * RANKS
    np.testing.assert_array_equal(dealt, stretch(0, 2 * RANKS))
    (state,) = set(map(json.dumps, states))
    assert len(state) < 200


def test_the_order_repeats_no_record_and_favours_none():
    ids = np.concatenate([stretch(start, 200_000) for start in (0, RECORDS // 2, RECORDS - 200_000)])
    # Drawn independently, about 180 of so many would come twice.
    assert len(np.unique(ids)) == len(ids)
    assert 0 <= ids.min() <= ids.max() < RECORDS
    assert np.abs(np.bincount(ids // (RECORDS // 100)) - 6000).max() < 400
    assert abs(np.corrcoef(ids[:-1], ids[1:])[0, 1]) < 0.01


@pytest.mark.parametrize("ranks", [1, 768, 4096])
def test_a_state_from_late_in_the_epoch_resumes_at_another_world_size(ranks):
    late = first_batch(rank_pipe(0, RANKS))[2] | {"cursor": [900_000 * RANKS, 0]}
    state = first_batch(rank_pipe(1000, RANKS), late)[2]
    following = stretch((900_000 + BATCH) * RANKS, 16 * ranks)
    for rank in {0, ranks // 3, ranks - 1}:
        batch, _, _ = first_batch(rank_pipe(rank, ranks, 16), state)
        np.testing.assert_array_equal(batch, following[rank::ranks])


@pytest.mark.parametrize("rank", [0, 511, 512, 1023])
def test_the_ranks_end_the_epoch_together(rank):
    pipe = SHUFFLED.shard(rank, RANKS).batch(1)
    assert len(pipe) == 976_563
    last_round = RECORDS // RANKS * RANKS  # It has 512 records.
    with pipe.open(workers=0, state=first_batch(pipe)[2] | {"cursor": [last_round]}) as run:
        ((batch, mask),) = [(batch, run.mask) for batch in islice(run, 2)]
    assert mask.tolist() == [rank < 512]
    assert batch.tolist() == stretch((last_round + rank) % RECORDS, 1).tolist()
