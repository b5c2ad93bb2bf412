"""Columns in D4RL's layout, checked against the spaces and turned into transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.continuity import without_resets
from blast_agent.data.endings import find_endings
from blast_agent.data.names import COMPLETE, LABELS
from blast_agent.data.order import in_order
from blast_agent.data.spaces import (
    CONSTANT_ACTION_ROOM,
    MAX_ENCODED_ACTION,
    MAX_FEATURES,
    Part,
    Spaces,
    laid_out,
)
from blast_agent.data.transitions import Array, Transitions, each, no_masks, no_probes
from blast_agent.errors import BlastError


def infer_spaces(columns: Mapping[str, Any]) -> Spaces:
    """Guess the spaces of data that has no environment.

    Actions of one integer are discrete. Other actions are bounded by their range in the data.
    """
    observations = columns["observations"]
    arrays = (
        sorted(observations.items()) if isinstance(observations, dict) else [(None, observations)]
    )
    parts = tuple(Part.of_array(key, array.shape[1:], array.dtype) for key, array in arrays)
    actions = columns["actions"]
    if actions.dtype.kind in "biu" and actions.size == len(actions):
        if "action_masks" in columns:  # they have an entry for every action, even one never taken
            return Spaces(parts=parts, action_count=columns["action_masks"][0].size)
        count = _action_count(actions)
        return Spaces(parts=parts, action_count=count, actions_inferred=True)
    low, high = _action_bounds(actions)
    return Spaces(
        parts=parts,
        action_shape=actions.shape[1:] or (1,),
        action_low=low.tolist(),
        action_high=high.tolist(),
        actions_inferred=True,
    )


def widened_for(spaces: Spaces, actions: Array) -> Spaces:
    """Inferred `spaces` with room for `actions` too. Actions of another kind change nothing."""
    if spaces.discrete:
        if actions.size != len(actions) or (actions != actions.astype(np.int64)).any():
            return spaces
        return spaces.updated(action_count=max(spaces.action_count, _action_count(actions)))
    low, high = _action_bounds(actions)
    if len(low) != spaces.action_size:
        return spaces
    return spaces.updated(
        action_low=np.minimum(low, spaces.action_low).tolist(),
        action_high=np.maximum(high, spaces.action_high).tolist(),
    )


def _action_count(actions: Array) -> int:
    least, most = int(actions.min()), int(actions.max())
    if least < 0 or most >= MAX_FEATURES:
        raise BlastError(
            f"the actions are integers from {least} to {most}, but discrete actions count from 0 "
            f"to at most {MAX_FEATURES - 1}: number them so, or if they are amounts, give them as "
            "floats or give their environment"
        )
    return most + 1


def _action_bounds(actions: Array) -> tuple[Array, Array]:
    """Each entry's least and greatest value. One that never changes gets a little room."""
    flat = actions.reshape(len(actions), -1).astype(np.float32)
    low, high = flat.min(0), flat.max(0)
    room = np.where(low == high, CONSTANT_ACTION_ROOM * np.maximum(np.abs(low), 1), 0)
    return low - room, high + room


def _shaped(array: Array, shape: tuple[int, ...], dtype: str, name: str) -> Array:
    """`array` as (N, *shape). Its rows may differ from `shape` only in axes of length 1."""
    if array.shape[1:] != shape and array[0].squeeze().shape != np.empty(shape).squeeze().shape:
        raise BlastError(f"mismatched spaces: {name} have shape {array.shape[1:]}, not {shape}")
    return array.reshape(-1, *shape).astype(dtype, copy=False)


def _observations(column: Any, spaces: Spaces, name: str) -> Any:
    keys = set(column) if isinstance(column, dict) else {None}
    if keys != {part.key for part in spaces.parts}:
        raise BlastError(f"mismatched spaces: {name} do not have the keys of {spaces}")

    def shaped(part: Part, array: Array) -> Array:
        if part.image and array.dtype != np.uint8:
            raise BlastError(f"mismatched spaces: {name} hold images as {array.dtype}, not uint8")
        if part.dtype != "float32" and array.dtype.kind == "f" and (array % 1).any():
            raise BlastError(f"mismatched spaces: {name} hold fractions, and should be integers")
        if part.image and array.ndim == 4:
            array = laid_out(array, part.shape)
        return _shaped(array, part.shape, part.dtype, name)

    return spaces.map_parts(shaped, column)


