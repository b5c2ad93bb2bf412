"""Putting a dataset's rows in the order in which they happened, or saying why that fails."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.continuity import (
    feature_tables,
    follows_exactly,
    label_changes,
    marked_ends,
)
from blast_agent.data.transitions import Array, each, rows_of
from blast_agent.errors import BlastError

_LEAST_ROWS = 30  # with fewer, disorder cannot be told from chance
_MOST_ENVS = 4096
_MOST_ENVS_WITHOUT_NEXT = 64  # each costs a regression
_SAMPLE_ROWS = 512
_REGRESSION_ROWS = 4096
_SORT_THEM = "sort them by episode and step, or add 'episode' and 'step' columns"


def in_order(columns: dict[str, Any], time_limit: int | None) -> dict[str, Any]:
    """The rows with each episode's steps one after another. Shuffled rows are refused."""
    columns = _sorted_by_labels(columns)
    within = np.flatnonzero(~marked_ends(columns))  # the rows that the next one should follow
    if len(within) < _LEAST_ROWS:
        return columns
    if "next_observations" not in columns:
        _require_predictable(columns, within, time_limit)
        return columns
    if follows_exactly(columns, within):
        return columns

    own, following = feature_tables(columns["observations"], columns["next_observations"])
    env_count = _interleaved_envs(own, following, within)
    if env_count > 1 and "envs" not in columns:
        envs = np.arange(len(own)) % env_count
        return in_order(columns | {"envs": envs}, time_limit)

    unrelated = _neighbours_are_unrelated(own, following, within)
    recurring = np.isin(_fingerprints(following), _fingerprints(own)).mean() > 0.75
    shuffled = unrelated and (recurring or _uneven_episodes(columns))
    if shuffled or _continue_elsewhere(own, following, within):
        raise BlastError(
            "the rows are shuffled or interleaved, as their next observations are not those of "
            f"the rows after them: {_SORT_THEM}"
        )
    if unrelated:
        logging.getLogger("blast_agent").warning(
            "blast-agent: no row of the data follows the one before, so its returns are unknown"
        )
        everywhere = np.ones(len(own), bool)
        return columns | {"breaks": everywhere, "fragment_starts": everywhere}
    return columns


def time_is_second_axis(columns: Mapping[str, Any]) -> bool:
    """Whether arrays are (environments, steps, ...), and not (steps, environments, ...)."""
    first, second = columns["rewards"].shape[:2]
    if min(first, second) == 1:
        return bool(first == 1)
    has_next = "next_observations" in columns
    pair = (columns["observations"], columns["next_observations" if has_next else "observations"])
    flat = [each(lambda array: array.reshape(-1, *array.shape[2:]), column) for column in pair]
    own, following = (table.reshape(first, second, -1) for table in feature_tables(*flat))
    along_first = np.abs(following[:-1] - own[1:]).sum(2).mean()
    along_second = np.abs(following[:, :-1] - own[:, 1:]).sum(2).mean()
    # Environments that start alike stay close too, so closeness alone is weak evidence.
    return bool(along_second < along_first and (has_next or second > first))


def _sorted_by_labels(columns: dict[str, Any]) -> dict[str, Any]:
    """Sorted by environment, episode and step, as far as those columns identify the rows."""
    keys = [columns[name] for name in ("envs", "episodes", "steps") if name in columns]
    if not keys:
        return columns
    if "steps" in columns:
        identifies_rows = len(np.unique(np.stack(keys, 1), axis=0)) == len(keys[0])
    else:
        # Episodes that lie in runs are in order already, and joined logs may repeat their numbers.
        identifies_rows = label_changes(columns).mean() > 0.5
    if not identifies_rows:
        if "envs" not in columns:
            return columns
        keys = [columns["envs"]]
    order = np.lexsort(keys[::-1])
    if (np.diff(order) == 1).all():
        return columns
    return dict(rows_of(columns, order))


def _sample(rows: Array, count: int) -> Array:
    return np.random.default_rng(0).permutation(rows)[:count]


