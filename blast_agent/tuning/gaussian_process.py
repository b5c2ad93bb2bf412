"""The model and the choice of GP-UCB, which the searches over λ and over blends share."""

import warnings
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from blast_agent.data.transitions import Array

KAPPA = 1.96  # the paper's √β_t

_LONGEST_SCALE = 5
_AMPLITUDE_BOUNDS = (0.1, 10)
_JITTER = 1e-4  # added to the kernel's diagonal


class GaussianProcess:
    """A Matérn process of (N,) `losses` at (N, D) `inputs`, with a fitted noise term.

    The fitted length scales start from `length_scales`, and stay above `shortest_scale`.
    """

    def __init__(
        self, inputs: Array, losses: Array, length_scales: Sequence[float], shortest_scale: float
    ):
        from skopt.learning import GaussianProcessRegressor
        from skopt.learning.gaussian_process.kernels import ConstantKernel, Matern

        self._mean = losses.mean()
        self._scale = losses.std() or 1.0
        matern = Matern(length_scales, (shortest_scale, _LONGEST_SCALE), nu=2.5)
        kernel = ConstantKernel(1, _AMPLITUDE_BOUNDS) * matern
        self._process = GaussianProcessRegressor(kernel, noise="gaussian", alpha=_JITTER)
        with warnings.catch_warnings(action="ignore"):  # few points seldom pin the kernel down
            self._process.fit(inputs, (losses - self._mean) / self._scale)

    def loss(self, inputs: Array) -> Array:
        """(N,) the posterior mean."""
        return np.asarray(self._mean + self._scale * self._process.predict(inputs))

    def lower_bounds(self, inputs: Array) -> Array:
        """(N,) the lower confidence bound on the loss."""
        with warnings.catch_warnings(action="ignore"):  # rounding can make a variance negative
            mean, deviation = self._process.predict(inputs, return_std=True)
        return np.asarray(self._mean + self._scale * (mean - KAPPA * deviation))

    def chance_better(self, pair: Array) -> float:
        """The posterior probability that the first of two inputs has the lower loss."""
        mean, covariance = self._process.predict(pair, return_cov=True)
        variance = covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1]
        return NormalDist(sigma=max(variance, 1e-12) ** 0.5).cdf(mean[1] - mean[0])

    def most_promising(self, inputs: Array, count: int) -> list[int]:
        """Indices of `count` inputs to try, chosen by the lowest confidence bound on the loss.

        Each choice narrows the bounds around it, as its trial will (Desautels et al., 2014).
        """
        mean, covariance = self._process.predict(inputs, return_cov=True)
        chosen = []
        for _ in range(count):
            lower_bounds = mean - KAPPA * np.sqrt(covariance.diagonal().clip(0))
            best = int(np.argmin(lower_bounds))
            column = covariance[best].copy()
            covariance -= np.outer(column, column) / (column[best] + self._process.noise_ + _JITTER)
            mean[best] = np.inf  # on the same seed it would give the same result
            chosen.append(best)
        return chosen
