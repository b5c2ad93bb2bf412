"""λ: how much each heuristic counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from blast_agent.schema import Schema
from blast_agent.transitions import Array

Share = Annotated[float, Field(ge=0)]


def ranks(scores: Array) -> Array:
    """Scores as ranks in [0, 1]; ties share their mean rank."""
    _, group, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts + 1) / 2)[group] / max(len(scores) - 1, 1))


def min_max(scores: Array) -> Array:
    wide = scores.astype(np.float64)
    return np.asarray((wide - wide.min()) / (np.ptp(wide) or 1))


class Weights(Schema):
    """λ by heuristic, and how strongly the tilted pruner follows λ·h (0 is uniform)."""

    shares: dict[str, Share] = Field(default_factory=dict)
    tilt: Share = 2.0

    def over(self, names: Sequence[str]) -> Array:
        """λ on the simplex of `names`; a heuristic without a share gets an average one."""
        shares = np.array([self.shares.get(name, 1 / len(names)) for name in names])
        return shares / shares.sum() if shares.any() else np.full(len(names), 1 / len(names))

    def combine(self, scores: Mapping[str, Array], normalise: Callable[[Array], Array]) -> Array:
        """λ·h for each row. Heuristics have unrelated scales, so each is normalised first."""
        names = sorted(scores)
        return np.asarray(self.over(names) @ np.stack([normalise(scores[n]) for n in names]))