def _interleaved_envs(own: Array, following: Array, within: Array) -> int:
    """The distance at which rows find their next observation: 1, or the number of environments."""
    farthest = min(_MOST_ENVS, len(own) // 2)
    rows = _sample(within[within < len(own) - farthest], _SAMPLE_ROWS)
    if len(rows) == 0:
        return 1
    wanted = following[rows]
    gaps = [np.abs(wanted - own[rows + distance]).sum() for distance in range(1, farthest + 1)]
    best = int(np.argmin(gaps))
    return best + 1 if gaps[best] < gaps[0] / 2 else 1


def _neighbours_are_unrelated(own: Array, following: Array, within: Array) -> bool:
    """Whether the row after is hardly closer to a row's next observation than any other row."""
    to_neighbour = np.abs(following[within] - own[within + 1]).mean(0)
    to_any = np.abs(following[within] - own[_sample(within + 1, len(within))]).mean(0)
    varying = to_any > 0
    if not varying.any():
        return False
    # The lower quartile, because some features may be nothing but noise.
    return bool(np.quantile(to_neighbour[varying] / to_any[varying], 0.25, method="lower") > 0.7)


def _fingerprints(table: Array) -> Array:
    """(N,) numbers that are equal where the rows of `table` are."""
    weights = np.random.default_rng(0).standard_normal(table.shape[1])
    return np.asarray((table * weights).sum(1))


def _continue_elsewhere(own: Array, following: Array, within: Array) -> bool:
    """Whether next observations that the row after lacks are, exactly, those of other rows."""
    starts, ends = _fingerprints(own), _fingerprints(following)
    values, counts = np.unique(ends, return_counts=True)
    unmatched = ends[within][ends[within] != starts[within + 1]]
    # A value that comes often would be found by chance.
    rare = unmatched[np.isin(unmatched, values[counts == 1])]
    return len(rare) >= _LEAST_ROWS and bool(np.isin(rare, starts).mean() > 0.75)


def _uneven_episodes(columns: Mapping[str, Any]) -> bool:
    """Shuffling scatters the ends of episodes, so equal lengths show that rows are in order."""
    lengths = np.diff(np.flatnonzero(marked_ends(columns))[:-1], prepend=-1)
    return len(np.unique(lengths)) > 1


def _require_predictable(columns: Mapping[str, Any], within: Array, time_limit: int | None) -> None:
    """Without next observations, each row has to predict the observation of the row after."""
    (own,) = feature_tables(columns["observations"])
    actions = columns["actions"].reshape(len(own), -1)
    inputs = np.hstack([own, actions, np.ones((len(own), 1), np.float32)])
    # Similar episodes predict each other, so the search stays well within the length of one.
    episode_length = min(len(own) // (len(own) - len(within)), time_limit or len(own))
    farthest = max(min(_MOST_ENVS_WITHOUT_NEXT, episode_length // 2), 1)
    rows = _sample(within[within < len(own) - farthest], _REGRESSION_ROWS)
    if len(rows) < _LEAST_ROWS * 2 + inputs.shape[1] * 10 or not own[rows].std(0).any():
        return

    def unexplained(distance: int) -> float:
        """The share of variance that a linear fit leaves, in the features that it fits best."""
        known, targets = np.float64(inputs[rows]), np.float64(own[rows + distance])
        errors = targets - known @ np.linalg.lstsq(known, targets)[0]
        shares = errors.var(0) / np.maximum(targets.var(0), 1e-12)
        return float(np.quantile(shares[own[rows].std(0) > 0], 0.25, method="lower"))

    next_row = unexplained(1)
    if next_row < 0.05:
        return
    is_continuous = len(np.unique(_fingerprints(own[rows]))) > len(rows) / 4
    for distance in range(2, farthest + 1):
        if is_continuous and unexplained(distance) < next_row / 10:
            raise BlastError(
                f"the rows look like those of {distance} environments, interleaved: give arrays "
                f"of shape (steps, {distance}, ...), an 'env' column or next_observations"
            )
    labelled = "episodes" in columns and "steps" in columns
    if next_row > 0.9 and _uneven_episodes(columns) and not labelled:
        raise BlastError(
            "the rows look shuffled, as none says anything about the observation of the row "
            f"after it: {_SORT_THEM}"
        )
