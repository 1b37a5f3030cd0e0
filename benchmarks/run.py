"""Measure headrace, its peers and the limit in turns, and write a Markdown table and JSON."""

import argparse
import json
import os
import sys
from pathlib import Path

from harness import report, schedule, workload


def parse_arguments() -> argparse.Namespace:
    available = len(os.sched_getaffinity(0))
    groups = workload.groups()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"of {', '.join(workload.names())}, the group {', '.join(groups)}, or a .py file "
        "(default: all that need no GPU)",
    )
    add("--only", type=lambda text: text.split(","), metavar="NAMES", help="contenders, as in headrace,torch")
    add("--rounds", type=int, default=3, help="measurements of each contender (default: 3)")
    add("--seconds", type=float, help="length of the timed window (default: 6, or 1.5 with --quick)")
    add("--quick", action="store_true", help="check within the first round, and do not measure memory")
    add("--cores", type=core_counts, default=[available], help="counts to pin to, as in 1,2,4 (default: all)")
    add(
        "--scale", type=int, default=1, help="make the data sets of records so many times larger (default: 1)"
    )
    add("--out", type=Path, default=Path(__file__).parent / "results", metavar="DIR", help="where to write")
    add("--no-install", action="store_true", help="run peers in this interpreter and skip those it lacks")
    options = parser.parse_args()
    if options.seconds is None:
        options.seconds = 1.5 if options.quick else 6
    options.workloads = [name for given in options.workloads for name in groups.get(given, [given])]

    known = [*workload.names(), *(name for name in options.workloads if name.endswith(".py"))]
    try:
        fitting = [name for name in known if workload.load(name).scalable or options.scale == 1]
    except workload.NoWorkloadError as error:
        parser.error(str(error))
    options.workloads = options.workloads or [name for name in fitting if not workload.load(name).gpu]
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload {sorted(unknown)}; choose from {workload.names()}, or give a .py file")
    if len(set(map(workload.title, options.workloads))) < len(set(options.workloads)):
        parser.error("two of the workloads have one name, so one's results would replace the other's")
    if fixed := set(options.workloads) - set(fitting):
        parser.error(f"--scale does not apply to {sorted(fixed)}, only to {fitting}")
    entries = {entry for name in options.workloads for entry in workload.load(name).entries}
    if unknown := set(options.only or ()) - entries:
        parser.error(f"no contender {sorted(unknown)}; choose from {sorted(entries)}")
    if not all(1 <= count <= available for count in options.cores):
        parser.error(f"--cores must be from 1 to {available}, the cores this process may use")
    if options.rounds < 1 or options.scale < 1 or options.seconds <= 0:
        parser.error("--rounds, --seconds and --scale must be positive")
    return options


def core_counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def main() -> int:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    settings = schedule.Settings(
        options.rounds, options.seconds, options.only, not options.no_install, options.scale, options.quick
    )
    suffix = "" if options.scale == 1 else f"-x{options.scale}"
    failed = False
    for name in options.workloads:
        tables, stem = [], workload.title(name) + suffix
        for cores in options.cores:
            table = schedule.run(name, cores, settings)
            if not table.results:
                continue
            tables.append(table)
            failed |= any(result.status == "failed" for result in table.results)
            # Written after every table, so that a long run cut short keeps what it has measured.
            document = report.document(name, tables, settings)
            (options.out / f"{stem}.json").write_text(json.dumps(document, indent=2) + "\n")
            (options.out / f"{stem}.md").write_text(report.markdown(document))
        if tables:
            print(report.markdown(document))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
