"""The belief: the probability of each world, updated by Bayes' rule at every step of an episode.

The worlds are the tasks, and blends of neighbouring tasks, whose dynamics lie between theirs.

Two networks judge the last step. A classifier names its task directly. A predictor models each
task's dynamics, and so gives the likelihood of the change in the observation.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from blast_agent.data.transitions import Array
from blast_agent.policy.network import history_inputs, mlp_forward

# Names, and prefixes of names, among a stored policy's arrays.
CLASSIFIER = "recogniser_"
PREDICTOR = "predictor_"
CHANGE_UNIT = f"{PREDICTOR}unit"  # the typical size of each feature's change in one step
BELIEF_FLOOR = "belief_floor"
UNLEARNED = "belief_unlearned"  # 1 for each task that was never learned, if there are any
WORLDS = "belief_worlds"  # (worlds, tasks) shares, the tasks first. Without it they are the worlds

BELIEF_HIDDEN = (128, 128)  # of both networks
SHARES_BETWEEN = (0.25, 0.5, 0.75)  # of one task, in the worlds between it and a neighbour

# Each network's odds against a task are capped, so that one unusual step cannot decide.
_MAX_LOG_ODDS = math.log(50)
# The classifier also goes by gait. At full weight, a policy that slipped into another task's
# gait would come to believe in that task.
_CLASSIFIER_WEIGHT = 0.3
# Acting as a task that was never learned can end an episode. So log-odds count against one: at the
# start more than the classifier can give it, and at each step more than a gait can.
_UNLEARNED_AT_START = 8.0
_UNLEARNED_AT_STEP = 2.0
# Likewise against a world between tasks, so that the known ones win when the evidence is even.
_BETWEEN_AT_START = 5.0
_BETWEEN_AT_STEP = 0.1
_SWITCHING_SHARE = 0.04  # of an episode, for the belief to move to another task
_LOWEST_FLOOR = 1e-30  # a switch takes 18 steps
_HIGHEST_FLOOR = 1e-6  # a switch takes 4 steps
_MIN_LOG_SCALE = -6
_MAX_LOG_SCALE = 2
_SURPRISE_RATE = 0.04
_NOVEL_SURPRISE = 1.1  # a novelty of one half, which a known Hopper passes at 1 step in 100
_NOVELTY_STEEPNESS = 6


def _split(predicted: Any, feature_size: int) -> tuple[Any, Any]:
    """The (N, 1, feature_size) log scale and the (N, tasks, feature_size) means."""
    task_count = predicted.shape[1] // feature_size - 1
    log_scale = predicted[:, None, :feature_size].clip(_MIN_LOG_SCALE, _MAX_LOG_SCALE)
    return log_scale, predicted[:, feature_size:].reshape(-1, task_count, feature_size)


def log_likelihoods(predicted: Any, change: Any, xp: Any = np, worlds: Any = None) -> Any:
    """(N, tasks) log-likelihoods of a (N, feature_size) change, up to a constant.

    `predicted` is (N, (1 + tasks) × feature_size): a log scale that the tasks share, then each
    task's mean. The distribution is Student's t with 3 degrees of freedom. With `worlds`, the
    result is (N, worlds), and each world's mean blends those of its tasks.
    """
    log_scale, means = _split(predicted, change.shape[1])
    if worlds is not None:
        means = worlds @ means
    errors = (change[:, None] - means) / xp.exp(log_scale)
    return (-2 * xp.log1p(errors * errors / 3) - log_scale).sum(2)


def _capped_log_odds(logits: Any, xp: Any) -> Any:
    return (logits - xp.amax(logits, 1)[:, None]).clip(min=-_MAX_LOG_ODDS)


class Prediction(NamedTuple):
    """Of the last step. At an episode's start it means nothing."""

    outputs: Any  # the predictor's, as `log_likelihoods` takes them
    change: Any  # (N, feature_size) as it really was, in the predictor's units


def prediction(arrays: Mapping[str, Any], features: Any, history: Any) -> Prediction:
    change = (features - history[:, : features.shape[1]]) * history[:, -1:]
    outputs = mlp_forward(arrays, history[:, :-1], PREDICTOR)
    return Prediction(outputs, change / arrays[CHANGE_UNIT])


