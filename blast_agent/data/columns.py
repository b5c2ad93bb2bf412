"""Columns in D4RL's layout, from any source, checked and turned into transitions."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from blast_agent.data.spaces import Part, Spaces, laid_out, stored_dtype
from blast_agent.data.transitions import Array, Transitions, each, flat_columns, no_probes
from blast_agent.errors import BlastError

MAX_VALUES = 2_000_000_000  # in one dataset: 8 GB as float32
REQUIRED = ("observations", "actions", "rewards", "terminals")
_EXPORTED = {column.name for column in fields(Transitions)} - {"scores", "probe_actions"}
_ALIASES = {"terminations": "terminals", "truncations": "timeouts"}
_KNOWN = {*_EXPORTED, "timeouts", "breaks", "fragment_starts"}


def load_columns(source: Mapping[str, Any], what: str) -> dict[str, Any]:
    """The columns that matter, in memory. Sizes are checked before anything is read."""
    lazy = {_ALIASES.get(k, k): source[k] for k in source if _ALIASES.get(k, k) in _KNOWN}
    if missing := [name for name in REQUIRED if name not in lazy]:
        raise BlastError(f"{what} has no {missing[0]!r}; it has {', '.join(map(str, source))}")
    flat = flat_columns(lazy)
    if (size := sum(math.prod(getattr(a, "shape", ())) for a in flat.values())) > MAX_VALUES:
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
    """For data without an environment: integer actions are discrete, others fill their range."""
    seen, actions = columns["observations"], columns["actions"]
    keyed = sorted(seen.items()) if isinstance(seen, dict) else [(None, seen)]
    parts = tuple(Part.of_array(k, a.shape[1:], a.dtype) for k, a in keyed)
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
    if array.shape[1:] != shape and array[0].squeeze().shape != np.empty(shape).squeeze().shape:
        raise BlastError(f"mismatched spaces: {name} have shape {array.shape[1:]}, not {shape}")
    return array.reshape(-1, *shape).astype(dtype, copy=False)


def _observations(column: Any, spaces: Spaces, name: str) -> Any:
    keys, wanted = (
        set(column) if isinstance(column, dict) else {None},
        {p.key for p in spaces.parts},
    )
    if keys != wanted:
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
        outside = np.abs(spaces.encode_actions(actions)) > 1.001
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
    if name.endswith("observations"):
        return _observations(column, spaces, name)
    if name.endswith("actions"):
        # Before the first step there is no action, and zero may lie outside the bounds.
        check = name != "previous_actions"
        shape, dtype = spaces.action_shape, spaces.action_dtype
        return _actions(column, spaces, name) if check else _shaped(column, shape, dtype, name)
    if name in ("rewards", "returns_to_go", "episode_returns"):
        return _shaped(column, (), "float32", name)
    return (
        _shaped(column, (), "int32", name)
        if name in ("episodes", "steps")
        else _flags(column, name)
    )


def _time_limits(terminals: Array, limit: int) -> Array:
    index = np.arange(len(terminals))
    start = np.maximum.accumulate(np.where(np.roll(terminals, 1), index, 0))
    return np.asarray((index - start + 1) % limit == 0)


def _discontinuities(observations: Any, next_observations: Any) -> Array:
    def differs(own: Array, following: Array) -> Array:
        return np.asarray((own != np.roll(following, 1, 0)).reshape(len(own), -1).any(1))

    by_part = flat_columns({"differs": each(differs, observations, next_observations)})
    return np.asarray(np.logical_or.reduce(list(by_part.values())))


def to_transitions(
    columns: Mapping[str, Any], spaces: Spaces, time_limit: int | None = None
) -> Transitions:
    typed = {name: _typed(name, column, spaces) for name, column in columns.items()}
    if typed.keys() >= _EXPORTED:  # an export of ours: its rows already stand alone
        probes = no_probes(len(typed["rewards"]))
        return Transitions(**{name: typed[name] for name in _EXPORTED}, probe_actions=probes)
    steps = {name: typed[name] for name in REQUIRED}
    terminals, observations = typed["terminals"], typed["observations"]
    following, timeouts = typed.get("next_observations"), typed.get("timeouts")
    breaks = typed.get("breaks", np.zeros_like(terminals))
    observed = typed.get("next_observed")
    if following is None:
        if timeouts is None:
            if time_limit is None:
                raise BlastError(
                    "the data has neither next_observations nor timeouts, and no environment "
                    "gives a time limit, so its episodes cannot be told apart"
                )
            timeouts = _time_limits(terminals, time_limit)
        following = each(lambda array: np.roll(array, -1, 0), observations)
        observed = ~(terminals | timeouts | np.roll(breaks, -1))
        observed[-1] = False
    else:
        jumps = _discontinuities(observations, following)
        jumps[0] = False
        if timeouts is None:
            timeouts = np.roll(jumps, -1) & ~terminals
        breaks = breaks | jumps
    rows = Transitions.from_steps(
        **steps,
        next_observations=following,
        timeouts=timeouts,
        breaks=breaks,
        fragment_starts=typed.get("fragment_starts"),
        next_observed=observed,
    )
    if not len(rows):
        raise BlastError("the data has no row whose next observation is known")
    return rows
