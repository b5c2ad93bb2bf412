"""Stable-Baselines3's SAC with the same update, computed with less work."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, MultiInputPolicy, SACPolicy
from torch import Tensor, nn

from blast_agent.precision import hidden_dtype
from blast_agent.settings import Precision
from blast_agent.stacked_mlp import StackedMlp, linears

_SQUASH_EPSILON = 1e-6  # SB3's guard inside the tanh correction
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class _Networks(NamedTuple):
    actor: StackedMlp
    critics: StackedMlp
    targets: StackedMlp


class FastSAC(SAC):
    """A drop-in `SAC` whose saved files load in stock SB3.

    `precision` is the format of the hidden layers: `auto`, `bf16` or `fp32`. Policies other than
    ReLU perceptrons (convolutions, gSDE, custom classes) train with SB3's own update.
    """

    def __init__(self, *args: Any, precision: Precision = "auto", **kwargs: Any):
        hidden_dtype(precision, torch.device("cpu"))
        self.precision = precision
        super().__init__(*args, **kwargs)

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.__dict__.pop("_networks", None)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_networks"]

    @cached_property
    def _networks(self) -> _Networks | None:
        policy = self.policy
        if (
            type(policy) not in (SACPolicy, MultiInputPolicy)
            or self.use_sde
            or policy.activation_fn is not nn.ReLU
            or not all(parameter.requires_grad for parameter in policy.parameters())
            or list(self.actor.features_extractor.parameters())
        ):
            return None
        dtype = hidden_dtype(self.precision, self.device)
        heads = [*linears(self.actor.mu), *linears(self.actor.log_std)]  # type: ignore[arg-type]
        actor = StackedMlp([*([m] for m in linears(self.actor.latent_pi)), heads], 1, dtype)
        critics, targets = (
            StackedMlp.of(c.q_networks, dtype) for c in (self.critic, self.critic_target)
        )
        return _Networks(actor, critics, targets)

    def _features(self, observations: PyTorchObs) -> Tensor:
        return self.actor.extract_features(observations, self.actor.features_extractor)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._networks is None or action_noise or self.num_timesteps < learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        assert self._last_obs is not None
        with torch.no_grad():
            observations, _ = self.policy.obs_to_tensor(self._last_obs)
            mean, log_std, _ = self.actor.get_action_dist_params(observations)
            scaled = mean.addcmul_(log_std.exp_(), torch.randn_like(mean)).tanh_().cpu().numpy()
        scaled = scaled.reshape(n_envs, *self.action_space.shape or ())
        return self.policy.unscale_action(scaled), scaled

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        if self._networks and not all(network.attached() for network in self._networks):
            del self._networks
        networks = self._networks
        if networks is None:
            return super().train(gradient_steps, batch_size)
        assert self.replay_buffer is not None
        optimizers = [self.actor.optimizer, self.critic.optimizer]
        if self.ent_coef_optimizer is not None:
            optimizers.append(self.ent_coef_optimizer)
        self._update_learning_rate(optimizers)
        for optimizer in optimizers:
            # Set on every call, because loading an optimizer's state overwrites it.
            if isinstance(optimizer, torch.optim.Adam) and self.device.type == "cpu":
                optimizer.param_groups[0]["fused"] = True

        with torch.no_grad():
            figures = []
            for step in range(gradient_steps):
                batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
                figures.append(self._update(networks, batch))
                if step % self.target_update_interval == 0:
                    networks.targets.flat.lerp_(networks.critics.flat, self.tau)
            means = torch.stack(figures).mean(0).tolist()

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        names = ("ent_coef", "actor_loss", "critic_loss", "ent_coef_loss")
        for name, mean in zip(names, means, strict=False):
            self.logger.record(f"train/{name}", mean)

    def _steer(self, states: Tensor, mean: Tensor, mean_grad: Tensor) -> None:
        """For subclasses, to add to the gradient of the actor's unsquashed means."""

    def _update(self, networks: _Networks, batch: ReplayBufferSamples) -> Tensor:
        """One SAC update; returns the entropy coefficient and the losses."""
        actor, critics, targets = networks
        states = self._features(batch.observations)
        next_states = self._features(batch.next_observations)
        rows = len(states)

        # One actor pass serves both states: the actor changes only at the end of the update.
        mean, raw_log_std = actor.forward(torch.cat([states, next_states]))[0].chunk(2, dim=1)
        log_std = raw_log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
        noise = torch.cat([torch.randn_like(batch.actions), torch.randn_like(batch.actions)])
        spread = log_std.exp().mul_(noise)
        actions = (mean + spread).tanh_()
        slope = 1 - actions.square()
        guarded_slope = slope + _SQUASH_EPSILON
        surprise = guarded_slope.log().add_(log_std).addcmul_(noise, noise, value=0.5)
        entropy, next_entropy = surprise.add_(_LOG_SQRT_2PI).sum(1, keepdim=True).chunk(2)

        temperature_losses = []
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            temperature = self.ent_coef_tensor
        else:
            temperature = self.log_ent_coef[0].exp()
            self.log_ent_coef.grad = entropy.mean(0) - float(self.target_entropy)
            temperature_losses.append(self.log_ent_coef @ self.log_ent_coef.grad)
            self.ent_coef_optimizer.step()

        next_values = targets.forward(torch.cat([next_states, actions[rows:]], 1)).amin(0)
        next_values.addcmul_(next_entropy, temperature).mul_(1 - batch.dones)
        next_values.mul_(self.gamma if batch.discounts is None else batch.discounts)
        errors = critics.forward(torch.cat([states, batch.actions], 1))
        errors.sub_(next_values.add_(batch.rewards))
        critic_loss = errors.square().sum() * (0.5 / rows)
        critics.backward(errors.div_(rows))
        self.critic.optimizer.step()

        values = critics.forward(torch.cat([states, actions[:rows]], 1))
        lowest, which = values.min(0, keepdim=True)
        value_grad = torch.zeros_like(values).scatter_(0, which, -1 / rows)
        action_grad = critics.input_gradient(value_grad, first_column=states.shape[1])
        weight = temperature / rows
        mean_grad = action_grad.addcdiv_(actions[:rows] * (2 * weight), guarded_slope[:rows])
        mean_grad.mul_(slope[:rows])
        log_std_grad = (
            (mean_grad * spread[:rows]).sub_(weight).mul_((log_std == raw_log_std)[:rows])
        )
        self._steer(states, mean[:rows], mean_grad)
        actor.backward(torch.cat([mean_grad, log_std_grad], 1)[None])
        self.actor.optimizer.step()

        actor_loss = -lowest.addcmul_(entropy, temperature).mean()
        return torch.stack([temperature, actor_loss, critic_loss, *temperature_losses])
