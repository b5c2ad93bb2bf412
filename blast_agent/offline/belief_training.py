"""Training of the classifier and the predictor behind a memory policy's belief."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from blast_agent.cuda_graphs import graphed
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.offline.batches import Table
from blast_agent.offline.continuing import take_over
from blast_agent.offline.networks import annealed_updates, mlp_arrays
from blast_agent.policy.belief import (
    BELIEF_FLOOR,
    BELIEF_HIDDEN,
    CHANGE_UNIT,
    CLASSIFIER,
    PREDICTOR,
    belief_floor,
    log_likelihoods,
)
from blast_agent.policy.network import history_after, history_before, history_inputs
from blast_agent.stacked_mlp import StackedMlp

_BATCH_SIZE = 256
_CLASSIFIER_LEARNING_RATE = 3e-3
_PREDICTOR_LEARNING_RATE = 5e-3
# Each task's residual is scaled down so that it learns about as much as in this many updates.
# The shared part of the predictor then explains whatever the tasks have in common.
_RESIDUAL_UPDATES = 120
_MIN_CHANGE_UNIT = 1e-6  # for features that never change

# From so few rows a task, the networks would learn each row by heart and be sure of wrong tasks.
_FEW_ROWS_PER_INPUT = 15
_FEW_ROWS = 250
# Noise on their inputs prevents that. It is in standard deviations.
_CLASSIFIER_NOISE = 0.5
_PREDICTOR_NOISE = 0.2

Columns = dict[str, Array]


def has_few_rows(tasks: Sequence[Transitions], spaces: Spaces) -> bool:
    """Whether the tasks have too few rows, on average, to learn their dynamics closely."""
    needed = _FEW_ROWS_PER_INPUT * (spaces.feature_size + spaces.action_size)
    return sum(map(len, tasks)) < min(needed, _FEW_ROWS) * len(tasks)


def fit_belief(
    tasks: Sequence[Transitions],
    spaces: Spaces,
    updates: int,
    dtype: torch.dtype,
    device: torch.device,
    previous: Mapping[str, Array] | None = None,
) -> dict[str, Array]:
    """Train each network for `updates` updates, and return the arrays that the belief reads.

    The networks start from the `previous` arrays, if given, which know the first of the tasks.
    """
    examples = []
    for rows, one_hot in zip(tasks, np.eye(len(tasks)), strict=True):
        examples.append(_classifier_examples(rows, spaces, one_hot))

    # A single task has nothing to be told from. Its predictor still measures novelty.
    count = updates if len(tasks) > 1 else 0
    size, noisy = spaces.feature_size, has_few_rows(tasks, spaces)
    arrays = _fit_classifier(examples, size, count, noisy, dtype, device, previous)
    every_task_has_steps = all(_has_step(task).any() for task in examples)
    if updates > 0 and every_task_has_steps:
        steps = [_predictor_examples(task, size) for task in examples]
        arrays |= _fit_predictor(steps, size, updates, noisy, device, previous)
    longest_episode = max(rows.steps.max() for rows in tasks)
    arrays[BELIEF_FLOOR] = belief_floor(longest_episode)
    return arrays


def _classifier_examples(rows: Transitions, spaces: Spaces, task_one_hot: Array) -> Columns:
    """Up to two examples from each row: the step that led to it, and its own step."""
    features = spaces.features(rows.observations)
    previous_steps = history_inputs(features, history_before(rows, spaces))
    next_history = history_after(features, spaces.encode_actions(rows.actions))
    own_steps = history_inputs(spaces.features(rows.next_observations), next_history)
    inputs = np.vstack([previous_steps, own_steps[rows.next_observed]])
    return {"inputs": inputs, "task": np.tile(task_one_hot, (len(inputs), 1))}


def _has_step(examples: Columns) -> Array:
    """A mask that leaves out the classifier's examples of an episode's start."""
    return examples["inputs"][:, -1] > 0


def _predictor_examples(examples: Columns, feature_size: int) -> Columns:
    """The classifier's examples, rearranged as (features, action) -> change."""
    has_step = _has_step(examples)
    steps = examples["inputs"][has_step, :-1]
    next_features, change, actions = np.split(steps, [feature_size, 2 * feature_size], axis=1)
    return {
        "inputs": np.hstack([next_features - change, actions]),
        "change": change,
        "task": examples["task"][has_step],
    }


def _new_layers(input_size: int, output_size: int, device: torch.device) -> list[nn.Linear]:
    sizes = [input_size, *BELIEF_HIDDEN, output_size]
    return [nn.Linear(inputs, outputs, device=device) for inputs, outputs in pairwise(sizes)]


def _add_noise(inputs: Tensor, deviation: float) -> None:
    inputs.add_(torch.randn_like(inputs), alpha=deviation)


