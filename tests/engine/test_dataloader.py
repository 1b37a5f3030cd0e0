"""hr.DataLoader, against torch's own."""

import asyncio
import collections
import copy
import inspect
import io
import itertools
import json
import os
import pickle
import random
import signal
import time
import types
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from watching import eventually, leaving_nothing, marker, marks, output_of

import headrace as hr

torch = pytest.importorskip("torch")
data = torch.utils.data

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork\\(\\)")
WORKERS = [0, pytest.param(2, marks=pytest.mark.slow)]
Pair = collections.namedtuple("Pair", "first second")


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return [random.random(), float(np.random.rand()), torch.rand(()).item()]


def plain(value):
    """Something that is equal only for the same types, dtypes and values."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, collections.abc.Mapping):
        return type(value).__name__, [(name, plain(each)) for name, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(each) for each in value]
    return type(value).__name__, value


def epochs(loader, count=2):
    return [[plain(batch) for batch in loader] for _ in range(count)]


class Noisy(data.Dataset):
    def __init__(self, size=11):
        self.size, self.rng = size, np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.tensor([*draws(), self.rng.random()])


class Shares(data.IterableDataset):
    """Every replica shuffles alike, and takes its share."""

    def __init__(self, size=11):
        self.size, self.rng = size, random.Random(5)

    def __iter__(self):
        info, items = data.get_worker_info(), list(range(self.size))
        self.rng.shuffle(items)
        for item in items[info.id :: info.num_workers] if info else items:
            yield item, torch.tensor(draws())


class Lazy:
    """A sampler that draws from the global generators as it goes."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        for _ in range(self.size):
            yield (random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ()))) % self.size


class Eager(Lazy):
    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())


class Counting(Lazy):
    """It counts its own epochs."""

    loops = 0

    def __iter__(self):
        self.loops += 1
        return iter(np.random.default_rng(self.loops).permutation(self.size))


class Holding(Lazy):
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng()

    def __iter__(self):
        yield from (int(self.rng.integers(self.size)) for _ in range(self.size))


class Stateful(Lazy):
    def __init__(self, size):
        self.size, self.order = size, list(range(size))

    def __iter__(self):
        random.Random(0).shuffle(self.order)
        yield from self.order

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


def own(seed=3):
    return torch.Generator().manual_seed(seed)


ORDERS = {
    "in order": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": own()},
    "replacement": lambda n: {"sampler": data.RandomSampler(range(n), True, 70, own())},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler(range(1, n + 1), n)},
    "subset": lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "list": lambda n: {"sampler": list(range(n))[::-1]},
    "lazy": lambda n: {"sampler": Lazy(n)},
    "eager": lambda n: {"sampler": Eager(n)},
    "counting": lambda n: {"sampler": Counting(n)},
    "stateful": lambda n: {"sampler": Stateful(n)},
}

LEAVES = {
    "int": lambda i: i,
    "float": lambda i: i / 3 + 2**30,
    "bool": lambda i: i % 2 == 0,
    "str": lambda i: f"text {i}",
    "bytes": lambda i: bytes([i]),
    "scalar": lambda i: np.float16(i),
    "array": lambda i: np.full((2, 3), i, np.uint8),
    "large": lambda i: torch.full((40, 50), i).T,
    "bfloat16": lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    "float8": lambda i: torch.full((2, 3), i).to(torch.float8_e4m3fn).T,
    "empty": lambda i: torch.empty(0, 2),
}
NESTS = {
    "list": list,
    "tuple": tuple,
    "named": lambda parts: Pair(parts[0], parts[-1]),
    "dict": lambda parts: dict(zip("zyx", parts, strict=False)),
    "ordered": lambda parts: collections.OrderedDict(enumerate(parts)),
    "user": lambda parts: collections.UserDict(zip("abc", parts, strict=False)),
}
structures = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(list(NESTS)), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=5,
)


def sample_of(structure, index):
    if isinstance(structure, str):
        return LEAVES[structure](index)
    return NESTS[structure[0]]([sample_of(part, index) for part in structure[1]])


@st.composite
def arguments(draw):
    """A function, since each loader needs samplers and generators of its own."""
    order, size = draw(st.sampled_from(list(ORDERS))), draw(st.sampled_from([None, 1, 3, 4]))
    drop_last, as_batch_sampler = draw(st.booleans()), draw(st.booleans())
    collate = draw(st.sampled_from([None, None, lambda samples: {"samples": samples}]))

    def make(n):
        options = ORDERS[order](n) | {"collate_fn": collate}
        if size and as_batch_sampler and "sampler" in options:
            return {"batch_sampler": data.BatchSampler(options.pop("sampler"), size, drop_last), **options}
        return options | {"batch_size": size, "drop_last": drop_last and size is not None}

    return make


