"""The Loader's epochs, states and lifetime. None of this needs torch."""

import asyncio
import copy
import itertools
import json
import os
import pickle
import sys
import tempfile
import threading
import warnings
from collections import Counter
from pathlib import Path

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from watching import DEADLINE, at_rest, eventually, leaving_nothing, marks

import headrace as hr


def loader_of(pipe, **options):
    return hr.Loader(pipe, output="numpy", **options)


def plain(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def epochs_of(pipe, count, **options):
    """The batches of `pipe.repeat()`, by epoch."""
    epochs = [[] for _ in range(count)]
    with pipe.repeat(count).open(**options) as run:
        for batch in run:
            epochs[run.epoch].append(np.asarray(batch).tolist())
    return epochs


def noisy(n, rng):
    return n * 1000 + int(rng.integers(1000))


def refuse_fours(n):
    if n % 4 == 0:
        raise ValueError("a four")
    return n


async def doubled(items):
    async for item in items:
        yield item
        yield -item


ROWS, STREAM = hr.Pipeline(range(11), seed=1), hr.Pipeline(lambda: iter(range(11)), seed=2)
NOISY = ROWS.shuffle().map(noisy, on="thread", rng=True)
PIPES = {
    "batches": NOISY.batch(3),
    "samples": NOISY,
    "a shard": NOISY.shard(1, 2).batch(2, last="pad"),
    "a stream": STREAM.shuffle(4).map(noisy, on="thread", rng=True).batch(3),
    "a filter": NOISY.filter(lambda n: n % 3, on="thread").batch(2, last="drop"),
    "a flat map": NOISY.flat_map(lambda n: [n] * (n % 3), on="thread").batch(4),
    "a stage": NOISY.stage(doubled).batch(5),
    "a take": NOISY.batch(2).take(3),
    "a mix": hr.mix([NOISY, STREAM], [1, 1]).batch(3),
    "a cache": NOISY.cache().batch(3),
    "a recording": STREAM.map(noisy, on="thread", rng=True).cache().shuffle(3).batch(3),
    "bad samples": ROWS.shuffle().map(refuse_fours, on="thread").batch(2),
}
EPOCHS = 12


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPES)
def test_any_use_gives_the_batches_of_repeat(name, workers):
    options = {"workers": workers, "on_error": "skip"}
    expected = epochs_of(PIPES[name], EPOCHS, **options)
    loops = st.tuples(
        st.none() | st.integers(0, 5),
        st.none() | st.integers(1, 7),
        st.sampled_from(["go on", "load", "make another"]),
    )

    @settings(max_examples=6)
    @given(st.lists(loops, min_size=2, max_size=5))
    def check(uses):
        loader, epoch, done = loader_of(PIPES[name], **options), 0, 0
        for named, count, afterwards in uses:
            if named is not None:
                loader.set_epoch(named)
                epoch, done = named, done * (named == epoch)
            batches = plain(itertools.islice(loader, count))
            assert batches == expected[epoch][done:][:count]
            state = json.loads(json.dumps(loader.state_dict()))
            if afterwards == "make another":
                loader.close()
                loader = loader_of(PIPES[name], **options)
            if afterwards != "go on":
                loader.load_state_dict(state)
            resumes = afterwards != "go on" and len(batches) == count
            epoch, done = (epoch, done + count) if resumes else (epoch + 1, 0)
        loader.close()

    check()


def test_an_epoch_starts_at_the_first_next():
    with loader_of(PIPES["batches"]) as loader:
        spare, epoch = iter(loader), iter(loader)
        loader.sampler.set_epoch(np.int64(3))
        assert plain(epoch) == epochs_of(PIPES["batches"], 4)[3]
        assert (list(epoch), loader.epoch) == ([], 4)
        assert plain(spare) == epochs_of(PIPES["batches"], 5)[4]


def test_naming_the_epoch_under_way_reads_it_again_only_if_its_loop_is_left():
    expected = epochs_of(PIPES["batches"], 2)
    with loader_of(PIPES["batches"]) as loader:
        next(iter(loader))
        loader.set_epoch(0)
        first = next(epoch := iter(loader))
        loader.set_epoch(0)
        assert [plain([first, *epoch]), plain(loader)] == expected