@torch.no_grad()
def _fit_classifier(
    tasks: Sequence[Columns],
    feature_size: int,
    updates: int,
    noisy: bool,
    dtype: torch.dtype,
    device: torch.device,
    previous: Mapping[str, Array] | None,
) -> dict[str, Array]:
    table = Table(tasks, device)
    mean, scale = table.input_statistics(flag_count=1)
    table.standardise(mean, scale, history_size=len(mean) - feature_size)
    layers = _new_layers(len(mean), len(tasks), device)
    if previous:
        take_over(layers, mean, scale, previous, CLASSIFIER)
    network = StackedMlp.single(layers, dtype)
    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), fused=True)

    def fit_one_batch() -> None:
        batch = table.draw(_BATCH_SIZE)
        if noisy:
            _add_noise(batch["inputs"][:, :feature_size], _CLASSIFIER_NOISE)
        probabilities = network.forward(batch["inputs"]).softmax(2)
        cross_entropy_grad = (probabilities - batch["task"]) / _BATCH_SIZE
        network.backward(cross_entropy_grad)
        optimizer.step()

    update = graphed(fit_one_batch, [optimizer])
    for _ in annealed_updates(optimizer, _CLASSIFIER_LEARNING_RATE, updates):
        update()
    return mlp_arrays(mean, scale, layers, CLASSIFIER)


def _unfolded(arrays: Mapping[str, Array], residual_scale: float) -> dict[str, Array]:
    """A stored predictor, with its means split again into a shared one and residuals."""
    unfolded, feature_size = dict(arrays), len(arrays[CHANGE_UNIT])
    for kind in ("weight", "bias"):
        name = f"{PREDICTOR}{kind}{len(BELIEF_HIDDEN)}"
        log_scale, *means = np.split(arrays[name], arrays[name].shape[-1] // feature_size, axis=-1)
        shared_mean = np.mean(means, axis=0)
        residuals = [(task_mean - shared_mean) / residual_scale for task_mean in means]
        unfolded[name] = np.concatenate([log_scale, shared_mean, *residuals], axis=-1)
    return unfolded


def _fit_predictor(
    tasks: Sequence[Columns],
    feature_size: int,
    updates: int,
    noisy: bool,
    device: torch.device,
    previous: Mapping[str, Array] | None,
) -> dict[str, Array]:
    """Fit one network to the dynamics of all tasks, by maximum likelihood.

    Its outputs are blocks of `feature_size`: a log scale, a shared mean, then a residual for each
    task. A task's mean change is the shared mean + its residual + a learned constant offset.
    """
    table = Table(tasks, device)
    mean, scale = table.input_statistics(flag_count=0)
    table.standardise(mean, scale)
    change_unit = table.columns["change"].square().mean(0).sqrt().clamp(min=_MIN_CHANGE_UNIT)

    layers = _new_layers(len(mean), (2 + len(tasks)) * feature_size, device)
    network = StackedMlp.single(layers, torch.float32)
    head = layers[-1]
    head.weight.data[2 * feature_size :] = 0  # the residuals start at zero
    head.bias.data[2 * feature_size :] = 0
    offsets = nn.Parameter(torch.zeros(len(tasks), feature_size, device=device))
    optimizer = torch.optim.Adam([*nn.ModuleList(layers).parameters(), offsets], fused=True)
    residual_scale = min(_RESIDUAL_UPDATES / updates, 1)
    if previous and CHANGE_UNIT in previous:
        change_unit = torch.tensor(previous[CHANGE_UNIT], device=device)
        take_over(layers, mean, scale, _unfolded(previous, residual_scale), PREDICTOR)

    def log_scale_and_means(outputs: Tensor, offsets: Tensor | float) -> tuple[Tensor, Tensor]:
        """(..., feature_size) and (..., tasks, feature_size)."""
        blocks = torch.unflatten(outputs, -1, (-1, feature_size))
        log_scale = blocks[..., 0, :]
        shared_mean = blocks[..., 1:2, :]
        residuals = blocks[..., 2:, :]
        return log_scale, shared_mean + residual_scale * residuals + offsets

    def fit_one_batch() -> None:
        batch = table.draw(_BATCH_SIZE)
        if noisy:
            _add_noise(batch["inputs"], _PREDICTOR_NOISE)
        outputs = network.forward(batch["inputs"]).requires_grad_()
        log_scale, means = log_scale_and_means(outputs[0], offsets)
        true_task_mean = (batch["task"][..., None] * means).sum(1)
        predicted = torch.cat([log_scale, true_task_mean], 1)
        loss = -log_likelihoods(predicted, batch["change"] / change_unit, torch).mean()
        output_grad, offsets.grad = torch.autograd.grad(loss, [outputs, offsets])
        network.backward(output_grad)
        optimizer.step()

    update = graphed(fit_one_batch, [optimizer])
    for _ in annealed_updates(optimizer, _PREDICTOR_LEARNING_RATE, updates):
        update()

    # The means are linear in the outputs, so the last layer can be made to give them directly.
    def fold_into(parameter: Tensor, offsets: Tensor | float) -> None:
        log_scale, means = log_scale_and_means(parameter.data.t(), offsets)
        parameter.data = torch.cat([log_scale, means.flatten(-2)], -1).t()

    fold_into(head.weight, 0.0)
    fold_into(head.bias, offsets.data)
    return mlp_arrays(mean, scale, layers, PREDICTOR) | {CHANGE_UNIT: change_unit.cpu().numpy()}