def training(kind, samples, options, stop):
    """Three epochs of a loop that draws too. The second is broken off."""
    seed_all(0)
    loader, seen = kind(samples, **options), []
    for limit in (None, stop, None):
        seen += [(plain(batch), draws()) for batch in itertools.islice(loader, limit)]
    getattr(loader, "close", bool)()
    return len(loader), seen


@pytest.mark.slow
@settings(max_examples=150)
@given(structures, arguments(), st.integers(1, 12), st.integers(0, 4))
def test_without_workers_it_gives_what_torch_gives(structure, options, n, stop):
    samples = [sample_of(structure, index) for index in range(n)]
    assert training(hr.DataLoader, samples, options(n), stop) == training(
        data.DataLoader, samples, options(n), stop
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
@settings(max_examples=12)
@given(structures, arguments(), st.integers(1, 3), st.booleans(), st.integers(0, 4))
def test_with_workers_it_gives_what_torch_gives(structure, options, prefetch, persistent, stop):
    samples = [sample_of(structure, index) for index in range(24)]
    more = {"num_workers": 2, "prefetch_factor": prefetch, "persistent_workers": persistent}
    assert training(hr.DataLoader, samples, options(24) | more, stop) == training(
        data.DataLoader, samples, options(24) | more, stop
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "persistent"),
    [("generator", False), *(pytest.param(o, True, marks=pytest.mark.slow) for o in ("lazy", "replacement"))],
)
def test_every_structure_comes_back_from_a_worker_as_from_torchs(order, persistent):
    structure = ("dict", [("list", list(LEAVES)), ("tuple", [(nest, ["array", "str"]) for nest in NESTS])])
    samples = [sample_of(structure, index) for index in range(20)]
    more = {"batch_size": 3, "num_workers": 1, "persistent_workers": persistent}
    assert training(hr.DataLoader, samples, ORDERS[order](20) | more, 1) == training(
        data.DataLoader, samples, ORDERS[order](20) | more, 1
    )


def test_it_is_a_torch_dataloader_with_the_same_signature():
    assert isinstance(hr.DataLoader[int](range(3)), data.DataLoader)
    assert inspect.signature(hr.DataLoader) == inspect.signature(data.DataLoader)
    with pytest.raises(ValueError, match="mutually exclusive"):
        hr.DataLoader(range(3), shuffle=True, sampler=[0])


@pytest.mark.slow
def test_torch_is_imported_only_for_this_name(tmp_path):
    source = """
        import sys
        from headrace import *
        import headrace
        print("torch" in sys.modules, hasattr(headrace, "Dataloader"))
        from headrace import DataLoader
        print("torch" in sys.modules)
    """
    assert output_of(tmp_path, source).split() == ["False", "False", "True"]


@pytest.mark.slow
def test_random_samples_are_the_same_at_any_worker_count_and_all_differ():
    def run(workers):
        seed_all(1)
        with hr.DataLoader(Noisy(), 3, shuffle=True, num_workers=workers) as loader:
            return [torch.cat([noise for _, noise in loader]).tolist() for _ in range(2)], draws()

    (first, second), _ = expected = run(0)
    assert run(2) == expected
    assert len({value for row in first + second for value in row}) == 2 * 11 * 4


def test_a_quick_data_set_that_seldom_draws_is_seeded_all_the_same():
    class Seldom(Noisy):
        def __getitem__(self, index):
            time.sleep(self.pause)
            return random.random() if index % 5 == 4 else 0.0

    def run(pause):
        seed_all(1)
        dataset = Seldom()
        dataset.pause = pause
        return epochs(hr.DataLoader(dataset, 2)), draws()

    assert run(0) == run(0.002)


def test_a_batch_is_never_lost_by_being_read_again():
    class Lines(Noisy):
        """It ignores the index, and draws only when it refills."""

        taken = 0

        def __getitem__(self, _):
            self.taken += 1
            if self.taken == 5:
                random.random()
            return self.taken

    found = []
    try:
        for batch in hr.DataLoader(Lines(), 2, sampler=range(8)):
            found += batch.tolist()
    except hr.Error as error:  # A slow machine seeds every batch, and so reads none again.
        assert "IterableDataset" in str(error) and found == [1, 2, 3, 4]
    else:
        assert found == [1, 2, 3, 4, 5, 6, 7, 8]


def test_ranks_that_were_seeded_alike_draw_differently():
    def noise(rank):
        seed_all(0)
        return next(iter(hr.DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, rank))))[1]

    assert (noise(0) != noise(1)).all()


