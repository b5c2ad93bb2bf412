"""Finding episodes and windows of steps among rows, and sampling from them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from blast_agent.data.transitions import Array, Transitions, flat_columns

BEST_EPISODES_SHARE = 0.2  # of the rows


def best_episodes(rows: Transitions) -> tuple[Array, list[float]]:
    """An (N,) mask of the rows of the best whole episodes, and those episodes' returns.

    If no episode was recorded whole, the mask has every row and there are no returns.
    """
    whole = np.isfinite(rows.episode_returns)
    if not whole.any():
        return np.ones(len(rows), bool), []
    cut = np.quantile(rows.episode_returns[whole], 1 - BEST_EPISODES_SHARE, method="lower")
    best = rows.episode_returns >= cut
    return best, returns_of_episodes(rows[best])


def returns_of_episodes(rows: Transitions) -> list[float]:
    """Of each episode among the rows that was recorded whole."""
    _, first_rows = np.unique(rows.episodes, return_index=True)
    returns = rows.episode_returns[first_rows]
    return [float(one) for one in returns[np.isfinite(returns)]]


def _observation_bytes(rows: Transitions, row: int, column: str) -> bytes:
    arrays = flat_columns({column: getattr(rows, column)}).values()
    return b"".join(np.asarray(array[[row]]).tobytes() for array in arrays)


def joined(pieces: Sequence[Transitions]) -> Transitions:
    """Consecutive recordings as one. An episode that goes on from one to the next stays one."""
    if len(pieces) == 1:
        return pieces[0]
    parts, next_number = [], 0
    unfinished: dict[bytes, tuple[int, int]] = {}  # its number and next step, by where it stands
    for rows in pieces:
        episodes, steps = rows.episodes + np.int32(next_number), rows.steps.copy()
        next_number = int(episodes.max()) + 1
        left_open, unfinished = unfinished, {}
        for episode in np.unique(rows.episodes[np.isnan(rows.episode_returns)]):
            own = np.flatnonzero(rows.episodes == episode).tolist()
            if before := left_open.pop(_observation_bytes(rows, own[0], "observations"), None):
                episodes[own], steps[own] = before[0], steps[own] + before[1]
            end = _observation_bytes(rows, own[-1], "next_observations")
            unfinished[end] = int(episodes[own[-1]]), int(steps[own[-1]]) + 1
        parts.append(replace(rows, episodes=episodes, steps=steps))
    return Transitions.concatenate(parts)


def windows(rows: Transitions, length: int) -> Array | None:
    """(N,) the number of each row's window of `length` consecutive steps. None if that is 1."""
    if length == 1:
        return None
    # One key for each pair of episode and window within it.
    keys = (rows.episodes.astype(np.int64) << 32) | (rows.steps // length)
    _, numbers = np.unique(keys, return_inverse=True)
    return numbers


def sample(
    rows: Transitions,
    count: int,
    rng: np.random.Generator,
    window: int = 1,
    first: Array | None = None,
) -> Transitions:
    """A uniform sample of `count` rows, in their order. Windows stay whole, but for the last.

    The rows that the mask `first` marks are taken before any other.
    """
    order = rng.permutation(len(rows))
    groups = windows(rows, window)
    if groups is not None:
        # The permutation gives each window a random rank, which all its rows share.
        order = np.argsort(order[groups], kind="stable")
    if first is not None:
        wanted = first if groups is None else np.isin(groups, groups[first])
        order = order[np.argsort(~wanted[order], kind="stable")]
    return rows[np.sort(order[:count])]
