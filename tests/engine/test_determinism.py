"""Same seed, same batches."""

import asyncio
import math
import random

import numpy as np
import pytest
from running import collect

import headrace as hr
from headrace import formats
from headrace import transforms as T


def epochs_of(length, count, seed=0):
    return np.array(collect(hr.Pipeline(np.arange(length), seed=seed).shuffle().repeat(count).batch(length)))


@pytest.mark.slow
def test_equal_bytes_at_any_worker_count_with_the_global_generators():
    class Noisy:
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return {"image": np.random.randint(256, size=(20, 20, 3), dtype=np.uint8), "a": random.random()}

    def add_noise(sample):
        return {**sample, "b": random.random(), "c": np.random.rand()}

    pipe = hr.Pipeline(Noisy(), seed=3).shuffle().map(add_noise, T.RandomResizedCrop(8), T.RandomFlip())
    pipe = pipe.filter(lambda _: random.random() < 0.9).batch(8).repeat(2)
    runs = [collect(pipe, workers) for workers in (0, 1, 3)]
    as_bytes = [[column.tobytes() for batch in run for column in batch.values()] for run in runs]
    assert as_bytes[0] == as_bytes[1] == as_bytes[2]
    draws = np.concatenate([batch[name] for batch in runs[0] for name in "abc"])
    assert len(set(draws.tolist())) == len(draws) > 100


def test_a_function_that_seldom_draws(pool):
    pipe = hr.Pipeline(range(3000)).map(lambda n: random.random() if n % 1000 == 999 else 0)
    assert collect(pipe, pool) == collect(pipe, 0)


@pytest.mark.slow
def test_equal_draws_from_torch(pool):
    torch = pytest.importorskip("torch")
    pipe = hr.Pipeline(range(20)).map(lambda _: torch.rand(1).item())
    before, draws = torch.get_rng_state(), collect(pipe, 0)
    assert torch.get_rng_state().equal(before)
    assert draws == collect(pipe, pool)
    assert len(set(draws)) == 20


def test_the_callers_generators_are_left_as_they_were():
    def draws_after(work):
        random.seed(1)
        np.random.seed(1)
        work()
        return random.random(), np.random.rand()

    pipe = hr.Pipeline(range(50)).shuffle().map(lambda _: random.random() + np.random.rand())
    assert draws_after(lambda: collect(pipe)) == draws_after(lambda: None)


@pytest.mark.parametrize("concurrency", [None, 1, 3])
@pytest.mark.parametrize("on", ["process", "thread", "loop", "async"])
def test_rng_draws_the_same_everywhere(pool, on, concurrency):
    def draw(_, rng):
        return rng.random()

    async def draw_later(_, rng):
        return rng.random()

    pipe = hr.Pipeline(range(40), seed=2).shuffle().repeat(2)
    fn, on = (draw_later, None) if on == "async" else (draw, on)
    draws = collect(pipe.map(fn, on=on, concurrency=concurrency, rng=True), pool)
    assert draws == collect(pipe.map(draw, rng=True))
    assert len(set(draws)) == 80


def test_draws_belong_to_the_sample_the_occurrence_and_the_operation():
    def draws(pipe):
        return collect(pipe.map(lambda n, rng: (n, rng.random()), rng=True))

    pipe = hr.Pipeline(range(10))
    plain = draws(pipe)
    assert sorted(draws(pipe.shuffle())) == plain
    assert draws(pipe.shard(1, 2)) == plain[1::2]
    first, again = draws(pipe.sample([4, 4]))
    assert first == plain[4] != again
    assert all(
        earlier != later
        for (_, earlier), later in draws(pipe.map(lambda n, rng: (n, rng.random()), rng=True))
    )


def test_no_epoch_of_any_seed_replays_another():
    assert len({tuple(order) for seed in range(4) for order in epochs_of(20, 4, seed)}) == 16
    assert len({tuple(order) for seed in range(4) for order in epochs_of(300, 4, seed)}) == 16
    pipes = [
        hr.Pipeline([0], seed=seed).repeat(4).map(lambda _, rng: rng.random(), rng=True) for seed in range(4)
    ]
    assert len({draw for pipe in pipes for draw in collect(pipe)}) == 16


def is_even(counts):
    """Pearson's statistic is within five deviations of its mean."""
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), counts.size - 1
    return abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("length", [2, 3, 5])
def test_every_permutation_of_a_few_is_as_likely(length):
    counts = np.unique(epochs_of(length, 3000), axis=0, return_counts=True)[1]
    assert len(counts) == math.factorial(length)
    assert is_even(counts)


@pytest.mark.parametrize("length", [31, 256, 257, 291])
def test_places_and_neighbours_are_even(length):
    orders = epochs_of(length, 1500)
    assert (np.sort(orders) == np.arange(length)).all()
    assert is_even(np.bincount((orders * length + np.arange(length)).ravel(), minlength=length**2))
    for distance in (1, 17):  # Next in a row, and next in a column, of the permutation's grid.
        gaps = (orders[:, distance:] - orders[:, :-distance]) % length
        assert is_even(np.bincount(gaps.ravel())[1:])