def test_seeding_again_repeats_an_epoch():
    loader = hr.DataLoader(Noisy(), 3, shuffle=True)
    first, second = ((torch.manual_seed(4), epochs(loader, 1))[1] for _ in range(2))
    assert first == second


def test_without_workers_each_sample_is_read_once_and_only_when_it_is_asked_for():
    class Watched(Noisy):
        def __getitem__(self, index):
            read.append(index)
            return self.size + random.random()

    read, dataset = [], Watched(6)
    for step, batch in enumerate(hr.DataLoader(dataset, 2, sampler=range(6))):
        assert read == list(range(2 * step + 2)) and batch.int().tolist() == [6 + step] * 2
        dataset.size += 1


class Table:
    """It takes any index, and has no length."""

    def __getitem__(self, index):
        return repr(index)


class Patched(Table):
    def __init__(self):
        self.__getitem__ = abs  # Indexing does not look here.


class Bulk(Noisy):
    def __getitems__(self, indices):
        return [10 * index for index in indices]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Table(), {"sampler": ["a", (1, 2), 2**70, None, 0.5, slice(2), {"b": 1}], "batch_size": 2}),
        (Table(), {"sampler": [[0, 1], np.arange(3), torch.arange(2)], "batch_size": None}),
        (Table(), {"batch_sampler": [np.arange(3), torch.arange(2), range(2), (7,)]}),
        (data.Subset(Bulk(), [4, 2, 7]), {"batch_size": 2}),
        (data.Subset(range(9), [4, 2, 7]), {"batch_size": 2}),
        (Patched(), {"sampler": range(5), "batch_size": 2}),
        ([], {}),
    ],
    ids=["odd indices", "lists as indices", "odd batches", "__getitems__", "subset", "patched", "empty"],
)
def test_other_kinds_of_index_and_data_set(dataset, options, workers):
    with hr.DataLoader(dataset, num_workers=workers, **options) as loader:
        assert epochs(loader) == epochs(data.DataLoader(dataset, **options))
        assert len(loader) == len(iter(loader)) == len(list(loader))


@pytest.mark.parametrize("workers", WORKERS)
def test_an_endless_sampler_is_read_as_far_ahead_as_torch_reads_it(workers):
    def run(kind):
        loader = kind(Table(), 2, sampler=(counter := itertools.count()), num_workers=workers)
        return list(itertools.islice(loader, 5)), next(counter)

    assert run(hr.DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("indexed", [True, False])
def test_two_loops_can_be_under_way(indexed, workers):
    class Numbers(data.IterableDataset):
        def __iter__(self):
            return iter(range(7))

    def run(kind):
        seed_all(0)
        loader = kind(range(12) if indexed else Numbers(), 3, shuffle=indexed, num_workers=min(workers, 1))
        return plain([*zip(loader, loader, strict=True), *((batch, next(iter(loader))) for batch in loader)])

    assert run(hr.DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("workers", WORKERS)
def test_changes_between_epochs_apply(workers):
    samples = [1, 2]
    with hr.DataLoader(samples, 4, num_workers=workers) as loader:
        assert [batch.tolist() for batch in loader] == [[1, 2]]
        samples.append(3)
        assert [batch.tolist() for batch in loader] == [[1, 2, 3]]
        loader.collate_fn = sum
        assert list(loader) == [6]


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_each_copy_of_the_data_set_meets_worker_init_fn_once(persistent):
    class Tagged(Noisy):
        tags = ()

        def __getitem__(self, index):
            info = data.get_worker_info()
            assert info.dataset is self and self.tags == (info.id,) and info.num_workers == 2
            return info.seed - info.id, os.getpid(), self.later.random()

    def tag(number):
        dataset = data.get_worker_info().dataset
        dataset.tags, dataset.later = (*dataset.tags, number), np.random.default_rng()

    def run():
        options = {"num_workers": 2, "worker_init_fn": tag, "persistent_workers": persistent}
        with hr.DataLoader(Tagged(), None, generator=own(), **options) as loader:
            return [list(zip(*loader, strict=True)) for _ in range(3)]

    first, second = run(), run()
    assert len({seed for seeds, _, _ in first for seed in seeds}) == (1 if persistent else 3)
    assert len({pid for _, pids, _ in first for pid in pids}) <= 2
    noise = [value for _, _, values in first for value in values]
    assert len(set(noise)) == 33 and noise == [value for _, _, values in second for value in values]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        pytest.param({"batch_size": 3, "drop_last": True}, marks=pytest.mark.slow),
        pytest.param({"batch_size": None}, marks=pytest.mark.slow),
    ],
)
def test_replicas_of_a_stream_give_what_torchs_give_with_the_same_draws(options):
    def run(kind):
        seed_all(0)
        loader = kind(Shares(), num_workers=2, **options)
        return plain(next(iter(loader))), epochs(loader), draws()

    assert run(hr.DataLoader) == run(data.DataLoader)