def test_what_frameworks_look_for():
    loader = loader_of(ROWS.batch(4, last="pad"))
    assert (len(loader), loader.batch_size, loader.dataset, loader.mask.tolist()) == (3, 4, range(11), [])
    assert plain(pickle.loads(pickle.dumps(loader))) == plain(loader)
    assert (loader.ids.tolist(), loader.mask.tolist()) == ([8, 9, 10, 10], [True, True, True, False])
    loader.close()
    assert loader.stats().stages[-1].items >= 3
    assert len(loader_of(hr.Pipeline({1, 2, 3}).batch(2))) == 2
    assert loader_of(STREAM)
    assert loader_of(STREAM).batch_size is loader_of(PIPES["a mix"]).dataset is None
    with pytest.raises(TypeError, match="no length"):
        len(loader_of(STREAM))


def test_batches_are_plain():
    with loader_of(hr.Pipeline([{"x": 1, "inner": {"pair": (2.0, "a")}}]).batch(1)) as loader:
        [batch] = loader
    assert (type(batch), type(batch["inner"]), type(batch["x"])) == (dict, dict, np.ndarray)
    assert batch["inner"]["pair"][1] == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["runs out", "breaks at the last batch"])
def test_the_next_epoch_is_prefetched_and_kept(ending, tmp_path):
    (log := tmp_path / "calls").touch()

    def logged(n, rng):
        with log.open("a") as file:
            print(noisy(n, rng), file=file)
        return n

    with loader_of(hr.Pipeline(range(6)).map(logged, rng=True).batch(2), workers=1) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert len(list(loader if ending == "runs out" else itertools.islice(loader, 3))) == 3
            eventually(lambda epoch=epoch: len(log.read_text().split()) >= 6 * (epoch + 1) + 2)
    assert set(Counter(log.read_text().split()[:20]).values()) == {1}


def test_workers_stay_warm_through_breaks_and_jumps():
    with leaving_nothing(), loader_of(hr.Pipeline(range(99)).map(lambda _: os.getpid()), workers=1) as loader:
        start, pids = loader.state_dict(), {*loader, next(iter(loader))}
        loader.set_epoch(7)
        pids |= set(loader)
        loader.load_state_dict(start)
        pids |= set(loader)
    assert len(pids - {os.getpid()}) == len(pids) == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("trouble", ["blocks", "fails"])
def test_an_epoch_ends_whatever_becomes_of_the_next(trouble, workers):
    opened, release = itertools.count(), threading.Event()

    def stream():
        if next(opened) == 1:
            assert trouble == "blocks" and release.wait(DEADLINE)
        yield from range(8)

    pipe = hr.Pipeline(stream).map(refuse_fours, on="thread").filter(lambda n: n < 6, on="thread").batch(2)
    with loader_of(pipe, workers=workers, on_error="skip") as loader:
        assert plain(loader) == [[1], [2, 3], [5]]
        release.set()
        if trouble == "fails":
            with pytest.raises(AssertionError):
                next(iter(loader))
        assert plain(loader) == [[1], [2, 3], [5]]


def test_a_break_leaves_the_rest_unread_and_its_errors_unseen():
    def stream():
        yield from range(3)
        raise OSError("past the break")

    for source in (range(10**15), lambda: itertools.count(), stream):
        with loader_of(hr.Pipeline(source).batch(2)) as loader:
            assert [next(iter(loader)).tolist() for _ in range(3)] == [[0, 1]] * 3
            assert loader.epoch == 2


def test_after_an_error_the_next_loop_starts_the_next_epoch():
    pipe = hr.Pipeline(range(9)).sample(lambda epoch, _: [1, 2, 4 + epoch]).map(refuse_fours, on="thread")
    with leaving_nothing():
        epoch = iter(loader := loader_of(pipe))
        assert [next(epoch), next(epoch)] == [1, 2]
        for _ in range(2):
            with pytest.raises(hr.SampleError, match="a four"):
                next(epoch)
    state = loader.state_dict()
    with loader:
        assert list(loader) == [1, 2, 5]
    with loader_of(pipe, state=state, on_error="skip") as lenient:
        assert (list(lenient), list(lenient), lenient.errors[0].key) == ([], [1, 2, 5], 4)


