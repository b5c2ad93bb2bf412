"""Which tasks are neighbours, by the dynamics that a belief's predictor has learned of them."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.offline.belief_training import has_few_rows
from blast_agent.policy.belief import PREDICTOR, SHARES_BETWEEN, log_likelihoods
from blast_agent.policy.network import mlp_forward

_COMPARED_ROWS = 1024


def _distances(arrays: Mapping[str, Array], tasks: Sequence[Transitions], spaces: Spaces) -> Array:
    """(tasks, tasks): how unlikely each task finds the changes that each other one predicts."""
    each = _COMPARED_ROWS // len(tasks) + 1
    rows = Transitions.concatenate([rows[:: len(rows) // each + 1] for rows in tasks])
    inputs = np.hstack([spaces.features(rows.observations), spaces.encode_actions(rows.actions)])
    predicted = mlp_forward(arrays, inputs, PREDICTOR)
    _, *means = np.split(predicted, 1 + len(tasks), axis=1)
    likelihoods = np.array([log_likelihoods(predicted, mean).mean(0) for mean in means])
    return np.asarray(likelihoods.diagonal()[:, None] - likelihoods)


def worlds_of(
    arrays: Mapping[str, Array], tasks: Sequence[Transitions], spaces: Spaces, learned: Array
) -> Array:
    """(worlds, tasks) shares: the tasks, then blends along the shortest tree of learned ones."""
    members, corners = np.flatnonzero(learned), np.eye(len(tasks), dtype=np.float32)
    if has_few_rows(tasks, spaces):  # its errors would pass for a world in between
        return corners
    # SciPy takes a distance of 0 for no link, and a constant does not change the tree.
    distances = 1 + _distances(arrays, tasks, spaces)[np.ix_(members, members)]
    links = np.transpose(minimum_spanning_tree(distances).nonzero())
    worlds = list(corners)
    for one, other in corners[members[links]]:
        worlds += [share * one + (1 - share) * other for share in SHARES_BETWEEN]
    return np.array(worlds)