@pytest.mark.slow
def test_replicas_start_side_by_side_and_may_make_generators_as_they_go(tmp_path):
    mark = marker(tmp_path)

    class Meeting(data.IterableDataset):
        def __iter__(self):
            number = data.get_worker_info().id
            assert mark(number)
            eventually(lambda: len(marks(tmp_path)) == 2)
            self.rng = random.Random(number)
            return (self.rng.random() for _ in range(3))

    with hr.DataLoader(Meeting(), None, num_workers=2) as loader:
        assert list(loader) == [rng.random() for rng in [random.Random(0), random.Random(1)] * 3]


@pytest.mark.slow
def test_workers_keep_their_copies_while_nothing_changes():
    class Stamped(Noisy):
        def __setstate__(self, state):
            vars(self).update(state, copied_at=time.monotonic_ns())

        def __getitem__(self, index):
            self.rng.random()
            return self.copied_at

    with hr.DataLoader(Stamped(1), None, num_workers=1) as loader:
        assert len({*loader, *loader, *loader}) == 1


TALLY = collections.Counter()


class InPlace(data.Dataset):
    """It changes what it holds, which does no harm in workers that last for one epoch."""

    def __init__(self, part):
        self.part, self.rows = part, [{"label": index} for index in range(6)]
        self.array, self.tensor = np.ones((6, 10_000)), torch.ones(6, 10_000)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if self.part == "global":
            TALLY[index] += 1
        elif self.part == "rows":
            self.rows[index]["label"] -= 1
        else:
            getattr(self, self.part)[index] /= 2
        return self.rows[index], self.array[index, 0], self.tensor[index, 0], TALLY[index]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_what_a_data_set_changes_in_place_lasts_as_long_as_in_torchs_workers(options):
    def run(kind):
        loader, seen = kind(dataset := InPlace(None), 2, **options), []
        for dataset.part in ["rows"] if loader.persistent_workers else ["rows", "array", "tensor", "global"]:
            seen.append(epochs(loader, 4))
        return seen

    assert run(hr.DataLoader) == run(data.DataLoader)


@pytest.mark.slow
def test_a_replica_that_keeps_dying_ends_and_the_others_go_on():
    class Fatal(data.IterableDataset):
        def __iter__(self):
            yield (number := data.get_worker_info().id)
            yield from [2, 3] if number else os._exit(1)

    with hr.DataLoader(Fatal(), None, num_workers=2) as loader:
        batches = iter(loader)
        assert [next(batches), next(batches)] == [0, 1]
        with pytest.raises(hr.SampleError, match="batch 1 of worker 0"):
            next(batches)
        assert list(batches) == [2, 3]


@pytest.mark.slow
def test_a_persistent_replica_keeps_its_state_and_draws_anew():
    def run(kind):
        loader = kind(Shares(), None, num_workers=2, persistent_workers=True)
        return [list(loader) for _ in range(3)]

    ours, theirs = run(hr.DataLoader), run(data.DataLoader)
    assert [[item for item, _ in epoch] for epoch in ours] == [[item for item, _ in each] for each in theirs]
    assert len({noise[0].item() for epoch in ours for _, noise in epoch}) == 33


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 4, "drop_last": True}])
def test_a_stream_without_workers_leaves_the_callers_generators_alone(options):
    def run(kind):
        return [[items.tolist() for items, _ in loader] for loader in [kind(Shares(), **options)] * 2]

    assert run(hr.DataLoader) == run(data.DataLoader)
    seed_all(0)
    expected = draws()
    seed_all(0)
    first, second = epochs(hr.DataLoader(Shares(), generator=own(), **options))
    assert draws() == expected and first != second


class Picky(Exception):
    def __init__(self, reason, code):
        super().__init__(reason, code)
        self.code = code


class Faulty(Noisy):
    def __init__(self, error):
        self.size, self.error = 6, error

    def __getitem__(self, index):
        if index == 3:
            raise self.error
        return index


