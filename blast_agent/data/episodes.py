"""Finding episodes and windows of steps among rows, and sampling from them."""

import numpy as np

from blast_agent.data.transitions import Array, Transitions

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
    _, first_rows = np.unique(rows.episodes[best], return_index=True)
    return best, rows.episode_returns[best][first_rows].tolist()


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
