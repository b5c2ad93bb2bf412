"""Training of the convolutions. It comes first, so every offline learner works on features."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, each, rows_of
from blast_agent.offline.batches import BalancedSampler
from blast_agent.offline.networks import annealed_updates, choice_loss, copy_to_numpy
from blast_agent.policy.vision import channels_last, encode_images, encoder_name, vision_layers

_BATCH_SIZE = 64
_LEARNING_RATE = 1e-3
_HEAD_WIDTH = 256
_MIN_PIXEL_SCALE = 16  # out of 255, so that a nearly constant channel is not magnified
_SAMPLE_ROWS = 256  # at most, for the means and scales of the inputs
_ROWS_PER_PASS = 256  # bounds the memory that encoding takes


def fit_vision(
    tasks: Sequence[Transitions], spaces: Spaces, updates: int, device: torch.device
) -> dict[str, Array]:
    """Train the convolutions to predict the task and its local actions, and return their arrays.

    The predictions come from a head that is then discarded. For each task it has one logit for
    the task itself, followed by that task's action.
    """
    rows = Transitions.concatenate(tasks)
    stride = len(rows) // _SAMPLE_ROWS + 1
    sample = rows[::stride].observations
    encoder = _new_encoder(spaces, sample)
    head = nn.Sequential(
        nn.Linear(spaces.feature_size, _HEAD_WIDTH),
        nn.ReLU(),
        nn.Linear(_HEAD_WIDTH, len(tasks) * (1 + spaces.action_size)),
    )
    modules = nn.ModuleList([encoder, head]).to(device)
    optimizer = torch.optim.Adam(modules.parameters(), fused=True)

    labels = torch.as_tensor(spaces.encode_actions(rows.local_actions), device=device)
    mean, scale = _feature_statistics(encoder, spaces, sample, device)
    action_loss_of = partial(choice_loss, spaces) if spaces.discrete else mse_loss
    # The images stay on the CPU, and only each batch goes to the device.
    sampler = BalancedSampler([len(task) for task in tasks], torch.device("cpu"))
    to_device = partial(torch.tensor, device=device)

    for _ in annealed_updates(optimizer, _LEARNING_RATE, updates):
        task_numbers, indices = sampler.draw(_BATCH_SIZE)
        observations = each(to_device, rows_of(rows.observations, indices))
        with device:
            encoded = encode_images(dict(encoder), spaces, observations, torch)
            features = spaces.seen.features(encoded, torch)
        outputs = head((features - mean) / scale).view(_BATCH_SIZE, len(tasks), -1)
        actions = outputs[torch.arange(_BATCH_SIZE), task_numbers, 1:]
        action_loss = action_loss_of(actions, labels[indices])
        task_loss = cross_entropy(outputs[..., 0], task_numbers.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(action_loss + task_loss)
        optimizer.step()
    return copy_to_numpy(dict(encoder))


def _new_encoder(spaces: Spaces, sample: Any) -> nn.ParameterDict:
    """Random weights, and the mean and scale of each channel in the `sample` observations."""
    encoder = nn.ParameterDict()
    for name, inputs, outputs in vision_layers(spaces):
        encoder[f"{name}_weight"] = torch.randn(inputs, outputs) / inputs**0.5
        encoder[f"{name}_bias"] = torch.zeros(outputs)
    for part in spaces.parts:
        if not part.image:
            continue
        images = sample if part.key is None else sample[part.key]
        pixels = torch.tensor(channels_last(part, images)).float()
        deviation, mean = torch.std_mean(pixels, (0, 1, 2), correction=0)
        name = encoder_name(spaces, part)
        encoder[f"{name}_mean"] = nn.Parameter(mean, requires_grad=False)
        encoder[f"{name}_scale"] = nn.Parameter(deviation + _MIN_PIXEL_SCALE, requires_grad=False)
    return encoder


def _feature_statistics(
    encoder: nn.ParameterDict, spaces: Spaces, sample: Observations, device: torch.device
) -> tuple[Tensor, Tensor]:
    """(feature_size,) mean and scale. Images' features, of about unit size, get 0 and 1."""
    encoded = encode_images(copy_to_numpy(dict(encoder)), spaces, sample)
    features = spaces.seen.features(encoded)
    part_sizes = [part.size for part in spaces.parts]
    from_image = np.repeat([part.image for part in spaces.parts], part_sizes)
    deviation = features.std(0)
    mean = np.where(from_image, 0, features.mean(0))
    scale = np.where(~from_image & (deviation > 0), deviation, 1)
    return torch.as_tensor(mean, device=device), torch.as_tensor(scale, device=device)


def encode_rows(arrays: dict[str, Array], spaces: Spaces, rows: Transitions) -> Transitions:
    """The rows with features in place of their images."""

    def encode(observations: Observations) -> Any:
        passes = []
        for start in range(0, len(rows), _ROWS_PER_PASS):
            batch = rows_of(observations, slice(start, start + _ROWS_PER_PASS))
            passes.append(encode_images(arrays, spaces, batch))
        return each(lambda *batches: np.concatenate(batches), *passes)

    return replace(
        rows,
        observations=encode(rows.observations),
        next_observations=encode(rows.next_observations),
        previous_observations=encode(rows.previous_observations),
    )