@pytest.mark.parametrize(
    ("error", "workers"),
    [
        *((error, 0) for error in [KeyError("a"), FileNotFoundError(2, "gone", "a.png"), Picky("bad", 7)]),
        (UnicodeDecodeError("utf-8", b"a", 0, 1, "bad"), 0),
        pytest.param(FileNotFoundError(2, "gone", "a.png"), 1, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_a_bad_sample_is_named_and_the_loop_can_go_on(error, workers):
    with hr.DataLoader(data.Subset(Faulty(error), range(6)), 2, num_workers=workers) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1]
        with pytest.raises(type(error), match=r"^sample 3: __getitem__ failed") as caught:
            next(batches)
        assert [batch.tolist() for batch in batches] == [[4, 5]]
    raised = caught.value
    assert isinstance(raised, hr.SampleError) and raised.key == pickle.loads(pickle.dumps(raised)).key == 3
    assert str(raised.__cause__) == str(error)
    assert all(getattr(raised, name, 0) == getattr(error, name, 0) for name in ("errno", "code"))


def test_a_stop_iteration_in_a_sample_does_not_end_the_epoch():
    with pytest.raises(hr.SampleError, match="sample 3"):
        list(hr.DataLoader(Faulty(StopIteration())))


def test_a_batch_that_cannot_be_collated_is_named():
    with pytest.raises(RuntimeError, match=r"samples \[2, 3\]: collate_fn failed"):
        list(hr.DataLoader([torch.zeros(max(n, 2)) for n in range(4)], 2))


def test_what_cannot_be_sent_is_explained_in_a_dataloaders_terms():
    with pytest.raises(hr.Error, match=r"^the data set or collate_fn cannot be sent.* num_workers=0"):
        list(hr.DataLoader([(item for item in ())], num_workers=1))


def test_a_bad_item_of_a_stream_is_named():
    class Failing(data.IterableDataset):
        def __iter__(self):
            return (1 / (3 - n) for n in range(6))

    with pytest.raises(ZeroDivisionError, match="sample 3: __iter__ failed"):
        list(hr.DataLoader(Failing(), 2))


@pytest.mark.slow
def test_an_error_of_worker_init_fn_is_blamed_on_no_sample():
    loader = hr.DataLoader(range(3), num_workers=1, worker_init_fn=lambda number: 1 / number)
    with loader, pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert not isinstance(caught.value, hr.SampleError)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Noisy, Shares])
def test_a_killed_worker_changes_nothing(kind, tmp_path):
    first_time = marker(tmp_path)

    def collate(samples):
        if samples[0][0] == target and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return data.default_collate(samples)

    def run():
        with hr.DataLoader(kind(), 2, num_workers=1, collate_fn=collate, generator=own()) as loader:
            return list(loader)

    target = None
    expected = run()
    target = int(expected[3][0][0])
    assert plain(run()) == plain(expected) and not first_time("killed")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dies", "hangs"])
def test_a_batch_that_keeps_costing_workers_is_named_and_the_loop_can_go_on(how):
    class Fatal(Noisy):
        def __getitem__(self, index):
            if index == 3:
                os._exit(1) if how == "dies" else time.sleep(600)
            return index

    with hr.DataLoader(Fatal(6), 2, num_workers=1, timeout=2 * (how == "hangs")) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1]
        with pytest.raises(RuntimeError, match=r"samples \[2, 3\]") as caught:
            next(batches)
        assert isinstance(caught.value, hr.SampleError)
        assert [batch.tolist() for batch in batches] == [[4, 5]]


def stored(state):
    """It goes through JSON, and through torch's safe loading."""
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True) == state
    return json.loads(json.dumps(state))


def unbroken(loader, count=3, step=bool):
    """What follows each state: the rest of its epoch, and the later ones."""
    seen, states = [], [(0, stored(loader.state_dict()))]
    for _ in range(count):
        for batch in loader:
            seen.append((plain(batch), step()))
            states.append((len(seen), stored(loader.state_dict())))
        seen.append("end")
        states.append((len(seen), stored(loader.state_dict())))
    return [(state, seen[start:]) for start, state in states[:-1]]


def resumed(loader, state, count=3, step=bool):
    seed_all(99)
    loader.load_state_dict(state)
    seen = []
    for _ in range(state["epoch"], count):
        seen += [*((plain(batch), step()) for batch in loader), "end"]
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("order", [*ORDERS, "holding"])
@pytest.mark.parametrize("size", [None, 3])
def test_it_resumes_at_every_batch(order, size):
    def make():
        options = {"sampler": Holding(7)} if order == "holding" else ORDERS[order](7)
        return hr.DataLoader(Noisy(7), size, **options)

    for state, rest in unbroken(make())[:: 9 if order == "replacement" else 1]:
        assert resumed(make(), state) == rest


