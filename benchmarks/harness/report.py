"""Turn measurements into a JSON document, and that document into Markdown."""

import os
import platform
import re
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

from harness import environments
from harness.schedule import Result, Settings, Table
from harness.workload import cores, load, title

Json = dict[str, Any]

# The Markdown names these and the peers' packages. The JSON lists every package.
HEADLINE_PACKAGES = {"caffe", "headrace", "numba", "numpy", "pillow"}


def document(name: str, tables: list[Table], settings: Settings) -> Json:
    used = dict.fromkeys(result.environment for table in tables for result in table.results)
    return {
        "workload": title(name),
        "description": load(name).description,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "settings": asdict(settings),
        "window_seconds": settings.seconds * load(name).stretch,
        "machine": {
            "cpu": _cpu_model(),
            "cores": os.cpu_count(),
            "usable_cores": cores(),
            "python": platform.python_version(),
        },
        "versions": {each or "current": environments.versions(each) for each in used},
        "tables": [_summary(table) for table in tables],
    }


def _cpu_model() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def _summary(table: Table) -> Json:
    finished = {result.name: result for result in table.results if result.status == "ok"}
    ours, limit = finished.get("headrace"), finished.get("limit")
    peers = [result for result in finished.values() if result.role == "peer"]
    fastest = max(peers, key=lambda peer: median(peer.rounds), default=None)

    def row(result: Result) -> Json:
        if result.status != "ok":
            return asdict(result)
        return asdict(result) | {
            "median": median(result.rounds),
            "headrace_ratio": _ratio(ours, result) if result.role in ("peer", "variant") else None,
            "share_of_limit": _ratio(result, limit),
            "first_batch_seconds": median(result.first_batch_rounds) if result.first_batch_rounds else None,
            "disk_kb": median(result.disk_kb_rounds) if result.disk_kb_rounds else None,
        }

    return {
        "cores": table.cores,
        "data": table.data,
        "fastest_peer": fastest.name if fastest else None,
        "ratio_to_fastest_peer": _ratio(ours, fastest),
        "results": {result.name: row(result) for result in table.results},
    }


def _ratio(top: Result | None, bottom: Result | None) -> float | None:
    """The median of each round's ratio: a slow spell of the machine then hits both sides alike."""
    if top is None or bottom is None:
        return None
    return median(a / b for a, b in zip(top.rounds, bottom.rounds, strict=True))


def markdown(document: Json) -> str:
    machine, settings = document["machine"], document["settings"]
    lines = [f"# {document['workload']}", "", document["description"], ""]
    for table in document["tables"]:
        lines += _section(table)
    lines += [
        "## Set-up",
        "",
        f"- {machine['cpu']}, {machine['cores']} cores, Python {machine['python']}, {document['date']}",
        f"- Rounds: {settings['rounds']}, of {document['window_seconds']:g} s each",
    ]
    headline = HEADLINE_PACKAGES.union(*environments.PACKAGES.values())
    for environment, versions in document["versions"].items():
        named = [f"{name} {version}" for name, version in versions.items() if name in headline]
        lines.append(f"- Environment `{environment}`: {', '.join(named)}")
    return "\n".join(lines) + "\n"


def _section(table: Json) -> list[str]:
    results = list(table["results"].values())
    rows = [_cells(result) for result in results]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    grid = [headings, ["---"] * len(headings), *([row[heading] for heading in headings] for row in rows)]
    notes = [table["data"]] if table["data"] else []
    if ratio := table["ratio_to_fastest_peer"]:
        notes.append(f"headrace runs at **{ratio:.2f}x** the fastest peer, {table['fastest_peer']}.")
    for result in results:
        if result["error"]:
            notes.append(f"{result['name']} {result['status']}: `{' '.join(result['error'].split())[:300]}`")
    return [
        f"## {table['cores']} core{'s' if table['cores'] > 1 else ''}",
        "",
        *(f"| {' | '.join(cells)} |" for cells in grid),
        "",
        *(line for note in notes for line in (note, "")),
    ]


def _cells(result: Json) -> dict[str, str]:
    def optional(key: str, template: str) -> str:
        return "" if result.get(key) is None else template.format(result[key])

    finished = result["status"] == "ok"
    return {
        "Name": result["name"],
        "Median": f"{_figure(result['median'])} {result['unit']}" if finished else result["status"],
        "Rounds": " / ".join(map(_figure, result["rounds"])),
        "headrace / peer": optional("headrace_ratio", "{:.2f}x"),
        "Share of limit": optional("share_of_limit", "{:.1%}"),
        "From disk": optional("disk_kb", "{:,.0f} kB/item"),
        "Peak PSS": optional("peak_pss_mb", "{:,.0f} MB"),
        "First batch": optional("first_batch_seconds", "{:.2f} s"),
    }


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
