"""The stream's kinds of SAC, which protect an inherited actor from critics that cannot judge it."""

import math
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from blast_agent.data.transitions import Array
from blast_agent.sb3.fast_crossq import FastCrossQ
from blast_agent.sb3.fast_sac import FastSAC

# The distance from the inherited action, in units of [-1, 1], at which the penalty's gradient is
# as large as SAC's own. It grows geometrically until it exceeds any possible distance.
_FIRST_TOLERANCE = 0.03
_LAST_TOLERANCE = 3.0

_TAU = 0.005  # SB3's default
_WARM_UP_TAU = 0.1  # larger, because values propagate one step in about 1/τ updates


class StreamSAC(SAC):
    """The actor is frozen while the critics warm up, and its learning rate then rises gradually.

    A fading penalty also keeps its actions near the inherited ones.
    """

    # How good the inherited actor is, up to 1; 0 if there is none. Better is protected for longer.
    inherited = 0.0
    elastic: Any = None  # EWC's state

    # The schedule, in updates. The last two are multiplied by `inherited`.
    critic_warm_up = 3000  # only the critics learn
    actor_ramp = 20_000  # then the other learning rates rise from zero
    penalty_updates = 40_000  # from the first update, leaving the inherited actions is penalised

    @cached_property
    def _inherited_actor(self) -> nn.Module:
        """A copy of the actor's mean network, taken at the first update."""
        return deepcopy(nn.Sequential(self.actor.latent_pi, self.actor.mu))

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        if self.inherited:
            learning_starts = 0  # the actor collects better first steps than random actions do
        return super()._sample_action(learning_starts, *args, **kwargs)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        if not self.inherited:
            return
        self.tau = _WARM_UP_TAU if self._n_updates < self.critic_warm_up else _TAU
        ramp_progress = (self._n_updates - self.critic_warm_up) / (self.actor_ramp * self.inherited)
        rate_factor = min(max(ramp_progress, 0), 1)
        for optimizer in optimizers:
            if optimizer is not self.critic.optimizer:
                optimizer.param_groups[0]["lr"] *= rate_factor

    def _adjust_mean_gradient(self, states: Any, mean: Any, mean_grad: Any) -> None:
        penalty_updates = self.inherited * self.penalty_updates
        if self._n_updates >= penalty_updates:
            return
        progress = self._n_updates / penalty_updates
        tolerance = _FIRST_TOLERANCE * (_LAST_TOLERANCE / _FIRST_TOLERANCE) ** progress
        # A tensor shares the memory of the array that it is made from.
        states, mean, mean_grad = map(torch.as_tensor, (states, mean, mean_grad))
        with torch.no_grad():
            inherited_actions = self._inherited_actor(states).tanh()
        gradient_size = mean_grad.square().mean().sqrt()
        mean_grad.addcmul_(mean.tanh() - inherited_actions, gradient_size, value=1 / tolerance)


class StreamFastSAC(StreamSAC, FastSAC):
    @property
    def _update_varies(self) -> bool:
        return super()._update_varies or self._n_updates < self.inherited * self.penalty_updates


class StreamCrossQ(StreamSAC, FastCrossQ):
    critic_warm_up = 1500
    actor_ramp = 5000
    penalty_updates = 10_000

    def collect_rollouts(
        self, env: VecEnv, callback: Any, train_freq: TrainFreq, *args: Any, **kwargs: Any
    ) -> RolloutReturn:
        """SB3 would finish its last rollout, and so overshoot a visit of an odd number of steps."""
        steps_left = math.ceil((self._total_timesteps - self.num_timesteps) / env.num_envs)
        train_freq = train_freq._replace(frequency=min(train_freq.frequency, steps_left))
        return super().collect_rollouts(env, callback, train_freq, *args, **kwargs)

    @property
    def _caution(self) -> float:
        return max(super()._caution, self.inherited)

    def _update_statistics(self, states: Array) -> None:
        """New statistics would change the actions of an actor that is being protected."""
        if not (self.inherited or self.elastic):
            super()._update_statistics(states)
