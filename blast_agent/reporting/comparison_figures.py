"""Figures of a comparison, from its summary for each method and size."""

from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from blast_agent.data.transitions import Array
from blast_agent.reporting.comparison import label
from blast_agent.reporting.drawing import panels, short
from blast_agent.reporting.summary import Summary

_MOST_TASKS_WRITTEN = 6


def with_errors(methods: Sequence[Summary], measure: str) -> tuple[Array, Array]:
    """Means, and the distances down and up to their intervals' ends."""
    mean, *ends = np.array([list(m["measures"][measure].values()) for m in methods], float).T
    return mean, np.nan_to_num(np.abs(np.array(ends) - mean))


def performance(methods: Sequence[Summary]) -> Figure:
    figure = Figure((6.4, 0.8 + 0.26 * len(methods)))
    axis, (mean, errors) = figure.subplots(), with_errors(methods, "performance")
    axis.barh(range(len(methods)), mean, xerr=errors, tick_label=[short(label(m)) for m in methods])
    axis.set(xlim=(0, 1.02), xlabel="mean normalised return, with 95% interval")
    axis.invert_yaxis()
    return figure


def against_bytes(methods: Sequence[Summary]) -> Figure:
    names = list(dict.fromkeys(method["method"] for method in methods))
    figure = Figure((7.6, max(3.6, 0.2 * len(names))))
    axis = figure.subplots()
    lines: list[Any] = []
    for name, (marker, colour) in zip(names, cycle(product("os^D", range(10)))):
        own = [method for method in methods if method["method"] == name]
        own.sort(key=lambda method: method["measures"]["bytes"]["mean"])
        sizes, (mean, errors) = with_errors(own, "bytes")[0], with_errors(own, "performance")
        lines.append(axis.errorbar(sizes, mean, errors, marker=marker, color=f"C{colour}"))
    axis.set(xscale="log", ylim=(-0.02, 1.04), xlabel="kept rows and policy", ylabel="retention")
    low, high = axis.get_xlim()
    axis.xaxis.set_major_formatter(EngFormatter("B"))
    axis.xaxis.set_minor_formatter(EngFormatter("B") if high < 10 * low else NullFormatter())
    figure.legend(lines, [*map(short, names)], loc="outside right upper")
    return figure


def matrices(methods: Sequence[Summary]) -> Figure:
    figure, axes = panels([*map(label, methods)], (2.6, 2.0), most=4)
    for axis, method in zip(axes, methods, strict=True):
        rows = method["matrix"]
        tasks = list({task: None for row in rows.values() for task in row})
        grid = np.array([[row.get(task, np.nan) for row in rows.values()] for task in tasks])
        image = axis.imshow(grid, vmin=0, vmax=1, aspect="auto")
        if len(tasks) <= _MOST_TASKS_WRITTEN:
            axis.set_yticks(range(len(tasks)), [task[:14] for task in tasks])
            axis.set_xticks(range(len(rows)), [task[:14] for task in rows], rotation=20)
            for i, j in np.argwhere(np.isfinite(grid)):
                colour = "black" if grid[i, j] > 0.5 else "white"
                axis.text(j, i, f"{grid[i, j]:.2f}", ha="center", va="center", color=colour)
    figure.supxlabel("after learning", fontsize=9)
    figure.colorbar(image, ax=axes, label="normalised return", shrink=0.8, aspect=30)
    return figure
