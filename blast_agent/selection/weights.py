"""λ: how much each heuristic counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError, unknown
from blast_agent.schema import Schema

Share = Annotated[float, Field(ge=0)]

USUAL_PULLS = {"closeness": 30.0}
_USUAL_PULL = 0.5


def ranks(scores: Array) -> Array:
    """Scores as ranks in [0, 1]; ties share their mean rank."""
    _, group, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts + 1) / 2)[group] / max(len(scores) - 1, 1))


def min_max(scores: Array) -> Array:
    wide = scores.astype(np.float64)
    return np.asarray((wide - wide.min()) / (np.ptp(wide) or 1))


class Weights(Schema):
    """λ by heuristic, and how strongly the tilted pruner follows λ·h (0 is uniform).

    A heuristic without a share has its usual one. Together they pull with tilt × share each.
    """

    shares: dict[str, Share] = Field(default_factory=dict)
    tilt: Share = 2.0

    def _shares(self, names: Sequence[str]) -> Array:
        total = sum(self.shares.values()) or 1
        own = {name: share / total for name, share in self.shares.items()}
        # Scaled by the tilt, so that one tuned on other heuristics does not magnify this one.
        usual = 1 / max(self.tilt, 2)
        return np.array([own.get(n, usual * USUAL_PULLS.get(n, _USUAL_PULL)) for n in names])

    def over(self, names: Sequence[str]) -> Array:
        """λ on the simplex of `names`."""
        shares = self._shares(names)
        return shares / shares.sum() if shares.any() else np.full(len(names), 1 / len(names))

    def tilt_over(self, names: Sequence[str]) -> float:
        """The part of the tilt that falls to `names`."""
        return float(self.tilt * self._shares(names).sum())

    def spelled_out(self, names: Sequence[str]) -> "Weights":
        """The same pulls, with a share for each of `names` and for nothing else."""
        if self.shares.keys() == set(names) and math.isclose(sum(self.shares.values()), 1):
            return self
        shares = dict(zip(names, self.over(names).tolist(), strict=True))
        return Weights(shares=shares, tilt=self.tilt_over(names))

    def changed(
        self, names: Sequence[str], shares: "Weights | Mapping[str, float] | None", tilt: Any
    ) -> "Weights":
        """With a caller's shares, among which an unnamed heuristic has none, or tilt, or both."""
        base = (shares if isinstance(shares, Weights) else self).spelled_out(names)
        wanted = dict(shares) if isinstance(shares, Mapping) else base.shares
        for name in wanted.keys() - set(names):
            raise BlastError(unknown("heuristic", name, names))
        chosen = base.updated(shares=dict.fromkeys(names, 0.0) | wanted, tilt=tilt)
        if not any(chosen.shares.values()):
            raise BlastError("weights: give some heuristic a share; a tilt of 0 samples uniformly")
        return chosen.spelled_out(names)

    def combine(self, scores: Mapping[str, Array], normalise: Callable[[Array], Array]) -> Array:
        """λ·h for each row. Heuristics have unrelated scales, so each is normalised first."""
        names = sorted(scores)
        return np.asarray(self.over(names) @ np.stack([normalise(scores[n]) for n in names]))
