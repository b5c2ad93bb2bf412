"""Telling whether rows have been seen before, by their states, actions and next states."""

import hashlib
from collections.abc import Iterator

import numpy as np

from blast_agent.data.transitions import Array, Transitions, flat_columns

_BYTES_PER_PASS = 2**24  # so that images are read a few at a time


def _byte_tables(rows: Transitions) -> Iterator[Array]:
    first_row = flat_columns(rows[:1].in_memory().columns())
    rows_per_pass = _BYTES_PER_PASS // max(sum(array.nbytes for array in first_row.values()), 1) + 1
    for start in range(0, len(rows), rows_per_pass):
        part = rows[start : start + rows_per_pass]
        step = {"from": part.observations, "by": part.actions, "to": part.next_observations}
        arrays = [np.ascontiguousarray(array) for _, array in sorted(flat_columns(step).items())]
        yield np.hstack([array.reshape(len(part), -1).view(np.uint8) for array in arrays])


def fingerprints(rows: Transitions) -> Array:
    """A hash of each row."""
    hashes = []
    for table in _byte_tables(rows):
        hashes += [hashlib.blake2b(row, digest_size=16).digest() for row in table]
    return np.array(hashes, "S16")


def digest(rows: Transitions) -> str:
    """One hash of all the rows in their order, with their rewards."""
    hashed = hashlib.sha256(rows.rewards.tobytes())
    for table in _byte_tables(rows):
        hashed.update(table.data)
    return hashed.hexdigest()[:32]
