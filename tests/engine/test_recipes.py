"""Random recipes, against an interpreter over lists."""

import asyncio
import functools
import itertools
import json
import re
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.transforms.random import derive, salt_of

ENDLESS = 40  # Epochs that the interpreter takes for an endless repeat. A `take` always follows.
LASTS = st.sampled_from(["keep", "drop", "pad"])
PLACES = st.sampled_from(["process", "thread", "loop"])
UNCOUNTED = ("filter", "flat_map", "stage", "pack", "bucket")  # A pipeline has no length after these.
ARGUMENTS = {
    "stage": st.tuples(st.booleans()),
    "pack": st.tuples(st.integers(2, 7), st.sampled_from(["best_fit", "concat"]), st.integers(1, 6)),
    "bucket": st.tuples(st.integers(1, 12), st.integers(1, 6)),
}


class Item(NamedTuple):
    value: object
    ids: list
    mask: list
    epoch: int


def functions():
    """Made here so that they travel to the workers by value."""

    def plain(value):
        return [plain(part) for part in value] if np.iterable(value) else int(value)

    def flat(value):
        return [leaf for part in value for leaf in flat(part)] if isinstance(value, list) else [value]

    def total(value):
        return sum(flat(plain(value)))

    def triple(value):
        return total(value) * 3 + 1

    def jitter(value, rng):
        return total(value) * 2 + int(rng.integers(1000))

    def keep(value):
        return total(value) % 3 != 1

    def spread(value):
        return [total(value) + extra for extra in range(total(value) % 4)]

    def fragile(value):
        if value % 5 in (3, 4):
            raise OSError(f"cannot read {value}")
        return value

    def tokenize(value):
        return np.full(total(value) % 6, total(value) % 1000 + 1)

    def checksum(tokens):
        return sum(at * token for at, token in enumerate(flat(plain(tokens["input_ids"])), 1))

    return plain, flat, total, triple, jitter, keep, spread, fragile, tokenize, checksum


plain, flat, total, triple, jitter, keep, spread, fragile, tokenize, checksum = functions()


async def running_sum(items):
    so_far = 0
    async for item in items:
        so_far += total(item)
        if so_far % 5:
            yield so_far


class RunningSum:
    so_far = 0

    async def __call__(self, items):
        async for item in items:
            self.so_far += total(item)
            if self.so_far % 5:
                yield self.so_far

    def state_dict(self):
        return {"so_far": self.so_far}

    def load_state_dict(self, state):
        self.so_far = state["so_far"]


