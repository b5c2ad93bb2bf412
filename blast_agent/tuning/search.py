"""GP-UCB over λ (the paper's Algorithm 2), as pure functions of the trials so far.

The search runs on points with a coordinate for each heuristic: log(1 + pull), scaled to [0, 1],
where the pull is tilt × share of λ. The origin is uniform sampling, and weights that select nearly
the same rows lie close together. The incumbent is the λ in force.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.seeds import generator
from blast_agent.selection.weights import Weights
from blast_agent.store.records import TrialRecord
from blast_agent.tuning.gaussian_process import GaussianProcess

MAX_TILT = 100.0
PRIOR_DEVIATION = 2.0  # wide enough for one heuristic to dominate in a fair share of draws
CONFIDENCE = 0.9  # that a winner is better than the incumbent, and not only luckier
OPENING_PULL = 15.0  # of a heuristic that is tried alone

_TRIALS_FITTED = 300  # the latest; fitting is cubic in their number
_PULL_LENGTH_SCALE = 0.7  # where the kernel's fit starts
_FLAG_LENGTH_SCALE = 2.0
_SHORTEST_SCALE = 0.3

_CANDIDATES = 500  # from the prior, and as many again near the best points tried
_BEST_POINTS = 5
_NEARBY_DEVIATION = 0.15
_SAME_POINT = 1e-9
_SHORT_OPENING = 2  # the incumbent and uniform sampling


def _to_coordinates(pulls: Array) -> Array:
    return np.asarray(np.log1p(pulls) / np.log1p(MAX_TILT))


def _to_pulls(coordinates: Array) -> Array:
    return np.asarray(np.expm1(coordinates * np.log1p(MAX_TILT)))


def to_point(weights: Weights, names: Sequence[str]) -> Array:
    """The (len(names),) point of `weights`. A heuristic without a share in them has no pull."""
    shares = np.array([weights.shares.get(name, 0) for name in names])
    return _to_coordinates(weights.tilt * shares)


def to_weights(point: Array, names: Sequence[str]) -> Weights:
    """The inverse of `to_point`."""
    pulls = _to_pulls(point)
    shares = dict(zip(names, pulls.tolist(), strict=True))
    return Weights(shares=shares, tilt=float(pulls.sum())).spelled_out(names)


def prior_points(count: int, size: int, rng: np.random.Generator) -> Array:
    """(count, size) points. λ is a softmax of Gaussian draws, and 1 + tilt is log-uniform."""
    shares = np.exp(rng.normal(0, PRIOR_DEVIATION, (count, size)))
    tilts = _to_pulls(rng.random((count, 1)))
    return _to_coordinates(tilts * shares / shares.sum(1, keepdims=True))


@dataclass(frozen=True)
class TrialHistory:
    """The trials that a search learns from."""

    names: Sequence[str]  # of the heuristics
    current: Sequence[TrialRecord]  # on these rows, with this recipe
    earlier: Sequence[TrialRecord] = ()  # on other rows, or with another recipe


def _process_inputs(points: Array, *, screening: bool) -> Array:
    """(N, heuristics + 2): the points with the two flags of a trial on the current rows."""
    flags = np.full((len(points), 2), [screening, False], dtype=float)
    return np.hstack([points, flags])


class Surrogate:
    """A Gaussian process of the trials' unclipped loss.

    Beside the point, two flags say whether a trial screened and whether it is an earlier one. Their
    fitted length scales decide how far each kind of trial is trusted.
    """

    def __init__(self, history: TrialHistory):
        trials = [(trial, True) for trial in history.earlier]
        trials += [(trial, False) for trial in history.current]
        trials = trials[-_TRIALS_FITTED:]
        self.tried = np.array([to_point(trial.weights, history.names) for trial, _ in trials])
        flags = np.array([[trial.screening, earlier] for trial, earlier in trials], dtype=float)
        losses = np.array([trial.unclipped_loss for trial, _ in trials])
        length_scales = [_PULL_LENGTH_SCALE] * len(history.names) + [_FLAG_LENGTH_SCALE] * 2
        self._process = GaussianProcess(
            np.hstack([self.tried, flags]), losses, length_scales, _SHORTEST_SCALE
        )

    def loss(self, points: Array) -> Array:
        """(N,) the posterior mean at each of N points, for full training on the current rows."""
        return self._process.loss(_process_inputs(points, screening=False))

    def chance_better(self, point: Array, other: Array) -> float:
        """The posterior probability that `point` has a lower loss than `other`."""
        pair = _process_inputs(np.stack([point, other]), screening=False)
        return self._process.chance_better(pair)

    def most_promising(self, points: Array, count: int) -> list[int]:
        """Indices of the `count` points to screen next."""
        return self._process.most_promising(_process_inputs(points, screening=True), count)


def opening(names: Sequence[str], incumbent: Weights) -> list[Weights]:
    """The incumbent, uniform sampling and each heuristic alone, which the prior seldom draws."""
    weights = [incumbent.spelled_out(names)]
    if incumbent.tilt != 0:  # or else the incumbent is uniform sampling already
        weights.append(to_weights(np.zeros(len(names)), names))
    for point in _to_coordinates(OPENING_PULL * np.eye(len(names))):
        weights.append(to_weights(point, names))
    return weights


def propose(
    history: TrialHistory,
    incumbent: Weights,
    count: int,
    seed: int,
    longest_opening: float = np.inf,
) -> list[Weights]:
    """The next `count` weights to screen: what is left of the opening, then GP-UCB's choices.

    Draws from the prior replace GP-UCB until there are as many trials as the opening has entries.
    If the earlier trials alone are that many, only the opening's first two entries are tried.
    """
    names = history.names
    current_count = len(history.current)
    earlier_count = len(history.earlier)
    rng = generator(seed, "search", current_count, earlier_count)

    planned = opening(names, incumbent)
    planned = planned[: int(np.clip(longest_opening, _SHORT_OPENING, len(planned)))]
    enough_to_fit = current_count + earlier_count >= len(planned)
    if earlier_count >= len(planned):
        planned = planned[:_SHORT_OPENING]
    proposals = planned[current_count : current_count + count]
    missing = count - len(proposals)

    points = prior_points(max(_CANDIDATES, count), len(names), rng)
    if missing and enough_to_fit:
        surrogate = Surrogate(history)
        by_loss = np.argsort(surrogate.loss(surrogate.tried))
        centres = rng.choice(surrogate.tried[by_loss[:_BEST_POINTS]], _CANDIDATES)
        nearby = rng.normal(centres, _NEARBY_DEVIATION).clip(0, 1)
        points = np.vstack([points, nearby])
        # Clipping can land on a corner that has been tried, and its trial would only repeat.
        for weights in [*(trial.weights for trial in history.current), *proposals]:
            points = points[abs(points - to_point(weights, names)).max(1) > _SAME_POINT]
        chosen = points[surrogate.most_promising(points, missing)]
    else:
        chosen = points[:missing]
    return proposals + [to_weights(point, names) for point in chosen]


def ranked(history: TrialHistory) -> list[Weights]:
    """Each λ tried on these rows, best first.

    The order is that of the posterior mean loss, because the best single trial is mostly luck.
    """
    distinct = {repr(trial.weights): trial.weights for trial in history.current}
    tried = list(distinct.values())
    points = np.array([to_point(weights, history.names) for weights in tried])
    losses = Surrogate(history).loss(points)
    return [tried[i] for i in np.argsort(losses, kind="stable")]


def winner(history: TrialHistory, contenders: Sequence[Weights], incumbent: Weights) -> Weights:
    """The contender of lowest posterior mean loss among those likely to beat the incumbent.

    If none is likely to, the incumbent wins.
    """
    surrogate = Surrogate(history)
    incumbent_point = to_point(incumbent, history.names)
    best = incumbent
    best_loss = np.inf
    for contender in contenders:
        point = to_point(contender, history.names)
        if surrogate.chance_better(point, incumbent_point) >= CONFIDENCE:
            loss = surrogate.loss(point[None])[0]
            if loss < best_loss:
                best, best_loss = contender, loss
    return best
