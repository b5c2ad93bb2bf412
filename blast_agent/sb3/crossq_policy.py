"""The networks of `FastCrossQ`. Run folders and saved models name this module and its class."""

from copy import deepcopy
from typing import Any

import torch
from gymnasium.spaces import Box
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.sac.policies import SACPolicy
from torch import Tensor, nn

from blast_agent.errors import BlastError

_CRITIC_MOMENTUM = 0.01  # of batch norm's running statistics
_OBSERVATION_EPSILON = 1e-4  # bounds the scale of a feature that has been constant so far


class FastCrossQPolicy(SACPolicy):
    """SAC's policy with batch norm before each layer of its critics, and no target critics.

    The actor standardises its observations. `actor_target` is an average of its recent weights,
    which plays more steadily, and so gives the deterministic actions.
    """

    def _build(self, lr_schedule: Schedule) -> None:
        self.actor = self.make_actor()
        extractor = self.actor.features_extractor
        if self.actor.use_sde or self.activation_fn is not nn.ReLU or list(extractor.parameters()):
            raise BlastError(
                "FastCrossQ needs ReLU layers, no gSDE and no trained feature extractor: "
                "use FastSAC for those, and for images"
            )
        space = self.observation_space
        self.reads_plain_arrays = (
            type(extractor) is FlattenExtractor
            and isinstance(space, Box)
            and not is_image_space(space)
        )
        self.actor_target = deepcopy(self.actor)
        standardise = nn.BatchNorm1d(self.actor.features_dim, _OBSERVATION_EPSILON, affine=False)
        for actor in (self.actor, self.actor_target):
            actor.latent_pi.insert(0, standardise)

        self.critic = self.make_critic()
        for network in self.critic.q_networks:
            assert isinstance(network, nn.Sequential)
            for position, module in reversed(list(enumerate(network))):
                if isinstance(module, nn.Linear):
                    norm = nn.BatchNorm1d(module.in_features, momentum=_CRITIC_MOMENTUM)
                    network.insert(position, norm)
        self.critic_target = nn.Module()  # type: ignore[assignment]

        for owner in (self.actor, self.critic):
            owner.optimizer = self._flat_optimizer(owner, lr_schedule(1))
        self.eval()

    def _flat_optimizer(self, network: nn.Module, rate: float) -> torch.optim.Optimizer:
        """It steps one vector, to which the learner moves all of the network's parameters."""
        size = sum(parameter.numel() for parameter in network.parameters())
        options: dict[str, Any] = {"lr": rate} | self.optimizer_kwargs
        if self.optimizer_class is torch.optim.Adam:
            options = {"betas": (0.5, 0.999), "fused": True} | options
        return self.optimizer_class([nn.Parameter(torch.zeros(size))], **options)

    @property
    def observation_statistics(self) -> Any:
        """The batch norm whose running mean and variance standardise the actor's inputs."""
        return self.actor.latent_pi[0]

    def standardise_as(self, observations: PyTorchObs) -> None:
        """Take the statistics of these observations, which later ones then change only slowly."""
        features = self.actor.extract_features(observations, self.actor.features_extractor)
        statistics = self.observation_statistics
        statistics.running_mean.copy_(features.mean(0))
        statistics.running_var.copy_(features.var(0, correction=0))
        statistics.num_batches_tracked.fill_(len(features))

    def set_training_mode(self, mode: bool) -> None:
        """The modules always use their running statistics, which the learner updates itself."""

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        actor = self.actor_target if deterministic else self.actor
        actions: Tensor = actor(observation, deterministic)
        return actions
