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
from stable_baselines3.common.utils import LinearSchedule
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

_DQN_OPTIONS: dict[str, Any] = {"target_update_interval": 250, "exploration_fraction": 0.2}

# The schedule of an inherited actor, in updates. The last two are multiplied by `inherited`.
_CRITIC_WARM_UP = 3000  # only the critics learn
_ACTOR_RAMP = 20_000  # then the other learning rates rise from zero
_PENALTY_UPDATES = 40_000  # from the first update, leaving the inherited actions is penalised

# The distance from the inherited action, in units of [-1, 1], at which the penalty's gradient is
# as large as SAC's own. It grows geometrically until it exceeds any possible distance.
_FIRST_TOLERANCE = 0.03
_LAST_TOLERANCE = 3.0

_TAU = 0.005  # SB3's default
_WARM_UP_TAU = 0.1  # larger, because values propagate one step in about 1/τ updates


class LearnerLog(KVWriter):
    """Writes SB3's usual scalars against the stream's step count, which runs across tasks."""

    def __init__(self, dashboard: Dashboard, first_step: int):
        self._dashboard = dashboard
        self._first_step = first_step

    def write(
        self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0
    ) -> None:
        scalars: dict[str, Any] = {}
        for key, value in key_values.items():
            is_number = isinstance(value, int | float | np.number)
            if is_number and "tensorboard" not in key_excluded[key]:
                scalars[key] = value
        self._dashboard.scalars("learner", self._first_step + step, scalars)

    def close(self) -> None:
        """Leave the dashboard open: it outlives this learner."""


class StreamSAC(FastSAC):
    """SAC that protects an inherited actor from critics that cannot yet evaluate it.

    The actor is frozen while the critics warm up, and its learning rate then rises gradually.
    A fading penalty also keeps its actions near the inherited ones.
    """

    # How good the inherited actor is, up to 1; 0 if there is none. Better is protected for longer.
    inherited = 0.0

    @cached_property
    def _inherited_actor(self) -> StackedMlp:
        """A copy of the actor's mean network, taken at the first update."""
        layers = linears(self.actor.latent_pi) + linears(self.actor.mu)
        return StackedMlp.single([deepcopy(layer) for layer in layers], torch.float32)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        if self.inherited:
            learning_starts = 0  # the actor collects better first steps than random actions do
        return super()._sample_action(learning_starts, *args, **kwargs)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        if not self.inherited:
            return
        self.tau = _WARM_UP_TAU if self._n_updates < _CRITIC_WARM_UP else _TAU
        ramp_progress = (self._n_updates - _CRITIC_WARM_UP) / (_ACTOR_RAMP * self.inherited)
        rate_factor = min(max(ramp_progress, 0), 1)
        for optimizer in optimizers:
            if optimizer is not self.critic.optimizer:
                optimizer.param_groups[0]["lr"] *= rate_factor

    def _adjust_mean_gradient(self, states: Tensor, mean: Tensor, mean_grad: Tensor) -> None:
        penalty_updates = self.inherited * _PENALTY_UPDATES
        if self._n_updates >= penalty_updates:
            return
        progress = self._n_updates / penalty_updates
        tolerance = _FIRST_TOLERANCE * (_LAST_TOLERANCE / _FIRST_TOLERANCE) ** progress
        inherited_actions = self._inherited_actor.forward(states)[0].tanh()
        gradient_size = mean_grad.square().mean().sqrt()
        mean_grad.addcmul_(mean.tanh() - inherited_actions, gradient_size, value=1 / tolerance)


def learner_for(
    make_env: EnvFactory,
    config: Learner,
    settings: Settings,
    steps: int,
    seed: int,
) -> OffPolicyAlgorithm:
    """A new SAC, or DQN for discrete actions, with a replay buffer no larger than `steps` need."""
    env = DummyVecEnv([partial(_monitored, make_env)] * config.n_envs)
    spaces = Spaces.of(env)
    steps_per_rollout = config.n_envs * config.train_freq  # the last one can overshoot `steps`
    options = config.model_dump(exclude={"start", "ewc", "net_arch", "n_envs", "buffer_size"})
    options |= {
        "buffer_size": min(config.buffer_size, steps + steps_per_rollout),
        "policy_kwargs": {"net_arch": list(config.net_arch)},
        "seed": seed,
        "device": settings.device,
    }
    model: OffPolicyAlgorithm
    if spaces.discrete:
        model = DQN(_policy_name(spaces), env, **(_DQN_OPTIONS | options))
    else:
        model = StreamSAC(_policy_name(spaces), env, precision=settings.precision, **options)
    vars(model)["elastic"] = None  # EWC's state, which SB3's classes do not declare
    if config.ewc:
        penalise(model, config.ewc)
    return model


def exploration_over(model: DQN, steps: int, total_steps: int) -> LinearSchedule:
    """ε's schedule for a task of `steps`, in a `learn()` that may go on for `total_steps`."""
    share = model.exploration_fraction * min(steps / total_steps, 1)
    return LinearSchedule(model.exploration_initial_eps, model.exploration_final_eps, share)


def _monitored(make_env: EnvFactory) -> Any:
    return Monitor(make_env())


def _policy_name(spaces: Spaces) -> str:
    if spaces.keyed:
        return "MultiInputPolicy"
    if spaces.has_images:
        return "CnnPolicy"
    return "MlpPolicy"


def learned_state(model: Any) -> dict[str, Any]:
    """The networks, optimizers, SAC's entropy coefficient and EWC's state, not copied."""
    return {
        "parameters": model.get_parameters(),
        "entropy": getattr(model, "log_ent_coef", None),
        "elastic": model.elastic,
    }


def set_learned_state(model: Any, state: dict[str, Any]) -> None:
    """Load what `learned_state` returned into a model of the same shape."""
    model.set_parameters(state["parameters"])
    model.elastic = state["elastic"]
    if state["entropy"] is not None:
        model.log_ent_coef.data.copy_(state["entropy"].data)
