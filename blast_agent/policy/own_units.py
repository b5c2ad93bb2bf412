"""Lets the memory policy play in a learner's own `VecNormalize`, whose numbers it cannot use."""

from typing import Any
from weakref import WeakSet

import numpy as np

from blast_agent.data.frames import split_frames
from blast_agent.data.normalisation import Normalisation
from blast_agent.data.transitions import Observations

_normalisers: WeakSet[Any] = WeakSet()


def watch(normaliser: Any) -> None:
    """`normaliser` is a model's `VecNormalize`, or None."""
    if normaliser is not None and normaliser.norm_obs:
        _normalisers.add(normaliser)


def _ends_with(stacks: Any, frames: Any) -> bool:
    if stacks.ndim != frames.ndim or stacks.ndim < 2 or stacks.size % frames.size:
        return False
    if np.count_nonzero(np.subtract(stacks.shape, frames.shape)) > 1 or len(stacks) != len(frames):
        return False
    return np.array_equal(split_frames(stacks, frames.shape[1:])[-1], frames)


def in_own_units(observations: Observations, frame_stack: int) -> Observations:
    """A batch as it is, unless it is the very one that a watched `VecNormalize` gave last."""
    for normaliser in list(_normalisers):
        original, statistics = vars(normaliser).get("old_obs"), Normalisation.of(normaliser)
        if original is None or statistics is None:
            continue
        key = next(iter(statistics.moments))
        given = observations.get(key or "") if isinstance(observations, dict) else observations
        latest = normaliser.normalize_obs(original)
        if given is None or not _ends_with(given, latest if key is None else latest[key]):
            continue
        if given.shape == (original if key is None else original[key]).shape:
            exact: Observations = normaliser.get_original_obs()
            return exact
        return statistics.undo(observations, frame_stack)
    return observations