@pytest.fixture(autouse=True, scope="module")
def checkpoint_before_every_item():
    """Otherwise a state depends on when the engine found time for a checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.ops.stage._LEAST_PAUSE", 0)
        patch.setattr("headrace.ops.stage._PAUSE_PER_SECOND", 0)
        patch.setattr("headrace.ops.shuffle._LEAST_STRIDE", 1)  # So that even these few items have marks.
        yield


def build(kind, length, steps, first=None):
    async def asynchronous():
        for value in range(length):
            yield value

    sources = {"range": range(length), "list": list(range(length)), "array": np.arange(length)}
    pipe = hr.Pipeline(
        {**sources, "stream": lambda: range(length), "async": asynchronous}.get(kind, kind), seed=5
    )
    pipe = pipe.map(first, on="thread") if first else pipe
    for name, *arguments in steps:
        match name, *arguments:
            case (("map" | "filter" | "flat_map"), on):
                pipe = getattr(pipe, name)({"map": triple, "filter": keep, "flat_map": spread}[name], on=on)
            case "jitter", on:
                pipe = pipe.map(jitter, on=on, rng=True)
            case "stage", has_state:
                pipe = pipe.stage(RunningSum() if has_state else running_sum)
            case (("shard" | "batch"), *sizes, last):
                pipe = getattr(pipe, name)(*sizes, last=last)
            case "pack", size, how, window:
                pipe = pipe.map(tokenize, on="thread").pack(size, how=how, window=window)
                pipe = pipe.map(checksum, on="thread")
            case "bucket", budget, window:
                pipe = (
                    pipe.map(tokenize, on="thread").bucket(budget, window=window).map(checksum, on="thread")
                )
            case "gather", size, last:
                pipe = pipe.batch(size, last=last, collate=list)
            case _:
                pipe = getattr(pipe, name)(*arguments)
    return pipe


def masked(item):
    return item._replace(mask=(np.array(item.mask) & False).tolist())


def interpret(length, steps, epoch=0):
    if not steps:
        return [Item(index, index, True, epoch) for index in range(length)]
    *earlier, step = steps
    if step[0] == "repeat":
        count = ENDLESS if step[1] is None else step[1]
        first, items = epoch * (step[1] or 1_000_000), []
        for number in range(count):
            items += interpret(length, earlier, first + number)
        return items
    items = interpret(length, earlier, epoch)
    match step:
        case "take", count:
            return items[:count]
        case "skip", count:
            return items[count:]
        case "sample", indices:
            return [items[index] for index in indices]
        case "map", _:
            return [item._replace(value=triple(item.value)) for item in items]
        case "filter", _:
            return [item for item in items if keep(item.value)]
        case "flat_map", _:
            items = real(items) if is_batched(earlier) else items
            return [Item(value, *first_row(item)) for item in items for value in spread(item.value)]
        case "stage", _:
            items = real(items)
            totals = itertools.accumulate(total(item.value) for item in items)
            sums = [(value, item.epoch) for value, item in zip(totals, items, strict=True) if value % 5]
            return [Item(value, index, True, epoch) for index, (value, epoch) in enumerate(sums)]
        case "pack", size, how, window:
            rows = packed(
                [item._replace(value=tokenize(item.value)) for item in real(items)], size, how, window
            )
            return [Item(padded([row], size), index, True, epoch) for index, (row, epoch) in enumerate(rows)]
        case "bucket", budget, window:
            seed = derive(derive(5, salt_of("Bucket", sum(each[0] == "bucket" for each in earlier))), epoch)
            return bucketed(
                [item._replace(value=tokenize(item.value)) for item in items], budget, window, seed
            )
        case "shard", rank, size, last:
            spare = len(items) % size
            if spare and last == "pad":
                # An order wraps round to its start. A stream no longer has that, and repeats its last round.
                pool = items if folds(earlier) else items[-spare:]
                items = items + [
                    masked(pool[at % len(pool)]) for at in range(len(pool), len(pool) + size - spare)
                ]
            return items[rank : len(items) - spare if last == "drop" else None : size]
        case (("batch" | "gather"), size, last):
            groups = [items[start : start + size] for start in range(0, len(items), size)]
            if groups and len(groups[-1]) < size and last != "keep":
                groups[-1] += [masked(items[-1])] * (size - len(groups[-1]))
                groups = groups[:-1] if last == "drop" else groups
            return [collated(group) for group in groups]
    return items


def padded(rows, size):
    return checksum({"input_ids": [[*row, *[0] * (size - len(row))] for row in rows]})


def packed(documents, size, how, window):
    """Each row's tokens, and the epoch of its first."""
    documents = [[(token, item.epoch) for token in item.value] for item in documents if len(item.value)]
    if how == "concat":
        documents, window = [list(itertools.chain(*documents))], 1
    rows = []
    for start in range(0, len(documents), window):
        pieces = [
            it[at : at + size] for it in documents[start : start + window] for at in range(0, len(it), size)
        ]
        bins = []  # The one that got a piece last comes first.
        for number in sorted(range(len(pieces)), key=lambda number: -len(pieces[number])):
            used = [sum(len(pieces[at]) for at in each) for each in bins]
            fitting = [count for count in used if count + len(pieces[number]) <= size]
            bins.insert(0, [*(bins.pop(used.index(max(fitting))) if fitting else ()), number])
        rows += [[token for at in sorted(each) for token in pieces[at]] for each in sorted(bins)]
    return [([token for token, _ in row], row[0][1]) for row in rows]


