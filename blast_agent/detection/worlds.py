"""Whether two sets of rows are of one world. Only clear evidence says that they are not.

Two learners visit different states, so the sets are compared only where they meet. Around a site,
a linear model of one set predicts the rows of the other that lie among its own. Its errors there
are set against those on its own episodes, each left out in turn, which keeps noise and randomised
physics from counting as a difference.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions

LEAST_EPISODES = 3  # that must contradict the other set
_LEAST_FITTED_EPISODES = 5
_MAX_INPUTS = 128  # features and actions; beyond this, rows have no near neighbours
_MAX_ROWS = 6000  # of each set
_OPENING_STEPS = 10

_SITES = 24  # at the openings of episodes, and as many anywhere
_ROWS_PER_INPUT = 6  # in a site's model
_LEAST_FITTED_ROWS = 40
_TESTED_ROWS = 60  # at each site
_NEIGHBOURS_SEARCHED = 20  # for each one that is wanted
_RIDGE = 1e-6

_USUAL_QUANTILE = 0.9
_ERROR_FACTOR = 2.0  # an error this many times the usual one contradicts the model
_NEGLIGIBLE_ERROR = 0.01  # in deviations of its outcome
_EPISODE_SHARE = 0.8  # of a site's episodes must contradict it
_SITE_SHARE = 0.4  # of the sites at which the sets meet must be contradicted
_LEAST_SITES = 4
_START_DISTANCE_FACTOR = 3.0


@dataclass(frozen=True)
class _Table:
    inputs: Array  # the state and the action
    outcomes: Array  # the change of state and the reward
    episodes: Array
    steps: Array

    @classmethod
    def of(cls, spaces: Spaces, rows: Transitions) -> Self:
        """A sample that favours the openings of episodes, as every learner passes there."""
        known = np.flatnonzero(rows.next_observed)
        ranks = np.random.default_rng(0).exponential(rows.steps[known] + _OPENING_STEPS)
        rows = rows[np.sort(known[np.argsort(ranks)[:_MAX_ROWS]])].in_memory()
        states = spaces.features(rows.observations).astype(float)
        change = spaces.features(rows.next_observations) - states
        inputs = np.column_stack([states, spaces.encode_actions(rows.actions)])
        return cls(inputs, np.column_stack([change, rows.rewards]), rows.episodes, rows.steps)

    def scaled(self, input_scale: Array, outcome_scale: Array) -> Self:
        inputs, outcomes = self.inputs / input_scale, self.outcomes / outcome_scale
        return type(self)(inputs, outcomes, self.episodes, self.steps)

    def nearest(self, site: Array, count: int, least_episodes: int) -> Self:
        """Up to `count` rows, of which no episode has more than one in `least_episodes`."""
        order = np.argsort(np.square(self.inputs - site).sum(1))[: _NEIGHBOURS_SEARCHED * count]
        episodes = self.episodes[order]
        by_episode = np.argsort(episodes, kind="stable")
        first_of_episode = np.searchsorted(episodes[by_episode], episodes[by_episode])
        rank_in_episode = np.empty(len(order), int)
        rank_in_episode[by_episode] = np.arange(len(order)) - first_of_episode
        chosen = order[rank_in_episode < count // least_episodes][:count]
        return type(self)(*(column[chosen] for column in vars(self).values()))


def _deviation(*tables: Array) -> Array:
    deviation = np.concatenate(tables).std(0)
    return np.asarray(np.where(deviation > 1e-9, deviation, 1))


def _error_sizes(errors: Array, usual_errors: Array) -> Array:
    """(N,) Mahalanobis lengths, as multiples of the usual one.

    An unforeseen contact throws many outcomes off together, and so counts for little.
    """
    covariance = usual_errors.T @ usual_errors / len(usual_errors)
    covariance += _NEGLIGIBLE_ERROR**2 * np.eye(len(covariance))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    usual = np.quantile(np.linalg.norm(usual_errors @ whitening, axis=1), _USUAL_QUANTILE)
    return np.asarray(np.linalg.norm(errors @ whitening, axis=1) / max(usual, 1))


def _is_contradicted(site: Array, fitted: _Table, tested: _Table) -> bool | None:
    """None if too few episodes of the two sets meet at this site."""
    count = max(_ROWS_PER_INPUT * len(site), _LEAST_FITTED_ROWS)
    own = fitted.nearest(site, count, _LEAST_FITTED_EPISODES)
    other = tested.nearest(site, _TESTED_ROWS, 2 * LEAST_EPISODES)
    if len(set(own.episodes)) < _LEAST_FITTED_EPISODES or len(own.inputs) < 2 * len(site):
        return None
    centre = own.inputs.mean(0)
    design = np.column_stack([own.inputs - centre, np.ones(len(own.inputs))])
    other_design = np.column_stack([other.inputs - centre, np.ones(len(other.inputs))])
    inverse = np.linalg.inv(design.T @ design + _RIDGE * np.eye(design.shape[1]))
    coefficients = inverse @ design.T @ own.outcomes

    # A row lies among the fitted ones if its leverage is like theirs.
    hat = design @ inverse @ design.T
    leverage = (other_design @ inverse * other_design).sum(1)
    among = leverage <= np.quantile(hat.diagonal(), _USUAL_QUANTILE)
    episodes = np.unique(other.episodes[among])
    if len(episodes) < LEAST_EPISODES:
        return None

    # The hat matrix gives each episode's errors under a model that was fitted without it.
    same_episode = own.episodes[:, None] == own.episodes
    residuals = own.outcomes - design @ coefficients
    held_out = np.linalg.solve(np.eye(len(hat)) - hat * same_episode, residuals)
    wrong = _error_sizes(other.outcomes - other_design @ coefficients, held_out) > _ERROR_FACTOR
    mostly_wrong = [wrong[among & (other.episodes == episode)].mean() > 0.5 for episode in episodes]
    return bool(np.mean(mostly_wrong) >= _EPISODE_SHARE)


def _contradicts(tested: _Table, fitted: _Table) -> bool:
    rng = np.random.default_rng(0)
    openings = np.argsort(rng.exponential(np.square(tested.steps, dtype=float) + 1))[:_SITES]
    for rows in (openings, rng.integers(len(tested.inputs), size=_SITES)):
        verdicts = [_is_contradicted(site, fitted, tested) for site in tested.inputs[rows]]
        against, agreeing = verdicts.count(True), verdicts.count(False)
        if against >= max(_LEAST_SITES, _SITE_SHARE * (against + agreeing)):
            return True
    return False


def can_compare(spaces: Spaces) -> bool:
    return not spaces.has_images and spaces.feature_size + spaces.action_size <= _MAX_INPUTS


def worlds_differ(spaces: Spaces, first: Transitions, second: Transitions) -> bool:
    """Whether the same states and actions clearly lead to other states or rewards."""
    if not (can_compare(spaces) and first.next_observed.any() and second.next_observed.any()):
        return False
    one, two = _Table.of(spaces, first), _Table.of(spaces, second)
    scales = _deviation(one.inputs, two.inputs), _deviation(one.outcomes, two.outcomes)
    one, two = one.scaled(*scales), two.scaled(*scales)
    return _contradicts(two, one) or _contradicts(one, two)


def starts_elsewhere(spaces: Spaces, known: Transitions, other: Transitions) -> bool:
    """Whether every episode of `other` starts far from all that `known` has, as in other units."""
    from scipy.spatial import KDTree

    def starts(rows: Transitions) -> Array:
        first_rows = rows[(rows.steps == 0) & np.isfinite(rows.episode_returns)]
        return np.asarray(spaces.features(first_rows[:_MAX_ROWS].in_memory().observations))

    if not can_compare(spaces) or len(own := starts(known)) < _LEAST_FITTED_EPISODES:
        return False
    states = spaces.features(known[:: len(known) // _MAX_ROWS + 1].in_memory().observations)
    scale = _deviation(states)
    between_own, _ = KDTree(own / scale).query(own / scale, k=[2])
    distances, _ = KDTree(np.vstack([own, states]) / scale).query(starts(other) / scale)
    usual = max(np.quantile(between_own, _USUAL_QUANTILE), 1 / _START_DISTANCE_FACTOR)
    return bool(len(distances) and distances.min() > _START_DISTANCE_FACTOR * usual)
