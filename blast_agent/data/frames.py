"""Observations that SB3's `VecFrameStack` has joined."""

from collections.abc import Callable

import numpy as np

from blast_agent.data.transitions import Array


def stacking_axis(frame_shape: tuple[int, ...], stack_shape: tuple[int, ...]) -> int:
    """The axis along which such frames were joined, counted from the end."""
    return -len(frame_shape) if frame_shape[:-1] != stack_shape[:-1] else -1


def split_frames(stacks: Array, frame_shape: tuple[int, ...]) -> list[Array]:
    """A batch of stacks as a batch for each frame, oldest first."""
    axis = stacking_axis(frame_shape, stacks.shape[1:])
    return np.split(stacks, stacks.shape[axis] // frame_shape[axis], axis)


def map_frames(
    function: Callable[[Array], Array], stacks: Array, frame_shape: tuple[int, ...]
) -> Array:
    """Apply `function` to each frame, but for the zeros from before an episode's start."""
    *older, newest = split_frames(stacks, frame_shape)
    results = []
    for frame in older:
        results.append(function(frame))
        results[-1][~frame.reshape(len(frame), -1).any(1)] = 0
    axis = stacking_axis(frame_shape, stacks.shape[1:])
    return np.concatenate([*results, function(newest)], axis)