def _actions(column: Array, spaces: Spaces, name: str) -> Array:
    actions = _shaped(column, spaces.action_shape, spaces.action_dtype, name)
    if spaces.discrete:
        entries = column.reshape(len(column), -1)
        outside = (entries < 0) | (entries >= spaces.choice_counts) | (entries % 1 != 0)
    else:
        outside = np.abs(spaces.encode_actions(actions)) > MAX_ENCODED_ACTION
    if outside.any():
        row = np.argwhere(outside)[0, 0]
        raise BlastError(
            f"mismatched spaces: {name} at row {row}, {column[row]}, are outside {spaces}"
        )
    return actions


def _flags(column: Array, name: str, shape: tuple[int, ...] = ()) -> Array:
    if not np.isin(column, (0, 1)).all():
        raise BlastError(f"{name} must be true or false (1 or 0)")
    return _shaped(column, shape, "bool", name)


def _masks(column: Array, spaces: Spaces, name: str) -> Array:
    if not spaces.discrete:
        raise BlastError(f"{name} need discrete actions, and these are {spaces}")
    masks = _flags(column, name, (spaces.action_size,))
    allow_nothing = ~np.all([entry.any(1) for entry in spaces.choice_columns(masks)], axis=0)
    if allow_nothing.any():
        raise BlastError(f"{name} at row {allow_nothing.argmax()} allow no action")
    return masks


def _typed(name: str, column: Any, spaces: Spaces) -> Any:
    """The column, checked against `spaces`, in the shape and type in which it is stored."""
    if name.endswith("observations"):
        return _observations(column, spaces, name)
    if name == "previous_actions":
        # Not checked against the bounds: it is zero at an episode's first step.
        return _shaped(column, spaces.action_shape, spaces.action_dtype, name)
    if name.endswith("actions"):
        return _actions(column, spaces, name)
    if name in ("rewards", "returns_to_go", "episode_returns"):
        return _shaped(column, (), "float32", name)
    if name == "action_masks":
        return _masks(column, spaces, name)
    if name in LABELS:
        return _shaped(column, (), column.dtype.name, name)
    return _flags(column, name)


def to_transitions(
    columns: Mapping[str, Any], spaces: Spaces, time_limit: int | None = None
) -> Transitions:
    """Turn columns of steps into rows, inferring their order, endings and next observations.

    `time_limit` is the environment's, and is used where the columns do not show time limits.
    """
    typed = {name: _typed(name, column, spaces) for name, column in columns.items()}
    if typed.keys() >= COMPLETE:
        complete = {name: typed[name] for name in COMPLETE}
        complete |= {name: typed[name].astype(np.int32) for name in ("episodes", "steps")}
        count = len(typed["rewards"])
        masks = typed.get("action_masks", no_masks(count))
        return Transitions(**complete, probe_actions=no_probes(count), action_masks=masks)

    typed = without_resets(in_order(typed, time_limit))
    endings = find_endings(typed, time_limit)
    observations = typed["observations"]
    if "next_observations" in typed:
        next_observations = typed["next_observations"]
        next_observed = typed.get("next_observed")
    else:
        # The next row holds the next observation, except at the end of an episode or of the data.
        next_observations = each(lambda array: np.roll(array, -1, axis=0), observations)
        next_observed = ~(endings.terminals | endings.timeouts | np.roll(endings.breaks, -1))
        next_observed[-1] = False

    rows = Transitions.from_steps(
        observations=observations,
        actions=typed["actions"],
        rewards=typed["rewards"],
        next_observations=next_observations,
        terminals=endings.terminals,
        timeouts=endings.timeouts,
        breaks=endings.breaks,
        fragment_starts=endings.fragment_starts,
        next_observed=next_observed,
        action_masks=typed.get("action_masks"),
    )
    if not len(rows):
        raise BlastError("the data has no row whose next observation is known")
    return rows
