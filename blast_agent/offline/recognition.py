"""The network with which a memory policy tells, from one step, which task it is in."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from blast_agent.offline.batches import Table
from blast_agent.offline.networks import annealed, network_arrays
from blast_agent.offline.policy import RECOGNISER_HIDDEN, network_inputs, remembered, state_before
from blast_agent.spaces import Spaces
from blast_agent.stacked_mlp import StackedMlp
from blast_agent.transitions import Array, Transitions

_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3


def _evidence(rows: Transitions, spaces: Spaces, task: Array) -> dict[str, Array]:
    """A row holds two steps: the one that led to it, and its own."""
    features = spaces.features(rows.observations)
    after = remembered(features, spaces.encode_actions(rows.actions))
    before = network_inputs("history", features, state_before(rows, spaces), None)
    own = network_inputs("history", spaces.features(rows.next_observations), after, None)
    inputs = np.vstack([before, own[rows.next_observed]])
    return {"inputs": inputs, "task": np.tile(task, (len(inputs), 1))}


@torch.no_grad()
def fit_recogniser(
    tasks: Sequence[Transitions],
    spaces: Spaces,
    updates: int,
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Array]:
    labelled = zip(tasks, np.eye(len(tasks)), strict=True)
    table = Table([_evidence(rows, spaces, task) for rows, task in labelled], device)
    mean, scale = table.scaling(flags=1)
    table.standardise(mean, scale, history=len(mean) - spaces.feature_size)
    sizes = pairwise([len(mean), *RECOGNISER_HIDDEN, len(tasks)])
    layers = [nn.Linear(before, after, device=device) for before, after in sizes]
    network = StackedMlp([[layer] for layer in layers], 1, dtype)
    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), fused=True)
    for _ in annealed(optimizer, _LEARNING_RATE, updates if len(tasks) > 1 else 0):
        batch = table.draw(_BATCH_SIZE)
        chances = network.forward(batch["inputs"]).softmax(2)
        network.backward((chances - batch["task"]) / _BATCH_SIZE)  # of the cross-entropy
        optimizer.step()
    return network_arrays(mean, scale, layers)
