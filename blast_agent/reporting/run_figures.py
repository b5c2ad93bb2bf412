"""Figures of one run folder."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from blast_agent.core.retention import normalised
from blast_agent.data.transitions import Array, Transitions, flat_columns, rows_of
from blast_agent.reporting.drawing import panels, short
from blast_agent.selection.weights import Weights
from blast_agent.store.records import Measurement, TaskRecord, TrialRecord
from blast_agent.tuning.posterior import Posterior

_SOURCES = {"live_learner": "live learner", "memory_policy": "memory policy"}
_STEPS = "environment steps (thousands)"
_CORNERS = np.array([[0.5, 0.75**0.5], [0, 0], [1, 0]])
_POINTS = 1500  # of each kind of row
_COORDINATES = 256


def curves(tasks: Sequence[TaskRecord], points: Sequence[Measurement]) -> Figure:
    figure, axes = panels([task.name for task in tasks], (4.2, 2.8), sharex=True)
    live = [point for point in points if point.source == "live_learner"]
    ends = [a.step for a, b in pairwise(live) if a.current_task != b.current_task]
    for task, axis in zip(tasks, axes, strict=True):
        for (source, name), style in zip(_SOURCES.items(), ("default", "steps-post"), strict=True):
            curve = [p for p in points if p.source == source and task.name in p.returns]
            steps, returns = (
                [p.step / 1e3 for p in curve],
                [p.returns[task.name].mean for p in curve],
            )
            axis.plot(steps, returns, marker=".", drawstyle=style, label=name)
        if task.reference is not None:
            axis.axhline(task.reference, color="grey", linestyle=":", label="reference")
        for step in ends:
            axis.axvline(step / 1e3, color="lightgrey", zorder=0)
        axis.set(xlabel=_STEPS, ylabel="return")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def task_by_time(tasks: Sequence[TaskRecord], points: Sequence[Measurement]) -> Figure:
    """Each measurement holds until the next."""
    sources = [source for source in _SOURCES if any(p.source == source for p in points)]
    size = (8, 0.8 + 0.28 * len(tasks))
    figure, axes = panels([_SOURCES[source] for source in sources], size, most=1, sharex=True)
    end = 1.03 * max(point.step for point in points)
    for source, axis in zip(sources, axes, strict=True):
        own = sorted((p for p in points if p.source == source), key=lambda point: point.step)
        scores = [normalised(point.returns, tasks) for point in own]
        grid = [[score.get(task.name, np.nan) for score in scores] for task in tasks]
        edges = np.array([*(point.step for point in own), end]) / 1e3
        image = axis.pcolormesh(edges, range(len(tasks) + 1), grid, vmin=0, vmax=1, rasterized=True)
        axis.set_yticks(np.arange(len(tasks)) + 0.5, [short(task.name) for task in tasks])
        axis.set(ylim=(len(tasks), 0), xlim=(0, end / 1e3))
    axes[-1].set_xlabel(_STEPS)
    figure.colorbar(image, ax=axes, label="normalised return")
    return figure


def simplex(
    names: Sequence[str],
    weights: Weights,
    trials: Sequence[TrialRecord],
    posterior: Posterior | None,
) -> Figure:
    """With over three heuristics, the corners are the two leading ones and all the others."""

    def shares(points: Sequence[Weights]) -> Array:
        return np.array([[point.shares.get(name, 0) for name in names] for point in points])

    current = weights.over(names)[None]
    lead = posterior.probabilities @ shares(posterior.draws) if posterior else current[0]
    order = np.argsort(-lead, kind="stable")
    corners = _CORNERS[np.minimum(np.argsort(order), 2)]
    labels = (
        [short(names[i]) for i in order]
        if len(names) <= 3
        else [*(short(names[i]) for i in order[:2]), "the others"]
    )

    figure = Figure((7, 4.4))
    axis = figure.subplots()
    if posterior:
        x, y = (shares(posterior.draws) @ corners).T
        cells = axis.hexbin(
            x, y, posterior.probabilities, gridsize=20, reduce_C_function=np.sum, cmap="Blues"
        )
        figure.colorbar(cells, label="posterior probability", shrink=0.7)
    if tilted := [trial for trial in trials if trial.weights.tilt]:
        x, y = (shares([trial.weights for trial in tilted]) @ corners).T
        losses = [trial.loss for trial in tilted]
        dots = axis.scatter(x, y, c=losses, cmap="autumn_r", edgecolors="black", label="trials")
        figure.colorbar(dots, label="a trial's χ_T", shrink=0.7)
    axis.plot(*(current @ corners).T, "*", color="black", markersize=14, label="λ in force")
    axis.fill(*_CORNERS.T, fill=False, edgecolor="grey")
    for (x, y), text in zip(_CORNERS, labels, strict=False):
        axis.text(x, y + (0.05 if y else -0.08), text, ha="center")
    axis.set(aspect="equal", xlim=(-0.14, 1.14), ylim=(-0.12, 0.98))
    axis.set_axis_off()
    axis.legend(loc="upper left")
    return figure


def on_principal_axes(pool: Transitions, kept: Array) -> tuple[Array, Array]:
    """Samples of the pool's states and of the kept ones, in the pool's two main directions."""
    rng = np.random.default_rng(0)

    def states(index: Array) -> Array:
        parts = flat_columns({"": rows_of(pool.observations, rng.permutation(index)[:_POINTS])})
        table = np.hstack([part.reshape(len(part), -1) for part in parts.values()])
        return table[:, :: table.shape[1] // _COORDINATES + 1].astype(float)

    everything, chosen = states(np.arange(len(pool))), states(kept)
    mean, scale = everything.mean(0), everything.std(0) + 1e-9
    axes = np.linalg.svd((everything - mean) / scale, full_matrices=False).Vh[:2]
    axes = np.pad(axes, ((0, 2 - len(axes)), (0, 0)))
    return (everything - mean) / scale @ axes.T, (chosen - mean) / scale @ axes.T


def kept_rows(projections: Mapping[str, tuple[Array, Array]]) -> Figure:
    figure, axes = panels(list(projections), (4.2, 3.2))
    for axis, (everything, chosen) in zip(axes, projections.values(), strict=True):
        axis.scatter(*everything.T, s=6, color="silver", label="pool", rasterized=True)
        axis.scatter(*chosen.T, s=2, color="C3", label="kept", rasterized=True)
        axis.set(xlabel="first principal component", ylabel="second")
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, markerscale=3)
    return figure
