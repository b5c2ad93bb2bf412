"""Pruners. Each is `prune(scores, keep, rng) -> indices` of the rows that stay."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy

import numpy as np

from blast_agent.data.transitions import Array, Transitions
from blast_agent.errors import BlastError, explained
from blast_agent.selection.weights import Weights, min_max, ranks

Pruner = Callable[[Array, int, np.random.Generator], Array]

# Rows of a kind are rare up to this share of those seen, and in any case up to `_ALWAYS_RARE`.
_RARE_REWARDS = 0.01
_RARE_TERMINALS = 0.001
_ALWAYS_RARE = 5
_RARE_SHARE_OF_KEPT = 0.1  # the most room that they may take
_CERTAIN = 1e12  # a score that outweighs any tilt


def top_k(scores: Array, keep: int, rng: np.random.Generator) -> Array:
    """The highest scores. Ties fall at random, so that they do not favour early rows."""
    order = rng.permutation(len(scores))
    return order[np.argsort(-scores[order], kind="stable")[:keep]]


def tilted(scores: Array, keep: int, rng: np.random.Generator) -> Array:
    """Sampling without replacement, each draw in proportion to exp(score) (Gumbel top-k)."""
    return top_k(scores + rng.gumbel(size=len(scores)), keep, rng)


def uniform(scores: Array, keep: int, rng: np.random.Generator) -> Array:
    """A uniform sample: the one that `tilted` draws at a tilt of 0."""
    return tilted(np.zeros(len(scores)), keep, rng)


def gradient(scores: Array, keep: int, rng: np.random.Generator) -> Array:
    """The paper's pruner: sort the scores and drop the rows where that curve is flattest."""
    order = top_k(scores, len(scores), rng)
    slopes = -np.gradient(scores[order]) if len(scores) > 1 else np.zeros(1)
    return order[top_k(slopes, keep, rng)]


PRUNERS: dict[str, Pruner] = {
    "tilted": tilted,
    "gradient": gradient,
    "top-k": top_k,
    "uniform": uniform,
}


def rare_rows(rows: Transitions, rows_seen: int, keep: int, pruner: Pruner) -> Array:
    """A mask of the rows that the default pruner always keeps: rare rewards, then rare ends.

    A sparse task's only success may be a single row, which no sample would be likely to hold.
    """
    rare = np.zeros(len(rows), bool)
    if pruner is not tilted:
        return rare
    values, counts = np.unique(rows.rewards, return_counts=True)
    rewarded = rows.rewards != values[counts.argmax()]
    if counts.max() < len(rows) / 2:  # rewards are dense, so none stands out
        rewarded[:] = False
    room = math.ceil(_RARE_SHARE_OF_KEPT * keep)
    for kind, share in ((rewarded, _RARE_REWARDS), (rows.terminals, _RARE_TERMINALS)):
        if kind.sum() <= max(share * rows_seen, _ALWAYS_RARE):
            latest_first = np.flatnonzero(kind & ~rare)[::-1]
            rare[latest_first[: room - rare.sum()]] = True
    return rare


def select(
    scores: Mapping[str, Array],
    weights: Weights,
    pruner: Pruner,
    keep: int,
    rng: np.random.Generator,
    groups: Array | None = None,
    rare: Array | None = None,
) -> Array:
    """Sorted indices of the `keep` rows that `pruner` keeps under λ.

    `scores` has an (N,) array for each heuristic. `groups` (N,) numbers each row's window. The
    rows of a group stay or go together, by their mean scores; only the last may be cut short.
    `rare` (N,) marks rows that come before all others.
    """
    if groups is not None:
        return _select_groups(scores, weights, pruner, keep, rng, groups, rare)

    # Ranks have no plateaus for the gradient pruner to find.
    normalise = min_max if pruner is gradient else ranks
    combined = weights.combine(scores, normalise)
    tilt = weights.tilt_over(list(scores)) if pruner is tilted else 1
    combined = combined * tilt
    if rare is not None:
        combined[rare] = _CERTAIN
    with explained("the pruner failed"):
        chosen = np.asarray(pruner(combined, keep, rng))

    kept = np.unique(chosen)
    distinct_integers = chosen.dtype.kind in "iu" and chosen.shape == kept.shape == (keep,)
    if not distinct_integers or kept[0] < 0 or kept[-1] >= len(combined):
        raise BlastError(f"a pruner must return {keep} distinct indices below {len(combined)}")
    return kept


def _select_groups(
    scores: Mapping[str, Array],
    weights: Weights,
    pruner: Pruner,
    keep: int,
    rng: np.random.Generator,
    groups: Array,
    rare: Array | None,
) -> Array:
    sizes = np.bincount(groups)
    rare_groups = None if rare is None else np.bincount(groups, rare) > 0
    means = {name: np.bincount(groups, score) / sizes for name, score in scores.items()}
    group_count = 0
    kept = np.zeros(0, int)
    # Groups at the ends of episodes are short, so more may be needed than at first seems.
    while len(kept) < keep:
        group_count += math.ceil((keep - len(kept)) / sizes.max())
        # A copy of the generator, so that every attempt has the same random draws.
        chosen = select(means, weights, pruner, group_count, deepcopy(rng), rare=rare_groups)
        kept = np.flatnonzero(np.isin(groups, chosen))
    return kept[:keep]