def test_later_epochs_are_the_same_though_the_loop_draws_too():
    def dropout():
        return torch.rand(()).item()

    for state, rest in unbroken(hr.DataLoader(Noisy(), 3, shuffle=True), step=dropout):
        assert resumed(hr.DataLoader(Noisy(), 3, shuffle=True), state, step=dropout) == rest


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["generator", *(pytest.param(order, marks=pytest.mark.slow) for order in ("shuffle", "lazy"))]
)
def test_it_resumes_at_any_worker_count(order):
    def make(workers):
        return hr.DataLoader(Noisy(), 2, num_workers=workers, **ORDERS[order](11))

    with make(2) as loader:
        for state, rest in unbroken(loader, 2):
            assert resumed(make(0), state, 2) == rest
        for state, rest in unbroken(make(0), 2):
            assert resumed(loader, state, 2) == rest


@pytest.mark.slow
def test_persistent_workers_resume():
    def make():
        return hr.DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True)

    with make() as first, make() as second:
        for state, rest in unbroken(first)[::-1]:
            assert resumed(second, state) == rest


@pytest.mark.parametrize("workers", WORKERS)
def test_a_stream_resumes_at_every_batch(workers):
    with hr.DataLoader(Shares(), 2, num_workers=workers) as first:
        second = hr.DataLoader(Shares(), 2, num_workers=workers)
        for state, rest in unbroken(first):
            assert resumed(second if workers else hr.DataLoader(Shares(), 2), state) == rest


def state_after(loader, batches):
    collections.deque(itertools.islice(loader, batches))
    return stored(loader.state_dict())


def on_rank(rank, seed=0):
    seed_all(seed)
    return hr.DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, rank))


def test_rank_0s_state_restores_the_others_and_the_samplers_epoch():
    (first := on_rank(0)).sampler.set_epoch(4)
    state = state_after(first, 1)
    (second := on_rank(1)).sampler.set_epoch(4)
    expected = epochs(second)
    (third := on_rank(1)).load_state_dict(state)
    assert epochs(third) == [expected[0][1:], expected[1]]


def test_ranks_that_were_seeded_apart_stay_apart():
    state = state_after(on_rank(0), 1)
    loader = on_rank(1, seed=1)
    before = torch.get_rng_state()
    loader.load_state_dict(state)
    assert len(list(loader)) == 2 and torch.equal(before, torch.get_rng_state())


def test_another_ranks_state_is_refused_if_this_ones_order_came_of_its_own_seed():
    def make(rank):
        seed_all(rank)
        sampler = Eager(8)
        sampler.rank = rank
        return hr.DataLoader(range(8), sampler=sampler)

    state = state_after(make(0), 2)
    (loader := make(1)).load_state_dict(state)
    with pytest.raises(ValueError, match="another rank"):
        list(loader)


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("shuffler", [None, "global", "held"])
def test_another_ranks_state_resumes_a_stream_unless_it_drew_from_its_own_seed(shuffler, apart):
    class Share(data.IterableDataset):
        def __init__(self, rank):
            seed_all(rank * apart)
            self.rank, self.rng = rank, random.Random(rank * apart)

        def __iter__(self):
            items = list(range(self.rank, 20, 2))
            if shuffler:
                (self.rng if shuffler == "held" else random).shuffle(items)
            return iter(items)

    def in_second_epoch(rank):
        list(loader := hr.DataLoader(Share(rank), None))
        collections.deque(itertools.islice(batches := iter(loader), 3))
        return loader.state_dict(), list(batches)

    (state, _), (_, rest) = map(in_second_epoch, range(2))
    (loader := hr.DataLoader(Share(1), None)).load_state_dict(state)
    with pytest.raises(ValueError, match="another rank") if shuffler and apart else nullcontext():
        assert list(loader) == rest


@pytest.mark.parametrize(("epoch", "batches"), [(4, 2), (5, 3)])
def test_naming_a_later_epoch_leaves_the_restored_one(epoch, batches):
    (first := on_rank(0)).sampler.set_epoch(4)
    (second := on_rank(0)).load_state_dict(state_after(first, 1))
    second.sampler.set_epoch(epoch)
    assert len(list(second)) == batches


def test_a_restored_state_outlasts_a_spare_iterator_and_reaches_a_loop_under_way():
    state = state_after(hr.DataLoader(range(4), None), 2)
    (loader := hr.DataLoader(range(4), None)).load_state_dict(state)
    iter(loader)
    assert loader.state_dict() == state
    batches = iter(loader)
    assert next(batches) == 2
    loader.load_state_dict(state)
    assert list(batches) == [2, 3]


