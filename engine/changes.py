"""Whether a run that is kept from one epoch to the next still fits the user's code and data."""

from headrace.dependencies import Dependencies, reads_files
from headrace.executors import Executors
from headrace.ops.stage import UserStage
from headrace.plan.layout import Plan
from headrace.plan.recipe import Recipe
from headrace.stages.lister import Lister
from headrace.stages.parser import Parse
from headrace.stages.reader import Gather
from headrace.stages.streams import StreamLister


class Changes:
    """Workers have copies, which go stale. Code in this process sees every change, but only as it runs."""

    def __init__(self, recipe: Recipe, plan: Plan, executors: Executors) -> None:
        self._recipe, self._executors, self._lengths = recipe, executors, _lengths(recipe)
        self.samples = any(isinstance(stage, Lister) and stage.order.calls_user for stage in plan.made)
        """The order has a function of the user's, whose answers the run remembers."""
        self.has_users_data = bool(self._lengths)
        """A source is one whose samples the user can change."""
        streams = sum(isinstance(stage, StreamLister) for stage in plan.made)
        # Such code may change itself, or be changed and changed back, so no work of its can be checked.
        live = (
            self.samples
            or any(isinstance(stage, UserStage) for stage in plan.made)
            or any(step.runs_user_code for step in executors.local)
            or streams > len(executors.of_streams)
        )
        # Where only built-ins run, reading ahead gains less than a look at the user's arrays would cost.
        data = [step for step in executors.local if isinstance(step, Gather | Parse) and not live]
        self._found = Dependencies(*executors.copied, *(data if executors.copied else ()), watch=True)
        unseen = self.has_users_data and not executors.copied
        self.allow_reading_ahead = not (live or unseen or self._found.shared)
        self.opened = executors.watch_files()

    def any(self) -> bool:
        """Since this was made. It blocks."""
        if _lengths(self._recipe) != self._lengths or self.opened.have_changed():
            return True
        return self._found.changed() or any(snapshot.is_stale() for snapshot in self._executors.snapshots)


def _lengths(recipe: Recipe) -> list[int]:
    """Of the indexed sources that the user can change."""
    sources = (leaf.source for leaf, _ in recipe.leaves() if leaf.indexed)
    return [len(each) for each in sources if not isinstance(each, range) and not reads_files(type(each))]
