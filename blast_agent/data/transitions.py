"""The one in-memory form of experience: columns of NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Observations = Array | dict[str, Array]


def each(function: Callable[..., Any], *columns: Any) -> Any:
    """Apply `function` to arrays, or key by key to dictionaries of them."""
    if isinstance(columns[0], Mapping):
        return {key: each(function, *(c[key] for c in columns)) for key in columns[0]}
    return function(*columns)


def rows_of(column: Any, index: Any) -> Any:
    return each(lambda array: array[index], column)


def stacked(observations: Sequence[Any]) -> Any:
    return each(lambda *arrays: np.array(arrays), *observations)


def length(column: Any) -> int:
    return len(next(iter(column.values())) if isinstance(column, Mapping) else column)


def flat_columns(columns: Mapping[str, Any]) -> dict[str, Array]:
    """One array for each name; a keyed column becomes `column/key`."""
    flat: dict[str, Array] = {}
    for name, column in columns.items():
        if isinstance(column, Mapping):
            flat |= {f"{name}/{key}": array for key, array in column.items()}
        else:
            flat[name] = column
    return flat


def nested_columns(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flat_columns`."""
    columns: dict[str, Any] = {}
    for path, array in flat.items():
        name, slash, key = path.partition("/")
        if slash:
            columns.setdefault(name, {})[key] = array
        else:
            columns[name] = array
    return columns


def no_probes(count: int) -> Array:
    return np.zeros((count, 0, 0), np.int8)


def no_masks(count: int) -> Array:
    return np.zeros((count, 0), bool)


@dataclass(frozen=True, eq=False)
class LazyRows:
    """Some rows of a large array, which are not copied or read until `np.asarray` asks for them.

    Indexing it only narrows `positions`, so sampling a buffer of images costs no memory.
    """

    source: Any  # an array, or a stored one that can be indexed with an array of positions
    positions: Array

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> LazyRows:
        return LazyRows(self.source, self.positions[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.source[self.positions], dtype)


@dataclass(frozen=True, eq=False)
class Transitions:
    """Rows that each stand alone, in the environment's own units.

    The three columns of observations may be `LazyRows`: call `in_memory` before computing on them.
    """

    observations: Observations
    actions: Array
    rewards: Array
    next_observations: Observations
    terminals: Array  # a time limit is not terminal
    next_observed: Array  # false where the source lost a terminal row's next observation
    previous_observations: Observations  # at step 0, the row's own
    previous_actions: Array  # at step 0, zero
    episodes: Array
    steps: Array  # counted from the episode's first recorded row
    returns_to_go: Array
    episode_returns: Array  # NaN unless the whole episode was recorded
    local_actions: Array  # what the local policy does in this state
    probe_actions: Array  # and in states around it: (N, probes, action_size) bytes
    action_masks: Array  # (N, action_size), true where a choice was allowed; or `no_masks`
    scores: dict[str, Array] = field(default_factory=dict)

    @property
    def masks(self) -> Array | None:
        """`action_masks`, or None if the rows have none."""
        return self.action_masks if self.action_masks.shape[1] else None

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(**rows_of(self.columns(), index))

    def columns(self) -> dict[str, Any]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def shared_columns(self) -> dict[str, Any]:
        """The columns as a dataset has them, where masks that do not exist are left out."""
        columns = self.columns()
        if self.masks is None:
            del columns["action_masks"]
        return columns

    def in_memory(self) -> Self:
        return type(self)(**each(np.asarray, self.columns()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join rows; only the scores and probes that every part has survive."""
        if len(parts) == 1:
            return parts[0]
        shared = [name for name in parts[0].scores if all(name in p.scores for p in parts)]
        probes, action_size = np.min([part.probe_actions.shape[1:] for part in parts], axis=0)
        mask_size = max(part.action_masks.shape[1] for part in parts)
        trimmed = []
        for part in parts:
            columns = part.columns()
            columns["scores"] = {name: part.scores[name] for name in shared}
            columns["probe_actions"] = part.probe_actions[:, :probes, :action_size]
            if part.masks is None:
                columns["action_masks"] = np.ones((len(part), mask_size), bool)
            trimmed.append(columns)
        return cls(**each(lambda *arrays: np.concatenate(arrays), *trimmed))

    @classmethod
    def from_steps(
        cls,
        *,
        observations: Observations,
        actions: Array,
        rewards: Array,
        next_observations: Observations,
        terminals: Array,
        timeouts: Array,
        breaks: Array | bool = False,
        fragment_starts: Array | None = None,
        next_observed: Array | None = None,
        action_masks: Array | None = None,
    ) -> Self:
        """Give consecutive steps their history and returns.

        `breaks` marks rows that do not follow the row before, and `fragment_starts` those of
        them that may lie in the middle of an episode.
        A row whose next observation is unknown is dropped, unless it is terminal: no value is
        bootstrapped from there, and the fall is worth remembering.
        """
        count = len(rewards)
        index = np.arange(count)
        ends = terminals | timeouts
        fragments = np.zeros(count, bool) if fragment_starts is None else fragment_starts
        observed = np.ones(count, bool) if next_observed is None else next_observed
        starts = np.concatenate([[True], ends])[:count] | breaks | fragments
        episodes = np.cumsum(starts) - 1
        # For each row, the first and the last row of its episode.
        first = np.flatnonzero(starts)[episodes]
        last = np.flatnonzero(np.roll(starts, -1))[episodes]
        earned = np.concatenate([[0.0], np.cumsum(rewards, dtype=np.float64)])
        whole = ends[last] & ~fragments[first]
        previous = np.where(starts, index, index - 1)
        previous_actions = actions[previous]
        previous_actions[starts] = 0

        def next_or_own(following: Array, own: Array) -> Array:
            return np.where(observed.reshape(-1, *[1] * (own.ndim - 1)), following, own)

        if not observed.all():
            next_observations = each(next_or_own, next_observations, observations)
        rows = cls(
            observations=observations,
            actions=actions,
            rewards=rewards,
            next_observations=next_observations,
            terminals=terminals,
            next_observed=observed,
            previous_observations=rows_of(observations, previous),
            previous_actions=previous_actions,
            episodes=episodes.astype(np.int32),
            steps=(index - first).astype(np.int32),
            returns_to_go=(earned[last + 1] - earned[:-1]).astype(np.float32),
            episode_returns=np.where(whole, earned[last + 1] - earned[first], np.nan).astype("f4"),
            local_actions=actions,
            probe_actions=no_probes(count),
            action_masks=no_masks(count) if action_masks is None else action_masks,
        )
        usable = observed | terminals
        return rows if usable.all() else rows[usable]
