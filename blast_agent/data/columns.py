"""Columns in D4RL's layout, from any source, checked and turned into transitions."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from blast_agent.data.spaces import Part, Spaces, laid_out, stored_dtype
from blast_agent.data.transitions import (
    Array,
    Observations,
    Transitions,
    each,
    flat_columns,
    no_probes,
)
from blast_agent.errors import BlastError

MAX_VALUES = 2_000_000_000  # in one dataset: 8 GB as float32
REQUIRED = ("observations", "actions", "rewards", "terminals")
_EXPORTED = {column.name for column in fields(Transitions)} - {"scores", "probe_actions"}
_ALIASES = {"terminations": "terminals", "truncations": "timeouts"}
_KNOWN = {*_EXPORTED, "timeouts", "breaks", "fragment_starts"}
_MAX_ENCODED_ACTION = 1.001  # leaves room for rounding at the bounds


def load_columns(source: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Read the known columns into memory, and check them. `what` names the source in messages."""
    lazy = {}
    for key in source:
        name = _ALIASES.get(key, key)
        if name in _KNOWN:
            lazy[name] = source[key]
    for name in REQUIRED:
        if name not in lazy:
            raise BlastError(f"{what} has no {name!r}; it has {', '.join(map(str, source))}")
    # An HDF5 dataset tells its shape without being read.
    size = sum(math.prod(getattr(array, "shape", ())) for array in flat_columns(lazy).values())
    if size > MAX_VALUES:
        raise BlastError(f"{what} holds {size:,} values; the limit is {MAX_VALUES:,}")

    columns: dict[str, Any] = each(np.asarray, lazy)
    count = columns["rewards"].size
    if count == 0:
        raise BlastError(f"{what} has no rows")
    for name, array in flat_columns(columns).items():
        if array.dtype.kind not in "biuf":
            raise BlastError(f"{what}: {name} holds {array.dtype}, not numbers")
        if array.shape[:1] != (count,):
            raise BlastError(
                f"{what}: {name} has shape {array.shape}, but there are {count} rewards"
            )
        with np.errstate(over="ignore"):
            bad = ~np.isfinite(array.astype(stored_dtype(array.dtype), copy=False))
        if name != "episode_returns" and bad.any():
            raise BlastError(f"{what}: {name} is NaN or infinite at row {np.argwhere(bad)[0, 0]}")
    return columns


def infer_spaces(columns: Mapping[str, Any]) -> Spaces:
    """Guess the spaces of data that has no environment.

    Actions of one integer are discrete. Other actions are bounded by [-1, 1], widened to the data.
    """
    observations = columns["observations"]
    arrays = (
        sorted(observations.items()) if isinstance(observations, dict) else [(None, observations)]
    )
    parts = tuple(Part.of_array(key, array.shape[1:], array.dtype) for key, array in arrays)
    actions = columns["actions"]
    if actions.dtype.kind in "iu" and actions.size == len(actions):
        return Spaces(parts=parts, action_count=int(actions.max()) + 1)
    flat = actions.reshape(len(actions), -1)
    return Spaces(
        parts=parts,
        action_shape=actions.shape[1:] or (1,),
        action_low=np.minimum(flat.min(0), -1).tolist(),
        action_high=np.maximum(flat.max(0), 1).tolist(),
    )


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
        if part.image and array.ndim == 4:
            array = laid_out(array, part.shape)
        return _shaped(array, part.shape, part.dtype, name)

    return spaces.map_parts(shaped, column)


def _actions(column: Array, spaces: Spaces, name: str) -> Array:
    actions = _shaped(column, spaces.action_shape, spaces.action_dtype, name)
    if spaces.discrete:
        outside = ~np.isin(column, np.arange(spaces.action_count))
    else:
        outside = np.abs(spaces.encode_actions(actions)) > _MAX_ENCODED_ACTION
    if outside.any():
        row = np.argwhere(outside)[0, 0]
        raise BlastError(
            f"mismatched spaces: {name} at row {row}, {column[row]}, are outside {spaces}"
        )
    return actions


def _flags(column: Array, name: str) -> Array:
    if not np.isin(column, (0, 1)).all():
        raise BlastError(f"{name} must be true or false (1 or 0)")
    return _shaped(column, (), "bool", name)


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
    if name in ("episodes", "steps"):
        return _shaped(column, (), "int32", name)
    return _flags(column, name)


def _timeouts_from_limit(terminals: Array, time_limit: int | None) -> Array:
    """(N,) true at every `time_limit`-th row since the last terminal one."""
    if time_limit is None:
        raise BlastError(
            "the data has neither next_observations nor timeouts, and no environment "
            "gives a time limit, so its episodes cannot be told apart"
        )
    index = np.arange(len(terminals))
    start = np.maximum.accumulate(np.where(np.roll(terminals, 1), index, 0))
    return np.asarray((index - start + 1) % time_limit == 0)


def _discontinuities(observations: Observations, next_observations: Observations) -> Array:
    """(N,) true where a row's observation is not the next observation of the row before."""

    def differs(own: Array, following: Array) -> Array:
        unequal = own != np.roll(following, 1, axis=0)
        return np.asarray(unequal.reshape(len(own), -1).any(axis=1))

    by_part = flat_columns({"differs": each(differs, observations, next_observations)})
    jumps = np.asarray(np.logical_or.reduce(list(by_part.values())))
    jumps[0] = False  # it has no row before it
    return jumps


def to_transitions(
    columns: Mapping[str, Any], spaces: Spaces, time_limit: int | None = None
) -> Transitions:
    """Turn columns of consecutive steps into rows, inferring next observations and timeouts.

    `time_limit` is needed only when the columns have neither of those.
    """
    typed = {name: _typed(name, column, spaces) for name, column in columns.items()}
    if typed.keys() >= _EXPORTED:  # an export of ours: its rows are already complete
        probes = no_probes(len(typed["rewards"]))
        return Transitions(**{name: typed[name] for name in _EXPORTED}, probe_actions=probes)

    observations = typed["observations"]
    terminals = typed["terminals"]
    timeouts = typed.get("timeouts")
    breaks = typed.get("breaks", np.zeros_like(terminals))
    if "next_observations" in typed:
        next_observations = typed["next_observations"]
        next_observed = typed.get("next_observed")
        jumps = _discontinuities(observations, next_observations)
        breaks = breaks | jumps
        if timeouts is None:
            timeouts = np.roll(jumps, -1) & ~terminals
    else:
        if timeouts is None:
            timeouts = _timeouts_from_limit(terminals, time_limit)
        # The next row holds the next observation, except at the end of an episode or of the data.
        next_observations = each(lambda array: np.roll(array, -1, axis=0), observations)
        next_observed = ~(terminals | timeouts | np.roll(breaks, -1))
        next_observed[-1] = False

    rows = Transitions.from_steps(
        observations=observations,
        actions=typed["actions"],
        rewards=typed["rewards"],
        next_observations=next_observations,
        terminals=terminals,
        timeouts=timeouts,
        breaks=breaks,
        fragment_starts=typed.get("fragment_starts"),
        next_observed=next_observed,
    )
    if not len(rows):
        raise BlastError("the data has no row whose next observation is known")
    return rows