def bucketed(items, budget, window, seed):
    batches = []
    for start in range(0, len(items), window):
        left, groups = sorted(items[start : start + window], key=lambda item: -len(item.value)), []
        while left:
            count = max(budget // max(len(left[0].value), 1), 1)
            groups, left = [*groups, collated(left[:count])], left[count:]
        batches += [groups[at] for at in derive(seed, len(batches) + np.arange(len(groups))).argsort()]
    return [batch._replace(value=padded(batch.value, len(batch.value[0]))) for batch in batches]


def is_batched(steps):
    names = [step[0] for step in steps if step[0] in ("batch", "gather", *UNCOUNTED[1:])]
    return names[-1:] in (["batch"], ["gather"], ["bucket"])


def real(items):
    """Without their masked rows. A number that a map made of a batch stays as it is."""
    kept = []
    for item in items:
        if np.any(item.mask) and not np.all(item.mask) and isinstance(item.value, list):
            assume(np.ndim(item.mask) == 1)  # The engine refuses padding inside a batch of batches.
            item = item._replace(value=list(itertools.compress(item.value, item.mask)))
        kept += [item] * bool(np.any(item.mask))
    return kept


def first_row(item):
    return flat(item.ids)[0], flat(item.mask)[0], item.epoch


def collated(group):
    if len({np.shape(item.ids) for item in group}) > 1:
        group = [Item(item.value, *first_row(item)) for item in group]
    values, ids, masks, epochs = map(list, zip(*group, strict=True))
    return Item(values, ids, masks, epochs[0])


def folds(steps):
    regrouping = ("stream", "batch", "gather", *UNCOUNTED)
    return not any(step[0] in regrouping or (step[0] == "shuffle" and step[1]) for step in steps)


def promises_equal_counts(step):
    return step[0] == "shard" and step[2] > 1 and step[3] != "keep"


def marked(kind, steps):
    return [("stream",), *steps] if kind in ("stream", "async") else steps


@st.composite
def recipes(draw, *, random):
    kind = draw(st.sampled_from(["range", "list", "array", "stream", "async"]))
    length, steps = draw(st.sampled_from([7, 10, 5, 13, 3, 2, 1, 0])), []
    for _ in range(draw(st.integers(1, 6))):
        names = [step[0] for step in steps]
        choices = [
            "batch",
            "repeat",
            "shard",
            "map",
            "filter",
            "flat_map",
            "stage",
            "take",
            "skip",
            "endless",
        ]
        choices += ["prefetch", "to_device", "sample", *["shuffle", "window", "jitter"] * random]
        choices += [] if is_batched(steps) else ["pack", "bucket"]
        size = len(interpret(length, marked(kind, steps)))
        match draw(st.sampled_from(choices)):
            case "batch":
                # Batches of batches may be uneven, which only a collate function takes.
                uneven = any(
                    step[0] in ("gather", "bucket") or step[::2] == ("batch", "keep") for step in steps
                )
                uneven |= "batch" in names and random  # Skipped samples make batches short.
                steps.append(("gather" if uneven else "batch", draw(st.integers(1, 4)), draw(LASTS)))
            case "repeat" if size < 20:
                steps.append(("repeat", draw(st.sampled_from([2, 3, 1, 0]))))
            case "endless" if ("repeat", None) not in steps:
                steps += [("repeat", None), ("take", draw(st.integers(0, 20)))]
            case "shard":
                world_size = draw(st.integers(1, 4))
                steps.append(("shard", draw(st.integers(0, world_size - 1)), world_size, draw(LASTS)))
            case name if name in UNCOUNTED and any(map(promises_equal_counts, steps)):
                if ("repeat", None) not in steps:  # A finite run would be refused, as leaving ranks uneven.
                    steps.append((name, *draw(ARGUMENTS.get(name, st.tuples(PLACES)))))
                    steps += [("repeat", None), ("take", draw(st.integers(0, 20)))]
            case "map" | "filter" | "flat_map" | "jitter" as name:
                steps.append((name, draw(PLACES)))
            case "take" | "skip" | "prefetch" as name:
                steps.append((name, draw(st.integers(0, size + 1))))
            case "stage" | "pack" | "bucket" as name:
                steps.append((name, *draw(ARGUMENTS[name])))
            case "to_device" if "to_device" not in names:
                steps.append(("to_device", "cpu"))
            case "sample" if size and folds(marked(kind, steps)):
                steps.append(("sample", draw(st.lists(st.integers(0, size - 1), max_size=8))))
            case "shuffle" if "repeat" not in names and folds(marked(kind, steps)):
                steps.append(("shuffle", None))
            case "window":
                steps.append(("shuffle", draw(st.integers(1, 6))))
    return kind, length, steps


def trace(pipe, **options):
    """The items of a run, and its state before each of them and after the last."""
    with pipe.open(**options) as run:
        items, states = [], [run.state_dict()]
        for value in run:
            items.append(Item(plain(value), run.ids.tolist(), run.mask.tolist(), run.epoch))
            states.append(run.state_dict())
    return items, json.loads(json.dumps(states))


def unless_starved(test):
    """An empty epoch of an endless repeat is an error in a mix or on a rank, as `test_ranks.py` checks."""

    @functools.wraps(test)
    def checked(*args, recipe, **options):
        try:
            test(*args, recipe=recipe, **options)
        except hr.Error as error:
            if not re.search("a whole epoch.* no item", str(error)):
                raise
            kind, length, steps = recipe
            earlier = steps[: steps.index(("repeat", None))]
            is_random = any(step[0] in ("shuffle", "jitter") for step in earlier) or options.get("on_error")
            assert is_random or not interpret(length, marked(kind, earlier))

    return checked


def as_delivered(item):
    return item._replace(ids=np.atleast_1d(item.ids).tolist(), mask=np.atleast_1d(item.mask).tolist())


@settings(max_examples=300)
@given(recipe=recipes(random=False), in_pool=st.booleans(), join=st.booleans())
@unless_starved
def test_a_recipe_gives_what_the_interpreter_does(pool, recipe, in_pool, join):
    kind, length, steps = recipe
    expected = [as_delivered(item) for item in interpret(length, marked(kind, steps))]
    pipe = build(*recipe)
    assert trace(pipe, workers=pool if in_pool else 0, join=join)[0] == expected
    if any(step[0] in ("stream", *UNCOUNTED) for step in marked(kind, steps)):
        with pytest.raises(TypeError, match="length"):
            len(pipe)
    else:
        assert len(pipe) == len(expected)


@pytest.mark.slow
@settings(max_examples=60)
@given(recipe=recipes(random=False), buffer=st.none() | st.integers(1, 30))
@unless_starved
def test_a_shuffle_only_reorders(recipe, buffer):
    kind, _, steps = recipe
    assume(buffer or (folds(marked(kind, steps)) and all(step[0] != "repeat" for step in steps)))
    pipe = build(*recipe)
    shuffled, unshuffled = trace(pipe.shuffle(buffer), workers=0)[0], trace(pipe, workers=0)[0]
    assert sorted(shuffled, key=repr) == sorted(unshuffled, key=repr)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    recipe=recipes(random=True), on_error=st.sampled_from([None, "skip", "replace"]), done=st.integers(0, 9)
)
@unless_starved
def test_the_least_max_ahead_that_is_allowed_changes_nothing(recipe, on_error, done):
    pipe = build(*recipe, first=on_error and fragile)
    run, least = functools.partial(trace, pipe, workers=0, on_error=on_error or "raise"), 1
    try:
        items, states = run()
    except (hr.SampleError, ValueError):
        assume(False)
    while True:  # The stages leave some of their inputs out, and those go on counting.
        try:
            run(max_ahead=least)
            break
        except ValueError as error:
            how, count = re.search(r"Raise max_ahead (to|by) (\d+)", str(error)).groups()
            least = int(count) + least * (how == "by")
    done = min(done, len(items))
    assert run(max_ahead=least)[0] == items
    assert run(max_ahead=least, state=states[done])[0] == items[done:]


