"""λ: how much each heuristic counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError, unknown
from blast_agent.schema import Schema

Share = Annotated[float, Field(ge=0)]

# The pull of a heuristic that has not been given a share.
_DEFAULT_PULLS = {"closeness": 30.0}
_OTHER_DEFAULT_PULL = 0.5
_DEFAULT_TILT = 2.0


def ranks(scores: Array) -> Array:
    """Scores as ranks in [0, 1]; ties share their mean rank."""
    _, value_index, counts = np.unique(scores, return_inverse=True, return_counts=True)
    mean_ranks = np.cumsum(counts) - (counts + 1) / 2
    return np.asarray(mean_ranks[value_index] / max(len(scores) - 1, 1))


def min_max(scores: Array) -> Array:
    """Scores scaled to [0, 1]; all zero if they are equal."""
    wide = scores.astype(np.float64)
    return np.asarray((wide - wide.min()) / (np.ptp(wide) or 1))


class Weights(Schema):
    """λ by heuristic, and how strongly the tilted pruner follows λ·h (0 is uniform).

    A heuristic's pull is tilt × its share. One that is not in `shares` has its default pull.
    """

    shares: dict[str, Share] = Field(default_factory=dict)
    tilt: Share = _DEFAULT_TILT

    def _shares(self, names: Sequence[str]) -> Array:
        total = sum(self.shares.values()) or 1
        # Dividing by the tilt keeps one that was tuned on other heuristics from magnifying a
        # default pull.
        share_per_pull = 1 / max(self.tilt, _DEFAULT_TILT)
        shares = []
        for name in names:
            if name in self.shares:
                shares.append(self.shares[name] / total)
            else:
                shares.append(share_per_pull * _DEFAULT_PULLS.get(name, _OTHER_DEFAULT_PULL))
        return np.array(shares)

    def over(self, names: Sequence[str]) -> Array:
        """λ as an array in the order of `names`, which sums to 1."""
        shares = self._shares(names)
        if not shares.any():
            return np.full(len(names), 1 / len(names))
        return np.asarray(shares / shares.sum())

    def tilt_over(self, names: Sequence[str]) -> float:
        """The sum of the pulls of `names`: the tilt for a task that has only those heuristics."""
        return float(self.tilt * self._shares(names).sum())

    def spelled_out(self, names: Sequence[str]) -> Weights:
        """The same pulls, with a share for each of `names` and for nothing else."""
        if self.shares.keys() == set(names) and math.isclose(sum(self.shares.values()), 1):
            return self
        shares = dict(zip(names, self.over(names).tolist(), strict=True))
        return Weights(shares=shares, tilt=self.tilt_over(names))

    def changed(
        self,
        names: Sequence[str],
        shares: Weights | Mapping[str, float] | None,
        tilt: float | None,
    ) -> Weights:
        """A copy over `names` with a caller's `shares` or `tilt`, where those are not None.

        A heuristic that a mapping of shares leaves out gets a share of 0.
        """
        source = shares if isinstance(shares, Weights) else self
        base = source.spelled_out(names)
        wanted = dict(shares) if isinstance(shares, Mapping) else base.shares
        for name in wanted:
            if name not in names:
                raise BlastError(unknown("heuristic", name, names))
        chosen = base.updated(shares=dict.fromkeys(names, 0.0) | wanted, tilt=tilt)
        if not any(chosen.shares.values()):
            raise BlastError("weights: give some heuristic a share; a tilt of 0 samples uniformly")
        return chosen.spelled_out(names)

    def combine(self, scores: Mapping[str, Array], normalise: Callable[[Array], Array]) -> Array:
        """(N,) λ·h for each row. Heuristics have unrelated scales, so each is normalised first."""
        names = sorted(scores)
        normalised = np.stack([normalise(scores[name]) for name in names])
        return np.asarray(self.over(names) @ normalised)
