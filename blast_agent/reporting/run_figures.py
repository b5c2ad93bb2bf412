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
_DRAW_STYLES = {"live_learner": "default", "memory_policy": "steps-post"}
_STEPS = "environment steps (thousands)"
_CORNERS = np.array([[0.5, 0.75**0.5], [0, 0], [1, 0]])  # of a triangle: top, left and right
_MAX_POINTS = 1500  # drawn of the pool, and of the kept rows
_MAX_COORDINATES = 256  # of an observation, to keep the SVD of images quick


def curves(tasks: Sequence[TaskRecord], points: Sequence[Measurement]) -> Figure:
    """For each task, the returns of the live learner and the memory policy over the stream."""
    figure, axes = panels([task.name for task in tasks], (4.2, 2.8), sharex=True)
    live = [point for point in points if point.source == "live_learner"]
    boundaries = [
        before.step for before, after in pairwise(live) if before.current_task != after.current_task
    ]
    for task, axis in zip(tasks, axes, strict=True):
        measured = [point for point in points if task.name in point.returns]
        for source, name in _SOURCES.items():
            curve = [point for point in measured if point.source == source]
            steps = [point.step / 1e3 for point in curve]
            returns = [point.returns[task.name].mean for point in curve]
            axis.plot(steps, returns, marker=".", drawstyle=_DRAW_STYLES[source], label=name)
        if task.reference is not None:
            axis.axhline(task.reference, color="grey", linestyle=":", label="reference")
        for step in boundaries:
            axis.axvline(step / 1e3, color="lightgrey", zorder=0)
        axis.set(xlabel=_STEPS, ylabel="return")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def task_by_time(tasks: Sequence[TaskRecord], points: Sequence[Measurement]) -> Figure:
    """A heat map of each task's normalised return. Each measurement holds until the next."""
    measured = {point.source for point in points}
    sources = [source for source in _SOURCES if source in measured]
    size = (8, 0.8 + 0.28 * len(tasks))
    figure, axes = panels([_SOURCES[source] for source in sources], size, per_row=1, sharex=True)
    end = 1.03 * max(point.step for point in points)
    for source, axis in zip(sources, axes, strict=True):
        own = [point for point in points if point.source == source]
        own.sort(key=lambda point: point.step)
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
    """The λ in force, the trials and the posterior, on a triangle with a heuristic at each corner.

    With more than three heuristics, the two leading ones get a corner each and the rest share one.
    """

    def shares(points: Sequence[Weights]) -> Array:
        return np.array([[point.shares.get(name, 0) for name in names] for point in points])

    current = weights.over(names)[None]
    mean_shares = posterior.probabilities @ shares(posterior.draws) if posterior else current[0]
    order = np.argsort(-mean_shares, kind="stable")
    ranks = np.argsort(order)
    corners = _CORNERS[np.minimum(ranks, 2)]  # (heuristics, 2)
    labels = [short(names[i]) for i in order]
    if len(labels) > 3:
        labels = [*labels[:2], "the others"]

    figure = Figure((7, 4.4))
    axis = figure.subplots()
    if posterior:
        x, y = (shares(posterior.draws) @ corners).T
        cells = axis.hexbin(
            x, y, posterior.probabilities, gridsize=20, reduce_C_function=np.sum, cmap="Blues"
        )
        figure.colorbar(cells, label="posterior probability", shrink=0.7)
    tilted = [trial for trial in trials if trial.weights.tilt]  # at a tilt of 0, λ has no effect
    if tilted:
        x, y = (shares([trial.weights for trial in tilted]) @ corners).T
        losses = [trial.loss for trial in tilted]
        dots = axis.scatter(x, y, c=losses, cmap="autumn_r", edgecolors="black", label="trials")
        figure.colorbar(dots, label="a trial's χ_T", shrink=0.7)
    axis.plot(*(current @ corners).T, "*", color="black", markersize=14, label="λ in force")
    axis.fill(*_CORNERS.T, fill=False, edgecolor="grey")
    for (x, y), text in zip(_CORNERS, labels, strict=False):
        offset = 0.05 if y > 0 else -0.08  # above the top corner, and below the others
        axis.text(x, y + offset, text, ha="center")
    axis.set(aspect="equal", xlim=(-0.14, 1.14), ylim=(-0.12, 0.98))
    axis.set_axis_off()
    axis.legend(loc="upper left")
    return figure


def on_principal_axes(pool: Transitions, kept: Array) -> tuple[Array, Array]:
    """Samples of the pool's states and of those at the indices `kept`, each as (N, 2) points.

    The coordinates are the first two principal components of the pool's standardised states.
    """
    rng = np.random.default_rng(0)

    def sampled_states(index: Array) -> Array:
        observations = rows_of(pool.observations, rng.permutation(index)[:_MAX_POINTS])
        parts = flat_columns({"observations": observations}).values()
        table = np.hstack([part.reshape(len(part), -1) for part in parts])
        stride = table.shape[1] // _MAX_COORDINATES + 1
        return table[:, ::stride].astype(float)

    pool_states = sampled_states(np.arange(len(pool)))
    kept_states = sampled_states(kept)
    mean = pool_states.mean(0)
    scale = pool_states.std(0) + 1e-9
    pool_states = (pool_states - mean) / scale
    kept_states = (kept_states - mean) / scale
    axes = np.linalg.svd(pool_states, full_matrices=False).Vh[:2]
    axes = np.pad(axes, ((0, 2 - len(axes)), (0, 0)))  # a state of one number has only one axis
    return pool_states @ axes.T, kept_states @ axes.T


def kept_rows(projections: Mapping[str, tuple[Array, Array]]) -> Figure:
    """For each task, its kept rows over its pool, from what `on_principal_axes` returned."""
    figure, axes = panels(list(projections), (4.2, 3.2))
    for axis, (pool, kept) in zip(axes, projections.values(), strict=True):
        axis.scatter(*pool.T, s=6, color="silver", label="pool", rasterized=True)
        axis.scatter(*kept.T, s=2, color="C3", label="kept", rasterized=True)
        axis.set(xlabel="first principal component", ylabel="second")
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=2, markerscale=3)
    return figure
