"""The stream's SB3 learner, and its logs."""

from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.logger import KVWriter
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import Tensor

from blast_agent.data.spaces import Spaces
from blast_agent.envs.description import EnvFactory
from blast_agent.reporting.tensorboard import Dashboard
from blast_agent.sb3.fast_sac import FastSAC
from blast_agent.settings import Settings
from blast_agent.stacked_mlp import StackedMlp, linears
from blast_agent.stream.definition import Learner
from blast_agent.stream.ewc import penalise

_DQN: dict[str, Any] = {"target_update_interval": 250, "exploration_fraction": 0.2}
_CRITIC_WARM_UP, _ACTOR_RAMP = 3000, 20_000  # updates
_FIRST_LEASH, _LAST_LEASH, _LEASH_UPDATES = 0.03, 3.0, 40_000  # in actions of [-1, 1]
_TAU, _WARM_UP_TAU = 0.005, 0.1  # values travel one step in about 1/τ updates


class LearnerLog(KVWriter):
    """SB3's usual tags on the stream's own step axis, which runs on across boundaries."""

    def __init__(self, dashboard: Dashboard, first_step: int):
        self._dashboard, self._first_step = dashboard, first_step

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        scalars = {
            key: value
            for key, value in key_values.items()
            if isinstance(value, int | float | np.number) and "tensorboard" not in key_excluded[key]
        }
        self._dashboard.scalars("learner", self._first_step + step, scalars)  # type: ignore[arg-type]

    def close(self) -> None:
        """The dashboard belongs to the folder's owner."""


class StreamSAC(FastSAC):
    """With `inherited`, the actor is kept from the critics' first advice, which would undo it.

    It waits while they learn its value, and is then held on a leash that lengthens until it is
    of no effect.
    """

    inherited = 0.0  # how good that actor is, up to 1: the better, the longer the leash holds

    @cached_property
    def _inheritance(self) -> StackedMlp:
        layers = linears(self.actor.latent_pi) + linears(self.actor.mu)
        return StackedMlp([[deepcopy(layer)] for layer in layers], 1, torch.float32)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        return super()._sample_action(0 if self.inherited else learning_starts, *args, **kwargs)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        if not self.inherited:
            return
        progress = (self._n_updates - _CRITIC_WARM_UP) / (_ACTOR_RAMP * self.inherited)
        self.tau = _TAU if progress >= 0 else _WARM_UP_TAU
        for optimizer in optimizers:
            if optimizer is not self.critic.optimizer:
                optimizer.param_groups[0]["lr"] *= min(max(progress, 0), 1)

    def _steer(self, states: Tensor, mean: Tensor, mean_grad: Tensor) -> None:
        if self._n_updates < (updates := self.inherited * _LEASH_UPDATES):
            leash = _FIRST_LEASH * (_LAST_LEASH / _FIRST_LEASH) ** (self._n_updates / updates)
            strayed = mean.tanh() - self._inheritance.forward(states)[0].tanh()
            mean_grad.addcmul_(strayed, mean_grad.square().mean().sqrt(), value=1 / leash)


def _monitored(make_env: EnvFactory) -> Any:
    return Monitor(make_env())


def learner_for(
    make_env: EnvFactory,
    config: Learner,
    settings: Settings,
    steps: int,
    seed: int,
) -> OffPolicyAlgorithm:
    """A new learner with an empty local buffer."""
    env = DummyVecEnv([partial(_monitored, make_env)] * config.n_envs)
    spaces = Spaces.of(env)
    algorithm: Any = (
        partial(DQN, **_DQN)
        if spaces.discrete
        else partial(StreamSAC, precision=settings.precision)
    )
    model: OffPolicyAlgorithm = algorithm(
        "MultiInputPolicy" if spaces.keyed else "CnnPolicy" if spaces.has_images else "MlpPolicy",
        env,
        **config.model_dump(exclude={"start", "ewc", "net_arch", "n_envs", "buffer_size"}),
        buffer_size=min(config.buffer_size, steps + config.n_envs * config.train_freq),
        policy_kwargs={"net_arch": list(config.net_arch)},
        seed=seed,
        device=settings.device,
    )
    vars(model)["elastic"] = None
    if config.ewc:
        penalise(model, config.ewc)
    return model


def learned_state(model: Any) -> dict[str, Any]:
    """Networks, optimizers, SAC's entropy coefficient and EWC's anchors, as tensors."""
    entropy = getattr(model, "log_ent_coef", None)
    return {"parameters": model.get_parameters(), "entropy": entropy, "elastic": model.elastic}


def set_learned_state(model: Any, state: dict[str, Any]) -> None:
    model.set_parameters(state["parameters"])
    model.elastic = state.get("elastic")
    if state["entropy"] is not None:
        model.log_ent_coef.data.copy_(state["entropy"].data)