@pytest.mark.parametrize(
    "other",
    [
        lambda: hr.DataLoader(range(9), 2, shuffle=True),
        lambda: hr.DataLoader(range(8), 4, shuffle=True),
        lambda: hr.DataLoader(range(8), 2),
        lambda: hr.DataLoader(Shares(8), 2),
    ],
)
def test_the_state_of_another_loader_is_refused(other):
    state = state_after(hr.DataLoader(range(8), 2, shuffle=True), 1)
    with pytest.raises(ValueError, match="does not fit"):
        other().load_state_dict(state)


@pytest.mark.parametrize(
    "damage", [{"version": 2}, {"epoch": -1}, {"now": None}, {"place": {}}, {"seed": "1"}, None], ids=str
)
def test_a_damaged_state_is_refused(damage):
    loader = hr.DataLoader(range(8), 2)
    with pytest.raises(ValueError, match="state"):
        loader.load_state_dict(damage and state_after(loader, 1) | damage)


@pytest.mark.parametrize("inner", [0, 1, 3, None])
def test_a_loop_inside_another_leaves_it_the_state(inner):
    loader, seen = hr.DataLoader(range(9), None, shuffle=True), []
    for index in loader:
        seen.append(index)
        if len(seen) == (1 if inner == 1 else 4):
            list(itertools.islice(loader, inner))
            state, taken = stored(loader.state_dict()), len(seen)
    assert resumed(hr.DataLoader(range(9), None, shuffle=True), state, 1) == [
        *((plain(index), False) for index in seen[taken:]),
        "end",
    ]


def test_an_iterator_left_over_from_a_look_or_an_error_does_not_hold_the_state():
    loader = hr.DataLoader(dataset := Faulty(KeyError()), sampler=(indices := [0, 1, 2, 3]))
    next(look := iter(loader))
    assert state_after(loader, 2)["epoch"] == 1
    with pytest.raises(KeyError) as caught:
        list(loader)
    indices.pop()
    assert state_after(loader, None)["place"] is None and look and caught.value.__cause__ is dataset.error


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_a_samplers_epoch_may_have_any_name_and_start_anywhere(first):
    class Named(Counting):
        turn = 0

        def __iter__(self):
            self.loops += 1
            return iter(np.random.default_rng([self.loops, self.turn]).permutation(self.size))

    def rest(loader, start):
        for loader.sampler.turn in range(start, 3):
            yield from ((loader.sampler.turn, index, stored(loader.state_dict())) for index in loader)

    whole = list(rest(hr.DataLoader(range(4), None, sampler=Named(4)), first))
    for done, (turn, _, state) in enumerate(whole, 1):
        (loader := hr.DataLoader(range(4), None, sampler=Named(4))).load_state_dict(state)
        assert [step[:2] for step in rest(loader, turn)] == [step[:2] for step in whole[done:]]


@pytest.mark.parametrize("collate", [None, lambda samples: types.SimpleNamespace(rows=np.array(samples))])
def test_a_stream_that_starts_alike_and_then_differs_is_refused(collate):
    class Files(data.IterableDataset):
        def __init__(self, order):
            self.order = order

        def __iter__(self):
            return ((file, line) for file in self.order for line in range(6))

    (loader := hr.DataLoader(Files("acb"), 2, collate_fn=collate)).load_state_dict(
        state_after(hr.DataLoader(Files("abc"), 2, collate_fn=collate), 5)
    )
    with pytest.raises(ValueError, match="another batch"):
        list(loader)


def test_an_order_that_cannot_be_repeated_is_refused():
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(99).tolist())

    for make in [lambda: hr.DataLoader(Unseeded(), 9), lambda: hr.DataLoader(Table(), 9, sampler=Unseeded())]:
        (loader := make()).load_state_dict(state_after(make(), 2))
        with pytest.raises(ValueError, match=r"another batch|does not repeat"):
            list(loader)


