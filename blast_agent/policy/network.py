"""The inputs and the forward pass of a memory policy's networks.

`xp` is the array library: NumPy for acting, and torch for training and export.

A *history* describes the last step, in an array of (N, feature_size + action_size + 1): the
features before that step, the encoded action, and a 1. At an episode's start it is all zeros.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.recipe import Context


def history_after(features: Any, encoded_actions: Any, xp: Any = np) -> Any:
    """The history after taking (N, action_size) actions at (N, feature_size) features."""
    has_step = xp.ones_like(features[:, :1])
    return xp.concatenate([features, encoded_actions, has_step], axis=1)


def history_before(rows: Transitions, spaces: Spaces) -> Array:
    """The history that a policy would have had on reaching each row."""
    features = spaces.features(rows.previous_observations)
    history = history_after(features, spaces.encode_actions(rows.previous_actions))
    has_step = (rows.steps > 0)[:, None]
    return np.asarray(history * has_step)


def history_inputs(features: Any, history: Any, xp: Any = np) -> Any:
    """The features, their change over the last step, its action, and 1 if there was a step."""
    feature_size = features.shape[1]
    has_step = history[:, -1:]
    change = (features - history[:, :feature_size]) * has_step
    return xp.concatenate([features, change, history[:, feature_size:]], axis=1)


def actor_inputs(
    context: Context,
    features: Any,
    history: Any,
    task: Any,
    xp: Any = np,
    with_history: bool = False,
) -> Any:
    """The (N, feature_size) features, followed by what `context` adds to them.

    The contexts `task` and `belief` read `task`, the probability of each task, as (tasks,) or
    (N, tasks). They read `history` only `with_history`.
    """
    if context == "none":
        return features
    if context == "history":
        return history_inputs(features, history, xp)
    task_per_row = task * xp.ones_like(features[:, :1])
    if with_history:
        features = history_inputs(features, history, xp)
    return xp.concatenate([features, task_per_row], axis=1)


def mlp_forward(arrays: Mapping[str, Any], inputs: Any, prefix: str = "") -> Any:
    """Standardise (N, in) inputs and run the ReLU network whose arrays begin with `prefix`."""
    x = (inputs - arrays[f"{prefix}mean"]) / arrays[f"{prefix}scale"]
    layer = 0
    while f"{prefix}weight{layer}" in arrays:
        if layer > 0:
            x = x.clip(min=0)
        x = x @ arrays[f"{prefix}weight{layer}"] + arrays[f"{prefix}bias{layer}"]
        layer += 1
    return x
