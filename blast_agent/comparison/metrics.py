"""The measures of continual learning, from normalised returns, and their intervals."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from blast_agent.core.retention import forgetting_loss, retention, sequential_forgetting
from blast_agent.seeds import generator

Matrix = Mapping[str, Mapping[str, float]]  # after task j, the normalised return on task i

_RESAMPLES = 10_000


def matrix_measures(matrix: Matrix) -> dict[str, float | None]:
    latest = list(matrix)[-1]
    final = matrix[latest]
    # What each task has gained since it was learned. The last has had no time to.
    gains = {i: final[i] - matrix[i][i] for i in final if i in matrix}
    whole, earlier = len(gains) == len(final), [g for i, g in gains.items() if i != latest]
    return {
        "performance": retention(final),
        "chi_T": forgetting_loss(final),
        "chi_j": sequential_forgetting(final, latest),
        "forgetting": 0 - fmean(gains.values()) if whole and gains else None,
        "backward_transfer": fmean(earlier) if whole and earlier else None,
        **{
            f"chi_ij/{i}/{j}": score - row[j]
            for j, row in matrix.items()
            for i, score in row.items()
            if i != j and j in row
        },
    }


def forward_transfer(areas: Mapping[str, float], from_scratch: Mapping[str, float]) -> float | None:
    """Continual World's: the share of the area above a new learner's curve that is won."""
    shares = [
        (areas[task] - area) / (1 - area)
        for task, area in from_scratch.items()
        if task in areas and area < 1
    ]
    return fmean(shares) if shares else None


def interval(values: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """The mean and its 95% percentile bootstrap, over online seeds and then each one's others."""
    table, rng = np.array(values, float), generator(0, "bootstrap")
    if table.size == 1:
        return {"mean": float(table.mean()), "low": None, "high": None}
    runs = rng.integers(len(table), size=(_RESAMPLES, len(table), 1))
    seeds = rng.integers(table.shape[1], size=(_RESAMPLES, *table.shape))
    low, high = np.quantile(table[runs, seeds].mean((1, 2)), [0.025, 0.975]).tolist()
    return {"mean": float(table.mean()), "low": low, "high": high}
