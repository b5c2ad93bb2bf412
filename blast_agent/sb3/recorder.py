"""The local buffer: steps of side-by-side environments, taken down as they happen."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import (
    Array,
    Transitions,
    each,
    flat_columns,
    nested_columns,
    rows_of,
)


def unrolled(columns: Mapping[str, Any], position: int, full: bool) -> dict[str, Any]:
    """Ring buffers of (steps, environments, ...) as rows, one environment after another."""

    def rows(ring: Array) -> Array:
        ordered = np.roll(ring, -position, axis=0) if full else ring[:position]
        return ordered.swapaxes(0, 1).reshape(-1, *ring.shape[2:])

    return dict(each(rows, columns))


def finite_rows(columns: Mapping[str, Any]) -> Array:
    checks = [
        np.isfinite(a).all(axis=tuple(range(1, a.ndim))) for a in flat_columns(columns).values()
    ]
    return np.asarray(np.logical_and.reduce(checks))


class Recorder:
    """Holds the last `capacity` rows, as a replay buffer of that size would."""

    def __init__(self, spaces: Spaces, env_count: int, capacity: int, from_reset: bool):
        self._length = max(capacity // env_count, 1)
        self._shape = (spaces, env_count, capacity)
        self._just_reset = from_reset
        self.count = 0
        self.not_finite = 0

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
                **{flag: ring((), "bool") for flag in ("terminals", "timeouts", "valid", "resets")},
            }
        )

    def add(self, **step: Any) -> None:
        """One value of each column for each environment; rows that are not `valid` are left out."""
        step["resets"], self._just_reset = step.get("resets", self._just_reset), False
        for name, values in flat_columns(step).items():
            self._rings[name][self.count % self._length] = values
        self.count += 1

    def successor(self) -> "Recorder":
        """An empty recorder for the steps that follow."""
        return Recorder(*self._shape, from_reset=self._just_reset)

    def rings(self) -> dict[str, Array]:
        """The filled part of each column, as (steps, environments, ...) in ring order."""
        return {name: ring[: self.count] for name, ring in self._rings.items()}

    def restore(self, rings: Mapping[str, Array], count: int) -> None:
        for name, ring in self._rings.items():
            ring[:count] = rings[name]
        self.count = count

    def transitions(self) -> Transitions:
        wrapped = self.count > self._length
        position = self.count % self._length if wrapped else self.count
        columns = nested_columns(unrolled(self._rings, position, wrapped))
        valid, finite = columns.pop("valid"), finite_rows(columns)
        self.not_finite = int((valid & ~finite).sum())
        valid &= finite
        # Each environment's first row follows nothing, and neither does the row after a gap.
        firsts = np.arange(len(valid)) % max(min(self.count, self._length), 1) == 0
        resets = columns.pop("resets")
        breaks = firsts | resets | ~np.roll(valid, 1)
        after_end = np.roll(columns["terminals"] | columns["timeouts"], 1) & ~firsts
        fragments = breaks & ~resets & ~after_end
        return Transitions.from_steps(
            **rows_of(columns, valid), breaks=breaks[valid], fragment_starts=fragments[valid]
        )
