"""The order: a pure function from epochs and positions to rows. Each class wraps the order before it."""

import re
from dataclasses import dataclass

from headrace.batch import Rows
from headrace.formats.columns import Ints
from headrace.runtime.chunk import new_rows
from headrace.transforms.random import Keys


@dataclass(frozen=True)
class Order:
    """The source's own order."""

    length: int | None
    seed: Keys

    @property
    def calls_user(self) -> bool:
        return False

    @property
    def slow(self) -> bool:
        """Its rows may take too long for the loop."""
        return False

    @property
    def steps(self) -> list[str]:
        """What was folded into it, in words."""
        return []

    @property
    def lanes(self) -> int:
        """Positions that are equal modulo this number take their samples from the same few blocks."""
        return 1

    def rows(self, epochs: Ints, positions: Ints) -> Rows:
        return new_rows(self.seed, epochs, positions)

    def cursors(self, epochs: Ints, positions: Ints) -> list[Ints]:
        """The columns of the cursor that follows each position."""
        return [positions + 1]

    def resume(self, epoch: int, cursor: tuple[int, ...]) -> tuple["Order", int]:
        """The order to go on with after a cursor, and the position in it."""
        return self, cursor[0]

    @property
    def end_cursor(self) -> list[int] | None:
        """See `Channel.end_cursor`."""
        return None

    @property
    def cursor_width(self) -> int:
        return 1


@dataclass(frozen=True)
class Derived(Order):
    inner: Order

    @property
    def calls_user(self) -> bool:
        return self.inner.calls_user

    @property
    def slow(self) -> bool:
        return self.calls_user or self.inner.slow

    @property
    def lanes(self) -> int:
        return self.inner.lanes

    @property
    def steps(self) -> list[str]:
        return [*self.inner.steps, re.sub("(?<=.)([A-Z])", r" \1", type(self).__name__).lower()]
