"""GP-UCB over λ (the paper's Algorithm 2), as pure functions of the trials so far.

The search runs on the logarithm of each heuristic's pull, tilt × λ. That is a box; its origin is
uniform sampling; and weights that select nearly the same rows lie close together in it.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.seeds import generator
from blast_agent.selection.weights import Weights
from blast_agent.store.records import TrialRecord

MAX_TILT = 100.0
PRIOR_DEVIATION = 2.0  # wide enough for one heuristic to dominate in a fair share of draws
KAPPA = 1.96  # the paper's √β_t
CONFIDENCE = 0.9  # that a winner is better than the incumbent, and not only luckier
OPENING_PULL = 15.0
_TRIALS_FITTED = 300  # the latest; fitting is cubic in their number
_CANDIDATES = 500


def to_point(weights: Weights, names: Sequence[str]) -> Array:
    """`weights` are spelled out: a heuristic that they do not name has no pull."""
    pulls = weights.tilt * np.array([weights.shares.get(name, 0) for name in names])
    return np.asarray(np.log1p(pulls) / np.log1p(MAX_TILT))


def to_weights(point: Array, names: Sequence[str]) -> Weights:
    pulls = np.expm1(point * np.log1p(MAX_TILT))
    shares = dict(zip(names, pulls.tolist(), strict=True))
    return Weights(shares=shares, tilt=float(pulls.sum())).spelled_out(names)


def prior_points(count: int, size: int, rng: np.random.Generator) -> Array:
    """Gaussian draws mapped onto the simplex by a softmax, with a log-uniform tilt."""
    shares = np.exp(rng.normal(0, PRIOR_DEVIATION, (count, size)))
    tilts = np.expm1(rng.random((count, 1)) * np.log1p(MAX_TILT))
    return np.asarray(np.log1p(tilts * shares / shares.sum(1, keepdims=True)) / np.log1p(MAX_TILT))


@dataclass(frozen=True)
class TrialHistory:
    names: Sequence[str]
    current: Sequence[TrialRecord]  # on these rows, with this recipe
    earlier: Sequence[TrialRecord] = ()


class Surrogate:
    """A Gaussian process of χ_T, with a fitted noise term.

    Two more inputs say whether a trial screened and whether it is of earlier rows, so their
    length scales learn how far each kind can be trusted.
    """

    def __init__(self, evidence: TrialHistory):
        from skopt.learning import GaussianProcessRegressor
        from skopt.learning.gaussian_process.kernels import ConstantKernel, Matern

        trials = [(t, True) for t in evidence.earlier] + [(t, False) for t in evidence.current]
        trials = trials[-_TRIALS_FITTED:]
        inputs = np.array(
            [[*to_point(t.weights, evidence.names), t.screening, old] for t, old in trials]
        )
        losses = np.array([trial.loss for trial, _ in trials])
        self.tried = inputs[:, :-2]
        self._mean, self._scale = losses.mean(), losses.std() or 1.0
        scales = Matern([0.7] * len(evidence.names) + [2, 2], (0.3, 5), nu=2.5)
        self._process = GaussianProcessRegressor(
            ConstantKernel(1, (0.1, 10)) * scales, noise="gaussian", alpha=1e-4
        )
        with warnings.catch_warnings(action="ignore"):  # few points seldom pin the kernel down
            self._process.fit(inputs, (losses - self._mean) / self._scale)

    def _inputs(self, points: Array, screening: bool) -> Array:
        return np.hstack([points, np.full((len(points), 2), [screening, False])])

    def loss(self, points: Array) -> Array:
        """The posterior mean, for the real learner on the current rows."""
        predicted = self._process.predict(self._inputs(points, screening=False))
        return np.asarray(self._mean + self._scale * predicted)

    def chance_better(self, point: Array, other: Array) -> float:
        inputs = self._inputs(np.stack([point, other]), screening=False)
        mean, covariance = self._process.predict(inputs, return_cov=True)
        variance = covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1]
        return NormalDist(sigma=max(variance, 1e-12) ** 0.5).cdf(mean[1] - mean[0])

    def most_promising(self, points: Array, count: int) -> list[int]:
        """By lower bound. Each choice narrows the bounds around it (Desautels et al., 2014)."""
        mean, covariance = self._process.predict(self._inputs(points, True), return_cov=True)
        chosen = []
        for _ in range(count):
            best = int(np.argmin(mean - KAPPA * np.sqrt(covariance.diagonal().clip(0))))
            column = covariance[best].copy()
            covariance -= np.outer(column, column) / (column[best] + self._process.noise_ + 1e-4)
            mean[best] = np.inf  # on the same seed it would give the same result
            chosen.append(best)
        return chosen


def opening(names: Sequence[str], incumbent: Weights) -> list[Weights]:
    """The incumbent, uniform sampling and each heuristic alone, which the prior seldom draws."""
    alone = np.eye(len(names)) * np.log1p(OPENING_PULL) / np.log1p(MAX_TILT)
    others = [to_weights(point, names) for point in (np.zeros(len(names)), *alone)]
    return [incumbent.spelled_out(names), *others[not incumbent.tilt :]]


def propose(evidence: TrialHistory, incumbent: Weights, count: int, seed: int) -> list[Weights]:
    """The opening, of which earlier rows' trials leave only the first two, then GP-UCB."""
    names, done = evidence.names, len(evidence.current)
    rng = generator(seed, "search", done, len(evidence.earlier))
    fixed = opening(names, incumbent)
    informed = done + len(evidence.earlier) >= len(fixed)
    fixed = fixed[: 2 if len(evidence.earlier) >= len(fixed) else None][done : done + count]
    points, count = prior_points(max(_CANDIDATES, count), len(names), rng), count - len(fixed)
    chosen: Sequence[int] = range(count)
    if count and informed:
        surrogate = Surrogate(evidence)
        leaders = surrogate.tried[np.argsort(surrogate.loss(surrogate.tried))[:5]]
        near = rng.normal(rng.choice(leaders, _CANDIDATES), 0.15).clip(0, 1)
        points = np.vstack([points, near])
        chosen = surrogate.most_promising(points, count)
    return fixed + [to_weights(points[i], names) for i in chosen]


def ranked(evidence: TrialHistory) -> list[Weights]:
    """Each λ tried on these rows, by posterior mean loss: the best single trial is mostly luck."""
    tried = list({repr(t.weights): t.weights for t in evidence.current}.values())
    losses = Surrogate(evidence).loss(np.array([to_point(w, evidence.names) for w in tried]))
    return [tried[i] for i in np.argsort(losses, kind="stable")]


def winner(evidence: TrialHistory, contenders: Sequence[Weights], incumbent: Weights) -> Weights:
    """The contender of lowest posterior mean loss that is likely to beat the incumbent."""
    surrogate = Surrogate(evidence)
    own, *points = (to_point(weights, evidence.names) for weights in (incumbent, *contenders))
    likely = [i for i, p in enumerate(points) if surrogate.chance_better(p, own) >= CONFIDENCE]
    best = min(likely, key=lambda i: surrogate.loss(points[i][None])[0], default=None)
    return incumbent if best is None else contenders[best]
