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

_MAX_LABELLED_TASKS = 6  # a larger matrix has no room for names and numbers
_TICK_CHARACTERS = 14
_MARKERS = "os^D"
_COLOURS = [f"C{number}" for number in range(10)]  # Matplotlib's default cycle


def with_errors(methods: Sequence[Summary], measure: str) -> tuple[Array, Array]:
    """The (N,) means of a measure, and the (2, N) distances down and up to their intervals' ends.

    The distances are 0 where there is no interval.
    """
    intervals = [method["measures"][measure] for method in methods]
    means = np.array([interval["mean"] for interval in intervals], float)
    lows = [interval["low"] for interval in intervals]
    highs = [interval["high"] for interval in intervals]
    ends = np.array([lows, highs], float)  # None becomes NaN
    return means, np.nan_to_num(np.abs(ends - means))


def performance(methods: Sequence[Summary]) -> Figure:
    """A bar for each method's mean normalised return."""
    figure = Figure((6.4, 0.8 + 0.26 * len(methods)))
    axis = figure.subplots()
    means, errors = with_errors(methods, "performance")
    labels = [short(label(method)) for method in methods]
    axis.barh(range(len(methods)), means, xerr=errors, tick_label=labels)
    axis.set(xlim=(0, 1.02), xlabel="mean normalised return, with 95% interval")
    axis.invert_yaxis()
    return figure


def against_bytes(methods: Sequence[Summary]) -> Figure:
    """Retention against storage, with a line for each method through its sizes."""
    names = list(dict.fromkeys(method["method"] for method in methods))
    figure = Figure((7.6, max(3.6, 0.2 * len(names))))
    axis = figure.subplots()
    styles = cycle(product(_MARKERS, _COLOURS))
    lines: list[Any] = []
    for name in names:
        own = [method for method in methods if method["method"] == name]
        own.sort(key=lambda method: method["measures"]["bytes"]["mean"])
        sizes, _ = with_errors(own, "bytes")
        means, errors = with_errors(own, "performance")
        marker, colour = next(styles)
        lines.append(axis.errorbar(sizes, means, errors, marker=marker, color=colour))
    axis.set(xscale="log", ylim=(-0.02, 1.04), xlabel="kept rows and policy", ylabel="retention")
    axis.xaxis.set_major_formatter(EngFormatter("B"))
    # Within less than a decade there may be no major tick, so the minor ones get labels.
    low, high = axis.get_xlim()
    axis.xaxis.set_minor_formatter(EngFormatter("B") if high < 10 * low else NullFormatter())
    figure.legend(lines, [short(name) for name in names], loc="outside right upper")
    return figure


def matrices(methods: Sequence[Summary]) -> Figure:
    """For each method, the normalised return on each task (down) after each task (across)."""
    figure, axes = panels([label(method) for method in methods], (2.6, 2.0), per_row=4)
    for axis, method in zip(axes, methods, strict=True):
        matrix = method["matrix"]
        stages = list(matrix.values())
        tasks = list(dict.fromkeys(task for scores in stages for task in scores))
        grid = np.array([[scores.get(task, np.nan) for scores in stages] for task in tasks])
        image = axis.imshow(grid, vmin=0, vmax=1, aspect="auto")
        if len(tasks) <= _MAX_LABELLED_TASKS:
            axis.set_yticks(range(len(tasks)), [task[:_TICK_CHARACTERS] for task in tasks])
            stage_names = [task[:_TICK_CHARACTERS] for task in matrix]
            axis.set_xticks(range(len(stages)), stage_names, rotation=20)
            for i, j in np.argwhere(np.isfinite(grid)):
                colour = "black" if grid[i, j] > 0.5 else "white"
                axis.text(j, i, f"{grid[i, j]:.2f}", ha="center", va="center", color=colour)
    figure.supxlabel("after learning", fontsize=9)
    figure.colorbar(image, ax=axes, label="normalised return", shrink=0.8, aspect=30)
    return figure
