"""Plots speed against M, beside the peers and the limit, from `nybble bench --json` or compare.py.

There is one panel for each format and precision. Times are summed over the shapes.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

Record = dict[str, Any]

COLUMNS = 2
OWN_STYLES: dict[str, Record] = {
    "limit": {"color": "0.5", "linestyle": "--"},
    "nybble": {"color": "black", "linewidth": 2.2, "marker": "o", "markersize": 4, "zorder": 3},
}


def times_of(point: Record, report: Record) -> dict[str, float]:
    times = {"limit": point["limit_us"], "nybble": point["us"]}
    if point["peer_us"] is not None:
        times[report["peer"]] = point["peer_us"]
    return times | {name: peer["us"] for name, peer in point.get("peers", {}).items()}


def speeds(points: list[Record], report: Record) -> dict[str, dict[int, float]]:
    """GOP/s by contender and M. A peer appears only where it ran on every shape."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for m in sorted({point["m"] for point in points}):
        shapes = [point for point in points if point["m"] == m]
        operations = sum(2 * m * point["n"] * point["k"] for point in shapes)
        times = [times_of(point, report) for point in shapes]
        for name in times[0]:
            if all(name in each for each in times):
                curves[name][m] = operations / sum(each[name] for each in times) / 1e3
    return curves


def draw(axes: Axes, curves: dict[str, dict[int, float]], colors: dict[str, str]) -> None:
    unit, divisor = ("TFLOP/s", 1e3) if max(curves["limit"].values()) > 1e4 else ("GOP/s", 1)
    for name, curve in curves.items():
        style = OWN_STYLES.get(name) or {
            "color": colors.setdefault(name, f"C{len(colors)}"),
            "marker": ".",
        }
        axes.loglog(list(curve), [speed / divisor for speed in curve.values()], label=name, **style)
    rows = list(curves["nybble"])
    axes.set_xticks(rows, [str(m) for m in rows])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="M", ylabel=unit)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the JSON file to read")
    parser.add_argument("picture", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_text())
    if any(point["us"] is None for point in report["points"]):
        parser.error(f"{arguments.report} holds no times; it was made with --iterations=0")

    panels: dict[str, list[Record]] = defaultdict(list)
    for point in report["points"]:
        model = f"{point['model']} layer, " if point["model"] else ""
        panels[f"{model}{point['b']}, {point['precision']}"].append(point)
    columns = min(len(panels), COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6 * columns, 4.2 * rows), layout="constrained")
    colors: dict[str, str] = {}
    for index, (title, points) in enumerate(panels.items(), 1):
        draw(figure.add_subplot(rows, columns, index, title=title), speeds(points, report), colors)
    threads = f", {report['threads']} threads" if report["threads"] else ""
    figure.suptitle(f"{report['device_model']} ({report['path']}{threads}), {report['a']} input")
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
