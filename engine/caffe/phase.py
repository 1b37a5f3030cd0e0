"""A net's phase, stages and level, and the rules that choose its layers by them."""

import enum
from dataclasses import dataclass


class Phase(enum.IntEnum):
    """Whether a net trains or tests. It chooses the layers, and a random or a central crop."""

    TRAIN = 0
    TEST = 1


@dataclass(frozen=True)
class NetState:
    phase: Phase = Phase.TEST
    level: int = 0
    stage: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"phase {self.phase.name}, stages {list(self.stage)} and level {self.level}"


@dataclass(frozen=True)
class NetStateRule:
    phase: Phase | None = None
    min_level: int | None = None
    max_level: int | None = None
    stage: tuple[str, ...] = ()
    not_stage: tuple[str, ...] = ()

    def holds(self, state: NetState) -> bool:
        return (
            self.phase in (None, state.phase)
            and (self.min_level is None or state.level >= self.min_level)
            and (self.max_level is None or state.level <= self.max_level)
            and set(self.stage) <= set(state.stage)
            and set(self.not_stage).isdisjoint(state.stage)
        )

    def __str__(self) -> str:
        values = vars(self) | {"phase": self.phase is not None and self.phase.name, "stage": [*self.stage]}
        given = [name for name, value in vars(self).items() if value not in (None, ())]
        return " and ".join(f"{name} {values[name]}" for name in given) or "any state"


@dataclass(frozen=True)
class Rules:
    include: tuple[NetStateRule, ...] = ()
    exclude: tuple[NetStateRule, ...] = ()

    def __post_init__(self) -> None:
        if self.include and self.exclude:
            raise ValueError("it has both include and exclude rules. Keep one kind.")

    def admit(self, state: NetState) -> bool:
        return any(rule.holds(state) for rule in self.include or self.exclude) == bool(self.include)

    def __str__(self) -> str:
        verb = "needs" if self.include else "excludes"
        return f"{verb} {', or '.join(map(str, self.include or self.exclude))}"
