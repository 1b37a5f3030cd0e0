"""The order of one table's measurements: check everyone, time them in turns, then weigh them."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness import environments
from harness.launch import Job, MeasurementError, Task, launch
from harness.workload import Role, load, title


@dataclass(frozen=True)
class Settings:
    rounds: int
    seconds: float
    only: list[str] | None
    install: bool
    scale: int
    quick: bool


@dataclass
class Result:
    name: str
    role: Role
    unit: str
    environment: str | None
    status: Literal["ok", "skipped", "failed"] = "ok"
    error: str | None = None
    output: str | None = None  # The end of what a failed process printed.
    rounds: list[float] = field(default_factory=list)
    first_batch_rounds: list[float] = field(default_factory=list)
    disk_kb_rounds: list[float] = field(default_factory=list)  # For each item, with a cold page cache.
    peak_pss_mb: float | None = None


@dataclass(frozen=True)
class Table:
    cores: int
    data: str
    results: list[Result]


def run(name: str, cores: int, settings: Settings) -> Table:
    workload = load(name)
    results = [
        Result(entry.name, entry.role, entry.unit, entry.environment if settings.install else None)
        for entry in workload.entries.values()
        if settings.only is None or entry.name in settings.only
    ]
    if not results:
        return Table(cores, "", [])
    data = workload.data(settings.scale) if workload.scalable else workload.data()

    def progress(result: Result, text: str) -> None:
        print(f"{title(name)}, cores={cores}, {result.name}: {text}", file=sys.stderr)

    def attempt(result: Result, task: Task, seconds: float) -> dict[str, Any]:
        """Measure, or record why not and return no figures. A contender that has failed stays out."""
        if result.status != "ok":
            return {}
        try:
            python = environments.interpreter(result.environment)
            figures = launch(Job(python, name, result.name, data.path, cores), task, seconds)
            if "batches" in figures and workload.check:
                _check(workload.check, data.path, figures.pop("batches"))
            return figures
        except environments.NoInstallerError as error:
            result.status, result.error = "skipped", str(error)
        except environments.InstallError as error:
            result.status, result.error, result.output = "failed", "could not be installed", str(error)
        except MeasurementError as error:
            optional = not settings.install and result.role in ("peer", "limit")
            result.status = "skipped" if optional and str(error).startswith("ModuleNotFound") else "failed"
            result.error, result.output = str(error), error.output
        progress(result, f"{result.status}: {result.error}")
        return {}

    window = settings.seconds * workload.stretch
    if not settings.quick:
        # This pass also fills the bytecode and compilation caches, so the first round is as warm as the rest.
        for result in results:
            attempt(result, "check", window / 10)
    for number in range(settings.rounds):
        task: Task = "check-and-time" if settings.quick and number == 0 else "time"
        for result in results:
            if figures := attempt(result, task, window):
                result.rounds.append(figures["value"])
                if "first_batch_seconds" in figures:
                    result.first_batch_rounds.append(figures["first_batch_seconds"])
                if "disk_kb" in figures:
                    result.disk_kb_rounds.append(figures["disk_kb"])
                progress(result, f"{figures['value']:,.2f} {result.unit}")
    # Apart from the rounds, because reading PSS walks the page tables and stalls the process it reads.
    for result in results:
        if result.role in ("headrace", "peer", "variant") and not settings.quick:
            result.peak_pss_mb = attempt(result, "memory", window / 2).get("peak_pss_mb")
    return Table(cores, data.note, results)


def _check(check: Callable[[Path, Any], None], path: Path, batches: Any) -> None:
    try:
        check(path, batches)
    except Exception as error:
        message = f"wrong output: {type(error).__name__}: {error}"
        raise MeasurementError(message, traceback.format_exc()) from error
