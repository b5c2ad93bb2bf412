"""Where a dataset's episodes end and why, from whichever flags and labels it has."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from blast_agent.data.continuity import changes, jumps
from blast_agent.data.transitions import Array
from blast_agent.errors import BlastError


@dataclass(frozen=True)
class Endings:
    """(N,) flags, with the meanings that `Transitions.from_steps` gives them."""

    terminals: Array
    timeouts: Array
    breaks: Array
    fragment_starts: Array


def find_endings(columns: Mapping[str, Any], time_limit: int | None) -> Endings:
    """The endings of rows that are in order. `time_limit` is the environment's, in steps."""
    nowhere = np.zeros(len(columns["rewards"]), bool)
    breaks = columns.get("breaks", nowhere)
    if "envs" in columns:
        breaks = breaks | changes(columns["envs"])
    restarts, gaps = _restarts_and_gaps(columns)
    fragment_starts = columns.get("fragment_starts", nowhere) | (gaps & ~breaks)
    before_restarts = np.roll(restarts & ~breaks, -1)
    breaks = breaks | gaps

    terminals, timeouts = _flagged(columns, before_restarts, breaks, fragment_starts, time_limit)
    is_labelled = "episodes" in columns or "episode_starts" in columns or bool(restarts.any())
    if timeouts is None and is_labelled:
        timeouts = before_restarts & ~terminals
    breaks = breaks | restarts

    if "next_observations" in columns:
        jumped = jumps(columns, ends_are_marked=timeouts is not None) & ~breaks
        if timeouts is None:
            timeouts = np.roll(jumped, -1) & ~terminals
        # A jump that no ending explains means that rows are missing, perhaps in mid-episode.
        fragment_starts = fragment_starts | (jumped & ~np.roll(terminals | timeouts, 1))
        breaks = breaks | jumped
    elif timeouts is None and time_limit:
        timeouts = _steps_so_far(terminals, breaks) % time_limit == 0
    elif timeouts is None and "dones" in columns:
        timeouts = nowhere
    elif timeouts is None:
        raise BlastError(
            "the data has neither next_observations nor timeouts, and no environment "
            "gives a time limit, so its episodes cannot be told apart"
        )
    return Endings(terminals, timeouts, breaks, fragment_starts)


def _restarts_and_gaps(columns: Mapping[str, Any]) -> tuple[Array, Array]:
    """(N,) flags: the rows that a label starts an episode at, and those after missing steps."""
    restarts = np.zeros(len(columns["rewards"]), bool)
    gaps = restarts.copy()
    if "episodes" in columns:
        restarts |= changes(columns["episodes"])
    if "episode_starts" in columns:
        restarts[1:] |= columns["episode_starts"][1:]
    if "steps" in columns and len(restarts) > 1:
        increases = np.diff(columns["steps"].astype(np.float64))
        usual = np.median(increases)
        if usual > 0:
            restarts[1:] |= increases < 0
            if columns["steps"].dtype.kind in "iu":  # a clock's readings vary anyway
                gaps[1:] = increases > usual
    return restarts, gaps & ~restarts


def _flagged(
    columns: Mapping[str, Any],
    before_restarts: Array,
    breaks: Array,
    fragment_starts: Array,
    time_limit: int | None,
) -> tuple[Array, Array | None]:
    """Terminals, and timeouts if the flags tell them. `dones` are the ends of either kind."""
    terminals, timeouts = columns.get("terminals"), columns.get("timeouts")
    dones = columns.get("dones")
    if terminals is None:
        dones = before_restarts if dones is None else dones
        if timeouts is not None:
            return dones & ~timeouts, timeouts
        breaks = breaks | np.roll(before_restarts, 1)
        limited = _time_limited(dones, breaks, time_limit)
        if limited.any():  # an episode whose start is missing may have reached the limit too
            first_rows = np.arange(len(dones)) + 1 - _steps_so_far(dones, breaks)
            limited |= dones & fragment_starts[first_rows]
        return dones & ~limited, limited if limited.any() else None
    if dones is None:
        return terminals, timeouts

    contradictions = terminals & ~dones
    if timeouts is not None:
        contradictions |= dones & ~terminals & ~timeouts
    if contradictions.any():
        raise BlastError(
            f"dones and terminals disagree at row {np.argmax(contradictions)}: an episode is done "
            "when it is terminal or timed out, so correct or remove one of them"
        )
    if timeouts is None and (dones != terminals).any():
        timeouts = dones & ~terminals
    return terminals, timeouts


def _steps_so_far(ends: Array, breaks: Array) -> Array:
    """(N,) the length of each row's episode up to and including that row."""
    index = np.arange(len(ends))
    start = np.maximum.accumulate(np.where(np.roll(ends, 1) | breaks, index, 0))
    return np.asarray(index - start + 1)


def _time_limited(dones: Array, breaks: Array, time_limit: int | None) -> Array:
    """(N,) those of `dones` that are time limits.

    Without an environment's limit, it is the greatest length, if several episodes end there.
    """
    lengths = _steps_so_far(dones, breaks)
    if time_limit:
        return np.asarray(dones & (lengths == time_limit))
    longest = int(lengths.max())
    limited: Array = dones & (lengths == longest)
    if longest == 1 or limited.sum() < 2:
        return np.zeros_like(dones)
    logging.getLogger("blast_agent").warning(
        "blast-agent: %d episodes are done after %d steps and none is longer, so that counts as a "
        "time limit. If they ended in terminal states, give the data a 'terminals' column",
        limited.sum(),
        longest,
    )
    return limited
