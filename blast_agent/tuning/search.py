"""GP-UCB over λ (the paper's Algorithm 2), as pure functions of the trials so far.

The search runs on θ = tilt × λ. That is a box, which scikit-optimize can search; its origin is
uniform sampling; and weights that select nearly the same rows lie close together in it.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from blast_agent.seeds import derive, generator
from blast_agent.selection.weights import Weights
from blast_agent.store.records import TrialRecord
from blast_agent.transitions import Array

MAX_PULL = 6.0  # the largest θ of one heuristic
INITIAL_TRIALS = 4
KAPPA = 1.96  # the paper's √β_t


def to_point(weights: Weights, names: Sequence[str]) -> Array:
    return np.asarray(np.minimum(weights.tilt * weights.over(names), MAX_PULL))


def to_weights(point: Array, names: Sequence[str]) -> Weights:
    tilt = float(point.sum())
    shares = point / tilt if tilt else np.full(len(names), 1 / len(names))
    return Weights(shares=dict(zip(names, shares.tolist(), strict=True)), tilt=tilt)


def spelled_out(weights: Weights, names: Sequence[str]) -> Weights:
    """The same λ, with a share for each of `names`."""
    shares = weights.over(names).round(6).tolist()
    return Weights(shares=dict(zip(names, shares, strict=True)), tilt=weights.tilt)


def prior_draw(names: Sequence[str], rng: np.random.Generator) -> Weights:
    """A Gaussian draw mapped onto the simplex, with a uniform tilt."""
    shares = np.exp(rng.normal(size=len(names)))
    return to_weights(rng.uniform(0, MAX_PULL) * shares / shares.sum(), names)


def _fitted(names: Sequence[str], trials: Sequence[TrialRecord], seed: int) -> Any:
    from skopt import Optimizer
    from skopt.space import Real

    optimizer = Optimizer(
        [Real(0.0, MAX_PULL) for _ in names],
        "GP",
        n_initial_points=1,
        acq_func="LCB",  # it minimises, so the upper bound on retention is the lower one on χ_T
        acq_func_kwargs={"kappa": KAPPA},
        acq_optimizer="sampling",
        random_state=derive(seed, "search", len(trials)),
    )
    optimizer.tell([to_point(t.weights, names).tolist() for t in trials], [t.loss for t in trials])
    return optimizer


def propose(
    names: Sequence[str], trials: Sequence[TrialRecord], incumbent: Weights, count: int, seed: int
) -> list[Weights]:
    """The next `count` candidates: the incumbent, then draws from the prior, then GP-UCB."""
    if len(trials) < INITIAL_TRIALS:
        return [
            prior_draw(names, generator(seed, "prior", number))
            if number
            else spelled_out(incumbent, names)
            for number in range(len(trials), len(trials) + count)
        ]
    with warnings.catch_warnings(action="ignore"):  # few points seldom pin the kernel down
        optimizer = _fitted(names, trials, seed)
        points = optimizer.ask(count) if count > 1 else [optimizer.ask()]
    return [to_weights(np.array(point), names) for point in points]


def best(names: Sequence[str], trials: Sequence[TrialRecord], seed: int) -> Weights:
    """The tried λ of lowest posterior mean loss: the best single trial is mostly luck."""
    with warnings.catch_warnings(action="ignore"):
        optimizer = _fitted(names, trials, seed)
        means = optimizer.models[-1].predict(optimizer.space.transform(optimizer.Xi))
    return trials[
        min(range(len(trials)), key=lambda i: (round(means[i], 6), trials[i].loss))
    ].weights
