"""GP-UCB over blends of a few tasks, as pure functions of the episodes so far.

A blend is a point on the simplex: the share of each task in the policy's action.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.seeds import generator
from blast_agent.tuning.gaussian_process import GaussianProcess

_LENGTH_SCALE = 0.5
_SHORTEST_SCALE = 0.15  # a gait can be lost within so small a change
_CANDIDATES = 200
_SAME_BLEND = 0.01
_CONCENTRATION = 0.6  # under 1 favours the edges of the simplex, where good blends often lie
_LEAST_SHARE = 0.05  # a smaller one would cost a pass of the actor, and change little


def prior_blends(count: int, size: int, rng: np.random.Generator) -> Array:
    """(count, size) blends."""
    blends = rng.dirichlet([_CONCENTRATION] * size, count)
    blends[blends < _LEAST_SHARE] = 0
    return np.asarray(blends / blends.sum(1, keepdims=True))


@dataclass(frozen=True)
class BlendTrials:
    """Blends, each with the return of one episode. The search starts from the first."""

    blends: Array  # (N, tasks)
    returns: Array  # (N,)

    def extended(self, blend: Array, returns: list[float]) -> Self:
        blends = np.vstack([self.blends, *[blend] * len(returns)])
        return type(self)(blends, np.append(self.returns, returns))

    @cached_property
    def _process(self) -> GaussianProcess:
        length_scales = [_LENGTH_SCALE] * self.blends.shape[1]
        return GaussianProcess(self.blends, -self.returns, length_scales, _SHORTEST_SCALE)

    def _candidates(self, seed: int) -> Array:
        rng = generator(seed, "blends", len(self.returns))
        return prior_blends(_CANDIDATES, self.blends.shape[1], rng)

    def propose(self, seed: int) -> Array:
        """Halfway from the first blend to each other task, and then GP-UCB's choice."""
        start = self.blends[0]
        for corner in np.eye(len(start))[start < 0.9]:
            halfway = (start + corner) / 2
            if not np.isclose(self.blends, halfway).all(1).any():
                return np.asarray(halfway)
        candidates = self._candidates(seed)
        # Many draws land on a corner, where one lucky episode would keep the search.
        distances = np.abs(candidates[:, None] - self.blends).max(2).min(1)
        candidates = candidates[distances >= min(_SAME_BLEND, distances.max())]
        (best,) = self._process.most_promising(candidates, 1)
        return np.asarray(candidates[best])

    @property
    def leader(self) -> Array:
        """The tried blend with the best posterior mean, as the best episode is partly luck."""
        return np.asarray(self.blends[self._process.loss(self.blends).argmin()])

    def expected(self, blend: Array) -> float:
        return -float(self._process.loss(blend[None])[0])

    def upper_bound(self, seed: int) -> float:
        """The most that any blend may yet turn out to earn."""
        return -float(self._process.lower_bounds(self._candidates(seed)).min())
