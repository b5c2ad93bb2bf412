"""Distilling the memory policy into an SB3 model, as a start for further training.

The weights cannot simply be copied: the memory policy has inputs and scaling of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from blast_agent.data.frames import split_frames
from blast_agent.data.normalisation import Normalisation
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Observations, Transitions, each, rows_of
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.crossq_policy import FastCrossQPolicy
from blast_agent.selection.probes import probed_observations, spread_of
from blast_agent.stacked_mlp import linears

BATCH_SIZE = 256
_LEARNING_RATE = 2e-3
_DISTILLED_STATES = 50_000
_LEAST_DEVIATION = 1e-3


@dataclass(frozen=True)
class Demonstrations:
    """States and the actions to take in them, in the environment's own units."""

    observations: Observations
    actions: Array
    spaces: Spaces

    @classmethod
    def of(cls, teachers: Sequence[tuple[MemoryPolicy, Transitions]]) -> Self:
        """Each policy's actions in its rows, and in states around them."""
        observations, actions = [], []
        for policy, rows in teachers:
            # A history would show a displacement as a jolt, so such a policy gets the rows alone.
            spread = () if policy.sees_history else spread_of(rows, policy.spaces)
            count = _DISTILLED_STATES // (len(rows) * len(teachers)) if spread else 0
            around = probed_observations(rows.observations, policy.spaces, spread, count)
            for states in (rows.observations, *around):
                observations.append(states)
                actions.append(policy.act_on(replace(rows, observations=states)))
        joined = each(lambda *parts: np.concatenate(parts), *observations)
        return cls(joined, np.concatenate(actions), teachers[0][0].spaces)

    def loss(self, model: Any, rng: np.random.Generator) -> Tensor:
        """How far the model's actions are from these, in one batch."""
        indices = rng.integers(len(self.actions), size=BATCH_SIZE)
        inputs = as_inputs(model, rows_of(self.observations, indices), self.spaces)
        actions, network = self.actions[indices], model.policy
        if self.spaces.action_choices:
            labels = torch.as_tensor(actions, dtype=torch.float32, device=model.device)
            log_chances: Tensor = network.get_distribution(inputs).log_prob(labels)
            return -log_chances.mean()
        if self.spaces.discrete:
            labels = torch.as_tensor(actions, device=model.device)
            return cross_entropy(_action_logits(network, inputs), labels)
        if network.squash_output:  # its range may be wider than the policy's
            actions = network.scale_action(actions.reshape(-1, *model.action_space.shape))
        labels = torch.as_tensor(actions, dtype=torch.float32, device=model.device)
        predicted = _deterministic_actions(network, inputs)
        return mse_loss(predicted, labels.view_as(predicted))


def as_inputs(model: Any, observations: Observations, spaces: Spaces) -> Any:
    """A batch of observations as the model's networks take them."""
    if normalisation := Normalisation.of(model.get_vec_normalize_env()):
        observations = normalisation(observations, spaces.frame_stack)
    return model.policy.obs_to_tensor(observations)[0]


def distil(model: Any, shown: Demonstrations, updates: int, rng: np.random.Generator) -> None:
    """Train `model`'s policy, in place, to take the actions that it is shown."""
    network = model.policy
    if normaliser := model.get_vec_normalize_env():
        # Fresh statistics would shift as soon as training began, and with them the actor's inputs.
        _update_statistics(normaliser, shown.observations)
    inputs = as_inputs(model, shown.observations, shown.spaces)
    if isinstance(network, FastCrossQPolicy):
        network.standardise_as(inputs)

    network.set_training_mode(False)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    with _standardised_inputs(network, inputs, shown.spaces):
        for _ in range(updates):
            optimizer.zero_grad()
            torch.autograd.backward(shown.loss(model, rng))
            optimizer.step()
            schedule.step()
    copy_to_target_networks(network)


def actor_layers(network: Any) -> list[nn.Linear]:
    """From the features to the actions' means, or to their Q-values."""
    if hasattr(network, "mlp_extractor"):  # PPO, A2C
        return [*linears(network.mlp_extractor.policy_net), network.action_net]
    if hasattr(network, "q_net"):
        return linears(network.q_net.q_net)
    if hasattr(network, "quantile_net"):
        return linears(network.quantile_net.quantile_net)
    return linears(getattr(network.actor, "latent_pi", nn.Identity())) + linears(network.actor.mu)


def actor_optimizer(model: Any) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = getattr(model, "actor", model.policy).optimizer
    return optimizer


@torch.no_grad()
def fold_standardisation(layer: nn.Linear, mean: Tensor, scale: Tensor) -> None:
    """Make a layer that took (x − mean) / scale give the same outputs for x."""
    layer.weight.div_(scale)
    layer.bias.sub_(layer.weight @ mean)


@contextmanager
def _standardised_inputs(network: Any, inputs: Any, spaces: Spaces) -> Iterator[None]:
    """Large observations would saturate the actor's tanh, where it has no gradient."""
    if spaces.has_images or any(isinstance(m, nn.BatchNorm1d) for m in network.modules()):
        yield
        return
    layer, seen = actor_layers(network)[0], []
    with torch.no_grad(), layer.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        network._predict(inputs, deterministic=True)
    mean, deviation = seen[0].mean(0), seen[0].std(0, correction=0)
    scale = torch.where(deviation > _LEAST_DEVIATION, deviation, 1)
    try:
        with layer.register_forward_pre_hook(lambda _, x: (x[0] - mean) / scale):
            yield
    finally:
        fold_standardisation(layer, mean, scale)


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


def copy_to_target_networks(network: Any) -> None:
    for name in ("actor", "q_net", "quantile_net"):
        target = getattr(network, f"{name}_target", None)
        if target is not None:
            target.load_state_dict(getattr(network, name).state_dict())
