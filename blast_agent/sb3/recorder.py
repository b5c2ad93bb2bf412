"""The local buffer: steps of side-by-side environments, taken down as they happen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from blast_agent.data.rings import finite_rows, flattened, row_order
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import (
    Array,
    LazyRows,
    Transitions,
    each,
    flat_columns,
    nested_columns,
    rows_of,
)

Step = dict[str, Any]  # the recorder's columns, with a row for each environment

_FLAGS = ("terminals", "timeouts", "next_observed", "valid", "resets")


class Recorder:
    """Holds the last `capacity` rows, as a replay buffer of that size would.

    `from_reset` says that the first step begins an episode.
    """

    def __init__(self, spaces: Spaces, env_count: int, capacity: int, from_reset: bool):
        self._spaces = spaces
        self._env_count = env_count
        self._length = max(capacity // env_count, 1)
        self._just_reset = from_reset
        self.count = 0  # of steps, each with a row for every environment
        self.not_finite = 0  # rows that `transitions` left out

        def ring(shape: tuple[int, ...], dtype: str) -> Array:
            return np.zeros((self._length, env_count, *shape), dtype)  # paged in as it fills

        def observations() -> Any:
            rings = {part.key: ring(part.shape, part.dtype) for part in spaces.parts}
            return rings if spaces.keyed else rings[None]

        self._rings = flat_columns(
            {
                "observations": observations(),
                "next_observations": observations(),
                "actions": ring(spaces.action_shape, spaces.action_dtype),
                "rewards": ring((), "float32"),
                **{flag: ring((), "bool") for flag in _FLAGS},
            }
        )

    def add(self, **step: Any) -> None:
        """One value of each column for each environment; rows that are not `valid` are left out."""
        step.setdefault("resets", self._just_reset)
        step.setdefault("next_observed", True)
        self._just_reset = False
        if "action_masks" in step and "action_masks" not in self._rings:
            shape = (self._length, self._env_count, self._spaces.action_size)
            self._rings["action_masks"] = np.ones(shape, bool)
        for name, values in flat_columns(step).items():
            self._rings[name][self.count % self._length] = values
        self.count += 1

    def successor(self) -> Recorder:
        """An empty recorder for the steps that follow."""
        capacity = self._length * self._env_count
        return Recorder(self._spaces, self._env_count, capacity, self._just_reset)

    def rings(self) -> dict[str, Array]:
        """The filled part of each column, as (steps, environments, ...) in ring order."""
        return {name: ring[: self.count] for name, ring in self._rings.items()}

    def restore(self, rings: Mapping[str, Array], count: int) -> None:
        for name, saved in rings.items():
            if name not in self._rings:  # the masks, whose ring only a step would have made
                self._rings[name] = np.zeros((self._length, *saved.shape[1:]), saved.dtype)
            self._rings[name][:count] = saved
        self.count = count

    def transitions(self) -> Transitions:
        """The rows so far. Their observations are `LazyRows` of this recorder's own arrays."""
        steps = min(self.count, self._length)
        oldest = self.count % self._length if self.count > self._length else 0
        order = row_order(steps, self._env_count, oldest)
        stored = nested_columns(each(flattened, self.rings()))
        finite = finite_rows(stored)[order]
        columns = {
            name: each(lambda array: LazyRows(array, order), stored.pop(name))
            for name in ("observations", "next_observations")
        }
        columns |= rows_of(stored, order)

        valid = columns.pop("valid")
        self.not_finite = int((valid & ~finite).sum())
        valid &= finite
        # Each environment's first row follows nothing, and neither does the row after a gap.
        firsts = np.arange(len(valid)) % max(steps, 1) == 0
        resets, next_observed = columns.pop("resets"), columns.pop("next_observed")
        breaks = firsts | resets | ~np.roll(valid, 1)
        after_end = np.roll(columns["terminals"] | columns["timeouts"], 1) & ~firsts
        fragments = breaks & ~resets & ~after_end
        rows = Transitions.from_steps(
            **rows_of(columns, valid), breaks=breaks[valid], fragment_starts=fragments[valid]
        )
        # Given this column, `from_steps` would copy every observation.
        return replace(rows, next_observed=next_observed[valid])
