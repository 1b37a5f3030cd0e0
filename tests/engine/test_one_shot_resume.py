"""Over a one-shot stream, a state and the undelivered items are the remaining work, or it is refused."""

import asyncio
import json
import logging
import random
from collections import Counter

import pytest

import headrace as hr

COUNT = 14


class Pack:
    """Rows of three numbers. It carries the rest of an item over to the next row."""

    def __init__(self):
        self.held = []

    async def __call__(self, items):
        async for item in items:
            self.held += item
            while len(self.held) >= 3:
                row, self.held = self.held[:3], self.held[3:]
                yield tuple(row)
        if self.held:
            row, self.held = self.held, []
            yield tuple(row)

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


async def pack_without_state(items):
    async for row in Pack()(items):
        yield row


async def copying(items):
    async for item in items:
        yield (*item,)


async def sieve(items):
    async for item in items:
        if item[0] % 7 != 3:
            yield item


async def odd_ones_late(items):
    held = []
    async for item in items:
        held.append(item)
        if item[0] % 2 == 0:
            yield held.pop()
        elif len(held) > 2:
            yield held.pop(0)
    for item in held:
        yield item


async def keep(item):
    return item[0] % 5 != 1


async def copies(item):
    return [tuple(3 * n + at for n in item) for at in range((item[0] + 2) % 4)]


async def fragile(item):
    return item if item[0] % 6 != 2 else 1 / 0


async def uneven(item):
    for _ in range(item[0] * 7 % 5 * 6):
        await asyncio.sleep(0)
    return item


async def chained(rows):
    return sum(rows, ())


STEPS = {
    "filter": lambda pipe: pipe.filter(keep),
    "flat_map": lambda pipe: pipe.flat_map(copies),
    "take": lambda pipe: pipe.take(7),
    "skip": lambda pipe: pipe.skip(2),
    "shard": lambda pipe: pipe.shard(1, 2, last="keep"),
    "state": lambda pipe: pipe.stage(Pack()),
    "copying": lambda pipe: pipe.stage(copying),
    "sieve": lambda pipe: pipe.stage(sieve),
    "late": lambda pipe: pipe.stage(odd_ones_late),
    "forgetful": lambda pipe: pipe.stage(pack_without_state),
    "shuffle": lambda pipe: pipe.shuffle(3),
    "batch": lambda pipe: pipe.batch(2, collate=list).map(chained),
    "unordered": lambda pipe: pipe.map(uneven, ordered=False),
    "bad": lambda pipe: pipe.map(fragile),
    "mix": lambda pipe: hr.mix([pipe, hr.Pipeline([(n,) for n in range(100, 106)])], [2, 1], until="all"),
    "concat": lambda pipe: hr.concat([hr.Pipeline([(200,), (202,), (203,)]), pipe]),
}
REMEMBERING = {"late", "forgetful"}  # These stages have no state, and need one.
REORDERING = {"shuffle", "unordered", "late", "mix"}
GROUPING = {"state", "forgetful", "batch"}
CHOOSING = {"take", "skip", "shard"}
BY_VALUE = {"filter", "flat_map", "sieve", "bad"}


def build(names, stream):
    pipe = hr.Pipeline(stream)
    for name in names:
        pipe = STEPS[name](pipe)
    return pipe


def is_comparable(names):
    """Whether every order of the items gives the same numbers, or as many where steps choose by position."""
    reordered = [at for at, name in enumerate(names) if name in REORDERING]
    later = names[reordered[0] :] if reordered else []
    first = next((at for at, name in enumerate(later) if name in GROUPING | CHOOSING), len(later))
    rest = set(later[first + 1 :])
    regrouped = set(later) & GROUPING and set(later) & CHOOSING
    uneven_sizes = set(later) & CHOOSING and set(names) & GROUPING
    failing_batches = "batch" in names and "bad" in names and set(later) & (GROUPING | CHOOSING)
    return not (rest & BY_VALUE or regrouped or uneven_sizes or failing_batches)