def physics_log_odds(arrays: Mapping[str, Array], features: Array, history: Array) -> Array:
    """(N, tasks) log-odds of each task by the predictor alone."""
    log_odds: Array = _capped_log_odds(log_likelihoods(*prediction(arrays, features, history)), np)
    return log_odds


def world_log_odds(
    arrays: Mapping[str, Any], features: Any, history: Any, predicted: Prediction | None, xp: Any
) -> Any:
    """(N, worlds) log-odds of each world given the last step, from the classifier and predictor."""
    log_odds = _log_odds_of_step(arrays, features, history, predicted, xp)
    has_step, worlds = history[:, -1:], arrays.get(WORLDS)
    if worlds is not None:
        handicap = has_step * _BETWEEN_AT_STEP + (1 - has_step) * _BETWEEN_AT_START
        log_odds = log_odds - handicap * (xp.amax(worlds, 1) < 1)
    if UNLEARNED in arrays:
        unlearned = arrays[UNLEARNED] if worlds is None else worlds @ arrays[UNLEARNED]
        handicap = has_step * _UNLEARNED_AT_STEP + (1 - has_step) * _UNLEARNED_AT_START
        log_odds = log_odds - handicap * unlearned
    return log_odds


def _log_odds_of_step(
    arrays: Mapping[str, Any], features: Any, history: Any, predicted: Prediction | None, xp: Any
) -> Any:
    inputs, worlds = history_inputs(features, history, xp), arrays.get(WORLDS)
    from_classifier = _capped_log_odds(mlp_forward(arrays, inputs, CLASSIFIER), xp)
    if predicted is None:
        return from_classifier
    if worlds is not None:  # a step between two tasks may look like either's
        from_classifier = xp.log((xp.exp(from_classifier) @ xp.ceil(worlds).T).clip(max=1))
    from_predictor = _capped_log_odds(log_likelihoods(*predicted, xp, worlds), xp)

    # The classifier alone at an episode's start; then predictor + weight × classifier.
    has_step = history[:, -1:]
    correction = from_predictor - (1 - _CLASSIFIER_WEIGHT) * from_classifier
    return from_classifier + has_step * correction


def updated_surprise(
    surprise: Any, predicted: Prediction, shares: Any, has_step: Any, xp: Any
) -> Any:
    """(N, feature_size): a running mean of the believed world's errors in each feature.

    They keep their signs, as new physics push one way, and are compressed, as any impact surprises.
    """
    log_scale, means = _split(predicted.outputs, predicted.change.shape[1])
    errors = (predicted.change - (shares[:, :, None] * means).sum(1)) / xp.exp(log_scale[:, 0])
    compressed = xp.sign(errors) * xp.log1p(abs(errors))
    return surprise + _SURPRISE_RATE * (compressed * has_step - surprise)


def novelty(surprise: Any, xp: Any) -> Any:
    """(N, 1), from 0 to 1. It goes by the worst feature, as new physics may move only one."""
    odds = (xp.amax(abs(surprise), 1)[:, None] / _NOVEL_SURPRISE) ** _NOVELTY_STEEPNESS
    return odds / (1 + odds)


def task_shares(arrays: Mapping[str, Any], belief: Any) -> Any:
    """(N, tasks): the blend that a (N, worlds) belief expects."""
    return belief @ arrays[WORLDS] if WORLDS in arrays else belief


def belief_bytes(arrays: Mapping[str, Array]) -> int:
    prefixes = (CLASSIFIER, PREDICTOR, "belief_")
    return sum(array.nbytes for name, array in arrays.items() if name.startswith(prefixes))


def belief_floor(episode_steps: int) -> Array:
    """The least probability of any task, as (1,). A lower floor makes the belief slower to switch.

    Long episodes get a low floor, because finely stepped physics can mislead for many steps in a
    row, as while a foot lands. Short episodes cannot wait that long.
    """
    floor = math.exp(-_MAX_LOG_ODDS * _SWITCHING_SHARE * episode_steps)
    return np.array([floor], np.float32).clip(_LOWEST_FLOOR, _HIGHEST_FLOOR)


def updated_belief(belief: Any, log_odds: Any, floor: Any, xp: Any = np) -> Any:
    """Bayes' rule on (N, worlds) arrays. All zeros, as at an episode's start, is uniform."""
    prior = belief.clip(min=floor)  # not belief + floor: ONNX optimises so small an addition away
    joint = prior * xp.exp(log_odds)
    return joint / joint.sum(1)[:, None]
