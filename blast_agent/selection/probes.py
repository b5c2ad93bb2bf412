"""Probes: what the local policy does in states around a row's own.

Only the actions are stored, a byte for each number. The states follow from the row's observation
and the task's `spread`, so the arithmetic of `probed_states` is part of the run folder's format.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from blast_agent.data.spaces import Part, Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, length
from blast_agent.selection.agent import Agent

REACH = 0.25  # of a typical displacement, in standard deviations of the task's observations
_LEVELS = 127
_DIRECTIONS = 4093


@cache
def _displacements(size: int) -> Array:
    rng = np.random.RandomState(0)  # NumPy promises that this generator will never change
    lengths = rng.uniform(0, 2, (_DIRECTIONS, 1))
    return np.asarray(lengths * rng.standard_normal((_DIRECTIONS, size)), np.float32)


def _continuous(part: Part) -> bool:
    return part.dtype == "float32"


def spread_of(rows: Transitions, spaces: Spaces) -> tuple[float, ...]:
    """How far probes move each feature. Integer ones stay as they are; images get no probes."""
    if spaces.has_images:
        return ()
    movable = np.repeat([*map(_continuous, spaces.parts)], [part.size for part in spaces.parts])
    return tuple((REACH * movable * spaces.features(rows.observations).std(0)).tolist())


def probed_states(
    observations: Observations, spaces: Spaces, spread: Sequence[float], count: int
) -> Iterator[Array]:
    """(N, feature_size) features for each of `count` probes."""
    if not count:
        return
    features = np.ascontiguousarray(spaces.features(observations))
    first = features.view(np.uint32).sum(1, dtype=np.int64)  # so that rows differ in their probes
    for number in range(count):
        unit = _displacements(spaces.feature_size)[(first + number) % _DIRECTIONS]
        yield features + unit * np.array(spread, np.float32)


def probed_observations(
    observations: Observations, spaces: Spaces, spread: Sequence[float], count: int
) -> Iterator[Observations]:
    """`probed_states` in the observations' own structure."""
    ends = dict(zip(spaces.parts, np.cumsum([part.size for part in spaces.parts]), strict=True))
    for features in probed_states(observations, spaces, spread, count):

        def moved(part: Part, own: Array, features: Array = features) -> Array:
            columns = features[:, ends[part] - part.size : ends[part]]
            return columns.reshape(own.shape) if _continuous(part) else own

        yield spaces.map_parts(moved, observations)


def probe(agent: Agent, observations: Observations, spread: Sequence[float], count: int) -> Array:
    """(N, count, action_size) encoded actions, as bytes."""
    spaces = agent.spaces
    actions = np.empty((length(observations), count, spaces.action_size), np.int8)
    for i, moved in enumerate(probed_observations(observations, spaces, spread, count)):
        actions[:, i] = (spaces.encode_actions(agent.act(moved)) * _LEVELS).round()
    return actions


def labelled_states(
    rows: Transitions, spaces: Spaces, spread: Sequence[float]
) -> tuple[Array, Array]:
    """Features and the local policy's encoded actions: of the N rows, then of each N probes."""
    count = rows.probe_actions.shape[1]
    probed = probed_states(rows.observations, spaces, spread, count)
    labels = (rows.probe_actions[:, i] / np.float32(_LEVELS) for i in range(count))
    return (
        np.vstack([spaces.features(rows.observations), *probed]),
        np.vstack([spaces.encode_actions(rows.local_actions), *labels]),
    )
