"""The paper's posterior over λ: its Gaussian prior times exp(β(retention − 1))."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError
from blast_agent.seeds import generator
from blast_agent.selection.weights import Weights
from blast_agent.tuning.search import Surrogate, TrialHistory, prior_points, to_weights

DEFAULT_BETA = 50.0  # 0.02 more retention makes a λ e times as likely
DRAWS = 8192


@dataclass(frozen=True)
class Posterior:
    """The posterior over λ, held as weighted draws from the prior."""

    names: Sequence[str]  # of the heuristics
    draws: list[Weights]
    retention: Array  # (draws,): the Gaussian process's mean for each draw
    probabilities: Array  # (draws,), which sum to 1

    @classmethod
    def of(cls, history: TrialHistory, beta: float) -> Self:
        """The posterior given the trials so far. A `beta` of 0 gives the prior."""
        if not 0 <= beta < math.inf:
            raise BlastError(f"beta must be a finite number from 0, not {beta}")
        if not (history.current or history.earlier):
            raise BlastError("there are no trials to learn from yet: tune makes some")
        points = prior_points(DRAWS, len(history.names), generator(0, "posterior"))
        retention = 1 - Surrogate(history).loss(points).clip(0, 1)
        likelihood = np.exp(beta * (retention - retention.max()))
        draws = [to_weights(point, history.names) for point in points]
        return cls(history.names, draws, retention, likelihood / likelihood.sum())

    def sample(self, count: int, seed: int = 0) -> list[Weights]:
        """Draw values of λ from the posterior, with replacement.

        :param count: How many to draw.
        :param seed: The same seed gives the same draws.
        :return: Weights, each with its `shares` and `tilt`.
        """
        chosen = generator(seed, "sample").choice(len(self.draws), count, p=self.probabilities)
        return [self.draws[i] for i in chosen]

    def summary(self) -> dict[str, dict[str, dict[str, float]]]:
        """The mean and central 90% interval of each share, of the tilt and of retention.

        :return: `{"shares": {heuristic: figures}, "overall": {"tilt": figures, "retention":
            figures}}`, where `figures` is a dictionary of `mean`, `low` and `high`.
        """

        def described(values: Sequence[float] | Array) -> dict[str, float]:
            low, high = np.quantile(
                values, [0.05, 0.95], weights=self.probabilities, method="inverted_cdf"
            )
            mean = self.probabilities @ values
            return {"mean": float(mean), "low": float(low), "high": float(high)}

        shares = {}
        for name in self.names:
            shares[name] = described([draw.shares[name] for draw in self.draws])
        overall = {
            "tilt": described([draw.tilt for draw in self.draws]),
            "retention": described(self.retention),
        }
        return {"shares": shares, "overall": overall}
