"""The measures of continual learning, from normalised returns, and their intervals."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from blast_agent.core.retention import forgetting_loss, retention, sequential_forgetting
from blast_agent.seeds import generator

Matrix = Mapping[str, Mapping[str, float]]  # [j][i]: the normalised return on task i after task j

_RESAMPLES = 10_000


def matrix_measures(matrix: Matrix) -> dict[str, float | None]:
    """The measures of one run, by name. Those that its matrix has too few rows for are None."""
    latest = list(matrix)[-1]
    final = matrix[latest]
    measures: dict[str, float | None] = {
        "performance": retention(final),
        "chi_T": forgetting_loss(final),
        "chi_j": sequential_forgetting(final, latest),
        "forgetting": None,
        "backward_transfer": None,
    }

    if final and all(task in matrix for task in final):
        # What each task has gained since it was learned.
        gains = {task: final[task] - matrix[task][task] for task in final}
        measures["forgetting"] = 0 - fmean(gains.values())  # negating would turn 0.0 into -0.0
        earlier_gains = [gain for task, gain in gains.items() if task != latest]
        if earlier_gains:
            measures["backward_transfer"] = fmean(earlier_gains)

    for after, scores in matrix.items():
        if after not in scores:
            continue
        for task, score in scores.items():
            if task != after:
                measures[f"chi_ij/{task}/{after}"] = score - scores[after]
    return measures


def forward_transfer(areas: Mapping[str, float], from_scratch: Mapping[str, float]) -> float | None:
    """Continual World's forward transfer: the mean over tasks of (A − A₀) / (1 − A₀).

    A is the area under a task's normalised learning curve, and A₀ that of a learner from scratch.
    """
    shares = []
    for task, scratch_area in from_scratch.items():
        if task in areas and scratch_area < 1:
            shares.append((areas[task] - scratch_area) / (1 - scratch_area))
    return fmean(shares) if shares else None


def interval(values: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """The `mean` of (online seeds, offline seeds) values, and a 95% interval, `low` to `high`.

    The interval is a percentile bootstrap that resamples the online seeds, and then the offline
    seeds within each. A single value has none.
    """
    table = np.array(values, float)
    mean = float(table.mean())
    if table.size == 1:
        return {"mean": mean, "low": None, "high": None}
    online_count, offline_count = table.shape
    rng = generator(0, "bootstrap")
    online = rng.integers(online_count, size=(_RESAMPLES, online_count, 1))
    offline = rng.integers(offline_count, size=(_RESAMPLES, online_count, offline_count))
    resampled_means = table[online, offline].mean(axis=(1, 2))
    low, high = np.quantile(resampled_means, [0.025, 0.975]).tolist()
    return {"mean": mean, "low": low, "high": high}