def test_empty_epochs_end_and_only_one_is_read_ahead(tmp_path):
    def stream():
        tempfile.mkdtemp(dir=tmp_path)
        return []

    with loader_of(hr.Pipeline(stream, on="process")) as loader:
        assert [list(loader) for _ in range(3)] == [[], [], []]
        eventually(lambda: len(marks(tmp_path)) >= 4)
        assert at_rest(lambda: len(marks(tmp_path))) == 4


@pytest.mark.parametrize("name", ["batches", "a stream", "a mix"])
def test_a_small_memory_limit_does_not_stall(name):
    with loader_of(PIPES[name], memory_limit=1) as loader:
        next(iter(loader))
        assert [plain(loader) for _ in range(2)] == epochs_of(PIPES[name], 3)[1:]


def test_a_pipeline_that_repeats_is_one_epoch():
    epochs = epochs_of(PIPES["batches"], 4)
    with loader_of(PIPES["batches"].repeat(2)) as loader:
        assert (len(loader), plain(loader), plain(loader)) == (
            8,
            epochs[0] + epochs[1],
            epochs[2] + epochs[3],
        )
    with loader_of(PIPES["batches"].repeat()) as loader:
        assert plain(itertools.islice(loader, 8)) == epochs[0] + epochs[1]
        assert plain(itertools.islice(loader, 8)) not in (epochs[0] + epochs[1], [])


def test_a_one_shot_stream_goes_on_after_a_break_and_is_read_once():
    with leaving_nothing():
        loader = loader_of(hr.Pipeline(iter(range(5))).batch(2))
        assert (next(iter(loader)).tolist(), plain(loader)) == ([0, 1], [[2, 3], [4]])
    with pytest.raises(hr.Error, match="only once"):
        list(loader)


def test_only_the_newer_of_two_iterators_goes_on():
    with loader_of(PIPES["batches"]) as loader:
        older, newer = iter(loader), iter(loader)
        next(older)
        first = next(newer)
        with pytest.raises(hr.Error, match="two Loaders"):
            next(older)
        assert plain([first, *newer]) == epochs_of(PIPES["batches"], 2)[1]


def test_a_state_that_is_loaded_inside_the_loop_rolls_it_back():
    with loader_of(ROWS) as loader:
        epoch = iter(loader)
        _, state, _ = next(epoch), loader.state_dict(), [next(epoch), next(epoch)]
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert list(epoch) == list(range(1, 11))


def test_states_of_version_1():
    saved = json.loads((Path(__file__).parents[1] / "data/loader_state_v1.json").read_text())
    with loader_of(hr.Pipeline(range(10), seed=5).shuffle().shard(0, 2).batch(2)) as loader:
        states = [loader.state_dict()]
        for _ in range(2):
            states += [loader.state_dict() for _ in loader] + [loader.state_dict()]
        assert {state["run"].pop("contents") for state in states} == {"7768740f500bc08b"}
        assert states == [case["state"] for case in saved]
        for case in saved:
            loader.load_state_dict(case["state"])
            assert plain(loader) == case["next loop"]


def test_states_that_do_not_fit():
    good = loader_of(ROWS).state_dict()
    for message, state in [
        ("Loader.state_dict", good["run"]),
        ("Loader.state_dict", None),
        ("version 2", {"version": 2}),
        ("epoch must be", {**good, "epoch": -1}),
        ("damaged", {**good, "run": {**good["run"], "cursor": ["x"]}}),
        ("does not fit", loader_of(hr.Pipeline(range(12), seed=1)).state_dict()),
    ]:
        with pytest.raises(ValueError, match=message):
            loader_of(ROWS).load_state_dict(state)
    with pytest.raises(ValueError, match="3 numbers, not 1"):
        list(loader_of(ROWS, state={**good, "run": {**good["run"], "cursor": [1, 2, 3]}}))


