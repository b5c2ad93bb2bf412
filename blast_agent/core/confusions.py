"""Which tasks a policy cannot tell apart, found from their rows alone.

Rows of two tasks nearly always look different, as their local policies act differently. A deployed
policy cannot go by that: it has only how an episode starts, and how the world answers its actions.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from blast_agent.data.transitions import Array, Transitions
from blast_agent.policy.belief import CHANGE_UNIT, CLASSIFIER, physics_log_odds
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.policy.network import history_inputs, mlp_forward
from blast_agent.seeds import generator

_EARLIEST_ROWS = 256  # of each task. Later on, each has states that the other never reaches
_CLEAR_LOG_ODDS = 0.3  # for each step
_CLEAR_STARTS = 0.9  # the share of episodes whose first observation gives the task away
_LEAST_STARTS = 4
_MISTAKEN_ROWS = 0.3
_CLEAR_GAIN = 1.1  # the factor by which knowing the task must shrink some feature's errors
_RANDOM_FEATURES = 64
_ROWS_PER_INPUT = 8
_RIDGE = 1e-3
_LEAST_ERROR = 1e-6  # rounding

Pairs = tuple[tuple[str, str], ...]


class _Steps(NamedTuple):
    features: Array
    history: Array


def _earliest(rows: Transitions) -> Transitions:
    return rows[np.argsort(rows.steps, kind="stable")[:_EARLIEST_ROWS]].in_memory()


def _start_is_clear(policy: MemoryPolicy, own: int, pool: Transitions) -> Array:
    """(tasks,): whether this task's first observations say that it is not that task."""
    starts = _earliest(pool[pool.steps == 0])
    if len(starts) < _LEAST_STARTS:
        return np.zeros(len(policy.tasks), bool)
    logits = mlp_forward(policy.arrays, history_inputs(*policy.inputs_in(starts)), CLASSIFIER)
    return np.asarray((logits[:, [own]] > logits).mean(0) >= _CLEAR_STARTS)


def _physics_is_clear(policy: MemoryPolicy, own: int, steps: _Steps) -> Array:
    """(tasks,): whether the belief's predictor says that these steps are not that task's."""
    if not len(steps.features) or CHANGE_UNIT not in policy.arrays:
        return np.zeros(len(policy.tasks), bool)
    log_odds = physics_log_odds(policy.arrays, *steps)
    return np.asarray((log_odds[:, [own]] - log_odds).mean(0) >= _CLEAR_LOG_ODDS)


def _typical_errors(inputs: Array, outputs: Array) -> Array:
    """Of ridge regression, on each row when it is left out."""
    projected = np.linalg.solve(inputs.T @ inputs + _RIDGE * np.eye(inputs.shape[1]), inputs.T)
    leverage = (inputs * projected.T).sum(1, keepdims=True)
    errors = (outputs - inputs @ (projected @ outputs)) / (1 - leverage)
    return np.asarray(np.median(np.abs(errors), axis=0) + _LEAST_ERROR)


def _one_model_fits_both(one: _Steps, other: _Steps) -> bool:
    """Whether knowing the task helps little in predicting their steps.

    The predictor can seem to tell two tasks of one world apart, by the actions that each took.
    """
    features, history = (np.vstack(pair).astype(float) for pair in zip(one, other, strict=True))
    inputs, changes = history[:, :-1], features - history[:, : features.shape[1]]
    if len(inputs) < _ROWS_PER_INPUT * inputs.shape[1]:
        return False
    inputs = np.hstack([(inputs - inputs.mean(0)) / (inputs.std(0) + 1e-9), history[:, -1:]])
    directions = generator(0).standard_normal((inputs.shape[1], _RANDOM_FEATURES))
    shared = np.hstack([inputs, (inputs @ directions / inputs.shape[1] ** 0.5).clip(min=0)])
    task = np.repeat([[1], [-1]], [len(one.features), len(other.features)], axis=0)
    with_task = _typical_errors(np.hstack([shared, task * inputs]), changes)
    return bool((_typical_errors(shared, changes) / with_task).max() < _CLEAR_GAIN)


def _confused_by_belief(policy: MemoryPolicy, pools: Sequence[Transitions]) -> Array:
    steps = [_Steps(*policy.inputs_in(_earliest(pool[pool.steps > 0]))) for pool in pools]
    by_start = np.stack([_start_is_clear(policy, *numbered) for numbered in enumerate(pools)])
    by_physics = np.stack([_physics_is_clear(policy, *numbered) for numbered in enumerate(steps)])
    for i, j in combinations(range(len(pools)), 2):
        if by_physics[i, j] and not (by_start[i, j] and by_start[j, i]):
            by_physics[i, j] = not _one_model_fits_both(steps[i], steps[j])
    return np.asarray(~(by_start & by_start.T) & ~(by_physics & by_physics.T))


def _acts_apart(policy: MemoryPolicy, own: int, pool: Transitions) -> Array:
    """(tasks,): without a belief, whether it acts here more as in this task than in that one."""
    rows, encoded = _earliest(pool), policy.spaces.encode_actions
    actions = encoded(policy.act_on(rows))
    told = np.stack([encoded(policy.for_task(task).act_on(rows)) for task in policy.tasks], axis=1)
    distances = np.linalg.norm(told - actions[:, None], axis=2)
    differences = np.linalg.norm(told - told[:, [own]], axis=2)  # rows where they agree say nothing
    mistaken = (differences * (distances < distances[:, [own]])).sum(0)
    return np.asarray(mistaken <= _MISTAKEN_ROWS * differences.sum(0))


def confusions(policy: MemoryPolicy, pools: Mapping[str, Transitions]) -> Pairs:
    """`pools` has the rows of each of the policy's tasks."""
    tasks = policy.tasks
    if policy.context == "task" or len(tasks) == 1:
        return ()
    ordered = [pools[task] for task in tasks]
    if policy.context == "belief":
        confused = _confused_by_belief(policy, ordered)
    else:
        apart = np.stack([_acts_apart(policy, own, pool) for own, pool in enumerate(ordered)])
        confused = ~(apart & apart.T)
    pairs = combinations(range(len(tasks)), 2)
    return tuple((tasks[i], tasks[j]) for i, j in pairs if confused[i, j])
