"""Probes: states near a row's own, for which the row keeps the local policy's action.

Only the actions are stored, a byte for each number. The states follow from the row's observation
and the task's `spread`, so the arithmetic of `probed_states` is part of the run folder's format.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from blast_agent.data.spaces import PROBE_SCALE, Part, Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, length
from blast_agent.selection.agent import Agent

_NOISE_SCALE = 0.25  # a typical displacement, in standard deviations of the task's observations
_DISPLACEMENT_COUNT = 4093


@cache
def _displacements(size: int) -> Array:
    """A fixed (4093, size) table of Gaussian noise, each row scaled by a number from 0 to 2."""
    rng = np.random.RandomState(0)  # NumPy promises that this generator will never change
    lengths = rng.uniform(0, 2, (_DISPLACEMENT_COUNT, 1))
    return np.asarray(lengths * rng.standard_normal((_DISPLACEMENT_COUNT, size)), np.float32)


def _continuous(part: Part) -> bool:
    return part.dtype == "float32"


def spread_of(rows: Transitions, spaces: Spaces) -> tuple[float, ...]:
    """How far probes move each feature. Integer ones stay as they are; images get no probes."""
    if spaces.has_images:
        return ()
    continuous = [_continuous(part) for part in spaces.parts]
    movable = np.repeat(continuous, [part.size for part in spaces.parts])
    deviations = spaces.features(rows.observations).std(0)
    return tuple((np.where(movable, _NOISE_SCALE, 0.0) * deviations).tolist())


def probed_states(
    observations: Observations, spaces: Spaces, spread: Sequence[float], count: int
) -> Iterator[Array]:
    """(N, feature_size) features for each of `count` probes."""
    if not count:
        return
    features = np.ascontiguousarray(spaces.features(observations))
    # A hash of each row's bits picks its place in the table, so that rows differ in their probes.
    offsets = features.view(np.uint32).sum(1, dtype=np.int64)
    table = _displacements(spaces.feature_size)
    scale = np.array(spread, np.float32)
    for number in range(count):
        yield features + table[(offsets + number) % _DISPLACEMENT_COUNT] * scale


def _as_observations(features: Array, originals: Observations, spaces: Spaces) -> Observations:
    """`originals`, with their continuous parts taken from (N, feature_size) `features`."""
    columns = {}
    start = 0
    for part in spaces.parts:
        columns[part.key] = features[:, start : start + part.size]
        start += part.size

    def moved(part: Part, original: Array) -> Array:
        return columns[part.key].reshape(original.shape) if _continuous(part) else original

    observations: Observations = spaces.map_parts(moved, originals)
    return observations


def probed_observations(
    observations: Observations, spaces: Spaces, spread: Sequence[float], count: int
) -> Iterator[Observations]:
    """`probed_states` in the observations' own structure."""
    for features in probed_states(observations, spaces, spread, count):
        yield _as_observations(features, observations, spaces)


def probe(
    agent: Agent,
    observations: Observations,
    spread: Sequence[float],
    count: int,
    masks: Array | None = None,
) -> Array:
    """(N, count, action_size) int8: the agent's encoded actions in each row's probes."""
    spaces = agent.spaces
    actions = np.empty((length(observations), count, spaces.action_size), np.int8)
    for i, moved in enumerate(probed_observations(observations, spaces, spread, count)):
        encoded = spaces.encode_actions(agent.act(moved, action_masks=masks))
        actions[:, i] = (encoded * PROBE_SCALE).round()
    return actions


def labelled_states(
    rows: Transitions, spaces: Spaces, spread: Sequence[float]
) -> tuple[Array, Array]:
    """States (M, feature_size) and the local policy's encoded actions (M, action_size) in them.

    The N rows come first, then each row's first probe, and so on: M is N × (1 + probes).
    """
    count = rows.probe_actions.shape[1]
    probed = probed_states(rows.observations, spaces, spread, count)
    labels = (rows.probe_actions[:, i] / np.float32(PROBE_SCALE) for i in range(count))
    return (
        np.vstack([spaces.features(rows.observations), *probed]),
        np.vstack([spaces.encode_actions(rows.local_actions), *labels]),
    )