@pytest.mark.parametrize("per_class", [13, 50, 5000])
def test_a_set_sorted_by_class_is_mixed_from_the_first_batch(per_class):
    source = formats.Arrays(label=np.arange(20).repeat(per_class))
    for seed in range(5):
        [batch] = collect(hr.Pipeline(source, seed=seed).shuffle().batch(256).take(1))
        assert len(set(batch["label"])) >= 19


def test_orders_and_draws_are_pinned():
    # Saved states depend on these. To change one is to change the state's format version.
    assert epochs_of(10, 2).ravel().tolist() == [5, 0, 9, 6, 3, 4, 2, 1, 7, 8, 5, 3, 7, 4, 2, 0, 1, 9, 6, 8]
    assert collect(hr.Pipeline(range(10**9), seed=7).shuffle().take(5)) == [
        708615259,
        178680661,
        447156436,
        338850785,
        767263130,
    ]
    assert collect(hr.Pipeline(range(10)).shuffle(4)) == [0, 2, 1, 5, 6, 8, 4, 9, 7, 3]
    assert collect(
        hr.Pipeline(range(3)).map(lambda _, rng: rng.bit_generator.random_raw() % 1000, rng=True)
    ) == [228, 754, 743]


def test_a_function_that_draws_and_puts_the_generator_back_is_seeded(pool):
    def peek(_):
        state, value = random.getstate(), random.random()
        random.setstate(state)
        return value

    with hr.Pipeline(range(20_000)).map(peek).open(workers=pool) as run:
        values = list(run)
    with hr.Pipeline(range(20_000)).map(lambda _: random.random()).open(workers=0) as run:
        assert values == list(run)


@pytest.mark.slow
def test_a_quick_function_that_seldom_draws_gives_the_same_at_any_worker_count(pool):
    pipe = (
        hr.Pipeline(range(200_000)).map(lambda i: random.random() if i % 50_000 == 49_999 else 0.0).batch(500)
    )
    with pipe.open(workers=pool) as run, pipe.skip(99).take(1).open(workers=0) as part:
        values = np.concatenate(list(run))
        assert values[49_999] == next(part)[-1]
    assert len(set(values.tolist())) == 5


GENERATORS = {
    "Generator": (lambda: np.random.default_rng(), lambda rng: rng.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox()), lambda rng: rng.random()),
    "RandomState": (lambda: np.random.RandomState(), lambda rng: rng.randn()),
    "Random": (lambda: random.Random(), lambda rng: rng.gauss()),
    "a bound method": (lambda: random.Random().random, lambda draw: draw()),
    "the global one's method": (lambda: random.uniform, lambda draw: draw(0, 1)),
    "torch": (
        lambda: pytest.importorskip("torch").Generator(),
        lambda rng: __import__("torch").rand(1, generator=rng, dtype=float).item(),
    ),
}


class Augment:
    def __init__(self, make, draw):
        self.parts, self.draw = [{"rng": make()}, {"rng": make()}], draw

    def __call__(self, _):
        return tuple(self.draw(part["rng"]) for part in self.parts)


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_held_generators_are_seeded_for_each_sample(pool, name):
    def pipe(**options):
        return hr.Pipeline(range(60)).map(Augment(*GENERATORS[name]), **options).repeat(2)

    draws = collect(pipe(), 0)
    assert len({draw for pair in draws for draw in pair}) == 240
    assert collect(pipe(), pool) == draws
    assert collect(pipe().skip(70), pool) == draws[70:]
    if "global" not in name:
        assert collect(pipe(on="thread", concurrency=3)) == collect(pipe(on="loop")) == draws


def test_a_held_generator_is_a_tasks_own_across_its_waits_and_is_left_as_it_was():
    rng = np.random.default_rng(1)

    async def waiting(number):
        first = rng.random()
        await asyncio.sleep(0.001 * (number % 3))
        return first, rng.random()

    pipe = hr.Pipeline(range(40))
    assert collect(pipe.map(waiting)) == collect(pipe.map(lambda _: (rng.random(), rng.random())))
    assert rng.random() == np.random.default_rng(1).random()


def test_a_generator_that_is_made_on_first_use_is_seeded(pool):
    class Lazy:
        rng = None

        def __call__(self, sample):
            self.rng = self.rng or np.random.default_rng()
            sample["x"] += self.rng.random()
            return sample["x"].item()

    def pipe():
        return hr.Pipeline([{"x": np.zeros(1)}] * 50).map(Lazy())

    assert collect(pipe(), pool) == collect(pipe(), 0)
    assert max(collect(pipe(), pool)) < 1


@pytest.mark.slow
def test_a_quick_function_that_seldom_draws_from_its_own_generator(pool):
    rng = random.Random()
    pipe = hr.Pipeline(range(100_000)).map(lambda n: rng.random() if n % 50_000 == 49_999 else 0.0).batch(500)
    assert np.array_equal(collect(pipe, pool), collect(pipe, 0))


def test_a_collate_function_that_draws_is_seeded_after_a_stream(pool):
    pipe = hr.Pipeline(lambda: range(20)).batch(2, collate=lambda _: random.random())
    assert collect(pipe, pool) == collect(pipe, 0)
    assert len(set(collect(pipe, pool))) == 10
