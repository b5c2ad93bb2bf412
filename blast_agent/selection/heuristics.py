"""Heuristics. Each is `score(rows, agent, rng) -> (N,)`, higher meaning keep."""

from collections.abc import Callable

import numpy as np

from blast_agent.data.transitions import Array, Transitions
from blast_agent.selection.agent import Agent

Heuristic = Callable[[Transitions, Agent, np.random.Generator], Array]

FATALITY_SAMPLES = 8
PERTURBATION_SAMPLES = 2
PRUNED_WEIGHTS = 0.3
COVERAGE_LANDMARKS = 8192
COVERAGE_NEIGHBOURS = 16
COVERAGE_DIMENSIONS = 8
CLOSENESS_NEIGHBOURS = 200


def candidate_actions(
    rows: Transitions, agent: Agent, samples: int, rng: np.random.Generator
) -> Array:
    """(N, K, ...): every discrete action, or the local policy's action and a uniform sample."""
    spaces = agent.spaces
    if spaces.discrete:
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
    """Landmarks within `radius` of each point; by default a radius that typically holds 16."""
    from scipy.spatial import KDTree

    index = KDTree(landmarks)
    if radius is None:
        rank = min(COVERAGE_NEIGHBOURS, len(landmarks) // 2 + 1)
        radius = float(np.median(index.query(landmarks[:1024], k=[rank])[0]))
    return np.asarray(index.query_ball_point(points, radius, return_length=True))


def coverage(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """Minus the number of nearby states (Isele and Cosgun, 2018).

    Neighbours are counted among a bounded sample, which keeps the cost linear in the rows, and
    on the leading principal components, beyond which a k-d tree is no better than brute force.
    """
    states = agent.features(rows.observations)
    spread = states.std(axis=0)
    states = (states - states.mean(axis=0)) / np.where(spread > 0, spread, 1)
    sample = rng.permutation(len(states))[:COVERAGE_LANDMARKS]
    if states.shape[1] > COVERAGE_DIMENSIONS:
        axes = np.linalg.eigh(states[sample].T @ states[sample]).eigenvectors
        states = states @ axes[:, -COVERAGE_DIMENSIONS:]
    return -neighbour_counts(states, states[sample])


def closeness(rows: Transitions, agent: Agent, rng: np.random.Generator) -> Array:
    """How much of the local policy's own state distribution a row stands in for.

    Each visited state votes for its nearest rows, with weights that fall by rank. Counting ranks
    rather than distances gives a say to states that the buffer hardly holds. A row that repeats
    another's state, as most do in a grid world, teaches the policy nothing and comes last.
    """
    import torch

    assert agent.visited is not None
    visited, states = map(agent.features, (agent.visited, rows.observations))
    whole_rows = np.ascontiguousarray(states).view(f"V{states[0].nbytes}")
    distinct = np.sort(np.unique(whole_rows, return_index=True)[1])
    states = states[distinct]
    spread = visited.std(0) + 1e-3 * states.std(0)
    centre, scale = visited.mean(0), np.where(spread > 0, spread, 1)
    voters, points = (torch.from_numpy((x - centre) / scale) for x in (visited, states))
    neighbours = min(CLOSENESS_NEIGHBOURS, len(points))
    weights = np.arange(1, neighbours + 1) ** -1.5
    votes, nearest = np.zeros(len(points)), torch.full((len(points),), torch.inf)
    for some in torch.split(voters, max(2**22 // len(points), 1)):
        distances = torch.cdist(some, points)
        chosen = distances.topk(neighbours, largest=False).indices.numpy()
        np.add.at(votes, chosen.ravel(), np.tile(weights, len(some)))
        nearest = torch.minimum(nearest, distances.amin(0))
    scores = np.full(len(rows), -2 * float(nearest.max()) - 1)
    scores[distinct] = np.where(votes > 0, votes, -nearest.numpy())
    return scores


HEURISTICS: dict[str, Heuristic] = {
    function.__name__: function
    for function in (fatality, quantization, weight_pruning, coverage, closeness)
}