def outcome(names, items):
    """What two runs must agree on."""
    if not (reordered := [at for at, name in enumerate(names) if name in REORDERING]):
        return items
    numbers = [n for item in items for n in item]
    return len(numbers) if set(names[reordered[0] :]) & CHOOSING else Counter(numbers)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def read(names, stream, count, state, rng, **options):
    """Up to `count` items and the state after them, which is taken before, during or after the read-ahead."""
    items, when = [], rng.choice(["at once", "later", "closed"])
    async with build(names, stream).open(workers=0, state=state, on_error="skip", **options) as run:
        while len(items) < count and (item := await anext(run, None)) is not None:
            items.append(item)
        await turns(rng.choice([5, 20, 200]) * (when == "later"))
        if REMEMBERING & set(names):
            with pytest.raises(ValueError, match="has no state"):
                run.state_dict()
            return items, None, None
        state = run.state_dict() if when != "closed" else None
        await turns(rng.choice([0, 10, 200]))
    return items, json.loads(json.dumps(state or run.state_dict())), run.undelivered


class Stream:
    def __init__(self, items):
        self.left = list(items)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.left:
            raise StopAsyncIteration
        await turns(self.left[0][0] % 3)
        return self.left.pop(0)


async def refusals(names, seed):
    """Close after every item, and again after the resume. Returns how many were refused, and of how many."""
    rng, source, refused = random.Random(seed), [(n,) for n in range(COUNT)], 0
    whole, _, _ = await read(names, Stream(source), 999, None, rng)
    if REMEMBERING & set(names):  # `read` has checked the refusal.
        return 1, 1
    for done in range(len(whole) + 1):
        stream, items, state = Stream(source), [], None
        # Pack yields new values, so its inputs go on counting.
        options = {"max_ahead": 4000 if "state" in names else 40} if rng.random() < 0.3 else {}
        try:
            for count in (done, rng.randrange(3), 999):
                more, state, undelivered = await read(names, stream, count, state, rng, **options)
                items += more
                stream = stream if rng.random() < 0.5 else Stream(undelivered + stream.left)
        except ValueError as error:
            assert "cannot resume exactly" in str(error), (names, done)
            refused += 1
        else:
            assert outcome(names, items) == outcome(names, whole), (names, seed, done)
    return refused, len(whole) + 1


def recipes(seed, count):
    rng = random.Random(seed)
    while count:
        names = rng.choices(list(STEPS), k=rng.randint(1, 4))
        try:
            asyncio.run(read(names, Stream([(n,) for n in range(COUNT)]), 999, None, rng))
        except (ValueError, ZeroDivisionError, hr.SampleError):  # The order is refused, or a batch is bad.
            continue
        if is_comparable(names):
            count -= 1
            yield names


def may_be_refused(names):
    """A stage that needs a state, or a step that holds a place between two that lose the order."""
    if REMEMBERING & set(names):
        return True
    for at, name in enumerate(names):
        before, later = set(names[:at]), set(names[at + 1 :])
        splits = name in ("batch", "shard", "take") and "flat_map" in later
        counts = name == "state" and later - {"filter", "bad", "batch", "mix", "concat"}
        if (splits or counts) and before & {*REORDERING, "state", "copying", "sieve", "concat"}:
            return True
    return False


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "headrace")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "count"), [(0, 5), pytest.param(1, 90, marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
)
def test_random_recipes_resume_exactly_or_are_refused(seed, count):
    refused = resumes = 0
    for number, names in enumerate(recipes(seed, count)):
        some, tried = asyncio.run(refusals(names, number))
        assert not some or may_be_refused(names), names
        if not REMEMBERING & set(names):
            refused, resumes = refused + some, resumes + tried
    assert refused <= resumes // 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "state flat_map",
        "state bad",
        "state shuffle",
        "take flat_map shuffle",
        "take bad",
        "take skip",
        "copying flat_map unordered",
        "mix sieve",
        "mix batch shuffle",
    ],
)
def test_these_are_never_refused(names):
    assert asyncio.run(refusals(names.split(), 0))[0] == 0


@pytest.mark.parametrize("names", ["mix late", "forgetful shuffle", "late concat"])
def test_these_are_always_refused(names):
    assert asyncio.run(refusals(names.split(), 0)) == (1, 1)
