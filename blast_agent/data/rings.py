"""Ring buffers of shape (steps, environments, ...), as replay buffers and the recorder have."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blast_agent.data.transitions import Array, each, flat_columns


def row_order(steps: int, env_count: int, oldest: int) -> Array:
    """Positions in a flattened ring of `steps` steps: each environment's rows, oldest first."""
    positions = np.arange(steps * env_count).reshape(steps, env_count)
    return np.roll(positions, -oldest, axis=0).T.ravel()


def flattened(ring: Array) -> Array:
    return ring.reshape(-1, *ring.shape[2:])


def unrolled(columns: Mapping[str, Any], position: int, full: bool) -> dict[str, Any]:
    """Rings as rows, one environment after another. `position` is where the next step goes."""

    def rows(ring: Array) -> Array:
        steps, oldest = (len(ring), position) if full else (position, 0)
        return np.asarray(flattened(ring)[row_order(steps, ring.shape[1], oldest)])

    return dict(each(rows, columns))


def finite_rows(columns: Mapping[str, Any]) -> Array:
    """A mask of the rows that hold no NaN or infinity."""
    floats = [array for array in flat_columns(columns).values() if array.dtype.kind == "f"]
    finite = [np.isfinite(array).all(axis=tuple(range(1, array.ndim))) for array in floats]
    return np.asarray(np.logical_and.reduce(finite))
