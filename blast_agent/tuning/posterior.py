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
    """Weighted draws from the prior. A draw's retention is the surrogate's mean."""

    names: Sequence[str]
    draws: list[Weights]
    retention: Array
    probabilities: Array

    @classmethod
    def of(cls, evidence: TrialHistory, beta: float) -> Self:
        if not 0 <= beta < math.inf:
            raise BlastError(f"beta must be a finite number from 0, not {beta}")
        if not (evidence.current or evidence.earlier):
            raise BlastError("there are no trials to learn from yet: tune makes some")
        points = prior_points(DRAWS, len(evidence.names), generator(0, "posterior"))
        retention = 1 - Surrogate(evidence).loss(points).clip(0, 1)
        likelihood = np.exp(beta * (retention - retention.max()))
        draws = [to_weights(point, evidence.names) for point in points]
        return cls(evidence.names, draws, retention, likelihood / likelihood.sum())

    def sample(self, count: int, seed: int = 0) -> list[Weights]:
        chosen = generator(seed, "sample").choice(len(self.draws), count, p=self.probabilities)
        return [self.draws[i] for i in chosen]

    def summary(self) -> dict[str, dict[str, dict[str, float]]]:
        """The mean and central 90% interval of each share, of the tilt and of retention."""

        def described(values: Sequence[float] | Array) -> dict[str, float]:
            low, high = np.quantile(
                values, [0.05, 0.95], weights=self.probabilities, method="inverted_cdf"
            )
            mean = self.probabilities @ values
            return {"mean": float(mean), "low": float(low), "high": float(high)}

        return {
            "shares": {n: described([draw.shares[n] for draw in self.draws]) for n in self.names},
            "overall": {
                "tilt": described([draw.tilt for draw in self.draws]),
                "retention": described(self.retention),
            },
        }
