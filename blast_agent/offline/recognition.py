"""The networks with which a memory policy tells, from one step, which task it is in."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.offline.batches import Table
from blast_agent.offline.networks import annealed, network_arrays
from blast_agent.policy.memory_policy import (
    BELIEF_FLOOR,
    PREDICTOR,
    RECOGNISER,
    RECOGNISER_HIDDEN,
    belief_floor,
    log_likelihoods,
    network_inputs,
    remembered,
    state_before,
)
from blast_agent.stacked_mlp import StackedMlp

_BATCH_SIZE = 256
_LEARNING_RATE, _PREDICTOR_LEARNING_RATE = 3e-3, 5e-3
# How tasks differ by state and action is learned at a pace worth only so many updates, so that
# their physics is shared wherever it can be.
_OWN_UPDATES = 120


def _evidence(rows: Transitions, spaces: Spaces, task: Array) -> dict[str, Array]:
    """A row holds two steps: the one that led to it, and its own."""
    features = spaces.features(rows.observations)
    after = remembered(features, spaces.encode_actions(rows.actions))
    before = network_inputs("history", features, state_before(rows, spaces), None)
    own = network_inputs("history", spaces.features(rows.next_observations), after, None)
    inputs = np.vstack([before, own[rows.next_observed]])
    return {"inputs": inputs, "task": np.tile(task, (len(inputs), 1))}


def _network(
    inputs: int, outputs: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[nn.Linear], StackedMlp]:
    sizes = pairwise([inputs, *RECOGNISER_HIDDEN, outputs])
    layers = [nn.Linear(before, after, device=device) for before, after in sizes]
    return layers, StackedMlp([[layer] for layer in layers], 1, dtype)


@torch.no_grad()
def _fit_recogniser(
    steps: Sequence[dict[str, Array]],
    size: int,
    updates: int,
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Array]:
    table = Table(steps, device)
    mean, scale = table.scaling(flags=1)
    table.standardise(mean, scale, history=len(mean) - size)
    layers, network = _network(len(mean), len(steps), dtype, device)
    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), fused=True)
    for _ in annealed(optimizer, _LEARNING_RATE, updates):
        batch = table.draw(_BATCH_SIZE)
        chances = network.forward(batch["inputs"]).softmax(2)
        network.backward((chances - batch["task"]) / _BATCH_SIZE)  # of the cross-entropy
        optimizer.step()
    return network_arrays(mean, scale, layers)


def _fit_predictor(
    steps: Sequence[dict[str, Array]], size: int, updates: int, device: torch.device
) -> dict[str, Array]:
    """The change that a state and an action bring: one network, and an offset for each task."""
    columns = []
    for task in steps:
        real = task["inputs"][:, -1] > 0
        after, change, action = np.split(task["inputs"][real, :-1], [size, 2 * size], 1)
        inputs = np.hstack([after - change, action])
        columns.append({"inputs": inputs, "change": change, "task": task["task"][real]})
    table, count = Table(columns, device), len(steps)
    mean, scale = table.scaling(flags=0)
    table.standardise(mean, scale, history=0)
    unit = table.columns["change"].square().mean(0).sqrt().clamp(min=1e-6)
    layers, network = _network(len(mean), (count + 2) * size, torch.float32, device)
    head = layers[-1]
    head.weight.data[2 * size :], head.bias.data[2 * size :] = 0, 0
    offsets = nn.Parameter(torch.zeros(count, size, device=device))
    optimizer = torch.optim.Adam([*nn.ModuleList(layers).parameters(), offsets], fused=True)

    pace = min(_OWN_UPDATES / updates, 1)

    def by_task(outputs: Tensor, offsets: Tensor | float) -> tuple[Tensor, Tensor]:
        parts = torch.unflatten(outputs, -1, (-1, size))
        return parts[..., 0, :], parts[..., 1:2, :] + pace * parts[..., 2:, :] + offsets

    for _ in annealed(optimizer, _PREDICTOR_LEARNING_RATE, updates):
        batch = table.draw(_BATCH_SIZE)
        outputs = network.forward(batch["inputs"]).requires_grad_()
        log_scale, means = by_task(outputs[0], offsets)
        own = torch.cat([log_scale, (batch["task"][..., None] * means).sum(1)], 1)
        loss = -log_likelihoods(own, batch["change"] / unit, torch).mean()
        grad, offsets.grad = torch.autograd.grad(loss, [outputs, offsets])
        network.backward(grad)
        optimizer.step()
    # `by_task` is linear, so the policy's last layer can give each task's mean directly.
    for parameter, offset in ((head.weight, 0.0), (head.bias, offsets.data)):
        log_scale, means = by_task(parameter.data.t(), offset)
        parameter.data = torch.cat([log_scale, means.flatten(-2)], -1).t()
    return network_arrays(mean, scale, layers) | {"unit": unit.cpu().numpy()}


def fit_recognition(
    tasks: Sequence[Transitions],
    spaces: Spaces,
    updates: int,
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Array]:
    labelled = zip(tasks, np.eye(len(tasks)), strict=True)
    steps, size = [_evidence(rows, spaces, task) for rows, task in labelled], spaces.feature_size
    updates *= len(tasks) > 1
    networks = {RECOGNISER: _fit_recogniser(steps, size, updates, dtype, device)}
    if updates and all(task["inputs"][:, -1].any() for task in steps):
        networks[PREDICTOR] = _fit_predictor(steps, size, updates, device)
    named = {prefix + name: a for prefix, arrays in networks.items() for name, a in arrays.items()}
    return named | {BELIEF_FLOOR: belief_floor(max(rows.steps.max() for rows in tasks))}
