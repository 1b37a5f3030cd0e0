"""What may change at a resume: the weights of a mix, and the counts of `take` and `repeat`."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from headrace.ops.batch import Batch
from headrace.ops.concat import Concat
from headrace.ops.map import Filter
from headrace.ops.mix import UNTIL, Mix, Phase, are_weights, seeks
from headrace.ops.pack.windows import Windowed
from headrace.ops.ranks import as_kept
from headrace.ops.repeat import Repeat
from headrace.ops.shard import Shard
from headrace.ops.shuffle import Shuffle
from headrace.ops.slice import Skip, Take
from headrace.ops.stage import Stage
from headrace.plan.recipe import Op, OrderOp, Recipe, Start
from headrace.plan.state import description, shaping_operations
from headrace.runtime.cursor import decode, reach
from headrace.runtime.progress import cursors_in

State = Mapping[str, Any]
Settings = dict[str, Any]
"""Some fields of a `Mix`."""

_APART = "the ranks are at different places after shard, so they would no longer share one order"


class _Site(NamedTuple):
    """Where an operation stands in a recipe."""

    op: Any
    before: Recipe
    later: Sequence[Op]
    """Those that shape the cursor, with the combinations that it feeds."""
    path: tuple[int, ...]
    """The number of its input in each of those combinations, the outermost first."""


def _sites(recipe: Recipe, outer: Sequence[Op] = (), path: tuple[int, ...] = ()) -> Iterator[_Site]:
    """Of each start, in the order of `Recipe.parts`, and each operation, in that of `Recipe.walk`."""
    own = shaping_operations(recipe)
    yield _Site(recipe.start, recipe, [*own, *outer], path)
    for number, each in enumerate(recipe.inputs):
        yield from _sites(each, [recipe.start, *own, *outer], (*path, number))
    arranged = recipe.arranged()
    places = (at for at, op in enumerate(arranged) if isinstance(op, Take | Repeat))
    for at, op in enumerate(own):
        if isinstance(op, Take | Repeat):
            before = replace(recipe, operations=tuple(arranged[: next(places)]))
            yield _Site(op, before, [*own[at + 1 :], *outer], path)


def _sites_of(recipe: Recipe) -> tuple[list[_Site], list[_Site]]:
    """Those of the mixes, and those of the operations with a count."""
    sites = list(_sites(recipe))
    return (
        [site for site in sites if isinstance(site.op, Mix)],
        [site for site in sites if isinstance(site.op, Take | Repeat)],
    )


def fitted(recipe: Recipe, state: State, epoch: int) -> tuple[Recipe, State]:
    """The recipe that goes on from `state`, and the state as if that recipe had saved it.

    A state that differs in anything else is left for `cursor_of` to refuse.

    Raises:
        ValueError: The change would lose or repeat items.
    """
    mixes, counted = _sites_of(recipe)
    settings, operations = _saved_settings(state, mixes), _saved_operations(state, counted)
    if settings is None or operations is None:
        return as_kept(recipe, state)
    if (earlier := _rebuilt(recipe, iter(settings), iter(operations))) is recipe:
        return as_kept(recipe, state)
    earlier, saved = as_kept(earlier, state)
    if not description(earlier).items() <= saved.items():
        return recipe, state
    old_mixes, old_counted = _sites_of(earlier)
    changed = _rebuilt(
        earlier,
        (_reweighted(old, new.op, saved) for old, new in zip(old_mixes, mixes, strict=True)),
        (_recounted(old, new.op, saved, epoch) for old, new in zip(old_counted, counted, strict=True)),
    )
    return changed, {**saved, **description(changed)}


def _rebuilt(recipe: Recipe, settings: Iterator[Settings], counted: Iterator[Op]) -> Recipe:
    """With these in the order of `_sites_of`. If none differs, `recipe` itself."""
    start: Any = recipe.start
    fields = next(settings) if isinstance(start, Mix) else {}
    fields = {name: value for name, value in fields.items() if value != getattr(start, name)}
    inputs = tuple(_rebuilt(each, settings, counted) for each in recipe.inputs)
    operations = tuple(
        new if isinstance(op, Take | Repeat) and (new := next(counted)) != op else op
        for op in recipe.operations
    )
    if fields or not all(map(operator.is_, inputs, recipe.inputs)):
        start = replace(start, recipes=inputs, **fields)
    elif all(map(operator.is_, operations, recipe.operations)):
        return recipe
    return replace(recipe, start=start, operations=operations)


def _saved_settings(state: State, mixes: Sequence[_Site]) -> list[Settings] | None:
    """None if they are those of other mixes."""
    if "mixes" not in state:
        return [{"ranks_apart": False, "phases": ()}] * len(mixes)
    damaged = ValueError(f"the state is damaged: its 'mixes' is {state['mixes']!r:.200}")

    def phase(saved: Any, count: int) -> Phase:
        match saved:
            case [list(weights), until, int(epoch), int(stop)] if until in UNTIL and are_weights(
                weights, count
            ):
                return Phase(tuple(map(float, weights)), until, epoch, stop)
        raise damaged

    def settings(saved: Any) -> Settings:
        match saved:
            case {"weights": list(weights), "until": until, "ranks_apart": bool(), **others}:
                if isinstance(phases := others.pop("phases", []), list) and not others:
                    *earlier, now = (phase(each, len(weights)) for each in [*phases, [weights, until, 0, 0]])
                    return {**saved, "weights": now.weights, "phases": tuple(earlier)}
        raise damaged

    if not isinstance(state["mixes"], list):
        raise damaged
    found = list(map(settings, state["mixes"]))
    fit = [len(each["weights"]) for each in found] == [len(site.op.weights) for site in mixes]
    return found if fit else None


def _saved_operations(state: State, counted: Sequence[_Site]) -> list[Op] | None:
    """Each take and repeat as it was. None if the state is that of other operations."""
    if "counts" not in state:  # The first release wrote only those of the outermost takes.
        takes = map(int, re.findall(r"\btake\((\d+)\)", state["recipe"]))
        return [
            op if path else Take(next(takes, 0)) if isinstance(op, Take) else Repeat(op.count)
            for op, _, _, path in counted
        ]
    if not isinstance(saved := state["counts"], list):
        raise ValueError(f"the state is damaged: its 'counts' is {saved!r:.200}")
    found: list[Op] = []
    for site, each in zip(counted, saved, strict=False):
        match site.op, each:
            case Take(), int():
                found.append(Take(each))
            case Repeat(), int() | None:
                found.append(Repeat(each))
            case Repeat(), [int() | None as count, int(epoch), int() | None as numbered_as]:
                found.append(Repeat(count, (epoch, numbered_as)))
    return found if len(found) == len(saved) == len(counted) else None


def _reweighted(old: _Site, new: Mix, state: State) -> Settings:
    """The old weights stay for the draws that a later step makes again."""
    mix: Mix = old.op
    settings: Settings = {"weights": new.weights, "until": new.until}
    if not state["cursor"]:
        return settings | {"phases": ()}
    if (mix.weights, mix.until) == (new.weights, new.until):
        return settings
    if _leaves_ranks_apart(old.later):
        why = f"{_APART}. Shard inside the pipelines of the mix"
    elif mix.one_shot:  # It makes no draw again.
        return settings
    elif _has_gaps(state):
        why = "some of its later items were used out of turn. Take the state at another time"
    elif (replaying := next((op for op in old.later if not seeks(op)), None)) is None:
        return settings
    else:
        entries = (entry for each in [state, *cursors_in(state)] for entry in decode(each, needed=False))
        match reach(entries).get("reach", {}).get(Mix.key(old.path)):
            case [int(epoch), int(stop)]:
                return settings | {"phases": (*mix.phases, Phase(mix.weights, mix.until, epoch, stop))}
        why = (
            f"{replaying.name} needs those to make earlier items again, since the state does not say how "
            "far the mix had drawn. Put that step inside the pipelines of the mix"
        )
    raise ValueError(
        f"the state does not fit: it was saved with the weights {list(mix.weights)} and until={mix.until!r}, "
        f"and {why}, or change the weights between two epochs."
    )


def _has_gaps(state: State) -> bool:
    """Whether a pipeline beside a one-shot stream will leave out some of its next items, by their places."""
    return any(record.get("begun") for record in cursors_in(state))


def _recounted(old: _Site, new: Take | Repeat, state: State, epoch: int) -> Op:
    """A repeat numbers the passes of `epoch` as it did, since their shuffles and draws depend on that."""
    if state["cursor"] and old.op.count != new.count:
        shrinks = isinstance(new, Take) and new.count < old.op.count
        if why := "the count of take cannot shrink" if shrinks else _obstacle(old, state):
            raise ValueError(
                f"the state does not fit: it was saved with {old.op.describe()}, not {new.describe()}, and "
                f"{why}. Change the count between two epochs."
            )
    if isinstance(new, Take):
        return new
    numbered_as = old.op.count_in(epoch)
    if state["cursor"] and epoch and numbered_as != new.count:
        return Repeat(new.count, (epoch, numbered_as))
    return Repeat(new.count)


def _obstacle(site: _Site, state: State) -> str | None:
    """Why the cursor would mean another place if the operation at `site` gave more items."""
    op, before, later, path = site
    before, numbers, folding = before.then(op), list(path), before.folds
    ended = reach(decode(state, needed=False)).get("ended", ())
    moved = False  # Items before the cursor may differ from those that were delivered.
    for at, each in enumerate(later):
        rest = later[at + 1 :]
        number = numbers.pop() if isinstance(each, Start) else 0
        folding &= each.indexed if isinstance(each, Start) else each.folds
        if isinstance(each, OrderOp) and each.reorders and each.folds:
            return f"the order of {each.name} depends on that count"
        if isinstance(each, Repeat) and isinstance(op, Repeat):
            return "the epochs of a later repeat are numbered by that count"
        if isinstance(each, Stage | Shuffle | Windowed) and each.describe() in ended:
            return f"{each.describe()} has begun to give the items that it held at the end"
        checks_itself = isinstance(each, Stage) and "notes" in state and all(map(seeks, rest))
        if moved and not isinstance(each, Repeat) and (folding or not (seeks(each) or checks_itself)):
            return f"{each.name} finds its place by counting items that would now be others"
        if moved and isinstance(each, Start) and each.one_shot and _has_gaps(state):
            return "some of its later items were used out of turn, and would now be others"
        if isinstance(each, Concat) and number < len(each.recipes) - 1:
            if numbers or not _is_within(each, number, rest, state["cursor"]):
                return f"the concat may have gone on past its pipeline {number}"
        elif isinstance(each, Shard) and not _keeps_rounds(
            each, before, rest, state["cursor"][0] if folding and not numbers else None, moved=moved
        ):
            return _APART
        # A short last batch or round would now be whole. Of several stages, only the last checks its place.
        cut = isinstance(op, Take) or sum(isinstance(other, Stage) for other in rest) > 1
        moved |= isinstance(each, Repeat) or (isinstance(each, Mix) and each.until == "all")
        moved |= cut and isinstance(each, Shard | Batch)
        before = Recipe(each, before.seed) if isinstance(each, Start) else before.then(each)
    return None


def _keeps_rounds(
    shard: Shard, before: Recipe, later: Sequence[Op], first: int | None, *, moved: bool
) -> bool:
    """Whether the ranks still share one order if more items come to `shard`.

    A rank that is past a short last round starts its next round where that one ended, so all must be past it
    or none. `first` is the cursor's first number, if the shard folds into the outermost order.
    """
    apart, size = _leaves_ranks_apart([shard, *later]), shard.resolved()[1]
    if moved and apart:
        return False
    slices = [op for op in takewhile(lambda op: op.folds, later) if isinstance(op, Take | Skip)]
    by_rank = first is not None and bool(slices)  # The number is then a position in this rank's share.
    if not (apart or by_rank or shard.last == "keep") or shard.divides(before):
        return True
    if any(
        isinstance(op, Stage | Shuffle | Windowed) for op in later
    ):  # They tell when they are near the end.
        return True
    if first is None:
        return False
    position = (first + sum(op.count for op in slices if isinstance(op, Skip))) * size if by_rank else first
    return position <= before.length() // size * size


def _is_within(concat: Concat, number: int, later: Sequence[Op], cursor: Sequence[int]) -> bool:
    """Whether the outermost concat is known to have given no item of an input after that one."""
    kinds = (Batch, Filter, Shard, Repeat) if concat.indexed else (Batch, Filter, Shard, Repeat, Take)
    if _leaves_ranks_apart(later) or not all(isinstance(op, kinds) for op in later):
        return False
    if concat.indexed:
        return cursor[0] <= sum(recipe.length() for recipe in concat.recipes[: number + 1])
    counts = sum(isinstance(op, Repeat | Take) for op in later)  # They follow the concat's own number.
    return len(cursor) > counts and cursor[-1 - counts] <= number


def _leaves_ranks_apart(later: Sequence[Op]) -> bool:
    """Whether ranks that have taken equally many steps may be at different places before these operations."""
    for at, op in enumerate(later):
        if isinstance(op, Shard) and op.resolved()[1] > 1:
            rest = later[at + 1 :]
            drifts = op.last == "keep" and any(each.numbers_epochs for each in rest)
            return drifts or any(each.changes_count or each.varies_count for each in rest)
    return False
