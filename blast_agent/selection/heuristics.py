"""Heuristics. Each is `score(rows, agent, rng) -> (N,)`, higher meaning keep."""

from collections.abc import Callable

import numpy as np

from blast_agent.data.transitions import Array, Transitions
from blast_agent.selection.agent import Agent

Heuristic = Callable[[Transitions, Agent, np.random.Generator], Array]

FATALITY_SAMPLES = 8  # random continuous actions, beside the local policy's own
PERTURBATION_SAMPLES = 2  # the same, for quantization and weight pruning
PRUNED_WEIGHTS = 0.3  # the share of each weight matrix that is zeroed

COVERAGE_LANDMARKS = 8192  # the most states that neighbours are counted among
COVERAGE_NEIGHBOURS = 16  # how many the radius typically holds
COVERAGE_DIMENSIONS = 8  # principal components
_RADIUS_SAMPLES = 1024  # landmarks whose neighbours set the radius

CLOSENESS_NEIGHBOURS = 200  # the rows that each visited state votes for
_VOTE_EXPONENT = -1.5  # the k-th nearest row gets k to this power
_DISTANCES_PER_PASS = 2**22  # bounds the memory in use


def candidate_actions(
    rows: Transitions, agent: Agent, samples: int, rng: np.random.Generator
) -> Array:
    """(N, K, ...): every `Discrete` action, or the local policy's action and a uniform sample."""
    spaces = agent.spaces
    if spaces.discrete and not spaces.action_choices:
        return np.broadcast_to(np.arange(spaces.action_count), (len(rows), spaces.action_count))
    # One sample for all rows, so that their scores differ by state and not by luck.
    sample = spaces.random_actions(samples, rng)
    shared = np.broadcast_to(sample, (len(rows), *sample.shape))
    return np.concatenate([rows.local_actions[:, None], shared], axis=1)


def fatality(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """max Q − mean Q over actions: how much the choice matters (Huang et al., 2018)."""
    actions = candidate_actions(rows, agent, FATALITY_SAMPLES, rng)
    values = agent.q_values(rows.observations, actions)
    return np.asarray(values.max(axis=1) - values.mean(axis=1))


def to_half(weights: Array) -> Array:
    return weights.astype(np.float16).astype(weights.dtype)


def without_smallest(weights: Array) -> Array:
    """Zero the smallest entries of a weight matrix; biases stay."""
    if weights.ndim < 2:
        return weights
    return np.where(np.abs(weights) < np.quantile(np.abs(weights), PRUNED_WEIGHTS), 0, weights)


def _perturbation(
    change: Callable[[Array], Array], rows: Transitions, agent: Agent, rng: np.random.Generator
) -> Array:
    actions = candidate_actions(rows, agent, PERTURBATION_SAMPLES, rng)
    exact = agent.q_values(rows.observations, actions)
    perturbed = agent.with_critic_weights(change).q_values(rows.observations, actions)
    return np.asarray(np.linalg.norm(exact - perturbed, axis=1))


def quantization(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """How far the Q-values move when the critic's weights go from FP32 to FP16."""
    return _perturbation(to_half, rows, agent, rng)


def weight_pruning(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """How far the Q-values move when the critic loses its smallest weights."""
    return _perturbation(without_smallest, rows, agent, rng)


def neighbour_counts(points: Array, landmarks: Array, radius: float | None = None) -> Array:
    """(N,) the number of (M, D) `landmarks` within `radius` of each of (N, D) `points`.

    The default radius is the median distance from a landmark to its 16th nearest.
    """
    from scipy.spatial import KDTree

    index = KDTree(landmarks)
    if radius is None:
        rank = min(COVERAGE_NEIGHBOURS, len(landmarks) // 2 + 1)
        distances, _ = index.query(landmarks[:_RADIUS_SAMPLES], k=[rank])
        radius = float(np.median(distances))
    return np.asarray(index.query_ball_point(points, radius, return_length=True))


def coverage(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """Minus the number of nearby states (Isele and Cosgun, 2018).

    Neighbours are counted among a bounded sample, which keeps the cost linear in the rows, and
    on the leading principal components, beyond which a k-d tree is no better than brute force.
    """
    states = agent.features(rows.observations)
    deviation = states.std(axis=0)
    states = (states - states.mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    sample = rng.permutation(len(states))[:COVERAGE_LANDMARKS]
    if states.shape[1] > COVERAGE_DIMENSIONS:
        axes = np.linalg.eigh(states[sample].T @ states[sample]).eigenvectors
        states = states @ axes[:, -COVERAGE_DIMENSIONS:]
    return -neighbour_counts(states, states[sample])


def _distinct_rows(states: Array) -> Array:
    """Sorted indices of the first occurrence of each row of (N, D) `states`."""
    # With each row as one string of bytes, this is much faster than `np.unique(axis=0)`.
    as_bytes = np.ascontiguousarray(states).view(f"V{states[0].nbytes}")
    _, first_indices = np.unique(as_bytes, return_index=True)
    return np.sort(first_indices)


def closeness(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """How close a row lies to the states that the local policy itself visits.

    Each visited state votes for its nearest rows, with weights that fall by rank. Counting ranks
    rather than distances gives a say to states that the buffer hardly holds. A row that repeats
    another's state, as most do in a grid world, teaches the policy nothing and comes last.
    """
    import torch

    assert agent.visited is not None
    visited = agent.features(agent.visited)
    states = agent.features(rows.observations)
    distinct = _distinct_rows(states)
    states = states[distinct]

    # The second term gives a scale to features that the local policy holds constant.
    deviation = visited.std(0) + 1e-3 * states.std(0)
    centre = visited.mean(0)
    scale = np.where(deviation > 0, deviation, 1)
    voters = torch.from_numpy((visited - centre) / scale)
    points = torch.from_numpy((states - centre) / scale)

    neighbours = min(CLOSENESS_NEIGHBOURS, len(points))
    votes_by_rank = np.arange(1, neighbours + 1) ** _VOTE_EXPONENT
    votes = np.zeros(len(points))
    distance_to_voter = torch.full((len(points),), torch.inf)  # to the nearest one
    for batch in torch.split(voters, max(_DISTANCES_PER_PASS // len(points), 1)):
        distances = torch.cdist(batch, points)
        nearest = distances.topk(neighbours, largest=False).indices.numpy()
        np.add.at(votes, nearest.ravel(), np.tile(votes_by_rank, len(batch)))
        distance_to_voter = torch.minimum(distance_to_voter, distances.amin(0))

    # Rows with votes come first, then the others by distance, then repeated states.
    repeat_score = -2 * float(distance_to_voter.max()) - 1
    scores = np.full(len(rows), repeat_score)
    scores[distinct] = np.where(votes > 0, votes, -distance_to_voter.numpy())
    return scores


HEURISTICS: dict[str, Heuristic] = {
    "fatality": fatality,
    "quantization": quantization,
    "weight_pruning": weight_pruning,
    "coverage": coverage,
    "closeness": closeness,
}
