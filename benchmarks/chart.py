"""Draw run.py's results for the README: `python benchmarks/chart.py jpeg cifar > docs/speed.svg`."""

import json
import sys
from html import escape
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, LABEL_WIDTH, BAR_WIDTH, ROW = 2, 420, 116, 130, 200, 20
PEERS = 3


def panel(name: str, left: int, top: int) -> list[str]:
    """Bars for headrace and its fastest peers, on a scale of their own."""
    results = json.loads((RESULTS / f"{name}.json").read_text())["tables"][-1]["results"]
    peers = [row for row in results.values() if row["role"] == "peer" and row["status"] == "ok"]
    rows = [results["headrace"], *sorted(peers, key=lambda row: -row["median"])[:PEERS]]
    rates = [round(float(f"{row['median']:.3g}")) for row in rows]
    # The results' own ratio is a median over rounds, which need not agree with the two bars.
    title = f"{escape(name)}: {rates[0] / rates[1]:.1f}&#215; the fastest peer"
    shapes = [f'<text x="{left}" y="{top}" font-weight="bold">{title}</text>']
    for line, (row, rate) in enumerate(zip(rows, rates, strict=True), 1):
        x, y, width = left + LABEL_WIDTH, top + line * ROW, max(BAR_WIDTH * rate / max(rates), 1)
        colour = "#1f6feb" if line == 1 else "#afb8c1"
        shapes += [
            f'<text x="{x - 8}" y="{y}" text-anchor="end">{escape(row["name"])}</text>',
            f'<rect x="{x}" y="{y - 12}" width="{width:.0f}" height="15" fill="{colour}"/>',
            f'<text x="{x + width + 6:.0f}" y="{y}">{rate:,.0f}/s</text>',
        ]
    return shapes


def main(names: list[str]) -> None:
    width, height = COLUMNS * PANEL_WIDTH + 16, -(-len(names) // COLUMNS) * PANEL_HEIGHT + 12
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"')
    print('     font-family="sans-serif" font-size="13" fill="#1f2328">')
    print('<rect width="100%" height="100%" fill="white"/>')
    for index, name in enumerate(names):
        row, column = divmod(index, COLUMNS)
        print(*panel(name, 16 + column * PANEL_WIDTH, 26 + row * PANEL_HEIGHT), sep="\n")
    print("</svg>")


if __name__ == "__main__":
    main(sys.argv[1:])
