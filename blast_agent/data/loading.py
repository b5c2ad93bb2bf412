"""Named arrays, from any source, read into memory as checked columns in D4RL's layout."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.names import COMPLETE, LABELS, entries_of, listed, usual_names, wanted_names
from blast_agent.data.order import time_is_second_axis
from blast_agent.data.spaces import stored_dtype
from blast_agent.data.transitions import Array, each, flat_columns
from blast_agent.errors import BlastError, explained

MAX_VALUES = 2_000_000_000  # in one dataset: 8 GB as float32
_REQUIRED = ("observations", "actions", "rewards")
_ENDINGS = {"terminals", "dones", "episode_starts"}  # one of these is required too


def load_columns(source: Mapping[Any, Any], what: str) -> dict[str, Any]:
    """The known columns of `source`, with one row for each step. `what` names it in messages."""
    columns = read_columns(source, what)
    if columns["rewards"].size == 0:
        raise BlastError(f"{what} has no rows")
    has_env_axis = _has_env_axis(columns)
    leading_shape = columns["rewards"].shape[: 2 if has_env_axis else 1]
    for name, array in flat_columns(columns).items():
        if array.ndim == 0 or array.shape[: len(leading_shape)] != leading_shape:
            raise BlastError(
                f"{what}: {name} has shape {array.shape}, "
                f"but rewards has shape {columns['rewards'].shape}"
            )
        with np.errstate(over="ignore"):
            bad = ~np.isfinite(array.astype(stored_dtype(array.dtype), copy=False))
        if name != "episode_returns" and bad.any():
            raise BlastError(f"{what}: {name} is NaN or infinite at row {np.argwhere(bad)[0, 0]}")
    return _one_env_after_another(columns) if has_env_axis else columns


def read_columns(source: Mapping[Any, Any], what: str, values_read: int = 0) -> dict[str, Any]:
    """The known columns of `source` as arrays of numbers, whose shapes are not yet checked.

    `values_read` counts those of the same dataset that are in memory already.
    """
    entries = entries_of(source)
    names = wanted_names(entries)
    if entries.keys() >= COMPLETE:
        names = {name: [name] for name in entries.keys() & {*COMPLETE, "action_masks"}}
    _require_columns(names, entries, what)

    wanted = {name: entries[name] for group in names.values() for name in group}
    size = values_read + value_count(wanted)
    if size > MAX_VALUES:
        raise BlastError(f"{what} holds {size:,} values; the limit is {MAX_VALUES:,}")

    columns: dict[str, Any] = {}
    for meaning, group in names.items():
        read = {name: _read(wanted[name], meaning, f"{what}: {name}") for name in group}
        if meaning in LABELS:  # a single `episodes` or `env` describes the dataset, not its rows
            read = {name: array for name, array in read.items() if array.size > 1}
        for name, column in read.items():
            if not _same(columns.setdefault(meaning, column), column):
                raise BlastError(
                    f"{what}: {next(iter(read))!r} and {name!r} both mean {meaning}, "
                    "but they differ: remove one"
                )
    return columns


def value_count(columns: Mapping[str, Any]) -> int:
    """An HDF5 dataset tells its shape without being read."""
    return sum(math.prod(getattr(array, "shape", ())) for array in flat_columns(columns).values())


def _require_columns(names: Mapping[str, Any], entries: Mapping[str, Any], what: str) -> None:
    for meaning in _REQUIRED:
        if meaning not in names:
            raise BlastError(f"{what} has no {usual_names(meaning)}; it has {listed(entries)}")
    if not _ENDINGS & names.keys():
        raise BlastError(
            f"{what} has no {usual_names('terminals')} and no 'dones'; it has {listed(entries)}"
        )


def _read(entry: Any, meaning: str, what: str) -> Any:
    if isinstance(entry, Mapping) and meaning.endswith("observations"):
        if not entry:
            raise BlastError(f"{what} is empty")
        return {key: _read_array(part, meaning, f"{what}/{key}") for key, part in entry.items()}
    if isinstance(entry, Mapping) and meaning in LABELS:
        return np.zeros(0)  # a group that describes the dataset
    return _read_array(entry, meaning, what)


def _read_array(entry: Any, meaning: str, what: str) -> Array:
    if isinstance(entry, Mapping):
        raise BlastError(f"{what} should be one array, but it holds {listed(entry)}")
    with explained(f"{what} is not an array of numbers"):
        array = np.asarray(entry)
    if array.dtype.kind in "biuf":
        return array
    if meaning in LABELS:
        _, numbers = np.unique(array.astype(str), return_inverse=True)
        return np.asarray(numbers)
    raise BlastError(f"{what} holds {array.dtype}, not numbers")


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    ours, theirs = flat_columns({"column": first}), flat_columns({"column": second})
    return ours.keys() == theirs.keys() and all(
        np.array_equal(np.float32(ours[key]).ravel(), np.float32(theirs[key]).ravel())
        for key in ours
    )


def _has_env_axis(columns: Mapping[str, Any]) -> bool:
    """Whether the arrays are (steps, environments, ...), which the rewards show."""
    rewards = columns["rewards"]
    if rewards.ndim < 2:
        return False
    if rewards.shape[1] > 1:
        return True
    # (N, 1) rewards may be one environment's, or just a column. The observations tell.
    parts = flat_columns({"observations": columns["observations"]}).values()
    if any(part.ndim == 4 and part.dtype == np.uint8 for part in parts):
        return False  # images of one channel
    is_column = [array.shape[1:2] == (1,) for array in flat_columns(columns).values()]
    return all(is_column) and any(part.ndim > 2 for part in parts)


def _one_env_after_another(columns: dict[str, Any]) -> dict[str, Any]:
    if not time_is_second_axis(columns):
        columns = each(lambda array: array.swapaxes(0, 1), columns)
    env_count, steps = columns["rewards"].shape[:2]
    rows = each(lambda array: array.reshape(env_count * steps, *array.shape[2:]), columns)
    return {**rows, "envs": np.repeat(np.arange(env_count), steps)}
