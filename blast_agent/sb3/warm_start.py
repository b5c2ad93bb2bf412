"""Distilling the memory policy into an SB3 model, as a start for further training.

The weights cannot simply be copied: the memory policy has inputs and scaling of its own.
"""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.functional import cross_entropy, mse_loss

from blast_agent.data.frames import split_frames
from blast_agent.data.normalisation import Normalisation
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Transitions, rows_of
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.crossq_policy import FastCrossQPolicy

_BATCH_SIZE = 256
_LEARNING_RATE = 2e-3


def distil(
    model: Any, policy: MemoryPolicy, rows: Transitions, updates: int, rng: np.random.Generator
) -> None:
    """Train `model`'s policy, in place, to take the memory policy's actions in `rows`."""
    network = model.policy
    discrete = policy.spaces.discrete
    actions = policy.act_on(rows)
    if not discrete and network.squash_output:
        actions = Spaces.of(model).encode_actions(
            actions
        )  # its range may be wider than the policy's
    labels = torch.as_tensor(actions, device=model.device)

    observations = rows.observations
    normaliser = model.get_vec_normalize_env()
    if normaliser is not None:
        # Fresh statistics would shift as soon as training began, and with them the actor's inputs.
        _update_statistics(normaliser, observations)
        normalisation = Normalisation.of(normaliser)
        if normalisation is not None:
            observations = normalisation(observations, policy.spaces.frame_stack)
    inputs, _ = network.obs_to_tensor(observations)

    if isinstance(network, FastCrossQPolicy):
        network.standardise_as(inputs)

    network.set_training_mode(False)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        indices = torch.as_tensor(rng.integers(len(rows), size=_BATCH_SIZE))
        batch = rows_of(inputs, indices)
        if discrete:
            loss = cross_entropy(_action_logits(network, batch), labels[indices])
        else:
            predicted = _deterministic_actions(network, batch)
            loss = mse_loss(predicted, labels[indices].view_as(predicted))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
    _copy_to_target_networks(network)


def _update_statistics(normaliser: VecNormalize, observations: Any) -> None:
    statistics = getattr(normaliser, "obs_rms", {})  # absent if only rewards are normalised
    if isinstance(statistics, dict):
        for key, running in statistics.items():
            running.update(split_frames(observations[key], running.mean.shape)[-1])
    else:
        statistics.update(split_frames(observations, statistics.mean.shape)[-1])


def _deterministic_actions(network: Any, observations: Any) -> Any:
    if isinstance(network, FastCrossQPolicy):  # which would predict by the average of its actor
        return network.actor(observations, deterministic=True)
    return network._predict(observations, deterministic=True)


def _action_logits(network: Any, observations: Any) -> Any:
    """(N, actions). Q-values serve as logits."""
    if hasattr(network, "q_net"):  # DQN
        return network.q_net(observations)
    if hasattr(network, "quantile_net"):  # QR-DQN
        return network.quantile_net(observations).mean(1)
    return network.get_distribution(observations).distribution.logits


def _copy_to_target_networks(network: Any) -> None:
    for name in ("actor", "q_net", "quantile_net"):
        target = getattr(network, f"{name}_target", None)
        if target is not None:
            target.load_state_dict(getattr(network, name).state_dict())