def test_bad_arguments():
    for message, call in [
        ("takes a Pipeline", lambda: hr.Loader([1, 2])),
        ("output must be", lambda: hr.Loader(ROWS, output="jax")),
        ("workers must be", lambda: loader_of(ROWS, workers=-1)),
        ("epoch must be", lambda: loader_of(ROWS).set_epoch(1.5)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_closed_loader_keeps_its_state_and_refuses_more():
    with loader_of(ROWS) as loader:
        next(iter(loader))
    assert loader.state_dict()["run"]["cursor"] == [1]
    with pytest.raises(hr.Error, match="closed"):
        list(loader)


def test_a_dropped_loader_leaves_nothing():
    with leaving_nothing():
        epoch = iter(loader_of(hr.Pipeline(range(99)).map(abs), workers=1))
        assert [next(epoch), next(epoch)] == [0, 1]
        del epoch


def test_async_epochs_on_any_loop_and_between_plain_ones():
    expected, loader = epochs_of(PIPES["a stream"], 5), loader_of(PIPES["a stream"])

    async def three_epochs():
        whole = plain([batch async for batch in loader])
        await anext(aiter(loader))
        return [whole, plain([batch async for batch in loader])]

    async def last_epoch():
        async with loader:
            return plain([batch async for batch in loader])

    with leaving_nothing():
        assert plain(loader) == expected[0]
        assert asyncio.run(three_epochs()) == [expected[1], expected[3]]
        assert asyncio.run(last_epoch()) == expected[4]


def test_a_channel_is_read_on_the_callers_loop_and_a_cancelled_anext_loses_nothing():
    async def main():
        send, receive = anyio.create_memory_object_stream(4)
        async with loader_of(hr.Pipeline(receive).batch(2)) as loader, receive:
            epoch = aiter(loader)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(epoch), 0.05)
            async with send:
                for n in range(3):
                    await send.send(n)
            return plain([batch async for batch in epoch])

    assert asyncio.run(main()) == [[0, 1], [2]]


def test_ranks_without_a_shard_are_warned_once(monkeypatch):
    def warnings_of(pipe):
        with warnings.catch_warnings(record=True) as caught, loader_of(pipe) as loader:
            warnings.simplefilter("always")
            list(loader), list(loader), list(pipe)
        return [str(warning.message) for warning in caught if "shard" in str(warning.message)]

    assert warnings_of(ROWS.batch(2)) == []
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for pipe in (ROWS.batch(2), hr.mix([ROWS.shard(last="keep"), STREAM], [1, 1])):
        [message] = warnings_of(pipe)
        assert message.startswith("2 ranks are running")
    for pipe in (ROWS.shard(0, 1), hr.mix([ROWS.shard(last="keep")], [1]), hr.mix([ROWS], [1]).shard()):
        assert warnings_of(pipe) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_loader_in_use_can_be_copied(duplicate):
    with loader_of(hr.Pipeline(range(10)).shuffle().batch(4), workers=0) as loader:
        next(iter(loader))
        with duplicate(loader) as other:
            assert other.state_dict() == loader.state_dict()
            assert plain(other) == plain(loader)


def test_what_a_dataloaders_user_tries():
    pipe = hr.Pipeline(range(10)).batch(4)
    assert len(iter(loader_of(pipe))) == 3 and repr(pipe) in repr(loader_of(pipe))
    with pytest.raises(TypeError, match=r"num_workers, pass workers=.*\.batch\(size\)"):
        loader_of(pipe, num_workers=2, batch_size=4)
    with loader_of(hr.Pipeline(lambda: iter(range(3))), workers=0) as endless:
        assert (epoch := iter(endless)) and list(epoch) == [0, 1, 2]


def test_without_torch_each_use_of_it_says_what_to_install(monkeypatch):
    pipe = hr.Pipeline([{"x": 1}]).batch(1)
    [batch] = pipe
    monkeypatch.setitem(sys.modules, "torch", None)
    for use in lambda: hr.Loader(pipe), lambda: hr.DataLoader, batch.torch:
        with pytest.raises(ImportError, match="pip install torch"):
            use()
