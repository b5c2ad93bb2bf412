"""Teaching the convolutions, once, so that every offline learner can work on their features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, each, rows_of
from blast_agent.offline.networks import annealed
from blast_agent.policy.vision import see, upright, vision_layers

_BATCH_SIZE = 64
_LEARNING_RATE = 1e-3
_FAINTEST = 16  # of 255: a channel that varies less is not magnified
_HEAD = 256
_ROWS_PER_PASS = 256


def _untrained(spaces: Spaces, sample: Any) -> nn.ParameterDict:
    arrays = nn.ParameterDict()
    for name, inputs, outputs in vision_layers(spaces):
        arrays[f"{name}_weight"] = torch.randn(inputs, outputs) / inputs**0.5
        arrays[f"{name}_bias"] = torch.zeros(outputs)
    for number, part in enumerate(spaces.parts):
        if part.image:
            images = upright(part, sample if part.key is None else sample[part.key])
            spread, mean = torch.std_mean(torch.tensor(images).float(), (0, 1, 2), correction=0)
            arrays[f"eye{number}_mean"] = nn.Parameter(mean, requires_grad=False)
            arrays[f"eye{number}_scale"] = nn.Parameter(spread + _FAINTEST, requires_grad=False)
    return arrays


def _as_numpy(arrays: nn.ParameterDict) -> dict[str, Array]:
    return {name: array.detach().cpu().numpy() for name, array in arrays.items()}


def fit_vision(
    tasks: Sequence[Transitions], spaces: Spaces, updates: int, device: torch.device
) -> dict[str, Array]:
    """Features from which each task's local actions, and the task itself, can be told."""
    rows, sizes = Transitions.concatenate(tasks), torch.tensor([len(task) for task in tasks])
    sample = rows[:: len(rows) // _ROWS_PER_PASS + 1].observations
    arrays, outputs = _untrained(spaces, sample), len(tasks) * (spaces.action_size + 1)
    head = nn.Sequential(
        nn.Linear(spaces.feature_size, _HEAD), nn.ReLU(), nn.Linear(_HEAD, outputs)
    )
    optimizer = torch.optim.Adam(nn.ModuleList([arrays, head]).to(device).parameters(), fused=True)
    wanted = torch.as_tensor(spaces.encode_actions(rows.local_actions), device=device)
    # Only the images' features are of about unit size already.
    plain = spaces.seen.features(see(_as_numpy(arrays), spaces, sample))
    others = np.repeat([not p.image for p in spaces.parts], [p.size for p in spaces.parts])
    mean = torch.as_tensor(plain.mean(0) * others, device=device)
    scale = torch.as_tensor(np.where(others & (plain.std(0) > 0), plain.std(0), 1), device=device)
    loss = cross_entropy if spaces.discrete else mse_loss

    for _ in annealed(optimizer, _LEARNING_RATE, updates):
        task = torch.randint(len(tasks), (_BATCH_SIZE,))
        index = (sizes.cumsum(0) - sizes)[task] + torch.randint(2**62, task.shape) % sizes[task]
        batch = each(lambda a: torch.tensor(a, device=device), rows_of(rows.observations, index))
        with device:
            features = spaces.seen.features(see(dict(arrays), spaces, batch, torch), torch)
        by_task = head((features - mean) / scale).view(_BATCH_SIZE, len(tasks), -1)
        error = loss(by_task[torch.arange(_BATCH_SIZE), task, 1:], wanted[index])
        optimizer.zero_grad()
        torch.autograd.backward(error + cross_entropy(by_task[..., 0], task.to(device)))
        optimizer.step()
    return _as_numpy(arrays)


def seen_rows(arrays: dict[str, Array], spaces: Spaces, rows: Transitions) -> Transitions:
    """The rows with features in place of their images."""

    def seen(observations: Observations) -> Observations:
        passes = [
            see(arrays, spaces, rows_of(observations, slice(start, start + _ROWS_PER_PASS)))
            for start in range(0, len(rows), _ROWS_PER_PASS)
        ]
        return each(lambda *parts: np.concatenate(parts), *passes)  # type: ignore[no-any-return]

    return replace(
        rows,
        observations=seen(rows.observations),
        next_observations=seen(rows.next_observations),
        previous_observations=seen(rows.previous_observations),
    )