@pytest.mark.slow
@settings(max_examples=100)
@given(recipe=recipes(random=True), done=st.integers(0, 9))
def test_a_one_shot_stream_gives_the_same_and_hands_on_the_rest(recipe, done):
    _, length, steps = recipe
    assume(all(step[0] not in ("repeat", "sample") and step != ("shuffle", None) for step in steps))
    stream = iter(range(length))
    with build(stream, length, steps).open(workers=0) as run:
        values = [plain(value) for value in itertools.islice(run, done)]
    assert values == [item.value for item in trace(build("stream", length, steps), workers=0)[0][:done]]
    try:
        left, rest = run.undelivered, list(hr.Pipeline(stream))
    except ValueError as error:  # A stage with no state may have held items. The next run goes on.
        assert ("stage", False) in steps and "may hold items that it has not yielded" in str(error)
        with pytest.raises(ValueError, match="may hold items that it has not yielded"):
            list(hr.Pipeline(stream))
        left, rest = [], list(hr.Pipeline(stream))
    later = steps[steps.index(("stage", True)) :] if ("stage", True) in steps else []
    if any(step[0] in ("shuffle", "pack", "bucket") for step in later):
        left = [
            item for item in left if item in rest
        ]  # Only a resume needs the others, to make outputs again.
    assert rest[: len(left)] == left
    assert rest == sorted(set(rest))


