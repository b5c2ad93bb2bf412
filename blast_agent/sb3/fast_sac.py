"""Stable-Baselines3's SAC with the same update, computed with less work."""

from collections.abc import Callable
from functools import cached_property, partial
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import PyTorchObs, ReplayBufferSamples
from stable_baselines3.sac.policies import MultiInputPolicy, SACPolicy
from torch import Tensor, nn

from blast_agent.cuda_graphs import graphed
from blast_agent.precision import hidden_dtype
from blast_agent.recipe import Precision
from blast_agent.sb3.squashed_gaussian import ActionSample, output_gradients, sample_actions
from blast_agent.stacked_mlp import StackedMlp, linears

_METRIC_NAMES = ("ent_coef", "actor_loss", "critic_loss", "ent_coef_loss")


class _Networks(NamedTuple):
    actor: StackedMlp
    critics: StackedMlp
    targets: StackedMlp


class _Graph(NamedTuple):
    update: Callable[..., Tensor]
    made_from: list[object]  # the objects that it goes on using, even if the model replaces them
    constants: list[object]


class FastSAC(SAC):
    """A faster drop-in `SAC`, whose saved files load in stock SB3.

    The update is SAC's, with gradients computed by hand. Policies other than ReLU MLPs
    (convolutions, gSDE, custom classes, frozen layers) fall back to SB3's own update. On CUDA,
    each update is replayed as one graph.

    :param args: The positional arguments of `stable_baselines3.SAC`: `policy`, `env` and so on.
    :param precision: The number format of the hidden layers: `bf16`, `fp32`, or `auto`, which is
        bf16 on a CPU that supports it natively and fp32 elsewhere. Weights are stored in fp32.
    :param kwargs: The keyword arguments of `stable_baselines3.SAC`.
    """

    def __init__(self, *args: Any, precision: Precision = "auto", **kwargs: Any):
        hidden_dtype(precision, torch.device("cpu"))  # refuses an unknown precision early
        self.precision = precision
        super().__init__(*args, **kwargs)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Update the networks from the replay buffer, as `SAC.train` does.

        :param gradient_steps: The number of updates.
        :param batch_size: The number of transitions in each update.
        """
        if self._networks and not all(network.attached() for network in self._networks):
            del self._networks  # the user has changed the modules, so stack them again
        networks = self._networks
        if networks is None:
            super().train(gradient_steps, batch_size)
            return

        assert self.replay_buffer is not None
        update = self._prepared_update(networks, batch_size)
        with torch.no_grad():
            metrics = []
            for step in range(gradient_steps):
                batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
                metrics.append(update(*self._columns(batch)).clone())
                if step % self.target_update_interval == 0:
                    networks.targets.flat.lerp_(networks.critics.flat, self.tau)
            means = torch.stack(metrics).mean(0).tolist()

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        # A fixed entropy coefficient has no loss, so the last name may be left over.
        for name, mean in zip(_METRIC_NAMES, means, strict=False):
            self.logger.record(f"train/{name}", mean)

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self.__dict__.pop("_networks", None)  # SB3 has built a new policy
        self._graph: _Graph | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_networks", "_graph"]

    def _has_plain_mlp_policy(self) -> bool:
        return (
            type(self.policy) in (SACPolicy, MultiInputPolicy)
            and not self.use_sde
            and self.policy.activation_fn is nn.ReLU
            and all(parameter.requires_grad for parameter in self.policy.parameters())
            and not list(self.actor.features_extractor.parameters())
        )

    @cached_property
    def _networks(self) -> _Networks | None:
        """None if the policy needs SB3's own update."""
        if not self._has_plain_mlp_policy():
            return None
        dtype = hidden_dtype(self.precision, self.device)
        hidden_layers = [[layer] for layer in linears(self.actor.latent_pi)]
        heads = [*linears(self.actor.mu), *linears(self.actor.log_std)]  # type: ignore[arg-type]
        return _Networks(
            actor=StackedMlp([*hidden_layers, heads], 1, dtype),
            critics=StackedMlp.of(self.critic.q_networks, dtype),
            targets=StackedMlp.of(self.critic_target.q_networks, dtype),
        )

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's exploring action, without the cost of building a distribution object."""
        if self._networks is None or action_noise or self.num_timesteps < learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        assert self._last_obs is not None
        with torch.no_grad():
            observations, _ = self.policy.obs_to_tensor(self._last_obs)
            mean, log_std, _ = self.actor.get_action_dist_params(observations)
            actions = mean.addcmul_(log_std.exp_(), torch.randn_like(mean)).tanh_()
        action_shape = self.action_space.shape or ()
        scaled_actions = actions.cpu().numpy().reshape(n_envs, *action_shape)
        return self.policy.unscale_action(scaled_actions), scaled_actions

    @property
    def _update_varies(self) -> bool:
        """Whether a subclass or hook reads values that change, which a graph could not follow."""
        optimizers = (self.actor.optimizer, self.critic.optimizer)
        return any(o._optimizer_step_pre_hooks or o._optimizer_step_post_hooks for o in optimizers)

    def _prepared_update(self, networks: _Networks, batch_size: int) -> Callable[..., Tensor]:
        optimizers = [self.actor.optimizer, self.critic.optimizer]
        if self.ent_coef_optimizer is not None:
            optimizers.append(self.ent_coef_optimizer)
        self._update_learning_rate(optimizers)
        for optimizer in optimizers:
            group = optimizer.param_groups[0]
            # Checked on every call, because loading an optimizer's state overwrites it.
            if isinstance(optimizer, torch.optim.Adam) and not group["fused"]:
                group["fused"] = True
                for state in optimizer.state.values():
                    state["step"] = state["step"].to(self.device)
        update = partial(self._update, networks)
        if self.device.type != "cuda" or self._update_varies:
            return update

        made_from = [networks, vars(self).get("ent_coef_tensor"), *(o.state for o in optimizers)]
        constants: list[object] = [batch_size, self.gamma, self.target_entropy]
        graph = self._graph
        if (
            not graph
            or graph.constants != constants
            or any(map(is_not, graph.made_from, made_from, strict=True))
        ):
            graph = self._graph = _Graph(graphed(update, optimizers), made_from, constants)
        return graph.update

    def _features(self, observations: PyTorchObs) -> Tensor:
        return self.actor.extract_features(observations, self.actor.features_extractor)

    def _columns(self, batch: ReplayBufferSamples) -> list[Tensor]:
        """The arguments of `_update`."""
        states, next_states = map(self._features, (batch.observations, batch.next_observations))
        columns = [states, batch.actions, batch.rewards, next_states, batch.dones]
        return columns if batch.discounts is None else [*columns, batch.discounts]

    def _update(
        self,
        networks: _Networks,
        states: Tensor,
        actions: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        dones: Tensor,
        discounts: Tensor | None = None,
    ) -> Tensor:
        """One SAC update. Returns the values of `_METRIC_NAMES`."""
        batch_size = len(states)
        # One actor pass serves both: the actor changes only at the end of the update.
        outputs = networks.actor.forward(torch.cat([states, next_states]))[0]
        # Two draws, so that a seed gives the same noise as in stock SB3.
        noise = torch.cat([torch.randn_like(actions), torch.randn_like(actions)])
        sample = sample_actions(outputs, noise, torch)

        ent_coef, ent_coef_loss = self._update_ent_coef(sample.entropy[:batch_size])
        next_values = self._next_values(networks.targets, next_states, sample, ent_coef)
        next_values.mul_(1 - dones).mul_(self.gamma if discounts is None else discounts)
        critic_loss = self._update_critics(networks.critics, states, actions, next_values + rewards)
        actor_loss = self._update_actor(networks, states, sample.first(batch_size), ent_coef)

        metrics = [ent_coef, actor_loss, critic_loss]
        if ent_coef_loss is not None:
            metrics.append(ent_coef_loss)
        return torch.stack(metrics)

    def _update_ent_coef(self, entropy: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the coefficient from before this step, and its loss unless it is fixed."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            return self.ent_coef_tensor, None
        ent_coef = self.log_ent_coef[0].exp()
        self.log_ent_coef.grad = entropy.mean(0) - float(self.target_entropy)
        loss = self.log_ent_coef @ self.log_ent_coef.grad
        self.ent_coef_optimizer.step()
        return ent_coef, loss

    def _next_values(
        self,
        target_critics: StackedMlp,
        next_states: Tensor,
        sample: ActionSample,
        ent_coef: Tensor,
    ) -> Tensor:
        """(N, 1) values of min Q + ent_coef × entropy."""
        batch_size = len(next_states)
        next_actions = sample.actions[batch_size:]
        next_values = target_critics.forward(torch.cat([next_states, next_actions], 1)).amin(0)
        return next_values.addcmul_(sample.entropy[batch_size:], ent_coef)

    def _update_critics(
        self, critics: StackedMlp, states: Tensor, actions: Tensor, targets: Tensor
    ) -> Tensor:
        """Step on half the mean squared error, summed over the critics, and return that loss."""
        batch_size = len(states)
        errors = critics.forward(torch.cat([states, actions], 1)).sub_(targets)
        loss = errors.square().sum() * (0.5 / batch_size)
        critics.backward(errors.div_(batch_size))
        self.critic.optimizer.step()
        return loss

    def _update_actor(
        self, networks: _Networks, states: Tensor, sample: ActionSample, ent_coef: Tensor
    ) -> Tensor:
        """Step on −mean(min Q + ent_coef × entropy), and return that loss."""
        batch_size = len(states)
        values = networks.critics.forward(torch.cat([states, sample.actions], 1))
        min_values, min_critic = values.min(0, keepdim=True)
        value_grad = torch.zeros_like(values).scatter_(0, min_critic, -1 / batch_size)
        action_grad = networks.critics.input_gradient(value_grad, first_column=states.shape[1])

        mean_grad, log_std_grad = output_gradients(sample, action_grad, ent_coef)
        self._adjust_mean_gradient(states, sample.mean, mean_grad)
        networks.actor.backward(torch.cat([mean_grad, log_std_grad], 1)[None])
        self.actor.optimizer.step()
        return -min_values.addcmul_(sample.entropy, ent_coef).mean()

    def _adjust_mean_gradient(self, states: Tensor, mean: Tensor, mean_grad: Tensor) -> None:
        """A hook for subclasses to change `mean_grad` in place. `mean` is from before the tanh."""
