"""The episodes within rows."""

import numpy as np

from blast_agent.data.transitions import Array, Transitions

BEST_EPISODES_SHARE = 0.2  # of the rows


def best_episodes(rows: Transitions) -> tuple[Array, list[float]]:
    """A mask of the best whole episodes' rows, and their returns; every row if none is whole."""
    whole = np.isfinite(rows.episode_returns)
    if not whole.any():
        return np.ones(len(rows), bool), []
    cut = np.quantile(rows.episode_returns[whole], 1 - BEST_EPISODES_SHARE, method="lower")
    best = rows.episode_returns >= cut
    firsts = np.unique(rows.episodes[best], return_index=True)[1]
    return best, rows.episode_returns[best][firsts].tolist()


def windows(rows: Transitions, length: int) -> Array | None:
    """Each row's window of `length` consecutive steps, numbered from 0; None for single rows."""
    if length == 1:
        return None
    keys = rows.episodes.astype(np.int64) << 32 | rows.steps // length
    return np.unique(keys, return_inverse=True)[1]


def sample(rows: Transitions, count: int, rng: np.random.Generator, window: int = 1) -> Transitions:
    """A uniform sample of rows or of whole windows, in their order."""
    order, groups = rng.permutation(len(rows)), windows(rows, window)
    if groups is not None:
        order = np.argsort(order[groups], kind="stable")
    return rows[np.sort(order[:count])]
