import json
from dataclasses import dataclass
from itertools import islice

import pytest

import headrace as hr
from headrace.plan.recipe import Op
from headrace.runtime.cursor import Noted, column
from headrace.runtime.graph import Stage


@dataclass(frozen=True)
class Totals(Op):
    name = "totals"

    def build(self, planner):
        planner.apply_error_policy()
        planner.add(TotalsStage())


class TotalsStage(Stage):
    """Running totals, which only the note can restore."""

    counts = True

    async def run(self, inbox, outbox, context):
        total = context.note or 0
        async for chunk in inbox:
            totals = [total := total + item for item in chunk.items()]
            await outbox.send(chunk.holding(totals).counted(column([Noted(0, each) for each in totals])))


TOTALS = hr.Pipeline(range(7))._then(Totals())
LATER = {
    "nothing": TOTALS,
    "repeat, shard and batch": TOTALS.repeat(2).shard(1, 2, last="keep").batch(3),
    "flat_map and take": TOTALS.flat_map(lambda n: [n, -n]).take(9),
    "mix": hr.mix([TOTALS, hr.Pipeline(range(9))], [1, 1]),
    "concat": hr.concat([hr.Pipeline(range(2)).repeat(2).flat_map(range), TOTALS, TOTALS]),
    "zip": hr.zip([TOTALS, hr.Pipeline(range(9))]),
}


@pytest.mark.parametrize("pipe", LATER.values(), ids=LATER)
def test_a_note_comes_back_through_later_operations(pipe):
    with pipe.open(workers=0) as run:
        steps = [(str(item), json.dumps(run.state_dict())) for item in run]
    for at, (_, state) in enumerate(steps, 1):
        with pipe.open(workers=0, state=json.loads(state)) as run:
            assert [(str(item), json.dumps(run.state_dict())) for item in run] == steps[at:]


def test_a_loader_saves_notes_in_a_state_of_version_2():
    with hr.Loader(TOTALS, output="numpy", workers=0) as loader:
        assert list(islice(loader, 4)) == [0, 1, 3, 6]
        state = loader.state_dict()
    assert (state["run"]["version"], state["run"]["notes"]) == (2, {"1": 6})
    with hr.Loader(TOTALS, output="numpy", workers=0, state=state) as loader:
        assert loader.state_dict() == state
        assert list(loader) == [10, 15, 21]