def test_a_streams_position_needs_the_same_replicas_and_as_much_data():
    class Prefix(data.IterableDataset):
        def __init__(self, items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    state = state_after(hr.DataLoader(Prefix(range(9))), 5)
    with pytest.raises(ValueError, match="num_workers"):
        hr.DataLoader(Prefix(range(9)), num_workers=2).load_state_dict(state)
    (loader := hr.DataLoader(Prefix(range(3)))).load_state_dict(state)
    with pytest.raises(ValueError, match="ended before"):
        list(loader)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_goes_on_as_the_original_does(clone, workers):
    with hr.DataLoader(Noisy(), 4, shuffle=True, generator=own(), num_workers=workers) as loader:
        next(iter(loader))
        with clone(loader) as other:
            assert epochs(other) == epochs(loader)


@pytest.mark.slow
def test_collate_fn_may_be_a_method_of_what_holds_the_loop():
    class Trainer:
        def collate(self, samples):
            return sum(samples)

    trainer = Trainer()
    with hr.DataLoader(range(4), 2, collate_fn=trainer.collate, num_workers=1) as trainer.loader:
        trainer.batches = iter(trainer.loader)
        assert list(trainer.batches) == [1, 5]
    with pytest.raises(hr.Error, match="copy of a loader's iterator"):
        next(copy.deepcopy(trainer).batches)


def test_a_subclass_that_asks_for_torchs_iterator_gets_ours():
    loader = hr.DataLoader(range(4), 2)
    assert len(list(loader._get_iterator())) == 2 and loader.stats().stages[0].items == 4


def test_a_subclass_can_wrap_the_batches():
    class Doubling(hr.DataLoader):
        def __init__(self, dataset, factor, **options):
            super().__init__(dataset, **options)
            self.factor = factor

        def __iter__(self):
            return (self.factor * batch for batch in super().__iter__())

    loader = Doubling(range(3), 2, batch_size=None)
    loader.load_state_dict(state_after(loader, 1))
    assert list(loader) == [2, 4]


@pytest.mark.parametrize("workers", WORKERS)
def test_async_for_gives_the_same_batches_and_survives_cancellation(workers):
    async def run():
        async with hr.DataLoader(Noisy(), 3, generator=own(), num_workers=workers) as loader:
            first, second, batches = [plain(batch) async for batch in loader], [], aiter(loader)
            while len(second) < len(first):
                impatient = asyncio.ensure_future(anext(batches))
                await asyncio.sleep(0)
                second.append(plain(await (anext(batches) if await cancelled(impatient) else impatient)))
            return [first, second]

    async def cancelled(task):
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(run()) == epochs(hr.DataLoader(Noisy(), 3, generator=own()))


@pytest.mark.slow
@pytest.mark.parametrize("closed", [False, True])
def test_closing_or_dropping_it_leaves_nothing(closed):
    with leaving_nothing():
        loader = hr.DataLoader(range(99), 2, num_workers=1)
        with loader if closed else nullcontext():
            assert next(iter(loader)).tolist() == [0, 1]
        if not closed:
            del loader


def test_a_closed_loader_says_so_and_keeps_its_state():
    with hr.DataLoader(range(4)) as loader:
        next(batches := iter(loader))
    for read in (lambda: next(batches), lambda: iter(loader)):
        with pytest.raises(hr.Error, match="closed"):
            read()
    assert loader.state_dict()["place"]["delivered"] == 1


@pytest.mark.parametrize("workers", WORKERS)
def test_stats_count_the_samples(workers):
    with hr.DataLoader(Noisy(), 3, num_workers=workers) as loader:
        epochs(loader)
        stats = loader.stats()
    assert [(stage.name, stage.items) for stage in stats.stages] == [("__getitem__", 22), ("collate_fn", 22)]
    assert stats.advice and all(stage.busy_seconds > 0 for stage in stats.stages)


@pytest.mark.slow
def test_stats_count_replaced_workers_and_ready_batches(tmp_path):
    first_time = marker(tmp_path)

    def collate(samples):
        if first_time("death"):
            os.kill(os.getpid(), signal.SIGKILL)
        return samples

    with hr.DataLoader(range(4), 2, num_workers=1, collate_fn=collate) as loader:
        batches = iter(loader)
        assert next(batches) == [0, 1]
        eventually(lambda: loader.stats().stages[-1].depth == 1)
        assert list(batches) == [[2, 3]] and len(list(loader)) == 2
        assert loader.stats().replaced_workers == 1


@pytest.mark.parametrize("workers", WORKERS)
def test_advice_names_a_dataloaders_options(workers):
    with hr.DataLoader([0.02] * 12, None, collate_fn=time.sleep, num_workers=workers) as loader:
        epochs(loader)
    assert "num_workers" in loader.stats().advice


@pytest.mark.parametrize("workers", WORKERS)
def test_pin_memory_pins_where_there_is_a_gpu(workers, monkeypatch):
    class Pinnable(list):
        def pin_memory(self):
            return "pinned", *self

    with hr.DataLoader(range(2), 2, collate_fn=Pinnable, pin_memory=True, num_workers=workers) as loader:
        if not torch.cuda.is_available():
            assert list(loader) == [[0, 1]]
            monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
            monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
            monkeypatch.setattr(torch.cuda, "device", nullcontext)
        assert list(loader) == [("pinned", 0, 1)]


def test_data_pipes_are_refused():
    with pytest.raises(ValueError, match="DataPipes"):
        iter(hr.DataLoader(data.datapipes.iter.IterableWrapper(range(3))))