def check_resumes(pipe, pool, **options):
    run = functools.partial(trace, pipe, **options)
    items, states = run(workers=0)
    assert run(workers=pool, join=False) == (items, states)
    for done, state in enumerate(states):
        rest, later_states = run(workers=0 if done % 3 else pool, state=state)
        assert rest == items[done:]
        # So a second resume is one that this loop tries too.
        assert later_states == states[done:]


@pytest.mark.slow
@settings(max_examples=100)
@given(recipe=recipes(random=True))
@unless_starved
def test_a_run_resumes_after_every_item(pool, recipe):
    check_resumes(build(*recipe), pool)


@pytest.mark.slow
@settings(max_examples=100)
@given(recipe=recipes(random=True), on_error=st.sampled_from(["skip", "replace"]))
@example(recipe=("range", 5, [("batch", 3, "keep"), ("repeat", 3)]), on_error="replace")
@example(recipe=("stream", 10, [("jitter", "process")]), on_error="replace")
@unless_starved
def test_a_run_with_bad_samples_resumes_after_every_item(pool, recipe, on_error):
    pipe = build(*recipe, first=fragile)
    try:
        trace(pipe, workers=0, on_error=on_error)
    except hr.SampleError as error:
        assume("Every sample" not in str(error))
        raise
    except ValueError as error:
        assume("cannot be taken out" not in str(error))
        raise
    check_resumes(pipe, pool, on_error=on_error)


@pytest.mark.slow
@settings(max_examples=50)
@given(recipe=recipes(random=False), weight=st.sampled_from([1, 5, 1e-6]), cut=st.integers(0, 100))
@unless_starved
def test_a_mix_until_all_end_gives_each_recipe_whole_and_resumes_with_other_weights(recipe, weight, cut):
    kind, length, steps = recipe
    steps = [(*step[:3], "keep") if step[0] == "shard" else step for step in steps]
    assume(all(step[0] != "sample" for step in steps) or steps == recipe[2])
    expected = [as_delivered(item) for item in interpret(length, marked(kind, steps))]
    pipe, state, seen = build(kind, length, steps), None, ([], [])
    for weights, count in [([1, weight], cut % (2 * len(expected) + 1)), ([weight, 2], None)]:
        with hr.mix([pipe, pipe], weights, until="all").open(workers=0, state=state) as run:
            for value in itertools.islice(run, count):
                item = Item(plain(value), run.ids.tolist(), run.mask.tolist(), run.epoch)
                seen[run.sources.flat[0]].append(item)
            state = json.loads(json.dumps(run.state_dict()))
    assert seen == (expected, expected)


async def eventually(fn, value):
    for _ in range(total(value) * 7 % 5 * 4):
        await asyncio.sleep(0)
    return fn(value)


@pytest.mark.slow
@settings(max_examples=100)
@given(
    recipe=recipes(random=False),
    calls=st.lists(st.tuples(st.sampled_from(["map", "filter", "flat_map"]), st.booleans()), max_size=3),
    counts=st.lists(st.integers(0, 6), max_size=4),
)
@unless_starved
def test_unordered_functions_give_each_item_once_across_resumes(recipe, calls, counts):
    kind, length, steps = recipe
    steps = [(*step[:3], "keep") if step[0] == "shard" else step for step in steps]
    assume(all(step[0] != "sample" for step in steps) or steps == recipe[2])
    pipe, state, seen = build(kind, length, steps), None, []
    for name, ordered in [("map", False), *calls]:
        fn = functools.partial(eventually, {"map": triple, "filter": keep, "flat_map": spread}[name])
        pipe, steps = getattr(pipe, name)(fn, ordered=ordered, retries=1), [*steps, (name, "loop")]
    expected = [as_delivered(item) for item in interpret(length, marked(kind, steps))]
    for count in [*counts, None]:
        with pipe.open(workers=0, state=state) as run:
            for value in itertools.islice(run, count):
                seen.append(Item(plain(value), run.ids.tolist(), run.mask.tolist(), run.epoch))
            state = json.loads(json.dumps(run.state_dict()))
    assert sorted(seen, key=repr) == sorted(expected, key=repr)
