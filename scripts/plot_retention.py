"""Draws a run's retention curves: python scripts/plot_retention.py RUN OUT.png"""

import sys
from itertools import pairwise
from pathlib import Path

import matplotlib.pyplot as plt

from blast_agent.store.folder import RunFolder

with RunFolder(Path(sys.argv[1])).read() as catalog:
    tasks, points = catalog.tasks, catalog.measurements

columns = min(len(tasks), 3)
rows = -(-len(tasks) // columns)
figure, axes = plt.subplots(
    rows,
    columns,
    figsize=(4.6 * columns, 3 * rows),
    sharex=True,
    squeeze=False,
    layout="constrained",
)
for unused in axes.flat[len(tasks) :]:
    unused.remove()
live = [point for point in points if point.source == "live_learner"]
ends = [a.step for a, b in pairwise(live) if a.current_task != b.current_task]
for task, axis in zip(tasks, axes.flat, strict=False):
    for source, style in [("live_learner", "default"), ("memory_policy", "steps-post")]:
        curve = [p for p in points if p.source == source and task.name in p.returns]
        steps, returns = [p.step / 1000 for p in curve], [p.returns[task.name].mean for p in curve]
        axis.plot(steps, returns, marker=".", drawstyle=style, label=source.replace("_", " "))
    axis.axhline(task.reference, color="grey", linestyle=":", label="reference")
    for step in ends:
        axis.axvline(step / 1000, color="lightgrey", zorder=0)
    axis.set(title=task.name, xlabel="environment steps (thousands)", ylabel="return")
figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
figure.savefig(sys.argv[2], dpi=110)
